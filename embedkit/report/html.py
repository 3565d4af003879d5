"""The report: a verdict and its evidence, as one page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from embedkit.config import NO_TARGET
from embedkit.core.metrics import GroupScore
from embedkit.inputs.base import Example
from embedkit.report import wording
from embedkit.report.pages import embedded_picture, render
from embedkit.report.plots import Scatter, scatter
from embedkit.report.summary import summarise
from embedkit.report.wording import percent, summary_cells
from embedkit.selection.evaluation import Result
from embedkit.store.findings import Findings
from embedkit.store.results import BLEND, Results

THUMBNAIL_SIDE = 224
LONGEST_TEXT = 400  # characters
OPEN_GROUPS = 16  # further groups are collapsed, unless they get worse
LISTED_DIFFERENCES = 3  # on each side of the first screen


@dataclass(frozen=True)
class GalleryItem:
    """One example in a gallery.

    Attributes:
        example: The input.
        caption: The line below it.
        fixed: Whether the other head classifies it correctly, which the page marks with a tick.
    """

    example: Example
    caption: str
    fixed: bool = False


@dataclass(frozen=True)
class Gallery:
    """A titled grid of examples.

    Attributes:
        title: The heading.
        about: The sentences below it.
        items: The examples, in order. The page needs at least one.
        others: Examples to compare them with, which are shown below them.
    """

    title: str
    about: str
    items: Sequence[GalleryItem]
    others: Sequence[GalleryItem] = ()


@dataclass(frozen=True)
class Section:
    """All that the report says about one results folder.

    Attributes:
        name: The heading.
        results: The folder's results.
        galleries: Examples from the data.
        remark: Why examples are missing, if any are.
        findings: Where the model fails. None if that was not looked for, or the cache is gone.
        slice_galleries: Examples of the worst slices.
    """

    name: str
    results: Results
    galleries: Sequence[Gallery] = ()
    remark: str = ""
    findings: Findings | None = None
    slice_galleries: Sequence[Gallery] = ()


def report_page(sections: Sequence[Section]) -> str:
    """Return the report as one self-contained HTML page.

    Args:
        sections: One per results folder. With several, a summary table comes first.
    """
    return render(
        "report.html",
        sections=[_section_context(section) for section in sections],
        wording=wording,
        percent=percent,
        thumbnail=lambda path: embedded_picture(path, THUMBNAIL_SIDE),
        longest_text=LONGEST_TEXT,
        open_groups=OPEN_GROUPS,
        listed_differences=LISTED_DIFFERENCES,
        short_name=_name,
    )


def _section_context(section: Section) -> dict[str, Any]:
    results, runs = section.results, section.results.contrasted
    found, firsts = results.recommendation, {name: results.of(name)[0] for name in results.methods}
    figures = {name: (run.test.mean_accuracy, run.test.worst_group_accuracy) for name, run in firsts.items()}
    roles = [run.method for run in runs]
    if found and len(runs) == 2:
        roles = ["Current", "Alternative" if runs[1].method != found.method else "New"]
    return vars(section) | {
        "summary": summarise(results),
        "recommendation": found,
        "runs": runs,
        "roles": roles,
        "sides": dict(zip([run.method for run in reversed(runs)], ("after", "before"), strict=False)),
        "groups": _group_lines((run.test.groups for run in runs), runs[0].test.small_groups),
        "inferred": _group_lines(run.test.inferred_groups for run in runs if results.shows_inferred),
        "estimates": _group_lines(wording.estimates(results).values()),
        "audit": _group_lines(results.audit.values()),
        "methods": {
            name: [*summary_cells([run]), _other_seeds(results.of(name))] for name, run in firsts.items()
        },
        "plot": scatter(figures) if len(figures) > 1 else None,
        "trade_off": _trade_off(results),
        "provenance": {name: value for name, value in _provenance(results, runs).items() if value},
    }


@dataclass(frozen=True)
class GroupLine:
    """One line of a table of groups.

    Attributes:
        scores: The group's score under each head.
        small: Whether it has too few rows to decide.
        folded: Whether it is hidden until the reader asks for it.
    """

    scores: Sequence[GroupScore]
    small: bool
    folded: bool


def _group_lines(by_head: Iterable[Sequence[GroupScore]], small: Sequence[str] = ()) -> list[GroupLine]:
    """The groups in order of the first head's accuracy, the small ones last. One that gets worse is never folded."""
    groups = sorted(zip(*by_head, strict=True), key=lambda same: (same[0].name in small, same[0].accuracy))
    shown = OPEN_GROUPS if len(groups) > 1.5 * OPEN_GROUPS else len(groups)
    return [
        GroupLine(same, same[0].name in small, place >= shown and same[-1].accuracy >= same[0].accuracy)
        for place, same in enumerate(groups)
    ]


def _other_seeds(runs: Sequence[Result]) -> str:
    values = sorted(run.test.worst_group_accuracy for run in runs)
    return wording.interval((values[0], values[-1])) if values[0] < values[-1] else ""


def _trade_off(results: Results) -> Scatter | None:
    found = results.recommendation
    if not (found and found.like_train and results.trade_off):
        return None
    unchanged = found.like_train.before + results.trade_off[0].cost  # a threshold has a cost of its own
    curve = [(unchanged - own.cost, own.value) for own in results.trade_off]
    points = {found.current: curve[0], found.challenger.removesuffix(BLEND): curve[-1]}
    return scatter(points | {found.challenger: (found.like_train.after, found.gain.after)}, curve)


def _provenance(results: Results, runs: Sequence[Result]) -> dict[str, Any]:
    """The provenance table."""
    provenance = results.cache["provenance"]
    run, spec = provenance.get("run") or {}, provenance.get("spec") or {}
    split_seed = provenance.get("split_seed")
    seeds = {name: ", ".join(str(result.seed) for result in results.of(name)) for name in results.methods}
    return {
        "Backbone": _name(run.get("backbone") or provenance.get("backbone")),
        "Checkpoint": _name(spec.get("checkpoint")),
        "Training": _pairs(run.get("settings")),
        "Preprocessing": _pairs(provenance.get("preprocessing")),
        "Precision": (provenance.get("tuning") or {}).get("precision"),
        "Data": _name((provenance.get("data") or {}).get("source")),
        "Split": split_seed is not None and f"made by embedkit with seed {split_seed}",
        "Target": results.goal.target not in ("auto", NO_TARGET) and results.goal.target,
        "Cache": "identity" in results.cache
        and f"{_name(results.cache['path'])}, identity {results.cache['identity']}",
        "Answers": results.cache.get("answers")
        and f"{results.cache['answers']:,} rows labelled through annotate",
        "Seeds": "; ".join(
            f"{own} for {', '.join(name for name in seeds if seeds[name] == own)}"
            for own in dict.fromkeys(seeds.values())
        ),
        **{f"Settings of {result.method}": _pairs(result.settings) for result in runs},
    }


def _name(source: str | None) -> str | None:
    """A name without its folders, if it is an absolute path. Reports are shared, and folders tell who wrote them."""
    path = PureWindowsPath(source or "")  # which reads both kinds of separator
    return source and (path.name if path.root or ":/" in source else source)


def _pairs(values: Mapping[str, Any] | None) -> str:
    return ", ".join(f"{name} {value}" for name, value in (values or {}).items())
