"""Where a solver's arrays live, and how its steps are run there."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from embedkit.core.threads import row_slices, stop_if_abandoned, thread_map

Array = Any


class Arrays:
    """NumPy for the device `cpu`; torch for any other, `cpu:0` included."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.xp: Any = np
        if device != "cpu":
            import torch

            self.xp = torch

    def put(self, array: np.ndarray) -> Array:
        return self.xp.asarray(np.ascontiguousarray(array), device=self.device)

    def get(self, array: Array) -> np.ndarray:
        return array if self.xp is np else array.cpu().numpy()

    def run(self, steps: Sequence[Callable[..., None]], feeds: Sequence[Any], chunk: int) -> None:
        """Call each of `steps` with an item of each feed, to their end. Feeds are sliced `chunk` items at a time.

        A step must change its state in place, and take all that varies from its arguments: a GPU replays it.
        """

        def through(inputs: Sequence[Array], step: Callable[..., None]) -> None:
            for items in zip(*inputs, strict=True):
                step(*items)

        def advance(*inputs: Array) -> None:
            if len(steps) == 1:
                through(inputs, *steps)
            else:
                thread_map(partial(through, inputs), steps)

        run = Replayed(advance, self.device) if replays(self.device) else advance
        for part in row_slices(len(feeds[0]), chunk):
            stop_if_abandoned()
            run(*(self.put(feed[part]) for feed in feeds))


def thin_product(left: Array, right: Array) -> Array:
    """`left @ right`. BLAS copies both before a matrix product, which two or three rows of `left` do not repay."""
    if isinstance(left, np.ndarray) and 1 < left.shape[-2] <= 3:
        return (left[..., None, :] @ right[..., None, :, :])[..., 0, :]
    return left @ right


def softmax_gradient(
    logits: Array, is_label: Array, xp: Any = np, floor: float | None = None
) -> tuple[Array, Array]:
    """The gradient of the cross-entropy by the logits, which are classes × rows and lose their maximum in place.

    Also returns each row's sum of exponentials. Logits under `floor` count as that, since subnormal numbers are slow.
    """
    logits -= xp.amax(logits, axis=-2, keepdims=True)
    gradient = xp.exp(logits if floor is None else logits.clip(floor))
    totals = xp.sum(gradient, axis=-2, keepdims=True)
    gradient /= totals
    gradient -= is_label if xp is np else xp.asarray(is_label, dtype=xp.float32)
    return gradient, totals


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and its gradient by the logits. These are classes × rows, or a stack, and are changed."""
    gradient, totals = softmax_gradient(logits, labels == np.arange(logits.shape[-2])[:, None], floor=-40)
    return np.log(totals[..., 0, :]) - logits[..., labels, np.arange(len(labels))], gradient


def replays(device: str) -> bool:
    return device.startswith("cuda")


class Replayed:
    """`work`, launched as one CUDA graph from its second call on. Launching tiny kernels outlasts running them."""

    def __init__(self, work: Callable[..., None], device: str) -> None:
        self.work, self.device = work, device
        self.inputs: tuple[Array, ...] = ()
        self.replay: Callable[[], None] | None = None

    def __call__(self, *inputs: Array) -> None:
        if not self.inputs:
            self.work(*inputs)  # which also sets up cuBLAS, as a capture may not
            self.inputs = tuple(tensor.clone() for tensor in inputs)
        elif len(inputs[0]) != len(self.inputs[0]):
            self.work(*inputs)
        else:
            for held, tensor in zip(self.inputs, inputs, strict=True):
                held.copy_(tensor)
            self.replay = self.replay or capture(lambda: self.work(*self.inputs), self.device)
            self.replay()


def capture(work: Callable[[], None], device: str) -> Callable[[], None]:
    """Record the kernels of `work` without running them. Returns what runs them."""
    import torch

    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()
    return graph.replay
