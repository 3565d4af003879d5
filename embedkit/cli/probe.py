from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import embedkit
from embedkit.cli.shared import Json, listed, show, show_json
from embedkit.errors import EmbedkitError


def command(
    cache: Annotated[str, Argument(metavar="CACHE")],
    method: Annotated[
        list[str] | None, Option("--method", "-m", help="Repeatable. By default, the usual ones.")
    ] = None,
    seeds: Annotated[
        str | None, Option(help="As in 1,2,3. By default, those of each method's paper.")
    ] = None,
    setting: Annotated[
        list[str] | None, Option("--set", help="[METHOD.]NAME=VALUE, as in rates=0.01,0.1; repeatable.")
    ] = None,
    attribute: Annotated[
        list[str] | None, Option(help="Make groups from only this attribute; repeatable.")
    ] = None,
    choose_by: Annotated[str, Option(help="auto, worst-group, worst-class or inferred.")] = "auto",
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    output: Annotated[
        str | None, Option("--output", "-o", help="The results folder. By default results/NAME.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare last-layer methods by worst-group accuracy."""
    from embedkit.report.console import results_view

    output = output or str(Path("results", Path(cache).stem))
    results = embedkit.probe(
        cache,
        [name for names in method or () for name in names.split(",")],
        seeds=listed("--seeds", seeds, int) or (),
        settings=dict(map(_setting, setting or ())),
        attributes=attribute or (),
        choose_by=choose_by,
        device=device,
        output=output,
    )
    if json:
        show_json(results.to_dict())
    else:
        show(results_view(results))
        show(f"Heads and results are in {output}.")


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise EmbedkitError(
            f"--set takes NAME=VALUE, not {text!r}. `embedkit list methods --json` shows the names."
        )
    values = [_value(part.strip()) for part in value.split(",")]
    return name.strip(), values if len(values) > 1 else values[0]


def _value(word: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return {"true": True, "false": False}.get(word.lower(), word)
