"""A proximal Newton step: roughly, the `s` that minimises `gradient·s + s·hessian·s / 2 + penalty · |weight + s|₁`."""

from collections import deque

import numpy as np

from embedkit.core.threads import one_blas_thread

FEWEST_STEPS, MOST_STEPS = 12, 300  # the first few only settle the stiffest directions
PROGRESS = 0.07  # the model is solved until its residual falls to this share
# With this many weights, a factorisation is cheaper than the many steps that correlated features need.
FACTOR_FROM, STEPS_BEFORE_FACTORING = 512, 50
ADMM_STEPS, ADMM_COUPLING, ADMM_RELAXATION = 30, 0.01, 1.7


def lasso_step(hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
    model, large = (hessian, gradient, weight, penalty), len(weight) >= FACTOR_FROM
    step, solved = _proximal_gradient(*model, STEPS_BEFORE_FACTORING if large else MOST_STEPS)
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
        goal = goal or PROGRESS**2 * length / rate**2
        if value <= lowest:
            best, lowest = point, value
            if turn >= FEWEST_STEPS and length / rate**2 <= goal:
                return (best - weight).astype(np.float32), True
        rate = length / curve if turn % 2 else curve / float(bend @ (bend * inverse))
    return (best - weight).astype(np.float32), False


def _admm(hessian: np.ndarray, gradient: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
    """Alternates exact solves of the quadratic with shrinking. It is not bound to descend."""
    from scipy.linalg import cho_factor
    from scipy.linalg.blas import strsv

    diagonal, coupled = _diagonal(hessian, penalty), hessian.copy()
    coupling = ADMM_COUPLING * diagonal
    np.fill_diagonal(coupled, diagonal + coupling)
    upper, _ = cho_factor(coupled.T, overwrite_a=True, check_finite=False)
    point, reach = weight.astype(np.float64), penalty / coupling
    dual = np.where(weight == 0, np.clip(-gradient, -penalty, penalty), penalty * np.sign(weight)) / coupling
    for _ in range(ADMM_STEPS):
        pull = (coupling * (point - weight - dual) - gradient).astype(np.float32)
        smooth = weight + strsv(upper, strsv(upper, pull, trans=1))
        point += ADMM_RELAXATION * (smooth - point) + dual
        dual = np.clip(point, -reach, reach)
        point -= dual
    return (point - weight).astype(np.float32)
