"""The notes and caveats that are shown beside test scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from embedkit.config import UNLABELLED
from embedkit.core.features import Features
from embedkit.core.gate import broken_limits
from embedkit.core.groups import classes_of
from embedkit.core.metrics import GroupScore, Scores, group_scores
from embedkit.core.splits import Partition
from embedkit.errors import some
from embedkit.selection.evaluation import Result, fitted_rows, scored_rows
from embedkit.store.results import Results

COLLAPSED_BELOW = 0.05
FEW_TEST_ROWS = 30
FAR_BELOW = 0.1  # test accuracy under val's
USEFUL_SHARE = 0.2  # of the way from chance to a perfect balanced accuracy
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
    scored, notes = scored_rows(rows, test), []
    if len(scored) < rows.labels.known[test].sum():
        notes.append(f"Test scores cover only the {len(scored):,} rows with {features.goal.target}.")
    if not grouped_by:
        notes.append(
            "No test row has an attribute, so the groups are the classes. "
            + (
                "A repair lowers their accuracy if test is as skewed as train; compare the inferred groups."
                if scores.inferred_groups
                else "`embedkit discover` looks for finer groups."
            )
        )
    elif ungrouped := int(np.sum(~rows.has_attribute[scored])):
        notes.append(f"{ungrouped:,} test rows have no attribute; they count in the mean, but in no group.")
    if unlabelled := int(np.sum(~rows.labels.known[test])):
        notes.append(f"{unlabelled:,} test rows have no class and are not scored.")
    if scores.missing_groups:
        missing = some((f"[{name}]" for name in scores.missing_groups), 20)
        notes.append(f"Not scored, because they have no test rows: {missing}.")
    if small := [f"[{name}]" for name in scores.small_groups]:
        notes.append(f"Too few test rows to count as the worst group: {some(small)}.")
    large = [group for group in scores.groups if group.name not in scores.small_groups]
    if few := [f"[{group.name}]" for group in large if group.count < FEW_TEST_ROWS]:
        notes.append(f"Fewer than {FEW_TEST_ROWS} test rows, so the interval is wide: {some(few)}.")
    by_method = {result.method: [r for r in results if r.method == result.method] for result in results}
    methods_by_note: dict[str, list[str]] = {}
    for name, runs in by_method.items():
        for note in dict.fromkeys(
            [*(note for run in runs for note in run.notes), *_failure_notes(runs, features)]
        ):
            methods_by_note.setdefault(note, []).append(name)
    return (*notes, *(f"{', '.join(names)}: {note}" for note, names in methods_by_note.items()))


def collapsed_groups(scores: Scores) -> list[GroupScore]:
    """Return the groups, apart from small ones, on which a head is almost always wrong.

    Args:
        scores: Its test scores.
    """
    return [
        own for own in scores.groups if own.accuracy < COLLAPSED_BELOW and own.name not in scores.small_groups
    ]


def _failure_notes(runs: Sequence[Result], features: Features) -> list[str]:
    """Notes on near-zero group accuracy or below-chance mean accuracy, in any seed of one method."""
    failed = {group.name: group.count for run in runs for group in collapsed_groups(run.test)}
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


def with_caveats(
    results: Results, features: Features, partition: Partition, on_val: Sequence[GroupScore] = ()
) -> Results:
    """Return results with the reasons to trust their scores less. One too small to matter becomes a note.

    Args:
        results: Results without caveats.
        features: The probed rows, with their clusters and test labels.
        partition: The roles that the rows had in fitting.
        on_val: The shipped head's out-of-fold accuracy by class and by group, if it is known.
    """
    rows, run = features.rows, results.shipped or results.results[0]
    test, notes = scored_rows(rows, partition.test), list[str]()
    caveats = [*_target_caveats(results, features)]
    if results.shipped:
        classes = group_scores(features.predictions(run.head, test).correct, classes_of(rows.take(test)))
        caveats += [*_near_majority_class(run, classes), *_far_below_val(run, classes, on_val)]
        caveats += [f"{run.method} {reason}" for reason in broken_limits(run.test, results.goal)]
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
    if (found := results.recommendation) and found.on_target and results.goal.target == UNLABELLED:
        notes.append(
            "The rows that had no label stand for deployment, so they decide. --target none turns this off."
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
    if source := (provenance.get("split") or {}).get("val_from"):
        notes.append(f"The data has no val rows, so they were cut from {source}.")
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


def _target_caveats(results: Results, features: Features) -> Iterator[str]:
    """Say so if the target has too few labels to decide."""
    rows, found, name = features.rows, results.recommendation, results.goal.target
    if rows.target is None:
        return
    if name != UNLABELLED and not rows.target[scored_rows(rows, rows.in_split("test"))].all():
        yield f"Too few test rows have {name}, so the scores are those of all test rows, and may not hold for it."
    if found is None or found.on_target:
        return
    if name == UNLABELLED:
        yield (
            "The unlabelled rows differ from the labelled ones, and too few of them were labelled at random, so the "
            "verdict may not hold for them. Run `annotate`, and give its answers to --labels."
        )
    else:
        yield (
            f"Too few val rows with {name} have a label, so all of val decided, and the verdict may not hold for them. "
            "Label some, or run `annotate` with the same --target."
        )


def _near_majority_class(run: Result, classes: Sequence[GroupScore]) -> Iterator[str]:
    """A head that balances the classes may rightly trail the majority class, unless it also tells them apart poorly."""
    largest = max(classes, key=lambda group: group.count)
    share, chance = largest.count / sum(group.count for group in classes), 1 / len(classes)
    balanced = np.mean([group.accuracy for group in classes])
    errors = np.linalg.norm([np.ptp(group.interval) / 2 for group in classes]) / len(classes)
    beats_it = run.test.mean_accuracy > share + MATTERS_FROM and balanced - errors > chance
    if len(classes) > 1 and not beats_it and balanced - errors < chance + USEFUL_SHARE * (1 - chance):
        yield (
            f"{run.method} is no clear improvement on always answering {largest.name!r}: it gets "
            f"{run.test.mean_accuracy:.1%} of test right, and that answer gets {share:.1%}."
        )


def _far_below_val(run: Result, classes: Sequence[GroupScore], on_val: Sequence[GroupScore]) -> Iterator[str]:
    """Compare group with group where both splits have them, so that another mix of the groups is no gap."""
    val = {group.name: group for group in on_val}
    large = [group for group in run.test.groups if group.name not in run.test.small_groups]
    groups = large if all(group.name in val for group in large) else classes
    if not (pairs := [(val[group.name], group) for group in groups if group.name in val]):
        return
    weights = np.array([group.count for _, group in pairs]) / sum(group.count for _, group in pairs)
    before, after = weights @ [[group.accuracy for group in pair] for pair in pairs]
    error = np.linalg.norm(
        weights[:, None] * [[np.ptp(group.interval) / 2 for group in pair] for pair in pairs]
    )
    if before - after > max(FAR_BELOW, error):
        yield (
            f"Test is far below val: {run.method} has {after:.1%} on test and {before:.1%} on val, at the same class "
            "shares. So val does not stand for test, and a verdict from val may not hold."
        )
