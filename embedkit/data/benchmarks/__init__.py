"""Reading a benchmark as it is distributed, and comparing its counts with the published ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark, Counts
from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.data.benchmarks.layout import BenchmarkFolder
from embedkit.data.benchmarks.pictures import read_celeba, read_waterbirds
from embedkit.data.benchmarks.texts import read_civilcomments, read_multinli
from embedkit.data.columns import manifest_from_table
from embedkit.data.manifest import COLUMNS, Data, Manifest
from embedkit.errors import EmbedkitError, some, unknown
from embedkit.progress import log

READERS = {
    "waterbirds": read_waterbirds,
    "celeba": read_celeba,
    "civilcomments": read_civilcomments,
    "multinli": read_multinli,
}
MOST_SHOWN = 3


@dataclass(frozen=True)
class Difference:
    """A count of rows that differs from the published one.

    Attributes:
        name: The class or group.
        split: train, val or test.
        found: The count in the user's copy.
        known: The published count.
        firm: False if the published count is itself unconfirmed.
    """

    name: str
    split: str
    found: int
    known: int
    firm: bool

    def __str__(self) -> str:
        return f"{self.split} has {self.found:,} of '{self.name}' (published: {self.known:,})"


def named_benchmark(source: Any) -> tuple[Benchmark, Path] | None:
    """Return the benchmark and the folder that `BENCHMARK:DIR` names, or None for any other source.

    Args:
        source: The `source` of a `Data`.
    """
    name, _, folder = str(source).partition(":") if isinstance(source, str | Path) else ("", "", "")
    benchmark = BENCHMARKS.get(name.lower())
    return (benchmark, Path(folder).expanduser()) if benchmark and folder else None


def refuse_near_miss(path: Path) -> None:
    """Check whether a missing path was probably meant as a benchmark.

    Args:
        path: A source that does not exist.

    Raises:
        EmbedkitError: If it is a benchmark's name without a folder, or a misspelt `BENCHMARK:DIR`.
    """
    name, colon, _ = str(path).partition(":")
    if name.lower() in BENCHMARKS:
        raise EmbedkitError(
            f"Name the benchmark's folder too, as in {name}:DIR. `embedkit download {name}` fetches it."
        )
    if colon and get_close_matches(name, BENCHMARKS):
        raise unknown("benchmark", name, BENCHMARKS)


def read_benchmark(benchmark: Benchmark, folder: Path, data: Data) -> Manifest:
    """Read a copy of a benchmark as a manifest, with classes and attribute values in the catalog's order.

    Args:
        benchmark: Its entry in the catalog.
        folder: Where the copy is.
        data: The user's options. It may not rename columns.

    Raises:
        EmbedkitError: If a column is renamed, a file is missing, or the counts are not the published ones.
    """
    attributes = data.attributes or tuple(benchmark.attributes)
    relabelled = ["label"] if data.one_hot or data.label_from_name or data.map_labels else []
    if fixed := [*data.columns, *relabelled, *(name for name in attributes if name in COLUMNS)]:
        raise EmbedkitError(
            f"{benchmark.title} fixes what its {fixed[0]} column is. Leave that option out, or give the "
            "benchmark's table file itself as DATA."
        )
    extra = [
        name for name in (*attributes, *data.bins, data.subject) if name and name not in benchmark.attributes
    ]
    table, root = READERS[benchmark.reader](BenchmarkFolder(benchmark, folder, extra, data.encoding))
    # The published split is kept, even where it holds an input twice.
    plain = replace(data, attributes=attributes, allow_overlap=True)
    manifest = manifest_from_table(table, plain, Path(data.root or root).absolute())
    rows = replace(
        manifest.rows,
        labels=_in_order(manifest.rows.labels, benchmark.classes),
        attributes={
            name: _in_order(column, benchmark.attributes.get(name, column.names))
            for name, column in manifest.rows.attributes.items()
        },
    )
    if data.check_counts:
        _require_known_counts(benchmark, rows, manifest.source)
    return replace(manifest, rows=rows, benchmark=benchmark.name)


def _in_order(column: Categorical, names: tuple[str, ...]) -> Categorical:
    return column if column.names == names else Categorical.of(column.values(), names)


def differences(benchmark: Benchmark, rows: Rows) -> list[Difference]:
    """Return the class and group counts that differ from the published ones.

    Args:
        benchmark: Its entry in the catalog.
        rows: The user's copy. Groups of an attribute that it lacks are not compared.
    """
    groups = groups_of(rows)
    known = {name: counts for name, counts in benchmark.group_counts.items() if name in groups.names}
    return [
        *_compare(rows, by_class(rows.labels.codes, rows.classes), benchmark.class_counts, True),
        *_compare(rows, groups, known, benchmark.firm_groups),
    ]


def _compare(rows: Rows, groups: Groups, known: Mapping[str, Counts], firm: bool) -> Iterator[Difference]:
    for index, split in enumerate(SPLITS):
        found = dict(zip(groups.names, groups.take(rows.in_split(split)).counts().tolist(), strict=True))
        for name, counts in known.items():
            if found.get(name, 0) != counts[index]:
                yield Difference(name, split, found.get(name, 0), counts[index], firm)


def _require_known_counts(benchmark: Benchmark, rows: Rows, source: str) -> None:
    found = differences(benchmark, rows)
    if firm := [difference for difference in found if difference.firm]:
        raise EmbedkitError(
            f"{source} is not {benchmark.title} as published: {some(firm, MOST_SHOWN)}. `embedkit inspect` lists every "
            "difference. Fetch it again, or add --no-check-counts to accept figures that cannot be compared "
            "with published ones."
        )
    if found:
        log.warning(
            "%s: the class counts match %s, but the rows differ from its unconfirmed group counts: %s.",
            source,
            benchmark.title,
            some(found, MOST_SHOWN),
        )
