"""`Data`, which says where the examples are, and `Manifest`, their table after checking and encoding."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from embedkit.config import choices
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.data.tables import Table, cell_text, plain_name
from embedkit.digests import value_digests
from embedkit.errors import EmbedkitError, require_choice, shortened
from embedkit.inputs import KINDS
from embedkit.inputs.base import Faults, InputKind
from embedkit.inputs.paths import NO_FILE

ValSource = Literal["train", "test", "none"]

INPUT_COLUMNS = tuple(column for kind in KINDS.values() for column in kind.columns)
COLUMNS = (*INPUT_COLUMNS, "label", "split", "id")
MOST_LISTED = 5  # unreadable inputs that one message names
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
        source: A manifest, a folder, a pattern of files, BENCHMARK:DIR, a table in memory, or a dict of them by split.
        attributes: Columns whose values divide the classes into groups. By default 'attribute', if it exists.
        columns: Other names for the usual columns, as in {"label": "y"}.
        encoding: The manifest's text encoding.
        root: The folder that picture paths are relative to. By default, the manifest's.
        split_seed: The seed of the split that is made where there is none.
        allow_overlap: Accept test inputs that also occur outside test.
        check_counts: Refuse a benchmark whose counts differ from the published ones.
        subject: The column of patients, videos or authors, whose rows must stay together.
        held_out: The model saw none of these rows. Needed if it has a head and the data has no split column.
        one_hot: Columns of 0 and 1, one for each class, to read instead of a label column.
        label_from_name: A regular expression whose first group finds the class in a file's name, as in '(.+)_'.
        map_labels: New classes for some labels. On the command line, OLD=NEW or A,B=NEW; * stands for all others.
        bins: The edges at which to cut numeric attributes. On the command line, as in age=30,60 or age=none.
        val_from: The split from which val is cut, if the data's own split has none.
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
    one_hot: Sequence[str] = ()
    label_from_name: str | None = None
    map_labels: Mapping[str, str] = field(default_factory=dict)
    bins: Mapping[str, Sequence[float]] = field(default_factory=dict)
    val_from: ValSource = "train"

    def __post_init__(self) -> None:
        names = [self.attributes] if isinstance(self.attributes, str) else self.attributes
        object.__setattr__(self, "attributes", tuple(dict.fromkeys(names)))
        for role in self.columns:
            require_choice("kind of column", role, COLUMNS)
        require_choice("split for --val-from", self.val_from, choices(ValSource))
        names = self.one_hot.split(",") if isinstance(self.one_hot, str) else self.one_hot
        object.__setattr__(self, "one_hot", tuple(dict.fromkeys(names)))
        mapping = {cell_text(old): cell_text(new) for old, new in self.map_labels.items()}
        object.__setattr__(self, "map_labels", mapping)
        object.__setattr__(self, "bins", {name: _edges(name, edges) for name, edges in self.bins.items()})
        if sum(map(bool, (self.one_hot, self.label_from_name, "label" in self.columns))) > 1:
            raise EmbedkitError("Give only one of --label-column, --one-hot and --label-from-name.")
        if self.label_from_name:
            _require_group(self.label_from_name)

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
            *self.bins,
            *self.one_hot,
            *filter(None, [self.subject]),
        ]

    @property
    def labelled(self) -> bool:
        """Whether labels and attributes are read."""
        return self.column("label") in self.wanted

    def attributes_in(self, table: Table) -> list[str]:
        """Return the names of the attributes. A column that has bins is one.

        Args:
            table: The columns that `wanted` names.
        """
        names = self.attributes or [name for name in ["attribute"] if name in table.columns]
        return [*names, *(name for name in self.bins if plain_name(name) not in map(plain_name, names))]


def _edges(name: str, edges: Any) -> list[float]:
    try:
        numbers = np.array(edges, float)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.ndim != 1 or not np.isfinite(numbers).all() or (np.diff(numbers) <= 0).any():
        raise EmbedkitError(f"The bins of {name} must be rising numbers, as in {name}=30,60, not {edges!r}.")
    return numbers.tolist()


def _require_group(pattern: str) -> None:
    try:
        fault = "" if re.compile(pattern).groups else "it has no group"
    except re.error as error:
        fault = str(error)
    if fault:
        raise EmbedkitError(
            f"--label-from-name cannot be {pattern}: {fault}. Put brackets around the class, as in '(.+)_'."
        )


def no_inputs_message(table: Table) -> str:
    """Return the message for a table in which no column is known to hold the inputs.

    Args:
        table: The table.
    """
    names = [kind.columns[0] for kind in KINDS.values()]
    options = " or ".join(f"--{name}-column" for name in names)
    return table.lacks(" or ".join(map(repr, names)), f"Name the inputs with {options}.")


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
        val_from: The split from which val is to be cut, if the source has a split without val.
        val_seed: The seed of that cut.
        header: The names of all columns of the source.
    """

    source: str
    rows: Rows
    row_numbers: Sequence[Any]
    kind: InputKind | None
    inputs: Sequence[Any]
    split_seed: int | None = None
    allow_overlap: bool = False
    benchmark: str | None = None
    subjects: Categorical | None = None
    held_out: bool = False
    val_from: str | None = None
    val_seed: int = 0
    header: tuple[str, ...] = ()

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

    @property
    def generates_splits(self) -> bool:
        """Whether `placed` decides the split of some or all rows."""
        return self.split_seed is not None or self.val_from is not None

    def as_given(self, splits: np.ndarray) -> np.ndarray:
        """Return splits as they were before val was cut, for comparison with the source's.

        Args:
            splits: Indices into `SPLITS`, from a cache or a run.
        """
        if self.val_from is None:
            return splits
        return np.where(splits == SPLITS.index("val"), SPLITS.index(self.val_from), splits)

    def fetched(self) -> "Manifest":
        """Return this manifest of a few rows with inputs that are cheap to read several times."""
        return replace(self, inputs=self.require_inputs().fetched(self.inputs))

    def require_inputs(self) -> InputKind:
        """Return the kind of input.

        Raises:
            EmbedkitError: If there is no input column.
        """
        if self.kind is None:
            raise EmbedkitError(no_inputs_message(Table(self.source, self.header, {}, ())))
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
        hint: The advice that ends the message. If all of several files are missing, it suggests --root instead.
    """
    if len(reasons) == len(manifest) > 1 and set(reasons.values()) == {NO_FILE}:
        return EmbedkitError(
            f"{manifest.source}: no picture can be read; the first is {manifest.inputs[0]} ({reasons[0]}). "
            "Paths are relative to the manifest; if the pictures are elsewhere, name their folder with --root."
        )
    lines = [
        f"  row {manifest.row_numbers[row]}: {shortened(str(manifest.inputs[row]), 200)} ({why})"
        for row, why in sorted(reasons.items())
    ]
    lines[MOST_LISTED:] = [f"  and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    return EmbedkitError(
        "\n".join([f"{manifest.source}: {len(reasons):,} of the pictures cannot be read:", *lines, hint])
    )
