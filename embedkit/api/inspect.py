"""`inspect`: what a data set or a cache holds."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.backbones import licence_of
from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark
from embedkit.config import DataOptions
from embedkit.core.groups import groups_of
from embedkit.core.rows import SPLITS, Rows
from embedkit.data.benchmarks import differences, named_benchmark
from embedkit.data.manifest import Data, Manifest, no_inputs_message
from embedkit.data.reading import as_data, has_labels, no_labels_message, read_manifest
from embedkit.data.splitting import placed
from embedkit.data.tables import Table
from embedkit.store.cache import Cache, is_hdf5, open_cache, work_folder


def inspect(source: Any, *, attributes: Sequence[str] = (), verify: bool = False) -> dict[str, Any]:
    """Count the groups of a data set or a cache.

    Args:
        source: A cache, or anything that `extract` takes as data.
        attributes: Columns whose values divide the classes into groups.
        verify: Check every checksum of a cache.

    Returns:
        Counts by group and split, and for a cache its provenance, as plain values.

    Raises:
        EmbedkitError: If the source cannot be read, or a cache is damaged.
    """
    data = as_data(source, DataOptions(attributes=attributes))
    path = Path(data.source) if isinstance(data.source, str | Path) else None
    if (
        path
        and path.name
        and (is_hdf5(path) or path.suffix in (".h5", ".hdf5") or work_folder(path).exists())
    ):
        return _of_cache(open_cache(path), verify)
    return _of_manifest(read_manifest(replace(data, check_counts=False), need_labels=False), data)


def _of_cache(cache: Cache, verify: bool) -> dict[str, Any]:
    if verify:
        cache.verify()
    about = cache.about
    named = named_benchmark(about.provenance.get("data", {}).get("source"))
    # A trained model's weights derive from those that it started with.
    pretrained = (about.provenance.get("run") or about.provenance).get("backbone")
    return {
        "source": str(cache.path),
        "type": "cache",
        "format_version": cache.format_version,
        "width": about.width,
        "head": about.head is not None,
        "early_checkpoints": list(about.early_logits or ()),
        "verified": verify,
        "provenance": dict(about.provenance),
        **_of_rows(about.rows),
        **_of_origins(about.rows, named[0] if named else None, pretrained),
    }


def _of_manifest(manifest: Manifest, data: Data) -> dict[str, Any]:
    rows = placed(manifest, manifest.digests()[0]) if manifest.generates_splits else manifest.rows
    missing = (
        [manifest.inputs[row] for row in manifest.kind.missing(manifest.inputs)] if manifest.kind else []
    )
    origins = _of_origins(manifest.rows, BENCHMARKS.get(manifest.benchmark or ""))
    return {
        "source": manifest.source,
        "type": "data",
        "inputs": manifest.kind and manifest.kind.name,
        "split_seed": manifest.split_seed,
        "missing_pictures": len(missing),
        "first_missing_picture": missing[0] if missing else None,
        **_of_rows(rows),
        **origins,
        "notes": [*_remarks(manifest, data), *origins["notes"]],
    }


def _remarks(manifest: Manifest, data: Data) -> Iterator[str]:
    table = Table(manifest.source, manifest.header, {}, ())
    if manifest.kind is None:
        yield no_inputs_message(table)
    if not manifest.rows.classes and not has_labels(data, manifest.header):
        yield no_labels_message(data, table)
    if manifest.val_from:
        unless = ", unless the model was trained on it" if manifest.val_from == "train" else ""
        yield f"There are no val rows, so some are cut from {manifest.val_from}{unless}."


def _of_origins(rows: Rows, benchmark: Benchmark | None, backbone: str | None = None) -> dict[str, Any]:
    """The licences of the data and the weights, and how a benchmark's counts compare with the published ones."""
    licences, notes = {}, []
    found = differences(benchmark, rows) if benchmark else []
    if benchmark:
        licences["data"] = benchmark.licence
        verdict = "differ from the published ones:" if found else "match the published ones."
        notes += [f"The counts {verdict}", *(f"  {difference}" for difference in found)]
        if found and not any(difference.firm for difference in found):
            notes.append("The published group counts are unconfirmed, so this is only a warning.")
        elif found:
            notes.append("The other commands need --no-check-counts to read this copy.")
        notes.append(benchmark.terms)
    if backbone and (licence := licence_of(backbone)):
        licences["weights"] = licence
        notes.append(f"Terms of the pretrained weights of {backbone}: {licence}.")
    return {
        "benchmark": benchmark.name if benchmark else None,
        "count_differences": [asdict(difference) for difference in found],
        "licences": licences,
        "notes": notes,
    }


def _of_rows(rows: Rows) -> dict[str, Any]:
    groups = groups_of(rows)
    counts = {split: groups.take(rows.in_split(split)).counts().tolist() for split in SPLITS}
    return {
        "rows": len(rows),
        "classes": list(rows.classes),
        "attributes": list(rows.attributes),
        "splits": {split: len(rows.in_split(split)) for split in SPLITS},
        "groups": [
            {"name": name, **{split: counts[split][index] for split in SPLITS}}
            for index, name in enumerate(groups.names)
        ],
        "without_class": int(np.sum(~rows.labels.known)),
        "without_attribute": int(np.sum(~rows.has_attribute)) if rows.attributes else 0,
    }
