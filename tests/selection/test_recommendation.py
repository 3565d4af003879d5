import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap

import embedkit
from benchmarks.intervals import WORLDS, simulate
from embedkit import EmbedkitError, Fit, Head, Method
from embedkit.catalog.methods import find_method
from embedkit.core.groups import by_class
from embedkit.core.predictions import Predictions
from embedkit.core.rows import Categorical
from embedkit.selection.bootstrap import best_alternative
from tests.loop import cache_of, world
from tests.makers import shortcut_features

QUICK = {"methods": ["erm", "class-balanced", "dfr"], "seeds": [4, 5], "settings": {"repeats": 2}}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return cache_of(tmp_path_factory.mktemp("decide") / "a.h5", shortcut_features(900))


def one_group(size):
    return by_class(np.zeros(size, int), ("all",))


@pytest.mark.parametrize(
    "name",
    [
        "a gain, seven equal challengers, groups tied",
        "a gain, 25 minority rows",
        "no gain, one challenger",
        "no gain, the current head's groups tied",
    ],
)
def test_the_interval_covers_and_no_gain_is_seldom_called_one(name, monkeypatch):
    monkeypatch.setattr("embedkit.selection.bootstrap.DRAWS", 300)
    covered, called = simulate(WORLDS[name], 250)
    assert 0.93 <= covered < 1
    assert called <= 0.05 if name.startswith("no gain") else called > 0.7


def test_an_interval_blind_to_the_minimum_and_the_choice_would_call_false_gains():
    rng, called = np.random.default_rng(0), []
    for _ in range(250):
        correct, members = WORLDS["no gain, the current head's groups tied"].sample(rng)
        seen = correct.reshape(len(correct), 4, -1).mean(axis=2).min(axis=1)
        before, after = seen[0], seen[1:].max()
        called.append(
            after - before
            > 1.96 * np.sqrt((before * (1 - before) + after * (1 - after)) / (members == 0).sum())
        )
    assert np.mean(called) > 0.1


def test_one_group_and_one_challenger_give_the_paired_bootstrap():
    rng = np.random.default_rng(0)
    before = rng.random(1000) < 0.6
    after = np.where(rng.random(1000) < 0.2, rng.random(1000) < 0.9, before)
    _, change = best_alternative(np.array([before, after]), one_group(1000), rng)
    expected = bootstrap([1.0 * after - before], np.mean, n_resamples=2000, rng=rng).confidence_interval
    assert change.interval == pytest.approx(tuple(expected), abs=0.003)


@given(st.integers(0, 999), st.integers(1, 40), st.integers(2, 4), st.sampled_from([0, 0.5, 1]))
def test_the_interval_holds_its_estimate_and_a_copy_is_no_gain(seed, size, heads, share):
    rng = np.random.default_rng(seed)
    groups, correct = by_class(rng.integers(3, size=size), tuple("abc")), rng.random((heads, size)) < share
    _, change = best_alternative(correct, groups, rng)
    assert -1 <= change.interval[0] <= change.difference <= change.interval[1] <= 1
    assert not best_alternative(correct[[0, 0]], groups, rng)[1].reliable


@pytest.mark.parametrize(("hits", "winner"), [(78, 2), (70, 1)])
def test_a_preferred_method_wins_only_a_near_tie(hits, winner):
    correct = np.arange(100) < np.array([[40], [80], [hits]])
    preferred = np.array([False, False, True])
    assert best_alternative(correct, one_group(100), np.random.default_rng(0), preferred)[0] == winner


def test_calibration_error_by_hand():
    predictions = Predictions(None, np.array([1, 0, 1, 1], bool), np.array([1.0, 0.9, 0.65, 0.65]), None)
    assert predictions.calibration_error == pytest.approx(0.5 * 0.45 + 0.5 * 0.35)


def test_a_real_gain_is_recommended_and_stored(cache, tmp_path):
    results = embedkit.probe(cache, output=tmp_path, **QUICK)
    found = results.recommendation
    assert (found.reliable, found.current, found.seed, found.rows) == (True, "erm", 4, 300)
    assert found.method == max(found.candidates, key=found.candidates.get) != "erm"
    assert embedkit.read_results(tmp_path).recommendation == found
    val = cache.about.rows.in_split("val")
    hits = cache.about.head.predict(cache.values[val]) == cache.about.rows.labels.codes[val]
    assert found.mean_accuracy.before == pytest.approx(hits.mean())
    on_test = results.recommended.test.worst_group_accuracy - results.of("erm")[0].test.worst_group_accuracy
    assert found.worst_group_accuracy.interval[0] < on_test < found.worst_group_accuracy.interval[1]


def test_test_labels_have_no_say(cache, tmp_path):
    features = shortcut_features(900)
    test = features.rows.in_split("test")
    for column in (features.rows.labels, features.rows.attributes["cue"]):
        column.codes[test] = np.random.default_rng(0).permutation(column.codes[test])
    scrambled, true = (embedkit.probe(one, **QUICK) for one in (cache_of(tmp_path / "b.h5", features), cache))
    assert scrambled.recommendation == true.recommendation
    assert scrambled.recommended.test != true.recommended.test


def test_a_method_that_memorises_val_is_not_called_a_gain(tmp_path):
    def memorise(task):
        rows = task.labels.with_class(task.partition.held_out)
        weight = np.linalg.pinv(task.features[rows]) @ np.eye(2)[task.labels.classes(rows)]
        return Fit(Head(weight.T, np.zeros(2)))

    features = shortcut_features(300, width=200)
    features.values[:] = np.random.default_rng(1).normal(size=features.values.shape)
    method = Method("memorise", "", memorise, frozenset({"pool.class", "tune.class"}))
    results = embedkit.probe(cache_of(tmp_path / "a.h5", features), ["erm", method], seeds=[1])
    val = features.rows.in_split("val")
    assert (
        results.of("memorise")[0].head.predict(features.values[val]) == features.rows.labels.codes[val]
    ).all()
    assert not results.recommendation.reliable and results.recommendation.mean_accuracy.after < 0.65


def test_a_head_that_is_already_right_is_kept(cli, tmp_path):
    features = replace(shortcut_features(900), head=Head(np.eye(2, 16), np.zeros(2)))
    bad = Method("bad", "", lambda task: Fit(shortcut_features(3).head))
    found = embedkit.probe(cache := cache_of(tmp_path / "a.h5", features), ["erm", bad]).recommendation
    assert (found.method, found.challenger, found.reliable) == ("erm", "bad", False)
    assert "No reliable gain" in cli("probe", cache.path, "-m", "erm,dfr", "--seeds", 1)[1]


def test_the_current_head_is_judged_though_it_is_not_asked_for(tmp_path):
    frozen = cache_of(tmp_path / "a.h5", shortcut_features(with_model=False))
    results = embedkit.probe(frozen, ["retrain", "dfr-sgd"], seeds=[1])
    assert results.recommendation.current == "logistic" and results.methods == [
        "retrain",
        "dfr-sgd",
        "logistic",
    ]


def test_without_attributes_on_val_the_verdict_says_that_its_groups_are_inferred(cli, tmp_path):
    features = shortcut_features(1500)
    features = replace(features, rows=features.rows.hide_attributes(features.rows.in_split("val")))
    printed = cli("probe", cache_of(tmp_path / "a.h5", features).path, "-m", "erm,retrain", "--seeds", 1)[1]
    assert "worst-inferred-group accuracy" in printed and "are not labels" in printed


def test_an_unlabelled_val_gives_a_note_and_no_recommendation(tmp_path):
    results = embedkit.probe(
        world(tmp_path, hidden=1)[0], ["erm", "linear"], settings={"rates": 0.01, "decays": 0}
    )
    assert results.recommendation is None and "No recommendation" in results.notes[-1]


@pytest.mark.parametrize(
    ("others", "recommend", "fits"), [([], True, 1), (["erm"], False, 1), (["erm"], True, 4)]
)
def test_deciding_costs_three_fits_and_only_where_there_is_a_choice(cache, others, recommend, fits):
    tasks = []
    counted = Method("counted", "", lambda task: tasks.append(task) or Fit(task.own_head()), seeds=(1,))
    results = embedkit.probe(cache, [*others, counted], recommend=recommend)
    assert len(tasks) == fits and (results.recommendation is None) == (fits == 1)


def test_a_method_that_needs_all_of_val_is_passed_over_with_a_note(cache):
    def greedy(task):
        task.labelled(task.partition.held_out[299:], "val")
        return Fit(task.own_head())

    results = embedkit.probe(cache, ["erm", "retrain", Method("greedy", "", greedy)], seeds=[1])
    assert (
        list(results.recommendation.candidates) == ["erm", "retrain"] and "greedy cannot" in results.notes[-1]
    )


def test_the_gate_has_a_status_of_its_own(cli, cache):
    both = "probe", cache.path, "-m", "erm,dfr", "--seeds", 1, "--json", "--fail-under"
    assert cli(*both, 0.7)[0] == 0
    status, printed, message = cli(*both, 0.999)
    assert (
        status == 3 and json.loads(printed)["recommendation"]["method"] == "dfr" and "Failed: dfr" in message
    )
    assert cli(*both, 0.7, "--no-recommend")[0] == 3
    assert cli(*both, 70)[0] == 1


def test_the_audit_shows_every_overlapping_group_the_worst_first(cli, tmp_path):
    features = shortcut_features()
    site = Categorical(("[a]", "b", "c"), np.arange(600, dtype=np.int32) % 3)
    rows = replace(features.rows, attributes={**features.rows.attributes, "site": site})
    cache = cache_of(tmp_path / "a.h5", replace(features, rows=rows))
    printed = cli("probe", cache.path, "-m", "erm", "--attribute", "cue", "--attribute", "site")[1]
    printed = printed.partition("Further groups")[0]
    lines = [line.split() for line in printed.splitlines() if line.startswith((" c0,", " c1,"))]
    accuracies = [float(line[3]) for line in lines]
    assert (
        len(lines) == 10 and accuracies == sorted(accuracies) and sum(int(line[2]) for line in lines) == 400
    )
    chosen = (rows.splits == 2) & (rows.labels.codes == 1) & (site.codes == 0)
    expected = f"{100 * features.head.predict(features.values[chosen]).mean():.1f}"
    assert ["c1,", "site=[a]", str(chosen.sum()), expected] in [line[:4] for line in lines]


def test_caches_are_compared_on_val(cli, cache, tmp_path):
    features = shortcut_features(900)
    features.values[:, :2] = np.random.default_rng(1).normal(size=(900, 2))
    blind = cache_of(tmp_path / "blind.h5", features).path
    status, printed, _ = cli(
        "probe", blind, cache.path, "-m", "dfr", "--seeds", 1, "--json", "--fail-under", 0.7
    )
    document = json.loads(printed)
    assert status == 0 and document["best"] == "a" and document["gain"]["interval"][0] > 0.2
    assert [result["cache"] for result in document["results"]] == ["blind", "a"]
    assert embedkit.read_results(tmp_path / "results" / "dfr" / "blind").methods == ["dfr"]
    assert "Best on val: a." in cli("probe", cache.path, blind, "-m", "erm,retrain", "--seeds", 1)[1]
    with pytest.raises(EmbedkitError, match="cannot be compared"):
        embedkit.compare(
            [cache.path, cache_of(tmp_path / "c.h5", shortcut_features(seed=1)).path], [find_method("erm")]
        )


def test_probing_and_deciding_import_nothing_heavy(cache):
    code = (
        f"import sys, embedkit; assert embedkit.probe({str(cache.path)!r}, ['erm', 'linear']).recommendation;"
        "print({'torch', 'sklearn', 'scipy', 'jinja2', 'PIL', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
