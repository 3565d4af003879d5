"""Finding shortcuts from class labels alone.

A shortcut is a hidden attribute that is easy to read from the features, and of which some class nearly always has one
value. That class's other rows are a minority. A search always ends on something, so each result is tested: hard rows
are not clearly apart from the rest of their class, and rows with wrong labels cannot be told from the class that they
resemble.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import nearest_class
from embedkit.core.head import margins_of
from embedkit.core.sampling import highest_first
from embedkit.discovery.completion import own_value_per_class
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
        two_sided: Whether each value of the attribute must have a minority with that class AUC, shift and depth.
        error_ratio: The least of the minority's.
        error_share: The least of both minorities together.
        rows: The fewest in the minority.
        shares: The least of the minority's, and the most of either minority's.
        depth: The least of the minority's.
        largest_class_auc: The most of the minority's.
    """

    separation: float
    class_auc: float
    shift: float
    two_sided: bool = False
    error_ratio: float = 0.0
    error_share: float = 0.0
    rows: int = FEWEST_ROWS
    shares: tuple[float, float] = (0, 0.15)
    depth: float = 0.0
    largest_class_auc: float = 1.0


THRESHOLDS = (
    _Thresholds(5.8, 0.74, shift=1.0, error_ratio=2.5),
    _Thresholds(5.6, 0.90, shift=0.4, two_sided=True, shares=(0, RARE_SHARE)),
    _Thresholds(5.3, 0.80, shift=1.5),
    _Thresholds(4.7, 0.87, shift=1.5, shares=(0.015, 0.15)),
    _Thresholds(4.7, 0.85, shift=0.6, error_ratio=3.3, shares=(0.015, 0.1)),
    _Thresholds(4.5, 0.76, shift=1.0, two_sided=True, error_share=0.35),
    _Thresholds(4.3, 0.78, shift=2.5, two_sided=True, depth=0.8),
    _Thresholds(4.0, 0.85, shift=1.0, two_sided=True, error_share=0.35, depth=0.83),
    # In Gaussian noise the search reaches a separation of about 3, but there the class is as easy as the attribute.
    _Thresholds(
        3.0, 0.7, 2.0, True, error_share=0.2, depth=0.95, rows=30, shares=(0, 0.06), largest_class_auc=0.85
    ),
)
SUBCLASS_SEPARATION, SUBCLASS_SPREAD, SUBCLASS_ERROR_RATIO = 5.3, 0.1, 3.3
MOST_VALUES, JOINT_SEPARATION, JOINT_CLASS_AUC = 32, 5.0, 0.7
LEAST_DROP = 0.3
# The hard end of one class can pass for a minority. So unless both values have a minority with the first figure's
# shift, the attribute needs the second's separation and a minority with the third's depth.
BOTH_SHIFT, LONE_SEPARATION, LONE_DEPTH = 1.0, 5.3, 0.78
WRONG_LABELS_AUC, WRONG_LABELS_ROWS = (
    0.62,
    30,
)  # a minority this large with a lower class AUC is mostly mislabelled
FURTHER_SEPARATION, FURTHER_SHIFT, FURTHER_DROP = 4.4, 1.5, 0.6  # for every shortcut after the first


@dataclass(frozen=True, eq=False)
class _Minority:
    """The rows with one value of an attribute, in the classes where that value is rare.

    Attributes:
        rows: Their positions.
        share: Their share of those classes' train rows.
        shift: How far their margins lie under those of the rest of their class, in standard deviations.
        drop: The same, as a share of the rest's margin.
        error_share: Their share of all errors.
        error_ratio: Their error rate, less one error, over that of the rest of their classes.
        class_auc: How well they can be told from other classes' rows with that value. None if there are none.
        depth: How strongly they have that value, where 1 is as strongly as those rows. Hard rows lie in between.
        spread: The value's share in the class with the second most of it, relative to the first.
    """

    rows: np.ndarray
    share: float
    shift: float
    drop: float
    error_share: float
    error_ratio: float
    class_auc: float | None
    depth: float
    spread: float


@dataclass(frozen=True, eq=False)
class Shortcut:
    """An attribute that has passed the tests.

    Attributes:
        values: Each row's value.
        certainty: For each row, the log-odds of that value against the next most likely.
        rare: As classes × values, which groups are minorities.
    """

    values: np.ndarray
    certainty: np.ndarray
    rare: np.ndarray

    def minority(self, labels: np.ndarray) -> np.ndarray:
        """The positions of the rows with a value that is rare in their class, the clearest first.

        Args:
            labels: Each row's class.
        """
        rows = np.flatnonzero(self.rare[labels, self.values])
        return rows[highest_first(self.certainty[rows])]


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
    known, strata, classes = tester.scores[:, 1:], labels, highest_first(np.bincount(labels))
    for search in range(MOST_SEARCHES):
        starting = np.roll(classes, -search * STARTING_CLASSES)[:STARTING_CLASSES].tolist()
        starts = list(starts_from_classes(scores, labels, starting))
        starts += [] if search else starts_from_structure(scores, labels, tester.margins)
        if not tester.accept(refine(ridge, labels, strata, known, starts)):
            break
        if not search and (joint := tester.one_value_per_class(ridge, scores)):
            tester.found = [joint]
            break
        values = np.array([shortcut.values for shortcut in tester.found], np.float32).T
        known = np.hstack([tester.scores[:, 1:], ridge.fit(values)[1]])
        effects = np.linalg.qr(components.scores.T @ (values - group_means(labels, values)[labels]))[0]
        scores = components.scores - components.scores @ effects @ effects.T
        strata = np.unique(np.column_stack([labels, values]), axis=0, return_inverse=True)[1].ravel()
    by_class = np.searchsorted(np.unique(sample.labels), np.arange(sample.classes)).clip(max=labels.max())
    return [replace(shortcut, rare=shortcut.rare[by_class]) for shortcut in tester.found]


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
        self.found: list[Shortcut] = []
        self.explained = np.zeros(len(labels), bool)  # the minorities of those

    def accept(self, candidates: list[Candidate]) -> bool:
        """Add the candidates that pass to `found`. A clear attribute goes before a part of it, or a mixture.

        Args:
            candidates: What a search has ended on.

        Returns:
            Whether any passed.
        """
        sizes = {candidate: self._support(candidate) for candidate in candidates}
        before = len(self.found)
        for candidate in sorted(candidates, key=lambda own: -(own.separation**4) * sizes[own] ** 0.5):
            if len(self.found) < MOST_SHORTCUTS and sizes[candidate] and self._support(candidate):
                self.found.append(
                    shortcut := Shortcut(
                        candidate.values.astype(int), np.abs(candidate.log_odds), self._rare(candidate)
                    )
                )
                self.explained[shortcut.minority(self.labels)] = True
        return len(self.found) > before

    def one_value_per_class(self, ridge: Ridge, scores: np.ndarray) -> Shortcut | None:
        """If what was found marks a single class, try whether it is one value of an attribute that marks each.

        Args:
            ridge: Gives out-of-fold scores.
            scores: The rows on their principal axes.
        """
        labels, size = self.labels, self.labels.max() + 1
        if not 2 < size <= MOST_VALUES or (~self.found[0].rare).sum(axis=0).min() != 1:
            return None
        likelihoods, logs = own_value_per_class(
            ridge, labels, nearest_class(scores, np.arange(len(labels)), labels)
        )
        values, ranked = logs.argmax(axis=1), np.sort(logs, axis=1)
        for value in range(size):
            # The others' rows with this value must differ from the class that usually has it, and the reverse.
            evidence, own = likelihoods[:, value] - likelihoods.mean(axis=1), labels == value
            rows = np.flatnonzero((values == value) & ~own)
            auc = self._class_auc(rows, np.flatnonzero((values == value) & own), evidence) if len(rows) else 0
            gaps = (likelihoods[values == value, value, None] - likelihoods[values == value]).mean(axis=0)
            if (auc or 0) < JOINT_CLASS_AUC or 2 * np.delete(gaps, value).min() < JOINT_SEPARATION**2:
                return None
        return Shortcut(values, ranked[:, -1] - ranked[:, -2], ~np.eye(size, dtype=bool))

    def _support(self, candidate: Candidate) -> int:
        """How many rows of its minorities are not explained yet; zero if it does not pass."""
        if candidate.separation < THRESHOLDS[-1].separation:
            return 0
        new = list(self._minorities(candidate))
        passes = _passes(new, candidate.separation) and (
            not self.found or _passes_again(new, candidate.separation)
        )
        return sum(len(own.rows) for own in new) if passes else 0

    def _rare(self, candidate: Candidate) -> np.ndarray:
        return np.column_stack([self._shares(candidate.values == value) < RARE_SHARE for value in (0, 1)])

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
                (np.sum(margins[rows] < 0) - 1) / len(rows) / max(np.mean(margins[rest] < 0), 1e-3),
                self._class_auc(rows, np.flatnonzero(having & ~rare), candidate.evidence),
                _depth(candidate.scores, rows, having & ~rare, ~having & rare),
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


def _depth(scores: np.ndarray, rows: np.ndarray, with_value: np.ndarray, without: np.ndarray) -> float:
    if not with_value.any():
        return 0
    base = scores[without].mean()
    return float((scores[rows].mean() - base) / (scores[with_value].mean() - base + 1e-12))


def _passes(minorities: list[_Minority], separation: float) -> bool:
    """Whether an attribute, with its one or two minorities, meets any of the thresholds."""
    failing = [m for m in minorities if len(m.rows) >= FEWEST_ROWS and m.drop >= LEAST_DROP]
    if separation >= SUBCLASS_SEPARATION and any(
        m.class_auc is None and m.error_ratio >= SUBCLASS_ERROR_RATIO and m.spread < SUBCLASS_SPREAD
        for m in failing
    ):
        return True
    if any(len(m.rows) >= WRONG_LABELS_ROWS and (m.class_auc or 1) < WRONG_LABELS_AUC for m in minorities):
        return False
    if sum(m.shift >= BOTH_SHIFT for m in minorities) < 2:
        failing = [m for m in failing if m.depth >= LONE_DEPTH and separation >= LONE_SEPARATION]

    def meets(minority: _Minority, least: _Thresholds) -> bool:
        return (
            (minority.class_auc or 0) >= least.class_auc
            and minority.shift >= least.shift
            and minority.depth >= least.depth
        )

    return any(
        separation >= least.separation
        and meets(minority, least)
        and (not least.two_sided or sum(meets(own, least) for own in minorities) == 2)
        and least.shares[0] <= minority.share
        and max(own.share for own in minorities) <= least.shares[1]
        and sum(own.error_share for own in minorities) >= least.error_share
        and (minority.class_auc or 0) <= least.largest_class_auc
        and minority.error_ratio >= least.error_ratio
        and len(minority.rows) >= least.rows
        for least in THRESHOLDS
        for minority in failing
    )


def _passes_again(minorities: list[_Minority], separation: float) -> bool:
    """Once a shortcut is accounted for, harmless subclasses stand out more, so a further one must show more."""
    failing = [m for m in minorities if len(m.rows) >= FEWEST_ROWS and m.shift >= FURTHER_SHIFT]
    if separation >= SUBCLASS_SEPARATION and any(m.drop >= 1 for m in failing):
        return True
    return separation >= FURTHER_SEPARATION and sum(m.drop >= FURTHER_DROP for m in failing) == 2
