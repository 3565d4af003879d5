"""Finding the cache behind a set of results, and making sure that the results still describe it."""

from pathlib import Path

import numpy as np

from embedkit.core.result import evaluate
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.errors import EmbedkitError
from embedkit.store.answers import read_answers
from embedkit.store.cache import Cache, open_cache
from embedkit.store.digests import input_digests
from embedkit.store.manifest import Manifest
from embedkit.store.results import Results


class StaleResults(EmbedkitError):
    """The labels have changed since `probe` ran, so its heads and scores no longer hold."""


def cache_of(results: Results, moved: str | Path | None = None) -> Cache:
    """The cache that was probed, with the labels and answers that it had then."""
    source = results.cache
    path = Path(moved or source["path"])
    if not path.exists():
        raise EmbedkitError(f"There is no cache {path}. Say where it is now with --cache.")
    if (cache := open_cache(path)).identity != source["identity"]:
        raise EmbedkitError(
            f"{path} does not hold the features that were probed. Name those with --cache, or probe again."
        )
    same = cache.labels_digest == source["labels"] if "labels" in source else _scores_hold(results, cache)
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


def _scores_hold(results: Results, cache: Cache) -> bool:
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
    """Refuse a manifest in which an input of the cache now has another class, attribute or split."""
    assert cache.about.digests is not None
    names = [name for name in manifest.rows.attributes if name in cache.about.rows.attributes]
    before, now = (
        _marks(rows, names, manifest.split_seed is None) for rows in (cache.about.rows, manifest.rows)
    )
    by_id = dict(zip(cache.about.rows.ids, before, strict=True))
    suspects = np.flatnonzero(
        [by_id.get(name) != marks for name, marks in zip(manifest.rows.ids, now, strict=True)]
    )
    if not len(suspects):
        return
    by_content: dict[bytes, list[tuple[str, ...]]] = {}
    for digest, marks in zip(cache.about.digests.tolist(), before, strict=True):
        by_content.setdefault(digest, []).append(marks)
    for row, digest in zip(
        suspects.tolist(), input_digests(manifest.take(suspects))[0].tolist(), strict=True
    ):
        if digest in by_content and all(_conflict(marks, now[row]) for marks in by_content[digest]):
            raise StaleResults(
                f"{manifest.where(row)} has another label or split than when {cache.path} was made. Repeat "
                "`extract`, which computes no row again, and then `probe`."
            )


def _marks(rows: Rows, attributes: list[str], with_split: bool) -> list[tuple[str, ...]]:
    columns = [rows.labels, *(rows.attributes[name] for name in attributes)]
    columns += [Categorical(SPLITS, rows.splits)] if with_split else []
    return list(zip(*(column.values() for column in columns), strict=True))


def _conflict(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return any(a and b and a != b for a, b in zip(first, second, strict=True))
