"""Which rows a model has learnt from, as far as its folder records it."""

from pathlib import Path

import numpy as np

from embedkit.core.rows import SPLITS
from embedkit.store.digests import DIGEST
from embedkit.store.exported import read_record, read_seen_rows
from embedkit.store.manifest import Manifest
from embedkit.store.run import is_run, open_run
from embedkit.store.splitting import KnownRows


def seen_by(
    backbone: str | Path, checkpoint: str | Path | None, manifest: Manifest, digests: np.ndarray
) -> KnownRows | None:
    """The rows of a run or an export; None for any other model.

    An export of format version 1 lists none, so it is taken to have seen all rows outside test.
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
    """Of the inputs that a run or an export lists as learnt from."""
    if is_run(backbone):
        rows = open_run(backbone).rows()
        return rows.digests[rows.trained(rows.digests)]
    seen = read_seen_rows(folder) if (folder := _export_folder(backbone, checkpoint)) else None
    return np.empty(0, DIGEST) if seen is None else seen


def _export_folder(backbone: str | Path, checkpoint: str | Path | None) -> Path | None:
    folder = Path(checkpoint).parent if checkpoint else Path(backbone)
    record = read_record(folder)
    return folder if record and (not checkpoint or Path(checkpoint).name in record["files"]) else None
