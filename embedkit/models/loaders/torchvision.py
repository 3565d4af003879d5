"""torchvision models, by name or from a folder that `save` wrote."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torchvision import models

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError, require_choice, unknown
from embedkit.inputs.image import ImageTransform
from embedkit.models.backbone import Backbone, call_on_pixels, last_linear
from embedkit.models.loaders.grey import narrow_stem


def load(name: str, spec: BackboneSpec, classifier: bool) -> Backbone:
    """Load a torchvision classifier with the preprocessing of its weights.

    Args:
        name: `builder.WEIGHTS` or `local-dir:FOLDER`.
        spec: The options. With a checkpoint, no pretrained weights are downloaded.
        classifier: Unused, since these models always have a last layer.

    Raises:
        EmbedkitError: If the name is unknown, an option does not suit the model, or it has no linear layer.
    """
    if spec.pooling:
        raise EmbedkitError(
            "A torchvision model keeps its own pooling. Leave out --pooling, or use the same model from timm."
        )
    folder = Path(name.removeprefix("local-dir:")) if name.startswith("local-dir:") else None
    saved = json.loads((folder / "config.json").read_text()) if folder else {}
    builder, weights = _find_weights(saved.get("weights", name))
    own = _saved_transform(saved["preprocessing"]) if folder else _own_transform(weights)
    transform = own.overridden(spec)
    arguments = _build_arguments(builder, transform)
    if "image_size" in arguments and transform.crop != own.crop and not spec.checkpoint:
        raise EmbedkitError(
            f"{spec.name} takes only an image size of {own.crop[0]} pixels. Leave out --image-size."
        )
    if folder:
        model = models.get_model(builder, num_classes=len(saved["classes"]), **arguments)
        _drop_auxiliary_heads(model)
        if len(own.mean) == 1:
            narrow_stem(model)
        if not spec.checkpoint:
            load_model(model, folder / "model.safetensors")
    else:
        model = models.get_model(builder, weights=None if spec.checkpoint else weights, **arguments)
        _drop_auxiliary_heads(model)
    if (last := last_linear(model)) is None:
        raise EmbedkitError(f"{spec.name} does not end in a linear layer. Choose another architecture.")
    download = Path(torch.hub.get_dir(), "checkpoints", weights.url.rsplit("/", 1)[-1])
    return Backbone(
        name=str(folder or f"torchvision:{builder}.{weights.name}"),
        library="torchvision",
        model=model.eval(),
        forward=call_on_pixels,
        last_layers=(last,),
        transform=transform,
        architecture={
            "architecture": builder,
            "weights": f"{builder}.{weights.name}",
            "arguments": arguments,
        },
        class_names=tuple(saved["classes"]) if folder else None,
        sources=(folder or download,),
    )


def _find_weights(name: str) -> tuple[str, Any]:
    builder, _, tag = name.partition(".")
    if builder not in (builders := models.list_models(models)):
        raise unknown("backbone", f"torchvision:{builder}", [f"torchvision:{known}" for known in builders])
    choices = models.get_model_weights(builder).__members__
    require_choice(f"weights of {builder}", tag or "DEFAULT", choices)
    return builder, choices[tag or "DEFAULT"]


def _own_transform(weights: Any) -> ImageTransform:
    preset = weights.transforms()
    (resize,), (crop,) = preset.resize_size, preset.crop_size
    return ImageTransform(
        (resize, resize),
        (crop, crop),
        False,
        preset.interpolation.value,
        tuple(preset.mean),
        tuple(preset.std),
    )


def _build_arguments(builder: str, transform: ImageTransform) -> dict[str, Any]:
    """The builder's arguments that torchvision sets by itself only when it loads its own weights."""
    if builder.startswith("vit_"):
        return {"image_size": transform.crop[0]}
    return (
        {"transform_input": True, "init_weights": False} if builder in ("googlenet", "inception_v3") else {}
    )


def _drop_auxiliary_heads(model: Any) -> None:
    """GoogLeNet and Inception have further classifiers, which only serve their own training recipes."""
    if hasattr(model, "aux_logits"):
        model.aux_logits = False
        model.aux1 = model.aux2 = model.AuxLogits = None


def _saved_transform(values: dict[str, Any]) -> ImageTransform:
    plain: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }
    return ImageTransform(**plain)


def save(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write a state dict, and a config.json that names the builder, its arguments and the preprocessing.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: An existing folder.
    """
    assert isinstance(backbone.transform, ImageTransform)
    config = {
        "library": "torchvision",
        **backbone.architecture,
        "classes": classes,
        "preprocessing": asdict(backbone.transform),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_model(backbone.model, str(folder / "model.safetensors"))
