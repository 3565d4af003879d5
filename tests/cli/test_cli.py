import inspect
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import typer

import embedkit
from embedkit.cli import make_app
from embedkit.cli.verbs import VERBS
from embedkit.config import parameter_docs
from embedkit.core.head import Head
from embedkit.store.cache import Description, write_cache
from tests.makers import shortcut_features, write_csv

FEATURES = shortcut_features()

# The flags that scripts rely on. More may be added.
FLAGS = {
    "demo": "-o",
    "inspect": "--json --verify --attribute --label-column --encoding",
    "train": "--backbone -o --epochs --image-size --balance --seed --partition --attribute",
    "extract": "--backbone --checkpoint -o --precision --device --skip-unreadable --classes --early --ray",
    "import": "-o --attribute",
    "probe": "--method --seeds --labels -o --json --fail-under --set --target --metric --max-cost "
    "--min-group-size --positive --max-fpr --min-recall",
    "annotate": "-n -o --question --explain --target",
    "export": "--method -o --format",
    "predict": "-o",
    "evaluate": "-o --json --fail-under --attribute --positive --checkpoint --classes",
    "report": "-o",
    "reproduce": "--data --dry-run --ray",
    "list": "--json",
}


@pytest.mark.parametrize("verb", FLAGS)
def test_the_flags_stay(verb, cli):
    command = typer.main.get_command(make_app(verb)).commands[verb]
    assert set(FLAGS[verb].split()) <= {flag for parameter in command.params for flag in parameter.opts}
    assert cli(verb, "--help")[0] == 0


@pytest.fixture
def imported(cli, tmp_path):
    """Imports the shortcut features as x.h5, after `change` has had its way with the manifest's lines."""

    def run(change=lambda lines: lines, attribute=("--attribute", "cue")):
        rows = FEATURES.rows
        splits = np.array(["train", "val", "test"])[rows.splits]
        lines = list(
            map(list, zip(rows.labels.values(), rows.attributes["cue"].values(), splits, strict=True))
        )
        write_csv(tmp_path / "m.csv", ["label", "cue", "split"], change(lines))
        np.save("x.npy", FEATURES.values)
        assert cli("import", "x.npy", "m.csv", *attribute, "-o", "x.h5")[0] == 0

    return run


def test_probe_json_is_one_document_whose_figures_follow_from_the_saved_heads(imported, cli):
    imported()
    status, output, _ = cli("probe", "x.h5", "-m", "linear", "-m", "dfr", "--seeds", "1,2", "--json")
    entries, saved = (
        json.loads(output)["results"],
        pq.read_table("results/x-linear-dfr/results.parquet").to_pylist(),
    )
    assert (status, [(entry["method"], entry["seed"]) for entry in entries]) == (
        0,
        [("linear", 1), ("linear", 2), ("dfr", 1), ("dfr", 2), ("logistic", 1), ("logistic", 2)],
    )
    labels, cues = FEATURES.rows.labels.codes[400:], FEATURES.rows.attributes["cue"].codes[400:]
    for entry, record in zip(entries, saved, strict=True):
        logits = FEATURES.values[400:] @ np.reshape(record["head_weight"], (2, -1)).T + record["head_bias"]
        right = logits.argmax(axis=1) == labels
        by_group = [right[(labels == label) & (cues == cue)].mean() for label in (0, 1) for cue in (0, 1)]
        assert {"settings", "labels_used"} < set(entry)
        assert [set(group) for group in entry["test"]["groups"]] == [
            {"name", "count", "accuracy", "interval"}
        ] * 4
        assert [group["accuracy"] for group in entry["test"]["groups"]] == pytest.approx(by_group)
        assert (
            entry["test"]["worst_group_accuracy"]
            == record["worst_group_accuracy"]
            == pytest.approx(min(by_group))
        )
        assert entry["test"]["mean_accuracy"] == pytest.approx(right.mean())


def test_a_look_at_one_method_leaves_the_comparisons_results(imported, cli):
    imported()
    for options in (["--seeds", 1, "--no-recommend"], ["-m", "retrain"]):
        assert cli("probe", "x.h5", *options)[0] == 0
    assert "dfr" in embedkit.read_results("results/x").methods


def test_a_head_far_below_chance_raises_the_question_of_class_order(tmp_path):
    backwards = Head(-np.eye(2, 16), np.zeros(2))
    about = Description(FEATURES.rows, 16, {"backbone": "made up"}, head=backwards)
    cache = write_cache(tmp_path / "x.h5", about, [(np.arange(600), FEATURES.values)])
    assert (
        "erm: mean accuracy is below chance. Check --classes and the preprocessing."
        in embedkit.probe(cache, ["erm"]).notes
    )


def test_linear_has_mehtas_seeds(imported):
    imported()
    assert [result.seed for result in embedkit.probe("x.h5", ["linear"]).results] == [0, 100, 200]


def test_with_no_attribute_it_reports_by_class_and_says_so(imported, cli):
    imported(attribute=())
    status, output, _ = cli("probe", "x.h5", "--seeds", 1, "--no-recommend")
    assert status == 0
    assert "the groups are the classes" in output
    assert "Left out erm, self, self-dropout: the cache holds no head" in output
    assert "Left out dfr: no row of val has class and attribute labels" in output
    assert "--attribute" in cli("probe", "x.h5", "-m", "dfr")[2]


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("test", "Not scored, because they have no test rows: [c0, cue=yes]"),
        ("val", "has no row of [c0, cue=yes]"),
    ],
)
def test_a_group_missing_from_a_split_is_named(split, words, imported, cli):
    imported(lambda lines: [[*line[:2], "train"] if line == ["c0", "yes", split] else line for line in lines])
    assert words in cli("probe", "x.h5", "-m", "dfr")[1]
    assert embedkit.read_results("results/x-dfr").results[0].test.worst_group_accuracy > 0


def test_a_collapse_is_remarked(imported, cli):
    def perfectly_correlated_in_train(lines):
        return [
            [label, cue, "val" if split == "train" and (label == "c1") != (cue == "yes") else split]
            for label, cue, split in lines
        ]

    imported(perfectly_correlated_in_train)
    assert "linear: collapsed, with under 5% right on [" in cli("probe", "x.h5", "-m", "linear")[1]
    assert "collapsed" not in cli("probe", "x.h5", "-m", "dfr")[1]


def test_names_that_look_like_markup_stay_text(imported, cli):
    imported(lambda lines: [[line[0].replace("c0", "[/red]:smile:"), *line[1:]] for line in lines])
    for verb in (["inspect"], ["probe", "-m", "retrain"]):
        assert "[/red]:smile:, cue=no" in cli(*verb, "x.h5")[1]


def test_inspect_counts_the_same_for_data_and_cache(imported, cli):
    imported()
    data, cache = (
        json.loads(cli("inspect", *source, "--json")[1])
        for source in (["m.csv", "--attribute", "cue"], ["x.h5", "--verify"])
    )
    assert data["groups"] == cache["groups"]
    assert data["groups"][0]["test"] == np.sum(
        (FEATURES.rows.labels.codes | FEATURES.rows.attributes["cue"].codes)[400:] == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect nothing.csv", "There is no file nothing.csv"),
        ("probe nothing.h5", "There is no cache nothing.h5"),
        ("probe m.csv", "m.csv is not an embedkit cache"),
        ("probe x.h5 -m dfrr", "Did you mean dfr"),
        ("probe x.h5 -m erm", "holds no head"),
        ("probe x.h5 --seeds one", "--seeds takes numbers"),
        ("probe x.h5 --seeds -1", "zero or more"),
        ("probe x.h5 --set rate=1", "Did you mean rates"),
        ("probe x.h5 --device abacus", "no device 'abacus'"),
        ("probe x.h5 -m retrain -o m.csv", "Cannot write"),
        ("extract m.csv -b timm:resnet18 -o y.h5", "no column 'path' or 'text'"),
        ("extract m.csv -b timm:resnet18 -o y.h5 --precision half", "Unknown precision"),
        ("import x.npy m.csv -o x.npy", "left as it is"),
        ("report x.h5", "Give the folder that `embedkit probe` wrote, such as results/x"),
        ("list everything", "backbones"),
    ],
)
def test_bad_input_gets_one_clear_error(arguments, message, imported, cli):
    imported()
    status, output, errors = cli(*arguments.split())
    assert (status, output) == (1, "")
    assert errors.startswith("Error: ") and message in errors


@pytest.mark.parametrize(
    ("arguments", "also_absent"),
    [
        ("--help", ["numpy"]),
        ("inspect x.h5", []),
        ("probe x.h5 --method linear", []),
        ("probe x.h5 --seeds 1", []),
    ],
)
def test_light_commands_load_no_heavy_library(arguments, also_absent, imported):
    imported()
    command = [sys.executable, "-X", "importtime", "-m", "embedkit", *arguments.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "timm", "transformers", "sklearn", "pandas", *also_absent}


def test_a_repeated_extract_loads_no_torch(pictures, picture_run, cli):
    arguments = ["extract", str(pictures), "-b", str(picture_run), "-o", "x.h5"]
    assert cli(*arguments)[0] == 0
    again = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "embedkit", *arguments], capture_output=True, text=True
    )
    assert "x.h5 is up to date" in again.stderr
    assert " torch\n" not in again.stderr


@pytest.mark.parametrize("name", sorted({verb.function for verb in VERBS.values()} | {"probe"}))
def test_help_describes_every_parameter_of_a_verb(name):
    function = getattr(embedkit, name)
    parameters, docs = inspect.signature(function).parameters, parameter_docs(function)
    assert all(docs[name] and item.kind != item.VAR_KEYWORD for name, item in parameters.items())
