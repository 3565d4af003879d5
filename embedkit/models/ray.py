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
from typing_extensions import override

from embedkit.config import BackboneSpec, Compute
from embedkit.digests import find
from embedkit.errors import EmbedkitError
from embedkit.models.embedder import Embedder
from embedkit.models.extract import Runner, Weights, run_job
from embedkit.models.loaders import load_backbone, load_early
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.store.cache_builder import Job, sharded_digests

RETRIES = 5
CPUS_PER_WORKER = 4
PARTS_PER_WORKER = 8
FEWEST_PART_ROWS, MOST_PART_ROWS = 32, 16_384

# A worker keeps its latest embedder between calls.
_embedders: dict[tuple["_ModelRequest", InferenceConfig], Embedder] = {}


class Workers:
    """A Ray cluster's workers: one per GPU, or one per few cores where there is no GPU."""

    def __init__(self, ray: Any, device: str) -> None:
        """Divide the cluster's resources into workers.

        Args:
            ray: The `ray` module, already connected.
            device: cpu to ignore the GPUs, cuda to require them, or auto.

        Raises:
            EmbedkitError: If no node has that device.
        """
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
        """Yield the results of `function(*call)` as they finish. A call whose worker dies is retried elsewhere.

        Args:
            function: Runs on the workers, in this process's working folder.
            calls: The arguments of each call.

        Raises:
            EmbedkitError: If a call raises it, or Ray loses its workers.
        """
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
    """Connect to Ray and yield its workers. A connection that was already open stays open.

    Args:
        address: `local` to start Ray on this machine, or else `auto` or HOST:PORT of a running cluster.
        device: The device that the workers need.

    Raises:
        EmbedkitError: If Ray is not installed, cannot be reached, or has no such worker.
    """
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
    """Which weights a worker is to load, and how to run them.

    Attributes:
        fingerprint: That of the driver's weights, which the worker's must match.
        trained_head: Whether the model's head is used.
        compute: The device, precision and batch size.
        spec: How to load the final model.
        early: The early checkpoint to load over it, if any.
    """

    fingerprint: str
    trained_head: bool
    compute: Compute
    spec: BackboneSpec = field(compare=False)
    early: Path | None = field(compare=False)


class RayRunner(Runner):
    """Runs extraction jobs in parts, on Ray's workers."""

    def __init__(self, compute: Compute, workers: Workers) -> None:
        """Keep the settings. The device is looked up on the workers, not here.

        Args:
            compute: The device, precision and batch size.
            workers: The cluster.
        """
        self.compute, self.workers = compute, workers

    @override
    def choose_config(self, weights: Weights, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
        # This runs on a worker, since the driver may have no GPU.
        (chosen,) = self.workers.each(_choose_config, [(self._request(weights), inputs)])
        return chosen

    @override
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
        request = self._request(weights)
        failed: dict[bytes, str] = {}
        job.folder.mkdir(parents=True, exist_ok=True)
        calls = [(request, config, part, uuid.uuid4().hex) for part in parts if part.wanted.any()]
        for count, faults in self.workers.each(_run, calls):
            failed |= faults
            advance(count)
        return failed

    def _request(self, weights: Weights) -> _ModelRequest:
        return _ModelRequest(
            weights.fingerprint, weights.backbone.trained_head, self.compute, weights.spec, weights.early
        )


@lru_cache(maxsize=1)
def _weights(request: _ModelRequest) -> Weights:
    backbone = load_backbone(request.spec)
    if request.early:
        backbone = load_early(backbone, request.spec, request.early)
    backbone = replace(backbone, trained_head=request.trained_head)
    weights = Weights(backbone, request.spec, request.compute.precision, request.early)
    if weights.fingerprint != request.fingerprint:
        raise EmbedkitError(
            f"A Ray worker loads {request.spec.name} with weights or preprocessing that differ from this machine's. "
            "Give all machines the same files and library versions."
        )
    return weights


def _choose_config(request: _ModelRequest, inputs: Sequence[Any]) -> tuple[InferenceConfig, str]:
    return Runner(request.compute).choose_config(_weights(request), inputs)


def _run(
    request: _ModelRequest, config: InferenceConfig, job: Job, token: str
) -> tuple[int, dict[bytes, str]]:
    if not job.folder.is_dir():
        raise EmbedkitError(
            f"A Ray worker cannot see {job.folder}. Write to storage that all machines share."
        )
    count, begun = int(job.wanted.sum()), job.folder / f"{token}.begun"
    if begun.exists():  # by a worker that has died since
        job = replace(job, wanted=find(job.digests, sharded_digests(job.folder)) < 0)
    begun.touch()
    if (request, config) not in _embedders:
        _embedders.clear()
        _embedders[request, config] = Runner(request.compute).embedder(_weights(request), config, job.inputs)
    return count, run_job(_embedders[request, config], job, lambda _: None)
