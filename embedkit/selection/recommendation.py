"""Recommending a head from the methods' out-of-fold predictions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import by_class, classes_of, groups_of
from embedkit.core.metrics import accuracies, worst_group_accuracy
from embedkit.core.objective import Objective, has_labelled_groups
from embedkit.core.predictions import Predictions
from embedkit.core.sampling import stream
from embedkit.selection.bootstrap import Change, beats_guessing, best_alternative, level_with_current
from embedkit.selection.cross_validation import CrossValidation


@dataclass(frozen=True)
class Recommendation:
    """Which method's head to use, with the out-of-fold evidence.

    Attributes:
        method: The challenger if it is ahead and beats guessing; otherwise `current`. Where no minority is known,
            the challenger's gain must also be reliable. On inferred or tiny groups, a preferred method also wins a
            near tie. On a target it may be ahead even where no head is shown to beat guessing.
        seed: That method's first seed. It is not chosen by any score.
        reliable: Whether `method` is the challenger, and the whole interval of its gain lies above zero.
        current: The method that represents the head in use.
        challenger: The best of the other methods.
        worst_group_accuracy: The change from `current` to `challenger`, with an interval if it is the metric.
        mean_accuracy: The same for accuracy over all rows.
        train_weighted_accuracy: The same with groups weighted as in train; None if those weights are unknown.
        calibration_error: The same for the expected calibration error.
        rows: The number of labelled val rows behind these figures.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        candidates: Each method's out-of-fold value of the metric.
        guessing: The methods that are not significantly better than chance on those rows.
        inferred: Whether the attributes of `grouped_by` were inferred, and not labelled.
        metric: What the heads were compared by: worst-group, mean, balanced or auroc.
        on_target: Whether those rows are the target's.
        other_metric: The change in the metric, if that is not worst-group accuracy.
        like_train: The change in accuracy on data like train, as far as val can show it.
    """

    method: str
    seed: int
    reliable: bool
    current: str
    challenger: str
    worst_group_accuracy: Change
    mean_accuracy: Change
    train_weighted_accuracy: Change | None
    calibration_error: Change
    rows: int
    grouped_by: tuple[str, ...]
    candidates: Mapping[str, float]
    guessing: tuple[str, ...] = ()
    inferred: bool = False
    metric: str = "worst-group"
    on_target: bool = False
    other_metric: Change | None = None
    like_train: Change | None = None

    @property
    def gain(self) -> Change:
        """The change in the metric from `current` to `challenger`, with an interval."""
        return self.other_metric or self.worst_group_accuracy


def recommend(
    validation: CrossValidation,
    predictions: Mapping[str, Predictions],
    current: str,
    seeds: Mapping[str, int],
    preferred: Collection[str] = (),
) -> Recommendation:
    """Compare the best of the other methods with the current one, and recommend one of the two.

    Args:
        validation: The rows and the objective.
        predictions: Each method's out-of-fold predictions on `validation.rows`, by name.
        current: The name of the method that represents the head in use.
        seeds: The seed of each method's head.
        preferred: The methods that win a near tie.
    """
    names, objective = [current, *(name for name in predictions if name != current)], validation.objective
    judged = [predictions[name].take(validation.judged) for name in names]
    correct, groups = np.array([own.correct for own in judged]), objective.groups
    above_chance = better_than_chance(objective, judged)
    winner, gain, ahead = _winner(objective, judged, np.isin(names, list(preferred)), above_chance)
    if not (ahead or _decides_by_any_lead(objective)) and objective.grouped_by:
        # A few labels make small groups, whose noise must not hide a gain that the classes show.
        features = validation.features
        unlabelled = replace(
            validation, features=replace(features, rows=replace(features.rows, attributes={}))
        )
        if (by_classes := recommend(unlabelled, predictions, current, seeds, preferred)).reliable:
            return by_classes
    challenger, by_worst = names[winner], objective.metric == "worst-group"
    method, pair = challenger if ahead else current, correct[[0, winner]]
    one_group = by_class(np.zeros(len(objective.rows), int), ("all",), groups.clusters)
    mean = gain if objective.metric == "mean" else best_alternative(pair, one_group, stream(0, "mean"))[1]

    def weighted(weights: np.ndarray | None) -> Change | None:
        if weights is None:
            return None
        before, after = (
            np.average(predictions[name].correct, weights=weights) for name in (current, challenger)
        )
        return Change(float(before), float(after))

    return Recommendation(
        method,
        seeds[method],
        ahead and gain.reliable and bool(above_chance[winner]),
        current,
        challenger,
        gain
        if by_worst
        else Change(worst_group_accuracy(pair[0], groups), worst_group_accuracy(pair[1], groups)),
        mean,
        weighted(validation.group_weights),
        Change(judged[0].calibration_error, judged[winner].calibration_error),
        len(objective.rows),
        objective.grouped_by,
        {name: objective.value(own) for name, own in zip(names, judged, strict=True)},
        tuple(name for name, above in zip(names, above_chance, strict=True) if not above),
        objective.inferred,
        objective.metric,
        objective.on_target,
        None if by_worst else gain,
        weighted(validation.like_train),
    )


def better_than_chance(objective: Objective, judged: list[Predictions]) -> np.ndarray:
    """For each head, whether it beats guessing: in its decisions, or with AUROC as the metric in its ranking.

    Args:
        objective: The rows, groups and metric.
        judged: Each head's predictions on those rows.
    """
    credit = np.array([objective.credit(own) for own in judged])
    if objective.metric == "worst-group":
        return beats_guessing(credit, objective.groups)
    rows = objective.rows
    classes = classes_of(rows)
    return beats_guessing(credit, objective.metric_groups if objective.metric == "auroc" else classes)


def _decides_by_any_lead(objective: Objective) -> bool:
    """With no minority to repair, a lead in the worst class is mostly noise, and it would cost mean accuracy."""
    return objective.metric != "worst-group" or objective.inferred or has_labelled_groups(objective.rows)


def _may_hide_a_group(objective: Objective) -> bool:
    """Whether the groups are inferred, or a labelled one has too few rows to count by itself."""
    if objective.inferred or not has_labelled_groups(objective.rows):
        return objective.inferred
    return bool((groups_of(objective.rows).counts() < objective.criteria.fewest_group_rows).any())


def _winner(
    objective: Objective, judged: list[Predictions], preferred: np.ndarray, above_chance: np.ndarray
) -> tuple[int, Change, bool]:
    """The challenger's position, its gain, and whether it replaces the current head."""
    credit, groups = np.array([objective.credit(own) for own in judged]), objective.metric_groups
    winner, gain = best_alternative(
        credit, groups, stream(0, "gain"), preferred, above_chance, objective.metric
    )
    ahead = bool(above_chance[winner]) and (
        gain.difference > 0 if _decides_by_any_lead(objective) else gain.reliable
    )
    if objective.on_target and not above_chance.any():
        # A few labels can fail to show that any head beats guessing. A head that was fitted to the target and leads
        # in balanced accuracy is then still the better bet, though not a reliable one.
        balanced = accuracies(
            np.array([own.correct for own in judged]),
            classes_of(objective.rows),
        ).mean(axis=1)
        if (leading := preferred & (balanced > balanced[0]))[1:].any():
            winner, gain = best_alternative(
                credit, groups, stream(0, "gain"), None, leading, objective.metric
            )
            return winner, gain, gain.difference > 0
    if objective.metric == "worst-group" and not ahead and _may_hide_a_group(objective):
        # Val seldom has a row that goes against several shortcuts at once, where the current head fails most.
        level = preferred & above_chance & level_with_current(credit, groups)
        if level[1:].any():
            return *best_alternative(credit, groups, stream(0, "gain"), eligible=level), True
    return winner, gain, ahead
