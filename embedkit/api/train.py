"""`train`: fine-tune a backbone by ERM into a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.config import BackboneSpec, Compute, DataOptions, Hardware, ModelOptions, Training, takes
from embedkit.core.rows import Rows
from embedkit.core.splits import Partition, make_partition
from embedkit.data.manifest import Manifest, unreadable_error
from embedkit.data.reading import as_data, describe, read_manifest
from embedkit.data.splitting import (
    announce_split,
    for_trained_model,
    placed,
    require_known_training_rows,
    require_no_overlap,
)
from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError, some
from embedkit.files import write_lock
from embedkit.progress import log
from embedkit.store.run import Run, is_run, open_run, start_run

if TYPE_CHECKING:
    from embedkit.models.backbone import Backbone
    from embedkit.models.train import DistributedContext


COPY_NAME = "inputs.tmp"
TRAIN_HINT = "Replace them, or delete their rows."


@dataclass(frozen=True)
class TrainOptions(Hardware, ModelOptions, Training, DataOptions):
    """The parameters of `train`.

    Attributes:
        data: A manifest, a folder of class folders, BENCHMARK:DIR, a pandas or Arrow table, or a `Data`.
        backbone: timm:NAME, torchvision:NAME, hf:REPOSITORY, a model folder or a run.
        output: The run's folder, such as runs/erm.
    """

    data: Any
    backbone: str | Path
    output: str | Path


@takes(TrainOptions)
def train(options: TrainOptions) -> Run:
    """Fine-tune a backbone by ERM, keeping early checkpoints.

    An unfinished run in `output` resumes, and a finished one is left as it is.

    Args:
        options: The parameters.

    Returns:
        The finished run. Its `folder` can be given to `extract` as the backbone.

    Raises:
        EmbedkitError: If the data or the model cannot be used, or `output` holds a different run.
    """
    spec = BackboneSpec(str(options.backbone), **options.only(ModelOptions))
    compute = Compute(**options.only(Hardware))
    data, output = as_data(options.data, options), Path(options.output)
    manifest = read_manifest(data)
    settings = options.with_defaults(manifest.require_inputs().training)
    manifest.require_classes()
    digests, unreadable = manifest.digests()
    if unreadable:
        raise unreadable_error(manifest, unreadable, TRAIN_HINT)
    require_no_overlap(manifest, digests)
    if spec.checkpoint:
        require_known_training_rows(manifest, str(spec.checkpoint))

    from embedkit.models.extract import warn_of_truncation
    from embedkit.models.loaders import load_backbone, require_same_kind
    from embedkit.models.train import Trainer, distributed_context, seed_torch

    with (
        distributed_context(compute.device) as context,
        write_lock(output) if context.is_main else nullcontext(),
    ):
        seed_torch(settings.seed, "new layers")
        model = replace(load_backbone(spec, classifier=True), trained_head=True)
        require_same_kind(model, manifest)
        trained = spec.checkpoint or set(model.class_names or ()) == set(manifest.rows.classes)
        given, manifest = manifest, for_trained_model(manifest) if trained else manifest
        model.set_outputs(len(manifest.rows.classes))
        fresh = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        if not fresh and not is_run(output):
            raise EmbedkitError(f"{output} exists and is not a run of `embedkit train`. Choose another -o.")
        context.wait()
        if fresh and context.is_main:
            _require_readable(manifest)
            rows = _rows_with_splits(manifest, digests, model, compute)
            partition = make_partition(rows, settings.seed, settings.partition)
            _require_every_class(manifest, partition)
            record = {
                **_identity(model, settings, manifest, digests, partition),
                "backbone": model.name,
                "preprocessing": model.transform.describe(),
                "data": describe(data),
            }
            start_run(output, record, digests, rows.splits, partition.roles(len(rows)))
            announce_split(given, rows)
        context.wait()
        run = open_run(output)
        manifest, partition = _as_in_run(run, manifest, digests, settings)
        _require_same(run, _identity(model, settings, manifest, digests, partition))
        if run.finished:
            run.verify()
            log.info("%s is up to date.", output)
            return run
        if context.is_main:
            warn_of_truncation(model, manifest, " (see --max-length)")
        with _shuffleable(manifest, output / COPY_NAME, context) as shuffleable:
            Trainer(model, shuffleable, partition, settings, compute, context).train(run)
            context.wait()
    return run


@contextmanager
def _shuffleable(manifest: Manifest, path: Path, context: "DistributedContext") -> Iterator[Manifest]:
    """Training draws rows at random, so inputs that can only be streamed are copied to `path` while it lasts."""
    kind = manifest.require_inputs()
    try:
        if context.is_main:
            kind.write_copy(manifest.inputs, path)
        context.wait()
        yield replace(manifest, inputs=kind.in_copy(manifest.inputs, path))
    finally:
        if context.is_main:
            path.unlink(missing_ok=True)


def _rows_with_splits(manifest: Manifest, digests: np.ndarray, model: "Backbone", compute: Compute) -> Rows:
    """The rows with their splits.

    A generated split must keep near-copies together, so they are found first, with the backbone before training.
    """
    if not manifest.generates_splits:
        return placed(manifest, digests)
    from embedkit.models.extract import stored_features

    with stored_features("Looking for near-copies", model, manifest.inputs, compute) as features:
        return placed(manifest, digests, features)


def _as_in_run(
    run: Run, manifest: Manifest, digests: np.ndarray, settings: Training
) -> tuple[Manifest, Partition]:
    """The run's own split and partition, unless the rows have changed since it began."""
    known, made = run.rows(), manifest.split_seed is not None
    if np.array_equal(known.digests, digests) and (
        made or np.array_equal(manifest.as_given(known.splits), manifest.rows.splits)
    ):
        assert known.roles is not None
        return replace(manifest, rows=replace(manifest.rows, splits=known.splits)), Partition.from_roles(
            known.roles
        )
    rows = placed(manifest, digests, known=known)
    return replace(manifest, rows=rows), make_partition(rows, settings.seed, settings.partition)


def _identity(
    model: "Backbone", settings: Training, manifest: Manifest, digests: np.ndarray, partition: Partition
) -> dict[str, Any]:
    """All that the trained weights depend on."""
    examples = {"inputs": digests[partition.erm], "labels": manifest.rows.labels.codes[partition.erm]}
    return {
        "settings": asdict(settings),
        "classes": list(manifest.rows.classes),
        "training rows": arrays_digest(examples),
        "backbone or preprocessing": model.fingerprint(),
    }


def _require_same(run: Run, identity: dict[str, Any]) -> None:
    changed = [
        name for name, value in identity["settings"].items() if run.record["settings"].get(name) != value
    ]
    changed += [
        name for name, value in identity.items() if name != "settings" and run.record.get(name) != value
    ]
    if changed:
        raise EmbedkitError(
            f"{run.folder} holds a run that differs in: {some(changed)}. Choose another -o, or delete it."
        )


def _require_every_class(manifest: Manifest, partition: Partition) -> None:
    labels = manifest.rows.labels
    if absent := sorted(set(labels.names) - set(labels.take(partition.erm).values())):
        raise EmbedkitError(
            f"{manifest.source} has no train row of class {some(map(repr, absent))}. Add some."
        )


def _require_readable(manifest: Manifest) -> None:
    """Find broken inputs now, and not hours into the training."""
    used = manifest.take(np.setdiff1d(np.arange(len(manifest)), manifest.rows.in_split("test")))
    if unreadable := used.require_inputs().undecodable(used.inputs):
        raise unreadable_error(used, unreadable, TRAIN_HINT)
