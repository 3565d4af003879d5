"""The report: a verdict and its evidence, as one page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean
from typing import Any

from embedkit.core.metrics import GroupScore
from embedkit.inputs.base import Example
from embedkit.report import wording
from embedkit.report.pages import embedded_picture, render
from embedkit.report.wording import percent, summary_cells
from embedkit.selection.evaluation import Result
from embedkit.store.findings import Findings
from embedkit.store.results import Results

THUMBNAIL_SIDE = 224
LONGEST_TEXT = 400  # characters
OPEN_GROUPS = 16  # further groups are collapsed

LEFT, RIGHT, TOP, BOTTOM = 48, 330, 14, 262  # the plotting area, within the drawing
NAME_SPACING = 15


@dataclass(frozen=True)
class GalleryItem:
    """One example in a gallery.

    Attributes:
        example: The input.
        caption: The line below it.
        fixed: Whether the other head classifies it correctly, which the page marks with a tick.
    """

    example: Example
    caption: str
    fixed: bool = False


@dataclass(frozen=True)
class Gallery:
    """A titled grid of examples.

    Attributes:
        title: The heading.
        about: The sentences below it.
        items: The examples, in order. The page needs at least one.
        others: Examples to compare them with, which are shown below them.
    """

    title: str
    about: str
    items: Sequence[GalleryItem]
    others: Sequence[GalleryItem] = ()


@dataclass(frozen=True)
class Section:
    """All that the report says about one results folder.

    Attributes:
        name: The heading.
        results: The folder's results.
        galleries: Examples from the data.
        remark: Why examples are missing, if any are.
        findings: Where the model fails. None if that was not looked for, or the cache is gone.
        slice_galleries: Examples of the worst slices.
    """

    name: str
    results: Results
    galleries: Sequence[Gallery] = ()
    remark: str = ""
    findings: Findings | None = None
    slice_galleries: Sequence[Gallery] = ()


def contrasted(results: Results) -> list[Result]:
    """Return the one or two results that the report compares, each with its first seed.

    They are the current head and its challenger, or else the first two methods. Test scores play no part.

    Args:
        results: All results of one probe.
    """
    recommendation = results.recommendation
    names = [recommendation.current, recommendation.challenger] if recommendation else results.methods[:2]
    return [results.of(name)[0] for name in names if name in results.methods]


def report_page(sections: Sequence[Section]) -> str:
    """Return the report as one self-contained HTML page.

    Args:
        sections: One per results folder. With several, a summary table comes first.
    """
    return render(
        "report.html",
        sections=[_section_context(section) for section in sections],
        wording=wording,
        percent=percent,
        thumbnail=lambda path: embedded_picture(path, THUMBNAIL_SIDE),
        longest_text=LONGEST_TEXT,
        open_groups=OPEN_GROUPS,
    )


def _section_context(section: Section) -> dict[str, Any]:
    results, runs = section.results, contrasted(section.results)
    by_method = {name: results.of(name) for name in results.methods}
    means = {
        name: (fmean(r.test.mean_accuracy for r in own), fmean(r.test.worst_group_accuracy for r in own))
        for name, own in by_method.items()
    }
    return vars(section) | {
        "recommendation": results.recommendation,
        "runs": runs,
        "sides": dict(zip([run.method for run in reversed(runs)], ("after", "before"), strict=False)),
        "groups": _worst_first(run.test.groups for run in runs),
        "inferred": _worst_first(run.test.inferred_groups for run in runs) if results.shows_inferred else [],
        "estimates": _worst_first(wording.estimates(results).values()),
        "methods": {name: summary_cells(own) for name, own in by_method.items()},
        "plot": scatter(means) if len(means) > 1 else None,
        "provenance": {name: value for name, value in _provenance(results, runs).items() if value},
    }


def _worst_first(by_head: Iterable[Sequence[GroupScore]]) -> list[tuple[GroupScore, ...]]:
    """Each group's score under each head, in order of the first head's accuracy."""
    return sorted(zip(*by_head, strict=True), key=lambda same: same[0].accuracy)


def _provenance(results: Results, runs: Sequence[Result]) -> dict[str, Any]:
    """The provenance table. It gives file names without their folders, because reports are shared."""
    provenance = results.cache["provenance"]
    run, spec = provenance.get("run") or {}, provenance.get("spec") or {}
    split_seed = provenance.get("split_seed")
    seeds = {name: ", ".join(str(result.seed) for result in results.of(name)) for name in results.methods}
    return {
        "Backbone": _name(run.get("backbone") or provenance.get("backbone")),
        "Checkpoint": _name(spec.get("checkpoint")),
        "Training": _pairs(run.get("settings")),
        "Preprocessing": _pairs(provenance.get("preprocessing")),
        "Precision": (provenance.get("tuning") or {}).get("precision"),
        "Data": _name((provenance.get("data") or {}).get("source")),
        "Split": split_seed is not None and f"made by embedkit with seed {split_seed}",
        "Cache": f"{_name(results.cache['path'])}, identity {results.cache['identity']}",
        "Answers": results.cache.get("answers")
        and f"{results.cache['answers']:,} rows labelled through annotate",
        "Seeds": "; ".join(
            f"{own} for {', '.join(name for name in seeds if seeds[name] == own)}"
            for own in dict.fromkeys(seeds.values())
        ),
        **{f"Settings of {result.method}": _pairs(result.settings) for result in runs},
    }


def _name(source: str | None) -> str | None:
    return source and (PurePath(source).name if PurePath(source).is_absolute() or ":/" in source else source)


def _pairs(values: Mapping[str, Any] | None) -> str:
    return ", ".join(f"{name} {value}" for name, value in (values or {}).items())


@dataclass(frozen=True)
class Point:
    """One method in the scatter plot, in SVG coordinates.

    Attributes:
        name: Its label.
        x: The horizontal position of its marker.
        y: The vertical position of its marker, from the top.
        name_y: That of its label. Labels form a column at the right, where they cannot overlap.
    """

    name: str
    x: float
    y: float
    name_y: float


@dataclass(frozen=True)
class Scatter:
    """The layout of a scatter plot, in SVG coordinates.

    Attributes:
        points: The points, the highest first.
        x_ticks: The position of each tick on the horizontal axis, by its percentage.
        y_ticks: The same for the vertical axis.
        height: The height of the drawing, which grows to fit the labels.
        left: The left edge of the plotting area.
        right: Its right edge.
        top: Its top edge.
        bottom: Its bottom edge.
    """

    points: list[Point]
    x_ticks: dict[int, float]
    y_ticks: dict[int, float]
    height: float
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM


def scatter(values: Mapping[str, tuple[float, float]]) -> Scatter:
    """Lay out a scatter plot whose labels do not overlap.

    Args:
        values: Each point's x and y as fractions, by its label.
    """
    names = sorted(values, key=lambda name: -values[name][1])
    xs, x_ticks = _axis([values[name][0] for name in names], LEFT, RIGHT)
    ys, y_ticks = _axis([values[name][1] for name in names], BOTTOM, TOP)
    name_ys: list[float] = []
    for rank, y in enumerate(ys):
        highest = name_ys[-1] + NAME_SPACING if name_ys else TOP
        name_ys.append(max(highest, min(y, BOTTOM - NAME_SPACING * (len(ys) - 1 - rank))))
    points = [Point(*parts) for parts in zip(names, xs, ys, name_ys, strict=True)]
    return Scatter(points, x_ticks, y_ticks, max(BOTTOM + 42, name_ys[-1] + NAME_SPACING))


def _axis(fractions: Sequence[float], start: int, end: int) -> tuple[list[float], dict[int, float]]:
    """The positions of the values along an axis, and of ticks at round percentages that cover them."""
    least, most = 100 * min(fractions), 100 * max(fractions)
    step = next(step for step in (1, 2, 5, 10, 20) if most - least <= 5 * step)
    low, high = max(0, step * (math.ceil(least / step) - 1)), min(100, step * (math.floor(most / step) + 1))

    def position(percent: float) -> float:
        return round(start + (end - start) * (percent - low) / (high - low), 1)

    ticks = {tick: position(tick) for tick in range(low, high + 1, step)}
    return [position(100 * value) for value in fractions], ticks
