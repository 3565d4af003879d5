"""Putting a new head into a model, and running a model that has one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from embedkit.config import Compute
from embedkit.core.head import Head
from embedkit.errors import EmbedkitError
from embedkit.models.backbone import Backbone, library_of
from embedkit.models.devices import find_device
from embedkit.models.embedder import Embedded, Embedder
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.models.runtimes.precision import choose_config

EXACT_ROWS = 128  # a job this small runs in float32, since checking a faster way would take as long
FIRST_RECHECKED_ROWS = 32  # the rows of smallest margin, which are always recomputed in float32
MARGIN_FACTOR = 2.0  # so is a row whose margin is under this many times the largest error seen


def with_head(backbone: Backbone, head: Head) -> Backbone:
    """The model with a new last layer, ready to be saved.

    Args:
        backbone: The model. It is changed in place, and must not be used afterwards.
        head: The weights of that layer.

    Raises:
        EmbedkitError: If the model's library has no classifier that can hold the head.
    """
    library = library_of(backbone)
    ready: Backbone | None = backbone
    if hasattr(library, "as_classifier"):
        ready = library.as_classifier(backbone, head.weight.shape[1], needs_bias(head))
    if ready is None and backbone.pooling:
        raise EmbedkitError(
            f"{backbone.library} has no classifier on the {backbone.pooling!r} pooling of {backbone.name}, so the "
            "model could not be loaded without embedkit. Extract again without --pooling, or from a model that "
            "`embedkit train` has fine-tuned, and probe that cache."
        )
    # A distilled model averages two last layers; the same head in both gives the same logits.
    layers = [ready.model.get_submodule(name) for name in ready.last_layers] if ready else []
    if not ready or not layers or not all(_can_hold(layer, head) for layer in layers):
        raise EmbedkitError(
            f"The last layer of {backbone.name} cannot hold the new head, which is linear with a bias. "
            "Choose another architecture, or apply `Result.head` to the features in your own code."
        )
    for layer in layers:
        _set_weights(layer, head)
    return ready


def needs_bias(head: Head) -> bool:
    """Whether a head's bias changes any probability. One that is the same for several classes does not.

    Args:
        head: One output per class, or a single logit.
    """
    return bool(np.ptp(head.bias) if len(head.bias) > 1 else head.bias[0])


def call_arguments(backbone: Backbone) -> dict[str, bool]:
    """The keyword arguments that the library's model needs besides its inputs.

    Args:
        backbone: The model, with the preprocessing that it will get.
    """
    if backbone.checkpoint and backbone.checkpoint.rebuilt:  # the user's own code calls it
        return {}
    library = library_of(backbone)
    return (
        library.call_arguments(backbone.model, backbone.transform)
        if hasattr(library, "call_arguments")
        else {}
    )


def _can_hold(layer: nn.Module, head: Head) -> bool:
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return False
    fits = layer.weight[0].numel() == layer.weight.shape[1] == head.weight.shape[1]
    return fits and (layer.bias is not None or not needs_bias(head))


def _set_weights(layer: Any, head: Head) -> None:
    layer.weight = nn.Parameter(torch.tensor(head.weight).reshape(len(head.bias), *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.tensor(head.bias))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(head.bias))


def plain_logits(backbone: Backbone, inputs: Sequence[Any]) -> np.ndarray:
    """The whole model's output as rows × classes, in float32 on the CPU and with no graph rewrite.

    Args:
        backbone: A classifier.
        inputs: Raw inputs. The row of an unreadable one is NaN.
    """
    whole = replace(backbone, last_layers=())
    return _gathered(
        Embedder(whole, InferenceConfig(), inputs, torch.device("cpu"), None).embed(inputs), len(inputs)
    )[0]


def fast_logits(
    backbone: Backbone, inputs: Sequence[Any], compute: Compute, advance: Callable[[int], None]
) -> tuple[np.ndarray, dict[int, str]]:
    """Compute logits by extraction's fast path, while keeping the predictions of float32.

    The rows with the smallest margin between their top two logits are computed again in float32, until the next
    margin is well above the largest error seen.

    Args:
        backbone: A classifier.
        inputs: Raw inputs.
        compute: The device, precision and batch size.
        advance: Is called with the number of rows in each finished batch.

    Returns:
        The logits as rows × classes, and by position why each unreadable row is NaN.
    """
    head, device = backbone.head(), find_device(compute.device)
    body = backbone if head else replace(backbone, last_layers=())
    if compute.precision == "auto" and len(inputs) <= EXACT_ROWS:
        compute = compute.part(Compute, precision="float32")

    def logits_by(embedder: Embedder, chosen: Sequence[Any]) -> Iterator[Embedded]:
        for batch in embedder.embed(chosen):
            yield replace(batch, values=head.logits(batch.values)) if head and len(batch.rows) else batch

    config = choose_config(body, inputs, compute, device)
    fast = Embedder(body, config, inputs, device, compute.batch_size)
    logits, unreadable = _gathered(logits_by(fast, inputs), len(inputs), advance)
    if config.cosine is None or not logits.size:
        return logits, unreadable
    exact = Embedder(body, InferenceConfig(rewrites=config.rewrites), inputs, device, compute.batch_size)
    margins = np.nan_to_num(np.diff(np.sort(logits, axis=1)[:, -2:])[:, 0])  # NaN counts as no margin
    waiting, error = np.setdiff1d(np.arange(len(inputs)), list(unreadable)).astype(int), 0.0
    waiting, count = waiting[np.argsort(margins[waiting], kind="stable")], FIRST_RECHECKED_ROWS
    while len(rows := waiting[:count]):
        again = _gathered(logits_by(exact, [inputs[row] for row in rows]), len(rows))[0]
        error = max(error, float(np.nan_to_num(np.ptp(again - logits[rows], axis=1), posinf=0).max()))
        logits[rows], waiting = again, waiting[count:]
        count = int(np.searchsorted(margins[waiting], MARGIN_FACTOR * error))
    return logits, unreadable


def _gathered(
    batches: Iterable[Embedded], size: int, advance: Callable[[int], None] = lambda _: None
) -> tuple[np.ndarray, dict[int, str]]:
    """Outputs in the rows' order, and why some are NaN."""
    logits = np.empty((size, 0), np.float32)
    unreadable: dict[int, str] = {}
    for batch in batches:
        if len(batch.rows):
            if not logits.size:
                logits = np.full((size, batch.values.shape[1]), np.nan, np.float32)
            logits[batch.rows] = batch.values
        unreadable |= batch.unreadable
        advance(len(batch.rows) + len(batch.unreadable))
    return logits, unreadable
