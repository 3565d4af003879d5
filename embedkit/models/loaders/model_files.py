"""Where a transformers model's config, weights and preprocessing lie, and the backbone that they make."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Transform
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.adapters import Adapter, find_adapter
from embedkit.models.loaders.hub import (
    MODULES,
    WEIGHTS,
    local_folder,
    module_folders,
    require_known,
    sources_of,
)
from embedkit.models.loaders.pretrained import CONFIG, State, is_classifier, read_config, read_model
from embedkit.models.loaders.sentence_format import OWN_SETTINGS, SETTINGS

# Settings that describe the head or the file, and leave the features as they are.
NOT_ARCHITECTURE = ("_name_or_path", "id2label", "label2id", "transformers_version", "problem_type")
# These owners hold the Hub's original language models, none of which has sentence-transformers modules.
ORIGINAL_OWNERS = ("", "google-bert", "FacebookAI", "distilbert", "openai-community", "google-t5")


@dataclass(frozen=True, eq=False)
class TransformersBackbone(Backbone):
    """A transformers model, with what else is needed to save it in the form that it came in.

    Attributes:
        adapter: The adapter that was merged into it.
        sentence_model: The `SentenceTransformer` whose modules it shares.
    """

    adapter: Adapter | None = None
    sentence_model: Any = None


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """The parts of a model, which an adapter or a checkpoint spreads over several folders.

    Attributes:
        name: The backbone's repository or folder.
        folder: Its local files.
        config: The model's config.
        weights: A folder of weights, or the weights with an adapter merged in.
        preprocessing: The folders that may hold the tokenizer or the image processor, the preferred one first.
        sources: All that the model is read from.
        adapter: The adapter, if the backbone or the checkpoint is one.
    """

    name: str
    folder: Path
    config: Any
    weights: Path | State
    preprocessing: tuple[Path, ...]
    sources: tuple[Path, ...]
    adapter: Adapter | None = None

    @property
    def takes_pictures(self) -> bool:
        """Whether the model's inputs are pictures."""
        if is_classifier(self.config):
            return "ImageClassification" in self.config.architectures[0]
        return hasattr(self.config, "num_channels") or hasattr(self.config, "vision_config")

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The class of each output, unless the config has only the library's placeholders."""
        return _class_names(self.config)

    def read(self, kind: Any) -> tuple[Any, set[str]]:
        """Load the model, and return it with the keys that the files lack.

        Args:
            kind: An auto class, or the model's own class.
        """
        model, report = read_model(kind, self.weights, self.config)
        return model.eval(), set(report["missing_keys"])

    def backbone(self, transform: Transform, **fields: Any) -> TransformersBackbone:
        """A backbone that is described by these files.

        Args:
            transform: Its preprocessing.
            **fields: Its other attributes.
        """
        settings = self.config.to_dict()
        if isinstance(transform, TextTransform):
            settings["pad_token_id"] = transform.tokenizer.pad_token_id
        return TransformersBackbone(
            name=self.name if Path(self.name).is_dir() else f"hf:{self.name}",
            library="transformers",
            transform=transform,
            architecture={key: value for key, value in settings.items() if key not in NOT_ARCHITECTURE},
            sources=self.sources,
            adapter=self.adapter,
            **fields,
        )


def find_files(name: str, spec: BackboneSpec) -> ModelFiles:
    """Locate a model's parts, and download them if need be.

    Args:
        name: A repository or a folder.
        spec: Its checkpoint may be a folder of Trainer or an adapter, whose settings then take precedence.

    Raises:
        EmbedkitError: If a part is missing, or the checkpoint belongs to another model.
    """
    folder = local_folder(name)
    if adapter := find_adapter(folder):
        sources = (*sources_of(name), *sources_of(adapter.base))
        config, weights = adapter.merged()
        files = ModelFiles(name, folder, config, weights, (folder, adapter.base_folder), sources, adapter)
        _take_class_names(config, folder)
    else:
        # Older sentence-transformers models keep the transformer in a subfolder.
        own = folder if (folder / CONFIG).is_file() else folder / next(iter(module_folders(folder)), "")
        if not (own / CONFIG).is_file():
            raise EmbedkitError(f"{name} has no {CONFIG} of a transformers model. Choose another backbone.")
        files = ModelFiles(name, folder, read_config(own), own, (own,), sources_of(name))
        require_known(name, folder, _deciding_files(files, spec))
    return _with_checkpoint(files, Path(spec.checkpoint)) if spec.checkpoint else files


def _deciding_files(files: ModelFiles, spec: BackboneSpec) -> list[str]:
    """The files whose absence would change the features without an error."""
    if files.takes_pictures:
        return []
    own = files.preprocessing[0].relative_to(files.folder)
    names = [str(own / "tokenizer_config.json")]
    if is_classifier(files.config):
        return names
    if not (modules := module_folders(files.folder)):
        overridden = spec.max_length and (spec.pooling or spec.checkpoint)
        return names if overridden or files.name.rpartition("/")[0] in ORIGINAL_OWNERS else [*names, MODULES]
    names += [OWN_SETTINGS, str(own / SETTINGS)]
    return names + [str(Path(path, CONFIG)) for path, kind in modules.items() if kind != "Normalize"]


def _with_checkpoint(files: ModelFiles, path: Path) -> ModelFiles:
    if adapter := find_adapter(path, files.adapter.base if files.adapter else files.name):
        _take_class_names(files.config, adapter.folder)
        preprocessing, sources = (adapter.folder, *files.preprocessing), (*files.sources, adapter.folder)
        return replace(files, preprocessing=preprocessing, sources=sources, adapter=adapter)
    if not path.is_dir():
        if any(kind.fullmatch(path.name) for kind in WEIGHTS):
            _take_class_names(files.config, path.parent)
        return files
    if not (path / CONFIG).is_file():  # Trainer writes none for a model of the user's own class
        return files
    config = read_config(path)
    # A class of the user's own may have a head under any name.
    headless = not is_classifier(config) and any(
        hasattr(transformers, name) for name in config.architectures or ()
    )
    if config.model_type != files.config.model_type or headless:
        raise EmbedkitError(
            f"{path} is not a {files.config.model_type} classifier. Give it as --backbone, with no --checkpoint."
        )
    return replace(files, config=config, preprocessing=(path, *files.preprocessing))


def _class_names(config: Any) -> tuple[str, ...] | None:
    names = config.id2label or {}  # PVT's config may have none
    labels = tuple(str(names[index]) for index in range(len(names)))
    return None if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def _take_class_names(config: Any, folder: Path) -> None:
    """Copy the class names from a config that lies beside trained weights."""
    try:
        beside = read_config(folder) if (folder / CONFIG).is_file() else None
    except (OSError, ValueError, TypeError):  # a training script's own config.json
        return
    if beside and _class_names(beside):
        config.id2label, config.label2id = beside.id2label, beside.label2id
