"""The files in tests/formats were written by a release. Never regenerate them; add a folder for each new version."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import embedkit
from embedkit import EmbedkitError
from embedkit.core.head import softmax

V1, V2 = (Path(__file__).parents[1] / "formats" / name for name in ("v1", "v2"))


def test_a_version_1_cache_opens_whole():
    cache = embedkit.open_cache(V1 / "cache.h5")
    cache.verify()
    rows = cache.about.rows
    assert (cache.values.shape, rows.classes, rows.attributes["negation"].names) == (
        (96, 8),
        ("bad", "good"),
        ("0", "1"),
    )
    assert (np.bincount(rows.splits).tolist(), np.bincount(cache.about.roles).tolist()) == (
        [48, 24, 24],
        [48, 12, 12, 24],
    )
    assert list(cache.about.early_logits) == ["10%", "20%", "50%"]


def test_a_version_1_run_gives_the_features_that_it_gave(tmp_path):
    old = embedkit.open_cache(V1 / "cache.h5")
    new = embedkit.extract(
        V1 / "manifest.csv", V1 / "run", tmp_path / "x.h5", precision="float32", device="cpu"
    )
    np.testing.assert_allclose(new.values[:], old.values[:], atol=1e-4)
    np.testing.assert_allclose(new.about.early_logits["20%"], old.about.early_logits["20%"], atol=1e-4)
    assert np.array_equal(new.about.head.weight, old.about.head.weight)


def test_version_1_results_open_whole():
    results, cache = embedkit.read_results(V1 / "results"), embedkit.open_cache(V1 / "cache.h5")
    test = cache.about.rows.in_split("test")
    assert (results.methods, results.cache["identity"]) == (["erm", "dfr", "self"], cache.identity)
    assert results.recommended.method in results.methods
    assert len(results.of("self")[0].picked.ids) == 12
    for result in results.results:
        right = result.head.predict(cache.values[test]) == cache.about.rows.labels.codes[test]
        assert result.test.mean_accuracy == pytest.approx(right.mean())


def test_version_1_class_names_that_look_like_dates_come_back_as_text():
    assert [group.name for group in embedkit.read_results(V1 / "dates").shipped.test.groups] == [
        "2024-01-01",
        "2024-02-01",
    ]


@pytest.mark.parametrize("folder", [V1, V2], ids=["v1", "v2"])
def test_stored_results_export_again_and_the_stored_export_predicts(folder, tmp_path):
    head, data = embedkit.read_results(folder / "results").of("dfr")[0].head, folder / "manifest.csv"
    expected = softmax(head.logits(embedkit.open_cache(folder / "cache.h5").values[:]))
    again = embedkit.export(
        folder / "results",
        tmp_path / "out",
        "dfr",
        backbone=folder / "run",
        cache=folder / "cache.h5",
        data=data,
    )
    for model in (folder / "export", again.folder):
        np.testing.assert_allclose(embedkit.predict(model, data).probabilities, expected, atol=2e-3)
        cache = embedkit.extract(data, model, tmp_path / "x.h5")
        assert embedkit.probe(cache, ["erm"]).caveats[-1].startswith("24 of 24 val rows were not used")


def test_a_version_1_cache_can_be_probed_and_extracted_into(tmp_path):
    path = shutil.copy(V1 / "cache.h5", tmp_path)
    old, new = embedkit.read_results(V1 / "results").of("erm")[0], embedkit.probe(path, ["erm"]).shipped
    assert [group.accuracy for group in new.test.groups] == [group.accuracy for group in old.test.groups]
    cache = embedkit.extract(V1 / "manifest.csv", V1 / "run", path, precision="float32")
    assert (cache.format_version, cache.identity) == (2, embedkit.open_cache(V1 / "cache.h5").identity)


def test_a_version_2_cache_opens_whole():
    cache = embedkit.open_cache(V2 / "cache.h5")
    cache.verify()
    rows = cache.about.rows
    assert rows.ids[4:7].tolist() == ["r4", "x" * 300, "r6"]
    assert np.array_equal(rows.clusters[::2], rows.clusters[1::2]) and len(set(rows.clusters)) > 20


def test_files_from_a_newer_release_are_refused_by_name_and_never_replaced(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "newer")
    with h5py.File(folder / "cache.h5", "r+") as file:
        file.attrs["format_version"] = 99
    record = folder / "run" / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    table = pq.read_table(path := folder / "results" / "results.parquet")
    pq.write_table(table.replace_schema_metadata({"embedkit": json.dumps({"format_version": 99})}), path)
    for name, attempt in (
        ("cache.h5", lambda: embedkit.probe(folder / "cache.h5")),
        (
            "cache.h5",
            lambda: embedkit.import_features(np.ones((96, 2)), V1 / "manifest.csv", folder / "cache.h5"),
        ),
        ("run.json", lambda: embedkit.extract(V1 / "manifest.csv", folder / "run", tmp_path / "x.h5")),
        ("results.parquet", lambda: embedkit.read_results(folder / "results")),
        ("results.parquet", lambda: embedkit.probe(V1 / "cache.h5", ["erm"], output=folder / "results")),
    ):
        with pytest.raises(EmbedkitError, match=f"{name} is a .* format version 99, from a newer embedkit"):
            attempt()
