"""A folder with a subfolder per class, or per split and then per class, as a table."""

import os
import re
from pathlib import Path

from embedkit.errors import EmbedkitError, some
from embedkit.progress import log
from embedkit.store.manifest import SPLIT_CODES
from embedkit.store.pictures import has_picture_header
from embedkit.store.table import Table

PICTURE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|jp2|png|webp|avif|tiff?|bmp|gif|p[pg]m|heic)", re.IGNORECASE)
SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}


def read_class_folders(root: Path, encoding: str, labelled: bool = True) -> Table:
    """Without `labelled`, files at any depth count, and the subfolders' names mean nothing."""
    paths = [path for path in _files(root) if "/" in path or not labelled]
    pictures = [path for path in paths if _is_picture(root / path)]
    texts = [path for path in paths if path.lower().endswith(".txt")]
    kept = texts if len(texts) > 2 * len(pictures) else pictures
    if not kept and not labelled:
        raise EmbedkitError(f"{root} holds no pictures or .txt files. Check the path, or give a manifest.")
    if not kept:
        raise EmbedkitError(
            f"{root} has no subfolder with pictures or .txt files. Make one per class, or give a manifest."
        )
    if others := sorted(set(paths) - set(kept)):
        log.warning("%s: passed over %d files of other kinds: %s", root, len(others), some(others, 3))
    columns = {"id": kept, **(_labels_and_splits(root, kept) if labelled else {})}
    if kept is texts:
        columns["text"] = [_read_text(root / path, encoding) for path in kept]
    else:
        columns["path"] = kept
    return Table(str(root), tuple(columns), columns, range(1, len(kept) + 1))


def _labels_and_splits(root: Path, paths: list[str]) -> dict[str, list[str]]:
    parts = [path.split("/") for path in paths]
    columns = {"label": [part[0] for part in parts]}
    tops = set(columns["label"])
    if splits := {top for top in tops if top.lower() in SPLIT_CODES and not top.isdigit()}:
        if splits != tops:
            raise EmbedkitError(
                f"{root} has {some(sorted(tops - splits))} beside {some(sorted(splits))}. "
                "Move all classes into the splits' folders."
            )
        columns |= {"split": columns["label"], "label": [part[1] if len(part) > 2 else "" for part in parts]}
    return columns


def _files(root: Path) -> list[str]:
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = filter(_is_users, subfolders)
        inside = Path(folder).relative_to(root)
        found += [(inside / name).as_posix() for name in names if _is_users(name)]
    return sorted(found)


def _is_picture(path: Path) -> bool:
    """By its extension, so that a damaged picture is reported later; by its content if it has none."""
    return bool(PICTURE_SUFFIX.fullmatch(path.suffix)) if path.suffix else has_picture_header(path)


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise EmbedkitError(f"{path} is not {encoding} text. Save it as UTF-8, or give --encoding.") from None
