"""Timing, and printing the figures as Markdown."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from embedkit.models.devices import native_precisions

# Run in a small process of its own, because a child's peak memory starts from its parent's.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_maxrss, usage.ru_inblock)
"""


@dataclass(frozen=True)
class Bench:
    work: Path  # generated inputs stay here between runs
    device: torch.device
    pretrained: bool

    @property
    def reduced(self) -> torch.dtype | None:
        """The 16-bit type that peers get too, where the device runs one natively."""
        native = native_precisions(self.device)
        return getattr(torch, native[0]) if native else None

    def rows(self, on_cpu: int) -> int:
        """How many rows make a steady rate."""
        return on_cpu * (1 if self.device.type == "cpu" else 64)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of some runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float
    gigabytes_read: float  # from the disk


def command(*arguments: object) -> Cost:
    """Of an embedkit command, start-up included."""
    line = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-m", "embedkit", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ)
    if done.returncode:
        raise SystemExit(done.stderr)
    elapsed, peak, blocks = map(float, done.stdout.split())
    return Cost(elapsed, peak / (1e6 if sys.platform == "darwin" else 1e3), blocks * 512 / 1e9)


def evict(path: Path) -> None:
    """Make the next reader fetch the file from the disk."""
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def memory_taken(but: int) -> Iterator[None]:
    """Leave only so many bytes for commands and for the system's file cache. Swap would undo this."""
    kilobytes = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    ballast = torch.ones(max(0, 1024 * kilobytes - but), dtype=torch.uint8)
    yield
    del ballast


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    words = (
        f"{cell:,.{2 if cell < 10 else 1 if cell < 100 else 0}f}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    print(f"| {' | '.join(words)} |", flush=True)


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 3 else 1}f}×"
