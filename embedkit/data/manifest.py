"""`Data`, which says where the examples are, and `Manifest`, their table after checking and encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.rows import Categorical, Rows
from embedkit.data.tables import Table, likeness_key, tidy
from embedkit.digests import value_digests
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.inputs import KINDS
from embedkit.inputs.base import Faults, InputKind

INPUT_COLUMNS = tuple(column for kind in KINDS.values() for column in kind.columns)
COLUMNS = (*INPUT_COLUMNS, "label", "split", "id")
MOST_CLASSES = 10_000
MOST_ATTRIBUTE_VALUES = 500
MOST_LISTED = 100  # unreadable inputs that one message names
SPLIT_CODES = {
    name: code
    for code, names in enumerate(
        ("train training 0", "val valid validation dev development 1", "test testing 2")
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Data:
    """Where the examples are, and how to read them.

    Attributes:
        source: A manifest, a folder of class folders, BENCHMARK:DIR, or a pandas or Arrow table.
        attributes: Columns whose values divide the classes into groups. By default 'attribute', if it exists.
        columns: Other names for the usual columns, as in {"label": "y"}.
        encoding: The manifest's text encoding.
        root: The folder that picture paths are relative to. By default, the manifest's.
        split_seed: The seed of the split that is made where there is none.
        allow_overlap: Accept test inputs that also occur outside test.
        check_counts: Refuse a benchmark whose counts differ from the published ones.
        subject: The column of patients, videos or authors, whose rows must stay together.
        held_out: The model saw none of these rows. Needed if it has a head and the data has no split column.
    """

    source: Any
    attributes: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    root: str | Path | None = None
    split_seed: int = 0
    allow_overlap: bool = False
    check_counts: bool = True
    subject: str | None = None
    held_out: bool = False

    def __post_init__(self) -> None:
        names = [self.attributes] if isinstance(self.attributes, str) else self.attributes
        object.__setattr__(self, "attributes", tuple(dict.fromkeys(names)))
        for role in self.columns:
            require_choice("kind of column", role, COLUMNS)

    def column(self, role: str) -> str:
        """Return the name that a standard column has in this table.

        Args:
            role: One of `COLUMNS`, such as "label".
        """
        return self.columns.get(role, role)

    @property
    def wanted(self) -> list[str]:
        """The names of all columns to read, where they exist."""
        return [
            *map(self.column, COLUMNS),
            *(self.attributes or ["attribute"]),
            *filter(None, [self.subject]),
        ]


@dataclass(frozen=True, eq=False)
class Manifest:
    """A checked table of examples.

    Attributes:
        source: Its name in messages.
        rows: The ids, labels, attributes and splits.
        row_numbers: Each row's number as the user sees it in the source.
        kind: The kind of input. None if there is no input column.
        inputs: One input per row, as `kind` parsed it.
        split_seed: None if the source has a split. Otherwise all rows are val until one is generated.
        allow_overlap: Whether test inputs may also occur outside test.
        benchmark: Its name in the catalog, if it is a benchmark.
        subjects: Each row's patient, video or author, if a column was named.
        held_out: Whether the user states that the model saw none of these rows.
    """

    source: str
    rows: Rows
    row_numbers: Sequence[int]
    kind: InputKind | None
    inputs: Sequence[Any]
    split_seed: int | None = None
    allow_overlap: bool = False
    benchmark: str | None = None
    subjects: Categorical | None = None
    held_out: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        """Return a row's location for a message, as in "data.csv, row 7".

        Args:
            index: The row's position in the manifest, from 0.
        """
        return f"{self.source}, row {self.row_numbers[index]}"

    def take(self, rows: np.ndarray) -> "Manifest":
        """Return a manifest of some of the rows.

        Args:
            rows: Their positions, in the order wanted.
        """
        return replace(
            self,
            rows=self.rows.take(rows),
            row_numbers=[self.row_numbers[row] for row in rows],
            inputs=[self.inputs[row] for row in rows] if self.kind else (),
            subjects=self.subjects and self.subjects.take(rows),
        )

    def require_inputs(self) -> InputKind:
        """Return the kind of input.

        Raises:
            EmbedkitError: If there is no input column.
        """
        if self.kind is None:
            names = [kind.columns[0] for kind in KINDS.values()]
            raise EmbedkitError(
                f"{self.source} has no column {' or '.join(map(repr, names))}. "
                f"Name the inputs with {' or '.join(f'--{name}-column' for name in names)}."
            )
        return self.kind

    def digests(self) -> tuple[np.ndarray, Faults]:
        """Return a digest of each row's input (of its id, if it has none), and why some could not be read."""
        return self.kind.digests(self.inputs) if self.kind else (value_digests(self.rows.ids), {})

    def require_classes(self) -> None:
        """Check that a classifier can be fitted to the labels.

        Raises:
            EmbedkitError: If there are fewer than two classes.
        """
        if len(classes := self.rows.classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no labels"
            raise EmbedkitError(
                f"{self.source} has {found}. A classifier needs rows of at least two classes."
            )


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
    if need_labels:
        table.require(data.column("label"), "Name the class column with --label-column.")
    size = len(table.row_numbers)
    if not size:
        raise EmbedkitError(
            f"{table.source} has no rows under a header that names the inputs. Check the header, or add examples."
        )
    labels = Categorical.of([""] * size)
    if data.column("label") in table.columns:
        labels = _categorical(table, data.column("label"), MOST_CLASSES)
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


def _categorical(table: Table, name: str, most: int) -> Categorical:
    cells = table.columns[name]
    tidied = {cell: tidy(cell) for cell in dict.fromkeys(cells)}
    values = [tidied[cell] for cell in cells]
    distinct = [value for value in dict.fromkeys(tidied.values()) if value]
    if len(distinct) > most:
        raise EmbedkitError(
            f"{table.source}: column {name!r} has {len(distinct):,} different values ({some(distinct, 3)}); "
            f"the limit is {most:,}. Name another column, or bin its values into a few categories."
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
    return _categorical(table, name, MOST_ATTRIBUTE_VALUES)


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
    cells = [table.columns[name] for name in map(data.column, found[0].columns) if name in table.columns]
    inputs, ids = found[0].parse(cells, root, table.where)
    return found[0], inputs, ids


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
    """`P01` and `p01` are one subject: merging two by mistake is harmless, but splitting one leaks."""
    cells = table.require(name, "Correct --subject.")
    keys = {cell: likeness_key(cell) for cell in set(cells)}
    return Categorical.of([keys[cell] for cell in cells])


def require_readable(manifest: Manifest, reasons: Mapping[int, str], skip: bool, hint: str) -> None:
    """Check that all inputs could be read, or that the unreadable ones may be skipped.

    Args:
        manifest: The rows.
        reasons: Why each unreadable input failed, by position.
        skip: Whether to accept unreadable inputs, as long as others remain.
        hint: The advice that ends the message.

    Raises:
        EmbedkitError: If some are unreadable and `skip` is false, or all are.
    """
    if reasons and (not skip or len(reasons) == len(manifest)):
        raise unreadable_error(manifest, reasons, hint)


def unreadable_error(manifest: Manifest, reasons: Mapping[int, str], hint: str) -> EmbedkitError:
    """Return the error that lists the unreadable inputs.

    Args:
        manifest: The rows.
        reasons: Why each unreadable input failed, by position.
        hint: The advice that ends the message. If all of several inputs failed, it suggests --root instead.
    """
    if len(reasons) == len(manifest) > 1:
        return EmbedkitError(
            f"{manifest.source}: no picture can be read; the first is {manifest.inputs[0]} ({reasons[0]}). "
            "Paths are relative to the manifest; if the pictures are elsewhere, name their folder with --root."
        )
    lines = [
        f"  row {manifest.row_numbers[row]}: {manifest.inputs[row]} ({why})"
        for row, why in sorted(reasons.items())
    ]
    lines[MOST_LISTED:] = [f"  and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    return EmbedkitError(
        "\n".join([f"{manifest.source}: {len(reasons):,} of the pictures cannot be read:", *lines, hint])
    )
