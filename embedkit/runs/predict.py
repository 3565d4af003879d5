"""`predict`: a classifier's classes and probabilities for new inputs."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.core.head import softmax
from embedkit.errors import EmbedkitError
from embedkit.nets.options import BackboneSpec, Compute, share_out
from embedkit.progress import log, progress
from embedkit.runs.unreadable import unreadable_error
from embedkit.store.data import as_data, read_manifest
from embedkit.store.digests import on_disk
from embedkit.store.exported import read_record
from embedkit.store.files import require_writable
from embedkit.store.manifest import Data, Manifest
from embedkit.store.spreadsheet import write_csv

if TYPE_CHECKING:
    from embedkit.nets.backbone import Backbone

MEND = "Replace them, delete their rows, or add --skip-unreadable."
INPUT_COLUMNS = ("path", "text", "text_pair", "id")
DECIMALS = 6
LONGEST_HEADER = 100_000


@dataclass(frozen=True, eq=False)
class Predictions:
    """In the order of the data."""

    ids: np.ndarray
    classes: tuple[str, ...]
    probabilities: np.ndarray  # rows × classes; NaN where the picture could not be read
    unreadable: Mapping[str, str]  # why, by id

    @property
    def labels(self) -> list[str]:
        """The most probable class of each row; empty where the picture could not be read."""
        best = np.where(np.isnan(self.probabilities[:, 0]), -1, self.probabilities.argmax(axis=1))
        return np.array([*self.classes, ""], object)[best].tolist()


def predict(
    model: str | Path,
    data: Any,
    output: str | Path | None = None,
    *,
    skip_unreadable: bool = False,
    **options: Any,
) -> Predictions:
    """Classify `data`, which needs no labels, and write a CSV file to `output` if one is given.

    `model` is an export, a training run or any classifier that knows its class names. `options` are the fields
    of `Compute` (such as `precision` or `device`).
    """
    compute, data = Compute(**share_out(options, Compute)[0]), as_data(data)
    manifest = read_inputs(data)
    if output is not None:
        _require_replaceable(Path(output), data.source)
    if manifest.kind == "picture":
        _require_files(manifest, skip_unreadable)
    backbone, classes = _classifier(str(model), manifest)

    from embedkit.nets.exporting import fast_logits
    from embedkit.nets.extractor import warn_of_cut_texts

    warn_of_cut_texts(backbone, manifest)
    with progress("Predicting", len(manifest)) as advance:
        logits, unreadable = fast_logits(backbone, manifest.inputs, compute, advance)
    _require_answers(manifest, logits, unreadable, skip_unreadable)
    ids = manifest.rows.ids
    found = Predictions(
        ids, classes, softmax(logits), {ids[row]: why for row, why in sorted(unreadable.items())}
    )
    if output is not None:
        write_csv(output, ["id", "prediction", *(f"probability_{name}" for name in classes)], _lines(found))
    return found


class _InputsOnly(Data):
    @property
    def wanted(self) -> list[str]:
        return [*map(self.column, INPUT_COLUMNS)]


def read_inputs(data: Data) -> Manifest:
    """The inputs and ids alone, so that nothing in the other columns can be in the way."""
    values: dict[str, Any] = {item.name: getattr(data, item.name) for item in fields(data)}
    columns = {role: name for role, name in data.columns.items() if role in INPUT_COLUMNS}
    values.update(attributes=(), columns=columns, subject=None)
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


def _require_files(manifest: Manifest, skip_unreadable: bool) -> None:
    """Missing files are reported before the long pass."""
    missing = {
        row: "No such file or directory"
        for row, path in enumerate(manifest.inputs)
        if not Path(on_disk(path)).exists()
    }
    _require_readable(manifest, missing, skip_unreadable)


def _require_readable(manifest: Manifest, unreadable: Mapping[int, str], skip_unreadable: bool) -> None:
    if unreadable and (not skip_unreadable or len(unreadable) == len(manifest)):
        raise unreadable_error(manifest, unreadable, MEND)


def _require_answers(
    manifest: Manifest, logits: np.ndarray, unreadable: Mapping[int, str], skip_unreadable: bool
) -> None:
    _require_readable(manifest, unreadable, skip_unreadable)
    if broken := set(np.flatnonzero(~np.isfinite(logits).all(axis=1)).tolist()) - set(unreadable):
        raise EmbedkitError(
            f"{manifest.where(min(broken))}: the model's output is not finite. Try --precision float32."
        )
    if unreadable:
        log.warning("%s", unreadable_error(manifest, unreadable, "Their rows have no prediction."))


def _classifier(name: str, manifest: Manifest) -> tuple["Backbone", tuple[str, ...]]:
    if ":" not in name and not Path(name).expanduser().is_dir():
        raise EmbedkitError(f"There is no model folder {name}. Make one with `embedkit export`.")
    record = read_record(Path(name).expanduser())

    from embedkit.nets.loading import load_backbone, require_same_kind

    backbone = load_backbone(BackboneSpec(name))
    require_same_kind(backbone, manifest)
    if not backbone.trained_head or len(classes := backbone.class_names or ()) < 2:
        raise EmbedkitError(
            f"{name} has no head with named classes. Give a folder from `embedkit export` or `train`."
        )
    if manifest.kind == "text" and record and record.get("pairs") != (len(manifest.inputs[0]) == 2):
        raise EmbedkitError(
            f"{name} reads pairs of texts, but {manifest.source} has no second text. Name it with --text-pair-column."
            if record.get("pairs")
            else f"{name} reads single texts, but {manifest.source} has pairs. Remove the second column."
        )
    return backbone, classes


def _lines(found: Predictions) -> Iterator[list[str]]:
    for name, label, shares in zip(found.ids, found.labels, found.probabilities, strict=True):
        yield [name, label, *(f"{share:.{DECIMALS}f}" if label else "" for share in shares.tolist())]
