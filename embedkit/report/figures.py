"""Figures over seeds, as the terminal and the report both show them."""

from collections.abc import Sequence
from statistics import fmean, stdev

from embedkit.core.metrics import GroupScore
from embedkit.core.result import Result


def percent(values: Sequence[float | None]) -> str:
    """The mean in percent, with the deviation if they differ."""
    known = [100 * value for value in values if value is not None]
    if not known:
        return "–"
    return f"{fmean(known):.1f}" + (f" ± {stdev(known):3.1f}" if len(set(known)) > 1 else "")


def over_seeds(runs: Sequence[Result]) -> list[GroupScore]:
    """Each group's mean test accuracy, and the mean of its intervals."""
    return [
        GroupScore(
            same[0].name,
            same[0].count,
            fmean(group.accuracy for group in same),
            (fmean(group.interval[0] for group in same), fmean(group.interval[1] for group in same)),
        )
        for same in zip(*(run.test.groups for run in runs), strict=True)
    ]


def summary_cells(runs: Sequence[Result]) -> list[str]:
    """Worst-group, mean and train-weighted accuracy, then the class and attribute labels used."""
    return [
        percent([run.test.worst_group_accuracy for run in runs]),
        percent([run.test.mean_accuracy for run in runs]),
        percent([run.test.train_weighted_accuracy for run in runs]),
        *(f"{max(run.labels_used[kind] for run in runs):,}" for kind in ("class", "attribute")),
    ]
