"""Cross-risk minimisation (Pezeshki et al. 2024)."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import mistake_groups
from embedkit.core.head import Head, softmax, stacked_logits
from embedkit.core.sampling import balanced_weights, draw_batches, highest_first
from embedkit.core.task import Fit, Task
from embedkit.errors import require_positive
from embedkit.methods.jtt import unseen_rows
from embedkit.methods.retrain import SgdMethod
from embedkit.solvers.full_batch import Forward
from embedkit.solvers.scaling import usual_scaling

TWIN_BATCH = 128


@dataclass(frozen=True)
class Xrm(SgdMethod):
    """Cross-risk minimisation (Pezeshki et al. 2024), which infers groups from the mistakes of two twin heads.

    Attributes:
        rates: The learning rates to try for the final head.
        twin_rate: The twins' learning rate.
        twin_steps: The twins' number of steps.
        steps: The final head's number of steps.
    """

    rates: tuple[float, ...] = (1e-4, 1e-3, 1e-2)
    twin_rate: float = 0.01
    twin_steps: int = 3000
    steps: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("twin_rate", self.twin_rate)
        require_positive("twin_steps", self.twin_steps)
        require_positive("steps", self.steps)

    def __call__(self, task: Task) -> Fit:
        """Infer the groups, then fit a fresh head with those groups balanced.

        Args:
            task: The features, labels and partition.
        """
        rows, labels = unseen_rows(task)
        twins = self._twins(task, rows, labels)
        error, wrong = _cross_mistakes(task, twins, rows)
        weights = balanced_weights(2 * labels + wrong)
        batches = draw_batches(len(rows), weights, self.steps, self.batch_size, task.random("batches"))
        (candidates,) = self.fit_candidates(task, rows, labels, [rows[batches]])
        best = self._choose(task, candidates, twins)
        inferred = rows[wrong][highest_first(error[wrong])]
        return replace(best, settings={**best.settings, "mistakes": len(inferred)}, inferred=inferred)

    def _twins(self, task: Task, rows: np.ndarray, labels: np.ndarray) -> list[Head]:
        """Each twin fits half of the rows, and relabels the other half with a chance that grows with its confidence."""
        rng, scaling = task.random("twins"), usual_scaling(task.features, rows)
        inputs, stack = (
            scaling.read(task.features, rows),
            np.stack([scaling.to_weights(task.fresh_head())] * 2),
        )
        owner, current = rng.integers(2, size=len(rows)), labels.copy()
        weights = (owner == np.arange(2)[:, None]) * balanced_weights(labels) * 2 * len(rows)
        for batch in draw_batches(len(rows), None, self.twin_steps, TWIN_BATCH, rng):
            forward = Forward.of(stack, inputs[batch], current[batch])
            stack -= self.twin_rate / len(batch) * forward.gradient(weights[:, batch])
            held_out = forward.residuals[1 - owner[batch], :, np.arange(len(batch))]
            held_out[np.arange(len(batch)), current[batch]] += 1  # which makes them probabilities
            flips = rng.random(len(batch)) * (task.classes - 1) < task.classes * held_out.max(axis=1) - 1
            current[batch[flips]] = held_out.argmax(axis=1)[flips]
        return [scaling.to_head(weights) for weights in stack]

    def _choose(self, task: Task, candidates: list[Fit], twins: list[Head]) -> Fit:
        """Choose by the groups that the twins infer on the tune rows, unless the user asked for another criterion."""
        if task.choose_by not in ("auto", "inferred") or len(candidates) == 1:
            return task.choose(candidates)
        rows = task.labelled(task.partition.tune, "val")
        _, wrong = _cross_mistakes(task, twins, rows)
        groups = mistake_groups(task.labels.classes(rows), wrong, task.labels.class_names)
        return task.choose_among(candidates, rows, groups, "inferred")


def _cross_mistakes(task: Task, twins: list[Head], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: one minus the twins' mean probability of its class, and whether either twin gets it wrong."""
    logits, labels = stacked_logits(twins, task.features, rows), task.labels.classes(rows)
    error = 1 - softmax(logits)[:, np.arange(len(rows)), labels].mean(axis=0)
    return error, (logits.argmax(axis=2) != labels).any(axis=0)
