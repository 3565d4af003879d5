import csv
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import confusion_matrix

import embedkit
from embedkit import EmbedkitError
from tests import makers


@pytest.fixture
def lines(pictures, tmp_path):
    shutil.copytree(pictures.parent, tmp_path, dirs_exist_ok=True)
    with pictures.open() as file:
        return list(csv.DictReader(file))


def table(path, lines, columns=("path", "label", "tint")):
    return makers.write_csv(path, columns, ([line[name] for name in columns] for line in lines))


def test_the_figures_are_those_of_predict_and_of_probe(
    cli, pictures, picture_run, run_cache, lines, tmp_path
):
    status, printed, _ = cli(
        "evaluate", picture_run, pictures, "--attribute", "tint", "--json", "-o", "audit.html"
    )
    document, test = json.loads(printed), [line["split"] == "test" for line in lines]
    said, truth = (
        np.array(embedkit.predict(picture_run, pictures).labels)[test],
        np.array([line["label"] for line in lines])[test],
    )
    counts = [
        [document["confusion"]["model"][true].get(own, 0) for own in document["classes"]]
        for true in document["classes"]
    ]
    assert status == 0 and counts == confusion_matrix(truth, said, labels=document["classes"]).tolist()
    probed = embedkit.probe(run_cache, "erm").shipped.test
    assert [(own["name"], own["count"]) for own in document["results"][0]["test"]["groups"]] == [
        (own.name, own.count) for own in probed.groups
    ]
    page = (tmp_path / "audit.html").read_text()
    assert (
        "true and predicted class" in page
        and str(pictures.parent) not in page
        and str(picture_run.parent) not in page
    )


def test_rows_that_the_model_has_learnt_from_are_not_scored(picture_run, lines, tmp_path):
    trained = [line for line in lines if line["split"] == "train"]
    results = embedkit.evaluate(picture_run, table(tmp_path / "all.csv", lines))
    assert sum(group.count for group in results.shipped.test.groups) == len(lines) - len(trained)
    with pytest.raises(EmbedkitError, match="learnt from every row"):
        embedkit.evaluate(picture_run, table(tmp_path / "old.csv", trained))


def test_the_gate_fails_a_class_that_is_absent_or_unreadable(cli, picture_run, lines, tmp_path):
    new = [line for line in lines if line["split"] == "test"]
    assert cli("evaluate", picture_run, table(tmp_path / "new.csv", new), "--fail-under", "0")[0] == 0
    one = table(tmp_path / "one.csv", [line for line in new if line["label"] == "down"])
    status, _, errors = cli("evaluate", picture_run, one, "--fail-under", "0")
    assert status == 3 and "[across]" in errors
    (tmp_path / new[0]["path"]).write_text("not a picture")
    assert cli("evaluate", picture_run, "new.csv")[0] == 1
    checks = embedkit.evaluate(picture_run, tmp_path / "new.csv", skip_unreadable=True).shipped.test.checks
    assert [check.name for check in checks] == [f"{new[0]['label']}, with unreadable rows as wrong"]


def test_a_checkpoint_is_scored_in_its_own_class_order(cli, lines, tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    torch.nn.init.zeros_(model.fc.weight)
    model.fc.bias.data = torch.tensor([1.0, 0.0])
    torch.save(model.state_dict(), tmp_path / "model.pt")
    command = (
        "evaluate",
        "timm:test_resnet.r160_in1k",
        table(tmp_path / "new.csv", lines[:20]),
        "--checkpoint",
        "model.pt",
    )
    assert "--classes" in cli(*command)[2]
    document = json.loads(cli(*command, "--classes", "down,across", "--json")[1])
    assert [list(said) for said in document["confusion"]["model"].values()] == [["down"], ["down"]]
    assert "always answering" in document["caveats"][0]
    assert "its training rows" in " ".join(document["notes"])


def test_an_export_carries_its_threshold(pictures, picture_run, tmp_path):
    cache = embedkit.extract(
        pictures, picture_run, tmp_path / "a.h5", attributes=["tint"], precision="float32"
    )
    results = embedkit.probe(cache, ["erm", "auto"], positive="down", max_fpr=0.1)
    embedkit.export(results, tmp_path / "model")
    audited = embedkit.evaluate(
        tmp_path / "model", pictures, attributes=["tint"], positive="down", max_fpr=0.1
    )
    for found, expected in zip(audited.shipped.test.rates, results.shipped.test.rates, strict=True):
        assert (found.recall, found.false_positive_rate) == (expected.recall, expected.false_positive_rate)
    assert "A threshold is part of" in (tmp_path / "model" / "README.md").read_text()
