"""Slices: coherent parts of a class on which a head fails.

Which rows a slice holds is decided on train and val together. Its accuracy is measured by repeating the search
without each fold of val, and applying what that search finds to the fold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from statistics import NormalDist

import numpy as np

from embedkit.core.features import Features
from embedkit.core.head import margins_of, stacked_logits
from embedkit.core.rows import MISSING
from embedkit.core.sampling import highest_first
from embedkit.core.threads import thread_map
from embedkit.discovery.completion import AttributeModel
from embedkit.discovery.flags import Flag, Flags
from embedkit.discovery.sample import Sample
from embedkit.discovery.shortcuts import FEWEST_ROWS, class_margins, find_shortcuts

FALSE_ALARMS = 0.01  # the chance that any flag passes by luck
LEAST_GAP = 0.1  # in accuracy, between a flagged slice and the rest of its class
MOST_FLAGGED = 12
SAME_SLICE = 0.5  # the share of the smaller of two slices that the larger must hold
PART_OF_SLICE = 0.1  # a flagged slice that is this much of another, and mostly within it, is not listed too
LEAST_MEASURED_GAP = 0.02
MOST_EXPLANATIONS = 5


@dataclass(frozen=True, eq=False)
class Part:
    """The rows of one class that have one value of an attribute.

    Attributes:
        label: The class.
        rows: The row numbers among train and val, the clearest first.
        attribute: Every row's value, or `MISSING`. Parts may share this array.
        value: The part's value of it.
        flag: The known fact that defines the attribute. None if it was inferred from the features.
    """

    label: int
    rows: np.ndarray
    attribute: np.ndarray
    value: int = 1
    flag: Flag | None = None

    @property
    def lacking(self) -> bool:
        """Whether it is defined by the absence of a word."""
        return self.flag is not None and not self.value

    def overlap(self, other: "Part") -> float:
        """The share of the smaller part's rows that both have.

        Args:
            other: Another part.
        """
        if self.label != other.label:
            return 0
        return len(np.intersect1d(self.rows, other.rows)) / max(min(len(self.rows), len(other.rows)), 1)


@dataclass(frozen=True, eq=False)
class MeasuredPart:
    """A part, with the val rows that searches without them put into it.

    Attributes:
        part: What the search of all rows found.
        measured: Those row numbers.
        rest: The other row numbers of its class in the same folds.
    """

    part: Part
    measured: np.ndarray
    rest: np.ndarray


def find_slices(
    features: Features, sample: Sample, flags: Flags, folds: Sequence[np.ndarray], correct: np.ndarray
) -> list[MeasuredPart]:
    """The parts that searches find again without a fold, and on which the head does worse in that fold.

    Args:
        features: Of all rows. Only rows of train and val may have a class.
        sample: The rows to search.
        flags: Known facts to try.
        folds: The row numbers of each fold of val.
        correct: For each row in the folds, whether the head predicts it correctly; indexed by row number.
    """
    labels, known = features.rows.labels.codes, features.rows

    def search(fold: np.ndarray) -> list[Part]:
        rest = sample.without(sample.rows[known.related(sample.rows, fold)]) if len(fold) else sample
        wanted = fold if len(fold) else np.flatnonzero(known.labels.known)
        flagged = _flagged_parts(features, rest, flags)
        inferred = _inferred_parts(features, rest, wanted)
        return [*flagged, *(part for part in inferred if not any(_alike(part, other) for other in flagged))]

    parts, slices = search(np.empty(0, int)), []
    by_fold = thread_map(search, folds) if parts else []
    for part in parts:
        measured, rest = [np.empty(0, int)], [np.empty(0, int)]
        for fold, found in zip(folds, by_fold, strict=True):
            if match := _match(part, found, fold):
                own = fold[labels[fold] == part.label]
                measured.append(own[match.attribute[own] == match.value])
                rest.append(own[match.attribute[own] != match.value])
        slices.append(MeasuredPart(part, np.concatenate(measured), np.concatenate(rest)))
    slices = [found for found in slices if len(found.measured) and len(found.rest)]
    return [
        found
        for found in slices
        if correct[found.measured].mean() < correct[found.rest].mean() - LEAST_MEASURED_GAP
    ]


def _alike(first: Part, second: Part, of_larger: float = SAME_SLICE) -> bool:
    """Whether the rows that two parts share are most of the smaller, and a given share of the larger."""
    smaller, larger = sorted([len(first.rows), len(second.rows)])
    return first.overlap(second) >= max(SAME_SLICE, of_larger * larger / max(smaller, 1))


def _match(part: Part, found: Sequence[Part], fold: np.ndarray) -> Part | None:
    """The part of a fold's search that stands for one of the whole search, judged outside the fold."""
    outside = replace(part, rows=np.setdiff1d(part.rows, fold))
    matches = [other for other in found if _alike(outside, other, 2 * PART_OF_SLICE)]
    return max(
        matches,
        key=lambda other: len(np.intersect1d(outside.rows, other.rows)) ** 2 / len(other.rows),
        default=None,
    )


def _inferred_parts(features: Features, sample: Sample, wanted: np.ndarray) -> list[Part]:
    """The minorities of each shortcut, with its attribute for the sample and for the `wanted` rows."""
    labels, others, parts = features.rows.labels.codes, np.setdiff1d(wanted, sample.rows), list[Part]()
    for shortcut in find_shortcuts(sample):
        logits = AttributeModel.fit(sample, shortcut.values).logits(features.values, others, labels[others])
        attribute = np.full(len(labels), MISSING, np.int8)
        attribute[sample.rows], attribute[others] = shortcut.values, logits.argmax(axis=1)
        ranked = np.append(sample.rows[highest_first(shortcut.certainty)], others)
        ranked, earlier = ranked[np.argsort(labels[ranked], kind="stable")], list(parts)
        by_class = np.split(ranked, np.searchsorted(labels[ranked], np.arange(1, sample.classes)))
        for label, value in np.argwhere(shortcut.rare).tolist():
            part = Part(label, by_class[label][attribute[by_class[label]] == value], attribute, value)
            if 2 * len(part.rows) >= FEWEST_ROWS and not any(_alike(part, other) for other in earlier):
                parts.append(part)
    return parts


def _flagged_parts(features: Features, sample: Sample, flags: Flags) -> list[Part]:
    """The flags with or without which a class's out-of-fold margins are significantly lower, the clearest first."""
    if not flags.flags or len(np.unique(sample.labels)) < 2:
        return []
    labels, parts = features.rows.labels.codes, list[Part]()
    for score, label, index in nlargest(
        10 * MOST_FLAGGED, _significant_flags(features, sample, flags), key=lambda found: abs(found[0])
    ):
        attribute, value = (
            np.where(labels == MISSING, MISSING, flags.having(index)).astype(np.int8),
            int(score > 0),
        )
        rows = np.flatnonzero((labels == label) & (attribute == value))
        part = Part(label, rows, attribute, value, flags.flags[index])
        if len(parts) < MOST_FLAGGED and not any(_alike(part, other, PART_OF_SLICE) for other in parts):
            parts.append(part)
    return parts


def _significant_flags(features: Features, sample: Sample, flags: Flags) -> Iterator[tuple[float, int, int]]:
    """Each passing flag's z-score, class and index. A negative score means that the rows without a word fail.

    A flag that is much rarer or more common in a class than in the others is a likely shortcut. There are few of
    those, so they are tested apart from the rest, with a smaller correction for the number of tests.
    """
    from scipy.sparse import csr_array

    if features.head:  # rows that trained the backbone show what is rare, but not what is hard
        judging = ~sample.in_train
        margins = margins_of(stacked_logits([features.head], features.values, sample.rows)[0], sample.labels)
    else:
        judging = np.ones(len(sample.rows), bool)
        margins = class_margins(sample.ridge, np.unique(sample.labels, return_inverse=True)[1])[1]
    matrix, places = flags.matrix[sample.rows], (sample.labels, np.arange(len(margins)))

    def sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By class: the sum over each flag's rows, and over all rows."""
        by_class = csr_array((values.astype(np.float64), places), (sample.classes, len(margins)))
        return (by_class @ matrix).toarray(), by_class.sum(axis=1)[:, None]

    (count, size), (total, whole) = sums(judging), sums(margins * judging)
    (errors, all_errors), (typical, all_typical) = sums((margins < 0) & judging), sums(sample.typical)
    tested = (count >= FEWEST_ROWS) & (size - count >= FEWEST_ROWS)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(sums(margins**2 * judging)[1] / size - (whole / size) ** 2)
        scores = (
            ((whole - total) / (size - count) - total / count) / spread * np.sqrt(count * (1 - count / size))
        )
        gaps = errors / count - (all_errors - errors) / (size - count)
        expected = all_typical * (typical.sum(axis=0) - typical) / (all_typical.sum() - all_typical)
    uneven = tested & (
        np.abs(expected - typical) > _least_score(tested) * np.sqrt(np.maximum(expected, typical))
    )
    rare, words = uneven & (2 * typical < expected), [flag.word is not None for flag in flags.flags]
    common = uneven & (typical > 2 * expected) & words  # a column's other values are flags of their own
    least = np.where(rare | common, _least_score(rare | common), _least_score(tested))
    passing = (tested & (gaps >= LEAST_GAP) & (scores > least)) | (
        common & (gaps <= -LEAST_GAP) & (scores < -least)
    )
    return ((scores[label, index], label, index) for label, index in np.argwhere(passing).tolist())


def _least_score(tested: np.ndarray) -> float:
    return NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(int(tested.sum()), 1))


def explanations(part: Part, flags: Flags, own_class: np.ndarray) -> list[Flag]:
    """The flags that are significantly more common in a part than in the rest of its class, the clearest first.

    For a part that lacks a word, they are those that are less common.

    Args:
        part: The slice.
        flags: The known facts.
        own_class: The row numbers of its class that `flags` describes.
    """
    member = np.isin(own_class, part.rows) != part.lacking
    if not flags.flags or member.all() or not member.any():
        return []
    inside, outside = (flags.matrix[own_class[side]].mean(axis=0) for side in (member, ~member))
    overall = inside * member.mean() + outside * (1 - member.mean())
    scores = (inside - outside) * np.sqrt(
        member.sum() * (1 - member.mean()) / (overall * (1 - overall) + 1e-12)
    )
    # A column must account for much of the slice. Texts share a meaning through many different words.
    least = np.where([flag.word is None for flag in flags.flags], 0.3, 0.03)
    passing = (
        (scores > _least_score(overall > 0))
        & (inside - outside >= least)
        & (2 * inside * member.sum() >= FEWEST_ROWS)
    )
    return [flags.flags[index] for index in highest_first(scores) if passing[index]][:MOST_EXPLANATIONS]
