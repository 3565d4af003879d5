"""Distilled DeiT, whose logits are the mean of two heads on two tokens. That is one head on both tokens joined."""

from typing import Any

import torch
from torch import nn

from embedkit.inputs.base import Batch
from embedkit.models.loaders.pretrained import State

HEADS = ("cls_classifier", "distillation_classifier")


def is_distilled(model: Any) -> bool:
    """Whether a model has these two heads.

    Args:
        model: A transformers classifier.
    """
    return all(hasattr(model, name) for name in HEADS)


def join_heads(model: Any) -> None:
    """Replace both heads by one layer named `classifier`.

    Args:
        model: A distilled model, which is changed in place.
    """
    state = joined_heads(model.state_dict())
    for name in HEADS:
        model.set_submodule(name, nn.Identity())
    classes, width = state["classifier.weight"].shape
    model.classifier = nn.Linear(width, classes)
    model.load_state_dict(state)


def distilled_logits(arguments: dict[str, bool], model: Any, batch: Batch) -> torch.Tensor:
    """The output of a model whose heads were joined.

    Args:
        arguments: What the model needs besides its inputs.
        model: The model.
        batch: Its inputs.
    """
    tokens = model(**batch, **arguments)
    return model.classifier(torch.cat([tokens.cls_logits, tokens.distillation_logits], dim=1))


def joined_heads(state: State) -> State:
    """The weights with both heads as one. Any other model's are returned as they are.

    Args:
        state: A model's weights, as the library names them.
    """
    if not all(f"{name}.{part}" in state for name in HEADS for part in ("weight", "bias")):
        return state
    state = dict(state)
    weights, biases = ([state.pop(f"{name}.{part}") for name in HEADS] for part in ("weight", "bias"))
    return state | {
        "classifier.weight": torch.cat(weights, dim=1) / 2,
        "classifier.bias": torch.stack(biases).mean(dim=0),
    }


def split_heads(state: State) -> State:
    """The weights with two heads again, as the library names them.

    Args:
        state: The weights of a model whose heads were joined.
    """
    state = dict(state)
    weight, bias = state.pop("classifier.weight"), state.pop("classifier.bias")
    for name, half in zip(HEADS, weight.chunk(2, dim=1), strict=True):
        state |= {f"{name}.weight": (2 * half).contiguous(), f"{name}.bias": bias.clone()}
    return state
