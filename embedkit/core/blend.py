"""A small softmax regression that lowers the worst group's loss, for inputs that were predicted out of fold."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import Head

PENALTY = 1e-3
SHARPNESS = 10.0
# A group of this many rows counts half as much as a large one, since its loss is mostly luck.
HALF_TRUST = 2
MOST_STEPS = 60


@dataclass(frozen=True, eq=False)
class Blend:
    head: Head
    loss: float


def fit_blend(
    inputs: np.ndarray, labels: np.ndarray, classes: int, groups: Groups, sharpness: float = SHARPNESS
) -> Blend:
    """Minimise `log Σ share · exp(sharpness · group's loss) / sharpness`, a soft maximum over the groups.

    Input k is a score for class k. These share one free factor; each further weight is penalised.
    """
    from scipy.optimize import minimize

    mean = inputs.mean(axis=0)
    scale = float((inputs - mean).std()) or 1.0
    columns = np.vstack([(inputs - mean).T / scale, np.ones(len(inputs))]).astype(np.float64)
    own, places = np.eye(classes, len(columns)), (labels, np.arange(len(labels)))
    counts = groups.counts()
    shares = counts / (counts + HALF_TRUST)
    shares, counts = shares / shares.sum(), np.maximum(counts, 1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        factor, free = point[0], point[1:].reshape(own.shape)
        logits = (factor * own + free) @ columns
        logits -= logits.max(axis=0)
        residual = np.exp(logits)
        totals = residual.sum(axis=0)
        losses = groups.total(np.log(totals) - logits[places]) / counts
        pulls = shares * np.exp(sharpness * (losses - losses.max()))
        residual /= totals
        residual[places] -= 1
        residual *= np.append(pulls / pulls.sum() / counts, 0)[groups.members].sum(axis=0)
        gradient = residual @ columns.T
        along_own = np.trace(gradient[:, :classes]) + PENALTY * factor
        gradient[:, :-1] += PENALTY * free[:, :-1]
        value = losses.max() + np.log(pulls.sum()) / sharpness
        return value + PENALTY / 2 * (factor**2 + (free[:, :-1] ** 2).sum()), np.append(along_own, gradient)

    options = {"maxiter": MOST_STEPS, "ftol": 1e-6}
    best = minimize(objective, np.append(1, 0 * own), jac=True, method="L-BFGS-B", options=options)
    weights = best.x[0] * own + best.x[1:].reshape(own.shape)
    return Blend(Head(weights[:, :-1], weights[:, -1]).on_raw(mean, scale), float(best.fun))
