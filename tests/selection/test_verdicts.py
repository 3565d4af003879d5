"""One head is judged, recommended, gated and exported, and each figure means what its name says."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import embedkit
from benchmarks.verdicts import SCENARIOS, simulate
from embedkit import EmbedkitError
from embedkit.catalog.methods import METHODS
from embedkit.core.groups import by_class
from embedkit.core.head import softmax
from embedkit.core.rows import Categorical
from embedkit.core.splits import make_partition
from embedkit.selection.bootstrap import best_alternative
from embedkit.solvers import logistic
from tests import makers
from tests.loop import cache_of


@pytest.fixture(scope="module")
def frozen_cache(pictures, tiny_resnet, tmp_path_factory):
    return embedkit.extract(
        pictures, tiny_resnet, tmp_path_factory.mktemp("frozen") / "x.h5", attributes=["tint"]
    ).path


QUICK_METHODS = ["logistic", "linear", "retrain", "class-balanced", "dfr-sgd", "auto", "rwy", "logit-adjust"]


@settings(max_examples=20)
@given(
    methods=st.lists(st.sampled_from(QUICK_METHODS), min_size=1, max_size=4, unique=True),
    seeds=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    frozen=st.booleans(),
    threshold=st.floats(0, 1),
)
def test_the_recommended_gated_and_exported_heads_are_one(
    frozen_cache, run_cache, cli, tmp_path, methods, seeds, frozen, threshold
):
    options = "-m", ",".join(methods), "--seeds", ",".join(map(str, seeds)), "--fail-under", threshold
    status, printed, _ = cli(
        "probe", frozen_cache if frozen else run_cache, *options, "--json", "-o", "results"
    )
    found = json.loads(printed)["recommendation"]
    results = embedkit.read_results("results")
    chosen = results.of(found["method"] if found else methods[0])[0]
    assert (found is None) == (len(methods) == 1) and chosen.seed == seeds[0]
    if found:
        assert found["current"] == ("logistic" if frozen else "erm") and found["current"] in results.methods
        assert found["candidates"][found["method"]] >= found["candidates"][found["current"]]
    assert status == (3 if chosen.test.worst_group_accuracy < threshold else 0)
    assert cli("export", "results", "-o", "out")[0] == 0
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["fc.weight"], chosen.head.weight)


@pytest.mark.parametrize("name", ["copies: each val row 5 times", "99:1 classes, pure noise"])
def test_no_gain_is_called_reliable_where_there_is_none(name):
    assert simulate(SCENARIOS[name], 3) == (0, 0)


def test_a_real_gain_among_near_copies_is_still_called_reliable():
    called, false = simulate(SCENARIOS["control: a real shortcut, near-copies"], 3)
    assert called > 0 and not false


def test_on_noise_the_verdict_is_that_nothing_beats_guessing(cli, tmp_path):
    features, table = SCENARIOS["99:1 classes, pure noise"].draw(0)
    embedkit.import_features(features, table, "x.h5")
    assert "no head does better than guessing" in cli("probe", "x.h5", "--seeds", 1)[1]
    assert embedkit.read_results("results/x").shipped.method == "logistic"


def test_a_preferred_method_that_is_behind_the_current_head_hides_no_other():
    correct, preferred = np.arange(100) < np.array([[79], [81], [78]]), np.array([False, False, True])
    assert (
        best_alternative(
            correct, by_class(np.zeros(100, int), ("all",)), np.random.default_rng(0), preferred
        )[0]
        == 1
    )


@pytest.mark.parametrize(
    ("size", "width", "classes", "scale", "held"),
    [(900, 16, 2, 1, True), (900, 16, 5, 30, False), (120, 200, 3, 1, True), (900, 16, 2, 0.02, True)],
)
def test_the_current_head_of_a_frozen_backbone_is_scikit_learns(
    size, width, classes, scale, held, tmp_path, monkeypatch
):
    monkeypatch.setattr(logistic, "HELD_VALUES", 1 << 28 if held else 0)
    features = makers.shortcut_features(size, width, classes, with_model=False)
    features = replace(features, values=scale * (features.values + 3))
    train, values = features.rows.in_split("train"), features.values.astype(np.float64)
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(
        values[train], features.rows.labels.codes[train]
    )
    plain = replace(features, rows=replace(features.rows, attributes={}))
    heads = [
        embedkit.probe(cache_of(tmp_path / "x.h5", one), ["logistic"]).shipped.head
        for one in (features, plain)
    ]
    assert np.array_equal(heads[0].weight, heads[1].weight)
    ours, labels = (
        heads[0].weight if classes > 2 else np.diff(heads[0].weight, axis=0),
        features.rows.labels.codes[train],
    )
    found, least = (
        log_loss(labels, shares, normalize=False) + (weight**2).sum() / 2
        for shares, weight in (
            (softmax(heads[0].logits(values[train])), ours),
            (oracle.predict_proba(values[train]), oracle.coef_),
        )
    )
    assert found == pytest.approx(least, rel=1e-3)
    assert (heads[0].predict(values) == oracle.predict(values)).mean() > 0.98


def minority_test_rows(rows):
    return np.flatnonzero((rows.splits == 2) & (rows.labels.codes != rows.attributes["cue"].codes))


@pytest.mark.parametrize("fault", ["absent", "no attribute", "hardly any attribute", "no attribute on test"])
def test_a_group_that_is_not_scored_fails_the_gate(fault, cli, tmp_path):
    features = makers.shortcut_features(900)
    rows, minority = features.rows, minority_test_rows(features.rows)
    right = features.head.predict(features.values[minority]) == rows.labels.codes[minority]
    rows = {
        "absent": rows.hide_labels(minority),
        "no attribute": rows.hide_attributes(minority),
        "hardly any attribute": rows.hide_attributes(minority[~right]),
        "no attribute on test": rows.hide_attributes(rows.in_split("test")),
    }[fault]
    cache = cache_of(tmp_path / "x.h5", replace(features, rows=rows))
    assert embedkit.probe(cache, ["erm"]).shipped.test.worst_group_accuracy > 0.45
    assert cli("probe", cache.path, "-m", "erm", "--fail-under", 0.45)[0] == 3


@pytest.fixture
def data(pictures, tmp_path):
    return shutil.copytree(pictures.parent, tmp_path / "data") / "manifest.csv"


def test_unreadable_test_rows_count_as_wrong_at_the_gate(data, tiny_resnet, tmp_path):
    for row in (72, 76, 80):  # half of one group's test rows
        (data.parent / f"{row}.png").write_text("broken")
    cache = embedkit.extract(data, tiny_resnet, tmp_path / "x.h5", attributes=["tint"], skip_unreadable=True)
    results = embedkit.probe(cache, ["logistic"])
    (check,), groups = (
        results.shipped.test.checks,
        {group.name: group for group in results.shipped.test.groups},
    )
    assert (check.count, check.accuracy) == (6, groups["across, tint=blue"].accuracy / 2)
    assert results.failures(0.51)


def test_results_are_not_exported_after_a_label_was_corrected(data, tiny_resnet, tmp_path):
    def extract():
        return embedkit.extract(data, tiny_resnet, tmp_path / "x.h5", precision="float32")

    embedkit.probe(extract(), ["logistic"], output=tmp_path / "results")
    data.write_text(data.read_text().replace("\n4.png,across", "\n4.png,down"))
    with pytest.raises(EmbedkitError, match="row 6 has another label"):
        embedkit.export(tmp_path / "results", tmp_path / "out")
    cache = extract()
    for verb, output in ((embedkit.export, "out"), (embedkit.write_report, "report.html")):
        with pytest.raises(EmbedkitError, match="have changed since `probe` ran"):
            verb(tmp_path / "results", tmp_path / output)
    assert embedkit.export(embedkit.probe(cache, ["logistic"]), tmp_path / "out").agreed == 64


def test_results_are_not_exported_after_an_answer_was_corrected(data, tiny_resnet, tmp_path):
    data.write_text(data.read_text().replace("\n50.png,across", "\n50.png,"))
    cache = embedkit.extract(data, tiny_resnet, tmp_path / "x.h5", precision="float32")
    answers = makers.write_csv(tmp_path / "todo.csv", ["id", "label"], [["50.png", "down"]])
    results = embedkit.probe(cache, ["retrain"], seeds=[1], labels=answers)
    embedkit.export(results, tmp_path / "out")
    answers.write_text("id,label\n50.png,across\n")
    with pytest.raises(EmbedkitError, match=r"todo\.csv has changed"):
        embedkit.export(results, tmp_path / "out")


def test_an_export_is_not_judged_on_the_rows_that_fitted_it(data, tiny_resnet, tmp_path):
    lines = data.read_text().splitlines(keepends=True)
    (earlier := data.with_name("earlier.csv")).write_text("".join(lines[:61] + lines[73:]))
    cache = embedkit.extract(earlier, tiny_resnet, tmp_path / "x.h5", precision="float32")
    folder = embedkit.export(embedkit.probe(cache, ["retrain"], seeds=[1]), tmp_path / "out").folder
    results = embedkit.probe(embedkit.extract(data, folder, tmp_path / "y.h5"), ["erm", "auto"], seeds=[1])
    assert results.recommendation.rows == 12 and results.caveats[0].startswith("12 of 24 val rows")
    data.write_text(data.read_text().replace(",val", ",test"))
    with pytest.raises(EmbedkitError, match="this test input was used to train"):
        embedkit.extract(data, folder, tmp_path / "y.h5")


def test_train_weighted_accuracy_is_that_on_trains_mix_of_all_attributes(tmp_path):
    features = makers.shortcut_features(3000)
    site = Categorical(("a", "b", "c"), np.random.default_rng(0).integers(3, size=3000).astype(np.int32))
    rows = replace(features.rows, attributes={**features.rows.attributes, "site": site})
    cells = np.ravel_multi_index([rows.labels.codes, rows.attributes["cue"].codes, site.codes], (2, 2, 3))
    right = features.head.predict(features.values) == rows.labels.codes
    expected = np.mean(
        [right[(cells == cell) & (rows.splits == 2)].mean() for cell in cells[rows.splits == 0]]
    )

    def weighted(rows):
        cache = cache_of(tmp_path / "x.h5", replace(features, rows=rows))
        return embedkit.probe(cache, ["erm"]).shipped.test.train_weighted_accuracy

    assert weighted(rows) == pytest.approx(expected)
    assert weighted(replace(rows, attributes={})) is None
    assert weighted(rows.hide_attributes(rows.in_split("train")[2:])) is None


def test_two_attribute_labels_on_val_change_no_choice(tmp_path):
    features = makers.shortcut_features(900, with_model=False)
    none, two = (
        embedkit.probe(
            cache_of(tmp_path / "x.h5", replace(features, rows=rows)), ["linear", "retrain"], seeds=[1]
        )
        for rows in (
            features.rows.hide_attributes(np.arange(first, 600)).hide_attributes(np.arange(300))
            for first in (300, 302)
        )
    )
    assert two.recommendation.rows == 300
    assert two.recommendation.candidates["linear"] == none.recommendation.candidates["linear"]
    assert two.results[0].settings == none.results[0].settings


def test_two_settings_of_one_method_need_two_names(tmp_path):
    cache = cache_of(tmp_path / "x.h5", makers.shortcut_features())
    quick, slow = (METHODS["retrain"].using(rates=rate) for rate in (0.1, 1e-4))
    with pytest.raises(EmbedkitError, match="named 'retrain'"):
        embedkit.probe(cache, [quick, slow])
    results = embedkit.probe(cache, [quick, slow.named("slow")], seeds=[1], recommend=False)
    assert [result.settings["rate"] for result in results.results] == [0.1, 1e-4]


@given(st.integers(0, 999))
def test_the_pool_has_every_class_of_val(seed):
    rows = makers.shortcut_features(300, 40, classes=30, seed=seed).rows
    assert set(rows.labels.codes[make_partition(rows, seed).pool]) == set(
        rows.labels.codes[rows.in_split("val")]
    )
