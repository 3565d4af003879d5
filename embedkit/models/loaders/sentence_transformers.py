"""sentence-transformers models. The library builds the modules, and embedkit's own batches run through them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Batch
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.hub import module_folders
from embedkit.models.loaders.model_files import ModelFiles, TransformersBackbone
from embedkit.models.loaders.outputs import call_arguments, ending_in
from embedkit.models.loaders.pretrained import LOCAL, drop_untrained_pooler, part_of
from embedkit.models.loaders.processors import text_transform
from embedkit.models.loaders.sentence_format import OWN_SETTINGS, has_head, write_head
from embedkit.models.loaders.trial import TEXTS, agree

POOLINGS = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
UNIT_LENGTH = ", unit length"  # ends the name of a pooling that normalises
LATER_MODULES = "sentence_modules"  # the transformer's attribute that holds the modules after it


def load_sentence_model(files: ModelFiles, spec: BackboneSpec) -> Backbone:
    """Load a model whose features are what `encode` gives. An export keeps its head.

    Args:
        files: A model with a modules.json.
        spec: May override the length.

    Raises:
        EmbedkitError: If weights are missing, or embedkit's batches do not give the library's features.
    """
    missing = files.read(transformers.AutoModel)[1]  # sentence-transformers does not report them
    model = _build(files)
    head = model.pop(-1).linear if has_head(files.folder) else None
    if files.adapter:  # merged, it runs faster and can be saved whole
        model[0].model = files.read(type(model[0].auto_model))[0]
    whole, later = model[0].auto_model, list(model)[1:]
    # An encoder that was saved without its decoder has the same weights, by name, as with a --pooling.
    encoder_only = files.config.is_encoder_decoder and not hasattr(whole, "decoder")
    if (
        head
        and files.config.is_encoder_decoder
        and not encoder_only
        and not (files.folder / OWN_SETTINGS).exists()
    ):
        raise EmbedkitError(
            f"sentence-transformers runs the decoder of a {files.config.model_type} model too, so it cannot hold a "
            "head on the encoder's tokens. Use a fine-tuned classifier, as from `embedkit train`."
        )
    trunk = getattr(whole, "encoder", whole) if encoder_only else whole
    drop_untrained_pooler(files.name, trunk, part_of(whole, trunk, missing & whole.state_dict().keys()))
    prompt = model.prompts.get(model.default_prompt_name) or ""
    transform = text_transform(files.name, model.tokenizer, files.config, model.max_seq_length, spec)
    transform = replace(transform, prompt=prompt)
    prompt_length = model.preprocess(TEXTS[:1], prompt=prompt).get("prompt_length")
    forward = partial(_encoded, call_arguments(trunk, transform), prompt_length, model.truncate_dim)
    model.max_seq_length = transform.max_length
    expected = model.encode(list(TEXTS), batch_size=1, show_progress_bar=False)
    trunk.add_module(LATER_MODULES, nn.ModuleList(later))
    backbone: Backbone = files.backbone(
        transform, model=trunk, forward=forward, last_layers=(), sentence_model=model
    )
    backbone = _described(backbone, later, model.truncate_dim)
    _require_features(backbone, expected)
    return replace(ending_in(head, backbone), class_names=files.class_names) if head else backbone


def save_sentence_model(backbone: TransformersBackbone, folder: Path) -> None:
    """Write the library's own modules, followed by the head.

    Args:
        backbone: A model from `load_sentence_model` that ends in a head.
        folder: An existing folder.
    """
    assert backbone.linear
    model, head = backbone.sentence_model, deepcopy(backbone.linear)
    if model.truncate_dim:  # `encode` truncates last, so the head ignores the other dimensions instead
        model.truncate_dim = None
        width = model.get_embedding_dimension()
        head.weight = nn.Parameter(nn.functional.pad(head.weight, (0, width - head.in_features)))
        head.in_features = width
    with _without(backbone.model, LATER_MODULES, *backbone.last_layers):
        model.save(str(folder), create_model_card=False)
    write_head(folder, head)


def _build(files: ModelFiles) -> Any:
    if (first := next(iter(module_folders(files.folder).values()))) != "Transformer":
        raise EmbedkitError(
            f"{files.name} starts with a {first} module, not a transformer. Compute the features with `encode`, "
            "and use `embedkit import`."
        )
    logger = logging.getLogger("sentence_transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it announces the default prompt as a warning
    try:
        options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}, **LOCAL}
        return SentenceTransformer(str(files.folder), **options).eval()  # type: ignore[arg-type]
    except (TypeError, ImportError, AttributeError) as error:  # `load_backbone` words a ValueError
        raise ValueError(f"sentence-transformers cannot build its modules ({error})") from error
    finally:
        logger.setLevel(level)


def _encoded(
    arguments: dict[str, bool], prompt_length: int | None, width: int | None, model: Any, batch: Batch
) -> torch.Tensor:
    output = model(**batch, **arguments)
    features: dict[str, Any] = {**batch, "token_embeddings": output.last_hidden_state}
    if "hidden_states" in output:
        features["all_layer_embeddings"] = output.hidden_states
    if prompt_length:
        features["prompt_length"] = prompt_length
    for module in getattr(model, LATER_MODULES):
        features = module(features)
    return features["sentence_embedding"][:, :width]


def _described(backbone: Backbone, modules: list[Any], width: int | None) -> Backbone:
    """Name the pooling. Unless that name says everything, the modules' settings join the fingerprint."""
    assert isinstance(backbone.transform, TextTransform)
    kinds = [type(module).__name__ for module in modules]
    plain = kinds in (["Pooling"], ["Pooling", "Normalize"]) and not width and not backbone.transform.prompt
    if plain and (how := POOLINGS.get(modules[0].pooling_mode)):
        return replace(backbone, pooling=how + (UNIT_LENGTH if "Normalize" in kinds else ""))
    settings = [[kind, module.get_config_dict()] for kind, module in zip(kinds, modules, strict=True)]
    architecture = backbone.architecture | {LATER_MODULES: settings, "truncate_dim": width}
    return replace(backbone, pooling="sentence embedding", architecture=architecture)


@torch.no_grad()
def _require_features(backbone: Backbone, expected: np.ndarray) -> None:
    transform, net = backbone.transform, backbone.logits_net()
    rows = transform.load([(text,) for text in TEXTS])[0]
    try:
        same = agree(torch.cat([net(transform.collate([row])) for row in rows]).numpy(), expected)
    except (KeyError, AttributeError, TypeError):
        same = False
    if not same:
        raise EmbedkitError(
            f"{backbone.name} prepares or routes its texts in a way that embedkit cannot reproduce, such as by a chat "
            "template. Compute the features with `encode`, and use `embedkit import`."
        )


@contextmanager
def _without(model: nn.Module, *names: str) -> Iterator[None]:
    """Take submodules off a model for a while, so that they are not saved among its weights."""
    taken = {name: model._modules.pop(name) for name in names}
    try:
        yield
    finally:
        model._modules.update(taken)
