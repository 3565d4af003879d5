"""Logit adjustment (Menon et al. 2021)."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head
from embedkit.core.task import Fit, Task
from embedkit.errors import require_positive
from embedkit.methods.retrain import erm_head


@dataclass(frozen=True)
class LogitAdjust:
    """Logit adjustment (Menon et al. 2021).

    Attributes:
        taus: The multiples of the log prior to try. A model trained with balanced classes needs 0.
    """

    taus: tuple[float, ...] = (1.0, 0.5, 0.0)

    def __post_init__(self) -> None:
        require_positive("The number of taus", len(self.taus))

    def __call__(self, task: Task) -> Fit:
        """Subtract a multiple of the log of train's class shares from the ERM head's bias.

        Args:
            task: The features, labels and partition.
        """
        labels = task.labels.classes(task.labelled(task.partition.erm, "train"))
        task.require_every_class(labels, "train")
        head, log_prior = erm_head(task), np.log(np.bincount(labels) / len(labels))
        candidates = [Fit(Head(head.weight, head.bias - tau * log_prior), {"tau": tau}) for tau in self.taus]
        return task.choose(candidates, task.partition.held_out)
