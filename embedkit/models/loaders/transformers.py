"""transformers and sentence-transformers models, by name or from a folder.

Features never depend on a weight that the model's files lack.
"""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils import cached_file

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError, some
from embedkit.inputs.base import Batch, Transform
from embedkit.inputs.image import ImageTransform
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone, Forward, hub_sources, last_linear, pool
from embedkit.models.loaders.processors import as_processor, image_transform, text_transform
from embedkit.progress import log

NO_REMOTE_CODE = {"trust_remote_code": False}
# Settings that describe the head or the file, and leave the features as they are.
NOT_ARCHITECTURE = ("_name_or_path", "id2label", "label2id", "transformers_version", "problem_type")
SENTENCE_POOLINGS = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}

HEAD_FOLDER = "Classifier"
UNIT_LENGTH = ", unit length"  # ends the name of a pooling that normalises
MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's progress bars, and its report of missing weights, which the loader checks itself."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@quietly()
def load(name: str, spec: BackboneSpec, classifier: bool) -> Backbone:
    """Load a model of pictures or texts: with its classifier if it has one, and otherwise with a pooling.

    Args:
        name: A repository or `local-dir:FOLDER`.
        spec: The options. With a checkpoint, no pretrained weights are loaded.
        classifier: Give the model a last layer even if it has no trained one.

    Raises:
        EmbedkitError: If weights that the features need are missing, or an option does not suit the model.
    """
    name = name.removeprefix("local-dir:")
    config = transformers.AutoConfig.from_pretrained(name, **NO_REMOTE_CODE)
    pictures = hasattr(config, "num_channels") or hasattr(config, "vision_config")
    kind = (
        transformers.AutoModelForImageClassification
        if pictures
        else transformers.AutoModelForSequenceClassification
    )
    fine_tuned = any(
        known.endswith(("SequenceClassification", "ImageClassification"))
        for known in config.architectures or ()
    )
    sentence = {} if pictures or fine_tuned else _sentence_settings(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, **NO_REMOTE_CODE) if pictures else None
    transform = (
        image_transform(processor, spec)
        if pictures
        else text_transform(name, config, sentence.get("max_length"), spec)
    )
    if isinstance(transform, TextTransform):
        config.pad_token_id = transform.tokenizer.pad_token_id
    backbone = partial(
        Backbone,
        name=name if Path(name).is_dir() else f"hf:{name}",
        library="transformers",
        transform=transform,
        architecture={key: value for key, value in config.to_dict().items() if key not in NOT_ARCHITECTURE},
        sources=(Path(name),) if Path(name).is_dir() else hub_sources(name),
        processor=processor,
    )
    own_head = None if spec.pooling or spec.checkpoint else sentence.get("head")
    must_classify = (classifier and not own_head) or spec.checkpoint is not None
    pooling = spec.pooling or (None if must_classify else sentence.get("pooling"))
    if must_classify and spec.pooling:
        raise EmbedkitError("A transformers classifier keeps its own pooling. Leave out --pooling.")
    if must_classify or (not pooling and type(config) in kind._model_mapping):
        model, missing = (
            (kind.from_config(config, dtype=torch.float32, **NO_REMOTE_CODE), set())
            if spec.checkpoint
            else _read(kind, name, config)
        )
        last = last_linear(model) or ""
        untrained = {key for key in missing if not key.startswith(f"{last}.")}
        _require_loaded(
            name,
            {
                key
                for key in untrained
                if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key
            },
        )
        if must_classify or not untrained:
            return backbone(
                model=model.eval(),
                forward=partial(_logits, call_arguments(model, transform)),
                last_layers=(last,),
                class_names=_class_names(config),
                trained_head=not missing,
            )
    model, missing = _read(transformers.AutoModel, name, config)
    model = getattr(model, "vision_model", model) if pictures else model
    model = model.get_encoder() if config.is_encoder_decoder else model
    pooling = pooling or "mean"
    _require_loaded(name, {key for key in missing if "pooler" not in key or pooling == "pooler"})
    for key in {key.rpartition(".")[0] for key in missing}:
        model.set_submodule(key, torch.nn.Identity())  # its random weights would change the fingerprint
    unit = bool(sentence.get("normalize")) and not spec.pooling
    forward = partial(_pooled, call_arguments(model, transform), pooling, unit)
    pooled = backbone(
        model=model.eval(), forward=forward, last_layers=(), pooling=pooling + (UNIT_LENGTH if unit else "")
    )
    if not own_head:
        return pooled
    return replace(_ending_in(_read_head(own_head), pooled), class_names=_class_names(config))


def _class_names(config: Any) -> tuple[str, ...] | None:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return None if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def _ending_in(head: torch.nn.Linear, pooled: Backbone) -> Backbone:
    pooled.model.add_module("classifier", head)
    return replace(pooled, forward=partial(_classified, pooled.forward), last_layers=("classifier",))


def _classified(pooled: Forward, model: Any, batch: Batch) -> torch.Tensor:
    return model.classifier(pooled(model, batch))


def as_classifier(backbone: Backbone, width: int, needs_bias: bool) -> Backbone | None:
    """A model with the same features and a last layer that can be saved. None if no format can hold one.

    Args:
        backbone: The model, which may be changed in place.
        width: The width of the features.
        needs_bias: Whether the layer must have a bias.
    """
    if (linear := backbone.linear) is not None and (linear.bias is not None or not needs_bias):
        return backbone
    if not isinstance(backbone.transform, TextTransform):
        return None
    if (
        linear is not None
    ):  # the classifiers of GPT-2 and similar models have no bias, and read the last token
        forward = partial(_pooled, {}, "last", False)
        backbone = replace(backbone, model=backbone.model.base_model, forward=forward, pooling="last")
    if str(backbone.pooling).removesuffix(UNIT_LENGTH) not in MODES:
        return None
    return _ending_in(torch.nn.Linear(width, 1), backbone)


def _read(kind: Any, name: str, config: Any) -> tuple[Any, set[str]]:
    model, report = kind.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE
    )
    return model, set(report["missing_keys"])


def _require_loaded(name: str, missing: set[str]) -> None:
    if missing:
        raise EmbedkitError(
            f"{name} has no weights for {some(sorted(missing))}, so its features would be random. "
            "Check the files, or choose a --pooling that does not need them."
        )


def _json(name: str, file: str) -> Any:
    path = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return json.loads(Path(path).read_text()) if path else {}


def _sentence_settings(name: str) -> dict[str, Any]:
    """The pooling, normalising and length that a sentence-transformers model declares."""
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in _json(name, "modules.json")}
    if "Pooling" not in modules:
        return {}
    settings = _json(name, f"{modules['Pooling']}/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, chosen in settings.items() if chosen is True]
    pooling = next(
        (SENTENCE_POOLINGS[m] for m in [str(settings.get("pooling_mode")), *modes] if m in SENTENCE_POOLINGS),
        "mean",
    )
    exported = modules.get("Dense") == HEAD_FOLDER
    if "Dense" in modules and not exported:
        log.info("%s: the features are the %s-pooled tokens, before the model's dense layers.", name, pooling)
    order = list(modules)
    normalize = "Normalize" in order and "Dense" not in order[: order.index("Normalize")]
    return {
        "pooling": pooling,
        "normalize": normalize,
        "head": exported and cached_file(name, f"{HEAD_FOLDER}/model.safetensors"),
        "max_length": _json(name, "sentence_bert_config.json").get("max_seq_length"),
    }


def call_arguments(model: Any, transform: Transform) -> dict[str, bool]:
    """The keyword arguments that a model needs besides its inputs.

    A vision transformer must be told to interpolate its position embeddings for another image size than its own.

    Args:
        model: The library's model.
        transform: The preprocessing that it gets.
    """
    interpolates = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    if (
        isinstance(transform, ImageTransform)
        and interpolates
        and transform.crop != (model.config.image_size,) * 2
    ):
        return {"interpolate_pos_encoding": True}
    return {}


def _logits(extras: dict[str, bool], model: Any, batch: Batch) -> torch.Tensor:
    return model(**batch, **extras).logits


def _pooled(extras: dict[str, bool], how: str, unit: bool, model: Any, batch: Batch) -> torch.Tensor:
    output = model(**batch, **extras)
    hidden = output.last_hidden_state
    if (how == "pooler" and getattr(output, "pooler_output", None) is None) or (
        how == "cls" and hidden.ndim == 4
    ):
        raise EmbedkitError(f"This model has no {how!r} pooling. Choose mean or max.")
    if how == "pooler":
        return output.pooler_output
    prefix = hasattr(getattr(model, "embeddings", None), "cls_token") + getattr(
        model.config, "num_register_tokens", 0
    )
    pooled = pool(
        hidden.flatten(2).mT if hidden.ndim == 4 else hidden, batch.get("attention_mask"), how, prefix
    )
    return torch.nn.functional.normalize(pooled) if unit else pooled


@quietly()
def save(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write a folder for `from_pretrained`, with the preprocessing that embedkit used.

    A pooled text model is written as a sentence-transformers model whose last module is the head.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: An existing folder.
    """
    model: Any = backbone.model
    if backbone.pooling and isinstance(backbone.transform, TextTransform) and backbone.linear:
        _write_modules(folder, backbone.pooling, backbone.transform.max_length, backbone.linear)
        model = backbone.features_net().model
        if backbone.architecture.get("is_encoder_decoder"):  # its encoder alone cannot be loaded by name
            model = transformers.AutoModel.from_pretrained(
                backbone.name.removeprefix("hf:"), **NO_REMOTE_CODE
            )
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    model.save_pretrained(folder)
    if isinstance(backbone.transform, TextTransform):
        backbone.transform.tokenizer.model_max_length = backbone.transform.max_length
        backbone.transform.tokenizer.save_pretrained(folder)
    elif isinstance(backbone.transform, ImageTransform):
        as_processor(backbone.transform, backbone.processor).save_pretrained(folder)


def _write_modules(folder: Path, pooling: str, max_length: int, head: nn.Linear) -> None:
    """Add the pooling and the head as sentence-transformers modules, under names that old and new releases read."""
    how = pooling.removesuffix(UNIT_LENGTH)
    normalize = {"Normalize": "2_Normalize"} if how != pooling else {}
    paths = {"Transformer": "", "Pooling": "1_Pooling", **normalize, "Dense": HEAD_FOLDER}
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": head.in_features,
            **{f"pooling_mode_{mode}": name == how for name, mode in MODES.items()},
        },
        f"{HEAD_FOLDER}/config.json": {
            "in_features": head.in_features,
            "out_features": head.out_features,
            "bias": True,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
    save_file(head.state_dict(prefix="linear."), folder / HEAD_FOLDER / "model.safetensors")


def _read_head(path: str) -> nn.Linear:
    state = {key.removeprefix("linear."): tensor for key, tensor in load_file(path).items()}
    classes, width = state["weight"].shape
    head = nn.Linear(width, classes)
    head.load_state_dict(state)
    return head
