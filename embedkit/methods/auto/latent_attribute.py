"""Filling in an attribute that some or all rows lack, by expectation-maximisation.

The model is that a row's scores are its class's effect, plus its attribute value's effect, plus Gaussian noise.
The scores are out-of-fold ridge predictions of both, so no row can vouch for its own guess.
"""

from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import crossed, nearest_class
from embedkit.core.head import log_softmax, softmax
from embedkit.core.rows import MISSING
from embedkit.core.sampling import highest_first
from embedkit.methods.auto.stacking import fit_stacking
from embedkit.solvers.ridge import Components, Ridge, one_hot

PENALTY = 3.0
COMPLETING_ROUNDS, SEARCHING_ROUNDS = 2, 20
# Each search: the prior share of minority rows, and for how many rounds every class must have just that share.
SEARCHES = ((0.03, 0), (0.04, 10))
CLEAR_LOSS_RATIO = 0.5  # spares the second search
FEWEST_MINORITY_ROWS = 4
MOST_CLASSES_SEARCHED = 20
# With fewer labelled minority rows than this for each class, a search knows the attribute better than they do.
FEW_MINORITY_ROWS = 5


def _log_likelihoods(
    scores: np.ndarray, classes: np.ndarray, beliefs: np.ndarray, fitted: np.ndarray | slice
) -> np.ndarray:
    """Of each row under each value, up to a constant, by the model of the `fitted` rows. `classes` is one-hot."""
    scores, size = scores.astype(np.float64), classes.shape[1]
    design = np.hstack([classes, beliefs], dtype=np.float64)[fitted]
    gram, moments = design.T @ design, design.T @ scores[fitted]
    gram[size:, size:] = np.diag(design[:, size:].sum(axis=0))  # a row has one value, however unsure we are
    effects = np.linalg.pinv(gram, 1e-6) @ moments
    noise = (scores[fitted].T @ scores[fitted] - moments.T @ effects) / len(design)
    whitened = effects[size:] @ np.linalg.inv(noise + 1e-8 * np.eye(len(noise)))
    return (scores - classes @ effects[:size]) @ whitened.T - (whitened * effects[size:]).sum(axis=1) / 2


def _scores(ridge: Ridge, classes: np.ndarray, beliefs: np.ndarray) -> np.ndarray:
    """The first class and the first value are left out, since the others imply them."""
    return ridge.fit(np.hstack([classes[:, 1:], beliefs[:, 1:]]))[1]


def complete(components: Components, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values`, with the likeliest one in place of each that is missing."""
    known = values != MISSING
    if known.all():
        return values
    if (found := _found_values(components, labels, values)) is not None:
        return np.where(known, values, found)
    classes, beliefs = one_hot(labels, labels.max() + 1), one_hot(values, values.max() + 1)
    scores, ridge = _first_scores(components, classes, beliefs, known), components.ridge(PENALTY)
    priors = np.ones((classes.shape[1], beliefs.shape[1]))
    for round_ in range(COMPLETING_ROUNDS):
        if round_:
            scores = _scores(ridge, classes, beliefs)
        evidence = _log_likelihoods(scores, classes, beliefs, slice(None) if round_ else known)[~known]
        for _ in range(5):  # the labelled rows may be mixed quite unlike the rest
            beliefs[~known] = softmax(evidence + np.log(priors)[labels[~known]])
            priors = classes[~known].T @ beliefs[~known] + 0.5
    return beliefs.argmax(axis=1)


def _found_values(components: Components, labels: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """Where the labels show few minority rows: a cue found without them, in their terms, if they bear it out."""
    known = values != MISSING
    odd = (values != _commonest(labels, values))[known]
    if odd.sum() >= FEW_MINORITY_ROWS * (labels.max() + 1) or not (
        latent := find_latent_attribute(components, labels)
    ):
        return None
    found = _commonest(latent.values, values)
    right = (found == values)[known]
    return found if right.mean() >= 0.9 and 2 * right[odd].sum() >= odd.sum() else None


def _commonest(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, the commonest known value among the rows with its key."""
    return (one_hot(keys, keys.max() + 1).T @ one_hot(values, values.max() + 1)).argmax(axis=1)[keys]


def _first_scores(
    components: Components, classes: np.ndarray, beliefs: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Scores from a fit on the `known` rows alone."""
    centred = components.scores - components.scores[known].mean(axis=0)
    few = Components.of_centred(centred[known], centred.shape[1])
    few = replace(few, clusters=None if components.clusters is None else components.clusters[known])
    weight, held_out = few.ridge(PENALTY).fit(np.hstack([classes[known, 1:], beliefs[known, 1:]]))
    scores = centred @ (few.axes @ weight)
    scores[known] = held_out
    return scores


@dataclass(frozen=True, eq=False)
class LatentAttribute:
    """A hidden attribute of which each class has one usual value."""

    values: np.ndarray
    minority: np.ndarray  # positions of the rows with another value, clearest first
    loss_ratio: float  # below one, the cue is taken for real


def find_latent_attribute(components: Components, labels: np.ndarray) -> LatentAttribute | None:
    """The most credible of the cues that the searches end on, if any is credible."""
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
    """Guesses at each row's usual value: one value a class, or two that split the classes where they differ most."""
    if labels.max() == 1:
        return [labels]
    classes = one_hot(labels, labels.max() + 1)
    means = (classes / classes.sum(axis=0)).T @ inputs
    side = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[0][:, 0] > 0
    return [labels, side.astype(int)[labels]] if 0 < side.sum() < len(side) else [labels]


def _search(
    ridge: Ridge, labels: np.ndarray, usual: np.ndarray, start: np.ndarray, share: float, held_rounds: int
) -> LatentAttribute:
    size = usual.max() + 1
    classes, beliefs = one_hot(labels, labels.max() + 1), one_hot(start, size)
    # Left free, the prior grows until the cue is just some large subclass.
    priors = np.where(one_hot(usual, size), 1 - share, share / (size - 1))
    expected = classes.T @ priors
    for round_ in range(SEARCHING_ROUNDS):
        logits = _log_likelihoods(_scores(ridge, classes, beliefs), classes, beliefs, slice(None))
        logits += np.log(priors)
        for _ in range(5 if round_ < held_rounds else 0):
            logits += np.log(expected / (classes.T @ softmax(logits) + 1e-9)).clip(-3, 3)[labels]
        before, beliefs = beliefs, softmax(logits)
        if round_ >= held_rounds and np.abs(beliefs - before).max() < 0.01:
            break
    values = beliefs.argmax(axis=1)
    minority = np.flatnonzero(values != usual)
    clearest = highest_first(-log_softmax(logits)[minority, usual[minority]])
    enough = len(minority) >= FEWEST_MINORITY_ROWS
    return LatentAttribute(
        values, minority[clearest], _loss_ratio(ridge, usual, values) if enough else np.inf
    )


def _loss_ratio(ridge: Ridge, usual: np.ndarray, values: np.ndarray) -> float:
    """A shortcut is far easier to read than the class, and each class has some rows that look like the others.

    A search always ends somewhere; with no shortcut, it ends on hard rows or on an odd corner of one class.
    """
    size = usual.max() + 1
    classes, looks, groups = one_hot(usual, size), one_hot(values, size), crossed(usual, values[None], size)
    scores = ridge.fit(np.hstack([classes, looks]))[1]
    class_loss = fit_stacking(scores, usual, size, groups).loss
    attribute_loss = fit_stacking(np.roll(scores, size, axis=1), values, size, groups).loss
    rates = classes.T @ looks / classes.sum(axis=0)[:, None] * (1 - np.eye(size))
    mutual = np.minimum(rates, rates.T).sum() / rates.sum()
    return float(attribute_loss / class_loss / (0.1 + 0.2 * mutual**2))
