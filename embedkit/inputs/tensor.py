"""A torch `Dataset` as the inputs of an extraction. An input is an item's index, as text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Semaphore
from typing import Any, ClassVar

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, default_collate
from typing_extensions import override

from embedkit.core.threads import prefetch
from embedkit.digests import DIGEST
from embedkit.errors import EmbedkitError, require_positive
from embedkit.inputs.base import Batch, Faults, InputKind, Transform
from embedkit.progress import progress

POSITIONAL = "*"  # the name in a batch of an input that is one tensor
LABEL_KEYS = {"label": "label", "labels": "label", "attribute": "attribute"}
AUGMENTATION_HINT = "Use the transform that you evaluate with, without random augmentation."


@dataclass(frozen=True, eq=False)
class Item:
    """One item of a `Dataset`.

    Attributes:
        inputs: Its tensors on the CPU, by the name of the model's argument.
        labels: Its "label" and "attribute", where it has them.
    """

    inputs: Batch
    labels: dict[str, Any]

    def digest(self) -> bytes:
        """Return a 16-byte digest of the names, types, shapes and values of the inputs."""
        digest = xxhash.xxh3_128()
        for name, tensor in sorted(self.inputs.items()):
            digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
            digest.update(
                tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).numpy().data
            )
        return digest.digest()


class Items(InputKind):
    """An input is an item's index in a `Dataset`, as text. No manifest file holds these.

    Attributes:
        name: The word for one input. This kind is not in `KINDS`.
    """

    name = "item"


class TensorTransform(Transform):
    """Reads the items of a `Dataset`, which does its own preprocessing.

    Attributes:
        kind: Items of a `Dataset`.
    """

    kind: ClassVar = Items()

    def __init__(self, dataset: Any, threads: int) -> None:
        """Read every item once, to fill `digests`, and `marks` with each item's label and attribute.

        Args:
            dataset: A map-style `Dataset` of inputs, (input, label) or (input, label, attribute).
            threads: How many threads may read it at once.

        Raises:
            EmbedkitError: If it is empty, has no indices, gives random items, or an item cannot be read.
        """
        require_positive("threads", threads)
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, a) for a in ("__len__", "__getitem__")
        ):
            raise EmbedkitError(
                f"A module needs a Dataset with a length and indices, not a {type(dataset).__name__}. "
                "For a DataLoader, give its `.dataset`."
            )
        if not len(dataset):
            raise EmbedkitError("The dataset is empty. Add the examples.")
        self.dataset, self._readers = dataset, Semaphore(threads)
        if self._item(0).digest() != self._item(0).digest():
            raise EmbedkitError(f"dataset[0] differs each time it is read. {AUGMENTATION_HINT}")
        digests, self.marks = [], []
        with progress("Reading", len(dataset), "items") as advance:
            for item in prefetch(self._item, range(len(dataset)), threads):
                digests.append(item.digest())
                self.marks.append(item.labels)
                advance(1)
        self.digests = np.array(digests, DIGEST)

    @override
    def describe(self) -> dict[str, Any]:
        return {}  # the digests cover the transform

    @override
    def load(self, values: Sequence[str], quick: bool = False) -> tuple[list[int], Faults]:
        return list(map(int, values)), {}

    @override
    def collate(self, loaded: Sequence[int]) -> Batch:
        items = [self._item(index) for index in loaded]
        for index, item in zip(loaded, items, strict=True):
            if np.array(item.digest(), DIGEST) != self.digests[index]:
                raise EmbedkitError(
                    f"dataset[{index}] has changed since it was first read. {AUGMENTATION_HINT}"
                )
            if _shapes(item) != _shapes(items[0]):
                raise EmbedkitError(
                    f"dataset[{index}] has the shape {_shapes(item)}, and dataset[{loaded[0]}] has "
                    f"{_shapes(items[0])}. Resize or pad the items to one shape."
                )
        return default_collate([item.inputs for item in items])

    def _item(self, index: int) -> Item:
        try:
            with self._readers:
                return _parsed(self.dataset[index])
        except Exception as error:
            raise EmbedkitError(
                f"dataset[{index}] cannot be used: {type(error).__name__}: {error}"
            ) from error


def _shapes(item: Item) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for _, tensor in sorted(item.inputs.items())]


def _parsed(item: Any) -> Item:
    given, *rest = item if isinstance(item, tuple | list) else [item]
    if len(rest) > 2:
        raise ValueError("an item is an input, (input, label) or (input, label, attribute).")
    inputs = dict(given) if isinstance(given, Mapping) else {POSITIONAL: given}
    labels = {role: inputs.pop(key) for key, role in LABEL_KEYS.items() if key in inputs}
    labels |= dict(zip(("label", "attribute"), rest, strict=False))
    return Item(
        {name: _tensor(value) for name, value in inputs.items()}, {k: _plain(v) for k, v in labels.items()}
    )


def _tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor | np.ndarray | list | int | float):
        raise TypeError(
            f"its input is a {type(value).__name__}. Give the dataset a transform that makes tensors."
        )
    # A copy, since a dataset may fill one buffer again and again.
    return (
        value.detach().to("cpu", copy=True)
        if isinstance(value, torch.Tensor)
        else torch.tensor(np.array(value))
    )


def _plain(value: Any) -> Any:
    if np.prod(np.shape(value)) != 1:
        raise ValueError(
            f"a label or attribute is one value, not an array of the shape {tuple(np.shape(value))}."
        )
    return value.item() if hasattr(value, "item") else value
