"""Whether `--max-fpr` and `--max-cost` hold on test, with attribute labels on train and val."""

from collections.abc import Sequence

import numpy as np

import embedkit
from benchmarks.accuracy.measure import cached
from benchmarks.accuracy.runs import measured
from benchmarks.accuracy.sources import Folders
from benchmarks.accuracy.table import markdown
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.core.features import Features
from embedkit.core.gate import broken_limits
from embedkit.core.groups import groups_of
from embedkit.core.metrics import accuracies
from embedkit.core.objective import train_weights
from embedkit.store.results import Results

MAX_FPR, MAX_COST = 0.1, 2.0
LIMIT_TASKS = (
    *("pacs-r18", "pacs-r50", "pacs-tuned", "tinted-two", "tinted-large", "scenes", "scenes-tuned", "sized"),
    *("pacs-mixed", "grainy-large", "digits-parity", "waterbirds"),
)


def best_at_cost(features: Features, results: Results, cost: float) -> float:
    """The best worst group of any method's blend with the current head, at any threshold. It is picked on test."""
    test = features.rows.in_split("test")
    rows, values = features.rows.take(test), features.values[test]
    weights = train_weights(rows, features.rows.take(features.rows.in_split("train")))
    margins = {run.method: np.diff(run.head.logits(values))[:, 0] for run in results.results}
    margins = {name: own / np.median(np.abs(own)) for name, own in margins.items()}
    current, best = margins[results.recommendation.current], 0.0
    allowed = np.average((current > 0) == rows.labels.codes, weights=weights) - cost
    for own in margins.values():
        for share in np.linspace(0, 1, 21):
            correct = (
                (1 - share) * current + share * own > np.linspace(-0.5, 0.5, 21)[:, None]
            ) == rows.labels.codes
            worst = accuracies(correct, groups_of(rows)).min(axis=1)
            best = worst[np.average(correct, axis=1, weights=weights) >= allowed - 1e-9].max(initial=best)
    return best


def measure_run(features: Features, seed: int) -> dict[str, float]:
    with cached(features) as cache:
        limited = embedkit.probe(cache, seeds=[seed], positive=features.rows.classes[1], max_fpr=MAX_FPR)
        results = embedkit.probe(cache, seeds=[seed], max_cost=MAX_COST)
    rates, current = limited.shipped.test.rates, results.of(results.recommendation.current)[0].test
    cost = current.train_weighted_accuracy - results.shipped.test.train_weighted_accuracy
    return {
        "holds": not any(broken_limits(limited.shipped.test, limited.goal)),
        "cheap": cost <= (MAX_COST + 1) / 100,
        "fpr": max(group.false_positive_rate.value for group in rates),
        "recall": min(group.recall.value for group in rates),
        "cost": cost,
        "current": current.worst_group_accuracy,
        "shipped": results.shipped.test.worst_group_accuracy,
        "best": best_at_cost(features, results, cost),
    }


def _line(name: str, runs: Sequence[dict[str, float]]) -> list[str]:
    counts = (f"{sum(run[key] for run in runs)}/{len(runs)}" for key in ("holds", "cheap"))
    return [name, *counts, *(f"{100 * np.mean([run[key] for run in runs]):.1f}" for key in list(runs[0])[2:])]


def limits_table(tasks: Sequence[AccuracyTask], folders: Folders) -> str:
    chosen = [task for task in tasks if task.name in LIMIT_TASKS]
    found = measured(chosen, folders, lambda _, features, seed: measure_run(features, seed))
    lines = [_line(name, runs) for name, runs in found]
    header = [
        "Task",
        "Rate within its interval",
        "Cost within 3 points",
        "Highest false-positive rate",
        "Lowest recall",
    ]
    return markdown(
        [*header, "Cost", "Worst group, current", "Shipped", "Best at that cost, picked on test"], lines
    )
