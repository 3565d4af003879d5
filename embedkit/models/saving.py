"""Writing a repaired model: in its library's format, and in the layout of the user's own checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from embedkit.config import NO_HEAD, BackboneSpec
from embedkit.core.head import Head
from embedkit.errors import EmbedkitError
from embedkit.models.backbone import Backbone
from embedkit.models.export import needs_bias, with_head
from embedkit.models.loaders import load_architecture, save_backbone, write_head_options
from embedkit.models.loaders.checkpoints import Checkpoint
from embedkit.models.loaders.class_outputs import as_stored, output_names
from embedkit.models.loaders.grey import GreyTransform
from embedkit.models.loaders.weight_files import copy_with
from embedkit.progress import log


@dataclass(frozen=True)
class Saved:
    """The forms in which a model was written.

    Attributes:
        native: Whether its library loads the folder.
        checkpoint: Loads the copy of the user's checkpoint. None if there is no copy.
        rounded: Whether that copy holds the head in fewer than 32 bits, as the user's file does.
    """

    native: bool
    checkpoint: BackboneSpec | None = None
    rounded: bool = False


def save_repaired(
    backbone: Backbone, head: Head, classes: tuple[str, ...], kept: bool, folder: Path
) -> Saved:
    """Write a model with a new last layer, which has as many outputs as the user's had.

    Args:
        backbone: The model. It is changed in place, and must not be used afterwards.
        head: The new layer, with one output per class.
        classes: Those classes.
        kept: Whether the model's own head was audited, so that the classes are in its order.
        folder: Where to write. It is created if needed.

    Raises:
        EmbedkitError: If neither the library's classifier nor the user's last layer can hold the head.
    """
    source, outputs = backbone.checkpoint, backbone.stored_outputs
    # Of the libraries, only timm can be told to build a stem of one channel.
    other_stem = isinstance(backbone.transform, GreyTransform) and backbone.library != "timm"
    if source and source.layers and (source.rebuilt or other_stem):
        return _save_checkpoint_alone(source, head, classes, kept, folder)
    stored = as_stored(head, outputs)
    save_backbone(with_head(backbone, stored), output_names(classes, outputs), folder)
    if outputs:
        write_head_options(folder, classes)
    if not (kept and source and source.layers and source.copyable):
        return Saved(native=True)
    if reason := _why_unfit(source, stored):
        log.warning("%s, so the model is written only in its library's format.", reason)
        return Saved(native=True)
    return replace(_copy_checkpoint(source, stored, classes, folder), native=True)


def _save_checkpoint_alone(
    source: Checkpoint, head: Head, classes: tuple[str, ...], kept: bool, folder: Path
) -> Saved:
    outputs = source.layers[-1].outputs
    stored = as_stored(head, outputs) if kept or (outputs, len(classes)) == (1, 2) else head
    if reason := _why_unfit(source, stored):
        raise EmbedkitError(
            f"{reason}, so nothing was exported. Extract with --head-prefix {NO_HEAD} to repair the trunk alone, "
            "or apply `Result.head` to the features in your own code."
        )
    if not kept:
        log.warning("The new outputs are in the order %s, which may not be the old one.", ", ".join(classes))
    # The library's files give the architecture and the preprocessing. Their weights are not the user's.
    save_backbone(load_architecture(source.spec), classes, folder)
    for path in list(folder.glob("model*.safetensors*")):
        path.unlink()
    saved = _copy_checkpoint(source, stored, classes, folder)
    write_head_options(folder, classes, saved.checkpoint)
    return saved


def _why_unfit(source: Checkpoint, stored: Head) -> str | None:
    last = source.layers[-1]
    if not source.copyable:
        return f"{source.path} is not one file with the whole model"
    if last.outputs != len(stored.bias):
        return f"The layer {last.name} has {last.outputs:,} outputs, not the {len(stored.bias):,} of the new head"
    if "bias" not in last.state and needs_bias(stored):
        return f"The layer {last.name} has no bias, which the new head needs"
    return None


def _copy_checkpoint(source: Checkpoint, stored: Head, classes: tuple[str, ...], folder: Path) -> Saved:
    last, target = source.layers[-1], folder / f"checkpoint{source.path.suffix}"
    changes = {
        key: torch.tensor(getattr(stored, part)) for part, key in zip(last.state, last.keys, strict=True)
    }
    copy_with(source.path, changes, target)
    spec = replace(source.spec, checkpoint=target, classes=classes, head=True, early=())
    return Saved(False, spec, last.state["weight"].element_size() < 4)
