"""Turning the DATA argument (tables, a folder or a benchmark) into a manifest."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from embedkit.config import DataOptions
from embedkit.data.benchmarks import named_benchmark, read_benchmark
from embedkit.data.columns import LABEL_HINT, manifest_from_table
from embedkit.data.gathering import FOLDER, gather
from embedkit.data.labels import one_hot_columns
from embedkit.data.layouts import matching
from embedkit.data.manifest import SPLIT_CODES, Data, Manifest
from embedkit.data.tables import Table, plain_name
from embedkit.errors import EmbedkitError, shortened, some
from embedkit.progress import log


def as_data(data: Any, options: DataOptions | None = None) -> Data:
    """Return a verb's `data` argument as a `Data`.

    Args:
        data: A `Data`, or anything that can be its `source`.
        options: Options that override the fields of `data`, where they are set.
    """
    data = data if isinstance(data, Data) else Data(data)
    changes = options.only(DataOptions) if options else {}
    return replace(data, **{name: value for name, value in changes.items() if value})


def read_manifest(data: Data, need_labels: bool = True) -> Manifest:
    """Read and check the table of examples.

    Args:
        data: Where the examples are, and how to read them.
        need_labels: Whether the label column must exist.

    Raises:
        EmbedkitError: If the source is missing, or a column or cell is invalid.
    """
    if named := named_benchmark(data.source):
        return read_benchmark(*named, data)
    table, root, read = gather(data)
    if (
        need_labels
        and table.row_numbers
        and not has_labels(data, table.columns)
        and "label" not in data.columns
    ):
        raise EmbedkitError(no_labels_message(data, table))
    return manifest_from_table(table, read, Path(data.root or root).absolute(), need_labels)


def has_labels(data: Data, columns: Collection[str]) -> bool:
    """Return whether the options or the table say where the classes are.

    Args:
        data: The options.
        columns: The names of the table's columns.
    """
    return bool(data.one_hot or data.label_from_name) or plain_name(data.column("label")) in map(
        plain_name, columns
    )


def no_labels_message(data: Data, table: Table) -> str:
    """Return the message for a table without a label column, with the options that could give it one.

    Args:
        data: Where the examples are.
        table: Gives the source's name and header.
    """
    hint = LABEL_HINT
    if names := one_hot_columns(unused_columns(data)):
        hint += f" Or give --one-hot {shortened(','.join(names))}."
    else:
        with _quiet():
            folders = gather(replace(data, attributes=[FOLDER]))[0].columns.get(FOLDER, ())
        if len(names := sorted(set(folders) - SPLIT_CODES.keys())) > 1:
            hint += f" If the classes are the folders {some(names, 3)}, give --label-column {FOLDER}."
    return table.lacks(repr(data.column("label")), hint)


def exists(source: str) -> bool:
    """Return whether a source's folder, file or files are there.

    Args:
        source: As `describe` records it.
    """
    path = named[1] if (named := named_benchmark(source)) else Path(source)
    return path.exists() or bool(matching(path))


def unused_columns(data: Data) -> dict[str, list[str]]:
    """Return the cells of the manifest's columns that have no role, by name. Only a table can have any.

    Args:
        data: Where the examples are, and which columns have a role.
    """
    if named_benchmark(data.source):
        return {}
    with _quiet():
        table, _, data = gather(data)
        counts = Counter(map(plain_name, [*table.header, *data.wanted, *table.pictures, ""]))
        unused = [name for name in table.header if counts[plain_name(name)] == 1]
        columns = gather(replace(data, attributes=[*data.attributes, *unused]))[0].columns if unused else {}
    return {name: columns[name] for name in unused if name in columns}


@contextmanager
def _quiet() -> Iterator[None]:
    """For data that is read a second time, whose warnings have been given."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def describe(data: Data) -> dict[str, Any]:
    """Return plain values from which `Data(**values)` finds the same examples, from any working folder.

    Args:
        data: What to describe. The source of a table in memory becomes None.
    """
    values = {item.name: getattr(data, item.name) for item in fields(data)}
    return values | {
        "source": _absolute(data.source),
        "attributes": list(data.attributes),
        "one_hot": list(data.one_hot),
        "columns": dict(data.columns),
        "root": str(Path(data.root).absolute()) if data.root else None,
    }


def _absolute(source: Any) -> str | None:
    if named := named_benchmark(source):
        return f"{named[0].name}:{named[1].absolute()}"
    return str(Path(source).expanduser().absolute()) if isinstance(source, str | Path) else None
