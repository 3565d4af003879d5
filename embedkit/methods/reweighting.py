"""AFR and group DRO, which reweight the held-out pool by the ERM head's confidence or by each group's loss."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from embedkit.core.head import Head, softmax
from embedkit.core.sampling import balanced_weights, capped
from embedkit.core.task import Fit, Task
from embedkit.errors import EmbedkitError, require_positive
from embedkit.methods.retrain import ROLE_WORDS, erm_head
from embedkit.solvers.full_batch import Basis, Forward, lengths
from embedkit.solvers.scaling import outputs_for, usual_scaling

POOL = ROLE_WORDS["pool"]
# Both papers stop early, so each run is a candidate after these shares of its steps.
STOPS = (0.05, 0.1, 0.25, 0.5, 1)


def _stops(steps: int) -> set[int]:
    """The steps after which the heads are saved as candidates."""
    return {max(1, round(share * steps)) for share in STOPS}


def _require_grid(name: str, values: tuple[float, ...]) -> None:
    if not values or not min(values) >= 0:
        raise EmbedkitError(f"{name} needs at least one value, and none below zero, not {values}.")


@dataclass(frozen=True)
class Afr:
    """Automatic feature reweighting (Qiu et al. 2023).

    Attributes:
        gammas: The values of γ to try. A row's weight falls as exp(−γ · the ERM head's probability of its class).
        penalties: The strengths to try for the penalty on the squared distance from the ERM head.
        rate: The learning rate. The gradient's norm is clipped at one.
        steps: The most full-batch steps.
    """

    gammas: tuple[float, ...] = (4.0, 10.0, 20.0, 1e2, 1e4)
    penalties: tuple[float, ...] = (0.0, 0.1, 0.3)
    rate: float = 0.01
    steps: int = 500

    def __post_init__(self) -> None:
        _require_grid("gammas", self.gammas)
        _require_grid("penalties", self.penalties)
        require_positive("rate", self.rate)
        require_positive("steps", self.steps)

    def __call__(self, task: Task) -> Fit:
        """Fine-tune the ERM head on the pool, upweighting the rows whose class it gives a low probability.

        Args:
            task: The features, labels and partition.
        """
        rows = task.labelled(task.partition.pool, POOL)
        rows = rows[capped(task.labels.classes(rows), task.random("rows"))]
        labels, scaling = task.labels.classes(rows), usual_scaling(task.features, rows)
        task.require_every_class(labels, POOL)
        grid = list(product(self.gammas, self.penalties))
        gammas, penalties = np.array(grid, np.float32).T[:, :, None]
        start, basis = erm_head(task), Basis.of(inputs := scaling.read(task.features, rows))
        inputs, origin = basis.onto(inputs), basis.onto(scaling.to_weights(start))[None]
        confidence = np.exp(-Forward.of(origin, inputs, labels).losses)
        weights = softmax(np.log(balanced_weights(labels)) - gammas * confidence)
        moves, candidates = np.zeros((len(grid), *origin.shape[1:]), np.float32), []
        for step in range(1, self.steps + 1):
            gradient = Forward.of(origin + moves, inputs, labels).gradient(weights)
            gradient += 2 * penalties[:, None] * moves
            moves -= self.rate / np.maximum(lengths(gradient), 1) * gradient
            if step in _stops(self.steps):
                changes = map(scaling.to_head, basis.back(moves))
                heads = (Head(start.weight + change.weight, start.bias + change.bias) for change in changes)
                candidates += [
                    Fit(head, {"gamma": gamma, "penalty": penalty, "rate": self.rate, "steps": step})
                    for head, (gamma, penalty) in zip(heads, grid, strict=True)
                ]
        return task.choose(candidates)


@dataclass(frozen=True)
class GroupDro:
    """Group DRO (Sagawa et al. 2020) on a fresh head.

    Attributes:
        etas: The values of η to try. Each step multiplies a group's weight by exp(η · its loss).
        decays: The weight decays to try.
        rate: The learning rate.
        steps: The most full-batch steps.
    """

    etas: tuple[float, ...] = (0.001, 0.01, 0.1)
    decays: tuple[float, ...] = (1e-4, 1e-2, 1e-1)
    rate: float = 0.01
    steps: int = 500

    def __post_init__(self) -> None:
        _require_grid("etas", self.etas)
        _require_grid("decays", self.decays)
        require_positive("rate", self.rate)
        require_positive("steps", self.steps)

    def __call__(self, task: Task) -> Fit:
        """Fit a head on the pool, shifting weight toward the groups with the highest loss.

        Args:
            task: The features, labels and partition.
        """
        rows = task.labelled(task.partition.pool, POOL, attributes=True)
        groups = task.labels.groups(rows)
        task.note_absent(groups, POOL)
        kept = capped(groups.cells(), task.random("rows"))
        rows, cells = rows[kept], np.unique(groups.cells()[kept], return_inverse=True)[1]
        labels, scaling = task.labels.classes(rows), usual_scaling(task.features, rows)
        task.require_every_class(labels, POOL)
        grid = list(product(self.etas, self.decays))
        etas, decays = np.array(grid, np.float32).T[:, :, None]
        basis = Basis.of(inputs := scaling.read(task.features, rows))
        inputs = basis.onto(inputs)
        stack = np.zeros((len(grid), outputs_for(task.classes), inputs.shape[1]), np.float32)
        sizes = np.bincount(cells)
        log_shares, candidates = np.zeros((len(grid), len(sizes))), []
        for step in range(1, self.steps + 1):
            forward = Forward.of(stack, inputs, labels)
            log_shares += etas * [np.bincount(cells, losses) / sizes for losses in forward.losses]
            weights = (softmax(log_shares) / sizes)[:, cells]
            stack -= self.rate * (forward.gradient(weights) + decays[:, None] * stack)
            if step in _stops(self.steps):
                heads = map(scaling.to_head, basis.back(stack))
                candidates += [
                    Fit(head, {"eta": eta, "decay": decay, "rate": self.rate, "steps": step})
                    for head, (eta, decay) in zip(heads, grid, strict=True)
                ]
        return task.choose(candidates, last_wins=True)
