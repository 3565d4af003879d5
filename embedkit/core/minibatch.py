"""Minibatch softmax regression for a whole stack of candidates at once.

Each step equals one of `torch.optim.SGD` or `AdamW` on the batch's mean cross-entropy. The gradient is in
closed form, written once for NumPy (the CPU) and torch (a GPU).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedkit.core.head import Head, Matrix, blocks
from embedkit.errors import require_choice

OPTIMIZERS = ("sgd", "adamw")
SCHEDULES = ("constant", "cosine", "linear")
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8
# Rows beyond this many values are read batch by batch, so a cache may be larger than memory.
RESIDENT_VALUES = 1 << 29
READ_AHEAD_VALUES = 1 << 24
# A step streams its weights and batch; past this many values they fall out of the CPU's cache.
STACK_VALUES = 1 << 17

Array = Any


@dataclass(frozen=True)
class Descent:
    """How to descend. Every batch stream is run with every (rate, decay) pair of `grid`."""

    grid: tuple[tuple[float, float], ...]
    optimizer: str = "sgd"
    momentum: float = 0.0
    schedule: str = "constant"

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZERS)
        require_choice("schedule", self.schedule, SCHEDULES)


def rate_factor(schedule: str, progress: float) -> float:
    """The share of the initial learning rate left when `progress` (0 to 1) of training is done."""
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0


@dataclass(frozen=True, eq=False)
class Scaling:
    """Heads are fitted on `(features - mean) / scale`."""

    mean: np.ndarray
    scale: float

    def with_ones(self, features: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Scaled features and a column of ones, which makes the bias one more weight."""
        out = np.empty((len(features), features.shape[1] + 1), np.float32) if out is None else out
        np.subtract(features, self.mean, out=out[..., :-1])
        if self.scale != 1:
            out[..., :-1] *= np.float32(1 / self.scale)
        out[..., -1] = 1
        return out


def fit_minibatch(
    features: Matrix,
    labels: np.ndarray,
    batches: Sequence[np.ndarray],
    start: Head,
    descent: Descent,
    scaling: Scaling,
    device: str = "cpu",
) -> list[list[Head]]:
    """Heads as `[stream][grid point]`, each descended from `start`.

    A stream of `batches` is steps × batch of row numbers, which index `features` and `labels`.
    """
    arrays = _Arrays(device)
    initial = _to_weights(start.on_scaled(scaling.mean, scaling.scale))
    heads: list[list[Head]] = [[] for _ in batches]
    for shape in {stream.shape for stream in batches}:
        members = [index for index, stream in enumerate(batches) if stream.shape == shape]
        stack = np.stack([batches[index] for index in members])
        weights = [
            weight
            for space, part in _spaces(features, stack, initial, descent, scaling, arrays)
            for weight in _descend(space, labels[part], descent, arrays)
        ]
        for index, grid in zip(members, weights, strict=True):
            heads[index] = [_to_head(weight).on_raw(scaling.mean, scaling.scale) for weight in grid]
    return heads


def _to_weights(head: Head) -> np.ndarray:
    """Two classes need one row: their weights move by equal and opposite steps."""
    weights = np.column_stack([head.weight, head.bias])
    return (weights[1:] - weights[:1]) / 2 if len(weights) == 2 else weights


def _to_head(weights: np.ndarray) -> Head:
    weights = np.concatenate([-weights, weights]) if len(weights) == 1 else weights
    return Head(weights[:, :-1], weights[:, -1])


class _Arrays:
    """NumPy for the device `cpu`; torch for any other, `cpu:0` included."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.xp: Any = np
        if device != "cpu":
            import torch

            self.xp = torch

    def put(self, array: np.ndarray) -> Array:
        return self.xp.asarray(np.ascontiguousarray(array), device=self.device)

    def get(self, array: Array) -> np.ndarray:
        return array if self.xp is np else array.cpu().numpy()


class _Weights:
    """Descent on the weights themselves: streams × grid × outputs × (width + 1)."""

    def __init__(
        self, inputs: Iterator[Array], streams: int, initial: np.ndarray, grid: int, arrays: _Arrays
    ):
        self.inputs, self.arrays = inputs, arrays
        self.values = arrays.put(np.tile(initial, (streams, grid, 1, 1)))
        self.flat = self.values.reshape(streams, -1, initial.shape[1])

    def next_logits(self) -> Array:
        self.batch = next(self.inputs)
        return self.flat @ self.batch.mT

    def gradient(self, residual: Array) -> Array:
        return residual @ self.batch

    def weights(self) -> np.ndarray:
        return self.arrays.get(self.values)


class _Span:
    """Descent on the coefficients of `weights = a · rows + s · initial`.

    SGD never leaves that span, and with fewer rows than features a step in it is far cheaper.
    """

    def __init__(
        self,
        rows: Sequence[np.ndarray],
        positions: np.ndarray,
        initial: np.ndarray,
        grid: int,
        arrays: _Arrays,
    ):
        streams, outputs, size = len(rows), len(initial), max(map(len, rows))
        self.bases = [np.concatenate([initial, part]) for part in rows]
        width = outputs + size
        kernel = np.zeros((streams, width, width), np.float32)
        for block, basis in zip(kernel, self.bases, strict=True):
            block[: len(basis), : len(basis)] = basis @ basis.T
        self.kernel = arrays.put(kernel.reshape(-1, width))
        coordinates = positions.transpose(1, 0, 2) + outputs
        self.steps = iter(arrays.put(coordinates + width * np.arange(streams)[:, None]))
        self.values = arrays.put(np.tile(np.eye(outputs, width, dtype=np.float32), (streams, grid, 1, 1)))
        self.flat = self.values.reshape(streams, -1, width)
        lines = np.arange(streams * grid * outputs).reshape(streams, -1, 1) * width
        self.offsets = arrays.put(lines - width * np.arange(streams)[:, None, None])
        self.arrays, self.size = arrays, lines.size * width

    def next_logits(self) -> Array:
        self.batch = next(self.steps)
        return self.flat @ self.kernel[self.batch].mT

    def gradient(self, residual: Array) -> Array:
        xp, places = self.arrays.xp, self.offsets + self.batch[:, None]
        return xp.asarray(xp.bincount(places.ravel(), residual.ravel(), self.size), dtype=xp.float32)

    def weights(self) -> np.ndarray:
        values = self.arrays.get(self.values)
        return np.stack([a[..., : len(basis)] @ basis for a, basis in zip(values, self.bases, strict=True)])


def _spaces(
    features: Matrix,
    stack: np.ndarray,
    initial: np.ndarray,
    descent: Descent,
    scaling: Scaling,
    arrays: _Arrays,
) -> Iterator[tuple[_Weights | _Span, np.ndarray]]:
    """The cheapest way to step through a stack of streams, with the part of the stack that each covers."""
    grid, width, draws = len(descent.grid), initial.shape[1], stack[0].size
    used = [_distinct(stream) for stream in stack]
    size = max(len(rows) for rows, _ in used)
    if descent.optimizer == "sgd" and size <= min(width, draws // 4):
        scaled = [scaling.with_ones(features[rows]) for rows, _ in used]
        yield _Span(scaled, np.stack([places for _, places in used]), initial, grid, arrays), stack
        return
    per_stream = width * (stack.shape[2] + 2 * grid * len(initial))
    together = max(1, STACK_VALUES // per_stream) if arrays.xp is np else len(stack)
    rows, places = _distinct(stack)
    resident = None
    if len(rows) * width <= RESIDENT_VALUES:
        resident = arrays.put(_scaled(features, rows, scaling))
    for first in range(0, len(stack), together):
        part = stack[first : first + together]
        if resident is None:
            inputs = _read_ahead(features, part, scaling, arrays)
        else:
            inputs = map(
                resident.__getitem__, arrays.put(places[first : first + together].transpose(1, 0, 2))
            )
        yield _Weights(inputs, len(part), initial, grid, arrays), part


def _scaled(features: Matrix, rows: np.ndarray, scaling: Scaling) -> np.ndarray:
    out = np.empty((len(rows), features.shape[1] + 1), np.float32)
    for part in blocks(np.arange(len(rows)), features.shape[1]):
        scaling.with_ones(features[rows[part]], out[part[0] : part[-1] + 1])
    return out


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row numbers that occur, and `rows` as positions among them."""
    seen = np.zeros(rows.max() + 1, bool)
    seen[rows] = True
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[rows]


def _read_ahead(features: Matrix, stack: np.ndarray, scaling: Scaling, arrays: _Arrays) -> Iterator[Array]:
    steps = stack.transpose(1, 0, 2)
    count = max(1, READ_AHEAD_VALUES // (steps[0].size * features.shape[1]))
    for first in range(0, len(steps), count):
        rows = steps[first : first + count]
        yield from arrays.put(scaling.with_ones(features[rows.ravel()]).reshape(*rows.shape, -1))


def _descend(space: _Weights | _Span, labels: np.ndarray, descent: Descent, arrays: _Arrays) -> np.ndarray:
    xp, values = arrays.xp, space.values
    streams, grid, outputs, _ = values.shape
    _, steps, batch_size = labels.shape
    rates, decays = (
        arrays.put(np.array(c, np.float32)[:, None, None]) for c in zip(*descent.grid, strict=True)
    )
    update = _AdamW(values, xp) if descent.optimizer == "adamw" else _Sgd(values, descent.momentum, xp)
    by_step = labels.transpose(1, 0, 2)[:, :, None, None, :]
    targets = arrays.put((2 * by_step - 1).astype(np.float32) if outputs == 1 else by_step)
    classes = arrays.put(np.arange(outputs)[:, None])
    # Halved for two classes, where the residual below is twice the true one.
    mean = 1 / batch_size / (2 if outputs == 1 else 1)
    with np.errstate(over="ignore", invalid="ignore"):  # a diverged candidate just loses the choice
        for step in range(steps):
            logits = space.next_logits().reshape(streams, grid, outputs, batch_size)
            if outputs == 1:
                residual = xp.tanh(logits) - targets[step]
            else:
                residual = xp.exp(logits - xp.amax(logits, axis=2, keepdims=True))
                residual /= xp.sum(residual, axis=2, keepdims=True)
                residual -= xp.asarray(targets[step] == classes, dtype=xp.float32)
            rate = rates * rate_factor(descent.schedule, step / steps)
            residual *= rate * mean if update.takes_rated_gradient else mean
            update(
                space.gradient(residual.reshape(streams, -1, batch_size)).reshape(values.shape), rate, decays
            )
    return space.weights()


class _Sgd:
    def __init__(self, values: Array, momentum: float, xp: Any) -> None:
        self.values, self.momentum = values, momentum
        self.velocity = xp.zeros_like(values)
        # Without momentum the rate can scale the small residual instead of the large gradient.
        self.takes_rated_gradient = not momentum

    def __call__(self, gradient: Array, rate: Array, decay: Array) -> None:
        if self.takes_rated_gradient:
            self.values *= 1 - rate * decay
            self.values -= gradient
        else:
            self.velocity *= self.momentum
            self.velocity += gradient + decay * self.values
            self.values -= rate * self.velocity


class _AdamW:
    takes_rated_gradient = False

    def __init__(self, values: Array, xp: Any) -> None:
        self.values, self.xp, self.step = values, xp, 0
        self.first, self.second = xp.zeros_like(values), xp.zeros_like(values)

    def __call__(self, gradient: Array, rate: Array, decay: Array) -> None:
        self.step += 1
        beta1, beta2 = ADAM_BETAS
        self.first += (1 - beta1) * (gradient - self.first)
        self.second += (1 - beta2) * (gradient * gradient - self.second)
        spread = self.xp.sqrt(self.second / (1 - beta2**self.step)) + ADAM_EPSILON
        self.values *= 1 - rate * decay
        self.values -= rate / (1 - beta1**self.step) * self.first / spread
