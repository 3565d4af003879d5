"""From `BENCHMARK:DIR` to a manifest."""

from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark
from embedkit.core.rows import Categorical
from embedkit.errors import EmbedkitError, unknown
from embedkit.store.benchmarks.counts import require_known_counts
from embedkit.store.benchmarks.layout import Copy
from embedkit.store.manifest import COLUMNS, Data, Manifest, manifest_from_table


def named_benchmark(source: Any) -> tuple[Benchmark, Path] | None:
    """The benchmark and the folder, if `source` is written as `BENCHMARK:DIR`."""
    name, _, folder = str(source).partition(":") if isinstance(source, str | Path) else ("", "", "")
    benchmark = BENCHMARKS.get(name.lower())
    return (benchmark, Path(folder).expanduser()) if benchmark and folder else None


def refuse_near_miss(path: Path) -> None:
    """Speak up where a path that does not exist was probably meant as a benchmark."""
    name, colon, _ = str(path).partition(":")
    if name.lower() in BENCHMARKS:
        raise EmbedkitError(
            f"Name the benchmark's folder too, as in {name}:DIR. `embedkit download {name}` fetches it."
        )
    if colon and get_close_matches(name, BENCHMARKS):
        raise unknown("benchmark", name, BENCHMARKS)


def read_benchmark(benchmark: Benchmark, folder: Path, data: Data) -> Manifest:
    attributes = data.attributes or tuple(benchmark.attributes)
    if fixed := [*data.columns, *(name for name in attributes if name in COLUMNS)]:
        raise EmbedkitError(
            f"{benchmark.title} fixes what its {fixed[0]} column is. Leave that option out, or give the file "
            "itself as a manifest."
        )
    extra = [name for name in (*attributes, data.subject) if name and name not in benchmark.attributes]
    reader = import_module(f"embedkit.store.benchmarks.{benchmark.reader}")
    table, root = reader.read(Copy(benchmark, folder, extra, data.encoding))
    # The published split stands, even where it holds an input twice.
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
        require_known_counts(benchmark, rows, manifest.source)
    return replace(manifest, rows=rows, benchmark=benchmark.name)


def _in_order(column: Categorical, names: tuple[str, ...]) -> Categorical:
    return column if column.names == names else Categorical.of(column.values(), names)
