"""Finding a device and its native 16-bit types, and moving batches to it."""

import os

import torch

from embedkit.errors import EmbedkitError, require_choice
from embedkit.inputs.base import Batch

MOST_DECODERS = 16
CPU_PRECISION = "EMBEDKIT_CPU_PRECISION"  # overrides what the processor reports


def find_device(name: str) -> torch.device:
    """The torch device with this name.

    Args:
        name: cpu, cuda, cuda:N, or auto for a GPU if there is one.

    Raises:
        EmbedkitError: If this machine has no such device.
    """
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise EmbedkitError(
            f"There is no device {name!r} here. Choose cpu, or cuda where torch finds a GPU."
        ) from None


def native_precisions(device: torch.device) -> tuple[str, ...]:
    """The 16-bit types that are faster than float32 on a device, the more exact first.

    Args:
        device: Where the model runs.

    Raises:
        EmbedkitError: If EMBEDKIT_CPU_PRECISION has an unknown value.
    """
    if device.type == "cuda":
        return (
            ("float16", "bfloat16")
            if torch.cuda.is_bf16_supported(including_emulation=False)
            else ("float16",)
        )
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    precision = os.environ.get(CPU_PRECISION) or ("bfloat16" if native else "float32")
    require_choice(CPU_PRECISION, precision, ("bfloat16", "float32"))
    return ("bfloat16",) if device.type == "cpu" and precision == "bfloat16" else ()


def decoders(device: torch.device) -> int:
    """How many threads should prepare inputs.

    Args:
        device: Where the model runs. On a CPU these threads compete with the model, which needs far more.
    """
    return (
        max(2, torch.get_num_threads() // 4)
        if device.type == "cpu"
        else min(MOST_DECODERS, os.cpu_count() or 2)
    )


def pinned(batch: Batch, device: torch.device) -> Batch:
    """The batch in page-locked memory if it is bound for a GPU, so that it can be copied asynchronously.

    Args:
        batch: Tensors on the CPU.
        device: Where they will go.
    """
    return {name: tensor.pin_memory() for name, tensor in batch.items()} if device.type == "cuda" else batch


def moved(batch: Batch, device: torch.device) -> Batch:
    """The batch on a device.

    Args:
        batch: The tensors to copy.
        device: The target. On a GPU the copy has its own stream, so it overlaps the work on the previous batch.
    """
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in batch.items()}
    compute, copy = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    with torch.cuda.stream(copy):
        batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    compute.wait_stream(copy)
    for tensor in batch.values():
        tensor.record_stream(compute)
    return batch
