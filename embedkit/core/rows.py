"""What is known about each row besides its input: id, class, attributes and split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

MISSING = -1  # the code of an unknown class, attribute value or group
SPLITS = ("train", "val", "test")
INFERRED = "inferred"  # begins the name of every inferred attribute
FEWEST_TARGET_ROWS = 10  # to score a head on


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column of named values.

    Attributes:
        names: The possible values.
        codes: Each row's index into `names`, or `MISSING` for an empty cell.
    """

    names: tuple[str, ...]
    codes: np.ndarray

    @classmethod
    def of(cls, values: Sequence[str], names: Iterable[str] | None = None) -> "Categorical":
        """Encode a column of strings.

        Args:
            values: One per row. An empty string is a missing value.
            names: The possible values, in order. By default, those that occur, sorted with whole numbers first.
        """
        names = tuple(sorted(set(values) - {""}, key=_numbers_first) if names is None else names)
        code = {"": MISSING} | {name: index for index, name in enumerate(names)}
        return cls(names, np.fromiter((code[value] for value in values), np.int32, len(values)))

    @property
    def known(self) -> np.ndarray:
        """A mask of the rows that have a value."""
        return self.codes != MISSING

    def values(self) -> list[str]:
        """Each row's value as a string, which is empty where it is missing."""
        return np.array([*self.names, ""], object)[self.codes].tolist()

    def take(self, rows: np.ndarray) -> "Categorical":
        """The column for a subset of the rows.

        Args:
            rows: Positions, or a mask.
        """
        return Categorical(self.names, self.codes[rows])

    def hide(self, rows: np.ndarray) -> "Categorical":
        """A copy in which some rows' values are missing.

        Args:
            rows: Positions, or a mask.
        """
        codes = self.codes.copy()
        codes[rows] = MISSING
        return Categorical(self.names, codes)


def _numbers_first(name: str) -> tuple[int, int, str]:
    """Class `10` sorts after class `9`, as it does in a model trained on integer labels."""
    return (0, int(name), name) if name.isdecimal() and len(name) < 20 else (1, 0, name)


@dataclass(frozen=True, eq=False)
class Rows:
    """The id, class, attributes, split and cluster of each row of a data set.

    Attributes:
        ids: A string per row.
        labels: The classes.
        attributes: The columns that divide the classes into groups, by name.
        splits: Each row's index into `SPLITS`.
        clusters: A number that is equal for copies and for the rows of one subject. None if unknown.
        inferred: Attributes that a model has inferred, by name. They are not labels.
        fit_on_inferred: Whether the user has supplied `inferred`, so that methods may fit on it.
        target: A mask of the rows that stand for deployment. None if all do.
    """

    ids: np.ndarray
    labels: Categorical
    attributes: Mapping[str, Categorical]
    splits: np.ndarray
    clusters: np.ndarray | None = None
    inferred: Mapping[str, Categorical] = field(default_factory=dict)
    fit_on_inferred: bool = False
    target: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes."""
        return self.labels.names

    @property
    def has_attribute(self) -> np.ndarray:
        """A mask of the rows that have a value for at least one attribute."""
        return np.any([np.zeros(len(self), bool), *(a.known for a in self.attributes.values())], axis=0)

    def clusters_of(self, rows: np.ndarray) -> np.ndarray:
        """The cluster of each of some rows. If clusters are unknown, every row is its own.

        Args:
            rows: Row numbers.
        """
        return rows if self.clusters is None else self.clusters[rows]

    def related(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A mask over `rows`, of those that share a cluster with one of `others`.

        Args:
            rows: The row numbers to test.
            others: The row numbers to compare with.
        """
        return np.isin(self.clusters_of(rows), self.clusters_of(others))

    def in_split(self, name: str) -> np.ndarray:
        """The numbers of the rows in a split.

        Args:
            name: train, val or test.
        """
        return np.flatnonzero(self.splits == SPLITS.index(name))

    def take(self, rows: np.ndarray) -> "Rows":
        """A subset of the rows.

        Args:
            rows: Positions, or a mask.
        """
        attributes, inferred = (
            {name: column.take(rows) for name, column in own.items()}
            for own in (self.attributes, self.inferred)
        )
        clusters, target = (None if own is None else own[rows] for own in (self.clusters, self.target))
        ids, labels, splits = self.ids[rows], self.labels.take(rows), self.splits[rows]
        return Rows(ids, labels, attributes, splits, clusters, inferred, self.fit_on_inferred, target)

    def on_target(self, rows: np.ndarray) -> np.ndarray:
        """Those of some labelled rows that are in the target, or all of them if too few are.

        Args:
            rows: Row numbers.
        """
        inside = rows if self.target is None else rows[self.target[rows]]
        return inside if len(inside) >= FEWEST_TARGET_ROWS else rows

    def by_inferred(self) -> "Rows":
        """A copy with the inferred attributes in place of the labelled ones."""
        return replace(self, attributes=self.inferred, inferred={})

    def hide_labels(self, rows: np.ndarray) -> "Rows":
        """A copy in which some rows have no class.

        Args:
            rows: Positions, or a mask.
        """
        return replace(self, labels=self.labels.hide(rows))

    def hide_attributes(self, rows: np.ndarray) -> "Rows":
        """A copy in which some rows have no value for any attribute, labelled or inferred.

        Args:
            rows: Positions, or a mask.
        """
        attributes, inferred = (
            {name: column.hide(rows) for name, column in own.items()}
            for own in (self.attributes, self.inferred)
        )
        return replace(self, attributes=attributes, inferred=inferred)
