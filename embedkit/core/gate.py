"""The release gate: whether test scores show that every group reaches a given accuracy."""

from collections.abc import Iterator

from embedkit.core.metrics import Scores
from embedkit.errors import some


def gate_failures(scores: Scores, least: float) -> Iterator[str]:
    """Each reason for failing, as words that follow the head's name. A group that was not scored is one."""
    scored = [group for group in (*scores.groups, *scores.checks) if group.count]
    if (worst := min(scored, key=lambda group: group.accuracy)).accuracy < least:
        yield f"has {worst.accuracy:.2%} on [{worst.name}], under {least:.2%}."
    unscored = [*scores.missing_groups, *(group.name for group in scores.checks if not group.count)]
    if unscored:
        yield (
            f"could not be scored on {some(f'[{name}]' for name in unscored)}. "
            "Add readable test rows with that class and attribute."
        )
