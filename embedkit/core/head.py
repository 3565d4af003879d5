"""The linear last layer, and its logits over features that may be larger than memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from embedkit.core.threads import row_slices, thread_map

BLOCK_VALUES = 1 << 20  # how many feature values are read at once


class Matrix(Protocol):
    """Rows of features: an array, or a file that reads only the rows asked for."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows and the number of features."""

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Head:
    """A linear layer on raw features: `logits = features @ weight.T + bias`.

    Attributes:
        weight: Classes × width, stored as float32.
        bias: One per class, stored as float32.
    """

    weight: np.ndarray
    bias: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", np.ascontiguousarray(self.weight, np.float32))
        object.__setattr__(self, "bias", np.ascontiguousarray(self.bias, np.float32))

    def logits(self, features: np.ndarray) -> np.ndarray:
        """The logits, as rows × classes.

        Args:
            features: Rows × width.
        """
        return features @ self.weight.T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The index of each row's predicted class.

        Args:
            features: Rows × width.
        """
        return self.logits(features).argmax(axis=1)

    def on_raw(self, mean: np.ndarray, scale: np.ndarray | float) -> "Head":
        """Convert this head, fitted on `(features - mean) / scale`, to a head on raw features.

        Args:
            mean: One per feature.
            scale: One per feature, or one for all.
        """
        weight = self.weight.astype(np.float64) / scale
        return Head(weight, self.bias - weight @ mean)

    def on_scaled(self, mean: np.ndarray, scale: np.ndarray | float) -> "Head":
        """Convert this head to one on `(features - mean) / scale`. The inverse of `on_raw`.

        Args:
            mean: One per feature.
            scale: One per feature, or one for all.
        """
        return Head(self.weight * scale, self.bias + self.weight.astype(np.float64) @ mean)


def average(heads: Sequence[Head]) -> Head:
    """The head whose logits are the mean of several heads' logits.

    Args:
        heads: All of one shape.
    """
    return Head(np.mean([h.weight for h in heads], axis=0), np.mean([h.bias for h in heads], axis=0))


def blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Split row numbers into blocks that are small enough to read at once.

    Args:
        rows: The row numbers. If there are none, the result is one empty block.
        width: The number of features.
    """
    size = max(1, BLOCK_VALUES // width)
    return [rows[part] for part in row_slices(max(len(rows), 1), size)]


def stacked_logits(heads: Sequence[Head], features: Matrix, rows: np.ndarray) -> np.ndarray:
    """Several heads' logits as heads × rows × classes, from one pass over the rows.

    Args:
        heads: All of one shape.
        features: The features of all rows.
        rows: The row numbers to predict.
    """
    return reduced_logits(heads, features, rows, lambda logits: logits)


def stacked_predictions(heads: Sequence[Head], features: Matrix, rows: np.ndarray) -> np.ndarray:
    """Several heads' predicted classes as heads × rows, without holding all the logits at once.

    Args:
        heads: All of one shape.
        features: The features of all rows.
        rows: The row numbers to predict.
    """
    return reduced_logits(heads, features, rows, lambda logits: logits.argmax(axis=2))


def reduced_logits(
    heads: Sequence[Head], features: Matrix, rows: np.ndarray, keep: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Compute several heads' logits in blocks of rows, and keep a summary of each block.

    Args:
        heads: All of one shape.
        features: The features of all rows.
        rows: The row numbers to predict.
        keep: Turns logits, as rows × heads × classes, into an array with the rows on its first axis.

    Returns:
        What `keep` returned, joined, with the rows on the second axis.
    """
    stack = Head(np.concatenate([h.weight for h in heads]), np.concatenate([h.bias for h in heads]))

    def of_block(block: np.ndarray) -> np.ndarray:
        return keep(stack.logits(features[block]).reshape(len(block), len(heads), len(heads[0].bias)))

    return np.concatenate(thread_map(of_block, blocks(rows, features.shape[1]))).swapaxes(0, 1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities, in float64.

    Args:
        logits: Classes on the last axis.
    """
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Probabilities, in float64.

    Args:
        logits: Classes on the last axis.
    """
    return np.exp(log_softmax(logits))


def margins_of(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By how much each row's own class leads the best other one. Below zero, the row is misclassified.

    Args:
        scores: Logits or other scores, as rows × classes.
        labels: Each row's class.
    """
    own = labels[:, None] == np.arange(scores.shape[1])
    return scores[own] - np.where(own, -np.inf, scores).max(axis=1)
