"""`reproduce`: run a recipe, and write its table and plots beside the published figures."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedkit.errors import EmbedkitError
from embedkit.progress import log
from embedkit.report.recipe_plots import write_plots
from embedkit.report.recipe_tables import write_tables
from embedkit.report.reproduction import Reproduction
from embedkit.runs.reproduce.datasets import Dataset, find_datasets
from embedkit.runs.reproduce.gather import gather
from embedkit.runs.reproduce.jobs import run_jobs
from embedkit.runs.reproduce.outlook import outlook
from embedkit.runs.reproduce.plan import Choices, make_plan
from embedkit.store.manifest import Data
from embedkit.store.recipes import read_recipe


def reproduce(
    recipe: str | Path,
    data: Any = (),
    *,
    attributes: Sequence[str] = (),
    datasets: Sequence[str] = (),
    rows: Sequence[str] = (),
    backbones: Sequence[str | Path] = (),
    seeds: Sequence[int] = (),
    weights: str = "v1",
    output: str | Path = "reproduced",
    data_folder: str | Path = "data",
    reading: Data | None = None,
    dry_run: bool = False,
    ray: str | None = None,
    **options: Any,
) -> Any:
    """Run a recipe's jobs under `output`, and return its `Reproduction`. A dry run returns a dict of what it takes.

    `data` is one DATA or a list; by default the recipe's benchmarks are looked for in `data_folder`. `reading`
    is a `Data` whose options apply to all of them. `datasets`, `rows` and `seeds` narrow the run.
    A backbone is NAME, ROW=NAME or DATASET=NAME. `options` are those of `train`, such as `epochs` or `device`.
    `ray` is "local", "auto" or a cluster's address, to share the jobs among Ray's workers.
    """
    found, output = read_recipe(recipe), Path(output).expanduser()
    reading = replace(reading or Data(""), **({"attributes": attributes} if attributes else {}))  # type: ignore[arg-type]
    wanted = find_datasets(found, data, reading, _listed(datasets), Path(data_folder).expanduser())
    given = {name: value for name, value in options.items() if value not in (None, "auto")}
    choices = Choices(_listed(rows), _listed(backbones), seeds, weights, given)
    if dry_run:
        return outlook(make_plan(found, wanted, choices), output / "jobs")
    named = bool(datasets) or not (isinstance(data, list | tuple) and not data)
    plan = make_plan(found, _present(wanted, insist=named), choices)
    for dataset in plan.datasets if plan.cells else ():
        dataset.require_usable()
    reproduction = gather(plan, run_jobs(plan, output / "jobs", ray))
    if not any(block.ran for block in reproduction.blocks):
        raise EmbedkitError(f"Nothing of {found.name} could be run. " + "".join(reproduction.failures[:1]))
    others = [dataset.name for dataset in plan.datasets if dataset.name not in found.datasets]
    return _written(reproduction, output / "-".join([found.name, *others]))


def _listed(names: Sequence[str | Path] | Path) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | Path) else names)]


def _present(datasets: Sequence[Dataset], insist: bool) -> list[Dataset]:
    absent = [dataset.how_to_get for dataset in datasets if not dataset.present]
    if absent and (insist or len(absent) == len(datasets)):
        raise EmbedkitError("\n  ".join(absent))
    for message in absent:
        log.warning("%s Its cells stay empty.", message)
    return [dataset for dataset in datasets if dataset.present]


def _written(reproduction: Reproduction, stem: Path) -> Reproduction:
    return replace(reproduction, files=(*write_tables(reproduction, stem), *write_plots(reproduction, stem)))
