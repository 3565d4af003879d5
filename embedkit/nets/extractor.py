"""The part of extraction that needs the model: what it is, and running it on the rows that are lacking."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from embedkit.core.copies import Blocks
from embedkit.errors import EmbedkitError
from embedkit.nets.backbone import Backbone
from embedkit.nets.checkpoints import load_checkpoint
from embedkit.nets.classes import class_order
from embedkit.nets.devices import find_device
from embedkit.nets.embed import Embedder
from embedkit.nets.inputs import TextSteps
from embedkit.nets.loading import load_backbone, require_same_kind
from embedkit.nets.options import BackboneSpec, Compute
from embedkit.nets.passes import Job, run_job
from embedkit.nets.tuning import Tuning, tune
from embedkit.progress import log, progress
from embedkit.store.digests import fingerprint
from embedkit.store.manifest import Manifest
from embedkit.store.provenance import steps_in_words
from embedkit.store.run import Run
from embedkit.store.shards import read_shards
from embedkit.store.splitting import require_known_training_rows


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

    def tune(self, weights: Weights, inputs: Sequence[Any]) -> tuple[Tuning, str]:
        """The fastest sound way to run, and the device that it is for."""
        return tune(weights.backbone, inputs, self.compute, self.device), str(self.device)

    def embedder(self, weights: Weights, tuning: Tuning, inputs: Sequence[Any]) -> Embedder:
        return Embedder(weights.backbone, tuning, inputs, self.device, self.compute.batch_size)

    def run(
        self, weights: Weights, tuning: Tuning, job: Job, advance: Callable[[int], None]
    ) -> dict[bytes, str]:
        return run_job(self.embedder(weights, tuning, job.inputs), job, advance)


def warn_of_cut_texts(backbone: Backbone, manifest: Manifest, mend: str = "") -> int:
    """Returns how many texts are longer than the model reads."""
    if not isinstance(steps := backbone.steps, TextSteps):
        return 0
    if count := steps.count_truncated(manifest.inputs):
        log.warning("%d of %d texts are cut to %d tokens%s.", count, len(manifest), steps.max_length, mend)
    return count


@contextmanager
def stored_features(
    title: str, backbone: Backbone, inputs: Sequence[Any], compute: Compute
) -> Iterator[Callable[[], Blocks]]:
    """Run the backbone into a temporary folder. Yields a function that reads the features from there."""
    device, rows = find_device(compute.device), np.arange(len(inputs))
    backbone = replace(backbone, trained_head=False)
    embedder = Embedder(backbone, tune(backbone, inputs, compute, device), inputs, device, None)
    with TemporaryDirectory() as folder:
        with progress(title, len(rows)) as advance:
            if failed := run_job(embedder, Job(inputs, rows, rows >= 0, Path(folder)), advance):
                raise EmbedkitError(f"{backbone.name} fails on an input: {next(iter(failed.values()))}.")
        yield lambda: read_shards(Path(folder))


def _exactness(tuning: Mapping[str, Any]) -> tuple[float, bool]:
    return tuning["cosine"] or 2, tuning["device"] == "cpu"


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
            "preprocessing": backbone.steps.describe(),
            "pooling": backbone.pooling,
            "sources": [str(path.absolute()) for path in (*backbone.sources, *self.early_files.values())],
            "fingerprint": self.final.fingerprint,
        }
        if spec.checkpoint:
            log.info(
                "A checkpoint does not record its preprocessing. Taking it as %s: %s. If the model was trained "
                "otherwise, see --image-size and the options beside it.",
                backbone.name,
                steps_in_words(self.provenance["preprocessing"]),
            )
        if isinstance(backbone.steps, TextSteps):
            self.provenance["truncated"] = warn_of_cut_texts(backbone, manifest, " (see --max-length)")
        # A bad early file should stop the job before the long pass, not after it.
        self.provenance["early_fingerprints"] = {name: weights.fingerprint for name, weights in self.early()}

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
        tuning, device = self.runner.tune(weights, job.inputs)
        if not weights.early:
            records = filter(None, [{**asdict(tuning), "device": device}, self.provenance.get("tuning")])
            self.provenance["tuning"] = min(records, key=_exactness)  # a cache is as exact as its worst rows
        if not (count := int(np.sum(job.wanted))):
            return {}
        resumed = f", {len(job.wanted) - count:,} done before" if count < len(job.wanted) else ""
        log.info("%s: %s rows on %s in %s%s", title, f"{count:,}", device, tuning.precision, resumed)
        with progress(title, count) as advance:
            return self.runner.run(weights, tuning, job, advance)
