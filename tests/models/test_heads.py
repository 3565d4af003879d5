"""Users' own heads. The oracle is the user's model code, which also loads each export."""

import argparse
import csv
import re
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import transforms

import embedkit
from embedkit import EmbedkitError
from tests import makers
from tests.api.test_export import HALVING, VIT, timm_folder

RESNET, WIDTH = "timm:test_resnet", 96
STEPS = {
    "image_size": 32,
    "resize": 32,
    "squash": True,
    "interpolation": "bilinear",
    "mean": [0.5],
    "std": [0.25],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Joined(nn.Module):
    """A user's class, with its layers under any names and its own forward."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, inputs):
        return self.run(self, inputs)


def resnet(head=None, **arguments):
    model = timm.create_model("test_resnet", **{"num_classes": 2} | arguments)
    model.fc = head or model.fc
    return model


def shufflenet():
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=2)
    model.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    return model


def mobilenet():
    model = torchvision.models.mobilenet_v3_small()
    model.classifier = nn.Sequential(nn.Linear(576, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
    return model


def mlp(activation):
    return nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, 16), nn.BatchNorm1d(16), activation, nn.Linear(16, 2))


def beside(trunk):
    return Joined(lambda m, x: m.head(m.trunk(x).flatten(1)), trunk=trunk, head=nn.Linear(WIDTH, 2))


def bert(folder):
    return transformers.AutoModel.from_pretrained(folder)


def first_token(model, batch):
    return model.classifier(model.bert(**batch).last_hidden_state[:, 0])


def token_mean(model, batch):
    mask = batch["attention_mask"][..., None]
    mean = (model.encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return model.out(model.hidden(mean).tanh())


def through_pooler(model, batch):
    return model.classifier(model.bert(**batch).pooler_output)


@dataclass
class Case:
    """A model, the backbone that it was built on, and how its file is written and read."""

    build: Any
    backbone: str = RESNET
    options: dict = field(default_factory=dict)
    save: Any = torch.save
    read: Any = torch.load
    suffix: str = ".pt"
    grey: bool = False
    format: str = "native"


def save_training_state(state, path):
    older = {key: value + 1 for key, value in state.items()}
    torch.save({"args": argparse.Namespace(rate=0.1), "state_dict": older, "state_dict_ema": state}, path)


def read_training_state(path):
    saved = torch.load(path, weights_only=False)
    assert saved["args"].rate == 0.1 and zipfile.ZipFile(path).testzip() is None
    return saved["state_dict_ema"]


def save_apart(state, path):
    parts = {
        part: {k.partition(".")[2]: v for k, v in state.items() if k.startswith(part)}
        for part in ("trunk", "head")
    }
    torch.save(parts, path, _use_new_zipfile_serialization=False)


def read_apart(path):
    return {
        f"{part}.{key}": value for part, state in torch.load(path).items() for key, value in state.items()
    }


CASES = {
    "dropout, as a moving average": Case(
        lambda: resnet(nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, 2))),
        options={"checkpoint_prefix": "state_dict_ema."}, save=save_training_state, read=read_training_state,
    ),
    "mlp": Case(lambda: resnet(mlp(nn.ReLU())), save=save_file, read=load_file, suffix=".safetensors"),
    "mlp with gelu": Case(lambda: resnet(mlp(nn.GELU())), options={"activation": "gelu"}),
    "one logit": Case(lambda: resnet(num_classes=1), options={"classes": None}),
    "first of 1,000": Case(lambda: resnet(num_classes=1000)),
    "beside": Case(lambda: beside(resnet(num_classes=0)), save=save_apart, read=read_apart),
    "beside numbered children": Case(lambda: beside(nn.Sequential(*list(resnet().children())[:-1]))),
    "grey": Case(lambda: resnet(in_chans=1), grey=True, format="onnx"),
    "grey torchvision": Case(shufflenet, "torchvision:shufflenet_v2_x0_5", grey=True),
    "new torchvision classifier": Case(mobilenet, "torchvision:mobilenet_v3_small", {"activation": "relu"}),
    "first token": Case(lambda f: Joined(first_token, bert=bert(f), classifier=nn.Linear(32, 2)), "bert"),
    "pooler": Case(lambda f: Joined(through_pooler, bert=bert(f), classifier=nn.Linear(32, 2)), "bert"),
    "token mean, one logit": Case(
        lambda f: Joined(token_mean, encoder=bert(f), hidden=nn.Linear(32, 8), out=nn.Linear(8, 1)),
        "bert", {"pooling": "mean", "activation": "tanh"}, format="onnx",
    ),
}  # fmt: skip


class Task:
    """A manifest's inputs as the user's code prepares them. The classes are not in alphabetical order."""

    def __init__(self, manifest, grey=False):
        with manifest.open() as file:
            rows = list(csv.DictReader(file))
        self.manifest, self.classes = manifest, sorted({row["label"] for row in rows}, reverse=True)
        self.labels = torch.tensor([self.classes.index(row["label"]) for row in rows])
        self.test = torch.tensor([row["split"] == "test" for row in rows])
        if "path" in rows[0]:
            steps = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
            self.raw = [Image.open(manifest.parent / row["path"]) for row in rows]
            self.inputs = (
                torch.stack([steps(p.convert("L" if grey else "RGB")) for p in self.raw]) - 0.5
            ) / 0.25
        else:
            self.raw = [(row["text"], row["text_pair"]) for row in rows]
            self.inputs = makers.tiny_tokenizer()(self.raw, padding=True, return_tensors="pt")

    def fitted(self, model):
        """The model with its norms' statistics and its last layer fitted on the rows outside test."""
        torch.optim.swa_utils.update_bn([self.inputs], model)
        last, seen = [part for part in model.modules() if isinstance(part, nn.Linear)][-1], []
        with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.logits(model.eval())
        features, labels = seen[0][~self.test], self.labels[~self.test]
        centred = features - features.mean(dim=0)
        covariance = centred.T @ centred
        ridge = 0.01 * covariance.diag().mean() * torch.eye(len(covariance))
        weight = torch.linalg.solve(covariance + ridge, centred.T @ (8 * labels - 4.0))
        row = min(1, last.out_features - 1)
        last.weight.data.zero_()[row] = weight
        last.bias.data.fill_(-50)[:2] = 0
        last.bias.data[row] = -features.mean(dim=0) @ weight
        return model

    @torch.no_grad()
    def logits(self, model):
        logits = model(self.inputs)
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def accuracy(self, model):
        return pytest.approx(
            float((self.logits(model).argmax(dim=1) == self.labels)[self.test].float().mean())
        )

    def extract(self, backbone, folder, **options):
        return embedkit.extract(self.manifest, backbone, folder / "x.h5", precision="float32", **options)


def assert_same_logits(cache, task, model):
    expected = task.logits(model)[:, :2]
    np.testing.assert_allclose(cache.about.head.logits(cache.values[:]), expected, atol=2e-3)
    assert cache.about.rows.classes == tuple(task.classes)


def repaired(cache, folder, **options):
    results = embedkit.probe(cache, [HALVING], recommend=False)
    return embedkit.export(results, folder / "model", "halving", **options)


def classes_by_card(exported, task):
    names = {"folder": str(exported.folder)}
    exec(re.search("```python(.*?)```", (exported.folder / "README.md").read_text(), re.S)[1], names)
    return names["classify"](task.raw)


@pytest.mark.parametrize("name", CASES)
def test_a_head_is_audited_with_its_own_logits_and_exported_for_its_own_code(
    name, pictures, texts, tiny_bert, tmp_path
):
    case, path = CASES[name], tmp_path / f"mine{CASES[name].suffix}"
    if case.backbone == "bert":
        task, backbone, options = Task(texts), tiny_bert, {}
        model = task.fitted(case.build(tiny_bert))
    else:
        task, backbone, options = Task(pictures, case.grey), case.backbone, STEPS
        model = task.fitted(makers.shake_norms(case.build()))
    case.save(model.state_dict(), path)
    options = options | {"checkpoint": path, "classes": task.classes} | case.options
    cache = task.extract(backbone, tmp_path, **options)
    assert_same_logits(cache, task, model)
    assert embedkit.evaluate(backbone, task.manifest, **options).results[
        0
    ].test.mean_accuracy == task.accuracy(model)

    exported = repaired(cache, tmp_path, format=case.format)
    before, after = case.read(path), case.read(exported.folder / exported.checkpoint)
    assert len([key for key in before if not torch.equal(before[key], after[key])]) == 2
    model.load_state_dict(after)
    assert exported.result.test.mean_accuracy == task.accuracy(model)
    predicted = [task.classes[index] for index in task.logits(model).argmax(dim=1)]
    assert embedkit.predict(exported.folder, task.manifest).labels == predicted
    if exported.library != "pytorch" or case.format == "onnx":
        assert classes_by_card(exported, task) == predicted


def test_a_folder_with_one_logit_is_exported_with_one_logit(texts, tmp_path):
    task, kind = Task(texts), transformers.AutoModelForSequenceClassification

    def model_in(folder):
        return Joined(lambda m, batch: m.inner(**batch).logits, inner=kind.from_pretrained(folder))

    folder = makers.tiny_bert(tmp_path / "mine", "BertForSequenceClassification", num_labels=1)
    model = task.fitted(model_in(folder))
    model.inner.save_pretrained(folder)
    cache = task.extract(folder, tmp_path)
    assert_same_logits(cache, task, model)
    exported = repaired(cache, tmp_path)
    again = model_in(exported.folder)
    assert again.inner.classifier.out_features == 1 and exported.result.test.mean_accuracy == task.accuracy(
        again
    )
    assert embedkit.evaluate(exported.folder, texts).results[0].test.mean_accuracy == task.accuracy(again)


def test_a_transformer_that_averages_its_tokens_is_told_by_its_keys(pictures, tmp_path):
    task, name = Task(pictures), "vit_tiny_patch16_224"
    folder = timm_folder(tmp_path / "vit", name, num_classes=5, **VIT)
    model = task.fitted(timm.create_model(name, num_classes=2, global_pool="avg", **VIT))
    torch.save(model.state_dict(), tmp_path / "x.pt")
    cache = task.extract(folder, tmp_path, checkpoint=tmp_path / "x.pt", classes=task.classes, **STEPS)
    assert_same_logits(cache, task, model)
    assert repaired(cache, tmp_path).library == "timm"


def test_a_picture_head_on_another_pooling_is_found_and_serves_early_checkpoints_too(pictures, tmp_path):
    task, name, path = Task(pictures), "vit_tiny_patch16_224", tmp_path / "x.pt"
    folder = timm_folder(tmp_path / "vit", name, num_classes=5, **VIT)
    parts = {"trunk": timm.create_model(name, num_classes=0, **VIT), "fc": nn.Linear(24, 2)}
    model = task.fitted(Joined(lambda m, x: m.fc(m.trunk.forward_features(x)[:, 1:].mean(1)), **parts))
    torch.save(model.state_dict(), path)
    cache = task.extract(folder, tmp_path, checkpoint=path, early=[path], classes=task.classes, **STEPS)
    assert_same_logits(cache, task, model)
    (early,), val = cache.about.early_logits.values(), cache.about.rows.in_split("val")
    np.testing.assert_allclose(early[val], task.logits(model)[val], atol=2e-3)
    exported = repaired(cache, tmp_path)
    model.load_state_dict(torch.load(exported.folder / "checkpoint.pt"))
    assert exported.result.test.mean_accuracy == task.accuracy(model)


def test_an_activation_that_fits_better_than_relu_is_found_or_asked_for(pictures, tmp_path):
    task = Task(pictures)
    torch.save(task.fitted(makers.shake_norms(resnet(mlp(nn.Tanh())))).state_dict(), tmp_path / "x.pt")
    try:
        cache = task.extract(RESNET, tmp_path, checkpoint=tmp_path / "x.pt", classes=task.classes, **STEPS)
    except EmbedkitError as error:
        assert "Give it with --activation" in str(error)
    else:
        assert cache.about.provenance["settled"]["activation"] == "tanh"


def test_test_rows_settle_nothing(texts, tiny_bert, tmp_path):
    task = Task(texts)
    model = task.fitted(Joined(first_token, bert=bert(tiny_bert), classifier=nn.Linear(32, 1)))
    state = {key.replace("bert.", "encoder."): value for key, value in model.state_dict().items()}
    torch.save(state, tmp_path / "x.pt")
    (tmp_path / "test.csv").write_text(re.sub(r",(train|val)\n", ",test\n", texts.read_text()))
    with pytest.raises(EmbedkitError, match="Give --classes and --pooling"):
        embedkit.evaluate(tiny_bert, tmp_path / "test.csv", checkpoint=tmp_path / "x.pt")


def test_a_pooling_that_the_rows_do_not_settle_is_asked_for(texts, tiny_bert, tmp_path):
    torch.save(Joined(None, encoder=bert(tiny_bert), head=nn.Linear(32, 2)).state_dict(), tmp_path / "x.pt")
    with pytest.raises(EmbedkitError, match=r"do not settle it \(accuracy: pooler.*--pooling"):
        Task(texts).extract(tiny_bert, tmp_path, checkpoint=tmp_path / "x.pt", classes=["bad", "good"])


def test_first_outputs_that_were_trained_are_not_dropped(pictures, tmp_path):
    task = Task(pictures)
    torch.save(task.fitted(resnet(num_classes=1000)).state_dict(), tmp_path / "x.pt")
    with pytest.raises(EmbedkitError, match=r"predicts the first 2.*--classes"):
        task.extract(RESNET, tmp_path, checkpoint=tmp_path / "x.pt", **STEPS)


def test_without_its_head_an_mlp_is_still_repaired_at_its_last_layer(pictures, tmp_path, caplog):
    task = Task(pictures)
    model = task.fitted(resnet(mlp(nn.ReLU())))
    torch.save({key: value.half() for key, value in model.state_dict().items()}, tmp_path / "x.pt")
    cache = task.extract(RESNET, tmp_path, checkpoint=tmp_path / "x.pt", head=False, **STEPS)
    assert cache.about.width == 16 and "--activation relu" in caplog.text
    assert torch.load(repaired(cache, tmp_path).folder / "checkpoint.pt")["fc.4.weight"].dtype == torch.half


def test_training_takes_a_grey_trunk_from_under_an_own_head(pictures, tmp_path):
    torch.save(resnet(mlp(nn.ReLU()), in_chans=1).state_dict(), tmp_path / "x.pt")
    run = embedkit.train(pictures, RESNET, tmp_path / "run", checkpoint=tmp_path / "x.pt", epochs=1, **STEPS)
    assert Task(pictures).extract(run.folder, tmp_path).about.provenance["preprocessing"]["mean"] == [0.5]
