import shlex
from typing import Annotated

from typer import Argument, Option

import embedkit


def command(
    benchmark: Annotated[str, Argument(help="A name from `embedkit list benchmarks`.")],
    output: Annotated[
        str | None, Option("--output", "-o", help="The folder for its files; by default under data/.")
    ] = None,
) -> None:
    """Fetch a benchmark, or learn which files to put where."""
    data = f"{benchmark}:{embedkit.download(benchmark, output)}"
    print(f"Ready. Check it with: embedkit inspect {shlex.quote(data)}")
