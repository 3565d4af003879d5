"""The metric, the limits and the groups that the user states."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import embedkit
from embedkit import Fit, Head, Method
from embedkit.api.probe import FitOptions, Prober
from embedkit.core.groups import by_class
from embedkit.core.rates import placements
from embedkit.core.rows import MISSING, Categorical
from embedkit.selection.bootstrap import best_alternative
from embedkit.selection.limits import RISK, allowed_mistakes, blends
from tests.discovery.worlds import planted
from tests.loop import cache_of
from tests.makers import shortcut_features

QUICK = {"methods": ["logistic", "auto"], "seeds": [1]}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    features, _ = planted("cue", scale=3)
    return features, cache_of(tmp_path_factory.mktemp("skewed") / "a.h5", features)


def on_test(features, head):
    """Each test row's class, cue and logits."""
    test = features.rows.in_split("test")
    return (
        features.rows.labels.codes[test],
        features.rows.attributes["cue"].codes[test],
        head.logits(features.values[test]),
    )


def test_the_metric_decides_the_recommendation(skewed):
    _, cache = skewed
    assert embedkit.probe(cache, **QUICK).recommendation.method == "auto"
    by_mean = embedkit.probe(cache, metric="mean", **QUICK).recommendation
    assert (
        by_mean.method == "logistic" and by_mean.gain.difference < 0 < by_mean.worst_group_accuracy.difference
    )


@pytest.mark.parametrize(
    ("metric", "chosen"), [("worst-group", "robust"), ("mean", "biased"), ("auroc", "shifted")]
)
def test_the_metric_decides_among_a_methods_candidates(skewed, metric, chosen):
    features, cache = skewed
    biased = embedkit.probe(cache, "logistic").shipped.head
    robust = Head(np.eye(2, features.values.shape[1]), np.zeros(2))
    noisy = Head(biased.weight + 0.25 * np.eye(2, features.values.shape[1], 9), biased.bias)
    heads = {
        "robust": robust,
        "biased": noisy,
        "shifted": Head(biased.weight, biased.bias + np.array([0, 30])),
    }
    method = Method(
        "pick", "", lambda task: task.choose([Fit(head, {"name": name}) for name, head in heads.items()])
    )
    assert embedkit.probe(cache, method, seeds=[1], metric=metric).shipped.settings["name"] == chosen


@pytest.mark.parametrize("metric", ["balanced", "auroc"])
def test_the_verdict_and_the_gate_follow_the_metric(cli, skewed, metric):
    features, cache = skewed
    results = embedkit.probe(cache, metric=metric, **QUICK)
    val, head = features.rows.in_split("val"), results.of("logistic")[0].head

    def oracle(labels, logits):
        if metric == "auroc":
            return roc_auc_score(labels, logits[:, 1] - logits[:, 0])
        return balanced_accuracy_score(labels, logits.argmax(axis=1))

    assert results.recommendation.gain.before == pytest.approx(
        oracle(features.rows.labels.codes[val], head.logits(features.values[val]))
    )
    labels, _, logits = on_test(features, head)
    for margin, status in ((-0.001, 0), (0.001, 3)):
        assert (
            cli(
                "probe",
                cache.path,
                "-m",
                "logistic",
                "--metric",
                metric,
                "--fail-under",
                oracle(labels, logits) + margin,
            )[0]
            == status
        )


@pytest.mark.parametrize("metric", ["balanced", "auroc"])
def test_equally_good_heads_are_seldom_called_a_gain(metric):
    rng, positive = np.random.default_rng(0), np.arange(80) < 20
    groups = by_class(positive.astype(int), ("a", "b"))

    def reliable(lead):
        scores = (
            rng.normal(size=80)
            + rng.normal(size=(5, 80))
            + np.array([1.5, 1.5, 1.5, 1.5, 1.5 + lead])[:, None] * (positive - 0.5)
        )
        credit = np.array(
            [placements(own, positive) if metric == "auroc" else (own > 0) == positive for own in scores]
        )
        return best_alternative(credit, groups, rng, metric=metric)[1].reliable

    assert sum(reliable(0) for _ in range(100)) <= 5 and sum(reliable(4) for _ in range(20)) >= 12


@pytest.mark.parametrize("count", [1, 21, 22, 100, 3000])
def test_allowed_mistakes_is_the_binomial_bound(count):
    most = allowed_mistakes(count, 0.1)
    assert binom.cdf(most, count, 0.1) <= RISK < binom.cdf(most + 1, count, 0.1)


@pytest.mark.parametrize("limit", [{"max_fpr": 0.1}, {"min_recall": 0.9}])
def test_the_largest_logit_keeps_the_limit_in_every_group(skewed, limit):
    features, cache = skewed
    results = embedkit.probe(cache, positive="c1", **limit, **QUICK)
    side = int("min_recall" in limit)

    def highest_error(head):
        labels, cue, logits = on_test(features, head)
        return max(
            np.mean(logits.argmax(axis=1)[(labels == side) & (cue == value)] != side) for value in (0, 1)
        )

    before, after = results.contrasted
    assert before.method == "logistic-unchanged" and after is results.shipped and after.method == "auto"
    assert highest_error(before.head) > 0.3
    assert all(0.02 < highest_error(results.of(name)[0].head) < 0.12 for name in ("logistic", "auto"))
    assert not results.failures(0)
    assert replace(results, results=(before,), recommendation=None).failures(0)


def test_a_threshold_among_three_classes_moves_only_the_positive_one(tmp_path):
    features = shortcut_features(3000, classes=3)
    head = embedkit.probe(
        cache_of(tmp_path / "a.h5", features), "erm", positive="c1", max_fpr=0.05
    ).shipped.head
    labels, cue, logits = on_test(features, head)
    assert np.allclose(head.weight, features.head.weight) and head.bias[0] == head.bias[2] == 0 > head.bias[1]
    assert 0.01 < np.mean(logits.argmax(axis=1)[(labels != 1) & (cue == 1)] == 1) < 0.06


@pytest.mark.parametrize("train_has_attribute", [True, False])
def test_the_cost_is_limited_on_data_like_train_even_with_a_balanced_val(tmp_path, train_has_attribute):
    features, _ = planted("cue", scale=3)
    splits = features.rows.splits.copy()
    splits[splits == 1], splits[np.flatnonzero(splits == 2)[::2]] = 0, 1
    rows = replace(features.rows, splits=splits)
    rows = rows if train_has_attribute else rows.hide_attributes(splits == 0)
    features = replace(features, rows=rows)
    results = embedkit.probe(cache_of(tmp_path / "a.h5", features), max_cost=2, output=tmp_path, **QUICK)

    def like_train(name):
        labels, cue, logits = on_test(features, results.of(name)[0].head)
        return np.average(logits.argmax(axis=1) == labels, weights=np.where(labels == cue, 0.95, 0.05))

    assert results.recommendation.method == "auto-blend" and 0 < results.shipped.settings["share"] < 1
    assert (
        like_train("logistic") - like_train("auto") > 0.05
        and 0.005 < like_train("logistic") - like_train("auto-blend") < 0.03
    )
    current, whole, blend = (run.test.worst_group_accuracy for run in results.results)
    assert current + 0.1 < blend < whole
    stored = embedkit.read_results(tmp_path)
    assert (
        stored.goal.max_cost == 2 and stored.trade_off == results.trade_off and stored.trade_off[0].cost == 0
    )
    assert stored.recommendation == results.recommendation


@pytest.fixture
def with_tiny_group(tmp_path):
    """A flag on three val rows and three test rows of each class, all of which the model gets wrong."""
    features = shortcut_features(1800)
    wrong, rows = features.head.predict(features.values) != features.rows.labels.codes, features.rows
    codes = np.full(1800, MISSING, np.int32)
    for split, label in ((1, 0), (2, 0), (2, 1)):
        codes[np.flatnonzero(wrong & (rows.splits == split) & (rows.labels.codes == label))[:3]] = 0
    site = Categorical(("a", "b"), np.arange(1800, dtype=np.int32) % 2)
    attributes = {**rows.attributes, "rare": Categorical(("yes",), codes), "site": site}
    return cache_of(tmp_path / "a.h5", replace(features, rows=replace(rows, attributes=attributes)))


def test_a_tiny_group_is_shown_but_sets_no_headline(with_tiny_group):
    results = embedkit.probe(with_tiny_group, ["erm", "auto"], seeds=[1])
    test = results.of("erm")[0].test
    assert (
        test.small_groups == ("c0, rare=yes", "c1, rare=yes")
        and min(group.accuracy for group in test.groups) == 0
    )
    assert test.worst_group.accuracy == test.worst_group_accuracy > 0.1
    assert results.recommendation.worst_group_accuracy.before > 0.1
    assert embedkit.probe(with_tiny_group, "erm", min_group_size=1).shipped.test.worst_group_accuracy == 0


def test_the_gate_excuses_a_tiny_group_only_on_request_and_only_if_it_may_pass(with_tiny_group):
    assert embedkit.probe(with_tiny_group, "erm").failures(0.1)
    lenient = embedkit.probe(with_tiny_group, "erm", min_group_size=10)
    assert not lenient.failures(0.1) and "rare=yes" in lenient.failures(0.6)[0]
    assert (
        "could not be judged" in embedkit.probe(with_tiny_group, "erm", min_group_size=9999).failures(0.01)[0]
    )


def test_other_attributes_and_intersections_are_audited(with_tiny_group):
    results, features = embedkit.probe(with_tiny_group, "erm", attributes=["cue"]), with_tiny_group.features
    audit, rows = {group.name: group for group in results.audit["erm"]}, features.rows
    assert results.grouped_by == ("cue",) and {"c0, site=a", "c1, rare=yes"} < set(audit)
    own = np.flatnonzero(
        (rows.splits == 2)
        & (rows.labels.codes == 1)
        & (rows.attributes["cue"].codes == 0)
        & (rows.attributes["site"].codes == 1)
    )
    found = audit["c1, cue=no, site=b"]
    assert (found.count, found.accuracy) == (len(own), features.head.predict(features.values[own]).mean())


def test_a_model_that_only_matches_the_majority_class_is_called_that(tmp_path):
    features = shortcut_features()
    labels = Categorical(("ok", "hate"), (np.arange(600) % 10 == 0).astype(np.int32))
    lazy = replace(
        features,
        rows=replace(features.rows, labels=labels),
        head=Head(0 * features.head.weight, np.array([1, 0])),
    )
    assert "always answering 'ok'" in embedkit.probe(cache_of(tmp_path / "a.h5", lazy), "erm").caveats[0]
    assert not embedkit.probe(cache_of(tmp_path / "b.h5", features), ["erm", "auto"]).caveats


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-fpr 0.1", "Name it with --positive"),
        ("--positive c1 --max-fpr 10", "a fraction between 0 and 1"),
        ("--positive c1 --max-fpr 0.1 --min-recall 0.9", "Give one of them"),
        ("--positive c9", "Unknown class 'c9'"),
        ("--max-cost -1", "points from 0 to 100"),
        ("--max-cost 2 --no-recommend", "cannot go with"),
        ("--metric f1", "Unknown metric"),
        ("--target cue", "COLUMN=VALUE"),
        ("--target cue=maybe", "Unknown value of cue"),
        ("--target site=a", "Unknown column"),
        ("--target unlabelled", "there are none"),
    ],
)
def test_a_goal_that_cannot_be_met_is_explained(cli, skewed, options, message):
    status, _, errors = cli("probe", skewed[1].path, *options.split())
    assert status == 1 and message in errors


def test_the_cost_of_a_threshold_counts_towards_the_limit(cli, skewed):
    command = "probe", skewed[1].path, "-m", "auto", "--positive", "c1", "--max-fpr", "0.2", "--max-cost"
    status, _, errors = cli(*command, "0")
    assert status == 1 and "No head that was tried keeps both" in errors
    enough = errors.split()[-1].rstrip(".")
    document = json.loads(cli(*command, enough, "--json")[1])
    like_train = {run["method"]: run["test"]["train_weighted_accuracy"] for run in document["results"]}
    cost = like_train["logistic-unchanged"] - like_train[document["recommendation"]["method"]]
    assert 0.01 < cost < float(enough) / 100 + 0.02
    assert "logistic-unchanged is the current head" in cli(*command, enough)[1]


def test_groups_that_hold_most_rows_are_not_small(tmp_path):
    features = shortcut_features(90)
    site = Categorical(tuple("abcd"), (np.arange(90) % 8 - 4).clip(0).astype(np.int32))
    labels = Categorical(("c0", "c1"), (np.arange(90) % 8 == 0).astype(np.int32))
    rows = replace(features.rows, labels=labels, attributes={"site": site})
    test = embedkit.probe(cache_of(tmp_path / "a.h5", replace(features, rows=rows)), "erm").shipped.test
    assert max(group.count for group in test.groups) >= 10 and not test.small_groups
    assert test.worst_group_accuracy == min(group.accuracy for group in test.groups)


def test_blends_are_scored_by_heads_that_never_saw_the_row(tmp_path):
    features = shortcut_features(240, width=200)
    coins = Categorical(("c0", "c1"), np.random.default_rng(1).integers(2, size=240).astype(np.int32))
    features = replace(features, rows=replace(features.rows, labels=coins))
    cache = cache_of(tmp_path / "a.h5", features)
    with Prober(cache, ["erm", "adapt"], FitOptions(seeds=[1], max_cost=2)) as prober:
        candidates = prober.cross_validate(prober.results(True))
    assert (
        prober.validation.predict(candidates["adapt"].heads).correct
        == candidates["adapt"].predictions.correct
    ).all()
    # The labels are coin tosses, so only a head that has seen a row can get it right. Other folds show that.
    for blend in blends(prober.validation, candidates["erm"], candidates["adapt"]):
        assert blend.predictions.correct.mean() < 0.65
    assert prober.source.validation(0).predict(candidates["adapt"].heads).correct.mean() > 0.7
