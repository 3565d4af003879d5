"""The groups that tune and judge where attribute labels are few or absent."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embedkit.catalog.methods import METHODS
from embedkit.core.features import Features
from embedkit.core.method import make_task
from embedkit.core.rows import Categorical
from embedkit.core.splits import Partition
from embedkit.core.task import Task
from embedkit.core.threads import one_blas_thread
from embedkit.discovery.attributes import attributes_of
from embedkit.discovery.sample import Sample


def search_task(features: Features, partition: Partition) -> Task:
    """A task that may read the labels of train and val, and no others.

    Args:
        features: The features and labels of all rows.
        partition: The role of each row.
    """
    return make_task(METHODS["auto"], features, partition, 1)


@dataclass(frozen=True, eq=False)
class GroupInference:
    """Infers attributes from train and val, or from what a fold leaves of them.

    Attributes:
        features: The features and labels of all rows.
        partition: The partition before any fold is hidden.
    """

    features: Features
    partition: Partition

    @cached_property
    def _sample(self) -> Sample:
        return Sample.of(search_task(self.features, self.partition))

    @one_blas_thread(scipy_too=True)
    def columns(self, partition: Partition) -> Mapping[str, Categorical]:
        """The inferred attributes, or none if no class has a minority.

        Args:
            partition: Its test rows have no part in the search. If they include a fold, only val gets values.
        """
        rows, hidden = self.features.rows, np.setdiff1d(partition.test, self.partition.test)
        sample = self._sample.without(hidden) if len(hidden) else self._sample
        attributes = attributes_of(search_task(self.features, partition), sample)
        unwanted = np.union1d(partition.test, partition.erm) if len(hidden) else hidden
        return (
            attributes.as_columns(self.features.values, rows.hide_labels(unwanted))
            if attributes.skewed_in_train
            else {}
        )
