"""Softmax regression for methods that reweight or relabel their rows at every step."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head
from embedkit.core.minibatch import Scaling


def to_stack(head: Head, scaling: Scaling, copies: int) -> np.ndarray:
    """Copies of `head` on scaled features, as copies × classes × (width + 1)."""
    scaled = head.on_scaled(scaling.mean, scaling.scale)
    return np.tile(np.column_stack([scaled.weight, scaled.bias]), (copies, 1, 1))


def from_stack(stack: np.ndarray, scaling: Scaling) -> list[Head]:
    return [Head(weights[:, :-1], weights[:, -1]).on_raw(scaling.mean, scaling.scale) for weights in stack]


@dataclass(frozen=True, eq=False)
class Forward:
    """The predictions of a stack of heads for some rows."""

    inputs: np.ndarray  # rows × (width + 1)
    log_probabilities: np.ndarray  # heads × classes × rows

    @classmethod
    def of(cls, stack: np.ndarray, inputs: np.ndarray) -> "Forward":
        logits = (stack.reshape(-1, stack.shape[2]) @ inputs.T).reshape(*stack.shape[:2], -1)
        logits -= logits.max(axis=1, keepdims=True)
        return cls(inputs, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))

    def losses(self, labels: np.ndarray) -> np.ndarray:
        """Cross-entropy as heads × rows."""
        return -self.log_probabilities[:, labels, np.arange(len(labels))]

    def gradient(self, labels: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
        """Of each head's weighted sum of losses. `row_weights` is heads × rows."""
        residual = np.exp(self.log_probabilities)
        residual[:, labels, np.arange(len(labels))] -= 1
        residual *= row_weights[:, None]
        residual[np.abs(residual) < 1e-20] = 0  # subnormal numbers slow the product down many times over
        return (residual.reshape(-1, len(labels)) @ self.inputs).reshape(*residual.shape[:2], -1)
