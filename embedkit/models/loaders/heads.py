"""A user's own head, rebuilt from its tensors: linear layers, with norms and activations between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations

import torch
from torch import nn

from embedkit.models.loaders.weight_files import State

# The most common one comes first.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "leaky-relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "none": nn.Identity,
}
PARTS = ("weight", "bias", "running_mean", "running_var")
MOST_REORDERED = 6


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer or a norm.

    Attributes:
        name: Its name in the file.
        state: Its tensors, by torch's names for them.
    """

    name: str
    state: State

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer."""
        return self.state["weight"].ndim == 2

    @property
    def inputs(self) -> int:
        """The width of its input."""
        return self.state["weight"].shape[-1]

    @property
    def outputs(self) -> int:
        """The width of its output."""
        return len(self.state["weight"])

    @property
    def keys(self) -> list[str]:
        """The names of its tensors in the file."""
        return [f"{self.name}.{part}".removeprefix(".") for part in self.state]

    def module(self) -> nn.Module:
        """Return a new torch layer with these weights, in float32."""
        norm = nn.BatchNorm1d if "running_mean" in self.state else nn.LayerNorm
        layer = (
            nn.Linear(self.inputs, self.outputs, "bias" in self.state)
            if self.is_linear
            else norm(self.inputs)
        )
        layer.load_state_dict(self.state, strict=False)
        return layer.eval()


def layers_among(tensors: State) -> list[Layer]:
    """Return the linear layers and norms that some tensors make up, in their order.

    Args:
        tensors: By their names in the file.
    """
    states: dict[str, State] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        states.setdefault(name, {})[part] = tensor
    return [Layer(name, state) for name, state in states.items() if _is_layer(state)]


def _is_layer(state: State) -> bool:
    if (weight := state.get("weight")) is None or not set(state) <= set(PARTS):
        return False
    vectors = all(tensor.shape == weight.shape[:1] for part, tensor in state.items() if part != "weight")
    # A vector with no bias is a loss's class weights.
    return vectors and (weight.ndim == 2 or (weight.ndim == 1 and "bias" in state))


def chain(layers: Sequence[Layer]) -> tuple[Layer, ...] | None:
    """Order layers so that each feeds the next and the last is linear. None if that fails, or is ambiguous.

    Args:
        layers: In the file's order, which is kept if it works.
    """

    def works(order: Sequence[Layer]) -> bool:
        return order[-1].is_linear and all(a.outputs == b.inputs for a, b in pairwise(order))

    if not layers or works(layers):
        return tuple(layers)
    orders = list(filter(works, permutations(layers))) if len(layers) <= MOST_REORDERED else []
    return orders[0] if len(orders) == 1 else None


def activated(layers: Sequence[Layer]) -> list[int]:
    """Return the positions of the layers that an activation may follow, one between each two linear layers.

    A `Sequential` shows the place by a gap in its numbers. Among named layers, it is taken to follow the norm.

    Args:
        layers: A chain.
    """
    places = []
    for start, stop in pairwise(at for at, layer in enumerate(layers) if layer.is_linear):
        steps = {at: _step(layers[at], layers[at + 1]) for at in range(start, stop)}
        gaps = [at for at, step in steps.items() if step is not None and step > 1]
        places += gaps[:1] or [at for at, step in steps.items() if step is None][-1:]
    return places


def _step(first: Layer, second: Layer) -> int | None:
    """How far apart two layers of one `Sequential` are. None for any other two."""
    (parent, _, start), (other, _, stop) = first.name.rpartition("."), second.name.rpartition(".")
    return int(stop) - int(start) if parent == other and start.isdecimal() and stop.isdecimal() else None


def build_head(layers: Sequence[Layer], activation: str | None) -> nn.Sequential:
    """Return the head as a module.

    Args:
        layers: A chain.
        activation: A key of `ACTIVATIONS`. None takes the first.
    """
    modules, places = [], activated(layers)
    with torch.random.fork_rng(devices=[]):  # new layers draw their first weights
        for at, layer in enumerate(layers):
            modules += [layer.module(), *([ACTIVATIONS[activation or "relu"]()] if at in places else [])]
    return nn.Sequential(*modules).eval()


def head_in_words(layers: Sequence[Layer], activation: str | None) -> str:
    """Return the steps of a head, as in "fc.0, relu, fc.2".

    Args:
        layers: A chain.
        activation: As for `build_head`.
    """
    places = activated(layers)
    return ", ".join(
        f"{layer.name}, {activation or 'relu'}" if at in places else layer.name
        for at, layer in enumerate(layers)
    )
