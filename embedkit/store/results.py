"""Results: a folder with one Parquet file that holds a row, with its head, per method and seed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.head import Head
from embedkit.core.metrics import GroupScore, Scores
from embedkit.core.recommendation import Change, Recommendation
from embedkit.core.result import Picked, Result
from embedkit.errors import EmbedkitError, unknown
from embedkit.store.files import replacing, require_known_format

FORMAT_VERSION = 1
FILE_NAME = "results.parquet"
METADATA_KEY = b"embedkit"
AVERAGES = ("worst_group_accuracy", "mean_accuracy", "train_weighted_accuracy")


@dataclass(frozen=True, eq=False)
class Results:
    results: tuple[Result, ...]
    classes: tuple[str, ...]
    grouped_by: tuple[str, ...]  # the attributes; none means that the groups are the classes
    cache: Mapping[str, Any]  # its path, identity and provenance
    skipped: Mapping[str, str] = field(
        default_factory=dict
    )  # why a method that was not asked for did not run
    notes: tuple[str, ...] = ()
    recommendation: Recommendation | None = None  # None if it was switched off, or there was no choice

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(result.method for result in self.results))

    def of(self, method: str) -> list[Result]:
        """A method's results, one per seed."""
        if method not in self.methods:
            raise unknown("method in these results", method, self.methods)
        return [result for result in self.results if result.method == method]

    @property
    def recommended(self) -> Result | None:
        if self.recommendation is None:
            return None
        return next(
            run for run in self.of(self.recommendation.method) if run.seed == self.recommendation.seed
        )

    def summary(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "grouped_by": self.grouped_by,
            "cache": dict(self.cache),
            "skipped": dict(self.skipped),
            "notes": self.notes,
            "recommendation": self.recommendation and asdict(self.recommendation),
        }

    def to_dict(self) -> dict[str, Any]:
        """The document that `probe --json` prints."""
        return {**self.summary(), "results": [result.to_dict() for result in self.results]}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Several caches of the same data, such as one per backbone."""

    results: Mapping[str, Results]  # by each cache's name
    leaders: Mapping[str, tuple[str, float]]  # its best method on val, with that worst-group accuracy
    best: str | None = None  # None if val could not, or was not to, say
    challenger: str | None = None  # the best after the first cache
    gain: Change | None = None  # of the challenger over the first, in worst-group accuracy on val

    def to_dict(self) -> dict[str, Any]:
        """The document that `probe --json` prints for several caches."""
        leaders = {name: {"method": method, "val": value} for name, (method, value) in self.leaders.items()}
        return {
            "caches": {
                name: {**part.summary(), "leader": leaders.get(name)} for name, part in self.results.items()
            },
            "best": self.best,
            "challenger": self.challenger,
            "gain": self.gain and asdict(self.gain),
            "results": [
                {"cache": name, **run.to_dict()}
                for name, part in self.results.items()
                for run in part.results
            ],
        }


def write_results(folder: Path, results: Results) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow.json import read_json

    if (path := folder / FILE_NAME).exists():
        _summary(path, _read_parquet(path))  # never replace a stranger's file, or a newer release's
    # Through JSON and buffers, since pyarrow imports pandas to convert Python objects.
    lines = "\n".join(json.dumps(_record(result)) for result in results.results).encode()
    table = read_json(pa.BufferReader(lines), pa.json.ReadOptions(block_size=len(lines) + 1))
    for name in ("weight", "bias"):
        values = np.stack([getattr(result.head, name).ravel() for result in results.results])
        flat = pa.Array.from_buffers(pa.float32(), values.size, [None, pa.py_buffer(values)])
        table = table.append_column(f"head_{name}", pa.FixedSizeListArray.from_arrays(flat, values.shape[1]))
    with replacing(path) as temporary:
        table = table.replace_schema_metadata({METADATA_KEY: json.dumps(results.summary())})
        pq.write_table(table, temporary, write_page_checksum=True)


def _record(result: Result) -> dict[str, Any]:
    values = result.to_dict()
    return {
        "method": result.method,
        "seed": result.seed,
        **values["test"],
        "class_labels": result.labels_used["class"],
        "attribute_labels": result.labels_used["attribute"],
        **{
            name: json.dumps(values[name], default=_plain)
            for name in ("settings", "picked", "inferred", "notes")
        },
    }


def _plain(value: Any) -> Any:
    """NumPy numbers and arrays, which a user's method may well put among its settings."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_results(folder: str | Path) -> Results:
    path = Path(folder) if Path(folder).suffix == ".parquet" else Path(folder) / FILE_NAME
    if not path.is_file() and Path(folder).is_file():
        raise EmbedkitError(
            f"{folder} is a file, not a folder of results. Give the folder that `embedkit probe` wrote, such as "
            f"results/{Path(folder).stem}."
        )
    if not path.is_file():
        raise EmbedkitError(
            f"There are no results in {folder}. Make them with `embedkit probe CACHE -o {folder}`."
        )
    table = _read_parquet(path)
    summary = _summary(path, table)
    return Results(
        tuple(map(_result, table.to_pylist())),
        tuple(summary["classes"]),
        tuple(summary["grouped_by"]),
        summary["cache"],
        summary["skipped"],
        tuple(summary["notes"]),
        Recommendation.from_dict(summary["recommendation"]) if summary.get("recommendation") else None,
    )


def _read_parquet(path: Path) -> Any:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise EmbedkitError(
            f"{path} cannot be read ({error}). Run `embedkit probe` again, with another -o."
        ) from None


def _summary(path: Path, table: Any) -> dict[str, Any]:
    if METADATA_KEY not in (table.schema.metadata or {}):
        raise EmbedkitError(f"{path} was not written by embedkit. Name another results folder.")
    summary = json.loads(table.schema.metadata[METADATA_KEY])
    require_known_format(path, "results file", summary["format_version"], FORMAT_VERSION)
    return summary


def _result(record: dict[str, Any]) -> Result:
    groups = tuple(
        GroupScore(**{**group, "interval": tuple(group["interval"])}) for group in record["groups"]
    )
    worst, mean, weighted = (record[name] for name in AVERAGES)
    bias = np.array(record["head_bias"])
    picked, inferred = json.loads(record["picked"]), json.loads(record["inferred"])
    return Result(
        record["method"],
        record["seed"],
        json.loads(record["settings"]),
        {"class": record["class_labels"], "attribute": record["attribute_labels"]},
        Scores(worst, mean, weighted, groups, tuple(record["missing_groups"])),
        Head(np.reshape(record["head_weight"], (len(bias), -1)), bias),
        picked and Picked(tuple(picked["ids"]), picked["groups"], picked["accuracy"]),
        None if inferred is None else tuple(inferred),
        tuple(json.loads(record["notes"])),
    )
