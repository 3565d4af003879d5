"""CivilComments, from WILDS: one wide CSV, of which Arrow keeps only the columns in use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.benchmarks import CIVILCOMMENTS_TABLE, IDENTITIES
from embedkit.errors import EmbedkitError
from embedkit.store.benchmarks.layout import OFFICIAL_FILE, Copy
from embedkit.store.table import Table

PLACES = ("civilcomments_v1.0",)
TEXT, SPLIT, LABEL = "comment_text", "split", "toxicity"
THRESHOLD = 0.5  # the share of raters, inclusive


def read(copy: Copy) -> tuple[Table, Path]:
    path = copy.require([CIVILCOMMENTS_TABLE], PLACES)
    shares = list(dict.fromkeys([LABEL, *IDENTITIES, *copy.extra]))
    texts, frame = _read_columns(path, shares, copy.encoding)
    source = Table(str(path), tuple(frame.column_names), {}, range(2, len(frame) + 2))
    values = {name: frame[name].to_numpy() for name in shares}
    if len(blank := np.flatnonzero(np.isnan(values[LABEL]))):
        raise EmbedkitError(f"{source.where(blank[0])}: {LABEL} is empty. {OFFICIAL_FILE}")
    flags = {name: column >= THRESHOLD for name, column in values.items()}
    any_identity = np.any([flags[name] for name in IDENTITIES], axis=0)
    columns = {name: _named(flags[name], ("no", "yes")) for name in copy.extra}
    for name, names in copy.benchmark.attributes.items():
        # An identity's own attribute has one value: a comment that does not mention it is in no group of it.
        columns[name] = _named(flags[name], ("", *names)) if name in flags else _named(any_identity, names)
    splits = frame[SPLIT].combine_chunks().dictionary_encode()
    columns |= {
        "text": texts,
        "label": _named(flags[LABEL], copy.benchmark.classes),
        "split": _named(splits.indices.to_numpy(), splits.dictionary.to_pylist()),
    }
    return Table(source.source, source.header, columns, source.row_numbers), path.parent


def _named(codes: np.ndarray, names: Sequence[str]) -> list[str]:
    return np.array(names, object)[codes.astype(int)].tolist()


def _read_columns(path: Path, shares: Sequence[str], encoding: str) -> tuple[list[str], Any]:
    """The texts, and an Arrow table of the rest. Going by batch, the texts are never in memory twice."""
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
                name, OFFICIAL_FILE if name in (TEXT, SPLIT, LABEL, *IDENTITIES) else "Correct --attribute."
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
