"""Running a method, and scoring the one head that it chose."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from embedkit.core.groups import groups_of
from embedkit.core.head import Head, Matrix, stacked_predictions
from embedkit.core.metrics import Scores, score
from embedkit.core.partition import Partition
from embedkit.core.rows import Rows
from embedkit.core.task import Fit, Labels, Method, Task, Unsuited


@dataclass(frozen=True, eq=False)
class Features:
    """All that the methods work on: a cache, or arrays in memory."""

    values: Matrix
    rows: Rows
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] = field(default_factory=dict)
    roles: np.ndarray | None = None  # the partition fixed by training, as `Partition.roles` gives it


@dataclass(frozen=True)
class Picked:
    """The rows that a selective method fitted on. Their groups are looked up afterwards, for the record."""

    ids: tuple[str, ...]
    groups: Mapping[str, int]
    accuracy: float


@dataclass(frozen=True, eq=False)
class Result:
    method: str
    seed: int
    settings: Mapping[str, Any]
    labels_used: Mapping[str, int]
    test: Scores
    head: Head
    picked: Picked | None = None
    inferred: tuple[str, ...] | None = None  # ids of the rows that the method took for a minority
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """All but the head, as plain values."""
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


def make_task(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str = "cpu",
    choose_by: str = "auto",
) -> Task:
    labels = Labels(features.rows, partition, method.reads)
    return Task(
        features.values, partition, labels, seed, features.head, features.early_logits, device, choose_by
    )


def run_method(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str = "cpu",
    choose_by: str = "auto",
) -> Result:
    task = make_task(method, features, partition, seed, device, choose_by)
    try:
        fit = method.run(task)
    except Unsuited as error:
        raise Unsuited(f"{method.name} cannot run: {error}") from None
    inferred = None if fit.inferred is None else tuple(features.rows.ids[fit.inferred])
    test = evaluate(fit.head, features, partition.test, partition.erm)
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


def correct(head: Head, features: Features, rows: np.ndarray) -> np.ndarray:
    return stacked_predictions([head], features.values, rows)[0] == features.rows.labels.codes[rows]


def evaluate(head: Head, features: Features, rows: np.ndarray, train: np.ndarray) -> Scores:
    """Score the labelled ones of `rows`: by group, or by class if none of them has an attribute."""
    known = features.rows
    rows = rows[known.labels.known[rows]]
    groups = groups_of(known, by_attribute=bool(known.has_attribute[rows].any()))
    return score(correct(head, features, rows), groups.take(rows), groups.take(train).counts())


def _picked(fit: Fit, features: Features) -> Picked | None:
    if fit.picked is None:
        return None
    groups = groups_of(features.rows.take(fit.picked))
    counts = dict(zip(groups.names, groups.counts().tolist(), strict=True))
    accuracy = float(correct(fit.head, features, fit.picked).mean())
    return Picked(tuple(features.rows.ids[fit.picked]), counts, accuracy)
