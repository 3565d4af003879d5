"""Running a probe's fits, each on the device and in the process that suits it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from embedkit.core.splits import Partition
from embedkit.core.task import Features, Method, NotApplicable
from embedkit.progress import progress
from embedkit.selection.workers import WorkerPool

# About five seconds of one core, which is what loading torch and starting CUDA have to save.
GPU_FROM_FLOP = 2e11
# On a smaller cache, the fits are over before a helper has started.
WORKERS_FROM_VALUES = 1 << 19
ALL_WORKERS_BYTES, WORKER_BYTES, VAL_COPIES = 4e9, 3e8, 3


@dataclass(frozen=True, eq=False)
class FitJob:
    work: Callable[..., Any]  # takes the arguments of `run_method`
    method: Method
    partition: Partition
    seed: int

    def outcome(self, device: str, choose_by: str, features: Features) -> Any:
        try:
            return self.work(self.method, features, self.partition, self.seed, device, choose_by)
        except NotApplicable as refusal:
            return refusal


class Scheduler:
    def __init__(self, features: Features, device: str, choose_by: str) -> None:
        self.features, self.device, self.choose_by = features, device, choose_by
        self.pool = WorkerPool(features, most_workers(features))

    def run(self, title: str, fits: Sequence[FitJob]) -> Iterator[tuple[FitJob, Any]]:
        """Each fit with its outcome, which may be a `NotApplicable`. Only parallel methods on the CPU go to workers."""
        devices = {fit: self.device_for(fit) for fit in fits}
        jobs = {fit: partial(fit.outcome, devices[fit], self.choose_by) for fit in fits}
        shared = [fit for fit in fits if fit.method.parallel and devices[fit] == "cpu"]
        outcomes = chain(
            zip(shared, self.pool.run([jobs.pop(fit) for fit in shared]), strict=True),
            ((fit, job(self.features)) for fit, job in jobs.items()),
        )
        with progress(title, len(fits), "fits") as advance:
            for outcome in outcomes:
                advance(1)
                yield outcome

    def device_for(self, fit: FitJob) -> str:
        """`auto` is the CPU, unless the sweep is long and there is a GPU."""
        if self.device != "auto":
            return self.device
        if fit.method.gpu_flop is None:
            return "cpu"
        sizes = len(self.features.rows.classes), self.features.values.shape[1]
        flop = fit.method.gpu_flop(fit.method.fit, fit.partition, *sizes)
        return "cuda" if flop >= GPU_FROM_FLOP and has_gpu() else "cpu"


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):  # which spares other machines from loading torch
        return False
    import torch

    return torch.cuda.is_available()


def most_workers(features: Features) -> int:
    """As many as fit a fixed budget of memory, if each holds a few copies of val's features as `dfr` may."""
    rows, width = features.values.shape
    if rows * width < WORKERS_FROM_VALUES:
        return 0
    val_bytes = 4 * width * len(features.rows.in_split("val"))
    return int(ALL_WORKERS_BYTES // (WORKER_BYTES + VAL_COPIES * val_bytes))
