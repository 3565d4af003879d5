"""`Labels`, through which a method reads the labels that it has declared."""

from dataclasses import replace

import numpy as np

from embedkit.config import Goal
from embedkit.core.groups import Groups, groups_of
from embedkit.core.objective import Objective
from embedkit.core.rows import Rows
from embedkit.core.splits import ROLES, Partition
from embedkit.errors import EmbedkitError


class Labels:
    """Gives a method the labels that it declared, and counts those it reads. It holds no test labels.

    Attributes:
        class_names: The names of the classes.
        inferred: Whether `groups` includes inferred attributes that the user has supplied.
    """

    class_names: tuple[str, ...]
    inferred: bool

    def __init__(self, rows: Rows, partition: Partition, reads: frozenset[str]) -> None:
        """Keep a copy of the labels, without those of the test rows.

        Args:
            rows: The whole data set.
            partition: The role of each row.
            reads: The labels that may be read, as in `Method.reads`.
        """
        self.class_names = rows.classes
        self._rows = rows.hide_labels(partition.test).hide_attributes(partition.test)
        self.inferred = rows.fit_on_inferred
        grouped = replace(
            self._rows, attributes={**self._rows.attributes, **(self._rows.inferred if self.inferred else {})}
        )
        self._groups = groups_of(grouped)
        self._roles, self._reads = partition.roles(len(rows)), reads
        self._used = {"class": np.zeros(len(rows), bool), "attribute": np.zeros(len(rows), bool)}
        self._has_group = grouped.labels.known & grouped.has_attribute

    def with_class(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return rows[self._rows.labels.known[rows]]

    def with_group(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class and an attribute. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return rows[self._has_group[rows]]

    def classes(self, rows: np.ndarray) -> np.ndarray:
        """Read the class of each row, as an index into `class_names` or `MISSING`.

        Args:
            rows: Row numbers.

        Raises:
            EmbedkitError: If the method did not declare the class labels of these rows' roles.
        """
        self._require_declared("class", rows)
        self._count(rows, attributes=False)
        return self._rows.labels.codes[rows]

    def groups(self, rows: np.ndarray) -> Groups:
        """Read the groups of some rows.

        Args:
            rows: Row numbers.

        Raises:
            EmbedkitError: If the method did not declare the class and attribute labels of these rows' roles.
        """
        self._require_declared("class", rows)
        self._require_declared("attribute", rows)
        self._count(rows, attributes=True)
        return self._groups.take(rows)

    def clusters(self, rows: np.ndarray) -> np.ndarray:
        """A number per row, equal for copies and for the rows of one subject. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return self._rows.clusters_of(rows)

    def in_target(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that stand for deployment; none if there is no target. This reads no label.

        Args:
            rows: Row numbers.
        """
        return rows[:0] if self._rows.target is None else rows[self._rows.target[rows]]

    def used(self) -> dict[str, int]:
        """How many rows' class and attribute labels have been read, for fitting or for choosing."""
        return {kind: int(rows.sum()) for kind, rows in self._used.items()}

    def _objective(self, rows: np.ndarray, attributes: bool, goal: Goal) -> Objective:
        self._count(rows, attributes)
        known = self._rows.take(rows)
        return Objective.for_choosing(
            known if attributes else replace(known, attributes={}, inferred={}), goal
        )

    def _count(self, rows: np.ndarray, attributes: bool) -> None:
        self._used["class"][self.with_class(rows)] = True
        if attributes:
            grouped = self.with_group(rows)
            self._used["attribute"][grouped[self._rows.has_attribute[grouped]]] = True

    def _require_declared(self, kind: str, rows: np.ndarray) -> None:
        for code in np.unique(self._roles[rows]):
            read = f"{ROLES[code] if code >= 0 else 'unused'}.{kind}"
            if read not in self._reads:
                raise EmbedkitError(f"The method read {read!r} labels, which are not among its `reads`.")
