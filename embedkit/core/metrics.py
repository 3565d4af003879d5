"""Accuracy by group, with intervals."""

from dataclasses import dataclass, field

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.intervals import wilson_interval
from embedkit.core.rates import GroupRates, Rate


@dataclass(frozen=True)
class GroupScore:
    """The accuracy on one group.

    Attributes:
        name: The group's name, such as "landbird, place=water".
        count: Its number of rows.
        accuracy: From 0 to 1.
        interval: Wilson's 95% interval for the accuracy.
    """

    name: str
    count: int
    accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Scores:
    """A head's accuracies on some rows, each from 0 to 1.

    Attributes:
        worst_group_accuracy: The lowest accuracy among `groups`, apart from `small_groups`.
        mean_accuracy: The accuracy over all rows.
        train_weighted_accuracy: The accuracy with groups weighted by their size in train; None if that is unknown.
        groups: The score of each group that has rows.
        missing_groups: The names of the groups that have no rows here, and so are not scored.
        checks: The scores of further sets of rows, where the groups alone could mislead.
        inferred_groups: The score of each inferred group. They do not count towards `worst_group_accuracy`.
        small_groups: The names of the groups that have too few rows to decide.
        balanced_accuracy: The mean of the classes' accuracies. None in format version 1.
        auroc: For the positive class. None unless one is named or AUROC is the metric.
        rates: With a positive class, the rates on all rows and then on each attribute value.
        gaps: For each of those rates, the highest group's minus the lowest's.
    """

    worst_group_accuracy: float
    mean_accuracy: float
    train_weighted_accuracy: float | None
    groups: tuple[GroupScore, ...]
    missing_groups: tuple[str, ...]
    checks: tuple[GroupScore, ...] = ()
    inferred_groups: tuple[GroupScore, ...] = ()
    small_groups: tuple[str, ...] = ()
    balanced_accuracy: float | None = None
    auroc: Rate | None = None
    rates: tuple[GroupRates, ...] = ()
    gaps: dict[str, float] = field(default_factory=dict)

    @property
    def worst_group(self) -> GroupScore:
        """The group with the lowest accuracy, apart from the small ones."""
        small = set(self.small_groups)
        return min(self.groups, key=lambda group: (group.name in small, group.accuracy))

    def value(self, metric: str) -> float | None:
        """The figure for a metric, if it was measured.

        Args:
            metric: worst-group, mean, balanced or auroc. auto stands for worst-group.
        """
        others = {
            "mean": self.mean_accuracy,
            "balanced": self.balanced_accuracy,
            "auroc": self.auroc.value if self.auroc else None,
        }
        return others.get(metric, self.worst_group_accuracy)


def worst_group_accuracy(correct: np.ndarray, groups: Groups) -> float:
    """The lowest accuracy among the groups that have rows.

    Args:
        correct: Whether each row is predicted correctly.
        groups: The rows' groups.
    """
    return float(accuracies(correct[None], groups).min())


def score(correct: np.ndarray, groups: Groups, fewest: int = 1) -> Scores:
    """Score predictions by group and overall. Train-weighted accuracy is left as None.

    Args:
        correct: Whether each row is predicted correctly.
        groups: The rows' groups.
        fewest: A group with fewer rows is small, unless all are.
    """
    missing = tuple(name for name, count in zip(groups.names, groups.counts(), strict=True) if not count)
    scored = group_scores(correct, groups)
    large = [group.accuracy for group in scored if group.count >= fewest]
    small = tuple(group.name for group in scored if large and group.count < fewest)
    worst = min(large or [group.accuracy for group in scored])
    return Scores(worst, float(correct.mean()), None, scored, missing, small_groups=small)


def accuracies(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """Each head's accuracy on each group that has rows, as heads × groups.

    Args:
        correct: Whether each prediction is right, as heads × rows.
        groups: The rows' groups.
    """
    counts = groups.counts()
    return np.array([groups.total(hits) for hits in correct])[:, counts > 0] / counts[counts > 0]


def group_scores(correct: np.ndarray, groups: Groups) -> tuple[GroupScore, ...]:
    """The accuracy of each group that has rows. The intervals count the rows of one cluster as one observation.

    Args:
        correct: Whether each row is predicted correctly.
        groups: The rows' groups.
    """
    figures = (groups.counts(), groups.total(correct), groups.effective_counts())
    return tuple(
        GroupScore(name, count, hits / count, wilson_interval(hits / count * effective, effective))
        for name, count, hits, effective in zip(groups.names, *(f.tolist() for f in figures), strict=True)
        if count
    )
