from functools import partial
from typing import Annotated, Any

from typer import Argument, Exit, Option

import embedkit
from embedkit.cli.shared import (
    Ray,
    backbone_options,
    compute_options,
    data_options,
    listed,
    show,
    show_json,
    with_options,
)
from embedkit.errors import EmbedkitError


@with_options(reading=partial(data_options, ""), model=backbone_options, compute=compute_options)
def command(
    reading: Any,
    model: dict[str, Any],
    compute: dict[str, Any],
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A name from `list recipes`, or a TOML file.")],
    data: Annotated[
        list[str] | None, Option(help="Your own manifest, or BENCHMARK:DIR; repeatable.", metavar="DATA")
    ] = None,
    data_folder: Annotated[str, Option(help="Without --data: where `download` put the benchmarks.")] = "data",
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the jobs, downloads and disk; run nothing.")
    ] = False,
    dataset: Annotated[list[str] | None, Option(help="Run only this dataset; repeatable.")] = None,
    row: Annotated[list[str] | None, Option(help="Run only the row of this name; repeatable.")] = None,
    seeds: Annotated[str | None, Option(help="As in 1 or 1,2,3. By default, the recipe's.")] = None,
    backbone: Annotated[
        list[str] | None,
        Option(
            "--backbone",
            "-b",
            help="The model to fine-tune: NAME or DATASET=NAME. In a table of backbones, one to run: "
            "ROW, or ROW=NAME to replace it. Repeatable.",
        ),
    ] = None,
    weights: Annotated[
        str, Option(help="For torchvision's models: v1, or v2 or timm where they exist.")
    ] = "v1",
    epochs: Annotated[int | None, Option(help="The epochs of fine-tuning.")] = None,
    output: Annotated[
        str, Option("--output", "-o", help="The folder of tables, plots and jobs.")
    ] = "reproduced",
    json: Annotated[bool, Option("--json", help="Print a dry run as one JSON document.")] = False,
    ray: Ray = None,
) -> None:
    """Make a table or figure of the papers, on their benchmarks or on your data."""
    from embedkit.report.outlook import outlook_view
    from embedkit.report.recipe_tables import reproduction_view

    if json and not dry_run:
        raise EmbedkitError("--json goes with --dry-run. A real run writes its figures to a CSV file.")
    found = embedkit.reproduce(
        recipe,
        data or (),
        datasets=dataset or (),
        rows=row or (),
        backbones=backbone or (),
        seeds=listed("--seeds", seeds, int) or (),
        weights=weights,
        output=output,
        data_folder=data_folder,
        reading=reading,
        dry_run=dry_run,
        ray=ray,
        epochs=epochs,
        **model,
        **compute,
    )
    if dry_run:
        return show_json(found) if json else show(outlook_view(found))
    show(reproduction_view(found))
    show(f"Wrote {', '.join(map(str, found.files))}.")
    if found.failures:
        raise Exit(1)
