"""The objective: which groups a head is scored on. Tuning, the recommendation and the test scores all read it."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.metrics import Scores, score
from embedkit.core.rows import MISSING, Rows

# Where most rows lack an attribute, its groups of fewer rows than this are left out when choosing. Their noise
# would decide a choice that all the rows together can make better.
FEWEST_ROWS, FEWEST_INFERRED_ROWS = 5, 10
MINORITY_SHARE = 0.25  # of a class
ENOUGH_LABELS = 200
UNWEIGHTED_SHARE = 0.005  # of train; more than this in unknown groups leaves train-weighted accuracy empty


@dataclass(frozen=True, eq=False)
class Objective:
    """Accuracy on the worst group of some labelled rows.

    Attributes:
        rows: The rows that are scored.
        groups: Their groups.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        inferred: Whether those attributes were inferred, and not labelled.
    """

    rows: Rows
    groups: Groups
    grouped_by: tuple[str, ...]
    inferred: bool = False

    @classmethod
    def for_reporting(cls, rows: Rows) -> "Objective":
        """The objective for test scores: every group, however small, or the classes if no row has an attribute.

        Args:
            rows: Rows that all have a class.
        """
        grouped_by = tuple(name for name, column in rows.attributes.items() if column.known.any())
        return cls(rows, groups_of(rows if grouped_by else replace(rows, attributes={})), grouped_by)

    @classmethod
    def for_choosing(cls, rows: Rows) -> "Objective":
        """The objective for tuning and recommending, in which every row counts.

        Inferred attributes decide if there are any, unless enough rows have a labelled one. If some rows are
        in no group, the classes are groups too. Tiny groups of an attribute that most rows lack are left out.

        Args:
            rows: Rows that all have a class.
        """
        if rows.by_inferred().has_attribute.any() and not has_labelled_groups(rows):
            return cls(rows, _inferred_groups(rows), tuple(rows.inferred), True)
        groups = groups_of(rows)
        members, large = groups.members.copy(), np.append(groups.counts() >= FEWEST_ROWS, False)
        for codes in members:
            if 2 * np.count_nonzero(codes != MISSING) < len(codes):
                codes[~large[codes]] = MISSING
        used = (members != MISSING).any(axis=1)
        grouped_by = tuple(name for name, counts in zip(rows.attributes, used, strict=False) if counts)
        classes = by_class(rows.labels.codes, rows.classes, rows.clusters)
        if not grouped_by:
            return cls(rows, classes, ())
        if (members == MISSING).all(axis=0).any():
            groups = Groups(
                groups.names + classes.names,
                np.append(groups.classes, classes.classes),
                np.vstack([members, len(groups.names) + classes.members]),
                clusters=rows.clusters,
            )
            return cls(rows, groups, grouped_by)
        return cls(rows, replace(groups, members=members), grouped_by)

    def score(self, correct: np.ndarray, train: Rows | None = None) -> Scores:
        """Score predictions by group and overall.

        Args:
            correct: Whether each row is predicted correctly.
            train: The rows whose group shares give the train-weighted accuracy. None leaves it out.
        """
        weights = None
        if train is not None:
            both = (self.rows.by_inferred(), train.by_inferred()) if self.inferred else (self.rows, train)
            weights = _train_weights(*both)
        weighted = None if weights is None else float(np.average(correct, weights=weights))
        return replace(score(correct, self.groups), train_weighted_accuracy=weighted)


def enough_labels(known: np.ndarray) -> bool:
    """Whether enough rows have an attribute that there is no need to infer one.

    Args:
        known: A mask of the rows that have it.
    """
    return int(known.sum()) >= min(len(known) / 2, ENOUGH_LABELS)


def has_labelled_groups(rows: Rows) -> bool:
    """Whether labelled attributes can decide between heads. A flag, for which empty means no, always can.

    Args:
        rows: Rows that all have a class.
    """
    flags = (column.known.any() for column in rows.attributes.values() if len(column.names) == 1)
    return enough_labels(rows.has_attribute) or any(flags)


def _inferred_groups(rows: Rows) -> Groups:
    """The classes, the inferred groups that are large enough to judge by, and all minorities as one group."""
    groups, classes = groups_of(rows.by_inferred()), by_class(rows.labels.codes, rows.classes)
    counts, size = groups.counts(), len(groups.names)
    small = np.append(counts < FEWEST_INFERRED_ROWS, False)[groups.members]
    rare = np.append(counts < MINORITY_SHARE * classes.counts()[groups.classes], False)[groups.members].any(
        axis=0
    )
    members = [
        np.where(small, MISSING, groups.members),
        np.where(rare, size, MISSING),
        size + 1 + classes.members,
    ]
    names = (*groups.names, "all inferred minorities", *classes.names)
    return Groups(
        names, np.r_[groups.classes, MISSING, classes.classes], np.vstack(members), clusters=rows.clusters
    )


def _train_weights(rows: Rows, train: Rows) -> np.ndarray | None:
    """Row weights that give each combination of class and attributes its share of `train`, if that is known."""
    train = train.take(np.flatnonzero(train.labels.known))
    if not train.has_attribute.any():
        return None
    columns, known = [np.append(train.labels.codes, rows.labels.codes)], np.ones(len(train), bool)
    for name, column in train.attributes.items():
        columns.append(np.append(column.codes, rows.attributes[name].codes))
        if len(column.names) > 1:  # an attribute with one value is a flag, for which empty means no
            known &= column.known
    cells = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        cells = np.unique(cells * (codes.max() + 2) + codes + 1, return_inverse=True)[1]
    train_cells, row_cells = cells[: len(train)][known], cells[len(train) :]
    wanted, present = (np.bincount(part, minlength=cells.max() + 1) for part in (train_cells, row_cells))
    if wanted[present > 0].sum() < (1 - UNWEIGHTED_SHARE) * len(train):
        return None
    return wanted[row_cells] / present[row_cells]
