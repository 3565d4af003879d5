"""The picture side of image-text models such as CLIP and SigLIP."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from embedkit.inputs.base import Batch
from embedkit.inputs.image import ImageTransform
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.model_files import ModelFiles
from embedkit.models.loaders.outputs import call_arguments
from embedkit.models.loaders.pretrained import read_model, require_loaded

IMAGE_FEATURES = "image features"  # the name of this pooling
TOWERS = ("clip_vision_model", "siglip_vision_model", "chinese_clip_vision_model")
TEXT_PARTS = ("text_model", "text_projection")


def embedding_class(config: Any) -> Any:
    """The class that gives a model's own picture embedding, or None if it is no image-text model.

    Args:
        config: The config of the whole model, or of its vision tower.
    """
    for name in config.architectures or ():
        if name.endswith("VisionModelWithProjection") and hasattr(transformers, name):
            return getattr(transformers, name)
    kind = transformers.AutoModel._model_mapping.get(type(config), None)
    both = hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")
    return (
        kind if both or (config.model_type in TOWERS and getattr(config, "vision_use_head", True)) else None
    )


def load_tower(files: ModelFiles, transform: ImageTransform, processor: Any) -> Backbone:
    """Load the model without its text side. Its features are those of `get_image_features`.

    Args:
        files: A model for which `embedding_class` finds a class.
        transform: Its preprocessing.
        processor: The library's own image processor.

    Raises:
        EmbedkitError: If weights of the picture side are missing.
    """
    model, missing = files.read(embedding_class(files.config))
    for name in TEXT_PARTS:
        if hasattr(model, name):
            delattr(model, name)
    require_loaded(files.name, missing & model.state_dict().keys())
    forward = partial(_image_features, call_arguments(model, transform))
    return files.backbone(
        transform, model=model, forward=forward, last_layers=(), pooling=IMAGE_FEATURES, processor=processor
    )


def _image_features(arguments: dict[str, bool], model: Any, batch: Batch) -> torch.Tensor:
    output = getattr(model, "get_image_features", model)(**batch, **arguments)
    features = output["image_embeds" if "image_embeds" in output else "pooler_output"]
    if features.ndim != 2:
        raise ValueError("its picture embedding is not one vector")
    return features


def can_stand_alone(backbone: Backbone) -> bool:
    """Whether `standalone` can save this model.

    Args:
        backbone: A picture model with a pooling.
    """
    return backbone.pooling in (IMAGE_FEATURES, "pooler") and _tower(backbone).config.model_type in TOWERS


@torch.no_grad()
def standalone(backbone: Backbone) -> tuple[Any, nn.Linear]:
    """The vision tower as a model for the backbone's image size, and a head on that tower's pooler.

    Args:
        backbone: A model that ends in a head. Its projection, being linear, is folded into that head.
    """
    assert isinstance(backbone.transform, ImageTransform) and backbone.linear
    tower, head = _tower(backbone), deepcopy(backbone.linear)
    if projection := getattr(backbone.model, "visual_projection", None):
        head.weight, head.in_features = nn.Parameter(head.weight @ projection.weight), projection.in_features
    config = deepcopy(tower.config)
    state = {key: value for key, value in tower.state_dict().items() if not key.startswith("classifier.")}
    if call_arguments(tower, backbone.transform):  # the loading code cannot ask for interpolation
        config.image_size = side = backbone.transform.crop[0]
        tokens = (side // config.patch_size) ** 2 + hasattr(tower.embeddings, "class_embedding")
        shaped = torch.empty(1, tokens, config.hidden_size)
        positions = tower.embeddings.interpolate_pos_encoding(shaped, side, side)
        state["embeddings.position_embedding.weight"] = positions[0].contiguous()
        state.pop("embeddings.position_ids", None)
    return read_model(type(tower), state, config)[0], head


def _tower(backbone: Backbone) -> Any:
    return getattr(backbone.model, "vision_model", backbone.model)
