"""No work is overwritten, no damaged file is believed, and large or odd inputs end without a traceback."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import embedkit
from embedkit import EmbedkitError
from embedkit.files import write_lock
from tests import makers
from tests.loop import cache_of, read_lines, save_lines, world


def noise(path, labels, seed=0, **columns):
    values = np.random.default_rng(seed).normal(size=(len(labels), 16))
    return embedkit.import_features(values, {"label": labels, **columns}, path)


def test_predictions_that_are_the_input_or_were_added_to_are_kept(picture_run, pictures, tmp_path):
    output = tmp_path / "p.csv"
    embedkit.predict(picture_run, pictures, output)
    before = output.read_bytes()
    with pytest.raises(EmbedkitError, match="Choose another -o"):
        embedkit.predict(
            picture_run, embedkit.Data(output, columns={"path": "id"}, root=pictures.parent), output
        )
    assert output.read_bytes() == before
    save_lines(output, [line | {"checked": "yes"} for line in read_lines(output)])
    with pytest.raises(EmbedkitError, match="Choose another -o"):
        embedkit.predict(picture_run, pictures, output)


def test_a_list_with_only_an_attribute_filled_in_is_kept(tmp_path):
    cache, _ = world(tmp_path)
    table = embedkit.annotate(cache, 5, tmp_path / "todo.csv").table
    save_lines(table, [line | {"Cue": "yes"} for line in read_lines(table)])
    with pytest.raises(EmbedkitError, match="holds answers"):
        embedkit.annotate(cache, 5, table)


def test_caches_of_one_name_do_not_replace_each_others_results(cli):
    for seed, name in enumerate("ab"):
        noise(f"{name}/x.h5", ["p", "q"] * 50, seed)
    assert [cli("probe", f"{name}/x.h5", "-m", "logistic")[0] for name in "aab"] == [0, 0, 1]
    assert embedkit.read_results("results/x-logistic").cache["path"].endswith("a/x.h5")


@pytest.mark.parametrize("kind", ["extracted", "truncated", "array attribute"])
def test_import_replaces_only_an_imported_cache(kind, run_cache, tmp_path):
    path = Path(shutil.copy(run_cache, tmp_path / "x.h5"))
    if kind != "extracted":
        with h5py.File(path, "w") as file:
            file["values"], file.attrs["format"] = np.ones(10_000), [1, 2]
    path.write_bytes(before := path.read_bytes()[: 20_000 if kind == "truncated" else None])
    with pytest.raises(EmbedkitError, match="left as it is"):
        noise(path, ["p", "q"] * 50)
    assert path.read_bytes() == before


def test_a_lock_leaves_the_temporary_file_of_a_longer_name(tmp_path):
    for name in (".erm.h5.12.tmp", ".erm.12.tmp"):
        (tmp_path / name).touch()
    with write_lock(tmp_path / "erm"):
        assert [path.name for path in tmp_path.glob(".*.tmp")] == [".erm.h5.12.tmp"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cache_is_unmapped_before_it_is_replaced(texts, tiny_bert, tmp_path, monkeypatch):
    path, mapped, rename = tmp_path / "x.h5", [], Path.replace
    embedkit.extract(texts, tiny_bert, path)

    def watched(self, target):
        mapped.append(str(path) in Path("/proc/self/maps").read_text())
        return rename(self, target)

    monkeypatch.setattr(Path, "replace", watched)
    embedkit.extract(texts, tiny_bert, path, attributes=["negation"])
    assert mapped == [False]


def damage(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model/model.safetensors", "early-20.safetensors"])
def test_a_run_with_damaged_weights_is_refused(name, picture_run, pictures, tmp_path):
    damage(shutil.copytree(picture_run, tmp_path / "run") / name)
    with pytest.raises(EmbedkitError, match=f"{name} is missing, damaged or changed"):
        embedkit.extract(pictures, tmp_path / "run", tmp_path / "x.h5")


def test_an_export_with_damaged_weights_is_refused(run_cache, pictures, tmp_path):
    folder = embedkit.export(embedkit.probe(run_cache, ["erm"]), tmp_path / "out").folder
    (folder / "README.md").write_text("mine")
    embedkit.predict(folder, pictures)
    damage(folder / "model.safetensors")
    with pytest.raises(EmbedkitError, match="fails its checksum"):
        embedkit.predict(folder, pictures)


def test_damaged_results_are_refused_or_read_unchanged(tmp_path):
    def content():
        results = embedkit.read_results(tmp_path)
        return results.to_dict(), [result.head.weight.tolist() for result in results.results]

    embedkit.probe(cache_of(tmp_path / "x.h5", makers.shortcut_features()), ["erm", "self"], output=tmp_path)
    path, expected, rng, refused = tmp_path / "results.parquet", content(), np.random.default_rng(0), 0
    whole = path.read_bytes()
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            assert content() == expected
        except EmbedkitError:
            refused += 1
    assert refused > 50


def test_classes_that_look_like_dates_stay_text(tmp_path):
    cache = noise(tmp_path / "x.h5", ["2024-01-01", "2024-02-01"] * 50)
    results = embedkit.probe(cache, ["logistic"], output=tmp_path)
    assert embedkit.read_results(tmp_path).shipped.test == results.shipped.test


def test_one_long_id_costs_its_own_length(tmp_path):
    ids = ["x" * 20_000, *map(str, range(1999))]
    cache = noise(tmp_path / "x.h5", ["p", "q"] * 1000, id=ids)
    assert cache.about.rows.ids.tolist() == ids and cache.path.stat().st_size < 300_000


def test_reading_pictures_leaves_pillows_limit_alone(pictures):
    code = (
        "from PIL import Image; before = Image.MAX_IMAGE_PIXELS; from embedkit.inputs.image import open_picture;"
        f"open_picture({str(pictures.parent / '0.png')!r}); assert Image.MAX_IMAGE_PIXELS == before"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_escape_sequences_in_names_do_not_reach_the_terminal(cli):
    noise("x.h5", ["\x1b]0;title\x07", "\x9b2J"] * 50)
    for command in (["inspect", "x.h5"], ["probe", "x.h5", "--seeds", 1, "--fail-under", 1]):
        printed = "".join(cli(*command)[1:])
        assert "title" in printed and not set(printed) & set("\x1b\x07\x9b")


def test_only_the_groups_that_occur_are_listed_where_there_could_be_millions(cli):
    lines = [[f"text {row}", row, row % 500, "train"] for row in range(10_000)]
    data = makers.write_csv(Path("m.csv"), ["text", "label", "attribute", "split"], lines)
    assert len(embedkit.inspect(data)["groups"]) == 10_000 and cli("inspect", data)[1].count("\n") < 120


def test_auto_separates_hundreds_of_classes(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(4500) % 300
    values = rng.normal(size=(300, 64))[labels] + rng.normal(size=(4500, 64))
    table = {"label": labels.tolist(), "split": np.repeat(["train", "val", "test"], 1500).tolist()}
    results = embedkit.probe(embedkit.import_features(values, table, tmp_path / "x.h5"), ["auto"], seeds=[1])
    assert results.shipped.test.mean_accuracy > 0.9


def test_the_terminal_says_why_a_method_was_left_out(cli):
    noise("x.h5", ["p", "q", "r"] * 20 + ["p", "q"] * 20, split=["train", "test"] * 30 + ["val"] * 40)
    assert "pool has no labelled row of class 'r'" in cli("probe", "x.h5", "--seeds", 1)[1]


def test_odd_arguments_end_in_a_message(cli, picture_run, pictures):
    embedkit.probe(noise("x.h5", ["p", "q"] * 48), ["logistic"], output="results")
    np.save("x.npy", np.eye(96))
    record = shutil.copytree(picture_run, Path("run")) / "run.json"
    record.write_text(
        json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "settings"})
    )
    for words, command in {
        "seed": ("probe", "x.h5", "-o", "other", "--seeds", "1" * 23),
        "root folder": ("import", "x.npy", pictures, "-o", "/"),
        "lacks settings": ("extract", pictures, "-b", "run", "-o", "y.h5"),
        "is a folder": ("report", "results", "-o", "run"),
    }.items():
        status, _, message = cli(*command)
        assert status == 1 and words in message, command


def test_a_folder_that_cannot_be_written_is_found_before_any_fit(tmp_path, monkeypatch):
    def read_only(**_):
        raise PermissionError(13, "Permission denied")

    cache, tasks = noise(tmp_path / "x.h5", ["p", "q"] * 48), []
    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    with pytest.raises(EmbedkitError, match="Permission denied"):
        embedkit.probe(cache, [embedkit.Method("counted", "", tasks.append)], output=tmp_path / "results")
    assert not tasks
