"""Known facts about rows that may explain a failure: values of the manifest's columns, and words of texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np

from embedkit.core.rows import Categorical
from embedkit.discovery.shortcuts import FEWEST_ROWS

MOST_NUMBERS, BINS = 12, 5  # a column with more different numbers is cut at its quantiles
MOST_WORDS, LONGEST_TEXT = 20_000, 2000  # the second in characters
WORD = r"\w+(?:['’]\w+)?"


@dataclass(frozen=True)
class Flag:
    """A fact that some rows have.

    Attributes:
        name: It in words, such as "site=north", or for a word the name of the column of texts.
        word: The word or phrase that a text contains. None for the value of a column.
    """

    name: str
    word: str | None = None


@dataclass(frozen=True, eq=False)
class Flags:
    """Which rows have which facts.

    Attributes:
        flags: The facts.
        matrix: A sparse array of zeros and ones, as all rows of the data set × facts.
    """

    flags: Sequence[Flag]
    matrix: Any

    @classmethod
    def of(
        cls,
        size: int,
        rows: np.ndarray,
        columns: Mapping[str, Sequence[str]],
        texts: Mapping[str, Sequence[str]],
    ) -> "Flags":
        """Collect the values and words that enough of some rows have.

        Args:
            size: The number of rows in the data set.
            rows: The row numbers that `columns` and `texts` describe.
            columns: The cells of each column, by its name.
            texts: The same for the columns that hold texts.
        """
        from scipy.sparse import csr_array, hstack

        flags: list[Flag] = []
        parts = [csr_array((len(rows), 0))]
        for name, cells in columns.items():
            column = _categories(cells)
            counts = np.bincount(column.codes[column.known], minlength=len(column.names))
            places = np.flatnonzero(column.known)
            ones = csr_array((np.ones(len(places)), (places, column.codes[places])), (len(rows), len(counts)))
            parts.append(ones[:, common := np.flatnonzero(counts >= FEWEST_ROWS)])
            flags += [Flag(f"{name}={column.names[code]}") for code in common]
        for name, cells in texts.items():
            words, ones = _words(cells)
            parts.append(csr_array(ones))
            flags += [Flag(name, word) for word in words]
        placing = csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (size, len(rows)))
        return cls(flags, csr_array(placing @ hstack(parts, "csr")))

    def having(self, index: int) -> np.ndarray:
        """A mask over all rows, of those that have one fact.

        Args:
            index: Its position in `flags`.
        """
        return self.matrix[:, [index]].toarray().ravel() > 0


def _categories(cells: Sequence[str]) -> Categorical:
    """Values that differ only in letter case or Unicode form are merged, and many different numbers are binned."""
    keys = {
        cell: normalize("NFKC", cell).strip().removesuffix(".").casefold() for cell in dict.fromkeys(cells)
    }
    spellings = {key: cell.strip() for cell, key in reversed(keys.items())}
    column = Categorical.of([spellings[keys[cell]] for cell in cells])
    numbers = np.array([*map(_number, column.names), np.nan])[column.codes]
    finite = np.isfinite(numbers)
    if len(column.names) <= MOST_NUMBERS or 2 * finite.sum() < column.known.sum():
        return column
    edges = np.unique(np.quantile(numbers[finite], np.linspace(0, 1, BINS + 1)[1:-1], method="lower"))
    bins = np.searchsorted(edges, numbers)
    spans = {
        b: f"{numbers[own].min():g} to {numbers[own].max():g}"
        for b in set(bins[finite])
        for own in [finite & (bins == b)]
    }
    return Categorical.of([spans[b] if known else "" for b, known in zip(bins, finite, strict=True)])


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan


def _words(texts: Sequence[str]) -> tuple[list[str], Any]:
    """The common words and pairs of words, and a sparse array of which text has which."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(
        token_pattern=WORD, ngram_range=(1, 2), binary=True, min_df=FEWEST_ROWS, max_features=MOST_WORDS
    )
    try:
        ones = counter.fit_transform(text[:LONGEST_TEXT] for text in texts)
    except ValueError:  # no word is common enough
        return [], np.zeros((len(texts), 0))
    return counter.get_feature_names_out().tolist(), ones
