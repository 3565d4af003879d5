"""What `extract` says about a model: which weights it loaded, what the features are, and what became of the head."""

from embedkit.config import BackboneSpec
from embedkit.errors import some
from embedkit.models.backbone import PRETRAINING_OUTPUTS, Backbone
from embedkit.models.loaders.heads import head_in_words

POOLINGS = {
    "cls": "the first token (cls)",
    "mean": "the mean of the last hidden layer",
    "max": "the maximum of the last hidden layer",
    "last": "the last token",
    "pooler": "the pooler's output",
}


def statement(
    backbone: Backbone, spec: BackboneSpec, classes: tuple[str, ...] | None
) -> tuple[list[str], list[str]]:
    """Describe a loaded model.

    Args:
        backbone: The model, before a head for another task is dropped.
        spec: Its options.
        classes: The class of each output, or None if the head is not kept.

    Returns:
        Sentences on the weights, the features and the head; and warnings of what the user's file holds in vain.
    """
    source, head = backbone.checkpoint, f"Head: {_head(backbone, spec, classes)}."
    lines = [f"Weights: {_weights(backbone)}.", f"Features taken: {_features(backbone)}."]
    warnings: list[str] = []
    lost = source is not None and backbone.trained_head and spec.head and not classes
    (warnings if lost else lines).append(head)
    if source and source.unused:
        warnings.append(f"Not used from {source.path.name}: {some(source.unused, 4)}.")
    return lines, warnings


def _weights(backbone: Backbone) -> str:
    if (source := backbone.checkpoint) is None:
        return f"those of {backbone.name}"
    return f"{source.path}{f', under {source.root!r}' if source.root else ''}, in {backbone.name}"


def _features(backbone: Backbone) -> str:
    source = backbone.checkpoint
    pooling = POOLINGS.get(backbone.pooling, backbone.pooling) if backbone.pooling else None
    if source and source.layers:
        steps = head_in_words(source.layers, source.spec.activation).rpartition(", ")[0]
        origin = pooling or "the library's own pooling"
        return f"the input of {source.layers[-1].name}, which is {origin}{f' after {steps}' if steps else ''}"
    if pooling or not backbone.last_layers:
        return pooling or "the model's output"
    return f"the input of the last layer, {' and '.join(backbone.last_layers)}"


def _head(backbone: Backbone, spec: BackboneSpec, classes: tuple[str, ...] | None) -> str:
    if classes and backbone.stored_outputs == 1:
        return f"kept. Its one logit is read as {classes[1]} above zero, and as {classes[0]} below"
    if classes:
        cut = (
            f" The other {backbone.stored_outputs - len(classes):,} are ignored"
            if backbone.stored_outputs
            else ""
        )
        return f"kept, with outputs for {some(classes)}{'.' if cut else ''}{cut}"
    if not spec.head:
        return "not kept, as asked"
    if (head := backbone.head()) is None:
        if backbone.trained_head and backbone.last_layers and not backbone.linear:
            return "not kept, since the model does not end in one linear layer"
        return "not kept, since --pooling replaces it" if spec.pooling else "none was loaded"
    outputs = len(head.bias)
    own = backbone.checkpoint or backbone.is_local or outputs < PRETRAINING_OUTPUTS
    hint = ". If it was trained on yours, list them with --classes" if own else ""
    return f"not kept, since its outputs ({outputs:,}) are not known to be the data's classes{hint}"
