"""Picture models whose first convolution takes one channel."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torch import nn
from typing_extensions import override

from embedkit.inputs.base import Batch
from embedkit.inputs.image import ImageTransform
from embedkit.models.backbone import Backbone


@dataclass(frozen=True)
class GreyTransform(ImageTransform):
    """Gives one channel, Pillow's luma. Its `mean` and `std` have one number each."""

    @override
    def fit(self, picture: Image.Image) -> np.ndarray:
        return super().fit(picture.convert("L"))

    @override
    def collate(self, loaded: Sequence[np.ndarray]) -> Batch:
        # Augmented pictures and the placeholder are still RGB.
        return super().collate([np.asarray(Image.fromarray(each).convert("L"))[..., None] for each in loaded])


def stem_of(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    """Return the name of a model's first convolution and that layer, or None if it has none.

    Args:
        model: Any model.
    """
    return next(((name, part) for name, part in model.named_modules() if isinstance(part, nn.Conv2d)), None)


def narrow_stem(model: nn.Module) -> None:
    """Make a model take one channel, so that such weights can be loaded into it.

    Args:
        model: A model that starts with a convolution. It is changed in place.
    """
    _, stem = stem_of(model) or ("", None)
    assert stem is not None
    stem.weight, stem.in_channels = nn.Parameter(stem.weight.detach()[:, :1].clone()), 1
    for part in (*model.modules(), getattr(model, "config", None)):  # transformers checks the count itself
        if getattr(part, "num_channels", None) == 3:
            part.num_channels = 1  # type: ignore[union-attr, assignment]


def with_stem_channels(backbone: Backbone) -> Backbone:
    """Return a backbone that is fed grey pictures if its first convolution takes one channel.

    The means and deviations of red, green and blue are averaged, as timm's loader does.

    Args:
        backbone: Any backbone.
    """
    transform, stem = backbone.transform, stem_of(backbone.model)
    if not isinstance(transform, ImageTransform) or stem is None or stem[1].in_channels != 1:
        return backbone
    averaged: dict[str, Any] = {
        name: (round(float(np.mean(getattr(transform, name))), 8),) for name in ("mean", "std")
    }
    return replace(backbone, transform=GreyTransform(**asdict(transform) | averaged))
