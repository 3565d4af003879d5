"""`train`: fine-tune a backbone by ERM into a run folder."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.partition import Partition, make_partition
from embedkit.errors import EmbedkitError, some
from embedkit.nets.options import BackboneSpec, Compute, Training, share_out
from embedkit.progress import log
from embedkit.runs.unreadable import unreadable_error
from embedkit.store.data import as_data, describe, read_manifest
from embedkit.store.digests import arrays_digest, input_digests, without_leaks
from embedkit.store.files import sole_writer
from embedkit.store.manifest import Manifest
from embedkit.store.run import Run, is_run, open_run, start_run

MEND = "Replace them, or delete their rows."


def train(
    data: Any, backbone: str | Path, output: str | Path, *, attributes: Sequence[str] = (), **options: Any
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
    data, output = as_data(data, attributes), Path(output)
    manifest = read_manifest(data)
    manifest.require_inputs()
    manifest.require_classes()
    settings = Training(**training_options).settled(manifest.kind)
    digests, unreadable = input_digests(manifest)
    if unreadable:
        raise unreadable_error(manifest, unreadable, MEND)
    manifest = without_leaks(manifest, digests)
    partition = make_partition(manifest.rows, settings.seed, settings.partition)
    _require_every_class(manifest, partition)
    roles = partition.roles(len(manifest))

    from embedkit.nets.extractor import warn_of_cut_texts
    from embedkit.nets.loading import load_backbone, require_same_kind
    from embedkit.nets.training import Trainer, join_team, seed_torch

    with join_team(compute.device) as team, sole_writer(output) if team.leads else nullcontext():
        seed_torch(settings.seed, "new layers")
        model = replace(load_backbone(spec, classifier=True), trained_head=True)
        require_same_kind(model, manifest)
        model.set_outputs(len(manifest.rows.classes))
        examples = {"inputs": digests[partition.erm], "labels": manifest.rows.labels.codes[partition.erm]}
        same = {
            "settings": asdict(settings),
            "classes": list(manifest.rows.classes),
            "training rows": arrays_digest(examples),
            "backbone or preprocessing": model.fingerprint(),
        }
        record = {
            **same,
            "backbone": model.name,
            "preprocessing": model.steps.describe(),
            "data": describe(data),
        }
        fresh = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        if not fresh and _existing(output, same).finished:
            log.info("%s is up to date.", output)
            return open_run(output)
        team.wait()
        if team.leads:
            _require_readable(manifest, partition)
            warn_of_cut_texts(model, manifest, " (see --max-length)")
            if fresh:
                start_run(output, record, digests, manifest.rows.splits, roles)
        team.wait()
        run = open_run(output)
        Trainer(model, manifest, partition, settings, compute, team).train(run)
        team.wait()
    return run


def _existing(output: Path, same: dict[str, Any]) -> Run:
    if not is_run(output):
        raise EmbedkitError(f"{output} exists and is not a run of `embedkit train`. Choose another -o.")
    run = open_run(output)
    changed = [name for name, value in same["settings"].items() if run.record["settings"].get(name) != value]
    changed += [name for name, value in same.items() if name != "settings" and run.record[name] != value]
    if changed:
        raise EmbedkitError(
            f"{output} holds a run that differs in: {some(changed)}. Choose another -o, or delete it."
        )
    return run


def _require_every_class(manifest: Manifest, partition: Partition) -> None:
    labels = manifest.rows.labels
    if absent := sorted(set(labels.names) - set(labels.take(partition.erm).values())):
        raise EmbedkitError(
            f"{manifest.source} has no train row of class {some(map(repr, absent))}. Add some."
        )


def _require_readable(manifest: Manifest, partition: Partition) -> None:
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

    rows = np.setdiff1d(np.arange(len(manifest)), partition.test)
    jobs = np.array_split(rows, len(rows) // 64 + 1) if manifest.kind == "picture" else []
    if unreadable := {row: why for found in ahead(faults, jobs, 4) for row, why in found.items()}:
        raise unreadable_error(manifest, unreadable, MEND)
