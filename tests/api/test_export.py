import csv
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import embedkit
from embedkit import EmbedkitError, Fit, Head, Method
from embedkit.core.head import softmax
from embedkit.report import card
from tests import makers
from tests.miniatures import miniature

# Runs each card's own code on raw inputs, in a process where embedkit cannot be imported.
OUTSIDER = """
import json, re, sys
sys.modules["embedkit"] = None
from PIL import Image
answers = {}
for name, (folder, inputs) in json.load(sys.stdin).items():
    names = {"folder": folder}
    exec(re.search("```python(.*?)```", open(folder + "/README.md").read(), re.S)[1], names)
    ready = [Image.open(x) if isinstance(x, str) else tuple(x) for x in inputs]
    answers[name] = names["classify"](ready)
print(json.dumps(answers))
"""


def halving(task):
    """A head that parts the rows evenly and needs its bias, so that a fault in either changes predictions."""
    values = task.features[np.arange(task.features.shape[0])]
    direction = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)[2][0]
    direction = direction / (values @ direction).std()
    ordered = np.sort(values @ direction)[20:-20]
    gap = np.diff(ordered).argmax()
    return Fit(Head(np.stack([0 * direction, direction]), np.array([0, -ordered[gap : gap + 2].mean()])))


HALVING = Method("halving", "", halving, seeds=(1,))


def timm_folder(folder, architecture, size=32, **arguments):
    import timm
    from safetensors.torch import save_model

    torch.manual_seed(0)
    folder.mkdir()
    save_model(makers.shake_norms(timm.create_model(architecture, **arguments)), folder / "model.safetensors")
    steps = {"input_size": [3, size, size], "crop_pct": 0.9, "num_classes": arguments.pop("num_classes")}
    config = {"architecture": architecture, "pretrained_cfg": steps, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hf_folder(folder, kind, **settings):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model(model.config_class(**settings)).save_pretrained(folder)
    if "vocab_size" in settings:
        makers.tiny_tokenizer().save_pretrained(folder)
    else:
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def torchvision_checkpoint(path):
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=2)
    torch.optim.swa_utils.update_bn([torch.randn(32, 3, 32, 32)], model)  # or all features would be alike
    torch.save(model.state_dict(), path)
    return {"checkpoint": path, "classes": ["down", "across"], "image_size": 32}


def unit_length(folder):
    makers.tiny_bert(folder, "DistilBertModel", hidden_dim=32)
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode": "cls"}')
    modules = [
        {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "pool"), ("Normalize", "unit"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1}
HF_VIT = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 24,
    "num_hidden_layers": 1,
    "intermediate_size": 24,
}
GPT = {"vocab_size": 32, "n_embd": 24, "n_layer": 1, "n_head": 2, "n_positions": 80, "initializer_range": 0.2}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
SENTENCES, NO_HEAD = "sentence-transformers", {"head": False}
# The data, the library that the export is for, and how to make the backbone and the options of `extract`.
CASES = {
    "timm": ("pictures", "timm", lambda f: (makers.tiny_resnet(f), {"image_size": 40, "squash": True})),
    "timm headless": ("pictures", "timm", lambda f: (makers.tiny_resnet(f, classes=0), {})),
    "timm max pooling": ("pictures", "timm", lambda f: (makers.tiny_resnet(f), {"pooling": "max"})),
    "timm mean of tokens": (
        "pictures",
        "timm",
        lambda f: (timm_folder(f, "vit_tiny_patch16_224", num_classes=5, **VIT), {"pooling": "mean"}),
    ),
    "timm distilled": (
        "pictures",
        "timm",
        lambda f: (timm_folder(f, "deit_tiny_distilled_patch16_224", num_classes=5, **VIT), {}),
    ),
    "torchvision": ("pictures", "torchvision", lambda f: ("torchvision:shufflenet_v2_x0_5", torchvision_checkpoint(f))),
    "vit": ("pictures", "transformers", lambda f: (hf_folder(f, "ViTForImageClassification", **HF_VIT), NO_HEAD)),
    "vit stretched": ("pictures", "transformers", lambda f: (hf_folder(f, "ViTModel", **HF_VIT), {"image_size": 48})),
    "bert": ("texts", "transformers", lambda f: (makers.tiny_bert(f), {"max_length": 16})),
    "bert mean": ("texts", SENTENCES, lambda f: (makers.tiny_bert(f), {"pooling": "mean", "max_length": 16})),
    "unit length": ("texts", SENTENCES, lambda f: (unit_length(f), {})),
    "no bias": ("texts", SENTENCES, lambda f: (hf_folder(f, "GPT2ForSequenceClassification", **GPT), NO_HEAD)),
    "encoder": ("texts", SENTENCES, lambda f: (hf_folder(f, "T5Model", **T5), {})),
}  # fmt: skip


@pytest.fixture(scope="module")
def exports(pictures, texts, tmp_path_factory):
    """For each case: the export, its data, and the probabilities that the cache gives."""
    made = {}
    for name, (kind, _, make) in CASES.items():
        folder, data = tmp_path_factory.mktemp("case"), {"pictures": pictures, "texts": texts}[kind]
        backbone, options = make(folder / "model")
        cache = embedkit.extract(data, backbone, folder / "x.h5", precision="float32", **options)
        done = embedkit.export(embedkit.probe(cache, [HALVING]), folder / "out")
        made[name] = done, data, cache.about.rows.classes, softmax(done.result.head.logits(cache.values[:]))
    return made


def raw_inputs(manifest):
    with manifest.open() as file:
        rows = list(csv.DictReader(file))
    return [str(manifest.parent / r["path"]) if "path" in r else (r["text"], r["text_pair"]) for r in rows]


@pytest.mark.parametrize("sentences", [False, True])
def test_the_cards_code_gives_the_caches_predictions_without_embedkit(exports, sentences):
    if sentences:
        pytest.importorskip("sentence_transformers")
    cases = {name: case for name, case in exports.items() if (CASES[name][1] == SENTENCES) == sentences}
    asked = {name: (str(done.folder), raw_inputs(data)) for name, (done, data, *_) in cases.items()}
    run = subprocess.run(
        [sys.executable, "-c", OUTSIDER], input=json.dumps(asked), text=True, capture_output=True
    )
    assert run.returncode == 0, run.stderr
    for name, (_, _, classes, expected) in cases.items():
        assert len(set(expected.argmax(axis=1))) == 2
        assert json.loads(run.stdout)[name] == [classes[index] for index in expected.argmax(axis=1)], name


@pytest.mark.parametrize("name", CASES)
def test_predict_gives_the_caches_probabilities(exports, name):
    done, data, classes, expected = exports[name]
    found = embedkit.predict(done.folder, data, precision="float32")
    assert (done.library, found.classes, done.agreed) == (CASES[name][1], classes, 64)
    np.testing.assert_allclose(found.probabilities, expected, atol=2e-3)


def test_no_file_names_a_local_path(exports, tmp_path_factory):
    base = tmp_path_factory.getbasetemp().name.encode()
    for done, *_ in exports.values():
        assert not [path for path in done.folder.rglob("*") if path.is_file() and base in path.read_bytes()]


@pytest.mark.parametrize("name", ["timm", "unit length"])
def test_an_export_is_a_backbone_with_a_head(exports, name, tmp_path):
    done, data, _, expected = exports[name]
    cache = embedkit.extract(data, done.folder, tmp_path / "again.h5", precision="float32")
    results = embedkit.probe(cache, ["erm"], seeds=[1])
    again = embedkit.export(results, tmp_path / "again")
    np.testing.assert_allclose(embedkit.predict(again.folder, data).probabilities, expected, atol=2e-3)
    with pytest.raises(EmbedkitError, match="come from"):
        embedkit.export(results, done.folder)


@pytest.fixture
def home(pictures, tmp_path):
    """A model, its data, cache and results, all of which the test may change."""
    shutil.copytree(pictures.parent, tmp_path / "data")
    model = makers.tiny_resnet(tmp_path / "model")
    cache = embedkit.extract(tmp_path / "data", model, tmp_path / "x.h5", precision="float32")
    embedkit.probe(cache, [HALVING], output=tmp_path / "results")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "option"), [("model", "--backbone"), ("data", "--data"), ("x.h5", "--cache")]
)
def test_a_moved_file_is_asked_for_and_taken(home, cli, name, option):
    (home / name).rename(home / "moved")
    status, _, message = cli("export", "results", "-o", "out")
    assert status == 1 and option in message and not (home / "out").exists()
    status, output, _ = cli("export", "results", "-o", "out", option, "moved")
    assert status == 0 and "64 of 64" in output


def test_changed_weights_features_and_inputs_are_refused(home, pictures):
    other = makers.tiny_resnet(home / "other", seed=1)
    with pytest.raises(EmbedkitError, match="not the model that made the cache"):
        embedkit.export(home / "results", home / "out", backbone=other)
    with pytest.raises(EmbedkitError, match="not hold the features"):
        embedkit.export(
            home / "results", home / "out", cache=embedkit.extract(pictures, other, home / "y.h5").path
        )
    for picture in (home / "data").glob("*.png"):
        picture.write_bytes(picture.read_bytes() + b"0")
    with pytest.raises(EmbedkitError, match="cannot be checked"):
        embedkit.export(home / "results", home / "out")


def test_a_faulty_save_leaves_the_earlier_export(home, monkeypatch):
    from embedkit.models.loaders import timm

    embedkit.export(home / "results", home / "out")
    before, save = {path: path.read_bytes() for path in (home / "out").iterdir()}, timm.save

    def with_another_mean(backbone, *rest):
        save(replace(backbone, transform=replace(backbone.transform, mean=(0.5, 0.5, 0.5))), *rest)

    monkeypatch.setattr(timm, "save", with_another_mean)
    with pytest.raises(EmbedkitError, match="nothing was exported"):
        embedkit.export(home / "results", home / "out")
    assert {path: path.read_bytes() for path in (home / "out").iterdir()} == before
    assert not list(home.glob(".*.tmp"))


def test_only_an_untouched_export_is_replaced(home):
    for _ in range(2):
        embedkit.export(home / "results", home / "out")
    assert len({path.stat().st_mode for path in (home / "out").iterdir()}) == 1
    for taken in ("data", "x.h5"):
        with pytest.raises(EmbedkitError, match="not written by"):
            embedkit.export(home / "results", home / taken)
    for name in ("notes.txt", "README.md"):
        (home / "out" / name).write_text("mine")
        with pytest.raises(EmbedkitError, match=name):
            embedkit.export(home / "results", home / "out")
        assert (home / "out" / name).read_text() == "mine"


def test_the_method_and_seed_never_follow_test_scores(run_cache, tmp_path):
    results = embedkit.probe(run_cache, ["erm", "class-balanced"], seeds=[7, 3])
    for best in results.results:
        flattered = tuple(
            replace(run, test=replace(run.test, worst_group_accuracy=float(run is best)))
            for run in results.results
        )
        done = embedkit.export(replace(results, results=flattered), tmp_path / "out")
        assert (done.result.method, done.result.seed) == (results.recommendation.method, 7)
    silent = replace(results, recommendation=None)
    with pytest.raises(EmbedkitError, match="--method from: erm, class-balanced"):
        embedkit.export(silent, tmp_path / "out")
    with pytest.raises(EmbedkitError, match="Choose from: 7, 3"):
        embedkit.export(silent, tmp_path / "out", "erm", seed=1)
    done = embedkit.export(results, tmp_path / "out", "class-balanced", seed=3)
    text = (tmp_path / "out/README.md").read_text()
    assert done.result is results.of("class-balanced")[1]
    for group in done.result.test.groups:
        assert re.search(rf"{group.name} \| {group.count} \| .* \| {100 * group.accuracy:.1f} \(", text)


def test_what_no_format_can_hold_is_refused(pictures, tmp_path):
    model = hf_folder(tmp_path / "vit", "ViTModel", **HF_VIT)
    pooled = embedkit.extract(pictures, model, tmp_path / "x.h5", pooling="max")
    imported = embedkit.import_features(pooled.values[:], pictures, tmp_path / "y.h5")
    for cache, hint in ((pooled, "without --pooling"), (imported, "`weight` and `bias`")):
        with pytest.raises(EmbedkitError, match=hint):
            embedkit.export(embedkit.probe(cache, [HALVING]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


MARKUP = [
    "<script>",
    "|",
    "`",
    "*",
    "_",
    "[a](b)",
    "![a](b)",
    "\n",
    "\\",
    "&amp;",
    "~~",
    "<http://a.b>",
    "# ",
    "a",
]


@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=6).map("".join))
def test_a_name_stays_text_in_a_table(name):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(card._table(["h"], [[card._text(name)]]))
    )
    cell = [token for token in tokens if token.type == "inline"][1]
    assert {child.type for child in cell.children} <= {"text"}
    assert "".join(child.content for child in cell.children) == " ".join(name.split())


def test_class_names_with_markup_survive(home):
    names = {"across": "<b>x</b>", "down": "=1|```"}
    manifest = home / "data/manifest.csv"
    manifest.write_text(re.sub("across|down", lambda found: names[found[0]], manifest.read_text()))
    cache = embedkit.extract(manifest, home / "model", home / "x.h5", precision="float32")
    done = embedkit.export(embedkit.probe(cache, [HALVING]), home / "out")
    page = MarkdownIt("commonmark").enable("table").render((done.folder / "README.md").read_text())
    assert "<td>&lt;b&gt;x&lt;/b&gt;</td>" in page and "<td>=1|```</td>" in page and "<b>" not in page
    assert set(embedkit.predict(done.folder, manifest, home / "p.csv").labels) == set(names.values())
    assert ",'=1|```," in (home / "p.csv").read_text()


def test_a_benchmark_is_found_again_for_the_check(tiny_resnet, tmp_path):
    data = embedkit.Data(f"waterbirds:{miniature('waterbirds', tmp_path)}", check_counts=False)
    cache = embedkit.extract(data, tiny_resnet, tmp_path / "x.h5", precision="float32")
    done = embedkit.export(embedkit.probe(cache, ["retrain"], seeds=[1]), tmp_path / "out")
    assert done.agreed == done.checked == min(64, len(cache.about.rows))
