"""A reproduction as plots, with a panel for each dataset. Published figures are hollow, and ours are filled."""

from collections.abc import Sequence
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.files import atomic_write
from embedkit.papers.gather import Block, Entry, Reproduction
from embedkit.papers.recipes import ALL_METRICS, Plot, Recipe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "o^sDvPX"
DASHES = ("--", ":", "-.")
GREY = "#444444"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a dollar sign in a name does not start a formula
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
Legend = dict[str, Any]  # a handle for each label


def write_plots(reproduction: Reproduction, stem: Path) -> list[Path]:
    """Write each of the recipe's plots as PNG and PDF, and return the paths.

    Args:
        reproduction: The figures to draw.
        stem: The path without a suffix. Several plots are numbered.
    """
    plots, paths = reproduction.recipe.plots, []
    for number, plot in enumerate(plots, 1):
        import matplotlib

        with matplotlib.rc_context(STYLE):
            figure = draw(reproduction, plot)
            for suffix in ("png", "pdf"):
                figure.savefig(content := BytesIO(), format=suffix, dpi=150)
                paths.append(stem.with_name(f"{stem.name}{f'-{number}' * (len(plots) > 1)}.{suffix}"))
                with atomic_write(paths[-1]) as temporary:
                    temporary.write_bytes(content.getvalue())
    return paths


def draw(reproduction: Reproduction, plot: Plot) -> "Figure":
    """Draw one plot as a Matplotlib figure. It avoids pyplot, so it needs no display and changes no backend.

    Args:
        reproduction: The figures to draw.
        plot: The kind of plot, and what it shows.
    """
    from matplotlib.figure import Figure

    blocks = [block for block in reproduction.blocks if block.ran] or list(reproduction.blocks)
    shown = [[e for e in block.entries if e.name in plot.rows or not plot.rows] for block in blocks]
    columns = min(len(blocks), 2)
    rows = -(-len(blocks) // columns)
    height = {"bars": 1.1 + 0.38 * max(map(len, shown)), "lines": 3.5, "scatter": 4.8}[plot.kind]
    figure = Figure(figsize=(7.2 if columns == 1 else 10.5, rows * height + 0.9), layout="constrained")
    legend: Legend = {}
    for place, (block, entries) in enumerate(zip(blocks, shown, strict=True)):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set_title(block.dataset + " (not run)" * (not block.ran))
        if plot.kind == "lines":
            legend |= _lines(axes, plot, entries, reproduction.recipe, block)
        else:
            legend |= (_bars if plot.kind == "bars" else _scatter)(axes, plot, entries)
        if plot.kind == "bars" and place % columns:
            axes.tick_params(labelleft=False)
    figure.suptitle(plot.title or reproduction.recipe.title, fontweight="bold", wrap=True)
    if legend:
        wide = min(len(legend), 2 + columns)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=wide)
    return figure


def _label(metric: str) -> str:
    return ALL_METRICS[metric].title + " (%)" * (not ALL_METRICS[metric].counts)


def _ours(entries: Sequence[Entry], metric: str, part: str = "mean") -> np.ndarray:
    """NaN, which is not drawn, where there is no figure."""
    return np.array([getattr(entry.figures[metric], part) for entry in entries], float)


def _published(entries: Sequence[Entry], metric: str, part: str = "mean") -> np.ndarray:
    return np.array([getattr(entry.figures[metric].published, part, None) for entry in entries], float)


def _legend_handle(**style: Any) -> Any:
    from matplotlib.lines import Line2D

    return Line2D([], [], **{"color": GREY, "linestyle": "none", **style})


def _bars(axes: "Axes", plot: Plot, entries: Sequence[Entry]) -> Legend:
    ours, spread = _ours(entries, plot.metric), np.nan_to_num(_ours(entries, plot.metric, "deviation"))
    theirs = _published(entries, plot.metric)
    both = np.isfinite(theirs).any()
    places, thickness = np.arange(len(entries)), 0.38 if both else 0.62
    sets = [("embedkit", ours, spread, -thickness / 2 * both, {"color": COLOURS[0]})]
    if both:
        spread = np.nan_to_num(_published(entries, plot.metric, "deviation"))
        sets.append(("published", theirs, spread, thickness / 2, {"color": "white", "edgecolor": GREY}))
    legend: Legend = {}
    for name, values, errors, shift, style in sets:
        known = np.isfinite(values)
        style |= {"xerr": errors[known], "error_kw": {"elinewidth": 1, "ecolor": "black"}}  # type: ignore[dict-item]
        bars = axes.barh(places[known] + shift, values[known], thickness, **style)  # type: ignore[arg-type]
        axes.bar_label(bars, fmt="%g" if name == "published" else "%.1f", padding=3, fontsize=8)
        legend |= {name: bars} if both and known.any() else {}
    axes.set_yticks(places, [e.name + ("" if e.x is None else f", {e.x:g}") for e in entries])
    axes.set(xlabel=_label(plot.metric), ylim=(len(entries) - 0.4, -0.6), xmargin=0.12)
    axes.grid(axis="y", visible=False)
    axes.tick_params(axis="y", length=0)
    return legend


def _lines(axes: "Axes", plot: Plot, entries: Sequence[Entry], recipe: Recipe, block: Block) -> Legend:
    legend, dashes = {}, cycle(DASHES)
    names = dict.fromkeys(entry.name for entry in entries if entry.x is not None)
    for name, colour, marker in zip(names, cycle(COLOURS), cycle(MARKERS)):
        points = sorted((e for e in entries if e.name == name and e.x is not None), key=lambda e: e.x or 0)
        x, y = np.array([entry.x for entry in points], float), _ours(points, plot.metric)
        style: dict[str, Any] = {"color": colour, "marker": marker if len(x) <= 20 else "", "markersize": 4.5}
        if np.isfinite(y).any():
            (legend[name],) = axes.plot(x, y, **style)
        if len(names) <= 2:  # more bands would hide the lines
            spread = _ours(points, plot.metric, "deviation")
            axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.15, linewidth=0)
        if np.isfinite(theirs := _published(points, plot.metric)).any():
            (legend[f"{name}, published"],) = axes.plot(x, theirs, "--", mfc="white", lw=1, **style)
        if block.star is not None and x[0] <= block.star <= x[-1] and np.isfinite(y).all():
            star: dict[str, Any] = {"marker": "*", "markersize": 13, "color": COLOURS[4], "mec": GREY}
            (legend["as common as in train"],) = axes.plot(
                block.star, np.interp(block.star, x, y), ls="", **star
            )
    for entry in entries:
        if entry.x is None and (level := entry.figures[plot.metric].mean) is not None:
            legend[entry.name] = axes.axhline(level, color=GREY, linestyle=next(dashes), linewidth=1)
    if plot.log and names:
        ticks = sorted({entry.x for entry in entries if entry.x})
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    elif all(float(entry.x or 0).is_integer() for entry in entries):
        axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=recipe.sweep_label, ylabel=_label(plot.metric))
    if recipe.kind != "history":
        return legend
    # Each dataset has groups of its own, so each panel has its own legend.
    axes.legend(legend.values(), legend, fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    return {}


def _scatter(axes: "Axes", plot: Plot, entries: Sequence[Entry]) -> Legend:
    ours = np.column_stack([_ours(entries, plot.against), _ours(entries, plot.metric)])
    theirs = np.column_stack([_published(entries, plot.against), _published(entries, plot.metric)])
    ran, printed = np.isfinite(ours).all(axis=1), np.isfinite(theirs).all(axis=1)
    drawn, places = np.flatnonzero(ran | printed).tolist(), np.where(ran[:, None], ours, theirs)
    colours = dict(zip(dict.fromkeys(entries[at].series for at in drawn), cycle(COLOURS)))
    markers = dict(zip(dict.fromkeys(entries[at].family for at in drawn), cycle(MARKERS)))
    for at in drawn:
        entry, colour = entries[at], colours[entries[at].series]
        style: dict[str, Any] = {"marker": markers[entry.family], "edgecolors": colour}
        style["s"] = 12 + 9 * ((entry.parameters or 25e6) / 1e6) ** 0.5
        axes.plot(*zip(ours[at], theirs[at], strict=True), color=colour, linewidth=0.5, alpha=0.5)
        axes.scatter(*theirs[at], facecolors="none", **style)
        axes.scatter(*ours[at], facecolors=colour, alpha=0.8, **style)
        if entry.quoted or len(drawn) <= 10:
            _name_point(axes, entry.name, places[at], places[[other for other in drawn if other != at]])
    axes.set(xlabel=_label(plot.against), ylabel=_label(plot.metric))
    axes.margins(0.12)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    legend = {
        name: _legend_handle(linestyle="-", linewidth=6, color=c) for name, c in colours.items() if name
    }
    legend |= {name: _legend_handle(marker=marker) for name, marker in markers.items() if name}
    if max(axes.get_xlim()[0], axes.get_ylim()[0]) < min(axes.get_xlim()[1], axes.get_ylim()[1]):
        legend["equal on both axes"] = axes.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=1)
    if len({entries[at].parameters for at in drawn} - {None}) > 1:
        legend["larger: more parameters"] = _legend_handle(marker="o", markersize=11, color="#bbbbbb")
    return legend | ({"hollow: published": _legend_handle(marker="o", mfc="white")} if printed.any() else {})


def _name_point(axes: "Axes", name: str, place: np.ndarray, others: np.ndarray) -> None:
    """Write the name above the point, leaning away from its nearest neighbour."""
    gaps = others - place
    left = len(gaps) > 0 and gaps[np.linalg.norm(gaps, axis=1).argmin(), 0] > 0
    offset, side = ((-3, 6), "right") if left else ((3, 6), "left")
    axes.annotate(name, tuple(place), offset, textcoords="offset points", ha=side, fontsize=8)
