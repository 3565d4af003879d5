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
    """A short name that any file system takes."""
    return re.sub(r"[^\w+]+", "-", text).strip("-")[-48:] or "data"


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str  # a benchmark's own only if the groups are the paper's
    data: Data
    benchmark: Benchmark | None = None
    folder: Path | None = None  # a benchmark's

    @property
    def standard(self) -> Benchmark | None:
        """The benchmark, if it is run with its usual groups."""
        return self.benchmark if self.benchmark and self.benchmark.name == self.name else None

    @property
    def title(self) -> str:
        return self.standard.title if self.standard else self.name

    @property
    def present(self) -> bool:
        return self.folder is None or (self.folder.is_dir() and any(self.folder.iterdir()))

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.data)

    @property
    def kind(self) -> InputKind:
        return KINDS[self.benchmark.kind] if self.benchmark else self.manifest.require_inputs()

    @property
    def size(self) -> int:
        return self.benchmark.rows if self.benchmark and not self.present else len(self.manifest)

    @cached_property
    def _digests(self) -> tuple[np.ndarray, dict[int, str]]:
        return self.manifest.digests()

    @cached_property
    def rows(self) -> Rows:
        manifest = self.manifest
        return manifest.rows if manifest.split_seed is None else placed(manifest, self._digests[0])

    @cached_property
    def training_digest(self) -> str:
        """Of all that a training and its history depend on, which is everything outside test."""
        digests, rows = self._digests[0], self.rows
        kept = np.flatnonzero(rows.splits != SPLITS.index("test"))
        columns = {"": rows.labels, **rows.attributes}
        arrays = {"inputs": digests[kept], "splits": rows.splits[kept]}
        codes = {name: column.codes[kept] for name, column in columns.items()}
        names = {name: column.names for name, column in columns.items()}
        return fingerprint(arrays_digest(arrays), arrays_digest(codes), names)

    def require_usable(self) -> None:
        """Find now what would fail every job."""
        self.manifest.require_classes()
        digests, unreadable = self._digests
        if unreadable:
            raise unreadable_error(self.manifest, unreadable, TRAIN_HINT)
        require_no_overlap(self.manifest, digests)

    @property
    def how_to_get(self) -> str:
        assert self.benchmark
        name = self.benchmark.name
        return (
            f"{self.benchmark.title} is not in {self.folder}. Run `embedkit download {name}`, "
            f"or name your copy with --data {name}:DIR."
        )


def find_datasets(
    recipe: Recipe, sources: Any, reading: Data, only: Sequence[str], folder: Path
) -> list[Dataset]:
    """The datasets in `sources`, or else the recipe's benchmarks under `folder`. `reading` says how to read them."""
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
        raise EmbedkitError(f"Two datasets go by the name {max(names, key=names.count)}. Run them apart.")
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
