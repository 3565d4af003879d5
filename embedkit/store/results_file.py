"""The results folder: one Parquet file that holds a row, with its head, per method and seed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.head import Head
from embedkit.core.metrics import GroupScore, Scores
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError
from embedkit.files import atomic_write, require_known_format, require_writable
from embedkit.selection.evaluation import Picked, Result
from embedkit.store.results import FORMAT_VERSION, Results

FILE_NAME = "results.parquet"
REPAIR_RESULTS = "results"  # within the folder that `repair` writes
METADATA_KEY = b"embedkit"
AVERAGES = ("worst_group_accuracy", "mean_accuracy", "train_weighted_accuracy")
JSON_COLUMNS = ("settings", "picked", "inferred", "notes")
HEAD_COLUMNS = ["head_weight", "head_bias"]
FURTHER_SCORES = ("small_groups", "balanced_accuracy", "auroc", "rates", "gaps")  # share one JSON column


def _schema() -> Any:
    import pyarrow as pa

    interval = pa.list_(pa.float64())
    group = [("name", pa.string()), ("count", pa.int64()), ("accuracy", pa.float64()), ("interval", interval)]
    return pa.schema(
        [
            ("method", pa.string()),
            ("seed", pa.int64()),
            *((name, pa.float64()) for name in AVERAGES),
            ("groups", pa.list_(pa.struct(group))),
            ("missing_groups", pa.list_(pa.string())),
            *((name, pa.list_(pa.struct(group))) for name in ("checks", "inferred_groups")),
            *((name, pa.int64()) for name in ("class_labels", "attribute_labels")),
            *((name, pa.string()) for name in (*JSON_COLUMNS, "further_scores")),
        ]
    )


def require_replaceable(folder: Path, cache: Path | None = None) -> None:
    """Check that results may be written to a folder.

    Args:
        folder: The destination. It need not exist.
        cache: If given, results already there must be of this cache.

    Raises:
        EmbedkitError: If the file there is damaged, or from another program, a newer release or another cache.
    """
    require_writable(path := folder / FILE_NAME)
    if not path.exists():
        return
    with _reading(path):
        source = _summary(path, _read_parquet(path))["cache"]["path"]
    if cache and Path(source) != cache.resolve():
        raise EmbedkitError(f"{folder} holds the results of {source}. Name a folder for these with -o.")


def write_results(folder: Path, results: Results) -> None:
    """Write results atomically, with a checksum.

    Args:
        folder: The destination. Earlier results there are replaced.
        results: What to write, including every head.

    Raises:
        EmbedkitError: If the file cannot be written, or `require_replaceable` refuses.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow import json as arrow_json

    require_replaceable(folder)
    # pyarrow imports pandas to convert Python objects, which takes longer than a small probe. JSON and buffers don't.
    lines = "\n".join(json.dumps(_record(result)) for result in results.results).encode()
    options = arrow_json.ReadOptions(block_size=len(lines) + 1), arrow_json.ParseOptions(_schema())
    table = arrow_json.read_json(pa.BufferReader(lines), *options)
    for name in ("weight", "bias"):
        values = np.stack([getattr(result.head, name).ravel() for result in results.results])
        flat = pa.Array.from_buffers(pa.float32(), values.size, [None, pa.py_buffer(values)])
        table = table.append_column(f"head_{name}", pa.FixedSizeListArray.from_arrays(flat, values.shape[1]))
    summary = json.loads(json.dumps(results.summary()))
    summary["checksum"] = _checksum(summary, table)
    with atomic_write(folder / FILE_NAME) as temporary:
        table = table.replace_schema_metadata({METADATA_KEY: json.dumps(summary)})
        pq.write_table(table, temporary, write_page_checksum=True)


def _heads(table: Any) -> dict[str, np.ndarray]:
    return {
        name: np.from_dlpack(table[name].combine_chunks().flatten()).reshape(len(table), -1)
        for name in HEAD_COLUMNS
    }


def _checksum(summary: Mapping[str, Any], table: Any) -> str:
    """Parquet's own checksums cover neither the footer nor the pages' headers."""
    return fingerprint(summary, table.drop_columns(HEAD_COLUMNS).to_pylist(), arrays_digest(_heads(table)))


def _record(result: Result) -> dict[str, Any]:
    values = result.to_dict()
    return {
        "method": result.method,
        "seed": result.seed,
        **{name: value for name, value in values["test"].items() if name not in FURTHER_SCORES},
        "further_scores": json.dumps({name: values["test"][name] for name in FURTHER_SCORES}),
        "class_labels": result.labels_used["class"],
        "attribute_labels": result.labels_used["attribute"],
        **{name: json.dumps(values[name], default=_plain) for name in JSON_COLUMNS},
    }


def _plain(value: Any) -> Any:
    """Convert NumPy numbers and arrays, which a user's method may put among its settings."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def read_results(folder: str | Path) -> Results:
    """Read the results that `probe` wrote, with their heads.

    Args:
        folder: The results folder, the Parquet file in it, or a folder that `repair` wrote.

    Raises:
        EmbedkitError: If they are missing, damaged or from a newer release.
    """
    path = Path(folder) if Path(folder).suffix == ".parquet" else Path(folder) / FILE_NAME
    if not path.is_file() and (inner := Path(folder, REPAIR_RESULTS, FILE_NAME)).is_file():
        path = inner
    if not path.is_file() and Path(folder).is_file():
        raise EmbedkitError(
            f"{folder} is a file, not a folder of results. Give the folder that `embedkit probe` wrote, such as "
            f"results/{Path(folder).stem}."
        )
    if not path.is_file():
        raise EmbedkitError(
            f"There are no results in {folder}. Make them with `embedkit probe CACHE -o {folder}`."
        )
    with _reading(path):
        table = _read_parquet(path)
        summary = _summary(path, table)
        checksum = summary.pop("checksum", None)
        if (checksum or summary["format_version"] > 1) and checksum != _checksum(summary, table):
            raise ValueError("it fails its checksum")
        records = zip(table.drop_columns(HEAD_COLUMNS).to_pylist(), *_heads(table).values(), strict=True)
        runs = tuple(_result(record, weight, bias, summary["classes"]) for record, weight, bias in records)
        kinds = {item.name: item.type for item in fields(Results) if item.name != "results"}
        return Results(
            runs, **{name: _as(kinds[name], value) for name, value in summary.items() if name in kinds}
        )


def _as(kind: Any, value: Any) -> Any:
    """Convert plain values to a declared type."""
    import msgspec

    return msgspec.convert(value, kind)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except EmbedkitError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise EmbedkitError(
            f"{path} cannot be read ({str(error).strip()[:200]}). Run `embedkit probe` again, with another -o."
        ) from None


def _read_parquet(path: Path) -> Any:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read()


def _summary(path: Path, table: Any) -> dict[str, Any]:
    if METADATA_KEY not in (table.schema.metadata or {}):
        raise EmbedkitError(f"{path} was not written by embedkit. Name another results folder.")
    summary = json.loads(table.schema.metadata[METADATA_KEY])
    require_known_format(path, "results file", summary["format_version"], FORMAT_VERSION)
    return summary


def _groups(stored: Sequence[Mapping[str, Any]], classes: list[str]) -> tuple[GroupScore, ...]:
    return tuple(
        GroupScore(_name(group["name"], classes), group["count"], group["accuracy"], tuple(group["interval"]))
        for group in stored
    )


def _result(record: dict[str, Any], weight: np.ndarray, bias: np.ndarray, classes: list[str]) -> Result:
    groups, checks, inferred_groups = (
        _groups(record.get(name, ()), classes) for name in ("groups", "checks", "inferred_groups")
    )
    worst, mean, weighted = (record[name] for name in AVERAGES)
    missing = tuple(_name(name, classes) for name in record["missing_groups"])
    picked, inferred = json.loads(record["picked"]), json.loads(record["inferred"])
    kinds = {item.name: item.type for item in fields(Scores)}
    further = {
        name: _as(kinds[name], value)
        for name, value in json.loads(record.get("further_scores", "{}")).items()
    }
    return Result(
        record["method"],
        record["seed"],
        json.loads(record["settings"]),
        {"class": record["class_labels"], "attribute": record["attribute_labels"]},
        Scores(worst, mean, weighted, groups, missing, checks, inferred_groups, **further),
        Head(weight.reshape(len(bias), -1).copy(), bias.copy()),
        picked and Picked(tuple(picked["ids"]), picked["groups"], picked["accuracy"]),
        None if inferred is None else tuple(inferred),
        tuple(json.loads(record["notes"])),
    )


def _name(stored: str | datetime, classes: list[str]) -> str:
    """Format version 1 stored the names of classes as timestamps if all of them looked like dates."""
    for name in classes if isinstance(stored, datetime) else ():
        with suppress(ValueError):
            if datetime.fromisoformat(name).replace(tzinfo=None) == stored:
                return name
    return str(stored)
