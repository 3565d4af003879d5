"""The method `adapt`: a head for the target, from its few labels and its unlabelled rows.

docs/methods.md gives the mathematics.
"""

import numpy as np

from embedkit.core.head import Head, softmax
from embedkit.core.sampling import balanced_weights, capped, evenly
from embedkit.core.task import Fit, NotApplicable, Task
from embedkit.core.threads import one_blas_thread
from embedkit.solvers.ridge import RANK, Components, one_hot

MOST_ROWS = 8192  # of the labelled rows outside the target, of those in it, and of its unlabelled rows
FEWEST_LABELS = 5
# The rows have a mean squared length of one, so these hold for any features.
WHITENING_FLOOR, FIRST_PENALTY, SECOND_PENALTY = 5e-3, 0.1, 2e-3
CLASS_MEANS_WEIGHT = 0.3  # of the directions between the other rows' class means, in the first fit
GUESSED_SHARE, SHARPNESS = (
    0.8,
    10.0,
)  # the weight of the guessed labels in the second fit, and the scale of its logits


@one_blas_thread(scipy_too=True)
def adapt(task: Task) -> Fit:
    """Fit the target's labelled rows along the directions in which it differs from the others, then self-train once.

    Without a target, val stands for it.

    Args:
        task: The features, labels and partition.

    Raises:
        NotApplicable: If the target has too few labelled rows in train and val.
    """
    seen = np.union1d(task.partition.erm, task.partition.held_out)
    target, labelled = task.labels.in_target(seen), task.labels.with_class(seen)
    target = target if len(target) else task.partition.held_out
    if len(np.intersect1d(target, labelled)) < FEWEST_LABELS:
        raise NotApplicable(
            f"under {FEWEST_LABELS} labelled rows stand for deployment. Name them with --target, or label some with "
            "`annotate`."
        )
    known, others = (
        own[capped(task.labels.classes(own), task.random("rows"), MOST_ROWS)]
        for own in (np.intersect1d(target, labelled), labelled)
    )
    unknown = np.setdiff1d(target, labelled)
    unknown, others = unknown[evenly(len(unknown), MOST_ROWS)], np.union1d(others, known)
    task.require_every_class(task.labels.classes(others), "train and val together")
    rows = np.union1d(others, unknown)
    components = Components.of(np.asarray(task.features[rows], np.float32), max(RANK, 2 * task.classes))
    source, inside, pool = (components.scores[np.searchsorted(rows, own)] for own in (others, known, unknown))
    means, whitening = _within_classes(source, task.labels.classes(others), task.classes)
    # A class that the target's labels lack is stood in for by its mean.
    absent = np.setdiff1d(np.arange(task.classes), labels := task.labels.classes(known))
    inside, labels = np.vstack([inside, means[absent]]), np.append(labels, absent)
    targets, weights = one_hot(labels, task.classes), balanced_weights(labels)
    everything = np.vstack([inside, pool])
    basis = _basis(everything, means, whitening)
    first = _ridge(inside @ basis, targets, weights, FIRST_PENALTY / len(labels))
    guessed = np.vstack([targets, softmax(SHARPNESS * first.logits(pool @ basis))])
    shares = guessed / guessed.sum(axis=0) / task.classes
    guessed_weights = shares.sum(axis=1)
    second = _ridge(
        np.vstack([inside, everything]),
        np.vstack([targets, shares / guessed_weights[:, None]]),
        np.append((1 - GUESSED_SHARE) * weights, GUESSED_SHARE * guessed_weights),
        SECOND_PENALTY,
    )
    head = components.on_raw(Head(SHARPNESS * second.weight, SHARPNESS * second.bias))
    return Fit(head, {"labelled rows": len(known), "unlabelled rows": len(unknown)})


def _within_classes(values: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The class means, and a matrix that whitens the variation within the classes."""
    members = one_hot(labels, classes)
    means = members.T @ values / members.sum(axis=0)[:, None]
    residuals = values - means[labels]
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(values))
    return means, axes / np.sqrt(variances.clip(0) + WHITENING_FLOOR)


def _basis(target: np.ndarray, means: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Directions, each as long as the target varies more along it than the classes do; the shortcut is among them."""
    centred = target - target.mean(axis=0)
    whitened = centred @ whitening
    spread = whitening @ (whitened.T @ whitened)
    between = whitening @ ((means - means.mean(axis=0)) @ whitening).T
    lengths = [np.sqrt(((centred @ own) ** 2).sum(axis=1).mean()) or 1.0 for own in (spread, between)]
    return np.hstack([spread / lengths[0], CLASS_MEANS_WEIGHT * between / lengths[1]])


def _ridge(values: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float) -> Head:
    """Weighted ridge regression with a free intercept. The weights sum to one."""
    centre, offset = weights @ values, weights @ targets
    weighted = (values - centre).T * weights
    gram = weighted @ (values - centre) + penalty * np.eye(values.shape[1])
    weight = np.linalg.solve(gram, weighted @ (targets - offset))
    return Head(weight.T, offset - centre @ weight)
