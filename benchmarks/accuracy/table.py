"""The benchmark's Markdown tables."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.accuracy.measure import COLUMNS, SHIPPED, Scores
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.catalog.methods import METHODS

WORST, MEAN = 0, 1
PARTS = {"Set aside": True, "Used for tuning": False}


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _percent(scores: Scores, tasks: Sequence[AccuracyTask], column: str, measure: int = WORST) -> np.ndarray:
    """Each task's mean over the seeds, or NaN."""
    runs = (scores[task.name].get(column) for task in tasks)
    return np.array([100 * np.mean(run, axis=0)[measure] if run else np.nan for run in runs])


def _line(name: str, values: np.ndarray) -> list[str]:
    best = np.fmax.reduce(values)
    return [name, *("–" if np.isnan(v) else f"**{v:.1f}**" if v == best else f"{v:.1f}" for v in values)]


def _parts(tasks: Sequence[AccuracyTask]) -> dict[str, list[AccuracyTask]]:
    parts = {title: [task for task in tasks if task.aside == aside] for title, aside in PARTS.items()}
    return {title: part for title, part in parts.items() if part}


def all_methods(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    names, lines = [column.name for column in COLUMNS], []
    for title, part in _parts(tasks).items():
        values = np.column_stack([_percent(scores, part, name) for name in names])
        lines += [[f"**{title}**", *[""] * len(names)]]
        lines += [_line(task.name, row) for task, row in zip(part, values, strict=True)]
        lines += [_line("*mean*", values.mean(axis=0))]
    return markdown(["Task", *names], lines)


def _against_dfr(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    peers = np.maximum(_percent(scores, tasks, "dfr"), _percent(scores, tasks, "dfr-sgd"))
    leads = _percent(scores, tasks, "auto") - peers
    return f"{leads.mean():+.1f} on average; least {leads.min():+.1f} ({tasks[leads.argmin()].name})"


def _gap_closed(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    if not (tasks := [task for task in tasks if task.skewed]):
        return "–"
    low, ours, high = (
        _percent(scores, tasks, name).mean() for name in ("class-balanced", "auto (none)", "dfr")
    )
    return f"{(ours - low) / (high - low):.0%}: {ours:.1f}, against {low:.1f} and {high:.1f}"


def _cost_without_cue(scores: Scores, tasks: Sequence[AccuracyTask], column: str) -> str:
    if not (tasks := [task for task in tasks if not task.has_cue]):
        return "–"
    leads = _percent(scores, tasks, column, MEAN) - _percent(scores, tasks, "linear", MEAN)
    return ", ".join(f"{lead:+.1f} ({task.name})" for lead, task in zip(leads, tasks, strict=True))


def _behind_the_best(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    if not (tasks := [task for task in tasks if task.skewed]):
        return "–"
    unlabelled = [
        c.name
        for c in COLUMNS
        if c.method != SHIPPED and (c.labels == "none" or METHODS[c.method].train_only)
    ]
    best = np.fmax.reduce([_percent(scores, tasks, name) for name in unlabelled])
    ours = _percent(scores, tasks, "shipped (none)")
    furthest = f"{(ours - best).min():+.1f} ({tasks[(ours - best).argmin()].name})"
    return f"{ours.mean():.1f}, against {best.mean():.1f}; furthest {furthest}"


def _shipped_cost(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    if not (tasks := [task for task in tasks if not task.has_cue]):
        return "–"
    leads = _percent(scores, tasks, "shipped (none)", MEAN) - _percent(scores, tasks, "logistic", MEAN)
    return ", ".join(f"{lead:+.1f} ({task.name})" for lead, task in zip(leads, tasks, strict=True))


def summary(scores: Scores, tasks: Sequence[AccuracyTask]) -> str:
    parts = _parts(tasks)
    measures = {
        "No attribute labels, skewed val: the shipped head against each task's best method": _behind_the_best,
        "No cue, no attribute labels: the shipped head's mean accuracy less `logistic`'s": _shipped_cost,
        "`auto`. Attribute labels on val: points above the better of `dfr` and `dfr-sgd`": _against_dfr,
        "`auto`. No attribute labels, skewed val: share of the gap from `class-balanced` to `dfr`": _gap_closed,
        "`auto`. No cue, labels on val: mean accuracy less `linear`'s": lambda *both: _cost_without_cue(
            *both, "auto"
        ),
        "`auto`. No cue, no attribute labels: the same": lambda *both: _cost_without_cue(
            *both, "auto (none)"
        ),
    }
    lines = [
        [name, *(measure(scores, part) for part in parts.values())] for name, measure in measures.items()
    ]
    return markdown(["Measure", *parts], lines)
