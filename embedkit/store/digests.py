"""Digests of content: what makes a row, a file or a setting the same as before."""

import json
import unicodedata
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.errors import EmbedkitError
from embedkit.store.manifest import Manifest

DIGEST = np.dtype("S16")
READ_BYTES = 1 << 20
FILES_PER_JOB = 256
READERS = 4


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


def on_disk(path: str) -> str:
    """`path` in the spelling of accents that the disk has, since macOS and the others differ."""
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def name_digests(manifest: Manifest) -> np.ndarray:
    """A digest of each row that needs no file: of a text itself, and otherwise of the id."""
    names = manifest.inputs if manifest.kind == "text" else manifest.rows.ids
    return np.array([xxhash.xxh3_128_digest(json.dumps(name).encode()) for name in names], DIGEST)


def input_digests(manifest: Manifest) -> tuple[np.ndarray, dict[int, str]]:
    """A digest of each row's content, and why some files could not be read."""
    if manifest.kind != "picture":
        return name_digests(manifest), {}
    unreadable = {}

    def digest(row: int) -> bytes:
        try:
            return file_digest(on_disk(manifest.inputs[row]))
        except OSError as error:
            unreadable[row] = error.strerror or str(error)
            return xxhash.xxh3_128_digest(f"unreadable row {row}".encode())

    jobs = [
        range(start, min(start + FILES_PER_JOB, len(manifest)))
        for start in range(0, len(manifest), FILES_PER_JOB)
    ]
    with ThreadPoolExecutor(READERS) as pool:
        digests = list(chain.from_iterable(pool.map(lambda rows: [digest(row) for row in rows], jobs)))
    return np.array(digests, DIGEST), unreadable


def find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each wanted digest, the position of its first occurrence in `among`, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == wanted, places, -1)
