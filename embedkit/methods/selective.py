"""Selective last-layer fine-tuning (SELF): pick a few rows of the pool, then fine-tune the model's head."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedkit.core.groups import by_class
from embedkit.core.head import Head, Matrix, blocks, log_softmax, stacked_logits
from embedkit.core.method import fixed
from embedkit.core.sampling import balanced_weights, draw_batches, highest_first
from embedkit.core.task import Fit, NotApplicable, Task
from embedkit.errors import EmbedkitError, require_choice, require_positive
from embedkit.methods.retrain import SgdMethod

# For each checkpoint or dropout rate: the settings that name it, and an array with an entry per row.
Variants = list[tuple[dict[str, Any], np.ndarray]]


@dataclass(frozen=True)
class Selective(SgdMethod):
    """LaBonte et al.'s SELF, which fine-tunes on the rows where two predictions differ most.

    Attributes:
        pair: The two predictions, each of label, erm, early or dropout. None picks rows at random.
        rates: The learning rates to try.
        sizes: The numbers of rows to try.
        dropouts: The shares of the features to drop, if `pair` includes dropout.
        distance: kl for KL(first ‖ second), or tv for total variation.
        steps: The number of fine-tuning steps.
    """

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
        """Fine-tune the model's head on the highest-scoring rows of the pool, with the classes balanced.

        Args:
            task: The features, labels and partition.

        Raises:
            NotApplicable: If the cache lacks the model's head, or early checkpoints that `pair` needs.
        """
        head = task.own_head()
        pool = task.labelled(task.partition.pool, "the held-out pool")
        rankings = [(variant, pool[highest_first(scores)]) for variant, scores in self.scores(task, pool)]
        sizes = sorted({min(size, len(pool)) for size in self.sizes})
        picks = [({"n": size, **variant}, ranking[:size]) for size in sizes for variant, ranking in rankings]
        rows = np.unique(np.concatenate([picked for _, picked in picks]))
        batches = [self._batches(task, variant, picked) for variant, picked in picks]
        grids = self.fit_candidates(task, rows, task.labels.classes(rows), batches, head)
        candidates = [
            Fit(fit.head, {**variant, **fit.settings}, picked)
            for (variant, picked), grid in zip(picks, grids, strict=True)
            for fit in grid
        ]
        candidates.sort(key=lambda fit: (fit.settings["n"], fit.settings["rate"]))
        best = task.choose(candidates, last_wins=True)
        assert best.picked is not None
        task.note_absent(by_class(task.labels.classes(best.picked), task.labels.class_names), "the selection")
        return best

    def scores(self, task: Task, rows: np.ndarray) -> Variants:
        """Score rows by the distance between the two predictions. A higher score marks a more useful row.

        Args:
            task: Supplies the features, the head and the early checkpoints' logits.
            rows: Row numbers of the pool.

        Returns:
            For each checkpoint or dropout rate, the settings that name it and a score per row.

        Raises:
            NotApplicable: If the cache lacks the model's head or the early checkpoints that `pair` needs.
        """
        if self.pair is None:
            return [({}, task.random("pick").random(len(rows)))]
        firsts, seconds = (self._log_probabilities(task, rows, source) for source in self.pair)
        distance = DISTANCES[self.distance]
        return [
            ({**a, **b, "distance": self.distance}, distance(p, q)) for a, p in firsts for b, q in seconds
        ]

    def _log_probabilities(self, task: Task, rows: np.ndarray, source: str) -> Variants:
        if source == "label":
            return [({}, _log_one_hot(task.labels.classes(rows), task.classes))]
        if source == "erm":
            return [({}, log_softmax(stacked_logits([task.own_head()], task.features, rows)[0]))]
        if source == "dropout":
            dropped = dropout_log_probabilities(
                task.own_head(), task.features, rows, self.dropouts, task.random("dropout")
            )
            return [({"dropout": rate}, values) for rate, values in zip(self.dropouts, dropped, strict=True)]
        early = {name: logits[rows] for name, logits in task.early_logits.items()}
        if not early or any(np.isnan(logits).any() for logits in early.values()):
            raise NotApplicable(
                "the cache holds no logits of early checkpoints. Extract from a `train` run or with --early."
            )
        return [({"checkpoint": name}, log_softmax(logits)) for name, logits in early.items()]

    def _batches(self, task: Task, variant: dict[str, Any], picked: np.ndarray) -> np.ndarray:
        weights = balanced_weights(task.labels.classes(picked))
        rng = task.random("batches", *variant.values())
        return picked[draw_batches(len(picked), weights, self.steps, self.batch_size, rng)]


def kl_divergence(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """KL(p ‖ q) for each row, from log-probabilities so that nothing underflows.

    Args:
        log_p: Log-probabilities as rows × classes. They may include −∞.
        log_q: Log-probabilities of the same shape.
    """
    return (np.exp(log_p) * (np.where(np.isneginf(log_p), 0, log_p) - log_q)).sum(axis=-1)


def total_variation(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """The total variation distance between two distributions, for each row.

    Args:
        log_p: Log-probabilities as rows × classes.
        log_q: Log-probabilities of the same shape.
    """
    return np.abs(np.exp(log_p) - np.exp(log_q)).sum(axis=-1) / 2


DISTANCES = {"kl": kl_divergence, "tv": total_variation}


def _log_one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.where(labels[:, None] == np.arange(classes), 0.0, -np.inf)


def dropout_log_probabilities(
    head: Head, features: Matrix, rows: np.ndarray, rates: tuple[float, ...], rng: np.random.Generator
) -> list[np.ndarray]:
    """Predict once for each dropout rate, with that share of the features dropped.

    Args:
        head: The head that predicts.
        features: The features of all rows.
        rows: The row numbers to predict.
        rates: Dropout rates, each between 0 and 1.
        rng: Decides which features are dropped.

    Returns:
        For each rate, log-probabilities as rows × classes.
    """
    logits: list[list[np.ndarray]] = [[] for _ in rates]
    for block in blocks(rows, features.shape[1]):
        values = features[block]
        noise = rng.integers(1 << 16, size=values.shape, dtype=np.uint16)
        for parts, rate in zip(logits, rates, strict=True):
            kept = values * (noise >= int(rate * (1 << 16)))
            parts.append(kept @ head.weight.T / (1 - rate) + head.bias)
    return [log_softmax(np.concatenate(parts)) for parts in logits]


def most_useful_first(task: Task, rows: np.ndarray) -> tuple[np.ndarray, str]:
    """Rank rows for labelling by SELF's disagreement score.

    There are no labels yet with which to choose a checkpoint or a dropout rate, so their rankings are interleaved.

    Args:
        task: Must have a head. Early checkpoints are used if it has them.
        rows: Row numbers of the pool.

    Returns:
        `rows` in that order, and a phrase that names what the head was compared with.
    """
    variants, source = Selective(pair=("dropout", "erm")).scores(task, rows), "dropout"
    with suppress(NotApplicable):
        variants = [*Selective(pair=("early", "erm")).scores(task, rows), *variants]
        source = "an early checkpoint or dropout"
    interleaved = np.column_stack([highest_first(scores) for _, scores in variants]).ravel()
    return rows[interleaved[np.sort(np.unique(interleaved, return_index=True)[1])]], source
