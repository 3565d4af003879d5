from typing import Annotated

from typer import Argument, Option

import embedkit
from embedkit.cli.annotate import MovedData
from embedkit.cli.shared import show


def command(
    results: Annotated[list[str], Argument(metavar="RESULTS...", help="Folders that `probe` wrote.")],
    output: Annotated[str, Option("--output", "-o", help="The page.")] = "report.html",
    examples: Annotated[bool, Option(help="Show pictures, texts and ids of single rows.")] = True,
    cache: Annotated[str | None, Option(help="The results' cache, if it has moved.")] = None,
    data: MovedData = None,
) -> None:
    """Write the verdict and its evidence as one self-contained page."""
    show(
        f"The report is {embedkit.write_report(results, output, examples=examples, cache=cache, data=data)}."
    )
