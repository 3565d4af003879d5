"""A recipe's figures beside the published ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from embedkit.store.recipes import Published, Recipe


@dataclass(frozen=True)
class Figure:
    """One cell. Accuracies and shares are in percent, as the papers print them."""

    values: tuple[float, ...] = ()  # one for each seed that ran
    published: Published | None = None

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def difference(self) -> float | None:
        return fmean(self.values) - self.published.mean if self.values and self.published else None


@dataclass(frozen=True)
class Entry:
    """One line of a table."""

    name: str
    figures: Mapping[str, Figure]  # by metric
    x: float | None = None  # the value of the sweep
    seeds: tuple[int, ...] = ()  # those that ran
    quoted: bool = False
    series: str = ""
    family: str = ""
    parameters: int | None = None  # of the backbone


@dataclass(frozen=True)
class Block:
    """The table of one dataset."""

    dataset: str
    entries: tuple[Entry, ...]
    star: float | None = None  # the sweep's value at which the worst groups are as common as in train

    @property
    def ran(self) -> bool:
        return any(entry.seeds or any(f.values for f in entry.figures.values()) for entry in self.entries)

    @property
    def has_published(self) -> bool:
        return any(figure.published for entry in self.entries for figure in entry.figures.values())


@dataclass(frozen=True)
class Reproduction:
    recipe: Recipe
    blocks: tuple[Block, ...]
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()  # why some cells that were asked for are empty
    files: tuple[Path, ...] = ()
