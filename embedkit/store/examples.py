"""A cache's raw inputs, found again in its data and checked against what the backbone saw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedkit.errors import EmbedkitError
from embedkit.store.cache import Cache
from embedkit.store.data import read_manifest
from embedkit.store.digests import input_digests
from embedkit.store.manifest import Data, Manifest


@dataclass(frozen=True)
class Example:
    id: str
    path: str | None = None
    texts: tuple[str, ...] = ()


def find_manifest(cache: Cache, moved: str | Path | Data | None = None) -> Manifest | None:
    """The cache's data, read as it was then. None if it never named its inputs, as after an import."""
    data = moved if isinstance(moved, Data) else Data(**cache.about.provenance.get("data", {"source": None}))
    if isinstance(moved, str | Path):
        data = replace(data, source=moved, root=data.root if data.root and Path(data.root).is_dir() else None)
    if data.source is None:
        return None
    try:
        manifest = read_manifest(data, need_labels=False)
    except EmbedkitError as error:
        raise EmbedkitError(
            f"The data of {cache.path} cannot be read: {error} If it has moved, name it with --data."
        ) from None
    if cache.about.digests is None and not np.array_equal(manifest.rows.ids, cache.about.rows.ids):
        raise EmbedkitError(f"{manifest.source} no longer has the rows of {cache.path}. Import it again.")
    return manifest if manifest.kind else None


def find_examples(cache: Cache, manifest: Manifest, rows: Sequence[int] | np.ndarray) -> dict[int, Example]:
    """The inputs of the cache's `rows`. One that is gone, or has changed since, is left out."""
    ids, digests = cache.about.rows.ids, cache.about.digests
    places = {name: place for place, name in enumerate(manifest.rows.ids)}
    present = np.array([row for row in rows if ids[row] in places], int)
    found = manifest.take(np.array([places[name] for name in ids[present]], int))
    same = np.full(len(present), True) if digests is None else input_digests(found)[0] == digests[present]
    return {
        int(row): Example(ids[row], texts=value) if found.kind == "text" else Example(ids[row], path=value)
        for row, value, unchanged in zip(present, found.inputs, same, strict=True)
        if unchanged
    }
