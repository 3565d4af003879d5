"""Estimating each group's accuracy from attribute labels on a small stratified sample of val."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedkit.core.metrics import GroupScore
from embedkit.core.rows import Rows
from embedkit.core.sampling import stream
from embedkit.selection.bootstrap import DRAWS, PRIOR_ROWS, TAIL

CLOSE_SHARE = 0.15  # of a class's other rows, those with the lowest margins form a stratum
STRATA_PER_CLASS, FEWEST_PER_STRATUM = 5, 2
# In each stratum, the prior weight of each value, in rows. It allows for members that the sample has missed.
UNSEEN_PRIOR = 0.005


def strata_of(labels: np.ndarray, suspected: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Divide each class so that a minority's rows, right and wrong, are likely to fall into small strata.

    Args:
        labels: Each row's class.
        suspected: A mask of the rows in an inferred minority.
        margins: By how much each row's own class leads under the current head. Below zero, it is wrong.

    Returns:
        Each row's stratum. Dividing it by `STRATA_PER_CLASS` gives the class.
    """
    kinds = np.where(suspected, 0, 2) + (margins > 0)
    for label in np.unique(labels):
        others = np.flatnonzero((labels == label) & (kinds == 3))
        kinds[others[np.argsort(margins[others], kind="stable")[int(CLOSE_SHARE * len(others)) :]]] = 4
    return STRATA_PER_CLASS * labels + kinds


def allocate(strata: np.ndarray, n: int) -> np.ndarray:
    """How many rows to draw from each stratum. If `n` is too small for all classes, the most suspect are taken.

    Args:
        strata: What `strata_of` returned.
        n: The number of rows to draw in all.
    """
    sizes = np.bincount(strata, minlength=STRATA_PER_CLASS * (strata.max() // STRATA_PER_CLASS + 1))
    by_class = sizes.reshape(-1, STRATA_PER_CLASS)
    order = np.lexsort((-by_class[:, 2] / np.maximum(by_class.sum(axis=1), 1), -by_class[:, 0]))
    needed = np.cumsum(by_class.clip(max=FEWEST_PER_STRATUM).sum(axis=1)[order])
    by_class[order[max(1, np.count_nonzero(needed <= n)) :]] = 0
    # A small stratum of suspected rows says more than a large one of ordinary rows.
    priorities, drawn = (by_class**0.25 * [3, 3, 1.5, 1, 1]).ravel(), np.zeros_like(sizes)
    for _ in range(min(n, sizes.sum())):
        drawn[
            np.argmax(
                (drawn < sizes)
                * (priorities / (drawn + 1) + 1e9 / (drawn + 1) * (drawn < FEWEST_PER_STRATUM))
            )
        ] += 1
    return drawn


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """The rows that `annotate --attribute` drew. Within a stratum, every row was equally likely.

    Attributes:
        attribute: The attribute that was asked about.
        rows: Their row numbers, whether they were answered or not.
        strata: Each one's stratum.
        sizes: For each one, the number of val rows in its stratum.
    """

    attribute: str
    rows: np.ndarray
    strata: np.ndarray
    sizes: np.ndarray

    def within(self, rows: np.ndarray) -> "StratifiedSample":
        """The part of the sample that lies among some rows.

        Args:
            rows: Row numbers.
        """
        kept = np.isin(self.rows, rows)
        return StratifiedSample(self.attribute, self.rows[kept], self.strata[kept], self.sizes[kept])

    def estimate(self, known: Rows, correct: np.ndarray) -> Iterator[GroupScore]:
        """Estimate a head's accuracy on each group that the answers show. A group's count is its number of answers.

        Each answer is weighted by the number of rows that it stands for. The interval is a Bayesian bootstrap.

        Args:
            known: The whole data set, with the answers filled in.
            correct: Whether the head predicts each of `rows` correctly, without having been fitted on it.
        """
        column, rng = known.attributes[self.attribute], stream(0, "estimates")
        labels, values = known.labels.codes[self.rows], column.codes[self.rows]
        answered = values >= 0
        first, stratum_of = np.unique(self.strata, return_index=True, return_inverse=True)[1:]
        members = stratum_of[:, None] == np.arange(len(first))
        weights = answered * self.sizes / np.maximum(answered @ members.astype(int), 1)[stratum_of]
        drawn = answered * rng.standard_exponential((DRAWS, len(values)))
        unseen = rng.standard_gamma(UNSEEN_PRIOR, (len(column.names), DRAWS, len(first))) + 1e-30
        scales = self.sizes[first] / (drawn @ members + unseen.sum(axis=0))
        drawn, unseen = drawn * scales[:, stratum_of], unseen * scales
        rates = np.bincount(stratum_of, correct) / np.bincount(stratum_of)
        for label, value in np.unique([labels[answered], values[answered]], axis=1).T:
            own, missed = (labels == label) & (values == value), unseen[value] * (labels[first] == label)
            # Val is itself a sample, and a few answers with no mistake do not show that there is none.
            prior = rng.standard_gamma(PRIOR_ROWS, (2, DRAWS)) * np.median(weights[own])
            right = rng.standard_gamma(drawn @ (own & correct) + missed @ rates) + prior[0]
            wrong = rng.standard_gamma(drawn @ (own & ~correct) + missed @ (1 - rates)) + prior[1]
            low, high = np.quantile(right / (right + wrong), [TAIL, 1 - TAIL]).tolist()
            accuracy = float(np.average(correct[own], weights=weights[own]))
            name = f"{known.classes[label]}, {self.attribute}={column.names[value]}"
            yield GroupScore(name, int(own.sum()), accuracy, (min(low, accuracy), max(high, accuracy)))
