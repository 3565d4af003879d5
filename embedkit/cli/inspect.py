from typing import Annotated, Any

from typer import Option

import embedkit
from embedkit.cli.shared import Json, data_options, show, show_json, with_options


@with_options(data=data_options)
def command(
    data: Any,
    verify: Annotated[bool, Option("--verify", help="Check every checksum of a cache.")] = False,
    json: Json = False,
) -> None:
    """Count the groups of a data set or a cache."""
    from embedkit.report.console import inspection_view

    facts = embedkit.inspect(data, verify=verify)
    if json:
        show_json(facts)
    else:
        show(inspection_view(facts))
