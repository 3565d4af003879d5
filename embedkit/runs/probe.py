"""`probe`: run methods on a cache and score them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.methods import COMPARED, find_method
from embedkit.core.partition import Partition, make_partition
from embedkit.core.result import Features, Result, run_method
from embedkit.core.task import Method, Unsuited
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.progress import log, progress
from embedkit.store.cache import Cache, open_cache, work_folder
from embedkit.store.results import Results, write_results

COLLAPSED_BELOW = 0.05
FEW_TEST_ROWS = 30


def probe(
    cache: str | Path | Cache,
    methods: Sequence[str | Method] = (),
    *,
    seeds: Sequence[int] = (),
    settings: Mapping[str, Any] | None = None,
    attributes: Sequence[str] = (),
    choose_by: str = "auto",
    device: str = "auto",
    output: str | Path | None = None,
) -> Results:
    """Run each method with each seed, and save the results in the folder `output` if one is given.

    With no `methods`, the usual ones run as far as the cache allows. With no `seeds`, each method has its own.
    A key of `settings` is NAME, for every method that has it, or METHOD.NAME. `attributes` narrows the groups
    to some of the cache's attributes.
    """
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    if work_folder(cache.path).exists():
        log.warning("A newer extraction into %s is unfinished; this is the cache from before it.", cache.path)
    features = with_attributes(cache.features, attributes)
    _require_test_rows(cache, features)
    asked = [methods] if isinstance(methods, str | Method) else methods
    chosen = configured([find_method(method) for method in dict.fromkeys(asked or COMPARED)], settings or {})
    device = probe_device(device)
    results: list[Result] = []
    skipped = {}
    with progress("Probing", len(chosen), "methods") as advance:
        for method in chosen:
            try:
                results += [
                    run_method(method, features, partition_of(features, seed), seed, device, choose_by)
                    for seed in dict.fromkeys(seeds or method.seeds)
                ]
            except Unsuited as error:
                if asked:
                    raise Unsuited(f"{cache.path}: {error}") from None
                skipped[method.name] = str(error)
            advance(1)
    if not results:
        raise EmbedkitError("\n  ".join([f"No method can run on {cache.path}:", *skipped.values()]))
    test = features.rows.in_split("test")
    grouped_by = tuple(name for name, column in features.rows.attributes.items() if column.known[test].any())
    source = {
        "path": str(cache.path.resolve()),
        "identity": cache.identity,
        "provenance": cache.about.provenance,
    }
    found = Results(
        tuple(results),
        features.rows.classes,
        grouped_by,
        source,
        skipped,
        _notes(features, results, grouped_by),
    )
    if output is not None:
        write_results(Path(output), found)
    return found


def partition_of(features: Features, seed: int) -> Partition:
    """The partition that training fixed, or else the seed's own."""
    return (
        make_partition(features.rows, seed)
        if features.roles is None
        else Partition.from_roles(features.roles)
    )


def with_attributes(features: Features, names: Sequence[str]) -> Features:
    names = [names] if isinstance(names, str) else names
    known = features.rows.attributes
    for name in names:
        if not known:
            raise EmbedkitError(
                f"The cache has no attributes. Repeat `extract` with --attribute {name}; no row is computed again."
            )
        require_choice("attribute", name, known)
    return replace(
        features, rows=replace(features.rows, attributes={name: known[name] for name in names or known})
    )


def configured(methods: Sequence[Method], settings: Mapping[str, Any]) -> list[Method]:
    keys = [key for method in methods for name in method.settings for key in (name, f"{method.name}.{name}")]
    for key in settings:
        require_choice("setting", key, dict.fromkeys(keys))
    return [
        method.using(
            **{
                name: settings[key]
                for name in method.settings
                for key in (name, f"{method.name}.{name}")
                if key in settings
            }
        )
        for method in methods
    ]


def probe_device(name: str) -> str:
    """A sweep's steps are tiny, so `auto` stays on the CPU, which also spares loading torch."""
    if name in ("auto", "cpu"):
        return "cpu"
    from embedkit.nets.devices import find_device

    find_device(name)
    return name


def _require_test_rows(cache: Cache, features: Features) -> None:
    if not features.rows.labels.known[features.rows.in_split("test")].any():
        raise EmbedkitError(
            f"{cache.path} has no labelled test row to score. Mark some rows as test, or remove the split column "
            "to have a split made, and repeat `extract`; no row is computed again."
        )


def _notes(features: Features, results: Sequence[Result], grouped_by: Sequence[str]) -> tuple[str, ...]:
    rows, scores = features.rows, results[0].test
    test = rows.in_split("test")
    notes = []
    if not grouped_by:
        notes.append(
            "No test row has an attribute, so the groups are the classes. Extract with --attribute for more."
        )
    elif loose := int(np.sum(rows.labels.known[test] & ~rows.has_attribute[test])):
        notes.append(f"{loose:,} test rows have no attribute; they count in the mean, but in no group.")
    if unlabelled := int(np.sum(~rows.labels.known[test])):
        notes.append(f"{unlabelled:,} test rows have no class and are not scored.")
    if scores.missing_groups:
        notes.append(
            f"Not scored, for want of test rows: {some((f'[{name}]' for name in scores.missing_groups), 20)}."
        )
    if few := [f"[{group.name}]" for group in scores.groups if group.count < FEW_TEST_ROWS]:
        notes.append(f"Fewer than {FEW_TEST_ROWS} test rows, so mind the interval: {some(few)}.")
    for result in results:
        notes += [f"{result.method}: {note}" for note in result.notes]
        if (worst := result.test.worst_group).accuracy < COLLAPSED_BELOW:
            notes.append(f"{result.method} collapses: under {COLLAPSED_BELOW:.0%} right on [{worst.name}].")
    return tuple(dict.fromkeys(notes))
