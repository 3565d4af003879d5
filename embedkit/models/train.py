"""ERM fine-tuning. Every random draw derives from the seed and the step, so a resumed run ends the same."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from embedkit.config import Hardware, Training
from embedkit.core.metrics import score
from embedkit.core.objective import Objective
from embedkit.core.sampling import balanced_weights, draw_batches, stream
from embedkit.core.splits import Partition
from embedkit.core.threads import prefetch
from embedkit.data.manifest import Manifest
from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError
from embedkit.files import atomic_write
from embedkit.inputs.base import Batch
from embedkit.models.backbone import Backbone
from embedkit.models.devices import decoders, find_device, moved, native_precisions, pinned
from embedkit.models.embedder import Embedder
from embedkit.models.loaders import save_backbone
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.progress import log, progress
from embedkit.solvers.optimizers import rate_factor
from embedkit.store.run import EARLY_PERCENTS, Run

SAVE_EVERY_SECONDS = 300.0


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that `torchrun` started. Without `torchrun` it is the only one.

    Attributes:
        rank: Its index, from 0.
        size: The number of processes.
        device: The device that it trains on.
    """

    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """Whether this is the main rank, which alone writes files and logs the epochs."""
        return self.rank == 0

    def wait(self) -> None:
        """Block until every process has reached this point."""
        if self.size > 1:
            dist.barrier()

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all processes, and return it.

        Args:
            tensor: This process's part, which is overwritten with the sum.
        """
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


@contextmanager
def distributed_context(device_name: str) -> Iterator[DistributedContext]:
    """Join the process group of `torchrun`, if there is one, and yield this process's context.

    Args:
        device_name: auto, cpu or cuda. Among several processes, each takes the GPU of its local rank.
    """
    device, size = find_device(device_name), int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        yield DistributedContext(0, 1, device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    joins = not dist.is_initialized()
    if joins:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(dist.get_rank(), size, device)
    finally:
        if joins:
            dist.destroy_process_group()


def seed_torch(seed: int, *purpose: str | int) -> None:
    """Seed torch's global generator for one purpose.

    Args:
        seed: The training's seed.
        *purpose: Names the random stream, as in "dropout", step, rank.
    """
    torch.manual_seed(int(stream(seed, *purpose).integers(1 << 62)))


class Trainer:
    """Fine-tunes a backbone by ERM, alone or as one of several data-parallel processes."""

    def __init__(
        self,
        backbone: Backbone,
        manifest: Manifest,
        partition: Partition,
        settings: Training,
        hardware: Hardware,
        context: DistributedContext,
    ) -> None:
        """Move the model to its device, and build the optimizer.

        Args:
            backbone: The model, with one output per class. It is trained in place.
            manifest: The inputs and their labels.
            partition: Its `erm` rows are trained on. The other val rows are scored after each epoch.
            settings: The training's settings, with the defaults filled in.
            hardware: Gives the precision.
            context: Gives the device and this process's rank.

        Raises:
            EmbedkitError: If a batch has fewer rows than there are processes.
        """
        assert settings.epochs and settings.rate and settings.schedule and settings.batch_size
        self.batch_size = settings.batch_size
        self.backbone, self.manifest, self.settings, self.context = backbone, manifest, settings, context
        self.rate, self.schedule = settings.rate, settings.schedule
        known = manifest.rows.labels.known
        self.rows = partition.erm[known[partition.erm]]
        val = np.setdiff1d(manifest.rows.in_split("val"), partition.erm)
        self.val = val[known[val]]
        if min(len(self.rows), settings.batch_size) < context.size:
            raise EmbedkitError(
                f"A batch needs a row for each of the {context.size} processes. Raise --batch-size."
            )
        self.per_epoch = -(-len(self.rows) // settings.batch_size)
        self.steps = settings.epochs * self.per_epoch
        self.precision = _precision(hardware.precision, context.device)
        self.net = backbone.logits_net().to(context.device).to(memory_format=torch.channels_last)
        self.optimizer = _optimizer(self.net, settings)
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=self.precision == "float16")
        self.loss = torch.zeros((), device=context.device)  # summed over this epoch's steps

    def train(self, run: Run) -> None:
        """Train to the last epoch, resuming from the saved state if there is one.

        Args:
            run: Receives the state, the history, the early checkpoints and the final model.

        Raises:
            EmbedkitError: If the loss diverges, or the saved state is damaged.
        """
        step = self._resume(run.state) if run.state.exists() else 0
        history = run.history()[: step // self.per_epoch]
        model: torch.nn.Module = self.net
        if self.context.size > 1:
            model = torch.nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
        saved = time.monotonic()
        with progress("Training", self.steps - step, "steps") as advance:
            for pieces in prefetch(self._prepare, self._batches(step), self._threads()):
                self._step(model, pieces, step)
                step += 1
                advance(1)
                if ends_epoch := step % self.per_epoch == 0:
                    history.append(self._end_epoch(step // self.per_epoch))
                if not self.context.is_main:
                    continue
                for percent, path in zip(EARLY_PERCENTS, run.early.values(), strict=True):
                    if step == max(1, round(self.steps * percent / 100)):
                        _write(path, self.backbone.model.state_dict())
                if ends_epoch:
                    run.write_history(history)
                if step < self.steps and (ends_epoch or time.monotonic() - saved > SAVE_EVERY_SECONDS):
                    _write(run.state, self._state(step))
                    saved = time.monotonic()
        if self.context.is_main:
            self.net.cpu().to(memory_format=torch.contiguous_format)
            with atomic_write(run.model) as temporary:
                save_backbone(self.backbone, self.manifest.rows.classes, temporary)
                run.write_checksums(temporary)
            run.state.unlink(missing_ok=True)

    def _threads(self) -> int:
        return self.backbone.transform.loader_threads(decoders(self.context.device))

    def _batches(self, first: int) -> Iterator[tuple[int, np.ndarray]]:
        labels = self.manifest.rows.labels.codes[self.rows]
        weights = balanced_weights(labels) if self.settings.balance == "classes" else None
        for epoch in range(first // self.per_epoch, self.steps // self.per_epoch):
            rng = stream(self.settings.seed, "epoch", epoch)
            batches = draw_batches(len(self.rows), weights, self.per_epoch, self.batch_size, rng)
            yield from (
                (step, self.rows[b])
                for step, b in enumerate(batches, epoch * self.per_epoch)
                if step >= first
            )

    def _prepare(self, batch: tuple[int, np.ndarray]) -> list[tuple[Batch, Batch]]:
        """This process's share of a batch, in pieces: the inputs, and the labels with their weight in the loss."""
        step, rows = batch
        transform, settings, context = self.backbone.transform, self.settings, self.context
        places = np.arange(len(rows))[context.rank :: context.size]
        prepared = transform.load_for_training(
            [self.manifest.inputs[row] for row in rows[places]],
            settings.augment,
            lambda at: stream(settings.seed, "augment", step, places[at]),
        )
        alone = context.device.type == "cpu" and context.size == 1
        pieces = transform.training_pieces(prepared) if alone else [np.arange(len(places))]
        labels = torch.from_numpy(self.manifest.rows.labels.codes[rows[places]]).long()
        weight = torch.tensor(self.context.size / len(rows))  # the processes' gradients are averaged
        return [
            (
                pinned(transform.collate([prepared[at] for at in piece]), self.context.device),
                {"labels": labels[piece], "weight": weight},
            )
            for piece in pieces
        ]

    def _step(self, model: torch.nn.Module, pieces: list[tuple[Batch, Batch]], step: int) -> None:
        device = self.context.device
        seed_torch(self.settings.seed, "dropout", step, self.context.rank)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * rate_factor(self.schedule, step / self.steps)
        model.train()
        for inputs, targets in pieces:
            with torch.autocast(
                device.type, getattr(torch, self.precision), enabled=self.precision != "float32"
            ):
                logits = model(moved(inputs, device))
            labels = targets["labels"].to(device)
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") * targets["weight"]
            self.scaler.scale(loss).backward()
            self.loss += loss.detach()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _end_epoch(self, epoch: int) -> dict[str, Any]:
        loss = float(self.context.total(self.loss)) / self.context.size / self.per_epoch
        self.loss.zero_()
        if not np.isfinite(loss):
            raise EmbedkitError(
                f"Training diverged in epoch {epoch}. Train into a new folder with a lower --rate."
            )
        record: dict[str, Any] = {"epoch": epoch, "loss": loss, "val": None}
        line = f"Epoch {epoch}/{self.settings.epochs}: loss {loss:.3f}"
        if len(self.val):
            rows = self.manifest.rows.take(self.val)
            scores = score(self._predict(self.val) == rows.labels.codes, Objective.for_reporting(rows).groups)
            record["val"] = asdict(scores)
            worst = scores.worst_group
            line += f", val mean {scores.mean_accuracy:.1%}, worst group {worst.accuracy:.1%} ({worst.name})"
        if self.context.is_main:
            log.info("%s", line)
        return record

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        inputs, head = [self.manifest.inputs[row] for row in rows], self.backbone.head()
        assert head
        config = InferenceConfig(self.precision, autocast=self.precision != "float32")
        embedder = Embedder(self.backbone, config, inputs, self.context.device, None)
        predictions = np.zeros(len(rows), np.int64)
        for batch in embedder.embed(inputs, np.arange(len(rows)) % self.context.size == self.context.rank):
            predictions[batch.rows] = head.predict(batch.values)
        return self.context.total(torch.from_numpy(predictions).to(self.context.device)).cpu().numpy()

    def _state(self, step: int) -> dict[str, torch.Tensor]:
        state = {f"model.{name}": tensor for name, tensor in self.backbone.model.state_dict().items()}
        for index, values in self.optimizer.state_dict()["state"].items():
            state |= {
                f"optimizer.{index}.{name}": value for name, value in values.items() if value is not None
            }
        state |= {f"scaler.{name}": torch.tensor(value) for name, value in self.scaler.state_dict().items()}
        state |= {"step": torch.tensor(step), "loss": self.loss}
        return state | {"checksum": _checksum(state)}

    def _resume(self, path: Path) -> int:
        try:
            state = load_file(path)
        except SafetensorError as error:
            raise EmbedkitError(f"{path} is damaged ({error}). Delete it to train from the start.") from None

        stored = state.pop("checksum", None)  # format version 1 has none
        if stored is not None and not torch.equal(stored, _checksum(state)):
            raise EmbedkitError(
                f"{path} is damaged (it fails its checksum). Delete it to train from the start."
            )

        def part(prefix: str) -> dict[str, torch.Tensor]:
            return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

        self.backbone.model.load_state_dict(part("model."))
        moments: dict[int, dict[str, torch.Tensor]] = {}
        parameters = list(self.net.parameters())
        for key, value in part("optimizer.").items():
            index, name = key.split(".")
            like = parameters[int(index)]  # the fused optimizers need the parameter's own memory layout
            moments.setdefault(int(index), {})[name] = (
                torch.empty_like(like).copy_(value) if value.shape == like.shape else value
            )
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        self.scaler.load_state_dict({name: value.item() for name, value in part("scaler.").items()})
        self.loss.copy_(state["loss"])
        log.info("Resuming at step %d of %d.", int(state["step"]), self.steps)
        return int(state["step"])


def _precision(asked: str, device: torch.device) -> str:
    """bfloat16 is preferred for training, since it needs no loss scaling."""
    return min(native_precisions(device), default="float32") if asked == "auto" else asked


def _optimizer(net: torch.nn.Module, settings: Training) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": settings.rate, "weight_decay": settings.decay}
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(net.parameters(), fused=True, **shared)
    return torch.optim.SGD(net.parameters(), momentum=settings.momentum or 0, **shared)


def _checksum(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    digest = arrays_digest({name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()})
    return torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)


def _write(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(copies))
