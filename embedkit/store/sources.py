"""Finding the sources of stored files: the cache of results, the data of a cache, a model's training rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.data.bins import edges_of
from embedkit.data.manifest import Data, Manifest
from embedkit.data.reading import exists, read_manifest, unused_columns
from embedkit.data.splitting import KnownRows
from embedkit.digests import DIGEST
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Example
from embedkit.selection.evaluation import evaluate
from embedkit.store.answers import read_answers
from embedkit.store.cache import Cache, open_cache
from embedkit.store.exported import read_record, read_seen_rows
from embedkit.store.results import Results
from embedkit.store.run import is_run, open_run


class StaleResults(EmbedkitError):
    """The labels have changed since `probe` ran, so its heads and scores are out of date."""


def cache_of(results: Results, moved: str | Path | None = None) -> Cache:
    """Open the cache that was probed, and check that its labels and answers are unchanged.

    Args:
        results: What `probe` found.
        moved: The cache's path, if it has moved.

    Raises:
        EmbedkitError: If the cache is missing, or holds other features.
        StaleResults: If its labels or splits, or the answer files, have changed.
    """
    source = results.cache
    path = Path(moved or source["path"])
    if not path.exists():
        raise EmbedkitError(f"There is no cache {path}. Say where it is now with --cache.")
    if (cache := open_cache(path)).identity != source["identity"]:
        raise EmbedkitError(
            f"{path} does not hold the features that were probed. Name the right cache with --cache, or probe again."
        )
    same = (
        cache.labels_digest == source["labels"] if "labels" in source else _scores_unchanged(results, cache)
    )
    if not same:
        raise StaleResults(f"The labels or splits in {path} have changed since `probe` ran. Run it again.")
    files = source.get("answer_files")
    if files and all(Path(name).is_file() for name in files["paths"]):
        try:
            same = read_answers(cache, files["paths"], files["encoding"]).digest == files["digest"]
        except EmbedkitError:
            same = False
        if not same:
            raise StaleResults(f"{' or '.join(files['paths'])} has changed since `probe` ran. Run it again.")
    return cache


def _scores_unchanged(results: Results, cache: Cache) -> bool:
    """Format version 1 has no digest of the labels, so only the test labels can be checked, by scoring again."""
    features, result = cache.features, results.results[0]
    test = features.rows.in_split("test")
    if features.rows.classes != results.classes or not features.rows.labels.known[test].any():
        return False
    now = {group.name: group for group in evaluate(result.head, features, test, test[:0]).groups}
    # One row's difference may be a tie that another machine's rounding breaks the other way.
    return not set(now) & {group.name for group in result.test.groups} or all(
        group.name in now
        and now[group.name].count == group.count
        and abs(now[group.name].accuracy - group.accuracy) * group.count < 1.5
        for group in result.test.groups
    )


def require_same_labels(cache: Cache, manifest: Manifest) -> None:
    """Check that a manifest still agrees with the cache that was made from it.

    Args:
        cache: A cache that has input digests.
        manifest: The data as it is now. Rows that are new to the cache are ignored.

    Raises:
        StaleResults: If an input of the cache now has another class, attribute or split.
    """
    assert cache.about.digests is not None
    names = [name for name in manifest.rows.attributes if name in cache.about.rows.attributes]
    cached = replace(cache.about.rows, splits=manifest.as_given(cache.about.rows.splits))
    before, now = (
        _label_tuples(rows, names, manifest.split_seed is None) for rows in (cached, manifest.rows)
    )
    by_id = dict(zip(cache.about.rows.ids, before, strict=True))
    changed = np.flatnonzero(
        [by_id.get(name) != labels for name, labels in zip(manifest.rows.ids, now, strict=True)]
    )
    if not len(changed):
        return
    by_content: dict[bytes, list[tuple[str, ...]]] = {}
    for digest, labels in zip(cache.about.digests.tolist(), before, strict=True):
        by_content.setdefault(digest, []).append(labels)
    for row, digest in zip(changed.tolist(), manifest.take(changed).digests()[0].tolist(), strict=True):
        if digest in by_content and all(_conflict(labels, now[row]) for labels in by_content[digest]):
            raise StaleResults(
                f"{manifest.where(row)} has another label or split than when {cache.path} was made. Repeat "
                "`extract`, which reuses the cached features, and then `probe`."
            )


def _label_tuples(rows: Rows, attributes: list[str], with_split: bool) -> list[tuple[str, ...]]:
    columns = [rows.labels, *(rows.attributes[name] for name in attributes)]
    columns += [Categorical(SPLITS, rows.splits)] if with_split else []
    return list(zip(*(column.values() for column in columns), strict=True))


def _conflict(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return any(a and b and a != b for a, b in zip(first, second, strict=True))


def data_of(cache: Cache, moved: Any = None, root: str | Path | None = None) -> Data | None:
    """Return a cache's `Data`, with the options that it was read with.

    Args:
        cache: The cache.
        moved: The data's new source, or a whole `Data`, if it has moved.
        root: The folder that picture paths are relative to, if it has moved.

    Returns:
        None if the data was a table in memory and is not given again.

    Raises:
        EmbedkitError: If the recorded source no longer exists, and no other is given.
    """
    data = moved if isinstance(moved, Data) else Data(**cache.about.provenance.get("data", {"source": None}))
    if moved is None and data.source is not None:
        if not exists(data.source):
            raise EmbedkitError(
                f"The data of {cache.path}, {data.source}, is gone. Say where it is now with --data."
            )
    elif moved is not None and not isinstance(moved, Data):
        data = replace(data, source=moved, root=data.root if data.root and Path(data.root).is_dir() else None)
    # Quartiles move when rows are added, so the cache's own ranges are used.
    attributes = cache.about.rows.attributes
    bins = {
        name: edges_of(attributes[name].names)
        for name in data.attributes or ["attribute"]
        if name in attributes
    }
    return None if data.source is None else replace(data, root=root or data.root, bins={**bins, **data.bins})


def find_manifest(cache: Cache, moved: Any = None) -> Manifest | None:
    """Read a cache's data again. Returns None if it never named its inputs, as after an import.

    Args:
        cache: The cache.
        moved: The data's new source, or a whole `Data`, if it has moved.

    Raises:
        EmbedkitError: If the data cannot be read, or its rows can no longer be matched to the cache's.
    """
    manifest = (data := data_of(cache, moved)) and _read_again(cache, data)
    return manifest if manifest and manifest.kind else None


def find_columns(cache: Cache, rows: np.ndarray, moved: Any = None) -> dict[str, list[str]]:
    """Return some rows' cells in the columns of a cache's data that have no role. A row that is gone is empty.

    Args:
        cache: The cache.
        rows: Row numbers in it.
        moved: The data's new source, or a whole `Data`, if it has moved.

    Raises:
        EmbedkitError: If the data cannot be read, or its rows can no longer be matched to the cache's.
    """
    if (data := data_of(cache, moved)) is None or not (columns := unused_columns(data)):
        return {}
    now, cached = _read_again(cache, data).rows, cache.about.rows.take(rows)
    # An id may be only a row number, so the class must agree too.
    positions = {key: position for position, key in enumerate(zip(now.ids, now.labels.values(), strict=True))}
    places = [positions.get(key) for key in zip(cached.ids, cached.labels.values(), strict=True)]
    return {
        name: ["" if place is None else cells[place] for place in places] for name, cells in columns.items()
    }


def _read_again(cache: Cache, data: Data) -> Manifest:
    try:
        manifest = read_manifest(data, need_labels=False)
    except EmbedkitError as error:
        raise EmbedkitError(
            f"The data of {cache.path} cannot be read: {error} If it has moved, name it with --data."
        ) from None
    if cache.about.digests is None and not np.array_equal(manifest.rows.ids, cache.about.rows.ids):
        raise EmbedkitError(f"{manifest.source} no longer has the rows of {cache.path}. Import it again.")
    return manifest


def find_examples(cache: Cache, manifest: Manifest, rows: Sequence[int] | np.ndarray) -> dict[int, Example]:
    """Return the inputs of some rows for display, by row. One that is gone or has changed is left out.

    Args:
        cache: The cache.
        manifest: Its data, as `find_manifest` returns it.
        rows: Row numbers in the cache.
    """
    ids, digests = cache.about.rows.ids, cache.about.digests
    positions = {name: position for position, name in enumerate(manifest.rows.ids)}
    present = np.array([row for row in rows if ids[row] in positions], int)
    found = manifest.take(np.array([positions[name] for name in ids[present]], int)).fetched()
    same = np.full(len(present), True) if digests is None else found.digests()[0] == digests[present]
    return {
        int(row): found.require_inputs().preview(ids[row], value)
        for row, value, unchanged in zip(present, found.inputs, same, strict=True)
        if unchanged
    }


def seen_by(
    backbone: str | Path, checkpoint: str | Path | None, manifest: Manifest, digests: np.ndarray
) -> KnownRows | None:
    """Return the rows that a training run or an export has seen, or None for any other model.

    An export of format version 1 lists none, so it is taken to have seen all labelled rows outside test.

    Args:
        backbone: The model's name or folder.
        checkpoint: Its weights file, which may lie in an export.
        manifest: The current rows, needed only for format version 1.
        digests: The digest of each of their inputs.
    """
    if is_run(backbone):
        return open_run(backbone).rows()
    if (folder := _export_folder(backbone, checkpoint)) is None:
        return None
    if (seen := read_seen_rows(folder)) is None:
        if manifest.held_out or manifest.split_seed is not None or read_record(folder)["method"] == "erm":
            return None
        seen = digests[(manifest.rows.splits != SPLITS.index("test")) & manifest.rows.labels.known]
    trained = np.zeros(len(seen), np.int8)
    return KnownRows(seen, trained, trained, str(folder))


def training_digests(backbone: str | Path, checkpoint: str | Path | None) -> np.ndarray:
    """Return the digests of the inputs that a run or an export was trained on; empty for any other model.

    Args:
        backbone: The model's name or folder.
        checkpoint: Its weights file, which may lie in an export.
    """
    if is_run(backbone):
        rows = open_run(backbone).rows()
        return rows.digests[rows.trained(rows.digests)]
    seen = read_seen_rows(folder) if (folder := _export_folder(backbone, checkpoint)) else None
    return np.empty(0, DIGEST) if seen is None else seen


def _export_folder(backbone: str | Path, checkpoint: str | Path | None) -> Path | None:
    folder = Path(checkpoint).parent if checkpoint else Path(backbone)
    record = read_record(folder)
    return folder if record and (not checkpoint or Path(checkpoint).name in record["files"]) else None
