"""Field tasks: train and val hold only majority groups, while an unlabelled pool and test come from the field."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

import embedkit
from benchmarks.accuracy.measure import SEEDS, cached
from benchmarks.accuracy.runs import measured
from benchmarks.accuracy.sources import Folders
from benchmarks.accuracy.table import markdown
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.core.rows import SPLITS
from embedkit.core.sampling import stream

MOST_POOL_ROWS, ANSWERS, LARGE_GAIN = 1200, 60, 0.15
FIELD_TASKS = (
    *(
        "pacs-r18",
        "pacs-r50",
        "pacs-tuned",
        "pacs-dog-horse",
        "pacs-animals",
        "tinted-two",
        "scenes",
        "sized",
        "shoes",
    ),
    *("pacs-mixed", "grainy-large", "digits-parity", "waterbirds"),
)


def field_task(features: Features, seed: int) -> tuple[Features, np.ndarray]:
    """A task with every label, and the pool's row numbers. The pool is taken from test, and joins val."""
    rows, groups = features.rows, groups_of(features.rows)
    train, test = rows.splits == SPLITS.index("train"), rows.in_split("test")
    sizes = groups.total(train)
    majority = np.array(
        [
            size == sizes[groups.classes == label].max()
            for size, label in zip(sizes, groups.classes, strict=True)
        ]
    )
    pool = stream(seed, "field").permutation(test)[: min(len(test) // 2, MOST_POOL_ROWS)]
    splits = rows.splits.copy()
    splits[pool] = SPLITS.index("val")
    # Rows that trained a backbone stay, since they cannot be taken out of it.
    kept = (
        majority[groups.members[0]]
        | np.isin(np.arange(len(rows)), test)
        | (train & (features.head is not None))
    )
    kept = np.flatnonzero(kept)
    cut = Features(features.values[kept], replace(rows, splits=splits).take(kept), features.head)
    return cut, np.flatnonzero(np.isin(kept, pool))


def with_pool_unlabelled(features: Features, pool: np.ndarray) -> Features:
    """Only test keeps its attributes."""
    rows = features.rows.hide_labels(pool)
    return replace(features, rows=rows.hide_attributes(rows.splits != SPLITS.index("test")))


def measure_run(truth: Features, pool: np.ndarray, seed: int) -> dict[str, float]:
    classes = dict(zip(truth.rows.ids, truth.rows.labels.values(), strict=True))
    with cached(with_pool_unlabelled(truth, pool)) as cache:
        asked = embedkit.annotate(cache, ANSWERS, cache.path.with_name("todo.csv"), ids_only=True).ids
        results = embedkit.probe(
            cache, seeds=[seed], labels={"id": asked, "label": [classes[name] for name in asked]}
        )
    found, shipped = results.recommendation, results.shipped.test
    current = results.of(found.current)[0].test
    large = shipped.mean_accuracy - current.mean_accuracy >= LARGE_GAIN
    return {
        "noticed": found.on_target,
        "current worst": current.worst_group_accuracy,
        "shipped worst": shipped.worst_group_accuracy,
        **{f"worst {run.method}": run.test.worst_group_accuracy for run in results.results},
        "current mean": current.mean_accuracy,
        "shipped mean": shipped.mean_accuracy,
        **{f"mean {run.method}": run.test.mean_accuracy for run in results.results},
        "large": large,
        "reliable": large and found.reliable,
    }


def _line(name: str, runs: Sequence[dict[str, float]]) -> list[str]:
    """The best method is the one with the best average over a task's seeds."""
    tasks = [runs[start : start + len(SEEDS)] for start in range(0, len(runs), len(SEEDS))]
    means = [{key: np.mean([run.get(key, 0) for run in own]) for key in own[0]} for own in tasks]
    for own, metric in product(means, ("worst", "mean")):
        own[f"best {metric}"] = max(value for key, value in own.items() if key.startswith(metric))
    noticed, large, reliable = (sum(run[key] for run in runs) for key in ("noticed", "large", "reliable"))
    keys = (f"{head} {metric}" for metric in ("worst", "mean") for head in ("current", "shipped", "best"))
    figures = (f"{100 * np.mean([own[key] for own in means]):.1f}" for key in keys)
    return [name, f"{noticed}/{len(runs)}", *figures, f"{reliable}/{large}"]


def field_table(tasks: Sequence[AccuracyTask], folders: Folders) -> str:
    chosen = [task for task in tasks if task.name in FIELD_TASKS]
    found = measured(
        chosen, folders, lambda _, features, seed: measure_run(*field_task(features, seed), seed)
    )
    lines = [_line(name, runs) for name, runs in found]
    heads = [
        f"{metric}, {head}" for metric in ("Worst group", "Mean") for head in ("current", "shipped", "best")
    ]
    return markdown(["Task", "Shift noticed", *heads, "Gains of 15 points called reliable"], lines)
