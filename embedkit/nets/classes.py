"""Matching a model's outputs to a manifest's labels. The order is never guessed."""

from collections.abc import Sequence

from embedkit.errors import EmbedkitError, some
from embedkit.nets.backbone import Backbone
from embedkit.nets.options import BackboneSpec
from embedkit.store.manifest import likeness_key, tidy

PRETRAINING_OUTPUTS = 1000  # a head this large that fits no labels is ImageNet's


def class_order(
    backbone: Backbone, spec: BackboneSpec, labels: Sequence[str], insist: bool
) -> tuple[str, ...] | None:
    """The class of each output, spelt as in `labels`; None if the head belongs to another task.

    With `insist`, the model is the user's own, so a head that does not fit is an error.
    """
    head = backbone.head()
    if head is None or not spec.head:
        if spec.classes or spec.early:
            raise EmbedkitError(f"--classes and --early need a head, and none is taken from {backbone.name}.")
        return None
    outputs, names = len(head.bias), spec.classes or backbone.class_names
    spelling = {likeness_key(label): label for label in labels}
    order = tuple(spelling.get(likeness_key(tidy(name)), tidy(name)) for name in names or ())
    fits = len(set(order)) == len(order) == outputs and set(labels) <= set(order)
    if fits and (spec.classes or insist or outputs == len(labels) or outputs < PRETRAINING_OUTPUTS):
        return order
    if not (
        spec.classes or spec.early or outputs == len(labels) or (insist and outputs < PRETRAINING_OUTPUTS)
    ):
        return None
    if outputs == 1:
        raise EmbedkitError(
            f"{backbone.name} has one output, not one per class. Add --no-head to take the features alone."
        )
    called = f"named {some(names, 10)}" if names else "with no names"
    raise EmbedkitError(
        f"{backbone.name} has {outputs} outputs, {called}, and the data's classes are {some(labels, 10)}. List the "
        "class of each output in the model's order, as in --classes A,B, or add --no-head to take the features alone."
    )
