"""Joining several tables into one, with each file's name as a split or as a column."""

from collections.abc import Mapping
from dataclasses import replace

from embedkit.data.layouts import split_in, subsets
from embedkit.data.manifest import SPLIT_CODES, Data
from embedkit.data.tables import RowOfFile, Table, plain_name, tidy
from embedkit.errors import some
from embedkit.progress import log

FILE = "file"  # the column that holds the name of each row's table


def joined(source: str, tables: Mapping[str, Table], data: Data) -> Table:
    """Return the rows of all tables, in order.

    Args:
        source: The name of the whole in messages.
        tables: Tables by their path within the folder, or by the name of their split.
        data: Says which columns have a role.

    Raises:
        EmbedkitError: If a table lacks the inputs or a split that the others have.
    """
    if 0 < len(empty := [name for name, table in tables.items() if not table.row_numbers]) < len(tables):
        log.warning("%s: there are no rows in %s.", source, some(empty, 3))
    tables = _with_names({name: table for name, table in tables.items() if table.row_numbers} or tables, data)
    parts = list(tables.values())
    if len(parts) == 1:
        return parts[0]
    numbers = [RowOfFile(name, number) for name, table in tables.items() for number in table.row_numbers]
    whole = Table(source, tuple(dict.fromkeys(name for table in parts for name in table.header)), {}, numbers)
    for name in dict.fromkeys(name for table in parts for name in table.columns):
        _check_gaps(tables, name, data)
        cells = [table.columns.get(name) or [""] * len(table.row_numbers) for table in parts]
        if name == data.column("id"):
            cells = _distinct_ids(tables, cells)
        whole.columns[name] = [cell for own in cells for cell in own]
        if any(name in table.pictures for table in parts):
            pictures = (table.pictures.get(name, own) for table, own in zip(parts, cells, strict=True))
            whole.pictures[name] = [picture for own in pictures for picture in own]
        if order := [value for table in parts for value in table.orders.get(name, ())]:
            whole.orders[name] = tuple(dict.fromkeys(order))
    return whole


def _with_names(tables: Mapping[str, Table], data: Data) -> dict[str, Table]:
    """Add the columns that the files' names give, unless the files have their own."""
    splits, split = list(map(split_in, tables)), data.column("split")
    # Files that are all called train are a data set without a split.
    by_name = (
        len({SPLIT_CODES.get(word.lower()) for word in splits} - {None}) > 1 and "split" not in data.columns
    )
    own = subsets(list(tables))
    telling = len(set(own)) > 1 and own != splits
    asked = [name for name in data.wanted if plain_name(name) == FILE]
    found = {}
    for (name, table), word, subset in zip(tables.items(), splits, own, strict=True):
        added = dict.fromkeys(asked, subset) | (
            {split: word} if by_name and word and split in data.wanted else {}
        )
        header = {plain_name(column): column for column in table.header}
        columns = {column: [cell] * len(table.row_numbers) for column, cell in added.items()} | table.columns
        listed = (FILE,) if telling and FILE not in header else ()
        found[name] = replace(table, header=(*table.header, *listed), columns=columns)
    return found


def _check_gaps(tables: Mapping[str, Table], column: str, data: Data) -> None:
    lacking = [name for name, table in tables.items() if column not in table.columns]
    inputs = ["path"] if "path" in data.columns else ["text"] if "text" in data.columns else ["path", "text"]
    if lacking and column in map(data.column, (*inputs, "split", "id")):
        hint = "The other files have it. Add it, or leave this file out with a pattern such as 'data/*.csv'."
        if column == data.column("split"):
            hint = (
                "The other files have a split. Put train, val or test in this file's name, or add the column."
            )
        tables[lacking[0]].require(column, hint)
    # Test files often come without their labels.
    unexpected = [name for name in lacking if SPLIT_CODES.get(split_in(name).lower()) != SPLIT_CODES["test"]]
    if unexpected and column in (data.column("label"), *data.one_hot, *data.attributes, data.subject):
        log.warning("There is no column %r in %s, so it is empty in those rows.", column, some(unexpected, 3))


def _distinct_ids(tables: Mapping[str, Table], ids: list[list[str]]) -> list[list[str]]:
    """Files often count their rows from the same start. Then each id begins with its file's name."""
    sets = [set(map(tidy, own)) for own in ids]
    if len(set().union(*sets)) == sum(map(len, sets)):
        return ids
    return [
        [tidy(cell) and f"{name}:{tidy(cell)}" for cell in own] for name, own in zip(tables, ids, strict=True)
    ]
