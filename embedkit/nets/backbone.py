"""A loaded model, seen the same way whichever library it comes from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embedkit.core.head import Head
from embedkit.errors import EmbedkitError
from embedkit.nets.inputs import Batch, PictureSteps, TextSteps
from embedkit.store.digests import arrays_digest, fingerprint

Forward = Callable[[Any, Batch], torch.Tensor]


def call_on_pixels(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model(batch["pixel_values"])


class Net(nn.Module):
    """A model that takes a collated batch. Pictures arrive as bytes and are normalised on the device."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, forward: Forward, steps: PictureSteps | TextSteps) -> None:
        super().__init__()
        self.model, self.call, self.input_type = model, forward, torch.float32
        if isinstance(steps, PictureSteps):
            self.register_buffer("mean", torch.tensor(steps.mean) * 255, persistent=False)
            self.register_buffer("std", torch.tensor(steps.std) * 255, persistent=False)

    def forward(self, batch: Batch) -> torch.Tensor:
        if "pixels" in batch:
            pixels = ((batch["pixels"] - self.mean) / self.std).to(self.input_type)
            batch = {"pixel_values": pixels.permute(0, 3, 1, 2)}  # which is channels-last already
        return self.call(self.model, batch).flatten(1).float()


@dataclass(frozen=True, eq=False)
class Backbone:
    name: str
    library: str  # the module of `libraries` that loads and saves it
    model: nn.Module  # the library's own, in float32
    forward: Forward  # gives logits; with the last layers taken out, features
    last_layers: tuple[str, ...]  # usually one; none where `forward` pools by itself
    steps: PictureSteps | TextSteps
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
        return Net(self.model, self.forward, self.steps)

    def features_net(self) -> Net:
        """A copy without the last layer. It shares the weights' memory, and may be changed freely."""
        model = light_copy(self.model)
        for name in self.last_layers:
            model.set_submodule(name, nn.Identity())
        return Net(model, self.forward, self.steps).eval()

    def fingerprint(self, with_head: bool = False) -> str:
        state = (self.model if with_head else self.features_net().model).state_dict()
        weights = arrays_digest({name: tensor.detach().cpu().numpy() for name, tensor in state.items()})
        return fingerprint(weights, self.architecture, self.pooling, self.steps.describe())


def light_copy(module: Any) -> Any:
    """A copy whose tensors share memory with the original's until they are moved, cast or replaced."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in module.parameters()}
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
