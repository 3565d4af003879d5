"""The objective: by which metric and in which groups a head is scored. Tuning, the verdict and test all read it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from embedkit.config import Criteria
from embedkit.core.groups import Groups, by_class, classes_of, groups_of
from embedkit.core.metrics import Scores, accuracies, score
from embedkit.core.predictions import Predictions
from embedkit.core.rates import auroc, gaps, placements, rates_by_group
from embedkit.core.rows import MISSING, Rows

METRIC_NAMES = {
    "worst-group": "worst-group accuracy",
    "mean": "mean accuracy",
    "balanced": "balanced accuracy",
    "auroc": "AUROC",
}
MOST_IN_SMALL_GROUPS = 0.25
# When choosing, small groups are pooled, since a skewed val may have no other minority rows. The pool needs this many.
FEWEST_POOLED_ROWS = 5
FEWEST_TARGET_GROUP_ROWS = (
    30  # with a smaller group, the target is judged by its mean unless the user says otherwise
)
MINORITY_SHARE = 0.25  # of a class
ENOUGH_LABELS = 200
UNWEIGHTED_SHARE = 0.005  # of train; more than this in unknown groups leaves train-weighted accuracy empty
DEFAULT_CRITERIA = Criteria()


@dataclass(frozen=True, eq=False)
class Objective:
    """A metric on some labelled rows and their groups.

    Attributes:
        rows: The rows that are scored.
        groups: Their groups.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        inferred: Whether those attributes were inferred, and not labelled.
        criteria: What the user has asked for.
    """

    rows: Rows
    groups: Groups
    grouped_by: tuple[str, ...]
    inferred: bool = False
    criteria: Criteria = DEFAULT_CRITERIA

    @classmethod
    def for_reporting(cls, rows: Rows, criteria: Criteria = DEFAULT_CRITERIA) -> "Objective":
        """The objective for test scores: every group, however small, or the classes if no row has an attribute.

        Args:
            rows: Rows that all have a class.
            criteria: What the user has asked for.
        """
        grouped_by = tuple(name for name, column in rows.attributes.items() if column.known.any())
        groups = groups_of(rows if grouped_by else replace(rows, attributes={}))
        return cls(rows, groups, grouped_by, criteria=criteria)

    @classmethod
    def for_choosing(cls, rows: Rows, criteria: Criteria = DEFAULT_CRITERIA) -> "Objective":
        """The objective for tuning and recommending, in which every row counts.

        Inferred attributes decide if there are any, unless enough rows have a labelled one. Small groups are
        pooled. If some rows are then in no group, the classes are groups too.

        Args:
            rows: Rows that all have a class.
            criteria: What the user has asked for.
        """
        fewest = criteria.fewest_group_rows
        if rows.by_inferred().has_attribute.any() and not has_labelled_groups(rows):
            return cls(rows, _inferred_groups(rows, fewest), tuple(rows.inferred), True, criteria)
        groups, classes = groups_of(rows), classes_of(rows)
        members = groups.members.copy()
        small = np.append(groups.counts() < fewest, False)[members]
        # Where most rows lack an attribute, the noise of its few labels would decide what all rows decide better.
        sparse = 2 * np.count_nonzero(members != MISSING, axis=1) < len(rows)
        members[np.append(groups.counts() < FEWEST_POOLED_ROWS, False)[members] & sparse[:, None]] = MISSING
        small &= members != MISSING
        used = (members != MISSING).any(axis=1)
        grouped_by = tuple(name for name, counts in zip(rows.attributes, used, strict=False) if counts)
        if not grouped_by:
            return cls(rows, classes, (), criteria=criteria)
        groups, pooled = replace(groups, members=np.where(small, MISSING, members)), small.any(axis=0)
        if (groups.members == MISSING).all(axis=0).any():
            groups = groups.joined(classes)
        if pooled.sum() >= (criteria.min_group_size or FEWEST_POOLED_ROWS):
            groups = groups.joined(_one_group("small groups together", pooled))
        return cls(rows, groups, grouped_by, criteria=criteria)

    @property
    def on_target(self) -> bool:
        """Whether there is a target, and all the rows are in it."""
        return self.rows.target is not None and bool(self.rows.target.all())

    @cached_property
    def metric(self) -> str:
        """A key of `METRIC_NAMES`."""
        if self.criteria.metric != "auto":
            return self.criteria.metric
        counts = self.groups.counts()
        few = self.on_target and counts[counts > 0].min() < FEWEST_TARGET_GROUP_ROWS
        return "mean" if few or (self.on_target and not self.grouped_by) else "worst-group"

    @cached_property
    def metric_groups(self) -> Groups:
        """The groups over which the metric is the minimum, or for the other metrics the mean."""
        labels, clusters = self.rows.labels.codes, self.rows.clusters
        return {
            "worst-group": self.groups,
            "mean": by_class(0 * labels, ("all",), clusters),
            "balanced": classes_of(self.rows),
            "auroc": by_class(self.is_positive.astype(int), ("negative", "positive"), clusters),
        }[self.metric]

    @cached_property
    def is_positive(self) -> np.ndarray:
        """A mask of the rows of the positive class."""
        return self.rows.labels.codes == positive_class(self.rows, self.criteria)

    def credit(self, predictions: Predictions) -> np.ndarray:
        """What each row adds to the metric, from 0 to 1: whether it is right, or for AUROC how well it is ranked.

        Args:
            predictions: A head's predictions on `rows`.
        """
        return (
            placements(predictions.margins, self.is_positive)
            if self.metric == "auroc"
            else predictions.correct
        )

    def value(self, predictions: Predictions) -> float:
        """The metric, from 0 to 1.

        Args:
            predictions: A head's predictions on `rows`.
        """
        by_group = accuracies(self.credit(predictions)[None], self.metric_groups)
        return float(by_group.min() if self.metric == "worst-group" else by_group.mean())

    def score(self, predictions: Predictions, train: Rows) -> Scores:
        """Score predictions by group, and by every metric that applies.

        Args:
            predictions: A head's predictions on `rows`.
            train: The rows whose group shares give the train-weighted accuracy.
        """
        rows, criteria, correct = self.rows, self.criteria, predictions.correct
        fewest, weights = criteria.fewest_group_rows, train_weights(rows, train)
        counts = self.groups.counts()
        # If small groups hold much of the data, the one or two others say little about the worst.
        all_count = (
            not criteria.min_group_size
            and counts[counts < fewest].sum() > MOST_IN_SMALL_GROUPS * counts.sum()
        )
        named = criteria.positive is not None
        rates = tuple(rates_by_group(predictions, rows, positive_class(rows, criteria))) if named else ()
        ranked = named or criteria.metric == "auroc"
        return replace(
            score(correct, self.groups, 1 if all_count else fewest),
            train_weighted_accuracy=None if weights is None else float(np.average(correct, weights=weights)),
            balanced_accuracy=float(accuracies(correct[None], classes_of(rows)).mean()),
            auroc=auroc(predictions.margins, self.is_positive, rows.clusters) if ranked else None,
            rates=rates,
            gaps=gaps(rates, fewest),
        )


def positive_class(rows: Rows, criteria: Criteria) -> int:
    """The index of the positive class. If none is named it is the last, which suits AUROC with two classes.

    Args:
        rows: They give the names of the classes.
        criteria: What the user has asked for.
    """
    return len(rows.classes) - 1 if criteria.positive is None else rows.classes.index(criteria.positive)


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


def _one_group(name: str, members: np.ndarray) -> Groups:
    return Groups((name,), np.array([MISSING]), np.where(members, 0, MISSING)[None])


def _inferred_groups(rows: Rows, fewest: int) -> Groups:
    """The inferred groups that are large enough to judge by, all minorities as one group, and the classes."""
    groups, classes = groups_of(rows.by_inferred()), classes_of(rows)
    counts = groups.counts()
    small = np.append(counts < fewest, False)[groups.members]
    rare = np.append(counts < MINORITY_SHARE * classes.counts()[groups.classes], False)[groups.members]
    large = replace(groups, members=np.where(small, MISSING, groups.members))
    return large.joined(_one_group("all inferred minorities", rare.any(axis=0))).joined(classes)


def train_weights(rows: Rows, train: Rows) -> np.ndarray | None:
    """Row weights that give each combination of class and attributes its share of train. None if that is unknown.

    Args:
        rows: The rows to weight, which all have a class.
        train: The rows of train.
    """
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
