"""The exception for errors in the user's input, and functions that word its messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

LONGEST_LINE, LONGEST_ITEM = 600, 120  # characters


class EmbedkitError(ValueError):
    """An error that the user can fix. The command line prints it without a traceback."""

    def __str__(self) -> str:
        # A message quotes the input, which may be of any length.
        return "\n".join(shortened(line, LONGEST_LINE) for line in super().__str__().split("\n"))


def shortened(text: str, most: int = LONGEST_ITEM) -> str:
    """Return a text on one line, with an ellipsis for its middle if it is long.

    Args:
        text: A value or a line of a message.
        most: The most characters to keep.
    """
    text = text.replace("\n", " ")
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def some(items: Iterable[object], most: int = 5) -> str:
    """Join the first few items with commas, and count the rest, as in "a, b and 3 more".

    Args:
        items: Values to name in a message.
        most: How many to name.
    """
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(map(shortened, words[:most])) + rest


def unknown(what: str, value: object, choices: Collection[str]) -> EmbedkitError:
    """Return the error for a name that is not among the choices, suggesting close matches.

    Args:
        what: What the name stands for, such as "method".
        value: The name that was given.
        choices: The valid names.
    """
    near = get_close_matches(str(value), choices, n=3)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {some(choices, 20)}."
    return EmbedkitError(f"Unknown {what} {value!r}. {hint}")


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Check that a value is among the choices.

    Args:
        what: What the value stands for, for the message.
        value: The value that was given.
        choices: The valid values.

    Raises:
        EmbedkitError: If it is not.
    """
    if value not in choices:
        raise unknown(what, value, choices)


def require_positive(what: str, *values: float | None) -> None:
    """Check that values are above zero.

    Args:
        what: The option's name, for the message.
        *values: The numbers to check. None is accepted.

    Raises:
        EmbedkitError: If one is zero, negative or NaN.
    """
    for value in values:
        if value is not None and not value > 0:
            raise EmbedkitError(f"{what} must be above zero, not {value!r}.")
