"""The part of a library's model that a user's own head sits on, and the ways in which it can be pooled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from embedkit.inputs.base import Batch
from embedkit.models.backbone import Backbone, Forward, NoSuchPooling, library_of, light_copy
from embedkit.models.loaders.outputs import pool_output

Pooling = Callable[[Any, Any, Batch], torch.Tensor]  # from the model, its hidden states and the batch


@dataclass(frozen=True, eq=False)
class Trunk:
    """A model without its head.

    Attributes:
        model: It shares its weights with the library's classifier where it can.
        run: Gives its hidden states for a batch.
        poolings: The ways to turn those into features, the most usual first. None is the library's own.
    """

    model: nn.Module
    run: Callable[[Any, Batch], Any]
    poolings: Mapping[str | None, Pooling]

    def forward(self, pooling: str | None) -> Forward:
        """Return the function that gives the features of a batch.

        Args:
            pooling: A key of `poolings`.
        """
        return partial(_features, self.run, self.poolings[pooling])

    def pooled(self, model: nn.Module, batch: Batch, names: Sequence[str | None]) -> dict[str | None, Any]:
        """Return the features under each of several poolings that the model has, from one pass.

        Args:
            model: The trunk's model, or a copy of it on the batch's device.
            batch: Its inputs.
            names: Keys of `poolings`.
        """
        hidden, found = self.run(model, batch), {}
        for name in names:
            with suppress(NoSuchPooling):
                found[name] = self.poolings[name](model, hidden, batch)
        return found


class Classifier(nn.Module):
    """A trunk with a user's own head."""

    def __init__(self, trunk: nn.Module, head: nn.Sequential) -> None:
        """Join the two.

        Args:
            trunk: The model of a `Trunk`.
            head: Takes its features.
        """
        super().__init__()
        self.trunk, self.head = trunk, head


def classify(features: Forward, model: Classifier, batch: Batch) -> torch.Tensor:
    """Return the output of a `Classifier`.

    Args:
        features: Calls the trunk.
        model: The classifier.
        batch: The trunk's inputs.
    """
    return model.head(features(model.trunk, batch).flatten(1).to(next(model.trunk.parameters()).dtype))


def base_prefix(model: Any) -> str:
    """Return what precedes the keys of a transformers classifier's base model. Empty for any other model.

    Args:
        model: A library's model.
    """
    return f"{model.base_model_prefix}." if getattr(model, "base_model", model) is not model else ""


def replaceable_layers(backbone: Backbone) -> list[str]:
    """Return the names of the modules that a user replaces along with the last layer, that layer included.

    These are the members of a `Sequential` classifier, as torchvision has them, from its first linear layer on.

    Args:
        backbone: A library's classifier.
    """
    parent = backbone.last_layers[0].rpartition(".")[0] if backbone.linear else ""
    if not parent or type(holder := backbone.model.get_submodule(parent)) is not nn.Sequential:
        return list(backbone.last_layers)
    children = list(holder.named_children())
    first = next(at for at, (_, child) in enumerate(children) if isinstance(child, nn.Linear))
    return [f"{parent}.{name}" for name, _ in children[first:]]


def trunk_of(backbone: Backbone, removed: Collection[str]) -> Trunk:
    """Return the trunk within a library's classifier.

    Args:
        backbone: The classifier, which is left unchanged.
        removed: The names of the modules that make up its head, if it has no base model.
    """
    model: Any = backbone.model
    library = library_of(backbone)
    if base_prefix(model):
        run = partial(_base_output, library.call_arguments(model.base_model, backbone.transform))
        names = ("pooler", "cls", "mean", "max", "last")
        return Trunk(model.base_model, run, {name: partial(pool_output, name) for name in names})
    model = light_copy(model)
    for name in removed:
        model.set_submodule(name, nn.Identity())
    if hasattr(library, "as_trunk"):
        return library.as_trunk(model)
    return Trunk(model, backbone.forward, {None: _unchanged})


def whole_base_model(trunk: Trunk, has_pooler: bool) -> Trunk:
    """Return a transformers trunk as `AutoModel` builds it, since a classifier may leave out the pooler.

    Args:
        trunk: The base model of a classifier. Its weights are not carried over.
        has_pooler: Whether the user's file holds the weights of a pooler.
    """
    inner: Any = trunk.model
    model = type(inner)(inner.config).float().eval()
    if not has_pooler and (pooler := getattr(model, "pooler", None)) and list(pooler.parameters()):
        model.pooler = None
    return replace(trunk, model=model)


def _features(run: Callable[[Any, Batch], Any], pooling: Pooling, model: Any, batch: Batch) -> torch.Tensor:
    return pooling(model, run(model, batch), batch)


def _unchanged(_: Any, hidden: torch.Tensor, __: Batch) -> torch.Tensor:
    return hidden


def _base_output(extras: Mapping[str, bool], model: Any, batch: Batch) -> Any:
    return model(**batch, **extras)
