"""Reading the answers to `annotate`: classes and attributes, in tables that a spreadsheet may have altered."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from embedkit.core.rows import INFERRED, MISSING, SPLITS, Categorical, Rows
from embedkit.data.tables import Table, likeness_key, plain_name, read_table, tidy, unguard
from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError, unknown
from embedkit.files import require_writable
from embedkit.selection.stratified import StratifiedSample
from embedkit.store.cache import Cache

COLUMNS = ("key", "id", "label")
WRITTEN_COLUMNS = ("key", "id", "path", "text", "text_pair")  # those that `annotate` fills in
STRATUM_SUFFIX = "_stratum"  # of the column that says how the rows for an attribute were drawn
STRATUM = re.compile(r"s(\d{1,9})\s+of\s+([1-9]\d{0,11})", re.IGNORECASE)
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
        samples: The rows that `annotate --attribute` drew, for each attribute.
    """

    rows: Rows
    listed: np.ndarray
    answered: np.ndarray
    samples: tuple[StratifiedSample, ...] = ()

    @property
    def digest(self) -> str:
        """A digest of the labels and attributes, which is the same however the files are sorted or saved."""
        columns = [self.rows.labels, *self.rows.attributes.values(), *self.rows.inferred.values()]
        return arrays_digest({str(index): column.codes for index, column in enumerate(columns)})


def read_answers(cache: Cache, sources: Any, encoding: str = "utf-8") -> Answers:
    """Read answers, and fill in the classes, attributes and inferred attributes that their columns hold.

    Args:
        cache: The cache that `annotate` or `discover` took the rows from. It is not changed.
        sources: A file or a data frame, or a list of them.
        encoding: The files' text encoding.

    Raises:
        EmbedkitError: If a row or value is unknown, or an answer is for a test row or contradicts a label.
    """
    before, sources = cache.features.rows, sources if isinstance(sources, list | tuple) else [sources]
    tables = [_read(source, before, encoding) for source in sources]
    columns = {
        name: Categorical(column.names, column.codes.copy())
        for name, column in {**before.attributes, "label": before.labels}.items()
    }
    asked = list(dict.fromkeys(name for table in tables for name in _sampled_attributes(table)))
    present = dict.fromkeys(name for table in tables for name in table.columns)
    inferred = [name for name in present if name not in columns and _is_inferred(name)]
    for name in [*asked, *inferred]:
        if name not in columns or not columns[name].names:
            values = _values([cell for table in tables for cell in table.columns.get(name, ())])
            columns[name] = Categorical(values, np.full(len(before), MISSING, np.int32))
    finder = _RowFinder(cache)
    listed = [list(finder.rows_of(table)) for table in tables]
    for table, rows in zip(tables, listed, strict=True):
        for name in [name for name in columns if name in table.columns]:
            _fill(columns[name], name, table, rows, before)
    attributes = {
        name: columns[name]
        for name in [*before.attributes, *asked]
        if name in before.attributes or columns[name].names
    }
    supplied = {name: columns[name] for name in inferred if columns[name].names}
    after = replace(
        before,
        labels=columns["label"],
        attributes=attributes,
        inferred=supplied,
        fit_on_inferred=bool(supplied),
    )
    return Answers(
        after,
        np.unique(np.array([row for rows in listed for row in rows], int)),
        np.flatnonzero(after.labels.known & ~before.labels.known),
        tuple(_sample(name, tables, listed) for name in asked if name in attributes),
    )


def stratum_cell(stratum: int, size: int) -> str:
    """Return the cell that records where a row was drawn from, in a form that spreadsheets leave alone.

    Args:
        stratum: The number of the row's stratum.
        size: How many rows the stratum has.
    """
    return f"s{stratum} of {size}"


def _is_inferred(name: str) -> bool:
    return re.fullmatch(rf"{INFERRED}(_\d+)?", name) is not None


def _sampled_attributes(table: Table) -> list[str]:
    return [name.removesuffix(STRATUM_SUFFIX) for name in table.columns if name.endswith(STRATUM_SUFFIX)]


def _read(source: Any, rows: Rows, encoding: str) -> Table:
    """The columns that hold answers. Any other column is the user's own, and is ignored."""
    wanted = [*COLUMNS, *rows.attributes]
    header = list(map(plain_name, read_table(source, wanted, encoding).header))
    spelling = {plain_name(name): name for name in rows.attributes}
    sampled = [name.removesuffix(STRATUM_SUFFIX) for name in header if name.endswith(STRATUM_SUFFIX)]
    sampled, inferred = [spelling.get(name, name) for name in sampled], list(filter(_is_inferred, header))
    table = read_table(
        source, [*wanted, *inferred, *sampled, *(name + STRATUM_SUFFIX for name in sampled)], encoding
    )
    for name in sampled or ([] if inferred else ["label"]):
        table.require(name, f"Answers go in the column {name!r}, as `embedkit annotate` wrote it.")
    return table


def _values(cells: Sequence[str]) -> tuple[str, ...]:
    """The values of an attribute that the cache lacks, each spelt as it first is."""
    spellings = {likeness_key(value): value for value in map(_plain, reversed(cells)) if value}
    return tuple(spellings[key] for key in sorted(spellings))


def _sample(attribute: str, tables: Sequence[Table], listed: Sequence[Sequence[int]]) -> StratifiedSample:
    drawn: dict[int, tuple[int, int]] = {}
    for table, rows in zip(tables, listed, strict=True):
        for index, cell in enumerate(table.columns.get(attribute + STRATUM_SUFFIX, ())):
            if match := STRATUM.fullmatch(cell.strip()):
                drawn[rows[index]] = int(match[1]), int(match[2])
            else:
                raise EmbedkitError(
                    f"{table.where(index)}: {attribute}{STRATUM_SUFFIX} is {cell.strip()!r}. Restore what "
                    "`embedkit annotate` wrote there, or delete the row: estimates need rows that it drew."
                )
    strata, sizes = np.array([drawn[row] for row in sorted(drawn)], int).reshape(-1, 2).T
    return StratifiedSample(attribute, np.array(sorted(drawn), int), strata, sizes)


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
    asked = table and ("label" in table.columns or _sampled_attributes(table))
    if table is None or not asked or not {"key", "id"} <= set(table.columns):
        raise EmbedkitError(f"{path} exists, and is not a list from `annotate`. Choose another -o.")
    filled = (
        cells
        for name, cells in table.columns.items()
        if name not in WRITTEN_COLUMNS and not name.endswith(STRATUM_SUFFIX)
    )
    if any(cell.strip() for cells in filled for cell in cells):
        raise EmbedkitError(
            f"{path} holds answers, so it was left as it is. For another round, add --labels {path} "
            "and choose another -o."
        )


def require_no_labels(path: Path, columns: Sequence[str]) -> None:
    """Check that a path is free, or holds a table of inferred groups and nothing else.

    Args:
        path: Where such a table is to be written.
        columns: Its columns besides the inferred attributes.

    Raises:
        EmbedkitError: If it is not a writable CSV file, or holds any other table.
    """
    if path.suffix.lower() != ".csv":
        raise EmbedkitError(f"-o must name a CSV file, such as groups.csv, not {str(path)!r}.")
    require_writable(path)
    header = None
    with suppress(EmbedkitError):
        header = [name for name in read_table(path, columns).header if not _is_inferred(name)]
    if path.exists() and header != list(columns):
        raise EmbedkitError(
            f"{path} exists, and is not a table of groups as `discover` wrote it. Choose another -o."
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
        """Keep the cache, whose rows are indexed when first needed.

        Args:
            cache: The cache that the answers are for.
        """
        self.cache, self.ids = cache, cache.about.rows.ids

    @cached_property
    def _by_id(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.ids)}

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
        if self._by_id.get(name, row) != row and not rounded:
            raise EmbedkitError(
                f"{where}: the key belongs to {self.ids[row]!r}, but the id is {name!r}. "
                "Was one column sorted without the others? Undo that."
            )
        return row

    def _row_by_id(self, name: str, where: str) -> int:
        if others := [other for other in self._by_number.get(_number(name), ()) if other != name]:
            raise EmbedkitError(
                f"{where}: the id {name!r} could also stand for {others[0]!r}, if a spreadsheet has changed it. "
                "Keep the column 'key' that `embedkit annotate` wrote."
            )
        if name not in self._by_id:
            raise EmbedkitError(
                f"{where}: {self.cache.path} has no row with the id {name!r}. Correct it, or name the right cache."
            )
        return self._by_id[name]
