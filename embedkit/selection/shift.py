"""Noticing that the unlabelled rows differ from the labelled ones, and drawing a random sample of them."""

import numpy as np

from embedkit.core.head import Matrix
from embedkit.core.rates import auroc
from embedkit.core.rows import Rows
from embedkit.core.sampling import evenly, stream
from embedkit.core.splits import split_keys
from embedkit.core.threads import product

FEWEST_ROWS, MOST_ROWS = 30, 1000  # on each side of the comparison
NEIGHBOURS, SHUFFLES = 10, 50
# Rows differ if their neighbours tell the two sides apart this well, and this many deviations above chance.
LEAST_AUROC, LEAST_DEVIATIONS = 0.57, 3.5
LISTED_SHARE = 0.8  # of the start of the random order; answers that cover less of it are no random sample


def unlabelled_differ(features: Matrix, rows: Rows) -> bool:
    """Whether the unlabelled val rows differ both from the labelled val rows and from train. Test plays no part.

    Args:
        features: The features of all rows.
        rows: Their labels before any answers.
    """
    train, val, known = rows.in_split("train"), rows.in_split("val"), rows.labels.known
    if len(unlabelled := _one_per_cluster(rows, val[~known[val]])) < FEWEST_ROWS:
        return False
    sides = [_one_per_cluster(rows, own[known[own] & ~rows.related(own, unlabelled)]) for own in (val, train)]
    sides = [own for own in sides if len(own) >= FEWEST_ROWS]
    return bool(sides) and all(_differ(features, own, unlabelled) for own in sides)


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
