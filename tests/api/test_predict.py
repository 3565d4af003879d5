import csv
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import embedkit
from embedkit import EmbedkitError
from tests import makers


@pytest.fixture(scope="module")
def expected(picture_run, pictures):
    """The probabilities of each picture, from timm alone."""
    model = timm.create_model(f"local-dir:{picture_run / 'model'}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(pictures.parent.glob("*.png"))
    with torch.no_grad():
        logits = model(torch.stack([prepare(Image.open(path)) for path in paths]))
    return dict(zip([path.name for path in paths], logits.softmax(1).numpy(), strict=True))


@pytest.fixture
def flat(pictures, tmp_path):
    (tmp_path / "new").mkdir()
    for name in ("3.png", "10.png", "4.png"):
        shutil.copy(pictures.parent / name, tmp_path / "new")
    return tmp_path / "new"


def lines(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_file_has_timms_probabilities_in_manifest_order(cli, picture_run, pictures, expected, tmp_path):
    status, output, _ = cli("predict", picture_run, pictures, "-o", "p.csv", "--precision", "float32")
    header, *rows = lines(tmp_path / "p.csv")
    assert (status, output.strip()) == (0, "p.csv: 96 predictions")
    assert header == ["id", "prediction", "probability_across", "probability_down"]
    assert [row[0] for row in rows] == [f"{number}.png" for number in range(96)]
    for name, label, *shares in rows:
        np.testing.assert_allclose(np.array(shares, float), expected[name], atol=1e-3)
        assert label == ("across", "down")[expected[name].argmax()]


def test_a_folder_may_be_flat_or_nested(picture_run, flat, expected):
    for folder in ("test", "=cats"):
        (flat / folder).mkdir()
        shutil.copy(flat / "3.png", flat / folder)
    (flat / ".DS_Store").touch()
    found = embedkit.predict(picture_run, flat, flat.parent / "p.csv", precision="float32")
    assert list(found.ids) == ["10.png", "3.png", "4.png", "=cats/3.png", "test/3.png"]
    np.testing.assert_allclose(
        found.probabilities, [expected[name.split("/")[-1]] for name in found.ids], atol=1e-3
    )
    assert lines(flat.parent / "p.csv")[4][0] == "'=cats/3.png"


def test_other_columns_are_never_in_the_way(picture_run, flat):
    table = pd.DataFrame(
        {"file": ["4.png", "3.png"], "label": ["Cat", "cat"], "split": "live", "id": ["007", "7"]}
    )
    found = embedkit.predict(picture_run, embedkit.Data(table, columns={"path": "file"}, root=flat))
    assert list(found.ids) == ["007", "7"]


def test_unreadable_pictures_are_listed_or_left_blank(cli, picture_run, flat, tmp_path):
    (flat / "3.png").write_text("not a picture")
    status, _, message = cli("predict", picture_run, flat, "-o", "p.csv")
    assert status == 1 and "row 2" in message and "--skip-unreadable" in message
    assert not (tmp_path / "p.csv").exists()
    makers.write_csv(flat / "manifest.csv", ["path"], [["gone.png"], ["4.png"], ["3.png"]])
    status, _, message = cli(
        "predict", picture_run, flat, "-o", "p.csv", "--skip-unreadable", "--batch-size", 1
    )
    _, gone, fine, broken = lines(tmp_path / "p.csv")
    assert status == 0 and "gone.png" in message and "3.png" in message
    assert (gone, broken) == (["gone.png", "", "", ""], ["3.png", "", "", ""]) and all(fine)


def test_only_predictions_are_replaced(picture_run, flat):
    manifest = makers.write_csv(flat / "list.csv", ["path"], [["4.png"]])
    for _ in range(2):
        embedkit.predict(picture_run, manifest, flat / "p.csv")
    with pytest.raises(EmbedkitError, match="not a file of predictions"):
        embedkit.predict(picture_run, manifest, manifest)
    assert lines(manifest) == [["path"], ["4.png"]]


def test_a_model_that_does_not_suit_is_named(picture_run, tiny_resnet, texts, flat):
    for model, data, words in (
        (tiny_resnet, flat, "no head with named classes"),
        (picture_run, texts, "takes pictures"),
        (flat / "absent", flat, "no model folder"),
    ):
        with pytest.raises(EmbedkitError, match=words):
            embedkit.predict(model, data)


def test_a_model_of_pairs_asks_for_the_second_text(tiny_bert, texts, tmp_path):
    results = embedkit.probe(embedkit.extract(texts, tiny_bert, tmp_path / "x.h5"), ["retrain"], seeds=[1])
    embedkit.export(results, tmp_path / "out")
    with pytest.raises(EmbedkitError, match="--text-pair-column"):
        embedkit.predict(tmp_path / "out", {"text": ["a good film"]})


def test_reduced_precision_changes_no_decision(tiny_bert, tmp_path):
    data = makers.text_manifest(tmp_path, 3000)
    cache = embedkit.extract(embedkit.Data(data, allow_overlap=True), tiny_bert, tmp_path / "x.h5")
    direction = np.random.default_rng(0).normal(size=32)
    head = embedkit.Head([0 * direction, direction], [0, -np.median(cache.values[:] @ direction)])
    method = embedkit.Method("halving", "", lambda task: embedkit.Fit(head))
    folder = embedkit.export(embedkit.probe(cache, [method]), tmp_path / "out").folder
    quick, exact = (embedkit.predict(folder, data, precision=name) for name in ("auto", "float32"))
    assert (head.predict(cache.values[:]) != exact.probabilities.argmax(axis=1)).any()
    assert quick.labels == exact.labels
    assert (np.abs(quick.probabilities - exact.probabilities) > 1e-5).mean() > 0.5
