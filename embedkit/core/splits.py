"""Which rows are train, val and test, and which role each plays in a fit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from embedkit.config import Scheme, choices
from embedkit.core.rows import MISSING, SPLITS, Rows
from embedkit.core.sampling import rank_within, stream
from embedkit.errors import require_choice

SHARES = (0.6, 0.2, 0.2)  # of train, val and test
# For a model that has a head and saw none of the rows. No row is needed for training.
HELD_OUT_SHARES = (0.0, 0.6, 0.4)

ROLES = ("erm", "pool", "tune", "test")
SCHEMES = choices(Scheme)
FREE_LUNCH_SHARE = 0.05  # of the training rows, which the free-lunch schemes hold out as the pool


def split_keys(values: Iterable[bytes]) -> np.ndarray:
    """Hash values to the 64-bit keys that `make_splits` takes.

    Args:
        values: Each row's content digest or subject.
    """
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64)


def make_splits(
    keys: np.ndarray,
    clusters: np.ndarray,
    labelled: np.ndarray,
    seed: int,
    shares: tuple[float, ...] = SHARES,
    previous: np.ndarray | None = None,
) -> np.ndarray:
    """Assign each cluster to train, val or test.

    Args:
        keys: A hash of each row's content or subject.
        clusters: For each row, the number of a row of its cluster.
        labelled: Which rows have a class. A cluster with none goes to val, where `annotate` can ask for labels.
        seed: Another seed gives another split.
        shares: The probabilities of train, val and test.
        previous: Each row's earlier split, or `MISSING`. A cluster keeps its rows' first in `SPLITS` order.

    Returns:
        Each row's index into `SPLITS`.
    """
    lowest = np.full(len(keys), np.iinfo(np.uint64).max)
    np.minimum.at(lowest, clusters[labelled], keys[labelled])
    salt = int(stream(seed, "splits").integers(1 << 63))
    draws = [xxhash.xxh3_64_intdigest(key.to_bytes(8), salt) / 2**64 for key in lowest.tolist()]
    splits = np.searchsorted(np.cumsum(shares)[:-1], draws, side="right")
    splits[np.bincount(clusters, labelled, len(keys)) == 0] = SPLITS.index("val")
    if previous is not None:
        kept = np.full(len(keys), len(SPLITS))
        np.minimum.at(kept, clusters[previous != MISSING], previous[previous != MISSING])
        splits = np.where(kept < len(SPLITS), kept, splits)
    return splits[clusters].astype(np.int8)


@dataclass(frozen=True, eq=False)
class Partition:
    """The rows of each role in a fit, as disjoint, sorted row numbers.

    Attributes:
        erm: The rows that train the backbone, or a linear probe on a frozen one.
        pool: Held-out rows for fitting a new last layer.
        tune: Held-out rows for choosing among candidates.
        test: The rows for the final scores. Methods cannot read their labels.
    """

    erm: np.ndarray
    pool: np.ndarray
    tune: np.ndarray
    test: np.ndarray

    @property
    def held_out(self) -> np.ndarray:
        """The pool and tune rows together."""
        return np.union1d(self.pool, self.tune)

    def roles(self, size: int) -> np.ndarray:
        """Each row's index into `ROLES`, or -1 if it has no role.

        Args:
            size: The number of rows in the data set.
        """
        roles = np.full(size, -1, np.int8)
        for code, role in enumerate(ROLES):
            roles[getattr(self, role)] = code
        return roles

    @classmethod
    def from_roles(cls, roles: np.ndarray) -> "Partition":
        """Build a partition from each row's role.

        Args:
            roles: As the method `roles` returns them.
        """
        return cls(*(np.flatnonzero(roles == code) for code in range(len(ROLES))))


def make_partition(rows: Rows, seed: int, scheme: str = "train") -> Partition:
    """Halve val into pool and tune, then apply the scheme. A cluster is never divided.

    The halving is random, except that the pool gets every class of val. Rows with no class join the pool.

    Args:
        rows: The whole data set.
        seed: Decides the halves, and the rows that free-lunch holds out.
        scheme: One of `SCHEMES`. +held-out adds the pool to `erm`; free-lunch takes 5% of `erm` as the pool.

    Raises:
        EmbedkitError: If the scheme is unknown.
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
    """Move one cluster from tune to the pool for each class that only tune has, unless that empties tune.

    Args:
        partition: The partition to adjust.
        rows: The whole data set.
    """
    labels, tune = rows.labels.codes, partition.tune
    lacking = tune[rows.labels.known[tune] & ~np.isin(labels[tune], labels[partition.pool])]
    moved = rows.related(tune, lacking[np.unique(labels[lacking], return_index=True)[1]])
    if moved.all():
        return partition
    return replace(partition, pool=np.union1d(partition.pool, tune[moved]), tune=tune[~moved])


def with_clusters_whole(partition: Partition, rows: Rows) -> Partition:
    """Drop held-out rows so that no cluster spans `erm`, the pool and tune.

    A row is dropped if its cluster has rows in `erm`, or if the cluster's first held-out row is in the other half.

    Args:
        partition: A partition that may divide clusters, such as one fixed by training.
        rows: The whole data set.
    """
    held_out = partition.held_out
    held_out = held_out[~rows.related(held_out, partition.erm)]
    pooled = np.isin(held_out, partition.pool)
    first, cluster_of = np.unique(rows.clusters_of(held_out), return_index=True, return_inverse=True)[1:]
    kept = pooled == pooled[first][cluster_of]
    return replace(partition, pool=held_out[kept & pooled], tune=held_out[kept & ~pooled])
