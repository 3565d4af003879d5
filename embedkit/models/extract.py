"""The part of extraction that needs the model: describing it, and running it on the rows that a cache lacks."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from embedkit.config import BackboneSpec, Compute
from embedkit.core.copies import Blocks
from embedkit.data.manifest import Manifest
from embedkit.data.splitting import require_known_training_rows
from embedkit.digests import fingerprint, paths_digest
from embedkit.errors import EmbedkitError
from embedkit.inputs import preprocessing_in_words
from embedkit.models.backbone import Backbone, class_order, running
from embedkit.models.devices import find_device
from embedkit.models.embedder import Embedded, Embedder
from embedkit.models.loaders import load_backbone, load_early, require_same_kind
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.models.runtimes.precision import choose_config, sample_of
from embedkit.models.settle import Settled, rows_outside_test, settle
from embedkit.models.statement import statement
from embedkit.progress import log, progress
from embedkit.store.cache_builder import NOT_FINITE, Job, ModelRecord, read_shards, write_shard
from embedkit.store.run import Run

SHARD_SECONDS, SHARD_BYTES = 5.0, 1 << 25  # a shard is written once either is exceeded
REPEAT_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Weights:
    """One set of weights, and what another process needs to load the same.

    Attributes:
        backbone: The model that holds them.
        spec: How the final model is loaded.
        precision: As the user asked for it, so possibly auto.
        early: The early checkpoint that is loaded over the final model. None for the final weights.
    """

    backbone: Backbone
    spec: BackboneSpec
    precision: str
    early: Path | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the model and precision. It covers an early checkpoint's head, whose logits are cached."""
        return fingerprint(self.backbone.fingerprint(with_head=self.early is not None), self.precision)


class Runner:
    """Runs extraction jobs in this process.

    Attributes:
        device: Where this process runs a model. It stays the CPU for a runner whose jobs go elsewhere.
    """

    device = torch.device("cpu")

    def __init__(self, compute: Compute) -> None:
        """Find the device.

        Args:
            compute: The device, precision and batch size.
        """
        self.compute, self.device = compute, find_device(compute.device)

    def choose_config(self, weights: Weights, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
        """The fastest inference config that is accurate enough, and the name of the device that it is for.

        Args:
            weights: The model to run.
            inputs: The job's inputs, of which a sample is tried.
        """
        return choose_config(weights.backbone, inputs, self.compute, self.device), str(self.device)

    def embedder(self, weights: Weights, config: InferenceConfig, inputs: Sequence[Any]) -> Embedder:
        """An embedder for these weights on this runner's device.

        Args:
            weights: The model to run.
            config: What `choose_config` chose.
            inputs: The job's inputs, of which one is read as a sample.
        """
        return Embedder(weights.backbone, config, inputs, self.device, self.compute.batch_size)

    def run(
        self, weights: Weights, config: InferenceConfig, job: Job, advance: Callable[[int], None]
    ) -> dict[bytes, str]:
        """Write a job's shards, and return why some inputs gave no output, by digest.

        Args:
            weights: The model to run.
            config: What `choose_config` chose.
            job: The inputs, and the folder for their outputs.
            advance: Is called with each number of finished rows.
        """
        return run_job(self.embedder(weights, config, job.inputs), job, advance)


def warn_of_truncation(backbone: Backbone, manifest: Manifest, hint: str = "") -> int:
    """Warn if some inputs are longer than the model reads, and return how many are.

    Args:
        backbone: The model, whose transform sets the limit.
        manifest: The inputs.
        hint: Added to the warning, before its full stop.
    """
    count, words = backbone.transform.truncation(manifest.inputs) or (0, "")
    if count:
        log.warning("%s%s.", words, hint)
    return count


@contextmanager
def stored_features(
    title: str, backbone: Backbone, inputs: Sequence[Any], compute: Compute
) -> Iterator[Callable[[], Blocks]]:
    """Run the backbone into a temporary folder, and yield a function that reads the features from there.

    Args:
        title: The label of the progress bar.
        backbone: The model. Its head is ignored.
        inputs: Raw inputs.
        compute: The device and precision.

    Raises:
        EmbedkitError: If an input cannot be read, or its features are not finite.
    """
    device, rows = find_device(compute.device), np.arange(len(inputs))
    backbone = replace(backbone, trained_head=False)
    embedder = Embedder(backbone, choose_config(backbone, inputs, compute, device), inputs, device, None)
    with TemporaryDirectory() as folder:
        with progress(title, len(rows)) as advance:
            if failed := run_job(embedder, Job(inputs, rows, rows >= 0, Path(folder)), advance):
                raise EmbedkitError(f"{backbone.name} fails on an input: {next(iter(failed.values()))}.")
        yield lambda: read_shards(Path(folder))


@torch.no_grad()
def require_repeatable(backbone: Backbone, inputs: Sequence[Any]) -> None:
    """Check that a model gives the same features twice.

    Args:
        backbone: The model, which is run on the CPU.
        inputs: Raw inputs, of which two are read.

    Raises:
        EmbedkitError: If it does not, or cannot run on them.
    """
    net, batch = backbone.features_net(), backbone.transform.collate(sample_of(backbone, inputs, 2))
    with running(backbone):
        first, second = net(batch), net(batch)
    if (first - second).norm() > REPEAT_TOLERANCE * first.norm():
        raise EmbedkitError(
            f"{backbone.name} gives other features each time, even in evaluation mode, so they cannot be cached. "
            "Turn off the masking, sampling or dropout in its config, or choose another model."
        )


def _exactness(config: Mapping[str, Any]) -> tuple[float, bool]:
    """A sort key that puts the least exact inference config first. No cosine means no approximation."""
    return config["cosine"] or 2, config["device"] == "cpu"


class Extractor:
    """A backbone that is loaded and checked against a manifest, ready to run a cache builder's jobs."""

    def __init__(
        self,
        spec: BackboneSpec,
        compute: Compute,
        manifest: Manifest,
        run: Run | None,
        runner: Runner | None = None,
        loaded: Backbone | None = None,
    ) -> None:
        """Load the model, match its head to the data's classes, and check its early checkpoints.

        Args:
            spec: The model to load.
            compute: The device, precision and batch size.
            manifest: The data that it will run on.
            run: The training run that the model came from, if any. It supplies early checkpoints.
            runner: Where jobs run. By default, in this process.
            loaded: A model that the user has in memory, instead of the one that `spec` names.

        Raises:
            EmbedkitError: If the model cannot be loaded, or does not suit the data.
        """
        self.runner = runner or Runner(compute)
        backbone = loaded or load_backbone(spec)
        require_same_kind(backbone, manifest)
        settled = Settled(backbone, spec)
        if not loaded:  # `module_backbone` checks a user's module, on the device that it may need
            settled = settle(backbone, spec, rows_outside_test(manifest), self.runner.device)
            backbone, spec = settled.backbone, settled.spec
            require_repeatable(backbone, manifest.inputs)
        self.classes = class_order(backbone, spec, manifest.rows.classes, insist=bool(run or spec.checkpoint))
        named = set(manifest.rows.classes) == set(backbone.class_names or ())
        if not run and (self.classes or spec.checkpoint or named):
            require_known_training_rows(manifest, str(spec.checkpoint or backbone.name))
        self.final = Weights(
            replace(backbone, trained_head=self.classes is not None), spec, compute.precision
        )
        self.head = self.final.backbone.head()
        self.early_files = {
            f"{index}: {Path(path).name}": Path(path) for index, path in enumerate(spec.early, 1)
        }
        if run and self.head and not spec.early and not spec.checkpoint:
            self.early_files = run.early
        lines, warnings = statement(backbone, spec, self.classes)
        self.provenance: dict[str, Any] = {
            "statement": {"notes": [*lines, *settled.notes], "warnings": [*warnings, *settled.doubts]},
            "settled": {name: getattr(spec, name) for name in ("classes", "pooling", "activation")},
            "backbone": backbone.name,
            "library": backbone.library,
            "preprocessing": backbone.transform.describe(),
            "pooling": backbone.pooling,
            "sources": [str(path.absolute()) for path in (*backbone.sources, *self.early_files.values())],
            "fingerprint": self.final.fingerprint,
        }
        if spec.checkpoint:
            log.info(
                "A checkpoint does not record its preprocessing. Using that of %s: %s. If the model was trained "
                "differently, set --image-size and the related options.",
                backbone.name,
                preprocessing_in_words(self.provenance["preprocessing"]),
            )
        self.provenance["truncated"] = warn_of_truncation(backbone, manifest, " (see --max-length)")
        # A bad early file should stop the job before the long pass, not after it.
        self.provenance["early_fingerprints"] = {name: weights.fingerprint for name, weights in self.early()}

    def record(self) -> ModelRecord:
        """What a cache keeps of the model. Its provenance gains the inference config once features are computed."""
        self.provenance["sources_digest"] = paths_digest(self.provenance["sources"])
        return ModelRecord(self.classes, self.head, self.provenance)

    def early(self) -> Iterator[tuple[str, Weights]]:
        """Yield the name and weights of each early checkpoint. Each is a whole model, so keep one at a time.

        Raises:
            EmbedkitError: If a checkpoint does not fit the final model or its head.
        """
        spec, final = self.final.spec, self.final.backbone
        for name, path in self.early_files.items():
            backbone = load_early(final, spec, path)
            head = backbone.head()
            if head is None or self.head is None or head.weight.shape != self.head.weight.shape:
                raise EmbedkitError(
                    f"{path} has no head of the final model's shape. Give a checkpoint from the same training."
                )
            yield name, replace(self.final, backbone=backbone, early=path)

    def fill(self, title: str, weights: Weights, job: Job) -> dict[bytes, str]:
        """Run a job with a progress bar, and return why some inputs gave no output, by digest.

        Args:
            title: The label of the progress bar.
            weights: The final weights, which give features, or early ones, which give logits.
            job: The inputs, and the folder for their outputs.
        """
        config, device = self.runner.choose_config(weights, job.inputs)
        job = replace(job, head=weights.backbone.head()) if weights.early else job
        if not weights.early:
            records = filter(None, [{**asdict(config), "device": device}, self.provenance.get("tuning")])
            self.provenance["tuning"] = min(records, key=_exactness)  # a cache is as exact as its worst rows
        if not (count := int(np.sum(job.wanted))):
            return {}
        resumed = f", {len(job.wanted) - count:,} already done" if count < len(job.wanted) else ""
        log.info("%s: %s rows on %s in %s%s", title, f"{count:,}", device, config.precision, resumed)
        with progress(title, count) as advance:
            return self.runner.run(weights, config, job, advance)


def run_job(embedder: Embedder, job: Job, advance: Callable[[int], None]) -> dict[bytes, str]:
    """Write a job's shards, and return why some inputs gave no output, by digest.

    It stops after the first shard with an output that is not finite.

    Args:
        embedder: Computes the features.
        job: The inputs, and the folder for their outputs.
        advance: Is called with the number of rows in each finished batch.
    """
    failed: dict[bytes, str] = {}
    for batches in _shard_batches(embedder.embed(job.inputs, job.wanted), advance):
        failed |= {job.digests[row]: why for batch in batches for row, why in batch.unreadable.items()}
        if not (batches := [batch for batch in batches if len(batch.rows)]):
            continue
        rows = np.concatenate([batch.rows for batch in batches])
        values = np.concatenate(
            [job.head.logits(batch.values) if job.head else batch.values for batch in batches]
        )
        finite = np.isfinite(values).all(axis=1)
        write_shard(job.folder, job.digests[rows[finite]], values[finite])
        if not finite.all():
            return failed | dict.fromkeys(job.digests[rows[~finite]], NOT_FINITE)
    return failed


def _shard_batches(batches: Iterator[Embedded], advance: Callable[[int], None]) -> Iterator[list[Embedded]]:
    """Group batches into shards. On an error or interrupt, the batches so far are still yielded."""
    held: list[Embedded] = []
    since, size = time.monotonic(), 0
    try:
        for batch in batches:
            held.append(batch)
            size += batch.values.nbytes
            advance(len(batch.rows) + len(batch.unreadable))
            if size > SHARD_BYTES or time.monotonic() - since > SHARD_SECONDS:
                yield held
                held, since, size = [], time.monotonic(), 0
    except (Exception, KeyboardInterrupt):
        yield held
        raise
    yield held
