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
SEEN_NAME, CARD_NAME = "seen-rows.bin", "README.md"
DESKTOP_LITTER = (".DS_Store", "Thumbs.db")


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a folder that export did not write."""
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


def write_record(folder: Path, facts: Mapping[str, Any]) -> None:
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, **facts, "files": _digests(folder)}
    (folder / RECORD_NAME).write_text(json.dumps(record, indent=1))
    for name in record["files"]:  # safetensors lets only the owner read, and a server seldom is the owner
        shutil.copymode(folder / RECORD_NAME, folder / name)


def _digests(folder: Path) -> dict[str, str]:
    return {
        name: digest
        for name, digest in folder_digests(folder).items()
        if name != RECORD_NAME and Path(name).name not in DESKTOP_LITTER
    }


def verify_export(folder: Path) -> None:
    """Check the files of a folder that export wrote, but for the model card, which its owner may edit."""
    files = {
        name: digest for name, digest in read_record(folder).get("files", {}).items() if name != CARD_NAME
    }
    hint = f"Copy or export the model again. If you changed it on purpose, delete {RECORD_NAME}."
    require_intact(folder, files, hint)


def write_seen_rows(folder: Path, digests: np.ndarray) -> None:
    (folder / SEEN_NAME).write_bytes(np.unique(digests).tobytes())


def read_seen_rows(folder: Path) -> np.ndarray | None:
    """Digests of the inputs that the model learnt from. Format version 1 does not list them."""
    if SEEN_NAME not in (files := read_record(folder)["files"]):
        return None
    require_intact(folder, {SEEN_NAME: files[SEEN_NAME]}, "Copy or export the model again.")
    return np.fromfile(folder / SEEN_NAME, DIGEST)


def require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (record := read_record(folder)):
        raise EmbedkitError(f"{folder} exists and was not written by `embedkit export`. Choose another -o.")
    if own := [name for name, digest in _digests(folder).items() if record["files"].get(name) != digest]:
        raise EmbedkitError(
            f"{folder} holds files that were added or changed after the export: {some(own)}. "
            "Move them away, or choose another -o."
        )


@contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """Yields a temporary name. An earlier export stays at `folder` until the new one is whole."""
    target = folder.resolve()
    aside = target.with_name(f".{target.name}.old.tmp")
    with write_lock(folder):
        try:
            with atomic_write(folder) as temporary:
                yield temporary
                require_replaceable(folder)
                if target.exists():
                    target.rename(aside)
        finally:
            if aside.exists() and not target.exists():
                aside.rename(target)
            remove(aside)
