"""The linear last layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from embedkit.core.threads import row_slices, thread_map

BLOCK_VALUES = 1 << 20


class Matrix(Protocol):
    """Rows of features: an array, or a file that reads only the rows asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Head:
    """`logits = features @ weight.T + bias`, always on raw features."""

    weight: np.ndarray  # classes × width
    bias: np.ndarray  # classes

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", np.ascontiguousarray(self.weight, np.float32))
        object.__setattr__(self, "bias", np.ascontiguousarray(self.bias, np.float32))

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.logits(features).argmax(axis=1)

    def on_raw(self, mean: np.ndarray, scale: np.ndarray | float) -> "Head":
        """This head, fitted on `(features - mean) / scale`, as a head on raw features."""
        weight = self.weight.astype(np.float64) / scale
        return Head(weight, self.bias - weight @ mean)

    def on_scaled(self, mean: np.ndarray, scale: np.ndarray | float) -> "Head":
        """The inverse of `on_raw`."""
        return Head(self.weight * scale, self.bias + self.weight.astype(np.float64) @ mean)


def average(heads: Sequence[Head]) -> Head:
    return Head(np.mean([h.weight for h in heads], axis=0), np.mean([h.bias for h in heads], axis=0))


def blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """`rows` in pieces small enough to read at once."""
    size = max(1, BLOCK_VALUES // width)
    return [rows[part] for part in row_slices(max(len(rows), 1), size)]


def stacked_logits(heads: Sequence[Head], features: Matrix, rows: np.ndarray) -> np.ndarray:
    """Logits as heads × rows × classes, from one pass over the rows."""
    return _over_rows(heads, features, rows, lambda logits: logits)


def stacked_predictions(heads: Sequence[Head], features: Matrix, rows: np.ndarray) -> np.ndarray:
    """Classes as heads × rows, without ever holding all the logits."""
    return _over_rows(heads, features, rows, lambda logits: logits.argmax(axis=2))


def _over_rows(
    heads: Sequence[Head], features: Matrix, rows: np.ndarray, keep: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    stack = Head(np.concatenate([h.weight for h in heads]), np.concatenate([h.bias for h in heads]))

    def of_block(block: np.ndarray) -> np.ndarray:
        return keep(stack.logits(features[block]).reshape(len(block), len(heads), len(heads[0].bias)))

    return np.concatenate(thread_map(of_block, blocks(rows, features.shape[1]))).swapaxes(0, 1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(logits))
