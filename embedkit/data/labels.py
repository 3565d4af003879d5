"""Each row's class as text: from its column, one-hot columns or a file's name, and renamed as the user asks."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from embedkit.data.manifest import SPLIT_CODES, Data
from embedkit.data.tables import Table, likeness_key, tidy
from embedkit.errors import EmbedkitError, some, unknown
from embedkit.progress import log

OTHERS = "*"  # the key of `map_labels` for every label that no other key names
HOT = {"true": True, "yes": True, "false": False, "no": False, "": False}
# A list as Python, JSON or NumPy prints it. An interval such as [0, 10) is none.
LIST = re.compile(r"""\[\s*(['"].*['"]|[-\d\s,.]*|.*,.*)\s*\]|[({]\s*['"].*['"],?\s*[)}]""", re.DOTALL)
JOINERS = re.compile(r"[|;,]")


def label_cells(
    table: Table, data: Data, names: Sequence[str] | None
) -> tuple[list[str], Sequence[str]] | None:
    """Return each row's class, and the classes in the source's own order if it has one.

    Args:
        table: The columns that `data.wanted` names.
        data: Says where the classes are.
        names: The name of each row's file, if the inputs have any.

    Returns:
        None if the table has no labels.

    Raises:
        EmbedkitError: If a row has several classes, or an option does not fit the table.
    """
    order: Sequence[str] = ()
    if data.one_hot:
        cells, order = _from_one_hot(table, data.one_hot), data.one_hot
    elif data.label_from_name:
        cells = _from_names(table, data, names)
    elif (name := data.column("label")) in table.columns:
        cells, order = table.columns[name], table.orders.get(name, ())
    else:
        return None
    if data.map_labels:
        cells, order = _mapped(table, cells, data.map_labels), ()
    if not order:
        _refuse_lists(table, cells)
    return cells, order


def one_hot_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the columns of zeros and ones, if there are several and no row has two ones.

    Args:
        columns: Cells by column name.
    """
    marks = {name: marks for name, cells in columns.items() if None not in (marks := _marks(cells))}
    most = max(map(sum, zip(*marks.values(), strict=True)), default=0)  # type: ignore[arg-type]
    return list(marks) if len(marks) > 1 and most == 1 else []


def _marks(cells: Sequence[str]) -> list[bool | None]:
    known = {cell: _mark(likeness_key(cell)) for cell in set(cells)}
    return [known[cell] for cell in cells]


def _mark(key: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(key))
    except ValueError:
        return HOT.get(key)


def _from_one_hot(table: Table, names: Sequence[str]) -> list[str]:
    labels = [""] * len(table.row_numbers)
    for name in names:
        cells = table.require(name, "Correct --one-hot.")
        for row, mark in enumerate(_marks(cells)):
            if mark is None:
                raise EmbedkitError(
                    f"{table.where(row)}: {name} is {cells[row]!r}. With --one-hot, write 0 or 1."
                )
            if mark and labels[row]:
                raise EmbedkitError(
                    f"{table.where(row)}: both {labels[row]} and {name} are set, and multi-label data is not "
                    f"supported. Take one class at a time, as in --label-column {name}."
                )
            labels[row] = name if mark else labels[row]
    return labels


def _from_names(table: Table, data: Data, names: Sequence[str] | None) -> list[str]:
    if names is None:
        raise EmbedkitError(
            f"{table.source} names no files, so --label-from-name cannot be used. Leave it out."
        )
    pattern, labels = re.compile(data.label_from_name or ""), []
    splits = table.columns.get(data.column("split"))
    for row, name in enumerate(names):
        match = pattern.search(name if "/" in pattern.pattern else name.rpartition("/")[2])
        # A competition's test files are named without their class.
        if not match and not (splits and SPLIT_CODES.get(likeness_key(splits[row])) == SPLIT_CODES["test"]):
            raise EmbedkitError(
                f"{table.where(row)}: the name {name!r} does not match {pattern.pattern}. "
                "Correct --label-from-name, or rename the file."
            )
        labels.append(match[1] or "" if match else "")
    return labels


def _mapped(table: Table, cells: list[str], mapping: Mapping[str, str]) -> list[str]:
    keys = {cell: likeness_key(cell) for cell in dict.fromkeys(cells)}
    present = {key: tidy(cell) for cell, key in keys.items() if key}
    new: dict[str, str] = {}
    for olds, label in mapping.items():
        for old in [olds] if likeness_key(olds) in present else olds.split(","):
            if new.setdefault(likeness_key(old), label) != label:
                raise EmbedkitError(f"--map-label gives {old!r} two classes. Keep one.")
    absent = [key for key in new if key not in present and key not in (OTHERS, "")]
    # New data may lack a class, but a name that is close to an unmapped label is a slip.
    for key in absent:
        if get_close_matches(key, present.keys() - new.keys(), cutoff=0.8) or not present.keys() & new.keys():
            raise unknown(f"label of {table.source} in --map-label:", key, list(present.values()))
    if absent:
        log.warning("%s has no label %s to map.", table.source, some(map(repr, absent)))
    labels = {cell: new.get(key, new.get(OTHERS, cell) if key else "") for cell, key in keys.items()}
    return [labels[cell] for cell in cells]


def _refuse_lists(table: Table, cells: list[str]) -> None:
    distinct = {cell: tidy(cell) for cell in dict.fromkeys(cells)}
    labels = set(distinct.values()) - {""}
    sets: dict[frozenset[str], str] = {}
    for cell, label in distinct.items():
        # "cat|dog" is a list if cat and dog are labels too, or if "dog|cat" is.
        parts = frozenset(map(str.strip, JOINERS.split(label)))
        if LIST.fullmatch(label) or (
            len(parts) > 1 and (parts <= labels or sets.setdefault(parts, label) != label)
        ):
            raise EmbedkitError(
                f"{table.where(cells.index(cell))}: the label {some([repr(label)])} is a list, and multi-label data "
                "is not supported. Give each row one class, or make a yes/no column for one class and name it with "
                "--label-column."
            )
