"""Loading a backbone by name or folder, and saving it. Each library's module provides `load` and `save`."""

import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from embedkit.config import BackboneSpec, given
from embedkit.data.manifest import Manifest
from embedkit.errors import EmbedkitError
from embedkit.inputs import KINDS
from embedkit.models.backbone import Backbone, library_of
from embedkit.models.loaders.checkpoints import load_checkpoint
from embedkit.models.loaders.class_outputs import with_class_outputs
from embedkit.models.loaders.grey import with_stem_channels
from embedkit.store.exported import HEAD_NAME, verify_export
from embedkit.store.results_file import FILE_NAME as RESULTS_FILE
from embedkit.store.run import is_run, open_run

LIBRARIES = {"timm": "timm", "torchvision": "torchvision", "hf": "transformers"}
CHECKPOINT_OPTIONS = ("checkpoint_prefix", "head_prefix", "pooling", "activation")


def load_backbone(spec: BackboneSpec, classifier: bool = False) -> Backbone:
    """Load a model with its preprocessing, and with the user's checkpoint if one is named.

    Args:
        spec: The model's name and options.
        classifier: Make the model end in a linear layer even if it has no trained one.

    Raises:
        EmbedkitError: If the model cannot be found or read, or an option does not suit it.
    """
    spec, names = _with_head_options(spec)
    backbone = load_architecture(spec, classifier)
    if spec.checkpoint:
        backbone = load_checkpoint(backbone, Path(spec.checkpoint), spec, to_train=classifier)
    elif needless := [name for name in ("head_prefix", "activation") if getattr(spec, name)]:
        raise EmbedkitError(f"--{needless[0].replace('_', '-')} describes a --checkpoint. Leave it out.")
    backbone = replace(backbone, class_names=names or backbone.class_names)
    return with_stem_channels(with_class_outputs(backbone, spec.classes))


def load_early(final: Backbone, spec: BackboneSpec, path: Path) -> Backbone:
    """Load an early checkpoint of a model, and read it in the same way.

    Args:
        final: The model with its final weights, which is left unchanged.
        spec: How that was loaded.
        path: The early weights.

    Raises:
        EmbedkitError: If they do not fit.
    """
    if final.checkpoint:
        return load_backbone(replace(spec, checkpoint=path))
    early = load_checkpoint(replace(final, model=deepcopy(final.model)), path, spec)
    return with_class_outputs(early, final.class_names if final.stored_outputs else None)


def load_architecture(spec: BackboneSpec, classifier: bool = False) -> Backbone:
    """Load a library's model with its preprocessing. If a checkpoint is named, this is a classifier to hold it.

    Args:
        spec: The model's name and options.
        classifier: Make the model end in a linear layer even if it has no trained one.

    Raises:
        EmbedkitError: If the model cannot be found or read, or an option does not suit it.
    """
    library, name = _locate(spec.name)
    if spec.checkpoint:  # the pooling is then its head's, which `load_checkpoint` builds
        spec = replace(spec, pooling=None)
    module = import_module(f"embedkit.models.loaders.{library}")
    try:
        backbone = module.load(name, spec, classifier or spec.checkpoint is not None)
    except EmbedkitError:
        raise
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise EmbedkitError(
            f"Cannot load {spec.name}: {reason}. Check the name and the connection, or give weights that you have "
            "as a model folder or with --checkpoint."
        ) from error
    for kind in KINDS.values():
        for option in set(kind.options) - set(backbone.transform.kind.options):
            if getattr(spec, option) is not None:
                flag = f"--{option.replace('_', '-')}"
                raise EmbedkitError(
                    f"{flag} is for {kind.name}s, which {spec.name} does not take. Leave it out."
                )
    return backbone


def write_head_options(folder: Path, classes: Sequence[str], checkpoint: BackboneSpec | None = None) -> None:
    """Record in an export what its library's files cannot say about the head.

    Args:
        folder: The export.
        classes: As for the option of that name.
        checkpoint: How to read the checkpoint in that folder, if it holds the only weights.
    """
    options: dict[str, object] = {"classes": classes}
    if checkpoint:
        options |= {name: getattr(checkpoint, name) for name in CHECKPOINT_OPTIONS}
        options["checkpoint"] = checkpoint.files[0].name
    (folder / HEAD_NAME).write_text(json.dumps(given(options), indent=1))


def _with_head_options(spec: BackboneSpec) -> tuple[BackboneSpec, tuple[str, ...] | None]:
    """The options, with an export's own for those that are not given; and that export's classes."""
    folder = Path(spec.name).expanduser().absolute()
    if not (path := folder / HEAD_NAME).is_file():
        return spec, None
    try:
        saved = json.loads(path.read_bytes())
        options = {name: saved.get(name) for name in CHECKPOINT_OPTIONS} | {
            "classes": tuple(saved["classes"])
        }
        options["checkpoint"] = saved.get("checkpoint") and folder / Path(saved["checkpoint"]).name
    except (ValueError, KeyError, TypeError, AttributeError):
        raise EmbedkitError(f"{path} is damaged. Copy or export the model again.") from None
    unset: dict[str, Any] = {name: value for name, value in options.items() if getattr(spec, name) is None}
    return replace(spec, **unset), options["classes"]


def save_backbone(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write the model, its class names and its preprocessing in its own library's format.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: Where to write. It is created if needed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        library_of(backbone).save(backbone, classes, folder)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error


def require_same_kind(backbone: Backbone, manifest: Manifest) -> None:
    """Check that a model takes the kind of input that the data holds.

    Args:
        backbone: The model.
        manifest: The data.

    Raises:
        EmbedkitError: If the kinds differ, or the data names no inputs.
    """
    if (taken := backbone.transform.kind.name) != (held := manifest.require_inputs().name):
        raise EmbedkitError(
            f"{backbone.name} takes {taken}s, but {manifest.source} holds {held}s. "
            "See `embedkit list backbones`."
        )


def _locate(name: str) -> tuple[str, str]:
    """The loader module for a backbone's name or folder, and the name to give to its `load`."""
    prefix, _, rest = name.partition(":")
    if prefix in LIBRARIES and rest:
        return LIBRARIES[prefix], rest
    folder = Path(name).expanduser().absolute()
    if is_run(folder):
        run = open_run(folder)
        if not run.finished:
            raise EmbedkitError(
                f"The training in {name} is unfinished. Repeat the `embedkit train` command; it resumes."
            )
        run.verify()
        folder = run.model
    verify_export(folder)
    if (folder / RESULTS_FILE).is_file():
        raise EmbedkitError(
            f"{name} holds results, not a model. Make one with `embedkit export {name} -o FOLDER`."
        )
    if not folder.exists() and name.startswith(("/", ".", "~")):
        raise EmbedkitError(f"There is no model folder {name}. Check the path.")
    if any((folder / file).is_file() for file in ("adapter_config.json", "modules.json")):
        return "transformers", f"local-dir:{folder}"
    if not (folder / "config.json").is_file():
        raise EmbedkitError(
            f"Unknown backbone {name!r}. Write timm:NAME, torchvision:NAME or hf:REPOSITORY, or name a model folder "
            "with a config.json. A weights file goes after --checkpoint. See `embedkit list backbones`."
        )
    try:
        config = json.loads((folder / "config.json").read_text())
    except ValueError as error:
        raise EmbedkitError(
            f"{folder / 'config.json'} is not JSON ({error}). Save the model again."
        ) from None
    library = (
        "torchvision"
        if config.get("library") == "torchvision"
        else "timm"
        if "architecture" in config
        else "transformers"
    )
    return library, f"local-dir:{folder}"
