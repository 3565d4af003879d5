"""Checking and encoding a table's columns as a manifest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.rows import Categorical, Rows
from embedkit.data.bins import NUMBER, binned
from embedkit.data.labels import label_cells
from embedkit.data.manifest import SPLIT_CODES, Data, Manifest
from embedkit.data.tables import RowOfFile, Table, likeness_key, tidy
from embedkit.errors import EmbedkitError, some
from embedkit.inputs import KINDS
from embedkit.inputs.base import InputKind

MOST_CLASSES = 10_000
MOST_ATTRIBUTE_VALUES = 500
LABEL_HINT = "Name the class column with --label-column."


def manifest_from_table(table: Table, data: Data, root: Path, need_labels: bool = True) -> Manifest:
    """Check and encode a table's cells, and return them as a manifest.

    Args:
        table: The columns that `data.wanted` names.
        data: How to interpret them.
        root: The absolute folder that picture paths are relative to.
        need_labels: Whether the label column must exist.

    Raises:
        EmbedkitError: If the table is empty, a named column is missing, or a cell is invalid.
    """
    for role, name in data.columns.items():
        table.require(name, f"Correct --{role.replace('_', '-')}-column.")
    if need_labels and not (data.one_hot or data.label_from_name):
        table.require(data.column("label"), LABEL_HINT)
    size = len(table.row_numbers)
    if not size:
        raise EmbedkitError(f"{table.source} has no rows under its header. Add examples.")
    kind, inputs, natural_ids = _inputs(table, data, root)
    labels, attributes = Categorical.of([""] * size), {}
    if data.labelled:
        file_names = (
            table.columns[data.column("path")] if table.pictures.get(data.column("path")) else natural_ids
        )
        if found := label_cells(table, data, file_names or table.columns.get(data.column("id"))):
            hint = "Name another column with --label-column, or merge its values with --map-label."
            labels = _categorical(table, data.column("label"), *found, MOST_CLASSES, hint)
        attributes = {name: _attribute(table, name, data) for name in data.attributes_in(table)}
    made = data.column("split") not in table.columns
    splits = np.full(size, SPLIT_CODES["val"], np.int8) if made else _splits(table, data.column("split"))
    rows = Rows(_ids(table, data.column("id"), natural_ids), labels, attributes, splits)
    return Manifest(
        table.source,
        rows,
        table.row_numbers,
        kind,
        inputs,
        data.split_seed if made else None,
        data.allow_overlap,
        subjects=_subjects(table, data.subject) if data.subject else None,
        held_out=data.held_out,
        val_from=data.val_from if _lacks_val(rows, data.val_from) else None,
        val_seed=data.split_seed,
        header=table.header,
    )


def _lacks_val(rows: Rows, source: str) -> bool:
    return (
        source != "none" and not len(rows.in_split("val")) and rows.labels.known[rows.in_split(source)].any()
    )


def _categorical(
    table: Table, name: str, cells: list[str], order: Sequence[str], most: int, hint: str
) -> Categorical:
    tidied = {cell: tidy(cell) for cell in dict.fromkeys(cells)}
    values = [tidied[cell] for cell in cells]
    distinct = [value for value in dict.fromkeys(tidied.values()) if value]
    if len(distinct) > most:
        raise EmbedkitError(
            f"{table.source}: column {name!r} has {len(distinct):,} different values ({some(distinct, 3)}); "
            f"the limit is {most:,}. {hint}"
        )
    seen: dict[str, str] = {}
    for value in distinct:
        if (other := seen.setdefault(likeness_key(value), value)) != value:
            raise EmbedkitError(
                f"{table.where(values.index(value))}: {name} {value!r} looks like {other!r} in row "
                f"{table.row_numbers[values.index(other)]}. Spell them alike, or rename one if they differ."
            )
    # A model that was trained on the source has its outputs in the source's order.
    present = set(distinct)
    ordered = [value for value in dict.fromkeys(map(tidy, order)) if value in present]
    return Categorical.of(values, ordered if len(ordered) == len(present) else None)


def _attribute(table: Table, name: str, data: Data) -> Categorical:
    cells = table.require(name, "Correct --attribute." if name in data.attributes else "Correct --bins.")
    numeric = NUMBER.fullmatch(next(filter(None, cells), "").strip())
    hint = f"Cut it into ranges, as in --bins {name}=10,20." if numeric else "Name another column."
    cells, order = binned(table, name, data.bins) or (cells, table.orders.get(name, ()))
    return _categorical(
        table, name, cells, order, MOST_ATTRIBUTE_VALUES, f"{hint} If it names subjects, use --subject."
    )


def _inputs(table: Table, data: Data, root: Path) -> tuple[InputKind | None, Sequence[Any], list[str] | None]:
    """The kind of input, the inputs, and their default ids if the kind has any."""
    found = [kind for kind in KINDS.values() if data.column(kind.columns[0]) in table.columns]
    found = [kind for kind in found if kind.columns[0] in data.columns] or found
    if len(found) > 1:
        options = (f"--{kind.columns[0]}-column {data.column(kind.columns[0])}" for kind in found)
        raise EmbedkitError(
            f"{table.source} has both {' and '.join(f'{kind.name}s' for kind in found)}. "
            f"Choose with {' or '.join(options)}."
        )
    if not found:
        return None, (), None
    names = [name for name in map(data.column, found[0].columns) if name in table.columns]
    inputs, ids = found[0].parse(
        [table.pictures.get(name, table.columns[name]) for name in names], root, table.where
    )
    if names[0] in table.pictures:  # their names may be missing or repeated
        ids = table.columns[names[0]]
        if len(set(ids)) < len(ids) and all(ids):
            ids = [
                f"{row.file}:{name}" if isinstance(row, RowOfFile) else name
                for row, name in zip(table.row_numbers, ids, strict=True)
            ]
        ids = ids if len(set(map(tidy, ids)) - {""}) == len(ids) else None
    return found[0], inputs, ids


def _ids(table: Table, name: str, natural: list[str] | None) -> np.ndarray:
    if name not in table.columns and natural is None:
        numbers = (
            f"{row.file}:{row.number}" if isinstance(row, RowOfFile) else str(place)
            for place, row in enumerate(table.row_numbers, 1)
        )
        return np.array(list(numbers), object)
    what = "id" if name in table.columns else "path"
    ids = [tidy(cell) for cell in table.columns.get(name) or natural or ()]
    first: dict[str, int] = {}
    for index, value in enumerate(ids):
        if not value:
            raise EmbedkitError(
                f"{table.where(index)}: the id is empty. Fill it in, or remove the id column."
            )
        if first.setdefault(value, index) != index:
            raise EmbedkitError(
                f"{table.where(index)}: the {what} {value!r} is also in row {table.row_numbers[first[value]]}. "
                "Delete one of the rows, or give each row an id of its own."
            )
    return np.array(ids, object)


def _splits(table: Table, name: str) -> np.ndarray:
    cells = table.columns[name]
    codes = {cell: SPLIT_CODES.get(likeness_key(cell)) for cell in dict.fromkeys(cells)}
    for cell, code in codes.items():
        if code is None:
            raise EmbedkitError(
                f"{table.where(cells.index(cell))}: the split is {cell.strip()!r}. Write train, val or test "
                "(or 0, 1, 2), or remove the column to have a split made."
            )
    return np.array([codes[cell] for cell in cells], np.int8)


def _subjects(table: Table, name: str) -> Categorical:
    """`P01` and `p01` are one subject: merging two by mistake is harmless, but splitting one leaks."""
    cells = table.require(name, "Correct --subject.")
    keys = {cell: likeness_key(cell) for cell in set(cells)}
    return Categorical.of([keys[cell] for cell in cells])
