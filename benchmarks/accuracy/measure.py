"""Running every method on a task, with the attribute labels that its column allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import embedkit
from benchmarks.accuracy.sources import Folders, build, task_features
from benchmarks.accuracy.tasks import AccuracyTask
from embedkit.catalog.methods import METHODS
from embedkit.core.features import Features, partition_of
from embedkit.core.sampling import stream
from embedkit.core.task import NotApplicable
from embedkit.selection.evaluation import run_method
from embedkit.store.cache import Cache, Description, write_cache

SEEDS = (1, 2, 3, 4, 5)
FEW = 50

# task → column → a (worst-group accuracy, mean accuracy) for each seed; none where the method cannot run
Scores = dict[str, dict[str, list[tuple[float, float]]]]


@dataclass(frozen=True)
class Column:
    method: str
    labels: str = "val"  # which rows have attribute labels: all, val, few (of val) or none

    @property
    def name(self) -> str:
        return self.method if self.labels == "val" else f"{self.method} ({self.labels})"


_USUAL_LABELS = {"subg": "all", "xrm": "none", "adapt": "none"}
SHIPPED = "shipped"  # the head that a default `probe` recommends
COLUMNS = (
    *(Column(SHIPPED, labels) for labels in ("none", "few", "val")),
    *(Column("auto", labels) for labels in ("val", "all", "few", "none")),
    *(Column(name, _USUAL_LABELS.get(name, "val")) for name in METHODS if name != "auto"),
    *(
        Column(name, "none")
        for name in ("linear", "retrain", "class-balanced", "self", "self-dropout", "afr", "jtt")
    ),
)


def with_labels(features: Features, labels: str, seed: int) -> Features:
    rows = features.rows
    val = stream(seed, "few labels").permutation(rows.in_split("val"))
    hidden = np.concatenate([rows.in_split("train"), val[{"few": FEW, "none": 0}.get(labels, len(val)) :]])
    return features if labels == "all" else replace(features, rows=rows.hide_attributes(hidden))


@contextmanager
def cached(features: Features) -> Iterator[Cache]:
    """The features as a temporary cache, for the verbs."""
    provenance, rows = {"backbone": "benchmark"}, np.arange(len(features.rows))
    known = replace(features.rows, clusters=features.rows.clusters_of(rows))
    about = Description(
        known,
        features.values.shape[1],
        provenance,
        None,
        features.head,
        features.early_logits,
        features.roles,
    )
    with TemporaryDirectory() as folder:
        yield write_cache(Path(folder, "task.h5"), about, iter([(rows, features.values[rows])]))


def measure(
    task: AccuracyTask, columns: Sequence[Column], folders: Folders
) -> dict[str, list[tuple[float, float]]]:
    source = build(task.source, folders)
    draws = {seed: task_features(*source, task.cut, seed) for seed in SEEDS}
    return {column.name: list(_scores(column, draws)) for column in columns}


def _scores(column: Column, draws: dict[int, Features]) -> Iterator[tuple[float, float]]:
    for seed, drawn in draws.items():
        features = with_labels(drawn, column.labels, seed)
        if column.method == SHIPPED:
            with cached(features) as cache:
                test = embedkit.probe(cache, seeds=[seed]).shipped.test
        else:
            try:
                test = run_method(METHODS[column.method], features, partition_of(features, seed), seed).test
            except NotApplicable:
                return
        yield test.worst_group_accuracy, test.mean_accuracy
