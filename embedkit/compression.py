"""Files whose last extension names a compression, such as data.csv.gz."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from embedkit.errors import EmbedkitError

STREAMS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
COMPRESSIONS = (*STREAMS, ".zst", ".zip")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, BadZipFile)  # what reading a damaged file raises


def plain_path(path: Path) -> Path:
    """Return the path that a file would have once unpacked.

    Args:
        path: Any file. Only its name is read.
    """
    if path.suffix.lower() == ".tgz":
        return path.with_suffix(".tar")
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def open_stream(path: Path) -> BinaryIO:
    """Open a file to read its unpacked bytes. In a compressed one, only seeking forward is cheap.

    Args:
        path: A file that is plain, or compressed by one of `STREAMS`.
    """
    return STREAMS.get(path.suffix.lower(), open)(path, "rb")


def unpacked(path: Path) -> bytes:
    """Return the whole content of a file.

    Args:
        path: A file that is plain, or compressed by one of `COMPRESSIONS`.

    Raises:
        EmbedkitError: If it cannot be unpacked, or is a zip archive of several files.
    """
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return path.read_bytes()
    try:
        if suffix == ".zip":
            return _only_member(path)
        if suffix == ".zst":
            import pyarrow as pa

            return pa.input_stream(str(path), "zstd").read()
        with open_stream(path) as stream:
            return stream.read()
    except (*DAMAGE, RuntimeError) as error:  # zipfile raises the last for a password
        raise EmbedkitError(f"{path} cannot be unpacked ({error}). Copy or compress it again.") from None


def _only_member(path: Path) -> bytes:
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise EmbedkitError(f"{path} holds {len(names):,} files, not one table. Unpack it first.")
        return archive.read(names[0])
