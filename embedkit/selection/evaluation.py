"""Running a method, and scoring a head on the test rows, with checks for what the groups alone could hide."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from embedkit.core.features import Features
from embedkit.core.groups import by_class, groups_of
from embedkit.core.head import Head, stacked_predictions
from embedkit.core.intervals import wilson_interval
from embedkit.core.method import Method, make_task
from embedkit.core.metrics import GroupScore, Scores, group_scores
from embedkit.core.objective import Objective
from embedkit.core.rows import Rows
from embedkit.core.splits import Partition
from embedkit.core.task import Fit, NotApplicable

# A class's rows without an attribute are checked if there are this many, or as many as in the smallest group.
FEWEST_UNGROUPED = 10


@dataclass(frozen=True)
class Picked:
    """The rows that a selective method fitted on.

    Attributes:
        ids: Their ids.
        groups: How many are in each group. This is looked up after the fit, for the results only.
        accuracy: The new head's accuracy on them.
    """

    ids: tuple[str, ...]
    groups: Mapping[str, int]
    accuracy: float


@dataclass(frozen=True, eq=False)
class Result:
    """One method's head for one seed, with its test scores.

    Attributes:
        method: The method's name.
        seed: The seed of this fit.
        settings: The settings that the method used or chose.
        labels_used: How many class labels and how many attribute labels it read.
        test: The scores on the test rows.
        head: The head, which acts on raw features.
        picked: The rows that a selective method fitted on.
        inferred: The ids of the rows that the method inferred to be a minority.
        notes: What the user should be told about this fit.
    """

    method: str
    seed: int
    settings: Mapping[str, Any]
    labels_used: Mapping[str, int]
    test: Scores
    head: Head
    picked: Picked | None = None
    inferred: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the head, as values that JSON can hold."""
        return {
            "method": self.method,
            "seed": self.seed,
            "settings": dict(self.settings),
            "labels_used": dict(self.labels_used),
            "test": asdict(self.test),
            "picked": asdict(self.picked) if self.picked else None,
            "inferred": self.inferred,
            "notes": self.notes,
        }


def run_method(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str = "cpu",
    choose_by: str = "auto",
) -> Result:
    """Fit a method, and score its head on the test rows.

    Args:
        method: The method to fit.
        features: The features and labels of all rows.
        partition: The role of each row.
        seed: For the method's random streams.
        device: Where minibatch methods run.
        choose_by: The criterion by which the method chooses among its candidates.

    Returns:
        The head, its scores, and a record of the fit.

    Raises:
        NotApplicable: If the cache lacks what the method needs. The message names the method.
    """
    task = make_task(method, features, partition, seed, device, choose_by)
    try:
        fit = method.run(task)
    except NotApplicable as error:
        raise NotApplicable(f"{method.name} cannot run: {error}") from None
    inferred = None if fit.inferred is None else tuple(features.rows.ids[fit.inferred])
    test = scores_on_test(fit.head, features, partition)
    notes = tuple(dict.fromkeys(task.notes))
    return Result(
        method.name,
        seed,
        fit.settings,
        task.labels.used(),
        test,
        fit.head,
        _picked(fit, features),
        inferred,
        notes,
    )


def scores_on_test(head: Head, features: Features, partition: Partition) -> Scores:
    """Score a head on the test rows.

    Args:
        head: The head to score.
        features: The features and labels of all rows.
        partition: The roles that the rows had in fitting it.
    """
    return evaluate(head, features, partition.test, partition.erm, fitted_rows(features, partition))


def fitted_rows(features: Features, partition: Partition) -> np.ndarray:
    """The numbers of the rows that the backbone or any head may have learnt from.

    Args:
        features: Says which rows have labels.
        partition: The role of each row.
    """
    held_out = partition.held_out
    return np.union1d(partition.erm, held_out[features.rows.labels.known[held_out]])


def scored_rows(known: Rows, rows: np.ndarray) -> np.ndarray:
    """Those of some rows that have a class, and that are in the target if enough are.

    Args:
        known: The whole data set.
        rows: Row numbers.
    """
    return known.on_target(rows[known.labels.known[rows]])


def correct(head: Head, features: Features, rows: np.ndarray) -> np.ndarray:
    """Whether a head predicts the class of each row.

    Args:
        head: The head that predicts.
        features: The features and labels of all rows.
        rows: The row numbers to predict.
    """
    return stacked_predictions([head], features.values, rows)[0] == features.rows.labels.codes[rows]


def evaluate(
    head: Head, features: Features, rows: np.ndarray, train: np.ndarray, fitted: np.ndarray | None = None
) -> Scores:
    """Score a head by group, with checks on rows that lack an attribute, are unreadable, or are copies.

    Args:
        head: The head to score.
        features: The features and labels of all rows.
        rows: The row numbers to score, of which `scored_rows` are taken.
        train: The rows whose group shares give the train-weighted accuracy.
        fitted: The rows that the head or its backbone may have seen. None skips the check for copies.
    """
    known = features.rows
    rows = scored_rows(known, rows)
    objective, predictions = (
        Objective.for_reporting(known.take(rows), features.goal),
        features.predictions(head, rows),
    )
    scores, hits = objective.score(predictions, known.take(train)), predictions.correct
    checks = _without_attribute(objective, hits, scores)
    checks += tuple(
        _with_unreadable(g, lost) for g in scores.groups if (lost := features.unreadable.get(g.name))
    )
    missing = scores.missing_groups
    if objective.on_target:
        # A group that deployment does not have is not missing.
        assert known.target is not None
        groups = groups_of(known.take(known.target))
        missing = tuple(
            name
            for name, count in zip(groups.names, groups.counts(), strict=True)
            if count and name in missing
        )
    elif known.has_attribute.any():
        # Test may lack groups that the other rows show, or every attribute.
        scored = {group.name for group in scores.groups}
        missing = tuple(dict.fromkeys([*missing, *(n for n in groups_of(known).names if n not in scored)]))
    if fitted is not None and (copies := known.related(rows, fitted)).any():
        checks += _without_copies(objective, hits, copies)
    inferred = group_scores(hits, groups_of(objective.rows.by_inferred())) if known.inferred else ()
    return replace(scores, missing_groups=missing, checks=checks, inferred_groups=inferred)


def _without_attribute(objective: Objective, hits: np.ndarray, scores: Scores) -> tuple[GroupScore, ...]:
    """Score each class's rows that lack an attribute, if there are enough of them to contain a failing group."""
    rows = objective.rows
    if not objective.grouped_by:
        return ()
    lacking = [~rows.has_attribute]
    lacking += [~rows.attributes[n].known for n in objective.grouped_by if len(rows.attributes[n].names) > 1]
    ungrouped, names = np.any(lacking, axis=0), tuple(f"{name}, without attribute" for name in rows.classes)
    found = group_scores(hits[ungrouped], by_class(rows.labels.codes, names, rows.clusters).take(ungrouped))
    fewest = min(FEWEST_UNGROUPED, *(group.count for group in scores.groups))
    return tuple(group for group in found if group.count >= fewest)


def _with_unreadable(group: GroupScore, lost: int) -> GroupScore:
    """A group's score with its `lost` unreadable rows counted as wrong."""
    count, hits = group.count + lost, round(group.accuracy * group.count)
    name = f"{group.name}, with unreadable rows as wrong"
    return GroupScore(name, count, hits / count, wilson_interval(hits, count))


def _without_copies(objective: Objective, hits: np.ndarray, copies: np.ndarray) -> tuple[GroupScore, ...]:
    """The groups that hold copies, scored on their other rows. One with no other row has a count of zero."""
    groups = objective.groups
    clean = {group.name: group for group in group_scores(hits[~copies], groups.take(~copies))}
    return tuple(
        replace(clean.get(name, GroupScore(name, 0, 0.0, (0.0, 1.0))), name=f"{name}, without copies")
        for name, count in zip(groups.names, groups.total(copies), strict=True)
        if count
    )


def _picked(fit: Fit, features: Features) -> Picked | None:
    if fit.picked is None:
        return None
    groups = groups_of(features.rows.take(fit.picked))
    counts = dict(zip(groups.names, groups.counts().tolist(), strict=True))
    accuracy = float(correct(fit.head, features, fit.picked).mean())
    return Picked(tuple(features.rows.ids[fit.picked]), counts, accuracy)
