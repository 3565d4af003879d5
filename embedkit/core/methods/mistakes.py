"""Baselines that take a first model's mistakes for the minority, then fit again: JTT and XRM."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from embedkit.core.balance import balanced_weights, draw_batches
from embedkit.core.fullbatch import Forward
from embedkit.core.head import Head, softmax, stacked_logits, stacked_predictions
from embedkit.core.infer import mistake_groups
from embedkit.core.methods.descent import Descending, usual_scaling
from embedkit.core.methods.retrain import ROLE_WORDS
from embedkit.core.pick import highest_first
from embedkit.core.sample import capped
from embedkit.core.task import Fit, Task
from embedkit.errors import require_positive

TWIN_BATCH = 128


def _unseen_rows(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their classes: of train, or of the pool if train trained the backbone and so shows no mistakes."""
    role = "erm" if task.head is None else "pool"
    rows = task.labelled(getattr(task.partition, role), ROLE_WORDS[role])
    rows = rows[capped(task.labels.classes(rows), task.random("rows"))]
    labels = task.labels.classes(rows)
    task.require_every_class(labels, ROLE_WORDS[role])
    return rows, labels


@dataclass(frozen=True)
class Jtt(Descending):
    """Just train twice (Liu et al. 2021), with heads for both models."""

    stops: tuple[int, ...] = (20, 200)  # steps of the first fit
    repeats: tuple[int, ...] = (5, 20, 100)
    steps: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("stops", *self.stops, len(self.stops))
        require_positive("repeats", *self.repeats, len(self.repeats))
        require_positive("steps", self.steps)

    def __call__(self, task: Task) -> Fit:
        rows, labels = _unseen_rows(task)

        def batches(weights: np.ndarray, steps: int, *purpose: int) -> np.ndarray:
            rng = task.random("batches", *purpose)
            return rows[draw_batches(len(rows), weights / weights.sum(), steps, self.batch_size, rng)]

        firsts = self.descend(task, rows, labels, [batches(np.ones(len(rows)), s, s) for s in self.stops])
        predicted = stacked_predictions([grid[0].head for grid in firsts], task.features, rows)
        wrong = dict(zip(self.stops, predicted != labels, strict=True))
        variants = list(product(self.stops, self.repeats))
        streams = [batches(np.where(wrong[s], times, 1), self.steps, s, times) for s, times in variants]
        candidates = [
            Fit(
                fit.head, {"stop": stop, "repeats": times, "mistakes": int(wrong[stop].sum()), **fit.settings}
            )
            for (stop, times), grid in zip(variants, self.descend(task, rows, labels, streams), strict=True)
            for fit in grid
        ]
        return task.choose(candidates)


@dataclass(frozen=True)
class Xrm(Descending):
    """Cross-risk minimisation (Pezeshki et al. 2024), then a head with the groups that it found balanced."""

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
        rows, labels = _unseen_rows(task)
        twins = self._twins(task, rows, labels)
        doubt, wrong = _cross_mistakes(task, twins, rows)
        weights = balanced_weights(2 * labels + wrong)
        batches = draw_batches(len(rows), weights, self.steps, self.batch_size, task.random("batches"))
        (candidates,) = self.descend(task, rows, labels, [rows[batches]])
        best = self._choose(task, candidates, twins)
        inferred = rows[wrong][highest_first(doubt[wrong])]
        return replace(best, settings={**best.settings, "mistakes": len(inferred)}, inferred=inferred)

    def _twins(self, task: Task, rows: np.ndarray, labels: np.ndarray) -> list[Head]:
        """Each twin fits half of the rows, and relabels the other half as often as it is confident."""
        rng, scaling = task.random("twins"), usual_scaling(task.features, rows)
        inputs, stack = (
            scaling.read(task.features, rows),
            np.stack([scaling.to_weights(task.fresh_head())] * 2),
        )
        owner, current = rng.integers(2, size=len(rows)), labels.copy()
        weights = (owner == np.arange(2)[:, None]) * balanced_weights(labels) * 2 * len(rows)
        for batch in draw_batches(len(rows), None, self.twin_steps, TWIN_BATCH, rng):
            forward = Forward.of(stack, inputs[batch])
            stack -= self.twin_rate / len(batch) * forward.gradient(current[batch], weights[:, batch])
            held_out = forward.log_probabilities[1 - owner[batch], :, np.arange(len(batch))]
            flips = (
                rng.random(len(batch)) * (task.classes - 1) < task.classes * np.exp(held_out.max(axis=1)) - 1
            )
            current[batch[flips]] = held_out.argmax(axis=1)[flips]
        return [scaling.to_head(weights) for weights in stack]

    def _choose(self, task: Task, candidates: list[Fit], twins: list[Head]) -> Fit:
        """By the twins' groups, unless the user asked for another way."""
        if task.choose_by not in ("auto", "inferred") or len(candidates) == 1:
            return task.choose(candidates)
        rows = task.labelled(task.partition.tune, "val")
        _, wrong = _cross_mistakes(task, twins, rows)
        groups = mistake_groups(task.labels.classes(rows), wrong, task.labels.class_names)
        return task.choose_among(candidates, rows, groups, "inferred")


def _cross_mistakes(task: Task, twins: list[Head], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much the twins doubt each row's class, and whether either of them gets it wrong."""
    logits, labels = stacked_logits(twins, task.features, rows), task.labels.classes(rows)
    doubt = 1 - softmax(logits)[:, np.arange(len(rows)), labels].mean(axis=0)
    return doubt, (logits.argmax(axis=2) != labels).any(axis=0)
