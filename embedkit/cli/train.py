from typing import Annotated, Any

from typer import Option

import embedkit
from embedkit.cli.shared import (
    BackboneName,
    backbone_options,
    compute_options,
    data_options,
    show,
    with_options,
)


def training_options(
    epochs: Annotated[int | None, Option(help="By default 10 for pictures and 3 for texts.")] = None,
    balance: Annotated[str, Option(help="classes (sample them equally) or none.")] = "classes",
    partition: Annotated[
        str, Option(help="train, train+held-out, free-lunch or free-lunch+held-out.")
    ] = "train",
    seed: int = 1,
    optimizer: Annotated[
        str | None, Option(help="sgd or adamw. By default sgd for pictures, adamw for texts.")
    ] = None,
    rate: Annotated[
        float | None, Option(help="The learning rate. By default 3e-3 for sgd, 5e-5 for adamw.")
    ] = None,
    momentum: Annotated[float, Option(help="For sgd.")] = 0.9,
    decay: Annotated[float, Option(help="The weight decay.")] = 1e-4,
    schedule: Annotated[
        str | None, Option(help="cosine (the default for pictures), linear (texts) or constant.")
    ] = None,
    augment: Annotated[str, Option(help="For pictures: crop-flip, crop or none.")] = "crop-flip",
) -> dict[str, Any]:
    return locals()


@with_options(data=data_options, training=training_options, model=backbone_options, compute=compute_options)
def command(
    data: Any,
    training: dict[str, Any],
    model: dict[str, Any],
    compute: dict[str, Any],
    backbone: BackboneName,
    output: Annotated[str, Option("--output", "-o", help="The run's folder, such as runs/erm.")],
) -> None:
    """Fine-tune a backbone by ERM, keeping early checkpoints."""
    embedkit.train(data, backbone, output, **training, **model, **compute)
    show(f"{output}: finished. Give it to `embedkit extract` as the --backbone.")
