"""Digests of content: what makes a row, a file or a setting the same as before."""

import json
import unicodedata
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.core.rows import SPLITS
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


def input_digests(manifest: Manifest) -> tuple[np.ndarray, dict[int, str]]:
    """A digest of each row's content, and why some files could not be read."""
    if manifest.kind == "text":
        return np.array(
            [xxhash.xxh3_128_digest(json.dumps(parts).encode()) for parts in manifest.inputs], DIGEST
        ), {}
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


def without_leaks(manifest: Manifest, digests: np.ndarray) -> Manifest:
    """Keep copies of one input on one side of the test split: mend a split made here, refuse one given."""
    rows = manifest.rows
    if manifest.split_seed is not None:
        labelled = np.flatnonzero(rows.labels.known)
        first = find(digests, digests[labelled])
        splits = np.where(first >= 0, rows.splits[labelled[first]], rows.splits)
        return replace(manifest, rows=replace(rows, splits=splits))
    test = rows.in_split("test")
    others = np.setdiff1d(np.arange(len(rows)), test)
    twins = find(digests[test], digests[others])
    leaks = [
        (row, others[twin])
        for row, twin in zip(test, twins, strict=True)
        if twin >= 0 and any(manifest.inputs[row])
    ]
    if leaks and not manifest.allow_overlap:
        row, twin = leaks[0]
        raise EmbedkitError(
            f"{manifest.where(row)}: this test input is also in {SPLITS[rows.splits[twin]]}, row "
            f"{manifest.row_numbers[twin]}, which flatters the scores ({len(leaks):,} such rows in all). "
            "Keep each input in one split, or accept them with --allow-overlap."
        )
    return manifest
