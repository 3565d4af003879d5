"""Reading a WebDataset shard as a table: the files of a tar archive that share a stem are one row."""

import json
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from embedkit.compression import DAMAGE, open_stream
from embedkit.data.tables import Table, cell_text, column_indices, plain_name
from embedkit.errors import EmbedkitError, some
from embedkit.inputs.embedded import Archive, Embedded
from embedkit.inputs.paths import SUFFIX
from embedkit.progress import log

BLOCK, END = 512, bytes(512)
REGULAR, LINKS = (b"0", b"\0", b"7"), (b"1", b"2")  # kinds of member
PAX_PATH = re.compile(rb"^\d+ path=(.*)$", re.MULTILINE)
JSON = json.JSONDecoder(parse_int=str, parse_float=str)
MOST_EXTENSIONS = 50
ALIASES = {"cls": "label", "txt": "text"}  # the usual extensions, and the columns that they stand for


def read_tar(path: Path, wanted: Collection[str], encoding: str, pictures: str | None) -> Table:
    """Read some columns of a shard. Pictures stay in the file.

    Each extension is a column, and so is each key of a row's .json file.

    Args:
        path: The archive, which may be compressed.
        wanted: As for `read_table`.
        encoding: The encoding of its text files.
        pictures: As for `read_table`.

    Raises:
        EmbedkitError: If the archive is damaged, or is not laid out as WebDataset asks.
    """
    try:
        with open_stream(path) as stream:
            header, rows = _rows(path, stream, set(map(plain_name, wanted)), encoding)
    except EmbedkitError:
        raise
    except (*DAMAGE, ValueError) as error:
        raise EmbedkitError(f"{path} is not a whole tar archive ({error}). Copy or write it again.") from None
    found = {name: name for name in header}
    found |= {alias: name for name, alias in ALIASES.items() if name in header and alias not in header}
    table = Table(str(path), tuple(found), {}, range(1, len(rows) + 1))
    extensions = [name for name in header if any(isinstance(row.get(name), Embedded) for row in rows)]
    for name, own in _picture_columns(rows, extensions, pictures).items():
        table.pictures[name] = [next((row[key] for key in own if key in row), "") for row in rows]
        table.columns[name] = [cell and cell.name for cell in table.pictures[name]]
    for name, at in column_indices(str(path), table.header, wanted).items():
        if (key := found[table.header[at]]) not in extensions:
            table.columns[name] = [row.get(key, "") for row in rows]
    return table


def _picture_columns(
    rows: list[dict[str, Any]], extensions: list[str], named: str | None
) -> dict[str, list[str]]:
    """The extensions of each column of pictures. Formats that never share a row are one column."""
    if named and plain_name(named) in extensions:
        return {named: [plain_name(named)]}
    plain = [name for name in extensions if "." not in name] or extensions
    if plain and all(sum(name in row for name in plain) < 2 for row in rows):
        return {"image": plain}
    return {name: [name] for name in extensions}


def _rows(
    path: Path, stream: BinaryIO, wanted: set[str], encoding: str
) -> tuple[list[str], list[dict[str, Any]]]:
    """The names of all columns, and each row's pictures and wanted cells."""
    shard, rows = Archive(path.absolute()), dict[str, dict[str, Any]]()
    header, extensions = dict[str, None](), dict[str, None]()
    wanted = wanted | {name for name, alias in ALIASES.items() if alias in wanted}
    is_wanted = cache(lambda name: plain_name(name) in wanted)
    for name, offset, size in _members(path, stream):
        folder, _, file = name.rpartition("/")
        stem, _, extension = file.partition(".")
        if not stem or not extension:
            continue
        row, extension = rows.setdefault(f"{folder}/{stem}", {}), extension.lower()
        extensions[extension] = None
        if extension in row or len(extensions) > MOST_EXTENSIONS:
            raise EmbedkitError(
                f"{path}: {name} is repeated, or has a dot in its stem (the extensions are {some(extensions, 3)}). "
                "Name the files of a row alike, as in 001.jpg and 001.cls, or unpack the archive."
            )
        cells: dict[str, Any] = {extension: ""}
        if SUFFIX.fullmatch("." + extension.rpartition(".")[2]):
            row[extension] = Embedded(shard, name, offset, size)
        elif extension == "json" or is_wanted(extension):
            cells = _cells(f"{path}: {name}", extension, stream.read(size), encoding)
            row |= {key: cell_text(cell) for key, cell in cells.items() if is_wanted(key)} | row
        header |= dict.fromkeys(cells)
    bare = [
        stem for stem, row in rows.items() if not any(isinstance(cell, Embedded) for cell in row.values())
    ]
    if len(bare) < len(rows) / 2 and bare:
        log.warning("%s: skipped %s, without a picture.", path, some((stem.lstrip("/") for stem in bare), 3))
        for stem in bare:
            del rows[stem]
    return list(header), list(rows.values())


def _cells(where: str, extension: str, content: bytes, encoding: str) -> dict[str, Any]:
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
        value = JSON.decode(text) if extension == "json" else text
    except (ValueError, LookupError):
        kind = "JSON" if extension == "json" else "text"
        raise EmbedkitError(f"{where} is not {encoding} {kind}. Correct it, or give --encoding.") from None
    return value if isinstance(value, dict) else {extension: value}


def _members(path: Path, stream: BinaryIO) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each regular file, with the stream at its start.

    tarfile takes longer over the headers than a GPU takes over the pictures, and reads a damaged one as the end.
    """
    start, long_name = 0, b""
    while True:
        stream.seek(start)
        if (header := stream.read(BLOCK)) == END:
            return
        # The checksum counts its own field as spaces.
        checksum = b"%o" % (sum(header) - sum(header[148:156]) + 8 * ord(" "))
        if len(header) < BLOCK or header[148:156].strip(b"\0 ").lstrip(b"0") != checksum:
            raise ValueError(f"it breaks off at byte {start:,}")
        kind, size, start = header[156:157], int(header[124:136].strip(b"\0 ") or b"0", 8), start + BLOCK
        if kind == b"L":  # GNU's long name for the next file
            long_name = stream.read(size).rstrip(b"\0")
        elif kind == b"x":  # POSIX's, among other records
            long_name = found[1] if (found := PAX_PATH.search(stream.read(size))) else b""
        else:
            folder = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
            stored = long_name or (folder and folder + b"/") + header[:100].partition(b"\0")[0]
            name = stored.decode(errors="backslashreplace").removeprefix("./")
            if kind in LINKS:
                raise EmbedkitError(
                    f"{path}: {name} is a link. Pack it with tar --dereference --hard-dereference."
                )
            if kind in REGULAR:
                yield name, start, size
            long_name = b""
        start += -(-size // BLOCK) * BLOCK
