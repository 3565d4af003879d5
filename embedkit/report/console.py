"""Tables for the terminal. Users' names go in as `Text`, so that brackets in them are never markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from embedkit.core.metrics import GroupScore
from embedkit.core.objective import METRIC_NAMES
from embedkit.core.rows import SPLITS
from embedkit.inputs import preprocessing_in_words
from embedkit.report import wording
from embedkit.report.wording import over_seeds, percent, summary_cells
from embedkit.selection.evaluation import Result
from embedkit.store.findings import Findings
from embedkit.store.results import UNCHANGED, Comparison, Results

MOST_GROUP_COLUMNS = 6
MOST_LINES, MOST_SLICES = 100, 20
BAR_WIDTH = 20


def table(headings: Sequence[str], lines: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """Return a table in the style that all commands share.

    Args:
        headings: The column titles.
        lines: The cells of each row. Strings are never read as markup.
        left: How many leading columns are aligned left. The others hold figures, and are aligned right.
    """
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        built.add_column(Text(heading), justify="left" if index < left else "right", overflow="fold")
    for line in lines:
        built.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in line))
    return built


def results_view(results: Results) -> RenderableType:
    """Return what `probe` prints for one cache: the methods, the groups, the notes and the verdict.

    Args:
        results: The results. With one method, its groups are listed in full, the worst first.
    """
    by_method = {name: results.of(name) for name in results.methods}
    further = [metric for metric in ("balanced", "auroc") if metric == results.goal.metric]
    lines = [_summary_line(name, runs, further) for name, runs in by_method.items()]
    varies = any("±" in str(cell) for line in lines for cell in line[1:])
    seeds = max(map(len, by_method.values()))
    title = "Test accuracy in %" + (f", mean ± standard deviation over {seeds} seeds" if varies else "")
    headings = [
        "method",
        *(METRIC_NAMES[metric].removesuffix(" accuracy") for metric in further),
        "worst group" if results.grouped_by else "worst class",
        "mean",
        "train-weighted",
        "class\nlabels",
        "attribute\nlabels",
    ]
    by_reason: dict[str, list[str]] = {}
    for name, reason in results.skipped.items():
        by_reason.setdefault(reason.removeprefix(f"{name} cannot run: "), []).append(name)
    notes = [*results.notes, *(f"Left out {', '.join(names)}: {why}" for why, names in by_reason.items())]
    return Group(
        Text(title, "bold"),
        table(headings, lines),
        *(_groups_view(results) if len(by_method) > 1 else _single_method_view(results)),
        *(_groups_view(results, inferred=True) if results.shows_inferred else []),
        *_estimates_view(results),
        *_audit_view(results),
        *_rates_view(results),
        *_confusion_view(results),
        *(Text(note, "yellow") for note in notes),
        *_verdict_view(results),
    )


def _summary_line(name: str, runs: Sequence[Result], further: Sequence[str]) -> list[str | Text]:
    first, *others = (
        *(percent([run.test.value(metric) for run in runs]) for metric in further),
        *summary_cells(runs),
    )
    return [name, Text(first, "bold"), *others]


def _groups_title(results: Results) -> str:
    return f"By class{' and ' if results.grouped_by else ''}{' or '.join(results.grouped_by)}, with 95% intervals"


def _interval(group: GroupScore) -> str:
    return wording.interval(group.interval)


def _single_method_view(results: Results) -> list[RenderableType]:
    """Every group of one method, the worst first."""
    small = set(results.results[0].test.small_groups)
    groups = sorted(over_seeds(results.results), key=lambda group: (group.name in small, group.accuracy))

    def line(group: GroupScore) -> list[str | Text]:
        style = "dim" if group.name in small else "bold red" if group.accuracy == groups[0].accuracy else ""
        bar = ("█" * round(BAR_WIDTH * group.accuracy)).ljust(BAR_WIDTH, "·")
        accuracy = Text(percent([group.accuracy]), style)
        return [
            Text(group.name, style),
            f"{group.count:,}",
            accuracy,
            _interval(group),
            Text(bar, style or "dim"),
        ]

    overlap = "; each row counts once for each attribute" if len(results.grouped_by) > 1 else ""
    cut = f" (the worst {MOST_LINES} of {len(groups):,}; --json has all)" if len(groups) > MOST_LINES else ""
    return [
        Text(_groups_title(results) + overlap + cut, "bold"),
        table(["group", "rows", "accuracy", "interval", ""], map(line, groups[:MOST_LINES])),
    ]


def _groups_view(results: Results, inferred: bool = False) -> list[RenderableType]:
    scores = {name: over_seeds(results.of(name), inferred) for name in results.methods}
    groups = next(iter(scores.values()))
    small = set(results.results[0].test.small_groups)
    hardest = sorted(
        range(len(groups)),
        key=lambda index: (groups[index].name in small, min(own[index].accuracy for own in scores.values())),
    )
    shown = sorted(hardest[:MOST_GROUP_COLUMNS])

    def cell(own: list[GroupScore], index: int) -> Text:
        worst = min(own, key=lambda group: (group.name in small, group.accuracy))
        style = "bold red" if own[index].accuracy == worst.accuracy else ""
        return Text.assemble(
            (f"{100 * own[index].accuracy:.0f}", style), (f" ({_interval(own[index])})", "dim")
        )

    def heading(index: int) -> str:
        name = groups[index].name
        name = name.replace(f", {results.grouped_by[0]}=", "\n", 1) if len(results.grouped_by) == 1 else name
        name = "\n".join(name.rsplit(", ", 1)) if inferred else name
        return f"{name}\nn={groups[index].count:,}"

    title = "By inferred group, with 95% intervals" if inferred else _groups_title(results)
    if len(shown) < len(groups):
        title += f" (the hardest {len(shown)} of {len(groups)}; --json has all)"
    lines: list[list[str | Text]] = [
        [name, *(cell(own, index) for index in shown)] for name, own in scores.items()
    ]
    return [Text(title, "bold"), table(["method", *map(heading, shown)], lines)]


def _by_head_view(
    title: str, count: str, by_head: Mapping[str, Sequence[GroupScore]]
) -> list[RenderableType]:
    groups = sorted(zip(*by_head.values(), strict=True), key=lambda same: same[-1].accuracy)
    lines = (
        [
            same[0].name,
            f"{same[0].count:,}",
            *(f"{100 * group.accuracy:.0f} ({_interval(group)})" for group in same),
        ]
        for same in groups[:MOST_SLICES]
    )
    cut = (
        f" (the worst {MOST_SLICES} of {len(groups):,}; --json has all)" if len(groups) > MOST_SLICES else ""
    )
    return [Text(title + cut, "bold"), table(["group", count, *by_head], lines)] if groups else []


def _estimates_view(results: Results) -> list[RenderableType]:
    title = "Val accuracy in %, estimated from the answers, with 95% intervals"
    return _by_head_view(title, "answers", wording.estimates(results))


def _audit_view(results: Results) -> list[RenderableType]:
    return _by_head_view("Further groups, which decide nothing", "rows", results.audit)


def _rates_view(results: Results) -> list[RenderableType]:
    run = results.shipped or results.results[0]
    if not (lines := wording.rate_lines(run.test)):
        return []
    title = f"{run.method} detecting {results.goal.positive!r} on test, in %, with 95% intervals"
    shown = (
        lines if len(lines) <= MOST_LINES else [*lines[:MOST_LINES], ["and more; --json has all"], lines[-1]]
    )
    return [
        Text(title, "bold"),
        table(wording.RATE_HEADINGS, shown),
        *map(Text, wording.limits(results.goal)),
    ]


def _confusion_view(results: Results) -> list[RenderableType]:
    if len(results.methods) > 1 or not results.confusion:
        return []
    headings, *lines = wording.confusion_table(results.confusion[results.methods[0]], results.classes)
    return [Text("Test rows by true and predicted class", "bold"), table(headings, lines)]


def findings_view(findings: Findings) -> RenderableType:
    """Return what `discover` prints: the slices, the worst first.

    Args:
        findings: What it found.
    """
    lines: list[list[str | Text]] = [
        [
            f"{number}. {wording.failure(own)}",
            f"{len(own.ids):,}",
            f"{own.measured:,}",
            Text(percent([own.accuracy]), "bold red"),
            wording.interval(own.interval),
            percent([own.rest_accuracy]),
        ]
        for number, own in enumerate(findings.slices[:MOST_SLICES], 1)
    ]
    if len(findings.slices) > MOST_SLICES:
        lines.append([f"and {len(findings.slices) - MOST_SLICES:,} more; --json has all"])
    headings = ["slice", "rows", "measured\non", "accuracy\nin %", "95%\ninterval", "rest of\nthe class"]
    return Group(
        Text(wording.findings_headline(findings), "bold"),
        *([table(headings, lines)] if lines else []),
        Text(wording.findings_basis(findings), "dim"),
    )


def _verdict_view(results: Results) -> list[RenderableType]:
    caveats: list[RenderableType] = [Text(caveat, "bold red") for caveat in results.caveats]
    if (recommendation := results.recommendation) is None:
        return caveats
    current = recommendation.current
    thresholds = (
        f"Each head has a threshold, {current} too. {current}{UNCHANGED} is the current head without one."
    )
    lines = (
        [name, percent([c.before]), percent([c.after]), wording.points(c.difference), wording.span(c)]
        for name, c in wording.changes(recommendation).items()
    )
    return [
        Text(),
        *caveats,
        Text(wording.headline(recommendation), "bold green" if recommendation.reliable else "bold yellow"),
        table(
            ["on val, in %", recommendation.current, recommendation.challenger, "change", "95% interval"],
            lines,
        ),
        Text(wording.basis(recommendation), "dim"),
        *[Text(thresholds, "yellow")] * results.goal.has_threshold,
    ]


def comparison_view(comparison: Comparison) -> RenderableType:
    """Return what `probe` prints for several caches: each one's results, then which is best on val.

    Args:
        comparison: The results. Without a `gain`, the caches are not compared.
    """
    parts: list[RenderableType] = []
    for name, results in comparison.results.items():
        parts += [Text(name, "bold underline"), results_view(results), Text()]
    if comparison.gain is None:
        return Group(*parts)
    lines = (
        [name, method, percent([value]), *summary_cells(comparison.results[name].of(method))[:2]]
        for name, (method, value) in comparison.leaders.items()
    )
    gain, first = comparison.gain, next(iter(comparison.results.values())).recommendation
    metric = wording.metric_name(first) if first else METRIC_NAMES["worst-group"]
    words = (
        f"Best on val: {comparison.best}. {comparison.challenger} against {next(iter(comparison.results))}: "
        f"{wording.points(gain.difference)} points in {metric} (95% interval {wording.span(gain)})"
        f"{'' if gain.reliable and comparison.best == comparison.challenger else ', so no reliable gain'}."
    )
    headings = ["cache", "best method", f"val\n{metric}", "test\nworst group", "test\nmean"]
    return Group(
        *parts, Text("The caches, in %", "bold"), table(headings, lines, left=2), Text(words, "bold")
    )


def inspection_view(facts: Mapping[str, Any]) -> RenderableType:
    """Return what `inspect` prints: the count of rows by group and split, then remarks.

    Args:
        facts: What `embedkit.inspect` returned for data or a cache.
    """
    groups = facts["groups"]
    lines = [[group["name"], *(f"{group[split]:,}" for split in SPLITS)] for group in groups[:MOST_LINES]]
    if len(groups) > MOST_LINES:
        lines.append([f"and {len(groups) - MOST_LINES:,} more; --json has all"])
    lines.append(["all rows", *(f"{facts['splits'][split]:,}" for split in SPLITS)])
    kind = (
        f"rows of {facts['width']:,} features" if facts["type"] == "cache" else f"{facts['inputs'] or 'row'}s"
    )
    title = Text(f"{facts['source']}: {facts['rows']:,} {kind}, {len(facts['classes']):,} classes", "bold")
    counts = table(["group" if facts["attributes"] else "class", *SPLITS], lines)
    return Group(title, counts, *map(Text, _remarks(facts)))


def _remarks(facts: Mapping[str, Any]) -> Iterable[str]:
    provenance = facts.get("provenance", {})
    if provenance:
        inference = provenance.get("tuning")
        precision = f", run in {inference['precision']}" if inference else ""
        yield f"Backbone: {provenance['backbone']}{precision}"
        if transform := provenance.get("preprocessing"):
            yield f"Preprocessing: {preprocessing_in_words(transform)}."
        early = ", ".join(facts["early_checkpoints"]) or "none"
        yield f"The model's head: {'stored' if facts['head'] else 'none'}. Early checkpoints: {early}."
    if (seed := facts.get("split_seed", provenance.get("split_seed"))) is not None:
        yield f"There is no split column, so a split was made with seed {seed}."
        if facts["type"] == "data":
            yield "`extract` and `train` also keep near-copies together, which may move some rows."
    if not facts["attributes"]:
        yield "There is no attribute, so the groups are the classes. Name a column with --attribute."
    for count, words in (
        (facts["without_class"], "rows have no class."),
        (facts["without_attribute"], "rows have no attribute."),
        (
            facts.get("missing_pictures"),
            f"pictures are missing, such as {facts.get('first_missing_picture')}. If they are elsewhere, give --root.",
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
    """Return the table that `list` prints.

    Args:
        entries: What `list_catalog` returned. Values that are dictionaries are left out.
    """
    headings = [key for key, value in entries[0].items() if not isinstance(value, dict)]
    lines = (
        [", ".join(e[key]) if isinstance(e[key], list) else str(e[key]) for key in headings] for e in entries
    )
    built = table(headings, lines, left=len(headings))
    built.columns[0].no_wrap = True
    return built
