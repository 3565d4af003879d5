"""Expanding a recipe into jobs: which models to train and extract, and which methods to run on each.

It also looks up the papers' backbones, with their sizes and alternative weights.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from embedkit.catalog.backbones import MEHTA, PaperBackbone
from embedkit.catalog.benchmarks import BENCHMARKS, Options
from embedkit.catalog.methods import find_method
from embedkit.config import BackboneSpec, Compute, FeatureOptions, ModelOptions, Optimization, Training, given
from embedkit.core.method import Method
from embedkit.digests import fingerprint, paths_digest
from embedkit.errors import EmbedkitError, require_choice
from embedkit.inputs import KINDS
from embedkit.papers.ablations import Ablation
from embedkit.papers.datasets import Dataset, slug
from embedkit.papers.recipes import Line, Recipe, Row
from embedkit.validation import build, checked, located

_KNOWN = {name: entry for entry in MEHTA for name in (entry.name, entry.twin) if name}
_V2 = {
    entry.name: entry.name.replace("_V1", "_V2")
    for entry in MEHTA
    if entry.table <= 2 and entry.row not in ("ResNet-18", "ResNet-34")
}
_KNOWN |= {newer: _KNOWN[name] for name, newer in _V2.items()}
# The width, and the bytes of the weights in float32.
_SIZES = {name: (entry.width, entry.size) for name, entry in _KNOWN.items()}
_SIZES["hf:google-bert/bert-base-uncased"] = 768, 440_000_000


def _usual_backbone(kind: str | None) -> str:
    """The model that LaBonte et al. use for pictures or for texts."""
    return next(benchmark.backbone for benchmark in BENCHMARKS.values() if benchmark.kind == kind)


def _with_weights(name: str, weights: str) -> tuple[str, Options]:
    """A torchvision backbone's V2 weights or timm copy where it has one, with the preprocessing to ask for."""
    entry = _KNOWN.get(name)
    if weights == "timm" and entry and entry.twin and entry.name == name:
        return entry.twin, entry.preprocessing
    return _V2.get(name, name) if weights == "v2" else name, {}


def known_backbone(name: str) -> PaperBackbone | None:
    """The catalog's entry for a backbone of Mehta et al. None for any other.

    Args:
        name: The backbone's name, which may be that of its V2 weights or of its timm copy.
    """
    return _KNOWN.get(name)


def width_and_bytes(name: str) -> tuple[int, int] | None:
    """The width of a backbone's features, and the bytes of its weights in float32. None if they are unknown.

    Args:
        name: The backbone's full name.
    """
    return _SIZES.get(name)


@dataclass(frozen=True, kw_only=True)
class Overrides(Compute, ModelOptions, Optimization):
    """What the user changes about a recipe.

    Attributes:
        rows: Run only the rows with these names.
        backbones: The model to fine-tune: NAME or DATASET=NAME. In a table of backbones, one to run: ROW, or
            ROW=NAME to replace it.
        seeds: By default, the recipe's.
        weights: For torchvision's models: V1, or V2 or timm's copy where those exist.
        batch_size: Rows per batch, in training and in extraction.
    """

    rows: Sequence[str] = ()
    backbones: Sequence[str] = ()
    seeds: Sequence[int] = ()
    weights: Literal["v1", "v2", "timm"] = "v1"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.seeds, default=0) < 0:
            raise EmbedkitError(f"A seed must be zero or more, not {min(self.seeds)}.")


@dataclass(frozen=True, eq=False)
class Model:
    """An extraction, and the training before it if there is one.

    Attributes:
        dataset: The data that it runs on.
        spec: The backbone and its preprocessing.
        training: How it is fine-tuned. None leaves it frozen.
        precision: As the user asked for it.
    """

    dataset: Dataset
    spec: BackboneSpec
    training: Training | None
    precision: str

    @cached_property
    def key(self) -> str:
        """A digest of the dataset's name and the settings, which identifies the job."""
        settings = (asdict(self.spec), self.training and asdict(self.training), self.precision)
        return fingerprint(self.dataset.name, settings)

    @property
    def title(self) -> str:
        """A description for logs and dry runs."""
        if (training := self.training) is None:
            return f"{self.spec.name}, frozen"
        return f"{self.spec.name} on {training.partition}, balance {training.balance}, seed {training.seed}"

    @cached_property
    def stem(self) -> Path:
        """Its path under the jobs' folder, without a suffix.

        A cache is updated in place when its inputs change. A run is not, so its name depends on the inputs too.
        """
        if (training := self.training) is None:
            return Path(self.dataset.name, f"{slug(self.spec.name)}-{self.key[:8]}")
        files = [Path(self.spec.name).expanduser(), *self.spec.files]
        key = fingerprint(self.key, self.dataset.training_digest, paths_digest(files))
        words = f"{slug(self.spec.name)}-{training.partition}-{training.balance}-seed{training.seed}"
        return Path(self.dataset.name, f"{words}-{key[:12]}")

    @property
    def cache(self) -> Path:
        """The path of its cache, under the jobs' folder."""
        return self.stem.with_name(f"{self.stem.name}.h5")


@dataclass(frozen=True, eq=False)
class Probe:
    """One run of a method on a model's cache.

    Attributes:
        model: Whose features it uses.
        method: The method, with its settings applied.
        ablation: The change to the rows that it fits and tunes on.
        seed: The seed of the method and the ablation.
    """

    model: Model
    method: Method
    ablation: Ablation
    seed: int

    @cached_property
    def key(self) -> str:
        """A digest of the model, method, ablation and seed, which identifies the job."""
        return fingerprint(
            self.model.key, self.method.name, self.method.settings, asdict(self.ablation), self.seed
        )

    @property
    def folder(self) -> Path:
        """The path of its results, under the jobs' folder."""
        stem = self.model.stem
        return stem.with_name(f"{stem.name}-results") / f"{self.method.name}-seed{self.seed}-{self.key[:8]}"


@dataclass(frozen=True)
class Cell:
    """One seed of one line on one dataset.

    Attributes:
        line: The line of the recipe's table.
        seed: The seed of the training and the probe.
        model: The model that it needs.
        probe: The method to run. None where only the training's history is wanted.
    """

    line: Line
    seed: int
    model: Model
    probe: Probe | None


@dataclass(frozen=True)
class Plan:
    """All that one call of `reproduce` is to compute.

    Attributes:
        recipe: The table or figure to make.
        datasets: The data to run it on.
        choices: What the user changed about the recipe.
        cells: One for each dataset, seed and line that runs. Several may share a job.
    """

    recipe: Recipe
    datasets: Sequence[Dataset]
    choices: Overrides
    cells: Sequence[Cell]

    def jobs(self) -> list[tuple[Model, list[Probe]]]:
        """Each model once, with each of its probes once."""
        found: dict[str, tuple[Model, dict[str, Probe]]] = {}
        for cell in self.cells:
            model, probes = found.setdefault(cell.model.key, (cell.model, {}))
            if cell.probe:
                probes.setdefault(cell.probe.key, replace(cell.probe, model=model))
        return [(model, list(probes.values())) for model, probes in found.values()]


def make_plan(recipe: Recipe, datasets: Sequence[Dataset], choices: Overrides) -> Plan:
    """Expand a recipe into a cell for each dataset, seed and line.

    Args:
        recipe: The table or figure to make.
        datasets: The data to run it on.
        choices: What the user changes about the recipe.

    Raises:
        EmbedkitError: If a row's settings are invalid, or a chosen row or backbone matches nothing.
    """
    runnable = [line for line in recipe.lines if line.row.method or recipe.kind == "history"]
    for name in choices.rows:
        require_choice("row to run", name, dict.fromkeys(line.row.name for line in runnable))
    lines = [line for line in runnable if line.row.name in choices.rows or not choices.rows]
    by_row, by_dataset = _backbones(choices.backbones, [line.row for line in lines], datasets)
    mixed, cells = bool(lines) and len({dataset.kind for dataset in datasets}) > 1, []
    for dataset in datasets:
        # In a run over pictures and texts, each takes the options that suit it.
        inapplicable = [
            name for kind in KINDS.values() if mixed and kind is not dataset.kind for name in kind.options
        ]
        applicable = replace(choices, **dict.fromkeys(inapplicable))  # type: ignore[arg-type]
        for seed in dict.fromkeys(choices.seeds or recipe.seeds):
            for line in lines:
                row = line.row
                if row.backbone and by_row and row.name not in by_row:
                    continue
                with located(f"{recipe.name}, row {row.name!r}"):
                    own = by_row.get(row.name) or row.backbone
                    model = _model(row, dataset, seed, own, by_dataset.get(dataset.name), applicable)
                    cells.append(
                        Cell(
                            line, seed, model, _probe(row, model, seed) if recipe.kind == "methods" else None
                        )
                    )
    return Plan(recipe, datasets, choices, cells)


def _backbones(
    given: Sequence[str], rows: Sequence[Row], datasets: Sequence[Dataset]
) -> tuple[dict[str, str], dict[str, str]]:
    """The backbones that the user wants: by row, for rows that name their own, and by dataset for the others."""
    named = {row.name: row.backbone for row in rows if row.backbone}
    open_to = [dataset.name for dataset in datasets] if any(not row.backbone for row in rows) else []
    by_row: dict[str, str] = {}
    by_dataset: dict[str, str] = {}
    for text in given:
        left, _, right = text.partition("=")
        if right and not Path(text).exists():
            require_choice("row or dataset before the = of --backbone", left, [*named, *open_to, *BENCHMARKS])
            (by_row if left in named else by_dataset)[left] = right
        elif chosen := {row: name for row, name in named.items() if text in (row, name)}:
            by_row |= chosen
        elif not open_to:
            raise EmbedkitError(
                f"No row has the backbone {text!r}. Name a row, or replace a row's backbone as in "
                f"--backbone '{next(iter(named), 'ROW')}={text}'."
            )
        elif by_dataset.setdefault("", text) != text:
            raise EmbedkitError("Give one --backbone, or one for each dataset as in DATASET=NAME.")
    return by_row, {name: by_dataset.get(name, by_dataset.get("", "")) for name in open_to}


def _model(
    row: Row, dataset: Dataset, seed: int, own: str | None, chosen: str | None, choices: Overrides
) -> Model:
    """Settings come from the benchmark, then from the row, then from the user; the later wins."""
    benchmark = dataset.benchmark
    usual = benchmark.backbone if benchmark else _usual_backbone(dataset.kind.name)
    name, options = _with_weights(own or chosen or usual, choices.weights)
    options = {**options, **(benchmark.preprocessing if benchmark and not row.backbone else {})}
    for changes in (checked(FeatureOptions, row.preprocessing, "key"), given(choices.only(ModelOptions))):
        if "image_size" in changes:
            options.pop("resize", None)  # it belonged to the other size
        options |= {key: tuple(value) if isinstance(value, list) else value for key, value in changes.items()}
    spec, training = BackboneSpec(name, **options), None
    if row.train is not None:
        if "seed" in row.train:
            raise EmbedkitError("A row cannot set its seed. List the recipe's `seeds` instead.")
        settings = {
            **(benchmark.training if benchmark else {}),
            **row.train,
            **given(choices.only(Optimization)),
            "seed": seed,
        }
        training = build(Training, settings).with_defaults(dataset.kind.training)
    return Model(dataset, spec, training, choices.precision)


def _probe(row: Row, model: Model, seed: int) -> Probe:
    assert row.method
    benchmark, method = model.dataset.benchmark, find_method(row.method)
    papers = benchmark.method_settings if benchmark and model.training else {}
    settings = dict(papers.get(method.paper_settings or "", {}))
    settings |= row.settings_for.get(model.dataset.kind.name, {})
    settings |= row.settings_for.get(benchmark.name, {}) if benchmark else {}
    return Probe(model, method.using(**{**settings, **row.settings}), build(Ablation, row.ablation), seed)
