"""Choosing the fastest way to run a backbone that still gives its float32 features."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode

from embedkit.core.sample import evenly
from embedkit.errors import EmbedkitError
from embedkit.nets.backbone import Backbone, Net, light_copy
from embedkit.nets.devices import moved, native_precisions
from embedkit.nets.inputs import Batch, TextSteps
from embedkit.nets.options import Compute
from embedkit.nets.shortcuts import SHORTCUTS
from embedkit.progress import log
from embedkit.store.pictures import Unreadable

# Features often share a large mean, which hides their errors from a plain cosine. So it is taken again without it.
LEAST_COSINE, LEAST_CENTRED_COSINE = 0.999, 0.995
SAMPLE_ROWS, FEWEST_SAMPLE_ROWS = 16, 3
SHORTCUT_TOLERANCE, HEAD_TOLERANCE = 2e-5, 1e-3
# In bfloat16, compiling pays from about 5,000 ResNet-50 pictures. Float32 is near the processor's limit without.
COMPILE_FROM_FLOP = 4e13


@dataclass(frozen=True)
class Tuning:
    """Plain values, so that one process can choose and others follow."""

    precision: str = "float32"
    autocast: bool = False  # keep float32 weights and sums; slower than casting everything, but more exact
    quick_decoding: bool = False
    shortcuts: tuple[str, ...] = ()
    compile: bool = False
    cosine: float | None = None  # the sample's lowest against float32, centred, where anything is approximate


@torch.no_grad()
def build_net(backbone: Backbone, tuning: Tuning, sample: Batch, device: torch.device) -> Net:
    net = backbone.features_net().to(device)
    for shortcut in SHORTCUTS:
        if shortcut.__name__ in tuning.shortcuts:
            shortcut(net, moved(sample, device))
    if not tuning.autocast:
        net.input_type = getattr(torch, tuning.precision)
        net.model.to(net.input_type)
    return net.to(memory_format=torch.channels_last)


@torch.no_grad()
def run_net(net: Any, tuning: Tuning, batch: Batch, device: torch.device) -> torch.Tensor:
    with ExitStack() as stack:
        if tuning.autocast:
            stack.enter_context(torch.autocast(device.type, getattr(torch, tuning.precision)))
        elif tuning.precision == "float32" and device.type == "cuda":  # where convolutions default to TF32
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        return net(moved(batch, device))


def sample_of(backbone: Backbone, inputs: Sequence[Any], count: int, quick: bool = False) -> list[Any]:
    """Up to `count` prepared inputs from all over the job; fewer where some cannot be read."""
    steps = backbone.steps
    spread = [inputs[at] for at in evenly(len(inputs), count).tolist()]
    if isinstance(steps, TextSteps):
        return steps.encode(spread)
    pictures = []
    for path in spread:
        try:
            pictures.append(steps.read(path, quick))
        except Unreadable:
            continue
    return pictures or [np.full((*steps.crop, 3), 128, np.uint8)]


def tune(backbone: Backbone, inputs: Sequence[Any], compute: Compute, device: torch.device) -> Tuning:
    exact = sample_of(backbone, inputs, SAMPLE_ROWS)
    shortcuts = _sound_shortcuts(backbone, backbone.steps.collate(exact[:2]))
    safe = Tuning(shortcuts=shortcuts, compile=bool(compute.compile))
    if compute.precision == "float32" or len(exact) < FEWEST_SAMPLE_ROWS:
        return safe
    quick = (
        exact
        if isinstance(backbone.steps, TextSteps)
        else sample_of(backbone, inputs, SAMPLE_ROWS, quick=True)
    )
    can_decode_quickly = quick is not exact and not all(map(np.array_equal, quick, exact))
    precisions = native_precisions(device) if compute.precision == "auto" else (compute.precision,)
    if not precisions and not can_decode_quickly:
        return safe

    def features(tuning: Tuning) -> torch.Tensor:
        net = build_net(backbone, tuning, backbone.steps.collate(exact[:1]), device)
        rows = quick if tuning.quick_decoding else exact
        return torch.cat(
            [
                run_net(net, tuning, backbone.steps.collate(rows[at : at + 4]), device)
                for at in range(0, len(rows), 4)
            ]
        )

    reference, chosen = features(safe), safe
    for candidate in _candidates(safe, precisions, can_decode_quickly):
        found, mean = features(candidate), reference.mean(dim=0)
        cosine = float(cosine_similarity(found - mean, reference - mean).min())
        if cosine >= LEAST_CENTRED_COSINE and cosine_similarity(found, reference).min() >= LEAST_COSINE:
            chosen = replace(candidate, cosine=cosine)
            break
    if precisions and chosen.precision == "float32":
        log.info(
            "%s strays too far from float32 for %s, so float32 is used.",
            " or ".join(precisions),
            backbone.name,
        )
    if compute.compile is None and device.type == "cpu" and chosen.precision != "float32":
        return replace(chosen, compile=_worth_compiling(backbone, exact[0], len(inputs)))
    return chosen


def _candidates(safe: Tuning, precisions: Sequence[str], quick: bool) -> Iterator[Tuning]:
    """The approximate ways, the fastest first."""
    for quick_decoding in (True, False) if quick else (False,):
        for autocast in (False, True):
            for precision in precisions:
                yield replace(safe, precision=precision, autocast=autocast, quick_decoding=quick_decoding)
        if quick_decoding:
            yield replace(safe, quick_decoding=True)


def _near(values: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return values.shape == expected.shape and bool((values - expected).norm() <= tolerance * expected.norm())


@torch.no_grad()
def _sound_shortcuts(backbone: Backbone, pair: Batch) -> tuple[str, ...]:
    """Those that change nothing but rounding. This runs on the CPU, where float32 is never TF32."""
    plain = backbone.features_net().cpu()
    try:
        expected = plain(pair)
    except (RuntimeError, AssertionError, IndexError) as error:
        raise EmbedkitError(
            f"{backbone.name} cannot run on these inputs: {error} Check the size or length asked for."
        ) from error
    _require_head_gives_logits(backbone, pair, expected)

    def holds(shortcut: Any) -> bool:
        net = light_copy(plain)
        try:
            return shortcut(net, pair) and _near(net(pair), expected, SHORTCUT_TOLERANCE)
        except (RuntimeError, IndexError, ValueError):  # the model needs what the shortcut left out
            return False

    return tuple(shortcut.__name__ for shortcut in filter(holds, SHORTCUTS))


def _require_head_gives_logits(backbone: Backbone, pair: Batch, features: torch.Tensor) -> None:
    if (head := backbone.head()) is None or not features.isfinite().all():
        return
    logits = light_copy(backbone.logits_net()).eval().cpu()(pair)
    fits = features.shape[1] == head.weight.shape[1]
    if not fits or not _near(torch.from_numpy(head.logits(features.numpy())), logits, HEAD_TOLERANCE):
        raise EmbedkitError(
            f"The logits of {backbone.name} are not its last linear layer's output, so that layer cannot serve as a "
            "head. Add --no-head to take the features alone."
        )


def _worth_compiling(backbone: Backbone, example: Any, rows: int) -> bool:
    if backbone.steps.kind != "picture" or rows < 1000:
        return False
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        backbone.features_net().cpu()(backbone.steps.collate([example]))
    return counter.get_total_flops() * rows >= COMPILE_FROM_FLOP
