"""Measuring every seed of some tasks, for a table with a line per task and a total for each part."""

import sys
from collections.abc import Callable, Iterator, Sequence

from benchmarks.accuracy.measure import SEEDS
from benchmarks.accuracy.sources import Folders, build, task_features
from benchmarks.accuracy.table import PARTS
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.core.features import Features

Run = dict[str, float]


def measured(
    tasks: Sequence[AccuracyTask], folders: Folders, measure: Callable[[AccuracyTask, Features, int], Run]
) -> Iterator[tuple[str, list[Run]]]:
    """Each line's name and runs. A total holds its tasks' runs in order."""
    for title, aside in PARTS.items():
        part = []
        for task in (task for task in tasks if task.aside == aside):
            print(task.name, file=sys.stderr)
            source = build(task.source, folders)
            runs = [measure(task, task_features(*source, task.cut, seed), seed) for seed in SEEDS]
            yield task.name, runs
            part += runs
        if part:
            yield f"**{title}**", part
