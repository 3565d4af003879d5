"""Loading a backbone by name or folder, and saving it. Each library's module provides `load` and `save`."""

import json
from importlib import import_module
from pathlib import Path

from safetensors import SafetensorError

from embedkit.config import BackboneSpec
from embedkit.data.manifest import Manifest
from embedkit.errors import EmbedkitError
from embedkit.inputs import KINDS
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.checkpoints import load_checkpoint
from embedkit.store.exported import verify_export
from embedkit.store.results import FILE_NAME as RESULTS_FILE
from embedkit.store.run import is_run, open_run

LIBRARIES = {"timm": "timm", "torchvision": "torchvision", "hf": "transformers"}


def load_backbone(spec: BackboneSpec, classifier: bool = False) -> Backbone:
    """Load a model with its preprocessing, and with the user's checkpoint if one is named.

    Args:
        spec: The model's name and options.
        classifier: Make the model end in a linear layer even if it has no trained one.

    Raises:
        EmbedkitError: If the model cannot be found or read, or an option does not suit it.
    """
    library, name = _locate(spec.name)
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
    return (
        load_checkpoint(backbone, Path(spec.checkpoint), spec.checkpoint_prefix)
        if spec.checkpoint
        else backbone
    )


def save_backbone(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write the model, its class names and its preprocessing in its own library's format.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: Where to write. It is created if needed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        import_module(f"embedkit.models.loaders.{backbone.library}").save(backbone, classes, folder)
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
