"""Telling which of a file's tensors, beyond the trunk's, are the head."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from embedkit.config import NO_HEAD, BackboneSpec
from embedkit.errors import EmbedkitError, some
from embedkit.models.backbone import PRETRAINING_OUTPUTS
from embedkit.models.loaders.heads import Layer, chain, layers_among
from embedkit.models.loaders.matching import Match
from embedkit.models.loaders.weight_files import WeightFile

TRUNK_ALONE = f"--head-prefix {NO_HEAD} takes the trunk alone"


def within(name: str, modules: Collection[str]) -> bool:
    """Return whether a name is that of one of some modules, or of something inside one.

    Args:
        name: A dotted name.
        modules: The modules' names.
    """
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


@dataclass(frozen=True, eq=False)
class HeadSearch:
    """A file in which a trunk was found.

    Attributes:
        file: The tensors.
        match: Where the trunk lies.
        places: The file's names for the top-level modules in which the library keeps its head.
        spec: May name the head.
    """

    file: WeightFile
    match: Match
    places: Sequence[str]
    spec: BackboneSpec

    def find(self, names: Sequence[str]) -> tuple[Layer, ...]:
        """Return the head's layers in the order in which they run. Empty if the file has no head.

        Args:
            names: The tensors outside the trunk, in the file's order.

        Raises:
            EmbedkitError: If they hold several heads, or layers of a kind that cannot be rebuilt.
        """
        if self.spec.head_prefix == NO_HEAD:
            return ()
        found = layers_among({name: self.file.tensors[name] for name in names})
        own = [layer for layer in found if within(layer.name, self.places)]
        if self.spec.head_prefix:
            layers = self._named(found, self.spec.head_prefix)
        else:
            layers = self._likely(own, [layer for layer in found if layer not in own])
        # So large a head with no classes served pretraining. Only the library's own last layer is still loaded.
        is_last_layer = len(own) == 1 and list(layers) == own and not self.spec.pooling
        if layers and layers[-1].outputs >= PRETRAINING_OUTPUTS and not (self.spec.classes or is_last_layer):
            return ()
        known = {key for layer in found for key in layer.keys}
        self._require_no_other_layer([name for name in names if name not in known], layers)
        return layers

    def _is_near(self, name: str) -> bool:
        """Whether a tensor is in the trunk's own state dict, and not set aside by the user's prefix."""
        containers = self.file.containers
        set_aside = self.spec.checkpoint_prefix is not None and not name.startswith(self.match.scope)
        return containers[name] == containers[next(iter(self.match.names.values()))] and not set_aside

    def _named(self, found: Sequence[Layer], prefixes: str) -> tuple[Layer, ...]:
        wanted = [f".{prefix.strip().removesuffix('.')}." for prefix in prefixes.split(",")]
        named = dict.fromkeys(layer for prefix in wanted for layer in found if prefix in f".{layer.name}.")
        if not (layers := chain(list(named))):
            raise EmbedkitError(
                f"{self.file.path} has no single head under {prefixes!r}. Its linear layers outside the trunk "
                f"are: {_listed(found) or 'none'}."
            )
        return layers

    def _likely(self, own: list[Layer], beside: list[Layer]) -> tuple[Layer, ...]:
        """The one head that the layers in the library's place and those beside the trunk can form."""
        beside = [layer for layer in beside if layer.name.startswith(self.match.scope)] or (
            [] if own else beside
        )
        if not any(layer.is_linear for layer in (*own, *beside)):
            return ()
        near = [layer for layer in beside if self._is_near(layer.keys[0])]
        options = [[*own, *beside]]
        if not own or own[-1].outputs >= PRETRAINING_OUTPUTS:  # the library's layer was left in, unused
            options.append(near or beside)
        if not near:
            options.append(own)
        if layers := next(filter(None, map(chain, options)), None):
            return layers
        raise EmbedkitError(
            f"{self.file.path} holds linear layers that do not form one head: {_listed([*own, *beside])}. "
            f"Name the head's with --head-prefix; {TRUNK_ALONE}."
        )

    def _require_no_other_layer(self, names: Sequence[str], layers: Sequence[Layer]) -> None:
        """Refuse matrices beside the trunk, and any tensor among a head's layers. Others are a loss's or a metric's."""
        parts = (layer.name.rpartition(".") for layer in layers)
        sequences = [parent for parent, _, place in parts if place.isdecimal()]
        for name in names:
            matrix = self.file.tensors[name].squeeze().ndim > 1 and self._is_near(name)
            if within(name, sequences) or (matrix and not self.spec.head_prefix):
                raise EmbedkitError(
                    f"{self.file.path} holds {name}, which belongs neither to the trunk nor to a head of linear "
                    f"layers and norms. Give your module to `extract` in Python; {TRUNK_ALONE}."
                )


def _listed(layers: Sequence[Layer]) -> str:
    return some(repr(layer.name) for layer in layers if layer.is_linear)
