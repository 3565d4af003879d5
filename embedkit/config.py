"""Options that several verbs share. Each is declared and documented once, for Python and for the command line."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin

from embedkit.errors import EmbedkitError, require_choice, require_positive

Optimizer = Literal["sgd", "adamw"]
Schedule = Literal["constant", "cosine", "linear"]
Scheme = Literal["train", "train+held-out", "free-lunch", "free-lunch+held-out"]
ChooseBy = Literal["auto", "worst-group", "worst-class", "inferred"]
Activation = Literal[
    "relu", "gelu", "silu", "tanh", "leaky-relu", "elu", "hardswish", "mish", "sigmoid", "none"
]
Metric = Literal["auto", "worst-group", "mean", "balanced", "auroc"]

MIN_GROUP_SIZE = 10
NO_TARGET, UNLABELLED = "none", "unlabelled"  # values of `Criteria.target`
NO_HEAD = "none"  # a value of `ModelOptions.head_prefix`

P = ParamSpec("P")
C = TypeVar("C")
R = TypeVar("R")

PARAMETERS = re.compile(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", re.MULTILINE)
PARAMETER = re.compile(r"^ {4}(\w+): (.*(?:\n {5}.*)*)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A set of options, which is checked when it is made."""

    def __post_init__(self) -> None:
        for item in fields(self):
            if (allowed := choices(item.type)) and (value := getattr(self, item.name)) is not None:
                require_choice(item.name.replace("_", " "), value, allowed)

    def part(self, kind: type[C], **changes: Any) -> C:
        """Return the options that a base class declares, as an object of that class.

        Args:
            kind: A base class of this config.
            **changes: Values that replace some of them.
        """
        return kind(**self.only(kind) | changes)

    def only(self, kind: type) -> dict[str, Any]:
        """Return the options that a base class declares, by name.

        Args:
            kind: A base class of this config.
        """
        return {item.name: getattr(self, item.name) for item in fields(kind)}


@dataclass(frozen=True, kw_only=True)
class DataOptions(Config):
    """The fields of `Data` that most calls need. Given here, they override those of a `Data`.

    Attributes:
        attributes: Columns whose values divide the classes into groups.
        subject: The column of patients, videos or authors, whose rows must stay together.
        held_out: The model saw none of these rows. Needed if it has a head and the data has no split column.
    """

    attributes: Sequence[str] = ()
    subject: str | None = None
    held_out: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Config):
    """A backbone's weights and preprocessing. What is left as None is the backbone's own.

    Attributes:
        checkpoint: Your weights for the architecture: safetensors, a state dict, a Lightning file, a folder
            of Trainer or an adapter.
        checkpoint_prefix: Which model to take if the file holds several, as in 'ema.'.
        head_prefix: Which layers of the file are the head if it holds several, as in 'neck,fc'; or none.
        image_size: The side of the crop that the model sees. The resize is scaled with it.
        resize: The length of the shorter side before that crop.
        squash: Resize both sides to that length, ignoring the aspect ratio.
        interpolation: The filter for resizing.
        mean: The normalising mean of red, green and blue, or one for all.
        std: The normalising standard deviation of red, green and blue, or one for all.
        max_length: The most tokens that are read of a text.
    """

    checkpoint: str | Path | None = None
    checkpoint_prefix: str | None = None
    head_prefix: str | None = None
    image_size: int | None = None
    resize: int | None = None
    squash: bool | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("image_size", "resize", "max_length"):
            require_positive(name, getattr(self, name))
        require_positive("std", *(self.std or ()))
        for name in ("mean", "std"):
            if len(values := getattr(self, name) or ()) == 1:
                object.__setattr__(self, name, tuple(values) * 3)
        if any(values is not None and len(values) != 3 for values in (self.mean, self.std)):
            raise EmbedkitError(
                "mean and std each take three numbers: red, green and blue. One stands for all."
            )
        for path in self.files:
            if not path.exists():
                raise EmbedkitError(f"There is no checkpoint file {path}. Check the path.")

    @property
    def files(self) -> list[Path]:
        """The weight files that these options name."""
        return [Path(self.checkpoint)] if self.checkpoint else []


@dataclass(frozen=True, kw_only=True)
class HeadOptions(ModelOptions):
    """What a model's files may not record about its head. What is left as None is settled on labelled rows.

    Attributes:
        classes: The class of each of the model's outputs, in order. For one logit, the positive class comes last.
        pooling: How the last hidden layer is pooled. A checkpoint's head reads this pooling; any other is dropped.
        activation: What follows the hidden layers of a checkpoint's head.
    """

    classes: Sequence[str] | None = None
    pooling: Literal["cls", "mean", "max", "last", "pooler"] | None = None
    activation: Activation | None = None


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(HeadOptions):
    """What to take from a backbone.

    Attributes:
        early: Early-stopped checkpoints of the same model, for SELF.
        head: Keep the model's own head, if it predicts the data's classes.
    """

    early: Sequence[str | Path] = ()
    head: bool = True

    @property
    def files(self) -> list[Path]:
        """The checkpoint, then the early ones."""
        return [*super().files, *map(Path, self.early)]


@dataclass(frozen=True)
class BackboneSpec(FeatureOptions):
    """All that is needed to load a backbone again.

    Attributes:
        name: timm:NAME, torchvision:NAME, hf:REPOSITORY or a folder.
    """

    name: str


@dataclass(frozen=True, kw_only=True)
class Hardware(Config):
    """Where a backbone runs, and in which precision.

    Attributes:
        precision: By default, 16 bits where the device has them natively.
        device: auto, cpu, cuda or cuda:N.
    """

    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = "auto"


@dataclass(frozen=True, kw_only=True)
class Compute(Hardware):
    """How to run a backbone for inference.

    Attributes:
        batch_size: Rows per batch. By default it suits the device and the inputs.
        compile: Use torch.compile. By default, only for long jobs on a CPU in bfloat16.
    """

    batch_size: int | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("batch_size", self.batch_size)


@dataclass(frozen=True, kw_only=True)
class Optimization(Config):
    """How to fine-tune. What is left as None takes the default that is stated.

    Attributes:
        epochs: By default 10 for pictures and 3 for texts.
        optimizer: By default sgd for pictures and adamw for texts.
        rate: The learning rate. By default 3e-3 for sgd and 5e-5 for adamw.
        momentum: For sgd. By default 0.9.
        decay: The weight decay. By default 1e-4.
        schedule: How the rate falls. By default cosine for pictures and linear for texts.
        batch_size: Rows per training step, over all processes. By default 32.
        augment: For pictures. By default crop-flip: a random crop, mirrored half of the time.
    """

    epochs: int | None = None
    optimizer: Optimizer | None = None
    rate: float | None = None
    momentum: float | None = None
    decay: float | None = None
    schedule: Schedule | None = None
    batch_size: int | None = None
    augment: Literal["crop-flip", "crop", "none"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "rate", "batch_size"):
            require_positive(name, getattr(self, name))
        if min(self.momentum or 0, self.decay or 0) < 0:
            raise EmbedkitError("momentum and decay cannot be negative.")


@dataclass(frozen=True, kw_only=True)
class Training(Optimization):
    """A whole training's settings.

    Attributes:
        balance: Whether to sample the classes equally often.
        partition: Which rows train the backbone, and which are held out for a new head.
        seed: Decides the new head, the batches, the augmentation and the halves of val.
    """

    balance: Literal["classes", "none"] = "classes"
    partition: Scheme = "train"
    seed: int = 1

    def with_defaults(self, for_inputs: Mapping[str, Any]) -> "Training":
        """Return the options of `Training` alone, with defaults in place of None.

        Args:
            for_inputs: The defaults that depend on the kind of input.
        """
        defaults = {"momentum": 0.9, "decay": 1e-4, "batch_size": 32, "augment": "crop-flip", **for_inputs}
        settled = Training(**defaults | given(self.only(Training)))
        return replace(settled, rate=self.rate or (5e-5 if settled.optimizer == "adamw" else 3e-3))


@dataclass(frozen=True, kw_only=True)
class Criteria(Config):
    """What a head is judged by.

    Attributes:
        target: The rows that stand for deployment: COLUMN=VALUE, unlabelled, or none for all rows. By default,
            the unlabelled rows if they differ from the labelled ones.
        metric: By default worst-group accuracy, or on val mean accuracy if the target has few labels.
        min_group_size: A group with fewer rows is shown, but does not decide. By default 10.
        positive: The class to detect. Each group then gets recall, false-positive rate, precision and AUROC.
        max_fpr: The highest false-positive rate that any group may have, as in 0.1.
        min_recall: The lowest recall that any group may have, as in 0.9.
    """

    target: str = "auto"
    metric: Metric = "auto"
    min_group_size: int | None = None
    positive: str | None = None
    max_fpr: float | None = None
    min_recall: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("--min-group-size", self.min_group_size)
        if self.max_fpr is not None and self.min_recall is not None:
            raise EmbedkitError("One threshold cannot set both --max-fpr and --min-recall. Give one of them.")
        for flag, rate in (("--max-fpr", self.max_fpr), ("--min-recall", self.min_recall)):
            if rate is not None and not 0 < rate < 1:
                raise EmbedkitError(f"{flag} takes a fraction between 0 and 1, as in 0.1, not {rate:g}.")
            if rate is not None and self.positive is None:
                raise EmbedkitError(f"{flag} needs the class to detect. Name it with --positive.")

    @property
    def fewest_group_rows(self) -> int:
        """The rows that a group needs in order to decide."""
        return self.min_group_size or MIN_GROUP_SIZE

    @property
    def has_threshold(self) -> bool:
        """Whether a rate is limited, so that each head needs a threshold."""
        return self.max_fpr is not None or self.min_recall is not None


@dataclass(frozen=True, kw_only=True)
class Goal(Criteria):
    """What a repair should achieve, and what it may cost.

    Attributes:
        max_cost: The most points of accuracy that may be lost on data like train, as in 2.
    """

    max_cost: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_cost is not None and not 0 <= self.max_cost <= 100:
            raise EmbedkitError(f"--max-cost takes points from 0 to 100, as in 2, not {self.max_cost:g}.")


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that were left as None.

    Args:
        options: Values by name.
    """
    return {name: value for name, value in options.items() if value is not None}


def choices(annotation: Any) -> tuple[str, ...]:
    """Return the values that a `Literal` allows, also within a union; empty for any other type.

    Args:
        annotation: A field's type.
    """
    options = (annotation, *get_args(annotation))
    return next((get_args(option) for option in options if get_origin(option) is Literal), ())


def parameter_docs(documented: Any) -> dict[str, str]:
    """Return the description of each parameter in a docstring, by name.

    Args:
        documented: A function, or a dataclass, whose base classes are read too.
    """
    docstrings = [
        inspect.cleandoc(part.__doc__ or "") for part in getattr(documented, "__mro__", [documented])
    ]
    sections = [section for text in reversed(docstrings) for section in PARAMETERS.findall(text)]
    return {name: " ".join(text.split()) for section in sections for name, text in PARAMETER.findall(section)}


def takes(config: Callable[P, C]) -> Callable[[Callable[[C], R]], Callable[P, R]]:
    """Give a function of one config the parameters of that config, for callers, editors and `help`.

    Args:
        config: A dataclass whose docstrings describe its fields.
    """

    def decorate(function: Callable[[C], R]) -> Callable[P, R]:
        signature = inspect.signature(config).replace(
            return_annotation=inspect.signature(function).return_annotation
        )

        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def verb(*arguments: P.args, **options: P.kwargs) -> R:
            for name in options:
                require_choice("option", name, signature.parameters)
            return function(config(*arguments, **options))

        docs = parameter_docs(config)
        section = "".join(f"    {name}: {docs.get(name, '')}\n" for name in signature.parameters)
        verb.__doc__ = PARAMETERS.sub(lambda _: f"Args:\n{section}", inspect.getdoc(function) or "")
        verb.__signature__ = signature  # type: ignore[attr-defined]
        return verb

    return decorate
