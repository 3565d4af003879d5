"""The code in a model card, which runs an export without embedkit."""

from collections.abc import Mapping

SIGNATURES = {  # by the kind of input, and whether it is a pair
    ("picture", False): "def classify(pictures):  # RGB pictures from Pillow\n",
    ("text", False): "def classify(texts):\n",
    ("text", True): "def classify(texts):  # a list of (first, second) pairs\n",
}
RETURN_CLASSES = "    return [classes[index] for index in logits.argmax(1).tolist()]\n"
PICTURE_LOGITS = "    logits = model(torch.stack([prepare(picture) for picture in pictures]))\n"

TIMM = """\
import timm
import torch

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
classes = model.pretrained_cfg["label_names"]
"""

TORCHVISION = """\
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torchvision import models, transforms

config = json.loads(Path(folder, "config.json").read_text())
classes, preprocessing = config["classes"], config["preprocessing"]
model = models.get_model(config["architecture"], num_classes=len(classes), **config["arguments"]).eval()
model.load_state_dict(load_file(Path(folder, "model.safetensors")))
size = preprocessing["resize"] if preprocessing["squash"] else preprocessing["resize"][0]
prepare = transforms.Compose([
    transforms.Resize(size, transforms.InterpolationMode(preprocessing["interpolation"])),
    transforms.CenterCrop(preprocessing["crop"]),
    transforms.ToTensor(),
    transforms.Normalize(preprocessing["mean"], preprocessing["std"]),
])
"""

TRANSFORMERS = """\
import torch
from transformers import {model}, {processor}

model = {model}.from_pretrained(folder).eval()
prepare = {processor}.from_pretrained(folder)
classes = model.config.id2label
"""

SENTENCE_TRANSFORMERS = """\
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig

model = SentenceTransformer(folder)  # its last module is the head, so it encodes a text as logits
classes = AutoConfig.from_pretrained(folder).id2label
"""

SNIPPETS = {  # by library and kind of input: the code that loads the model, and the line that computes logits
    ("timm", "picture"): (TIMM, PICTURE_LOGITS),
    ("torchvision", "picture"): (TORCHVISION, PICTURE_LOGITS),
    ("transformers", "picture"): (
        TRANSFORMERS.format(model="AutoModelForImageClassification", processor="AutoImageProcessor"),
        '    logits = model(**prepare(pictures, return_tensors="pt"){more}).logits\n',
    ),
    ("transformers", "text"): (
        TRANSFORMERS.format(model="AutoModelForSequenceClassification", processor="AutoTokenizer"),
        '    logits = model(**prepare(texts, padding=True, truncation=True, return_tensors="pt")).logits\n',
    ),
    ("sentence-transformers", "text"): (
        SENTENCE_TRANSFORMERS,
        "    logits = model.encode(texts, convert_to_tensor=True)\n",
    ),
}


def usage(library: str, kind: str, pairs: bool, arguments: Mapping[str, bool]) -> str:
    """Return Python code that loads an export from `folder` without embedkit, and defines `classify`.

    Args:
        library: timm, torchvision, transformers or sentence-transformers.
        kind: picture or text.
        pairs: Whether an input is two texts.
        arguments: Keyword arguments that the model must be called with, besides its inputs.
    """
    loading, logits = SNIPPETS[library, kind]
    signature = SIGNATURES[kind, pairs]
    logits = logits.format(more="".join(f", {name}={value}" for name, value in arguments.items()))
    return f"{loading}\n\n@torch.no_grad()\n{signature}{logits}{RETURN_CLASSES}"
