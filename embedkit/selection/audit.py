"""Groups that are shown but decide nothing: attributes that were not fitted on, and pairs of attributes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np

from embedkit.core.groups import groups_of
from embedkit.core.metrics import GroupScore, group_scores
from embedkit.core.rows import MISSING, Categorical, Rows

MOST_PAIRS = 300  # of attributes


def audit(
    rows: Rows, correct: Mapping[str, np.ndarray], fitted_on: Collection[str], fewest: int
) -> dict[str, tuple[GroupScore, ...]]:
    """Score heads on the groups of further attributes, and on the intersections of any two.

    Args:
        rows: The scored rows, with every attribute.
        correct: Whether each row is predicted correctly, by method.
        fitted_on: The attributes whose own groups are scored already.
        fewest: An intersection with fewer rows is left out.

    Returns:
        The groups' scores by method. Empty if there is no such group.
    """
    others = [(name, column, 1) for name, column in rows.attributes.items() if name not in fitted_on]
    found: dict[str, list[GroupScore]] = {method: [] for method in correct}
    for name, column, least in [*others, *((*pair, fewest) for pair in _intersections(rows, fewest))]:
        groups = groups_of(replace(rows, attributes={name: column}))
        for method, hits in correct.items():
            found[method] += [group for group in group_scores(hits, groups) if group.count >= least]
    return {method: tuple(groups) for method, groups in found.items() if groups}


def _intersections(rows: Rows, fewest: int) -> Iterator[tuple[str, Categorical]]:
    """Each pair of attributes as one, named so that its groups read "class, first=a, second=b"."""
    for (first, a), (second, b) in list(combinations(rows.attributes.items(), 2))[:MOST_PAIRS]:
        cells = np.where(a.known & b.known, a.codes.astype(np.int64) * len(b.names) + b.codes, MISSING)
        present, counts = np.unique(cells[cells != MISSING], return_counts=True)
        if len(kept := present[counts >= fewest]):
            names = tuple(
                f"{a.names[cell // len(b.names)]}, {second}={b.names[cell % len(b.names)]}" for cell in kept
            )
            yield (
                first,
                Categorical(names, np.where(np.isin(cells, kept), np.searchsorted(kept, cells), MISSING)),
            )


def confusion(rows: Rows, predicted: np.ndarray) -> dict[str, dict[str, int]]:
    """Count the rows by true class and then by predicted class. Zeros are left out.

    Args:
        rows: Rows that all have a class.
        predicted: Each row's predicted class.
    """
    found: dict[str, dict[str, int]] = {}
    pairs, counts = np.unique([rows.labels.codes, predicted], axis=1, return_counts=True)
    for (true, said), count in zip(pairs.T.tolist(), counts.tolist(), strict=True):
        found.setdefault(rows.classes[true], {})[rows.classes[said]] = count
    return found
