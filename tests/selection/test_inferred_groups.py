import csv
from dataclasses import replace

import numpy as np
import pytest

import embedkit
from embedkit import EmbedkitError
from embedkit.api.probe import FitOptions, Prober
from embedkit.core.features import partition_of
from embedkit.core.rows import Categorical
from embedkit.core.sampling import stratified_draw
from embedkit.selection import stratified
from embedkit.selection.cross_validation import CrossValidation
from embedkit.selection.inferred_groups import GroupInference
from tests import makers
from tests.discovery.worlds import numbers, planted, unlabelled
from tests.loop import cache_of


def answer(path, features, name="cue"):
    """Fill in the true attribute, and return the rows."""
    with path.open(encoding="utf-8-sig") as file:
        asked = list(csv.DictReader(file))
    truth = features.rows.attributes["cue"].values()
    makers.write_csv(path, asked[0], [(row | {name: truth[int(row["id"][1:])]}).values() for row in asked])
    return numbers(row["id"] for row in asked)


@pytest.mark.parametrize("kind", ["plain", "one-sided", "two"])
def test_with_no_attribute_the_default_run_ships_the_repair(tmp_path, kind):
    cache = cache_of(tmp_path / "a.h5", unlabelled(planted(kind)[0]))
    results = embedkit.probe(cache, seeds=[1], output=tmp_path / "results")
    found, worst = (
        results.recommendation,
        {run.method: run.test.worst_group_accuracy for run in results.results},
    )
    assert found.inferred and results.shipped.labels_used["attribute"] == 0
    assert worst[found.method] >= max(worst.values()) - 0.02 and worst[found.method] > worst["logistic"] + 0.1
    assert results.of("linear")[0].settings["chosen_by"] == "inferred"
    assert embedkit.read_results(tmp_path / "results").to_dict() == results.to_dict()


def test_the_cost_and_the_inferred_test_groups_are_shown_and_marked(cli, tmp_path):
    features, minority = planted("plain")
    cache = cache_of(tmp_path / "a.h5", unlabelled(features, on_test=False))
    printed = cli("probe", cache.path, "-m", "logistic,auto", "--seeds", 1, "-o", "results")[1]
    assert "on inferred groups" in printed and "By inferred group" in printed
    results = embedkit.read_results("results")
    assert results.recommendation.train_weighted_accuracy.difference < 0
    (run,) = results.of("logistic")
    own = minority & (features.rows.splits == 2) & (features.rows.labels.codes == 0)
    shown = next(group for group in run.test.inferred_groups if group.name == "c0, inferred=minority")
    assert shown.accuracy == pytest.approx(np.mean(run.head.predict(features.values[own]) == 0), abs=0.02)
    assert [group.name for group in run.test.groups] == ["c0", "c1"]


def test_a_folds_labels_do_not_reach_the_groups_that_tune_without_it():
    features = unlabelled(planted("plain")[0], on_test=False)
    validation = CrossValidation.of(features, partition_of(features, 1))
    fold, labels = validation.rows[validation.folds[0]], features.rows.labels.codes.copy()
    labels[fold] = 1 - labels[fold]
    flipped = replace(
        features, rows=replace(features.rows, labels=Categorical(features.rows.classes, labels))
    )
    rest = validation.without(validation.folds[0])
    first, second = (
        GroupInference(own, validation.partition).columns(rest)["inferred"] for own in (features, flipped)
    )
    assert (
        np.array_equal(first.codes, second.codes)
        and first.known[rest.held_out].all()
        and not first.known[fold].any()
    )


def test_forty_answers_give_estimates_and_never_judge(cli, tmp_path):
    features, minority = planted("plain")
    cache = cache_of(tmp_path / "a.h5", unlabelled(features))
    assert cli("annotate", cache.path, "--attribute", "Cue", "--ids-only", "-o", "todo.csv")[0] == 0
    assert cli("annotate", cache.path, "--attribute", "Cue", "--ids-only", "-o", "todo.csv")[0] == 0
    rows = answer(tmp_path / "todo.csv", features)
    assert len(set(rows)) == 40 and (features.rows.splits[rows] == 1).all() and minority[rows].sum() >= 15
    assert "holds answers" in cli("annotate", cache.path, "--attribute", "cue", "--ids-only")[2]

    without = embedkit.probe(cache, ["logistic", "auto"], seeds=[1])
    with Prober(cache, ["logistic", "auto"], FitOptions(seeds=[1], labels="todo.csv")) as prober:
        results = prober.results(True)
        assert not prober.source.validation().objective.rows.has_attribute.any()
    assert results.shipped.test.worst_group_accuracy >= without.shipped.test.worst_group_accuracy - 0.01
    truth = {group.name: group.accuracy for group in results.of("logistic")[0].test.groups}
    assert [
        group.interval[0] <= truth[group.name] <= group.interval[1] for group in results.estimates["logistic"]
    ] == [True] * 4
    assert (
        "estimated from the answers" in cli("probe", cache.path, "-m", "logistic", "--labels", "todo.csv")[1]
    )

    embedkit.annotate(cache, 20, "more.csv", attribute="cue", labels="todo.csv", ids_only=True)
    assert not set(answer(tmp_path / "more.csv", features)) & set(rows)
    both = embedkit.probe(cache, "logistic", labels=["todo.csv", "more.csv"])
    assert sum(group.count for group in both.estimates["logistic"]) == 60


def test_an_attribute_that_the_cache_lacks_comes_from_the_answers(tmp_path):
    features, todo = planted("plain")[0], tmp_path / "todo.csv"
    cache = cache_of(tmp_path / "a.h5", unlabelled(features, on_test=False))
    embedkit.annotate(cache, output=todo, attribute="place", ids_only=True)
    assert not embedkit.probe(cache, "logistic", labels=todo).estimates
    answer(todo, features, "place")
    todo.write_text(todo.read_text().replace(",yes,", ", YES,", 3).replace(",", ";"))
    names = [
        group.name.lower() for group in embedkit.probe(cache, "logistic", labels=todo).estimates["logistic"]
    ]
    assert names == ["c0, place=no", "c0, place=yes", "c1, place=no", "c1, place=yes"]
    todo.write_text(todo.read_text().replace(" of ", " ", 1))
    with pytest.raises(EmbedkitError, match=r"todo\.csv, row 2: place_stratum is"):
        embedkit.probe(cache, "logistic", labels=todo)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": ["a", "b"]}, "goes with --attribute"),
        ({"attribute": "Label"}, "cannot be named"),
        ({"attribute": "place", "values": ["Sea", "sea"]}, "values that differ"),
    ],
)
def test_wrong_questions_are_refused(run_cache, tmp_path, options, message):
    with pytest.raises(EmbedkitError, match=message):
        embedkit.annotate(run_cache, output=tmp_path / "todo.csv", **options)


def test_the_weights_undo_the_draws_preference_for_mistakes(monkeypatch):
    monkeypatch.setattr(stratified, "DRAWS", 300)
    features, minority = planted("plain")
    known, rng = features.rows.take(np.arange(2000)), np.random.default_rng(0)
    labels, minority = known.labels.codes, minority[:2000]
    margins = rng.normal(np.where(minority, -0.3, 1.5))
    strata = stratified.strata_of(labels, minority ^ (rng.random(2000) < 0.02), margins)
    truth = np.mean(margins[~minority & (labels == 0)] > 0), np.mean(margins[minority & (labels == 0)] > 0)
    found, unweighted = [], []
    for _ in range(60):
        rows = stratified_draw(strata, stratified.allocate(strata, 40), rng)
        sample = stratified.StratifiedSample("cue", rows, strata[rows], np.bincount(strata)[strata[rows]])
        found.append(list(sample.estimate(known, margins[rows] > 0))[:2])
        unweighted.append(np.mean(margins[rows[~minority[rows]]] > 0))
    for groups, true in zip(zip(*found, strict=True), truth, strict=True):
        assert np.mean([group.accuracy for group in groups]) == pytest.approx(true, abs=0.05)
        assert np.mean([group.interval[0] <= true <= group.interval[1] for group in groups]) >= 0.9
    assert np.mean(unweighted) < truth[0] - 0.15
