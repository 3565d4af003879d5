"""An exported model's folder. Its record lists what export wrote, so that nothing else is ever replaced."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from embedkit.errors import EmbedkitError, some
from embedkit.store.digests import file_digest
from embedkit.store.files import remove, replacing, require_known_format, sole_writer

RECORD_NAME, FORMAT_VERSION = "embedkit.json", 1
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
        path.relative_to(folder).as_posix(): file_digest(path).hex()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / RECORD_NAME and path.name not in DESKTOP_LITTER
    }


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
    with sole_writer(folder):
        try:
            with replacing(folder) as temporary:
                yield temporary
                require_replaceable(folder)
                if target.exists():
                    target.rename(aside)
        finally:
            if aside.exists() and not target.exists():
                aside.rename(target)
            remove(aside)
