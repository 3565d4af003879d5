"""Ray as a scheduler: it calls the same functions as a local run, on workers that share the storage."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.config import BackboneSpec, Compute
from embedkit.digests import find
from embedkit.errors import EmbedkitError
from embedkit.models.embedder import Embedder
from embedkit.models.extract import Runner, Weights, run_job
from embedkit.models.loaders import load_backbone
from embedkit.models.loaders.checkpoints import load_checkpoint
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.store.cache_builder import Job, sharded_digests

RETRIES = 5
CPUS_PER_WORKER = 4

PARTS_PER_WORKER = 8
FEWEST_PART_ROWS, MOST_PART_ROWS = 32, 16_384


class Workers:
    """One worker per GPU, or per few cores where there is no GPU."""

    def __init__(self, ray: Any, device: str) -> None:
        self.ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        with_gpus = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
        if not nodes or (device.startswith("cuda") and not with_gpus):
            raise EmbedkitError(
                f"The Ray cluster has no worker for --device {device}. Start one, then run again."
            )
        self.gpus = int(bool(with_gpus))
        shares = (
            (node["CPU"] // node["GPU"] for node in with_gpus)
            if with_gpus
            else (CPUS_PER_WORKER, *(node["CPU"] for node in nodes))
        )
        self.cpus = int(min(shares))
        self.count = int(
            sum(node["GPU"] if with_gpus else node["CPU"] // self.cpus for node in with_gpus or nodes)
        )

    def each(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """The results of `function(*call)` as they finish. A call whose worker dies is made again elsewhere."""
        # max_calls=0 keeps a GPU worker, and the model that it has loaded, between calls.
        remote = self.ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_retries=RETRIES, max_calls=0)(
            _call
        )
        waiting = [remote.remote(str(Path.cwd()), function, call) for call in calls]
        try:
            while waiting:
                (finished,), waiting = self.ray.wait(waiting)
                yield self.ray.get(finished)
        except self.ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), EmbedkitError):
                raise cause from None
            if cause:
                raise
            raise EmbedkitError(f"Ray lost its workers: {error} Finished work is kept; run again.") from None
        finally:
            for call in waiting:
                self.ray.cancel(call, force=True)


def _call(folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not Path(folder).is_dir():
        raise EmbedkitError(
            f"A Ray worker cannot see {folder}. Run from storage that all machines mount at one path."
        )
    os.chdir(folder)
    return function(*arguments)


@contextmanager
def ray_workers(address: str, device: str) -> Iterator[Workers]:
    """`address` is `local` to start Ray on this machine, or else `auto` or HOST:PORT of a running cluster."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise EmbedkitError("--ray needs Ray. In embedkit's folder, run: pip install '.[ray]'") from None
    connects = not ray.is_initialized()
    if connects:
        own: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.WARNING, **own)
        except (ConnectionError, ValueError) as error:
            raise EmbedkitError(
                f"Cannot reach Ray at {address!r}: {error} Start it, or use --ray local."
            ) from None
    try:
        yield Workers(ray, device)
    finally:
        if connects:
            ray.shutdown()


@dataclass(frozen=True)
class _ModelRequest:
    """Which weights a worker is to load, and how to run them."""

    fingerprint: str
    trained_head: bool
    compute: Compute
    spec: BackboneSpec = field(compare=False)
    early: Path | None = field(compare=False)


class RayRunner(Runner):
    def __init__(self, compute: Compute, workers: Workers) -> None:
        self.compute, self.workers = compute, workers

    def choose_config(self, weights: Weights, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
        """On a worker, since the driver may have no GPU."""
        (chosen,) = self.workers.each(_choose_config, [(self._order(weights), inputs)])
        return chosen

    def run(
        self, weights: Weights, config: InferenceConfig, job: Job, advance: Callable[[int], None]
    ) -> dict[bytes, str]:
        size = int(
            np.clip(
                len(job.digests) // (PARTS_PER_WORKER * self.workers.count), FEWEST_PART_ROWS, MOST_PART_ROWS
            )
        )
        size = 1 << (size.bit_length() - 1)  # so that parts hold whole batches
        parts = (job.part(start, start + size) for start in range(0, len(job.digests), size))
        order = self._order(weights)
        failed: dict[bytes, str] = {}
        job.folder.mkdir(parents=True, exist_ok=True)
        calls = [(order, config, part, uuid.uuid4().hex) for part in parts if part.wanted.any()]
        for count, faults in self.workers.each(_run, calls):
            failed |= faults
            advance(count)
        return failed

    def _order(self, weights: Weights) -> _ModelRequest:
        return _ModelRequest(
            weights.fingerprint, weights.backbone.trained_head, self.compute, weights.spec, weights.early
        )


@lru_cache(maxsize=1)
def _weights(order: _ModelRequest) -> Weights:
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


def _choose_config(order: _ModelRequest, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
    return Runner(order.compute).choose_config(_weights(order), inputs)


_embedders: dict[tuple[_ModelRequest, InferenceConfig], Embedder] = {}


def _run(order: _ModelRequest, config: InferenceConfig, job: Job, token: str) -> tuple[int, dict[bytes, str]]:
    if not job.folder.is_dir():
        raise EmbedkitError(
            f"A Ray worker cannot see {job.folder}. Write to storage that all machines share."
        )
    count, begun = int(job.wanted.sum()), job.folder / f"{token}.begun"
    if begun.exists():  # by a worker that has died since
        job = replace(job, wanted=find(job.digests, sharded_digests(job.folder)) < 0)
    begun.touch()
    if (order, config) not in _embedders:
        _embedders.clear()
        _embedders[order, config] = Runner(order.compute).embedder(_weights(order), config, job.inputs)
    return count, run_job(_embedders[order, config], job, lambda _: None)
