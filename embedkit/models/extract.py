"""The part of extraction that needs the model: what it is, and running it on the rows that are lacking."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from embedkit.config import BackboneSpec, Compute
from embedkit.core.copies import Blocks
from embedkit.data.manifest import Manifest
from embedkit.data.splitting import require_known_training_rows
from embedkit.digests import fingerprint, paths_digest
from embedkit.errors import EmbedkitError
from embedkit.inputs import preprocessing_in_words
from embedkit.models.backbone import Backbone, class_order
from embedkit.models.devices import find_device
from embedkit.models.embedder import Embedded, Embedder
from embedkit.models.loaders import load_backbone, require_same_kind
from embedkit.models.loaders.checkpoints import load_checkpoint
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.models.runtimes.precision import choose_config
from embedkit.progress import log, progress
from embedkit.store.cache_builder import NOT_FINITE, Job, ModelRecord, read_shards, write_shard
from embedkit.store.run import Run

SHARD_SECONDS, SHARD_BYTES = 5.0, 1 << 25


@dataclass(frozen=True, eq=False)
class Weights:
    """One set of weights, and how another process can load the same."""

    backbone: Backbone
    spec: BackboneSpec
    precision: str  # as asked for
    early: Path | None = None

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.backbone.fingerprint(with_head=self.early is not None), self.precision)


class Runner:
    """Runs passes in this process."""

    def __init__(self, compute: Compute) -> None:
        self.compute, self.device = compute, find_device(compute.device)

    def choose_config(self, weights: Weights, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
        """The fastest sound way to run, and the device that it is for."""
        return choose_config(weights.backbone, inputs, self.compute, self.device), str(self.device)

    def embedder(self, weights: Weights, config: InferenceConfig, inputs: Sequence[Any]) -> Embedder:
        return Embedder(weights.backbone, config, inputs, self.device, self.compute.batch_size)

    def run(
        self, weights: Weights, config: InferenceConfig, job: Job, advance: Callable[[int], None]
    ) -> dict[bytes, str]:
        return run_job(self.embedder(weights, config, job.inputs), job, advance)


def warn_of_truncation(backbone: Backbone, manifest: Manifest, hint: str = "") -> int:
    """Returns how many inputs are longer than the model reads."""
    count, words = backbone.transform.truncation(manifest.inputs) or (0, "")
    if count:
        log.warning("%s%s.", words, hint)
    return count


@contextmanager
def stored_features(
    title: str, backbone: Backbone, inputs: Sequence[Any], compute: Compute
) -> Iterator[Callable[[], Blocks]]:
    """Run the backbone into a temporary folder. Yields a function that reads the features from there."""
    device, rows = find_device(compute.device), np.arange(len(inputs))
    backbone = replace(backbone, trained_head=False)
    embedder = Embedder(backbone, choose_config(backbone, inputs, compute, device), inputs, device, None)
    with TemporaryDirectory() as folder:
        with progress(title, len(rows)) as advance:
            if failed := run_job(embedder, Job(inputs, rows, rows >= 0, Path(folder)), advance):
                raise EmbedkitError(f"{backbone.name} fails on an input: {next(iter(failed.values()))}.")
        yield lambda: read_shards(Path(folder))


def _exactness(config: Mapping[str, Any]) -> tuple[float, bool]:
    return config["cosine"] or 2, config["device"] == "cpu"


class Extractor:
    def __init__(
        self,
        spec: BackboneSpec,
        compute: Compute,
        manifest: Manifest,
        run: Run | None,
        runner: Runner | None = None,
        loaded: Backbone | None = None,
    ) -> None:
        """`loaded` is a model that the user has in memory, instead of the one that `spec` names."""
        self.runner = runner or Runner(compute)
        backbone = loaded or load_backbone(spec)
        require_same_kind(backbone, manifest)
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
        self.provenance: dict[str, Any] = {
            "backbone": backbone.name,
            "library": backbone.library,
            "preprocessing": backbone.transform.describe(),
            "pooling": backbone.pooling,
            "sources": [str(path.absolute()) for path in (*backbone.sources, *self.early_files.values())],
            "fingerprint": self.final.fingerprint,
        }
        if spec.checkpoint:
            log.info(
                "A checkpoint does not record its preprocessing. Taking it as %s: %s. If the model was trained "
                "otherwise, see --image-size and the options beside it.",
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
        """The early checkpoints, one at a time in one spare model."""
        spec, final = self.final.spec, self.final.backbone
        spare = replace(final, model=deepcopy(final.model)) if self.early_files else final
        for name, path in self.early_files.items():
            backbone = load_checkpoint(spare, path, spec.checkpoint_prefix)
            head = backbone.head()
            if head is None or self.head is None or head.weight.shape != self.head.weight.shape:
                raise EmbedkitError(
                    f"{path} has no head like the final model's. Give a checkpoint of the same training."
                )
            yield name, replace(self.final, backbone=backbone, early=path)

    def fill(self, title: str, weights: Weights, job: Job) -> dict[bytes, str]:
        """Run the job. Returns why some inputs gave nothing, by digest."""
        config, device = self.runner.choose_config(weights, job.inputs)
        job = replace(job, head=weights.backbone.head()) if weights.early else job
        if not weights.early:
            records = filter(None, [{**asdict(config), "device": device}, self.provenance.get("tuning")])
            self.provenance["tuning"] = min(records, key=_exactness)  # a cache is as exact as its worst rows
        if not (count := int(np.sum(job.wanted))):
            return {}
        resumed = f", {len(job.wanted) - count:,} done before" if count < len(job.wanted) else ""
        log.info("%s: %s rows on %s in %s%s", title, f"{count:,}", device, config.precision, resumed)
        with progress(title, count) as advance:
            return self.runner.run(weights, config, job, advance)


def run_job(embedder: Embedder, job: Job, advance: Callable[[int], None]) -> dict[bytes, str]:
    """Write the job's shards. Returns why some inputs gave nothing, by digest."""
    failed: dict[bytes, str] = {}
    for batches in _gathered(embedder.embed(job.inputs, job.wanted), advance):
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


def _gathered(batches: Iterator[Embedded], advance: Callable[[int], None]) -> Iterator[list[Embedded]]:
    """A shard's worth of batches at a time. What is in hand when the work is interrupted still gets out."""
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
