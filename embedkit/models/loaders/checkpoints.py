"""Loading a user's weights into a library's architecture, together with the head that they were trained with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from embedkit.config import BackboneSpec
from embedkit.errors import EmbedkitError
from embedkit.models.backbone import Backbone, NoSuchPooling, library_of
from embedkit.models.loaders.grey import narrow_stem, stem_of
from embedkit.models.loaders.head_search import HeadSearch, within
from embedkit.models.loaders.heads import Layer, activated, build_head
from embedkit.models.loaders.matching import find_model, require_fit
from embedkit.models.loaders.trainer import stored_weights
from embedkit.models.loaders.trunks import (
    Classifier,
    Trunk,
    base_prefix,
    classify,
    replaceable_layers,
    trunk_of,
    whole_base_model,
)
from embedkit.models.loaders.weight_files import State, WeightFile, read_weights
from embedkit.progress import log


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What was taken from a user's file.

    Attributes:
        path: The file.
        spec: The options with which it was read.
        root: What precedes the trunk's keys there.
        trunk: The model below the head.
        layers: The head's layers, from the trunk's features to the logits. Empty if there is no head.
        unused: The names of the tensors that were left out, except those of further models and optimisers.
        copyable: Whether that one file holds the whole model, with the head's tensors as they are used.
        rebuilt: Whether the model is a `Classifier`, because the library's own cannot hold the head.
    """

    path: Path
    spec: BackboneSpec
    root: str
    trunk: Trunk
    layers: tuple[Layer, ...]
    unused: tuple[str, ...]
    copyable: bool
    rebuilt: bool = False


@dataclass(frozen=True, eq=False)
class _Loaded:
    """What a file gave.

    Attributes:
        trunk: With the file's weights.
        layers: The file's head.
        rest: The names of all tensors outside the trunk.
        native: Whether the library's classifier is the user's model, once it has their last layer.
    """

    trunk: Trunk
    layers: tuple[Layer, ...]
    rest: Sequence[str]
    native: bool


def load_checkpoint(backbone: Backbone, path: Path, spec: BackboneSpec, to_train: bool = False) -> Backbone:
    """Load a file's weights into a model. Every weight of the trunk must match, and the head is the file's.

    Args:
        backbone: A library's classifier on its own pooling, which is changed in place.
        path: Safetensors, a state dict or a Lightning checkpoint.
        spec: Chooses among the file's models and heads, and gives the head's pooling and activation.
        to_train: Keep the library's classifier, even if it cannot hold the file's head.

    Returns:
        The backbone with its `checkpoint` set, and with the file among its sources.

    Raises:
        EmbedkitError: If the file cannot be read safely or does not fit, or if it holds several models or heads
            and `spec` does not choose.
    """
    file, originals = _read(backbone, path)
    if hasattr(library := library_of(backbone), "as_trained"):
        backbone = library.as_trained(backbone, file.tensors)
    reader = _Reader(backbone, file, spec)
    loaded = reader.load_with_base_model() if reader.base else reader.load()
    if spec.activation and not activated(loaded.layers):
        raise EmbedkitError(f"The head in {path} has no hidden layer. Leave out --activation.")
    used = {key for layer in loaded.layers for key in layer.keys}
    unused = tuple(name for name in loaded.rest if name not in used)
    copyable = len(originals) == 1 and used <= originals[0].tensors.keys()
    own = originals[0].path if copyable else path
    found = Checkpoint(own, spec, reader.match.root, loaded.trunk, loaded.layers, unused, copyable)
    backbone = replace(backbone, sources=(*backbone.sources, path), checkpoint=found)
    if loaded.native and loaded.layers:
        _set_last_layer(backbone, loaded.layers[0])
    if loaded.native:
        return replace(backbone, trained_head=bool(loaded.layers or reader.other_last_layers))
    if to_train:
        if loaded.layers:
            log.warning("Only the trunk of %s is trained. Its head is replaced by the library's.", path)
        reader.body.load_state_dict(loaded.trunk.model.state_dict(), strict=False)
        return replace(backbone, trained_head=False)
    return _on_trunk(backbone, found)


def _read(backbone: Backbone, path: Path) -> tuple[WeightFile, list[WeightFile]]:
    """The tensors under the model's own names, and the files that hold them. An adapter gives no file."""
    files: list[WeightFile] = []

    def read(file: Path) -> State:
        files.append(read_weights(file))
        return files[-1].tensors

    tensors = stored_weights(backbone, path, read)
    containers = dict.fromkeys(tensors, "") | {k: v for file in files for k, v in file.containers.items()}
    return WeightFile(path, tensors, containers, any(file.has_module for file in files)), files


class _Reader:
    """Matches a file's tensors to a library's classifier, and loads those of the trunk."""

    def __init__(self, backbone: Backbone, file: WeightFile, spec: BackboneSpec) -> None:
        """Find the trunk in the file.

        Args:
            backbone: The classifier. Its stem is narrowed if the file's takes one channel.
            file: The tensors.
            spec: The user's choices.
        """
        self.backbone, self.file, self.spec = backbone, file, spec
        self.base, last = base_prefix(backbone.model), backbone.last_layers
        self.body = backbone.model.get_submodule(self.base.removesuffix("."))
        keys = [key for key in self.body.state_dict() if not within(self.base + key, last)]
        self.match = find_model(file, self.body, keys, spec.checkpoint_prefix)
        if (stem := stem_of(self.body)) and (name := self.match.names.get(f"{stem[0]}.weight")):
            channels = (stem[1].in_channels, *file.tensors[name].shape[1:2])
            if channels == (3, 1):
                narrow_stem(self.body)
        root = self.match.root
        self.outer = root.removesuffix(self.base) if f".{root}".endswith(f".{self.base}") else root
        tops = {name.partition(".")[0] for name in last}
        self.search = HeadSearch(file, self.match, [self.outer + top for top in tops], spec)
        parts = {name for name, _ in self.body.named_children()} - (set() if self.base else tops)
        self.inside = [root + name for name in parts]
        # A convolution, or the two layers of a distilled model, are loaded like the trunk.
        self.other_last_layers = {} if backbone.linear else self._in_file(last)

    def load(self) -> _Loaded:
        """Load a model whose trunk is the classifier without its last layers."""
        backbone, names = self.backbone, {**self.match.names, **self.other_last_layers}
        state, removed = backbone.model.state_dict(), replaceable_layers(backbone)
        before_last = [k for k in state if within(k, removed) and not within(k, backbone.last_layers)]
        if whole := self._holds({key: state[key] for key in before_last}, names):
            removed = list(backbone.last_layers)
        expected = {k: t for k, t in state.items() if k in self.other_last_layers or not within(k, removed)}
        rest = self._fill(backbone.model, expected, names)
        layers = () if self.other_last_layers else self.search.find(rest)
        linear = backbone.linear
        fits = not layers or (len(layers) == 1 and linear and linear.in_features == layers[0].inputs)
        return _Loaded(
            trunk_of(backbone, removed), layers, rest, bool(whole and fits and not self.spec.pooling)
        )

    def load_with_base_model(self) -> _Loaded:
        """Load a transformers model, whose trunk is its base model."""
        backbone, last = self.backbone, self.backbone.last_layers
        expected = {k: t for k, t in backbone.model.state_dict().items() if not within(k, last)}
        between = [key for key in expected if not key.startswith(self.base)]
        names = {self.base + key: name for key, name in self.match.names.items()} | self._in_file(between)
        pooler = [name for name in self.match.others if name.startswith(f"{self.match.root}pooler.")]
        needed = {k: t for k, t in expected.items() if k in between or k.startswith(f"{self.base}pooler.")}
        trunk = trunk_of(backbone, ())
        if self._holds(needed, names) and not self.spec.pooling and not (pooler and not between):
            rest = self._fill(backbone.model, expected, names)
            layers = self.search.find([name for name in rest if name not in pooler])
            if [layer.name for layer in layers] in ([], [self.outer + name for name in last]):
                # Layers that only the library's classifier has leave no doubt about the pooling.
                return _Loaded(replace(trunk, poolings={}) if between else trunk, layers, rest, True)
        names = {**self.match.names, **{name.removeprefix(self.match.root): name for name in pooler}}
        trunk = whole_base_model(trunk, any(key.startswith("pooler.") for key in names))
        rest = self._fill(trunk.model, trunk.model.state_dict(), names)
        return _Loaded(trunk, self.search.find(rest), rest, False)

    def _in_file(self, modules: Sequence[str]) -> dict[str, str]:
        """The file's name for each key of some of the classifier's modules that it holds."""
        keys = (key for key in self.backbone.model.state_dict() if within(key, modules))
        return {key: self.outer + key for key in keys if self.outer + key in self.file.tensors}

    def _holds(self, wanted: State, names: Mapping[str, str]) -> bool:
        return all(
            key in names and self.file.tensors[names[key]].shape == t.shape for key, t in wanted.items()
        )

    def _fill(self, model: nn.Module, expected: State, names: Mapping[str, str]) -> list[str]:
        """Check and load the expected tensors, and return the names of the remaining ones in the file's order."""
        names = {key: name for key, name in names.items() if key in expected}
        left = {*self.match.names.values(), *self.match.others} - set(names.values())
        rest = [name for name in self.file.tensors if name in left]
        extra = [name.removeprefix(self.match.root) for name in rest if within(name, self.inside)]
        state = {key: self.file.tensors[name] for key, name in names.items()}
        require_fit(self.file, self.backbone.name, expected, state, extra)
        model.load_state_dict({k: t for k, t in state.items() if t.shape == expected[k].shape}, strict=False)
        return rest


def _set_last_layer(backbone: Backbone, layer: Layer) -> None:
    """Put a layer into the library's classifier. A bias that only the library has becomes zero."""
    new = backbone.set_outputs(layer.outputs)
    if new.bias is None:
        backbone.model.set_submodule(backbone.last_layers[0], layer.module())
    else:
        new.load_state_dict({"bias": new.bias.new_zeros(layer.outputs)} | layer.state)


def _on_trunk(backbone: Backbone, found: Checkpoint) -> Backbone:
    """The trunk with the file's head on top, or with none if the file has none."""
    trunk, usual = found.trunk, None if None in found.trunk.poolings else "mean"
    if (pooling := found.spec.pooling or usual) not in trunk.poolings:
        raise NoSuchPooling(str(pooling))
    pooled = replace(
        backbone, model=trunk.model, forward=trunk.forward(pooling), pooling=pooling, trained_head=False
    )
    if not found.layers:
        return replace(pooled, last_layers=() if usual else backbone.last_layers)
    head = build_head(found.layers, found.spec.activation)
    return replace(
        pooled,
        model=Classifier(trunk.model, head).eval(),
        forward=partial(classify, pooled.forward),
        last_layers=(f"head.{len(head) - 1}",),
        architecture={"trunk": backbone.architecture, "head": [type(part).__name__ for part in head]},
        trained_head=True,
        checkpoint=replace(found, rebuilt=True),
    )
