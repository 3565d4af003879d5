"""Balancing: every sampler is a vector of row weights, every subset one stratified draw."""

import numpy as np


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
