"""Converting transformers' image processors and tokenizers to embedkit's transforms, and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError
from embedkit.inputs.image import ImageTransform
from embedkit.inputs.text import TextTransform
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.pretrained import LOCAL

USUAL_LENGTH, UNSTATED_LENGTH = 512, 1_000_000
CONVNEXT_SQUASHES_FROM = 384
FROM_BASE = "or give the model that it was trained from as --backbone, and this folder after --checkpoint"


def read_tokenizer(name: str, folders: Sequence[Path]) -> Any:
    """Load the tokenizer of the first folder that has one.

    Args:
        name: The model, for the message.
        folders: Where to look.

    Raises:
        EmbedkitError: If none has.
    """
    saved = [folder for folder in folders if any(folder.glob("tokenizer*.json"))]
    tokenizer = transformers.AutoTokenizer.from_pretrained((*saved, folders[-1])[0], **LOCAL)
    _require_vocabulary(name, tokenizer)
    return tokenizer


def _require_vocabulary(name: str, tokenizer: Any) -> None:
    # Without files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise EmbedkitError(
            f"{name} has no tokenizer files. Save the tokenizer beside the model, {FROM_BASE}."
        )


def read_processor(name: str, folders: Sequence[Path], spec: BackboneSpec) -> Any:
    """Load the image processor of the first folder that has one, or else make one from the options.

    Args:
        name: The model, for the message.
        folders: Where to look.
        spec: Without a saved processor, it must give the size and the normalisation.

    Raises:
        EmbedkitError: If neither the folders nor the options state the preprocessing.
    """
    for folder in folders:
        if any(folder.glob("*processor_config.json")):
            return transformers.AutoImageProcessor.from_pretrained(folder, **LOCAL)
    if not (spec.image_size and spec.mean and spec.std):
        raise EmbedkitError(
            f"{name} has no preprocessor_config.json. State the preprocessing with --image-size, --mean and --std, "
            f"{FROM_BASE}."
        )
    return transformers.ViTImageProcessor(size={"height": spec.image_size, "width": spec.image_size})


def text_transform(
    name: str, tokenizer: Any, config: Any, declared_length: int | None, spec: BackboneSpec
) -> TextTransform:
    """The transform that applies a model's tokenizer.

    Args:
        name: The model, for messages.
        tokenizer: Its tokenizer, which is given a padding token if it has none.
        config: The model's config, which limits the number of positions.
        declared_length: The length that a sentence-transformers model declares. None for the tokenizer's own.
        spec: May override the length.

    Raises:
        EmbedkitError: If the tokenizer is empty, or the model cannot take that length.
    """
    _require_vocabulary(name, tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    most = most if most > 0 else UNSTATED_LENGTH  # XLNet has no limit, and says -1
    most -= 2 if most % 8 == 2 else 0  # RoBERTa and similar models reserve two positions for padding
    stated = declared_length or tokenizer.model_max_length
    length = min(stated if stated < UNSTATED_LENGTH else USUAL_LENGTH, most)
    transform = TextTransform(tokenizer, length).overridden(spec)
    if not tokenizer.num_special_tokens_to_add(pair=True) < transform.max_length <= most:
        raise EmbedkitError(
            f"{name} cannot read {transform.max_length} tokens. Choose a --max-length from 8 to {most}."
        )
    return transform


def save_preprocessing(backbone: Backbone, folder: Path) -> None:
    """Write the tokenizer or the image processor, set to do what the backbone's transform does.

    Args:
        backbone: A transformers model.
        folder: An existing folder.
    """
    transform = backbone.transform
    if isinstance(transform, TextTransform):
        tokenizer = transform.tokenizer
        tokenizer.model_max_length = transform.max_length
        if transform.pads:  # XLNet, which reads the last position, keeps its padding on the left
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        tokenizer.save_pretrained(folder)
    elif isinstance(transform, ImageTransform):
        processor = as_processor(transform, backbone.processor)
        processor._processor_class = None  # that class would ask for a tokenizer too
        processor.save_pretrained(folder)


def image_transform(processor: Any, spec: BackboneSpec) -> ImageTransform:
    """The transform that does what an image processor does.

    Args:
        processor: The model's own.
        spec: May override the sizes and the normalisation.

    Raises:
        EmbedkitError: If no transform matches the processor, and `spec` gives no resize.
    """
    transform = _read(processor)
    if not spec.resize and not _agree(transform, processor):
        raise EmbedkitError(
            f"{spec.name} preprocesses pictures in a way that embedkit cannot reproduce ({type(processor).__name__}). "
            "State the preprocessing with --resize, --image-size, --mean and --std."
        )
    return transform.overridden(spec)


def as_processor(transform: ImageTransform, own: Any) -> Any:
    """An image processor that does what a transform does.

    Args:
        transform: The preprocessing to save.
        own: The model's own processor, which is returned if it does the same.
    """
    if _read(own) == transform:
        return own
    height, width = transform.resize
    return transformers.BitImageProcessor(
        size={"height": height, "width": width} if transform.squash else {"shortest_edge": height},
        crop_size={"height": transform.crop[0], "width": transform.crop[1]},
        resample=Image.Resampling[transform.interpolation.upper()],
        image_mean=list(transform.mean),
        image_std=list(transform.std),
    )


def _read(processor: Any) -> ImageTransform:
    settings = processor.to_dict()
    size = settings["size"]
    edge = size.get("shortest_edge")
    resize = crop = (edge, edge) if edge else (size["height"], size["width"])
    squash = not edge
    if settings.get("do_center_crop"):
        crop = (settings["crop_size"]["height"], settings["crop_size"]["width"])
    elif edge and settings.get("crop_pct"):
        squash = edge >= CONVNEXT_SQUASHES_FROM
        resize = crop if squash else (int(edge / settings["crop_pct"]),) * 2
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    interpolation = Image.Resampling(int(settings["resample"])).name.lower()
    return ImageTransform(resize, crop, squash, interpolation, _three(mean), _three(std), floor_crop=True)


def _three(values: Any) -> tuple[float, ...]:
    return tuple(np.broadcast_to(values, 3).astype(float).tolist())


def _agree(transform: ImageTransform, processor: Any) -> bool:
    """Whether both give the same pixels for a test pattern, up to rounding."""
    y, x = np.mgrid[:301, :402]
    pattern = Image.fromarray(
        (127 + 120 * np.sin(np.stack([x / 9, y / 7, (x + y) / 11], axis=-1))).astype(np.uint8)
    )
    theirs = processor(pattern, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
    ours = transform.fit(pattern)
    return (
        ours.shape == theirs.shape
        and np.abs((theirs * transform.std + transform.mean) * 255 - ours).mean() < 1
    )
