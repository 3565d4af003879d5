"""Accuracy by group with intervals, and the release gate on those scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups
from embedkit.errors import some

Z_95 = 1.959964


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
        worst_group_accuracy: The lowest accuracy among `groups`.
        mean_accuracy: The accuracy over all rows.
        train_weighted_accuracy: The accuracy with groups weighted by their size in train; None if that is unknown.
        groups: The score of each group that has rows.
        missing_groups: The names of the groups that have no rows here, and so are not scored.
        checks: The scores of further sets of rows, where the groups alone could mislead.
        inferred_groups: The score of each inferred group. They do not count towards `worst_group_accuracy`.
    """

    worst_group_accuracy: float
    mean_accuracy: float
    train_weighted_accuracy: float | None
    groups: tuple[GroupScore, ...]
    missing_groups: tuple[str, ...]
    checks: tuple[GroupScore, ...] = ()
    inferred_groups: tuple[GroupScore, ...] = ()

    @property
    def worst_group(self) -> GroupScore:
        """The group with the lowest accuracy."""
        return min(self.groups, key=lambda group: group.accuracy)


def wilson_interval(correct: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion.

    Args:
        correct: The number of successes.
        count: The number of observations, which may be an effective sample size.
    """
    centre = (correct + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * (correct * (count - correct) / count + Z_95**2 / 4) ** 0.5 / (count + Z_95**2)
    return (0.0 if correct == 0 else centre - half), (1.0 if correct == count else centre + half)


def worst_group_accuracy(correct: np.ndarray, groups: Groups) -> float:
    """The lowest accuracy among the groups that have rows.

    Args:
        correct: Whether each row is predicted correctly.
        groups: The rows' groups.
    """
    counts = groups.counts()
    return float((groups.total(correct)[counts > 0] / counts[counts > 0]).min())


def score(correct: np.ndarray, groups: Groups) -> Scores:
    """Score predictions by group and overall. Train-weighted accuracy is left as None.

    Args:
        correct: Whether each row is predicted correctly.
        groups: The rows' groups.
    """
    missing = tuple(name for name, count in zip(groups.names, groups.counts(), strict=True) if not count)
    scored = group_scores(correct, groups)
    return Scores(min(group.accuracy for group in scored), float(correct.mean()), None, scored, missing)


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


def gate_failures(scores: Scores, least: float) -> Iterator[str]:
    """Check scores against the release gate. A group that could not be scored fails it too.

    Args:
        scores: A head's test scores.
        least: The lowest accuracy that passes, from 0 to 1.

    Yields:
        Each reason for failing, as the rest of a sentence that begins with the head's name.
    """
    scored = [group for group in (*scores.groups, *scores.checks) if group.count]
    if (worst := min(scored, key=lambda group: group.accuracy)).accuracy < least:
        yield f"has {worst.accuracy:.2%} on [{worst.name}], under {least:.2%}."
    unscored = [*scores.missing_groups, *(group.name for group in scores.checks if not group.count)]
    if unscored:
        yield (
            f"could not be scored on {some(f'[{name}]' for name in unscored)}. "
            "Add readable test rows with that class and attribute."
        )
