"""How often the recommendation's 95% interval holds the true gain: `python -m benchmarks.intervals`."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from embedkit.core.groups import by_class
from embedkit.selection.bootstrap import best_alternative

TRIALS = 1000
SHARED = 0.6  # the share of a row's difficulty that all heads feel


@dataclass(frozen=True)
class World:
    counts: tuple[int, ...]  # val rows in each group
    current: tuple[float, ...]  # true accuracy in each group
    challengers: tuple[tuple[float, ...], ...]

    @property
    def truth(self) -> np.ndarray:
        return np.array([self.current, *self.challengers])

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Each head's hits, and each row's group."""
        members = np.repeat(np.arange(len(self.counts)), self.counts)
        limits = np.vectorize(NormalDist().inv_cdf)(self.truth)[:, members]
        difficulty = SHARED**0.5 * rng.normal(size=len(members))
        return difficulty + (1 - SHARED) ** 0.5 * rng.normal(size=limits.shape) < limits, members


EVEN, SKEWED = (125,) * 4, (460, 25, 40, 475)
BIASED, FLAT = (0.98, 0.5, 0.65, 0.98), (0.85,) * 4
WORLDS = {
    "a clear gain, one challenger": World(EVEN, BIASED, ((0.92, 0.75, 0.88, 0.93),)),
    "a gain, seven equal challengers, groups tied": World(EVEN, BIASED, (FLAT,) * 7),
    "a gain, unequal challengers": World(
        EVEN, BIASED, tuple((0.9, a, 0.85, 0.9) for a in (0.6, 0.7, 0.75, 0.8))
    ),
    "a gain, 25 minority rows": World(SKEWED, BIASED, ((0.9, 0.8, 0.82, 0.9),) * 3),
    "a gain, 8 minority rows": World((200, 8, 12, 200), (0.99, 0.1, 0.3, 0.99), ((0.9, 0.8, 0.8, 0.9),) * 3),
    "no gain, one challenger": World(EVEN, BIASED, (BIASED,)),
    "no gain, seven challengers": World(EVEN, BIASED, (BIASED,) * 7),
    "no gain, all groups tied": World(EVEN, FLAT, (FLAT,) * 7),
    "no gain, the current head's groups tied": World(EVEN, FLAT, ((0.85, 0.97, 0.97, 0.97),) * 7),
    "no gain, 16 such groups": World((40,) * 16, (0.8,) * 16, ((0.8, *(0.97,) * 15),) * 7),
    "no gain, 25 minority rows": World(SKEWED, BIASED, (BIASED,) * 7),
}


def simulate(world: World, trials: int = TRIALS) -> tuple[float, float]:
    """The share of intervals that hold the winner's true gain, and the share that call it a gain."""
    rng, worst = np.random.default_rng(1), world.truth.min(axis=1)
    covered = called = 0
    for _ in range(trials):
        correct, members = world.sample(rng)
        winner, change = best_alternative(correct, by_class(members, tuple(map(str, world.counts))), rng)
        low, high = change.interval
        covered += low <= worst[winner] - worst[0] <= high
        called += low > 0
    return covered / trials, called / trials


if __name__ == "__main__":
    print("| Truth | Covered | Called a gain |\n| --- | ---: | ---: |")
    for name, world in WORLDS.items():
        print("| {} | {:.1%} | {:.1%} |".format(name, *simulate(world)), flush=True)
