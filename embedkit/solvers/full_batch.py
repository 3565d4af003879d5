"""Softmax regression for methods that reweight or relabel their rows at every step.

A stack of heads is heads × outputs × columns, with one output for two classes, as `Scaling.to_weights` has it.
"""

from dataclasses import dataclass

import numpy as np

from embedkit.core.threads import product, row_slices, thread_map
from embedkit.solvers.arrays import cross_entropy, thin_product
from embedkit.solvers.scaling import outputs_for

# A piece of the rows has about this many multiplications in a product, enough to repay starting a thread.
PIECE_WORK = 1 << 25
FEWEST_PIECE_ROWS = 128


@dataclass(frozen=True, eq=False)
class Basis:
    """Orthonormal axes that span some rows.

    Gradient descent on those rows stays in their span, and the axes preserve lengths. So with few rows, a fit in
    these coordinates gives the same result for less work.

    Attributes:
        axes: Columns × rank. None, meaning the identity, if there are too many rows to save any work.
    """

    axes: np.ndarray | None

    @classmethod
    def of(cls, rows: np.ndarray) -> "Basis":
        """Find a basis, if there are under half as many rows as columns.

        Args:
            rows: The inputs, as rows × columns.
        """
        return cls(np.linalg.qr(rows.T)[0] if 2 * len(rows) < rows.shape[1] else None)

    def onto(self, rows: np.ndarray) -> np.ndarray:
        """Express vectors in the basis, as rows × rank.

        Args:
            rows: Rows × columns.
        """
        return rows if self.axes is None else product(rows, self.axes)

    def back(self, stack: np.ndarray) -> np.ndarray:
        """Express a stack of heads in the original columns again.

        Args:
            stack: Heads × outputs × rank.
        """
        if self.axes is None:
            return stack
        return product(stack.reshape(-1, stack.shape[2]), self.axes.T).reshape(*stack.shape[:2], -1)


@dataclass(frozen=True, eq=False)
class Forward:
    """The forward pass of a stack of heads on some rows.

    Attributes:
        inputs: Rows × columns.
        losses: The cross-entropy, as heads × rows.
        residuals: Its gradient with respect to the logits, as heads × classes × rows.
    """

    inputs: np.ndarray
    losses: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, stack: np.ndarray, inputs: np.ndarray, labels: np.ndarray) -> "Forward":
        """Compute the losses and residuals.

        Args:
            stack: Heads × outputs × columns.
            inputs: Rows × columns.
            labels: Each row's class.
        """
        heads, outputs, columns = stack.shape
        losses = np.empty((heads, len(inputs)), np.float32)
        residuals = np.empty((heads, max(outputs, 2), len(inputs)), np.float32)

        def fill(rows: slice) -> None:
            logits = thin_product(stack.reshape(-1, columns), inputs[rows].T).reshape(heads, outputs, -1)
            logits = np.concatenate([-logits, logits], axis=1) if outputs == 1 else logits
            losses[:, rows], residuals[..., rows] = cross_entropy(logits, labels[rows])

        thread_map(fill, _pieces(inputs, heads * outputs))
        return cls(inputs, losses, residuals)

    def gradient(self, row_weights: np.ndarray) -> np.ndarray:
        """The gradient of each head's weighted sum of losses, in the shape of the stack.

        With two classes, it is the gradient with respect to the second class's weights.

        Args:
            row_weights: Heads × rows.
        """
        heads, outputs = len(self.residuals), outputs_for(self.residuals.shape[1])

        def of_piece(rows: slice) -> np.ndarray:
            residual = self.residuals[:, -outputs:, rows] * row_weights[:, None, rows].astype(np.float32)
            residual *= np.abs(residual) > 1e-20  # subnormal numbers slow the product down many times over
            return thin_product(residual.reshape(heads * outputs, -1), self.inputs[rows])

        first, *others = thread_map(of_piece, _pieces(self.inputs, heads * outputs))
        return sum(others, first).reshape(heads, outputs, -1)


def lengths(stack: np.ndarray) -> np.ndarray:
    """Each head's norm over all its classes' weights, as heads × 1 × 1.

    Args:
        stack: Heads × outputs × columns.
    """
    return np.sqrt(np.einsum("hoc,hoc->h", stack, stack) * (2 if stack.shape[1] == 1 else 1))[:, None, None]


def _pieces(inputs: np.ndarray, outputs: int) -> list[slice]:
    return row_slices(len(inputs), max(FEWEST_PIECE_ROWS, PIECE_WORK // (outputs * inputs.shape[1])))
