"""Groups of rows: a class with one value of an attribute, given or inferred."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.head import Matrix, blocks
from embedkit.core.rows import MISSING, Rows

# Past this many combinations of class and value, only those that occur are groups.
MOST_COMBINATIONS = 2000


@dataclass(frozen=True, eq=False)
class Groups:
    """Group membership of some rows. Each attribute puts a row in at most one group, so groups of several overlap.

    Attributes:
        names: Each group's name.
        classes: Each group's class, or `MISSING` for a group that spans several.
        members: Indexes into `names`, or `MISSING`, as attributes × rows.
        values: Each group's attribute value, if the groups come from attributes.
        clusters: Each row's cluster, as in `Rows`.
    """

    names: tuple[str, ...]
    classes: np.ndarray
    members: np.ndarray
    values: np.ndarray | None = None
    clusters: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Groups":
        """The same groups, for a subset of the rows.

        Args:
            rows: Positions, or a mask.
        """
        clusters = None if self.clusters is None else self.clusters[rows]
        return replace(self, members=self.members[:, rows], clusters=clusters)

    def joined(self, others: "Groups") -> "Groups":
        """These groups and further ones of the same rows, which may overlap them.

        Args:
            others: The further groups.
        """
        members = np.where(others.members == MISSING, MISSING, len(self.names) + others.members)
        classes = np.append(self.classes, others.classes)
        return Groups(
            self.names + others.names, classes, np.vstack([self.members, members]), clusters=self.clusters
        )

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of a per-row value in each group.

        Args:
            values: A number for each row.
        """
        size = len(self.names) + 1
        return np.sum([np.bincount(codes + 1, values, size)[1:] for codes in self.members], axis=0)

    def counts(self) -> np.ndarray:
        """The number of rows in each group."""
        return self.total(np.ones(self.members.shape[1])).astype(np.int64)

    def effective_counts(self) -> np.ndarray:
        """Each group's effective sample size (Kish), assuming that the rows of a cluster are perfectly correlated."""
        counts = self.counts()
        if self.clusters is None:
            return counts
        squares, span = np.zeros(len(self.names) + 1), self.clusters.max(initial=0) + 1
        for codes in self.members:
            pairs, sizes = np.unique((codes + 1) * np.int64(span) + self.clusters, return_counts=True)
            squares += np.bincount(pairs // span, sizes**2, len(squares))
        return counts**2 / np.maximum(squares[1:], 1)

    def cells(self) -> np.ndarray:
        """One group per row, for balancing: the smallest that the row belongs to, or `MISSING`."""
        sizes = np.append(self.counts(), np.iinfo(np.int64).max)
        rarest = sizes[self.members].argmin(axis=0)
        return self.members[rarest, np.arange(len(rarest))]


def by_class(labels: np.ndarray, names: tuple[str, ...], clusters: np.ndarray | None = None) -> Groups:
    """Make one group of each class.

    Args:
        labels: Each row's class, or `MISSING`.
        names: The names of the classes.
        clusters: Each row's cluster, if known.
    """
    return Groups(names, np.arange(len(names)), labels[None], clusters=clusters)


def classes_of(rows: Rows) -> Groups:
    """Make one group of each class of some rows, whatever their attributes.

    Args:
        rows: The rows.
    """
    return by_class(rows.labels.codes, rows.classes, rows.clusters)


def groups_of(rows: Rows) -> Groups:
    """Make a group of every class with every value of each attribute.

    Args:
        rows: If they have no attribute, the groups are the classes.
    """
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
    """Split each class into the rows that a biased model gets right (the majority) and wrong (the minority).

    Args:
        labels: Each row's class.
        wrong: Whether the model misclassifies each row.
        class_names: The names of the classes.
    """
    names = tuple(f"{name}, inferred {kind}" for name in class_names for kind in ("majority", "minority"))
    return Groups(names, np.arange(len(names)) // 2, (2 * labels + wrong)[None])


def crossed(labels: np.ndarray, values: np.ndarray, classes: int) -> Groups:
    """Make an unnamed group of each class with each value.

    Args:
        labels: Each row's class.
        values: Attribute values as attributes × rows, with none missing.
        classes: The number of classes.
    """
    sizes = values.max(axis=1) + 1
    of_group = np.concatenate([np.arange(classes).repeat(size) for size in sizes])
    firsts = classes * (np.cumsum(sizes) - sizes)
    return Groups(("",) * len(of_group), of_group, firsts[:, None] + labels * sizes[:, None] + values)


def nearest_class(features: Matrix, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The class whose mean lies nearest to each row, with that row left out of its own class's mean.

    The nearest mean is the most heavily regularised linear classifier, so it relies most on a prominent shortcut.

    Args:
        features: The features of all rows.
        rows: The row numbers to classify, which also give the means.
        labels: The class of each of `rows`.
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
