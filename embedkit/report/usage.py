"""The code in a model card, which runs an export without embedkit."""

from collections.abc import Collection, Mapping

from embedkit.store.exported import HEAD_NAME, ONNX_NAME

OWN_CODE = "pytorch"  # the library of an export that only the user's own model code loads

SIGNATURES = {  # by the kind of input, and whether it is a pair
    ("picture", False): "def classify(pictures):  # RGB pictures from Pillow\n",
    ("text", False): "def classify(texts):\n",
    ("text", True): "def classify(texts):  # a list of (first, second) pairs\n",
}
RETURN_CLASSES = "    return [classes[index] for index in logits.argmax(1).tolist()]\n"
PICTURE_LOGITS = "    logits = model(torch.stack([prepare(picture) for picture in pictures]))\n"
GREY_PICTURES = '    pictures = [picture.convert("L") for picture in pictures]\n'
ONE_LOGIT = "    logits = torch.cat([torch.zeros_like(logits), logits], dim=1)\n"
ONE_LOGIT_CLASSES = f"""\
with open(f"{{folder}}/{HEAD_NAME}", encoding="utf-8") as file:
    classes = json.load(file)["classes"]
"""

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

model = SentenceTransformer(folder)  # its last module is the head, so it encodes an input as logits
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
    ("sentence-transformers", "picture"): (
        SENTENCE_TRANSFORMERS,
        "    logits = model.encode(pictures, convert_to_tensor=True)\n",
    ),
    ("sentence-transformers", "text"): (
        SENTENCE_TRANSFORMERS,
        "    logits = model.encode(texts, convert_to_tensor=True)\n",
    ),
}

ONNX = """\
import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime sends usage events to Microsoft

import numpy as np
import onnxruntime
{imports}

session = onnxruntime.InferenceSession(f"{{folder}}/{file}", providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
classes, preprocessing = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])
"""
ONNX_LOGITS = """\
    logits = session.run(["logits"], {item.name: inputs[item.name] for item in session.get_inputs()})[0]
"""

ONNX_PILLOW = """\


def prepare(picture):
    picture = ImageOps.exif_transpose(picture).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    picture = picture.convert("L") if len(preprocessing["mean"]) == 1 else picture
    (height, width), (rows, columns) = preprocessing["resize"], preprocessing["crop"]
    if not preprocessing["squash"]:
        if picture.width * height >= picture.height * width:
            width = int(height * picture.width / picture.height)
        else:
            height = int(width * picture.height / picture.width)
    picture = picture.resize((width, height), Image.Resampling[preprocessing["interpolation"].upper()])
    rounded = int if preprocessing["floor_crop"] else round
    top, left = rounded((height - rows) / 2), rounded((width - columns) / 2)
    pixels = np.atleast_3d(picture.crop((left, top, left + columns, top + rows))) / 255
    return ((pixels - preprocessing["mean"]) / preprocessing["std"]).transpose(2, 0, 1).astype(np.float32)
"""
ONNX_PILLOW_INPUTS = '    inputs = {"pixel_values": np.stack([prepare(picture) for picture in pictures])}\n'

ONNX_TOKENIZERS = """\
with open(f"{folder}/tokenizer_config.json", encoding="utf-8") as file:
    settings = json.load(file)
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
tokenizer.enable_truncation(preprocessing["max_length"], direction=settings.get("truncation_side", "right"))
tokenizer.enable_padding(pad_id=tokenizer.token_to_id(settings["pad_token"]))
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
"""
ONNX_TOKENIZERS_INPUTS = """\
    rows = tokenizer.encode_batch(texts)
    inputs = {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}
"""

ONNX_TRANSFORMERS = "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
ONNX_TRANSFORMERS_INPUTS = """\
    encoded = tokenizer(texts, padding=True, truncation=True, return_attention_mask=True)
    inputs = {name: np.array(values, np.int64) for name, values in encoded.items()}
"""

ONNX_PROMPTS = {  # by whether an input is a pair
    False: '    texts = [preprocessing["prompt"] + text for text in texts]\n',
    True: '    texts = [(preprocessing["prompt"] + first, second) for first, second in texts]\n',
}

# By kind of input, in order of preference: the files needed, the import, the setup, and the lines that make
# `inputs`. A tokenizer that is written in Python has no tokenizer.json.
ONNX_SNIPPETS: dict[str, list[tuple[set[str], str, str, str]]] = {
    "picture": [(set(), "from PIL import Image, ImageOps", ONNX_PILLOW, ONNX_PILLOW_INPUTS)],
    "text": [
        ({"tokenizer.json"}, "from tokenizers import Tokenizer", ONNX_TOKENIZERS, ONNX_TOKENIZERS_INPUTS),
        (set(), "from transformers import AutoTokenizer", ONNX_TRANSFORMERS, ONNX_TRANSFORMERS_INPUTS),
    ],
}


def usage(
    library: str,
    kind: str,
    pairs: bool,
    arguments: Mapping[str, bool],
    one_logit: bool = False,
    grey: bool = False,
) -> str | None:
    """Return Python code that loads an export from `folder` without embedkit, and defines `classify`.

    Args:
        library: timm, torchvision, transformers or sentence-transformers.
        kind: picture or text.
        pairs: Whether an input is two texts.
        arguments: Keyword arguments that the model must be called with, besides its inputs.
        one_logit: Whether the model has a single output, for the second class.
        grey: Whether it takes one channel.

    Returns:
        The code, or None if only the user's own code can build the model.
    """
    if library == OWN_CODE:
        return None
    loading, logits = SNIPPETS[library, kind]
    signature = SIGNATURES[kind, pairs]
    logits = logits.format(more="".join(f", {name}={value}" for name, value in arguments.items()))
    logits = GREY_PICTURES * grey + logits + ONE_LOGIT * one_logit
    if one_logit:
        loading = "import json\n" * ("import json" not in loading) + loading + ONE_LOGIT_CLASSES
    return f"{loading}\n\n@torch.no_grad()\n{signature}{logits}{RETURN_CLASSES}"


def onnx_usage(kind: str, pairs: bool, files: Collection[str], prompted: bool = False) -> str:
    """Return Python code that runs the ONNX file in `folder` without embedkit or torch, and defines `classify`.

    Args:
        kind: picture or text.
        pairs: Whether an input is two texts.
        files: The names of the files in the export's folder.
        prompted: Whether the model needs a prompt before each text.
    """
    imports, setup, inputs = next(code for needed, *code in ONNX_SNIPPETS[kind] if needed <= set(files))
    inputs = ONNX_PROMPTS[pairs] + inputs if prompted else inputs
    loading = ONNX.format(imports=imports, file=ONNX_NAME)
    return f"{loading}{setup}\n\n{SIGNATURES[kind, pairs]}{inputs}{ONNX_LOGITS}{RETURN_CLASSES}"
