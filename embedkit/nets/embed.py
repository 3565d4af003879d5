"""Running a tuned backbone over rows. A local run, a resumed one and a worker all call `Embedder.embed`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from embedkit.errors import EmbedkitError
from embedkit.nets.backbone import Backbone
from embedkit.nets.devices import decoders, pinned
from embedkit.nets.inputs import TEXT_WINDOW, Batch, PictureSteps, TextSteps, ahead
from embedkit.nets.tuning import Tuning, build_net, run_net, sample_of
from embedkit.progress import log
from embedkit.store.pictures import Unreadable

# On a CPU, a batch whose activations stay in the cache is far faster than a large one.
CPU_PIXELS_PER_THREAD, GPU_PIXELS = 4 * 224 * 224, 256 * 224 * 224
CPU_TOKENS_PER_THREAD, GPU_TOKENS = 512, 32_768
MOST_PICTURES = 512


@dataclass(frozen=True, eq=False)
class Embedded:
    rows: np.ndarray  # positions among the inputs
    values: np.ndarray
    unreadable: dict[int, str] = field(default_factory=dict)


class Embedder:
    def __init__(
        self,
        backbone: Backbone,
        tuning: Tuning,
        inputs: Sequence[Any],
        device: torch.device,
        batch_size: int | None,
    ) -> None:
        """`inputs` are only sampled here."""
        self.steps, self.tuning, self.device, self.batch_size = backbone.steps, tuning, device, batch_size
        self.net = build_net(backbone, tuning, self.steps.collate(sample_of(backbone, inputs, 1)), device)
        self.compiled = None
        if tuning.compile:
            self.compiled = torch.compile(self.net, dynamic=isinstance(self.steps, TextSteps))
        self.most_rows: int | None = None  # set once the device has run out of memory

    def embed(self, inputs: Sequence[Any], wanted: np.ndarray | None = None) -> Iterator[Embedded]:
        """Features of the `wanted` inputs, batch by batch, in any order.

        Batches are cut from all the inputs, so a resumed job makes the same ones and gets the same bits.
        """
        wanted = np.ones(len(inputs), bool) if wanted is None else wanted
        if isinstance(self.steps, TextSteps):
            batches = self._text_batches(self.steps, inputs, wanted)
        else:
            batches = self._picture_batches(self.steps, inputs, wanted)
        previous = None
        for rows, batch, unreadable in batches:
            # A GPU is given the next batch before the last one's result is awaited.
            started = rows, self._start(batch) if len(rows) else (torch.empty(0, 0), None), unreadable
            if previous:
                yield _finish(*previous)
            previous = started
        if previous:
            yield _finish(*previous)

    def _per_batch(self, per_cpu_thread: int, per_gpu: int) -> int:
        return per_cpu_thread * torch.get_num_threads() if self.device.type == "cpu" else per_gpu

    def _pictures_per_batch(self, steps: PictureSteps) -> int:
        fitting = self._per_batch(CPU_PIXELS_PER_THREAD, GPU_PIXELS) // (steps.crop[0] * steps.crop[1])
        return self.batch_size or min(max(1, fitting), MOST_PICTURES)

    def _picture_batches(
        self, steps: PictureSteps, paths: Sequence[str], wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Batch, dict[int, str]]]:
        def read(rows: np.ndarray) -> tuple[np.ndarray, Batch, dict[int, str]]:
            pictures, unreadable = {}, {}
            for row in rows.tolist():
                try:
                    pictures[row] = steps.read(paths[row], self.tuning.quick_decoding)
                except Unreadable as error:
                    unreadable[row] = str(error)
            batch = pinned(steps.collate(list(pictures.values())), self.device) if pictures else {}
            return np.array(list(pictures), int), batch, unreadable

        size = self._pictures_per_batch(steps)
        cuts = (start + np.flatnonzero(wanted[start : start + size]) for start in range(0, len(paths), size))
        return ahead(read, filter(len, cuts), decoders(self.device))

    def _text_batches(
        self, steps: TextSteps, texts: Sequence[tuple[str, ...]], wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Batch, dict[int, str]]]:
        """Batches of like length, so that hardly any padding is computed."""
        tokens = self._per_batch(CPU_TOKENS_PER_THREAD, GPU_TOKENS)
        starts = [
            start for start in range(0, len(texts), TEXT_WINDOW) if wanted[start : start + TEXT_WINDOW].any()
        ]
        windows = ahead(lambda start: steps.encode(texts[start : start + TEXT_WINDOW]), starts, 1)
        for start, encoded in zip(starts, windows, strict=True):
            lengths = np.array([max(1, len(row["input_ids"])) for row in encoded])
            order = np.argsort(-lengths, kind="stable")
            while len(order):
                size = self.batch_size or max(1, tokens // lengths[order[0]])
                rows, order = order[:size], order[size:]
                if len(rows := rows[wanted[start + rows]]):
                    yield start + rows, pinned(steps.collate([encoded[row] for row in rows]), self.device), {}

    def _start(self, batch: Batch) -> tuple[torch.Tensor, Any]:
        values = self._forward(batch).to("cpu", non_blocking=self.device.type == "cuda")
        return values, torch.cuda.current_stream(
            self.device
        ).record_event() if self.device.type == "cuda" else None

    def _forward(self, batch: Batch) -> torch.Tensor:
        size = len(next(iter(batch.values())))
        while True:
            step = min(size, self.most_rows or size)
            try:
                parts = (
                    {name: tensor[at : at + step] for name, tensor in batch.items()}
                    for at in range(0, size, step)
                )
                return torch.cat([self._run(part) for part in parts])
            except torch.OutOfMemoryError:
                if step == 1:
                    raise EmbedkitError(
                        f"{self.device} has no room for even one row. Free it, or use --device cpu."
                    ) from None
                self.most_rows = step // 2
                log.info("%s ran out of memory; batches now hold %d rows.", self.device, self.most_rows)

    def _run(self, batch: Batch) -> torch.Tensor:
        # A short last batch would be compiled anew, which costs more than it saves.
        usual = not isinstance(self.steps, PictureSteps) or len(batch["pixels"]) == self._pictures_per_batch(
            self.steps
        )
        if self.compiled is not None and usual:
            from torch._dynamo.exc import TorchDynamoException
            from torch._inductor import config

            try:
                with config.patch(freezing=True):
                    return run_net(self.compiled, self.tuning, batch, self.device)
            except TorchDynamoException as error:
                log.info(
                    "Going on uncompiled, since compiling failed: %s", str(error).strip().splitlines()[0]
                )
                self.compiled = None
        return run_net(self.net, self.tuning, batch, self.device)


def _finish(rows: np.ndarray, result: tuple[torch.Tensor, Any], unreadable: dict[int, str]) -> Embedded:
    values, copied = result
    if copied:
        copied.synchronize()
    return Embedded(rows, values.numpy(), unreadable)
