"""transformers names many weights differently in memory than in its files. Its own loader translates them here."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from embedkit.models.loaders.distilled import joined_heads
from embedkit.models.loaders.pretrained import State, read_model


def renamed(model: Any, state: State) -> State:
    """The tensors under the model's own names. Prefixes, and tensors that it has no place for, are kept.

    Args:
        model: A model of transformers, which is left unchanged.
        state: A checkpoint. It may hold the model or only its trunk, several times and under any prefix.
    """
    if state.keys() <= model.state_dict().keys():
        return state
    trunk = model.base_model
    base = "" if trunk is model else f"{model.base_model_prefix}."
    for root in _roots(state, set(trunk.state_dict())):
        whole = f".{root}".endswith(f".{base}")
        prefix = root.removesuffix(base) if whole else root
        part = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        outside = {key: value for key, value in state.items() if not key.startswith(prefix)}
        converted = _converted(model if whole else trunk, part)
        state = {prefix + key: value for key, value in converted.items()} | outside
    return state


def current_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """The name in memory for each key. Unlike `renamed`, this also serves for keys that a model does not have.

    Args:
        model: A model of transformers.
        keys: Names as the library's files have them.
    """
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    return {key: rename_source_key(key, rules, [])[0] for key in keys}


def _roots(state: State, own: set[str]) -> list[str]:
    """The prefixes under which most of a trunk's keys are found. Some, such as the embeddings', never change."""
    cuts = ((key, at) for key in state for at in range(len(key)) if not at or key[at - 1] == ".")
    counts = Counter(key[:at] for key, at in cuts if key[at:] in own)
    return [root for root, count in counts.items() if count == max(counts.values())]


def _converted(model: Any, state: State) -> State:
    own = model.state_dict().keys()
    if state.keys() <= own or own <= state.keys():
        return state
    with torch.random.fork_rng(devices=[]):
        loaded, report = read_model(type(model), state, deepcopy(model.config), ignore_mismatched_sizes=True)
    missing, unexpected = report["missing_keys"], report["unexpected_keys"]
    # A head has the file's shape. Any other misfit needs only a name and a shape, for the caller's message.
    misfits = {key: torch.empty(0) for key in [*unexpected, *(key for key, *_ in report["mismatched_keys"])]}
    found = {key: value for key, value in loaded.state_dict().items() if key not in missing} | misfits
    unchanged = {key: value for key, value in state.items() if key in found}
    return joined_heads({key: value for key, value in found.items() if key not in unchanged} | unchanged)
