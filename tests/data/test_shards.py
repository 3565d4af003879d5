"""Pictures in shards and in tables give what the same pictures give as files."""

import json
import pickle
import re
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import embedkit
from embedkit import Data, EmbedkitError
from embedkit.data import arrow
from embedkit.data.reading import read_manifest
from embedkit.inputs.embedded import content_of, fetched, in_copy, write_copy
from tests.data.shards import CLASSES, records_of, write_files_as_tar, write_parquet, write_shards, write_tar
from tests.makers import write_csv

FORMATS = ["parquet", "tar", "tar.gz"]


@pytest.fixture(scope="module")
def records(pictures):
    return records_of(pictures)


@pytest.fixture(scope="module")
def sources(pictures, records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    lines = [[pictures.parent / row["path"], row["label"], row["tint"], row["split"]] for row in records]
    files = write_csv(folder / "files.csv", ["path", "label", "tint", "split"], lines)
    return {"files": files} | {name: write_shards(folder / name, records, name) for name in FORMATS}


def assert_holds(source, records, **options):
    manifest = read_manifest(Data(source, ["tint"], **options))
    digests, faults = manifest.digests()
    assert not faults
    assert digests.tobytes() == b"".join(xxhash.xxh3_128_digest(row["bytes"]) for row in records)
    assert manifest.rows.labels.values() == [row["label"] for row in records]
    assert manifest.rows.attributes["tint"].values() == [row["tint"] for row in records]
    if manifest.split_seed is None:
        assert [("train", "val", "test")[code] for code in manifest.rows.splits] == [
            r["split"] for r in records
        ]
    return manifest


@pytest.mark.parametrize("name", FORMATS)
def test_shards_give_the_features_of_files(name, sources, records, tiny_resnet, tmp_path):
    manifest = assert_holds(sources[name], records)
    assert (manifest.split_seed, manifest.rows.ids.tolist()) == (None, [row["path"] for row in records])
    files, shards = (
        embedkit.extract(sources[own], tiny_resnet, tmp_path / f"{own}.h5", precision="float32", batch_size=5)
        for own in ("files", name)
    )
    np.testing.assert_array_equal(files.values[:], shards.values[:])


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_read_in_any_order_and_in_another_process(name, sources, records, tmp_path):
    order = np.random.default_rng(0).permutation(len(records))
    inputs = pickle.loads(pickle.dumps(read_manifest(Data(sources[name])).take(order).inputs))
    write_copy(inputs, tmp_path / "copy")
    for form in (inputs, fetched(inputs), in_copy(inputs, tmp_path / "copy")):
        assert list(map(content_of, form)) == [records[row]["bytes"] for row in order]
    assert (tmp_path / "copy").exists() == (name != "tar")


def test_the_whole_job_runs_on_shards(sources, tiny_resnet, cli, tmp_path, monkeypatch):
    reads, batches = [], arrow._batches
    monkeypatch.setattr(arrow, "_batches", lambda *given: reads.append(given) or batches(*given))
    found = {}
    for name in ("files", "parquet", "tar"):
        data, tint = sources[name], ("--attribute", "tint")
        assert (
            cli("train", data, "-b", tiny_resnet, "-o", f"run-{name}", "--epochs", 3, "--batch-size", 16)[0]
            == 0
        )
        if name == "parquet":  # for the digests, the check and the copy, however many epochs there are
            groups = sum(pq.ParquetFile(file).num_row_groups for file in data.iterdir())
            assert len(reads) <= 3 * groups
        assert not list((tmp_path / f"run-{name}").glob("*.tmp"))
        for command in (
            ("extract", data, *tint, "-b", f"run-{name}", "-o", f"{name}.h5"),
            ("probe", f"{name}.h5", "-m", "dfr", "--seeds", 1, "-o", f"results-{name}"),
            ("annotate", f"{name}.h5", "--attribute", "blurred", "-n", 6, "-o", f"todo-{name}.csv"),
            ("report", f"results-{name}", "-o", f"report-{name}.html"),
            ("export", f"results-{name}", "-m", "dfr", "-o", f"model-{name}"),
            ("predict", f"model-{name}", data, "-o", f"{name}.csv"),
            ("evaluate", f"run-{name}", data, *tint, "-o", f"audit-{name}.html"),
        ):
            status, _, errors = cli(*command)
            assert status == 0, errors
        pages = [
            (tmp_path / f"{page}-{name}.html").read_text("utf-8") for page in ("todo", "report", "audit")
        ]
        found[name] = (
            (tmp_path / f"run-{name}/model/model.safetensors").read_bytes(),
            pd.read_csv(f"{name}.csv").drop(columns="id").to_dict(),
            [re.findall(r"data:image/jpeg;base64,[\w+/]+", page) for page in pages],
        )
    assert all(found["files"][2])
    assert found["parquet"] == found["files"] == found["tar"]


@pytest.mark.parametrize("name", FORMATS)
def test_memory_does_not_grow_with_a_shard(name, tmp_path):
    rng, size = np.random.default_rng(0), 30_000
    rows = [
        {"path": f"{row}.png", "bytes": rng.bytes(size), "label": "down", "tint": ""} for row in range(1000)
    ]
    path = tmp_path / f"all.{name}"
    if name == "parquet":
        write_parquet(path, rows, row_group_size=len(rows), write_batch_size=16)
    else:
        write_tar(path, rows)
    arrow_bytes, before, read = [0], pa.total_allocated_bytes(), arrow._ParquetCursor.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            arrow._ParquetCursor,
            "read",
            lambda *given: arrow_bytes.append(pa.total_allocated_bytes() - before) or read(*given),
        )
        tracemalloc.start()
        manifest = read_manifest(Data(path))
        faults, peak = manifest.digests()[1], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not faults
    assert max(peak, *arrow_bytes) < size * len(rows) / 2.5
    assert len(pickle.dumps(manifest.inputs)) < 100 * len(rows)


def test_what_the_datasets_library_holds_and_writes(pictures, records, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    kinds = {
        "img": datasets.Image(),
        "label": datasets.ClassLabel(names=CLASSES),
        "tint": datasets.Value("string"),
    }

    def dataset(rows, embedded=True):
        columns = {
            "img": [
                {"bytes": row["bytes"]} if embedded else str(pictures.parent / row["path"]) for row in rows
            ],
            **{name: [row[name] for row in rows] for name in ("label", "tint")},
        }
        return datasets.Dataset.from_dict(columns, datasets.Features(kinds))

    assert_holds(dataset(records).select([5, 3, 90]), [records[row] for row in (5, 3, 90)])
    assert_holds(dataset(records, embedded=False).with_transform(lambda batch: 1 / 0), records)
    parts = {"test": "test", "train": "train", "validation": "val"}
    whole = datasets.DatasetDict(
        {name: dataset([row for row in records if row["split"] == own]) for name, own in parts.items()}
    )
    whole.save_to_disk(tmp_path / "saved")
    for name, part in whole.items():
        part.to_parquet(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet")
    (tmp_path / "hub" / "README.md").write_text("A card")
    for source in (whole, tmp_path / "saved", tmp_path / "hub"):
        assert assert_holds(source, records).split_seed is None
    with pytest.raises(EmbedkitError, match="streamed dataset"):
        read_manifest(Data(dataset(records).to_iterable_dataset()))


def test_other_ways_to_hold_pictures(pictures, records, tmp_path):
    plain = {name: [row[name] for row in records] for name in ("label", "tint")}
    pq.write_table(pa.table(plain | {"scan": [row["bytes"] for row in records]}), tmp_path / "bytes.parquet")
    assert_holds(tmp_path / "bytes.parquet", records, columns={"path": "Scan"})
    cells = [
        {"bytes": row["bytes"] if at % 3 else None, "path": str(pictures.parent / row["path"])}
        for at, row in enumerate(records)
    ]
    mixed = pa.table(plain | {"image": cells, "text": ["a caption"] * len(records)})
    for statistics in (True, False):
        pq.write_table(mixed, tmp_path / "mixed.parquet", write_statistics=statistics)
        assert_holds(tmp_path / "mixed.parquet", records)
    for table in (mixed, mixed.to_pandas()):
        assert_holds(table, records)


def test_tar_files_are_grouped_by_stem_in_any_order(tmp_path):
    files = [
        ("./a/1.cls", b"3\n"),
        ("./b/1.JPG", b"second"),
        ("./a/._1.png", b"resource fork"),
        ("./a/1.png", b"first"),
        ("./a/1.mask.png", b"mask"),
        ("./a/1.txt", b"a caption"),
        ("./README.md", b"no example"),
        ("./b/1.cls", b"4"),
    ]
    path = write_files_as_tar(tmp_path / "x.tar", files)
    manifest = read_manifest(Data(path, ["folder"]))
    assert list(map(content_of, manifest.inputs)) == [b"first", b"second"]
    assert (manifest.rows.labels.values(), manifest.rows.attributes["folder"].values()) == (
        ["3", "4"],
        ["a", "b"],
    )
    texts = write_files_as_tar(
        tmp_path / "t.tar", [("1.txt", b"fine"), ("1.json", json.dumps({"y": 1}).encode())]
    )
    assert read_manifest(Data(texts, columns={"label": "y"})).inputs == [("fine",)]


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_tar_dialect_is_read_as_tarfile_reads_it(dialect, tmp_path):
    names = ["short.png", f"{'a' * 80}/{'b' * 80}.png", "café/北京.png", "exact.png", "empty.png"]
    for name, size in zip(names, (5, 513, 1, 512, 0), strict=True):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(np.random.default_rng(size).bytes(size))
    with tarfile.open(tmp_path / "x.tar", "w", format=dialect) as archive:
        archive.add(tmp_path / "in", "in")
    with tarfile.open(tmp_path / "x.tar") as archive:
        expected = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    manifest = read_manifest(Data(tmp_path / "x.tar"), need_labels=False)
    assert dict(zip(manifest.rows.ids, map(content_of, manifest.inputs), strict=True)) == expected


def test_damage_is_named(records, tiny_resnet, tmp_path):
    whole = write_tar(tmp_path / "x.tar", records).read_bytes()
    second = whole.index(records[1]["path"].encode())
    for name, content in {
        "cut.tar": whole[: second + 600],
        "cut-between-files.tar": whole[:second],
        "cut.tar.gz": write_tar(tmp_path / "x.tar.gz", records).read_bytes()[:9000],
        "cut.parquet": write_parquet(tmp_path / "x.parquet", records).read_bytes()[:9000],
        "changed.tar": whole[:second] + b"?" + whole[second + 1 :],
        "cut.arrow": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(EmbedkitError, match=rf"{name} is not a (whole|readable)"):
            read_manifest(Data(tmp_path / name))
    links = tarfile.TarInfo("2.png")
    links.type, links.linkname = tarfile.LNKTYPE, "1.png"
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        archive.addfile(links)
    with pytest.raises(EmbedkitError, match=r"2\.png is a link"):
        read_manifest(Data(tmp_path / "links.tar"))
    broken = [row | {"bytes": b"junk"} if at == 8 else row for at, row in enumerate(records)]
    path = write_parquet(tmp_path / "broken.parquet", broken)
    with pytest.raises(EmbedkitError, match=rf"row 9: .*{records[8]['path']} \(not a picture"):
        embedkit.extract(path, tiny_resnet, tmp_path / "x.h5")
    cache = embedkit.extract(path, tiny_resnet, tmp_path / "x.h5", skip_unreadable=True)
    assert len(cache.about.rows) == len(records) - 1


def test_inspecting_shards_loads_no_model_library(sources):
    code = (
        "import sys, embedkit; embedkit.compare; assert 'PIL' not in sys.modules; "
        "[embedkit.inspect(source) for source in sys.argv[1:]]; assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, sources["parquet"], sources["tar"]], check=True)
