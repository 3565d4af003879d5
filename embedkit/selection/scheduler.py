"""Running a probe's fits, each on the device and in the process that suits it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from embedkit.core.features import Features
from embedkit.core.method import Method
from embedkit.core.splits import Partition
from embedkit.core.task import NotApplicable
from embedkit.progress import progress
from embedkit.selection.workers import WorkerPool

# About five seconds on one core. A shorter fit does not repay the time to load torch and start CUDA.
GPU_FROM_FLOP = 2e11
# On a smaller cache, the fits are over before a worker has started.
WORKERS_FROM_VALUES = 1 << 19
# The memory budget of all workers; and what one needs: a fixed amount, plus copies of val's features.
ALL_WORKERS_BYTES, WORKER_BYTES, VAL_COPIES = 4e9, 3e8, 3


@dataclass(frozen=True, eq=False)
class FitJob:
    """One fit of one method, which can be sent to a worker process.

    Attributes:
        work: The function to call. It takes the arguments of `run_method`.
        method: The method to fit.
        partition: The role of each row.
        seed: For the method's random streams.
    """

    work: Callable[..., Any]
    method: Method
    partition: Partition
    seed: int

    def outcome(self, device: str, choose_by: str, features: Features) -> Any:
        """Run the fit.

        Args:
            device: Where minibatch methods run.
            choose_by: The criterion by which the method chooses among its candidates.
            features: The features and labels of all rows.

        Returns:
            What `work` returns, or the `NotApplicable` that it raised.
        """
        try:
            return self.work(self.method, features, self.partition, self.seed, device, choose_by)
        except NotApplicable as error:
            return error


class Scheduler:
    """Runs fits in this process, in worker processes or on a GPU."""

    def __init__(self, features: Features, device: str, choose_by: str) -> None:
        """Create the worker pool, which the caller must close with `pool.close()`.

        Args:
            features: The features and labels that all fits share.
            device: auto, cpu, cuda or cuda:N.
            choose_by: The criterion by which methods choose among their candidates.
        """
        self.features, self.device, self.choose_by = features, device, choose_by
        self.pool = WorkerPool(features, most_workers(features))

    def run(self, title: str, fits: Sequence[FitJob]) -> Iterator[tuple[FitJob, Any]]:
        """Run fits with a progress bar. Only parallel methods on the CPU go to workers.

        Args:
            title: The label of the progress bar.
            fits: The fits to run.

        Yields:
            Each fit with its outcome, which may be a `NotApplicable`. The order may differ from that of `fits`.
        """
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
        """The device that a fit runs on. `auto` means the CPU, unless the fit is long and there is a GPU.

        Args:
            fit: Its method estimates the amount of work.
        """
        if self.device != "auto":
            return self.device
        if fit.method.gpu_flop is None:
            return "cpu"
        sizes = len(self.features.rows.classes), self.features.values.shape[1]
        flop = fit.method.gpu_flop(fit.method.fit, fit.partition, *sizes)
        return "cuda" if flop >= GPU_FROM_FLOP and has_gpu() else "cpu"


def has_gpu() -> bool:
    """Whether torch can use a CUDA device."""
    if not shutil.which("nvidia-smi"):  # avoids loading torch on a machine with no NVIDIA driver
        return False
    import torch

    return torch.cuda.is_available()


def most_workers(features: Features) -> int:
    """The most worker processes that fit the memory budget; zero for a small cache.

    Args:
        features: Each worker is assumed to hold a few copies of val's features, as `dfr` may.
    """
    rows, width = features.values.shape
    if rows * width < WORKERS_FROM_VALUES:
        return 0
    val_bytes = 4 * width * len(features.rows.in_split("val"))
    return int(ALL_WORKERS_BYTES // (WORKER_BYTES + VAL_COPIES * val_bytes))
