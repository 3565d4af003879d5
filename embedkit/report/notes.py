"""What a reader of test scores should be told beside them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedkit.core.splits import Partition
from embedkit.core.task import Features
from embedkit.errors import some
from embedkit.selection.evaluation import Result, fitted_rows
from embedkit.store.results import Results

COLLAPSED_BELOW = 0.05
FEW_TEST_ROWS = 30
MATTERS_FROM = 0.01  # as a share of the rows, or as a difference in accuracy


def notes_on(features: Features, results: Sequence[Result], grouped_by: Sequence[str]) -> tuple[str, ...]:
    rows, scores = features.rows, results[0].test
    test = rows.in_split("test")
    notes = []
    if not grouped_by:
        notes.append(
            "No test row has an attribute, so the groups are the classes. Extract with --attribute for more."
        )
    elif loose := int(np.sum(rows.labels.known[test] & ~rows.has_attribute[test])):
        notes.append(f"{loose:,} test rows have no attribute; they count in the mean, but in no group.")
    if unlabelled := int(np.sum(~rows.labels.known[test])):
        notes.append(f"{unlabelled:,} test rows have no class and are not scored.")
    if scores.missing_groups:
        notes.append(
            f"Not scored, for want of test rows: {some((f'[{name}]' for name in scores.missing_groups), 20)}."
        )
    if few := [f"[{group.name}]" for group in scores.groups if group.count < FEW_TEST_ROWS]:
        notes.append(f"Fewer than {FEW_TEST_ROWS} test rows, so mind the interval: {some(few)}.")
    by_method = {result.method: [r for r in results if r.method == result.method] for result in results}
    said_by: dict[str, list[str]] = {}
    for name, runs in by_method.items():
        for note in dict.fromkeys(
            [*(note for run in runs for note in run.notes), *_collapse(runs, features)]
        ):
            said_by.setdefault(note, []).append(name)
    return (*notes, *(f"{', '.join(names)}: {note}" for note, names in said_by.items()))


def _collapse(runs: Sequence[Result], features: Features) -> list[str]:
    """What went badly wrong for one method, with any of its seeds."""
    failed = {g.name: g.count for run in runs for g in run.test.groups if g.accuracy < COLLAPSED_BELOW}
    largest_first = some(f"[{name}]" for name in sorted(failed, key=lambda name: -failed[name]))
    notes = [f"collapsed, with under {COLLAPSED_BELOW:.0%} right on {largest_first}."] if failed else []
    if seeds := [run.seed for run in runs if run.test.mean_accuracy < 1 / len(features.rows.classes)]:
        own = runs[0].head is features.head
        which = f" with seed {some(seeds)}" if len(seeds) < len(runs) else ""
        notes.append(
            f"mean accuracy is below chance{which}." + own * " Check --classes and the preprocessing."
        )
    return notes


def unused_val(features: Features, partition: Partition) -> str:
    """Says how many val rows are left out because the model has seen them or their cluster; empty if none is."""
    val = features.rows.in_split("val")
    if not (count := int(np.sum(features.rows.related(val, partition.erm)))):
        return ""
    return (
        f"{count:,} of {len(val):,} val rows were not used to tune or to compare heads: the model has learnt from "
        "them, from a near-copy or from the same subject."
    )


def with_caveats(results: Results, features: Features, partition: Partition) -> Results:
    """Add what makes the scores less sure than they look. What is too small to matter becomes a note."""
    rows, run = features.rows, results.shipped or results.results[0]
    caveats, notes = list[str](), list[str]()
    test = partition.test[rows.labels.known[partition.test]]
    if count := int(np.sum(rows.related(test, fitted_rows(features, partition)))):
        words = (
            f"{count:,} of {len(test):,} test rows have a copy, a near-copy or the same subject in train or val, "
            "which flatters the test scores."
        )
        (caveats if count >= MATTERS_FROM * len(test) else notes).append(words)
    if words := unused_val(features, partition):
        val = rows.in_split("val")
        (caveats if rows.related(val, partition.erm).mean() >= MATTERS_FROM else notes).append(words)
    scored = [check for check in run.test.checks if check.count]
    lowest = min(scored, key=lambda check: check.accuracy, default=None)
    if lowest and lowest.accuracy < run.test.worst_group_accuracy - MATTERS_FROM:
        caveats.append(
            f"{run.method} has only {lowest.accuracy:.1%} on [{lowest.name}], {lowest.count:,} test rows."
        )
    made = results.cache["provenance"]
    if made.get("split_seed") is not None:
        notes.append(f"The data has no split column, so the split was made with seed {made['split_seed']}.")
    if features.head and made.get("split_seed") is not None and not made.get("run") and "split" not in made:
        caveats.append(  # format version 1 did not ask
            "The split was made by embedkit, so test may hold rows that trained the model. Repeat `extract` with a "
            "split column, or with --held-out."
        )
    return replace(results, caveats=tuple(caveats), notes=(*notes, *results.notes))
