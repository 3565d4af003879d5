"""Tables for the terminal. Users' names go in as `Text`, so that brackets in them are never markup."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from embedkit.core.metrics import wilson_interval
from embedkit.core.result import Result
from embedkit.core.rows import SPLITS
from embedkit.store.results import Results

MOST_GROUP_COLUMNS = 6


def table(headings: Sequence[str], lines: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """The first `left` columns are words; the others are figures."""
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        built.add_column(Text(heading), justify="left" if index < left else "right", overflow="fold")
    for line in lines:
        built.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in line))
    return built


def percent(values: Sequence[float | None]) -> str:
    """The mean in percent, with the deviation if there are several."""
    known = [100 * value for value in values if value is not None]
    if not known:
        return "–"
    return f"{fmean(known):.1f}" + (f" ± {stdev(known):3.1f}" if len(known) > 1 else "")


def results_view(results: Results) -> RenderableType:
    by_method = {name: results.of(name) for name in results.methods}
    seeds = max(map(len, by_method.values()))
    title = "Test accuracy in %" + (f", mean ± deviation over {seeds} seeds" if seeds > 1 else "")
    headings = ["method", "worst group", "mean", "train-weighted", "class\nlabels", "attribute\nlabels"]
    summary = table(headings, (_summary_line(name, runs) for name, runs in by_method.items()))
    notes = [
        *results.notes,
        *(
            [f"Left out, for want of a head or labels: {', '.join(results.skipped)}."]
            if results.skipped
            else []
        ),
    ]
    return Group(
        Text(title, "bold"),
        summary,
        *_groups_view(results, by_method),
        *(Text(note, "yellow") for note in notes),
    )


def _summary_line(name: str, runs: Sequence[Result]) -> list[str | Text]:
    return [
        name,
        Text(percent([run.test.worst_group_accuracy for run in runs]), "bold"),
        percent([run.test.mean_accuracy for run in runs]),
        percent([run.test.train_weighted_accuracy for run in runs]),
        *(f"{max(run.labels_used[kind] for run in runs):,}" for kind in ("class", "attribute")),
    ]


def _groups_view(results: Results, by_method: Mapping[str, Sequence[Result]]) -> list[RenderableType]:
    groups = results.results[0].test.groups
    accuracies = {
        name: [fmean(run.test.groups[index].accuracy for run in runs) for index in range(len(groups))]
        for name, runs in by_method.items()
    }
    hardest = sorted(
        range(len(groups)), key=lambda index: min(values[index] for values in accuracies.values())
    )
    shown = sorted(hardest[:MOST_GROUP_COLUMNS])

    def cell(values: list[float], index: int) -> Text:
        low, high = wilson_interval(values[index] * groups[index].count, groups[index].count)
        accuracy = f"{100 * values[index]:.0f}", "bold red" if values[index] == min(values) else ""
        return Text.assemble(accuracy, (f" ({100 * low:.0f}–{100 * high:.0f})", "dim"))

    def heading(index: int) -> str:
        name = groups[index].name
        name = name.replace(f", {results.grouped_by[0]}=", "\n", 1) if len(results.grouped_by) == 1 else name
        return f"{name}\nn={groups[index].count:,}"

    title = f"By {' and '.join(['class', *results.grouped_by])}, with 95% intervals"
    if len(shown) < len(groups):
        title += f" (the hardest {len(shown)} of {len(groups)}; --json has all)"
    lines: list[list[str | Text]] = [
        [name, *(cell(values, index) for index in shown)] for name, values in accuracies.items()
    ]
    return [Text(title, "bold"), table(["method", *map(heading, shown)], lines)]


def inspection_view(facts: Mapping[str, Any]) -> RenderableType:
    lines = [[group["name"], *(f"{group[split]:,}" for split in SPLITS)] for group in facts["groups"]]
    lines.append(["all rows", *(f"{facts['splits'][split]:,}" for split in SPLITS)])
    kind = (
        f"features of width {facts['width']:,}"
        if facts["type"] == "cache"
        else f"{facts['inputs'] or 'row'}s"
    )
    title = Text(f"{facts['source']}: {facts['rows']:,} {kind}, {len(facts['classes']):,} classes", "bold")
    counts = table(["group" if facts["attributes"] else "class", *SPLITS], lines)
    return Group(title, counts, *map(Text, _remarks(facts)))


def _remarks(facts: Mapping[str, Any]) -> Iterable[str]:
    provenance = facts.get("provenance", {})
    if provenance:
        tuning = provenance.get("tuning")
        yield f"Backbone: {provenance['backbone']}" + (f", run in {tuning['precision']}" if tuning else "")
        early = ", ".join(facts["early_checkpoints"]) or "none"
        yield f"The model's head: {'stored' if facts['head'] else 'none'}. Early checkpoints: {early}."
    if (seed := facts.get("split_seed", provenance.get("split_seed"))) is not None:
        yield f"There is no split column, so a stratified 60/20/20 split was made with seed {seed}."
    if not facts["attributes"]:
        yield "There is no attribute, so the groups are the classes. Name a column with --attribute."
    for count, words in (
        (facts["without_class"], "rows have no class."),
        (facts["without_attribute"], "rows have no attribute."),
        (
            facts.get("missing_pictures"),
            f"pictures are missing, such as {facts.get('first_missing_picture')}.",
        ),
        (provenance.get("truncated"), "texts were cut to the model's length."),
        (
            len(provenance.get("unreadable", {}).get("rows", ())),
            "unreadable pictures were left out; --json lists them.",
        ),
    ):
        if count:
            yield f"{count:,} {words}"
    yield from facts.get("notes", ())
    if facts.get("verified"):
        yield "Every checksum matches."


def catalog_view(entries: Sequence[Mapping[str, Any]]) -> RenderableType:
    headings = [key for key, value in entries[0].items() if not isinstance(value, dict)]
    lines = (
        [", ".join(e[key]) if isinstance(e[key], list) else str(e[key]) for key in headings] for e in entries
    )
    built = table(headings, lines, left=len(headings))
    built.columns[0].no_wrap = True
    return built
