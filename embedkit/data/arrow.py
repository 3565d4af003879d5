"""Reading Parquet and Arrow files and tables in memory, with Hugging Face's class names and embedded pictures."""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedkit.data.tables import Table, cell_text, column_indices, plain_name
from embedkit.errors import EmbedkitError

if TYPE_CHECKING:
    from embedkit.inputs.embedded import Cursor, Picture

PICTURE_NAMES = (
    "image",
    "img",
    "image_bytes",
    "picture",
    "jpg",
    "jpeg",
    "png",
    "webp",
)  # of a column of bytes
ROWS_PER_READ, BUFFER_BYTES = 32, 1 << 20

Features = Mapping[str, Any]  # each column's type, as the `datasets` library writes it
PictureColumn = tuple[list[str], list["Picture"]]  # the names, which may be empty, and the pictures


def read_parquet(path: Path, wanted: Collection[str], pictures: str | None) -> Table:
    """Read some columns of a Parquet file. Embedded pictures stay in the file.

    Args:
        path: The file.
        wanted: As for `read_table`.
        pictures: As for `read_table`.

    Raises:
        EmbedkitError: If the file is damaged.
    """
    try:
        with pq.ParquetFile(path) as file:
            return _table(
                str(path),
                file.schema_arrow,
                file.metadata.num_rows,
                lambda name: file.read([name])[0],
                lambda field: _parquet_pictures(path.absolute(), file, field),
                wanted,
                pictures,
            )
    except EmbedkitError:
        raise
    except (ValueError, OSError) as error:
        raise EmbedkitError(f"{path} is not a readable Parquet file ({error}). Write it again.") from None


def read_arrow(path: Path, wanted: Collection[str], pictures: str | None) -> Table:
    """Read some columns of an Arrow file, such as `save_to_disk` writes, by mapping it into memory.

    Args:
        path: The file.
        wanted: As for `read_table`.
        pictures: As for `read_table`.

    Raises:
        EmbedkitError: If the file is damaged.
    """
    try:
        mapped = pa.memory_map(str(path))
        table = (pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(
            mapped
        ).read_all()
    except (ValueError, OSError) as error:
        raise EmbedkitError(f"{path} is not a readable Arrow file ({error}). Write it again.") from None
    return read_frame(table, str(path), wanted, pictures)


def read_frame(frame: Any, source: str, wanted: Collection[str], pictures: str | None) -> Table:
    """Read some columns of a table in memory.

    Args:
        frame: A pandas or Arrow table, or a `datasets.Dataset`.
        source: Its name in messages.
        wanted: As for `read_table`.
        pictures: As for `read_table`.

    Raises:
        EmbedkitError: If it is not a table.
    """
    if hasattr(frame, "iloc"):
        table = _from_pandas(frame, source, wanted)
    elif hasattr(frame, "with_format"):
        if not hasattr(frame, "num_rows"):
            raise EmbedkitError(
                "A streamed dataset cannot be read twice. Download its shards, and give their folder."
            )
        about = json.dumps({"info": {"features": frame.features.to_dict()}})
        table = frame.with_format("arrow")[:].replace_schema_metadata({"huggingface": about})
    else:
        try:
            table = pa.table(frame)
        except (TypeError, ValueError) as error:
            raise EmbedkitError(f"Cannot read a {type(frame).__name__} as a table: {error}") from None
    return _table(
        source,
        table.schema,
        len(frame) if hasattr(frame, "iloc") else len(table),
        table.column,
        lambda field: _held_pictures(source, table[field.name]),
        wanted,
        pictures,
    )


def _from_pandas(frame: Any, source: str, wanted: Collection[str]) -> Any:
    """Wanted columns become text, as they may mix types. The others keep only their names, unless they hold bytes."""
    read, arrays = column_indices(source, list(frame.columns), wanted).values(), []
    for at in range(frame.shape[1]):
        column = frame.iloc[:, at]
        first = column.iloc[0] if len(column) else None
        if isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first):
            arrays.append(pa.array(column))
        elif at in read:
            cells = column.astype(object).where(column.notna(), None).tolist()
            arrays.append(pa.array(map(cell_text, cells), pa.large_string()))
        else:
            arrays.append(pa.nulls(len(frame)))
    return pa.table(arrays, list(map(str, frame.columns)))


def _table(
    source: str,
    schema: Any,
    size: int,
    column: Callable[[str], Any],
    picture_column: Callable[[Any], PictureColumn],
    wanted: Collection[str],
    named: str | None,
) -> Table:
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    table = Table(source, tuple(schema.names), {}, range(1, size + 1))
    for field in schema:
        if _holds_pictures(field, features, named):
            name = named if named and plain_name(named) == plain_name(field.name) else field.name
            table.columns[name], table.pictures[name] = picture_column(field)
    for name, at in column_indices(source, schema.names, wanted).items():
        if _holds_pictures(field := schema.field(at), features, named):
            continue
        cells, feature = column(field.name).to_pylist(), features.get(field.name)
        if isinstance(feature, dict) and "names" in feature and pa.types.is_integer(field.type):
            table.orders[name] = tuple(map(str, feature["names"]))
            cells = _class_names(table, name, cells)
        table.columns[name] = list(map(cell_text, cells))
    return table


def _class_names(table: Table, name: str, codes: list[int | None]) -> list[str]:
    names = dict[int | None, str](enumerate(table.orders[name])) | {None: "", -1: ""}
    if (row := next((row for row, code in enumerate(codes) if code not in names), None)) is not None:
        raise EmbedkitError(
            f"{table.where(row)}: {name} is {codes[row]}, but the file names {len(names) - 2:,} classes. "
            "Correct it, or write -1 for no label."
        )
    return [names[code] for code in codes]


def _is_bytes(kind: Any) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _parts(kind: Any) -> list[str]:
    return [part.name for part in kind] if pa.types.is_struct(kind) else []


def _holds_pictures(field: Any, features: Features, named: str | None) -> bool:
    if _is_bytes(field.type):
        return plain_name(field.name) in (*PICTURE_NAMES, plain_name(named))
    # Sound and video have the same two parts.
    return "bytes" in _parts(field.type) and features.get(field.name, {}).get("_type", "Image") == "Image"


def _part(array: Any, name: str) -> Any:
    """One part of a column of structs, null where the struct is."""
    return array.flatten()[_parts(array.type).index(name)]


def _bytes_of(array: Any) -> Any:
    return _part(array, "bytes") if _parts(array.type) else array


def _names(array: Any) -> list[str]:
    named = "path" in _parts(array.type)
    return list(map(cell_text, _part(array, "path").to_pylist())) if named else [""] * len(array)


def _held_pictures(source: str, array: Any) -> PictureColumn:
    from embedkit.inputs.embedded import Held

    names = _names(array)
    return names, [
        Held(f"{source}:{name or row}", cell.as_buffer()) if cell.is_valid else name
        for row, (name, cell) in enumerate(zip(names, _bytes_of(array), strict=True), 1)
    ]


def _parquet_pictures(path: Path, file: Any, field: Any) -> PictureColumn:
    """A row without bytes gives the path of a file instead."""
    from embedkit.inputs.embedded import Embedded

    size, parts = file.metadata.num_rows, _parts(field.type)
    shard = ParquetShard(path, f"{field.name}.bytes" if parts else field.name)
    names = _names(file.read([f"{field.name}.path"])[0]) if "path" in parts else [""] * size
    at = [column.path for column in file.schema].index(shard.column)
    present: list[bool] = []
    for group in range(file.num_row_groups):
        about = file.metadata.row_group(group)
        counts = about.column(at).statistics
        if counts is not None and counts.has_null_count and counts.null_count in (0, about.num_rows):
            present += [not counts.null_count] * about.num_rows
        else:
            with _streamed(path) as stream:
                present += [
                    cell.is_valid for cells in _batches(stream, shard.column, group) for cell in cells
                ]
    return names, [
        Embedded(shard, name or str(row + 1), row) if there else name
        for row, (name, there) in enumerate(zip(names, present, strict=True))
    ]


def _streamed(path: Path) -> Any:
    """With these settings a page at a time is in memory, however large the row groups are."""
    return pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)


def _batches(file: Any, column: str, group: int) -> Iterator[Any]:
    return (
        _bytes_of(batch[0])
        for batch in file.iter_batches(ROWS_PER_READ, [group], [column], use_threads=False)
    )


@dataclass(frozen=True)
class ParquetShard:
    """A column of pictures in a Parquet file. A picture's place is its row.

    Attributes:
        path: The file.
        column: The dotted name of the column of bytes.
    """

    path: Path
    column: str

    @property
    def seekable(self) -> bool:
        """False, because a row is reached only through those before it in its row group."""
        return False

    def open(self) -> "Cursor":
        """Open the file."""
        return _ParquetCursor(self)


class _ParquetCursor:
    def __init__(self, shard: ParquetShard) -> None:
        self.file, self.column = _streamed(shard.path), shard.column
        sizes = (self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups))
        self.starts = [0, *accumulate(sizes)]
        self.group, self.first = -1, 0
        self.cells: Any = ()  # of the rows from `first` on

    def read(self, place: int, size: int) -> bytes:
        if place >= self.starts[-1]:
            raise ValueError("the file has lost rows since it was listed")
        group = bisect_right(self.starts, place) - 1
        if group != self.group or place < self.first:
            self.batches = _batches(self.file, self.column, group)
            self.group, self.first, self.cells = group, self.starts[group], ()
        while place >= self.first + len(self.cells):
            self.first, self.cells = self.first + len(self.cells), next(self.batches)
        return self.cells[place - self.first].as_py() or b""

    def close(self) -> None:
        self.file.close()
