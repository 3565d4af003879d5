"""Groups of rows: a class with one value of an attribute, given or inferred."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.head import Matrix, blocks
from embedkit.core.rows import MISSING, Rows

# Past this many combinations of class and value, only those that occur are groups.
MOST_COMBINATIONS = 2000


@dataclass(frozen=True, eq=False)
class Groups:
    """Group membership of some rows. Each attribute puts a row in at most one group, so several overlap."""

    names: tuple[str, ...]
    classes: np.ndarray  # the class of each group
    members: np.ndarray  # attributes × rows: an index into names, or MISSING
    values: np.ndarray | None = None  # the attribute value of each group, if it has one
    clusters: np.ndarray | None = None  # of the rows, as in `Rows`

    def take(self, rows: np.ndarray) -> "Groups":
        clusters = None if self.clusters is None else self.clusters[rows]
        return replace(self, members=self.members[:, rows], clusters=clusters)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of a per-row value in each group."""
        size = len(self.names) + 1
        return np.sum([np.bincount(codes + 1, values, size)[1:] for codes in self.members], axis=0)

    def counts(self) -> np.ndarray:
        return self.total(np.ones(self.members.shape[1])).astype(np.int64)

    def effective_counts(self) -> np.ndarray:
        """How many independent rows each group is worth, if the rows of a cluster are all alike (Kish)."""
        counts = self.counts()
        if self.clusters is None:
            return counts
        squares, span = np.zeros(len(self.names) + 1), self.clusters.max(initial=0) + 1
        for codes in self.members:
            pairs, sizes = np.unique((codes + 1) * np.int64(span) + self.clusters, return_counts=True)
            squares += np.bincount(pairs // span, sizes**2, len(squares))
        return counts**2 / np.maximum(squares[1:], 1)

    def cells(self) -> np.ndarray:
        """One group per row, for balancing: the rarest that the row belongs to."""
        sizes = np.append(self.counts(), np.iinfo(np.int64).max)
        rarest = sizes[self.members].argmin(axis=0)
        return self.members[rarest, np.arange(len(rarest))]


def by_class(labels: np.ndarray, names: tuple[str, ...], clusters: np.ndarray | None = None) -> Groups:
    return Groups(names, np.arange(len(names)), labels[None], clusters=clusters)


def groups_of(rows: Rows) -> Groups:
    """Every class with every value of each attribute, or the classes alone if there is no attribute."""
    labels = rows.labels.codes.astype(np.int64)
    if not rows.attributes:
        return by_class(labels, rows.classes, rows.clusters)
    names: list[str] = []
    classes, values, members = [], [], []
    for attribute, column in rows.attributes.items():
        size, known = len(column.names), rows.labels.known & column.known
        codes, combinations = labels * size + column.codes, len(rows.classes) * size
        listed = np.arange(combinations) if combinations <= MOST_COMBINATIONS else np.unique(codes[known])
        members.append(np.where(known, len(names) + np.searchsorted(listed, codes), MISSING))
        names += [f"{rows.classes[code // size]}, {attribute}={column.names[code % size]}" for code in listed]
        classes.append(listed // max(size, 1))
        values.append(listed % max(size, 1))
    return Groups(
        tuple(names), np.concatenate(classes), np.array(members), np.concatenate(values), rows.clusters
    )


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
