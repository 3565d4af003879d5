"""The code in a model card: it loads an export with the library alone, and defines `classify`."""

from collections.abc import Mapping

PICTURES = "def classify(pictures):  # RGB pictures from Pillow\n"
TEXTS, PAIRS = "def classify(texts):\n", "def classify(texts):  # a list of (first, second) pairs\n"
NAMED = "    return [classes[index] for index in logits.argmax(1).tolist()]\n"
ON_PIXELS = "    logits = model(torch.stack([prepare(picture) for picture in pictures]))\n"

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
classes, steps = config["classes"], config["preprocessing"]
model = models.get_model(config["architecture"], num_classes=len(classes), **config["arguments"]).eval()
model.load_state_dict(load_file(Path(folder, "model.safetensors")))
size = steps["resize"] if steps["squash"] else steps["resize"][0]
prepare = transforms.Compose([
    transforms.Resize(size, transforms.InterpolationMode(steps["interpolation"])),
    transforms.CenterCrop(steps["crop"]),
    transforms.ToTensor(),
    transforms.Normalize(steps["mean"], steps["std"]),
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

RECIPES = {
    ("timm", "picture"): (TIMM, ON_PIXELS),
    ("torchvision", "picture"): (TORCHVISION, ON_PIXELS),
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
    loading, logits = RECIPES[library, kind]
    signature = PICTURES if kind == "picture" else PAIRS if pairs else TEXTS
    logits = logits.format(more="".join(f", {name}={value}" for name, value in arguments.items()))
    return f"{loading}\n\n@torch.no_grad()\n{signature}{logits}{NAMED}"
