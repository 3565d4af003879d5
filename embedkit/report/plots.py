"""The layout of the report's plots, in SVG coordinates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 44, 250, 14, 232  # the plotting area, within the drawing
NAME_SPACING = 15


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
        curve: The positions of the points of a line, if there is one.
        left: The left edge of the plotting area.
        right: Its right edge.
        top: Its top edge.
        bottom: Its bottom edge.
    """

    points: list[Point]
    x_ticks: dict[int, float]
    y_ticks: dict[int, float]
    height: float
    curve: list[tuple[float, float]]
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM


def scatter(values: Mapping[str, tuple[float, float]], curve: Sequence[tuple[float, float]] = ()) -> Scatter:
    """Lay out a scatter plot whose labels do not overlap.

    Args:
        values: Each point's x and y as fractions, by its label.
        curve: The x and y of the points of a line.
    """
    names = sorted(values, key=lambda name: -values[name][1])
    every = [*(values[name] for name in names), *curve]
    xs, x_ticks = _axis([x for x, _ in every], LEFT, RIGHT)
    ys, y_ticks = _axis([y for _, y in every], BOTTOM, TOP)
    line, xs, ys = list(zip(xs, ys, strict=True))[len(names) :], xs[: len(names)], ys[: len(names)]
    name_ys: list[float] = []
    for rank, y in enumerate(ys):
        highest = name_ys[-1] + NAME_SPACING if name_ys else TOP
        name_ys.append(max(highest, min(y, BOTTOM - NAME_SPACING * (len(ys) - 1 - rank))))
    points = [Point(*parts) for parts in zip(names, xs, ys, name_ys, strict=True)]
    return Scatter(points, x_ticks, y_ticks, max(BOTTOM + 42, name_ys[-1] + NAME_SPACING), line)


def _axis(fractions: Sequence[float], start: int, end: int) -> tuple[list[float], dict[int, float]]:
    """The positions of the values along an axis, and of ticks at round percentages that cover them."""
    least, most = 100 * min(fractions), 100 * max(fractions)
    step = next(step for step in (1, 2, 5, 10, 20) if most - least <= 5 * step)
    low, high = max(0, step * (math.ceil(least / step) - 1)), min(100, step * (math.floor(most / step) + 1))

    def position(percent: float) -> float:
        return round(start + (end - start) * (percent - low) / (high - low), 1)

    ticks = {tick: position(tick) for tick in range(low, high + 1, step)}
    return [position(100 * value) for value in fractions], ticks
