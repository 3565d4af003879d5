"""The steps of `torch.optim.SGD` and `AdamW`, for a stack of candidates with their own rates and decays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedkit.config import Optimizer, Schedule, choices
from embedkit.errors import require_choice
from embedkit.solvers.arrays import Array, Arrays

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8

Coefficients = tuple[np.ndarray | float, ...]  # each broadcasts to steps × grid


@dataclass(frozen=True)
class OptimizerConfig:
    """An optimiser, and the grid of settings that every stream of batches is run with.

    Attributes:
        grid: The (learning rate, weight decay) pairs.
        optimizer: sgd or adamw.
        momentum: For sgd.
        schedule: How the rate falls: constant, cosine or linear.
    """

    grid: tuple[tuple[float, float], ...]
    optimizer: str = "sgd"
    momentum: float = 0.0
    schedule: str = "constant"

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, choices(Optimizer))
        require_choice("schedule", self.schedule, choices(Schedule))

    @property
    def _kind(self) -> "type[_Plain | _Momentum | _AdamW]":
        return _AdamW if self.optimizer == "adamw" else _Momentum if self.momentum else _Plain

    def updater(self, values: Array, arrays: Arrays) -> Callable[..., None]:
        """Create the optimiser's state, and return the function that takes one step.

        Args:
            values: The parameters, which each step updates in place.
            arrays: The device that they are on.

        Returns:
            A function of the scaled gradient and of the step's `numbers` after the first.
        """
        return self._kind(values, arrays.xp, self.momentum)

    def numbers(self, steps: int) -> Coefficients:
        """The update's coefficients, which vary by step or by grid point. The first one scales the gradient.

        Args:
            steps: The number of steps in the fit.
        """
        rates, decays = np.array(self.grid, np.float32).T
        factors = [rate_factor(self.schedule, step / steps) for step in range(steps)]
        return self._kind.numbers(np.array(factors, np.float32)[:, None] * rates, decays)


def rate_factor(schedule: str, progress: float) -> float:
    """The share of the initial learning rate that a schedule has left.

    Args:
        schedule: constant, cosine or linear.
        progress: The share of training that is done, from 0 to 1.
    """
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0


class _Plain:
    def __init__(self, values: Array, xp: Any, momentum: float) -> None:
        self.values = values

    @staticmethod
    def numbers(rates: np.ndarray, decays: np.ndarray) -> Coefficients:
        return rates, 1 - rates * decays

    def __call__(self, gradient: Array, kept: Array) -> None:
        self.values *= kept
        self.values -= gradient


class _Momentum:
    def __init__(self, values: Array, xp: Any, momentum: float) -> None:
        self.values, self.momentum, self.velocity = values, momentum, xp.zeros_like(values)

    @staticmethod
    def numbers(rates: np.ndarray, decays: np.ndarray) -> Coefficients:
        return 1.0, rates, decays

    def __call__(self, gradient: Array, rate: Array, decay: Array) -> None:
        self.velocity *= self.momentum
        self.velocity += gradient + decay * self.values
        self.values -= rate * self.velocity


class _AdamW:
    def __init__(self, values: Array, xp: Any, momentum: float) -> None:
        self.values, self.xp = values, xp
        self.first, self.second = self.xp.zeros_like(values), self.xp.zeros_like(values)

    @staticmethod
    def numbers(rates: np.ndarray, decays: np.ndarray) -> Coefficients:
        first_bias, second_bias = (1 - beta ** np.arange(1, len(rates) + 1)[:, None] for beta in ADAM_BETAS)
        return 1.0, 1 - rates * decays, rates / first_bias, second_bias

    def __call__(self, gradient: Array, kept: Array, rate: Array, second_bias: Array) -> None:
        beta1, beta2 = ADAM_BETAS
        self.first += (1 - beta1) * (gradient - self.first)
        self.second += (1 - beta2) * (gradient * gradient - self.second)
        self.values *= kept
        self.values -= rate * self.first / (self.xp.sqrt(self.second / second_bias) + ADAM_EPSILON)
