"""Predicting an attribute for the rows that lack it.

The model is that a row's scores are its class's effect, plus its attribute value's effect, plus Gaussian noise.
The scores are out-of-fold ridge predictions of both, so a row's current estimate does not enter its own score.
"""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head, Matrix, log_softmax, softmax, stacked_logits
from embedkit.core.rows import MISSING
from embedkit.discovery.sample import PENALTY, Sample
from embedkit.solvers.ridge import Ridge, one_hot

ROUNDS = 2  # of expectation-maximisation; the beliefs drift with more
PRIOR_ROWS = 0.5
SEARCHING_ROUNDS, UNUSUAL_SHARE = 20, 0.04


def _discriminant(
    scores: np.ndarray, classes: np.ndarray, beliefs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights and class offsets such that `scores @ weights + offsets[label]` is each value's log-likelihood."""
    scores, size = scores.astype(np.float64), classes.shape[1]
    design = np.hstack([classes, beliefs], dtype=np.float64)
    gram, moments = design.T @ design, design.T @ scores
    # A row has exactly one value, so the expected product of two different values' indicators is zero.
    gram[size:, size:] = np.diag(design[:, size:].sum(axis=0))
    effects = np.linalg.pinv(gram, 1e-6, hermitian=True) @ moments
    noise = (scores.T @ scores - moments.T @ effects) / len(design)
    weights = np.linalg.solve(noise + 1e-8 * np.eye(len(noise)), effects[size:].T)
    return weights, -effects[:size] @ weights - (weights.T * effects[size:]).sum(axis=1) / 2


def _targets(classes: np.ndarray, beliefs: np.ndarray) -> np.ndarray:
    """The first class and the first value are left out, since the others imply them."""
    return np.hstack([classes[:, 1:], beliefs[:, 1:]])


def complete(sample: Sample, values: np.ndarray) -> np.ndarray:
    """Fill in each missing value of an attribute with the most likely one.

    Args:
        sample: The rows.
        values: Each row's attribute value, or `MISSING`.
    """
    known, labels = values != MISSING, sample.labels
    if known.all():
        return values
    classes, beliefs = one_hot(labels, sample.classes), one_hot(values, values.max() + 1)
    scores, priors = _first_scores(sample, _targets(classes, beliefs), known), np.ones((sample.classes, 1))
    for round_ in range(ROUNDS):
        if round_:
            scores = sample.ridge.fit(_targets(classes, beliefs))[1]
        fitted = slice(None) if round_ else known
        weights, offsets = _discriminant(scores[fitted], classes[fitted], beliefs[fitted])
        evidence = (scores @ weights + offsets[labels])[~known]
        for _ in range(5):  # the prior is estimated on the unlabelled rows, whose group shares may differ
            beliefs[~known] = softmax(evidence + np.log(priors)[labels[~known]])
            priors = classes[~known].T @ beliefs[~known] + PRIOR_ROWS
    return beliefs.argmax(axis=1)


def own_value_per_class(ridge: Ridge, labels: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate an attribute of which each class nearly always has a value of its own.

    Args:
        ridge: Gives out-of-fold scores.
        labels: Each row's class, which is also its usual value.
        start: A first guess at each row's value.

    Returns:
        Each value's log-likelihood and log-probability, as rows × values.
    """
    classes, beliefs = (one_hot(codes, labels.max() + 1) for codes in (labels, start))
    priors = np.log(np.where(classes, 1 - UNUSUAL_SHARE, UNUSUAL_SHARE / labels.max()))
    expected = classes.T @ np.exp(priors)
    for round_ in range(SEARCHING_ROUNDS):
        scores = ridge.fit(_targets(classes, beliefs))[1]
        weights, offsets = _discriminant(scores, classes, beliefs)
        likelihoods = scores @ weights + offsets[labels]
        logits = likelihoods + priors
        for _ in range(
            5 if 2 * round_ < SEARCHING_ROUNDS else 0
        ):  # at first, every class must have those shares
            logits += np.log(expected / (classes.T @ softmax(logits) + 1e-9)).clip(-3, 3)[labels]
        beliefs = softmax(logits)
    return likelihoods, log_softmax(logits)


def _first_scores(sample: Sample, targets: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Scores from a fit on the `known` rows alone."""
    whole, few = sample.components, sample.components.take(known)
    weight, held_out = few.ridge(PENALTY).fit(targets[known])
    scores = (whole.scores - whole.scores[known].mean(axis=0)) @ (whole.axes.T @ (few.axes @ weight))
    scores[known] = held_out
    return scores


@dataclass(frozen=True, eq=False)
class AttributeModel:
    """Predicts an attribute from a row's features and class, for rows outside the sample.

    Attributes:
        head: The part of each value's logit that depends on the features.
        offsets: The part that depends on the class, as classes × values.
    """

    head: Head
    offsets: np.ndarray

    @classmethod
    def fit(cls, sample: Sample, values: np.ndarray) -> "AttributeModel":
        """Fit the model.

        Args:
            sample: The rows.
            values: Each row's value, with none missing.
        """
        classes, beliefs = one_hot(sample.labels, sample.classes), one_hot(values, values.max() + 1)
        weight, scores = sample.ridge.fit(_targets(classes, beliefs))
        weights, offsets = _discriminant(scores, classes, beliefs)
        head = sample.components.on_raw(Head((weight @ weights).T, np.zeros(weights.shape[1])))
        return cls(head, offsets + np.log(classes.T @ beliefs + PRIOR_ROWS))

    def logits(self, features: Matrix, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The logit of each value, as rows × values.

        Args:
            features: The features of all rows.
            rows: The row numbers to predict.
            labels: The class of each of `rows`.
        """
        return stacked_logits([self.head], features, rows)[0] + self.offsets[labels]
