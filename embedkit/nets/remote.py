"""An extraction's passes on Ray workers, a range of rows at a time."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.errors import EmbedkitError
from embedkit.nets.checkpoints import load_checkpoint
from embedkit.nets.cluster import Workers
from embedkit.nets.embed import Embedder
from embedkit.nets.extractor import Runner, Weights
from embedkit.nets.loading import load_backbone
from embedkit.nets.options import BackboneSpec, Compute
from embedkit.nets.passes import Job, run_job
from embedkit.nets.tuning import Tuning
from embedkit.store.digests import find
from embedkit.store.shards import sharded_digests

PARTS_PER_WORKER = 8
FEWEST_ROWS, MOST_ROWS = 32, 16_384


@dataclass(frozen=True)
class _Order:
    """Which weights a worker is to load, and how to run them."""

    fingerprint: str
    trained_head: bool
    compute: Compute
    spec: BackboneSpec = field(compare=False)
    early: Path | None = field(compare=False)


class RayRunner(Runner):
    def __init__(self, compute: Compute, workers: Workers) -> None:
        self.compute, self.workers = compute, workers

    def tune(self, weights: Weights, inputs: Sequence[Any]) -> tuple[Tuning, str]:
        """On a worker, since the driver may have no GPU."""
        (chosen,) = self.workers.each(_tune, [(self._order(weights), inputs)])
        return chosen

    def run(
        self, weights: Weights, tuning: Tuning, job: Job, advance: Callable[[int], None]
    ) -> dict[bytes, str]:
        size = int(
            np.clip(len(job.digests) // (PARTS_PER_WORKER * self.workers.count), FEWEST_ROWS, MOST_ROWS)
        )
        size = 1 << (size.bit_length() - 1)  # so that parts hold whole batches
        parts = (job.part(start, start + size) for start in range(0, len(job.digests), size))
        order = self._order(weights)
        failed: dict[bytes, str] = {}
        job.folder.mkdir(parents=True, exist_ok=True)
        calls = [(order, tuning, part, uuid.uuid4().hex) for part in parts if part.wanted.any()]
        for count, faults in self.workers.each(_run, calls):
            failed |= faults
            advance(count)
        return failed

    def _order(self, weights: Weights) -> _Order:
        return _Order(
            weights.fingerprint, weights.backbone.trained_head, self.compute, weights.spec, weights.early
        )


@lru_cache(maxsize=1)
def _weights(order: _Order) -> Weights:
    backbone = load_backbone(order.spec)
    if order.early:
        backbone = load_checkpoint(backbone, order.early, order.spec.checkpoint_prefix)
    backbone = replace(backbone, trained_head=order.trained_head)
    weights = Weights(backbone, order.spec, order.compute.precision, order.early)
    if weights.fingerprint != order.fingerprint:
        raise EmbedkitError(
            f"A Ray worker has other weights or preprocessing for {order.spec.name} than this machine. "
            "Give all machines the same files and library versions."
        )
    return weights


def _tune(order: _Order, inputs: Sequence[Any]) -> tuple[Tuning, str]:
    return Runner(order.compute).tune(_weights(order), inputs)


_embedders: dict[tuple[_Order, Tuning], Embedder] = {}


def _run(order: _Order, tuning: Tuning, job: Job, token: str) -> tuple[int, dict[bytes, str]]:
    if not job.folder.is_dir():
        raise EmbedkitError(
            f"A Ray worker cannot see {job.folder}. Write to storage that all machines share."
        )
    count, begun = int(job.wanted.sum()), job.folder / f"{token}.begun"
    if begun.exists():  # by a worker that has died since
        job = replace(job, wanted=find(job.digests, sharded_digests(job.folder)) < 0)
    begun.touch()
    if (order, tuning) not in _embedders:
        _embedders.clear()
        _embedders[order, tuning] = Runner(order.compute).embedder(_weights(order), tuning, job.inputs)
    return count, run_job(_embedders[order, tuning], job, lambda _: None)
