"""The notes and caveats that are shown beside test scores."""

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
    """Return notes on rows and groups that are not scored or are small, and on each method's problems.

    Args:
        features: The probed rows, with their test labels.
        results: At least one result. Methods that have the same note share one line.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
    """
    rows, scores = features.rows, results[0].test
    test = rows.in_split("test")
    notes = []
    if not grouped_by:
        notes.append(
            "No test row has an attribute, so the groups are the classes. "
            + (
                "A repair lowers their accuracy if test is as skewed as train; compare the inferred groups."
                if scores.inferred_groups
                else "`embedkit discover` looks for finer groups."
            )
        )
    elif ungrouped := int(np.sum(rows.labels.known[test] & ~rows.has_attribute[test])):
        notes.append(f"{ungrouped:,} test rows have no attribute; they count in the mean, but in no group.")
    if unlabelled := int(np.sum(~rows.labels.known[test])):
        notes.append(f"{unlabelled:,} test rows have no class and are not scored.")
    if scores.missing_groups:
        missing = some((f"[{name}]" for name in scores.missing_groups), 20)
        notes.append(f"Not scored, because they have no test rows: {missing}.")
    if few := [f"[{group.name}]" for group in scores.groups if group.count < FEW_TEST_ROWS]:
        notes.append(f"Fewer than {FEW_TEST_ROWS} test rows, so the interval is wide: {some(few)}.")
    by_method = {result.method: [r for r in results if r.method == result.method] for result in results}
    methods_by_note: dict[str, list[str]] = {}
    for name, runs in by_method.items():
        for note in dict.fromkeys(
            [*(note for run in runs for note in run.notes), *_failure_notes(runs, features)]
        ):
            methods_by_note.setdefault(note, []).append(name)
    return (*notes, *(f"{', '.join(names)}: {note}" for note, names in methods_by_note.items()))


def _failure_notes(runs: Sequence[Result], features: Features) -> list[str]:
    """Notes on near-zero group accuracy or below-chance mean accuracy, in any seed of one method."""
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
    """Return a note on the val rows left out because they or their cluster trained the model; empty if none.

    Args:
        features: The probed rows, with their clusters.
        partition: Says which rows trained the model.
    """
    val = features.rows.in_split("val")
    if not (count := int(np.sum(features.rows.related(val, partition.erm)))):
        return ""
    return (
        f"{count:,} of {len(val):,} val rows were not used to tune or to compare heads: the model has learnt from "
        "them, from a near-copy or from the same subject."
    )


def with_caveats(results: Results, features: Features, partition: Partition) -> Results:
    """Return results with the reasons to trust their scores less. One too small to matter becomes a note.

    Args:
        results: Results without caveats.
        features: The probed rows, with their clusters and test labels.
        partition: The roles that the rows had in fitting.
    """
    rows, run = features.rows, results.shipped or results.results[0]
    caveats, notes = list[str](), list[str]()
    test = partition.test[rows.labels.known[partition.test]]
    if count := int(np.sum(rows.related(test, fitted_rows(features, partition)))):
        message = (
            f"{count:,} of {len(test):,} test rows have a copy, a near-copy or the same subject in train or val, "
            "which inflates the test scores."
        )
        (caveats if count >= MATTERS_FROM * len(test) else notes).append(message)
    if message := unused_val(features, partition):
        val = rows.in_split("val")
        (caveats if rows.related(val, partition.erm).mean() >= MATTERS_FROM else notes).append(message)
    scored = [check for check in run.test.checks if check.count]
    lowest = min(scored, key=lambda check: check.accuracy, default=None)
    if lowest and lowest.accuracy < run.test.worst_group_accuracy - MATTERS_FROM:
        caveats.append(
            f"{run.method} has only {lowest.accuracy:.1%} on [{lowest.name}], {lowest.count:,} test rows."
        )
    provenance = results.cache["provenance"]
    if left_out := provenance.get("train_left_out"):
        notes.append(
            f"{left_out:,} train rows are not in the cache, so near-copies of them in val or test were not looked for. "
            "`extract` on the same data adds them."
        )
    if provenance.get("split_seed") is not None:
        notes.append(
            f"The data has no split column, so the split was made with seed {provenance['split_seed']}."
        )
    if (
        features.head
        and provenance.get("split_seed") is not None
        and not provenance.get("run")
        and "split" not in provenance
    ):
        caveats.append(  # format version 1 did not require --held-out
            "The split was made by embedkit, so test may hold rows that trained the model. Repeat `extract` with a "
            "split column, or with --held-out."
        )
    return replace(results, caveats=tuple(caveats), notes=(*notes, *results.notes))
