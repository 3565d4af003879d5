"""The torch runtime, and its graph rewrites. A rewrite may be wrong for some model, so each is checked first."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from typing_extensions import override

from embedkit.core.threads import row_slices
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Batch
from embedkit.models.backbone import Backbone, Net
from embedkit.models.devices import decoders, moved, pinned
from embedkit.models.runtimes.base import InferenceConfig, Runtime
from embedkit.progress import log

GPU_BATCH_SCALE = 64
# The part of a transformer block after which tokens no longer see each other.
AFTER_ATTENTION = re.compile(r"(\.attention\.output|\.mlp|\.ffn)$")


def fold_batch_norm(net: Net, sample: Batch) -> bool:
    """Fold each BatchNorm into the convolution that feeds it, and return whether there was any.

    Args:
        net: The model, which is changed in place.
        sample: A batch to run, to find which convolution feeds which norm.
    """
    latest: list = [None, None]
    pairs = {}

    def after_convolution(module: nn.Module, _: object, output: torch.Tensor) -> None:
        latest[:] = module, output

    def before_norm(module: nn.Module, inputs: tuple) -> None:
        if inputs[0] is latest[1]:
            pairs[module] = latest[0]

    modules = dict(net.named_modules())
    hooks = [m.register_forward_hook(after_convolution) for m in modules.values() if isinstance(m, nn.Conv2d)]
    hooks += [
        m.register_forward_pre_hook(before_norm)
        for m in modules.values()
        if isinstance(m, nn.BatchNorm2d) and m.track_running_stats
    ]
    if any(isinstance(module, nn.BatchNorm2d) for module in modules.values()):
        net(sample)
    for hook in hooks:
        hook.remove()
    for name, norm in modules.items():
        if conv := pairs.get(norm):
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            net.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's norms hold their activation
    return bool(pairs)


def class_token_only(net: Net, sample: Batch) -> bool:
    """Finish a transformer's last block for the first token alone, and return whether it has such a block.

    Args:
        net: The model, which is changed in place.
        sample: Unused. Every rewrite takes one.
    """
    tails = [module for name, module in net.named_modules() if AFTER_ATTENTION.search(name)]
    if tails:
        tails[-1].register_forward_pre_hook(_first_token)
    return bool(tails)


def _first_token(_: nn.Module, inputs: tuple) -> tuple:
    if inputs[0].ndim != 3:
        raise ValueError("this block works on a feature map, not on tokens")
    return tuple(value[:, :1] if isinstance(value, torch.Tensor) else value for value in inputs)


REWRITES = (fold_batch_norm, class_token_only)


class TorchRuntime(Runtime):
    """Eager or compiled torch, on any device."""

    @torch.no_grad()
    def __init__(
        self, backbone: Backbone, config: InferenceConfig, sample: Batch, device: torch.device
    ) -> None:
        """Copy the model to the device, apply the graph rewrites, and cast it.

        Args:
            backbone: The model, which is left unchanged.
            config: The precision, graph rewrites and compilation to use.
            sample: A batch of real inputs, for the rewrites.
            device: Where the model runs.
        """
        self.config, self.device = config, device
        self.batch_scale = torch.get_num_threads() if device.type == "cpu" else GPU_BATCH_SCALE
        self.loader_threads = decoders(device)
        net = backbone.features_net().to(device)
        for rewrite in REWRITES:
            if rewrite.__name__ in config.rewrites:
                rewrite(net, moved(sample, device))
        if not config.autocast:
            net.input_type = getattr(torch, config.precision)
            net.model.to(net.input_type)
        self.net = net.to(memory_format=torch.channels_last)
        dynamic = not backbone.transform.fixed_shape
        self.compiled = torch.compile(self.net, dynamic=dynamic) if config.compile else None
        self.most_rows: int | None = None  # set once the device has run out of memory

    @override
    def stage(self, batch: Batch) -> Batch:
        return pinned(batch, self.device)

    @override
    def start(self, batch: Batch, regular: bool) -> Callable[[], np.ndarray]:
        on_gpu = self.device.type == "cuda"
        values = self._in_parts(batch, regular).to("cpu", non_blocking=on_gpu)
        copied = torch.cuda.current_stream(self.device).record_event() if on_gpu else None

        def result() -> np.ndarray:
            if copied:
                copied.synchronize()
            return values.numpy()

        return result

    def _in_parts(self, batch: Batch, regular: bool) -> torch.Tensor:
        """Run a batch, in ever smaller parts if the device runs out of memory."""
        size = len(next(iter(batch.values())))
        while True:
            step = min(size, self.most_rows or size)
            try:
                parts = (
                    {name: tensor[part] for name, tensor in batch.items()} for part in row_slices(size, step)
                )
                return torch.cat([self._forward(part, regular and step == size) for part in parts])
            except torch.OutOfMemoryError:
                if step == 1:
                    raise EmbedkitError(
                        f"{self.device} ran out of memory on a single row. Free some memory, or use --device cpu."
                    ) from None
                self.most_rows = step // 2
                log.info("%s ran out of memory; batches now hold %d rows.", self.device, self.most_rows)

    def _forward(self, batch: Batch, regular: bool) -> torch.Tensor:
        if self.compiled is not None and regular:
            from torch._dynamo.exc import TorchDynamoException
            from torch._inductor import config

            try:
                with config.patch(freezing=True):
                    return self._call(self.compiled, batch)
            except TorchDynamoException as error:
                log.info(
                    "Compiling failed, so the model runs uncompiled: %s", str(error).strip().splitlines()[0]
                )
                self.compiled = None
        return self._call(self.net, batch)

    @torch.no_grad()
    def _call(self, net: Any, batch: Batch) -> torch.Tensor:
        with ExitStack() as stack:
            if self.config.autocast:
                stack.enter_context(torch.autocast(self.device.type, getattr(torch, self.config.precision)))
            elif self.config.precision == "float32" and self.device.type == "cuda":
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            return net(moved(batch, self.device))
