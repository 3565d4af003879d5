from typing import Annotated

from typer import Option

import embedkit
from embedkit.cli.shared import show


def command(
    output: Annotated[str, Option("--output", "-o", help="The folder for all that it makes.")] = "demo",
) -> None:
    """Train, extract and repair, on built-in data with a shortcut."""
    from embedkit.report.console import results_view

    show(results_view(embedkit.demo(output)))
    show(f"The data, run, cache and results are in {output}.")
