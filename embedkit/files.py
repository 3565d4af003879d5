"""Writing files so that a reader sees the old one or the new one, and never half of either."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embedkit.errors import EmbedkitError


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Hold the right to write `path`. The system lets go of it when the process dies."""
    from filelock import FileLock, Timeout

    path = _named(path)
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
    """Yields a temporary name. The file or new folder built there becomes `path` if the block succeeds."""
    path = _named(path)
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
            f"Cannot write {path}: {error.strerror or error}. Finished work is kept; mend this and run again."
        ) from error
    finally:
        remove(temporary)


def _named(path: Path) -> Path:
    if not (resolved := path.resolve()).name:
        raise EmbedkitError(f"{path} is the root folder. Give -o a name of its own.")
    return resolved


def require_writable(path: Path) -> None:
    """Find out before the work whether the file `path` can be written."""
    if path.is_dir():
        raise EmbedkitError(f"{path} is a folder. Give -o the name of a file.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise EmbedkitError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from None


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


class NewerFormat(EmbedkitError):
    """The file comes from a later release, so it is neither read nor replaced."""


def require_known_format(path: Path, kind: str, version: int, known: int) -> None:
    if version > known:
        raise NewerFormat(
            f"{path} is a {kind} of format version {version}, from a newer embedkit; this one reads up to "
            f"version {known}. Upgrade embedkit."
        )
