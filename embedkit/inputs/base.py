"""What every kind of input provides. Importing this package loads no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from embedkit.core.threads import prefetch
from embedkit.digests import value_digests

Batch = dict[str, Any]  # torch tensors, by the name of the model's argument
Faults = dict[int, str]  # why some inputs cannot be used, by position


class Unreadable(Exception):
    """Why an input cannot be used."""


@dataclass(frozen=True)
class Example:
    """An input as a page shows it."""

    id: str
    path: str | None = None
    texts: tuple[str, ...] = ()


class InputKind:
    """How inputs appear in a manifest, apart from any model. The defaults suit inputs that lie in the table."""

    name: ClassVar[str]
    columns: ClassVar[tuple[str, ...]] = ()  # of a manifest; the first is required
    options: ClassVar[tuple[str, ...]] = ()  # the fields of `ModelOptions` that only this kind takes
    training: ClassVar[Mapping[str, Any]] = {}  # its defaults for `Training`
    hub_task: ClassVar[str] = ""  # Hugging Face's name for classifying it
    folder_weight: ClassVar[float] = 1.0  # in class folders, the kind with the most files, so weighted, wins

    def parse(
        self, cells: Sequence[list[str]], root: Path, where: Callable[[int], str]
    ) -> tuple[Sequence[Any], list[str] | None]:
        """The inputs in those of `columns` that a table has, and ids for them if they bring their own."""
        return list(zip(*cells, strict=True)), None

    def owns_file(self, path: Path) -> bool:
        """Whether a file in a class folder is an input of this kind."""
        return False

    def cell_for_file(self, root: Path, name: str, encoding: str) -> str:
        """What stands for such a file in the first of `columns`."""
        return name

    def digests(self, inputs: Sequence[Any]) -> tuple[np.ndarray, Faults]:
        """A digest of each input's content, and why some could not be read."""
        return value_digests(inputs), {}

    def table_digests(self, inputs: Sequence[Any], ids: Sequence[str]) -> np.ndarray:
        """A digest of each input that needs nothing but the table."""
        return value_digests(inputs)

    def missing(self, inputs: Sequence[Any]) -> Faults:
        """The inputs that do not exist, found without reading them."""
        return {}

    def undecodable(self, inputs: Sequence[Any]) -> Faults:
        """The inputs that a model could not be given, found by decoding them."""
        return {}

    def is_blank(self, value: Any) -> bool:
        """Whether an input is empty, so that its copies give nothing away."""
        return False

    def is_pair(self, value: Any) -> bool:
        """Whether an input has two parts."""
        return False

    def preview(self, name: str, value: Any) -> Example:
        """The input with the id `name`, for a page."""
        return Example(name)

    def in_words(self, described: Mapping[str, Any]) -> str | None:
        """A `Transform`'s description as a phrase; None if it is of another kind."""
        return None


@dataclass(frozen=True)
class Batching:
    """What a runtime asks of the batches."""

    scale: int  # how many times the work of one CPU thread a batch should hold
    rows: int | None  # a fixed number of rows instead
    threads: int  # that may load inputs
    quick: bool  # whether large inputs may be decoded approximately
    stage: Callable[[Batch], Batch]  # is applied to each batch in the loading thread


@dataclass(frozen=True, eq=False)
class LoadedBatch:
    rows: np.ndarray  # positions among the inputs
    tensors: Batch
    unreadable: Faults
    regular: bool = True  # False for a short batch, whose shape is not worth compiling for


class Transform(ABC):
    """How one model's inputs become tensors."""

    kind: ClassVar[InputKind]
    fixed_shape: ClassVar[bool] = True  # whether all loaded inputs have one shape

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain values that differ whenever the tensors would."""

    @abstractmethod
    def load(self, values: Sequence[Any], quick: bool = False) -> tuple[list[Any], Faults]:
        """Decode the readable ones of `values`, and say why the others are not."""

    @abstractmethod
    def collate(self, loaded: Sequence[Any]) -> Batch:
        """Join loaded inputs into a batch."""

    def constants(self) -> Mapping[str, Any]:
        """Tensors that `model_inputs` needs on the model's device."""
        return {}

    def model_inputs(self, batch: Batch, constants: Mapping[str, Any], dtype: Any) -> Batch:
        """The last step, which runs on the model's device."""
        return batch

    def placeholder(self) -> Any:
        """A loaded input to try a model on, where no real one can be read."""
        raise NotImplementedError

    def rows_per_batch(self, scale: int) -> int:
        """How many inputs make `scale` times the work that suits one CPU thread."""
        return 32

    def batches(self, inputs: Sequence[Any], wanted: np.ndarray, batching: Batching) -> Iterator[LoadedBatch]:
        """The `wanted` inputs. Batches are cut from all inputs, so a resumed job makes the same ones."""
        size = batching.rows or self.rows_per_batch(batching.scale)

        def read(rows: np.ndarray) -> LoadedBatch:
            loaded, faults = self.load([inputs[row] for row in rows.tolist()], batching.quick)
            tensors = batching.stage(self.collate(loaded)) if loaded else {}
            unreadable = {int(rows[place]): why for place, why in faults.items()}
            return LoadedBatch(np.delete(rows, list(faults)), tensors, unreadable, len(loaded) == size)

        cuts = (start + np.flatnonzero(wanted[start : start + size]) for start in range(0, len(inputs), size))
        return prefetch(read, filter(len, cuts), batching.threads)

    def load_for_training(
        self, values: Sequence[Any], augment: str | None, random: Callable[[int], np.random.Generator]
    ) -> list[Any]:
        """As `load`, with augmentation. `random` gives the generator for the value at a position."""
        return self.load(values)[0]

    def training_pieces(self, loaded: Sequence[Any]) -> list[np.ndarray]:
        """Parts of a batch that a CPU trains on more quickly one by one, as positions."""
        return [np.arange(len(loaded))]

    def loader_threads(self, available: int) -> int:
        """How many threads may call `load` at once."""
        return available

    def truncation(self, inputs: Sequence[Any]) -> tuple[int, str] | None:
        """How many inputs are longer than the model reads, with a sentence about it; None if none can be."""
        return None
