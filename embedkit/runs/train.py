"""`train`: fine-tune a backbone by ERM into a run folder."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.core.partition import Partition, make_partition
from embedkit.core.rows import Rows
from embedkit.errors import EmbedkitError, some
from embedkit.nets.options import BackboneSpec, Compute, Training, share_out
from embedkit.progress import log
from embedkit.runs.unreadable import unreadable_error
from embedkit.store.data import as_data, describe, read_manifest
from embedkit.store.digests import arrays_digest, input_digests
from embedkit.store.files import sole_writer
from embedkit.store.manifest import Manifest
from embedkit.store.run import Run, is_run, open_run, start_run
from embedkit.store.splitting import announce_split, placed, require_known_training_rows, require_no_overlap

if TYPE_CHECKING:
    from embedkit.nets.backbone import Backbone

MEND = "Replace them, or delete their rows."


def train(
    data: Any,
    backbone: str | Path,
    output: str | Path,
    *,
    attributes: Sequence[str] = (),
    subject: str | None = None,
    held_out: bool = False,
    **options: Any,
) -> Run:
    """Fine-tune `backbone` on `data`. An unfinished run at `output` resumes; a finished one is left alone.

    `options` are the fields of `Training` (such as `epochs` or `seed`), `BackboneSpec` and `Compute`.
    """
    training_options, spec_options, compute_options = share_out(options, Training, BackboneSpec, Compute)
    spec, compute = BackboneSpec(str(backbone), **spec_options), Compute(**compute_options)
    if spec.pooling or spec.early or spec.classes:
        raise EmbedkitError(
            "pooling, early and classes are for `extract`; `train` gives the model a new head."
        )
    data, output = as_data(data, attributes, subject, held_out), Path(output)
    manifest = read_manifest(data)
    manifest.require_inputs()
    manifest.require_classes()
    settings = Training(**training_options).settled(manifest.kind)
    digests, unreadable = input_digests(manifest)
    if unreadable:
        raise unreadable_error(manifest, unreadable, MEND)
    require_no_overlap(manifest, digests)
    if spec.checkpoint:
        require_known_training_rows(manifest, str(spec.checkpoint))

    from embedkit.nets.extractor import warn_of_cut_texts
    from embedkit.nets.loading import load_backbone, require_same_kind
    from embedkit.nets.training import Trainer, join_team, seed_torch

    with join_team(compute.device) as team, sole_writer(output) if team.leads else nullcontext():
        seed_torch(settings.seed, "new layers")
        model = replace(load_backbone(spec, classifier=True), trained_head=True)
        require_same_kind(model, manifest)
        model.set_outputs(len(manifest.rows.classes))
        fresh = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        if not fresh and not is_run(output):
            raise EmbedkitError(f"{output} exists and is not a run of `embedkit train`. Choose another -o.")
        team.wait()
        if fresh and team.leads:
            _require_readable(manifest)
            rows = _placed(manifest, digests, model, compute)
            partition = make_partition(rows, settings.seed, settings.partition)
            _require_every_class(manifest, partition)
            record = {
                **_identity(model, settings, manifest, digests, partition),
                "backbone": model.name,
                "preprocessing": model.steps.describe(),
                "data": describe(data),
            }
            start_run(output, record, digests, rows.splits, partition.roles(len(rows)))
            announce_split(manifest, rows)
        team.wait()
        run = open_run(output)
        manifest, partition = _as_in_run(run, manifest, digests, settings)
        _require_same(run, _identity(model, settings, manifest, digests, partition))
        if run.finished:
            run.verify()
            log.info("%s is up to date.", output)
            return run
        if team.leads:
            warn_of_cut_texts(model, manifest, " (see --max-length)")
        Trainer(model, manifest, partition, settings, compute, team).train(run)
        team.wait()
    return run


def _placed(manifest: Manifest, digests: np.ndarray, model: "Backbone", compute: Compute) -> Rows:
    """A split that is made here must keep near-copies together, so the untrained backbone looks for them."""
    if manifest.split_seed is None:
        return placed(manifest, digests)
    from embedkit.nets.extractor import stored_features

    with stored_features("Looking for near-copies", model, manifest.inputs, compute) as features:
        return placed(manifest, digests, features)


def _as_in_run(
    run: Run, manifest: Manifest, digests: np.ndarray, settings: Training
) -> tuple[Manifest, Partition]:
    """The run's own split and partition, unless the rows have changed since it began."""
    known, made = run.rows(), manifest.split_seed is not None
    if np.array_equal(known.digests, digests) and (
        made or np.array_equal(known.splits, manifest.rows.splits)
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


def _require_same(run: Run, same: dict[str, Any]) -> None:
    changed = [name for name, value in same["settings"].items() if run.record["settings"].get(name) != value]
    changed += [name for name, value in same.items() if name != "settings" and run.record.get(name) != value]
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
    """Find broken pictures now, and not hours into the training."""
    from embedkit.nets.inputs import ahead
    from embedkit.store.pictures import Unreadable, open_picture

    def faults(rows: np.ndarray) -> dict[int, str]:
        found = {}
        for row in rows.tolist():
            try:
                open_picture(manifest.inputs[row], at_least=8)
            except Unreadable as error:
                found[row] = str(error)
        return found

    rows = np.setdiff1d(np.arange(len(manifest)), manifest.rows.in_split("test"))
    jobs = np.array_split(rows, len(rows) // 64 + 1) if manifest.kind == "picture" else []
    if unreadable := {row: why for found in ahead(faults, jobs, 4) for row, why in found.items()}:
        raise unreadable_error(manifest, unreadable, MEND)
