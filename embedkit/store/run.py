"""A training run's folder: its record, its partition and the names of its parts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from embedkit.core.partition import ROLES, make_partition
from embedkit.errors import EmbedkitError
from embedkit.progress import log
from embedkit.store.digests import find
from embedkit.store.files import replacing, require_known_format, write_text
from embedkit.store.manifest import Manifest

FORMAT_VERSION = 1
EARLY_PERCENTS = (10, 20, 50)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Mapping[str, Any]  # backbone, classes, settings, data and fingerprint

    @property
    def model(self) -> Path:
        """The final model in its library's format. It appears last, so it marks the run as finished."""
        return self.folder / "model"

    @property
    def state(self) -> Path:
        return self.folder / "resume.safetensors"

    @property
    def early(self) -> dict[str, Path]:
        return {f"{percent}%": self.folder / f"early-{percent}.safetensors" for percent in EARLY_PERCENTS}

    @property
    def finished(self) -> bool:
        return self.model.is_dir()

    def history(self) -> list[dict[str, Any]]:
        """For each finished epoch: its number, mean training loss and validation scores."""
        path = self.folder / "history.json"
        return json.loads(path.read_text()) if path.exists() else []

    def write_history(self, epochs: list[dict[str, Any]]) -> None:
        write_text(self.folder / "history.json", json.dumps(epochs, indent=1))


def is_run(folder: str | Path) -> bool:
    return (Path(folder) / "run.json").is_file()


def start_run(
    folder: Path, record: Mapping[str, Any], digests: np.ndarray, splits: np.ndarray, roles: np.ndarray
) -> Run:
    record = {"format_version": FORMAT_VERSION, **record}
    with replacing(folder) as temporary:
        temporary.mkdir()
        np.savez(temporary / "partition.npz", digests=digests, splits=splits, roles=roles)
        (temporary / "run.json").write_text(json.dumps(record, indent=1))
    return Run(folder, record)


def open_run(folder: str | Path) -> Run:
    path = Path(folder) / "run.json"
    try:
        record = json.loads(path.read_text())
        version = record["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EmbedkitError(
            f"{path} is not the record of a run ({error}). Copy the run again, or train anew."
        ) from None
    require_known_format(path, "run", version, FORMAT_VERSION)
    return Run(Path(folder), record)


def place_rows(run: Run, manifest: Manifest, digests: np.ndarray) -> tuple[Manifest, np.ndarray]:
    """The manifest's roles under the run's partition. Rows are matched by content, so they may have changed since."""
    try:
        with np.load(run.folder / "partition.npz") as stored:
            known, splits, roles = stored["digests"], stored["splits"], stored["roles"]
    except (OSError, BadZipFile, ValueError, KeyError) as error:
        raise EmbedkitError(
            f"{run.folder}: the partition is damaged ({error}). Copy the run again."
        ) from None
    erm, test = ROLES.index("erm"), ROLES.index("test")
    trained_first = np.argsort(roles != erm, kind="stable")
    found = find(digests, known[trained_first])
    places = np.arange(len(known)) if np.array_equal(known, digests) else trained_first[found]
    rows = manifest.rows
    if manifest.split_seed is not None:
        rows = replace(rows, splits=np.where(found >= 0, splits[places], rows.splits))
    before = np.where(found >= 0, roles[places], test)
    fresh = make_partition(rows, run.record["settings"]["seed"]).roles(len(rows))
    leaks = [
        row for row in np.flatnonzero((before == erm) & (fresh == test)).tolist() if any(manifest.inputs[row])
    ]
    if leaks and not manifest.allow_overlap:
        raise EmbedkitError(
            f"{manifest.where(leaks[0])}: this test input trained {run.folder} ({len(leaks):,} such rows in all). "
            "Move them out of test, or accept them with --allow-overlap."
        )
    if moved := int(((before == erm) & (found >= 0) & (splits[places] != rows.splits)).sum()):
        log.warning(
            "%d rows have left the split in which they trained %s; they stay out of the pool.",
            moved,
            run.folder,
        )
    # Rows that the free lunch set aside keep no role, and stay that way.
    return replace(manifest, rows=rows), np.where((fresh == test) | (before == test), fresh, before).astype(
        np.int8
    )
