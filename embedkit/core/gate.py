"""The release gate: whether a head's test scores show that it meets the user's criteria."""

from collections.abc import Iterator

from embedkit.config import Criteria
from embedkit.core.metrics import Scores
from embedkit.core.objective import METRIC_NAMES
from embedkit.errors import some


def gate_failures(scores: Scores, least: float, criteria: Criteria) -> Iterator[str]:
    """Check scores against the release gate.

    Args:
        scores: A head's test scores.
        least: The lowest value of the metric that passes, from 0 to 1.
        criteria: The metric, and any limit on a rate.

    Yields:
        Each reason for failing, as the rest of a sentence that begins with the head's name.
    """
    yield from broken_limits(scores, criteria)
    if criteria.metric in ("auto", "worst-group"):
        yield from _failing_groups(scores, least, criteria.min_group_size or 0)
    elif (value := scores.value(criteria.metric)) is None:
        yield f"has no {METRIC_NAMES[criteria.metric]}, because test lacks a class."
    elif value < least:
        yield f"has {value:.2%} {METRIC_NAMES[criteria.metric]}, under {least:.2%}."


def _failing_groups(scores: Scores, least: float, fewest: int) -> Iterator[str]:
    """Every group must pass. One under a size that the user has set fails only if its whole interval does."""
    failing = [
        group
        for group in (*scores.groups, *scores.checks)
        if group.count and (group.accuracy if group.count >= fewest else group.interval[1]) < least
    ]
    if failing:
        worst = min(failing, key=lambda group: group.accuracy)
        yield f"has {worst.accuracy:.2%} on [{worst.name}], under {least:.2%}."
    if all(group.count < fewest for group in scores.groups):
        yield f"could not be judged: no group has {fewest:,} test rows. Lower --min-group-size."
    unscored = [*scores.missing_groups, *(group.name for group in scores.checks if not group.count)]
    if unscored and not fewest:
        yield (
            f"could not be scored on {some(f'[{name}]' for name in unscored)}. "
            "Add readable test rows with that class and attribute."
        )


def broken_limits(scores: Scores, criteria: Criteria) -> Iterator[str]:
    """Find the groups whose whole interval lies beyond the limit on a rate.

    Args:
        scores: A head's test scores.
        criteria: The limit, if there is one.

    Yields:
        The rest of a sentence that begins with the head's name.
    """
    most, least = criteria.max_fpr, criteria.min_recall
    for group in scores.rates:
        if most is not None and (rate := group.false_positive_rate) and rate.interval[0] > most:
            yield f"has a false-positive rate of {rate.value:.1%} on [{group.name}], over {most:.1%}."
        if least is not None and (rate := group.recall) and rate.interval[1] < least:
            yield f"has a recall of {rate.value:.1%} on [{group.name}], under {least:.1%}."
