"""Recall, false-positive rate, precision and AUROC for detecting one class, overall and by attribute value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import Groups, by_class
from embedkit.core.intervals import wilson_interval
from embedkit.core.predictions import Predictions
from embedkit.core.rows import Rows

RATES = ("recall", "false_positive_rate", "precision", "auroc")
ALL_ROWS = "all rows"


@dataclass(frozen=True)
class Rate:
    """A rate with its uncertainty.

    Attributes:
        value: From 0 to 1.
        interval: A 95% interval.
        count: The rows that it is a share of. For AUROC, the positive or the negative rows, whichever are fewer.
    """

    value: float
    interval: tuple[float, float]
    count: int


@dataclass(frozen=True)
class GroupRates:
    """The rates on all rows, or on those with one value of an attribute. One that is undefined there is None.

    Attributes:
        name: Such as "place=water".
        count: The number of rows.
        recall: The share of positive rows that are predicted positive.
        false_positive_rate: The share of the other rows that are.
        precision: The share of rows predicted positive that are positive.
        auroc: The probability that a positive row is scored above another row.
    """

    name: str
    count: int
    recall: Rate | None
    false_positive_rate: Rate | None
    precision: Rate | None
    auroc: Rate | None


def placements(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """For each row, the share of the other side's rows that it is ranked correctly against. Ties count half.

    Their mean over either side is the AUROC, and their variances give DeLong's variance of it.

    Args:
        scores: Higher for a row that is more likely positive.
        positive: A mask of the positive rows.
    """
    shares = np.empty(len(scores))
    for side, sign in ((positive, 1), (~positive, -1)):
        others = np.sort(sign * scores[~side])
        below = sum(np.searchsorted(others, sign * scores[side], end) for end in ("left", "right"))
        shares[side] = below / max(2 * len(others), 1)
    return shares


def auroc(scores: np.ndarray, positive: np.ndarray, clusters: np.ndarray | None = None) -> Rate | None:
    """The area under the ROC curve, or None if all rows are on one side.

    The interval is Wilson's, for the sample size that would give DeLong's variance, or Hanley and McNeil's if larger.

    Args:
        scores: Higher for a row that is more likely positive.
        positive: A mask of the positive rows.
        clusters: Each row's cluster, if known.
    """
    sides = by_class(positive.astype(int), ("", ""), clusters)
    if not sides.counts().all():
        return None
    shares, sizes = placements(scores, positive), sides.effective_counts()
    value = float(shares[positive].mean())
    variance = shares[~positive].var() / max(sizes[0] - 1, 1) + shares[positive].var() / max(sizes[1] - 1, 1)
    # A few rows that are nearly separated understate DeLong's variance, but not Hanley and McNeil's.
    smooth = sizes.prod() / (1 + (sizes.mean() - 1) * ((1 - value) / (2 - value) + value / (1 + value)))
    size = float(min(value * (1 - value) / variance, smooth) if variance else smooth)
    return Rate(value, wilson_interval(value * size, size), int(sides.counts().min()))


def rates_by_group(predictions: Predictions, rows: Rows, positive: int) -> Iterator[GroupRates]:
    """Compute the rates on all rows, and then on each attribute value that occurs.

    Args:
        predictions: A head's predictions on `rows`.
        rows: Rows that all have a class.
        positive: The positive class.
    """
    subsets = {ALL_ROWS: np.arange(len(rows))}
    for name, column in rows.attributes.items():
        order = np.argsort(column.codes, kind="stable")
        starts = np.searchsorted(column.codes[order], np.arange(len(column.names)))
        subsets |= zip(
            (f"{name}={value}" for value in column.names), np.split(order, starts)[1:], strict=True
        )
    for name, own in subsets.items():
        if len(own):
            truth, flagged = rows.labels.codes[own] == positive, predictions.predicted[own] == positive
            whole = by_class(0 * own, ("",), rows.clusters_of(own))
            yield GroupRates(
                name,
                len(own),
                _share(flagged, whole, truth),
                _share(flagged, whole, ~truth),
                _share(truth, whole, flagged),
                auroc(predictions.margins[own], truth, whole.clusters),
            )


def _share(hits: np.ndarray, whole: Groups, among: np.ndarray) -> Rate | None:
    if not among.any():
        return None
    value, size = float(hits[among].mean()), float(whole.take(among).effective_counts()[0])
    return Rate(value, wilson_interval(value * size, size), int(among.sum()))


def gaps(rates: Sequence[GroupRates], fewest: int) -> dict[str, float]:
    """For each rate, the highest group's minus the lowest's. A rate that under two groups have is left out.

    Args:
        rates: What `rates_by_group` gave.
        fewest: A group's rate counts only if it rests on this many rows.
    """
    found = {}
    for name in RATES:
        values = [
            rate.value for group in rates[1:] if (rate := getattr(group, name)) and rate.count >= fewest
        ]
        if len(values) > 1:
            found[name] = max(values) - min(values)
    return found
