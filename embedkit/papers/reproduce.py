"""`reproduce`: run a recipe, and write its table and plots beside the published figures."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from embedkit.config import DataOptions, takes
from embedkit.data.manifest import Data
from embedkit.data.reading import as_data
from embedkit.errors import EmbedkitError
from embedkit.papers.datasets import Dataset, find_datasets
from embedkit.papers.dry_run import describe_plan
from embedkit.papers.gather import Reproduction, gather
from embedkit.papers.jobs import run_jobs
from embedkit.papers.plan import Overrides, make_plan
from embedkit.papers.plots import write_plots
from embedkit.papers.recipes import read_recipe
from embedkit.papers.tables import write_tables
from embedkit.progress import log


@dataclass(frozen=True)
class ReproduceOptions(Overrides):
    """The parameters of `reproduce`.

    Attributes:
        recipe: A name from `embedkit list recipes`, or a TOML file.
        data: Your own manifests, or BENCHMARK:DIR. By default, the recipe's benchmarks in the data folder.
        attributes: Columns of that data whose values divide the classes into groups.
        reading: A `Data` whose options apply to all of that data.
        data_folder: Where `download` put the benchmarks.
        datasets: Run only these datasets.
        output: The folder of tables, plots and jobs.
        dry_run: List the jobs, the downloads and the disk space, and run nothing.
        ray: Share the jobs among Ray's workers: local, auto or a cluster's HOST:PORT.
    """

    recipe: str | Path
    data: Any = ()
    _: KW_ONLY
    attributes: Sequence[str] = ()
    reading: Data | None = None
    data_folder: str | Path = "data"
    datasets: Sequence[str] = ()
    output: str | Path = "reproduced"
    dry_run: bool = False
    ray: str | None = None


@takes(ReproduceOptions)
def reproduce(options: ReproduceOptions) -> Any:
    """Make a table or figure of the papers, on their benchmarks or on your data.

    Finished jobs are reused. Options of training and preprocessing override the recipe's own.

    Args:
        options: The parameters.

    Returns:
        A `Reproduction` with the figures and the files written. For a dry run, a dictionary of what it would take.

    Raises:
        EmbedkitError: If the recipe is faulty, or none of its jobs can run.
    """
    recipe, output = read_recipe(options.recipe), Path(options.output).expanduser()
    data, ray = options.data, options.ray
    reading = as_data(options.reading or "", DataOptions(attributes=options.attributes))
    wanted = find_datasets(
        recipe, data, reading, _listed(options.datasets), Path(options.data_folder).expanduser()
    )
    choices = options.part(Overrides, rows=_listed(options.rows), backbones=_listed(options.backbones))
    if options.dry_run:
        return describe_plan(make_plan(recipe, wanted, choices), output / "jobs")
    named = bool(options.datasets) or not (isinstance(data, list | tuple) and not data)
    plan = make_plan(recipe, _present(wanted, insist=named), choices)
    for dataset in plan.datasets if plan.cells else ():
        dataset.require_usable()
    reproduction = gather(plan, run_jobs(plan, output / "jobs", ray))
    if not any(block.ran for block in reproduction.blocks):
        raise EmbedkitError(f"No job of {recipe.name} could be run. " + "".join(reproduction.failures[:1]))
    others = [dataset.name for dataset in plan.datasets if dataset.name not in recipe.datasets]
    return _written(reproduction, output / "-".join([recipe.name, *others]))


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
