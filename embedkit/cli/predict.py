import inspect
from typing import Annotated, Any

from typer import Argument, Option

import embedkit
from embedkit.cli.shared import compute_options, data_options, show, with_options

ABOUT_LABELS = (
    "attribute",
    "label_column",
    "split_column",
    "split_seed",
    "allow_overlap",
    "subject",
    "held_out",
)


def input_options(**given: Any) -> Any:
    return data_options(**given)


input_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        option
        for name, option in inspect.signature(data_options).parameters.items()
        if name not in ABOUT_LABELS
    ]
)


@with_options(data=input_options, compute=compute_options)
def command(
    data: Any,
    compute: dict[str, Any],
    model: Annotated[str, Argument(metavar="MODEL", help="A folder that `export` or `train` wrote.")],
    output: Annotated[str, Option("--output", "-o", help="The CSV file to write.")],
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave the rows of unreadable pictures without a prediction.")
    ] = False,
) -> None:
    """Classify new pictures or texts. DATA needs no labels, and may be a plain folder of pictures."""
    found = embedkit.predict(model, data, output, skip_unreadable=skip_unreadable, **compute)
    show(f"{output}: {len(found.ids) - len(found.unreadable):,} predictions")
