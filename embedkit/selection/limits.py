"""Adjusting heads to the user's limits: a threshold for a rate, and a blend with the current head for a cost.

Each works on a method's fold heads, whose out-of-fold predictions show whether the limit holds. The head that is
shipped is their average, because a head that was fitted again could have another scale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.groups import Groups, by_class
from embedkit.core.head import Head
from embedkit.core.objective import positive_class
from embedkit.core.predictions import Predictions
from embedkit.errors import EmbedkitError
from embedkit.selection.cross_validation import CrossValidation

RISK = 0.1  # the chance that a group's true rate breaks the limit
SHARES = np.linspace(0, 1, 21)  # of the new head in a blend
# A blend's cost must be within the limit, and this many standard errors above it must be within one more point.
COST_ERRORS, COST_SLACK = 1.64, 0.01


@dataclass(frozen=True, eq=False)
class Candidate:
    """A method's fold heads, after any adjustment.

    Attributes:
        heads: One for each fold.
        predictions: Their out-of-fold predictions.
        threshold: What was subtracted from the positive class's logit. None if no rate is limited.
        share: The method's share in a blend with the current head.
        before_threshold: Their predictions without the threshold, if there is one.
    """

    heads: Sequence[Head]
    predictions: Predictions
    threshold: float | None = None
    share: float = 1.0
    before_threshold: Predictions | None = None

    @classmethod
    def of(cls, validation: CrossValidation, heads: Sequence[Head], share: float = 1.0) -> "Candidate":
        """Predict out of fold, with a threshold if the goal limits a rate.

        Args:
            validation: The rows, their folds and the goal.
            heads: One for each fold.
            share: The method's share in those heads.
        """
        predictions, features = validation.predict(heads), validation.features
        if not features.goal.has_threshold:
            return cls(heads, predictions, None, share)
        threshold = _threshold(validation, predictions.margins[validation.judged])
        shift = threshold * (np.arange(len(heads[0].bias)) == positive_class(features.rows, features.goal))
        heads = [Head(head.weight, head.bias - shift) for head in heads]
        return cls(heads, validation.predict(heads), threshold, share, predictions)


def _limited(validation: CrossValidation) -> tuple[np.ndarray, Groups, float]:
    """A mask of the judged rows whose mistakes are limited, their groups, and the highest error rate allowed."""
    objective, goal = validation.objective, validation.features.goal
    side = objective.is_positive if goal.max_fpr is None else ~objective.is_positive
    if not side.any():
        raise EmbedkitError(
            f"A threshold needs labelled val rows {'of' if goal.max_fpr is None else 'outside'} the class "
            f"{goal.positive!r}, and there are none. Add some, and repeat `extract`."
        )
    groups = objective.groups.joined(by_class(np.zeros(len(side), int), ("all rows",))).take(side)
    return side, groups, 1 - (goal.min_recall or 0) if goal.max_fpr is None else goal.max_fpr


def allowed_mistakes(count: int, rate: float) -> int:
    """The most mistakes among some rows that still show the error rate to be within a limit. -1 if none would.

    Args:
        count: The number of independent rows.
        rate: The limit.
    """
    from scipy.special import bdtr

    return int(np.count_nonzero(bdtr(np.arange(count + 1), count, rate) <= RISK)) - 1


def _threshold(validation: CrossValidation, margins: np.ndarray) -> float:
    """The most lenient threshold on the positive class's margin that keeps the limit in every group."""
    side, groups, rate = _limited(validation)
    sign = -1 if validation.features.goal.max_fpr is None else 1
    wrongness, cuts = sign * margins[side], []
    for group, (count, effective) in enumerate(zip(groups.counts(), groups.effective_counts(), strict=True)):
        if count:
            mistakes = max(allowed_mistakes(round(effective), rate), 0) * count // round(effective)
            cuts.append(np.sort(wrongness[(groups.members == group).any(axis=0)])[-1 - mistakes])
    # The row at the cut must stay on the right side after rounding to float32.
    return float(sign * (max(cuts) + 1e-4 * np.median(np.abs(margins)) + 1e-6))


def too_small_for_limit(validation: CrossValidation) -> list[str]:
    """The groups with too few val rows to show that the limit on a rate holds, even with no mistake.

    Args:
        validation: The rows and the goal, which must limit a rate.
    """
    _, groups, rate = _limited(validation)
    sizes = zip(groups.names, groups.effective_counts(), strict=True)
    return [name for name, size in sizes if size and allowed_mistakes(round(size), rate) < 0]


@dataclass(frozen=True)
class TradeOff:
    """One blend of the current head and a new one, scored out of fold.

    Attributes:
        share: The new head's share, from 0 to 1.
        value: The metric.
        cost: The loss of accuracy on data like train. Negative for a gain.
        error: The standard error of that loss.
    """

    share: float
    value: float
    cost: float
    error: float

    @classmethod
    def of(cls, validation: CrossValidation, current: Candidate, other: Candidate) -> "TradeOff":
        """Score a candidate against the current head as it is in use, without a threshold.

        Args:
            validation: The rows and the objective. Its `like_train` must not be None.
            current: The current head.
            other: The candidate.
        """
        assert validation.like_train is not None
        weights = validation.like_train / validation.like_train.sum()
        losses = (current.before_threshold or current.predictions).correct.astype(
            float
        ) - other.predictions.correct
        cost, value = (
            float(weights @ losses),
            validation.objective.value(other.predictions.take(validation.judged)),
        )
        # With no loss among a few rows, the error is still that of one.
        error = np.hypot(np.linalg.norm(weights * (losses - cost)), (weights @ weights) * other.share)
        return cls(other.share, value, cost, float(error))

    @property
    def cautious_cost(self) -> float:
        """The cost, with a margin for its error."""
        return self.cost + max(0, COST_ERRORS * self.error - COST_SLACK)

    def within(self, points: float) -> bool:
        """Whether the cautious cost is within a limit.

        Args:
            points: The limit, in points of accuracy.
        """
        return self.cautious_cost <= points / 100 + 1e-9


def blends(validation: CrossValidation, current: Candidate, other: Candidate) -> Iterator[Candidate]:
    """The heads between two, from the other head down to the current one.

    Args:
        validation: The rows, their folds and the goal.
        current: The current head.
        other: A method's head.
    """
    scales = [float(np.median(np.abs(own.predictions.margins))) or 1.0 for own in (current, other)]
    yield other
    for share in SHARES[-2:0:-1].tolist():
        # The logits are mixed at a common scale, so that the shares are evenly spaced in effect.
        mix = share * scales[0] / (share * scales[0] + (1 - share) * scales[1])
        heads = [
            Head((1 - mix) * old.weight + mix * new.weight, (1 - mix) * old.bias + mix * new.bias)
            for old, new in zip(current.heads, other.heads, strict=True)
        ]
        yield Candidate.of(validation, heads, round(share, 2))
    yield replace(current, share=0.0)


def within_cost(
    validation: CrossValidation, current: Candidate, other: Candidate, points: float
) -> Candidate:
    """The blend with the largest share of a method's head that keeps the cost within a limit.

    Args:
        validation: The rows, their folds and the goal.
        current: The current head.
        other: A method's head.
        points: The limit, in points of accuracy on data like train.

    Raises:
        EmbedkitError: If the threshold makes every blend cost more.
    """
    costs = []
    for own in blends(validation, current, other):
        if (scored := TradeOff.of(validation, current, own)).within(points):
            return own
        costs.append(scored.cautious_cost)
    raise EmbedkitError(
        "No head that was tried keeps both the limit on the rate and --max-cost. Relax the rate, or raise --max-cost "
        f"to {np.ceil(1000 * min(costs)) / 10:g}."
    )
