from typing import Annotated, Any

from typer import Option

import embedkit
from embedkit.cli.shared import (
    BackboneName,
    Ray,
    backbone_options,
    compute_options,
    data_options,
    listed,
    show,
    with_options,
)


@with_options(data=data_options, model=backbone_options, compute=compute_options)
def command(
    data: Any,
    model: dict[str, Any],
    compute: dict[str, Any],
    backbone: BackboneName,
    output: Annotated[str, Option("--output", "-o", help="The cache to write, such as cache/x.h5.")],
    early: Annotated[
        list[str] | None, Option(help="An early-stopped checkpoint of the same model; repeatable.")
    ] = None,
    classes: Annotated[
        str | None, Option(help="The class of each of the model's outputs, in order, as A,B.")
    ] = None,
    head: Annotated[bool, Option(help="Keep the model's own head, if it predicts these classes.")] = True,
    pooling: Annotated[
        str | None, Option(help="cls, mean, max, last or pooler, instead of the model's own.")
    ] = None,
    compile: Annotated[
        bool | None, Option(help="Use torch.compile. By default, for long CPU jobs in bfloat16.")
    ] = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out pictures that cannot be read.")
    ] = False,
    ray: Ray = None,
) -> None:
    """Run a backbone once and cache its features."""
    cache = embedkit.extract(
        data,
        backbone,
        output,
        early=early or (),
        classes=listed("--classes", classes, str),
        head=head,
        pooling=pooling,
        compile=compile,
        skip_unreadable=skip_unreadable,
        ray=ray,
        **model,
        **compute,
    )
    show(f"{output}: {len(cache.about.rows):,} rows × {cache.about.width:,} features")
