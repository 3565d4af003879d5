from typing import Annotated

from typer import Argument

import embedkit
from embedkit.cli.shared import Json, show, show_json


def command(
    what: Annotated[str, Argument(help="backbones, benchmarks, methods or recipes.")], json: Json = False
) -> None:
    """List backbones, benchmarks, methods or recipes."""
    from embedkit.report.console import catalog_view

    entries = embedkit.list_catalog(what)
    if json:
        show_json(entries)
    else:
        show(catalog_view(entries))
