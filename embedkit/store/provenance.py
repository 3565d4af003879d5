"""A cache's provenance, in words."""

from collections.abc import Mapping
from typing import Any


def steps_in_words(steps: Mapping[str, Any]) -> str:
    if "max_length" in steps:
        return f"up to {steps['max_length']} tokens"
    if "crop" not in steps:
        return "the dataset's own"
    resize, crop = ("×".join(map(str, steps[name])) for name in ("resize", "crop"))
    resized = f"resize to {resize}" if steps["squash"] else f"shorter side to {min(steps['resize'])}"
    mean, std = (",".join(f"{value:.3g}" for value in steps[name]) for name in ("mean", "std"))
    return f"{resized} ({steps['interpolation']}), crop {crop}, mean {mean}, std {std}"
