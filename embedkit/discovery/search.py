"""The search for hidden binary attributes: many starting guesses, refined together by expectation-maximisation.

A row's out-of-fold ridge scores are modelled as its class's effect, plus the attribute's effect, plus Gaussian
noise. Because the scores are out of fold, no row can confirm its own guess.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embedkit.core.groups import nearest_class
from embedkit.solvers.ridge import Ridge

ROUNDS, HELD_ROUNDS = 20, 10
# Left free, the share of unusual rows can grow until the attribute is only some large subclass. So a start is also
# tried with each of these fixed shares; the second is forced on every class for the first rounds.
FIXED_SHARES = ((0.03, False), (0.04, True))
STARTING_CLASSES = 12
STARTING_AXES, LEADING_AXES = 5, 64
ERROR_CLASSES, ERROR_NEIGHBOURS = 4, 6


@dataclass(frozen=True, eq=False)
class Start:
    """A first guess at an attribute.

    Attributes:
        values: Which rows have it.
        priors: The fixed share of each class that has it. None lets the search estimate them.
        held: Whether the first rounds force exactly those shares.
    """

    values: np.ndarray
    priors: np.ndarray | None = None
    held: bool = False


@dataclass(frozen=True, eq=False)
class Candidate:
    """An attribute that the search has ended on.

    Attributes:
        log_odds: Of each row's having it, given the row's features and class.
        evidence: The part of the log-odds that depends on the features alone, in arbitrary units.
        scores: Each row's out-of-fold ridge score for it.
        separation: The distance between the rows with and without it, in standard deviations.
    """

    log_odds: np.ndarray
    evidence: np.ndarray
    scores: np.ndarray
    separation: float

    @property
    def values(self) -> np.ndarray:
        """Which rows have the attribute."""
        return self.log_odds > 0


def group_means(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the rows of each code.

    Args:
        codes: A number from zero for each row.
        values: One value per row, or rows × columns.
    """
    from scipy.sparse import csr_array

    weights = 1 / np.bincount(codes)[codes].astype(np.float32)
    return csr_array((weights, (codes, np.arange(len(codes))))) @ values


def starts_from_classes(scores: np.ndarray, labels: np.ndarray, classes: Sequence[int]) -> Iterator[Start]:
    """Guess that rows which resemble a class have its usual attribute. A class's mean leans hardest on a shortcut.

    Args:
        scores: The rows on their principal axes.
        labels: Each row's class.
        classes: Those to start from.
    """
    means, guesses = group_means(labels, scores), []
    if len(means) <= STARTING_CLASSES:
        nearest = nearest_class(scores, np.arange(len(scores)), labels)
        guesses += [nearest == label for label in classes[: 1 if len(means) == 2 else None]]
    if len(means) > 3:  # several classes may share a value
        guesses += [scores @ means[label] > means[label] @ means[label] / 2 for label in classes]
    if len(means) > 2:
        axis = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[2][0]
        guesses.append(scores @ axis > (means @ axis).mean())
    for values in guesses:
        usual = group_means(labels, values.astype(np.float32)) > 0.5
        for share, held in FIXED_SHARES if 0 < usual.sum() < len(usual) else ():
            yield Start(
                values, np.where(usual, 1 - share, share * min(1, usual.sum() / (~usual).sum())), held
            )
        yield Start(values)


def starts_from_structure(scores: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> Iterator[Start]:
    """Guess from the main axes of variation, overall and within the classes, and from errors that lie together.

    Args:
        scores: The rows on their principal axes, the largest last.
        labels: Each row's class.
        margins: By how much each row's own class leads, out of fold.
    """
    within = scores[:, -LEADING_AXES:] - group_means(labels, scores[:, -LEADING_AXES:])[labels]
    axes = np.linalg.eigh(within.T @ within)[1][:, -STARTING_AXES:]
    yield from map(Start, np.hstack([scores[:, -STARTING_AXES:], within @ axes]).T > 0)
    for label in np.argsort(-np.bincount(labels, margins < 0), kind="stable")[:ERROR_CLASSES]:
        if len(own := np.flatnonzero(labels == label)) < 5 * ERROR_NEIGHBOURS:
            continue
        hardest = within[own[np.argsort(margins[own])[: np.clip(len(own) // 12, 8, 400)]]]
        directions = hardest / (np.linalg.norm(hardest, axis=1, keepdims=True) + 1e-12)
        similarity = directions @ directions.T
        densest = np.sort(similarity, axis=1)[:, -ERROR_NEIGHBOURS:].sum(axis=1).argmax()
        centre = hardest[np.argsort(similarity[densest])[-ERROR_NEIGHBOURS:]].mean(axis=0)
        values = np.zeros(len(labels), bool)
        values[own[np.argsort(within[own] @ centre)[-max(8, len(own) // 25) :]]] = True
        yield Start(values)


def refine(
    ridge: Ridge, labels: np.ndarray, strata: np.ndarray, known: np.ndarray, starts: Sequence[Start]
) -> list[Candidate]:
    """Run expectation-maximisation from each start.

    Args:
        ridge: Gives out-of-fold scores.
        labels: Each row's class.
        strata: Each row's class, divided by the attributes that have been found already.
        known: Out-of-fold scores for those classes and attributes, as rows × columns.
        starts: The first guesses.
    """
    counts, label_of = np.bincount(strata)[:, None].astype(np.float32), np.zeros(strata.max() + 1, int)
    label_of[strata] = labels
    free = np.full(labels.max() + 1, np.nan)
    fixed = np.array([free if start.priors is None else start.priors for start in starts], np.float32).T[
        label_of
    ]
    beliefs, held = (
        np.array([start.values for start in starts], np.float32).T,
        [start.held for start in starts],
    )
    basis = np.linalg.qr(known - group_means(strata, known)[strata])[0]
    for round_ in range(ROUNDS):
        scores = ridge.fit(beliefs)[1]
        own = scores - group_means(strata, scores)[strata]
        own -= basis @ (basis.T @ own)
        own /= np.linalg.norm(own, axis=0) + 1e-12
        # In the orthonormal columns of `basis` and `own`, the linear discriminant has a closed form.
        shares = group_means(strata, beliefs).clip(0, 1)
        variance = (counts * shares * (1 - shares)).sum(axis=0) + 1e-3
        along, across = basis.T @ beliefs, (own * beliefs).sum(axis=0).clip(0)
        explained = (((along**2).sum(axis=0) + across**2) / variance).clip(0, 0.999)
        precision = len(labels) / (variance * (1 - explained))
        evidence = basis @ along + own * across + explained * (shares[strata] - 0.5)
        priors = _logit(np.where(np.isnan(fixed), (shares * counts + 0.5) / (counts + 1), fixed))
        log_odds = precision * evidence + priors[strata]
        for _ in range(5 if round_ < HELD_ROUNDS else 0):
            reached = _logit(group_means(strata, _expit(log_odds[:, held])).clip(1e-5, 1 - 1e-5))
            log_odds[:, held] += (priors[:, held] - reached).clip(-3, 3)[strata]
        beliefs = _expit(log_odds)
    return list(map(Candidate, log_odds.T, evidence.T, scores.T, np.sqrt(precision * explained).tolist()))


def _expit(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _logit(shares: np.ndarray) -> np.ndarray:
    return np.log(shares / (1 - shares))
