"""Last layers without one output per class: a single logit, or many outputs of which the first are used."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from embedkit.core.head import Head
from embedkit.models.backbone import PRETRAINING_OUTPUTS, Backbone

NEVER_CHOSEN = -1e4  # the logit of an unused output, which half precision can still hold


def with_class_outputs(backbone: Backbone, classes: Sequence[str] | None) -> Backbone:
    """Give a model one output per class. A single logit z becomes (0, z), and unused outputs are cut off.

    Args:
        backbone: The model, which is changed in place. Any other kind of last layer is left as it is.
        classes: The two classes of a single logit, the positive one last; or those of the first outputs.
    """
    if not classes or (head := backbone.head()) is None:
        return backbone
    outputs, count = len(head.bias), len(classes)
    if (outputs, count) == (1, 2):
        head = Head(np.pad(head.weight, ((1, 0), (0, 0))), np.pad(head.bias, (1, 0)))
    elif (
        outputs < PRETRAINING_OUTPUTS
        or not 1 < count < outputs
        or not (backbone.checkpoint or backbone.is_local)
    ):
        return backbone
    layer = backbone.set_outputs(count)
    state = {"weight": torch.tensor(head.weight[:count]), "bias": torch.tensor(head.bias[:count])}
    layer.load_state_dict(state, strict=False)
    return replace(backbone, stored_outputs=outputs, class_names=tuple(classes))


def as_stored(head: Head, outputs: int | None) -> Head:
    """Return a head with the user's number of outputs, and the same decisions and probabilities.

    Args:
        head: One output per class.
        outputs: The backbone's `stored_outputs`.
    """
    if outputs == 1:
        return Head(np.diff(head.weight, axis=0), np.diff(head.bias))
    unused = (0, (outputs or len(head.bias)) - len(head.bias))
    return Head(
        np.pad(head.weight, (unused, (0, 0))), np.pad(head.bias, unused, constant_values=NEVER_CHOSEN)
    )


def output_names(classes: Sequence[str], outputs: int | None) -> tuple[str, ...]:
    """Return a name for each output of the head that `as_stored` gives.

    Args:
        classes: The classes, in order.
        outputs: The backbone's `stored_outputs`.
    """
    if outputs == 1:
        return (classes[1],)
    return (*classes, *(f"unused_{index}" for index in range(len(classes), outputs or 0)))
