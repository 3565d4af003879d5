"""A small data set with a shortcut, made from the digits and the two photographs that ship with scikit-learn."""

from pathlib import Path

import numpy as np
from PIL import Image

from embedkit.core.streams import stream
from embedkit.store.files import replacing

SIZE, DIGIT_SIZE, PATCH_SIZE = 80, 72, 160
CLASSES = {"round": (0, 6, 8), "straight": (1, 4, 7)}
BACKGROUNDS = ("temple", "flower")
# Rows per class, and the share of them on the other class's background. No handwritten digit is used twice.
SPLITS = {"train": (220, 0.02), "val": (160, 0.5), "test": (150, 0.5)}


def write_digits(folder: Path) -> Path:
    """Write the pictures and their manifest into a new folder, and return the manifest's path."""
    from sklearn.datasets import load_digits, load_sample_images

    digits, photographs, rng = load_digits(), load_sample_images().images, stream(0, "digits")
    lines = ["path,label,background,split"]
    with replacing(folder) as temporary:
        temporary.mkdir()
        for usual, (label, members) in enumerate(CLASSES.items()):
            unused = iter(rng.permutation(np.flatnonzero(np.isin(digits.target, members))))
            for split, (count, odd_share) in SPLITS.items():
                for place in range(count):
                    row, background = next(unused), 1 - usual if place < count * odd_share else usual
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
