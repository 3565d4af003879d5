import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import embedkit
from embedkit.cli.annotate import Labels, LabelsEncoding
from embedkit.cli.shared import Json, listed, printable, show, show_json
from embedkit.errors import EmbedkitError

if TYPE_CHECKING:
    from embedkit.store.results import Comparison, Results

GATE_FAILED = 3  # an error exits with 1, and a wrong option with 2


def command(
    caches: Annotated[list[str], Argument(metavar="CACHE...", help="Several are compared with the first.")],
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
    labels: Labels = None,
    encoding: LabelsEncoding = "utf-8",
    recommend: Annotated[
        bool, Option(help="Recommend one of several methods, at the cost of three more fits of each.")
    ] = True,
    fail_under: Annotated[
        float | None,
        Option(
            help=f"Exit with {GATE_FAILED} if test worst-group accuracy is under this fraction, as in 0.8."
        ),
    ] = None,
    choose_by: Annotated[str, Option(help="auto, worst-group, worst-class or inferred.")] = "auto",
    device: Annotated[str, Option(help="cpu, cuda, or auto: a GPU for long sweeps only.")] = "auto",
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            help="The results folder. By default results/NAME, or with -m results/NAME-METHOD.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Audit a model by group, compare last-layer methods, and recommend one."""
    from embedkit.report.console import comparison_view, results_view

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise EmbedkitError(f"--fail-under takes a fraction from 0 to 1, as in 0.8, not {fail_under:g}.")
    options: dict[str, Any] = {
        "methods": [name for names in method or () for name in names.split(",")],
        "seeds": listed("--seeds", seeds, int) or (),
        "settings": dict(map(_setting, setting or ())),
        "attributes": attribute or (),
        "labels": labels or (),
        "encoding": encoding,
        "recommend": recommend,
        "choose_by": choose_by,
        "device": device,
    }
    # A quick look at one method must not replace the results of a whole comparison.
    named = list(dict.fromkeys(options["methods"]))
    found: Results | Comparison
    if len(caches) == 1:
        output = output or str(
            _unclaimed(Path("results", "-".join([Path(caches[0]).stem, *named])), caches[0])
        )
        found = results = embedkit.probe(caches[0], output=output, **options)
        view, gated = results_view(results), [results]
    else:
        if not output:
            output = str(Path("results", "-".join(named)))
            for cache in caches:
                _unclaimed(Path(output, Path(cache).stem), cache)
        found = comparison = embedkit.compare(caches, output=output, **options)
        view = comparison_view(comparison)
        gated = [part for name, part in comparison.results.items() if comparison.best in (name, None)]
    if json:
        show_json(found.to_dict())
    else:
        show(view)
        show(f"Heads and results are in {output}.")
    if fail_under is not None:
        _gate(gated, fail_under)


def _unclaimed(folder: Path, cache: str) -> Path:
    """A folder that the user did not name must not hold the results of another cache."""
    from embedkit.store.results import require_replaceable

    require_replaceable(folder, Path(cache))
    return folder


def _gate(gated: "list[Results]", least: float) -> None:
    if failures := [failure for results in gated for failure in results.failures(least)]:
        print(printable("\n".join(f"Failed: {failure}" for failure in failures[:2])), file=sys.stderr)
        raise Exit(GATE_FAILED)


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
