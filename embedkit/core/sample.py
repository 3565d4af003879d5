"""Bounded samples of rows, for methods that hold all their rows in memory."""

import numpy as np

from embedkit.core.balance import rank_within

MOST_ROWS = 8192


def capped(strata: np.ndarray, rng: np.random.Generator, most: int = MOST_ROWS) -> np.ndarray:
    """Positions of at most `most` rows, or of one a stratum if that is more. The largest strata are cut first."""
    ranks = rank_within(strata, rng)
    return np.sort(np.argsort(ranks, kind="stable")[: max(most, np.count_nonzero(ranks == 0))])
