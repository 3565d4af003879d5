"""A first run of a transformers model, which finds those that cannot run and those that padding disturbs."""

from dataclasses import replace

import numpy as np
import torch

from embedkit.errors import EmbedkitError
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone

TEXTS = (
    "The Film was Good",
    "A plot is Never quite very long and not poor but short and the film was not bad",
)
TOLERANCE = 1e-4


@torch.no_grad()
def tried(backbone: Backbone) -> Backbone:
    """The backbone, set to batch only texts of equal length if padding changes its features.

    Convolutions, Fourier transforms and pooling between layers all read the padding, whatever the mask says.

    Args:
        backbone: A model that was just loaded.

    Raises:
        EmbedkitError: If it does not give one vector for each input.
    """
    transform = backbone.transform
    texts = isinstance(transform, TextTransform)
    rows = transform.load([(text,) for text in TEXTS])[0] if texts else [transform.placeholder()]
    try:
        net = backbone.features_net()
        together = net(transform.collate(rows))
        if len(together) != len(rows):
            raise ValueError("it gives several vectors for one input")
        if not isinstance(transform, TextTransform):
            return backbone
        alone = net(transform.collate(rows[:1]))
    except EmbedkitError:
        raise
    except Exception as error:  # a model that needs other inputs fails in any way
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
        raise EmbedkitError(
            f"{backbone.name} cannot run on these inputs: {reason}. Check the image size or the maximum length, "
            f"or choose a model that takes {transform.kind.name}s alone."
        ) from error
    if agree(together[:1].numpy(), alone.numpy()):
        return backbone
    return replace(backbone, transform=replace(transform, pads=False))


def agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether features are equal up to rounding. Values that are not finite pass, and are reported later.

    Args:
        found: Rows × width.
        expected: The same.
    """
    if found.shape != expected.shape:
        return False
    return not np.linalg.norm(found - expected) > TOLERANCE * np.linalg.norm(expected)
