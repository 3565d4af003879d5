"""The suggested backbones, and those of Mehta et al. Any other of timm, torchvision or transformers works too."""

from dataclasses import dataclass
from typing import Any

SWAG_LICENCE = "CC BY-NC 4.0 (non-commercial)"


@dataclass(frozen=True)
class KnownBackbone:
    """A suggested backbone.

    Attributes:
        name: As --backbone takes it.
        inputs: pictures or texts.
        width: The number of features.
        licence: Of the pretrained weights.
    """

    name: str
    inputs: str
    width: int
    licence: str


SUGGESTED = (
    KnownBackbone("timm:resnet18.tv_in1k", "pictures", 512, "BSD-3-Clause"),
    KnownBackbone("timm:resnet50.tv_in1k", "pictures", 2048, "BSD-3-Clause"),
    KnownBackbone("hf:google/vit-base-patch16-224", "pictures", 768, "Apache-2.0"),
    KnownBackbone("hf:facebook/dinov2-small", "pictures", 768, "Apache-2.0"),
    KnownBackbone("hf:google/siglip-base-patch16-224", "pictures", 768, "Apache-2.0"),
    KnownBackbone("hf:google-bert/bert-base-uncased", "texts", 768, "Apache-2.0"),
    KnownBackbone("hf:sentence-transformers/all-MiniLM-L6-v2", "texts", 384, "Apache-2.0"),
)


@dataclass(frozen=True)
class PaperBackbone:
    """A row of Mehta et al.'s tables 1-7, with torchvision's own preprocessing for its weights.

    Attributes:
        table: The table's number.
        row: The row's label, as the paper prints it.
        name: The torchvision model, as --backbone takes it.
        twin: The same checkpoint in timm, if there is one. timm's own preprocessing may differ.
        width: The number of features.
        resize: The length of the shorter side before the crop.
        crop: The side of the crop.
        interpolation: The filter for resizing.
        parameters: Their number, including the ImageNet head.
        mebibytes: The size of the weights file.
        licence: Of the pretrained weights.
    """

    table: int
    row: str
    name: str
    twin: str | None
    width: int
    resize: int
    crop: int
    interpolation: str
    parameters: int
    mebibytes: float
    licence: str

    @property
    def size(self) -> int:
        """The size of the weights file in bytes, to about a kibibyte."""
        return round(self.mebibytes * 2**20)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The fields of `BackboneSpec` that give the timm model torchvision's preprocessing."""
        return {"image_size": self.crop, "resize": self.resize, "interpolation": self.interpolation}


# The paper does not say whether its ImageNet weights are V1 or V2. Only V1 exists for every row.
_IMAGENET = "IMAGENET1K_V1", "bilinear", "BSD-3-Clause"
_SWAG = "IMAGENET1K_SWAG_LINEAR_V1", "bicubic", SWAG_LICENCE
_SWAG_TUNED = "IMAGENET1K_SWAG_E2E_V1", "bicubic", SWAG_LICENCE
_WEIGHTS = {1: _IMAGENET, 2: _IMAGENET, 3: _IMAGENET, 4: _SWAG, 5: _SWAG, 6: _SWAG_TUNED, 7: _SWAG_TUNED}

# table, row, torchvision's builder, timm's name, width, resize, crop, parameters, MiB
_ROWS = (
    (1, "ResNet-18", "resnet18", "resnet18.tv_in1k", 512, 256, 224, 11_689_512, 44.661),
    (1, "ResNet-34", "resnet34", "resnet34.tv_in1k", 512, 256, 224, 21_797_672, 83.275),
    (1, "ResNet-50", "resnet50", "resnet50.tv_in1k", 2048, 256, 224, 25_557_032, 97.781),
    (1, "ResNet-101", "resnet101", "resnet101.tv_in1k", 2048, 256, 224, 44_549_160, 170.511),
    (1, "ResNet-152", "resnet152", "resnet152.tv_in1k", 2048, 256, 224, 60_192_808, 230.434),
    (2, "RegNetY_400MF", "regnet_y_400mf", None, 440, 256, 224, 4_344_144, 16.806),
    (2, "RegNetY_800MF", "regnet_y_800mf", None, 784, 256, 224, 6_432_512, 24.774),
    (2, "RegNetY_1_6GF", "regnet_y_1_6gf", None, 888, 256, 224, 11_202_430, 43.152),
    (2, "RegNetY_3_2GF", "regnet_y_3_2gf", None, 1512, 256, 224, 19_436_338, 74.567),
    (2, "RegNetY_8GF", "regnet_y_8gf", None, 2016, 256, 224, 39_381_472, 150.701),
    (2, "RegNetY_16GF", "regnet_y_16gf", None, 3024, 256, 224, 83_590_140, 319.49),
    (2, "RegNetY_32GF", "regnet_y_32gf", None, 3712, 256, 224, 145_046_770, 554.076),
    (3, "ViT-B-16", "vit_b_16", None, 768, 256, 224, 86_567_656, 330.285),
    (3, "ViT-B-32", "vit_b_32", None, 768, 256, 224, 88_224_232, 336.604),
    (3, "ViT-L-16", "vit_l_16", None, 1024, 242, 224, 304_326_632, 1161.023),
    (3, "ViT-L-32", "vit_l_32", None, 1024, 256, 224, 306_535_400, 1169.449),
    (4, "RegNetY_16GF", "regnet_y_16gf", "regnety_160.swag_lc_in1k", 3024, 224, 224, 83_590_140, 319.49),
    (4, "RegNetY_32GF", "regnet_y_32gf", "regnety_320.swag_lc_in1k", 3712, 224, 224, 145_046_770, 554.076),
    (4, "RegNetY_128GF", "regnet_y_128gf", "regnety_1280.swag_lc_in1k", 7392, 224, 224, 644_812_894, 2461.564),
    (5, "ViT-B-16", "vit_b_16", None, 768, 224, 224, 86_567_656, 330.285),
    (5, "ViT-L-16", "vit_l_16", None, 1024, 224, 224, 304_326_632, 1161.023),
    (5, "ViT-H-14", "vit_h_14", None, 1280, 224, 224, 632_045_800, 2411.209),
    (6, "RegNetY_16GF", "regnet_y_16gf", "regnety_160.swag_ft_in1k", 3024, 384, 384, 83_590_140, 319.49),
    (6, "RegNetY_32GF", "regnet_y_32gf", "regnety_320.swag_ft_in1k", 3712, 384, 384, 145_046_770, 554.076),
    (6, "RegNetY_128GF", "regnet_y_128gf", "regnety_1280.swag_ft_in1k", 7392, 384, 384, 644_812_894, 2461.564),
    (7, "ViT-B-16", "vit_b_16", None, 768, 384, 384, 86_859_496, 331.398),
    (7, "ViT-L-16", "vit_l_16", None, 1024, 512, 512, 305_174_504, 1164.258),
    (7, "ViT-H-14", "vit_h_14", None, 1280, 518, 518, 633_470_440, 2416.643),
)  # fmt: skip

MEHTA = tuple(
    PaperBackbone(
        table,
        row,
        f"torchvision:{builder}.{weights}",
        twin and f"timm:{twin}",
        width,
        resize,
        crop,
        interpolation,
        parameters,
        mebibytes,
        licence,
    )
    for table, row, builder, twin, width, resize, crop, parameters, mebibytes in _ROWS
    for weights, interpolation, licence in [_WEIGHTS[table]]
)

_LICENCES = {
    **{entry.name: entry.licence for entry in SUGGESTED},
    **{name: entry.licence for entry in MEHTA for name in (entry.name, entry.twin) if name},
}


def licence_of(name: str) -> str | None:
    """The licence of a backbone's pretrained weights, or None if the catalog does not list it.

    Args:
        name: As --backbone takes it.
    """
    return _LICENCES.get(name)
