"""The steps of `torch.optim.SGD` and `AdamW`, for a stack of candidates with their own rates and decays."""

import math
from dataclasses import dataclass

import numpy as np

from embedkit.core.arrays import Array, Arrays
from embedkit.errors import require_choice

OPTIMIZERS = ("sgd", "adamw")
SCHEDULES = ("constant", "cosine", "linear")
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Descent:
    """How to descend. Every batch stream is run with every (rate, decay) pair of `grid`."""

    grid: tuple[tuple[float, float], ...]
    optimizer: str = "sgd"
    momentum: float = 0.0
    schedule: str = "constant"

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZERS)
        require_choice("schedule", self.schedule, SCHEDULES)

    def updater(self, values: Array, arrays: Arrays) -> "_Plain | _Momentum | _AdamW":
        if self.optimizer == "adamw":
            return _AdamW(values, arrays)
        return _Momentum(values, arrays, self.momentum) if self.momentum else _Plain(values)

    def rates_and_decays(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """As steps × grid, and grid."""
        rates, decays = np.array(self.grid, np.float32).T
        factors = [rate_factor(self.schedule, step / steps) for step in range(steps)]
        return np.array(factors, np.float32)[:, None] * rates, decays


def rate_factor(schedule: str, progress: float) -> float:
    """The share of the initial learning rate left when `progress` (0 to 1) of training is done."""
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0


# Each updater works out its numbers for all steps beforehand. The first scales the residual, and the others
# come back to it with the gradient.
Numbers = tuple[np.ndarray | float, ...]


class _Plain:
    def __init__(self, values: Array) -> None:
        self.values = values

    def numbers(self, rates: np.ndarray, decays: np.ndarray) -> Numbers:
        return rates, 1 - rates * decays

    def __call__(self, gradient: Array, kept: Array) -> None:
        self.values *= kept
        self.values -= gradient


class _Momentum:
    def __init__(self, values: Array, arrays: Arrays, momentum: float) -> None:
        self.values, self.momentum, self.velocity = values, momentum, arrays.xp.zeros_like(values)

    def numbers(self, rates: np.ndarray, decays: np.ndarray) -> Numbers:
        return 1.0, rates, decays

    def __call__(self, gradient: Array, rate: Array, decay: Array) -> None:
        self.velocity *= self.momentum
        self.velocity += gradient + decay * self.values
        self.values -= rate * self.velocity


class _AdamW:
    def __init__(self, values: Array, arrays: Arrays) -> None:
        self.values, self.xp = values, arrays.xp
        self.first, self.second = self.xp.zeros_like(values), self.xp.zeros_like(values)

    def numbers(self, rates: np.ndarray, decays: np.ndarray) -> Numbers:
        first_bias, second_bias = (1 - beta ** np.arange(1, len(rates) + 1)[:, None] for beta in ADAM_BETAS)
        return 1.0, 1 - rates * decays, rates / first_bias, second_bias

    def __call__(self, gradient: Array, kept: Array, rate: Array, second_bias: Array) -> None:
        beta1, beta2 = ADAM_BETAS
        self.first += (1 - beta1) * (gradient - self.first)
        self.second += (1 - beta2) * (gradient * gradient - self.second)
        self.values *= kept
        self.values -= rate * self.first / (self.xp.sqrt(self.second / second_bias) + ADAM_EPSILON)
