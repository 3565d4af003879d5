"""Numeric attributes as a few ranges, such as ages."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from embedkit.data.tables import Table, likeness_key, plain_name
from embedkit.errors import EmbedkitError
from embedkit.progress import log

MOST_UNBINNED = 10  # distinct numbers
QUANTILES = (0.25, 0.5, 0.75)
NO_NUMBER = {"", "na", "n/a", "nan", "none", "null", "unknown", "?", "-"}
# A comma before three digits may separate thousands, so it is not read.
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(\d\d?|\d{4,}))(e[-+]?\d\d?)?")
CODE_WORDS = {"id", "code", "zip", "site", "hospital", "center", "centre", "location", "camera", "batch"}
BIN = re.compile(r"under (\S+)|(\S+) to under (\S+)|(\S+) and over")


def binned(
    table: Table, name: str, bins: Mapping[str, Sequence[float]]
) -> tuple[list[str], list[str]] | None:
    """Return each row's range and all ranges in order, or None if the column is to stay as it is.

    Args:
        table: The table.
        name: An attribute's column.
        bins: The edges that the user gave, by column. Without any, a measurement is cut at its quartiles.

    Raises:
        EmbedkitError: If edges are given and a cell is not a number.
    """
    cells, edges = (
        table.columns[name],
        {plain_name(own): edges for own, edges in bins.items()}.get(plain_name(name)),
    )
    keys = {cell: likeness_key(cell).replace("−", "-") for cell in dict.fromkeys(cells)}
    numbers = {cell: float(key.replace(",", ".")) for cell, key in keys.items() if NUMBER.fullmatch(key)}
    others = [cell for cell, key in keys.items() if cell not in numbers and key not in NO_NUMBER]
    if edges is None and not others and name not in table.orders and _is_measurement(name, numbers):
        values = [numbers[cell] for cell in cells if cell in numbers]
        edges = _quartiles(np.array(values))
        log.warning(
            "%s: %s was cut into ranges. To change them, give --bins %s=%s, or --bins %s=none.",
            *(table.source, name, name, ",".join(map(_written, edges)), name),
        )
    if not edges:
        return None
    names = _names(edges)
    if wrong := [cell for cell in others if keys[cell] not in names]:
        raise EmbedkitError(
            f"{table.where(cells.index(wrong[0]))}: {name} is {wrong[0]!r}, so it has no range. "
            "Write a number such as 1234.5, or leave the cell empty."
        )
    places = np.searchsorted(edges, list(numbers.values()), side="right")
    ranges = {cell: keys[cell] for cell in others} | {
        cell: names[at] for cell, at in zip(numbers, places, strict=True)
    }
    return [ranges.get(cell, "") for cell in cells], names


def edges_of(values: Sequence[str]) -> list[float]:
    """Return the edges that give an attribute's values again; none if they are not ranges.

    Args:
        values: The attribute's possible values.
    """
    matches = [BIN.fullmatch(value) for value in values]
    edges = {edge for match in matches if match for edge in match.groups() if edge}
    if not all(matches) or not all(map(NUMBER.fullmatch, edges)):
        return []
    found = sorted(float(edge.replace(",", ".")) for edge in edges)
    return found if found and set(values) <= set(_names(found)) else []


def _is_measurement(name: str, numbers: Mapping[str, float]) -> bool:
    """Codes stay as they are: by their column's name, their leading zeros, or because they count from 0 or 1."""
    distinct = sorted(set(numbers.values()))
    return (
        len(distinct) > MOST_UNBINNED
        and not CODE_WORDS & set(plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).split("_"))
        and not any(re.match(r"\s*0\d", cell) for cell in numbers)
        and not any(distinct == list(range(first, first + len(distinct))) for first in (0, 1))
    )


def _quartiles(values: np.ndarray) -> list[float]:
    """Rounded to a hundredth of their spread or finer. If most values are the lowest, the rest is one range."""
    above = values[values > values.min()]
    edges = np.maximum(np.quantile(values, QUANTILES, method="higher"), above.min())
    digits = 2 - int(np.floor(np.log10(edges[-1] - values.min())))
    return sorted({round(edge, max(0, digits)) for edge in edges.tolist()})


def _written(edge: float) -> str:
    return np.format_float_positional(edge, trim="-")


def _names(edges: Sequence[float]) -> list[str]:
    written = list(map(_written, edges))
    between = (f"{low} to under {high}" for low, high in pairwise(written))
    return [f"under {written[0]}", *between, f"{written[-1]} and over"]
