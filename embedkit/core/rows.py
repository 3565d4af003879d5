"""What is known about each row besides its input: id, class, attributes and split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

MISSING = -1
SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column of named values. `codes` index `names`; `MISSING` marks an empty cell."""

    names: tuple[str, ...]
    codes: np.ndarray

    @classmethod
    def of(cls, values: Sequence[str], names: Iterable[str] | None = None) -> "Categorical":
        """Code `values`, where an empty string is missing. Names are sorted unless given."""
        names = tuple(sorted(set(values) - {""}, key=_numbers_first) if names is None else names)
        code = {"": MISSING} | {name: index for index, name in enumerate(names)}
        return cls(names, np.fromiter((code[value] for value in values), np.int32, len(values)))

    @property
    def known(self) -> np.ndarray:
        return self.codes != MISSING

    def values(self) -> list[str]:
        return np.array([*self.names, ""], object)[self.codes].tolist()

    def take(self, rows: np.ndarray) -> "Categorical":
        return Categorical(self.names, self.codes[rows])

    def hide(self, rows: np.ndarray) -> "Categorical":
        codes = self.codes.copy()
        codes[rows] = MISSING
        return Categorical(self.names, codes)


def _numbers_first(name: str) -> tuple[int, int, str]:
    """Class `10` sorts after class `9`, as it does in a model trained on integer labels."""
    return (0, int(name), name) if name.isdecimal() and len(name) < 20 else (1, 0, name)


@dataclass(frozen=True, eq=False)
class Rows:
    ids: np.ndarray  # of str
    labels: Categorical
    attributes: Mapping[str, Categorical]
    splits: np.ndarray  # indexes SPLITS
    clusters: np.ndarray | None = None  # equal for the rows of one subject, and for copies

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.names

    @property
    def has_attribute(self) -> np.ndarray:
        """Which rows have a value for at least one attribute."""
        return np.any([np.zeros(len(self), bool), *(a.known for a in self.attributes.values())], axis=0)

    def clusters_of(self, rows: np.ndarray) -> np.ndarray:
        """Each row's cluster. Where none are known, every row is its own."""
        return rows if self.clusters is None else self.clusters[rows]

    def related(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Which of `rows` share a cluster with one of `others`."""
        return np.isin(self.clusters_of(rows), self.clusters_of(others))

    def in_split(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.splits == SPLITS.index(name))

    def take(self, rows: np.ndarray) -> "Rows":
        attributes = {name: column.take(rows) for name, column in self.attributes.items()}
        clusters = None if self.clusters is None else self.clusters[rows]
        return Rows(self.ids[rows], self.labels.take(rows), attributes, self.splits[rows], clusters)

    def hide_labels(self, rows: np.ndarray) -> "Rows":
        return replace(self, labels=self.labels.hide(rows))

    def hide_attributes(self, rows: np.ndarray) -> "Rows":
        return replace(self, attributes={name: column.hide(rows) for name, column in self.attributes.items()})
