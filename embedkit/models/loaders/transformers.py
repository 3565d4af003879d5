"""transformers models, by name or from a folder: choosing their features, and saving them with a head.

Features never depend on a weight that the model's files lack.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Transform
from embedkit.inputs.image import ImageTransform
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone
from embedkit.models.loaders import distilled, sentence_format, towers
from embedkit.models.loaders.hub import module_folders
from embedkit.models.loaders.model_files import ModelFiles, TransformersBackbone, find_files
from embedkit.models.loaders.outputs import call_arguments, ending_in, logits, pooled
from embedkit.models.loaders.pretrained import (
    drop_untrained_pooler,
    is_classifier,
    model_class,
    output_layer,
    part_of,
    quietly,
    require_loaded,
)
from embedkit.models.loaders.processors import (
    image_transform,
    read_processor,
    read_tokenizer,
    save_preprocessing,
    text_transform,
)
from embedkit.models.loaders.trial import tried
from embedkit.progress import log
from embedkit.store.exported import ADAPTER_FOLDER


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
    try:
        return tried(_load(find_files(name.removeprefix("local-dir:"), spec), spec, classifier))
    except (ImportError, AttributeError, TypeError) as error:  # `load_backbone` words a ValueError
        raise ValueError(str(error)) from error


def _load(files: ModelFiles, spec: BackboneSpec, classifier: bool) -> Backbone:
    config, fine_tuned = files.config, is_classifier(files.config)
    own_head = not (spec.pooling or spec.checkpoint) and sentence_format.has_head(files.folder)
    must_classify = (classifier and not own_head) or spec.checkpoint is not None
    if must_classify and spec.pooling:
        raise EmbedkitError("A transformers classifier keeps its own pooling. Leave out --pooling.")
    own_embedding = not (must_classify or spec.pooling or fine_tuned)
    if own_embedding and not files.takes_pictures and module_folders(files.folder):
        # Importing that library takes seconds.
        from embedkit.models.loaders.sentence_transformers import load_sentence_model

        return load_sentence_model(files, spec)
    transform, processor = _preprocessing(files, spec)
    if own_embedding and isinstance(transform, ImageTransform) and towers.embedding_class(config):
        tower = towers.load_tower(files, transform, processor)
        if not own_head:
            return tower
        return replace(
            ending_in(sentence_format.read_head(files.folder), tower), class_names=files.class_names
        )
    kind = (
        transformers.AutoModelForImageClassification
        if files.takes_pictures
        else transformers.AutoModelForSequenceClassification
    )
    if must_classify or (not spec.pooling and type(config) in kind._model_mapping):
        found, complete = _classifier(files, kind, transform, empty=spec.checkpoint is not None)
        if must_classify or complete:
            return replace(found, processor=processor)
    return replace(_pooled(files, transform, spec.pooling or "mean"), processor=processor)


def _preprocessing(files: ModelFiles, spec: BackboneSpec) -> tuple[Transform, Any]:
    """The transform, and the image processor that it was made from."""
    if files.takes_pictures:
        processor = read_processor(files.name, files.preprocessing, spec)
        return image_transform(processor, spec), processor
    declares = module_folders(files.folder) and not is_classifier(files.config) and not files.adapter
    length = sentence_format.declared_length(files.folder) if declares else None
    tokenizer = read_tokenizer(files.name, files.preprocessing)
    transform = text_transform(files.name, tokenizer, files.config, length, spec)
    files.config.pad_token_id = files.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return transform, None


def _classifier(files: ModelFiles, kind: Any, transform: Transform, empty: bool) -> tuple[Backbone, bool]:
    """The model with a last layer, and whether all weights before that layer were loaded."""
    backbone = files.backbone(
        transform, model=None, forward=None, last_layers=()
    )  # building changes the config
    missing: set[str] = set()
    if empty:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that the trial of these weights always ends alike
            model = model_class(kind, files.config)._from_config(files.config, dtype=torch.float32)
    else:
        model, missing = files.read(kind)
    if two_heads := distilled.is_distilled(model):
        distilled.join_heads(model)
    last = output_layer(model)
    untrained = {key for key in missing if not key.startswith(f"{last}.")}
    trunk = f"{model.base_model_prefix}."
    require_loaded(files.name, {key for key in untrained if key.startswith(trunk) and "pooler" not in key})
    forward = partial(distilled.distilled_logits if two_heads else logits, call_arguments(model, transform))
    return replace(
        backbone,
        model=model.eval(),
        forward=forward,
        last_layers=(last,),
        class_names=files.class_names,
        trained_head=not missing,
    ), not untrained


def _pooled(files: ModelFiles, transform: Transform, how: str) -> Backbone:
    if files.config.model_type == "vit_mae":
        files.config.mask_ratio = 0.0  # it masks in evaluation mode too
    whole, missing = files.read(transformers.AutoModel)
    model = getattr(whole, "vision_model", whole) if files.takes_pictures else whole
    model = model.get_encoder() if files.config.is_encoder_decoder else model
    drop_untrained_pooler(files.name, model, part_of(whole, model, missing), needed=how == "pooler")
    forward = partial(pooled, call_arguments(model, transform), how)
    return files.backbone(transform, model=model, forward=forward, last_layers=(), pooling=how)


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
        fits = towers.can_stand_alone(backbone)
    else:
        if (
            linear is not None
        ):  # the classifiers of GPT-2 and similar models have no bias, and read the last token
            trunk = backbone.model.base_model
            forward = partial(pooled, call_arguments(trunk, backbone.transform), "last")
            backbone = replace(backbone, model=trunk, forward=forward, pooling="last")
        fits = backbone.pooling in sentence_format.MODES or _sentence_model(backbone) is not None
    return ending_in(torch.nn.Linear(width, 1), backbone) if fits else None


@quietly()
def save(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write a folder for `from_pretrained`, with the preprocessing that embedkit used.

    A pooled model is written as a sentence-transformers model whose last module is the head. A model that came
    as an adapter is written merged, with the adapter and its new head in a subfolder.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: An existing folder.
    """
    if (sentence_model := _sentence_model(backbone)) is not None:
        from embedkit.models.loaders.sentence_transformers import save_sentence_model

        assert isinstance(backbone, TransformersBackbone)
        _name_classes(sentence_model[0].auto_model, classes)
        save_sentence_model(backbone, folder)
        save_preprocessing(backbone, folder)
        return
    model: Any = _write_modules(backbone, folder) if backbone.pooling and backbone.linear else backbone.model
    _name_classes(model, classes)
    state = distilled.split_heads(model.state_dict()) if distilled.is_distilled(model) else None
    model.save_pretrained(folder, state_dict=state)
    save_preprocessing(backbone, folder)
    if adapter := getattr(backbone, "adapter", None):
        last = backbone.last_layers[0]
        if not backbone.pooling and adapter.save_with_head(model, last, folder / ADAPTER_FOLDER):
            save_preprocessing(backbone, folder / ADAPTER_FOLDER)
        else:
            log.warning("The adapter cannot hold the new weights, so only the merged model is written.")


def _sentence_model(backbone: Backbone) -> Any:
    return getattr(backbone, "sentence_model", None)


def _name_classes(model: Any, classes: tuple[str, ...]) -> None:
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}


def _write_modules(backbone: Backbone, folder: Path) -> Any:
    """Write the pooling and the head, and return the model that goes before them."""
    assert backbone.linear
    if isinstance(backbone.transform, TextTransform):
        model, head = backbone.features_net().model, backbone.linear
        length = backbone.transform.max_length
        sentence_format.write_text_modules(folder, str(backbone.pooling), length, head.in_features)
        if backbone.architecture.get("is_encoder_decoder"):  # its encoder alone cannot be loaded by name
            name = backbone.name.removeprefix("hf:")
            model = find_files(name, BackboneSpec(name)).read(transformers.AutoModel)[0]
    else:
        model, head = towers.standalone(backbone)
        sentence_format.write_picture_modules(folder)
    sentence_format.write_head(folder, head)
    return model
