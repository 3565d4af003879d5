"""What a reader of test scores should be told beside them."""

from collections.abc import Sequence

import numpy as np

from embedkit.core.result import Features, Result
from embedkit.errors import some

COLLAPSED_BELOW = 0.05
FEW_TEST_ROWS = 30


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
