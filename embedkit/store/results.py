"""Results: a folder with one Parquet file that holds a row, with its head, per method and seed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.config import Goal
from embedkit.core.gate import gate_failures
from embedkit.core.head import Head
from embedkit.core.metrics import GroupScore, Scores
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError, unknown
from embedkit.files import atomic_write, require_known_format, require_writable
from embedkit.selection.bootstrap import Change
from embedkit.selection.evaluation import Picked, Result
from embedkit.selection.limits import TradeOff
from embedkit.selection.recommendation import Recommendation

FORMAT_VERSION = 2
FILE_NAME = "results.parquet"
REPAIR_RESULTS = "results"  # within the folder that `repair` writes
METADATA_KEY = b"embedkit"
AVERAGES = ("worst_group_accuracy", "mean_accuracy", "train_weighted_accuracy")
JSON_COLUMNS = ("settings", "picked", "inferred", "notes")
HEAD_COLUMNS = ["head_weight", "head_bias"]
FURTHER_SCORES = ("small_groups", "balanced_accuracy", "auroc", "rates", "gaps")  # share one JSON column
# Endings of the names of results that are no method's own: a blend with the current head, and that head without
# the threshold that all the others have.
BLEND, UNCHANGED = "-blend", "-unchanged"


@dataclass(frozen=True, eq=False)
class Results:
    """What `probe` found on one cache.

    Attributes:
        results: One result per method and seed.
        classes: The class names, in the order of the heads' outputs.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        cache: The cache's path, identity and provenance.
        skipped: Why each default method that did not run was left out, by name.
        notes: Remarks to show beside the scores.
        recommendation: None if it was switched off, or there was no choice.
        caveats: Reasons to trust the test scores less.
        estimates: By method, its accuracy on val in the groups of `annotate --attribute`, estimated from the answers.
        goal: What the heads were judged by.
        trade_off: The blends from the current head to the challenger's method, if its gain has a cost.
        audit: By method, its test accuracy on attributes that were not fitted on, and on pairs of attributes.
        confusion: By method, the number of test rows by true class and then by predicted class.
    """

    results: tuple[Result, ...]
    classes: tuple[str, ...]
    grouped_by: tuple[str, ...]
    cache: Mapping[str, Any]
    skipped: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    recommendation: Recommendation | None = None
    caveats: tuple[str, ...] = ()
    estimates: Mapping[str, tuple[GroupScore, ...]] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)
    trade_off: tuple[TradeOff, ...] = ()
    audit: Mapping[str, tuple[GroupScore, ...]] = field(default_factory=dict)
    confusion: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)

    @property
    def methods(self) -> list[str]:
        """The names of the methods that ran, in order."""
        return list(dict.fromkeys(result.method for result in self.results))

    def of(self, method: str) -> list[Result]:
        """Return a method's results, one per seed.

        Args:
            method: One of `methods`.

        Raises:
            EmbedkitError: If that method did not run.
        """
        if method not in self.methods:
            raise unknown("method in these results", method, self.methods)
        return [result for result in self.results if result.method == method]

    @property
    def recommended(self) -> Result | None:
        """The result of the recommended method and seed, or None if there is no recommendation."""
        if self.recommendation is None:
            return None
        return next(
            run for run in self.of(self.recommendation.method) if run.seed == self.recommendation.seed
        )

    @property
    def shipped(self) -> Result | None:
        """The result that `export` writes and `--fail-under` checks.

        It is the recommended one, or else the first seed of the only method, or else None.
        """
        return self.recommended or (self.results[0] if len(self.methods) == 1 else None)

    @property
    def contrasted(self) -> list[Result]:
        """The one or two results that reports compare, each with its first seed. Test scores play no part.

        They are the head in use and then the one to replace it, or its challenger; or else the first two methods.
        """
        names = self.methods[:2]
        if found := self.recommendation:
            names = [found.current, found.challenger]
            if found.current + UNCHANGED in self.methods:
                names = [found.current + UNCHANGED, found.method]
        return [self.of(name)[0] for name in names if name in self.methods]

    @property
    def shows_inferred(self) -> bool:
        """Whether test was scored on inferred groups, and has no labelled ones."""
        return not self.grouped_by and bool(self.results[0].test.inferred_groups)

    def failures(self, fail_under: float) -> list[str]:
        """Return why `shipped` fails a threshold, or an empty list. If `shipped` is None, every result must pass.

        Args:
            fail_under: The lowest acceptable value of the goal's metric on test, from 0 to 1.
        """
        runs = [self.shipped] if self.shipped else self.results
        return [
            f"{run.method} (seed {run.seed}) {reason}"
            for run in sorted(runs, key=lambda run: run.test.worst_group_accuracy)
            for reason in gate_failures(run.test, fail_under, self.goal)
        ]

    def summary(self) -> dict[str, Any]:
        """Return everything except the individual results, as plain values."""
        return {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "grouped_by": self.grouped_by,
            "cache": dict(self.cache),
            "skipped": dict(self.skipped),
            "notes": self.notes,
            "caveats": self.caveats,
            "estimates": {method: list(map(asdict, groups)) for method, groups in self.estimates.items()},
            "goal": asdict(self.goal),
            "trade_off": list(map(asdict, self.trade_off)),
            "audit": {method: list(map(asdict, groups)) for method, groups in self.audit.items()},
            "confusion": dict(self.confusion),
            "recommendation": self.recommendation and asdict(self.recommendation),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `probe --json` prints."""
        return {**self.summary(), "results": [result.to_dict() for result in self.results]}


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `probe` found on several caches of the same data, such as one per backbone.

    Attributes:
        results: Each cache's results, by its name.
        leaders: Each cache's best method on val, and its value of the metric there.
        best: The best cache on val. None if the caches were not compared.
        challenger: The best of the caches other than the first.
        gain: The change in the metric on val from the first cache to the challenger.
    """

    results: Mapping[str, Results]
    leaders: Mapping[str, tuple[str, float]]
    best: str | None = None
    challenger: str | None = None
    gain: Change | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `probe --json` prints for several caches."""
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
