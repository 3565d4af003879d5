"""From whatever the user calls DATA to a manifest."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from embedkit.store.benchmarks.reading import named_benchmark, read_benchmark, refuse_near_miss
from embedkit.store.folders import read_class_folders
from embedkit.store.manifest import Data, Manifest, manifest_from_table
from embedkit.store.table import read_table


def as_data(
    data: Any, attributes: Sequence[str] = (), subject: str | None = None, held_out: bool = False
) -> Data:
    """`data` as a `Data`. Verbs take these few options beside it, because most calls need one of them."""
    data = data if isinstance(data, Data) else Data(data)
    given: dict[str, Any] = {"attributes": attributes, "subject": subject, "held_out": held_out}
    return replace(data, **{name: value for name, value in given.items() if value})


def read_manifest(data: Data, need_labels: bool = True) -> Manifest:
    if named := named_benchmark(data.source):
        return read_benchmark(*named, data)
    if not isinstance(data.source, str | Path):
        table, root = read_table(data.source, data.wanted), Path.cwd()
    elif (path := Path(data.source).expanduser()).is_dir() and not (path / "manifest.csv").exists():
        table, root = read_class_folders(path, data.encoding, data.column("label") in data.wanted), path
    else:
        if not path.exists():
            refuse_near_miss(path)
        path = path / "manifest.csv" if path.is_dir() else path
        table, root = read_table(path, data.wanted, data.encoding), path.parent
    return manifest_from_table(table, data, Path(data.root or root).absolute(), need_labels)


def describe(data: Data) -> dict[str, Any]:
    """Plain values from which `Data(**values)` finds the same examples, from any working folder."""
    values = {item.name: getattr(data, item.name) for item in fields(data)}
    return values | {
        "source": _absolute(data.source),
        "attributes": list(data.attributes),
        "columns": dict(data.columns),
        "root": str(Path(data.root).absolute()) if data.root else None,
    }


def _absolute(source: Any) -> str | None:
    if named := named_benchmark(source):
        return f"{named[0].name}:{named[1].absolute()}"
    return str(Path(source).expanduser().absolute()) if isinstance(source, str | Path) else None
