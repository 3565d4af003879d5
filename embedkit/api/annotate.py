"""`annotate`: ask for the few labels that help most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.api.answered import AnsweredCache, unlabelled_target
from embedkit.api.slice_search import SliceSearch
from embedkit.catalog.methods import current_method
from embedkit.config import NO_TARGET, Goal
from embedkit.core.head import margins_of, stacked_logits
from embedkit.core.method import make_task
from embedkit.core.rows import INFERRED, Rows
from embedkit.core.sampling import stratified_draw, stream
from embedkit.core.splits import Partition
from embedkit.data.manifest import Data
from embedkit.data.tables import likeness_key, plain_name, tidy, write_csv
from embedkit.errors import EmbedkitError, require_choice, require_positive, some
from embedkit.files import write_text
from embedkit.inputs.base import Example
from embedkit.methods.selective import most_useful_first
from embedkit.progress import log
from embedkit.report.labelling import Prompt, labelling_page
from embedkit.report.pages import require_own_page
from embedkit.selection.shift import random_order, random_part
from embedkit.selection.stratified import allocate, strata_of
from embedkit.store.answers import (
    COLUMNS,
    STRATUM_SUFFIX,
    WRITTEN_COLUMNS,
    Answers,
    read_answers,
    require_no_answers,
    row_keys,
    stratum_cell,
)
from embedkit.store.cache import Cache
from embedkit.store.sources import data_of, find_examples, find_manifest

CLASS_ROWS, ATTRIBUTE_ROWS = 100, 40
RANDOM_ROWS = 60  # of the target; fewer seldom show a gain to be reliable
LONGEST_CELL = 30_000  # characters; Excel spills a longer text into the next row


@dataclass(frozen=True)
class Questions:
    """The rows that `annotate` asks to have labelled, and the files that it wrote.

    Attributes:
        ids: The rows' ids, the most useful first.
        table: The CSV file to fill in.
        page: The labelling page. None where there are no inputs to show.
        picked_by: What the model's predictions were compared with to rank the rows, in words. Empty for an attribute.
        at_random: How many of the first rows were drawn from the target at random instead, so that they can judge.
    """

    ids: tuple[str, ...]
    table: Path
    page: Path | None
    picked_by: str
    at_random: int = 0


def annotate(
    cache: str | Path | Cache,
    n: int | None = None,
    output: str | Path = "todo.csv",
    *,
    attribute: str | None = None,
    values: Sequence[str] = (),
    question: str | None = None,
    explain: Mapping[str, str] | None = None,
    target: str = "auto",
    labels: Any = (),
    encoding: str = "utf-8",
    data: str | Path | Data | None = None,
    ids_only: bool = False,
    seed: int = 1,
) -> Questions:
    """Ask for the few labels that help most, in a CSV file and an offline page.

    Args:
        cache: A cache, or its path.
        n: How many rows to ask about. By default 100 for classes, and 40 for an attribute.
        output: The CSV file. The page is written beside it.
        attribute: Ask for this attribute on labelled val rows, instead of for the class of unlabelled ones.
        values: The attribute's possible values. By default those in the cache, or yes and no.
        question: What the page asks about each row. By default, which class or value it has.
        explain: What a class or value means, shown beside it on the page. On the command line, CLASS=TEXT.
        target: The rows that stand for deployment, as in `probe`. Only they are asked about, most of them at random.
        labels: Answers to an earlier `annotate`. The rows that they list are not asked again.
        encoding: The text encoding of those answers.
        data: The cache's manifest or folder, if it has moved.
        ids_only: Write no inputs and no page.
        seed: The seed of the dropout, or of the draw for an attribute.

    Returns:
        The ids that were asked about, and the files.

    Raises:
        EmbedkitError: If no row is left to ask about, the inputs have changed, `output` holds answers,
            or `explain` names an unknown class or value.
    """
    require_positive("-n", n)
    if attribute is None and values:
        raise EmbedkitError("--values goes with --attribute NAME.")
    source = AnsweredCache.open(cache, goal=Goal(target=NO_TARGET if attribute else target), data=data)
    if Path(output).suffix.lower() not in (".csv", ".html"):
        raise EmbedkitError(f"-o must name a CSV file, such as todo.csv, not {str(output)!r}.")
    table, page = Path(output).with_suffix(".csv"), Path(output).with_suffix(".html")
    require_no_answers(table)
    require_own_page(page)
    cache, earlier = source.cache, read_answers(source.cache, labels, encoding)
    known, strata, picked_by, drawn = cache.about.rows, {}, "", np.empty(0, int)
    if attribute is None:
        column, choices, partition = "label", known.classes, source.partition(seed)
        candidates = _candidates(source, partition, earlier.listed, n or CLASS_ROWS)
        task = make_task(current_method(source.features), source.features, partition, seed)
        ranked, picked_by = most_useful_first(replace(task, head=source.current_head()), candidates)
        drawn = _at_random(source, candidates, earlier.listed, n or CLASS_ROWS)
        rows = np.append(drawn, ranked[~np.isin(ranked, drawn)])[: n or CLASS_ROWS]
    else:
        column, choices = _attribute_choices(earlier.rows, attribute, values)
        rows, strata[column + STRATUM_SUFFIX] = _stratified(
            source, earlier, column, n or ATTRIBUTE_ROWS, seed
        )
    prompt = _prompt(column, choices, question, explain or {})
    ids, examples = known.ids[rows], None if ids_only else _examples(cache, rows, data)
    columns = {
        "key": row_keys(cache, rows),
        "id": list(ids),
        column: [""] * len(rows),
        **strata,
        **_inputs(examples),
    }
    header, lines = list(columns), [list(line) for line in zip(*columns.values(), strict=True)]
    html = examples and labelling_page(examples, prompt, header, lines, table.name, _text_names(cache, data))
    write_csv(table, header, lines, "utf-8-sig")  # the byte order mark tells Excel to read, and save, UTF-8
    if html:
        write_text(page, html)
    return Questions(tuple(ids), table, page if html else None, picked_by, len(drawn))


def _attribute_choices(rows: Rows, name: str, values: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The attribute's column, spelt as it already is if it exists, and its possible values."""
    plain = plain_name(name)
    if (
        not plain
        or plain in (*COLUMNS, *WRITTEN_COLUMNS)
        or plain.startswith(INFERRED)
        or plain.endswith(STRATUM_SUFFIX)
    ):
        raise EmbedkitError(f"An attribute cannot be named {name!r}. Choose another --attribute.")
    name = next((own for own in rows.attributes if plain_name(own) == plain), plain)
    existing = rows.attributes[name].names if name in rows.attributes else ()
    choices = tuple(dict.fromkeys([*existing, *map(tidy, values)])) or ("yes", "no")
    if len(set(map(likeness_key, choices))) < max(2, len(choices)):
        raise EmbedkitError(f"--values needs two or more values that differ, not {some(map(repr, choices))}.")
    return name, choices


def _prompt(column: str, choices: Sequence[str], question: str | None, explain: Mapping[str, str]) -> Prompt:
    explanations = {tidy(str(name)): text for name, text in explain.items()}
    for name in explanations:
        require_choice(f"{'class' if column == 'label' else 'value'} for --explain", name, choices)
    return Prompt(column, choices, question, explanations)


def _text_names(cache: Cache, moved: str | Path | Data | None) -> list[str]:
    """What the manifest calls the two texts of a pair."""
    data = data_of(cache, moved)
    return [data.column(role) if data else role for role in ("text", "text_pair")]


def _stratified(
    source: AnsweredCache, earlier: Answers, attribute: str, n: int, seed: int
) -> tuple[np.ndarray, list[str]]:
    """Val rows drawn at random within strata, in a random order, and the cell that records each one's stratum.

    The strata do not depend on any answer, so that the rows of several rounds form one sample.
    """
    search, known, rows = SliceSearch(source), source.features.rows, source.validation().rows
    rows = rows[~known.attributes[attribute].known[rows]] if attribute in known.attributes else rows
    asked = np.isin(rows, [row for own in earlier.samples if own.attribute == attribute for row in own.rows])
    if asked.all():
        raise EmbedkitError(
            f"Every labelled val row of {source.cache.path} has {attribute}, or has been asked about."
        )
    labels, logits = (
        known.labels.codes[rows],
        stacked_logits([source.current_head()], source.features.values, rows),
    )
    suspected = np.isin(rows, [row for found in search.slices for row in found.part.rows])
    strata, rng = (
        strata_of(labels, suspected, margins_of(logits[0], labels)),
        stream(seed, "attribute", attribute),
    )
    left = np.flatnonzero(~asked)
    drawn = rng.permutation(left[stratified_draw(strata[left], allocate(strata[left], n), rng)])
    return rows[drawn], list(map(stratum_cell, strata[drawn], np.bincount(strata)[strata[drawn]]))


def _at_random(source: AnsweredCache, candidates: np.ndarray, asked: np.ndarray, n: int) -> np.ndarray:
    """The next of the target's rows in their random order: enough to judge by, and at least half of the round."""
    pool = unlabelled_target(source.features.rows)
    ids = source.features.rows.ids[pool]
    order, earlier = pool[random_order(ids)], len(random_part(ids, np.isin(pool, asked)))
    return order[np.isin(order, candidates)][: min(n, max(RANDOM_ROWS - earlier, n // 2))]


def _candidates(source: AnsweredCache, partition: Partition, asked: np.ndarray, n: int) -> np.ndarray:
    cache, target = source.cache, source.features.rows.target
    rows = np.setdiff1d(partition.pool[~cache.about.rows.labels.known[partition.pool]], asked)
    rows = rows if target is None else rows[target[rows]]
    if not len(rows):
        raise EmbedkitError(
            f"{cache.path} has no unlabelled row {'left ' if len(asked) else ''}in its pool. Add rows with the "
            "split val and an empty label to the manifest, and repeat `extract`; only the new rows are computed."
        )
    if len(rows) < n:
        log.warning("There are only %s unlabelled rows to ask about.", f"{len(rows):,}")
    return rows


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


def _inputs(examples: Sequence[Example] | None) -> dict[str, list[str]]:
    """The columns that show each row's input."""
    if not examples or examples[0].picture:
        return {"path": [str(item.picture) for item in examples]} if examples else {}
    parts = enumerate(["text", "text_pair"][: len(examples[0].texts)])
    return {name: [item.texts[part][:LONGEST_CELL] for item in examples] for part, name in parts}
