"""Choosing the fastest way to run a backbone that still gives its float32 features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode

from embedkit.config import Compute
from embedkit.core.sampling import evenly
from embedkit.core.threads import row_slices
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Batch
from embedkit.models.backbone import Backbone, light_copy, running
from embedkit.models.devices import native_precisions
from embedkit.models.runtimes import RUNTIMES
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.models.runtimes.torch import REWRITES
from embedkit.progress import log

# Features often share a large mean, which hides their errors from a plain cosine. So a centred one is checked too.
LEAST_COSINE, LEAST_CENTRED_COSINE = 0.999, 0.995
SAMPLE_ROWS, FEWEST_SAMPLE_ROWS = 16, 3
REWRITE_TOLERANCE, HEAD_TOLERANCE = 2e-5, 1e-3
# In bfloat16, compiling pays from about 5,000 ResNet-50 pictures. Eager float32 is already near the CPU's peak.
COMPILE_FROM_FLOP = 4e13


def sample_of(backbone: Backbone, inputs: Sequence[Any], count: int, quick: bool = False) -> list[Any]:
    """Load evenly spaced inputs. Unreadable ones are left out, and a placeholder is returned if all are.

    Args:
        backbone: The model whose transform loads them.
        inputs: Raw inputs.
        count: The most to load.
        quick: Let large inputs be decoded approximately.
    """
    spread = [inputs[at] for at in evenly(len(inputs), count).tolist()]
    return backbone.transform.load(spread, quick)[0] or [backbone.transform.placeholder()]


def choose_config(
    backbone: Backbone, inputs: Sequence[Any], compute: Compute, device: torch.device
) -> InferenceConfig:
    """The fastest inference config whose features agree with those of float32 on a sample.

    Args:
        backbone: The model.
        inputs: The job's inputs. Their number decides whether compiling pays.
        compute: The precision and compilation that the user asked for.
        device: Where the model runs.

    Raises:
        EmbedkitError: If the model cannot run on the inputs, or its head does not give its logits.
    """
    collate, exact = backbone.transform.collate, sample_of(backbone, inputs, SAMPLE_ROWS)
    safe = InferenceConfig(
        rewrites=_valid_rewrites(backbone, collate(exact[:2])), compile=bool(compute.compile)
    )
    if compute.precision == "float32" or len(exact) < FEWEST_SAMPLE_ROWS:
        return safe
    quick = sample_of(backbone, inputs, SAMPLE_ROWS, quick=True)
    can_decode_quickly = not all(map(np.array_equal, quick, exact))
    precisions = native_precisions(device) if compute.precision == "auto" else (compute.precision,)
    if not precisions and not can_decode_quickly:
        return safe

    def features(config: InferenceConfig) -> torch.Tensor:
        runtime = RUNTIMES[config.runtime](
            backbone, replace(config, compile=False), collate(exact[:1]), device
        )
        rows = quick if config.quick_decoding else exact
        parts = [runtime.start(collate(rows[part]), False)() for part in row_slices(len(rows), 4)]
        return torch.from_numpy(np.concatenate(parts))

    reference, chosen = features(safe), safe
    for candidate in _candidates(safe, precisions, can_decode_quickly):
        found, mean = features(candidate), reference.mean(dim=0)
        cosine = float(cosine_similarity(found - mean, reference - mean).min())
        if cosine >= LEAST_CENTRED_COSINE and cosine_similarity(found, reference).min() >= LEAST_COSINE:
            chosen = replace(candidate, cosine=cosine)
            break
    if precisions and chosen.precision == "float32":
        log.info(
            "%s differs too much from float32 for %s, so float32 is used.",
            " or ".join(precisions),
            backbone.name,
        )
    if compute.compile is None and device.type == "cpu" and chosen.precision != "float32":
        return replace(chosen, compile=_worth_compiling(backbone, exact[0], len(inputs)))
    return chosen


def _candidates(safe: InferenceConfig, precisions: Sequence[str], quick: bool) -> Iterator[InferenceConfig]:
    """The approximate configs, the fastest first."""
    for quick_decoding in (True, False) if quick else (False,):
        for autocast, precision, runtime in product((False, True), precisions, RUNTIMES):
            yield replace(
                safe, precision=precision, autocast=autocast, quick_decoding=quick_decoding, runtime=runtime
            )
        if quick_decoding:
            yield replace(safe, quick_decoding=True)


def _near(values: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return values.shape == expected.shape and bool((values - expected).norm() <= tolerance * expected.norm())


@torch.no_grad()
def _valid_rewrites(backbone: Backbone, pair: Batch) -> tuple[str, ...]:
    """The graph rewrites that change nothing but rounding. This runs on the CPU, where float32 is never TF32."""
    plain = backbone.features_net().cpu()
    with running(backbone):
        expected = plain(pair)
    _require_head_gives_logits(backbone, pair, expected)

    def holds(rewrite: Any) -> bool:
        net = light_copy(plain)
        try:
            return rewrite(net, pair) and _near(net(pair), expected, REWRITE_TOLERANCE)
        except (RuntimeError, IndexError, ValueError):  # the model needs what the rewrite left out
            return False

    return tuple(rewrite.__name__ for rewrite in filter(holds, REWRITES))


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
    if not backbone.transform.fixed_shape or rows < 1000:
        return False
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        backbone.features_net().cpu()(backbone.transform.collate([example]))
    return counter.get_total_flops() * rows >= COMPILE_FROM_FLOP
