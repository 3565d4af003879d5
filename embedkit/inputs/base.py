"""The interfaces that every kind of input implements. Importing this module does not load torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from embedkit.core.threads import prefetch
from embedkit.digests import value_digests

Batch = dict[str, Any]  # torch tensors, by the name of the model's argument
Faults = dict[int, str]  # why some inputs cannot be used, by position


class Unreadable(Exception):
    """An input cannot be used. The message says why."""


@dataclass(frozen=True)
class Example:
    """An input as the report and the labelling page show it.

    Attributes:
        id: The row's id.
        picture: The picture's file or a reference to its bytes, or None for another kind of input.
        texts: The text, or both texts of a pair.
    """

    id: str
    picture: Any = None
    texts: tuple[str, ...] = ()


class InputKind:
    """How inputs appear in a manifest, independently of any model. The defaults suit inputs held in the table.

    Attributes:
        name: The word for one input, such as "picture".
        columns: Its columns in a manifest. The first is required.
        options: The fields of `ModelOptions` that only this kind takes.
        training: Its defaults for `Training`.
        hub_task: Hugging Face's name for the task of classifying it.
        folder_weight: Multiplies its count of files in class folders. The kind with the largest count is read.
    """

    name: ClassVar[str]
    columns: ClassVar[tuple[str, ...]] = ()
    options: ClassVar[tuple[str, ...]] = ()
    training: ClassVar[Mapping[str, Any]] = {}
    hub_task: ClassVar[str] = ""
    folder_weight: ClassVar[float] = 1.0

    def parse(
        self, cells: Sequence[list[Any]], root: Path, where: Callable[[int], str]
    ) -> tuple[Sequence[Any], list[str] | None]:
        """Return one input per row, and default ids for the rows or None.

        Args:
            cells: The cells of each of `columns` that the table has.
            root: The folder that paths are relative to.
            where: Gives a row's location for a message.

        Raises:
            EmbedkitError: If a cell cannot be an input, such as an empty path.
        """
        return list(zip(*cells, strict=True)), None

    def owns_file(self, path: Path) -> bool:
        """Return whether a file is an input of this kind.

        Args:
            path: A file in a class folder.
        """
        return False

    def cell_for_file(self, root: Path, name: str, encoding: str) -> str:
        """Return the cell that stands for a file in the first of `columns`.

        Args:
            root: The folder of class folders.
            name: The file's path, relative to `root`.
            encoding: The encoding of a text file.

        Raises:
            EmbedkitError: If a text file is not in that encoding.
        """
        return name

    def digests(self, inputs: Sequence[Any]) -> tuple[np.ndarray, Faults]:
        """Return a digest of each input's content, and why some could not be read.

        Args:
            inputs: What `parse` returned.
        """
        return value_digests(inputs), {}

    def table_digests(self, inputs: Sequence[Any], ids: Sequence[str]) -> np.ndarray:
        """Return a digest of each input, computed from the table alone without opening any file.

        Args:
            inputs: What `parse` returned.
            ids: The rows' ids, for inputs whose content is not in the table.
        """
        return value_digests(inputs)

    def missing(self, inputs: Sequence[Any]) -> Faults:
        """Return the inputs that do not exist, by position, without reading any.

        Args:
            inputs: What `parse` returned.
        """
        return {}

    def undecodable(self, inputs: Sequence[Any]) -> Faults:
        """Decode every input, and return why some fail, by position.

        Args:
            inputs: What `parse` returned.
        """
        return {}

    def fetched(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return a few inputs in a form that is cheap to read several times, in any order.

        Args:
            inputs: Parsed inputs.
        """
        return inputs

    def in_batches(
        self, inputs: Sequence[Any], batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Sequence[Any]]]:
        """Yield each batch with its inputs, which any thread can then load.

        Args:
            inputs: What `parse` returned.
            batches: Rising positions among them.
        """
        return ((rows, [inputs[row] for row in rows.tolist()]) for rows in batches)

    def write_copy(self, inputs: Sequence[Any], path: Path) -> None:
        """Copy the inputs that are slow to read out of order, if there are any, into one file.

        Args:
            inputs: What `parse` returned.
            path: The file.
        """

    def in_copy(self, inputs: Sequence[Any], path: Path) -> Sequence[Any]:
        """Return the inputs in a form that is quick to read in any order.

        Args:
            inputs: What `write_copy` was given.
            path: The file that it was given.
        """
        return inputs

    def is_blank(self, value: Any) -> bool:
        """Return whether an input is empty, in which case a copy of it in another split is no leak.

        Args:
            value: One parsed input.
        """
        return False

    def is_pair(self, value: Any) -> bool:
        """Return whether an input has two parts.

        Args:
            value: One parsed input.
        """
        return False

    def preview(self, name: str, value: Any) -> Example:
        """Return an input for display on a page.

        Args:
            name: The row's id.
            value: Its parsed input.
        """
        return Example(name)

    def in_words(self, described: Mapping[str, Any]) -> str | None:
        """Return a phrase that describes a transform, or None if it is for another kind of input.

        Args:
            described: What `Transform.describe` returned.
        """
        return None


@dataclass(frozen=True)
class Batching:
    """How a runtime wants its batches made.

    Attributes:
        scale: The size of a batch, as a multiple of the work that suits one CPU thread.
        rows: A fixed number of rows per batch, or None to use `scale`.
        threads: How many threads may load inputs.
        quick: Whether large inputs may be decoded approximately.
        stage: Is applied to each batch in the loading thread.
    """

    scale: int
    rows: int | None
    threads: int
    quick: bool
    stage: Callable[[Batch], Batch]


@dataclass(frozen=True, eq=False)
class LoadedBatch:
    """A batch that is ready for the runtime.

    Attributes:
        rows: The positions among the inputs of those that were loaded.
        tensors: Their tensors. Empty if none could be read.
        unreadable: Why the batch's other inputs failed, by position among the inputs.
        regular: False for a short batch, whose shape is not worth compiling for.
    """

    rows: np.ndarray
    tensors: Batch
    unreadable: Faults
    regular: bool = True


class Transform(ABC):
    """How one model's inputs become tensors.

    Attributes:
        kind: The kind of input that it takes.
        fixed_shape: Whether all loaded inputs have one shape.
    """

    kind: ClassVar[InputKind]
    fixed_shape: ClassVar[bool] = True

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return plain values that differ whenever the tensors would."""

    @abstractmethod
    def load(self, values: Sequence[Any], quick: bool = False) -> tuple[list[Any], Faults]:
        """Decode and preprocess inputs.

        Args:
            values: Parsed inputs.
            quick: Whether large inputs may be decoded approximately.

        Returns:
            The readable inputs in order, and why the others failed, by position.
        """

    @abstractmethod
    def collate(self, loaded: Sequence[Any]) -> Batch:
        """Join loaded inputs into a batch.

        Args:
            loaded: At least one input from `load`.
        """

    def constants(self) -> Mapping[str, Any]:
        """Return the tensors that `model_inputs` needs on the model's device, by name."""
        return {}

    def model_inputs(self, batch: Batch, constants: Mapping[str, Any], dtype: Any) -> Batch:
        """Return the model's arguments. This last step of preprocessing runs on the model's device.

        Args:
            batch: What `collate` returned, moved to that device.
            constants: What `constants` returned, moved to that device.
            dtype: The floating-point type that the model takes.
        """
        return batch

    def placeholder(self) -> Any:
        """Return a loaded input to try a model on, for when no real one can be read."""
        raise NotImplementedError

    def rows_per_batch(self, scale: int) -> int:
        """Return the batch size for inference.

        Args:
            scale: The size of a batch, as a multiple of the work that suits one CPU thread.
        """
        return 32

    def batches(self, inputs: Sequence[Any], wanted: np.ndarray, batching: Batching) -> Iterator[LoadedBatch]:
        """Yield batches for inference, loading ahead in threads.

        The boundaries of the batches are set over all inputs, so a resumed job makes the same ones.

        Args:
            inputs: All parsed inputs of the job.
            wanted: A mask of those to load.
            batching: The runtime's batch size and threads.
        """
        size = batching.rows or self.rows_per_batch(batching.scale)

        def read(batch: tuple[np.ndarray, Sequence[Any]]) -> LoadedBatch:
            rows, values = batch
            loaded, faults = self.load(values, batching.quick)
            tensors = batching.stage(self.collate(loaded)) if loaded else {}
            unreadable = {int(rows[place]): why for place, why in faults.items()}
            return LoadedBatch(np.delete(rows, list(faults)), tensors, unreadable, len(loaded) == size)

        cuts = (start + np.flatnonzero(wanted[start : start + size]) for start in range(0, len(inputs), size))
        return prefetch(read, self.kind.in_batches(inputs, filter(len, cuts)), batching.threads)

    def load_for_training(
        self, values: Sequence[Any], augment: str | None, random: Callable[[int], np.random.Generator]
    ) -> list[Any]:
        """Return loaded inputs as `load` does, with augmentation.

        Args:
            values: Parsed inputs, which must all be readable.
            augment: The `augment` option of `Training`.
            random: Gives the random generator for a position in `values`.
        """
        return self.load(values)[0]

    def training_pieces(self, loaded: Sequence[Any]) -> list[np.ndarray]:
        """Divide a batch into the micro-batches that a CPU trains on most quickly, and return their positions.

        Args:
            loaded: The batch's inputs, from `load_for_training`.
        """
        return [np.arange(len(loaded))]

    def loader_threads(self, available: int) -> int:
        """Return how many threads may call `load` at once.

        Args:
            available: The most that the caller would use.
        """
        return available

    def truncation(self, inputs: Sequence[Any]) -> tuple[int, str] | None:
        """Count the inputs that are longer than the model reads.

        Args:
            inputs: Parsed inputs.

        Returns:
            The count and a sentence that reports it, or None if this kind of input is never truncated.
        """
        return None
