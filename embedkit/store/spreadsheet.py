"""CSV files that are safe to open in a spreadsheet: users' text never runs as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from embedkit.store.files import replacing

# Text that already starts with apostrophes gets one more, so that `unguard` can always take one off.
FORMULA = r"(?![+-]\d+(?:\.\d+)?\Z)'*(?:\s*[=+\-@]|[\t\r])"
_needs_guard = re.compile(FORMULA).match


def guard(cell: Any) -> Any:
    """Text that a spreadsheet would run, behind an apostrophe. Other cells, the text `-1` too, are unchanged."""
    return f"'{cell}" if isinstance(cell, str) and _needs_guard(cell) else cell


def unguard(cell: str) -> str:
    """The inverse of `guard`."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def write_csv(
    path: str | Path, header: Sequence[str], rows: Iterable[Iterable[Any]], encoding: str = "utf-8"
) -> None:
    """Write `rows` as they come. `path` changes only once all are there."""
    with replacing(Path(path)) as temporary, temporary.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(map(guard, row) for row in chain([header], rows))
