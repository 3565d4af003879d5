"""Logistic regression on train: the head that a frozen backbone would get without embedkit."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head
from embedkit.core.logistic import fit_logistic
from embedkit.core.task import Fit, Task, Unsuited
from embedkit.errors import require_positive

NEVER = -1e4  # the bias of a class that train lacks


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
            raise Unsuited("train has rows of only one class. Add some of the others.")
        fitted = fit_logistic(task.features, rows, labels, len(present), self.c)
        weight, bias = np.zeros((task.classes, task.features.shape[1])), np.full(task.classes, NEVER)
        weight[present], bias[present] = fitted.weight, fitted.bias
        return Fit(Head(weight, bias), {"c": self.c, "rows": len(rows)})
