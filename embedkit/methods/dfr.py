"""The original deep feature reweighting: L1 fits on group-balanced subsets of val, averaged."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embedkit.core.head import Head, Matrix, average
from embedkit.core.sampling import balanced_subset
from embedkit.core.task import Fit, Task
from embedkit.errors import require_positive
from embedkit.solvers.l1 import fit_l1
from embedkit.solvers.scaling import Scaling, standard_scaling

# Up to this many standardised values are kept in memory. With more, rows are read as the solver asks for them.
RESIDENT_VALUES = 1 << 26


@dataclass(frozen=True)
class Dfr:
    """Deep feature reweighting (DFR), as its authors' code does it.

    Attributes:
        cs: The values of C, the inverse strength of the L1 penalty, to choose among.
        repeats: How many group-balanced subsets are fitted and averaged.
    """

    cs: tuple[float, ...] = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
    repeats: int = 20

    def __post_init__(self) -> None:
        require_positive("cs", *self.cs, len(self.cs))
        require_positive("repeats", self.repeats)

    def __call__(self, task: Task) -> Fit:
        """Choose C on the tune rows, then average fits on group-balanced subsets of all of val.

        Args:
            task: The features, labels and partition.

        Raises:
            NotApplicable: If val has no attribute labels, or lacks a class.
        """
        rows = task.labelled(task.partition.held_out, "val", attributes=True)
        task.require_every_class(task.labels.classes(rows), "val")
        task.note_absent(task.labels.groups(rows), "val")
        chosen = self._choose_c(task) if len(self.cs) > 1 else {"c": self.cs[0]}
        heads = _balanced_fits(task, rows, self.repeats, (chosen["c"],), "refit")
        return Fit(average([head for (head,) in heads]), {**chosen, "repeats": self.repeats})

    def _choose_c(self, task: Task) -> dict:
        rows = task.labelled(task.partition.pool, "the held-out pool", attributes=True)
        (heads,) = _balanced_fits(task, rows, 1, self.cs, "tune")
        return dict(
            task.choose([Fit(head, {"c": c}) for head, c in zip(heads, self.cs, strict=True)]).settings
        )


@dataclass(frozen=True, eq=False)
class _Standardised:
    """Some rows of the features, read and standardised on demand.

    Attributes:
        features: The features of all rows.
        rows: The row numbers that this matrix exposes.
        scaling: The mean and deviation to apply.
    """

    features: Matrix
    rows: np.ndarray
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.features.shape[1]

    def __getitem__(self, places: Any) -> np.ndarray:
        values = self.features[self.rows[places]]
        return self.scaling.apply(values, values)


def _balanced_fits(
    task: Task, rows: np.ndarray, repeats: int, cs: tuple[float, ...], purpose: str
) -> list[list[Head]]:
    cells = task.labels.groups(rows).cells()
    subsets = [rows[balanced_subset(cells, task.random(purpose, repeat))] for repeat in range(repeats)]
    used = np.unique(np.concatenate(subsets))
    scaling = standard_scaling(task.features, used if purpose == "tune" else rows)
    values: Matrix = _Standardised(task.features, used, scaling)
    if len(used) * values.shape[1] <= RESIDENT_VALUES:
        values = values[:]
    places = [np.searchsorted(used, subset) for subset in subsets]
    heads = fit_l1(values, task.labels.classes(used), task.classes, places, cs)
    return [[head.on_raw(scaling.mean, scaling.scale) for head in path] for path in heads]
