"""The model card of an export. Users' names are escaped as Markdown, and no local file is named."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedkit import __version__
from embedkit.config import NO_TARGET
from embedkit.core.metrics import GroupScore
from embedkit.core.objective import METRIC_NAMES
from embedkit.inputs import KINDS, preprocessing_in_words
from embedkit.report import wording
from embedkit.report.usage import onnx_usage, usage
from embedkit.selection.evaluation import Result
from embedkit.store.exported import ADAPTER_FOLDER
from embedkit.store.results import Results

ADAPTER_NOTE = (
    f"The adapter is merged into these weights. For peft, the subfolder `{ADAPTER_FOLDER}` holds the original "
    "adapter with the new head, to be loaded onto the original base model."
)
MARKUP = re.compile(r"[\\`*_{}\[\]<>()#|!~&$:@]|(?<=www)\.")
PUBLIC_NAME = re.compile(r"(timm|torchvision|hf):.*")


@dataclass(frozen=True, eq=False)
class Exported:
    """What `export` wrote, and the outcome of its check.

    Attributes:
        folder: The model's folder.
        library: The library that loads it.
        format: native, or onnx if the folder holds an ONNX file too.
        kind: The kind of input: picture or text.
        pairs: Whether an input is two texts.
        arguments: Keyword arguments that the model must be called with, besides its inputs.
        result: The method and seed whose head it holds, with their scores.
        checked: How many raw inputs the saved model was run on.
        agreed: On how many of them it gave the same prediction as the cached features.
        checkpoint: The name of the copy of the user's checkpoint that holds the new head, if there is one.
        one_logit: Whether the model has a single output, for the second class.
    """

    folder: Path
    library: str
    format: str
    kind: str
    pairs: bool
    arguments: Mapping[str, bool]
    result: Result
    checked: int
    agreed: int
    checkpoint: str | None = None
    one_logit: bool = False


def model_card(
    exported: Exported, results: Results, preprocessing: Mapping[str, Any], files: Collection[str]
) -> str:
    """Return the export's README in Markdown: its origin, code to use it, its results and its limits.

    Args:
        exported: The export.
        results: All results of the probe, for the classes, the baseline and the caveats.
        preprocessing: What the model's `Transform.describe` returned.
        files: The names of the files in the export's folder.
    """
    task = KINDS[exported.kind].hub_task
    code: str | None
    if exported.format == "onnx":
        library, code = "onnx", onnx_usage(exported.kind, exported.pairs, files, "prompt" in preprocessing)
    else:
        library = exported.library
        grey = len(preprocessing.get("mean", ())) == 1
        code = usage(library, exported.kind, exported.pairs, exported.arguments, exported.one_logit, grey)
    parts = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [embedkit]\n---",
        f"# A {exported.kind} classifier with a head from {_text(exported.result.method)}",
        _origin(exported.result, results),
        "## Use",
        *_use(exported, code),
        *([ADAPTER_NOTE] if ADAPTER_FOLDER in files else []),
        _table(
            ["output", "class"], ([str(index), _text(name)] for index, name in enumerate(results.classes))
        ),
        f"Preprocessing: {preprocessing_in_words(preprocessing)}.",
        "## Results",
        *_results(exported.result, results),
        "## Limits",
        "The figures hold for data like the test rows, and for these groups only. "
        "The licence of the original model still applies.",
        f"The saved model was loaded again and run on {exported.checked} raw inputs; "
        f"{exported.agreed} got the prediction that the cached features give.",
    ]
    return "\n\n".join(parts) + "\n"


def _use(exported: Exported, code: str | None) -> Iterator[str]:
    if code:
        yield "This code runs without embedkit. Set `folder` to the folder that holds this file."
        yield f"```python\n{code}```"
    if exported.checkpoint:
        yield (
            f"{_text(exported.checkpoint)} is the original checkpoint with only the tensors of its last layer "
            "replaced. Load it with the code that loaded the original."
        )
    if exported.one_logit:
        yield "The weights give one logit, which is above zero for class 1 of this table."


def _text(value: object) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines])


def _origin(result: Result, results: Results) -> str:
    provenance = results.cache["provenance"]
    name = provenance["backbone"]
    model = _text(name) if PUBLIC_NAME.fullmatch(name) else f"a local {provenance['library']} model"
    own = ", with weights from a checkpoint" if provenance["spec"]["checkpoint"] else ""
    settings = ", ".join(f"{key} = {value}" for key, value in result.settings.items())
    return (
        f"The backbone is {model}{own}. embedkit {__version__} left it unchanged and set its last layer by the "
        f"method {_text(result.method)} with seed {result.seed}, which read {result.labels_used['class']:,} class "
        f"labels and {result.labels_used['attribute']:,} attribute labels."
        + (f" Its settings: {_text(settings)}." if settings else "")
    )


def _results(result: Result, results: Results) -> Iterator[str]:
    shown = {"this model": result.test}
    recommendation = results.recommendation
    if (
        recommendation
        and recommendation.current in results.methods
        and results.contrasted[0].method != result.method
    ):
        shown = {f"before ({_text(results.contrasted[0].method)})": results.contrasted[0].test, **shown}
    yield from map(_text, results.caveats)
    yield "Accuracy in % on the test rows, with 95% intervals. No test label was used to fit the head."
    groups = zip(*(scores.groups for scores in shown.values()), strict=True)
    yield _table(
        ["group", "rows", *shown],
        [
            *([_text(line[0].name), f"{line[0].count:,}", *map(_accuracy, line)] for line in groups),
            [
                f"**worst {'group' if results.grouped_by else 'class'}**",
                "",
                *(f"**{100 * s.worst_group_accuracy:.1f}**" for s in shown.values()),
            ],
            ["mean over rows", "", *(f"{100 * s.mean_accuracy:.1f}" for s in shown.values())],
        ],
    )
    if results.shows_inferred:
        yield "The following groups were inferred by a model. They are not labels."
        groups = zip(*(scores.inferred_groups for scores in shown.values()), strict=True)
        lines = ([_text(line[0].name), f"{line[0].count:,}", *map(_accuracy, line)] for line in groups)
        yield _table(["inferred group", "rows", *shown], lines)
    if result.test.missing_groups:
        yield f"Not scored, because they have no test rows: {_text('; '.join(result.test.missing_groups))}."
    if result.test.small_groups:
        yield f"Too small to count as the worst group: {_text('; '.join(result.test.small_groups))}."
    if results.goal.metric in ("balanced", "auroc"):
        value = wording.percent([result.test.value(results.goal.metric)])
        yield f"Its {METRIC_NAMES[results.goal.metric]} is {value}%."
    if rates := wording.rate_lines(result.test):
        yield f"Detecting the class {_text(results.goal.positive)}, in %, with 95% intervals:"
        yield _table(wording.RATE_HEADINGS, ([_text(name), *cells] for name, *cells in rates))
    if results.goal.target not in ("auto", NO_TARGET):
        yield f"The rows that stood for deployment: {_text(results.goal.target)}."
    if "threshold" in result.settings:
        yield "A threshold is part of the last layer's bias, so the largest logit is the decision."
    if "threshold" in result.settings or result is results.recommended:
        yield from map(_text, wording.limits(results.goal))
    if (
        recommendation
        and recommendation.challenger == result.method
        and (gain := recommendation.gain).interval
    ):
        yield (
            f"On {recommendation.rows:,} validation rows, the method changed {wording.metric_name(recommendation)} by "
            f"{100 * (gain.after - gain.before):+.1f} points (95% interval {100 * gain.interval[0]:+.1f} to "
            f"{100 * gain.interval[1]:+.1f}): {'a' if recommendation.reliable else 'no'} reliable gain."
        )


def _accuracy(group: GroupScore) -> str:
    return f"{100 * group.accuracy:.1f} ({100 * group.interval[0]:.1f}–{100 * group.interval[1]:.1f})"
