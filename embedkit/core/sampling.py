"""Random streams, balanced weights and samples of rows."""

import zlib

import numpy as np

from embedkit.errors import EmbedkitError

MOST_ROWS = 8192


def stream(seed: int, *purpose: str | int | float) -> np.random.Generator:
    """A random generator that depends only on a seed and a purpose.

    Args:
        seed: From 0 to 2**63 − 1.
        *purpose: Words and numbers that name the use. Different purposes give independent streams.

    Raises:
        EmbedkitError: If the seed is out of range.
    """
    if not 0 <= seed < 1 << 63:
        raise EmbedkitError(f"A seed must be zero or more, and under 2**63, not {seed}.")
    return np.random.default_rng([seed, *(zlib.crc32(str(part).encode()) for part in purpose)])


def balanced_weights(strata: np.ndarray) -> np.ndarray:
    """Row weights that sum to one and give the same total to each stratum that occurs.

    Args:
        strata: Each row's class or group.
    """
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    return 1 / (counts[inverse] * len(counts))


def rank_within(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's rank, from zero, in a random order of its stratum.

    Args:
        strata: Each row's class or group.
        rng: Decides the order.
    """
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    ranks = np.empty(len(strata), np.int64)
    ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return ranks


def stratified_draw(strata: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The positions of a sample drawn without replacement from each stratum.

    Args:
        strata: Each row's class or group, numbered from zero.
        sizes: How many rows to draw from each stratum. A smaller stratum is taken whole.
        rng: Decides the sample.
    """
    return np.flatnonzero(rank_within(strata, rng) < sizes[strata])


def balanced_subset(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The positions of a subset in which each stratum that occurs is cut to the size of the smallest.

    Args:
        strata: Each row's class or group, numbered from zero.
        rng: Decides the subset.
    """
    counts = np.bincount(strata)
    return stratified_draw(strata, np.full_like(counts, counts[counts > 0].min()), rng)


def draw_batches(
    size: int, weights: np.ndarray | None, steps: int, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw minibatches, as row positions of shape steps × batch.

    Args:
        size: The number of rows.
        weights: Probabilities for drawing with replacement. None gives shuffled epochs.
        steps: The number of batches.
        batch_size: It is cut to `size`. Every batch is full, so one may span two epochs.
        rng: Decides the draws.
    """
    batch_size = min(batch_size, size)
    draws = steps * batch_size
    if weights is not None:
        return rng.choice(size, (steps, batch_size), p=weights)
    epochs = rng.permuted(np.tile(np.arange(size), (-(-draws // size), 1)), axis=1)
    return epochs.ravel()[:draws].reshape(steps, batch_size)


def capped(strata: np.ndarray, rng: np.random.Generator, most: int = MOST_ROWS) -> np.ndarray:
    """The sorted positions of a sample of bounded size. The largest strata are cut first.

    Args:
        strata: Each row's class or group.
        rng: Decides the sample.
        most: The largest size. It is exceeded only to keep one row of each stratum.
    """
    ranks = rank_within(strata, rng)
    return np.sort(np.argsort(ranks, kind="stable")[: max(most, np.count_nonzero(ranks == 0))])


def evenly(count: int, most: int) -> np.ndarray:
    """Evenly spaced positions, starting at zero.

    Args:
        count: The number of positions to choose from.
        most: The most to return.
    """
    return np.linspace(0, count - 1, min(count, most), dtype=int)


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Positions in order of falling score. Ties keep their order.

    Args:
        scores: One per row.
    """
    return np.argsort(-scores, kind="stable")
