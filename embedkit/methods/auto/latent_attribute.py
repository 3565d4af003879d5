"""Filling in an attribute that some or all rows lack, by expectation-maximisation.

The model is that a row's scores are its class's effect, plus its attribute value's effect, plus Gaussian noise.
The scores are out-of-fold ridge predictions of both, so a row's current estimate does not enter its own score.
"""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import crossed, nearest_class
from embedkit.core.head import log_softmax, softmax
from embedkit.core.rows import MISSING
from embedkit.core.sampling import highest_first
from embedkit.methods.auto.stacking import fit_stacking
from embedkit.solvers.ridge import Components, Ridge, one_hot

PENALTY = 3.0  # of the ridge fits
COMPLETING_ROUNDS, SEARCHING_ROUNDS = 2, 20
# Each search: the prior share of minority rows, and for how many rounds every class must have exactly that share.
SEARCHES = ((0.03, 0), (0.04, 10))
CLEAR_LOSS_RATIO = 0.5  # below it, the second search is skipped
FEWEST_MINORITY_ROWS = 4
MOST_CLASSES_SEARCHED = 20
# With fewer labelled minority rows than this per class, a search without labels estimates the attribute better.
FEW_MINORITY_ROWS = 5


def _log_likelihoods(
    scores: np.ndarray, classes: np.ndarray, posteriors: np.ndarray, fitted: np.ndarray | slice
) -> np.ndarray:
    """Each row's log-likelihood under each value, up to a constant.

    The model is estimated on the `fitted` rows. `classes` is one-hot.
    """
    scores, size = scores.astype(np.float64), classes.shape[1]
    design = np.hstack([classes, posteriors], dtype=np.float64)[fitted]
    gram, moments = design.T @ design, design.T @ scores[fitted]
    # A row has exactly one value, so the expected product of two different values' indicators is zero.
    gram[size:, size:] = np.diag(design[:, size:].sum(axis=0))
    effects = np.linalg.pinv(gram, 1e-6) @ moments
    noise = (scores[fitted].T @ scores[fitted] - moments.T @ effects) / len(design)
    whitened = effects[size:] @ np.linalg.inv(noise + 1e-8 * np.eye(len(noise)))
    return (scores - classes @ effects[:size]) @ whitened.T - (whitened * effects[size:]).sum(axis=1) / 2


def _scores(ridge: Ridge, classes: np.ndarray, posteriors: np.ndarray) -> np.ndarray:
    """Out-of-fold predictions of class and value. The first of each is left out, since the others imply it."""
    return ridge.fit(np.hstack([classes[:, 1:], posteriors[:, 1:]]))[1]


def complete(components: Components, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fill in each missing value of an attribute with the most likely one.

    Args:
        components: The rows' features, on their principal axes.
        labels: Each row's class.
        values: Each row's attribute value, or `MISSING`.

    Returns:
        A value for every row.
    """
    known = values != MISSING
    if known.all():
        return values
    if (found := _found_values(components, labels, values)) is not None:
        return np.where(known, values, found)
    classes, posteriors = one_hot(labels, labels.max() + 1), one_hot(values, values.max() + 1)
    scores, ridge = _first_scores(components, classes, posteriors, known), components.ridge(PENALTY)
    priors = np.ones((classes.shape[1], posteriors.shape[1]))
    for round_ in range(COMPLETING_ROUNDS):
        if round_:
            scores = _scores(ridge, classes, posteriors)
        evidence = _log_likelihoods(scores, classes, posteriors, slice(None) if round_ else known)[~known]
        for _ in range(5):  # the prior is estimated on the unlabelled rows, whose group shares may differ
            posteriors[~known] = softmax(evidence + np.log(priors)[labels[~known]])
            priors = classes[~known].T @ posteriors[~known] + 0.5
    return posteriors.argmax(axis=1)


def _found_values(components: Components, labels: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """Find the attribute without its labels, if those show few minority rows, and map it to the labels' values.

    Returns None if there are enough minority labels, if nothing is found, or if the labels disagree with it.
    """
    known = values != MISSING
    atypical = (values != _most_common(labels, values))[known]
    if atypical.sum() >= FEW_MINORITY_ROWS * (labels.max() + 1) or not (
        latent := find_latent_attribute(components, labels)
    ):
        return None
    found = _most_common(latent.values, values)
    right = (found == values)[known]
    return found if right.mean() >= 0.9 and 2 * right[atypical].sum() >= atypical.sum() else None


def _most_common(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, the most common known value among the rows with its key."""
    return (one_hot(keys, keys.max() + 1).T @ one_hot(values, values.max() + 1)).argmax(axis=1)[keys]


def _first_scores(
    components: Components, classes: np.ndarray, posteriors: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Scores from a fit on the `known` rows alone."""
    centred = components.scores - components.scores[known].mean(axis=0)
    few = Components.of_centred(centred[known], centred.shape[1])
    few = replace(few, clusters=None if components.clusters is None else components.clusters[known])
    weight, held_out = few.ridge(PENALTY).fit(np.hstack([classes[known, 1:], posteriors[known, 1:]]))
    scores = centred @ (few.axes @ weight)
    scores[known] = held_out
    return scores


@dataclass(frozen=True, eq=False)
class LatentAttribute:
    """An attribute that was found without labels. Each class has one usual value of it.

    Attributes:
        values: Each row's value.
        minority: The positions of the rows that lack their class's usual value, the most certain first.
        loss_ratio: How hard it is to predict, relative to the class. Below one, it is accepted as a shortcut.
    """

    values: np.ndarray
    minority: np.ndarray
    loss_ratio: float


def find_latent_attribute(components: Components, labels: np.ndarray) -> LatentAttribute | None:
    """Search for an attribute that is correlated with the class and much easier to predict.

    Args:
        components: The rows' features, on their principal axes.
        labels: Each row's class.

    Returns:
        The one with the lowest loss ratio. None if no ratio is below one, or if there are too many classes.
    """
    if labels.max() >= MOST_CLASSES_SEARCHED:
        return None
    ridge, found = components.ridge(PENALTY), []
    for usual in _usual_values(components.scores, labels):
        start = nearest_class(components.scores, np.arange(len(labels)), usual)
        for search in SEARCHES:
            found.append(_search(ridge, labels, usual, start, *search))
            if found[-1].loss_ratio < CLEAR_LOSS_RATIO:
                break
    return min(
        (latent for latent in found if latent.loss_ratio < 1),
        key=lambda latent: latent.loss_ratio,
        default=None,
    )


def _usual_values(inputs: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Candidates for each row's usual value.

    Either each class has its own value, or two values split the classes along the axis where they differ most.
    """
    if labels.max() == 1:
        return [labels]
    classes = one_hot(labels, labels.max() + 1)
    means = (classes / classes.sum(axis=0)).T @ inputs
    side = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[0][:, 0] > 0
    return [labels, side.astype(int)[labels]] if 0 < side.sum() < len(side) else [labels]


def _search(
    ridge: Ridge, labels: np.ndarray, usual: np.ndarray, start: np.ndarray, share: float, fixed_rounds: int
) -> LatentAttribute:
    """Run expectation-maximisation from the values `start`, with `share` as the prior of the minority."""
    size = usual.max() + 1
    classes, posteriors = one_hot(labels, labels.max() + 1), one_hot(start, size)
    # The prior is fixed. If it were estimated, it would grow until the attribute marked some large subclass.
    priors = np.where(one_hot(usual, size), 1 - share, share / (size - 1))
    expected = classes.T @ priors
    for round_ in range(SEARCHING_ROUNDS):
        logits = _log_likelihoods(_scores(ridge, classes, posteriors), classes, posteriors, slice(None))
        logits += np.log(priors)
        for _ in range(5 if round_ < fixed_rounds else 0):
            logits += np.log(expected / (classes.T @ softmax(logits) + 1e-9)).clip(-3, 3)[labels]
        before, posteriors = posteriors, softmax(logits)
        if round_ >= fixed_rounds and np.abs(posteriors - before).max() < 0.01:
            break
    values = posteriors.argmax(axis=1)
    minority = np.flatnonzero(values != usual)
    clearest = highest_first(-log_softmax(logits)[minority, usual[minority]])
    enough = len(minority) >= FEWEST_MINORITY_ROWS
    return LatentAttribute(
        values, minority[clearest], _loss_ratio(ridge, usual, values) if enough else np.inf
    )


def _loss_ratio(ridge: Ridge, usual: np.ndarray, values: np.ndarray) -> float:
    """The loss of predicting the attribute over that of predicting the class, scaled so that one is the threshold.

    A search always returns something: with no shortcut, it returns hard rows or an unusual part of one class. A
    real shortcut is far easier to predict than the class, and each class has some rows with the others' values.
    """
    size = usual.max() + 1
    classes, attribute, groups = (
        one_hot(usual, size),
        one_hot(values, size),
        crossed(usual, values[None], size),
    )
    scores = ridge.fit(np.hstack([classes, attribute]))[1]
    class_loss = fit_stacking(scores, usual, size, groups).loss
    attribute_loss = fit_stacking(np.roll(scores, size, axis=1), values, size, groups).loss
    rates = classes.T @ attribute / classes.sum(axis=0)[:, None] * (1 - np.eye(size))
    mutual = np.minimum(rates, rates.T).sum() / rates.sum()
    return float(attribute_loss / class_loss / (0.1 + 0.2 * mutual**2))
