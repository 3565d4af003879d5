"""The recommendation in words, the same in the terminal and in the report."""

from embedkit.core.recommendation import Change, Recommendation


def headline(found: Recommendation) -> str:
    if found.reliable:
        where = "" if found.grouped_by else " in the worst class"
        return f"Use {found.method}: a reliable gain over {found.current}{where}."
    if set(found.guessing) == set(found.candidates):
        return f"No gain: on val, no head does better than guessing. Keep {found.current}."
    if found.challenger in found.guessing:
        return f"No reliable gain: keep {found.current}. On val, no other head does better than guessing."
    if found.worst_group_accuracy.difference > 0:
        return f"No reliable gain over {found.current}: {found.challenger} is ahead, but that may be chance."
    return f"No reliable gain: keep {found.current}."


def changes(found: Recommendation) -> dict[str, Change]:
    named = {
        f"worst-{'group' if found.grouped_by else 'class'} accuracy": found.worst_group_accuracy,
        "mean accuracy": found.mean_accuracy,
        "train-weighted accuracy": found.train_weighted_accuracy,
        "calibration error": found.calibration_error,
    }
    return {name: change for name, change in named.items() if change}


def points(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0.0:+.1f}".replace("-", "−")


def span(change: Change) -> str:
    return " to ".join(map(points, change.interval or ()))


def basis(found: Recommendation) -> str:
    words = f"Judged on {found.rows:,} val rows, out of fold; no test row had a say."
    if (others := len(found.candidates) - 1) > 1:
        words += f" The gain's interval allows for picking the best of {others}."
    if not found.grouped_by:
        words += " Too few val rows have an attribute, so a gain in a hidden minority cannot be seen here."
    return words
