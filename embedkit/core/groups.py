"""Groups: a class and one value of one attribute."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.rows import MISSING, Rows


@dataclass(frozen=True, eq=False)
class Groups:
    """Group membership of some rows. Each attribute puts a row in at most one group, so several overlap."""

    names: tuple[str, ...]
    classes: np.ndarray  # the class of each group
    members: np.ndarray  # attributes × rows: an index into names, or MISSING

    def take(self, rows: np.ndarray) -> "Groups":
        return Groups(self.names, self.classes, self.members[:, rows])

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of a per-row value in each group."""
        size = len(self.names) + 1
        return np.sum([np.bincount(codes + 1, values, size)[1:] for codes in self.members], axis=0)

    def counts(self) -> np.ndarray:
        return self.total(np.ones(self.members.shape[1])).astype(np.int64)

    def cells(self) -> np.ndarray:
        """One group per row, for balancing: the rarest that the row belongs to."""
        sizes = np.append(self.counts(), np.iinfo(np.int64).max)
        rarest = sizes[self.members].argmin(axis=0)
        return self.members[rarest, np.arange(len(rarest))]


def by_class(labels: np.ndarray, names: tuple[str, ...]) -> Groups:
    return Groups(names, np.arange(len(names)), labels[None])


def groups_of(rows: Rows, by_attribute: bool = True) -> Groups:
    """Every class with every value of each attribute; the classes alone where none exists or is wanted."""
    labels = rows.labels.codes
    if not (by_attribute and rows.attributes):
        return by_class(labels, rows.classes)
    names: list[str] = []
    classes, members = [], []
    for attribute, column in rows.attributes.items():
        codes = len(names) + labels * len(column.names) + column.codes
        members.append(np.where(rows.labels.known & column.known, codes, MISSING))
        for index, label in enumerate(rows.classes):
            names += [f"{label}, {attribute}={value}" for value in column.names]
            classes += [index] * len(column.names)
    return Groups(tuple(names), np.array(classes, int), np.array(members))
