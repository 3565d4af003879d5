"""A training run's folder: its record, its partition and the names of its parts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from embedkit.data.splitting import KnownRows
from embedkit.digests import file_digest, folder_digests, require_intact
from embedkit.errors import EmbedkitError, some
from embedkit.files import atomic_write, require_known_format, write_text

FORMAT_VERSION = 2
CHECKSUMS = "checksums.json"
RECORD_TYPES = {"format_version": int, "settings": dict, "classes": list, "backbone": str}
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
        return _read_json(path, list) if path.exists() else []

    def write_history(self, epochs: list[dict[str, Any]]) -> None:
        write_text(self.folder / "history.json", json.dumps(epochs, indent=1))

    def rows(self) -> KnownRows:
        """The rows that the run was given, with their splits and roles."""
        try:
            with np.load(self.folder / "partition.npz") as stored:
                arrays = stored["digests"], stored["splits"], stored["roles"]
        except (OSError, BadZipFile, ValueError, KeyError, EOFError, NotImplementedError) as error:
            raise EmbedkitError(
                f"{self.folder}: the partition is damaged ({error}). Copy the run again."
            ) from None
        return KnownRows(*arrays, str(self.folder), self.record["settings"]["seed"])

    def write_checksums(self, model: Path) -> None:
        """Of the early checkpoints, and of the final model while it is still at the temporary path `model`."""
        digests = {path.name: file_digest(path).hex() for path in self.early.values() if path.exists()}
        digests |= {f"model/{name}": digest for name, digest in folder_digests(model).items()}
        write_text(self.folder / CHECKSUMS, json.dumps(digests, indent=1))

    def verify(self) -> None:
        """Check the weights of a finished run. Format version 1 has no checksums."""
        if self.record["format_version"] > 1:
            require_intact(self.folder, _read_json(self.folder / CHECKSUMS, dict), "Copy the run again.")


def is_run(folder: str | Path) -> bool:
    return (Path(folder) / "run.json").is_file()


def start_run(
    folder: Path, record: Mapping[str, Any], digests: np.ndarray, splits: np.ndarray, roles: np.ndarray
) -> Run:
    record = {"format_version": FORMAT_VERSION, **record}
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        np.savez(temporary / "partition.npz", digests=digests, splits=splits, roles=roles)
        (temporary / "run.json").write_text(json.dumps(record, indent=1))
    return Run(folder, record)


def open_run(folder: str | Path) -> Run:
    path = Path(folder) / "run.json"
    record = _read_json(path, dict)
    if isinstance(version := record.get("format_version"), int):
        require_known_format(path, "run", version, FORMAT_VERSION)
    if lacking := [name for name, kind in RECORD_TYPES.items() if not isinstance(record.get(name), kind)]:
        raise _damaged(path, f"it lacks {some(lacking)}")
    if not isinstance(record["settings"].get("seed"), int):
        raise _damaged(path, "its settings lack the seed")
    return Run(Path(folder), record)


def _read_json(path: Path, kind: type) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None
    if not isinstance(content, kind):
        raise _damaged(path, f"it holds no {kind.__name__}")
    return content


def _damaged(path: Path, fault: object) -> EmbedkitError:
    return EmbedkitError(f"{path} is not the record of a run ({fault}). Copy the run again, or train anew.")
