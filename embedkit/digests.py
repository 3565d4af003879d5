"""Digests of content: what makes a row, a file or a setting the same as before."""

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
    """A digest of plain values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def arrays_digest(arrays: Mapping[str, np.ndarray]) -> str:
    return fingerprint(
        {
            name: (a.shape, xxhash.xxh3_128_hexdigest(np.ascontiguousarray(a).data))
            for name, a in arrays.items()
        }
    )


def value_digests(values: Iterable[Any]) -> np.ndarray:
    """A digest of each plain value."""
    return np.array([xxhash.xxh3_128_digest(json.dumps(value).encode()) for value in values], DIGEST)


def file_digest(path: str | Path) -> bytes:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - building a Path costs as much as a small read
        while chunk := file.read(READ_BYTES):
            digest.update(chunk)
    return digest.digest()


def folder_digests(folder: Path) -> dict[str, str]:
    """Of each file under `folder`, by its relative path."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): file_digest(path).hex() for path in files}


def require_intact(folder: Path, digests: Mapping[str, str], hint: str) -> None:
    for name, digest in digests.items():
        if not (path := folder / name).is_file() or file_digest(path).hex() != digest:
            raise EmbedkitError(f"{path} is missing, damaged or changed: it fails its checksum. {hint}")


def paths_digest(paths: Iterable[str | Path]) -> str:
    """A digest of files and of whole folders. A path that does not exist counts as empty."""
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
    """For each wanted digest, the position of its first occurrence in `among`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == wanted, places, -1)
