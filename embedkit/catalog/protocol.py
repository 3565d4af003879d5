"""What a recipe looks up: a method's settings on a benchmark, and a backbone's sizes and other weights."""

from embedkit.catalog.backbones import MEHTA, PaperBackbone
from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark, Options

WEIGHTS = ("v1", "v2", "timm")
_RETRAINING = ("retrain", "class-balanced", "dfr-sgd")
_SELECTION = ("self", "self-dropout", "self-misclassified", "self-early-misclassified", "self-random")
_KNOWN = {name: entry for entry in MEHTA for name in (entry.name, entry.twin) if name}
_V2 = {
    entry.name: entry.name.replace("_V1", "_V2")
    for entry in MEHTA
    if entry.table <= 2 and entry.row not in ("ResNet-18", "ResNet-34")
}
_KNOWN |= {newer: _KNOWN[name] for name, newer in _V2.items()}
# The width, and the bytes of the weights in float32.
_SIZES = {name: (entry.width, entry.size) for name, entry in _KNOWN.items()}
_SIZES["hf:google-bert/bert-base-uncased"] = 768, 440_000_000


def method_settings(benchmark: Benchmark, method: str) -> Options:
    return (
        benchmark.retraining if method in _RETRAINING else benchmark.selection if method in _SELECTION else {}
    )


def usual_backbone(kind: str | None) -> str:
    """LaBonte et al.'s model for pictures or for texts."""
    return next(benchmark.backbone for benchmark in BENCHMARKS.values() if benchmark.kind == kind)


def with_weights(name: str, weights: str) -> tuple[str, Options]:
    """A torchvision backbone's V2 weights or timm twin where it has one, with the preprocessing to ask for."""
    entry = _KNOWN.get(name)
    if weights == "timm" and entry and entry.twin and entry.name == name:
        return entry.twin, entry.preprocessing
    return _V2.get(name, name) if weights == "v2" else name, {}


def known_backbone(name: str) -> PaperBackbone | None:
    return _KNOWN.get(name)


def width_and_bytes(name: str) -> tuple[int, int] | None:
    return _SIZES.get(name)
