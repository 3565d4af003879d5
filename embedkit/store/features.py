"""A cache's features, memory-mapped from its file and checked row by row."""

import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from embedkit.core.head import blocks
from embedkit.errors import EmbedkitError

FLOAT, CHECKSUM = np.dtype("<f4"), np.dtype("<u8")
DENSE_SPAN = 3  # rows that fill at least a third of their range are quicker to read sequentially


class DamagedCache(EmbedkitError):
    """A cache cannot be read, or fails a checksum."""

    def __init__(self, path: Path, reason: object) -> None:
        """Build the message, which says how to recover.

        Args:
            path: The cache.
            reason: What is wrong with it, as a phrase or an exception.
        """
        super().__init__(f"{path} is damaged: {reason}. Copy it again, or repeat the command that made it.")
        self._arguments = path, str(reason)

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:  # a worker process sends its errors by pickle
        return type(self), self._arguments


def row_checksums(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit checksum of each row.

    Args:
        values: Features, rows × width, contiguous and of the type `FLOAT`.
    """
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), CHECKSUM, len(values))


@dataclass(frozen=True)
class Layout:
    """Where the features lie in a cache's file.

    Attributes:
        shape: The number of rows, and of features per row.
        values_offset: The first byte of the features.
        checksums_offset: The first byte of the rows' checksums.
    """

    shape: tuple[int, int]
    values_offset: int
    checksums_offset: int


class StoredFeatures:
    """The dataset `/features`, indexed by rows. Each row is read on demand, and checked the first time."""

    def __init__(self, path: Path, handle: BinaryIO, layout: Layout) -> None:
        """Map the file into memory.

        Args:
            path: The cache, for messages and for reopening in another process.
            handle: The same file, open for reading. It may be closed afterwards.
            layout: Where the features lie in it.
        """
        self.path, self.shape = path, layout.shape
        self._origin = path.absolute(), _file_identity(handle), layout
        size, width = self.shape
        mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        self._values = np.frombuffer(mapped, FLOAT, size * width, layout.values_offset).reshape(size, width)
        self.checksums = np.frombuffer(mapped, CHECKSUM, size, layout.checksums_offset)
        self._checked, self._read_ahead = np.zeros(size, bool), _ReadAhead(mapped, layout)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the location, so that another process maps the file for itself."""
        return _reopened, self._origin

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows) if isinstance(rows, np.ndarray | list) else np.arange(self.shape[0])[rows]
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        self._read_ahead(rows)
        values = self._values.take(rows, axis=0)
        if not self._checked[rows].all():
            wrong = row_checksums(values.reshape(-1, self.shape[1])) != self.checksums[rows].ravel()
            if wrong.any():
                raise DamagedCache(self.path, f"the features of {wrong.sum():,} rows fail their checksums")
            self._checked[rows] = True
        return values

    def close(self) -> None:
        """Unmap the file. Windows cannot replace one that is mapped."""
        del self._values, self.checksums, self._read_ahead

    def intact(self) -> np.ndarray:
        """Check every row, and return a mask of those that match their checksums."""
        parts = blocks(np.arange(self.shape[0]), self.shape[1])
        self._checked = (
            np.concatenate([row_checksums(self._values[p[0] : p[-1] + 1]) for p in parts]) == self.checksums
        )
        return self._checked.copy()


class _ReadAhead:
    """Requests scattered rows from the operating system all at once.

    Otherwise it reads a few hundred kB around each row, one row after another.
    """

    def __init__(self, mapped: mmap.mmap, layout: Layout) -> None:
        """Start with no disk reads counted.

        Args:
            mapped: The whole file.
            layout: Where the features lie in it.
        """
        self.mapped, self.layout, self.disk_reads = mapped, layout, -1

    def __call__(self, rows: np.ndarray) -> None:
        if sys.platform == "win32" or not rows.size:
            return
        import resource

        usage, before = resource.getrusage(resource.RUSAGE_SELF), self.disk_reads
        self.disk_reads = usage.ru_inblock + usage.ru_majflt
        # If nothing has come from the disk since the last rows, the file is in memory.
        if self.disk_reads == before or np.ptp(rows) < DENSE_SPAN * rows.size:
            return
        size, length = self.layout.shape[0], self.layout.shape[1] * FLOAT.itemsize
        for start in (self.layout.values_offset + np.unique(rows % size).astype(np.int64) * length).tolist():
            self.mapped.madvise(
                mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, length + start % mmap.PAGESIZE
            )


def _file_identity(handle: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(handle.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _reopened(path: Path, identity: tuple[int, ...], layout: Layout) -> StoredFeatures:
    with path.open("rb") as handle:
        if _file_identity(handle) != identity:
            raise EmbedkitError(f"{path} has been replaced since it was opened. Open it again.")
        return StoredFeatures(path, handle, layout)
