"""`predict`: a classifier's classes and probabilities for new inputs."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.config import BackboneSpec, Compute, takes
from embedkit.core.head import softmax
from embedkit.data.manifest import INPUT_COLUMNS, Data, Manifest, require_readable, unreadable_error
from embedkit.data.reading import as_data, read_manifest
from embedkit.data.tables import write_csv
from embedkit.errors import EmbedkitError
from embedkit.files import require_writable
from embedkit.progress import log, progress
from embedkit.store.exported import model_folder, read_record

if TYPE_CHECKING:
    from embedkit.models.backbone import Backbone


UNREADABLE_HINT = "Replace them, delete their rows, or add --skip-unreadable."
READ_COLUMNS = (*INPUT_COLUMNS, "id")
DECIMALS = 6
LONGEST_HEADER = 100_000  # characters read of an existing output file, to see whether it holds predictions


@dataclass(frozen=True, eq=False)
class Predictions:
    """A classifier's output for each row, in the order of the data.

    Attributes:
        ids: The rows' ids.
        classes: The class of each column of `probabilities`.
        probabilities: Rows × classes. NaN where the picture could not be read.
        unreadable: Why each such picture could not be read, by id.
    """

    ids: np.ndarray
    classes: tuple[str, ...]
    probabilities: np.ndarray
    unreadable: Mapping[str, str]

    @property
    def labels(self) -> list[str]:
        """The most probable class of each row; empty where the picture could not be read."""
        best = np.where(np.isnan(self.probabilities[:, 0]), -1, self.probabilities.argmax(axis=1))
        return np.array([*self.classes, ""], object)[best].tolist()


@dataclass(frozen=True)
class PredictOptions(Compute):
    """The parameters of `predict`.

    Attributes:
        model: A folder that `repair`, `export` or `train` wrote, or another classifier that knows its class names.
        data: A manifest, a folder of pictures or texts, a table or a `Data`. It needs no labels.
        output: The CSV file to write.
        skip_unreadable: Leave the rows of unreadable pictures without a prediction, instead of stopping.
    """

    model: str | Path
    data: Any
    output: str | Path | None = None
    _: KW_ONLY
    skip_unreadable: bool = False


@takes(PredictOptions)
def predict(options: PredictOptions) -> Predictions:
    """Classify new pictures or texts.

    Args:
        options: The parameters.

    Returns:
        The class and the probabilities of each row, in the order of the data.

    Raises:
        EmbedkitError: If the model does not suit the data, or `output` is not a file of predictions.
    """
    data, output, skip_unreadable = as_data(options.data), options.output, options.skip_unreadable
    manifest = read_inputs(data)
    if output is not None:
        _require_replaceable(Path(output), data.source)
    backbone = load_classifier(BackboneSpec(str(options.model)), manifest, skip_unreadable)
    if not backbone.trained_head or len(classes := backbone.class_names or ()) < 2:
        raise EmbedkitError(
            f"{options.model} has no head with named classes. Give a folder from `embedkit export` or `train`."
        )
    logits, unreadable = logits_of(backbone, manifest, options, skip_unreadable)
    ids = manifest.rows.ids
    found = Predictions(
        ids, classes, softmax(logits), {ids[row]: why for row, why in sorted(unreadable.items())}
    )
    if output is not None:
        write_csv(output, ["id", "prediction", *(f"probability_{name}" for name in classes)], _lines(found))
    return found


class _InputsOnly(Data):
    """Data of which only the input and id columns are read."""

    @property
    def wanted(self) -> list[str]:
        return [*map(self.column, READ_COLUMNS)]


def read_inputs(data: Data) -> Manifest:
    """Read a manifest of the inputs and ids alone, so that the other columns cannot cause an error.

    Args:
        data: The data, whose labels, splits, attributes and subjects are ignored.

    Raises:
        EmbedkitError: If the data cannot be read, or names no inputs.
    """
    values: dict[str, Any] = {item.name: getattr(data, item.name) for item in fields(data)}
    columns = {role: name for role, name in data.columns.items() if role in READ_COLUMNS}
    values.update(attributes=(), columns=columns, subject=None, check_counts=False)
    manifest = read_manifest(_InputsOnly(**values), need_labels=False)
    manifest.require_inputs()
    return manifest


def _require_replaceable(output: Path, source: Any) -> None:
    """Only earlier predictions are replaced, and only if nothing was added to them."""
    require_writable(output)
    if not output.exists() or not output.stat().st_size:
        return
    with output.open(encoding="utf-8", errors="replace", newline="") as file:
        header = next(csv.reader([file.readline(LONGEST_HEADER).replace("\0", "")]))
    own = header[:2] == ["id", "prediction"] and all(name.startswith("probability_") for name in header[2:])
    read = isinstance(source, str | Path) and Path(source).exists() and output.samefile(source)
    if read or not own or len(header) < 4:
        raise EmbedkitError(
            f"{output} exists and is not a file of predictions. Choose another -o, or delete it."
        )


def logits_of(
    backbone: "Backbone", manifest: Manifest, compute: Compute, skip_unreadable: bool
) -> tuple[np.ndarray, Mapping[int, str]]:
    """Run a classifier, with a progress bar. Its decisions are those of float32.

    Args:
        backbone: The classifier.
        manifest: The inputs.
        compute: The device, precision and batch size.
        skip_unreadable: Whether an input may be unreadable.

    Returns:
        The logits as rows × classes, and by position why each unreadable row is NaN.

    Raises:
        EmbedkitError: If an input cannot be read, or an output is not finite.
    """
    from embedkit.models.export import fast_logits
    from embedkit.models.extract import warn_of_truncation

    warn_of_truncation(backbone, manifest)
    with progress("Predicting", len(manifest)) as advance:
        logits, unreadable = fast_logits(backbone, manifest.inputs, compute, advance)
    require_readable(manifest, unreadable, skip_unreadable, UNREADABLE_HINT)
    if broken := set(np.flatnonzero(~np.isfinite(logits).all(axis=1)).tolist()) - set(unreadable):
        raise EmbedkitError(
            f"{manifest.where(min(broken))}: the model's output is not finite. Try --precision float32."
        )
    if unreadable:
        log.warning("%s", unreadable_error(manifest, unreadable, "Their rows have no prediction."))
    return logits, unreadable


def load_classifier(spec: BackboneSpec, manifest: Manifest, skip_unreadable: bool) -> "Backbone":
    """Load a model, after checking that the inputs exist.

    Args:
        spec: The model. Its name may be a folder that `repair` wrote.
        manifest: The inputs.
        skip_unreadable: Whether an input may be missing.

    Raises:
        EmbedkitError: If an input or the model is missing, or the model reads another kind of input.
    """
    require_readable(
        manifest, manifest.require_inputs().missing(manifest.inputs), skip_unreadable, UNREADABLE_HINT
    )
    if ":" not in (name := spec.name) and not Path(name).expanduser().is_dir():
        raise EmbedkitError(f"There is no model folder {name}. Make one with `embedkit export`.")
    folder = model_folder(Path(name).expanduser())
    record = read_record(folder)

    from embedkit.models.loaders import load_backbone, require_same_kind

    backbone = load_backbone(replace(spec, name=str(folder)) if record else spec)
    require_same_kind(backbone, manifest)
    if record and record.get("pairs") != backbone.transform.kind.is_pair(manifest.inputs[0]):
        raise EmbedkitError(
            f"{name} reads pairs of texts, but {manifest.source} has no second text. Name it with --text-pair-column."
            if record.get("pairs")
            else f"{name} reads single texts, but {manifest.source} has pairs. Remove the second column."
        )
    return backbone


def settled_classifier(
    backbone: "Backbone", spec: BackboneSpec, rows: Manifest, compute: Compute
) -> tuple["Backbone", BackboneSpec]:
    """Settle what a classifier's file leaves open, and say what was found.

    Args:
        backbone: What `load_classifier` returned.
        spec: Its options.
        rows: Rows that will not be scored. Those that are labelled and outside test are used.
        compute: The device.

    Returns:
        The model and its options, with those that were open filled in.

    Raises:
        EmbedkitError: If the rows do not settle an option that changes the predictions.
    """
    from embedkit.models.devices import find_device
    from embedkit.models.settle import rows_outside_test, settle

    settled = settle(backbone, spec, rows_outside_test(rows), find_device(compute.device))
    for line in settled.notes:
        log.info("%s", line)
    for line in settled.doubts:
        log.warning("%s", line)
    return settled.backbone, settled.spec


def _lines(found: Predictions) -> Iterator[list[str]]:
    for name, label, probabilities in zip(found.ids, found.labels, found.probabilities, strict=True):
        yield [name, label, *(f"{value:.{DECIMALS}f}" if label else "" for value in probabilities.tolist())]
