"""SELF's scores: how far two predictions for a row lie apart."""

import numpy as np

from embedkit.core.head import Head, Matrix, blocks, log_softmax


def kl_divergence(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """KL(p‖q) of each row, from log-probabilities so that nothing underflows."""
    return (np.exp(log_p) * (np.where(np.isneginf(log_p), 0, log_p) - log_q)).sum(axis=-1)


def total_variation(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    return np.abs(np.exp(log_p) - np.exp(log_q)).sum(axis=-1) / 2


DISTANCES = {"kl": kl_divergence, "tv": total_variation}


def log_one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.where(labels[:, None] == np.arange(classes), 0.0, -np.inf)


def dropout_log_probabilities(
    head: Head, features: Matrix, rows: np.ndarray, rates: tuple[float, ...], rng: np.random.Generator
) -> list[np.ndarray]:
    """For each rate, the head's prediction in one pass with that share of the features dropped."""
    logits: list[list[np.ndarray]] = [[] for _ in rates]
    for block in blocks(rows, features.shape[1]):
        values = features[block]
        noise = rng.integers(1 << 16, size=values.shape, dtype=np.uint16)
        for parts, rate in zip(logits, rates, strict=True):
            kept = values * (noise >= int(rate * (1 << 16)))
            parts.append(kept @ head.weight.T / (1 - rate) + head.bias)
    return [log_softmax(np.concatenate(parts)) for parts in logits]


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Positions by falling score; ties keep their order."""
    return np.argsort(-scores, kind="stable")
