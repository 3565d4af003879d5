"""L2 logistic regression with scikit-learn's objective, `C · Σ loss + |w|² / 2`, and a free intercept.

L-BFGS runs in stages. Each starts by whitening the features with the Hessian of a sample of rows, which takes
the number of passes over the data from hundreds to tens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedkit.core.head import Head, Matrix
from embedkit.core.sampling import evenly
from embedkit.core.threads import one_blas_thread, product, row_slices, stop_if_abandoned, thread_map
from embedkit.solvers.arrays import cross_entropy, thin_product
from embedkit.solvers.full_batch import Basis
from embedkit.solvers.scaling import Scaling, outputs_for

TOLERANCE = 1e-6  # a fit stops when the gain that is left is about this share of the objective
STAGE_STEPS = (4, 6, 10, 15, *(25,) * 20)  # the most L-BFGS steps in each stage
SAMPLE_ROWS_PER_FEATURE, FEWEST_SAMPLE_ROWS = 3, 2048
HELD_VALUES = 1 << 28  # with more feature values than this, rows are read again on every pass
PIECE_VALUES, FEWEST_PIECE_ROWS, SUMS = 1 << 18, 256, 16
DAMPING = 1e-5  # outweighs float32 rounding in the Hessian

Reader = Callable[[Any], np.ndarray]  # from positions to centred rows with a column of ones


@one_blas_thread(scipy_too=True)
def fit_logistic(features: Matrix, rows: np.ndarray, labels: np.ndarray, classes: int, c: float) -> Head:
    """Fit L2 logistic regression to convergence, and return the head on raw features.

    Args:
        features: The features of all rows.
        rows: The row numbers to fit on.
        labels: The class of each of `rows`. Every class must occur.
        classes: The number of classes.
        c: The inverse strength of the penalty.
    """
    scaling = Scaling(features[rows[evenly(len(rows), 1024)]].mean(axis=0), 1.0)
    if len(rows) * features.shape[1] > HELD_VALUES:
        weights = _minimise(lambda at: scaling.with_ones(features[rows[at]]), labels, classes, c)
    else:
        inputs = scaling.read(features, rows)
        basis = Basis.of(inputs[:, :-1])
        if basis.axes is not None:
            inputs = np.column_stack([basis.onto(inputs[:, :-1]), inputs[:, -1]])
        weights = _minimise(inputs.__getitem__, labels, classes, c)
        weights = np.column_stack([basis.back(weights[None, :, :-1])[0], weights[:, -1]])
    return scaling.to_head(weights / 2 if classes == 2 else weights)


class _Loss:
    """The objective divided by C. With two classes, the one output is the second logit minus the first."""

    def __init__(self, read: Reader, labels: np.ndarray, classes: int, c: float) -> None:
        """Divide the rows into pieces for the threads.

        Args:
            read: Gives the inputs at some positions.
            labels: Each row's class.
            classes: The number of classes.
            c: The inverse strength of the penalty.
        """
        self.read, self.labels, self.outputs = read, labels, outputs_for(classes)
        self.penalty = np.append(np.full(read(slice(1)).shape[1] - 1, 1 / c), 0)
        self.curvature = np.empty(len(labels))  # of each row's loss at the last point, per output
        pieces = row_slices(len(labels), max(FEWEST_PIECE_ROWS, PIECE_VALUES // len(self.penalty)))
        self.shares = [pieces[first::SUMS] for first in range(min(SUMS, len(pieces)))]

    def __call__(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        single = weights.astype(np.float32)

        def of_share(pieces: list[slice]) -> tuple[float, np.ndarray]:
            value, gradient = 0.0, np.zeros(weights.shape, np.float32)
            for piece in pieces:
                stop_if_abandoned()
                inputs = self.read(piece)
                losses, residual = self._residual(thin_product(single, inputs.T), piece)
                value += losses
                gradient += thin_product(residual, inputs)
            return value, gradient

        values, gradients = zip(*thread_map(of_share, self.shares), strict=True)
        penalty_gradient = self.penalty * weights
        return sum(values) + float(np.vdot(penalty_gradient, weights)) / 2, sum(gradients, penalty_gradient)

    def _residual(self, logits: np.ndarray, piece: slice) -> tuple[float, np.ndarray]:
        logits = np.vstack([0 * logits, logits]) if self.outputs == 1 else logits
        labels = self.labels[piece]
        losses, residual = cross_entropy(logits, labels)
        # One minus the sum of the squared probabilities, in terms of the gradient.
        spread = -np.einsum("ij,ij->j", residual, residual) - 2 * residual[labels, np.arange(len(labels))]
        self.curvature[piece] = spread.clip(1e-9) / len(logits)
        return float(losses.sum(dtype=np.float64)), residual[-self.outputs :]

    def hessian(self) -> np.ndarray:
        """For one output, from rows drawn in proportion to their curvature."""
        size = max(FEWEST_SAMPLE_ROWS, SAMPLE_ROWS_PER_FEATURE * len(self.penalty))
        step = self.curvature.sum() / size
        marks = np.searchsorted(np.cumsum(self.curvature), (np.arange(size) + 0.5) * step)
        rows, draws = np.unique(marks.clip(max=len(self.labels) - 1), return_counts=True)
        sample = self.read(rows) * np.sqrt(draws * step, dtype=np.float32)[:, None]
        parts = thread_map(lambda part: part.T @ part, np.array_split(sample, 2))
        hessian = np.add(*parts, dtype=np.float64)
        np.fill_diagonal(hessian, hessian.diagonal() * (1 + DAMPING) + self.penalty)
        return hessian


def _minimise(read: Reader, labels: np.ndarray, classes: int, c: float) -> np.ndarray:
    loss = _Loss(read, labels, classes, c)
    weights = np.zeros((loss.outputs, len(loss.penalty)))
    priors = np.log(np.bincount(labels))
    weights[:, -1] = priors[1] - priors[0] if classes == 2 else priors - priors.mean()
    value = loss(weights)[0]
    for steps in STAGE_STEPS:
        before = value
        weights, value, converged = _stage(loss, weights, steps, TOLERANCE * value)
        if converged or before - value <= TOLERANCE * value:
            break
    return weights


def _stage(loss: _Loss, start: np.ndarray, steps: int, enough: float) -> tuple[np.ndarray, float, bool]:
    """The weights after some steps, their objective, and whether less than `enough` is left to gain."""
    from scipy.linalg import cholesky
    from scipy.linalg.lapack import strtri
    from scipy.optimize import minimize

    whiten = strtri(cholesky(loss.hessian(), lower=True, check_finite=False), lower=True)[0]

    def moved(point: np.ndarray) -> np.ndarray:
        return start + product(point.reshape(start.shape).astype(np.float32), whiten)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(moved(point))
        return value, product(gradient.astype(np.float32), whiten.T).ravel().astype(np.float64)

    options = {"maxiter": steps, "ftol": TOLERANCE / 100, "gtol": 0}
    found = minimize(objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
    return moved(found.x), float(found.fun), bool(found.jac @ found.jac / 2 <= enough)
