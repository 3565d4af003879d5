"""L1 logistic regression with liblinear's objective: `|w|₁ + |b| + C · Σ loss`.

Proximal Newton steps on a working set of features, with the duality gap as the test for stopping.
Inside, the objective is divided by C, so `penalty` is `1 / C`, and the intercept is a feature of ones.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np

from embedkit.core.head import Head, Matrix
from embedkit.core.threads import one_blas_thread, row_slices, stop_if_abandoned, thread_map

GAP = 1e-3  # a fit stops once its objective is within this share of the dual bound
# When the penalty is much of the objective, the gap overstates the distance to the minimum many times over.
# So once a step gains less than GAP, the gap may be wider by SLACK × the square of the penalty's share.
SLACK = 0.06
NEWTON_STEPS = 200
GROWTH, SPARE = 1.15, 30  # the working set holds at most GROWTH × the non-zero weights + SPARE
DAMPING = 1e-5  # outweighs float32 rounding, which could make a singular Hessian indefinite
FLAT = 0.05  # a row stays out of the Hessian if it adds less than this share of the average row
# Subsets of fewer than THREAD_VALUES values are too quick for threads. Those fitted at once hold at most MOST_VALUES.
THREAD_VALUES, MOST_VALUES = 1 << 21, 3 << 27
WARM_ROWS_PER_FEATURE = 8
PIECE = 64  # rows or columns copied at a time
COSTLY_HESSIAN = 1e8  # multiplications
STALE = 0.3  # a Hessian is formed anew once the rows' curvatures have changed by this share

FEWEST_PROXIMAL_STEPS, MOST_PROXIMAL_STEPS = (
    12,
    300,
)  # the first few only resolve the directions of most curvature
PROGRESS = 0.07  # the quadratic model is solved until its residual falls to this share
# With this many weights, a factorisation is cheaper than the many steps that correlated features need.
FACTOR_FROM, STEPS_BEFORE_FACTORING = 512, 50
ADMM_STEPS, ADMM_COUPLING, ADMM_RELAXATION = 30, 0.01, 1.7


def fit_l1(
    features: Matrix, labels: np.ndarray, classes: int, subsets: Sequence[np.ndarray], cs: Sequence[float]
) -> list[list[Head]]:
    """Fit a head for each subset of rows and each C. More than two classes are fitted one-versus-rest.

    Args:
        features: Rows × width.
        labels: The class of each row of `features`.
        classes: The number of classes.
        subsets: The row numbers of each subset.
        cs: The values of C, the inverse strength of the penalty.

    Returns:
        Heads on `features` as given, indexed as `[subset][c]`.
    """
    values = len(subsets[0]) * features.shape[1]
    threads = max(1, MOST_VALUES // values) if values >= THREAD_VALUES else 1
    positives = [1] if classes == 2 else range(classes)

    def fit(rows: np.ndarray, near: np.ndarray | None = None) -> np.ndarray:
        columns = _columns(features, rows)

        def path(problem: int) -> np.ndarray:
            signs = np.where(labels[rows] == positives[problem], 1, -1).astype(np.float32)
            return _path(columns, signs, cs, None if near is None else near[problem])

        return np.array(thread_map(path, range(len(positives)), threads))

    first = fit(subsets[0])
    # With few rows per feature, subsets select such different features that a warm start does not help.
    near = first if len(subsets[0]) >= WARM_ROWS_PER_FEATURE * features.shape[1] else None
    fits = [first, *thread_map(partial(fit, near=near), subsets[1:], threads)]
    return [_heads(weights.transpose(1, 0, 2)) for weights in fits]


def _columns(features: Matrix, rows: np.ndarray) -> np.ndarray:
    """`features[rows].T` above a row of ones, so that a working set is cheap to gather."""
    columns = np.empty((features.shape[1] + 1, len(rows)), np.float32)
    columns[-1] = 1
    for part in row_slices(len(rows), PIECE):
        values, target = features[rows[part]], columns[:-1, part]
        for few in row_slices(len(values), 8):  # these stay in cache: three times as fast as one transpose
            target[:, few] = values[few].T
    return columns


def _path(columns: np.ndarray, signs: np.ndarray, cs: Sequence[float], near: np.ndarray | None) -> np.ndarray:
    """Weights for each C. A fit starts from its row of `near`, or else from the next sparser fit."""
    weights, weight = np.zeros((len(cs), len(columns)), np.float32), np.zeros(len(columns), np.float32)
    for place in np.argsort(cs):
        start = weight if near is None else near[place]
        weight = weights[place] = _minimise(columns, signs, 1 / float(cs[place]), start)
    return weights


def _heads(weights: np.ndarray) -> list[Head]:
    if weights.shape[1] == 1:
        weights = np.concatenate([-weights, weights], axis=1) / 2
    return [Head(weight[:, :-1], weight[:, -1]) for weight in weights]


def _minimise(columns: np.ndarray, signs: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    weight = start.copy()
    support = np.flatnonzero(weight)
    margins = (signs * _combined(columns, support, weight[support])).astype(np.float64)
    value, gain = _objective(margins, weight, penalty), np.inf
    hessian: _Hessian | None = None
    for _ in range(NEWTON_STEPS):
        stop_if_abandoned()
        errors = np.exp(-np.logaddexp(0, margins))  # the probability given to the wrong side
        gradient = columns @ (-signs * errors).astype(np.float32)
        slack = SLACK * (penalty * np.abs(weight).sum() / value) ** 2 if gain < GAP * value else 0
        if value <= (1 + GAP + slack) * _lower_bound(errors, gradient, penalty):
            break
        work = _working_set(weight, gradient, penalty)
        curvature, current = errors * (1 - errors), weight[work]
        if hessian is None or not hessian.reusable_for(work, curvature):
            del hessian  # before the next takes as much memory
            hessian = _Hessian(columns, work, curvature)
        step = _lasso_step(hessian.over(work), gradient[work], current, penalty)
        change = signs * _combined(columns, work, step)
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


def _combined(columns: np.ndarray, chosen: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`factors @ columns[chosen]`. Passing over all columns is quicker than copying many."""
    if 4 * len(chosen) < len(columns):
        return factors @ columns[chosen]
    return np.bincount(chosen, factors, len(columns)).astype(np.float32) @ columns


def _objective(margins: np.ndarray, weight: np.ndarray, penalty: float) -> float:
    return np.logaddexp(0, -margins).sum() + penalty * np.abs(weight).sum(dtype=np.float64)


def _lower_bound(errors: np.ndarray, gradient: np.ndarray, penalty: float) -> float:
    """The dual objective: the entropy of the errors, shrunk until no gradient exceeds the penalty."""
    dual = np.clip(errors * (penalty / max(penalty, np.abs(gradient).max())), 1e-300, 1 - 1e-15)
    return -(dual @ np.log(dual) + (1 - dual) @ np.log1p(-dual))


def _working_set(weight: np.ndarray, gradient: np.ndarray, penalty: float) -> np.ndarray:
    """The non-zero weights, then the zeros that break the optimality conditions most."""
    violation = np.where(weight == 0, np.abs(gradient), np.inf)
    wanted = np.flatnonzero(violation > penalty)
    room = int(GROWTH * np.count_nonzero(weight)) + SPARE
    return wanted[np.argsort(-violation[wanted])[:room]]


class _Hessian:
    """The loss's Hessian at one point. A large one is most of a step's cost, so it is reused at nearby points."""

    def __init__(self, columns: np.ndarray, work: np.ndarray, curvature: np.ndarray) -> None:
        """Form the Hessian over the working set, from the rows that contribute to it.

        Args:
            columns: (Width + 1) × rows.
            work: The indexes of the working set's features.
            curvature: The second derivative of each row's loss.
        """
        self.columns, self.curvature, self.members = columns, curvature, work
        pieces = (columns[work[part]] for part in row_slices(len(work), PIECE))
        # A well-fitted outlier still counts.
        traces = curvature * sum(np.einsum("ij,ij->j", piece, piece) for piece in pieces)
        self.rows = np.flatnonzero((curvature > FLAT * curvature.mean()) | (traces > FLAT * traces.mean()))
        self.blocks = [self._weighted(work)]
        self.values = _damped_gram(self.blocks[0])

    def reusable_for(self, work: np.ndarray, curvature: np.ndarray) -> bool:
        costly = len(work) ** 2 * len(self.rows) >= COSTLY_HESSIAN
        return costly and np.abs(curvature - self.curvature).sum() <= STALE * curvature.sum()

    def over(self, work: np.ndarray) -> np.ndarray:
        if work is self.members:
            return self.values
        if len(new := np.setdiff1d(work, self.members)):
            block = self._weighted(new)
            across = np.vstack([old @ block.T for old in self.blocks])
            self.values = np.block([[self.values, across], [across.T, _damped_gram(block)]])
            self.members, self.blocks = np.append(self.members, new), [*self.blocks, block]
        places = np.empty(len(self.columns), int)
        places[self.members] = np.arange(len(self.members))
        return self.values[places[work]].take(places[work], axis=1)

    def _weighted(self, chosen: np.ndarray) -> np.ndarray:
        weighted = np.empty((len(chosen), len(self.rows)), np.float32)
        roots = np.sqrt(self.curvature[self.rows], dtype=np.float32)
        for part in row_slices(len(chosen), PIECE):
            np.multiply(self.columns[chosen[part]].take(self.rows, axis=1), roots, out=weighted[part])
        return weighted


def _damped_gram(weighted: np.ndarray) -> np.ndarray:
    gram = weighted @ weighted.T
    np.fill_diagonal(gram, gram.diagonal() * (1 + DAMPING))
    return gram


def _lasso_step(hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
    """Approximately minimise the quadratic model of the loss plus the L1 penalty, and return the step."""
    model, large = (hessian, gradient, weight, penalty), len(weight) >= FACTOR_FROM
    step, solved = _proximal_gradient(*model, STEPS_BEFORE_FACTORING if large else MOST_PROXIMAL_STEPS)
    if solved or not large:
        return step

    def value(step: np.ndarray) -> float:
        moved = np.abs(weight + step.astype(np.float64)).sum()
        return float((gradient + hessian @ step / 2) @ step.astype(np.float64) + penalty * moved)

    with one_blas_thread(scipy_too=True):
        return min(step, _admm(*model), key=value)


def _diagonal(hessian: np.ndarray, penalty: float) -> np.ndarray:
    return hessian.diagonal().astype(np.float64) + 1e-6 * penalty


def _proximal_gradient(
    hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float, most_steps: int
) -> tuple[np.ndarray, bool]:
    """The best step found, and whether it met the goal.

    Steps are scaled by the diagonal. Barzilai-Borwein rates cope with the few huge eigenvalues of correlated
    features, but can diverge, so a move must beat the worst recent value.
    """
    diagonal = _diagonal(hessian, penalty)
    inverse = 1 / diagonal
    high, low = penalty * inverse, -penalty * inverse
    best = point = weight.astype(np.float64)  # the smallest moves would vanish in float32
    slope = gradient.astype(np.float64)
    smooth, rate, goal = 0.0, 1 / max(len(weight), 1), 0.0
    lowest = penalty * float(np.abs(point).sum())
    recent = deque([lowest], maxlen=20)
    for turn in range(most_steps):
        moved = point / rate - slope * inverse
        moved -= np.minimum(np.maximum(moved, low), high)
        moved *= rate
        move = moved - point
        hessian_move = (hessian @ move.astype(np.float32)).astype(np.float64)
        length, curve = float(move @ (move * diagonal)), float(move @ hessian_move)
        rise = float(slope @ move) + curve / 2
        value = smooth + rise + penalty * float(np.abs(moved).sum())
        if curve <= 0:
            break
        if value > max(recent):
            rate = min(rate / 2, length / curve)
            continue
        point, slope, smooth = moved, slope + hessian_move, smooth + rise
        recent.append(value)
        goal = goal or PROGRESS**2 * length / rate**2
        if value <= lowest:
            best, lowest = point, value
            if turn >= FEWEST_PROXIMAL_STEPS and length / rate**2 <= goal:
                return (best - weight).astype(np.float32), True
        rate = length / curve if turn % 2 else curve / float(hessian_move @ (hessian_move * inverse))
    return (best - weight).astype(np.float32), False


def _admm(hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
    """Alternates exact solves of the quadratic with shrinking. It is not bound to descend."""
    from scipy.linalg import cho_factor
    from scipy.linalg.blas import strsv

    diagonal, coupled = _diagonal(hessian, penalty), hessian.copy()
    coupling = ADMM_COUPLING * diagonal
    np.fill_diagonal(coupled, diagonal + coupling)
    upper, _ = cho_factor(coupled.T, overwrite_a=True, check_finite=False)
    point, threshold = weight.astype(np.float64), penalty / coupling
    dual = np.where(weight == 0, np.clip(-gradient, -penalty, penalty), penalty * np.sign(weight)) / coupling
    for _ in range(ADMM_STEPS):
        right_side = (coupling * (point - weight - dual) - gradient).astype(np.float32)
        smooth = weight + strsv(upper, strsv(upper, right_side, trans=1))
        point += ADMM_RELAXATION * (smooth - point) + dual
        dual = np.clip(point, -threshold, threshold)
        point -= dual
    return (point - weight).astype(np.float32)
