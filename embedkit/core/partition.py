"""Which rows play which role."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.balance import rank_within
from embedkit.core.rows import SPLITS, Rows
from embedkit.core.streams import stream
from embedkit.errors import require_choice

ROLES = ("erm", "pool", "tune", "test")
SCHEMES = ("train", "train+held-out", "free-lunch", "free-lunch+held-out")
FREE_LUNCH_SHARE = 0.05
SPLIT_SHARES = (0.6, 0.2, 0.2)


@dataclass(frozen=True, eq=False)
class Partition:
    """Disjoint, sorted row numbers."""

    erm: np.ndarray  # trains the backbone, or a linear probe on a frozen one
    pool: np.ndarray  # held out, for fitting a new last layer
    tune: np.ndarray  # held out, for choosing among candidates
    test: np.ndarray

    @property
    def held_out(self) -> np.ndarray:
        return np.union1d(self.pool, self.tune)

    def roles(self, size: int) -> np.ndarray:
        """Each row's index into `ROLES`, or -1 if it has none."""
        roles = np.full(size, -1, np.int8)
        for code, role in enumerate(ROLES):
            roles[getattr(self, role)] = code
        return roles

    @classmethod
    def from_roles(cls, roles: np.ndarray) -> "Partition":
        return cls(*(np.flatnonzero(roles == code) for code in range(len(ROLES))))


def make_partition(rows: Rows, seed: int, scheme: str = "train") -> Partition:
    """Halve val into pool and tune, then apply the scheme.

    The halving looks at which labels exist, never at their values. Rows with no class join the pool.
    """
    require_choice("partition", scheme, SCHEMES)
    erm, val = rows.in_split("train"), rows.in_split("val")
    kind = (rows.labels.known * (1 + rows.has_attribute))[val]
    pooled = (kind == 0) | (rank_within(kind, stream(seed, "halves")) < np.bincount(kind)[kind] // 2)
    pool, tune = val[pooled], val[~pooled]
    if scheme.endswith("+held-out"):
        erm, pool = np.union1d(erm, pool), pool[:0]
    if scheme.startswith("free-lunch"):
        size = max(1, round(FREE_LUNCH_SHARE * len(erm)))
        pool = np.sort(stream(seed, "free lunch").permutation(erm)[:size])
        erm = np.setdiff1d(erm, pool)
    return Partition(erm, pool, tune, rows.in_split("test"))


def make_splits(strata: np.ndarray, seed: int) -> np.ndarray:
    """A 60/20/20 split of each stratum."""
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    place = (rank_within(inverse, stream(seed, "splits")) + 0.5) / counts[inverse]
    return np.searchsorted(np.cumsum(SPLIT_SHARES)[: len(SPLITS) - 1], place).astype(np.int8)
