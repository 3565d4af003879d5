"""The layout of the report's plot of worst-group against mean accuracy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 48, 330, 14, 262  # the plotting area, within the drawing
NAME_SPACING = 15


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
