"""What the validation rows say: which head to use, and how sure that is."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import BLOCK_VALUES
from embedkit.core.sampling import balanced_weights

DRAWS = 2000
TAIL = 0.025
PRIOR_ROWS = 0.5  # Jeffreys': a group with no mistake in a few rows is not known to be perfect
TIE_WITHIN = 3.0  # standard errors of a difference


@dataclass(frozen=True)
class Change:
    """A figure of the current head and of its challenger."""

    before: float
    after: float
    interval: tuple[float, float] | None = None  # paired, 95%, for the difference

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def reliable(self) -> bool:
        """Whether the whole interval lies above zero."""
        return self.interval is not None and self.interval[0] > 0


def accuracies(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """From heads × rows to heads × groups, for the groups that have rows."""
    counts = groups.counts()
    return np.array([groups.total(hits) for hits in correct])[:, counts > 0] / counts[counts > 0]


def best_gain(
    correct: np.ndarray,
    groups: Groups,
    rng: np.random.Generator,
    preferred: np.ndarray | None = None,
    eligible: np.ndarray | None = None,
) -> tuple[int, Change]:
    """The winner's place in `correct` (heads × rows, the current head first), and its change.

    A head that is marked as `preferred`, and is ahead of the current one, wins unless another is more than a
    standard error ahead of it. Only `eligible` heads can win, but the interval allows for a choice among all.
    """
    seen, counts = accuracies(correct, groups), groups.effective_counts()
    counts = counts[counts > 0]
    errors = _standard_errors(seen, counts)
    worst, worst_errors = seen.min(axis=1), errors[np.arange(len(seen)), seen.argmin(axis=1)]
    head_start = (worst_errors * (False if preferred is None else preferred & (worst > worst[0])))[1:]
    barred = 0 if eligible is None else 2 * ~eligible[1:]
    winner = 1 + int(np.argmax(worst[1:] + head_start - barred))

    gaps = seen - worst[:, None]
    tied_gaps = _closed(gaps, np.hypot(errors, worst_errors[:, None]))
    tied_spread = _standard_errors(worst[:, None] + tied_gaps, counts) / errors  # noise grows toward a half
    behind = worst[1:].max() - worst[1:]
    tied_behind = _closed(behind, np.hypot(worst_errors[1:], worst_errors[winner]))
    overestimates, underestimates = [], []
    for noise in _noise(correct, groups, seen, rng):
        # The draws are skewed as suits one group's accuracy; the lowest of many ties is skewed the other way.
        noise = np.stack([noise, -noise])
        apart, tied = (noise + gaps).min(axis=-1), (noise * tied_spread + tied_gaps).min(axis=-1)
        overestimates.append(_of_winner(apart[..., 1:], head_start - tied_behind) - tied[..., 0])
        underestimates.append(_of_winner(tied[..., 1:], head_start - behind) - apart[..., 0])
    gain = worst[winner] - worst[0]
    low = gain - np.quantile(np.hstack(overestimates), 1 - TAIL, axis=1).max()
    high = gain - np.quantile(np.hstack(underestimates), TAIL, axis=1).min()
    interval = float(np.clip(low, -1, gain)), float(np.clip(high, gain, 1))
    return winner, Change(float(worst[0]), float(worst[winner]), interval)


def beats_guessing(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """For each head, whether it is surely more accurate than any rule that ignores the input.

    With the classes weighted equally, and the groups within each class, all such rules score one in `classes`.
    """
    seen, present = accuracies(correct, groups), groups.counts() > 0
    weights = balanced_weights(groups.classes[present])
    variances = _standard_errors(seen, groups.effective_counts()[present]) ** 2
    # Groups of different attributes share their rows, so at worst their errors add up.
    errors = np.sqrt(variances @ weights**2 * len(groups.members))
    chance = 1 / max(2, len(np.unique(groups.classes[present])))
    return seen @ weights - chance > NormalDist().inv_cdf(1 - TAIL / len(correct)) * errors


def _standard_errors(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    smoothed = (shares * counts + 1) / (counts + 2)
    return np.sqrt(smoothed * (1 - smoothed) / counts)


def _closed(gaps: np.ndarray, errors: np.ndarray) -> np.ndarray:
    return np.maximum(gaps - TIE_WITHIN * errors, 0)


def _of_winner(errors: np.ndarray, standing: np.ndarray) -> np.ndarray:
    """In each draw, the error of the challenger that would have won."""
    return np.take_along_axis(errors, (errors + standing).argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


def _noise(
    correct: np.ndarray, groups: Groups, seen: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Seen less true accuracy by the Bayesian bootstrap, in blocks of draws × heads × groups.

    All heads and groups share a cluster's weight, which pairs them. Single rows that are alike are drawn as one.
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
    size = max(1, BLOCK_VALUES // (len(copies) + seen.size))
    for start in range(0, DRAWS, size):
        draws = min(size, DRAWS - start)
        weights = rng.standard_gamma(shapes, (draws, len(shapes)))[:, draw_of] * scales
        right, wrong = rng.standard_gamma(PRIOR_ROWS, (2, draws, *seen.shape)) * prior_scales
        for group, place in enumerate(places):
            right[..., group] += weights[:, place] @ hits[:, place].T
            wrong[..., group] += weights[:, place] @ (1 - hits[:, place].T)
        yield seen - right / (right + wrong)
