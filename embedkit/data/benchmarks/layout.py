"""What the benchmark readers share: finding a benchmark's files, and turning its codes into names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedkit.catalog.benchmarks import Benchmark
from embedkit.data.tables import Table, likeness_key
from embedkit.errors import EmbedkitError, some

OFFICIAL_FILE = "Use the file as it is distributed."


@dataclass(frozen=True)
class BenchmarkFolder:
    """A user's copy of a benchmark, and how to read it.

    Attributes:
        benchmark: Its entry in the catalog.
        folder: The folder that the user named.
        extra: Further columns of its files, requested as attributes or as the subject.
        encoding: The text encoding of its tables.
    """

    benchmark: Benchmark
    folder: Path
    extra: Sequence[str] = ()
    encoding: str = "utf-8"

    def find(self, names: Sequence[str], places: Sequence[str]) -> Path | None:
        """Return the first matching file in a distribution's layout or in that of `download`, or None.

        Args:
            names: The file's possible names, in order of preference.
            places: Subfolders to search before the folder itself.
        """
        folders = [
            self.folder / top / place for top in (self.benchmark.folder, "") for place in (*places, "")
        ]
        return next((path for folder in folders for name in names if (path := folder / name).is_file()), None)

    def require(self, names: Sequence[str], places: Sequence[str]) -> Path:
        """Return the file that `find` finds.

        Args:
            names: The file's possible names, in order of preference.
            places: Subfolders to search before the folder itself.

        Raises:
            EmbedkitError: If there is none.
        """
        if path := self.find(names, places):
            return path
        problem = (
            f"{self.folder} has no {' or '.join(names)}, nor have its subfolders {some(places, 8)}"
            if self.folder.is_dir()
            else f"There is no folder {self.folder}"
        )
        raise EmbedkitError(
            f"{problem}. Name the folder that holds {self.benchmark.title}, or get it with "
            f"`embedkit download {self.benchmark.name} -o {self.folder}`."
        )


def named(table: Table, column: str, names: Mapping[str, str]) -> list[str]:
    """Return a column of codes as the names that they stand for.

    Args:
        table: A table of the benchmark.
        column: The column's name.
        names: The name for each valid code.

    Raises:
        EmbedkitError: If the column is missing, or holds another code.
    """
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
    """Map the codes "0", "1" and so on to names.

    Args:
        names: The names, in the order of their codes.
    """
    return {str(code): name for code, name in enumerate(names)}


def extra_columns(copy: BenchmarkFolder, table: Table) -> dict[str, list[str]]:
    """Return the cells of the further columns that the user requested, by name.

    Args:
        copy: The user's copy, which names them.
        table: A table that was read with those columns.

    Raises:
        EmbedkitError: If one is missing.
    """
    return {name: table.require(name, "Correct --attribute or --subject.") for name in copy.extra}
