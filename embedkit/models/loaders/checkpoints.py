"""Users' weight files: safetensors, state dicts and Lightning checkpoints. None of them can run code."""

import pickle
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from embedkit.errors import EmbedkitError, some
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.trainer import stored_weights

CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")
# Counters and constants that only some versions of a library save, and auxiliary heads.
INCIDENTAL = re.compile(r"(num_batches_tracked|position_ids)$|^(aux[12]|AuxLogits)\.")

State = dict[str, torch.Tensor]


class _Inert:
    """Stands in for every class and function that a checkpoint names, such as its hyperparameters' types."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _read_state(path: Path) -> State:
    """The tensors in a file, without the containers around them or the prefix that torch.compile adds."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        EOFError,
        KeyError,
        IndexError,
        TypeError,
        OSError,
    ):
        content = None
    while isinstance(content, dict) and (
        inner := [content[k] for k in CONTAINERS if isinstance(content.get(k), dict)]
    ):
        content = inner[0]
    state = (
        {str(k): v for k, v in content.items() if isinstance(v, torch.Tensor)}
        if isinstance(content, dict)
        else {}
    )
    if not state:
        raise EmbedkitError(
            f"{path} is damaged, or holds no weights that can be read without running code. "
            "Save it with torch.save(model.state_dict(), FILE), or as safetensors."
        )
    return {key.replace("_orig_mod.", ""): tensor for key, tensor in state.items()}


def load_checkpoint(backbone: Backbone, path: Path, prefix: str | None = None) -> Backbone:
    """Load a file's weights into a model. Every weight must match, and only the last layer may be absent.

    Args:
        backbone: The model, which is changed in place. Its last layer takes the file's number of outputs.
        path: Safetensors, a state dict or a Lightning checkpoint.
        prefix: What precedes the model's keys in the file. None to detect it.

    Returns:
        The backbone, with the file among its sources and `trained_head` updated.

    Raises:
        EmbedkitError: If the file cannot be read safely, does not fit, or holds several models and no prefix is given.
    """
    stored = stored_weights(backbone, path, _read_state)
    chosen = _prefix(path, stored, backbone.model.state_dict()) if prefix is None else prefix
    state = {key.removeprefix(chosen): tensor for key, tensor in stored.items() if key.startswith(chosen)}
    # Small tensors beside the model are a loss's or a metric's; a matrix is a layer that would be left out.
    beside = [
        key
        for key, tensor in stored.items()
        if prefix is None and not key.startswith(chosen) and tensor.ndim > 1
    ]
    last = tuple(f"{name}." for name in backbone.last_layers)
    has_head = any(key.startswith(last) for key in state)
    if backbone.linear and (weight := state.get(f"{last[0]}weight")) is not None:
        backbone.set_outputs(len(weight))
    expected = backbone.model.state_dict()
    present = {expected[key].data_ptr() for key in state if key in expected}  # tied weights are saved once
    faults = {
        "missing": [
            k
            for k, t in expected.items()
            if t.data_ptr() not in present and (has_head or not k.startswith(last))
        ],
        "not in the model": [key for key in state if key not in expected] + beside,
        "of another shape": [
            key for key in state if key in expected and state[key].shape != expected[key].shape
        ],
    }
    faults = {kind: [key for key in keys if not INCIDENTAL.search(key)] for kind, keys in faults.items()}
    if any(faults.values()):
        listed = "; ".join(f"{kind}: {some(keys)}" for kind, keys in faults.items() if keys)
        raise EmbedkitError(
            f"{path} does not fit {backbone.name}. Keys {listed}. Name the architecture that it was trained with."
        )
    backbone.model.load_state_dict(state, strict=False)
    return replace(
        backbone, trained_head=has_head and not backbone.pooling, sources=(*backbone.sources, path)
    )


def _prefix(path: Path, stored: State, expected: State) -> str:
    """What a wrapper such as DataParallel or a LightningModule put before the keys."""
    matches: Counter[str] = Counter()
    for key in stored:
        cuts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        matches.update(key[:cut] for cut in cuts if key[cut:] in expected)
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    if len(best) > 1 and 2 * max(matches.values()) > len(expected):
        raise EmbedkitError(
            f"{path} holds several models, under {some(map(repr, best))}. Choose with --checkpoint-prefix."
        )
    return best[0] if best else ""
