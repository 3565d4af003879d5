"""What the user can ask of a backbone, of extraction and of training. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from embedkit.core.optimizers import OPTIMIZERS, SCHEDULES
from embedkit.core.partition import SCHEMES
from embedkit.errors import EmbedkitError, require_choice, require_positive

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
POOLINGS = ("cls", "mean", "max", "last", "pooler")
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")
AUGMENTATIONS = ("crop-flip", "crop", "none")
ONLY_FOR = {
    "picture": ("image_size", "resize", "squash", "interpolation", "mean", "std"),
    "text": ("max_length",),
}


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone by name. What is left as None is the backbone's own."""

    name: str
    checkpoint: str | Path | None = None  # weights for that architecture
    checkpoint_prefix: str | None = None  # which model, if the file holds several
    early: Sequence[str | Path] = ()  # early-stopped checkpoints of the same model
    classes: Sequence[str] | None = None  # the class of each of the head's outputs, in order
    head: bool = True  # False takes the features alone
    image_size: int | None = None  # the side of the crop that the model sees
    resize: int | None = None  # the shorter side before that crop
    squash: bool | None = None  # resize both sides, ignoring the aspect ratio
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    max_length: int | None = None  # in tokens
    pooling: str | None = None

    def __post_init__(self) -> None:
        for name in ("image_size", "resize", "max_length"):
            require_positive(name, getattr(self, name))
        require_positive("std", *(self.std or ()))
        if self.interpolation:
            require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if self.pooling:
            require_choice("pooling", self.pooling, POOLINGS)
        if any(values is not None and len(values) != 3 for values in (self.mean, self.std)):
            raise EmbedkitError("mean and std each take three numbers: red, green and blue.")
        for path in self.files:
            if not path.is_file():
                raise EmbedkitError(f"There is no checkpoint file {path}. Check the path.")

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in (self.checkpoint, *self.early) if path]


@dataclass(frozen=True)
class Compute:
    """How to run a backbone."""

    precision: str = "auto"
    device: str = "auto"
    batch_size: int | None = None
    compile: bool | None = None  # None: on a CPU in bfloat16, when the job is long enough to repay it

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, PRECISIONS)
        require_positive("batch_size", self.batch_size)


@dataclass(frozen=True)
class Training:
    """How to fine-tune. What is left as None depends on whether the inputs are pictures or texts."""

    epochs: int | None = None
    balance: str = "classes"
    partition: str = "train"
    seed: int = 1
    optimizer: str | None = None
    rate: float | None = None
    momentum: float = 0.9  # for SGD
    decay: float = 1e-4
    schedule: str | None = None
    batch_size: int = 32
    augment: str = "crop-flip"

    def __post_init__(self) -> None:
        require_choice("balance", self.balance, ("classes", "none"))
        require_choice("partition", self.partition, SCHEMES)
        require_choice("augmentation", self.augment, AUGMENTATIONS)
        require_choice("optimizer", self.optimizer or "sgd", OPTIMIZERS)
        require_choice("schedule", self.schedule or "cosine", SCHEDULES)
        for name in ("epochs", "rate", "batch_size"):
            require_positive(name, getattr(self, name))
        if min(self.momentum, self.decay) < 0:
            raise EmbedkitError("momentum and decay cannot be negative.")

    def settled(self, kind: str | None) -> "Training":
        optimizer = self.optimizer or ("adamw" if kind == "text" else "sgd")
        return replace(
            self,
            epochs=self.epochs or (3 if kind == "text" else 10),
            optimizer=optimizer,
            rate=self.rate or (5e-5 if optimizer == "adamw" else 3e-3),
            schedule=self.schedule or ("linear" if kind == "text" else "cosine"),
        )


def share_out(options: dict[str, Any], *kinds: type) -> list[dict[str, Any]]:
    """Keyword arguments, sorted by the first of the dataclasses that has such a field."""
    names = [[item.name for item in fields(kind) if item.name != "name"] for kind in kinds]
    shares: list[dict[str, Any]] = [{} for _ in kinds]
    for key, value in options.items():
        require_choice("option", key, [name for group in names for name in group])
        shares[next(index for index, group in enumerate(names) if key in group)][key] = value
    return shares
