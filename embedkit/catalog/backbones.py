"""Backbones worth knowing by name. Any other of timm, torchvision or transformers works as well."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownBackbone:
    name: str
    inputs: str
    width: int
    licence: str


SUGGESTED = (
    KnownBackbone("timm:resnet18.tv_in1k", "pictures", 512, "BSD-3-Clause"),
    KnownBackbone("timm:resnet50.tv_in1k", "pictures", 2048, "BSD-3-Clause"),
    KnownBackbone("hf:google/vit-base-patch16-224", "pictures", 768, "Apache-2.0"),
    KnownBackbone("hf:facebook/dinov2-small", "pictures", 768, "Apache-2.0"),
    KnownBackbone("hf:google-bert/bert-base-uncased", "texts", 768, "Apache-2.0"),
    KnownBackbone("hf:sentence-transformers/all-MiniLM-L6-v2", "texts", 384, "Apache-2.0"),
)
