"""Small data sets and small real models, made from seeds."""

import csv
import json

import numpy as np
from PIL import Image

from embedkit.core.features import Features
from embedkit.core.head import Head
from embedkit.core.rows import Categorical, Rows

WORDS = "the a film plot was is very quite not never good fine bad poor long short and but".split()  # noqa: SIM905


def write_csv(path, header, lines):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *lines])
    return path


def layout(size):
    """Class, attribute and split of each row. In train the attribute mostly equals the class."""
    for row in range(size):
        split = ("train", "train", "val", "test")[row * 4 // size]
        odd = row // 2 % (8 if split == "train" else 2) == 0
        yield row % 2, row % 2 ^ odd, split


def picture_manifest(folder, size=96):
    """Stripes that run across or down, on red or blue."""
    rng, lines = np.random.default_rng(0), []
    for row, (label, tint, split) in enumerate(layout(size)):
        pixels = rng.integers(0, 60, (*rng.integers(36, 60, 2), 3))
        pixels[..., 2 * tint] += 90
        (pixels if label == 0 else pixels.swapaxes(0, 1))[::4] += 100
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{row}.png")
        lines.append([f"{row}.png", ("across", "down")[label], ("red", "blue")[tint], split])
    return write_csv(folder / "manifest.csv", ["path", "label", "tint", "split"], lines)


def text_manifest(folder, size=96):
    rng, lines = np.random.default_rng(0), []
    for label, negation, split in layout(size):
        first = " ".join(rng.choice(WORDS[:8], rng.integers(5, 25)))
        second = f"{('very', 'never')[negation]} {('bad', 'good')[label]}"
        lines.append([first, second, ("bad", "good")[label], negation, split])
    return write_csv(folder / "manifest.csv", ["text", "text_pair", "label", "negation", "split"], lines)


def shake_norms(model):
    """Fresh BatchNorm and LayerScale layers do nothing, or zero their block, which would hide faults."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.2)
        if hasattr(module, "gamma") and module.gamma is not None:
            module.gamma.data.fill_(1)
    return model.eval()


def tiny_resnet(folder, seed=0, classes=1000):
    import timm
    import torch
    from safetensors.torch import save_model

    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    save_model(
        shake_norms(timm.create_model("test_resnet", num_classes=classes)), folder / "model.safetensors"
    )
    steps = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.875,
        "interpolation": "bilinear",
        "num_classes": classes,
    }
    config = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": steps}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_tokenizer():
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer(
        {token: index for index, token in enumerate(tokens)}, model_max_length=64
    )


def tiny_bert(folder, kind="BertModel", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = getattr(transformers, kind)
    config = model.config_class(
        vocab_size=32, max_position_embeddings=80, initializer_range=0.2, **sizes | settings
    )
    model(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def shortcut_features(size=600, width=16, classes=2, seed=0, with_model=True):
    """Features with a weak true cue and a strong false one, and a head that leans on the false one."""
    rng = np.random.default_rng(seed)
    splits = (np.arange(size) * 3 // size).astype(np.int8)
    labels = rng.integers(classes, size=size).astype(np.int32)
    odd = rng.random(size) < np.where(splits == 0, 0.05, 0.5)
    attribute = ((labels % 2) ^ odd).astype(np.int32)
    values = rng.normal(size=(size, width)).astype(np.float32)
    values[np.arange(size), labels] += 2.5
    values[:, -1] += 8 * attribute - 4
    rows = Rows(
        np.array([f"r{row}" for row in range(size)], object),
        Categorical(tuple(f"c{index}" for index in range(classes)), labels),
        {"cue": Categorical(("no", "yes"), attribute)},
        splits,
    )
    if not with_model:
        return Features(values, rows)
    weight = np.eye(classes, width)
    weight[:, -1] = np.arange(classes) % 2 - 0.5
    early = {
        f"{percent}%": Head(
            weight * np.append(np.full(width - 1, percent / 100), 1), np.zeros(classes)
        ).logits(values)
        for percent in (10, 20, 50)
    }
    return Features(values, rows, Head(weight, np.zeros(classes)), early)
