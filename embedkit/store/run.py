"""A training run's folder: its record, partition, history, checksums and the paths of its weights."""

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
    """The folder that `train` writes.

    Attributes:
        folder: Its path.
        record: The contents of `run.json`: backbone, classes, settings, data and fingerprint.
    """

    folder: Path
    record: Mapping[str, Any]

    @property
    def model(self) -> Path:
        """The final model in its library's format. It appears last, so it marks the run as finished."""
        return self.folder / "model"

    @property
    def state(self) -> Path:
        """The checkpoint from which an interrupted run resumes."""
        return self.folder / "resume.safetensors"

    @property
    def early(self) -> dict[str, Path]:
        """The paths of the early checkpoints, by the share of training done, as in "10%"."""
        return {f"{percent}%": self.folder / f"early-{percent}.safetensors" for percent in EARLY_PERCENTS}

    @property
    def finished(self) -> bool:
        """Whether the final model has been written."""
        return self.model.is_dir()

    def history(self) -> list[dict[str, Any]]:
        """Return the number, mean training loss and validation scores of each finished epoch."""
        path = self.folder / "history.json"
        return _read_json(path, list) if path.exists() else []

    def write_history(self, epochs: list[dict[str, Any]]) -> None:
        """Replace the history.

        Args:
            epochs: An entry of plain values for every epoch so far.
        """
        write_text(self.folder / "history.json", json.dumps(epochs, indent=1))

    def rows(self) -> KnownRows:
        """Return the rows that the run was given, with their splits and roles.

        Raises:
            EmbedkitError: If the partition file is missing or damaged.
        """
        try:
            with np.load(self.folder / "partition.npz") as stored:
                arrays = stored["digests"], stored["splits"], stored["roles"]
        except (OSError, BadZipFile, ValueError, KeyError, EOFError, NotImplementedError) as error:
            raise EmbedkitError(
                f"{self.folder}: the partition is damaged ({error}). Copy the run again."
            ) from None
        return KnownRows(*arrays, str(self.folder), self.record["settings"]["seed"])

    def write_checksums(self, model: Path) -> None:
        """Record the digests of the early checkpoints and of the final model.

        Args:
            model: The final model's folder, while it is still at its temporary path.
        """
        digests = {path.name: file_digest(path).hex() for path in self.early.values() if path.exists()}
        digests |= {f"model/{name}": digest for name, digest in folder_digests(model).items()}
        write_text(self.folder / CHECKSUMS, json.dumps(digests, indent=1))

    def verify(self) -> None:
        """Check the weights of a finished run. Format version 1 has no checksums, and always passes.

        Raises:
            EmbedkitError: If a file is missing or has changed.
        """
        if self.record["format_version"] > 1:
            require_intact(self.folder, _read_json(self.folder / CHECKSUMS, dict), "Copy the run again.")


def is_run(folder: str | Path) -> bool:
    """Return whether a folder holds a training run, finished or not.

    Args:
        folder: Any path or backbone name.
    """
    return (Path(folder) / "run.json").is_file()


def start_run(
    folder: Path, record: Mapping[str, Any], digests: np.ndarray, splits: np.ndarray, roles: np.ndarray
) -> Run:
    """Create a run's folder atomically, with its record and partition, and return the run.

    Args:
        folder: The destination, which must be absent or empty.
        record: Plain values for `run.json`.
        digests: The digest of each row's input.
        splits: Each row's index into `SPLITS`.
        roles: Each row's role, as `Partition.roles` gives it.
    """
    record = {"format_version": FORMAT_VERSION, **record}
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        np.savez(temporary / "partition.npz", digests=digests, splits=splits, roles=roles)
        (temporary / "run.json").write_text(json.dumps(record, indent=1))
    return Run(folder, record)


def open_run(folder: str | Path) -> Run:
    """Read a run's record, and return the run.

    Args:
        folder: A folder that `train` wrote.

    Raises:
        EmbedkitError: If the record is missing, damaged or from a newer release.
    """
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


def _damaged(path: Path, reason: object) -> EmbedkitError:
    return EmbedkitError(
        f"{path} is not the record of a run ({reason}). Copy the run again, or repeat the training."
    )
