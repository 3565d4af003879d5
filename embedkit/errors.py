"""The one exception that means "your input needs mending", and help with wording it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class EmbedkitError(ValueError):
    """A fault that the user can mend. The command line prints it without a traceback."""


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items as a list for a message, with a count of the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def unknown(what: str, value: object, choices: Collection[str]) -> EmbedkitError:
    """The error for a name that is not among the choices."""
    near = get_close_matches(str(value), choices, n=3)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {some(choices, 20)}."
    return EmbedkitError(f"Unknown {what} {value!r}. {hint}")


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise unknown(what, value, choices)


def require_positive(what: str, *values: float | None) -> None:
    for value in values:
        if value is not None and not value > 0:
            raise EmbedkitError(f"{what} must be above zero, not {value!r}.")
