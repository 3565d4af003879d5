"""Turning the DATA argument (a table, a folder or a benchmark) into a manifest."""

import os
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from embedkit.config import DataOptions
from embedkit.data.benchmarks import named_benchmark, read_benchmark, refuse_near_miss
from embedkit.data.manifest import SPLIT_CODES, Data, Manifest, manifest_from_table
from embedkit.data.tables import Table, plain_name, read_table
from embedkit.errors import EmbedkitError, some
from embedkit.inputs import KINDS
from embedkit.progress import log

SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}


def as_data(data: Any, options: DataOptions | None = None) -> Data:
    """Return a verb's `data` argument as a `Data`.

    Args:
        data: A `Data`, or anything that can be its `source`.
        options: Options that override the fields of `data`, where they are set.
    """
    data = data if isinstance(data, Data) else Data(data)
    changes = options.only(DataOptions) if options else {}
    return replace(data, **{name: value for name, value in changes.items() if value})


def read_manifest(data: Data, need_labels: bool = True) -> Manifest:
    """Read and check the table of examples.

    Args:
        data: Where the examples are, and how to read them.
        need_labels: Whether the label column must exist.

    Raises:
        EmbedkitError: If the source is missing, or a column or cell is invalid.
    """
    if named := named_benchmark(data.source):
        return read_benchmark(*named, data)
    if not isinstance(data.source, str | Path):
        table, root = read_table(data.source, data.wanted), Path.cwd()
    elif (path := Path(data.source).expanduser()).is_dir() and not (path / "manifest.csv").exists():
        table, root = _read_class_folders(path, data.encoding, data.column("label") in data.wanted), path
    else:
        if not path.exists():
            refuse_near_miss(path)
        path = path / "manifest.csv" if path.is_dir() else path
        table, root = read_table(path, data.wanted, data.encoding), path.parent
    return manifest_from_table(table, data, Path(data.root or root).absolute(), need_labels)


def unused_columns(data: Data) -> dict[str, list[str]]:
    """Return the cells of the manifest's columns that have no role, by name. Only a table can have any.

    Args:
        data: Where the examples are, and which columns have a role.
    """
    source = data.source
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        if not (source := path / "manifest.csv" if path.is_dir() else path).is_file():
            return {}
    header = read_table(source, data.wanted, data.encoding).header
    counts = Counter(map(plain_name, [*header, *data.wanted, ""]))
    unused = [name for name in header if counts[plain_name(name)] == 1]
    columns = read_table(source, [*data.wanted, *unused], data.encoding).columns if unused else {}
    return {name: columns[name] for name in unused}


def describe(data: Data) -> dict[str, Any]:
    """Return plain values from which `Data(**values)` finds the same examples, from any working folder.

    Args:
        data: What to describe. The source of a table in memory becomes None.
    """
    values = {item.name: getattr(data, item.name) for item in fields(data)}
    return values | {
        "source": _absolute(data.source),
        "attributes": list(data.attributes),
        "columns": dict(data.columns),
        "root": str(Path(data.root).absolute()) if data.root else None,
    }


def _absolute(source: Any) -> str | None:
    if named := named_benchmark(source):
        return f"{named[0].name}:{named[1].absolute()}"
    return str(Path(source).expanduser().absolute()) if isinstance(source, str | Path) else None


def _read_class_folders(root: Path, encoding: str, labelled: bool = True) -> Table:
    """List a folder as a table. Without `labelled`, files at any depth count, and folder names are ignored."""
    paths = [path for path in _files(root) if "/" in path or not labelled]
    owned = {kind: [path for path in paths if kind.owns_file(root / path)] for kind in KINDS.values()}
    kind = max(owned, key=lambda kind: kind.folder_weight * len(owned[kind]))
    kept = owned[kind]
    if not kept and not labelled:
        raise EmbedkitError(f"{root} holds no pictures or .txt files. Check the path, or give a manifest.")
    if not kept:
        raise EmbedkitError(
            f"{root} has no subfolder with pictures or .txt files. Make one per class, or give a manifest."
        )
    if others := sorted(set(paths) - set(kept)):
        log.warning("%s: skipped %d files of other kinds: %s", root, len(others), some(others, 3))
    columns = {"id": kept, **(_labels_and_splits(root, kept) if labelled else {})}
    columns[kind.columns[0]] = [kind.cell_for_file(root, path, encoding) for path in kept]
    return Table(str(root), tuple(columns), columns, range(1, len(kept) + 1))


def _labels_and_splits(root: Path, paths: list[str]) -> dict[str, list[str]]:
    parts = [path.split("/") for path in paths]
    columns = {"label": [part[0] for part in parts]}
    tops = set(columns["label"])
    if splits := {top for top in tops if top.lower() in SPLIT_CODES and not top.isdigit()}:
        if splits != tops:
            raise EmbedkitError(
                f"{root} has {some(sorted(tops - splits))} beside {some(sorted(splits))}. "
                "Put every class folder inside a split folder, as in train/cat."
            )
        columns |= {"split": columns["label"], "label": [part[1] if len(part) > 2 else "" for part in parts]}
    return columns


def _files(root: Path) -> list[str]:
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = filter(_is_user_file, subfolders)
        inside = Path(folder).relative_to(root)
        found += [(inside / name).as_posix() for name in names if _is_user_file(name)]
    return sorted(found)


def _is_user_file(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES
