"""A reproduction's figures as Markdown, LaTeX, CSV and a terminal's table. Names stay plain text in each."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from embedkit.data.tables import write_csv
from embedkit.files import write_text
from embedkit.papers.gather import Block, Entry, Figure, Reproduction
from embedkit.papers.recipes import ALL_METRICS, Recipe
from embedkit.report.console import table

CSV_HEADER = (
    *("dataset", "row", "x", "metric", "mean", "deviation", "seeds", "values"),
    *("published_mean", "published_deviation", "difference", "quoted"),
)
LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line's end, these would be its arguments
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
}


def write_tables(reproduction: Reproduction, stem: Path) -> list[Path]:
    """Write the tables as Markdown, LaTeX and CSV, and return the three paths.

    Args:
        reproduction: The tables and their notes.
        stem: The path without a suffix.
    """
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("md", "tex", "csv")]
    write_text(paths[0], as_markdown(reproduction))
    write_text(paths[1], as_latex(reproduction))
    write_csv(paths[2], CSV_HEADER, _records(reproduction))
    return paths


def grid(recipe: Recipe, block: Block) -> list[list[str]]:
    """One dataset's table as text cells: the headings, then the lines.

    A metric that the paper has no figures for gets no Published or Difference column.

    Args:
        recipe: Gives the metrics and the number of decimals.
        block: The dataset's figures.
    """
    entries = block.entries
    columns = [["", *(entry.name for entry in entries)]]
    if any(entry.x is not None for entry in entries):
        columns.append([recipe.sweep_label, *("" if e.x is None else f"{e.x:g}" for e in entries)])
    for name in recipe.metrics:
        metric, figures = ALL_METRICS[name], [entry.figures[name] for entry in entries]
        spec = ",.0f" if metric.counts else f".{recipe.decimals}f"
        columns.append([metric.title, *(_ours(figure, spec) for figure in figures)])
        if any(figure.published for figure in figures):
            columns.append(["Published", *(_published(entry, name) for entry in entries)])
            gaps = ("" if f.difference is None else f"{f.difference:+z{spec}}" for f in figures)
            columns.append(["Difference", *gaps])
    if len({entry.seeds for entry in entries if entry.seeds}) > 1:
        columns.append(["Seeds", *(", ".join(map(str, entry.seeds)) for entry in entries)])
    for column in columns[1:]:
        column[1:] = [cell.replace("-", "−") for cell in column[1:]]
    return [list(line) for line in zip(*columns, strict=True)]


def _ours(figure: Figure, spec: str) -> str:
    return " ± ".join(f"{value:z{spec}}" for value in (figure.mean, figure.deviation) if value is not None)


def _published(entry: Entry, metric: str) -> str:
    published = entry.figures[metric].published
    return published.text + " (quoted)" * entry.quoted if published else ""


def remarks(reproduction: Reproduction) -> list[str]:
    """The lines under the tables: how to read them, then the notes and the failures.

    Args:
        reproduction: The tables and their notes.
    """
    entries = [entry for block in reproduction.blocks for entry in block.entries]
    published = any(block.has_published for block in reproduction.blocks)
    seeds = sorted({seed for entry in entries for seed in entry.seeds})
    listed = ", ".join(map(str, seeds))
    lines = ["Accuracies and shares are in percent."]
    if seeds:
        lines[0] += (
            f" Mean ± sample deviation over the seeds {listed}." if seeds[1:] else f" Seed {listed} alone."
        )
    if reproduction.recipe.credit:
        lines.append(
            f"{'Published figures are from' if published else 'After'} {reproduction.recipe.credit}."
        )
    if published and any(entry.quoted for entry in entries):
        lines.append("A figure marked as quoted is one that the paper took from other work.")
    if not all(figure.values for entry in entries for figure in entry.figures.values()):
        lines.append("An empty cell was not run, or does not apply.")
    return [*lines, *reproduction.notes, *(f"Failed: {failure}" for failure in reproduction.failures)]


def _escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)]) ", r"\1\\\2 ", text)  # or a note would start a list of its own


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX))


def as_markdown(reproduction: Reproduction) -> str:
    """A Markdown document with a table for each dataset, followed by the remarks.

    Args:
        reproduction: The tables and their notes.
    """
    parts = [f"# {_escape_markdown(reproduction.recipe.title)}"]
    for block in reproduction.blocks:
        headings, *lines = ([*map(_escape_markdown, line)] for line in grid(reproduction.recipe, block))
        rule = ["---", *["---:"] * (len(headings) - 1)]
        parts.append(f"## {_escape_markdown(block.dataset)}")
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *lines)))
    parts.append("\n".join(f"- {_escape_markdown(line)}" for line in remarks(reproduction)))
    return "\n\n".join(parts) + "\n"


def as_latex(reproduction: Reproduction) -> str:
    """A LaTeX fragment with a `longtable` for each dataset, followed by the remarks.

    Args:
        reproduction: The tables and their notes.
    """
    parts = [r"% Needs \usepackage{booktabs,longtable}."]
    for block in reproduction.blocks:
        lines = grid(reproduction.recipe, block)
        headings, *body = (" & ".join(map(_escape_latex, line)) + r" \\" for line in lines)
        caption = _escape_latex(f"{reproduction.recipe.title}: {block.dataset}")
        parts += [rf"\begin{{longtable}}{{l{'r' * (len(lines[0]) - 1)}}}", rf"\caption{{{caption}}} \\"]
        parts += [
            r"\toprule",
            headings,
            r"\midrule",
            r"\endhead",
            *body,
            r"\bottomrule",
            r"\end{longtable}",
            "",
        ]
    notes = [rf"\item {_escape_latex(line)}" for line in remarks(reproduction)]
    return "\n".join([*parts, r"\begin{itemize}\small", *notes, r"\end{itemize}", ""])


def _records(reproduction: Reproduction) -> Iterator[Sequence[Any]]:
    def rounded(*values: float | None) -> list[float | None]:
        return [None if value is None else round(value, 4) for value in values]

    for block in reproduction.blocks:
        for entry in block.entries:
            for metric, figure in entry.figures.items():
                theirs = figure.published
                yield (
                    *(block.dataset, entry.name, entry.x, metric, *rounded(figure.mean, figure.deviation)),
                    *(" ".join(map(str, values)) for values in (entry.seeds, rounded(*figure.values))),
                    *(theirs and theirs.mean, theirs and theirs.deviation, *rounded(figure.difference)),
                    theirs and int(entry.quoted),
                )


def reproduction_view(reproduction: Reproduction) -> RenderableType:
    """The tables for the terminal. It omits datasets that did not run, whose published figures the files keep.

    Args:
        reproduction: The tables and their notes.
    """
    parts: list[RenderableType] = []
    for block in reproduction.blocks:
        if block.ran:
            headings, *lines = grid(reproduction.recipe, block)
            parts += [Text(f"{reproduction.recipe.title}: {block.dataset}", "bold"), table(headings, lines)]
    return Group(*parts, *map(Text, remarks(reproduction)))
