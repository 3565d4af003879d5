"""Drawing Fashion-MNIST and scikit-learn's digits under a cue that a model can mistake for the class."""

import gzip
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from benchmarks.accuracy.tasks import BACKDROPS, GRAINS, TILTS, TINTS, Drawn
from embedkit.core.sampling import stream

SIDE = 64
FASHION_FILES = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
FASHION_CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"

Rng = np.random.Generator


def _ink(picture: Image.Image, side: int = SIDE) -> np.ndarray:
    """Grey levels from 0 to 1 as SIDE × SIDE × 1, with the picture `side` wide in the middle."""
    ink = np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC)) / 255
    return np.pad(ink, (SIDE - side) // 2)[..., None]


@cache
def _photograph(name: str) -> np.ndarray:
    return load_sample_image(f"{name}.jpg")[::2, ::2] / 255


def _tint(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
    return _ink(picture) * np.where(np.array(TINTS) == value, 1, rng.uniform(0.4, 0.8, 3))


def _backdrop(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
    photograph, ink = _photograph(value), _ink(picture, 52)
    top, left = (rng.integers(size - SIDE) for size in photograph.shape[:2])
    return ink + 0.6 * photograph[top : top + SIDE, left : left + SIDE] * (1 - np.minimum(3 * ink, 1))


def _size(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
    return _ink(picture, (SIDE if value == "large" else 52) - 2 * int(rng.integers(5)))


def _tilt(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
    degrees = 20 * (1 - TILTS.index(value)) + rng.uniform(-6, 6)
    large = picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return _ink(large.rotate(degrees, Image.Resampling.BILINEAR))


def _grain(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
    return _ink(picture) + (value == "grainy") * rng.uniform(0.02, 0.08) * rng.normal(size=(SIDE, SIDE, 1))


CUES: dict[str, tuple[Callable[[Image.Image, str, Rng], np.ndarray], tuple[str, ...]]] = {
    "tint": (_tint, TINTS),
    "backdrop": (_backdrop, BACKDROPS),
    "size": (_size, ("large", "small")),
    "tilt": (_tilt, TILTS),
    "grain": (_grain, GRAINS),
}


def _both(first: str, second: str) -> tuple[Callable[[Image.Image, str, Rng], np.ndarray], tuple[str, ...]]:
    """Two cues at once. One of them, tint or grain, is laid over a picture that the other has drawn."""
    under, over = (second, first) if first == "tint" else (first, second)

    def paint(picture: Image.Image, value: str, rng: Rng) -> np.ndarray:
        values, plain = dict(zip((first, second), value.split("&"), strict=True)), 255 * (over == "tint")
        drawn = CUES[under][0](picture, values[under], rng)
        layer = CUES[over][0](Image.new("L", picture.size, plain), values[over], rng)
        return drawn * layer if over == "tint" else drawn + layer

    return paint, tuple(f"{a}&{b}" for a in CUES[first][1] for b in CUES[second][1])


def _originals(dataset: str, fashion: Path) -> tuple[np.ndarray, np.ndarray]:
    """Grey pictures, and the name of each one's class."""
    if dataset == "digits":
        digits = load_digits()
        return (digits.images * 255 / 16).astype(np.uint8), digits.target.astype(str)
    pixels, labels = (
        np.frombuffer(gzip.decompress((fashion / f).read_bytes()), np.uint8) for f in FASHION_FILES
    )
    return pixels[16:].reshape(-1, 28, 28), np.array(FASHION_CLASSES.split())[labels[8:]]


def draw(data: Drawn, fashion: Path, folder: Path) -> list[dict[str, str]]:
    """Write the pictures, and return a record of each. Where originals run short, `origin` repeats."""
    originals, labels = _originals(data.dataset, fashion)
    paint, values = _both(*data.cue.split("*")) if "*" in data.cue else CUES[data.cue]
    rng, records = stream(0, data.name), []
    for label in data.classes:
        dealt = np.resize(rng.permutation(np.flatnonzero(labels == label)), (len(values), data.per_group))
        for value, origins in zip(values, dealt, strict=True):
            (folder / "images" / value / label).mkdir(parents=True, exist_ok=True)
            for origin in origins:
                path = f"images/{value}/{label}/{origin}.png"
                pixels = np.broadcast_to(
                    paint(Image.fromarray(originals[origin]), value, rng), (SIDE, SIDE, 3)
                )
                Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8)).save(
                    folder / path, compress_level=1
                )
                records.append({"path": path, "label": label, "cue": value, "origin": str(origin)})
    return records
