"""Accuracy by group, with intervals."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups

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


def score(correct: np.ndarray, groups: Groups, train_counts: np.ndarray | None = None) -> Scores:
    """Score per-row correctness. `train_counts` gives each group's size in the training rows."""
    counts, hits = groups.counts().tolist(), groups.total(correct).tolist()
    scored = tuple(
        GroupScore(name, count, hit / count, wilson_interval(hit, count))
        for name, count, hit in zip(groups.names, counts, hits, strict=True)
        if count
    )
    present = np.array(counts) > 0
    weighted = None
    if train_counts is not None and train_counts.any() and not train_counts[~present].any():
        weighted = float(np.average([group.accuracy for group in scored], weights=train_counts[present]))
    missing = tuple(name for name, count in zip(groups.names, counts, strict=True) if not count)
    return Scores(min(g.accuracy for g in scored), float(correct.mean()), weighted, scored, missing)
