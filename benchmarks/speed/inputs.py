"""Seeded inputs and models. Nothing here needs a download unless the weights are pretrained."""

import json
from pathlib import Path

import numpy as np
import timm
import transformers
from PIL import Image
from safetensors.torch import save_model
from sklearn.datasets import load_digits, load_sample_images

from benchmarks.speed.measure import Bench
from embedkit.core.copies import Blocks
from embedkit.core.head import Head, blocks
from embedkit.core.rows import Categorical, Rows
from embedkit.store.cache import Description, write_cache

WORDS = ["an", "as", "at", "be", "by", "do", "go", "he", "if", "in", "is", "it", "me", "no", "of", "on", "to"]
SPLITS = ("train", "val", "train", "test")


def pictures(bench: Bench, count: int, size: tuple[int, int] = (320, 240)) -> Path:
    """A manifest of JPEGs: a handwritten digit on a crop of one of two photographs."""
    folder = bench.work / f"pictures-{size[0]}"
    folder.mkdir(parents=True, exist_ok=True)
    digits, photographs = load_digits(), [Image.fromarray(image) for image in load_sample_images().images]
    lines = ["path,label,attribute,split"]
    for index in range(count):
        rng = np.random.default_rng(index)
        digit, background = rng.integers(len(digits.target)), rng.integers(2)
        lines.append(f"{index}.jpg,{digits.target[digit] % 2},{background},{SPLITS[index % 4]}")
        if not (folder / f"{index}.jpg").exists():
            left, top = rng.uniform(0, 200, 2)
            picture = photographs[background].resize(size, box=(left, top, left + 300, top + 225))
            ink = Image.fromarray((digits.images[digit] * 15).astype(np.uint8)).resize((size[1], size[1]))
            picture.paste("white", (size[0] // 8, 0), ink)
            if size[0] > 1000:  # a camera's grain, which is most of what a large JPEG holds
                picture = Image.blend(picture, Image.effect_noise(size, 64).convert("RGB"), 0.08)
            picture.save(folder / f"{index}.jpg", quality=90)
    (manifest := folder / f"manifest-{count}.csv").write_text("\n".join(lines))
    return manifest


def picture_paths(bench: Bench, count: int, size: tuple[int, int] = (320, 240)) -> list[str]:
    folder = pictures(bench, count, size).parent
    return [str(folder / f"{index}.jpg") for index in range(count)]


def texts(count: int, usual_words: int) -> list[tuple[str, str]]:
    """Pairs with log-normal lengths. At 20 usual words they are about as long as MultiNLI's."""
    rng = np.random.default_rng(0)

    def text(usual: float) -> str:
        return " ".join(rng.choice(WORDS, 1 + int(rng.lognormal(np.log(usual), 0.55))))

    return [(text(usual_words), text(usual_words / 2)) for _ in range(count)]


def timm_model(bench: Bench, name: str) -> str:
    if bench.pretrained:
        return f"timm:{name}"
    folder, model = bench.work / name, timm.create_model(name)
    folder.mkdir(parents=True, exist_ok=True)
    save_model(model, str(folder / "model.safetensors"))
    steps = timm.data.resolve_data_config(model=model)
    (folder / "config.json").write_text(
        json.dumps({"architecture": name.partition(".")[0], "pretrained_cfg": steps})
    )
    return str(folder)


def bert(bench: Bench) -> str:
    if bench.pretrained:
        return "hf:google-bert/bert-base-uncased"
    folder = bench.work / "bert"
    transformers.BertModel(transformers.BertConfig()).save_pretrained(folder)
    vocabulary = {
        token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    }
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    return str(folder)


def cache(bench: Bench, sizes: tuple[int, int, int], width: int, classes: int = 2, cue: bool = True) -> Path:
    """A cache with a head and early logits. Its features are non-negative and correlated, like a ResNet's."""
    path, count = (
        bench.work / f"cache-{sum(sizes)}-{width}-{classes}{'' if cue else '-no-cue'}.h5",
        sum(sizes),
    )
    if path.exists():
        return path
    rng = np.random.default_rng(0)
    splits = rng.permutation(np.repeat(np.arange(3, dtype=np.int8), sizes))
    labels = rng.integers(classes, size=count).astype(np.int32)
    cues = (labels % 2 ^ (rng.random(count) < np.where(splits == 0, 0.05, 0.2))).astype(np.int32)
    mixing = (rng.normal(size=(128, width)) / np.sqrt(np.arange(1, 129))[:, None] / 4).astype(np.float32)
    signal = (rng.normal(size=(classes + 1, width)) * 0.03).astype(np.float32)
    noise = rng.normal(0, 0.3, (8191, width)).astype(np.float32)
    weight = signal[:-1] + 2 * (np.arange(classes) % 2 - 0.5)[:, None] * signal[-1]
    head = Head(weight, -0.4 * weight.sum(axis=1))
    early = {f"{percent}%": rng.normal(size=(count, classes)).astype(np.float32) for percent in (10, 20, 50)}

    def features() -> Blocks:
        for rows in blocks(np.arange(count), width):
            values = (
                rng.standard_normal((len(rows), 128), np.float32) @ mixing
                + noise[rng.integers(8191, size=len(rows))]
            )
            yield (
                rows,
                np.maximum(
                    values
                    + signal[labels[rows]]
                    + (cues[rows, None] * 4 - 2).astype(np.float32) * signal[-1]
                    + 0.3,
                    0,
                ),
            )

    ids = np.arange(count).astype(str).astype(object)
    rows = Rows(
        ids,
        Categorical(tuple(map(str, range(classes))), labels),
        {"cue": Categorical(("0", "1"), cues)} if cue else {},
        splits,
    )
    return write_cache(
        path, Description(rows, width, {"backbone": "generated"}, None, head, early), features()
    ).path
