"""A cache's features, mapped from its file."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from embedkit.core.head import blocks
from embedkit.errors import EmbedkitError

FLOAT, CHECKSUM = np.dtype("<f4"), np.dtype("<u8")


class DamagedCache(EmbedkitError):
    def __init__(self, path: Path, fault: object) -> None:
        super().__init__(f"{path} is damaged: {fault}. Copy it again, or repeat the command that made it.")


def row_checksums(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), CHECKSUM, len(values))


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    values_offset: int
    checksums_offset: int


class StoredFeatures:
    """The rows of `/features`, read when asked for, and checked the first time."""

    def __init__(self, path: Path, handle: BinaryIO, layout: Layout) -> None:
        self.path, self.shape = path, layout.shape
        self._origin = path.absolute(), _stamp(handle), layout
        size, width = self.shape
        mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        self._values = np.frombuffer(mapped, FLOAT, size * width, layout.values_offset).reshape(size, width)
        self.checksums = np.frombuffer(mapped, CHECKSUM, size, layout.checksums_offset)
        self._checked = np.zeros(size, bool)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the file for itself."""
        return _reopened, self._origin

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows) if isinstance(rows, np.ndarray | list) else np.arange(self.shape[0])[rows]
        values = self._values.take(np.flatnonzero(rows) if rows.dtype == bool else rows, axis=0)
        if not self._checked[rows].all():
            wrong = row_checksums(values.reshape(-1, self.shape[1])) != self.checksums[rows].ravel()
            if wrong.any():
                raise DamagedCache(self.path, f"the features of {wrong.sum():,} rows fail their checksums")
            self._checked[rows] = True
        return values

    def intact(self) -> np.ndarray:
        """Which rows match their checksums."""
        parts = blocks(np.arange(self.shape[0]), self.shape[1])
        self._checked = (
            np.concatenate([row_checksums(self._values[p[0] : p[-1] + 1]) for p in parts]) == self.checksums
        )
        return self._checked.copy()


def _stamp(handle: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(handle.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _reopened(path: Path, stamp: tuple[int, ...], layout: Layout) -> StoredFeatures:
    with path.open("rb") as handle:
        if _stamp(handle) != stamp:
            raise EmbedkitError(f"{path} has been replaced since it was opened. Open it again.")
        return StoredFeatures(path, handle, layout)
