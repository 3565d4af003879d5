"""Reading any source but a benchmark as one table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from embedkit.compression import plain_path
from embedkit.data.benchmarks import refuse_near_miss
from embedkit.data.folders import loose_inputs, read_folder
from embedkit.data.joining import joined
from embedkit.data.layouts import (
    files_in,
    main_tables,
    matching,
    require_distinct,
    split_in,
    stem_of,
    tables_among,
)
from embedkit.data.manifest import INPUT_COLUMNS, Data
from embedkit.data.tables import Table, plain_name, read_table
from embedkit.errors import EmbedkitError, some
from embedkit.inputs.paths import is_absolute
from embedkit.progress import log

METADATA, FILE_NAME = "metadata", "file_name"  # the table of a Hugging Face image folder, and its paths
FOLDER = "folder"  # the column that holds the name of each picture's folder


def gather(data: Data) -> tuple[Table, Path, Data]:
    """Read the columns that `data.wanted` names.

    Args:
        data: Where the examples are, and how to read them.

    Returns:
        The table, the folder that its paths are relative to, and `data` with the column of pictures named.

    Raises:
        EmbedkitError: If the source is missing or malformed.
    """
    source = data.source
    if not isinstance(source, str | Path):
        several = isinstance(source, Mapping) and source and all(map(_is_table, source.values()))
        parts = {str(name): part for name, part in source.items()} if several else {"table": source}
        tables = {name: _read(part, data) for name, part in parts.items()}
        tables = {
            name: replace(table, source=f"the {name} table") for name, table in tables.items() if several
        } or tables
        return _finished("the tables", tables, Path.cwd(), data)
    path = Path(source).expanduser()
    if (path / "manifest.csv").is_file():
        path /= "manifest.csv"
    if path.is_dir():
        names = files_in(path)
        if not (found := _tables_of_folder(path, names, data)):
            return read_folder(path, names, data), path, data
        return _finished(str(path), found, path, data)
    files = [] if path.exists() else matching(path)
    if not files and not path.exists():
        refuse_near_miss(path)
    root = Path(os.path.commonpath([file.parent for file in files])) if files else path.parent
    names = [file.relative_to(root).as_posix() for file in files or [path]]
    return _finished(str(path), _read_all(root, names, data), root, data)


def _is_table(value: Any) -> bool:
    return hasattr(value, "column_names") or hasattr(value, "columns")


def _read(source: Any, data: Data) -> Table:
    listing = isinstance(source, Path) and _is_called(source.name, METADATA)
    return read_table(source, [*data.wanted, *[FILE_NAME] * listing], data.encoding, data.columns.get("path"))


def _read_all(root: Path, names: Sequence[str], data: Data) -> dict[str, Table]:
    require_distinct(root, names)
    return {name: _read(root / name, data) for name in names}


def _tables_of_folder(root: Path, names: list[str], data: Data) -> dict[str, Table]:
    """The tables that list a folder's examples; none if it is to be read as class folders."""
    if not (tables := tables_among(names)):
        return {}
    for stem in ("manifest", METADATA):
        if (listing := [name for name in tables if _is_called(name, stem)]) and _names_inputs(
            root, listing[0], data
        ):
            return _read_all(root, listing, data)
    chosen, loose = main_tables(tables), loose_inputs(root, names)[1]
    if len(loose) > len(chosen) or sum("/" in name for name in loose) >= len(chosen):
        # Beside many pictures an archive is their backup, and a table may be anything, such as earlier answers.
        chosen = main_tables([name for name in tables if plain_path(Path(name)).suffix.lower() != ".tar"])
        meant = chosen and (split_in(chosen[0]) or data.columns.keys() & set(INPUT_COLUMNS))
        if not (meant and _names_inputs(root, chosen[0], data)):
            if data.labelled and chosen:
                log.warning(
                    "%s is read as a folder of files, without %s. To read a table, give --path-column.",
                    root,
                    some(chosen, 3),
                )
            return {}
    if others := sorted(set(tables) - set(chosen)):
        log.warning(
            "%s: skipped %s. A pattern such as 'data/*.csv' chooses the files.", root, some(others, 3)
        )
    return _read_all(root, chosen, data)


def _is_called(name: str, stem: str) -> bool:
    return PurePosixPath(stem_of(name)).name.lower() == stem


def _names_inputs(root: Path, name: str, data: Data) -> bool:
    if data.columns.keys() & set(INPUT_COLUMNS):
        return True
    table = _read(root / name, data)
    return bool(table.columns.keys() & set(INPUT_COLUMNS) or _picture_column({name: table}))


def _finished(source: str, tables: dict[str, Table], root: Path, data: Data) -> tuple[Table, Path, Data]:
    """Join the tables, once the column of pictures is known and its paths start at one folder."""
    if not data.columns.keys() & {"path", "text"} and (column := _picture_column(tables)):
        data = replace(data, columns={**data.columns, "path": column})
    for name, table in tables.items():
        if paths := table.columns.get(data.column("path")):
            folder = name.rpartition("/")[0]
            if folder and (data.column("path") == FILE_NAME or not data.root):
                cells = table.pictures.get(data.column("path"), paths)
                cells[:] = [_inside(folder, cell) if isinstance(cell, str) else cell for cell in cells]
            for column in data.wanted:
                if plain_name(column) == FOLDER and column not in table.columns:
                    table.columns[column] = [
                        PurePosixPath(path.replace("\\", "/")).parent.name for path in paths
                    ]
    return joined(source, tables, data), root, data


def _inside(folder: str, path: str) -> str:
    path = path.strip()
    return f"{folder}/{path}" if path and not is_absolute(path) else path


def _picture_column(tables: Mapping[str, Table]) -> str | None:
    """Pictures that the layout itself marks come before a column of captions or of their former paths."""
    name, table = next(
        ((name, table) for name, table in tables.items() if table.row_numbers), next(iter(tables.items()))
    )
    if len(table.pictures) > 1 and "image" not in table.pictures:
        raise EmbedkitError(
            f"{table.source} has pictures in the columns {some(table.pictures)}. Choose one with --path-column."
        )
    if table.pictures:
        return "image" if "image" in table.pictures else next(iter(table.pictures))
    listed = _is_called(name, METADATA) and FILE_NAME in table.columns and "path" not in table.columns
    return FILE_NAME if listed else None
