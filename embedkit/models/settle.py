"""Settling what a model's file leaves open: its pooling, its activation, and the class of a single logit.

Each reading of the file is scored by its loss on labelled rows outside test, at the temperature that suits it
best, so that the mere scale of a pooling does not count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch

from embedkit.config import BackboneSpec
from embedkit.core.head import log_softmax
from embedkit.core.rows import SPLITS
from embedkit.core.sampling import evenly
from embedkit.core.threads import row_slices
from embedkit.data.manifest import Manifest
from embedkit.errors import EmbedkitError, some
from embedkit.models.backbone import (
    PRETRAINING_OUTPUTS,
    Backbone,
    class_order,
    light_copy,
    running,
    spelt_as,
)
from embedkit.models.devices import moved
from embedkit.models.loaders import load_backbone
from embedkit.models.loaders.heads import ACTIVATIONS, activated, build_head

FIRST_ROWS, MOST_ROWS, BATCH_ROWS = 48, 512, 8
# Differences in log-likelihood over all rows: level with the best, ruled out (odds of 55 to 1), and enough to
# overturn the library's pooling.
LEVEL, RULED_OUT, OVERTURNED = 1.5, 4.0, 8.0
# On many rows, a wrong reading may lead a little by luck of the weights. So the mean losses must differ as well.
LEAST_LOSS_GAP, OVERTURNING_RATIO = 0.01, 1.5
SCALES = np.geomspace(0.03, 30, 40)


@dataclass(frozen=True)
class Settled:
    """A model whose open options are filled in.

    Attributes:
        backbone: The model.
        spec: Loads it again, without labels.
        notes: Sentences on what the rows showed.
        doubts: Sentences on what was assumed because they did not.
    """

    backbone: Backbone
    spec: BackboneSpec
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class _Reading:
    """One way to run the model.

    Attributes:
        pooling: None for the library's own.
        activation: None if the head has no hidden layer.
        classes: The class of each output.
        logits: Rows × classes.
        labels: Each row's class, as a position in `classes`.
    """

    pooling: str | None
    activation: str | None
    classes: tuple[str, ...]
    logits: np.ndarray
    labels: np.ndarray

    @cached_property
    def right(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.labels

    @cached_property
    def loss(self) -> float:
        centred = self.logits - self.logits.mean(axis=1, keepdims=True)
        unit, rows = centred / max(centred.std(), 1e-12), np.arange(len(self.labels))
        return min(-log_softmax(scale * unit)[rows, self.labels].mean() for scale in SCALES)

    @property
    def beats_guessing(self) -> bool:
        shares = np.bincount(self.labels) / len(self.labels)
        return self._total(-np.log(shares[self.labels]).mean() - self.loss) > RULED_OUT

    def behind(self, other: "_Reading") -> float:
        return self._total(self.loss - other.loss)

    def _total(self, gap: float) -> float:
        return gap * len(self.labels) if gap >= LEAST_LOSS_GAP else 0.0


def rows_outside_test(manifest: Manifest) -> Manifest:
    """Return the labelled rows that are known not to be test rows. A split that is yet to be made has none.

    Args:
        manifest: All rows.
    """
    usable = manifest.rows.labels.known & (manifest.rows.splits != SPLITS.index("test"))
    return manifest.take(np.flatnonzero(usable & (manifest.split_seed is None)))


def settle(backbone: Backbone, spec: BackboneSpec, rows: Manifest, device: torch.device) -> Settled:
    """Find the pooling, the activation and the positive class that a user's head was trained with.

    Args:
        backbone: The model as `spec` loads it.
        spec: The user's options. What they give is never questioned.
        rows: Labelled rows that will not be scored as test rows. There may be none.
        device: Where the model runs.

    Raises:
        EmbedkitError: If the rows leave a choice open that changes the predictions. It names the option.
    """
    source, head = backbone.checkpoint, backbone.head()
    if source and not spec.checkpoint:  # an export, which records its options
        return Settled(backbone, spec)
    given = source.spec if source else spec
    layers = source.layers if source else ()
    poolings = list(source.trunk.poolings) if source and layers and not given.pooling else []
    activations: list[Any] = list(ACTIVATIONS) if activated(layers) and not given.activation else []
    presumed = not poolings or None in poolings or not (source and source.rebuilt)
    orders = _class_orders(backbone, spec, rows, device) if head and spec.head else []
    if not orders:
        assumed = [
            *(["--pooling mean"] if not presumed else []),
            *(["--activation relu"] if activations else []),
        ]
        doubts = (
            f"The file does not record how its layers were run. Assuming {option}." for option in assumed
        )
        return Settled(backbone, spec, doubts=tuple(doubts))
    only_presumed = presumed and not activations and len(orders) == 1
    if only_presumed and (len(poolings) < 2 or not len(rows)):
        return Settled(backbone, spec)
    for count in (FIRST_ROWS, MOST_ROWS) if only_presumed else (MOST_ROWS,):
        readings = _readings(backbone, _sample(rows, count), poolings, activations, orders, device)
        if only_presumed and (not readings or readings[0].behind(_best(readings)) < LEVEL):
            return Settled(backbone, spec)
    if not readings:
        flags = {"--classes": len(orders) > 1, "--pooling": not presumed, "--activation": activations}
        raise EmbedkitError(
            f"{given.checkpoint or spec.name} does not record all that its head was trained with, and no labelled "
            f"train or val row can show it. Give {' and '.join(flag for flag, needed in flags.items() if needed)}."
        )
    return _decided(backbone, spec, readings, presumed)


def _class_orders(
    backbone: Backbone, spec: BackboneSpec, rows: Manifest, device: torch.device
) -> list[tuple[str, ...]]:
    """The classes that the outputs may stand for. Empty if the head is for another task."""
    labels, outputs = rows.rows.classes, backbone.linear.out_features if backbone.linear else 0
    own = backbone.checkpoint is not None or backbone.is_local
    if outputs == 1 and len(labels) == 2 and own and not spec.classes:
        named = spelt_as(backbone.class_names or (), labels)
        orders = [tuple(labels), tuple(labels[::-1])]
        return [order for order in orders if order[1] in named] or orders
    order = class_order(backbone, spec, labels, insist=backbone.checkpoint is not None)
    if order is None and own and outputs >= PRETRAINING_OUTPUTS > 10 * len(labels):
        _require_first_outputs_unused(backbone, _sample(rows, 2 * BATCH_ROWS), device)
    return [order] if order else []


def _require_first_outputs_unused(backbone: Backbone, rows: Manifest, device: torch.device) -> None:
    """Fine-tuning without replacing ImageNet's last layer leaves its first outputs the largest."""
    count, logits = len(rows.rows.classes), _outputs(backbone, rows, [], device)[0].get(None)
    if logits is None or len(logits) < BATCH_ROWS or not logits.isfinite().all():
        return
    if (logits.argmax(dim=1) < count).float().mean() > 0.5:
        raise EmbedkitError(
            f"{backbone.name} has {logits.shape[1]:,} outputs, but predicts the first {count}, so these seem to be "
            "your classes. List them in order with --classes, or add --no-head to take the features alone."
        )


def _sample(rows: Manifest, count: int) -> Manifest:
    return rows.take(evenly(len(rows), count)) if len(rows) else rows


@torch.no_grad()
def _outputs(
    backbone: Backbone, rows: Manifest, poolings: Sequence[str | None], device: torch.device
) -> tuple[dict[str | None, torch.Tensor], list[int]]:
    """The trunk's features by pooling, or with no poolings the model's logits; and the readable rows."""
    transform, source = backbone.transform, backbone.checkpoint
    model = light_copy(source.trunk.model if source and poolings else backbone.model).to(device).eval()
    constants, read = moved(dict(transform.constants()), device), []
    parts: dict[str | None, list[torch.Tensor]] = {}
    for part in row_slices(len(rows), BATCH_ROWS):
        places = range(len(rows))[part]
        loaded, faults = transform.load([rows.inputs[row] for row in places])
        read += [row for at, row in enumerate(places) if at not in faults]
        if not loaded:
            continue
        batch = transform.model_inputs(moved(transform.collate(loaded), device), constants, torch.float32)
        with running(backbone):
            found = source.trunk.pooled(model, batch, poolings) if source and poolings else None
            for name, values in (
                found if found is not None else {None: backbone.forward(model, batch)}
            ).items():
                parts.setdefault(name, []).append(values.flatten(1).float().cpu())
    return {name: torch.cat(values) for name, values in parts.items()}, read


@torch.no_grad()
def _readings(
    backbone: Backbone,
    rows: Manifest,
    poolings: Sequence[str | None],
    activations: Sequence[str | None],
    orders: Sequence[tuple[str, ...]],
    device: torch.device,
) -> list[_Reading]:
    """Every distinct reading, the most usual first."""
    source = backbone.checkpoint
    logits: dict[tuple[str | None, str | None], torch.Tensor] = {}
    if not (source and (source.rebuilt or None in poolings)):
        found, read = _outputs(backbone, rows, [], device)
        logits = {(None, None): found[None]} if found else {}
    if source and (poolings or source.rebuilt):
        features, read = _outputs(backbone, rows, poolings or [backbone.pooling], device)
        fitting = {
            name: values for name, values in features.items() if values.shape[1] == source.layers[0].inputs
        }
        if features and not fitting and not logits:
            raise EmbedkitError(
                f"The head in {source.path} reads {source.layers[0].inputs:,} features, which no pooling of "
                f"{backbone.name} gives. Give your module to `extract` in Python."
            )
        for pooling, activation in product(fitting, activations or [source.spec.activation]):
            logits[pooling, activation] = build_head(source.layers, activation)(fitting[pooling])
    names = np.array(rows.rows.labels.values(), object)[read]
    readings: list[_Reading] = []
    for ((pooling, activation), values), order in product(logits.items(), orders):
        padded = np.pad(values.numpy(), ((0, 0), (int(values.shape[1] == 1), 0)))[:, : len(order)]
        labels = np.array([order.index(name) for name in names])
        if not any(
            order == other.classes and np.allclose(padded, other.logits, 1e-4, 1e-5) for other in readings
        ):
            readings.append(_Reading(pooling, activation, order, np.nan_to_num(padded), labels))
    return readings


def _best(readings: Sequence[_Reading]) -> _Reading:
    return min(readings, key=lambda reading: reading.loss)


def _best_by(option: str, readings: Sequence[_Reading]) -> dict[Any, _Reading]:
    """The best reading for each value of an option, in the order of the readings."""
    values = dict.fromkeys(getattr(reading, option) for reading in readings)
    return {value: _best([r for r in readings if getattr(r, option) == value]) for value in values}


def _decided(backbone: Backbone, spec: BackboneSpec, readings: list[_Reading], presumed: bool) -> Settled:
    """Choose the class order, then the pooling, then the activation, and load the model with them."""
    changes: dict[str, Any] = {}
    notes, doubts, rows = [], [], f"{len(readings[0].labels)} labelled rows outside test"
    rules = {
        "classes": _clear,
        "pooling": _usual_pooling if presumed else _clear,
        "activation": _usual_activation,
    }
    for option, rule in rules.items():
        if len(candidates := _best_by(option, readings)) > 1:
            scores = some(f"{_shown(name)} {each.right.mean():.0%}" for name, each in candidates.items())
            if (chosen := rule(list(candidates.values()))) is None:
                raise EmbedkitError(
                    f"{spec.checkpoint or spec.name} does not record {_asked(option)}, and {rows} do not settle "
                    f"it (accuracy: {scores}). Give it with --{option}."
                )
            value, rivals = getattr(chosen, option), _rivals(list(candidates.values()))
            others = [_shown(getattr(rival, option)) for rival in rivals if rival is not chosen]
            if chosen not in rivals or (others and value is not None):
                doubts.append(
                    f"The head's {option} is taken to be {_shown(value)}, but {rows} do not rule out "
                    f"{some(others, 3)}. If yours differs, give --{option}: the new head depends on it."
                )
            elif value is not None:
                notes.append(f"Chose --{option} {_shown(value)} on {rows} (accuracy: {scores}).")
            readings = [reading for reading in readings if getattr(reading, option) == value]
        changes[option] = getattr(readings[0], option) or getattr(spec, option)
    if not backbone.linear or backbone.linear.out_features > 1:
        del changes["classes"]
    settled = replace(spec, **changes)
    return Settled(
        backbone if settled == spec else load_backbone(settled), settled, tuple(notes), tuple(doubts)
    )


def _rivals(readings: Sequence[_Reading]) -> list[_Reading]:
    """The readings that the rows do not rule out."""
    return [reading for reading in readings if reading.behind(_best(readings)) < RULED_OUT]


def _clear(readings: Sequence[_Reading]) -> _Reading | None:
    """The best reading, if it rules out the others and beats guessing."""
    best, *others = _rivals(readings)
    return best if best.beats_guessing and not others else None


def _usual_pooling(readings: Sequence[_Reading]) -> _Reading | None:
    """The first reading, which is the library's, unless another is far better."""
    usual, best = readings[0], _best(readings)
    far = usual.behind(best) > OVERTURNED and usual.loss > OVERTURNING_RATIO * best.loss
    return _clear(readings) if far and best.beats_guessing else usual


def _usual_activation(readings: Sequence[_Reading]) -> _Reading | None:
    """The first reading, which is ReLU, unless another fits better. Similar activations can rarely be told apart."""
    usual, best = readings[0], _best(readings)
    return _clear(readings) if usual.behind(best) > LEVEL and best.beats_guessing else usual


def _shown(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else value or "the library's"


def _asked(option: str) -> str:
    return "its classes, the positive one last" if option == "classes" else f"its head's {option}"
