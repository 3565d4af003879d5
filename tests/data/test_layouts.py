"""Data sets of several files, and the ways in which they give their classes and attributes."""

import bz2
import gzip
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedkit import Data, EmbedkitError
from embedkit.data.reading import read_manifest, unused_columns
from embedkit.store.cache import open_cache
from embedkit.store.sources import find_manifest
from tests.data.shards import with_class_names

TABLE = "text,label\na,x\nb,y\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")
    return root


def rows_of(source, **options):
    return read_manifest(Data(source, **options)).rows


def labels_of(cells, **options):
    return rows_of(pd.DataFrame({"label": cells}), **options).labels.values()


def test_files_named_after_splits_are_one_data_set(tmp_path, caplog):
    files = {
        "Train.csv": "id,text,label\n1,a,x\n2,b,y",
        "valid.jsonl": '{"label": "y", "text": "c", "id": 1}',
        "test_set.tsv": "text\tid\nd\t1",
        "sample_submission.csv": "id,label\n1,x",
        "README.txt": "About",
    }
    manifest = read_manifest(Data(write(tmp_path, files)))
    rows = manifest.rows
    assert list(zip(rows.ids, manifest.inputs, rows.labels.values(), rows.splits, strict=True)) == [
        ("Train.csv:1", ("a",), "x", 0),
        ("Train.csv:2", ("b",), "y", 0),
        ("test_set.tsv:1", ("d",), "", 2),
        ("valid.jsonl:1", ("c",), "y", 1),
    ]
    assert "skipped sample_submission.csv" in caplog.text


@pytest.mark.parametrize(
    ("names", "pattern", "subsets", "splits"),
    [
        ("de.csv en.csv", "", "de en", None),
        ("2019.csv 2020.csv notes.tsv", "*.csv", "2019 2020", None),
        ("data/de/train.csv data/en/dev.csv", "", "de en", [0, 1]),
        ("de_test.csv train-en-00000-of-00001.csv", "", "de en", [2, 0]),
        ("train-000.csv train-001.csv train-002.csv", "train-{000..001}.csv", "train train", None),
        ("contest.csv devices.csv", "", "contest devices", None),
    ],
)
def test_a_files_name_is_a_column(names, pattern, subsets, splits, tmp_path):
    write(tmp_path, dict.fromkeys(names.split(), "text,label\na,x"))
    manifest = read_manifest(Data(tmp_path / pattern, ["file"]))
    assert manifest.rows.attributes["file"].values() == subsets.split()
    assert (None if manifest.split_seed is not None else manifest.rows.splits.tolist()) == splits


def test_a_file_per_class_and_unused_columns(tmp_path):
    write(tmp_path, {"neg.csv": "text,site\na,s", "pos.csv": "text\nb"})
    assert rows_of(tmp_path, columns={"label": "file"}).labels.values() == ["neg", "pos"]
    assert unused_columns(Data(tmp_path)) == {"site": ["s", ""], "file": ["neg", "pos"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.csv": TABLE, "test.csv": "text,label\nc,X"}, "row 2 of train.csv: .* in row 2 of test.csv"),
        (
            {"train.csv": TABLE, "test.csv": "body,label\nc,x"},
            "test.csv has no column 'text'; its columns are 'body'",
        ),
        (
            {"de.csv": TABLE, "en.csv": "body,stars\nc,x"},
            "en.csv has no column 'text'; its columns are 'body'",
        ),
        ({"metadata.csv": "file_name\na/1.png\nb/1.png"}, "folders a, b, give --label-column folder"),
        ({"metadata.jsonl": "", "a/1.png": "", "b/1.png": ""}, "metadata.jsonl is empty"),
        ({"train.csv": TABLE, "train.tsv": TABLE}, "both train.csv and train.tsv"),
        ({"train.csv.gz": TABLE}, "train.csv.gz cannot be unpacked"),
    ],
)
def test_a_fault_names_its_file(files, message, tmp_path):
    with pytest.raises(EmbedkitError, match=message):
        rows_of(write(tmp_path, files))


def test_compressed_tables(tmp_path):
    lines = b'{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}'
    with zipfile.ZipFile(tmp_path / "m.csv.zip", "w") as archive:
        archive.writestr("m.csv", TABLE)
    (tmp_path / "m.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    (tmp_path / "m.tsv.bz2").write_bytes(bz2.compress(TABLE.replace(",", "\t").encode()))
    (tmp_path / "m.jsonl.xz").write_bytes(lzma.compress(lines))
    (tmp_path / "m.jsonl.zst").write_bytes(pa.compress(lines, "zstd", asbytes=True))
    assert [rows_of(path).labels.values() for path in tmp_path.iterdir()] == [["x", "y"]] * 5


def test_metadata_gives_the_labels_of_an_image_folder(tmp_path):
    files = {
        "train/metadata.jsonl": json.dumps({"file_name": "site/1.png", "label": "cat", "text": "a caption"}),
        "test/metadata.csv": "file_name,label\nsite/1.png,dog",
        **{f"{split}/site/1.png": split for split in ("train", "test")},
    }
    manifest = read_manifest(Data(write(tmp_path, files), ["folder"]))
    assert [Path(path).read_text() for path in manifest.inputs] == ["test", "train"]
    rows = manifest.rows
    assert (rows.labels.values(), rows.splits.tolist()) == (["dog", "cat"], [2, 0])
    assert rows.attributes["folder"].names == ("site",)


def test_stray_tables_and_archives_leave_class_folders_as_they_are(tmp_path):
    files = ["cat/1.png", "cat/2.png", "dog/3.png", "pets.tar.gz", "scores.csv", "cat/notes.json"]
    assert rows_of(write(tmp_path, dict.fromkeys(files, "path,label\ncat/1.png,x"))).labels.values() == [
        "cat",
        "cat",
        "dog",
    ]


def test_class_labels_keep_their_names_and_order(tmp_path):
    table = pa.table({"label": [1, -1, 0, None], "attribute": [0, 1, -1, 1]})
    pq.write_table(
        with_class_names(table, label=["pos", "neg"], attribute=["m", "f"]), tmp_path / "m.parquet"
    )
    rows = rows_of(tmp_path / "m.parquet")
    assert (rows.classes, rows.labels.codes.tolist()) == (("pos", "neg"), [1, -1, 0, -1])
    assert rows.attributes["attribute"].values() == ["m", "f", "", "f"]
    assert rows_of(table).classes == ("0", "1", "-1")  # without names, -1 may be a class
    with pytest.raises(EmbedkitError, match="row 1: label is 1, but the file names 1 classes"):
        rows_of(with_class_names(table, label=["pos"]))


def test_ids_find_their_files(tmp_path):
    files = {name: name for name in ("in/a.JPG", "in/a.json", "in/1.2.3.png", "in/b", "in/b.png")}
    write(tmp_path, files | {"m.csv": "path,label\na,x\n1.2.3,y\nb,x"})
    data = Data(tmp_path / "m.csv", root=tmp_path / "in")
    manifest = read_manifest(data)
    assert [Path(path).name for path in manifest.inputs] == ["a.JPG", "1.2.3.png", "b"]
    assert manifest.rows.ids.tolist() == ["a", "1.2.3", "b"]
    write(tmp_path, {"in/a.png": ""})
    with pytest.raises(EmbedkitError, match=r"row 2: 'a' may be any of a\.JPG, a\.png"):
        read_manifest(data)


def test_one_hot_columns():
    frame = pd.DataFrame(
        {"text": [*"abc"], "NV": [0.0, 1.0, 0.0], "MEL": [True, False, False], "UNK": ["0e0", "", "no"]}
    )
    rows = rows_of(frame, one_hot=["NV", "MEL", "UNK"])
    assert (rows.labels.values(), rows.classes) == (["MEL", "NV", ""], ("NV", "MEL"))
    with pytest.raises(
        EmbedkitError, match=r"its columns are 'text', .*--label-column.*--one-hot NV,MEL,UNK"
    ):
        rows_of(frame)
    for cells, message in (
        ([1, 0, 0], "row 1: both MEL and UNK .* multi-label"),
        ([0, 0.5, 0], "row 2: UNK is '0.5'"),
    ):
        with pytest.raises(EmbedkitError, match=message):
            rows_of(frame.assign(UNK=cells), one_hot="NV,MEL,UNK")
    with pytest.raises(EmbedkitError, match=r"--label-column\.$"):
        rows_of(frame.assign(UNK=1))


def test_a_class_from_the_files_name(tmp_path):
    write(
        tmp_path,
        dict.fromkeys(
            ["flat/great_dane_1.jpg", "flat/pug_20.jpg", "by/train/cat.0.jpg", "by/test/7.jpg"], ""
        ),
    )
    assert rows_of(tmp_path / "flat", label_from_name=r"(.+)_\d+").labels.values() == ["great_dane", "pug"]
    assert rows_of(tmp_path / "by", label_from_name=r"^([a-z]+)\.").labels.values() == ["", "cat"]
    for pattern, message in (
        (None, "--label-from-name"),
        ("(pug)", "'great_dane_1.jpg' does not match"),
        ("p", "no group"),
    ):
        with pytest.raises(EmbedkitError, match=message):
            rows_of(tmp_path / "flat", label_from_name=pattern)


def test_labels_are_mapped_onto_fewer_classes():
    cells = ["mel", "BCC", "bcc", "nevus", "unsure", None]
    mapping = {"mel,bcc": "malignant", "unsure": "", "*": "benign"}
    assert labels_of(cells, map_labels=mapping) == [*["malignant"] * 3, "benign", "", ""]
    assert labels_of([1, 2, -1], map_labels={1: 2, 2: 1, -1: None}) == ["2", "1", ""]
    with pytest.raises(EmbedkitError, match="Did you mean nevus"):
        labels_of(cells, map_labels={"mel": "a", "nevuss": "b"})


@pytest.mark.parametrize(
    "cells",
    [
        [["a", "b"], ["b", "a"]],
        [np.array([1, 2]), np.array([2])],
        [("a", "b")],
        ['["a"]'],
        ["[1 2]"],
        ["a|b", "a", "b"],
        ["a, b", "b, a"],
    ],
    ids=str,
)
def test_a_list_of_labels_is_refused(cells):
    with pytest.raises(EmbedkitError, match=r"row \d: .* multi-label"):
        labels_of(cells)


def test_labels_that_only_resemble_lists_are_kept():
    cells = ["[0, 10)", "(10, 20]", "[unknown]", "tench, Tinca tinca", "tench"]
    assert labels_of(cells) == cells


def test_numbers_are_cut_into_ranges():
    def ranges(cells, name="age", **options):
        frame = pd.DataFrame({"label": "x", name: cells})
        return rows_of(frame, attributes=[name], **options).attributes[name]

    given = ranges(["60", "5", "30.0", "29,5", "NA", ""], bins={"age": [30, 60]})
    assert given.names == ("under 30", "30 to under 60", "60 and over")
    assert given.codes.tolist() == [2, 0, 1, 0, -1, -1]
    ages = np.random.default_rng(0).uniform(18, 90, 400)
    assert np.mean(ranges(ages).codes == pd.qcut(ages, 4, labels=False)) > 0.98
    for kept in (
        ranges(range(20)),
        ranges(range(5, 45, 2), "hospital_id"),
        ranges(ages[:20], bins={"age": []}),
    ):
        assert len(kept.names) == 20
    with pytest.raises(EmbedkitError, match="row 2: age is '1,234'"):
        ranges(["5", "1,234"], bins={"age": [30]})
    with pytest.raises(EmbedkitError, match="rising numbers"):
        ranges(["5"], bins={"age": [60, 30]})


def test_a_cache_reads_its_data_again_in_the_same_way(cli, tmp_path):
    lines = [
        f"text {n},{int(n % 3 == 0)},{int(n % 3 == 1)},{int(n % 3 == 2)},{20 + 2 * n},{n}" for n in range(40)
    ]
    for name, own in (("de", lines[:20]), ("en", lines[20:])):
        write(tmp_path, {f"in/{name}.csv": "\n".join(["text,a,b,c,age,size", *own])})
    np.save("x.npy", np.random.default_rng(0).normal(size=(40, 8)))
    options = "--one-hot a,b,c --map-label b,c=rest --bins size=10 --attribute age --attribute file"
    assert cli("import", "x.npy", "in/*.csv", *options.split(), "-o", "x.h5")[0] == 0
    path = tmp_path / "in" / "en.csv"
    path.write_text(
        path.read_text().replace(",98,", ",980,").replace(",80,", ",81,")
    )  # which moves a quartile
    cache = open_cache("x.h5")
    before, again = cache.about.rows, find_manifest(cache).rows
    assert again.labels.values() == ["rest" if n % 3 else "a" for n in range(40)]
    assert again.attributes["size"].values() == ["under 10"] * 10 + ["10 and over"] * 30
    assert all(
        again.attributes[name].values() == before.attributes[name].values() for name in ("age", "file")
    )


LONG = "w" * 50_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"text,{LONG}\na,b", "--label-column"),
        (",".join(f"{LONG[:90]}{n}" for n in range(2000)) + ",label\n" + "," * 2000 + "x", "--text-column"),
        (f"text,label,split\na,x,{LONG}", "Write train"),
        (f"text,label\na,{LONG}\nb,{LONG.upper()}", "Spell them alike"),
        ("path,label\n" + "".join(f"{LONG[:300]}{n}.png,{n % 2}\n" for n in range(300)), "cannot be read"),
    ],
    ids=lambda value: value[:16],
)
def test_messages_are_short_whatever_the_input(text, message, cli, tmp_path):
    status, _, errors = cli(
        "extract", write(tmp_path, {"m.csv": text}) / "m.csv", "-b", "timm:none", "-o", "x.h5"
    )
    assert (status, message in errors, "--root" in errors) == (1, True, False)
    assert len(errors) < 1500 and errors.count("\n") <= 8
