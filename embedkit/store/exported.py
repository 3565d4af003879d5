"""An exported model's folder. Its record lists what export wrote, so that nothing else is ever replaced."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.digests import DIGEST, folder_digests, require_intact
from embedkit.errors import EmbedkitError, some
from embedkit.files import atomic_write, remove, require_known_format, write_lock

RECORD_NAME, FORMAT_VERSION = "embedkit.json", 2
SEEN_NAME, CARD_NAME, ONNX_NAME = "seen-rows.bin", "README.md", "model.onnx"
HEAD_NAME = "embedkit-head.json"  # what the library's own files cannot say about the head
REPAIRED_MODEL = "model"  # the export within the folder that `repair` writes
ADAPTER_FOLDER = "adapter"  # within the export of a model that came as an adapter
SYSTEM_FILES = (".DS_Store", "Thumbs.db")


def read_record(folder: Path) -> dict[str, Any]:
    """Return the record of an export, or an empty dictionary for a folder that `export` did not write.

    Args:
        folder: Any folder. It need not exist.

    Raises:
        EmbedkitError: If the record is damaged or from a newer release.
    """
    if not (path := folder / RECORD_NAME).is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version, record["files"] = int(record["format_version"]), dict(record["files"])
    except (ValueError, KeyError, TypeError):
        raise EmbedkitError(
            f"{path} is not the record of an export. Export again, to a new folder."
        ) from None
    require_known_format(path, "record", version, FORMAT_VERSION)
    return record


def model_folder(folder: Path) -> Path:
    """Return the export within a folder that `repair` wrote, or any other folder as it is.

    Args:
        folder: It need not exist.
    """
    inner = folder / REPAIRED_MODEL
    return inner if (inner / RECORD_NAME).is_file() and not (folder / "config.json").exists() else folder


def write_record(folder: Path, facts: Mapping[str, Any]) -> None:
    """Write the record, with a digest of every file. Call this last.

    Args:
        folder: The export, with all its other files.
        facts: Plain values about the model, such as its library and classes.
    """
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, **facts, "files": _digests(folder)}
    (folder / RECORD_NAME).write_text(json.dumps(record, indent=1))
    # safetensors makes its files readable only by their owner, and a server usually runs as another user.
    for name in record["files"]:
        shutil.copymode(folder / RECORD_NAME, folder / name)


def _digests(folder: Path) -> dict[str, str]:
    return {
        name: digest
        for name, digest in folder_digests(folder).items()
        if name != RECORD_NAME and Path(name).name not in SYSTEM_FILES
    }


def verify_export(folder: Path) -> None:
    """Check an export's files against its record, except the model card, which the user may edit.

    Args:
        folder: A model's folder. One without a record passes.

    Raises:
        EmbedkitError: If a file is missing or has changed.
    """
    files = {
        name: digest for name, digest in read_record(folder).get("files", {}).items() if name != CARD_NAME
    }
    hint = f"Copy or export the model again. If you changed it on purpose, delete {RECORD_NAME}."
    require_intact(folder, files, hint)


def write_seen_rows(folder: Path, digests: np.ndarray) -> None:
    """Store which inputs the model was trained on.

    Args:
        folder: The export.
        digests: The digests of those inputs. Repeats are dropped.
    """
    (folder / SEEN_NAME).write_bytes(np.unique(digests).tobytes())


def read_seen_rows(folder: Path) -> np.ndarray | None:
    """Return the digests of the inputs that the model was trained on. None for format version 1, which has none.

    Args:
        folder: A folder that `export` wrote.

    Raises:
        EmbedkitError: If the list is missing or damaged.
    """
    if SEEN_NAME not in (files := read_record(folder)["files"]):
        return None
    require_intact(folder, {SEEN_NAME: files[SEEN_NAME]}, "Copy or export the model again.")
    return np.fromfile(folder / SEEN_NAME, DIGEST)


def require_replaceable(folder: Path) -> None:
    """Check that a folder is absent, empty, or an unchanged export.

    Args:
        folder: The destination of a new export.

    Raises:
        EmbedkitError: If it holds files that `export` did not write, or that have changed since.
    """
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (record := read_record(folder)):
        raise EmbedkitError(f"{folder} exists and was not written by `embedkit export`. Choose another -o.")
    if changed := [name for name, digest in _digests(folder).items() if record["files"].get(name) != digest]:
        raise EmbedkitError(
            f"{folder} holds files that were added or changed after the export: {some(changed)}. "
            "Move them away, or choose another -o."
        )


@contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """Replace an export under a write lock. An earlier one stays in place until the new one is complete.

    Args:
        folder: The destination.

    Yields:
        A temporary path at which to build the new folder.

    Raises:
        EmbedkitError: If another process is writing there, or `require_replaceable` refuses.
    """
    target = folder.resolve()
    backup = target.with_name(f".{target.name}.old.tmp")
    with write_lock(folder):
        try:
            with atomic_write(folder) as temporary:
                yield temporary
                require_replaceable(folder)
                if target.exists():
                    target.rename(backup)
        finally:
            if backup.exists() and not target.exists():
                backup.rename(target)
            remove(backup)
