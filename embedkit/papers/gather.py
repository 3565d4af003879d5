"""Collecting the outcomes of a recipe's jobs into tables, beside the published figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.config import ModelOptions, Optimization
from embedkit.core.groups import groups_of
from embedkit.core.rows import SPLITS
from embedkit.errors import some
from embedkit.papers.datasets import Dataset
from embedkit.papers.jobs import Done, Outcome
from embedkit.papers.plan import Cell, Plan, known_backbone
from embedkit.papers.recipes import METRICS, Line, Published, Recipe


@dataclass(frozen=True)
class Figure:
    """One cell of a table. Accuracies and shares are in percent, as the papers print them.

    Attributes:
        values: One for each seed that ran.
        published: The paper's figure, if it has one.
    """

    values: tuple[float, ...] = ()
    published: Published | None = None

    @property
    def mean(self) -> float | None:
        """The mean over the seeds. None if none ran."""
        return fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation over the seeds. None with fewer than two."""
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def difference(self) -> float | None:
        """The mean minus the published mean. None if either is missing."""
        return fmean(self.values) - self.published.mean if self.values and self.published else None


@dataclass(frozen=True)
class Entry:
    """One line of a table.

    Attributes:
        name: The name of the recipe's row, or of a group.
        figures: Its cells, by metric.
        x: The value of the sweep, or the epoch in a history. None if there is neither.
        seeds: The seeds that ran.
        quoted: The paper took the published figures from other work.
        series: Decides its colour in a scatter plot.
        family: Decides its marker in a scatter plot.
        parameters: The backbone's number of parameters, if the catalog knows it.
    """

    name: str
    figures: Mapping[str, Figure]
    x: float | None = None
    seeds: tuple[int, ...] = ()
    quoted: bool = False
    series: str = ""
    family: str = ""
    parameters: int | None = None


@dataclass(frozen=True)
class Block:
    """The table of one dataset.

    Attributes:
        dataset: The dataset's title.
        entries: The table's lines.
        star: The sweep's value at which the worst groups are as common as in train. Plots mark it with a star.
    """

    dataset: str
    entries: tuple[Entry, ...]
    star: float | None = None

    @property
    def ran(self) -> bool:
        """Whether anything was computed for this dataset."""
        return any(entry.seeds or any(f.values for f in entry.figures.values()) for entry in self.entries)

    @property
    def has_published(self) -> bool:
        """Whether any cell has a published figure."""
        return any(figure.published for entry in self.entries for figure in entry.figures.values())


@dataclass(frozen=True)
class Reproduction:
    """The outcome of `reproduce`.

    Attributes:
        recipe: The recipe that ran.
        blocks: A table for each dataset.
        notes: Remarks to print under the tables.
        failures: Why some cells that were asked for are empty.
        files: The tables and plots that were written.
    """

    recipe: Recipe
    blocks: tuple[Block, ...]
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()


def gather(plan: Plan, done: Done) -> Reproduction:
    """Build a recipe's tables. A benchmark that was left out keeps its table, with the published figures alone.

    Args:
        plan: What was to run.
        done: What the jobs produced.
    """
    recipe, ran = plan.recipe, {dataset.name: dataset for dataset in plan.datasets}
    names = dict.fromkeys([*(recipe.datasets if set(ran) & set(recipe.datasets) else ()), *ran])
    blocks = []
    for name in names:
        cells = [cell for cell in plan.cells if cell.model.dataset.name == name]
        title = ran[name].title if name in ran else BENCHMARKS[name].title
        if recipe.kind == "counts":
            blocks.append(Block(title, tuple(_counts(recipe, name, ran.get(name)))))
        elif recipe.kind == "history":
            blocks.append(Block(title, tuple(_history(cells, done))))
        else:
            blocks.append(Block(title, _entries(recipe, name, cells, done), _star(cells, done)))
    notes = [*recipe.notes, *_changes(plan), *_job_notes(plan, done)]
    return Reproduction(
        recipe,
        tuple(block for block in blocks if block.entries),
        tuple(dict.fromkeys(notes)),
        tuple(dict.fromkeys(done.failures)),
    )


def _finished(cells: Sequence[Cell], done: Done) -> list[tuple[Cell, Outcome]]:
    return [(c, done.outcomes[c.probe.key]) for c in cells if c.probe and c.probe.key in done.outcomes]


def _entries(recipe: Recipe, dataset: str, cells: Sequence[Cell], done: Done) -> tuple[Entry, ...]:
    finished = _finished(cells, done)
    by_line = [(line, [(c, outcome) for c, outcome in finished if c.line is line]) for line in recipe.lines]
    entries = [_entry(line, recipe, dataset, outcomes) for line, outcomes in by_line]
    if "share_of_gain" in recipe.metrics:
        means = [fmean(_values(found, "worst_group_accuracy")) if found else None for _, found in by_line]
        entries = _with_gains(entries, means, recipe.baseline)
    # Rows that only quote another paper are dropped for data that the paper did not use.
    return tuple(
        entry
        for entry, line in zip(entries, recipe.lines, strict=True)
        if line.row.method or dataset in recipe.datasets
    )


def _values(outcomes: Sequence[tuple[Cell, Outcome]], source: str | None) -> tuple[float, ...]:
    scale = 1 if source in METRICS and METRICS[source].counts else 100
    found = (outcome.figures.get(source or "") for _, outcome in outcomes)
    return tuple(scale * value for value in found if value is not None)


def _entry(line: Line, recipe: Recipe, dataset: str, outcomes: Sequence[tuple[Cell, Outcome]]) -> Entry:
    row = line.row
    sources = (
        {"worst_group_share": row.reference} if row.reference else {name: name for name in recipe.metrics}
    )
    figures = {
        metric: Figure(_values(outcomes, sources.get(metric)), line.published.get((dataset, metric)))
        for metric in recipe.metrics
    }
    known = known_backbone(outcomes[0][0].model.spec.name if outcomes else row.backbone or "")
    seeds = tuple(cell.seed for cell, _ in outcomes)
    return Entry(
        row.name,
        figures,
        line.x,
        seeds,
        row.quoted,
        row.series,
        row.family,
        known.parameters if known else None,
    )


def _with_gains(entries: list[Entry], means: Sequence[float | None], baseline: str | None) -> list[Entry]:
    """Each mean's gain over the baseline's, as a share of the largest gain. With no gain there is no share."""
    start = next(mean for entry, mean in zip(entries, means, strict=True) if entry.name == baseline)
    best = max((mean for mean in means if mean is not None), default=0)
    if start is None or best <= start:
        return entries

    def gained(entry: Entry, mean: float) -> Entry:
        figure = replace(entry.figures["share_of_gain"], values=(100 * (mean - start) / (best - start),))
        return replace(entry, figures={**entry.figures, "share_of_gain": figure})

    return [
        entry if mean is None else gained(entry, mean) for entry, mean in zip(entries, means, strict=True)
    ]


def _star(cells: Sequence[Cell], done: Done) -> float | None:
    swept = _finished([cell for cell in cells if "worst_share" in cell.line.row.sweep], done)
    shares = _values(swept, "train_worst_share")
    return 100 * fmean(shares) / fmean(_values(swept, "balanced_worst_share")) if shares else None


def _history(cells: Sequence[Cell], done: Done) -> Iterator[Entry]:
    found: dict[str, dict[int, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        for epoch in done.runs[cell.model.key].history() if cell.model.key in done.runs else ():
            for group in epoch["val"]["groups"] if epoch["val"] else ():
                found[group["name"]][epoch["epoch"]][cell.seed] = 100 * group["accuracy"]
    for name, epochs in found.items():
        for number, by_seed in epochs.items():
            yield Entry(name, {"val_accuracy": Figure(tuple(by_seed.values()))}, number, tuple(by_seed))


def _counts(recipe: Recipe, name: str, dataset: Dataset | None) -> Iterator[Entry]:
    known = BENCHMARKS[name].group_counts if name in recipe.datasets else {}
    ours = dict(_composition(dataset)) if dataset else {}
    for group in dict.fromkeys([*known, *ours]):
        theirs = {
            split: Published(n, None, f"{n:,}")
            for split, n in zip(SPLITS, known.get(group, ()), strict=False)
        }
        found = ours.get(group, {})
        yield Entry(
            group, {m: Figure((found[m],) if m in found else (), theirs.get(m)) for m in recipe.metrics}
        )


def _composition(dataset: Dataset) -> Iterator[tuple[str, dict[str, float]]]:
    """Each group's counts, and its shares of train."""
    rows = dataset.rows
    groups = groups_of(rows)
    counts = {split: groups.take(rows.in_split(split)).counts() for split in SPLITS}
    labels = rows.labels.codes[rows.in_split("train")]
    labels = labels[labels >= 0]
    # What follows the class in a group's name is its attribute value.
    values = np.array(
        [name[len(rows.classes[c]) :] for name, c in zip(groups.names, groups.classes, strict=True)]
    )
    for index, name in enumerate(groups.names):
        figures = {split: float(counts[split][index]) for split in SPLITS}
        for metric, part, whole in (
            ("class_share", np.sum(labels == groups.classes[index]), len(labels)),
            ("group_share", figures["train"], len(labels)),
            ("class_given_attribute", figures["train"], counts["train"][values == values[index]].sum()),
        ):
            figures |= {metric: float(100 * part / whole)} if whole else {}
        yield name, figures


def _changes(plan: Plan) -> Iterator[str]:
    """Notes on whatever differs from the recipe's own settings and data."""
    choices = plan.choices
    options = choices.only(Optimization) | choices.only(ModelOptions) | {"precision": choices.precision}
    given = [f"{name} = {value}" for name, value in options.items() if value not in (None, "auto")]
    given += [f"backbone {name}" for name in choices.backbones]
    given += [f"weights {choices.weights}"] * (choices.weights != "v1")
    if given and plan.cells:
        yield f"Chosen for this run: {'; '.join(given)}."
    for dataset in plan.datasets:
        if dataset.benchmark and not dataset.data.check_counts:
            yield f"{dataset.title}: the counts were not checked, so this may not be the whole benchmark."
        if not dataset.benchmark and plan.cells:
            yield f"{dataset.title} is not a benchmark: training and methods start from embedkit's defaults."


def _job_notes(plan: Plan, done: Done) -> Iterator[str]:
    seeds: dict[tuple[str, tuple[str, ...]], set[int]] = defaultdict(set)
    for cell, outcome in _finished(plan.cells, done):
        dataset = cell.model.dataset
        if not cell.line.row.ablation:  # an ablation withholds rows on purpose, so its warnings are expected
            yield from (f"{dataset.title}: {note}" for note in outcome.notes)
        if outcome.worst and not dataset.standard:
            seeds[dataset.title, outcome.worst].add(cell.seed)
    for (title, worst), found in seeds.items():
        names = some((f"[{name}]" for name in worst), 20)
        yield f"{title}: ERM's worst groups on val, for seed {some(sorted(found), 20)}: {names}."
