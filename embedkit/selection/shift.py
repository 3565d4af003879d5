"""Noticing that the unlabelled rows differ from the labelled ones, and drawing a random sample of them."""

import numpy as np

from embedkit.core.head import Head, Matrix
from embedkit.core.rates import auroc
from embedkit.core.rows import Rows
from embedkit.core.sampling import evenly, stream
from embedkit.core.splits import split_keys
from embedkit.core.threads import product
from embedkit.discovery.sample import PENALTY
from embedkit.solvers.ridge import Components, one_hot

FEWEST_ROWS, MOST_ROWS = 30, 1000  # on each side of the comparison
NEIGHBOURS, SHUFFLES, RANK = 10, 50, 128
# Rows differ if a statistic tells the two sides apart this well, and this many deviations above chance.
LEAST_AUROC, LEAST_DEVIATIONS = 0.57, 3.5
LISTED_SHARE = 0.8  # of the start of the random order; answers that cover less of it are no random sample


def unlabelled_differ(features: Matrix, rows: Rows) -> bool:
    """Whether the unlabelled val rows differ from both train and the labelled val rows, or are harder than the latter.

    Args:
        features: The features of all rows.
        rows: Their labels before any answers.
    """
    train, val, known = rows.in_split("train"), rows.in_split("val"), rows.labels.known
    if len(unlabelled := _one_per_cluster(rows, val[~known[val]])) < FEWEST_ROWS:
        return False
    train, val = (
        _one_per_cluster(rows, own[known[own] & ~rows.related(own, unlabelled)]) for own in (train, val)
    )
    sides = [own for own in (val, train) if len(own) >= FEWEST_ROWS]
    if sides and all(_differ(features, own, unlabelled) for own in sides):
        return True
    val = val[~rows.related(val, train)]
    return min(len(train), len(val)) >= FEWEST_ROWS and _harder(features, rows, train, val, unlabelled)


def _one_per_cluster(rows: Rows, own: np.ndarray) -> np.ndarray:
    """Copies are each other's neighbours, which would look like a difference."""
    own = np.sort(own[np.unique(rows.clusters_of(own), return_index=True)[1]])
    return own[evenly(len(own), MOST_ROWS)]


def _differ(features: Matrix, first: np.ndarray, second: np.ndarray) -> bool:
    """A nearest-neighbour test. Unlike a linear one, it also sees new combinations of familiar features."""
    values = np.concatenate([features[first], features[second]], dtype=np.float32)
    values -= values.mean(axis=0)
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-12
    similarity = product(values, values.T)
    np.fill_diagonal(similarity, -np.inf)
    neighbours = np.argpartition(-similarity, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]

    def separation(side: np.ndarray) -> float:
        found = auroc(side[neighbours].mean(axis=1), side)
        return found.value if found else 0.5

    side, rng = np.arange(len(values)) >= len(first), stream(0, "shift")
    deviation = np.std([separation(rng.permutation(side)) for _ in range(SHUFFLES)])
    return bool(separation(side) > max(LEAST_AUROC, 0.5 + LEAST_DEVIATIONS * deviation))


def _harder(features: Matrix, rows: Rows, train: np.ndarray, val: np.ndarray, unlabelled: np.ndarray) -> bool:
    """Whether a ridge regression on train is less sure of the unlabelled rows than of val."""
    labels = np.unique(rows.labels.codes[train], return_inverse=True)[1]
    if not labels.any():
        return False
    components = Components.of(np.asarray(features[train], np.float32), RANK)
    weight = components.ridge(PENALTY).fit(one_hot(labels, labels.max() + 1))[0]
    head = components.on_raw(Head(weight.T, np.bincount(labels) / len(labels)))
    scores = np.sort(np.concatenate([head.logits(features[own]) for own in (val, unlabelled)]), axis=1)
    found = auroc(scores[:, -1] - scores[:, -2], np.arange(len(scores)) < len(val))
    deviation = np.sqrt((len(scores) + 1) / (12 * len(val) * len(unlabelled)))  # Mann and Whitney's
    return found is not None and found.value > max(LEAST_AUROC, 0.5 + LEAST_DEVIATIONS * deviation)


def random_order(ids: np.ndarray) -> np.ndarray:
    """A random order of rows that depends only on their ids, so that it can be found again from the answers alone.

    Args:
        ids: The rows' ids.
    """
    return np.argsort(split_keys(f"sample {name}".encode() for name in ids), kind="stable")


def random_part(ids: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The positions of the listed rows that form a random sample: those that cover the start of `random_order`.

    Args:
        ids: The ids of the rows that could have been drawn.
        listed: A mask of those that the answers name.
    """
    order = random_order(ids)
    start = order[: int(np.argmax(np.append(0, np.cumsum(listed[order] - LISTED_SHARE))))]
    return start[listed[start]]
