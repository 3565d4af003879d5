"""Guessing the minority from class labels alone."""

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import Matrix, blocks


def mistake_groups(labels: np.ndarray, wrong: np.ndarray, class_names: tuple[str, ...]) -> Groups:
    """Each class split into the rows that a biased model gets right and those that it gets `wrong`."""
    names = tuple(f"{name}, inferred {kind}" for name in class_names for kind in ("majority", "minority"))
    return Groups(names, np.arange(len(names)) // 2, (2 * labels + wrong)[None])


def crossed(labels: np.ndarray, values: np.ndarray, classes: int) -> Groups:
    """Unnamed groups of each class with each value. `values` is attributes × rows, with none missing."""
    sizes = values.max(axis=1) + 1
    of_group = np.concatenate([np.arange(classes).repeat(size) for size in sizes])
    firsts = classes * (np.cumsum(sizes) - sizes)
    return Groups(("",) * len(of_group), of_group, firsts[:, None] + labels * sizes[:, None] + values)


def nearest_class(features: Matrix, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The class whose mean lies nearest to each row, with that row left out of its own class's mean.

    No head is more heavily regularised than the nearest mean, so none leans harder on a prominent cue.
    """
    present, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    pieces = blocks(np.arange(len(rows)), features.shape[1])
    means = np.zeros((len(counts), features.shape[1]))
    for piece in pieces:
        means += (labels[piece] == np.arange(len(counts))[:, None]) / counts[:, None] @ features[rows[piece]]
    origin = means.mean(axis=0)
    means -= origin
    leave_out = (counts / np.maximum(counts - 1, 1)) ** 2
    nearest = []
    for piece in pieces:
        values = features[rows[piece]] - origin
        distances = (values**2).sum(axis=1)[:, None] - 2 * values @ means.T + (means**2).sum(axis=1)
        distances[np.arange(len(piece)), labels[piece]] *= leave_out[labels[piece]]
        nearest.append(distances.argmin(axis=1))
    return present[np.concatenate(nearest)]
