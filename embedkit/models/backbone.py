"""`Backbone`, one interface to a loaded model of any library, and functions for its pooling and its classes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from embedkit.config import BackboneSpec
from embedkit.core.head import Head
from embedkit.data.tables import likeness_key, tidy
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError, some
from embedkit.inputs.base import Batch, Transform

if TYPE_CHECKING:
    from embedkit.models.loaders.checkpoints import Checkpoint

Forward = Callable[[Any, Batch], torch.Tensor]

PRETRAINING_OUTPUTS = 1000  # a head this large that fits no labels is ImageNet's


class NoSuchPooling(EmbedkitError):
    """A model cannot be pooled in the way that was asked for."""

    def __init__(self, how: str) -> None:
        """Word the message.

        Args:
            how: The pooling.
        """
        super().__init__(f"This model has no {how!r} pooling. Choose mean or max, or leave out --pooling.")


def call_on_pixels(model: nn.Module, batch: Batch) -> torch.Tensor:
    """Call an image model that takes one tensor, and return its output.

    Args:
        model: The model.
        batch: Holds the normalised pictures as `pixel_values`.
    """
    return model(batch["pixel_values"])


class Net(nn.Module):
    """A model together with its last preprocessing step, so that it takes a collated batch."""

    def __init__(self, model: nn.Module, forward: Forward, transform: Transform) -> None:
        """Wrap a model.

        Args:
            model: The library's own model.
            forward: Calls it on a batch.
            transform: Supplies the preprocessing that runs on the model's device.
        """
        super().__init__()
        self.model, self.call, self.input_type = model, forward, torch.float32
        self.model_inputs = transform.model_inputs
        for name, tensor in transform.constants().items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The model's output, as rows × width in float32.

        Args:
            batch: Collated inputs, on the model's device.
        """
        return (
            self.call(self.model, self.model_inputs(batch, self._buffers, self.input_type)).flatten(1).float()
        )


@dataclass(frozen=True, eq=False)
class Backbone:
    """A loaded model with its preprocessing.

    Attributes:
        name: Its full name or its folder.
        library: The module of `loaders` that loads and saves it.
        model: The library's own model, in float32.
        forward: Calls the model on a batch. It gives logits, or features once the last layers are removed.
        last_layers: The names of the output layers. Usually one, and none where `forward` does the pooling.
        transform: Turns raw inputs into batches.
        architecture: Plain values for all that decides the features besides the weights and the transform.
        class_names: The class of each output of the last layer, if the model knows them.
        trained_head: False if the last layer's weights were not loaded.
        pooling: Set where the features are pooled hidden states instead of the last layer's input.
        sources: The files and folders that it was read from.
        processor: The library's own preprocessor, where it has one to save.
        checkpoint: What was taken from the user's weights file, if there is one.
        stored_outputs: The number of outputs that the user's last layer has, if that is not one per class.
    """

    name: str
    library: str
    model: nn.Module
    forward: Forward
    last_layers: tuple[str, ...]
    transform: Transform
    architecture: Any
    class_names: tuple[str, ...] | None = None
    trained_head: bool = True
    pooling: str | None = None
    sources: tuple[Path, ...] = ()
    processor: Any = None
    checkpoint: "Checkpoint | None" = None
    stored_outputs: int | None = None

    @property
    def is_local(self) -> bool:
        """Whether it was read from a folder of the user's, and not from a hub."""
        return Path(self.name).is_absolute()

    @property
    def linear(self) -> nn.Linear | None:
        """The last layer, if there is exactly one and it is linear."""
        layers = [self.model.get_submodule(name) for name in self.last_layers]
        return layers[0] if len(layers) == 1 and isinstance(layers[0], nn.Linear) else None

    def head(self) -> Head | None:
        """A copy of the last layer's weights. None unless that layer is linear and trained."""
        if (linear := self.linear) is None or not self.trained_head:
            return None
        bias = torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
        return Head(linear.weight.detach().cpu().numpy().copy(), bias.detach().cpu().numpy().copy())

    def set_outputs(self, count: int) -> nn.Linear:
        """Give the model a newly initialised last layer, and return that layer.

        Args:
            count: The number of outputs.

        Raises:
            EmbedkitError: If the model does not end in one linear layer.
        """
        if (old := self.linear) is None:
            raise EmbedkitError(
                f"{self.name} does not end in one linear layer, so it cannot take a new head."
            )
        new = nn.Linear(old.in_features, count, bias=old.bias is not None)
        self.model.set_submodule(self.last_layers[0], new)
        for holder in (self.model, getattr(self.model, "config", None)):
            for name in ("num_classes", "num_labels"):
                if hasattr(holder, name):
                    setattr(holder, name, count)
        return new

    def logits_net(self) -> Net:
        """The whole model, not a copy, as a module that takes a collated batch."""
        return Net(self.model, self.forward, self.transform)

    def features_net(self) -> Net:
        """A copy without the last layer. It shares the weights' memory, and may be changed freely."""
        model = light_copy(self.model)
        for name in self.last_layers:
            model.set_submodule(name, nn.Identity())
        return Net(model, self.forward, self.transform).eval()

    def fingerprint(self, with_head: bool = False) -> str:
        """A digest of the weights, architecture, pooling and preprocessing.

        Args:
            with_head: Include the last layer, which does not affect the features.
        """
        state = (self.model if with_head else self.features_net().model).state_dict()
        weights = arrays_digest({name: tensor.detach().cpu().numpy() for name, tensor in state.items()})
        return fingerprint(weights, self.architecture, self.pooling, self.transform.describe())


def library_of(backbone: Backbone) -> Any:
    """The module of `loaders` that loads and saves a model.

    Args:
        backbone: The model.
    """
    return import_module(f"embedkit.models.loaders.{backbone.library}")


@contextmanager
def running(backbone: Backbone) -> Iterator[None]:
    """Turn a model's failure on its inputs into an error that the user can act on.

    Args:
        backbone: The model that runs within the block.

    Raises:
        EmbedkitError: If it fails.
    """
    try:
        yield
    except EmbedkitError:
        raise
    except (RuntimeError, AssertionError, IndexError, ValueError) as error:
        raise EmbedkitError(
            f"{backbone.name} cannot run on these inputs: {error} Check the image size or the maximum length."
        ) from error


def light_copy(module: Any) -> Any:
    """A copy whose tensors share memory with the original's until they are moved, cast or replaced.

    Args:
        module: A torch module. The copy's parameters need no gradients.
    """
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in module.parameters()}
    if isinstance(module, Net):  # a transform may hold a whole data set
        memo[id(module.model_inputs.__self__)] = module.model_inputs.__self__  # type: ignore[attr-defined]
    return copy.deepcopy(module, memo | {id(buffer): buffer for buffer in module.buffers()})


def last_linear(module: nn.Module) -> str | None:
    """The name of the linear layer that was registered last, or None if there is none.

    Args:
        module: The module to search. Its own name is "".
    """
    return next(
        (name for name, part in reversed(list(module.named_modules())) if isinstance(part, nn.Linear)), None
    )


def pool(tokens: torch.Tensor, mask: torch.Tensor | None, how: str, prefix: int = 0) -> torch.Tensor:
    """Pool token vectors into one vector per row, as rows × width.

    Args:
        tokens: Rows × tokens × width.
        mask: Rows × tokens, with 0 for padding on the right. None if there is no padding.
        how: cls, last, max or mean.
        prefix: The number of leading class or register tokens, which a mean or maximum leaves out.
    """
    if how == "cls":
        return tokens[:, 0]
    tokens = tokens[:, prefix:].float()
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.long) if mask is None else mask
    if how == "last":
        return tokens[torch.arange(len(tokens), device=tokens.device), mask.sum(dim=1) - 1]
    if how == "max":
        return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
    return (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def hub_sources(repository: str) -> tuple[Path, ...]:
    """The folders in which the Hugging Face client keeps a model's current revision and its files.

    Args:
        repository: The model's name on the Hub, as OWNER/NAME.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    return folder / "refs", folder / "snapshots"


def spelt_as(names: Sequence[str], labels: Sequence[str]) -> tuple[str, ...]:
    """Return a model's class names in the spelling of the labels that they resemble.

    Args:
        names: The model's.
        labels: The data's classes.
    """
    spelling = {likeness_key(label): label for label in labels}
    return tuple(spelling.get(likeness_key(tidy(name)), tidy(name)) for name in names)


def class_order(
    backbone: Backbone, spec: BackboneSpec, labels: Sequence[str], insist: bool
) -> tuple[str, ...] | None:
    """Match the outputs of a model's head to the data's classes.

    Args:
        backbone: The model.
        spec: Its options, which may list the classes or drop the head.
        labels: The data's classes.
        insist: The model is the user's own, so a head that does not fit is an error.

    Returns:
        The class of each output, spelt as in `labels`. None if there is no head or it belongs to another task.

    Raises:
        EmbedkitError: If the options need a head and there is none, or a head that should fit does not.
    """
    head = backbone.head()
    if head is None or not spec.head:
        if spec.classes or spec.early:
            raise EmbedkitError(
                f"--classes and --early need a head, but {backbone.name} is used without one."
            )
        return None
    outputs, names = len(head.bias), spec.classes or backbone.class_names
    order = spelt_as(names or (), labels)
    fits = len(set(order)) == len(order) == outputs and set(labels) <= set(order)
    if fits and (spec.classes or insist or outputs == len(labels) or outputs < PRETRAINING_OUTPUTS):
        return order
    if not (
        spec.classes or spec.early or outputs == len(labels) or (insist and outputs < PRETRAINING_OUTPUTS)
    ):
        return None
    if outputs == 1:
        raise EmbedkitError(
            f"{backbone.name} has one output, which can only tell two classes apart. Name both with --classes, "
            "the positive one last, or add --no-head to take the features alone."
        )
    called = f"named {some(names, 10)}" if names else "with no names"
    raise EmbedkitError(
        f"{backbone.name} has {outputs} outputs, {called}, and the data's classes are {some(labels, 10)}. List the "
        "class of each output in the model's order, as in --classes A,B, or rename the data's with --map-label. "
        "With --no-head, `extract` takes the features alone."
    )
