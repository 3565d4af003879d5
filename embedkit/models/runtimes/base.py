"""What every runtime provides: a batch goes in, and features come out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from embedkit.inputs.base import Batch
from embedkit.models.backbone import Backbone


@dataclass(frozen=True)
class InferenceConfig:
    """How to run a backbone. These are plain values, so that one process can choose them for others.

    Attributes:
        precision: float32, bfloat16 or float16.
        autocast: Keep float32 weights and sums. This is slower than casting everything, but more exact.
        quick_decoding: Let large inputs be decoded approximately, such as JPEGs at reduced scale.
        rewrites: The names of the graph rewrites to apply.
        compile: Use torch.compile.
        cosine: The lowest centred cosine with the float32 features on a sample. None if nothing is approximate.
        runtime: A key of `RUNTIMES`.
    """

    precision: str = "float32"
    autocast: bool = False
    quick_decoding: bool = False
    rewrites: tuple[str, ...] = ()
    compile: bool = False
    cosine: float | None = None
    runtime: str = "torch"


class Runtime(Protocol):
    """Runs a backbone without its last layer. It knows neither how batches are made nor which rows they hold.

    Attributes:
        batch_scale: How many times the work of one CPU thread a batch should hold.
        loader_threads: How many threads should load inputs.
    """

    batch_scale: int
    loader_threads: int

    def __init__(
        self, backbone: Backbone, config: InferenceConfig, sample: Batch, device: torch.device
    ) -> None:
        """Prepare the model.

        Args:
            backbone: The model, which is left unchanged.
            config: The precision and graph rewrites to use.
            sample: A batch of real inputs, for tracing.
            device: Where the model runs.
        """

    def stage(self, batch: Batch) -> Batch:
        """Do the work on a batch that a loading thread can do in advance, and return the staged batch.

        Args:
            batch: Collated inputs on the CPU.
        """

    def start(self, batch: Batch, regular: bool) -> Callable[[], np.ndarray]:
        """Begin on a batch, and return a function that waits for its features, as rows × width in float32.

        Args:
            batch: What `stage` returned.
            regular: False for a short batch, whose shape is not worth compiling for.
        """
