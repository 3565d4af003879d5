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
    """How to run a backbone. These are plain values, so that one process can choose and others follow."""

    precision: str = "float32"
    autocast: bool = False  # keep float32 weights and sums; slower than casting everything, but more exact
    quick_decoding: bool = False
    rewrites: tuple[str, ...] = ()
    compile: bool = False
    cosine: float | None = None  # the sample's lowest against float32, centred, where anything is approximate
    runtime: str = "torch"


class Runtime(Protocol):
    """Runs a backbone without its last layer. It knows neither how batches are made nor which rows they hold."""

    batch_scale: int  # how many times the work of one CPU thread a batch should hold
    loader_threads: int

    def __init__(
        self, backbone: Backbone, config: InferenceConfig, sample: Batch, device: torch.device
    ) -> None:
        """Prepare the model. `sample` is a batch of real inputs, for tracing."""

    def stage(self, batch: Batch) -> Batch:
        """Whatever can be done to a batch in a loading thread, before its turn."""

    def start(self, batch: Batch, regular: bool) -> Callable[[], np.ndarray]:
        """Begin on a staged batch, and return a function that waits for its float32 features."""
