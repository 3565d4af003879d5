"""A Sphinx extension that replaces each `<!-- generated: NAME -->` in a page with reference text from the code."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import typer
from sphinx.application import Sphinx

import embedkit
from embedkit import estimators
from embedkit.api.annotate import Questions
from embedkit.api.predict import Predictions
from embedkit.catalog.backbones import MEHTA, SUGGESTED
from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark
from embedkit.catalog.methods import METHODS
from embedkit.cli import make_app
from embedkit.cli.verbs import VERBS
from embedkit.config import parameter_docs
from embedkit.core.labels import Labels
from embedkit.core.metrics import GroupScore, Scores
from embedkit.core.rates import GroupRates, Rate
from embedkit.core.rows import Rows
from embedkit.core.splits import Partition
from embedkit.papers.ablations import Ablation
from embedkit.papers.gather import Reproduction
from embedkit.papers.recipes import METRICS, Plot, Row, _File
from embedkit.report.card import Exported
from embedkit.selection.bootstrap import Change
from embedkit.selection.evaluation import Result
from embedkit.selection.limits import TradeOff
from embedkit.selection.recommendation import Recommendation
from embedkit.store.cache import Cache, Description
from embedkit.store.results import Comparison, Results
from embedkit.store.run import Run

MARKER = re.compile(r"<!-- generated: (\w+) -->")

# Classes that the package's functions return or pass to a method, but that it does not export.
RETURNED = (
    *(Cache, Description, Rows, Run, Questions, Exported, Predictions, Reproduction),
    *(Results, Result, Scores, GroupScore, Recommendation, Change, Comparison, Labels, Partition),
    *(GroupRates, Rate, TradeOff),
)


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"|{'|'.join(map(str, row))}|" for row in [headings, ["---"] * len(headings), *rows])


def _code(names: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _settings(settings: Mapping[str, Any]) -> str:
    """Settings as `--set` takes them."""
    lists = {name: value if isinstance(value, tuple | list) else [value] for name, value in settings.items()}
    return " ".join(f"`{name}={','.join(map(str, values))}`" for name, values in lists.items())


def _commands() -> Iterator[str]:
    for verb in VERBS:
        command = typer.main.get_command(make_app(verb)).commands[verb]
        context = command.context_class(command, info_name=verb)
        yield f"## {verb}"
        yield command.help
        yield f"```text\nembedkit {verb} {' '.join(command.collect_usage_pieces(context))}\n```"
        for parameter in command.params:
            usage, text = parameter.get_help_record(context)
            yield f"`{' '.join(usage.split())}`\n: {text}"


def _methods() -> Iterator[str]:
    yield "## Methods"
    yield "`probe` runs those in bold by default. In the labels, the role `erm` is train."
    rows = []
    for entry in embedkit.list_catalog("methods"):
        method = METHODS[entry["name"]]
        name = f"**{method.name}**" if method.default else method.name
        settings = f"{_settings(entry['settings'])} Seeds: {', '.join(map(str, method.seeds))}"
        rows.append([name, entry["summary"], _code(entry["fits on"]), settings])
    yield _table(["Method", "Summary", "Labels", "Defaults"], rows)
    yield "### Settings"
    users: dict[tuple[str, str], list[str]] = {}
    for method in METHODS.values():
        meanings = parameter_docs(type(method.fit))
        for setting in method.settings:
            users.setdefault((setting, meanings[setting]), []).append(method.name)
    yield _table(
        ["Setting", "Meaning", "Methods"],
        ([f"`{setting}`", meaning, ", ".join(names)] for (setting, meaning), names in sorted(users.items())),
    )


def _backbones() -> Iterator[str]:
    yield "## Backbones"
    yield _table(
        ["Name", "Inputs", "Width", "Licence"],
        ([f"`{row.name}`", row.inputs, row.width, row.licence] for row in SUGGESTED),
    )
    yield "### In Mehta et al."
    yield _table(
        ["Table", "Name", "Width", "Resize, crop", "Licence"],
        (
            [
                row.table,
                f"`{row.name}`",
                row.width,
                f"{row.resize}, {row.crop} {row.interpolation}",
                row.licence,
            ]
            for row in MEHTA
        ),
    )


def _benchmark(benchmark: Benchmark) -> Iterator[str]:
    facts = {
        "Credit": f"[{benchmark.credit}]({benchmark.homepage})",
        "Terms": benchmark.licence,
        "Inputs": f"{benchmark.rows:,} {benchmark.kind}s in {len(benchmark.group_counts)} groups",
        "Classes": _code(benchmark.classes),
        "Attributes": "; ".join(
            f"`{name}`: {', '.join(values)}" for name, values in benchmark.attributes.items()
        ),
        "Files": ", ".join(
            f"`{item.file}`" + (f" ({item.size / 1e6:,.0f} MB)" if item.size else "")
            for item in benchmark.downloads
        ),
        "LaBonte's backbone": f"`{benchmark.backbone}` {_settings(benchmark.preprocessing)}",
        "LaBonte's ERM": _settings(benchmark.training),
        **{f"LaBonte's {step}": _settings(values) for step, values in benchmark.method_settings.items()},
    }
    yield f"### {benchmark.name}"
    yield "\n".join(f"- **{name}:** {value}" for name, value in facts.items())


def _catalog() -> Iterator[str]:
    yield from _methods()
    yield from _backbones()
    yield "## Benchmarks"
    for benchmark in BENCHMARKS.values():
        yield from _benchmark(benchmark)
    yield "## Recipes"
    yield _table(
        ["Name", "Shows"], ([f"`{r['name']}`", r["title"]] for r in embedkit.list_catalog("recipes"))
    )
    for part, keys in {"a recipe": _File, "a row": Row, "an ablation": Ablation, "a plot": Plot}.items():
        yield f"### Keys of {part}"
        yield _table(["Key", "Meaning"], ([f"`{key}`", text] for key, text in parameter_docs(keys).items()))
    yield "### Metrics"
    yield _table(["Name", "Shows"], ([f"`{name}`", metric.title] for name, metric in METRICS.items()))


def _autodoc(module: str, name: str, documented: Any) -> str:
    if inspect.isfunction(documented):
        return f"```{{eval-rst}}\n.. autofunction:: {module}.{name}\n```"
    return f"```{{eval-rst}}\n.. autoclass:: {module}.{name}\n   :members:\n```"


def _api() -> Iterator[str]:
    exported = {name: getattr(embedkit, name) for name in embedkit.__all__}
    for heading, belongs in (("Functions", inspect.isfunction), ("Classes", inspect.isclass)):
        yield f"## {heading}"
        yield from (_autodoc("embedkit", name, item) for name, item in exported.items() if belongs(item))
    yield "## Returned objects"
    yield from (_autodoc(item.__module__, item.__name__, item) for item in RETURNED)
    yield "## scikit-learn"
    yield from (_autodoc(estimators.__name__, name, getattr(estimators, name)) for name in estimators.__all__)


PARTS = {"commands": _commands, "catalog": _catalog, "api": _api}


def _fill(app: Sphinx, page: str, source: list[str]) -> None:
    source[0] = MARKER.sub(lambda found: "\n\n".join(PARTS[found[1]]()), source[0])


def _annotate_verb(app: Sphinx, documented: Any, bound_method: bool) -> None:
    """Autodoc prefers `__annotations__`, where a verb made by `config.takes` has only type variables."""
    if inspect.isfunction(documented) and (signature := getattr(documented, "__signature__", None)):
        documented.__annotations__ = {"return": signature.return_annotation}


def setup(app: Sphinx) -> None:
    """Register the extension."""
    app.connect("source-read", _fill)
    app.connect("autodoc-before-process-signature", _annotate_verb)
