"""Just train twice (Liu et al. 2021)."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from embedkit.core.head import stacked_predictions
from embedkit.core.sampling import capped, draw_batches
from embedkit.core.task import Fit, Task
from embedkit.errors import require_positive
from embedkit.methods.retrain import ROLE_WORDS, SgdMethod


def unseen_rows(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Select a bounded number of labelled rows that the backbone was not trained on.

    They come from train, or from the pool if the backbone was trained on train and so makes no mistakes there.

    Args:
        task: The features, labels and partition.

    Returns:
        The row numbers, and their classes.

    Raises:
        NotApplicable: If the rows lack a class.
    """
    role = "erm" if task.head is None else "pool"
    rows = task.labelled(getattr(task.partition, role), ROLE_WORDS[role])
    rows = rows[capped(task.labels.classes(rows), task.random("rows"))]
    labels = task.labels.classes(rows)
    task.require_every_class(labels, ROLE_WORDS[role])
    return rows, labels


@dataclass(frozen=True)
class Jtt(SgdMethod):
    """Just train twice (Liu et al. 2021), with a linear head as each of the two models.

    Attributes:
        stops: The numbers of steps to try for the first head.
        repeats: How many times as often the first head's mistakes are drawn; each value is tried.
        steps: The number of steps for the second head.
    """

    stops: tuple[int, ...] = (20, 200)
    repeats: tuple[int, ...] = (5, 20, 100)
    steps: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("stops", *self.stops, len(self.stops))
        require_positive("repeats", *self.repeats, len(self.repeats))
        require_positive("steps", self.steps)

    def __call__(self, task: Task) -> Fit:
        """Fit a head briefly, then fit a second one with the first one's mistakes upweighted.

        Args:
            task: The features, labels and partition.
        """
        rows, labels = unseen_rows(task)

        def batches(weights: np.ndarray, steps: int, *purpose: int) -> np.ndarray:
            rng = task.random("batches", *purpose)
            return rows[draw_batches(len(rows), weights / weights.sum(), steps, self.batch_size, rng)]

        firsts = self.fit_candidates(
            task, rows, labels, [batches(np.ones(len(rows)), s, s) for s in self.stops]
        )
        predicted = stacked_predictions([grid[0].head for grid in firsts], task.features, rows)
        wrong = dict(zip(self.stops, predicted != labels, strict=True))
        variants = list(product(self.stops, self.repeats))
        streams = [batches(np.where(wrong[s], times, 1), self.steps, s, times) for s, times in variants]
        candidates = [
            Fit(
                fit.head, {"stop": stop, "repeats": times, "mistakes": int(wrong[stop].sum()), **fit.settings}
            )
            for (stop, times), grid in zip(
                variants, self.fit_candidates(task, rows, labels, streams), strict=True
            )
            for fit in grid
        ]
        return task.choose(candidates)
