"""What the validation rows say: which head to use, and how sure that is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from embedkit.core.groups import by_class
from embedkit.core.head import Head, softmax, stacked_logits
from embedkit.core.metrics import Scores
from embedkit.core.objective import Objective
from embedkit.core.sampling import stream
from embedkit.core.splits import Partition, with_every_class_in_pool
from embedkit.core.task import Features, Method, make_task
from embedkit.selection.bootstrap import Change, beats_guessing, best_gain

FOLDS = 3
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Recommendation:
    method: str  # the best on val: the challenger if it is ahead and beats guessing, or else the current head
    seed: int  # that method's first; no score chooses it
    reliable: bool  # whether the whole interval of the gain in worst-group accuracy lies above zero
    current: str  # the method that stands for the head in use
    challenger: str  # the best of the others
    worst_group_accuracy: Change
    mean_accuracy: Change
    train_weighted_accuracy: Change | None
    calibration_error: Change
    rows: int  # the labelled val rows behind these figures
    grouped_by: tuple[str, ...]  # their attributes; none means that the groups are the classes
    candidates: Mapping[str, float]  # each method's worst-group accuracy on them, out of fold
    guessing: tuple[str, ...] = ()  # the methods that those rows cannot tell from guessing

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Recommendation":
        changes = {
            name: Change(value["before"], value["after"], value["interval"] and tuple(value["interval"]))
            for name, value in values.items()
            if name.endswith(("_accuracy", "_error")) and value
        }
        names = {name: tuple(values.get(name, ())) for name in ("grouped_by", "guessing")}
        return cls(**{**values, **changes, **names})


@dataclass(frozen=True, eq=False)
class Predictions:
    correct: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class

    @classmethod
    def of(cls, head: Head, features: Features, rows: np.ndarray) -> "Predictions":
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
) -> Predictions:
    head = method.run(make_task(method, features, partition, seed, device, choose_by)).head
    return Predictions.of(head, features, rows)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The held-out rows on which the methods are compared, and their folds."""

    features: Features
    partition: Partition
    rows: np.ndarray

    @classmethod
    def of(
        cls, features: Features, partition: Partition, excluded: np.ndarray | None = None
    ) -> "CrossValidation":
        """On the labelled held-out rows, less the `excluded` ones."""
        rows = np.setdiff1d(partition.held_out, [] if excluded is None else excluded)
        return cls(features, partition, rows[features.rows.labels.known[rows]])

    @cached_property
    def objective(self) -> Objective:
        return Objective.for_choosing(self.features.rows.take(self.rows))

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """Positions in `rows`. Whole clusters are dealt so that each fold has its share of each group and role."""
        clusters = self.features.rows.clusters_of(self.rows)
        first, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)[1:]
        shuffled, pooled = stream(0, "folds").permutation(len(first)), np.isin(self.rows, self.partition.pool)
        order = np.lexsort((shuffled, pooled[first], self.objective.groups.cells()[first]))
        fold_of = (np.argsort(order) % FOLDS)[cluster_of]
        return [np.flatnonzero(fold_of == fold) for fold in range(min(FOLDS, len(first)))]

    def without(self, fold: np.ndarray) -> Partition:
        """The partition with a fold's clusters among the test rows, which hides their labels."""
        whole, known = self.partition, self.features.rows
        hidden = whole.held_out[known.related(whole.held_out, self.rows[fold])]
        pool, tune = np.setdiff1d(whole.pool, hidden), np.setdiff1d(whole.tune, hidden)
        rest = replace(whole, pool=pool, tune=tune, test=np.union1d(whole.test, hidden))
        return with_every_class_in_pool(rest, known) if self.features.roles is None else rest

    def joined(self, by_fold: Sequence[Predictions]) -> Predictions:
        order = np.argsort(np.concatenate(self.folds))
        return Predictions(
            np.concatenate([part.correct for part in by_fold])[order],
            np.concatenate([part.confidence for part in by_fold], dtype=np.float64)[order],
        )

    def score(self, predictions: Predictions) -> Scores:
        return self.objective.score(predictions.correct, self.features.rows.take(self.partition.erm))

    def recommend(
        self,
        predictions: Mapping[str, Predictions],
        current: str,
        seeds: Mapping[str, int],
        preferred: Collection[str] = (),
    ) -> Recommendation:
        """Set the best of the other methods against `current`. `seeds` has the seed of each method's head."""
        names, groups = [current, *(name for name in predictions if name != current)], self.objective.groups
        correct = np.array([predictions[name].correct for name in names])
        informed = beats_guessing(correct, groups)
        winner, gain = best_gain(
            correct, groups, stream(0, "gain"), np.isin(names, list(preferred)), informed
        )
        everyone = by_class(np.zeros(len(self.rows), int), ("all",), groups.clusters)
        challenger, ahead = names[winner], bool(informed[winner] and gain.difference > 0)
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
            best_gain(correct[[0, winner]], everyone, stream(0, "mean"))[1],
            None if was is None or now is None else Change(was, now),
            Change(predictions[current].calibration_error, predictions[challenger].calibration_error),
            len(self.rows),
            self.objective.grouped_by,
            {name: scores[name].worst_group_accuracy for name in names},
            tuple(name for name, sure in zip(names, informed, strict=True) if not sure),
        )
