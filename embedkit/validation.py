"""Checking values from recipes and from `--set` against the types that dataclasses declare."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from embedkit.errors import EmbedkitError, require_choice

T = TypeVar("T")

# msgspec takes no union with a path, and a path arrives as text anyway.
AS_TEXT: dict[Any, Any] = {str | Path | None: str | None, Sequence[str | Path]: Sequence[str]}


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefix the message of any `EmbedkitError` from the block with a location.

    Args:
        where: The file or key that the block reads.
    """
    try:
        yield
    except EmbedkitError as error:
        raise EmbedkitError(f"{where}: {error}") from None


def build(kind: type[T], table: Mapping[str, Any]) -> T:
    """Make a dataclass from a parsed TOML table.

    Args:
        kind: The dataclass.
        table: Values by field name.

    Raises:
        EmbedkitError: If a key is missing or unknown, or a value has the wrong type.
    """
    values = checked(kind, table, "key")
    for item in fields(kind):  # type: ignore[arg-type]
        if item.name not in values and item.default is item.default_factory is MISSING:
            raise EmbedkitError(f"The key {item.name!r} is missing. Add it.")
    return kind(**values)


def checked(kind: type, values: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Convert values to the types of a dataclass's fields, and return them by name.

    Args:
        kind: The dataclass.
        values: Values for some or all of its fields.
        what: The word for a field in messages, such as "key".

    Raises:
        EmbedkitError: If a name is unknown, or a value has the wrong type.
    """
    import msgspec

    types, converted = get_type_hints(kind), {}
    for name, value in values.items():
        require_choice(what, name, [item.name for item in fields(kind)])
        try:
            converted[name] = msgspec.convert(value, AS_TEXT.get(types[name], types[name]))
        except msgspec.ValidationError as error:
            raise EmbedkitError(f"The {what} {name} cannot be {value!r}. {error}.") from None
    return converted
