"""Finding shortcuts from class labels alone.

A shortcut is a hidden attribute that is easy to read from the features, and of which some class nearly always has one
value. That class's other rows are a minority. A search always ends on something, so each result is tested: hard rows
are not clearly apart from the rest of their class, and rows with wrong labels cannot be told from the class that they
resemble.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.head import margins_of
from embedkit.core.sampling import highest_first
from embedkit.discovery.sample import Sample
from embedkit.discovery.search import (
    STARTING_CLASSES,
    Candidate,
    group_means,
    refine,
    starts_from_classes,
    starts_from_structure,
)
from embedkit.solvers.ridge import Ridge, one_hot

MOST_SEARCHES, MOST_SHORTCUTS = 3, 12
MOST_CLASSES = 1000
FEWEST_ROWS = 8
RARE_SHARE = 0.25  # of a class
REFERENCE_ROWS = 1000


@dataclass(frozen=True)
class _Thresholds:
    """One way for a minority to pass. The less clear the attribute is, the more else it must show.

    Attributes:
        separation: The least `Candidate.separation`.
        class_auc: The least of the minority's.
        shift: The least of the minority's.
        two_sided: Whether each value of the attribute must have a minority with that shift.
        drop: The least of the minority's.
        error_share: The least of both minorities together.
        rows: The fewest in the minority.
        largest_share: The most of either minority.
        largest_class_auc: The most of the minority's.
    """

    separation: float
    class_auc: float
    shift: float = 1.15
    two_sided: bool = False
    drop: float = 0.0
    error_share: float = 0.0
    rows: int = FEWEST_ROWS
    largest_share: float = 0.15
    largest_class_auc: float = 1.0


THRESHOLDS = (
    _Thresholds(5.6, 0.78),
    _Thresholds(4.7, 0.87, shift=0.8, drop=0.8),
    _Thresholds(5.6, 0.90, shift=0.4, two_sided=True, largest_share=RARE_SHARE),
    _Thresholds(4.7, 0.87),
    _Thresholds(4.3, 0.85, shift=2.5, two_sided=True),
    _Thresholds(4.0, 0.70, shift=1.0, two_sided=True, error_share=0.35),
    # In Gaussian noise the search reaches a separation of about 3, but there the class is as easy as the attribute.
    _Thresholds(3.0, 0.72, 2.0, True, error_share=0.2, rows=30, largest_share=0.06, largest_class_auc=0.85),
)
SUBCLASS_SEPARATION, SUBCLASS_SPREAD, SUBCLASS_SHIFT = 5.6, 0.1, 1.5
LEAST_DROP = 0.3
FURTHER_SHIFT = 1.5  # for every shortcut after the first


@dataclass(frozen=True, eq=False)
class _Minority:
    """The rows with one value of an attribute, in the classes where that value is rare.

    Attributes:
        rows: Their positions.
        share: Their share of those classes' train rows.
        shift: How far their margins lie under those of the rest of their class, in standard deviations.
        drop: The same, as a share of the rest's margin.
        error_share: Their share of all errors.
        class_auc: How well they can be told from other classes' rows with that value. None if there are none.
        spread: The value's share in the class with the second most of it, relative to the first.
    """

    rows: np.ndarray
    share: float
    shift: float
    drop: float
    error_share: float
    class_auc: float | None
    spread: float


@dataclass(frozen=True, eq=False)
class Shortcut:
    """An attribute that has passed the tests.

    Attributes:
        log_odds: Of each row's having it.
        rare: As classes × 2, whether the rows of a class without it, and those with it, are a minority.
    """

    log_odds: np.ndarray
    rare: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """For each row, 1 if it has the attribute and otherwise 0."""
        return (self.log_odds > 0).astype(int)

    def minority(self, labels: np.ndarray) -> np.ndarray:
        """The positions of the rows with their class's rare value, the clearest first.

        Args:
            labels: Each row's class.
        """
        rows = np.flatnonzero(self.rare[labels, self.values])
        return rows[highest_first(np.abs(self.log_odds[rows]))]


def class_margins(ridge: Ridge, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Out-of-fold scores as rows × classes, and by how much each row's own class leads.

    Args:
        ridge: Gives the scores.
        labels: Each row's class.
    """
    classes = one_hot(labels, labels.max() + 1)
    scores = ridge.fit(classes)[1] + classes.mean(axis=0)
    return scores, margins_of(scores, labels)


def find_shortcuts(sample: Sample) -> list[Shortcut]:
    """The shortcuts in some rows, the clearest first. After each search that finds one, another looks past it.

    Args:
        sample: The rows to search.
    """
    labels, components = np.unique(sample.labels, return_inverse=True)[1], sample.components
    if len(labels) < 5 * FEWEST_ROWS or not 0 < labels.max() < MOST_CLASSES:
        return []
    ridge, scores = sample.ridge, components.scores
    tester = _Tester(labels, sample.typical, *class_margins(ridge, labels))
    found: list[Shortcut] = []
    known, strata, classes = tester.scores[:, 1:], labels, highest_first(np.bincount(labels))
    for search in range(MOST_SEARCHES):
        starting = np.roll(classes, -search * STARTING_CLASSES)[:STARTING_CLASSES].tolist()
        starts = list(starts_from_classes(scores, labels, starting))
        starts += [] if search else starts_from_structure(scores, labels, tester.margins)
        new = tester.accepted(refine(ridge, labels, strata, known, starts), MOST_SHORTCUTS - len(found))
        if not new:
            break
        found += new
        values = np.array([shortcut.values for shortcut in found], np.float32).T
        known = np.hstack([tester.scores[:, 1:], ridge.fit(values)[1]])
        effects = np.linalg.qr(components.scores.T @ (values - group_means(labels, values)[labels]))[0]
        scores = components.scores - components.scores @ effects @ effects.T
        strata = np.unique(np.column_stack([labels, values]), axis=0, return_inverse=True)[1].ravel()
    by_class = np.searchsorted(np.unique(sample.labels), np.arange(sample.classes)).clip(max=labels.max())
    return [replace(shortcut, rare=shortcut.rare[by_class]) for shortcut in found]


class _Tester:
    """Decides which candidates are shortcuts."""

    def __init__(
        self, labels: np.ndarray, typical: np.ndarray, scores: np.ndarray, margins: np.ndarray
    ) -> None:
        """Start with no row explained.

        Args:
            labels: Each row's class.
            typical: A mask of the rows on which shares are measured.
            scores: Out-of-fold scores, as rows × classes.
            margins: By how much each row's own class leads in them.
        """
        self.labels, self.typical, self.scores, self.margins = labels, typical, scores, margins
        self.explained = np.zeros(
            len(labels), bool
        )  # the minorities so far, which support no further candidate

    def accepted(self, candidates: list[Candidate], most: int) -> list[Shortcut]:
        """The candidates that pass. A clear attribute goes before a part of it, or a mixture with another.

        Args:
            candidates: What a search has ended on.
            most: The most to accept.
        """
        passed = [(candidate, rows) for candidate in candidates if len(rows := self._passing_rows(candidate))]
        accepted: list[Shortcut] = []
        for candidate, _ in sorted(passed, key=lambda pair: -(pair[0].separation ** 4) * len(pair[1]) ** 0.5):
            if len(accepted) < most and len(self._passing_rows(candidate)):
                rare = np.column_stack(
                    [self._shares(candidate.values == value) < RARE_SHARE for value in (0, 1)]
                )
                accepted.append(Shortcut(candidate.log_odds, rare))
                self.explained |= rare[self.labels, candidate.values.astype(int)]
        return accepted

    def _passing_rows(self, candidate: Candidate) -> np.ndarray:
        """The rows of its minorities if one of them passes, and otherwise none."""
        minorities = (
            list(self._minorities(candidate)) if candidate.separation >= THRESHOLDS[-1].separation else []
        )
        least_shift = FURTHER_SHIFT if self.explained.any() else 0
        if minorities and _passes(minorities, candidate.separation, least_shift):
            return np.concatenate([minority.rows for minority in minorities])
        return np.empty(0, int)

    def _shares(self, having: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels, having & self.typical) / np.bincount(self.labels, self.typical)

    def _minorities(self, candidate: Candidate) -> Iterator[_Minority]:
        labels, margins = self.labels, self.margins
        for having in (candidate.values, ~candidate.values):
            shares = self._shares(having)
            rare = (shares < RARE_SHARE)[labels]
            rows, rest = np.flatnonzero(having & rare & ~self.explained), ~having & rare & ~self.explained
            if len(rows) < FEWEST_ROWS // 2 or not rest.any():
                continue
            usual = (np.bincount(labels, margins * rest) / np.maximum(np.bincount(labels, rest), 1))[labels]
            gap, (second, first) = float((usual - margins)[rows].mean()), np.sort(shares)[-2:]
            yield _Minority(
                rows,
                self.typical[rows].sum() / self.typical[rare].sum(),
                gap / ((margins - usual)[rest].std() + 1e-12),
                gap / max(usual[rows].mean(), 1e-6),
                int(np.sum(margins[rows] < 0)) / max(int(np.sum(margins < 0)), 1),
                self._class_auc(rows, np.flatnonzero(having & ~rare), candidate.evidence),
                second / max(first, 1e-9),
            )

    def _class_auc(self, rows: np.ndarray, others: np.ndarray, evidence: np.ndarray) -> float | None:
        """How often a row scores higher for its own class than one of `others` does, at equal `evidence`."""
        if len(others) < FEWEST_ROWS:
            return None
        others = others[:: -(-len(others) // REFERENCE_ROWS)]
        classes, places = np.unique(self.labels[rows], return_inverse=True)
        evidence, scores = evidence - evidence[others].mean(), self.scores[np.ix_(others, classes)]
        slopes = evidence[others] @ scores / (evidence[others] @ evidence[others] + 1e-12)
        own = self.scores[rows, self.labels[rows]] - evidence[rows] * slopes[places]
        return float(((scores - np.outer(evidence[others], slopes))[:, places] < own).mean())


def _passes(minorities: list[_Minority], separation: float, least_shift: float) -> bool:
    """Whether an attribute, with its one or two minorities, meets any of the thresholds."""
    failing = [
        m
        for m in minorities
        if len(m.rows) >= FEWEST_ROWS and m.drop >= LEAST_DROP and m.shift >= least_shift
    ]
    if separation >= SUBCLASS_SEPARATION and any(
        m.class_auc is None and m.shift >= SUBCLASS_SHIFT and m.spread < SUBCLASS_SPREAD for m in failing
    ):
        return True
    shared = [m for m in minorities if m.class_auc is not None]
    return any(
        separation >= least.separation
        and max(m.share for m in minorities) <= least.largest_share
        and sum(m.error_share for m in minorities) >= least.error_share
        and (not least.two_sided or sum(m.shift >= least.shift for m in shared) == 2)
        and least.class_auc <= (minority.class_auc or 0) <= least.largest_class_auc
        and minority.shift >= least.shift
        and minority.drop >= least.drop
        and len(minority.rows) >= least.rows
        for least in THRESHOLDS
        for minority in failing
    )
