"""Comparing heads on the same val rows: the winner, a bootstrap interval for its gain, and a test against chance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import BLOCK_VALUES
from embedkit.core.metrics import accuracies
from embedkit.core.sampling import balanced_weights

DRAWS = 2000
TAIL = 0.025  # on each side of a 95% interval
PRIOR_ROWS = 0.5  # Jeffreys' prior: a group with no mistake in a few rows is not known to be perfect
TIE_WITHIN = 3.0  # a difference of fewer standard errors than this may be a tie


@dataclass(frozen=True)
class Change:
    """A metric of the current head and of the head that it is compared with.

    Attributes:
        before: The current head's value.
        after: The other head's value.
        interval: A paired 95% interval for the difference, if one was computed.
    """

    before: float
    after: float
    interval: tuple[float, float] | None = None

    @property
    def difference(self) -> float:
        """`after` minus `before`."""
        return self.after - self.before

    @property
    def reliable(self) -> bool:
        """Whether the whole interval lies above zero."""
        return self.interval is not None and self.interval[0] > 0


def best_alternative(
    correct: np.ndarray,
    groups: Groups,
    rng: np.random.Generator,
    preferred: np.ndarray | None = None,
    eligible: np.ndarray | None = None,
    metric: str = "worst-group",
) -> tuple[int, Change]:
    """Find the best alternative to the current head, with an interval for its gain.

    The interval allows for the minimum over groups and for the choice among all heads, eligible or not.

    Args:
        correct: Each row's `Objective.credit`, as heads × rows, with the current head first.
        groups: The rows' groups.
        rng: For the bootstrap.
        preferred: A mask of heads that, if they beat the current one, win unless another leads by a standard error.
        eligible: A mask of heads. Another wins only if no alternative is eligible. None makes all eligible.
        metric: With any but worst-group, the mean over the groups is compared instead of the minimum.

    Returns:
        The winner's index in `correct`, which is never 0, and the change in the metric.
    """
    observed, counts = accuracies(correct, groups), groups.effective_counts()
    counts = counts[counts > 0]
    errors, draws = _standard_errors(observed, counts), _noise(correct, groups, observed, rng)
    if metric != "worst-group":
        # Either side's mean credit is the whole AUROC, so the two sides' errors add up.
        weight = 1 if metric == "auroc" else 1 / len(counts)
        observed, errors = (
            observed.mean(axis=1, keepdims=True),
            weight * np.linalg.norm(errors, axis=1, keepdims=True),
        )
        draws = (weight * noise.sum(axis=-1, keepdims=True) for noise in draws)
    worst, worst_errors = observed.min(axis=1), errors[np.arange(len(observed)), observed.argmin(axis=1)]
    bonus = (worst_errors * (False if preferred is None else preferred & (worst > worst[0])))[1:]
    handicap = 0 if eligible is None else 2 * ~eligible[1:]
    winner = 1 + int(np.argmax(worst[1:] + bonus - handicap))

    # Near ties, between groups or between heads, may be real ties. Each end of the interval assumes the case
    # that is least favourable to it.
    gaps = observed - worst[:, None]
    tied_gaps = _shrunk_gaps(gaps, np.hypot(errors, worst_errors[:, None]))
    # An accuracy is noisier the nearer it is to one half, so a group that is moved toward a tie is rescaled.
    tied_spread = (
        _standard_errors(worst[:, None] + tied_gaps, counts) / errors if metric == "worst-group" else 1
    )
    behind = worst[1:].max() - worst[1:]
    tied_behind = _shrunk_gaps(behind, np.hypot(worst_errors[1:], worst_errors[winner]))
    overestimates, underestimates = [], []
    for noise in draws:
        # The draws have the skew of one group's accuracy. The minimum of many tied groups has the opposite
        # skew, so both signs are tried.
        noise = np.stack([noise, -noise])
        apart, tied = (noise + gaps).min(axis=-1), (noise * tied_spread + tied_gaps).min(axis=-1)
        overestimates.append(_of_winner(apart[..., 1:], bonus - tied_behind) - tied[..., 0])
        underestimates.append(_of_winner(tied[..., 1:], bonus - behind) - apart[..., 0])
    gain = worst[winner] - worst[0]
    low = gain - np.quantile(np.hstack(overestimates), 1 - TAIL, axis=1).max()
    high = gain - np.quantile(np.hstack(underestimates), TAIL, axis=1).min()
    interval = float(np.clip(low, -1, gain)), float(np.clip(high, gain, 1))
    return winner, Change(float(worst[0]), float(worst[winner]), interval)


def level_with_current(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """For each head, whether its worst-group accuracy is less than a standard error under the current head's.

    Args:
        correct: Whether each prediction is right, as heads × rows, with the current head first.
        groups: The rows' groups.
    """
    observed, counts = accuracies(correct, groups), groups.effective_counts()
    errors = _standard_errors(observed, counts[counts > 0])[np.arange(len(observed)), observed.argmin(axis=1)]
    return observed.min(axis=1) + errors > observed[0].min()


def beats_guessing(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """For each head, whether it is significantly more accurate than any rule that ignores the input.

    With the classes weighted equally, and the groups within each class, all such rules score 1 / classes.

    Args:
        correct: Whether each prediction is right, as heads × rows.
        groups: The rows' groups.
    """
    groups = replace(
        groups, members=groups.members[(np.append(groups.classes, 0)[groups.members] >= 0).all(axis=1)]
    )
    observed, present = accuracies(correct, groups), groups.counts() > 0
    weights = balanced_weights(groups.classes[present])
    variances = _standard_errors(observed, groups.effective_counts()[present]) ** 2
    # Groups of different attributes share their rows, so at worst their errors add up.
    errors = np.sqrt(variances @ weights**2 * len(groups.members))
    chance = 1 / max(2, len(np.unique(groups.classes[present])))
    return observed @ weights - chance > NormalDist().inv_cdf(1 - TAIL / len(correct)) * errors


def _standard_errors(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    smoothed = (shares * counts + 1) / (counts + 2)
    return np.sqrt(smoothed * (1 - smoothed) / counts)


def _shrunk_gaps(gaps: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The smallest gaps that are consistent with the observed ones and their standard errors."""
    return np.maximum(gaps - TIE_WITHIN * errors, 0)


def _of_winner(errors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """In each draw, the estimation error of the head that would have won."""
    return np.take_along_axis(errors, (errors + offsets).argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


def _noise(
    correct: np.ndarray, groups: Groups, observed: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Draw observed minus true accuracy by the Bayesian bootstrap, in blocks of draws × heads × groups.

    All heads and groups share a cluster's weight, which pairs them. Single-row clusters with the same groups
    and outcomes share one draw.
    """
    clusters = np.arange(correct.shape[1]) if groups.clusters is None else groups.clusters
    cluster_of, sizes = np.unique(clusters, return_inverse=True, return_counts=True)[1:]
    shared = np.where(sizes[cluster_of] > 1, cluster_of, -1)
    kinds, copies = np.unique(np.vstack([shared, groups.members, correct]), axis=1, return_counts=True)
    (shared,), members, hits = np.split(kinds, [1, 1 + len(groups.members)])
    singles = np.count_nonzero(shared < 0)
    draw_of = np.append(np.arange(singles), singles + np.unique(shared[singles:], return_inverse=True)[1])
    shapes = np.append(copies[:singles], np.ones(np.count_nonzero(sizes > 1))).astype(np.float64)
    scales = np.where(shared < 0, 1, copies)
    present = np.flatnonzero(groups.counts())
    places = [np.flatnonzero((members == group).any(axis=0)) for group in present]
    prior_scales = groups.counts()[present] / groups.effective_counts()[present]
    size = max(1, BLOCK_VALUES // (len(copies) + observed.size))
    for start in range(0, DRAWS, size):
        draws = min(size, DRAWS - start)
        weights = rng.standard_gamma(shapes, (draws, len(shapes)))[:, draw_of] * scales
        right, wrong = rng.standard_gamma(PRIOR_ROWS, (2, draws, *observed.shape)) * prior_scales
        for group, place in enumerate(places):
            right[..., group] += weights[:, place] @ hits[:, place].T
            wrong[..., group] += weights[:, place] @ (1 - hits[:, place].T)
        yield observed - right / (right + wrong)
