"""The labelled rows of train and val on their principal axes, which `auto` and the search for shortcuts work on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from embedkit.core.rows import MISSING
from embedkit.core.sampling import capped, rank_within
from embedkit.core.task import Task
from embedkit.solvers.ridge import RANK, Components, Ridge

MOST_ROWS = 16_384  # of train, and again of val
MOST_CLUSTER_ROWS = 512  # leaving a cluster out costs the cube of its size
PENALTY = 3.0  # of the ridge fits that predict attributes
FEWEST_TRAIN_ROWS = 30  # of a class, to measure shares on


@dataclass(frozen=True, eq=False)
class Sample:
    """A bounded sample of labelled rows.

    Attributes:
        rows: Their row numbers, sorted.
        labels: Their classes.
        classes: The number of classes in the data set.
        in_train: A mask of those that are in train.
        components: Their features, on their principal axes.
    """

    rows: np.ndarray
    labels: np.ndarray
    classes: int
    in_train: np.ndarray
    components: Components

    @classmethod
    def of(cls, task: Task) -> "Sample":
        """Take the labelled rows of train and val. If there are too many, the largest groups are subsampled.

        Args:
            task: It must allow the class and attribute labels of train and val to be read.

        Raises:
            NotApplicable: If there is no labelled row.
        """
        task.labelled(np.union1d(task.partition.erm, task.partition.held_out), "train or val")
        parts: list[np.ndarray] = []
        for part in map(task.labels.with_class, (task.partition.erm, task.partition.held_out)):
            part = part[rank_within(task.labels.clusters(part), task.random("clusters")) < MOST_CLUSTER_ROWS]
            cells = task.labels.groups(part).cells()
            strata = np.where(cells == MISSING, task.labels.classes(part), task.classes + cells)
            parts.append(part[capped(strata, task.random("rows", len(parts)), MOST_ROWS)])
        rows = np.union1d(*parts)
        components = Components.of(np.asarray(task.features[rows], np.float32), max(RANK, 2 * task.classes))
        components = replace(components, clusters=task.labels.clusters(rows))
        return cls(rows, task.labels.classes(rows), task.classes, np.isin(rows, parts[0]), components)

    def without(self, hidden: np.ndarray) -> "Sample":
        """The sample without some rows, on the principal axes of the others.

        Args:
            hidden: Row numbers.
        """
        kept = ~np.isin(self.rows, hidden)
        return Sample(
            self.rows[kept], self.labels[kept], self.classes, self.in_train[kept], self.components.take(kept)
        )

    @cached_property
    def ridge(self) -> Ridge:
        """Predicts classes and attributes out of fold."""
        return self.components.ridge(PENALTY)

    @cached_property
    def typical(self) -> np.ndarray:
        """A mask of the rows that show what is rare: train, since val may be balanced, or all of a small class."""
        return self.in_train | (np.bincount(self.labels, self.in_train) < FEWEST_TRAIN_ROWS)[self.labels]
