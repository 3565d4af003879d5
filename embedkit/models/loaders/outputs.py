"""Calling a transformers model on a batch, for its logits or its pooled tokens."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embedkit.inputs.base import Batch, Transform
from embedkit.inputs.image import ImageTransform
from embedkit.models.backbone import Backbone, Forward, NoSuchPooling, pool


def call_arguments(model: Any, transform: Transform) -> dict[str, bool]:
    """The keyword arguments that a model needs besides its inputs.

    A vision transformer must be told to interpolate its position embeddings for another image size than its own,
    and a decoder not to keep its keys and values for a next token.

    Args:
        model: The library's model.
        transform: The preprocessing that it gets.
    """
    part = getattr(model, "vision_model", model) if isinstance(transform, ImageTransform) else model
    taken = inspect.signature(part.forward).parameters
    if not isinstance(transform, ImageTransform):
        return {"use_cache": False} if "use_cache" in taken or hasattr(model.config, "use_cache") else {}
    if "interpolate_pos_encoding" not in taken:
        return {}
    own = tuple(np.broadcast_to(getattr(part.config, "image_size", 0), 2))
    return {"interpolate_pos_encoding": True} if transform.crop != own else {}


def logits(arguments: dict[str, bool], model: Any, batch: Batch) -> torch.Tensor:
    """A classifier's output.

    Args:
        arguments: What `call_arguments` gives.
        model: The classifier.
        batch: Its inputs.
    """
    return model(**batch, **arguments).logits


def pooled(arguments: dict[str, bool], how: str, model: Any, batch: Batch) -> torch.Tensor:
    """The last hidden layer, pooled to one vector per row.

    Args:
        arguments: What `call_arguments` gives.
        how: cls, mean, max, last or pooler.
        model: A model without a head.
        batch: Its inputs.

    Raises:
        EmbedkitError: If the model has no such pooling.
    """
    return pool_output(how, model, model(**batch, **arguments, **_unshuffled(model, batch)), batch)


def pool_output(how: str, model: Any, output: Any, batch: Batch) -> torch.Tensor:
    """Pool what a model without a head has returned.

    Args:
        how: cls, mean, max, last or pooler.
        model: The model.
        output: What it returned.
        batch: Its inputs.

    Raises:
        NoSuchPooling: If the model has no such pooling.
    """
    hidden, mask = output.last_hidden_state, batch.get("attention_mask")
    if how == "pooler" and getattr(output, "pooler_output", None) is not None:
        return output.pooler_output
    if how == "pooler" or (how == "cls" and hidden.ndim == 4) or (how == "last" and mask is None):
        raise NoSuchPooling(how)
    prefix = int(hasattr(getattr(model, "embeddings", None), "cls_token"))
    prefix += getattr(model.config, "num_register_tokens", 0)
    return pool(hidden.flatten(2).mT if hidden.ndim == 4 else hidden, mask, how, prefix)


def _unshuffled(model: Any, batch: Batch) -> Batch:
    """ViT-MAE sorts its patches by random noise even when it masks none, unless it is given the noise."""
    if model.config.model_type != "vit_mae":
        return {}
    pixels, side = batch["pixel_values"], model.config.patch_size
    patches = (pixels.shape[2] // side) * (pixels.shape[3] // side)
    return {"noise": torch.arange(patches, device=pixels.device).expand(pixels.shape[0], -1)}


def ending_in(head: torch.nn.Linear, backbone: Backbone) -> Backbone:
    """A model that applies a last layer to another's features.

    Args:
        head: The layer, which is added to the model as `classifier`.
        backbone: A model without a last layer.
    """
    backbone.model.add_module("classifier", head)
    return replace(backbone, forward=partial(_classified, backbone.forward), last_layers=("classifier",))


def _classified(features: Forward, model: Any, batch: Batch) -> torch.Tensor:
    return model.classifier(features(model, batch))
