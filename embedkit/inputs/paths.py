"""Finding the file that a manifest's path or bare id stands for."""

import errno
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from embedkit.errors import EmbedkitError, some

SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|jp2|png|webp|avif|tiff?|bmp|gif|p[pg]m|heic)", re.IGNORECASE)
NO_FILE = os.strerror(errno.ENOENT)


def is_absolute(path: str) -> bool:
    """Return whether a path starts at a root or a drive.

    Args:
        path: A path as any system writes it.
    """
    return path.startswith(("/", "\\")) or path[1:3] in (":/", ":\\")


def picture_files(cells: Sequence[Any], root: Path, where: Callable[[int], str]) -> list[Any]:
    """Return each path as an absolute one, with the extension that its file has if it lacks one.

    Args:
        cells: Paths with forward slashes. Cells that are not text are returned as they are.
        root: The folder that the paths are relative to.
        where: Gives a row's location for a message.

    Raises:
        EmbedkitError: If several pictures differ only in their extension.
    """
    files, listing = list(cells), cache(_pictures_by_stem)
    for row, cell in enumerate(cells):
        if not isinstance(cell, str):
            continue
        files[row] = path = cell if is_absolute(cell) else f"{root}/{cell}"
        if SUFFIX.fullmatch(path, max(0, path.rfind("."))):
            continue
        folder, _, stem = path.rpartition("/")
        names = listing(folder).get(unicodedata.normalize("NFC", stem), ())
        if names and not Path(path).is_file():
            if len(names) > 1:
                raise EmbedkitError(f"{where(row)}: {cell!r} may be any of {some(names)}. Add its extension.")
            files[row] = f"{folder}/{names[0]}"
    return files


def _pictures_by_stem(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):  # its files are reported as missing when they are read
        for path in sorted(Path(on_disk(folder)).iterdir()):
            if SUFFIX.fullmatch(path.suffix):
                found.setdefault(unicodedata.normalize("NFC", path.stem), []).append(path.name)
    return found


def on_disk(path: str) -> str:
    """Return a path in the Unicode normal form in which it exists, since macOS and other systems differ.

    Args:
        path: The path as the manifest spells it. It is returned unchanged if no form exists.
    """
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)
