"""Reading the answers to `annotate`: labels for unlabelled rows, in tables that a spreadsheet may have altered."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.core.rows import MISSING, SPLITS, Categorical, Rows
from embedkit.data.manifest import likeness_key, tidy
from embedkit.data.tables import Table, plain_name, read_table, unguard
from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError, unknown
from embedkit.store.cache import Cache

COLUMNS = ("key", "id", "label")
WRITTEN_COLUMNS = ("key", "id", "path", "text", "text_pair")  # those that `annotate` fills in
ROUNDING_TOLERANCE = 1e-2  # a spreadsheet may save 123456789012 as 1.23E+11


def row_keys(cache: Cache, rows: np.ndarray) -> list[str]:
    """Return a key for each row, derived from its id and content, that no spreadsheet reads as a number or date.

    Args:
        cache: The cache.
        rows: Row numbers in it.
    """
    contents = cache.values.checksums if cache.about.digests is None else cache.about.digests
    ids = cache.about.rows.ids
    return [
        f"k{xxhash.xxh3_64_hexdigest(contents[row : row + 1].tobytes() + ids[row].encode())}" for row in rows
    ]


@dataclass(frozen=True, eq=False)
class Answers:
    """A cache's rows after the answers have been applied.

    Attributes:
        rows: All rows of the cache, with the answers filled in.
        listed: The row numbers that the tables name, answered or not.
        answered: The row numbers that had no class and now have one.
    """

    rows: Rows
    listed: np.ndarray
    answered: np.ndarray

    @property
    def digest(self) -> str:
        """A digest of the labels and attributes, which is the same however the files are sorted or saved."""
        columns = [self.rows.labels, *self.rows.attributes.values()]
        return arrays_digest({str(index): column.codes for index, column in enumerate(columns)})


def read_answers(cache: Cache, sources: Any, encoding: str = "utf-8") -> Answers:
    """Read answers, and fill in classes, and attributes where a table has their columns.

    Args:
        cache: The cache that `annotate` chose the rows from. It is not changed.
        sources: A file or a data frame, or a list of them.
        encoding: The files' text encoding.

    Raises:
        EmbedkitError: If a row or value is unknown, or an answer is for a test row or contradicts a label.
    """
    before = cache.about.rows
    columns = {
        name: Categorical(column.names, column.codes.copy())
        for name, column in {**before.attributes, "label": before.labels}.items()
    }
    finder, listed = _RowFinder(cache), []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        table = read_table(source, [*COLUMNS, *before.attributes], encoding)
        table.require("label", "Answers go in the column 'label', as `embedkit annotate` wrote it.")
        rows = list(finder.rows_of(table))
        for name in [name for name in columns if name in table.columns]:
            _fill(columns[name], name, table, rows, before)
        listed += rows
    after = replace(
        before, labels=columns["label"], attributes={name: columns[name] for name in before.attributes}
    )
    answered = np.flatnonzero(after.labels.known & ~before.labels.known)
    return Answers(after, np.unique(np.array(listed, int)), answered)


def require_no_answers(path: Path) -> None:
    """Check that a path is free, or holds a list from `annotate` with nothing filled in.

    Args:
        path: Where a new list is to be written.

    Raises:
        EmbedkitError: If it holds answers, or any other kind of file.
    """
    if not path.exists():
        return
    try:
        header = read_table(path, COLUMNS).header
        table = read_table(path, {*COLUMNS, *map(plain_name, header)})
    except EmbedkitError:
        table = None
    if table is None or not set(COLUMNS) <= set(table.columns):
        raise EmbedkitError(f"{path} exists, and is not a list from `annotate`. Choose another -o.")
    filled = (cells for name, cells in table.columns.items() if name not in WRITTEN_COLUMNS)
    if any(cell.strip() for cells in filled for cell in cells):
        raise EmbedkitError(
            f"{path} holds answers, so it was left as it is. For another round, add --labels {path} "
            "and choose another -o."
        )


def _fill(column: Categorical, name: str, table: Table, rows: Sequence[int], before: Rows) -> None:
    codes: dict[str, int] = {}
    for index, (row, cell) in enumerate(zip(rows, table.columns[name], strict=True)):
        if not cell.strip():
            continue
        if before.splits[row] == SPLITS.index("test"):
            raise EmbedkitError(
                f"{table.where(index)}: {before.ids[row]!r} is a test row, which answers may not label. "
                "Delete this row; test labels belong in the manifest."
            )
        if cell not in codes:
            codes[cell] = _code(cell, column.names, name, table.where(index))
        if column.codes[row] not in (MISSING, codes[cell]):
            raise EmbedkitError(
                f"{table.where(index)}: {before.ids[row]!r} already has the {name} "
                f"{column.names[column.codes[row]]!r}, from the cache or an earlier answer, "
                f"and here it is {cell.strip()!r}. Keep one of them."
            )
        column.codes[row] = codes[cell]


def _code(cell: str, names: Sequence[str], what: str, where: str) -> int:
    """The code of the name that a cell stands for, even in another letter case or reformatted as a number."""
    value = _plain(cell)
    if value in names:
        return names.index(value)
    alike = [
        code
        for code, name in enumerate(names)
        if likeness_key(name) == likeness_key(value) or _number(name) == _number(value)
    ]
    if len(alike) != 1:
        raise EmbedkitError(f"{where}: {unknown(what, value, names)} Leave the cell empty to skip the row.")
    return alike[0]


def _plain(cell: str) -> str:
    return tidy(unguard(cell.strip()))


def _number(text: str) -> float:
    """The number that a text stands for; otherwise NaN, which equals nothing."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


class _RowFinder:
    """Finds the cache's row for each line of a table: by its key, or failing that by its id."""

    def __init__(self, cache: Cache) -> None:
        """Index the rows by id.

        Args:
            cache: The cache that the answers are for.
        """
        self.cache, self.ids = cache, cache.about.rows.ids
        self.by_id = {name: row for row, name in enumerate(self.ids)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(row_keys(self.cache, np.arange(len(self.ids))))}

    @cached_property
    def _by_number(self) -> dict[float, list[str]]:
        spellings: dict[float, list[str]] = {}
        for name in self.ids:
            if not math.isnan(number := _number(name)):
                spellings.setdefault(number, []).append(name)
        return spellings

    def rows_of(self, table: Table) -> Iterator[int]:
        """Yield the cache's row number for each line.

        Args:
            table: Answers, with a column `key` or `id`.
        """
        if "key" not in table.columns:
            table.require("id", "Keep the columns 'key' and 'id' that `embedkit annotate` wrote.")
        keys, names = (table.columns.get(name, [""] * len(table.row_numbers)) for name in ("key", "id"))
        for index, (key, name) in enumerate(zip(keys, map(_plain, names), strict=True)):
            key, where = key.strip().lower(), table.where(index)
            yield self._row_by_key(key, name, where) if key else self._row_by_id(name, where)

    def _row_by_key(self, key: str, name: str, where: str) -> int:
        if key not in self._by_key:
            raise EmbedkitError(
                f"{where}: no row of {self.cache.path} has the key {key!r}. These answers were made for another "
                "cache, or the input has changed since. Name the right cache, or delete the row."
            )
        row = self._by_key[key]
        rounded = math.isclose(_number(name), _number(self.ids[row]), rel_tol=ROUNDING_TOLERANCE)
        if self.by_id.get(name, row) != row and not rounded:
            raise EmbedkitError(
                f"{where}: the key belongs to {self.ids[row]!r}, but the id is {name!r}. "
                "Was one column sorted without the others? Undo that."
            )
        return row

    def _row_by_id(self, name: str, where: str) -> int:
        if others := [other for other in self._by_number.get(_number(name), ()) if other != name]:
            raise EmbedkitError(
                f"{where}: the id {name!r} may be what a spreadsheet made of {others[0]!r}. "
                "Keep the column 'key' that `embedkit annotate` wrote."
            )
        if name not in self.by_id:
            raise EmbedkitError(
                f"{where}: {self.cache.path} has no row with the id {name!r}. Correct it, or name the right cache."
            )
        return self.by_id[name]
