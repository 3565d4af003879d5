"""Any `torch.nn.Module` as a backbone. Its features are found with forward hooks on a copy of it."""

# ruff: noqa: D102
# `Tapped.forward` takes no docstring or decorator, since its source is fingerprinted.

import copy
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from embedkit.digests import arrays_digest
from embedkit.errors import EmbedkitError, require_choice
from embedkit.inputs.base import Batch
from embedkit.inputs.tensor import POSITIONAL, TensorTransform
from embedkit.models.backbone import Backbone, Net, light_copy
from embedkit.models.devices import moved
from embedkit.progress import log

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
NAME_A_LAYER = (
    'Name the submodule whose output is the features with layer="NAME", or take the output with layer="".'
)


class Tapped(nn.Module):
    """Runs a module, and returns the input or output of one submodule after passing it through `last`.

    `last` is the identity or a copy of the module's head. The name of this class and the source of `forward` are
    part of a module's fingerprint, so changing either makes `extract` compute its features again.
    """

    def __init__(self, inner: nn.Module, layer: str, takes_input: bool) -> None:
        """Wrap a module.

        Args:
            inner: The user's module.
            layer: The name of the submodule. "" is the module itself.
            takes_input: Take that submodule's input instead of its output.
        """
        super().__init__()
        self.inner, self.layer, self.takes_input = inner, layer, takes_input
        self.last: nn.Module = nn.Identity()

    def forward(self, batch: Batch) -> torch.Tensor:
        seen: list[torch.Tensor] = []

        def keep(_: nn.Module, inputs: tuple, output: Any) -> None:
            # A copy, since an activation may go on to work in place.
            seen.append(_first_tensor(inputs if self.takes_input else output).clone())

        with self.inner.get_submodule(self.layer).register_forward_hook(keep):
            _call(self.inner, batch)
        if not seen:
            raise EmbedkitError(f"The module never calls its layer {self.layer!r}. {NAME_A_LAYER}")
        rows, features = len(next(iter(batch.values()))), seen[-1]
        if features.numel() != rows * max(features.shape[features.ndim > 1 :]):
            raise EmbedkitError(
                f"The layer {self.layer!r} gives the shape {tuple(features.shape)} for {rows} items, not one "
                "vector for each. Name a layer that comes after the pooling."
            )
        return self.last(features.reshape(rows, -1))


class _KeepsLayout(Net):
    """For a module that cannot work channels-last, such as one that calls `view` after a convolution."""

    def to(self, *arguments: Any, **options: Any) -> "_KeepsLayout":
        return self if "memory_format" in options else super().to(*arguments, **options)


@dataclass(frozen=True, eq=False)
class ModuleBackbone(Backbone):
    """A user's module as a backbone.

    Attributes:
        channels_last: Whether the module works in the channels-last memory format.
    """

    channels_last: bool = True

    @override
    def features_net(self) -> Net:
        net = super().features_net()
        return net if self.channels_last else _KeepsLayout(net.model, self.forward, self.transform).eval()


@torch.no_grad()
def module_backbone(
    module: Any, transform: TensorTransform, layer: str | None, classes: Sequence[str], device: torch.device
) -> Backbone:
    """Make a backbone from a copy of a module, and find its features and its head.

    Args:
        module: The user's module, which is left unchanged.
        transform: Reads the items of the user's dataset.
        layer: The submodule whose output is the features. None for the last linear layer's input, or else the output.
        classes: The data's classes. If all are whole numbers, they are taken as indices of the outputs.
        device: Where the module is tried on two items.

    Raises:
        EmbedkitError: If the module cannot be copied or run, is not deterministic, or its features cannot be found.
    """
    inner = _own_copy(module).to(device)
    pair = moved(transform.collate([0, min(1, len(transform.marks) - 1)]), device)
    try:
        model, head = _tap(inner, layer, pair, len(classes))
        together, alone = model(pair), model({name: tensor[:1] for name, tensor in pair.items()})
    except EmbedkitError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise EmbedkitError(f"The module cannot run on a batch of these items: {error}") from error
    if not _close(alone[0], together[0]):
        raise EmbedkitError(
            "Even in eval mode, the module's output for an item is random, not finite, or depends on the other items "
            "of the batch. Look for dropout or batch statistics that ignore `training`."
        )
    channels_last = _works_channels_last(model, pair, together)
    model.last = copy.deepcopy(head) if head else model.last
    places = tuple(map(str, range(head.out_features))) if head else ()
    return ModuleBackbone(
        name=f"the module {type(inner).__name__}",
        library="torch",
        model=model.cpu(),
        forward=Tapped.__call__,
        last_layers=("last",) if head else (),
        transform=transform,
        # No description covers all that Python code may depend on, so what it does to an item counts as well.
        architecture=[_description(model), arrays_digest({"first": alone.float().cpu().numpy()})],
        class_names=places if places and set(classes) <= set(places) else None,
        channels_last=channels_last,
    )


def _own_copy(module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise EmbedkitError(
            f"A backbone is a name, a folder or a torch.nn.Module, not a {type(module).__name__}."
        )
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise EmbedkitError(
            "The layers of a TorchScript module do not support forward hooks. Give the Python module."
        )
    try:
        return copy.deepcopy(module).float().eval().requires_grad_(False)
    except (TypeError, RuntimeError) as error:
        raise EmbedkitError(
            f"embedkit works on a copy of the module, and this one cannot be copied ({error}). "
            "Give the plain network inside it."
        ) from error


def _call(module: nn.Module, batch: Batch) -> Any:
    """Call the module with float inputs cast to its own type, which the runtime may have changed."""
    kind = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    inputs = {name: t.to(kind if t.is_floating_point() else t.dtype, copy=True) for name, t in batch.items()}
    return module(inputs[POSITIONAL]) if POSITIONAL in inputs else module(**inputs)


def _first_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    if isinstance(output, tuple | list) and output:
        return _first_tensor(output[0])
    if not isinstance(output, torch.Tensor):
        raise EmbedkitError(
            f"Expected a tensor from the module, not a {type(output).__name__}. {NAME_A_LAYER}"
        )
    return output


def _tap(inner: nn.Module, layer: str | None, batch: Batch, classes: int) -> tuple[Tapped, nn.Linear | None]:
    """The module tapped at its features, and the linear layer that turns them into its logits, if there is one."""
    if layer is not None:
        require_choice("layer", layer, dict(inner.named_modules()))
    output, name, given = _trace(inner, batch)
    last = inner.get_submodule(name) if name is not None else None
    if isinstance(last, nn.Linear) and given.shape == output.shape == (len(output), last.out_features):
        before = Tapped(inner, str(name), takes_input=True)
        # Logits may have gone through a softmax or its log; after any other step, the layer is not a head.
        probabilities = given.softmax(dim=1)
        head = last if _close(output.softmax(dim=1), probabilities) or _close(output, probabilities) else None
        if layer is None:
            log.info("The features are the input of the layer %r.", name)
            return before, head
        chosen = Tapped(inner, layer, takes_input=False)
        return chosen, head if _close(chosen(batch), before(batch)) else None
    if layer is None and not ((last is None or isinstance(last, NORMS)) and output[0].numel() > classes):
        raise EmbedkitError(
            f"The module's output, of the shape {tuple(output.shape[1:])}, may be logits and not features; its last "
            f"layer with weights is {name!r}. {NAME_A_LAYER}"
        )
    return Tapped(inner, layer or "", takes_input=False), None


def _trace(inner: nn.Module, batch: Batch) -> tuple[torch.Tensor, str | None, torch.Tensor]:
    """The module's output, the name of the last layer with weights that ran, and that layer's output."""
    latest: list[Any] = [None, torch.empty(0)]
    names = {
        part: name
        for name, part in inner.named_modules()
        if isinstance(part, nn.Linear) or (list(part.parameters()) and not list(part.children()))
    }

    def keep(part: nn.Module, _: tuple, output: Any) -> None:
        latest[:] = names[part], output.clone() if isinstance(part, nn.Linear) else torch.empty(0)

    with ExitStack() as hooks:
        for part in names:
            hooks.enter_context(part.register_forward_hook(keep))
        return _first_tensor(_call(inner, batch)), latest[0], latest[1]


def _close(values: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-3 if values.device.type == "cpu" else 1e-2
    return values.shape == expected.shape and bool((values - expected).norm() <= tolerance * expected.norm())


def _works_channels_last(model: Tapped, batch: Batch, expected: torch.Tensor) -> bool:
    try:
        return _close(light_copy(model).to(memory_format=torch.channels_last)(batch), expected)
    except RuntimeError:
        return False


def _description(model: nn.Module) -> list[Any]:
    """Each part's code and plain settings."""
    code = []
    for kind in dict.fromkeys(type(part) for part in model.modules()):
        with suppress(OSError, TypeError):  # a class typed at a prompt has no source
            code.append(inspect.getsource(kind.forward))
    settings = [
        {key: value for key, value in vars(part).items() if isinstance(value, int | float | str)}
        for part in model.modules()
    ]
    return [repr(model), code, settings]
