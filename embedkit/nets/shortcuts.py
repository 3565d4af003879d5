"""Rewrites that make a features net cheaper. Each may be wrong for some model, so the caller checks it."""

import re

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from embedkit.nets.backbone import Net
from embedkit.nets.inputs import Batch

# The part of a transformer block after which tokens no longer see each other.
AFTER_ATTENTION = re.compile(r"(\.attention\.output|\.mlp|\.ffn)$")


def fold_batch_norm(net: Net, sample: Batch) -> bool:
    """Fold each BatchNorm into the convolution that feeds it. Returns whether there was any."""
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
    """Finish a transformer's last block for the first token alone. Returns whether it has such a block."""
    tails = [module for name, module in net.named_modules() if AFTER_ATTENTION.search(name)]
    if tails:
        tails[-1].register_forward_pre_hook(_first_token)
    return bool(tails)


def _first_token(_: nn.Module, inputs: tuple) -> tuple:
    if inputs[0].ndim != 3:
        raise ValueError("this block works on a map, not on tokens")
    return tuple(value[:, :1] if isinstance(value, torch.Tensor) else value for value in inputs)


SHORTCUTS = (fold_batch_norm, class_token_only)
