from typing import Annotated

from typer import Argument, Option

import embedkit
from embedkit.cli.shared import show


def command(
    results: Annotated[str, Argument(metavar="RESULTS", help="A folder that `probe` wrote.")],
    output: Annotated[str, Option("--output", "-o", help="The folder to write, such as repaired/.")],
    method: Annotated[str | None, Option("--method", "-m", help="By default, the recommended one.")] = None,
    seed: Annotated[int | None, Option(help="By default, the method's first.")] = None,
    backbone: Annotated[str | None, Option("--backbone", "-b", help="The model, if it has moved.")] = None,
    checkpoint: Annotated[str | None, Option(help="Its weights, if they have moved.")] = None,
    cache: Annotated[str | None, Option(help="The cache, if it has moved.")] = None,
    data: Annotated[str | None, Option(help="Some or all of the examples, if they have moved.")] = None,
    root: Annotated[
        str | None, Option(help="The folder that paths are relative to, if it has moved.")
    ] = None,
) -> None:
    """Write the model with its new head, in its own library's format."""
    done = embedkit.export(
        results,
        output,
        method,
        seed=seed,
        backbone=backbone,
        checkpoint=checkpoint,
        cache=cache,
        data=data,
        root=root,
    )
    result = done.result
    show(
        f"{output}: a {done.library} model with the head of {result.method}, seed {result.seed}. Test accuracy: "
        f"{result.test.worst_group_accuracy:.1%} on the worst group, {result.test.mean_accuracy:.1%} on average.\n"
        f"Loaded again, it predicts as the cache does on {done.agreed} of {done.checked} raw inputs. "
        "Its README.md shows how to load it."
    )
