from typing import Annotated, Any

from typer import Argument, Option

import embedkit
from embedkit.cli.shared import data_options, show, with_options


@with_options(data=data_options)
def command(
    data: Any,
    features: Annotated[
        str, Argument(metavar="FEATURES.npy", help="Rows × width; row i belongs to row i of DATA.")
    ],
    output: Annotated[str, Option("--output", "-o", help="The cache to write, such as cache/x.h5.")],
) -> None:
    """Make a cache from features computed elsewhere."""
    cache = embedkit.import_features(features, data, output)
    show(f"{output}: {len(cache.about.rows):,} rows × {cache.about.width:,} features")
