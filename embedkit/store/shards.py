"""An unfinished extraction's rows: small files, each renamed into place whole, keyed by the inputs' content."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from embedkit.store.digests import DIGEST, arrays_digest
from embedkit.store.files import replacing


def write_shard(folder: Path, digests: np.ndarray, values: np.ndarray) -> None:
    with (
        replacing(folder / f"{arrays_digest({'digests': digests})}.npz") as temporary,
        temporary.open("wb") as file,
    ):
        np.savez(file, digests=digests, values=values)


def read_shards(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The digests and values of each shard. A damaged one is deleted, so that its rows are made again."""
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as shard:
                contents = shard["digests"], shard["values"]
        except (BadZipFile, ValueError, KeyError, EOFError, NotImplementedError):
            path.unlink()
        else:
            yield contents


def sharded_digests(folder: Path) -> np.ndarray:
    return np.concatenate([np.empty(0, DIGEST), *(digests for digests, _ in read_shards(folder))])
