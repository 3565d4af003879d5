"""Unpacking archives. Only plain files are written, and only inside the folder: no links, owners or modes."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from stat import S_ISLNK
from typing import Any

from embedkit.errors import EmbedkitError, some
from embedkit.store.files import remove

Member = tuple[str, Callable[[], Any] | None]  # a name, and how to open it if it is a plain file


def unpack(archive: Path, wanted: Collection[str], folder: Path) -> None:
    """Put the files or folders named `wanted`, from any depth, into `folder`. Each appears whole or not at all."""
    staging = folder / f".{archive.name}.unpacking"
    remove(staging)
    try:
        for name, open_member in _zip_members(archive) if archive.suffix == ".zip" else _tar_members(archive):
            path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
            if open_member is None or path.anchor or ".." in path.parts or ":" in name:
                raise EmbedkitError(
                    f"{archive} holds {name!r}, which is a link or lies outside its folder, so nothing was "
                    "unpacked. Fetch the archive from its makers."
                )
            top = next((depth for depth, part in enumerate(path.parts) if part in wanted), None)
            if top is not None and "__MACOSX" not in path.parts:
                target = staging.joinpath(*path.parts[top:])
                target.parent.mkdir(parents=True, exist_ok=True)
                with open_member() as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
        if absent := [name for name in wanted if not (staging / name).exists()]:
            raise EmbedkitError(f"{archive} does not hold {some(absent)}. Fetch the archive from its makers.")
        for name in wanted:
            (staging / name).replace(folder / name)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise EmbedkitError(f"{archive} is damaged ({error}). Delete it, and run this again.") from None
    finally:
        remove(staging)


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        for entry in opened.infolist():
            if not entry.is_dir():
                link = S_ISLNK(entry.external_attr >> 16)
                yield entry.filename, None if link else partial(opened.open, entry)


def _tar_members(archive: Path) -> Iterator[Member]:
    with tarfile.open(archive) as opened:
        for entry in opened:
            if not entry.isdir():
                yield entry.name, partial(opened.extractfile, entry) if entry.isfile() else None
