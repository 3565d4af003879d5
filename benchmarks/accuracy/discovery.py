"""How well `discover` finds the true minorities, beside cleanlab, and how well 40 answers measure the worst group."""

import csv
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

import embedkit
from benchmarks.accuracy.measure import cached, with_labels
from benchmarks.accuracy.runs import measured
from benchmarks.accuracy.sources import Folders
from benchmarks.accuracy.table import markdown
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.store.cache import Cache
from embedkit.store.results import Results

FIRST_ROWS, PRECISION = 25, 0.8
MINORITY_SHARE = 0.15  # of its class in train
FEWEST_ROWS = 8  # among train and val; a smaller group does not count
COUNTS = (
    "minorities",
    "found",
    "cleanlab",
    "runs without a cue",
    "false",
    "answered runs",
    "covered",
    "width",
    "shipped",
    "with answers",
)


def true_minorities(features: Features) -> list[np.ndarray]:
    rows, groups = features.rows, groups_of(features.rows)
    train, seen = rows.splits == 0, rows.splits < 2
    masks = (
        (groups.members[0] == index, rows.labels.codes == label) for index, label in enumerate(groups.classes)
    )
    return [
        own
        for own, of_class in masks
        if own[train].sum() < MINORITY_SHARE * of_class[train].sum() and own[seen].sum() >= FEWEST_ROWS
    ]


def found_among(minorities: Sequence[np.ndarray], slices: Sequence[np.ndarray]) -> int:
    return sum(
        any(len(rows) and own[rows[:FIRST_ROWS]].mean() >= PRECISION for rows in slices) for own in minorities
    )


def cleanlab_slices(features: Features) -> list[np.ndarray]:
    """Its worst rows and the group that it flags, each whole and by class, from out-of-fold probabilities."""
    from cleanlab import Datalab
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows = np.flatnonzero(features.rows.splits < 2)
    values, labels = features.values[rows], features.rows.labels.codes[rows]
    probabilities = cross_val_predict(
        LogisticRegression(max_iter=1000), values, labels, method="predict_proba"
    )
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    lab.find_issues(features=values, pred_probs=probabilities, issue_types={"underperforming_group": {}})
    issues = lab.get_issues("underperforming_group")
    order = np.argsort(issues["underperforming_group_score"].to_numpy(), kind="stable")
    ranked = [order, order[issues["is_underperforming_group_issue"].to_numpy()[order]]]
    return [
        rows[own]
        for whole in ranked
        for own in (whole, *(whole[labels[whole] == k] for k in np.unique(labels)))
    ]


def answered(cache: Cache, truth: Features, seed: int) -> Results:
    """Probe with true answers to `annotate --attribute`."""
    ((name, column),) = truth.rows.attributes.items()
    table = embedkit.annotate(
        cache, output=cache.path.with_name("todo.csv"), attribute=name, ids_only=True, seed=seed
    ).table
    values = dict(zip(truth.rows.ids, column.values(), strict=True))
    with table.open(encoding="utf-8-sig") as file:
        asked = list(csv.DictReader(file))
    answers = {key: [values[row["id"]] if key == name else row[key] for row in asked] for key in asked[0]}
    return embedkit.probe(cache, seeds=[seed], labels=answers)


def measure_run(task: AccuracyTask, truth: Features, seed: int) -> dict[str, float]:
    counts = dict.fromkeys(COUNTS, 0.0)
    with cached(with_labels(truth, "none", seed)) as cache:
        places = {name: row for row, name in enumerate(truth.rows.ids)}
        slices = [np.array([places[name] for name in own.ids]) for own in embedkit.discover(cache).slices]
        if not task.has_cue:
            return counts | {"runs without a cue": 1, "false": bool(slices)}
        results, without = answered(cache, truth, seed), embedkit.probe(cache, seeds=[seed])
    minorities = true_minorities(truth)
    current = results.recommendation.current
    worst = results.of(current)[0].test.worst_group  # test is large enough to stand for the truth
    low, high = next(
        (own.interval for own in results.estimates[current] if own.name == worst.name), (np.nan, np.nan)
    )
    return counts | {
        "minorities": len(minorities),
        "found": found_among(minorities, slices),
        "cleanlab": found_among(minorities, cleanlab_slices(truth)) if find_spec("cleanlab") else np.nan,
        "answered runs": 1,
        "covered": low <= worst.accuracy <= high,
        "width": 1 if np.isnan(low) else high - low,
        "shipped": without.shipped.test.worst_group_accuracy,
        "with answers": results.shipped.test.worst_group_accuracy,
    }


def _line(name: str, runs: Sequence[dict[str, float]]) -> list[str]:
    total = {key: sum(run[key] for run in runs) for key in COUNTS}
    shares = [
        ("found", "minorities"),
        ("cleanlab", "minorities"),
        ("false", "runs without a cue"),
        ("covered", "answered runs"),
    ]
    means = (total[key] / total["answered runs"] if total["answered runs"] else None for key in COUNTS[-3:])
    return [
        name,
        *(f"{total[part]:.0f}/{total[whole]:.0f}" if total[whole] else "–" for part, whole in shares),
        *("–" if mean is None else f"{100 * mean:.1f}" for mean in means),
    ]


def discovery_table(tasks: Sequence[AccuracyTask], folders: Folders) -> str:
    """It covers the tasks with a skewed val or with no cue."""
    chosen = [task for task in tasks if task.skewed or not task.has_cue]
    found = measured(chosen, folders, measure_run)
    lines = [_line(name, runs) for name, runs in found]
    header = [
        "Task",
        "Minorities found",
        "By cleanlab",
        "False shortcuts",
        "Worst group covered",
        "Interval width",
        "Shipped head",
        "With 40 answers",
    ]
    return markdown(header, lines)
