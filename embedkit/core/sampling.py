"""Random streams, balanced weights and samples of rows."""

import zlib

import numpy as np

from embedkit.errors import EmbedkitError

MOST_ROWS = 8192


def stream(seed: int, *purpose: str | int | float) -> np.random.Generator:
    if not 0 <= seed < 1 << 63:
        raise EmbedkitError(f"A seed must be zero or more, and under 2**63, not {seed}.")
    return np.random.default_rng([seed, *(zlib.crc32(str(part).encode()) for part in purpose)])


def balanced_weights(strata: np.ndarray) -> np.ndarray:
    """Row weights, summing to one, that give each stratum present the same total."""
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    return 1 / (counts[inverse] * len(counts))


def rank_within(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place, from zero, in a random order of its stratum."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    ranks = np.empty(len(strata), np.int64)
    ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return ranks


def stratified_draw(strata: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions of `sizes[s]` rows of each stratum `s`, drawn without replacement."""
    return np.flatnonzero(rank_within(strata, rng) < sizes[strata])


def balanced_subset(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions of a subset in which each stratum present is cut to the smallest."""
    counts = np.bincount(strata)
    return stratified_draw(strata, np.full_like(counts, counts[counts > 0].min()), rng)


def draw_batches(
    size: int, weights: np.ndarray | None, steps: int, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Row positions as steps × batch: drawn by `weights` with replacement, or else shuffled epochs.

    Epochs run on into each other, so every batch is full.
    """
    batch_size = min(batch_size, size)
    draws = steps * batch_size
    if weights is not None:
        return rng.choice(size, (steps, batch_size), p=weights)
    epochs = rng.permuted(np.tile(np.arange(size), (-(-draws // size), 1)), axis=1)
    return epochs.ravel()[:draws].reshape(steps, batch_size)


def capped(strata: np.ndarray, rng: np.random.Generator, most: int = MOST_ROWS) -> np.ndarray:
    """Positions of at most `most` rows, or of one a stratum if that is more. The largest strata are cut first."""
    ranks = rank_within(strata, rng)
    return np.sort(np.argsort(ranks, kind="stable")[: max(most, np.count_nonzero(ranks == 0))])


def evenly(count: int, most: int) -> np.ndarray:
    """At most `most` positions among `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most), dtype=int)


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Positions by falling score; ties keep their order."""
    return np.argsort(-scores, kind="stable")
