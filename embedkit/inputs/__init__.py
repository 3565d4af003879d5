"""The kinds of input that a manifest can hold. Each has a file here with its `InputKind` and its `Transform`."""

from collections.abc import Mapping
from typing import Any

from embedkit.inputs.image import PICTURE
from embedkit.inputs.text import TEXT

KINDS = {kind.name: kind for kind in (PICTURE, TEXT)}


def preprocessing_in_words(described: Mapping[str, Any]) -> str:
    """Return a phrase that describes a model's preprocessing.

    Args:
        described: What `Transform.describe` returned. A cache records it without the kind of input.
    """
    return next(filter(None, (kind.in_words(described) for kind in KINDS.values())), "the dataset's own")
