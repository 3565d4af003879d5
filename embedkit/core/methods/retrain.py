"""Keeping the model's head, or fitting a fresh one on all rows of a role."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.balance import balanced_subset, balanced_weights, draw_batches
from embedkit.core.methods.descent import Descending
from embedkit.core.partition import Partition
from embedkit.core.scaling import outputs_for
from embedkit.core.task import Fit, Task, fixed
from embedkit.errors import require_choice, require_positive

ROLE_WORDS = {"erm": "train", "pool": "the held-out pool"}
FEWEST_STEPS, MOST_STEPS = 500, 20_000


def keep_head(task: Task) -> Fit:
    return Fit(task.own_head())


@dataclass(frozen=True)
class Retrain(Descending):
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
        (candidates,) = self.descend(task, rows, task.labels.classes(rows), [rows[batches]])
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
        return 4.0 * draws * len(self.descent().grid) * outputs_for(classes) * width
