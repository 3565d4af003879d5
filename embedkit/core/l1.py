"""L1 logistic regression with liblinear's objective: `|w|₁ + |b| + C · Σ loss`.

Proximal Newton steps on a working set of features, with the duality gap as the test for stopping.
Inside, the objective is divided by C, so `penalty` is `1 / C`, and the intercept is a feature of ones.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from embedkit.core.head import Head

GAP = 1e-3  # a fit stops once its objective is within this share of the dual bound
# When the penalty is much of the objective, the gap overstates the distance to the minimum many times over.
# So once a step gains less than GAP, the gap may be wider by SLACK × the square of the penalty's share.
SLACK = 0.06
NEWTON_STEPS = 200
FEWEST_LASSO_STEPS, MOST_LASSO_STEPS = 12, 300  # the first few only settle the stiffest directions
LASSO_PROGRESS = 0.07  # each quadratic model is solved until its residual falls to this share
GROWTH, SPARE = 1.15, 30  # the working set holds at most GROWTH × the non-zero weights + SPARE
DAMPING = 1e-5  # outweighs float32 rounding, which could make a singular Hessian indefinite
FLAT = 0.05  # a row stays out of the Hessian if it adds less than this share of the average row


def fit_l1(
    features: np.ndarray, labels: np.ndarray, classes: int, subsets: Sequence[np.ndarray], cs: Sequence[float]
) -> list[list[Head]]:
    """A head for each subset of rows and each C, as `[subset][c]`; one-versus-rest beyond two classes."""
    return [_fit_subset(_columns(features, rows), labels[rows], classes, cs) for rows in subsets]


def _columns(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`features[rows].T` above a row of ones, so that a working set is cheap to gather."""
    columns = np.ones((features.shape[1] + 1, len(rows)), np.float32)
    for start in range(0, len(rows), 8):  # few rows stay in cache: three times as fast as one transpose
        columns[:-1, start : start + 8] = features[rows[start : start + 8]].T
    return columns


def _fit_subset(columns: np.ndarray, labels: np.ndarray, classes: int, cs: Sequence[float]) -> list[Head]:
    positives = [1] if classes == 2 else range(classes)
    weights = np.zeros((len(cs), len(positives), len(columns)), np.float32)
    for problem, positive in enumerate(positives):
        signs = np.where(labels == positive, 1, -1).astype(np.float32)
        weight = np.zeros(len(columns), np.float32)
        for place in np.argsort(cs):  # sparsest first, each fit starting from the last
            weight = weights[place, problem] = _minimise(columns, signs, 1 / float(cs[place]), weight)
    if classes == 2:
        weights = np.concatenate([-weights, weights], axis=1) / 2
    return [Head(weight[:, :-1], weight[:, -1]) for weight in weights]


def _minimise(columns: np.ndarray, signs: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    weight = start.copy()
    support = np.flatnonzero(weight)
    margins = (signs * (weight[support] @ columns[support])).astype(np.float64)
    value, gain = _objective(margins, weight, penalty), np.inf
    for _ in range(NEWTON_STEPS):
        errors = np.exp(-np.logaddexp(0, margins))  # the probability given to the wrong side
        gradient = columns @ (-signs * errors).astype(np.float32)
        slack = SLACK * (penalty * np.abs(weight).sum() / value) ** 2 if gain < GAP * value else 0
        if value <= (1 + GAP + slack) * _lower_bound(errors, gradient, penalty):
            break
        work = _working_set(weight, gradient, penalty)
        chosen, current = columns[work], weight[work]
        step = _newton_step(_hessian(chosen, errors), gradient[work], current, penalty)
        change = signs * (step @ chosen)
        for size in (0.5**halvings for halvings in range(30)):
            gain = value - _objective(margins + size * change, current + size * step, penalty)
            if gain > 0:
                break
        else:
            break  # float32 can resolve no further descent
        weight[work] += size * step
        margins += size * change
        value -= gain
    return weight


def _objective(margins: np.ndarray, weight: np.ndarray, penalty: float) -> float:
    return np.logaddexp(0, -margins).sum() + penalty * np.abs(weight).sum(dtype=np.float64)


def _lower_bound(errors: np.ndarray, gradient: np.ndarray, penalty: float) -> float:
    """The dual objective: the entropy of the errors, shrunk until no gradient exceeds the penalty."""
    dual = np.clip(errors * (penalty / max(penalty, np.abs(gradient).max())), 1e-300, 1 - 1e-15)
    return -(dual @ np.log(dual) + (1 - dual) @ np.log1p(-dual))


def _working_set(weight: np.ndarray, gradient: np.ndarray, penalty: float) -> np.ndarray:
    """The non-zero weights, then the zeros that break the optimality conditions most."""
    urgency = np.where(weight == 0, np.abs(gradient), np.inf)
    wanted = np.flatnonzero(urgency > penalty)
    room = int(GROWTH * np.count_nonzero(weight)) + SPARE
    return wanted[np.argsort(-urgency[wanted])[:room]]


def _hessian(chosen: np.ndarray, errors: np.ndarray) -> np.ndarray:
    curvature = errors * (1 - errors)
    traces = curvature * np.einsum("ij,ij->j", chosen, chosen)  # a well-fitted outlier still counts
    rows = np.flatnonzero((curvature > FLAT * curvature.mean()) | (traces > FLAT * traces.mean()))
    weighted = chosen.take(rows, axis=1)
    weighted *= np.sqrt(curvature[rows], dtype=np.float32)
    hessian = weighted @ weighted.T
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + DAMPING))
    return hessian


def _newton_step(hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
    """Roughly minimises `gradient·s + s·hessian·s / 2 + penalty · |weight + s|₁` over the step `s`.

    Proximal gradient, scaled by the diagonal. Barzilai-Borwein rates cope with the few huge eigenvalues of
    correlated features, but can diverge, so a move must beat the worst recent value. The best point is kept.
    """
    diagonal = hessian.diagonal().astype(np.float64) + 1e-6 * penalty
    inverse = 1 / diagonal
    high, low = penalty * inverse, -penalty * inverse
    best = point = weight.astype(np.float64)  # the smallest moves would vanish in float32
    slope = gradient.astype(np.float64)
    smooth, rate, goal = 0.0, 1 / max(len(weight), 1), 0.0
    lowest = penalty * float(np.abs(point).sum())
    recent = deque([lowest], maxlen=20)
    for turn in range(MOST_LASSO_STEPS):
        moved = point / rate - slope * inverse
        moved -= np.minimum(np.maximum(moved, low), high)
        moved *= rate
        move = moved - point
        bend = (hessian @ move.astype(np.float32)).astype(np.float64)
        length, curve = float(move @ (move * diagonal)), float(move @ bend)
        rise = float(slope @ move) + curve / 2
        value = smooth + rise + penalty * float(np.abs(moved).sum())
        if curve <= 0:
            break
        if value > max(recent):
            rate = min(rate / 2, length / curve)
            continue
        point, slope, smooth = moved, slope + bend, smooth + rise
        recent.append(value)
        goal = goal or LASSO_PROGRESS**2 * length / rate**2
        if value <= lowest:
            best, lowest = point, value
            if turn >= FEWEST_LASSO_STEPS and length / rate**2 <= goal:
                break
        rate = length / curve if turn % 2 else curve / float(bend @ (bend * inverse))
    return (best - weight).astype(np.float32)
