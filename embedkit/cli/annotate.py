from shlex import join
from typing import Annotated

from typer import Argument, Option

import embedkit
from embedkit.cli.shared import show

Labels = Annotated[
    list[str] | None, Option(metavar="FILE", help="Answers to an earlier `annotate`; repeatable.")
]
LabelsEncoding = Annotated[str, Option(help="The text encoding of the --labels files.")]
MovedData = Annotated[
    str | None, Option("--data", metavar="DATA", help="The cache's manifest or folder, if it has moved.")
]


def command(
    cache: Annotated[str, Argument(metavar="CACHE")],
    n: Annotated[int, Option("-n", help="How many rows to ask about.")] = 100,
    output: Annotated[str, Option("--output", "-o", help="The CSV; the page goes beside it.")] = "todo.csv",
    labels: Labels = None,
    encoding: LabelsEncoding = "utf-8",
    data: MovedData = None,
    ids_only: Annotated[bool, Option("--ids-only", help="Write no inputs and no page.")] = False,
    seed: Annotated[int, Option(help="The seed of the dropout.")] = 1,
) -> None:
    """Ask for the few labels that help most, in a CSV and an offline page."""
    asked = embedkit.annotate(
        cache, n, output, labels=labels or (), encoding=encoding, data=data, ids_only=ids_only, seed=seed
    )
    files = [word for name in [*(labels or ()), str(asked.table)] for word in ("--labels", name)]
    show(
        f"Picked the {len(asked.ids):,} unlabelled rows where {asked.picked_by} most disagrees with the model."
    )
    page = (
        f"Open {asked.page} in a browser and save its answers as {asked.table}, or fill"
        if asked.page
        else "Fill"
    )
    show(f"{page} in the column 'label' of {asked.table}. Then run:")
    show(f"  embedkit probe {join([cache, *files])}")
