"""Selective last-layer fine-tuning (SELF): pick a few rows of the pool, then fine-tune the model's head."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embedkit.core.balance import balanced_weights, draw_batches
from embedkit.core.groups import by_class
from embedkit.core.head import log_softmax, stacked_logits
from embedkit.core.methods.descent import Descending
from embedkit.core.pick import DISTANCES, dropout_log_probabilities, highest_first, log_one_hot
from embedkit.core.task import Fit, Task, Unsuited, fixed
from embedkit.errors import EmbedkitError, require_choice, require_positive

Variants = list[tuple[dict[str, Any], np.ndarray]]


@dataclass(frozen=True)
class Selective(Descending):
    # The score is distance(p, q), where each is label, erm, early or dropout. None picks at random.
    pair: tuple[str, str] | None = fixed()
    rates: tuple[float, ...] = (1e-4, 1e-3, 1e-2)
    sizes: tuple[int, ...] = (20, 100, 500)
    dropouts: tuple[float, ...] = (0.5, 0.7, 0.9)
    distance: str = "kl"
    steps: int = 250

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("distance", self.distance, DISTANCES)
        require_positive("sizes", *self.sizes, len(self.sizes))
        require_positive("steps", self.steps)
        if not self.dropouts or not all(0 < rate < 1 for rate in self.dropouts):
            raise EmbedkitError(f"dropouts must lie between 0 and 1, not {self.dropouts}.")

    def __call__(self, task: Task) -> Fit:
        head = task.own_head()
        pool = task.labelled(task.partition.pool, "the held-out pool")
        rankings = [(variant, pool[highest_first(scores)]) for variant, scores in self.scores(task, pool)]
        sizes = sorted({min(size, len(pool)) for size in self.sizes})
        picks = [({"n": size, **variant}, ranking[:size]) for size in sizes for variant, ranking in rankings]
        rows = np.unique(np.concatenate([picked for _, picked in picks]))
        batches = [self._batches(task, variant, picked) for variant, picked in picks]
        grids = self.descend(task, rows, task.labels.classes(rows), batches, head)
        candidates = [
            Fit(fit.head, {**variant, **fit.settings}, picked)
            for (variant, picked), grid in zip(picks, grids, strict=True)
            for fit in grid
        ]
        candidates.sort(key=lambda fit: (fit.settings["n"], fit.settings["rate"]))
        best = task.choose(candidates, last_wins=True)
        assert best.picked is not None
        task.note_absent(
            by_class(task.labels.classes(best.picked), task.labels.class_names), "the chosen pick"
        )
        return best

    def scores(self, task: Task, rows: np.ndarray) -> Variants:
        """A score for each of `rows`, higher for the more useful, under each checkpoint or dropout rate."""
        if self.pair is None:
            return [({}, task.random("pick").random(len(rows)))]
        firsts, seconds = (self._log_probabilities(task, rows, source) for source in self.pair)
        distance = DISTANCES[self.distance]
        return [
            ({**a, **b, "distance": self.distance}, distance(p, q)) for a, p in firsts for b, q in seconds
        ]

    def _log_probabilities(self, task: Task, rows: np.ndarray, source: str) -> Variants:
        if source == "label":
            return [({}, log_one_hot(task.labels.classes(rows), task.classes))]
        if source == "erm":
            return [({}, log_softmax(stacked_logits([task.own_head()], task.features, rows)[0]))]
        if source == "dropout":
            dropped = dropout_log_probabilities(
                task.own_head(), task.features, rows, self.dropouts, task.random("dropout")
            )
            return [({"dropout": rate}, values) for rate, values in zip(self.dropouts, dropped, strict=True)]
        early = {name: logits[rows] for name, logits in task.early_logits.items()}
        if not early or any(np.isnan(logits).any() for logits in early.values()):
            raise Unsuited(
                "the cache holds no early checkpoints' logits. Extract from a `train` run or with --early."
            )
        return [({"checkpoint": name}, log_softmax(logits)) for name, logits in early.items()]

    def _batches(self, task: Task, variant: dict[str, Any], picked: np.ndarray) -> np.ndarray:
        weights = balanced_weights(task.labels.classes(picked))
        rng = task.random("batches", *variant.values())
        return picked[draw_batches(len(picked), weights, self.steps, self.batch_size, rng)]
