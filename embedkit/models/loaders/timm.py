"""timm models, by name or from a folder."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_model

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError, unknown
from embedkit.inputs.base import Batch
from embedkit.inputs.image import ImageTransform
from embedkit.models.backbone import Backbone, NoSuchPooling, call_on_pixels, hub_sources, last_linear, pool
from embedkit.models.loaders.trunks import Trunk

GLOBAL_POOLS = {"mean": "avg", "max": "max", "cls": "token"}


def load(name: str, spec: BackboneSpec, classifier: bool) -> Backbone:
    """Load a timm model with its own preprocessing.

    Args:
        name: `architecture.tag` or `local-dir:FOLDER`.
        spec: The options. With a checkpoint, no pretrained weights are loaded.
        classifier: Add a last layer if the model has none.

    Raises:
        EmbedkitError: If the name is unknown, or the model's preprocessing is not supported.
    """
    folder = Path(name.removeprefix("local-dir:")) if name.startswith("local-dir:") else None
    saved = json.loads((folder / "config.json").read_text()) if folder else {}
    arguments = dict(saved.get("model_args") or {})
    config = saved.get("pretrained_cfg", saved) if folder else _config(name)
    if config.get("input_size", (3,))[0] == 1:
        arguments["in_chans"] = 1
    if spec.image_size and config.get("fixed_input_size"):
        arguments["img_size"] = spec.image_size
    model = timm.create_model(name, pretrained=spec.checkpoint is None, **arguments).eval()
    if classifier and not model.num_classes:
        model.reset_classifier(1)
        trained_head = False
    else:
        trained_head = True
    config, names = model.pretrained_cfg, model.pretrained_cfg.get("label_names")
    own = folder or ".".join(filter(None, (config["architecture"], config.get("tag"))))
    return Backbone(
        name=str(folder or f"timm:{own}"),
        library="timm",
        model=model,
        forward=as_trunk(model).forward(spec.pooling) if spec.pooling else call_on_pixels,
        last_layers=_last_layers(model),
        transform=_transform(config, spec),
        architecture={
            "architecture": saved.get("architecture") or config["architecture"],
            "model_args": arguments,
        },
        class_names=tuple(map(str, names.values() if isinstance(names, dict) else names)) if names else None,
        trained_head=trained_head and not spec.pooling,
        pooling=spec.pooling,
        sources=(folder,) if folder else hub_sources(config.get("hf_hub_id") or ""),
    )


def _config(name: str) -> dict[str, Any]:
    try:
        if timm.is_model(name):
            config = timm.models.get_pretrained_cfg(name)
            return config.to_dict() if config else {}
    except RuntimeError:  # an unknown tag
        pass
    raise unknown("backbone", f"timm:{name}", [f"timm:{known}" for known in timm.list_pretrained()])


def _last_layers(model: Any) -> tuple[str, ...]:
    found = model.get_classifier()
    heads = found if isinstance(found, tuple) else (found,)  # a distilled model has two
    return tuple(
        ".".join(filter(None, (name, last_linear(module))))
        for name, module in model.named_modules()
        if any(module is head for head in heads)
    )


def _transform(config: dict[str, Any], spec: BackboneSpec) -> ImageTransform:
    channels, height, width = config.get("input_size", (3, 224, 224))
    mode, share = config.get("crop_mode", "center"), config.get("crop_pct") or 0.875
    if channels not in (1, 3):
        raise EmbedkitError(
            f"{spec.name} takes {channels} channels. Only models of grey or RGB pictures are supported."
        )
    if mode == "border" and spec.squash is None:
        raise EmbedkitError(
            f"{spec.name} pads its pictures, which is not supported. Choose --squash or --no-squash."
        )
    if spec.image_size:
        height = width = spec.image_size
    return ImageTransform(
        resize=(math.floor(height / share), math.floor(width / share)),
        crop=(height, width),
        squash=mode == "squash",
        interpolation=config.get("interpolation", "bicubic"),
        mean=tuple(config.get("mean", timm.data.IMAGENET_DEFAULT_MEAN)),
        std=tuple(config.get("std", timm.data.IMAGENET_DEFAULT_STD)),
    ).overridden(spec)


def as_trained(backbone: Backbone, keys: Collection[str]) -> Backbone:
    """The model as a checkpoint's keys show that it was built.

    A transformer that averages its tokens has its last norm behind the pooling, as `fc_norm`.

    Args:
        backbone: The model, which may be changed in place.
        keys: The names of the checkpoint's tensors.
    """
    model: Any = backbone.model
    averages = any(f".{key}".endswith(".fc_norm.weight") for key in keys)
    if not (averages and isinstance(getattr(model, "fc_norm", None), torch.nn.Identity)):
        return backbone
    model.norm, model.fc_norm, model.global_pool = model.fc_norm, model.norm, "avg"
    arguments = backbone.architecture["model_args"] | {"global_pool": "avg"}
    return replace(backbone, architecture=backbone.architecture | {"model_args": arguments})


def as_trunk(model: Any) -> Trunk:
    """The model's hidden states, with its own pooling and those that embedkit can put in its place.

    Args:
        model: A timm model. Its own pooling gives features only once its last layers are removed.
    """
    names = ("mean", "cls", "max", "last", "pooler")
    return Trunk(model, _hidden, {None: _own_pooling} | {name: partial(_pooled, name) for name in names})


def _hidden(model: Any, batch: Batch) -> torch.Tensor:
    return model.forward_features(batch["pixel_values"])


def _own_pooling(model: Any, hidden: torch.Tensor, _: Batch) -> torch.Tensor:
    return model.forward_head(hidden)


def _pooled(how: str, model: Any, hidden: torch.Tensor, _: Batch) -> torch.Tensor:
    if hidden.ndim == 4:
        channels_last = getattr(model, "output_fmt", None) == "NHWC"
        hidden = hidden.flatten(1, 2) if channels_last else hidden.flatten(2).mT
    prefix = getattr(model, "num_prefix_tokens", 0)
    if how not in ("mean", "max") and not (how == "cls" and prefix):
        raise NoSuchPooling(how)
    return pool(hidden, None, how, prefix)


def as_classifier(backbone: Backbone, width: int, needs_bias: bool) -> Backbone | None:
    """A model with the same features and a last layer that can be saved. None if timm cannot build one.

    Args:
        backbone: The model, which may be changed in place.
        width: Unused, since timm knows the width of its features.
        needs_bias: Unused. The caller checks the layer's bias.
    """
    if backbone.pooling:
        return _with_global_pool(backbone)
    model: Any = backbone.model
    if not model.num_classes:
        model.reset_classifier(1)
    return replace(backbone, last_layers=_last_layers(model))


@torch.no_grad()
def _with_global_pool(backbone: Backbone) -> Backbone | None:
    """The model rebuilt with the chosen pooling as its own, if that gives the same features."""
    assert isinstance(backbone.transform, ImageTransform)
    arguments = backbone.architecture["model_args"] | {"global_pool": GLOBAL_POOLS[str(backbone.pooling)]}
    arguments |= _channels(backbone.transform)
    if hasattr(backbone.model, "fc_norm"):
        arguments["fc_norm"] = False  # or a transformer would move its last norm behind the pooling
    shape = (1, *backbone.transform.crop, len(backbone.transform.mean))
    noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    before = backbone.features_net()
    try:
        model = timm.create_model(backbone.architecture["architecture"], **arguments | {"num_classes": 1})
        model.load_state_dict(before.model.state_dict(), strict=False)
        rebuilt = replace(
            backbone,
            model=model.eval(),
            forward=call_on_pixels,
            last_layers=_last_layers(model),
            architecture=backbone.architecture | {"model_args": arguments},
            pooling=None,
        )
        batch = {"pixels": noise}
        torch.testing.assert_close(rebuilt.features_net()(batch), before(batch), rtol=1e-3, atol=1e-4)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    return rebuilt


def _channels(transform: ImageTransform) -> dict[str, int]:
    return {"in_chans": 1} if len(transform.mean) == 1 else {}


def save(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    """Write a folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`.

    Args:
        backbone: A classifier.
        classes: The class of each output.
        folder: An existing folder.
    """
    model: Any = backbone.model
    transform = backbone.transform
    assert isinstance(transform, ImageTransform)
    kept = ("fixed_input_size", "first_conv", "classifier", "license")
    pretrained = {key: value for key, value in model.pretrained_cfg.items() if key in kept} | {
        "input_size": (len(transform.mean), *transform.crop),
        # timm rounds the resize down, so this errs a little upward.
        "crop_pct": transform.crop[0] / transform.resize[0]
        - (1e-9 if transform.crop != transform.resize else 0),
        "crop_mode": "squash" if transform.squash else "center",
        "interpolation": transform.interpolation,
        "mean": transform.mean,
        "std": transform.std,
        "num_classes": len(classes),
    }
    arguments = {
        key: value for key, value in backbone.architecture["model_args"].items() if key != "num_classes"
    }
    config = {
        "architecture": backbone.architecture["architecture"],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": arguments | _channels(transform),
        "pretrained_cfg": pretrained,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_model(model, str(folder / "model.safetensors"))
