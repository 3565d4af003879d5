"""MultiNLI: its makers' raw text, joined by position to group_DRO's split, which holds no text.

group_DRO's own copy of the text is pickled token ids. Unpickling can run code, so those files are never opened.
"""

import json
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from embedkit.catalog.benchmarks import MULTINLI_TEXTS
from embedkit.errors import EmbedkitError
from embedkit.store.benchmarks.layout import OFFICIAL_FILE, Copy, from_zero, named
from embedkit.store.table import Table, read_table

SPLIT_PLACES = ("data", "multinli_1.0")
TEXT_PLACES = ("multinli_1.0", "data", "glue_data/MNLI/original")
LABEL, NEGATION = "gold_label", "sentence2_has_negation"
NO_AGREEMENT = "-"
PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]+")
NEGATIONS = frozenset({"nobody", "no", "never", "nothing"})


def has_negation(sentence: str) -> bool:
    return not NEGATIONS.isdisjoint(PUNCTUATION.sub("", sentence).lower().split(" "))


def read(copy: Copy) -> tuple[Table, Path]:
    path = copy.require(["metadata_random.csv"], SPLIT_PLACES)
    texts = [copy.require([name], TEXT_PLACES) for name in MULTINLI_TEXTS]
    table = read_table(path, [LABEL, NEGATION, "split"], copy.encoding)
    ((attribute, values),) = copy.benchmark.attributes.items()
    labels = named(table, LABEL, from_zero(copy.benchmark.classes))
    negations = named(table, NEGATION, from_zero(values))
    keys = {"text": "sentence1", "text_pair": "sentence2", **{name: name for name in copy.extra}}
    columns: dict[str, list[str]] = {name: [] for name in keys}
    shared: dict[str, str] = {}  # most premises occur three times
    for row, (file, number, (label, *cells)) in enumerate(_labelled_pairs(texts, list(keys.values()))):
        found = label, values[has_negation(cells[1])]
        if row < len(labels) and found != (labels[row], negations[row]):
            raise EmbedkitError(
                f"{table.where(row)} says {labels[row]} with {attribute}={negations[row]}, but its sentence pair "
                f"({file}, row {number}) is {found[0]} with {attribute}={found[1]}. The files are joined by "
                "position, so use them as they are distributed, with no row moved or removed."
            )
        cells[0] = shared.setdefault(cells[0], cells[0])
        for column, cell in zip(columns.values(), cells, strict=True):
            column.append(cell)
    if len(columns["text"]) != len(labels):
        raise EmbedkitError(
            f"{path} has {len(labels):,} rows, but the .jsonl files in {texts[0].parent} hold "
            f"{len(columns['text']):,} labelled sentence pairs. One of them is cut short; fetch it again."
        )
    columns |= {"label": labels, attribute: negations, "split": table.require("split", OFFICIAL_FILE)}
    return replace(table, columns=columns), path.parent


def _labelled_pairs(files: Sequence[Path], keys: Sequence[str]) -> Iterator[tuple[Path, int, list[str]]]:
    """Where each pair with a gold label stands, then that label and its `keys`."""
    keys = [LABEL, *keys]
    for file in files:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    record = json.loads(line)
                    cells = [str(record[key]) for key in keys]
                except KeyError as error:
                    raise EmbedkitError(
                        f"{file}, row {number} has no field {error}; its fields are {', '.join(record)}."
                    ) from None
                except (ValueError, TypeError):
                    raise EmbedkitError(f"{file}, row {number}: not a JSON object. {OFFICIAL_FILE}") from None
                if cells[0] != NO_AGREEMENT:
                    yield file, number, cells
