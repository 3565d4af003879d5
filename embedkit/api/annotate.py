"""`annotate`: ask for the few labels that help most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.methods import current_method
from embedkit.core.splits import Partition
from embedkit.core.task import Features, NotApplicable, Task, make_task, partition_of
from embedkit.data.manifest import Data
from embedkit.data.tables import write_csv
from embedkit.errors import EmbedkitError, require_positive, some
from embedkit.files import write_text
from embedkit.inputs.base import Example
from embedkit.methods.selective import most_useful_first
from embedkit.progress import log
from embedkit.report.pages import labelling_page, require_own_page
from embedkit.store.answers import COLUMNS, read_answers, require_no_answers, row_keys
from embedkit.store.cache import Cache, open_cache
from embedkit.store.sources import find_examples, find_manifest

LONGEST_CELL = 30_000  # characters; Excel spills a longer text into the next row


@dataclass(frozen=True)
class Questions:
    """The rows that `annotate` asks to have labelled, and the files that it wrote.

    Attributes:
        ids: The rows' ids, the most useful first.
        table: The CSV file to fill in.
        page: The labelling page. None where there are no inputs to show.
        picked_by: What the model's predictions were compared with to rank the rows, in words.
    """

    ids: tuple[str, ...]
    table: Path
    page: Path | None
    picked_by: str


def annotate(
    cache: str | Path | Cache,
    n: int = 100,
    output: str | Path = "todo.csv",
    *,
    labels: Any = (),
    encoding: str = "utf-8",
    data: str | Path | Data | None = None,
    ids_only: bool = False,
    seed: int = 1,
) -> Questions:
    """Ask for the few labels that help most, in a CSV file and an offline page.

    Args:
        cache: A cache whose val split has rows without a class.
        n: How many rows to ask about.
        output: The CSV file. The page is written beside it.
        labels: Answers to an earlier `annotate`. The rows that they list are not asked again.
        encoding: The text encoding of those answers.
        data: The cache's manifest or folder, if it has moved.
        ids_only: Write no inputs and no page.
        seed: The seed of the dropout.

    Returns:
        The ids that were asked about, and the files.

    Raises:
        EmbedkitError: If no unlabelled row is left, the inputs have changed, or `output` holds answers.
    """
    require_positive("-n", n)
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    if Path(output).suffix.lower() not in (".csv", ".html"):
        raise EmbedkitError(f"-o must name a CSV file, such as todo.csv, not {str(output)!r}.")
    table, page = Path(output).with_suffix(".csv"), Path(output).with_suffix(".html")
    require_no_answers(table)
    require_own_page(page)
    partition = partition_of(cache.features, seed)
    candidates = _candidates(cache, partition, read_answers(cache, labels, encoding).listed, n)
    ranked, source = most_useful_first(_with_current_head(cache.features, partition, seed), candidates)
    rows = ranked[:n]
    ids, examples = cache.about.rows.ids[rows], None if ids_only else _examples(cache, rows, data)
    header, lines = _csv_contents(row_keys(cache, rows), examples or [Example(name) for name in ids])
    html = examples and labelling_page(examples, cache.about.rows.classes, header, lines, table.name)
    write_csv(table, header, lines, "utf-8-sig")  # the byte order mark tells Excel to read, and save, UTF-8
    if html:
        write_text(page, html)
    return Questions(tuple(ids), table, page if html else None, source)


def _candidates(cache: Cache, partition: Partition, asked: np.ndarray, n: int) -> np.ndarray:
    rows = np.setdiff1d(partition.pool[~cache.about.rows.labels.known[partition.pool]], asked)
    if not len(rows):
        raise EmbedkitError(
            f"{cache.path} has no unlabelled row {'left ' if len(asked) else ''}in its pool. Add rows with the "
            "split val and an empty label to the manifest, and repeat `extract`; only the new rows are computed."
        )
    if len(rows) < n:
        log.warning("There are only %s unlabelled rows to ask about.", f"{len(rows):,}")
    return rows


def _with_current_head(features: Features, partition: Partition, seed: int) -> Task:
    task = make_task(method := current_method(features), features, partition, seed)
    try:
        return replace(task, head=method.run(task).head)
    except NotApplicable as error:
        raise EmbedkitError(f"Picking rows needs a head, and there is none, since {error}") from None


def _examples(cache: Cache, rows: np.ndarray, data: str | Path | Data | None) -> list[Example] | None:
    try:
        manifest = find_manifest(cache, data)
    except EmbedkitError as error:
        raise EmbedkitError(f"{error} With --ids-only, the data is not needed.") from None
    if manifest is None:
        log.warning("The cache's data names no pictures or texts, so there is no page. --data can name them.")
        return None
    found = find_examples(cache, manifest, rows)
    if lost := [repr(cache.about.rows.ids[row]) for row in rows if row not in found]:
        raise EmbedkitError(
            f"In {manifest.source}, the inputs {some(lost)} are gone or have changed since {cache.path} was made. "
            "Name the original data with --data, or repeat `extract`."
        )
    return list(found.values())


def _csv_contents(keys: Sequence[str], examples: Sequence[Example]) -> tuple[list[str], list[list[str]]]:
    first = examples[0]
    header = [*COLUMNS, *(["path"] if first.path else ["text", "text_pair"][: len(first.texts)])]
    return header, [
        [key, item.id, "", *([item.path] if item.path else (text[:LONGEST_CELL] for text in item.texts))]
        for key, item in zip(keys, examples, strict=True)
    ]
