"""The model card of an export. Users' names stay text in it, and it names no local file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedkit import __version__
from embedkit.core.metrics import GroupScore
from embedkit.inputs import KINDS, preprocessing_in_words
from embedkit.selection.evaluation import Result
from embedkit.store.results import Results

MARKUP = re.compile(r"[\\`*_{}\[\]<>()#|!~&$:@]|(?<=www)\.")
PUBLIC_NAME = re.compile(r"(timm|torchvision|hf):.*")

SIGNATURES = {  # by the kind of input, and whether it is a pair
    ("picture", False): "def classify(pictures):  # RGB pictures from Pillow\n",
    ("text", False): "def classify(texts):\n",
    ("text", True): "def classify(texts):  # a list of (first, second) pairs\n",
}
NAMED = "    return [classes[index] for index in logits.argmax(1).tolist()]\n"
ON_PIXELS = "    logits = model(torch.stack([prepare(picture) for picture in pictures]))\n"

TIMM = """\
import timm
import torch

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
classes = model.pretrained_cfg["label_names"]
"""

TORCHVISION = """\
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torchvision import models, transforms

config = json.loads(Path(folder, "config.json").read_text())
classes, steps = config["classes"], config["preprocessing"]
model = models.get_model(config["architecture"], num_classes=len(classes), **config["arguments"]).eval()
model.load_state_dict(load_file(Path(folder, "model.safetensors")))
size = steps["resize"] if steps["squash"] else steps["resize"][0]
prepare = transforms.Compose([
    transforms.Resize(size, transforms.InterpolationMode(steps["interpolation"])),
    transforms.CenterCrop(steps["crop"]),
    transforms.ToTensor(),
    transforms.Normalize(steps["mean"], steps["std"]),
])
"""

TRANSFORMERS = """\
import torch
from transformers import {model}, {processor}

model = {model}.from_pretrained(folder).eval()
prepare = {processor}.from_pretrained(folder)
classes = model.config.id2label
"""

SENTENCE_TRANSFORMERS = """\
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig

model = SentenceTransformer(folder)  # its last module is the head, so it encodes a text as logits
classes = AutoConfig.from_pretrained(folder).id2label
"""

RECIPES = {
    ("timm", "picture"): (TIMM, ON_PIXELS),
    ("torchvision", "picture"): (TORCHVISION, ON_PIXELS),
    ("transformers", "picture"): (
        TRANSFORMERS.format(model="AutoModelForImageClassification", processor="AutoImageProcessor"),
        '    logits = model(**prepare(pictures, return_tensors="pt"){more}).logits\n',
    ),
    ("transformers", "text"): (
        TRANSFORMERS.format(model="AutoModelForSequenceClassification", processor="AutoTokenizer"),
        '    logits = model(**prepare(texts, padding=True, truncation=True, return_tensors="pt")).logits\n',
    ),
    ("sentence-transformers", "text"): (
        SENTENCE_TRANSFORMERS,
        "    logits = model.encode(texts, convert_to_tensor=True)\n",
    ),
}


@dataclass(frozen=True, eq=False)
class Exported:
    folder: Path
    library: str  # the one that loads it
    kind: str  # picture or text
    pairs: bool  # whether an input is two texts
    arguments: Mapping[str, bool]  # what the model must be called with, besides its inputs
    result: Result
    checked: int  # raw inputs that the saved model was run on
    agreed: int  # those of them where it predicted what the cache does


def model_card(exported: Exported, results: Results, preprocessing: Mapping[str, Any]) -> str:
    task = KINDS[exported.kind].hub_task
    code = usage(exported.library, exported.kind, exported.pairs, exported.arguments)
    parts = [
        f"---\nlibrary_name: {exported.library}\npipeline_tag: {task}\ntags: [embedkit]\n---",
        f"# A {exported.kind} classifier with a head from {_text(exported.result.method)}",
        _origin(exported.result, results),
        "## Use",
        "This needs no embedkit. `folder` is the one that holds this file.",
        f"```python\n{code}```",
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
    advice = results.recommendation
    if advice and advice.current != result.method and advice.current in results.methods:
        shown = {f"before ({_text(advice.current)})": results.of(advice.current)[0].test, **shown}
    yield "Accuracy in % on the test rows, with 95% intervals. No test label had a say in the fit."
    groups = zip(*(scores.groups for scores in shown.values()), strict=True)
    yield _table(
        ["group", "rows", *shown],
        [
            *([_text(line[0].name), f"{line[0].count:,}", *map(_accuracy, line)] for line in groups),
            ["**worst group**", "", *(f"**{100 * s.worst_group_accuracy:.1f}**" for s in shown.values())],
            ["mean over rows", "", *(f"{100 * s.mean_accuracy:.1f}" for s in shown.values())],
        ],
    )
    if result.test.missing_groups:
        yield f"Not scored, because they have no test rows: {_text('; '.join(result.test.missing_groups))}."
    yield from map(_text, results.caveats)
    if advice and advice.challenger == result.method and (gain := advice.worst_group_accuracy).interval:
        yield (
            f"On {advice.rows:,} validation rows, the method changed worst-group accuracy by "
            f"{100 * (gain.after - gain.before):+.1f} points (95% interval {100 * gain.interval[0]:+.1f} to "
            f"{100 * gain.interval[1]:+.1f}): {'a' if advice.reliable else 'no'} reliable gain."
        )


def _accuracy(group: GroupScore) -> str:
    return f"{100 * group.accuracy:.1f} ({100 * group.interval[0]:.1f}–{100 * group.interval[1]:.1f})"


def usage(library: str, kind: str, pairs: bool, arguments: Mapping[str, bool]) -> str:
    loading, logits = RECIPES[library, kind]
    signature = SIGNATURES[kind, pairs]
    logits = logits.format(more="".join(f", {name}={value}" for name, value in arguments.items()))
    return f"{loading}\n\n@torch.no_grad()\n{signature}{logits}{NAMED}"
