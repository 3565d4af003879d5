import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import embedkit
from embedkit.store.exported import read_seen_rows
from embedkit.store.findings import Slice
from tests import makers


@pytest.fixture
def lines(pictures, tmp_path):
    shutil.copytree(pictures.parent, tmp_path, dirs_exist_ok=True)
    with pictures.open() as file:
        return list(csv.reader(file))


def test_one_command_gives_a_report_and_a_model_and_resumes(cli, pictures, tiny_resnet, tmp_path):
    command = "repair", pictures, "-b", tiny_resnet, "--describe-with", "none", "-o", "out"
    status, printed, errors = cli(*command, "--json")
    assert status == 0 and "Features: 96 rows" in errors
    document, results = json.loads(printed), embedkit.read_results("out")
    assert document["recommendation"]["method"] == results.shipped.method and "slices" in document
    assert "embedkit report" in (tmp_path / document["report"]).read_text()

    cache = embedkit.open_cache("out/features.h5")
    expected = results.shipped.head.predict(cache.values[np.arange(96)])
    assert np.mean(embedkit.predict("out", pictures).probabilities.argmax(axis=1) == expected) > 0.95
    status, _, errors = cli(*command)
    assert status == 0 and "Features:" not in errors


def test_the_backbone_sees_only_the_rows_that_are_read(cli, lines, picture_run, monkeypatch, tmp_path):
    monkeypatch.setattr("embedkit.api.repair.MOST_ROWS", 10)
    monkeypatch.setattr("embedkit.api.repair.UNLABELLED_ROWS", 0)
    for line in lines[49:55]:
        line[1] = ""
    lines.append([*lines[7][:3], "val"])
    lines[-1][0] = shutil.copy(lines[7][0], "copy.png")
    makers.write_csv(tmp_path / "data.csv", lines[0], lines[1:])
    done = embedkit.repair("data.csv", picture_run, "out", describe_with="none")
    rows = embedkit.open_cache("out/features.h5").about.rows
    assert rows.labels.known.all() and 10 <= len(rows.in_split("train")) <= 11 and lines[7][0] in rows.ids
    assert any("train rows are not in the cache" in note for note in done.results.notes)
    assert len(read_seen_rows(done.model.folder)) >= 48


def test_it_stops_before_the_long_work(cli, lines, tiny_resnet, tmp_path):
    makers.write_csv(tmp_path / "no-val.csv", lines[0], [line for line in lines[1:] if line[3] != "val"])
    assert (
        "has no labelled val row"
        in cli("repair", "no-val.csv", "-b", tiny_resnet, "--checkpoint", tiny_resnet / "model.safetensors")[
            2
        ]
    )
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/report.html").write_text("my own")
    assert "Choose another -o" in cli("repair", "manifest.csv", "-b", tiny_resnet, "-o", "mine")[2]
    assert "Choose another -o" in cli("repair", "manifest.csv", "-b", tiny_resnet, "-o", tiny_resnet)[2]
    assert not list(tmp_path.rglob("*.h5*")) and (tmp_path / "mine/report.html").read_text() == "my own"


def test_a_slice_that_an_unused_column_defines_is_repaired(pictures, tiny_resnet, monkeypatch, tmp_path):
    def found_by_column(cache, output, **options):
        findings, rows = embedkit.discover(cache, **options), cache.about.rows
        with pictures.open() as file:
            tints = [line["tint"] for line in csv.DictReader(file)]
        makers.write_csv(
            output,
            ["id", "inferred_1"],
            [(rows.ids[row], tints[row]) for row in np.flatnonzero(rows.splits < 2)],
        )
        return replace(
            findings, slices=(Slice("down", (), "tint=red", False, (), ("tint=red",), 9, 0.1, (0, 0.4), 0.9),)
        )

    monkeypatch.setattr("embedkit.api.repair.discover", found_by_column)
    with pictures.open() as file:
        first = next(csv.DictReader(file))
    for labels in ((), {"id": [first["path"]], "label": [first["label"]]}):
        results = embedkit.repair(
            pictures, tiny_resnet, tmp_path / f"out-{len(labels)}", describe_with="none", labels=labels
        ).results
        assert results.recommendation.grouped_by == ("inferred_1",) and "dfr" in results.methods
