"""Converting a classifier to ONNX, and running the file with ONNX Runtime."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from embedkit.errors import EmbedkitError, some
from embedkit.inputs.base import Batch, Transform
from embedkit.models.backbone import Backbone

PACKAGES = ("onnx", "onnx_ir", "onnxscript", "onnxruntime")
OUTPUT_NAME = "logits"
# The tracer takes a size of 1 for a constant. The check runs other batch sizes than the traced one.
TRACED_ROWS, TRACED_LENGTH = 2, 7
CHECKED_BATCH_SIZES = (1, 3, 8)
MOST_WEIGHT_BYTES = 2**31 - 2**26  # protobuf's limit on a file, less room for the graph
NATIVE_HINT = "Export it without --format onnx, or choose another model."


def require_onnx() -> None:
    """Check that the optional packages are installed, without importing them.

    Raises:
        EmbedkitError: If one is missing.
    """
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise EmbedkitError(
            f"--format onnx needs {some(missing)}. In embedkit's folder, run: pip install '.[onnx]'"
        )


def write_onnx(backbone: Backbone, example: Any, metadata: Mapping[str, Any], path: Path) -> None:
    """Write a graph from preprocessed inputs to logits, with a dynamic batch size and sequence length.

    Args:
        backbone: A classifier.
        example: A readable raw input, which gives the names, types and shapes of the graph's inputs.
        metadata: Plain values by name. Each is stored in the file as JSON.
        path: The file. Weights too large for it go to a second one, whose name adds `.data`.

    Raises:
        EmbedkitError: If the model cannot be converted.
    """
    transform = backbone.transform
    batch = _preprocessed(transform, [example])
    axes = {0: "batch"} if transform.fixed_shape else {0: "batch", 1: "sequence"}
    # The tracer reads shapes and types, never values.
    sizes = (TRACED_ROWS, TRACED_LENGTH)[: len(axes)]
    tensors = tuple(tensor.new_ones(*sizes, *tensor.shape[len(axes) :]) for tensor in batch.values())
    with _refusing("The model cannot be converted to ONNX"), _quietly(), torch.no_grad():
        program: Any = torch.onnx.export(
            _Positional(backbone, tuple(batch)).eval(),
            (tensors,),
            input_names=list(batch),
            output_names=[OUTPUT_NAME],
            dynamic_shapes=((axes,) * len(tensors),),
            dynamo=True,
            verbose=False,
        )
    model = program.model
    _remove_notes(model)
    model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    _save(model, path)


def onnx_logits(path: Path, transform: Transform, inputs: Sequence[Any]) -> np.ndarray:
    """Run an ONNX file on the CPU in batches of several sizes, and return its logits as rows × classes.

    Args:
        path: A file that `write_onnx` wrote.
        transform: The model's preprocessing.
        inputs: Readable raw inputs.

    Raises:
        EmbedkitError: If ONNX Runtime cannot load or run the file.
    """
    logits, sizes = [], cycle(CHECKED_BATCH_SIZES)
    with _refusing("ONNX Runtime cannot run the converted model"):
        session = _session(path)
        while len(inputs):
            size = next(sizes)
            batch, inputs = _preprocessed(transform, inputs[:size]), inputs[size:]
            arrays = {value.name: batch[value.name].numpy() for value in session.get_inputs()}
            logits.append(session.run([OUTPUT_NAME], arrays)[0])
    return np.concatenate(logits)


class _Positional(nn.Module):
    """A classifier that takes its preprocessed inputs in a fixed order, as a graph does."""

    def __init__(self, backbone: Backbone, names: tuple[str, ...]) -> None:
        """Wrap a model.

        Args:
            backbone: The classifier.
            names: The model's name for each input, in order.
        """
        super().__init__()
        self.model, self.call, self.names = backbone.model, backbone.forward, names

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return self.call(self.model, dict(zip(self.names, tensors, strict=True))).flatten(1)


def _preprocessed(transform: Transform, inputs: Sequence[Any]) -> Batch:
    batch = transform.collate(transform.load(inputs)[0])
    return transform.model_inputs(batch, transform.constants(), torch.float32)


def _remove_notes(model: Any) -> None:
    """Remove the exporter's debugging notes, whose stack traces name local files."""
    for graph in (*model.graphs(), *model.functions.values()):
        values = [*graph.inputs, *getattr(graph, "initializers", {}).values()]
        values += [value for node in graph for value in node.outputs]
        for part in (model, graph, *graph, *values):
            part.metadata_props.clear()
            part.doc_string = None


def _save(model: Any, path: Path) -> None:
    import onnx_ir

    # The exporter's own `save` moves the weights to a second file well below the limit.
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    onnx_ir.save(model, path, external_data=f"{path.name}.data" if size > MOST_WEIGHT_BYTES else None)


def _session(path: Path) -> Any:
    import onnxruntime

    # The variable that `embedkit.models` sets comes too late if the caller has already started ONNX Runtime.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised as well as logged
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@contextmanager
def _refusing(problem: str) -> Iterator[None]:
    """Turn an error from the block into an `EmbedkitError` that quotes its first cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # neither library gives its errors a narrower base class
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        reason = " ".join(lines[: 2 if lines[0].endswith(":") else 1]).rstrip(".")
        raise EmbedkitError(f"{problem}, so nothing was exported: {reason}. {NATIVE_HINT}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's output. It warns, prints, and logs through several libraries' own handlers."""
    disabled, hidden = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(hidden), redirect_stderr(hidden):
            yield
    finally:
        logging.disable(disabled)
