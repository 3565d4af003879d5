"""Writing files safely, with locks and atomic replacement, and checking the format version of stored ones."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embedkit.errors import EmbedkitError


class NewerFormat(EmbedkitError):
    """The file comes from a later release, so it is neither read nor replaced."""


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for writing a path, and delete temporary files that earlier writers left.

    The operating system releases the lock if the process dies.

    Args:
        path: The file or folder to be written.

    Raises:
        EmbedkitError: If another process holds the lock.
    """
    from filelock import FileLock, Timeout

    path = _resolved(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise EmbedkitError(
            f"Another process is writing {path}. Wait for it, or choose another -o."
        ) from None
    try:
        own = re.compile(rf"\.{re.escape(path.name)}\.(\d+|old)\.tmp")
        for abandoned in path.parent.glob(".*.tmp"):
            if own.fullmatch(abandoned.name):
                remove(abandoned)
        yield
    finally:
        lock.release()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file or a new folder so that a reader sees the old one or the new one, never a part.

    Args:
        path: The destination. Its parent folders are created.

    Yields:
        A temporary path. What is built there becomes `path` if the block succeeds.

    Raises:
        EmbedkitError: If writing fails, as on a full disk.
    """
    path = _resolved(path)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        for file in [temporary] if temporary.is_file() else filter(Path.is_file, temporary.rglob("*")):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        temporary.replace(path)
    except OSError as error:
        raise EmbedkitError(
            f"Cannot write {path}: {error.strerror or error}. Finished work is kept; fix this and run again."
        ) from error
    finally:
        remove(temporary)


def _resolved(path: Path) -> Path:
    if not (resolved := path.resolve()).name:
        raise EmbedkitError(f"{path} is the root folder. Give -o another path.")
    return resolved


def require_writable(path: Path) -> None:
    """Check that a file can be written, before the work that makes it.

    Args:
        path: The file, whose folder need not exist yet.

    Raises:
        EmbedkitError: If it is a folder, or its folder is not writable.
    """
    if path.is_dir():
        raise EmbedkitError(f"{path} is a folder. Give -o the name of a file.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise EmbedkitError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from None


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically, in UTF-8.

    Args:
        path: The destination.
        text: The content. Line endings are written as they are.
    """
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def remove(path: Path) -> None:
    """Delete a file or a whole folder.

    Args:
        path: What to delete. It need not exist.
    """
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def require_known_format(path: Path, kind: str, version: int, known: int) -> None:
    """Check that this release can read a stored file.

    Args:
        path: The file, for the message.
        kind: What it is, such as "cache".
        version: The format version that it states.
        known: The latest version that this release reads.

    Raises:
        NewerFormat: If the file's version is later.
    """
    if version > known:
        raise NewerFormat(
            f"{path} is a {kind} of format version {version}, from a newer embedkit; this one reads up to "
            f"version {known}. Upgrade embedkit."
        )
