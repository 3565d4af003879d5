"""L1 logistic regression with liblinear's objective: `|w|₁ + |b| + C · Σ loss`."""

from collections.abc import Sequence

import numpy as np

from embedkit.core.head import Head

GAP = 1e-3


def fit_l1(
    features: np.ndarray, labels: np.ndarray, classes: int, subsets: Sequence[np.ndarray], cs: Sequence[float]
) -> list[list[Head]]:
    """One head per subset of rows and per C, as `[subset][c]`. Over two classes, one versus the rest."""
    positives = [1] if classes == 2 else range(classes)
    heads = []
    for rows in subsets:
        columns = np.ones((features.shape[1] + 1, len(rows)), np.float32)
        columns[:-1] = features[rows].T
        weights = np.zeros((len(cs), len(positives), len(columns)), np.float32)
        for k, positive in enumerate(positives):
            signs = np.where(labels[rows] == positive, 1.0, -1.0).astype(np.float32)
            start = np.zeros(len(columns), np.float32)
            for i in np.argsort(cs):
                start = weights[i, k] = _solve(columns, signs, 1 / cs[i], start)
        if classes == 2:
            weights = np.concatenate([-weights, weights], axis=1) / 2
        heads.append([Head(w[:, :-1], w[:, -1]) for w in weights])
    return heads


def _solve(columns: np.ndarray, signs: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    w = start.copy()
    margins = signs * (w @ columns)
    for _ in range(100):
        wrong = np.exp(-np.logaddexp(0, margins))
        gradient = -(columns @ (signs * wrong))
        value = np.logaddexp(0, -margins).sum() + penalty * np.abs(w).sum()
        dual = np.clip(wrong.astype(float) * penalty / max(penalty, np.abs(gradient).max()), 1e-12, 1 - 1e-12)
        if value + (dual * np.log(dual) + (1 - dual) * np.log1p(-dual)).sum() <= GAP * value:
            break
        score = np.where(w != 0, np.inf, np.abs(gradient))
        work = np.argsort(-score)[: min((score > penalty).sum(), 2 * np.count_nonzero(w) + 30)]
        x = columns[work]
        scaled = x * np.sqrt(wrong * (1 - wrong))
        hessian = scaled @ scaled.T
        rate = 1 / (np.abs(hessian).sum(axis=1) + 1e-6)
        point = ahead = w[work]
        for t in range(200):
            moved = ahead - rate * (gradient[work] + hessian @ (ahead - w[work]))
            moved -= np.clip(moved, -rate * penalty, rate * penalty)
            point, ahead = moved, moved + t / (t + 3) * (moved - point)
        step = point - w[work]
        change = signs * (step @ x)
        for size in 0.5 ** np.arange(20, dtype=np.float32):
            if np.logaddexp(0, -margins - size * change).sum() + penalty * np.abs(w[work] + size * step).sum() < value:
                break
        else:
            break
        w[work] += size * step
        margins += size * change
    return w
