"""Choosing a method from validation rows, each predicted by a fit that never saw its labels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.gain import best_gain
from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.head import softmax, stacked_logits
from embedkit.core.metrics import Scores, score
from embedkit.core.partition import Partition
from embedkit.core.recommendation import Change, Recommendation
from embedkit.core.result import Features, make_task
from embedkit.core.streams import stream
from embedkit.core.task import Method

FOLDS = 3
CALIBRATION_BINS = 10


@dataclass(frozen=True, eq=False)
class Predictions:
    correct: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class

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
    logits = stacked_logits([head], features.values, rows)[0]
    return Predictions(logits.argmax(axis=1) == features.rows.labels.codes[rows], softmax(logits).max(axis=1))


@dataclass(frozen=True, eq=False)
class Jury:
    """The held-out rows that judge the methods."""

    features: Features
    partition: Partition
    rows: np.ndarray
    groups: Groups  # of those rows
    grouped_by: tuple[str, ...]
    train_counts: np.ndarray

    @classmethod
    def of(cls, features: Features, partition: Partition, unfit: np.ndarray | None = None) -> "Jury":
        """The labelled held-out rows, less the `unfit` ones; only those with an attribute, if some have one."""
        known = features.rows
        rows = np.setdiff1d(partition.held_out, [] if unfit is None else unfit)
        rows = rows[known.labels.known[rows]]
        grouped_by = tuple(name for name, column in known.attributes.items() if column.known[rows].any())
        rows = rows[known.has_attribute[rows]] if grouped_by else rows
        groups = groups_of(known, by_attribute=bool(grouped_by))
        return cls(
            features, partition, rows, groups.take(rows), grouped_by, groups.take(partition.erm).counts()
        )

    def folds(self) -> list[np.ndarray]:
        """Positions in `rows`, dealt so that each fold has its share of each group and role."""
        shuffled = stream(0, "folds").permutation(len(self.rows))
        order = np.lexsort((shuffled, np.isin(self.rows, self.partition.pool), self.groups.cells()))
        return [order[fold::FOLDS] for fold in range(min(FOLDS, len(order)))]

    def trials(self) -> list[tuple[Partition, np.ndarray]]:
        """For each fold, a partition that has it among the test rows, so that its labels are hidden; and its rows."""
        whole = self.partition
        return [
            (
                replace(
                    whole,
                    pool=np.setdiff1d(whole.pool, rows),
                    tune=np.setdiff1d(whole.tune, rows),
                    test=np.union1d(whole.test, rows),
                ),
                rows,
            )
            for rows in (self.rows[fold] for fold in self.folds())
        ]

    def joined(self, by_fold: Sequence[Predictions]) -> Predictions:
        order = np.argsort(np.concatenate(self.folds()))
        return Predictions(
            np.concatenate([part.correct for part in by_fold])[order],
            np.concatenate([part.confidence for part in by_fold], dtype=np.float64)[order],
        )

    def score(self, predictions: Predictions) -> Scores:
        return score(predictions.correct, self.groups, self.train_counts)

    def recommend(
        self,
        heard: Mapping[str, Predictions],
        current: str,
        seeds: Mapping[str, int],
        preferred: Collection[str] = (),
    ) -> Recommendation:
        """Set the best of the others against `current`. Only a method with an entry in `seeds` is recommended."""
        names = [current, *(name for name in heard if name != current)]
        correct = np.array([heard[name].correct for name in names])
        winner, gain = best_gain(correct, self.groups, stream(0, "gain"), np.isin(names, list(preferred)))
        everyone = by_class(np.zeros(len(self.rows), int), ("all",))
        challenger = names[winner]
        method = current if gain.difference <= 0 and current in seeds else challenger
        before, after = heard[current], heard[challenger]
        was, now = self.score(before).train_weighted_accuracy, self.score(after).train_weighted_accuracy
        return Recommendation(
            method,
            seeds[method],
            gain.reliable,
            current,
            challenger,
            gain,
            best_gain(correct[[0, winner]], everyone, stream(0, "mean"))[1],
            None if was is None or now is None or not self.grouped_by else Change(was, now),
            Change(before.calibration_error, after.calibration_error),
            len(self.rows),
            self.grouped_by,
            {name: self.score(heard[name]).worst_group_accuracy for name in names},
        )
