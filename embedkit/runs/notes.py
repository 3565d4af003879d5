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
    for result in results:
        notes += [f"{result.method}: {note}" for note in result.notes]
        if (worst := result.test.worst_group).accuracy < COLLAPSED_BELOW:
            notes.append(f"{result.method} collapses: under {COLLAPSED_BELOW:.0%} right on [{worst.name}].")
        elif result.test.mean_accuracy < 1 / len(rows.classes):
            notes.append(f"{result.method} collapses: its mean accuracy is below chance.")
    return tuple(dict.fromkeys(notes))
