"""The split that is made where the data has none.

A row's split follows from its own content, or from its subject, so it does not depend on the other rows.
"""

from collections.abc import Iterable

import numpy as np
import xxhash

from embedkit.core.rows import MISSING, SPLITS
from embedkit.core.streams import stream

SHARES = (0.6, 0.2, 0.2)
# For a model that has a head and saw none of the rows. No row is needed for training.
HELD_OUT_SHARES = (0.0, 0.6, 0.4)


def split_keys(values: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64)


def make_splits(
    keys: np.ndarray,
    clusters: np.ndarray,
    labelled: np.ndarray,
    seed: int,
    shares: tuple[float, ...] = SHARES,
    previous: np.ndarray | None = None,
) -> np.ndarray:
    """Give each cluster a split.

    Args:
        keys: A hash of each row's content or subject.
        clusters: For each row, the number of a row of its cluster.
        labelled: Which rows have a class. A cluster with none goes to val, where it can be asked about.
        seed: Another seed gives another split.
        shares: The chance of train, val and test.
        previous: The split that each row had before, or `MISSING`. A cluster takes the first of its rows'.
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
