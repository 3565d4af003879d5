"""Turning a verb's Python signature and docstring into the arguments and options of its command."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Option

import embedkit
from embedkit.config import choices, parameter_docs
from embedkit.errors import EmbedkitError

# An option is named after its parameter, except for these.
FLAGS = {
    "output": ("--output", "-o"),
    "backbone": ("--backbone", "-b"),
    "backbones": ("--backbone", "-b"),
    "method": ("--method", "-m"),
    "methods": ("--method", "-m"),
    "attributes": ("--attribute",),
    "map_labels": ("--map-label",),
    "datasets": ("--dataset",),
    "rows": ("--row",),
    "settings": ("--set",),
    "n": ("-n",),
}
METAVARS = {"source": "DATA", "features": "FEATURES.npy", "caches": "CACHE..."}
# Lists that are separated by commas, with the type of an item. Other lists are given by repeating the option.
COMMA_SEPARATED: dict[str, Callable[[str], Any]] = {
    "seeds": int,
    "mean": float,
    "std": float,
    "classes": str,
    "values": str,
    "one_hot": str,
}


@dataclass(frozen=True)
class Verb:
    """A command, which calls a function of the `embedkit` package.

    Attributes:
        summary: One line for `embedkit --help`, which imports no verb.
        function: The name of the function whose parameters the command takes.
        run: Calls it with the parsed parameters as one dictionary, and prints. Its further parameters become
            options too.
        arguments: The parameters that are positional.
        data: The parameter that is built from the options for reading data, if there is one.
        omit: Parameters that the command does not offer.
        required: Parameters that only Python may leave out.
        lists: Parameters that take one value or several in Python, and a list here.
    """

    summary: str
    function: str
    run: Callable[..., None]
    arguments: Sequence[str] = ()
    data: str | None = None
    omit: Collection[str] = ()
    required: Collection[str] = ()
    lists: Collection[str] = ()

    def command(self) -> Callable[..., None]:
        """Build the function that Typer calls. Its signature declares the command's arguments and options."""
        function = getattr(embedkit, self.function)
        own = dict(inspect.signature(function).parameters)
        extra = dict(list(inspect.signature(self.run).parameters.items())[1:])
        reading, docs = _reading_parameters() if self.data else ({}, {})
        docs = parameter_docs(function) | docs | parameter_docs(self.run)
        if self.data not in self.arguments:
            own.pop(self.data or "", None)
        offered = {name: item for name, item in (own | reading | extra).items() if name not in self.omit}

        def command(**given: Any) -> None:
            values = {name: _parsed(name, value) for name, value in given.items() if value is not None}
            extras = {name: values.pop(name) for name in extra if name in values}
            if self.data:
                options = {name: values.pop(name) for name in reading if name in values}
                values[self.data] = _data(values.get(self.data, ""), options)
            self.run(values, **extras)

        order = [*self.arguments, *(name for name in offered if name not in self.arguments)]
        parameters = [self._parameter(offered[name], docs.get(name, "")) for name in order]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    def _parameter(self, parameter: inspect.Parameter, text: str) -> inspect.Parameter:
        """A Python parameter, annotated as a Typer argument or option."""
        name = parameter.name
        default = parameter.empty if name in self.required else parameter.default
        kind = self._type(name, parameter.annotation)
        if allowed := choices(parameter.annotation):
            text += f" One of: {', '.join(allowed)}."
        if name in self.arguments:
            how = Argument(metavar=METAVARS.get(name, name.upper()), help=text)
        else:
            flag = f"--{name.replace('_', '-')}"
            metavar = "<str>" if kind == list[str] else None
            both_ways = kind is bool and default is not False
            text += (
                " Separate them by commas."
                if name in COMMA_SEPARATED
                else " Repeatable." * (kind == list[str])
            )
            how = Option(
                *FLAGS.get(name, [f"{flag}/--no-{flag[2:]}" if both_ways else flag]),
                help=text,
                metavar=metavar,
            )
        default = None if default == () else default
        return inspect.Parameter(
            name, parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, how]
        )

    def _type(self, name: str, annotation: Any) -> Any:
        options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        if name in self.lists or any(get_origin(option) in (Sequence, Mapping) for option in options):
            return str if name in COMMA_SEPARATED else list[str]
        return next((kind for kind in (bool, int, float) if kind in options), str)


def _reading_parameters() -> tuple[dict[str, inspect.Parameter], dict[str, str]]:
    """The fields of `Data`, with an option for each column in place of `columns`; and their descriptions."""
    from embedkit.data.manifest import COLUMNS, Data

    parameters, docs = dict(inspect.signature(Data).parameters), parameter_docs(Data)
    del parameters["source"], parameters["columns"], docs["source"]
    for name in ("map_labels", "bins"):  # their default is a factory
        parameters[name] = parameters[name].replace(default=None)
    for role in COLUMNS:
        name = f"{role}_column"
        parameters[name] = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=str
        )
        docs[name] = f"The column to read as '{role}'."
    return parameters, docs


def _data(source: str, options: dict[str, Any]) -> Any:
    names = [name for name in options if name.endswith("_column")]
    columns = {name.removesuffix("_column"): options.pop(name) for name in names}
    return embedkit.Data(source, columns=columns, **options)


def _parsed(name: str, value: Any) -> Any:
    """Convert an option from the command line's text to the value that the Python function takes."""
    if name == "settings":
        return dict(map(_setting, value))
    if name == "explain":
        return dict(map(_explanation, value))
    if name == "map_labels":
        return _pairs("--map-label", "OLD=NEW", value)
    if name == "bins":
        pairs = _pairs("--bins", "COLUMN=EDGES", value).items()
        return {column: [] if edges.lower() == "none" else edges.split(",") for column, edges in pairs}
    if name == "methods":
        return [method for names in value for method in names.split(",")]
    if name not in COMMA_SEPARATED:
        return value
    try:
        return [COMMA_SEPARATED[name](part.strip()) for part in value.split(",") if part.strip()]
    except ValueError:
        raise EmbedkitError(f"--{name} takes numbers with commas between them, not {value!r}.") from None


def _pairs(flag: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    """Split each as `_explanation` does, but the value may be empty."""
    pairs: dict[str, str] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.*?[^<>])=(.*)", text, re.DOTALL)):
            raise EmbedkitError(f"{flag} takes {form}, not {text!r}.")
        if pairs.setdefault(match[1].strip(), match[2].strip()) != match[2].strip():
            raise EmbedkitError(f"{flag} is given twice for {match[1]!r}. Keep one.")
    return pairs


def _explanation(text: str) -> tuple[str, str]:
    """Split at the first `=` that can end a name, as class names such as `<=50K` and `=1` hold one too."""
    if not (
        match := re.fullmatch(r"(.*?[^<>])=(.*\S.*)", text, re.DOTALL) or re.fullmatch("(.+?)=(.+)", text)
    ):
        raise EmbedkitError(f"--explain takes CLASS=TEXT, not {text!r}.")
    return match[1].strip(), match[2].strip()


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise EmbedkitError(
            f"--set takes NAME=VALUE, not {text!r}. `embedkit list methods --json` shows the names."
        )
    values = [_value(part.strip()) for part in value.split(",")]
    return name.strip(), values if len(values) > 1 else values[0]


def _value(word: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return {"true": True, "false": False}.get(word.lower(), word)
