"""The commands. Each calls its function of the `embedkit` package, and prints what that returns."""

import json as json_module
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from typer import Exit

import embedkit
from embedkit.cli.parsing import Verb
from embedkit.errors import EmbedkitError

Options = dict[str, Any]

GATE_FAILED = 3  # an error exits with 1, and a wrong option with 2
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The data options that concern labels and splits, which `predict` does not offer.
LABEL_OPTIONS = (
    "attributes",
    "label_column",
    "split_column",
    "split_seed",
    "allow_overlap",
    "subject",
    "held_out",
    "one_hot",
    "label_from_name",
    "map_labels",
    "bins",
    "val_from",
)


def printable(text: str) -> str:
    """Replace the control characters in a text, so that a class name cannot send commands to the terminal.

    Args:
        text: What is to be printed.
    """
    return CONTROL.sub("\ufffd", text)


def _show(view: Any) -> None:
    from rich.console import Console
    from rich.segment import Segments

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(
        Segments(part._replace(text=printable(part.text)) for part in console.render(view)), crop=False
    )


def _show_json(document: Any) -> None:
    print(json_module.dumps(document, indent=1, default=str))


def _demo(options: Options) -> None:
    from embedkit.report.console import results_view

    _show(results_view(embedkit.demo(**options)))
    _show(f"Open {Path(options['output'], 'report.html')} to see what the model failed on.")


def _repair(options: Options, json: bool = False) -> None:
    """Print the findings and the verdict.

    Args:
        options: Those of `repair`.
        json: Print one JSON document instead of tables.
    """
    from embedkit.report.console import findings_view, results_view

    done = embedkit.repair(**options)
    if json:
        return _show_json(done.to_dict())
    _show(results_view(done.results))
    _show("")
    _show(findings_view(done.findings))
    _show(
        f"The report is {done.report}. The model, with the head of {done.model.result.method}, is {done.model.folder}."
    )


def _discover(options: Options, json: bool = False) -> None:
    """Print the slices.

    Args:
        options: Those of `discover`.
        json: Print one JSON document instead of a table.
    """
    from embedkit.report.console import findings_view

    findings = embedkit.discover(**options)
    if json:
        return _show_json(findings.to_dict())
    _show(findings_view(findings))
    if "output" in options:
        _show(f"The inferred groups are in {options['output']}.")


def _inspect(options: Options, json: bool = False) -> None:
    """Print the counts.

    Args:
        options: Those of `inspect`.
        json: Print one JSON document instead of tables.
    """
    from embedkit.report.console import inspection_view

    facts = embedkit.inspect(**options)
    return _show_json(facts) if json else _show(inspection_view(facts))


def _train(options: Options) -> None:
    embedkit.train(**options)
    _show(f"{options['output']}: finished. Give it to `embedkit extract` as the --backbone.")


def _show_cache(cache: Any) -> None:
    _show(f"{cache.path}: {len(cache.about.rows):,} rows × {cache.about.width:,} features")


def _probe(
    options: Options, output: str | None = None, fail_under: float | None = None, json: bool = False
) -> None:
    """Probe one cache or compare several, then apply the gate.

    Args:
        options: Those of `compare`.
        output: The results folder. By default results/NAME, or with --method results/NAME-METHOD.
        fail_under: Exit with 3 unless on test every group reaches this accuracy, or --metric this value, as in 0.8.
        json: Print one JSON document instead of tables.
    """
    from embedkit.report.console import comparison_view, results_view
    from embedkit.store.results_file import require_replaceable

    _require_fraction(fail_under)
    caches, named = list(map(Path, options.pop("caches"))), list(dict.fromkeys(options.get("methods", ())))
    several = len(caches) > 1
    if not output:  # a run of one method must not replace the results of a whole comparison
        output = str(Path("results", "-".join(named if several else [caches[0].stem, *named])))
        for cache in caches:
            require_replaceable(Path(output, cache.stem if several else ""), cache)
    found: Any
    if several:
        found = embedkit.compare(caches, output=output, **options)
        view = comparison_view(found)
        gated = [part for name, part in found.results.items() if found.best in (name, None)]
    else:
        found = embedkit.probe(caches[0], output=output, **options)
        view, gated = results_view(found), [found]
    if json:
        _show_json(found.to_dict())
    else:
        _show(view)
        _show(f"Heads and results are in {output}.")
    _gate(gated, fail_under)


def _evaluate(options: Options, fail_under: float | None = None, json: bool = False) -> None:
    """Print the scores, then apply the gate.

    Args:
        options: Those of `evaluate`.
        fail_under: Exit with 3 unless every group reaches this accuracy, or --metric this value, as in 0.8.
        json: Print one JSON document instead of tables.
    """
    from embedkit.report.console import results_view

    _require_fraction(fail_under)
    found = embedkit.evaluate(**options)
    if json:
        _show_json(found.to_dict())
    else:
        _show(results_view(found))
        _show(
            f"The report is {options['output']}."
            if "output" in options
            else "Add -o audit.html for a report."
        )
    _gate([found], fail_under)


def _require_fraction(fail_under: float | None) -> None:
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise EmbedkitError(f"--fail-under takes a fraction from 0 to 1, as in 0.8, not {fail_under:g}.")


def _gate(gated: list[Any], fail_under: float | None) -> None:
    if fail_under is not None and (failures := [why for part in gated for why in part.failures(fail_under)]):
        print(printable("\n".join(f"Failed: {failure}" for failure in failures[:2])), file=sys.stderr)
        raise Exit(GATE_FAILED)


def _annotate(options: Options) -> None:
    asked = embedkit.annotate(**options)
    files = [word for name in [*options.get("labels", ()), str(asked.table)] for word in ("--labels", name)]
    page = (
        f"Open {asked.page} in a browser and save its answers as {asked.table}, or fill"
        if asked.page
        else "Fill"
    )
    if asked.at_random:
        _show(
            f"Drew {asked.at_random:,} of the rows that stand for deployment at random, so that they can judge."
        )
    if asked.picked_by and (picked := len(asked.ids) - asked.at_random):
        _show(f"Picked the {picked:,} unlabelled rows where {asked.picked_by} most disagrees with the model.")
    elif not asked.picked_by:
        _show(f"Drew {len(asked.ids):,} val rows at random, with more of those that the model fails on.")
    _show(f"{page} in the column {options.get('attribute', 'label')!r} of {asked.table}. Then run:")
    target = ["--target", options["target"]] if options["target"] != "auto" else []
    _show(f"  embedkit probe {shlex.join([options['cache'], *files, *target])}")


def _export(options: Options) -> None:
    done = embedkit.export(**options)
    result = done.result
    model = "an ONNX model" if done.format == "onnx" else f"a {done.library} model"
    group = "worst group that is large enough to judge" if result.test.small_groups else "worst group"
    _show(
        f"{options['output']}: {model} with the head of {result.method}, seed {result.seed}. Test "
        f"accuracy: {result.test.worst_group_accuracy:.1%} on the {group}, {result.test.mean_accuracy:.1%} on "
        f"average.\nAfter reloading, its predictions match the cache's on {done.agreed} of {done.checked} raw inputs. "
        "Its README.md shows how to load it."
    )


def _predict(options: Options) -> None:
    found = embedkit.predict(**options)
    _show(f"{options['output']}: {len(found.ids) - len(found.unreadable):,} predictions")


def _download(options: Options) -> None:
    data = f"{options['benchmark']}:{embedkit.download(**options)}"
    print(f"Ready. Check it with: embedkit inspect {shlex.quote(data)}")


def _reproduce(options: Options, json: bool = False) -> None:
    """Print the table, or the dry run.

    Args:
        options: Those of `reproduce`.
        json: Print a dry run as one JSON document.
    """
    from embedkit.papers.dry_run import dry_run_view
    from embedkit.papers.tables import reproduction_view

    if json and not options["dry_run"]:
        raise EmbedkitError("--json goes with --dry-run. A real run writes its figures to a CSV file.")
    found = embedkit.reproduce(**options)
    if options["dry_run"]:
        return _show_json(found) if json else _show(dry_run_view(found))
    _show(reproduction_view(found))
    _show(f"Wrote {', '.join(map(str, found.files))}.")
    if found.failures:
        raise Exit(1)


def _list(options: Options, json: bool = False) -> None:
    """Print a list.

    Args:
        options: Those of `list_catalog`.
        json: Print one JSON document instead of a table.
    """
    from embedkit.report.console import catalog_view

    entries = embedkit.list_catalog(**options)
    return _show_json(entries) if json else _show(catalog_view(entries))


VERBS = {
    "demo": Verb("Train and repair a model, on built-in data with a shortcut.", "demo", _demo),
    "repair": Verb(
        "Do the whole job: extract, discover, probe, report and export.",
        "repair",
        _repair,
        ["data"],
        "data",
        lists=["labels"],
    ),
    "inspect": Verb("Count the groups of a data set or a cache.", "inspect", _inspect, ["source"], "source"),
    "train": Verb(
        "Fine-tune a backbone by ERM, keeping early checkpoints.", "train", _train, ["data"], "data"
    ),
    "extract": Verb(
        "Run a backbone once and cache its features.",
        "extract",
        lambda options: _show_cache(embedkit.extract(**options)),
        ["data"],
        "data",
        omit=("table", "layer", "threads"),
    ),
    "import": Verb(
        "Make a cache from features that were computed elsewhere.",
        "import_features",
        lambda options: _show_cache(embedkit.import_features(**options)),
        ["features", "data"],
        "data",
    ),
    "discover": Verb(
        "Find where a model fails, and on what.", "discover", _discover, ["cache"], lists=["labels"]
    ),
    "probe": Verb(
        "Audit a model by group, compare methods, and recommend one.",
        "compare",
        _probe,
        ["caches"],
        lists=["labels"],
    ),
    "annotate": Verb(
        "Ask for the few labels that help most.", "annotate", _annotate, ["cache"], lists=["labels"]
    ),
    "report": Verb(
        "Write the verdict and its evidence as one page.",
        "write_report",
        lambda options: _show(f"The report is {embedkit.write_report(**options)}."),
        ["results"],
    ),
    "export": Verb(
        "Write the model with its new head, for its own library or as ONNX.", "export", _export, ["results"]
    ),
    "predict": Verb(
        "Classify new pictures or texts.",
        "predict",
        _predict,
        ["model", "data"],
        "data",
        LABEL_OPTIONS,
        ["output"],
    ),
    "evaluate": Verb(
        "Audit a finished model by group, on new labelled data.",
        "evaluate",
        _evaluate,
        ["model", "data"],
        "data",
        ("split_seed", "allow_overlap", "held_out", "val_from"),
    ),
    "download": Verb(
        "Fetch a benchmark, or learn which files to put where.", "download", _download, ["benchmark"]
    ),
    "reproduce": Verb(
        "Make a table or figure of the papers.",
        "reproduce",
        _reproduce,
        ["recipe"],
        "reading",
        lists=["data"],
    ),
    "list": Verb("List backbones, benchmarks, methods or recipes.", "list_catalog", _list, ["what"]),
}
