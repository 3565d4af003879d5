"""`Features`: the arrays and rows that fitting and scoring work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from embedkit.config import Goal
from embedkit.core.head import Head, Matrix
from embedkit.core.objective import positive_class
from embedkit.core.predictions import Predictions
from embedkit.core.rows import Rows
from embedkit.core.splits import Partition, make_partition, with_clusters_whole


@dataclass(frozen=True, eq=False)
class Features:
    """Everything that methods and scoring work on, from a cache or from arrays in memory.

    Attributes:
        values: The features, as rows × width.
        rows: Each row's labels, split and cluster.
        head: The model's own head, if it has one.
        early_logits: Each early checkpoint's logits, as rows × classes.
        roles: The partition that training fixed, as `Partition.roles` gives it.
        unreadable: How many test rows were left out as unreadable, by the name of their group or class.
        goal: What heads are judged by. Its target is marked in `rows`.
    """

    values: Matrix
    rows: Rows
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] = field(default_factory=dict)
    roles: np.ndarray | None = None
    unreadable: Mapping[str, int] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)

    def predictions(self, head: Head, rows: np.ndarray) -> Predictions:
        """Predict some rows, and compare the predictions with their labels.

        Args:
            head: The head that predicts.
            rows: The numbers of labelled rows.
        """
        labels, positive = self.rows.labels.codes[rows], positive_class(self.rows, self.goal)
        return Predictions.of(head, self.values, rows, labels, positive)


def partition_of(features: Features, seed: int) -> Partition:
    """The partition that training fixed, or else a random one.

    Args:
        features: The rows to partition.
        seed: Decides the random partition.
    """
    if features.roles is None:
        return make_partition(features.rows, seed)
    return with_clusters_whole(Partition.from_roles(features.roles), features.rows)
