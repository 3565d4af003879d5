"""A small softmax regression that lowers the worst group's loss, for inputs that were predicted out of fold."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import Head
from embedkit.solvers.arrays import cross_entropy

PENALTY = 1e-3  # L2
SHARPNESS = 10.0
# A group of this many rows counts half as much as a large one, since its loss is mostly noise.
HALF_TRUST = 2
MOST_STEPS = 60
MOST_MIXED_CLASSES = 32  # the weights between classes grow with the square of their number


@dataclass(frozen=True, eq=False)
class Stacking:
    """The result of `fit_stacking`.

    Attributes:
        head: Maps the inputs to a logit per class.
        loss: The objective at that head, including the penalty.
    """

    head: Head
    loss: float


def fit_stacking(
    inputs: np.ndarray,
    labels: np.ndarray,
    classes: int,
    groups: Groups,
    sharpness: float = SHARPNESS,
    ends_in_logits: bool = False,
) -> Stacking:
    """Minimise `log Σ share · exp(sharpness · group's loss) / sharpness`, a soft maximum over the groups.

    The class scores share one factor, and each further weight is penalised. With many classes, a class's score
    counts for that class alone, and so does its logit if the inputs end in logits.

    Args:
        inputs: Out-of-fold scores as rows × columns. Column k is the score of class k; others may follow.
        labels: Each row's class.
        classes: The number of classes.
        groups: The rows' groups.
        sharpness: The larger it is, the closer the objective is to the worst group's loss.
        ends_in_logits: Whether the last `classes` columns are the model's own logits.

    Returns:
        The head on the inputs, and its loss.
    """
    from scipy.optimize import minimize

    many = classes > MOST_MIXED_CLASSES
    mean = inputs.mean(axis=0)
    scale = float((inputs - mean).std()) or 1.0
    columns = np.vstack([(inputs - mean).T / scale, np.ones(len(inputs), np.float32)])
    columns = np.ascontiguousarray(columns, np.float32 if many else np.float64)
    starts = [0, inputs.shape[1] - classes] if many and ends_in_logits else [0]
    shared = [slice(start, start + classes) for start in starts]
    mixed = np.setdiff1d(np.arange(len(columns)), np.r_[tuple(shared)] if many else [])
    mixed_columns = columns[mixed]
    counts = groups.counts()
    shares = counts / (counts + HALF_TRUST)
    shares, counts = shares / shares.sum(), np.maximum(counts, 1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        factors, free = point[: len(shared)], point[len(shared) :].reshape(classes, -1)
        logits = free.astype(columns.dtype) @ mixed_columns
        for factor, part in zip(factors.tolist(), shared, strict=True):
            logits += factor * columns[part]
        row_losses, residual = cross_entropy(logits, labels)
        losses = groups.total(row_losses) / counts
        group_weights = shares * np.exp(sharpness * (losses - losses.max()))
        residual *= (
            np.append(group_weights / group_weights.sum() / counts, 0)[groups.members]
            .sum(axis=0)
            .astype(columns.dtype)
        )
        gradient = (residual @ mixed_columns.T).astype(np.float64)
        gradient[:, :-1] += PENALTY * free[:, :-1]
        along_shared = [np.vdot(residual, columns[part]) for part in shared] + PENALTY * factors
        value = losses.max() + np.log(group_weights.sum()) / sharpness
        return value + PENALTY / 2 * (factors @ factors + (free[:, :-1] ** 2).sum()), np.append(
            along_shared, gradient
        )

    start = np.append(1, np.zeros(len(shared) - 1 + classes * len(mixed)))
    best = minimize(
        objective, start, jac=True, method="L-BFGS-B", options={"maxiter": MOST_STEPS, "ftol": 1e-6}
    )
    weights = np.zeros((classes, len(columns)))
    weights[:, mixed] = best.x[len(shared) :].reshape(classes, -1)
    for factor, first in zip(best.x, starts, strict=False):
        weights[np.arange(classes), first + np.arange(classes)] += factor
    return Stacking(Head(weights[:, :-1], weights[:, -1]).on_raw(mean, scale), float(best.fun))
