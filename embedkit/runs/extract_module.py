"""`extract` for a `torch.nn.Module` and a `Dataset`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedkit.errors import EmbedkitError, require_choice
from embedkit.nets.devices import find_device
from embedkit.nets.extractor import Extractor
from embedkit.nets.items import ItemSteps
from embedkit.nets.modules import module_backbone
from embedkit.nets.options import BackboneSpec, Compute
from embedkit.runs.filling import Request, fill_cache
from embedkit.store.cache import Cache
from embedkit.store.data import as_data, describe
from embedkit.store.manifest import Data, Manifest, manifest_from_table
from embedkit.store.table import Table, read_table

BATCH_SIZE = 32
COMPUTE_OPTIONS = ("precision", "device", "batch_size", "compile")


def extract_module(
    dataset: Any,
    module: Any,
    output: str | Path,
    *,
    table: Any = None,
    attributes: Sequence[str] = (),
    subject: str | None = None,
    held_out: bool = False,
    layer: str | None = None,
    classes: Sequence[str] | None = None,
    head: bool = True,
    threads: int = 1,
    **options: Any,
) -> Cache:
    """Cache the features of `module` for each item. docs/python.md explains the options."""
    for name in options:
        require_choice(
            "option for a module", name, (*COMPUTE_OPTIONS, "table", "layer", "classes", "head", "threads")
        )
    if isinstance(dataset, str | Path | Data) or hasattr(dataset, "iloc"):
        raise EmbedkitError(
            "A module brings no preprocessing, so it needs a Dataset of tensors. Give the manifest as table=."
        )
    options["batch_size"] = options.get("batch_size") or BATCH_SIZE
    compute, data = Compute(**options), as_data(table, attributes, subject, held_out)
    described = _table(data, len(dataset) if hasattr(dataset, "__len__") else None)
    steps = ItemSteps(dataset, threads)
    listed, order = _strings(getattr(dataset, "classes", None)), _strings(classes)
    manifest = _manifest(steps, described, data, listed or order)
    backbone = module_backbone(module, steps, layer, manifest.rows.classes, find_device(compute.device))
    # A table's labels say nothing about which output is which; the dataset's own list does.
    if listed and backbone.linear and backbone.linear.out_features == len(listed):
        backbone = replace(backbone, class_names=listed)
    order = order if head and backbone.linear else None
    spec = BackboneSpec(backbone.name, classes=order, head=head)
    asked = {
        "spec": None,
        "module": [backbone.fingerprint(with_head=True), backbone.class_names, order, head],
        "precision": compute.precision,
        "run": None,
    }
    request = Request(manifest, steps.digests, asked, describe(data))
    return fill_cache(
        Path(output), request, lambda: Extractor(spec, compute, manifest, None, loaded=backbone)
    )


def _strings(names: Any) -> tuple[str, ...] | None:
    return None if names is None or isinstance(names, int) else tuple(map(str, names))


def _table(data: Data, size: int | None) -> Table | None:
    if data.source is None:
        return None
    table = read_table(data.source, data.wanted, data.encoding)
    if size is not None and len(table.row_numbers) != size:
        raise EmbedkitError(
            f"{table.source} has {len(table.row_numbers):,} rows, and the dataset has {size:,} items. "
            "Row i of the one must be item i of the other."
        )
    return table


def _manifest(steps: ItemSteps, table: Table | None, data: Data, names: tuple[str, ...] | None) -> Manifest:
    """The table's columns, and the items' labels and attributes where it has none."""
    places = range(len(steps.marks))
    found = {
        data.column(role): [
            _cell(marks.get(role), names if role == "label" else None) for marks in steps.marks
        ]
        for role in ("label", "attribute")
        if any(role in marks for marks in steps.marks)
    }
    inputs = [data.column(role) for role in ("path", "text", "text_pair")]
    table = table or Table("the dataset", (), {}, places)
    columns = (
        {"id": list(map(str, places))} | found | {k: v for k, v in table.columns.items() if k not in inputs}
    )
    if data.column("label") not in columns:
        raise EmbedkitError(
            "The items have no labels. Make each (input, label), or give table= with a label column."
        )
    roles = {role: name for role, name in data.columns.items() if name not in inputs}
    table = replace(table, header=tuple(dict.fromkeys([*table.header, *columns])), columns=columns)
    manifest = manifest_from_table(table, replace(data, columns=roles), Path.cwd())
    return replace(manifest, kind=steps.kind, inputs=list(map(str, places)))


def _cell(value: Any, names: tuple[str, ...] | None) -> str:
    """A whole number is a place among the classes' names, if there are any."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None if value != value else value
    if names and isinstance(value, int):
        if not 0 <= value < len(names):
            raise EmbedkitError(
                f"An item has the label {value}, but there are {len(names)} class names. Correct classes=, "
                "and give None for a label that is not known."
            )
        return names[value]
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)
