import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import embedkit
from embedkit import EmbedkitError
from embedkit.models import onnx as conversion
from embedkit.models.loaders import timm as timm_loader
from tests import makers
from tests.api.test_export import CASES, HALVING, OUTSIDER, T5, hf_folder, raw_inputs

# Makes the import of ONNX Runtime fail unless its telemetry is off, so that a failing test sends nothing.
GUARD = """
import os, sys
class Guard:
    def find_spec(self, name, *rest):
        assert name != "onnxruntime" or os.environ.get("ORT_DISABLE_TELEMETRY") == "1", "telemetry is on"
sys.meta_path.insert(0, Guard())
"""


def run_guarded(code, given=""):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    run = subprocess.run(
        [sys.executable, "-c", GUARD + code], input=given, env=environment, text=True, capture_output=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def cut_on_the_left(folder):
    makers.tiny_bert(folder, num_hidden_layers=1)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"truncation_side": "left"}))
    return folder, {"pooling": "max", "max_length": 16}


def of_bytes(folder):
    """A model whose tokenizer is written in Python, and so has no tokenizer.json."""
    import transformers

    hf_folder(folder, "T5Model", **T5 | {"vocab_size": 384})
    for path in folder.glob("tokenizer*"):
        path.unlink()
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder, {"max_length": 64}


SHARED = ("timm", "torchvision", "vit stretched", "bert", "unit length")
# The data, and how to make the backbone and the options of `extract`.
MODELS = {name: (CASES[name][0], CASES[name][2]) for name in SHARED} | {
    "left": ("single texts", cut_on_the_left),
    "bytes": ("texts", of_bytes),
}


@pytest.fixture(scope="module")
def data(pictures, texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "pictures"
    shutil.copytree(pictures.parent, folder)
    for row in range(0, 96, 3):  # a card's code that ignored transparency or EXIF would decide otherwise
        picture, exif = Image.open(folder / f"{row}.png"), Image.Exif()
        if row % 2:
            picture.putalpha(60)
        else:
            exif[0x0112] = 6
        picture.save(folder / f"{row}.png", exif=exif)
    single = folder.with_name("single.csv")
    single.write_text(texts.read_text().replace("text_pair", "remark"))
    return {"pictures": folder / pictures.name, "texts": texts, "single texts": single}


@pytest.fixture(scope="module")
def exports(data, tmp_path_factory):
    """For each model: the export, its data, and its cache."""
    made = {}
    for name, (kind, make) in MODELS.items():
        folder = tmp_path_factory.mktemp("onnx")
        backbone, options = make(folder / "model")
        cache = embedkit.extract(data[kind], backbone, folder / "x.h5", precision="float32", **options)
        done = embedkit.export(embedkit.probe(cache, [HALVING]), folder / "out", format="onnx")
        made[name] = done, data[kind], cache
    return made


def decisions(done, cache):
    return [cache.about.rows.classes[index] for index in done.result.head.logits(cache.values[:]).argmax(1)]


@pytest.mark.parametrize("names", [[name for name in MODELS if name != "bytes"], ["bytes"]])
def test_the_cards_code_gives_the_caches_predictions_without_torch_or_telemetry(exports, data, names):
    inputs = {kind: raw_inputs(data[kind]) for kind in ("pictures", "texts")}
    inputs["single texts"] = [first for first, _ in inputs["texts"]]
    asked = {name: (str(exports[name][0].folder), inputs[MODELS[name][0]]) for name in names}
    absent = ["torch"] if names == ["bytes"] else ["torch", "transformers"]
    code = f"sys.modules.update(dict.fromkeys({absent}))" + OUTSIDER.replace(
        "Image.open(x) if isinstance(x, str) else tuple(x)",
        "tuple(x) if isinstance(x, list) else Image.open(x) if x.endswith('.png') else x",
    )
    answers = json.loads(run_guarded(code, json.dumps(asked)))
    for name in names:
        done, _, cache = exports[name]
        assert len(set(answers[name])) == 2 and answers[name] == decisions(done, cache), name


@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_dynamic_and_describes_itself(exports, name):
    import onnx

    done, _, cache = exports[name]
    assert (done.format, done.checked, done.agreed) == ("onnx", 64, 64)
    assert [path.name for path in done.folder.glob("*.onnx*")] == ["model.onnx"]
    model = onnx.load(done.folder / "model.onnx")
    onnx.checker.check_model(model)
    shapes = {
        value.name: [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert set(metadata) == {"classes", "preprocessing"}
    assert tuple(metadata["classes"]) == cache.about.rows.classes
    assert shapes.pop("logits") == ["batch", 2]
    crop = metadata["preprocessing"].get("crop")
    assert all(shape == (["batch", 3, *crop] if crop else ["batch", "sequence"]) for shape in shapes.values())
    record = json.loads((done.folder / "embedkit.json").read_text())
    assert record["format"] == "onnx" and "model.onnx" in record["files"]


def test_no_file_names_a_local_path_or_holds_a_stack_trace(exports, tmp_path_factory):
    folders = (tmp_path_factory.getbasetemp(), Path(embedkit.__file__).parent, Path(torch.__file__).parent)
    for done, *_ in exports.values():
        content = b"".join(path.read_bytes() for path in done.folder.rglob("*") if path.is_file())
        assert not [
            word for word in (*map(str, folders), "pkg.torch", '.py", line') if word.encode() in content
        ]


@pytest.mark.parametrize("name", ["timm", "unit length"])
def test_predict_takes_the_folder(exports, name):
    done, manifest, cache = exports[name]
    assert list(embedkit.predict(done.folder, manifest).labels) == decisions(done, cache)


def test_telemetry_is_off_before_onnx_runtime_starts(exports, monkeypatch):
    import onnxruntime

    run_guarded("import embedkit.models, onnxruntime")
    calls, start = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append("off"))
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, **k: calls.append("run") or start(*a, **k)
    )
    conversion._session(exports["timm"][0].folder / "model.onnx")
    assert calls == ["off", "run"]


@pytest.fixture(scope="module")
def results(pictures, tiny_resnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    cache = embedkit.extract(pictures, tiny_resnet, folder / "x.h5", precision="float32")
    embedkit.probe(cache, [HALVING], output=folder / "results")
    return folder / "results"


def test_the_command_is_quiet_and_large_weights_get_a_second_file(results, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(conversion, "MOST_WEIGHT_BYTES", 1000)
    status, output, messages = cli("export", results, "-o", "out", "-m", "halving", "--format", "onnx")
    assert (status, messages) == (0, "Converting the model to ONNX.\n")
    assert "an ONNX model" in output and "64 of 64" in output and output.count("\n") == 2
    assert (tmp_path / "out/model.onnx.data").is_file()
    assert str(tmp_path).encode() not in (tmp_path / "out/model.onnx").read_bytes()
    assert cli("export", results, "-o", "out")[0] == 0
    assert json.loads((tmp_path / "out/embedkit.json").read_text())["format"] == "native"
    assert not list((tmp_path / "out").glob("*.onnx*"))


# What a model might do to its logits that the conversion cannot follow, and the refusal.
FAULTS = {
    "branch on values": (lambda logits: logits if logits.isfinite().all() else -logits, "cannot be converted"),
    "fixed batch": (lambda logits: torch.stack(list(logits)), "cannot be converted"),
    "other logits": (lambda logits: logits * (1.05 if torch.compiler.is_exporting() else 1), "changes the logits"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_that_does_not_convert_is_refused(results, monkeypatch, tmp_path, capfd, name):
    (fault, message), load = FAULTS[name], timm_loader.load

    def faulty(*arguments):
        model = load(*arguments)
        return replace(model, forward=lambda *given: fault(model.forward(*given)))

    monkeypatch.setattr(timm_loader, "load", faulty)
    with pytest.raises(EmbedkitError, match=f"{message}.*nothing was exported.*without --format onnx"):
        embedkit.export(results, tmp_path / "out", "halving", format="onnx")
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]
    assert capfd.readouterr() == ("", "")


def test_a_file_that_cannot_run_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(np.arange(64).tobytes())
    with pytest.raises(EmbedkitError, match="ONNX Runtime cannot run"):
        conversion.onnx_logits(tmp_path / "model.onnx", None, [])


def test_a_missing_package_and_an_unknown_format_are_reported_first(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, message = cli("export", "absent", "-o", "out", "--format", "onnx")
    assert status == 1 and "needs onnxscript" in message and "pip install '.[onnx]'" in message
    status, _, message = cli("export", "absent", "-o", "out", "--format", "onx")
    assert status == 1 and "Did you mean onnx?" in message
