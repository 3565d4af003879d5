"""`demo`: train and repair, on data that needs no download."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from embedkit.api.repair import repair
from embedkit.api.train import train
from embedkit.core.sampling import stream
from embedkit.data.manifest import Data
from embedkit.files import atomic_write, write_text
from embedkit.progress import log
from embedkit.store.results import Results

BACKBONE = "timm:resnet18.tv_in1k"
EPOCHS = 4

SIZE, DIGIT_SIZE, PATCH_SIZE = 80, 72, 160
CLASSES = {"round": (0, 6, 8), "straight": (1, 4, 7)}
BACKGROUNDS = ("temple", "flower")
# Rows per class, and the share of them on the other class's background. No handwritten digit is used twice.
SPLITS = {"train": (220, 0.02), "val": (160, 0.5), "test": (150, 0.5)}


def demo(output: str | Path = "demo") -> Results:
    """Train a model on built-in data with a shortcut, and repair it without attribute labels.

    Args:
        output: The folder for the data, the run, and all that `repair` writes.

    Returns:
        The results of `probe`.
    """
    folder = Path(output)
    if not (folder / "digits").exists():
        _write_digits(folder / "digits")
    data = Data(_without_attribute(folder / "digits" / "manifest.csv"), ["background"])
    log.info("Training on round and straight digits, 98% of them on their class's usual background.")
    train(data, BACKBONE, folder / "run", epochs=EPOCHS, image_size=SIZE, resize=SIZE, augment="crop")
    log.info("Repairing from class labels alone. The background is known only for test, to check the result.")
    return repair(data, folder / "run", folder, describe_with="none").results


def _without_attribute(manifest: Path) -> Path:
    """Write a copy of the manifest in which only test has the background, and return its path."""
    text = re.sub(r",\w+,(train|val)$", r",,\1", manifest.read_text(), flags=re.MULTILINE)
    write_text(copy := manifest.with_name("classes-only.csv"), text)
    return copy


def _write_digits(folder: Path) -> Path:
    """Write the pictures and their manifest into a new folder, and return the manifest's path."""
    from sklearn.datasets import load_digits, load_sample_images

    digits, photographs, rng = load_digits(), load_sample_images().images, stream(0, "digits")
    lines = ["path,label,background,split"]
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        for usual, (label, members) in enumerate(CLASSES.items()):
            unused = iter(rng.permutation(np.flatnonzero(np.isin(digits.target, members))))
            for split, (count, minority_share) in SPLITS.items():
                for place in range(count):
                    row, background = next(unused), 1 - usual if place < count * minority_share else usual
                    _picture(digits.images[row], photographs[background], rng).save(temporary / f"{row}.png")
                    lines.append(f"{row}.png,{label},{BACKGROUNDS[background]},{split}")
        (temporary / "manifest.csv").write_text("\n".join(lines) + "\n")
    return folder / "manifest.csv"


def _picture(digit: np.ndarray, photograph: np.ndarray, rng: np.random.Generator) -> Image.Image:
    top, left = ((side - PATCH_SIZE) // 2 + rng.integers(-80, 80) for side in photograph.shape[:2])
    picture = Image.fromarray(photograph[top : top + PATCH_SIZE, left : left + PATCH_SIZE]).resize(
        (SIZE, SIZE)
    )
    ink = Image.fromarray((digit * 255 / 16).astype(np.uint8)).resize(
        (DIGIT_SIZE, DIGIT_SIZE), Image.Resampling.BICUBIC
    )
    picture = picture.point(lambda value: value // 2)  # white ink must show on the sky too
    margin = (SIZE - DIGIT_SIZE) // 2
    picture.paste("white", (margin, margin), ink)
    return picture
