"""One pass of one set of weights over a manifest's rows, kept in shards as it goes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.head import Head
from embedkit.nets.embed import Embedded, Embedder
from embedkit.store.shards import write_shard

SHARD_SECONDS, SHARD_BYTES = 5.0, 1 << 25
NOT_FINITE = "the model's output is not finite"


@dataclass(frozen=True, eq=False)
class Job:
    """Distinct inputs whose outputs belong in `folder`."""

    inputs: Sequence[Any]
    digests: np.ndarray
    wanted: np.ndarray  # those not there yet
    folder: Path
    head: Head | None = None  # if given, logits are kept instead of features

    def part(self, start: int, stop: int) -> "Job":
        return Job(
            self.inputs[start:stop], self.digests[start:stop], self.wanted[start:stop], self.folder, self.head
        )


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
