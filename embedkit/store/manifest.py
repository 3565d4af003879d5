"""A table of examples, checked and coded."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.rows import Categorical, Rows
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.store.table import Table

COLUMNS = ("path", "text", "text_pair", "label", "split", "id")
MOST_CLASSES = 10_000
MOST_ATTRIBUTE_VALUES = 500
SPLIT_CODES = {
    name: code
    for code, names in enumerate(
        ("train training 0", "val valid validation dev development 1", "test testing 2")
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Data:
    """Where the examples are, and how to read them."""

    source: Any  # a manifest, a folder of class folders, "benchmark:DIR", or a pandas or Arrow table
    attributes: Sequence[str] = ()  # the columns that make groups; by default `attribute`, if it exists
    columns: Mapping[str, str] = field(default_factory=dict)  # other names for COLUMNS, as in {"label": "y"}
    encoding: str = "utf-8"
    root: str | Path | None = None  # what picture paths are relative to; by default the manifest's folder
    split_seed: int = 0  # for the split that is made where there is none
    allow_overlap: bool = False  # accept test inputs that also occur outside test
    check_counts: bool = True  # refuse a benchmark whose counts differ from the published ones
    subject: str | None = None  # the column of patients, videos or authors, whose rows stay together
    held_out: bool = False  # the model saw none of these rows

    def __post_init__(self) -> None:
        names = [self.attributes] if isinstance(self.attributes, str) else self.attributes
        object.__setattr__(self, "attributes", tuple(dict.fromkeys(names)))
        for role in self.columns:
            require_choice("kind of column", role, COLUMNS)

    def column(self, role: str) -> str:
        return self.columns.get(role, role)

    @property
    def wanted(self) -> list[str]:
        return [
            *map(self.column, COLUMNS),
            *(self.attributes or ["attribute"]),
            *filter(None, [self.subject]),
        ]


@dataclass(frozen=True, eq=False)
class Manifest:
    source: str  # for messages
    rows: Rows
    row_numbers: Sequence[int]  # as the user sees them in the source
    kind: str | None  # picture, text, or None where there is no input column
    inputs: Sequence[Any]  # a path for each picture; a tuple of one or two strings for each text
    split_seed: int | None = None  # set if there is no split; all rows are then val until one is made
    allow_overlap: bool = False
    benchmark: str | None = None  # its name in the catalog, if this is one
    subjects: Categorical | None = None
    held_out: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"{self.source}, row {self.row_numbers[index]}"

    def take(self, rows: np.ndarray) -> "Manifest":
        return replace(
            self,
            rows=self.rows.take(rows),
            row_numbers=[self.row_numbers[row] for row in rows],
            inputs=[self.inputs[row] for row in rows] if self.kind else (),
            subjects=self.subjects and self.subjects.take(rows),
        )

    def require_inputs(self) -> None:
        if self.kind is None:
            raise EmbedkitError(
                f"{self.source} has no column 'path' or 'text'. Name the inputs with --path-column or --text-column."
            )

    def require_classes(self) -> None:
        if len(classes := self.rows.classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no labels"
            raise EmbedkitError(
                f"{self.source} has {found}. A classifier needs rows of at least two classes."
            )


def manifest_from_table(table: Table, data: Data, root: Path, need_labels: bool = True) -> Manifest:
    for role, name in data.columns.items():
        table.require(name, f"Correct --{role.replace('_', '-')}-column.")
    if need_labels:
        table.require(data.column("label"), "Name the class column with --label-column.")
    size = len(table.row_numbers)
    if not size:
        raise EmbedkitError(
            f"{table.source} has no rows under a header that names the inputs. Add the examples."
        )
    labels = Categorical.of([""] * size)
    if data.column("label") in table.columns:
        labels = categorical(table, data.column("label"), MOST_CLASSES)
    names = data.attributes or [name for name in ["attribute"] if name in table.columns]
    attributes = {name: _attribute(table, name) for name in names}
    kind, inputs, natural_ids = _inputs(table, data, root)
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
    )


def tidy(value: str) -> str:
    """A label or id without stray spaces, and with accents in one spelling."""
    return unicodedata.normalize("NFC", value.strip())


def likeness_key(value: str) -> str:
    """Equal for values that people would take for one another: `Cat` and `cat`, `1` and `1.0`."""
    plain = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain.removesuffix(".") or plain)


def categorical(table: Table, name: str, most: int) -> Categorical:
    cells = table.columns[name]
    tidied = {cell: tidy(cell) for cell in dict.fromkeys(cells)}
    values = [tidied[cell] for cell in cells]
    distinct = [value for value in dict.fromkeys(tidied.values()) if value]
    if len(distinct) > most:
        raise EmbedkitError(
            f"{table.source}: column {name!r} has {len(distinct):,} different values ({some(distinct, 3)}); "
            f"the limit is {most:,}. Name another column, or bin its values into a few kinds."
        )
    seen: dict[str, str] = {}
    for value in distinct:
        if (other := seen.setdefault(likeness_key(value), value)) != value:
            raise EmbedkitError(
                f"{table.where(values.index(value))}: {name} {value!r} looks like {other!r} in row "
                f"{table.row_numbers[values.index(other)]}. Spell them alike, or rename one if they differ."
            )
    return Categorical.of(values)


def _attribute(table: Table, name: str) -> Categorical:
    table.require(name, "Correct --attribute.")
    return categorical(table, name, MOST_ATTRIBUTE_VALUES)


def _inputs(table: Table, data: Data, root: Path) -> tuple[str | None, Sequence[Any], list[str] | None]:
    """The kind of input, the inputs, and ids for them if they bring their own."""
    found = [role for role in ("path", "text") if data.column(role) in table.columns]
    found = [role for role in found if role in data.columns] or found
    if len(found) == 2:
        raise EmbedkitError(
            f"{table.source} has both pictures and texts. Choose with --path-column {data.column('path')} "
            f"or --text-column {data.column('text')}."
        )
    if found == ["path"]:
        paths = [cell.strip().replace("\\", "/") for cell in table.columns[data.column("path")]]
        if "" in paths:
            raise EmbedkitError(
                f"{table.where(paths.index(''))}: the path is empty. Fill it in, or delete the row."
            )
        return (
            "picture",
            [path if path.startswith("/") or path[1:3] == ":/" else f"{root}/{path}" for path in paths],
            paths,
        )
    if found == ["text"]:
        parts = [
            table.columns[name] for name in map(data.column, ("text", "text_pair")) if name in table.columns
        ]
        parts = parts if any(parts[-1]) else parts[:1]
        return (
            "text",
            list(zip(*([cell.replace("\r\n", "\n") for cell in part] for part in parts), strict=True)),
            None,
        )
    return None, (), None


def _ids(table: Table, name: str, natural: list[str] | None) -> np.ndarray:
    if name not in table.columns and natural is None:
        return np.array([str(number) for number in range(1, len(table.row_numbers) + 1)], object)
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
    """`P01` and `p01` are one subject: joining two by mistake is harmless, and dividing one is not."""
    cells = table.require(name, "Correct --subject.")
    keys = {cell: likeness_key(cell) for cell in set(cells)}
    return Categorical.of([keys[cell] for cell in cells])
