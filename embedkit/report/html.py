"""The report: a verdict and its evidence, as one page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean
from typing import Any

from embedkit.inputs.base import Example
from embedkit.report import wording as verdict
from embedkit.report.pages import embedded_picture, render
from embedkit.report.wording import percent, summary_cells
from embedkit.selection.evaluation import Result
from embedkit.store.results import Results

THUMBNAIL_SIDE = 224
LONGEST_TEXT = 400  # characters
OPEN_GROUPS = 16  # more than these are folded away

LEFT, RIGHT, TOP, BOTTOM = 48, 330, 14, 262  # the plotting area, within the drawing
NAME_SPACING = 15


@dataclass(frozen=True)
class GalleryItem:
    example: Example
    caption: str
    mended: bool = False  # whether the other head gets it right


@dataclass(frozen=True)
class Gallery:
    title: str
    about: str
    exhibits: Sequence[GalleryItem]
    inferred: bool = False


@dataclass(frozen=True)
class Section:
    """All that the report says about one results folder."""

    name: str
    results: Results
    galleries: Sequence[Gallery] = ()
    remark: str = ""  # why examples are missing


def contrasted(results: Results) -> list[Result]:
    """The runs that the report sets side by side, each with its first seed. No test score chooses them."""
    found = results.recommendation
    names = [found.current, found.challenger] if found else results.methods[:2]
    return [results.of(name)[0] for name in names if name in results.methods]


def report_page(chapters: Sequence[Section]) -> str:
    return render(
        "report.html",
        chapters=[_chapter(chapter) for chapter in chapters],
        verdict=verdict,
        percent=percent,
        thumbnail=lambda path: embedded_picture(path, THUMBNAIL_SIDE),
        longest_text=LONGEST_TEXT,
        open_groups=OPEN_GROUPS,
    )


def _chapter(chapter: Section) -> dict[str, Any]:
    results, runs = chapter.results, contrasted(chapter.results)
    by_method = {name: results.of(name) for name in results.methods}
    means = {
        name: (fmean(r.test.mean_accuracy for r in own), fmean(r.test.worst_group_accuracy for r in own))
        for name, own in by_method.items()
    }
    return vars(chapter) | {
        "found": results.recommendation,
        "runs": runs,
        "sides": dict(zip([run.method for run in reversed(runs)], ("after", "before"), strict=False)),
        "groups": sorted(
            zip(*(run.test.groups for run in runs), strict=True), key=lambda same: same[0].accuracy
        ),
        "methods": {name: summary_cells(own) for name, own in by_method.items()},
        "plot": scatter(means) if len(means) > 1 else None,
        "provenance": {name: value for name, value in _provenance(results, runs).items() if value},
    }


def _provenance(results: Results, runs: Sequence[Result]) -> dict[str, Any]:
    """Files go by their names alone, because a report gets passed on."""
    made = results.cache["provenance"]
    run, spec = made.get("run") or {}, made.get("spec") or {}
    seeds = {name: ", ".join(str(result.seed) for result in results.of(name)) for name in results.methods}
    return {
        "Backbone": _name(run.get("backbone") or made.get("backbone")),
        "Checkpoint": _name(spec.get("checkpoint")),
        "Training": _pairs(run.get("settings")),
        "Preprocessing": _pairs(made.get("preprocessing")),
        "Precision": (made.get("tuning") or {}).get("precision"),
        "Data": _name((made.get("data") or {}).get("source")),
        "Split": made.get("split_seed") is not None and f"made by embedkit with seed {made['split_seed']}",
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
    name: str
    x: float
    y: float
    name_y: float  # names stand in a column at the right, where they cannot collide


@dataclass(frozen=True)
class Scatter:
    points: list[Point]
    x_ticks: dict[int, float]
    y_ticks: dict[int, float]
    height: float
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM


def scatter(values: Mapping[str, tuple[float, float]]) -> Scatter:
    """`values` are each name's x and y, as fractions."""
    names = sorted(values, key=lambda name: -values[name][1])
    xs, x_ticks = _axis([values[name][0] for name in names], LEFT, RIGHT)
    ys, y_ticks = _axis([values[name][1] for name in names], BOTTOM, TOP)
    name_ys: list[float] = []
    for place, y in enumerate(ys):
        highest = name_ys[-1] + NAME_SPACING if name_ys else TOP
        name_ys.append(max(highest, min(y, BOTTOM - NAME_SPACING * (len(ys) - 1 - place))))
    points = [Point(*parts) for parts in zip(names, xs, ys, name_ys, strict=True)]
    return Scatter(points, x_ticks, y_ticks, max(BOTTOM + 42, name_ys[-1] + NAME_SPACING))


def _axis(fractions: Sequence[float], start: int, end: int) -> tuple[list[float], dict[int, float]]:
    """The places of the values, and of some round percentages about them."""
    least, most = 100 * min(fractions), 100 * max(fractions)
    step = next(step for step in (1, 2, 5, 10, 20) if most - least <= 5 * step)
    low, high = max(0, step * (math.ceil(least / step) - 1)), min(100, step * (math.floor(most / step) + 1))

    def place(percent: float) -> float:
        return round(start + (end - start) * (percent - low) / (high - low), 1)

    return [place(100 * value) for value in fractions], {
        tick: place(tick) for tick in range(low, high + 1, step)
    }
