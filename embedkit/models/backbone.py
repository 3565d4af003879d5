"""A loaded model, seen the same way whichever library it comes from."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embedkit.config import BackboneSpec
from embedkit.core.head import Head
from embedkit.data.manifest import likeness_key, tidy
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError, some
from embedkit.inputs.base import Batch, Transform

Forward = Callable[[Any, Batch], torch.Tensor]

PRETRAINING_OUTPUTS = 1000  # a head this large that fits no labels is ImageNet's


def call_on_pixels(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model(batch["pixel_values"])


class Net(nn.Module):
    """A model that takes a collated batch."""

    def __init__(self, model: nn.Module, forward: Forward, transform: Transform) -> None:
        super().__init__()
        self.model, self.call, self.input_type = model, forward, torch.float32
        self.model_inputs = transform.model_inputs
        for name, tensor in transform.constants().items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, batch: Batch) -> torch.Tensor:
        return (
            self.call(self.model, self.model_inputs(batch, self._buffers, self.input_type)).flatten(1).float()
        )


@dataclass(frozen=True, eq=False)
class Backbone:
    name: str
    library: str  # the module of `loaders` that loads and saves it
    model: nn.Module  # the library's own, in float32
    forward: Forward  # gives logits; with the last layers taken out, features
    last_layers: tuple[str, ...]  # usually one; none where `forward` pools by itself
    transform: Transform
    architecture: Any  # plain values: all that decides the features besides weights and steps
    class_names: tuple[str, ...] | None = None  # of the last layer's outputs, if the model knows them
    trained_head: bool = True  # False if the last layer's weights were not loaded
    pooling: str | None = None  # set where the features are not the last layer's input
    sources: tuple[Path, ...] = ()  # the files and folders that it was read from
    processor: Any = None  # the library's own preprocessor, where it has one to save

    @property
    def linear(self) -> nn.Linear | None:
        layers = [self.model.get_submodule(name) for name in self.last_layers]
        return layers[0] if len(layers) == 1 and isinstance(layers[0], nn.Linear) else None

    def head(self) -> Head | None:
        if (linear := self.linear) is None or not self.trained_head:
            return None
        bias = torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
        return Head(linear.weight.detach().cpu().numpy().copy(), bias.detach().cpu().numpy().copy())

    def set_outputs(self, count: int) -> nn.Linear:
        """Give the model a fresh last layer with `count` outputs, and return that layer."""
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
        return Net(self.model, self.forward, self.transform)

    def features_net(self) -> Net:
        """A copy without the last layer. It shares the weights' memory, and may be changed freely."""
        model = light_copy(self.model)
        for name in self.last_layers:
            model.set_submodule(name, nn.Identity())
        return Net(model, self.forward, self.transform).eval()

    def fingerprint(self, with_head: bool = False) -> str:
        state = (self.model if with_head else self.features_net().model).state_dict()
        weights = arrays_digest({name: tensor.detach().cpu().numpy() for name, tensor in state.items()})
        return fingerprint(weights, self.architecture, self.pooling, self.transform.describe())


def light_copy(module: Any) -> Any:
    """A copy whose tensors share memory with the original's until they are moved, cast or replaced."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in module.parameters()}
    if isinstance(module, Net):  # a transform may hold a whole data set
        memo[id(module.model_inputs.__self__)] = module.model_inputs.__self__  # type: ignore[attr-defined]
    return copy.deepcopy(module, memo | {id(buffer): buffer for buffer in module.buffers()})


def last_linear(module: nn.Module) -> str | None:
    return next(
        (name for name, part in reversed(list(module.named_modules())) if isinstance(part, nn.Linear)), None
    )


def pool(tokens: torch.Tensor, mask: torch.Tensor | None, how: str, prefix: int = 0) -> torch.Tensor:
    """One vector from rows × tokens × width. `prefix` class tokens stay out of a mean or maximum."""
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
    """Where the Hugging Face client keeps a model, and which revision is current."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    return folder / "refs", folder / "snapshots"


def class_order(
    backbone: Backbone, spec: BackboneSpec, labels: Sequence[str], insist: bool
) -> tuple[str, ...] | None:
    """The class of each output, spelt as in `labels`; None if the head belongs to another task.

    With `insist`, the model is the user's own, so a head that does not fit is an error.
    """
    head = backbone.head()
    if head is None or not spec.head:
        if spec.classes or spec.early:
            raise EmbedkitError(f"--classes and --early need a head, and none is taken from {backbone.name}.")
        return None
    outputs, names = len(head.bias), spec.classes or backbone.class_names
    spelling = {likeness_key(label): label for label in labels}
    order = tuple(spelling.get(likeness_key(tidy(name)), tidy(name)) for name in names or ())
    fits = len(set(order)) == len(order) == outputs and set(labels) <= set(order)
    if fits and (spec.classes or insist or outputs == len(labels) or outputs < PRETRAINING_OUTPUTS):
        return order
    if not (
        spec.classes or spec.early or outputs == len(labels) or (insist and outputs < PRETRAINING_OUTPUTS)
    ):
        return None
    if outputs == 1:
        raise EmbedkitError(
            f"{backbone.name} has one output, not one per class. Add --no-head to take the features alone."
        )
    called = f"named {some(names, 10)}" if names else "with no names"
    raise EmbedkitError(
        f"{backbone.name} has {outputs} outputs, {called}, and the data's classes are {some(labels, 10)}. List the "
        "class of each output in the model's order, as in --classes A,B, or add --no-head to take the features alone."
    )
