"""Content hashes, which tell whether a row, a file or a setting has changed."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.errors import EmbedkitError

DIGEST = np.dtype("S16")
READ_BYTES = 1 << 20


def fingerprint(*values: Any) -> str:
    """Return a hexadecimal digest of some values.

    Args:
        *values: Values that JSON can hold. Any other is hashed by its `str`.
    """
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def arrays_digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Return one hexadecimal digest of the names, shapes and bytes of some arrays.

    Args:
        arrays: Arrays by name. Their order does not matter.
    """
    return fingerprint(
        {
            name: (a.shape, xxhash.xxh3_128_hexdigest(np.ascontiguousarray(a).data))
            for name, a in arrays.items()
        }
    )


def value_digests(values: Iterable[Any]) -> np.ndarray:
    """Return an array with a 16-byte digest of each value.

    Args:
        values: Values that JSON can hold.
    """
    return np.array([xxhash.xxh3_128_digest(json.dumps(value).encode()) for value in values], DIGEST)


def file_digest(path: str | Path) -> bytes:
    """Return the 16-byte digest of a file's content.

    Args:
        path: The file, which is read in chunks.
    """
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - building a Path costs as much as a small read
        while chunk := file.read(READ_BYTES):
            digest.update(chunk)
    return digest.digest()


def folder_digests(folder: Path) -> dict[str, str]:
    """Return the hexadecimal digest of each file in a folder, by its relative path.

    Args:
        folder: The folder. Its subfolders are included.
    """
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): file_digest(path).hex() for path in files}


def require_intact(folder: Path, digests: Mapping[str, str], hint: str) -> None:
    """Check files against their recorded digests.

    Args:
        folder: The folder that holds them.
        digests: Digests by relative path, as `folder_digests` returns them.
        hint: The advice that ends the message.

    Raises:
        EmbedkitError: If a file is missing or differs.
    """
    for name, digest in digests.items():
        if not (path := folder / name).is_file() or file_digest(path).hex() != digest:
            raise EmbedkitError(f"{path} is missing, damaged or changed: it fails its checksum. {hint}")


def paths_digest(paths: Iterable[str | Path]) -> str:
    """Return one hexadecimal digest of the contents of files and whole folders.

    Args:
        paths: Files or folders. One that does not exist counts as empty.
    """
    contents = [
        [
            (file.relative_to(path), file_digest(file).hex())
            for file in [path, *sorted(path.rglob("*"))]
            if file.is_file()
        ]
        for path in map(Path, paths)
    ]
    return fingerprint(contents)


def find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the position of each digest's first occurrence in another array, or -1 if it is absent.

    Args:
        wanted: The digests to look up.
        among: The digests to search, in any order.
    """
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == wanted, places, -1)
