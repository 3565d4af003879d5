"""The test figures that `probe` and `evaluate` add for the heads that a report shows."""

from collections.abc import Mapping
from dataclasses import replace

from embedkit.core.features import Features
from embedkit.core.rows import Categorical
from embedkit.report.notes import notes_on
from embedkit.selection.audit import audit, confusion
from embedkit.selection.evaluation import scored_rows
from embedkit.store.results import Results


def with_details(results: Results, features: Features, attributes: Mapping[str, Categorical]) -> Results:
    """Return results with their notes, the audit of further groups, and the confusion matrix.

    Args:
        results: Complete but for those.
        features: The probed rows, with their test labels.
        attributes: All their attributes, including those that were not fitted on.
    """
    test = scored_rows(features.rows, features.rows.in_split("test"))
    rows, shown = replace(features.rows, attributes=attributes).take(test), results.contrasted
    predictions = {run.method: features.predictions(run.head, test) for run in shown}
    correct = {name: own.correct for name, own in predictions.items()}
    return replace(
        results,
        notes=(*notes_on(features, results.results, results.grouped_by), *results.notes),
        audit=audit(rows, correct, features.rows.attributes, results.goal.fewest_group_rows),
        confusion={name: confusion(rows, own.predicted) for name, own in predictions.items()},
    )
