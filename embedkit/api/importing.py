"""`import`: a cache from features that were computed elsewhere."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.config import DataOptions
from embedkit.core.copies import Blocks
from embedkit.core.head import blocks
from embedkit.data.manifest import Manifest
from embedkit.data.reading import as_data, describe, read_manifest
from embedkit.data.splitting import (
    announce_split,
    for_trained_model,
    placed,
    require_no_overlap,
    split_record,
)
from embedkit.digests import DIGEST
from embedkit.errors import EmbedkitError, some
from embedkit.files import write_lock
from embedkit.store.cache import Cache, Description, previous_cache, write_cache


def import_features(
    features: str | Path | np.ndarray,
    data: Any,
    output: str | Path,
    *,
    attributes: Sequence[str] = (),
    subject: str | None = None,
) -> Cache:
    """Make a cache from features that were computed elsewhere.

    Args:
        features: A .npy file or an array, as rows × width. Row i belongs to row i of the data.
        data: A manifest, a table or a `Data`. It needs no input column.
        output: The cache to write, such as cache/x.h5.
        attributes: Columns whose values divide the classes into groups.
        subject: The column of patients, videos or authors, whose rows must stay together.

    Returns:
        The cache, opened.

    Raises:
        EmbedkitError: If the features do not match the data or are not finite, if test rows occur outside test
            too, or if `output` is not an imported cache.
    """
    data, output = as_data(data, DataOptions(attributes=attributes, subject=subject)), Path(output)
    manifest = read_manifest(data)
    manifest.require_classes()
    on_disk = isinstance(features, str | Path)
    name = str(features) if on_disk else "the array"
    values = _memory_map(Path(name)) if on_disk else np.asarray(features)
    if values.ndim != 2 or not values.shape[1] or values.dtype.kind not in "fiub":
        raise EmbedkitError(
            f"{name} holds {values.dtype} in the shape {values.shape}. Give numbers as rows × width."
        )
    if len(values) != len(manifest):
        raise EmbedkitError(
            f"{name} has {len(values):,} rows, but {manifest.source} has {len(manifest):,}. "
            "Row i of the features must belong to row i of the data."
        )
    described = describe(data)
    provenance = {"backbone": f"imported from {Path(name).name}", "data": described}
    features_of = partial(_finite_blocks, values, name, manifest)
    with write_lock(output):
        _require_replaceable(output)
        digests = np.array(
            [xxhash.xxh3_128_digest(row) for _, block in features_of() for row in block], DIGEST
        )
        require_no_overlap(manifest, digests)
        # A generated split is keyed on the inputs if the table names them, so every backbone gets the same one.
        keys = (
            manifest.kind.table_digests(manifest.inputs, manifest.rows.ids.tolist())
            if manifest.kind
            else digests
        )
        guarded = for_trained_model(manifest)  # nothing is known of the model
        rows = placed(guarded, keys, features_of)
        about = Description(rows, values.shape[1], provenance | split_record(guarded, described))
        cache = write_cache(output, about, features_of())
    announce_split(manifest, rows)
    return cache


def _require_replaceable(output: Path) -> None:
    if (old := previous_cache(output)) and old.about.digests is not None:
        raise EmbedkitError(
            f"{output} holds features that `extract` computed, so it was left as it is. "
            "Choose another -o, or delete it."
        )


def _memory_map(path: Path) -> np.ndarray:
    if not path.is_file():
        raise EmbedkitError(f"There is no file {path}. Check the path.")
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise EmbedkitError(
            f"{path} is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from None


def _finite_blocks(values: np.ndarray, name: str, manifest: Manifest) -> Blocks:
    """Yield the features in float32 blocks, and raise at the first block with a value that is not finite."""
    for rows in blocks(np.arange(len(values)), values.shape[1]):
        with np.errstate(over="ignore"):
            block = np.ascontiguousarray(values[rows[0] : rows[-1] + 1], np.float32)
        if len(broken := rows[~np.isfinite(block).all(axis=1)]):
            raise EmbedkitError(
                f"{name} has NaN, infinite or too large values at row index {some(broken)} "
                f"(the first is {manifest.where(broken[0])}). Compute those again, or drop them from both files."
            )
        yield rows, block
