"""Running a probe's fits, each on the device and in the process that suits it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from embedkit.core.methods.retrain import Retrain
from embedkit.core.partition import Partition
from embedkit.core.result import Features
from embedkit.core.task import Method, Unsuited
from embedkit.progress import progress
from embedkit.runs.crew import Crew

# About five seconds of one core, which is what loading torch and starting CUDA have to save.
GPU_FROM_FLOP = 2e11
# On a smaller cache, the fits are over before a helper has started.
HELPERS_FROM_VALUES = 1 << 19
HELPERS_BYTES, HELPER_BYTES, VAL_COPIES = 4e9, 3e8, 3


@dataclass(frozen=True, eq=False)
class Fitting:
    work: Callable[..., Any]  # takes the arguments of `run_method`
    method: Method
    partition: Partition
    seed: int

    def outcome(self, device: str, choose_by: str, features: Features) -> Any:
        try:
            return self.work(self.method, features, self.partition, self.seed, device, choose_by)
        except Unsuited as refusal:
            return refusal


class Fitter:
    def __init__(self, features: Features, device: str, choose_by: str) -> None:
        if device not in ("auto", "cpu"):
            from embedkit.nets.devices import find_device

            find_device(device)
        self.features, self.device, self.choose_by = features, device, choose_by
        self.crew = Crew(features, most_helpers(features))

    def run(self, title: str, fits: Sequence[Fitting]) -> Iterator[tuple[Fitting, Any]]:
        """Each fit with what it gave, or with its `Unsuited`. Fits on a GPU and users' methods stay in this process."""
        devices = {fit: self.device_for(fit) for fit in fits}
        jobs = {fit: partial(fit.outcome, devices[fit], self.choose_by) for fit in fits}
        shared = [fit for fit in fits if fit.method.built_in and devices[fit] == "cpu"]
        outcomes = chain(
            zip(shared, self.crew.run([jobs.pop(fit) for fit in shared]), strict=True),
            ((fit, job(self.features)) for fit, job in jobs.items()),
        )
        with progress(title, len(fits), "fits") as advance:
            for outcome in outcomes:
                advance(1)
                yield outcome

    def device_for(self, fit: Fitting) -> str:
        """`auto` is the CPU, unless the sweep is long and there is a GPU."""
        if self.device != "auto":
            return self.device
        if not isinstance(sweep := fit.method.fit, Retrain):
            return "cpu"
        flop = sweep.flop(fit.partition, len(self.features.rows.classes), self.features.values.shape[1])
        return "cuda" if flop >= GPU_FROM_FLOP and has_gpu() else "cpu"


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):  # which spares other machines from loading torch
        return False
    import torch

    return torch.cuda.is_available()


def most_helpers(features: Features) -> int:
    """As many as fit a fixed budget of memory, if each holds a few copies of val's features as `dfr` may."""
    rows, width = features.values.shape
    if rows * width < HELPERS_FROM_VALUES:
        return 0
    val_bytes = 4 * width * len(features.rows.in_split("val"))
    return int(HELPERS_BYTES // (HELPER_BYTES + VAL_COPIES * val_bytes))
