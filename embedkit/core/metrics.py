"""Accuracy by group with intervals, and the release gate on those scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups
from embedkit.errors import some

Z_95 = 1.959964


@dataclass(frozen=True)
class GroupScore:
    name: str
    count: int
    accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Scores:
    worst_group_accuracy: float
    mean_accuracy: float  # over rows
    train_weighted_accuracy: float | None  # groups weighted by their size in train, where that is known
    groups: tuple[GroupScore, ...]
    missing_groups: tuple[str, ...]  # have no rows here, so are not scored
    checks: tuple[GroupScore, ...] = ()  # further sets of rows, where the groups alone could mislead

    @property
    def worst_group(self) -> GroupScore:
        return min(self.groups, key=lambda group: group.accuracy)


def wilson_interval(correct: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion."""
    centre = (correct + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * (correct * (count - correct) / count + Z_95**2 / 4) ** 0.5 / (count + Z_95**2)
    return (0.0 if correct == 0 else centre - half), (1.0 if correct == count else centre + half)


def worst_group_accuracy(correct: np.ndarray, groups: Groups) -> float:
    """The lowest accuracy among the groups that have rows."""
    counts = groups.counts()
    return float((groups.total(correct)[counts > 0] / counts[counts > 0]).min())


def score(correct: np.ndarray, groups: Groups) -> Scores:
    """Score per-row correctness. The intervals count the rows of one cluster as one observation."""
    missing = tuple(name for name, count in zip(groups.names, groups.counts(), strict=True) if not count)
    scored = group_scores(correct, groups)
    return Scores(min(group.accuracy for group in scored), float(correct.mean()), None, scored, missing)


def group_scores(correct: np.ndarray, groups: Groups) -> tuple[GroupScore, ...]:
    """The accuracy of each group that has rows."""
    figures = (groups.counts(), groups.total(correct), groups.effective_counts())
    return tuple(
        GroupScore(name, count, hits / count, wilson_interval(hits / count * effective, effective))
        for name, count, hits, effective in zip(groups.names, *(f.tolist() for f in figures), strict=True)
        if count
    )


def gate_failures(scores: Scores, least: float) -> Iterator[str]:
    """Each reason for failing, as words that follow the head's name. A group that was not scored is one."""
    scored = [group for group in (*scores.groups, *scores.checks) if group.count]
    if (worst := min(scored, key=lambda group: group.accuracy)).accuracy < least:
        yield f"has {worst.accuracy:.2%} on [{worst.name}], under {least:.2%}."
    unscored = [*scores.missing_groups, *(group.name for group in scores.checks if not group.count)]
    if unscored:
        yield (
            f"could not be scored on {some(f'[{name}]' for name in unscored)}. "
            "Add readable test rows with that class and attribute."
        )
