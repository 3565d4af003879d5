"""Pictures that lie inside another file or a table: small references to them, and reading their bytes.

Parquet files and compressed archives can only be read forward cheaply. Their pictures are fetched in order, by one
reader, and handed to the decoding threads as bytes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from embedkit.compression import DAMAGE, STREAMS, open_stream
from embedkit.core.threads import prefetch, row_slices
from embedkit.inputs.base import Unreadable

ROWS_PER_FETCH = 32


class Cursor(Protocol):
    """An open shard."""

    def read(self, place: int, size: int) -> bytes:
        """Return one picture's bytes.

        Args:
            place: As in `Embedded`.
            size: As in `Embedded`.
        """

    def close(self) -> None:
        """Close the file."""


class Shard(Protocol):
    """A file that holds many pictures. Shards that are equal are the same file."""

    @property
    def path(self) -> Path:
        """The file."""

    @property
    def seekable(self) -> bool:
        """Whether its pictures can be read in any order at no extra cost."""

    def open(self) -> Cursor:
        """Open the file."""


@dataclass(frozen=True)
class Archive:
    """A shard in which each picture is a range of bytes, such as a tar file.

    Attributes:
        path: The file, which may be compressed.
    """

    path: Path

    @property
    def seekable(self) -> bool:
        """Whether it is uncompressed."""
        return self.path.suffix.lower() not in STREAMS

    def open(self) -> Cursor:
        """Open the file."""
        return _ArchiveCursor(self.path)


class _ArchiveCursor:
    def __init__(self, path: Path) -> None:
        self.stream = open_stream(path)

    def read(self, place: int, size: int) -> bytes:
        self.stream.seek(place)
        return self.stream.read(size)

    def close(self) -> None:
        self.stream.close()


@dataclass(frozen=True, slots=True)
class Embedded:
    """A reference to a picture in a shard.

    Attributes:
        shard: The file.
        name: What the shard calls the picture, or else its row.
        place: Where it is: a byte offset or a row, as the shard counts.
        size: Its length in bytes, if the shard needs that.
    """

    shard: Shard
    name: str
    place: int
    size: int = 0

    def __str__(self) -> str:
        return f"{self.shard.path}:{self.name}"


@dataclass(frozen=True, slots=True, eq=False)
class Held:
    """A picture's bytes in memory, or in a table that is mapped into memory.

    Attributes:
        name: Its name in messages.
        content: Bytes or an Arrow buffer.
        fault: Why there are none, if that is so.
    """

    name: str
    content: Any = b""
    fault: str = ""

    def __str__(self) -> str:
        return self.name


Picture = str | Embedded | Held  # a string is the path of a file


class _Reader:
    """Reads pictures, and keeps its place in the last shard."""

    def __init__(self) -> None:
        self.shard: Shard | None = None
        self.stack = ExitStack()

    def hold(self, picture: Embedded) -> Held:
        try:
            if picture.shard != self.shard:
                self.close()
                self.cursor = self.stack.enter_context(closing(picture.shard.open()))
                self.shard = picture.shard
            return Held(str(picture), self.cursor.read(picture.place, picture.size))
        except (*DAMAGE, ValueError) as error:
            self.close()
            return Held(str(picture), fault=getattr(error, "strerror", None) or str(error).partition("\n")[0])

    def fetch(self, pictures: Sequence[Picture]) -> list[Picture]:
        by_shard: dict[Shard, list[tuple[int, int, Embedded]]] = {}
        for at, picture in enumerate(pictures):
            if isinstance(picture, Embedded) and not picture.shard.seekable:
                by_shard.setdefault(picture.shard, []).append((picture.place, at, picture))
        found = list(pictures)
        for wanted in by_shard.values():
            for _, at, picture in sorted(wanted):
                found[at] = self.hold(picture)
        return found

    def close(self) -> None:
        self.shard = None
        self.stack.close()


def content_of(picture: Embedded | Held) -> Any:
    """Return a picture's bytes. Call `fetched` first to read several.

    Args:
        picture: Any picture but a file of its own.

    Raises:
        Unreadable: If its shard is missing or damaged.
    """
    if isinstance(picture, Embedded):
        with closing(_Reader()) as reader:
            picture = reader.hold(picture)
    if picture.fault:
        raise Unreadable(picture.fault)
    return picture.content


def is_streamed(picture: Picture) -> bool:
    """Return whether a picture is in a shard that is only read forward.

    Args:
        picture: Any picture.
    """
    return isinstance(picture, Embedded) and not picture.shard.seekable


def fetched(pictures: Sequence[Picture]) -> list[Picture]:
    """Return the pictures with the streamed ones read into memory, in one pass over each shard.

    Args:
        pictures: No more than fit in memory, in any order.
    """
    with closing(_Reader()) as reader:
        return reader.fetch(pictures)


def fetched_batches(
    pictures: Sequence[Picture], batches: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, list[Picture]]]:
    """Yield each batch with its pictures as `fetched` gives them, reading ahead in one thread.

    Args:
        pictures: All pictures.
        batches: Positions among them. If these rise, each shard is read once.
    """

    def fetch(rows: np.ndarray) -> tuple[np.ndarray, list[Picture]]:
        return rows, reader.fetch([pictures[row] for row in rows.tolist()])

    with closing(_Reader()) as reader:
        yield from prefetch(fetch, batches, 1) if any(map(is_streamed, pictures)) else map(fetch, batches)


def write_copy(pictures: Sequence[Picture], path: Path) -> None:
    """Copy the streamed pictures into one file that can be read in any order. Without any, nothing is written.

    Args:
        pictures: All pictures.
        path: The file. It gets their bytes, then the offset of each and of their end.
    """
    if not (streamed := list(filter(is_streamed, pictures))):
        return
    rows, offsets = np.arange(len(streamed)), [0]
    with path.open("wb") as file:
        for _, batch in fetched_batches(
            streamed, (rows[part] for part in row_slices(len(rows), ROWS_PER_FETCH))
        ):
            for picture in batch:
                assert isinstance(picture, Held)
                offsets.append(offsets[-1] + file.write(picture.content))
        file.write(np.array(offsets, np.int64).tobytes())


def in_copy(pictures: Sequence[Picture], path: Path) -> list[Picture]:
    """Return the pictures, with the streamed ones referring to their copy.

    Args:
        pictures: What `write_copy` was given.
        path: The file that it wrote.
    """
    found, archive = list(pictures), Archive(path)
    if rows := [row for row, picture in enumerate(pictures) if is_streamed(picture)]:
        offsets = np.fromfile(path, np.int64, offset=path.stat().st_size - 8 * (len(rows) + 1)).tolist()
        for row, start, end in zip(rows, offsets, offsets[1:], strict=False):
            found[row] = Embedded(archive, str(row + 1), start, end - start)
    return found
