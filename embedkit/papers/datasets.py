"""The datasets that a recipe runs on: benchmarks, which may be absent, and the user's own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.api.train import TRAIN_HINT
from embedkit.catalog.benchmarks import BENCHMARKS, Benchmark
from embedkit.config import DataOptions
from embedkit.core.rows import SPLITS, Rows
from embedkit.data.benchmarks import named_benchmark
from embedkit.data.manifest import Data, Manifest, unreadable_error
from embedkit.data.reading import as_data, read_manifest
from embedkit.data.splitting import placed, require_no_overlap
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError, require_choice
from embedkit.inputs import KINDS
from embedkit.inputs.base import InputKind
from embedkit.papers.recipes import Recipe


def slug(text: str) -> str:
    """A short name that any file system takes.

    Args:
        text: Any name. Only the end of a long one is kept.
    """
    return re.sub(r"[^\w+]+", "-", text).strip("-")[-48:] or "data"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A benchmark or the user's data. Its files are read only when they are needed.

    Attributes:
        name: Its name in options and paths. It is a benchmark's own name only if the groups are the paper's.
        data: How to read it.
        benchmark: Its entry in the catalog. None for the user's own data.
        folder: Where a benchmark's files should be.
    """

    name: str
    data: Data
    benchmark: Benchmark | None = None
    folder: Path | None = None

    @property
    def standard(self) -> Benchmark | None:
        """The benchmark, if it is run with its usual groups."""
        return self.benchmark if self.benchmark and self.benchmark.name == self.name else None

    @property
    def title(self) -> str:
        """Its name in tables and messages."""
        return self.standard.title if self.standard else self.name

    @property
    def present(self) -> bool:
        """False for a benchmark whose folder is missing or empty."""
        return self.folder is None or (self.folder.is_dir() and any(self.folder.iterdir()))

    @cached_property
    def manifest(self) -> Manifest:
        """The data, read on first use."""
        return read_manifest(self.data)

    @property
    def kind(self) -> InputKind:
        """The kind of its inputs, which is known for an absent benchmark too."""
        return KINDS[self.benchmark.kind] if self.benchmark else self.manifest.require_inputs()

    @property
    def size(self) -> int:
        """The number of rows. For an absent benchmark, the catalog's count."""
        return self.benchmark.rows if self.benchmark and not self.present else len(self.manifest)

    @cached_property
    def _digests(self) -> tuple[np.ndarray, dict[int, str]]:
        return self.manifest.digests()

    @cached_property
    def rows(self) -> Rows:
        """Its rows, with a generated split if the data has none."""
        manifest = self.manifest
        return placed(manifest, self._digests[0]) if manifest.generates_splits else manifest.rows

    @cached_property
    def training_digest(self) -> str:
        """A digest of the data that a training and its history depend on, which is everything outside test."""
        digests, rows = self._digests[0], self.rows
        kept = np.flatnonzero(rows.splits != SPLITS.index("test"))
        columns = {"": rows.labels, **rows.attributes}
        arrays = {"inputs": digests[kept], "splits": rows.splits[kept]}
        codes = {name: column.codes[kept] for name, column in columns.items()}
        names = {name: column.names for name, column in columns.items()}
        return fingerprint(arrays_digest(arrays), arrays_digest(codes), names)

    def require_usable(self) -> None:
        """Check in advance for faults that would fail every job.

        Raises:
            EmbedkitError: If there are too few classes, an input is unreadable, or test rows occur outside test too.
        """
        self.manifest.require_classes()
        digests, unreadable = self._digests
        if unreadable:
            raise unreadable_error(self.manifest, unreadable, TRAIN_HINT)
        require_no_overlap(self.manifest, digests)

    @property
    def how_to_get(self) -> str:
        """The message that says how to get an absent benchmark."""
        assert self.benchmark
        name = self.benchmark.name
        return (
            f"{self.benchmark.title} is not in {self.folder}. Run `embedkit download {name}`, "
            f"or name your copy with --data {name}:DIR."
        )


def find_datasets(
    recipe: Recipe, sources: Any, reading: Data, only: Sequence[str], folder: Path
) -> list[Dataset]:
    """The datasets to run a recipe on.

    Args:
        recipe: Its benchmarks are taken if there are no sources.
        sources: One or several manifests, tables, BENCHMARK:DIR or `Data`.
        reading: The options for reading a source that is not a `Data` itself.
        only: The names of the datasets to keep. Empty for all.
        folder: The folder that holds the downloaded benchmarks.

    Raises:
        EmbedkitError: If there is no dataset, two have the same name, or a name in `only` is unknown.
    """
    sources = sources if isinstance(sources, list | tuple) else [sources]
    for name in () if sources else only:
        require_choice("benchmark", name, BENCHMARKS)
    usual = [f"{name}:{folder / BENCHMARKS[name].folder}" for name in dict.fromkeys(only or recipe.datasets)]
    datasets = [
        _dataset(
            as_data(source, DataOptions(attributes=reading.attributes))
            if isinstance(source, Data)
            else replace(reading, source=source)
        )
        for source in sources or usual
    ]
    names = [dataset.name for dataset in datasets]
    if not names:
        raise EmbedkitError(f"{recipe.name} names no `datasets`. Give it some with --data.")
    if len(set(names)) < len(names):
        raise EmbedkitError(f"Two datasets have the name {max(names, key=names.count)}. Run them separately.")
    for name in only if sources else ():
        require_choice("dataset", name, names)
    return [dataset for dataset in datasets if not (sources and only) or dataset.name in only]


def _dataset(data: Data) -> Dataset:
    if named := named_benchmark(data.source):
        benchmark, folder = named
        usual = set(data.attributes) in (set(), set(benchmark.attributes))
        name = benchmark.name if usual else slug("-".join([benchmark.name, *data.attributes]))
        return Dataset(name, data, benchmark, folder)
    path = Path(data.source if isinstance(data.source, str | Path) else "table").expanduser().resolve()
    name = slug(path.parent.name if path.stem == "manifest" else path.stem)
    return Dataset(f"own-{name}" if name in BENCHMARKS else name, data)
