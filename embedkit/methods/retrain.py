"""Keeping the model's head, or fitting a fresh one: by SGD as LaBonte et al. and Mehta et al. do, or to convergence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from embedkit.core.head import Head
from embedkit.core.sampling import balanced_subset, balanced_weights, draw_batches
from embedkit.core.splits import Partition
from embedkit.core.task import Fit, NotApplicable, Task, fixed
from embedkit.errors import EmbedkitError, require_choice, require_positive
from embedkit.solvers.logistic import fit_logistic
from embedkit.solvers.optimizers import OptimizerConfig
from embedkit.solvers.scaling import Scaling, outputs_for, usual_scaling
from embedkit.solvers.sgd import fit_sgd

ROLE_WORDS = {"erm": "train", "pool": "the held-out pool"}
FEWEST_STEPS, MOST_STEPS = 500, 20_000

NEVER = -1e4  # the bias of a class that train lacks


@dataclass(frozen=True)
class SgdMethod:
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
        self.optimizer_config()

    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(
            tuple(product(self.rates, self.decays)), self.optimizer, self.momentum, self.schedule
        )

    def fit_candidates(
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
        optimizer_config = self.optimizer_config()
        heads = fit_sgd(
            task.features, by_row, batches, start or task.fresh_head(), optimizer_config, scaling, task.device
        )
        return [
            [
                Fit(head, self._record(*point, stream))
                for head, point in zip(grid, optimizer_config.grid, strict=True)
            ]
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


def keep_head(task: Task) -> Fit:
    return Fit(task.own_head())


@dataclass(frozen=True)
class Retrain(SgdMethod):
    role: str = fixed()
    balance: str = fixed()  # none, class or group
    usual_epochs: int = fixed()
    by: str = "sampling"  # or subset
    epochs: int | None = None  # None: the usual number, within limits that suit very few or very many rows

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("way of balancing", self.by, ("sampling", "subset"))
        require_positive("epochs", self.epochs)

    def __call__(self, task: Task) -> Fit:
        where = ROLE_WORDS[self.role]
        rows = task.labelled(getattr(task.partition, self.role), where, attributes=self.balance == "group")
        strata = task.labels.classes(rows)
        task.require_every_class(strata, where)
        if self.balance == "group":
            groups = task.labels.groups(rows)
            task.note_absent(groups, where)
            strata = groups.cells()
        weights = None
        if self.balance != "none" and self.by == "subset":
            rows = rows[balanced_subset(strata, task.random("subset"))]
        elif self.balance != "none":
            weights = balanced_weights(strata)
        batches = draw_batches(
            len(rows), weights, self.steps(len(rows)), self.batch_size, task.random("batches")
        )
        (candidates,) = self.fit_candidates(task, rows, task.labels.classes(rows), [rows[batches]])
        # Fitting on train leaves all of val to choose on.
        best = task.choose(candidates, task.partition.held_out if self.role == "erm" else None)
        balance = "none" if self.balance == "none" else f"{self.balance} {self.by}"
        return replace(best, settings={**best.settings, "balance": balance, "rows": len(rows)})

    def steps(self, rows: int) -> int:
        per_epoch = -(-rows // self.batch_size)
        if self.epochs:
            return self.epochs * per_epoch
        return int(np.clip(self.usual_epochs * per_epoch, FEWEST_STEPS, max(MOST_STEPS, per_epoch)))

    def flop(self, partition: Partition, classes: int, width: int) -> float:
        """The arithmetic of one fit, at most."""
        draws = self.steps(len(getattr(partition, self.role))) * self.batch_size
        return 4.0 * draws * len(self.optimizer_config().grid) * outputs_for(classes) * width


@dataclass(frozen=True)
class Logistic:
    """The same head as scikit-learn's `LogisticRegression(C=c)`, run until it converges."""

    c: float = 1.0

    def __post_init__(self) -> None:
        require_positive("c", self.c)

    def __call__(self, task: Task) -> Fit:
        rows = task.labelled(task.partition.erm, "train")
        present, labels = np.unique(task.labels.classes(rows), return_inverse=True)
        if len(present) < 2:
            raise NotApplicable("train has rows of only one class. Add some of the others.")
        fitted = fit_logistic(task.features, rows, labels, len(present), self.c)
        weight, bias = np.zeros((task.classes, task.features.shape[1])), np.full(task.classes, NEVER)
        weight[present], bias[present] = fitted.weight, fitted.bias
        return Fit(Head(weight, bias), {"c": self.c, "rows": len(rows)})


_PLAIN_PROBE = Retrain(role="erm", balance="none", usual_epochs=20)


def erm_head(task: Task) -> Head:
    """The model's own head; for a frozen backbone, a plain probe on train."""
    return task.head or _PLAIN_PROBE(task).head
