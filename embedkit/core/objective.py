"""The objective: which groups a head is judged on. Tuning, the recommendation and the test scores all read it."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.metrics import Scores, score
from embedkit.core.rows import MISSING, Rows

# Where most rows lack an attribute, its smaller groups would decide by luck what all the rows can show better.
FEWEST_ROWS = 5
UNWEIGHTED_SHARE = 0.005  # of train; more than this in unknown groups leaves train-weighted accuracy empty


@dataclass(frozen=True, eq=False)
class Objective:
    """Accuracy on the worst group of some labelled rows."""

    rows: Rows
    groups: Groups
    grouped_by: tuple[str, ...]  # the attributes behind the groups; none means that they are the classes

    @classmethod
    def for_reporting(cls, rows: Rows) -> "Objective":
        """Every group, however small; the classes if no row has an attribute."""
        grouped_by = tuple(name for name, column in rows.attributes.items() if column.known.any())
        return cls(rows, groups_of(rows if grouped_by else replace(rows, attributes={})), grouped_by)

    @classmethod
    def for_choosing(cls, rows: Rows) -> "Objective":
        """As for reporting, but every row counts: where some are in no group, the classes are groups too."""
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
        """Score per-row correctness. `train` are the rows whose mix gives the train-weighted accuracy."""
        weights = None if train is None else train_weights(self.rows, train)
        weighted = None if weights is None else float(np.average(correct, weights=weights))
        return replace(score(correct, self.groups), train_weighted_accuracy=weighted)


def train_weights(rows: Rows, train: Rows) -> np.ndarray | None:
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
    theirs, ours = cells[: len(train)][known], cells[len(train) :]
    wanted, present = (np.bincount(part, minlength=cells.max() + 1) for part in (theirs, ours))
    if wanted[present > 0].sum() < (1 - UNWEIGHTED_SHARE) * len(train):
        return None
    return wanted[ours] / present[ours]
