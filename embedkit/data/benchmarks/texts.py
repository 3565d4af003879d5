"""CivilComments, from WILDS' table, and MultiNLI, from its authors' text and group_DRO's split.

group_DRO's own copy of MultiNLI is pickled token ids. Unpickling can run code, so those files are never opened.
"""

import json
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.benchmarks import CIVILCOMMENTS_TABLE, IDENTITIES, MULTINLI_TEXTS
from embedkit.data.benchmarks.layout import OFFICIAL_FILE, BenchmarkFolder, from_zero, named
from embedkit.data.tables import Table, read_table
from embedkit.errors import EmbedkitError

CIVILCOMMENTS_PLACES = ("civilcomments_v1.0",)
TEXT, SPLIT, TOXICITY = "comment_text", "split", "toxicity"
THRESHOLD = 0.5  # the share of raters, inclusive

SPLIT_PLACES = ("data", "multinli_1.0")
TEXT_PLACES = ("multinli_1.0", "data", "glue_data/MNLI/original")
LABEL, NEGATION = "gold_label", "sentence2_has_negation"
NO_AGREEMENT = "-"
PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]+")
NEGATIONS = frozenset({"nobody", "no", "never", "nothing"})


def read_civilcomments(copy: BenchmarkFolder) -> tuple[Table, Path]:
    """Return the table of CivilComments, and the folder that holds it.

    Args:
        copy: A folder with WILDS' table.

    Raises:
        EmbedkitError: If that file is missing or malformed.
    """
    path = copy.require([CIVILCOMMENTS_TABLE], CIVILCOMMENTS_PLACES)
    shares = list(dict.fromkeys([TOXICITY, *IDENTITIES, *copy.extra]))
    texts, frame = _read_columns(path, shares, copy.encoding)
    source = Table(str(path), tuple(frame.column_names), {}, range(2, len(frame) + 2))
    values = {name: frame[name].to_numpy() for name in shares}
    if len(blank := np.flatnonzero(np.isnan(values[TOXICITY]))):
        raise EmbedkitError(f"{source.where(blank[0])}: {TOXICITY} is empty. {OFFICIAL_FILE}")
    flags = {name: column >= THRESHOLD for name, column in values.items()}
    any_identity = np.any([flags[name] for name in IDENTITIES], axis=0)
    columns = {name: _named(flags[name], ("no", "yes")) for name in copy.extra}
    for name, names in copy.benchmark.attributes.items():
        # An identity's own attribute has one value: a comment that does not mention it is in no group of it.
        columns[name] = _named(flags[name], ("", *names)) if name in flags else _named(any_identity, names)
    splits = frame[SPLIT].combine_chunks().dictionary_encode()
    columns |= {
        "text": texts,
        "label": _named(flags[TOXICITY], copy.benchmark.classes),
        "split": _named(splits.indices.to_numpy(), splits.dictionary.to_pylist()),
    }
    return Table(source.source, source.header, columns, source.row_numbers), path.parent


def _named(codes: np.ndarray, names: Sequence[str]) -> list[str]:
    return np.array(names, object)[codes.astype(int)].tolist()


def _read_columns(path: Path, shares: Sequence[str], encoding: str) -> tuple[list[str], Any]:
    """The texts, and an Arrow table of the rest. Reading in batches avoids holding the texts twice."""
    import pyarrow as pa
    from pyarrow import csv

    types = dict.fromkeys(shares, pa.float64()) | dict.fromkeys((TEXT, SPLIT), pa.string())
    texts: list[str] = []
    rest = []
    options = (
        csv.ReadOptions(encoding=encoding, use_threads=False),  # in one thread, errors name their row
        csv.ParseOptions(newlines_in_values=True),
    )
    try:
        header = csv.open_csv(path, *options).schema.names
        top = Table(str(path), tuple(header), {name: [] for name in header}, ())
        for name in types:
            top.require(
                name,
                OFFICIAL_FILE
                if name in (TEXT, SPLIT, TOXICITY, *IDENTITIES)
                else "Correct --attribute or --subject.",
            )
        # Arrow's text columns hold no nulls by default, so a comment that is empty or reads "NA" is kept.
        batches = csv.open_csv(
            path, *options, csv.ConvertOptions(column_types=types, include_columns=list(types))
        )
        for batch in batches:
            texts += batch[TEXT].to_pylist()
            rest.append(batch.drop_columns([TEXT]))
    except (pa.ArrowException, UnicodeError, LookupError) as error:
        reason = str(error).splitlines()[0][:200]
        raise EmbedkitError(f"{path} cannot be read ({reason}). {OFFICIAL_FILE}") from None
    if not texts:
        raise EmbedkitError(f"{path} has no rows. {OFFICIAL_FILE}")
    return texts, pa.Table.from_batches(rest)


def has_negation(sentence: str) -> bool:
    """Return whether a sentence has one of the words in `NEGATIONS`, which is MultiNLI's attribute.

    Args:
        sentence: The second sentence of a pair. Letter case and punctuation are ignored.
    """
    return not NEGATIONS.isdisjoint(PUNCTUATION.sub("", sentence).lower().split(" "))


def read_multinli(copy: BenchmarkFolder) -> tuple[Table, Path]:
    """Return the table of MultiNLI, and the folder that holds its split.

    Args:
        copy: A folder with group_DRO's `metadata_random.csv` and the original .jsonl files.

    Raises:
        EmbedkitError: If a file is missing or malformed, or the files do not match row by row.
    """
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
    """For each pair with a gold label: its file, its line number, and that label followed by its `keys`."""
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
