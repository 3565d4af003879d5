"""Running a backbone over rows. A local run, a resumed one and a Ray worker all call `Embedder.embed`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from embedkit.inputs.base import Batching, Faults, LoadedBatch
from embedkit.models.backbone import Backbone
from embedkit.models.runtimes import RUNTIMES
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.models.runtimes.precision import sample_of


@dataclass(frozen=True, eq=False)
class Embedded:
    """The features of one batch.

    Attributes:
        rows: The positions among the inputs of the rows that were read.
        values: Their features, as rows × width in float32.
        unreadable: Why the batch's other rows could not be read, by position.
    """

    rows: np.ndarray
    values: np.ndarray
    unreadable: Faults


class Embedder:
    """Feeds the batches of a backbone's transform to a runtime."""

    def __init__(
        self,
        backbone: Backbone,
        config: InferenceConfig,
        inputs: Sequence[Any],
        device: torch.device,
        batch_size: int | None,
    ) -> None:
        """Prepare the runtime.

        Args:
            backbone: The model, which is run without its last layers.
            config: The runtime, precision and graph rewrites to use.
            inputs: Raw inputs. Only one is read here, as a sample for the runtime.
            device: Where the model runs.
            batch_size: Rows per batch. None suits it to the device and the inputs.
        """
        self.transform = backbone.transform
        sample = self.transform.collate(sample_of(backbone, inputs, 1))
        self.runtime = runtime = RUNTIMES[config.runtime](backbone, config, sample, device)
        self.batching = Batching(
            runtime.batch_scale, batch_size, runtime.loader_threads, config.quick_decoding, runtime.stage
        )

    def embed(self, inputs: Sequence[Any], wanted: np.ndarray | None = None) -> Iterator[Embedded]:
        """Yield features batch by batch, in any order.

        Args:
            inputs: Raw inputs, as a manifest holds them.
            wanted: A mask of the inputs to compute. None for all.
        """
        wanted = np.ones(len(inputs), bool) if wanted is None else wanted
        previous = None
        for batch in self.transform.batches(inputs, wanted, self.batching):
            started = self._start(batch)  # a GPU gets the next batch before the last one's result is awaited
            if previous:
                yield previous()
            previous = started
        if previous:
            yield previous()

    def _start(self, batch: LoadedBatch) -> Callable[[], Embedded]:
        rows, unreadable = batch.rows, batch.unreadable
        result = self.runtime.start(batch.tensors, batch.regular) if len(rows) else lambda: np.empty((0, 0))
        return lambda: Embedded(rows, result(), unreadable)
