"""What the readers share: finding a benchmark's files, and naming its codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedkit.catalog.benchmarks import Benchmark
from embedkit.data.manifest import likeness_key
from embedkit.data.tables import Table
from embedkit.errors import EmbedkitError, some

OFFICIAL_FILE = "Use the file as it is distributed."


@dataclass(frozen=True)
class BenchmarkFolder:
    """Someone's copy of a benchmark, and what they want of it."""

    benchmark: Benchmark
    folder: Path
    extra: Sequence[str] = ()  # further columns of its files, asked for as attributes
    encoding: str = "utf-8"

    def find(self, names: Sequence[str], places: Sequence[str]) -> Path | None:
        """The first of `names` in a distribution's folder, or in the one that `download` makes."""
        folders = [
            self.folder / top / place for top in (self.benchmark.folder, "") for place in (*places, "")
        ]
        return next((path for folder in folders for name in names if (path := folder / name).is_file()), None)

    def require(self, names: Sequence[str], places: Sequence[str]) -> Path:
        if path := self.find(names, places):
            return path
        fault = (
            f"{self.folder} has no {' or '.join(names)}, nor have its subfolders {some(places, 8)}"
            if self.folder.is_dir()
            else f"There is no folder {self.folder}"
        )
        raise EmbedkitError(
            f"{fault}. Name the folder that holds {self.benchmark.title}, or get it with "
            f"`embedkit download {self.benchmark.name} -o {self.folder}`."
        )


def named(table: Table, column: str, names: Mapping[str, str]) -> list[str]:
    """A column of codes, as the names that they stand for."""
    cells = table.require(column, OFFICIAL_FILE)
    found = {}
    for cell in dict.fromkeys(cells):
        if (code := likeness_key(cell)) not in names:
            raise EmbedkitError(
                f"{table.where(cells.index(cell))}: {column} is {cell!r}, not {' or '.join(names)}. {OFFICIAL_FILE}"
            )
        found[cell] = names[code]
    return [found[cell] for cell in cells]


def from_zero(names: Sequence[str]) -> dict[str, str]:
    return {str(code): name for code, name in enumerate(names)}


def extra_columns(copy: BenchmarkFolder, table: Table) -> dict[str, list[str]]:
    return {name: table.require(name, "Correct --attribute.") for name in copy.extra}
