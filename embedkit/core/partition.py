"""Which rows play which role."""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.balance import rank_within
from embedkit.core.rows import Rows
from embedkit.core.streams import stream
from embedkit.errors import require_choice

ROLES = ("erm", "pool", "tune", "test")
SCHEMES = ("train", "train+held-out", "free-lunch", "free-lunch+held-out")
FREE_LUNCH_SHARE = 0.05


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
    """Halve val into pool and tune, then apply the scheme. A cluster is never divided.

    The halving is random, except that the pool gets every class of val. Rows with no class join the pool.
    """
    require_choice("partition", scheme, SCHEMES)
    erm, val = rows.in_split("train"), rows.in_split("val")
    val = val[~rows.related(val, erm)]
    clusters, cluster_of = np.unique(rows.clusters_of(val), return_inverse=True)
    kind = np.zeros(len(clusters), int)
    np.maximum.at(kind, cluster_of, (rows.labels.known * (1 + rows.has_attribute))[val])
    pooled = (kind == 0) | (rank_within(kind, stream(seed, "halves")) < np.bincount(kind)[kind] // 2)
    halves = Partition(erm, val[pooled[cluster_of]], val[~pooled[cluster_of]], rows.in_split("test"))
    partition = with_every_class_in_pool(halves, rows)
    if scheme.endswith("+held-out"):
        partition = replace(partition, erm=np.union1d(erm, partition.pool), pool=erm[:0])
    if scheme.startswith("free-lunch"):
        size = max(1, round(FREE_LUNCH_SHARE * len(partition.erm)))
        drawn = rows.related(partition.erm, stream(seed, "free lunch").permutation(partition.erm)[:size])
        partition = replace(partition, erm=partition.erm[~drawn], pool=partition.erm[drawn])
    return partition


def with_every_class_in_pool(partition: Partition, rows: Rows) -> Partition:
    """Move one cluster from tune to the pool for each class that only tune has, unless that empties tune."""
    labels, tune = rows.labels.codes, partition.tune
    lacking = tune[rows.labels.known[tune] & ~np.isin(labels[tune], labels[partition.pool])]
    moved = rows.related(tune, lacking[np.unique(labels[lacking], return_index=True)[1]])
    if moved.all():
        return partition
    return replace(partition, pool=np.union1d(partition.pool, tune[moved]), tune=tune[~moved])


def with_clusters_whole(partition: Partition, rows: Rows) -> Partition:
    """Leave out the held-out rows whose cluster has trained the backbone, or begins in the other half."""
    held_out = partition.held_out
    held_out = held_out[~rows.related(held_out, partition.erm)]
    pooled = np.isin(held_out, partition.pool)
    first, cluster_of = np.unique(rows.clusters_of(held_out), return_index=True, return_inverse=True)[1:]
    kept = pooled == pooled[first][cluster_of]
    return replace(partition, pool=held_out[kept & pooled], tune=held_out[kept & ~pooled])
