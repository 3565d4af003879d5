"""`extract`: run a backbone over a manifest or a `Dataset`, and cache the features."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.config import BackboneSpec, Compute, DataOptions, FeatureOptions, takes
from embedkit.core.splits import Partition
from embedkit.data.columns import manifest_from_table
from embedkit.data.manifest import (
    INPUT_COLUMNS,
    Data,
    Manifest,
    require_readable,
)
from embedkit.data.reading import as_data, describe, read_manifest
from embedkit.data.splitting import announce_split, require_no_overlap
from embedkit.data.tables import Table, read_table
from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError
from embedkit.files import remove, write_lock
from embedkit.progress import log
from embedkit.store.cache import Cache, Description, work_folder
from embedkit.store.cache_builder import CacheBuilder, ModelRecord, Request
from embedkit.store.exported import model_folder
from embedkit.store.run import is_run, open_run
from embedkit.store.sources import seen_by

if TYPE_CHECKING:
    from embedkit.inputs.tensor import TensorTransform
    from embedkit.models.extract import Extractor

UNREADABLE_HINT = "Replace them, delete their rows, or add --skip-unreadable. Finished work is kept."
# Raise this when the same files begin to give other features. An older cache is then reused only after the model
# has been loaded and its fingerprint compared.
LOADERS_VERSION = 2
ONLY_FOR_MODULES = ("table", "layer", "threads")
NOT_FOR_MODULES = (
    "skip_unreadable",
    "ray",
    *sorted(FeatureOptions.__dataclass_fields__.keys() - {"classes", "head"}),
)

RowFilter = Callable[[Manifest, np.ndarray], np.ndarray]
_Loader = Callable[[Manifest], "Extractor"]


@dataclass(frozen=True)
class ExtractOptions(Compute, FeatureOptions, DataOptions):
    """The parameters of `extract`.

    Attributes:
        data: A manifest, a folder of class folders, BENCHMARK:DIR, a pandas or Arrow table, or a `Data`.
            With a module as the backbone, a map-style `Dataset` that does the preprocessing.
        backbone: timm:NAME, torchvision:NAME, hf:REPOSITORY, a model folder or a run. In Python, also any
            `torch.nn.Module`.
        output: The cache to write, such as cache/x.h5.
        skip_unreadable: Leave out pictures that cannot be read, instead of stopping.
        ray: Share the rows among Ray's workers: local, auto or a cluster's HOST:PORT.
        table: For a module: a manifest, table or `Data` whose row i describes item i.
        layer: For a module: the submodule whose output is the features. "" is the module itself.
        threads: For a module: how many threads may read the dataset at once.
    """

    data: Any
    backbone: Any
    output: str | Path
    _: KW_ONLY
    skip_unreadable: bool = False
    ray: str | None = None
    table: Any = None
    layer: str | None = None
    threads: int = 1


@takes(ExtractOptions)
def extract(options: ExtractOptions) -> Cache:
    """Run a backbone once and cache its features.

    Rows that an earlier call finished are not computed again, so an interrupted extraction resumes.

    Args:
        options: The parameters.

    Returns:
        The cache, opened.

    Raises:
        EmbedkitError: If the data or the model cannot be used. The old cache and finished rows are kept.
    """
    return extract_rows(options)


def extract_rows(options: ExtractOptions, needed: RowFilter | None = None) -> Cache:
    """Do what `extract` does, for some of the rows.

    Args:
        options: The parameters of `extract`.
        needed: Gives the positions of the rows to cache, from the manifest and its digests. None takes all.
    """
    output = Path(options.output)
    with ExitStack() as stack:
        named = isinstance(options.backbone, str | Path)
        request, loader = _from_name(options, stack) if named else _from_module(options)
        require_no_overlap(request.manifest, request.digests, request.seen)
        request = request.take(needed(request.manifest, request.digests)) if needed else request
        stack.enter_context(write_lock(output))
        builder = CacheBuilder(request, output)
        load = cache(lambda: loader(request.manifest))  # the model is loaded only if it has work
        if model := builder.reusable_model():
            _state(model)
        else:
            model = _compute_features(builder, load())
        about = builder.describe(model)
        written = builder.write(replace(about, early_logits=_early_logits(builder, about, load)))
        remove(work_folder(output))
    announce_split(request.manifest, written.about.rows)
    return written


def _state(model: ModelRecord) -> None:
    """Say which weights were loaded, what the features are, and whether the head was kept."""
    said = model.provenance.get("statement", {})
    for line in said.get("notes", ()):
        log.info("%s", line)
    for line in said.get("warnings", ()):
        log.warning("%s", line)


def _compute_features(builder: CacheBuilder, extractor: "Extractor") -> ModelRecord:
    manifest, model, key = builder.manifest, extractor.record(), extractor.final.fingerprint
    _state(model)
    if not model.classes:
        manifest.require_classes()
    extractor.provenance.update(builder.reused_inference_config(key))
    if job := builder.job(key, np.arange(len(manifest))):
        builder.mark_unreadable(extractor.fill("Features", extractor.final, job))
    require_readable(manifest, builder.unreadable, builder.request.skip_unreadable, UNREADABLE_HINT)
    return model


def _early_logits(
    builder: CacheBuilder, about: Description, load: Callable[[], "Extractor"]
) -> dict[str, np.ndarray]:
    """Each early checkpoint's logits on the pool, from which SELF picks.

    Without a run's fixed partition, any val row may fall into the pool, so all of val is computed.
    """
    pool = about.rows.in_split("val") if about.roles is None else Partition.from_roles(about.roles).pool
    keys = about.provenance["early_fingerprints"]
    if any(builder.job(key, builder.kept[pool]) for key in keys.values()):
        for name, weights in load().early():
            if job := builder.job(keys[name], builder.kept[pool]):
                builder.mark_unreadable(load().fill(f"Early checkpoint {name}", weights, job))
    return builder.early_logits(about, pool)


def _refuse(options: ExtractOptions, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if _was_given(options, name)]:
        raise EmbedkitError(f"{reason} Leave out {', '.join(given)}.")


def _was_given(options: ExtractOptions, name: str) -> bool:
    value, default = getattr(options, name), getattr(ExtractOptions, name)
    return value is not None if default is None else bool(value) and value != default


def _from_name(options: ExtractOptions, stack: ExitStack) -> tuple[Request, _Loader]:
    """The cache request and a loader of the model, for a backbone that is given by name or folder."""
    _refuse(options, ONLY_FOR_MODULES, "Some options apply only when the backbone is a torch.nn.Module.")
    folder = model_folder(Path(options.backbone).expanduser())
    spec = BackboneSpec(
        str(folder.resolve() if folder.is_dir() else options.backbone), **options.only(FeatureOptions)
    )
    data, compute = as_data(options.data, options), options.part(Compute)
    manifest = read_manifest(data)
    manifest.require_inputs()
    if not (spec.classes or spec.checkpoint or folder.is_dir()):  # a model may have its own class names
        manifest.require_classes()
    digests, unreadable = manifest.digests()
    require_readable(manifest, unreadable, options.skip_unreadable, UNREADABLE_HINT)
    run = open_run(folder) if is_run(folder) else None
    seen = seen_by(folder, spec.checkpoint, manifest, digests)
    settings = {
        "spec": _absolute(spec),
        "loaders": LOADERS_VERSION,
        "precision": compute.precision,
        "run": run and dict(run.record),
        "seen": seen and arrays_digest({"digests": seen.digests}),
    }

    def load(rows: Manifest) -> "Extractor":
        from embedkit.models.extract import Extractor
        from embedkit.models.ray import RayRunner, ray_workers

        workers = stack.enter_context(ray_workers(options.ray, compute.device)) if options.ray else None
        return Extractor(spec, compute, rows, run, RayRunner(compute, workers) if workers else None)

    return Request(
        manifest, digests, settings, describe(data), seen, unreadable, options.skip_unreadable
    ), load


def _absolute(spec: BackboneSpec) -> dict[str, Any]:
    """The spec as JSON, from which `BackboneSpec(**values)` finds the same files from any working folder."""
    checkpoint = spec.checkpoint and str(Path(spec.checkpoint).resolve())
    return asdict(spec) | {
        "checkpoint": checkpoint,
        "early": [str(Path(path).resolve()) for path in spec.early],
    }


def _from_module(options: ExtractOptions) -> tuple[Request, _Loader]:
    """The cache request and a loader of the model, for a `torch.nn.Module` with a `Dataset`."""
    from embedkit.inputs.tensor import TensorTransform
    from embedkit.models.devices import find_device
    from embedkit.models.extract import Extractor
    from embedkit.models.loaders.module import module_backbone

    _refuse(options, NOT_FOR_MODULES, "Some options do not apply when the backbone is a torch.nn.Module.")
    dataset, data = options.data, as_data(options.table, options)
    if isinstance(dataset, str | Path | Data) or hasattr(dataset, "iloc"):
        raise EmbedkitError(
            "A module has no preprocessing of its own, so it needs a Dataset of tensors. Give the manifest as table=."
        )
    described = _item_table(data, len(dataset) if hasattr(dataset, "__len__") else None)
    transform = TensorTransform(dataset, options.threads)
    listed, order = _names(getattr(dataset, "classes", None)), _names(options.classes)
    manifest = _item_manifest(transform, described, data, listed or order)
    device = find_device(options.device)
    backbone = module_backbone(options.backbone, transform, options.layer, manifest.rows.classes, device)
    # A table's labels say nothing about which output is which; the dataset's own list does.
    if listed and backbone.linear and backbone.linear.out_features == len(listed):
        backbone = replace(backbone, class_names=listed)
    spec = BackboneSpec(
        backbone.name, classes=order if options.head and backbone.linear else None, head=options.head
    )
    settings = {
        "spec": None,
        "module": [backbone.fingerprint(with_head=True), backbone.class_names, spec.classes, spec.head],
        "precision": options.precision,
        "run": None,
    }
    request = Request(manifest, transform.digests, settings, describe(data))
    return request, lambda rows: Extractor(spec, options, rows, None, loaded=backbone)


def _names(names: Any) -> tuple[str, ...] | None:
    return None if names is None or isinstance(names, int) else tuple(map(str, names))


def _item_table(data: Data, size: int | None) -> Table | None:
    if data.source is None:
        return None
    table = read_table(data.source, data.wanted, data.encoding)
    if size is not None and len(table.row_numbers) != size:
        raise EmbedkitError(
            f"{table.source} has {len(table.row_numbers):,} rows, and the dataset has {size:,} items. "
            "Row i of the table must describe item i of the dataset."
        )
    return table


def _item_manifest(
    transform: "TensorTransform", table: Table | None, data: Data, names: tuple[str, ...] | None
) -> Manifest:
    """The table's columns, and the items' labels and attributes where it has none."""
    places = range(len(transform.marks))
    found = {
        data.column(role): [
            _cell(marks.get(role), names if role == "label" else None) for marks in transform.marks
        ]
        for role in ("label", "attribute")
        if any(role in marks for marks in transform.marks)
    }
    inputs = [data.column(role) for role in INPUT_COLUMNS]
    table = table or Table("the dataset", (), {}, places)
    columns = (
        {"id": list(map(str, places))} | found | {k: v for k, v in table.columns.items() if k not in inputs}
    )
    if data.column("label") not in columns:
        raise EmbedkitError(
            "The items have no labels. Return (input, label) from the dataset, or give table= with a label column."
        )
    roles = {role: name for role, name in data.columns.items() if name not in inputs}
    table = replace(table, header=tuple(dict.fromkeys([*table.header, *columns])), columns=columns)
    manifest = manifest_from_table(table, replace(data, columns=roles), Path.cwd())
    return replace(manifest, kind=transform.kind, inputs=list(map(str, places)))


def _cell(value: Any, names: tuple[str, ...] | None) -> str:
    """An item's label or attribute as text. With class names, a whole number is an index into them."""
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
