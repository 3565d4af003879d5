"""Dataclasses from parsed TOML, with a message for each key or value that does not fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from embedkit.errors import EmbedkitError, require_choice

T = TypeVar("T")

WORDS: dict[Any, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list in brackets",
    dict: "a table",
}


@contextmanager
def located(where: object) -> Iterator[None]:
    """Begin any message from the block with the place that it is about."""
    try:
        yield
    except EmbedkitError as error:
        raise EmbedkitError(f"{where}: {error}") from None


def build(kind: type[T], table: Mapping[str, Any]) -> T:
    declared = {item.name: item for item in fields(kind)}  # type: ignore[arg-type]
    for key in table:
        require_choice("key", key, declared)
    for name, item in declared.items():
        if name not in table and item.default is MISSING and item.default_factory is MISSING:
            raise EmbedkitError(f"The key {name!r} is missing. Add it.")
    return kind(**{key: _fitted(key, value, declared[key].type) for key, value in table.items()})


def _fitted(key: str, value: Any, kind: Any) -> Any:
    if kind is Any:
        return value
    if isinstance(kind, UnionType):
        return _fitted(key, value, next(option for option in get_args(kind) if option is not NoneType))
    if get_origin(kind) in (tuple, Sequence):
        return tuple(_fitted(key, item, get_args(kind)[0]) for item in _fitted(key, value, list))
    if get_origin(kind) is Mapping:
        items = _fitted(key, value, dict).items()
        return {name: _fitted(f"{key}.{name}", item, get_args(kind)[1]) for name, item in items}
    if is_dataclass(kind):
        table = _fitted(key, value, dict)
        with located(key):
            return build(kind, table)  # type: ignore[arg-type]
    if type(value) is not kind and (kind, type(value)) not in ((float, int), (list, tuple)):
        raise EmbedkitError(f"{key} takes {WORDS[kind]}, not {value!r}.")
    return kind(value)
