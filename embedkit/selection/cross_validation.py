"""Cross-validating methods on the val rows, and recommending one from their out-of-fold predictions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from embedkit.core.groups import by_class
from embedkit.core.head import Head, softmax, stacked_logits
from embedkit.core.metrics import Scores
from embedkit.core.objective import Objective, has_labelled_groups
from embedkit.core.rows import Categorical
from embedkit.core.sampling import stream
from embedkit.core.splits import Partition, with_every_class_in_pool
from embedkit.core.task import Features, Method, make_task
from embedkit.selection.bootstrap import Change, beats_guessing, best_alternative, level_with_current

FOLDS = 3
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Recommendation:
    """Which method's head to use, with the out-of-fold evidence.

    Attributes:
        method: The challenger if it is ahead and beats guessing; otherwise `current`. Where no minority is known,
            the challenger's gain must also be reliable. On inferred groups, a preferred method also wins a near tie.
        seed: That method's first seed. It is not chosen by any score.
        reliable: Whether `method` is the challenger, and the whole interval of its gain lies above zero.
        current: The method that represents the head in use.
        challenger: The best of the other methods.
        worst_group_accuracy: The change from `current` to `challenger`, with an interval.
        mean_accuracy: The same for accuracy over all rows.
        train_weighted_accuracy: The same with groups weighted as in train; None if those weights are unknown.
        calibration_error: The same for the expected calibration error.
        rows: The number of labelled val rows behind these figures.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        candidates: Each method's out-of-fold worst-group accuracy.
        guessing: The methods that are not significantly better than chance on those rows.
        inferred: Whether the attributes of `grouped_by` were inferred, and not labelled.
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

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Recommendation":
        """Rebuild a recommendation from its JSON form.

        Args:
            values: The fields by name, as `dataclasses.asdict` gives them.
        """
        changes = {
            name: Change(value["before"], value["after"], value["interval"] and tuple(value["interval"]))
            for name, value in values.items()
            if name.endswith(("_accuracy", "_error")) and value
        }
        names = {name: tuple(values.get(name, ())) for name in ("grouped_by", "guessing")}
        return cls(**{**values, **changes, **names})


@dataclass(frozen=True, eq=False)
class Predictions:
    """The outcome of a head's predictions on some rows.

    Attributes:
        correct: Whether each row is predicted correctly.
        confidence: Each row's probability of the predicted class.
    """

    correct: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, head: Head, features: Features, rows: np.ndarray) -> "Predictions":
        """Predict some rows, and compare the predictions with their labels.

        Args:
            head: The head that predicts.
            features: The features and labels of all rows.
            rows: The numbers of labelled rows.
        """
        logits = stacked_logits([head], features.values, rows)[0]
        return cls(logits.argmax(axis=1) == features.rows.labels.codes[rows], softmax(logits).max(axis=1))

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: how far confidence lies from accuracy, over bins of confidence."""
        bins = np.minimum(self.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        return float(np.abs(np.bincount(bins, self.confidence - self.correct)).sum() / len(bins))


def predict_fold(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str,
    choose_by: str,
    rows: np.ndarray,
    inferred: Mapping[str, Categorical],
) -> Predictions:
    """Fit a method without one fold, and predict that fold.

    Args:
        method: The method to fit.
        features: The features and labels of all rows.
        partition: A partition that hides the fold, from `CrossValidation.without`.
        seed: For the method's random streams.
        device: Where minibatch methods run.
        choose_by: The criterion by which the method chooses among its candidates.
        rows: The fold's row numbers.
        inferred: The attributes to tune by, which were inferred without the fold.
    """
    features = replace(features, rows=replace(features.rows, inferred=inferred))
    head = method.run(make_task(method, features, partition, seed, device, choose_by)).head
    return Predictions.of(head, features, rows)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The held-out rows on which the methods are compared, and their folds.

    Attributes:
        features: The features and labels of all rows.
        partition: The partition before any fold is hidden.
        rows: The numbers of the rows that are predicted and scored.
    """

    features: Features
    partition: Partition
    rows: np.ndarray

    @classmethod
    def of(
        cls, features: Features, partition: Partition, excluded: np.ndarray | None = None
    ) -> "CrossValidation":
        """Set up cross-validation on the labelled held-out rows.

        Args:
            features: The features and labels of all rows.
            partition: Says which rows are held out.
            excluded: Row numbers that may be fitted on but are not scored.
        """
        rows = np.setdiff1d(partition.held_out, [] if excluded is None else excluded)
        return cls(features, partition, rows[features.rows.labels.known[rows]])

    @cached_property
    def objective(self) -> Objective:
        """The groups in which `rows` are scored."""
        return Objective.for_choosing(self.features.rows.take(self.rows))

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """Each fold's positions in `rows`. Folds are stratified by group and role, and keep clusters whole."""
        clusters = self.features.rows.clusters_of(self.rows)
        first, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)[1:]
        shuffled, pooled = stream(0, "folds").permutation(len(first)), np.isin(self.rows, self.partition.pool)
        order = np.lexsort((shuffled, pooled[first], self.objective.groups.cells()[first]))
        fold_of = (np.argsort(order) % FOLDS)[cluster_of]
        return [np.flatnonzero(fold_of == fold) for fold in range(min(FOLDS, len(first)))]

    def without(self, fold: np.ndarray) -> Partition:
        """The partition with a fold's clusters moved to test, which hides their labels from methods.

        Args:
            fold: One of `folds`.
        """
        whole, known = self.partition, self.features.rows
        hidden = whole.held_out[known.related(whole.held_out, self.rows[fold])]
        pool, tune = np.setdiff1d(whole.pool, hidden), np.setdiff1d(whole.tune, hidden)
        rest = replace(whole, pool=pool, tune=tune, test=np.union1d(whole.test, hidden))
        return with_every_class_in_pool(rest, known) if self.features.roles is None else rest

    def joined(self, by_fold: Sequence[Predictions]) -> Predictions:
        """Combine the folds' predictions, in the order of `rows`.

        Args:
            by_fold: The predictions for each of `folds`.
        """
        order = np.argsort(np.concatenate(self.folds))
        return Predictions(
            np.concatenate([part.correct for part in by_fold])[order],
            np.concatenate([part.confidence for part in by_fold], dtype=np.float64)[order],
        )

    def score(self, predictions: Predictions) -> Scores:
        """Score out-of-fold predictions by group.

        Args:
            predictions: In the order of `rows`.
        """
        return self.objective.score(predictions.correct, self.features.rows.take(self.partition.erm))

    def recommend(
        self,
        predictions: Mapping[str, Predictions],
        current: str,
        seeds: Mapping[str, int],
        preferred: Collection[str] = (),
    ) -> Recommendation:
        """Compare the best of the other methods with the current one, and recommend one of the two.

        Args:
            predictions: Each method's out-of-fold predictions, by name.
            current: The name of the method that represents the head in use.
            seeds: The seed of each method's head.
            preferred: The methods that win a near tie.
        """
        names, groups = [current, *(name for name in predictions if name != current)], self.objective.groups
        correct = np.array([predictions[name].correct for name in names])
        above_chance, favoured = beats_guessing(correct, groups), np.isin(names, list(preferred))
        winner, gain = best_alternative(correct, groups, stream(0, "gain"), favoured, above_chance)
        # With no minority to repair, a lead in the worst class is mostly noise, and it would cost mean accuracy.
        has_groups = self.objective.inferred or has_labelled_groups(self.objective.rows)
        ahead = bool(above_chance[winner]) and (gain.difference > 0 if has_groups else gain.reliable)
        if not (ahead or has_groups) and self.objective.grouped_by:
            # A few labels make small groups, whose noise must not hide a gain that the classes show.
            unlabelled = replace(self.features, rows=replace(self.features.rows, attributes={}))
            by_classes = replace(self, features=unlabelled).recommend(predictions, current, seeds, preferred)
            if by_classes.reliable:
                return by_classes
        # Val seldom has a row that goes against several shortcuts at once, where the current head fails most.
        level = favoured & above_chance & level_with_current(correct, groups)
        if self.objective.inferred and not ahead and level[1:].any():
            (winner, gain), ahead = best_alternative(correct, groups, stream(0, "gain"), eligible=level), True
        one_group, challenger = (
            by_class(np.zeros(len(self.rows), int), ("all",), groups.clusters),
            names[winner],
        )
        method = challenger if ahead else current
        scores = {name: self.score(predictions[name]) for name in names}
        was, now = scores[current].train_weighted_accuracy, scores[challenger].train_weighted_accuracy
        return Recommendation(
            method,
            seeds[method],
            ahead and gain.reliable,
            current,
            challenger,
            gain,
            best_alternative(correct[[0, winner]], one_group, stream(0, "mean"))[1],
            None if was is None or now is None else Change(was, now),
            Change(predictions[current].calibration_error, predictions[challenger].calibration_error),
            len(self.rows),
            self.objective.grouped_by,
            {name: scores[name].worst_group_accuracy for name in names},
            tuple(name for name, above in zip(names, above_chance, strict=True) if not above),
            self.objective.inferred,
        )
