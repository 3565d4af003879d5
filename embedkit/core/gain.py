"""A paired 95% interval for the gain in worst-group accuracy of the best of several challengers.

The plain difference errs in three ways besides noise. A minimum over groups is too low where groups nearly
tie: that hides some of the challenger's gain, and adds a false one through the current head. And the best of
several challengers looks better than it is. So the whole procedure, minimum and choice included, is replayed
on resampled rows, and the interval inverts the errors that it makes there. Each end of the interval assumes
the near ties that are least favourable to it.
"""

from collections.abc import Iterator

import numpy as np

from embedkit.core.groups import Groups
from embedkit.core.head import BLOCK_VALUES
from embedkit.core.recommendation import Change

DRAWS = 2000
TAIL = 0.025
PRIOR_ROWS = 0.5  # Jeffreys': a group with no mistake in a few rows is not known to be perfect
TIE_WITHIN = 3.0  # standard errors of a difference


def accuracies(correct: np.ndarray, groups: Groups) -> np.ndarray:
    """From heads × rows to heads × groups, for the groups that have rows."""
    counts = groups.counts()
    return np.array([groups.total(hits) for hits in correct])[:, counts > 0] / counts[counts > 0]


def best_gain(
    correct: np.ndarray, groups: Groups, rng: np.random.Generator, preferred: np.ndarray | None = None
) -> tuple[int, Change]:
    """The winner's place in `correct` (heads × rows, the current head first), and its change.

    A head that is marked as `preferred` wins unless another is more than a standard error ahead.
    """
    seen, counts = accuracies(correct, groups), groups.counts()
    counts = counts[counts > 0]
    errors = _standard_errors(seen, counts)
    worst, worst_errors = seen.min(axis=1), errors[np.arange(len(seen)), seen.argmin(axis=1)]
    head_start = (worst_errors * (False if preferred is None else preferred))[1:]
    winner = 1 + int(np.argmax(worst[1:] + head_start))

    gaps = seen - worst[:, None]
    tied_gaps = _closed(gaps, np.hypot(errors, worst_errors[:, None]))
    tied_spread = _standard_errors(worst[:, None] + tied_gaps, counts) / errors  # noise grows toward a half
    behind = worst[1:].max() - worst[1:]
    tied_behind = _closed(behind, np.hypot(worst_errors[1:], worst_errors[winner]))
    flattering, belittling = [], []
    for noise in _noise(correct, groups, seen, rng):
        # The draws are skewed as suits one group's accuracy; the lowest of many ties is skewed the other way.
        noise = np.stack([noise, -noise])
        apart, tied = (noise + gaps).min(axis=-1), (noise * tied_spread + tied_gaps).min(axis=-1)
        flattering.append(_of_winner(apart[..., 1:], head_start - tied_behind) - tied[..., 0])
        belittling.append(_of_winner(tied[..., 1:], head_start - behind) - apart[..., 0])
    gain = worst[winner] - worst[0]
    low = gain - np.quantile(np.hstack(flattering), 1 - TAIL, axis=1).max()
    high = gain - np.quantile(np.hstack(belittling), TAIL, axis=1).min()
    interval = float(np.clip(low, -1, gain)), float(np.clip(high, gain, 1))
    return winner, Change(float(worst[0]), float(worst[winner]), interval)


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

    All heads and groups share a row's weight, which pairs them. Rows that are alike are drawn as one.
    """
    kinds, copies = np.unique(np.vstack([groups.members, correct]), axis=1, return_counts=True)
    members, hits = np.split(kinds, [len(groups.members)])
    places = [np.flatnonzero((members == group).any(axis=0)) for group in np.flatnonzero(groups.counts())]
    size = max(1, BLOCK_VALUES // (len(copies) + seen.size))
    for start in range(0, DRAWS, size):
        draws = min(size, DRAWS - start)
        weights = rng.standard_gamma(copies, (draws, len(copies)))
        right, wrong = rng.standard_gamma(PRIOR_ROWS, (2, draws, *seen.shape))
        for group, place in enumerate(places):
            right[..., group] += weights[:, place] @ hits[:, place].T
            wrong[..., group] += weights[:, place] @ (1 - hits[:, place].T)
        yield seen - right / (right + wrong)
