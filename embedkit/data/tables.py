"""Reading tables as people save them, and writing ones that are safe to open in a spreadsheet."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from embedkit.compression import plain_path, unpacked
from embedkit.errors import EmbedkitError, shortened, some
from embedkit.files import atomic_write

SEPARATORS = ",\t;|"
PARQUET, ARROW, WORKBOOKS = (".parquet", ".pq"), (".arrow", ".feather"), (".xlsx", ".xlsm")
JSON_LINES = (".jsonl", ".ndjson", ".json")
HEADER_WITHIN = 30  # rows
LONGEST_CELL = 10_000_000  # characters

Records = Iterable[tuple[int, Sequence[Any]]]  # a row number as the user sees it, and the cells

# Text that already starts with apostrophes gets one more, so that `unguard` can always take one off.
FORMULA = r"(?![+-]\d+(?:\.\d+)?\Z)'*(?:\s*[=+\-@]|[\t\r])"
_needs_guard = re.compile(FORMULA).match


class RowOfFile(NamedTuple):
    """A row's number in a table that was joined from several files.

    Attributes:
        file: The file's path within their folder.
        number: The row's number there.
    """

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.number} of {self.file}"


@dataclass(frozen=True)
class Table:
    """Some columns of a table, with every cell as text.

    Attributes:
        source: The table's name in messages.
        header: The names of all its columns, as they are written.
        columns: The requested columns that exist, under the names that were requested.
        row_numbers: Each row's number as the user sees it in the source.
        pictures: The columns that hold pictures, requested or not. Their cells in `columns` are the pictures' names.
        orders: The possible values of some columns, in the order in which the source numbers them.
    """

    source: str
    header: tuple[str, ...]
    columns: dict[str, list[str]]
    row_numbers: Sequence[Any]
    pictures: dict[str, list[Any]] = field(default_factory=dict)
    orders: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def where(self, index: int) -> str:
        """Return a row's location for a message, as in "data.csv, row 7".

        Args:
            index: The row's position in `columns`, from 0.
        """
        return f"{self.source}, row {self.row_numbers[index]}"

    def require(self, name: str, hint: str) -> list[str]:
        """Return the cells of a column that must exist.

        Args:
            name: The column's name, as it was requested.
            hint: The advice that ends the message.

        Raises:
            EmbedkitError: If the table has no such column.
        """
        if name not in self.columns:
            raise EmbedkitError(self.lacks(repr(name), hint))
        return self.columns[name]

    def lacks(self, what: str, hint: str) -> str:
        """Return the message for a missing column, which lists those that exist.

        Args:
            what: The column's name, in quotes.
            hint: The advice that ends the message.
        """
        found = some((shortened(repr(name), 40) for name in self.header), 15)
        return f"{self.source} has no column {what}; its columns are {found}. {hint}"


def plain_name(name: Any) -> str:
    """Normalise a column name, so that letter case, stray spaces and word separators do not matter.

    Args:
        name: A header cell of any type.
    """
    return re.sub(r"[\s_-]+", "_", cell_text(name).replace("\ufeff", "").strip().casefold())


def tidy(value: str) -> str:
    """Strip surrounding spaces, and normalise accents to Unicode NFC.

    Args:
        value: A label, an attribute value or an id.
    """
    return unicodedata.normalize("NFC", value.strip())


def likeness_key(value: str) -> str:
    """Return a key that is equal for values that people would take for the same: `Cat` and `cat`, `1` and `1.0`.

    Args:
        value: A cell's text.
    """
    plain = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain.removesuffix(".") or plain)


def read_table(
    source: Any, wanted: Collection[str], encoding: str = "utf-8", pictures: str | None = None
) -> Table:
    """Read some columns of a table.

    Args:
        source: A CSV, TSV, JSON Lines, Parquet, Arrow, .xlsx or tar file, or a table in memory.
        wanted: Column names, matched by `plain_name`. Those that the table lacks are left out.
        encoding: The encoding of a text file.
        pictures: The name of a column that holds pictures, if it holds bytes.

    Raises:
        EmbedkitError: If the file is missing or malformed, or a wanted name occurs twice.
    """
    # The other readers are imported on use, so that a CSV file needs neither pyarrow nor Pillow.
    if not isinstance(source, str | Path):
        from embedkit.data.arrow import read_frame

        return read_frame(source, "the table", wanted, pictures)
    path = Path(source)
    _require_file(path)
    suffix = plain_path(path).suffix.lower()
    if suffix in PARQUET + ARROW:
        from embedkit.data.arrow import read_arrow, read_parquet

        return (read_parquet if suffix in PARQUET else read_arrow)(path, wanted, pictures)
    if suffix == ".tar":
        from embedkit.data.tars import read_tar

        return read_tar(path, wanted, encoding, pictures)
    if suffix in WORKBOOKS:
        return _read_workbook(path, wanted)
    text = read_text(path, encoding)
    if suffix in JSON_LINES:
        return _read_json_lines(path, text, wanted)
    return _collect(str(path), _delimited(path, text, wanted), wanted)


def read_text(path: Path, encoding: str) -> str:
    """Read a text file, without its byte order mark.

    Args:
        path: The file, which may be compressed.
        encoding: Its encoding.

    Raises:
        EmbedkitError: If it is missing, or is not in that encoding.
    """
    _require_file(path)
    try:
        return unpacked(path).decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        row = error.object[: error.start].count(b"\n") + 1
        raise EmbedkitError(
            f"{path}, row {row}: this is not {encoding} text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252."
        ) from None
    except LookupError:
        raise EmbedkitError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise EmbedkitError(f"There is no file {path}. Check the path.")


def cell_text(cell: Any) -> str:
    """Return a cell as text, which is empty for a missing value.

    Args:
        cell: A value of any type.
    """
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if getattr(cell, "ndim", 0):
        return str(cell.tolist())
    if cell is None or cell != cell:
        return ""
    # Spreadsheets and pandas hold whole numbers as floats.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _header_score(cells: Sequence[Any], wanted: Collection[str]) -> tuple[int, int]:
    """Score how much a row looks like the header: by its wanted names first, then by its distinct names."""
    names = {plain_name(cell) for cell in cells} - {""}
    matches = len(names & {plain_name(name) for name in wanted})
    return matches, len(names) if matches else min(len(names), 2)


def column_indices(source: str, header: Sequence[Any], wanted: Collection[str]) -> dict[str, int]:
    """Return the position of each wanted column that a header has.

    Args:
        source: The table's name in messages.
        header: Its column names.
        wanted: Names, matched by `plain_name`.

    Raises:
        EmbedkitError: If a wanted name occurs twice.
    """
    indices = {}
    for name in wanted:
        found = [index for index, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
        if len(found) > 1:
            raise EmbedkitError(f"{source} has {len(found)} columns named {name!r}. Rename all but one.")
        if found:
            indices[name] = found[0]
    return indices


def _collect(source: str, records: Records, wanted: Collection[str]) -> Table:
    filled = ((number, cells) for number, cells in records if any(cell_text(cell).strip() for cell in cells))
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        raise EmbedkitError(f"{source} is empty. It needs a header and a row for each example.")
    start = max(range(len(top)), key=lambda index: _header_score(top[index][1], wanted)[0])
    header = top[start][1]
    indices = column_indices(source, header, wanted)
    columns: dict[str, list[str]] = {name: [] for name in indices}
    numbers = []
    for number, cells in chain(top[start + 1 :], filled):
        if cells == header:  # files joined end to end repeat it
            continue
        # Without any wanted column, the header is a guess, and the missing columns are the better message.
        if indices and any(cell_text(cell).strip() for cell in cells[len(header) :]):
            raise EmbedkitError(
                f"{source}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that contains the separator."
            )
        numbers.append(number)
        for name, index in indices.items():
            columns[name].append(cell_text(cells[index]) if index < len(cells) else "")
    return Table(source, tuple(cell_text(cell).strip() for cell in header), columns, numbers)


def _delimited(path: Path, text: str, wanted: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    top = [line for line in text[:100_000].splitlines() if line.strip()][:HEADER_WITHIN] or [""]

    def score(guess: tuple[str, str]) -> tuple[int, int]:
        return _header_score(
            next(csv.reader([guess[0]], delimiter=guess[1], skipinitialspace=True), []), wanted
        )

    header, separator = max(((line, character) for line in top for character in SEPARATORS), key=score)
    quoted = _quoted(path, text, separator, spaced=f"{separator} " in header)
    if separator != "\t" or '"' not in text:
        return quoted
    # Many TSV files never quote. If each line is one whole row, a quote that spans lines is just text.
    lines = [
        (number, line.rstrip("\r").split("\t"))
        for number, line in enumerate(text.split("\n"), 1)
        if "\t" in line
    ]
    try:
        records = list(quoted)
    except EmbedkitError:
        if any(len(cells) != header.count("\t") + 1 for _, cells in lines):
            raise
        return lines
    whole = all(len(cells) == header.count("\t") + 1 for _, cells in lines)
    return lines if whole and sum(len(cells) > 1 for _, cells in records) < len(lines) else records


def _quoted(path: Path, text: str, separator: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        hint = (
            f"A cell holds at most {LONGEST_CELL:,} characters; shorten it, or close its quote."
            if "limit" in str(error)
            else 'Close the quote, and write a quote inside a quoted cell twice ("").'
        )
        raise EmbedkitError(f"{path}, row {number}: the row cannot be read ({error}). {hint}") from None


def _read_json_lines(path: Path, text: str, wanted: Collection[str]) -> Table:
    header: dict[str, None] = {}
    columns: dict[str, list[str]] = {name: [] for name in wanted}
    indices: dict[tuple[str, ...], dict[str, int]] = {}
    numbers = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
            keys, cells = tuple(record.keys()), list(record.values())
        except (ValueError, AttributeError):
            raise EmbedkitError(
                f"{path}, row {number}: not a JSON object. Write one whole object per line."
            ) from None
        if keys not in indices:
            indices[keys] = column_indices(f"{path}, row {number},", keys, wanted)
            header |= dict.fromkeys(keys)
        numbers.append(number)
        for name, column in columns.items():
            column.append(cell_text(cells[indices[keys][name]]) if name in indices[keys] else "")
    if not numbers:
        raise EmbedkitError(f"{path} is empty. It needs a JSON object for each example.")
    found = {name: columns[name] for name in wanted if any(name in present for present in indices.values())}
    return Table(str(path), tuple(header), found, numbers)


def _read_workbook(path: Path, wanted: Collection[str]) -> Table:
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError) as error:
        raise EmbedkitError(
            f"{path} is not a readable workbook ({error}). Save it again, or as CSV."
        ) from None

    def score(sheet: Any) -> int:
        return max((_header_score(row, wanted)[0] for row in islice(sheet.values, HEADER_WITHIN)), default=0)

    try:
        best = max(map(score, book.worksheets))
        sheets = [sheet for sheet in book.worksheets if score(sheet) == best]
        if best and len(sheets) > 1:
            titles = some(repr(sheet.title) for sheet in sheets)
            raise EmbedkitError(
                f"{path}: the sheets {titles} each look like the table. Keep it on one sheet."
            )
        return _collect(str(path), enumerate(sheets[0].values, 1), wanted)
    finally:
        book.close()


def guard(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Args:
        cell: Any value. Other cells, including text such as `-1`, are returned unchanged.
    """
    return f"'{cell}" if isinstance(cell, str) and _needs_guard(cell) else cell


def unguard(cell: str) -> str:
    """Remove the apostrophe that `guard` added, if any.

    Args:
        cell: Text that was read back from a table.
    """
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def write_csv(
    path: str | Path, header: Sequence[str], rows: Iterable[Iterable[Any]], encoding: str = "utf-8"
) -> None:
    """Write a CSV file atomically, with `guard` applied to every cell.

    Args:
        path: The destination, which changes only once all rows are written.
        header: The column names.
        rows: The cells of each row. They are streamed, so this may be a generator.
        encoding: The file's text encoding.
    """
    with atomic_write(Path(path)) as temporary, temporary.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(map(guard, row) for row in chain([header], rows))
