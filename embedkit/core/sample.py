"""Bounded samples of rows."""

import numpy as np

from embedkit.core.balance import rank_within

MOST_ROWS = 8192


def capped(strata: np.ndarray, rng: np.random.Generator, most: int = MOST_ROWS) -> np.ndarray:
    """Positions of at most `most` rows, or of one a stratum if that is more. The largest strata are cut first."""
    ranks = rank_within(strata, rng)
    return np.sort(np.argsort(ranks, kind="stable")[: max(most, np.count_nonzero(ranks == 0))])


def evenly(count: int, most: int) -> np.ndarray:
    """At most `most` positions among `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most), dtype=int)
