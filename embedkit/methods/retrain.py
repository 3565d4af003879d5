"""The methods that keep the model's head or fit a fresh one, and the base class of all minibatch methods.

A fresh head is fitted by SGD, as LaBonte et al. and Mehta et al. do, or to convergence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from embedkit.core.head import Head
from embedkit.core.method import fixed
from embedkit.core.sampling import balanced_subset, balanced_weights, draw_batches
from embedkit.core.splits import Partition
from embedkit.core.task import Fit, NotApplicable, Task
from embedkit.errors import EmbedkitError, require_choice, require_positive
from embedkit.solvers.logistic import fit_logistic
from embedkit.solvers.optimizers import OptimizerConfig
from embedkit.solvers.scaling import Scaling, outputs_for, usual_scaling
from embedkit.solvers.sgd import fit_sgd

ROLE_WORDS = {"erm": "train", "pool": "the held-out pool"}  # what messages call each role's rows
FEWEST_STEPS, MOST_STEPS = 500, 20_000  # unless `epochs` is set
ABSENT_CLASS_BIAS = -1e4  # so that a class that train lacks is never predicted


@dataclass(frozen=True)
class SgdMethod:
    """The settings and the fitting code that all minibatch methods share.

    Attributes:
        rates: The learning rates to try.
        decays: The weight decays to try with each rate.
        optimizer: sgd or adamw.
        momentum: For sgd.
        schedule: How the rate falls: constant, cosine or linear.
        batch_size: Rows per step.
        rescale: Centre the features and scale them to a ResNet's spread. The papers use raw features.
    """

    rates: tuple[float, ...] = (3e-3,)
    decays: tuple[float, ...] = (1e-4,)
    optimizer: str = "sgd"
    momentum: float = 0.0
    schedule: str = "constant"
    batch_size: int = 32
    rescale: bool = True

    def __post_init__(self) -> None:
        require_positive("rates", *self.rates)
        require_positive("batch_size", self.batch_size)
        if not self.rates or not self.decays or min(*self.decays, self.momentum) < 0:
            raise EmbedkitError(
                "Give at least one rate and one decay; decays and momentum cannot be negative."
            )
        self._optimizer_config()  # checks the names of the optimiser and the schedule

    def _optimizer_config(self) -> OptimizerConfig:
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
        """Fit a head for each stream of batches and each pair of rate and decay.

        Args:
            task: Supplies the features and the device.
            rows: The row numbers that may occur in the batches.
            labels: The class of each of `rows`.
            batches: The streams, each an array of row numbers as steps × batch.
            start: The head to fine-tune. None starts from zero.

        Returns:
            The candidates, as `[stream][grid point]`.
        """
        by_row = np.zeros(task.features.shape[0], np.int32)
        by_row[rows] = labels
        scaling = self._scaling(task, rows, start)
        optimizer_config = self._optimizer_config()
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

    def _scaling(self, task: Task, rows: np.ndarray, start: Head | None) -> Scaling:
        if not self.rescale:
            return Scaling(np.zeros(task.features.shape[1], np.float32), 1.0)
        # Fine-tuning fits a few atypical rows, so the scale is measured on the whole pool.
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
    """Return the model's own head, unchanged.

    Args:
        task: Supplies the head.

    Raises:
        NotApplicable: If the cache has no head.
    """
    return Fit(task.own_head())


@dataclass(frozen=True)
class Retrain(SgdMethod):
    """A fresh head, fitted by SGD, optionally with the classes or the groups balanced.

    Attributes:
        role: The rows to fit on: erm (train) or pool.
        balance: What to balance: none, class or group.
        usual_epochs: The number of epochs if `epochs` is None.
        by: How to balance: by sampling with replacement, or by a subset cut to the smallest class or group.
        epochs: None takes `usual_epochs`, within limits on the steps that suit very few or very many rows.
    """

    role: str = fixed()
    balance: str = fixed()
    usual_epochs: int = fixed()
    by: str = "sampling"
    epochs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("way of balancing", self.by, ("sampling", "subset"))
        require_positive("epochs", self.epochs)

    def __call__(self, task: Task) -> Fit:
        """Fit a head for each rate and decay, and return the best on the held-out rows.

        Args:
            task: The features, labels and partition.
        """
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
        """The number of optimiser steps in one fit.

        Args:
            rows: How many rows are fitted on.
        """
        per_epoch = -(-rows // self.batch_size)
        if self.epochs:
            return self.epochs * per_epoch
        return int(np.clip(self.usual_epochs * per_epoch, FEWEST_STEPS, max(MOST_STEPS, per_epoch)))

    def flop(self, partition: Partition, classes: int, width: int) -> float:
        """An upper bound on the floating-point operations of one fit.

        Args:
            partition: Gives the number of rows to fit on.
            classes: The number of classes.
            width: The number of features.
        """
        draws = self.steps(len(getattr(partition, self.role))) * self.batch_size
        return 4.0 * draws * len(self._optimizer_config().grid) * outputs_for(classes) * width


@dataclass(frozen=True)
class Logistic:
    """The same head as scikit-learn's `LogisticRegression(C=c)`, run until it converges.

    Attributes:
        c: The inverse strength of the L2 penalty.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        require_positive("c", self.c)

    def __call__(self, task: Task) -> Fit:
        """Fit on the labelled train rows. A class that they lack is never predicted.

        Args:
            task: The features, labels and partition.

        Raises:
            NotApplicable: If train has labelled rows of fewer than two classes.
        """
        rows = task.labelled(task.partition.erm, "train")
        present, labels = np.unique(task.labels.classes(rows), return_inverse=True)
        if len(present) < 2:
            raise NotApplicable("train has rows of only one class. Add rows of the other classes.")
        fitted = fit_logistic(task.features, rows, labels, len(present), self.c)
        weight, bias = (
            np.zeros((task.classes, task.features.shape[1])),
            np.full(task.classes, ABSENT_CLASS_BIAS),
        )
        weight[present], bias[present] = fitted.weight, fitted.bias
        return Fit(Head(weight, bias), {"c": self.c, "rows": len(rows)})


def erm_head(task: Task) -> Head:
    """The model's own head or, for a frozen backbone, a linear probe fitted on train with no balancing.

    Args:
        task: The features, labels and partition.
    """
    return task.head or Retrain(role="erm", balance="none", usual_epochs=20)(task).head
