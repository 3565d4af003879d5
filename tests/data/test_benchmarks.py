import csv
import json
import random
import string
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedkit
from embedkit import Data, EmbedkitError
from embedkit.api.predict import read_inputs
from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.catalog.methods import METHODS
from embedkit.config import BackboneSpec, Training
from embedkit.core.rows import SPLITS
from embedkit.data.benchmarks.texts import has_negation
from embedkit.data.reading import describe, read_manifest
from tests.makers import write_csv
from tests.miniatures import IDENTITIES, LAYOUTS, examples, miniature


def read(name, folder, **options):
    return read_manifest(Data(f"{name}:{folder}", **{"check_counts": False} | options))


def edit(folder, name, change):
    """Rewrite the lines of the miniature's file of that name."""
    (path,) = folder.rglob(name)
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def counts_of(facts):
    return {group["name"]: tuple(group[split] for split in SPLITS) for group in facts["groups"]}


@pytest.mark.parametrize("benchmark", BENCHMARKS.values(), ids=BENCHMARKS)
def test_the_catalog_agrees_with_itself(benchmark, tmp_path):
    facts = embedkit.inspect(f"{benchmark.name}:{miniature(benchmark.name, tmp_path)}")
    assert set(counts_of(facts)) == set(benchmark.group_counts) >= set(benchmark.worst_groups)
    assert all(train and val >= 12 and test for train, val, test in counts_of(facts).values())
    if len(benchmark.attributes) == 1:
        for label, total in benchmark.class_counts.items():
            parts = [
                counts for name, counts in benchmark.group_counts.items() if name.startswith(f"{label},")
            ]
            assert tuple(np.sum(parts, axis=0)) == total
    BackboneSpec(benchmark.backbone, **benchmark.preprocessing)
    assert Training(**benchmark.training).momentum == 0
    for method, settings in (
        ("dfr-sgd", benchmark.method_settings["retraining"]),
        ("self", benchmark.method_settings["selection"]),
    ):
        assert settings.items() <= METHODS[method].using(**settings).settings.items()


@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in LAYOUTS for layout in LAYOUTS[name]])
def test_every_layout_gives_the_rows_that_were_written(name, layout, tmp_path):
    benchmark = BENCHMARKS[name]
    manifest = read(name, miniature(name, tmp_path, layout))
    rows, (labels, attributes, splits) = manifest.rows, np.array(examples(len(benchmark.classes))).T
    assert (manifest.benchmark, manifest.kind.name, rows.classes) == (name, benchmark.kind, benchmark.classes)
    assert rows.labels.codes.tolist() == labels.tolist()
    assert rows.splits.tolist() == splits.tolist()
    found = rows.has_attribute if len(rows.attributes) > 1 else next(iter(rows.attributes.values())).codes
    assert found.tolist() == attributes.tolist()
    if manifest.kind.name == "picture":
        assert all(Path(path).is_file() for path in manifest.inputs)
        assert [int(Path(path).stem[-4:]) for path in manifest.inputs] == list(range(1, len(rows) + 1))


@pytest.mark.parametrize(
    ("name", "layout", "inner"),
    [
        ("waterbirds", "wilds", "waterbirds_v1.0"),
        ("celeba", "torchvision", "celeba"),
        ("celeba", "group-dro", "celebA"),
        ("civilcomments", "wilds", "civilcomments_v1.0"),
        ("multinli", "group-dro", "multinli"),
    ],
)
def test_the_distributions_own_folder_may_be_named(name, layout, inner, tmp_path):
    assert read(name, miniature(name, tmp_path, layout) / inner).inputs == read(name, tmp_path).inputs


def test_celeba_has_the_same_ids_in_every_layout(tmp_path):
    ids = {tuple(read("celeba", miniature("celeba", tmp_path / at, at)).rows.ids) for at in LAYOUTS["celeba"]}
    assert len(ids) == 1


def test_celebas_splits_are_joined_by_name_whatever_the_line_ends(tmp_path):
    before = read("celeba", miniature("celeba", tmp_path)).rows.splits.tolist()
    edit(tmp_path, "list_eval_partition.txt", lambda lines: ["\ufeff", *reversed(lines), "\n"])
    edit(tmp_path, "list_attr_celeba.txt", lambda lines: [line.replace("\n", "\r\n") for line in lines])
    assert read("celeba", tmp_path).rows.splits.tolist() == before


def test_civilcomments_equals_a_plain_reading_of_its_file(tmp_path):
    (path,) = miniature("civilcomments", tmp_path).rglob("*.csv")
    with path.open(newline="") as file:
        records = list(csv.DictReader(file))
    texts = [text for (text,) in read("civilcomments", tmp_path).inputs]
    assert texts == [record["comment_text"] for record in records]
    assert texts.count("") == 2
    expected = Counter(
        (f"{'toxic' if float(record['toxicity']) >= 0.5 else 'non-toxic'}, {name}=mentioned", record["split"])
        for record in records
        for name in IDENTITIES
        if float(record[name]) >= 0.5
    )
    groups = embedkit.inspect(f"civilcomments-wilds:{tmp_path}")["groups"]
    assert {(group["name"], split): group[split] for group in groups for split in SPLITS} == expected
    other = read("civilcomments", tmp_path, attributes=["identity_any"]).rows.attributes["identity_any"]
    assert other.codes.tolist() == [int(record["identity_any"]) for record in records]


def test_multinli_pairs_each_row_with_its_sentences(tmp_path):
    manifest = read("multinli", miniature("multinli", tmp_path), attributes=["negation", "genre"])
    assert [second for _, second in manifest.inputs] == [
        f"{('not', 'Never,')[negation]} {('bad', 'good', 'long')[label]}."
        for label, negation, _ in examples(3)
    ]
    assert manifest.rows.attributes["genre"].values()[:2] == ["fiction", "travel"]


PIECES = ("no", "No", "not", "never", "nobody", "NOTHING", "n't", "o", "n", *" ,.-'\t’")


@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_negation_follows_the_published_rule(pieces):
    sentence = "".join(pieces)
    words = "".join(letter for letter in sentence if letter not in string.punctuation).lower().split(" ")
    assert has_negation(sentence) == any(word in ("nobody", "no", "never", "nothing") for word in words)


def replacing_in(line, old, new):
    return lambda lines: [*lines[:line], lines[line].replace(old, new, 1), *lines[line + 1 :]]


def flipping_negation(lines):
    return [line.replace("Never,", "not") for line in lines]


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("waterbirds", "metadata.csv", replacing_in(0, ",y,", ",z,"), "no column 'y'"),
        ("waterbirds", "metadata.csv", replacing_in(3, ".jpg,", ".jpg,7"), "row 4: y is '7"),
        ("celeba", "list_attr_celeba.txt", lambda lines: [*lines[:9], lines[9][:30]], "row 10: 8 cells where 41"),
        ("celeba", "list_attr_celeba.txt", lambda lines: [], "no column"),
        ("celeba", "list_eval_partition.txt", lambda lines: lines[1:], "row 3: '000001.jpg' has no row in"),
        ("civilcomments", "*.csv", replacing_in(0, "LGBTQ", "other"), "no column 'LGBTQ'"),
        ("civilcomments", "*.csv", lambda lines: lines[:1], "has no rows"),
        ("civilcomments", "*.csv", lambda lines: [*lines, "1,2,3\n"], "Row #134"),
        ("civilcomments", "*.csv", lambda lines: [*lines, "1,2,a,val,d," + ",0" * 10], "row 134: toxicity is empty"),
        ("multinli", "*_train.jsonl", lambda lines: lines[1:], "joined by position"),
        ("multinli", "*_dev_matched.jsonl", flipping_negation, r"negation=yes, but .*dev_matched.jsonl, row \d+"),
        ("multinli", "*_mismatched.jsonl", lambda lines: lines[:-3], "cut short"),
        ("multinli", "metadata_random.csv", lambda lines: lines[:-1], "has 203 rows, but .* hold 204"),
        ("multinli", "*_train.jsonl", replacing_in(4, "}", ""), "row 5: not a JSON object"),
    ],
)  # fmt: skip
def test_a_damaged_file_is_named(name, file, change, message, tmp_path):
    edit(miniature(name, tmp_path), file, change)
    with pytest.raises(EmbedkitError, match=message):
        read(name, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["waterbirds"], "as in waterbirds:DIR"),
        (["waterbird:."], "Did you mean waterbirds?"),
        (["celeba:nowhere"], "no folder nowhere"),
        (["multinli:."], "embedkit download multinli"),
        (["celeba:.", "--label-column", "Smiling"], "fixes what its label column is"),
        (["celeba:.", "--attribute", "Yuong"], "no column 'Yuong'"),
    ],
)
def test_a_mistaken_command_gets_its_mend(arguments, message, cli, tmp_path):
    miniature("celeba", tmp_path)
    status, _, messages = cli("inspect", *arguments)
    assert status == 1 and message in messages


@pytest.fixture
def metadata(tmp_path):
    """Rows in Waterbirds' true numbers, and no pictures."""
    sizes = {
        (0, 0): (3498, 467, 2255),
        (0, 1): (184, 466, 2255),
        (1, 0): (56, 133, 642),
        (1, 1): (1057, 133, 642),
    }
    cells = [
        (split, *group) for group, counts in sizes.items() for split in range(3) for _ in range(counts[split])
    ]
    random.Random(0).shuffle(cells)
    lines = [[number, f"bird/{number}.jpg", *cell] for number, cell in enumerate(cells, 1)]
    return write_csv(
        tmp_path / "metadata.csv", ["img_id", "img_filename", "split", "y", "place"], lines
    ).parent


def test_inspect_confirms_the_counts_and_misses_the_pictures(metadata, cli):
    assert len(read("waterbirds", metadata, check_counts=True)) == 11_788
    _, output, _ = cli("inspect", f"waterbirds:{metadata}")
    for words in ("3,498", "11,788 pictures are missing", "counts match", "non-commercial"):
        assert words in output


def test_the_inputs_alone_are_read_without_the_published_counts(tmp_path):
    folder = miniature("waterbirds", tmp_path, next(iter(LAYOUTS["waterbirds"])))
    assert len(read_inputs(Data(f"waterbirds:{folder}"))) == len(read("waterbirds", folder))


def test_one_row_less_shows_in_inspect_and_stops_the_other_verbs(metadata, tiny_resnet, cli):
    edit(metadata, "metadata.csv", lambda lines: lines[:-1])
    found = json.loads(cli("inspect", "waterbirds:.", "--json")[1])["count_differences"]
    assert [difference["known"] - difference["found"] for difference in found] == [
        1,
        1,
    ]  # a class and a group
    for verb in ("extract", "train"):
        status, _, messages = cli(verb, "waterbirds:.", "-b", tiny_resnet, "-o", "out")
        assert status == 1 and "--no-check-counts" in messages and found[0]["name"] in messages
    assert not Path("out").exists()


def test_civilcomments_group_counts_only_warn(tmp_path, monkeypatch, caplog):
    miniature("civilcomments", tmp_path)
    with pytest.raises(EmbedkitError, match="not CivilComments as published"):
        read("civilcomments", tmp_path, check_counts=True)
    sizes = Counter((label, split) for label, _, split in examples())
    real = BENCHMARKS["civilcomments"]
    totals = {
        name: tuple(sizes[label, split] for split in range(3)) for label, name in enumerate(real.classes)
    }
    monkeypatch.setitem(BENCHMARKS, real.name, replace(real, class_counts=totals))
    read("civilcomments", tmp_path, check_counts=True)
    assert "unconfirmed group counts" in caplog.text


def test_a_description_finds_the_benchmark_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(miniature("multinli", tmp_path / "copy"))
    values = json.loads(json.dumps(describe(Data("multinli:.", check_counts=False))))
    monkeypatch.chdir(tmp_path)
    assert len(read_manifest(Data(**values))) == len(examples(3))


def test_a_published_split_may_hold_an_input_twice(tiny_resnet, cli, tmp_path):
    manifest = read("waterbirds", miniature("waterbirds", tmp_path))
    train, test = (Path(manifest.inputs[manifest.rows.in_split(split)[0]]) for split in ("train", "test"))
    test.write_bytes(train.read_bytes())
    assert cli("extract", "waterbirds:.", "--no-check-counts", "-b", tiny_resnet, "-o", "x.h5")[0] == 0
    _, output, _ = cli("inspect", "x.h5")
    assert "Terms of Waterbirds" in output and "counts differ" in output


def test_overlapping_groups_reach_the_results(tiny_bert, tmp_path):
    data = Data(f"civilcomments-wilds:{miniature('civilcomments', tmp_path)}", check_counts=False)
    (result,) = embedkit.probe(
        embedkit.extract(data, tiny_bert, tmp_path / "x.h5"), ["dfr-sgd"], seeds=[1]
    ).results
    expected = {name: counts[2] for name, counts in counts_of(embedkit.inspect(data)).items()}
    assert {group.name: group.count for group in result.test.groups} == expected


def test_list_shows_every_benchmarks_terms(cli):
    _, output, _ = cli("list", "benchmarks")
    assert all(benchmark.licence in output for benchmark in BENCHMARKS.values())


def test_reading_a_benchmark_loads_no_torch(tmp_path):
    code = "import sys, embedkit; embedkit.inspect(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, f"civilcomments:{miniature('civilcomments', tmp_path)}"], check=True
    )
