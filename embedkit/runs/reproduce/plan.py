"""From a recipe's lines to jobs. A job's name follows from its settings, so tables share their jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.catalog.methods import find_method
from embedkit.catalog.protocol import WEIGHTS, method_settings, usual_backbone, with_weights
from embedkit.core.ablations import Ablation
from embedkit.core.task import Method
from embedkit.errors import EmbedkitError, require_choice
from embedkit.nets.options import ONLY_FOR, BackboneSpec, Compute, Training, share_out
from embedkit.runs.reproduce.datasets import Dataset, slug
from embedkit.store.digests import fingerprint, paths_digest
from embedkit.store.recipes import Line, Recipe, Row
from embedkit.store.typed import build, located


@dataclass(frozen=True)
class Choices:
    """What the user changes about a recipe."""

    rows: Sequence[str] = ()
    backbones: Sequence[str] = ()  # NAME, ROW=NAME or DATASET=NAME
    seeds: Sequence[int] = ()
    weights: str = "v1"
    options: Mapping[str, Any] = field(default_factory=dict)  # of Training, BackboneSpec and Compute

    def __post_init__(self) -> None:
        require_choice("weights", self.weights, WEIGHTS)
        if fixed := {"seed", "partition", "balance"} & set(self.options):
            raise EmbedkitError(f"The recipe sets {min(fixed)}. Give `seeds`, or write a recipe of your own.")
        if min(self.seeds, default=0) < 0:
            raise EmbedkitError(f"A seed must be zero or more, not {min(self.seeds)}.")

    @cached_property
    def shares(self) -> list[dict[str, Any]]:
        return share_out(dict(self.options), Training, BackboneSpec, Compute)

    @property
    def compute(self) -> Compute:
        return Compute(**self.shares[2], batch_size=self.options.get("batch_size"))


@dataclass(frozen=True, eq=False)
class Model:
    """An extraction, and the training before it if there is one."""

    dataset: Dataset
    spec: BackboneSpec
    training: Training | None
    precision: str

    @cached_property
    def key(self) -> str:
        settings = (asdict(self.spec), self.training and asdict(self.training), self.precision)
        return fingerprint(self.dataset.name, settings)

    @property
    def title(self) -> str:
        if (training := self.training) is None:
            return f"{self.spec.name}, frozen"
        return f"{self.spec.name} on {training.partition}, balance {training.balance}, seed {training.seed}"

    @cached_property
    def stem(self) -> Path:
        """Under the jobs' folder. A cache mends itself when its inputs change; a run needs a new name."""
        if (training := self.training) is None:
            return Path(self.dataset.name, f"{slug(self.spec.name)}-{self.key[:8]}")
        files = [Path(self.spec.name).expanduser(), *self.spec.files]
        key = fingerprint(self.key, self.dataset.training_digest, paths_digest(files))
        words = f"{slug(self.spec.name)}-{training.partition}-{training.balance}-seed{training.seed}"
        return Path(self.dataset.name, f"{words}-{key[:12]}")

    @property
    def cache(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.h5")


@dataclass(frozen=True, eq=False)
class Probe:
    model: Model
    method: Method
    ablation: Ablation
    seed: int

    @cached_property
    def key(self) -> str:
        return fingerprint(
            self.model.key, self.method.name, self.method.settings, asdict(self.ablation), self.seed
        )

    @property
    def folder(self) -> Path:
        stem = self.model.stem
        return stem.with_name(f"{stem.name}-results") / f"{self.method.name}-seed{self.seed}-{self.key[:8]}"


@dataclass(frozen=True)
class Cell:
    """One seed of one line on one dataset."""

    line: Line
    seed: int
    model: Model
    probe: Probe | None  # None where only the training's history is wanted


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    datasets: Sequence[Dataset]
    choices: Choices
    cells: Sequence[Cell]

    def jobs(self) -> list[tuple[Model, list[Probe]]]:
        """Each model once, with each of its probes once."""
        found: dict[str, tuple[Model, dict[str, Probe]]] = {}
        for cell in self.cells:
            model, probes = found.setdefault(cell.model.key, (cell.model, {}))
            if cell.probe:
                probes.setdefault(cell.probe.key, replace(cell.probe, model=model))
        return [(model, list(probes.values())) for model, probes in found.values()]


def make_plan(recipe: Recipe, datasets: Sequence[Dataset], choices: Choices) -> Plan:
    runnable = [line for line in recipe.lines if line.row.method or recipe.kind == "history"]
    for name in choices.rows:
        require_choice("row to run", name, dict.fromkeys(line.row.name for line in runnable))
    lines = [line for line in runnable if line.row.name in choices.rows or not choices.rows]
    by_row, by_dataset = _backbones(choices.backbones, [line.row for line in lines], datasets)
    mixed, cells = bool(lines) and len({dataset.kind for dataset in datasets}) > 1, []
    for dataset in datasets:
        # In a run over pictures and texts, each takes the options that suit it.
        unsuited = ONLY_FOR["picture" if dataset.kind == "text" else "text"] if mixed else ()
        suited = replace(choices, options={k: v for k, v in choices.options.items() if k not in unsuited})
        for seed in dict.fromkeys(choices.seeds or recipe.seeds):
            for line in lines:
                row = line.row
                if row.backbone and by_row and row.name not in by_row:
                    continue
                with located(f"{recipe.name}, row {row.name!r}"):
                    own = by_row.get(row.name) or row.backbone
                    model = _model(row, dataset, seed, own, by_dataset.get(dataset.name), suited)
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
    row: Row, dataset: Dataset, seed: int, own: str | None, given: str | None, choices: Choices
) -> Model:
    """Settings come from the benchmark, then from the row, then from the user; the later wins."""
    benchmark, (training_options, spec_options, _) = dataset.benchmark, choices.shares
    usual = benchmark.backbone if benchmark else usual_backbone(dataset.kind)
    name, steps = with_weights(own or given or usual, choices.weights)
    steps = {**steps, **(benchmark.preprocessing if benchmark and not row.backbone else {})}
    for changes in (row.preprocessing, spec_options):
        if "image_size" in changes:
            steps.pop("resize", None)  # it belonged to the other size
        steps |= {key: str(value) if isinstance(value, Path) else value for key, value in changes.items()}
    spec, training = build(BackboneSpec, {**steps, "name": name}), None
    if row.train is not None:
        if "seed" in row.train:
            raise EmbedkitError("A row cannot set its seed. List the recipe's `seeds` instead.")
        settings = {
            **(benchmark.training if benchmark else {}),
            **row.train,
            **training_options,
            "seed": seed,
        }
        training = build(Training, settings).settled(dataset.kind)
    return Model(dataset, spec, training, choices.compute.precision)


def _probe(row: Row, model: Model, seed: int) -> Probe:
    assert row.method
    benchmark = model.dataset.benchmark
    settings = dict(method_settings(benchmark, row.method) if benchmark and model.training else {})
    settings |= row.settings_for.get(model.dataset.kind or "", {})
    settings |= row.settings_for.get(benchmark.name, {}) if benchmark else {}
    method = find_method(row.method).using(**{**settings, **row.settings})
    return Probe(model, method, build(Ablation, row.ablation), seed)
