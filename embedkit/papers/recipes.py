"""Reading and checking recipes: TOML files that each describe one table or figure, with its rows and metrics."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.catalog.methods import find_method
from embedkit.errors import EmbedkitError, require_choice, unknown
from embedkit.inputs import KINDS
from embedkit.papers.ablations import Ablation
from embedkit.validation import build, located

# The wheel has the recipes inside the package, and a clone has them beside it.
FOLDER = next(filter(Path.is_dir, (parent / "recipes" for parent in Path(__file__).parents[1:3])))
INHERITED = ("datasets", "seeds", "metrics", "baseline", "sweep_label", "decimals", "credit")


@dataclass(frozen=True)
class Metric:
    """What a column of a table shows.

    Attributes:
        title: The column's heading.
        counts: Whether it counts rows or labels. All other metrics are in percent.
    """

    title: str
    counts: bool = False


METRICS = {
    "worst_group_accuracy": Metric("Worst-group accuracy"),
    "mean_accuracy": Metric("Mean accuracy"),
    "train_weighted_accuracy": Metric("Train-weighted accuracy"),
    "selected_rows_accuracy": Metric("Accuracy on the selected rows"),
    "worst_group_share": Metric("Worst groups' share of the rows"),
    "share_of_gain": Metric("Share of the largest gain"),
    "class_labels": Metric("Class labels read", counts=True),
    "attribute_labels": Metric("Attribute labels read", counts=True),
}

# The kinds of recipe that run no method, with their columns.
FIXED_METRICS = {
    "counts": {
        "class_share": Metric("Class's share"),
        "group_share": Metric("Group's share"),
        "class_given_attribute": Metric("Class given attribute"),
        "train": Metric("Train", counts=True),
        "val": Metric("Val", counts=True),
        "test": Metric("Test", counts=True),
    },
    "history": {"val_accuracy": Metric("Val accuracy")},
}

ALL_METRICS = METRICS | FIXED_METRICS["counts"] | FIXED_METRICS["history"]
ABLATIONS = tuple(item.name for item in fields(Ablation))


@dataclass(frozen=True)
class Published:
    """A figure from a paper.

    Attributes:
        mean: Its value.
        deviation: The number after the ±, if there is one.
        text: The figure as printed, so that no precision is invented.
    """

    mean: float
    deviation: float | None = None
    text: str = ""


@dataclass(frozen=True)
class Row:
    """One `[[rows]]` table of a recipe.

    Attributes:
        name: Its label in tables and plots.
        method: The method to run. With None, no method runs.
        settings: Changes to the method's settings.
        settings_for: Such changes for one benchmark or kind of input, by its name.
        train: Options for fine-tuning first. With None, the backbone stays frozen.
        backbone: The row's own model. None for the dataset's usual one.
        preprocessing: Options of the backbone, such as image_size.
        ablation: The fields of an `Ablation`.
        sweep: One setting or ablation with its values, each of which gets a line.
        reference: Show only this metric, in the column of worst_group_share.
        published: The paper's figures: each metric for each dataset. With a sweep, a list for each value.
        quoted: The paper took those figures from other work.
        series: Decides its colour in a scatter plot.
        family: Decides its marker in a scatter plot.
    """

    name: str
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    settings_for: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    train: Mapping[str, Any] | None = None
    backbone: str | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    ablation: Mapping[str, Any] = field(default_factory=dict)
    sweep: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    reference: str | None = None
    published: tuple[Any, ...] = ()
    quoted: bool = False
    series: str = ""
    family: str = ""

    def __post_init__(self) -> None:
        for settings in (self.settings, *self.settings_for.values()) if self.method else ():
            find_method(self.method or "").using(**settings)
        for key in self.settings_for:
            require_choice("key of settings_for", key, [*KINDS, *BENCHMARKS])
        if self.reference:
            require_choice("reference", self.reference, ("pool_worst_share", "balanced_worst_share"))
        build(Ablation, self.ablation)
        if len(self.sweep) > 1 or not all(self.sweep.values()):
            raise EmbedkitError("sweep takes one key with a list, as in { sizes = [20, 100] }.")


@dataclass(frozen=True)
class Line:
    """A line of the table: a row, at one value of its sweep.

    Attributes:
        row: The row, with that value set.
        x: That value, in percent for an ablation. None without a sweep.
        published: The paper's figures, by dataset and metric.
    """

    row: Row
    x: float | None
    published: Mapping[tuple[str, str], Published]


@dataclass(frozen=True)
class Plot:
    """One `[[plots]]` table of a recipe.

    Attributes:
        kind: bars, lines or scatter.
        metric: What is drawn.
        against: The metric on a scatter plot's horizontal axis.
        rows: The names of the rows to draw. By default, all.
        log: Make the sweep's axis logarithmic.
        title: By default, the recipe's.
    """

    kind: str
    metric: str = "worst_group_accuracy"
    against: str = "mean_accuracy"
    rows: tuple[str, ...] = ()
    log: bool = False
    title: str = ""

    def __post_init__(self) -> None:
        require_choice("kind of plot", self.kind, ("bars", "lines", "scatter"))


@dataclass(frozen=True)
class _File:
    """The keys of a recipe's file.

    Attributes:
        title: The heading of its tables and plots.
        kind: methods, counts for the groups' sizes, or history for val accuracy by epoch.
        credit: The source of the published figures.
        notes: Remarks to print under the tables.
        include: Recipes whose rows come first. The first also supplies the `INHERITED` keys that this one omits.
        datasets: The benchmarks' names.
        seeds: Each row runs once with each.
        metrics: The tables' columns.
        baseline: The row that share_of_gain starts from.
        sweep_label: The heading of the sweep's column and axis.
        decimals: The digits shown after the point.
        defaults: Keys for every row of this file.
        rows: The `[[rows]]` tables, as written.
        plots: The `[[plots]]` tables, as written.
    """

    title: str
    kind: str = "methods"
    credit: str = ""
    notes: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (1, 2, 3)
    metrics: tuple[str, ...] = ("worst_group_accuracy",)
    baseline: str | None = None
    sweep_label: str = ""
    decimals: int = 1
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rows: tuple[Mapping[str, Any], ...] = ()
    plots: tuple[Mapping[str, Any], ...] = ()


@dataclass(frozen=True)
class Recipe(_File):
    """A checked recipe: the keys of its file, with its includes and sweeps expanded.

    Attributes:
        plots: The plots to draw.
        name: The file's name without its suffix.
        lines: The lines of its table, with those of included recipes first.
    """

    plots: tuple[Plot, ...] = ()  # type: ignore[assignment]
    name: str = ""
    lines: tuple[Line, ...] = ()


def recipe_names() -> list[str]:
    """The recipes that come with embedkit: each paper's tables in order, then its figures."""

    def order(name: str) -> tuple[str, bool, int]:
        return name.partition("-")[0], "figure" in name, int("0" + re.sub(r"\D", "", name))

    return sorted((path.stem for path in FOLDER.glob("*.toml")), key=order)


def read_recipe(name: str | Path, parents: tuple[Path, ...] = ()) -> Recipe:
    """Read and check a recipe.

    Args:
        name: A packaged recipe's name, or a TOML file.
        parents: The files that include it, the outermost first.

    Raises:
        EmbedkitError: If the recipe is missing or invalid, or includes itself.
    """
    path = _locate(str(name), parents[-1].parent if parents else Path())
    with located(path.stem if path.parent == FOLDER else path):
        if path.resolve() in parents:
            raise EmbedkitError("it includes itself. Remove it from `include`.")
        table = _parse(path)
        file = build(_File, table)
        included = [read_recipe(other, (*parents, path.resolve())) for other in file.include]
        inherited = {key: getattr(included[0], key) for key in INHERITED if included and key not in table}
        with located("plots"):
            plots = tuple(build(Plot, plot) for plot in file.plots)
        recipe = replace(Recipe(**vars(file)), name=path.stem, plots=plots, **inherited)
        recipe = replace(
            recipe,
            lines=_merged([line for other in included for line in other.lines] + _own_lines(recipe)),
            notes=tuple(dict.fromkeys([*recipe.notes, *(n for other in included for n in other.notes)])),
        )
        return _checked(recipe)


def _locate(name: str, beside: Path) -> Path:
    if name in recipe_names():
        return FOLDER / f"{name}.toml"
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    if path.suffix == ".toml":
        raise EmbedkitError(f"There is no recipe file {path}. Check the path.")
    raise EmbedkitError(f"{unknown('recipe', name, recipe_names())} See `embedkit list recipes`.")


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise EmbedkitError("it is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise EmbedkitError(f"it is not valid TOML: {error}.") from None


def _own_lines(recipe: Recipe) -> list[Line]:
    lines = []
    for number, table in enumerate(recipe.rows, 1):
        with located(f"row {number}"):
            lines += _lines(build(Row, {**recipe.defaults, **table}), recipe)
    for (name, _), count in Counter((line.row.name, line.x) for line in lines).items():
        if count > 1:
            raise EmbedkitError(f"The row {name!r} occurs twice. Give each its own name, or its own sweep.")
    return lines


def _lines(row: Row, recipe: Recipe) -> list[Line]:
    if not row.sweep:
        return [Line(row, None, _published(row.published, recipe))]
    ((key, values),) = row.sweep.items()
    if any(type(value) not in (int, float) for value in values):
        raise EmbedkitError(f"A sweep takes numbers, not {list(values)!r}. Write a row for each instead.")
    if row.published and len(row.published) != len(values):
        raise EmbedkitError(f"published takes a list for each of the sweep's {len(values)} values.")
    part = "ablation" if key in ABLATIONS else "settings"
    return [
        Line(
            replace(row, **{part: {**getattr(row, part), key: value}}),  # type: ignore[arg-type]
            round(100 * value, 6) if key in ABLATIONS else value,
            _published(texts, recipe),
        )
        for value, texts in zip(values, row.published or [()] * len(values), strict=True)
    ]


def _published(texts: Any, recipe: Recipe) -> dict[tuple[str, str], Published]:
    if texts in ((), []):
        return {}
    columns = list(product(recipe.datasets, recipe.metrics))
    if not isinstance(texts, list | tuple) or len(texts) != len(columns):
        raise EmbedkitError(f"published takes {len(columns)} figures: one per metric for each of `datasets`.")
    return {column: _figure(text) for column, text in zip(columns, texts, strict=True) if text != ""}


def _figure(text: Any) -> Published:
    if not (found := re.fullmatch(r"(-?\d+(?:\.\d+)?)(?: *(?:±|\+-) *(\d+(?:\.\d+)?))?", str(text).strip())):
        raise EmbedkitError(f'A published figure is written like "81.9 ± 3.4" or "81.9", not {text!r}.')
    mean, deviation = found.groups()
    return Published(
        float(mean), float(deviation) if deviation else None, " ± ".join(filter(None, found.groups()))
    )


def _merged(lines: list[Line]) -> tuple[Line, ...]:
    """A later row replaces an included one of the same name, and their published figures are combined."""
    merged: dict[tuple[str, float | None], Line] = {}
    for line in lines:
        before = merged.get((line.row.name, line.x), line)
        merged[line.row.name, line.x] = replace(line, published={**line.published, **before.published})
    return tuple(merged.values())


def _checked(recipe: Recipe) -> Recipe:
    require_choice("kind of recipe", recipe.kind, ["methods", *FIXED_METRICS])
    for dataset in recipe.datasets:
        require_choice("benchmark", dataset, BENCHMARKS)
    for metric in recipe.metrics:
        require_choice("metric", metric, METRICS)
    recipe = replace(recipe, metrics=tuple(FIXED_METRICS.get(recipe.kind, recipe.metrics)))
    if not (recipe.seeds and recipe.metrics) or min(*recipe.seeds, recipe.decimals) < 0:
        raise EmbedkitError("It needs a seed and a metric; seeds and decimals cannot be negative.")
    names = [line.row.name for line in recipe.lines]
    if recipe.kind == "methods" and not names:
        raise EmbedkitError("It has no rows. Add a [[rows]] table with a name and a method.")
    if recipe.kind == "history" and (len(names) != 1 or recipe.lines[0].row.train is None):
        raise EmbedkitError("A history takes exactly one row, with a `train` table.")
    if "share_of_gain" in recipe.metrics and recipe.baseline not in names:
        raise EmbedkitError("share_of_gain needs `baseline`, the name of the row that gains start from.")
    for plot in recipe.plots:
        for metric in (plot.metric, plot.against) if plot.kind == "scatter" else (plot.metric,):
            require_choice("metric to plot", metric, recipe.metrics)
        for name in plot.rows:
            require_choice("row to plot", name, dict.fromkeys(names))
    return recipe
