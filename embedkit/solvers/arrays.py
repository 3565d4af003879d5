"""Array operations that the solvers share, on NumPy or torch: running steps, thin products and the softmax gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from embedkit.core.threads import row_slices, stop_if_abandoned, thread_map

Array = Any  # a NumPy array or a torch tensor


class Arrays:
    """Moves arrays to and from a device, and runs a solver's steps there."""

    def __init__(self, device: str) -> None:
        """Choose the array library, which is available as `xp`.

        Args:
            device: `cpu` means NumPy. Any other means torch, including `cpu:0`.
        """
        self.device = device
        self.xp: Any = np
        if device != "cpu":
            import torch

            self.xp = torch

    def put(self, array: np.ndarray) -> Array:
        """Move an array to the device. On the CPU, the result may share its memory.

        Args:
            array: A NumPy array.
        """
        return self.xp.asarray(np.ascontiguousarray(array), device=self.device)

    def get(self, array: Array) -> np.ndarray:
        """Move an array from the device to NumPy.

        Args:
            array: An array of this device.
        """
        return array if self.xp is np else array.cpu().numpy()

    def run(self, steps: Sequence[Callable[..., None]], feeds: Sequence[Any], chunk: int) -> None:
        """Call each step function on every item of the feeds, in order.

        Args:
            steps: Independent functions. Each must update its state in place and take all that varies as arguments,
                because a GPU replays it.
            feeds: Sliceable sequences of equal length, one for each argument of a step.
            chunk: How many items are moved to the device at a time.
        """

        def run_step(inputs: Sequence[Array], step: Callable[..., None]) -> None:
            for items in zip(*inputs, strict=True):
                step(*items)

        def run_chunk(*inputs: Array) -> None:
            if len(steps) == 1:
                run_step(inputs, *steps)
            else:
                thread_map(partial(run_step, inputs), steps)

        run = _GraphReplay(run_chunk, self.device) if replays(self.device) else run_chunk
        for part in row_slices(len(feeds[0]), chunk):
            stop_if_abandoned()
            run(*(self.put(feed[part]) for feed in feeds))


def thin_product(left: Array, right: Array) -> Array:
    """`left @ right`, faster where `left` has two or three rows.

    BLAS copies both operands before a matrix product, which costs more than it saves for so few rows.

    Args:
        left: A matrix, or a stack of them.
        right: A matrix, or a stack of them.
    """
    if isinstance(left, np.ndarray) and 1 < left.shape[-2] <= 3:
        return (left[..., None, :] @ right[..., None, :, :])[..., 0, :]
    return left @ right


def softmax_gradient(
    logits: Array, is_label: Array, xp: Any = np, floor: float | None = None
) -> tuple[Array, Array]:
    """The gradient of the cross-entropy with respect to the logits.

    Args:
        logits: Classes × rows, or a stack of those. Each row's maximum is subtracted in place.
        is_label: The one-hot labels, as a mask that broadcasts to `logits`.
        xp: numpy or torch.
        floor: Shifted logits below it are raised to it, because subnormal numbers are slow.

    Returns:
        The gradient, and each row's sum of the exponentials of its shifted logits.
    """
    logits -= xp.amax(logits, axis=-2, keepdims=True)
    gradient = xp.exp(logits if floor is None else logits.clip(floor))
    totals = xp.sum(gradient, axis=-2, keepdims=True)
    gradient /= totals
    gradient -= is_label if xp is np else xp.asarray(is_label, dtype=xp.float32)
    return gradient, totals


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cross-entropy, and its gradient with respect to the logits.

    Args:
        logits: Classes × rows, or a stack of those. They are changed in place.
        labels: Each row's class.
    """
    gradient, totals = softmax_gradient(logits, labels == np.arange(logits.shape[-2])[:, None], floor=-40)
    return np.log(totals[..., 0, :]) - logits[..., labels, np.arange(len(labels))], gradient


def replays(device: str) -> bool:
    """Whether steps on a device are captured and replayed as a CUDA graph.

    Args:
        device: The device's name.
    """
    return device.startswith("cuda")


class _GraphReplay:
    """Runs `work` as one CUDA graph from its second call on. Tiny kernels take longer to launch than to run."""

    def __init__(self, work: Callable[..., None], device: str) -> None:
        """Wrap a function. Nothing is captured yet.

        Args:
            work: A function of tensors that updates its state in place.
            device: A CUDA device.
        """
        self.work, self.device = work, device
        self.inputs: tuple[Array, ...] = ()
        self.replay: Callable[[], None] | None = None

    def __call__(self, *inputs: Array) -> None:
        if not self.inputs:
            self.work(*inputs)  # also initialises cuBLAS, which is not allowed during a capture
            self.inputs = tuple(tensor.clone() for tensor in inputs)
        elif len(inputs[0]) != len(self.inputs[0]):
            self.work(*inputs)
        else:
            for buffer, tensor in zip(self.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            self.replay = self.replay or capture(lambda: self.work(*self.inputs), self.device)
            self.replay()


def capture(work: Callable[[], None], device: str) -> Callable[[], None]:
    """Record a function's kernels as a CUDA graph, without running them.

    Args:
        work: It must read and write the same tensors on every call.
        device: A CUDA device.

    Returns:
        A function that replays the graph.
    """
    import torch

    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()
    return graph.replay
