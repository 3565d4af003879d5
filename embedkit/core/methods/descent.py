"""What the minibatch methods share: their settings, and features brought to a usual scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from embedkit.core.head import Head, Matrix
from embedkit.core.minibatch import fit_minibatch
from embedkit.core.optimizers import Descent
from embedkit.core.scaling import Scaling
from embedkit.core.task import Fit, Task
from embedkit.errors import EmbedkitError, require_positive

# The papers' learning rates were set for ResNet features, which spread about this far from their mean.
USUAL_SPREAD = 18.0
SCALING_ROWS = 1024


def usual_scaling(features: Matrix, rows: np.ndarray) -> Scaling:
    """Centre the features, and give them the usual spread by one common factor."""
    sample = features[rows[:: -(-len(rows) // SCALING_ROWS)]]
    mean = sample.mean(axis=0)
    spread = float(np.linalg.norm(sample - mean)) / len(sample) ** 0.5
    return Scaling(mean, spread / USUAL_SPREAD if spread else 1.0)


@dataclass(frozen=True)
class Descending:
    rates: tuple[float, ...] = (3e-3,)
    decays: tuple[float, ...] = (1e-4,)
    optimizer: str = "sgd"
    momentum: float = 0.0
    schedule: str = "constant"
    batch_size: int = 32
    rescale: bool = True  # False takes the features as they are, as the papers do

    def __post_init__(self) -> None:
        require_positive("rates", *self.rates)
        require_positive("batch_size", self.batch_size)
        if not self.rates or not self.decays or min(*self.decays, self.momentum) < 0:
            raise EmbedkitError(
                "Give at least one rate and one decay; decays and momentum cannot be negative."
            )
        self.descent()

    def descent(self) -> Descent:
        return Descent(tuple(product(self.rates, self.decays)), self.optimizer, self.momentum, self.schedule)

    def descend(
        self,
        task: Task,
        rows: np.ndarray,
        labels: np.ndarray,
        batches: Sequence[np.ndarray],
        start: Head | None = None,
    ) -> list[list[Fit]]:
        """Candidates as `[stream][grid point]`. Batches hold row numbers from `rows`, whose classes are `labels`."""
        by_row = np.zeros(task.features.shape[0], np.int32)
        by_row[rows] = labels
        scaling = self.scaling(task, rows, start)
        descent = self.descent()
        heads = fit_minibatch(
            task.features, by_row, batches, start or task.fresh_head(), descent, scaling, task.device
        )
        return [
            [Fit(head, self._record(*point, stream)) for head, point in zip(grid, descent.grid, strict=True)]
            for grid, stream in zip(heads, batches, strict=True)
        ]

    def scaling(self, task: Task, rows: np.ndarray, start: Head | None) -> Scaling:
        if not self.rescale:
            return Scaling(np.zeros(task.features.shape[1], np.float32), 1.0)
        # Fine-tuning fits a few odd rows, so the whole pool says what is usual.
        return usual_scaling(task.features, task.partition.pool if start else rows)

    def _record(self, rate: float, decay: float, batches: np.ndarray) -> dict[str, Any]:
        steps, batch_size = batches.shape
        return {
            "optimizer": self.optimizer,
            "rate": rate,
            "decay": decay,
            "momentum": self.momentum,
            "schedule": self.schedule,
            "steps": steps,
            "batch_size": batch_size,
            "rescale": self.rescale,
        }
