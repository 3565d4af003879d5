from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from embedkit import EmbedkitError, Fit
from embedkit.catalog.methods import METHODS
from embedkit.core.head import Head, log_softmax
from embedkit.core.method import make_task
from embedkit.core.rows import Categorical
from embedkit.core.splits import make_partition
from embedkit.methods.selective import dropout_log_probabilities, kl_divergence, total_variation
from embedkit.selection.evaluation import evaluate, run_method
from tests.makers import shortcut_features

REPAIRS = [
    "retrain",
    "class-balanced",
    "dfr-sgd",
    "dfr",
    *(name for name in METHODS if name.startswith("self")),
]


def run(name, features, seed=1, **settings):
    return run_method(METHODS[name].using(**settings), features, make_partition(features.rows, seed), seed)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", REPAIRS)
def test_repairs_a_head_that_leans_on_a_shortcut(name, classes):
    features = shortcut_features(1500, classes=classes)
    assert run("erm", features).test.worst_group_accuracy < 0.3
    assert run(name, features).test.worst_group_accuracy > 0.75


@pytest.mark.parametrize(
    "settings", [{"by": "subset"}, {"optimizer": "adamw"}, {"epochs": 30, "momentum": 0.9}], ids=str
)
def test_other_ways_of_retraining_repair_too(settings):
    assert run("dfr-sgd", shortcut_features(1500), **settings).test.worst_group_accuracy > 0.8


@pytest.mark.parametrize("name", ["linear", "class-balanced", "dfr", "self"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e3, 0), (1, 100)])
def test_defaults_suit_features_of_any_scale(name, scale, shift):
    features = shortcut_features()
    head = features.head.on_raw(np.full(16, shift), scale)
    moved = replace(features, values=features.values * np.float32(scale) + shift, head=head)
    assert run(name, moved).test.mean_accuracy == pytest.approx(
        run(name, features).test.mean_accuracy, abs=0.015
    )


def test_without_rescaling_tiny_features_learn_nothing():
    features = shortcut_features()
    tiny = replace(features, values=features.values * np.float32(1e-4))
    assert run("retrain", tiny, rescale=False).test.worst_group_accuracy < 0.2


def test_a_larger_grid_changes_no_existing_candidate():
    features = shortcut_features()
    best = run("self", features)
    alone = run("self", features, sizes=best.settings["n"], rates=best.settings["rate"])
    np.testing.assert_allclose(alone.head.weight, best.head.weight, atol=1e-5)


def test_a_mostly_wrong_head_is_not_chosen_for_a_few_lucky_rows():
    features = shortcut_features()
    task = make_task(METHODS["erm"], features, make_partition(features.rows, 1), 1)
    shortcut = Head(np.outer([-1, 1], np.eye(16)[-1]), np.zeros(2))
    backwards = Head(-np.eye(2, 16) + 2 * np.eye(2, 16, 4), np.zeros(2))
    tune = task.partition.tune
    scores = [evaluate(head, features, tune, tune) for head in (shortcut, backwards)]
    assert scores[0].worst_group_accuracy < scores[1].worst_group_accuracy < scores[1].mean_accuracy < 0.3
    assert task.choose([Fit(backwards), Fit(shortcut)]).head is shortcut


def test_dfr_equals_liblinear_where_val_is_balanced_already():
    features = shortcut_features(with_model=False)
    order = np.arange(600)
    labels, cue = (order % 2).astype(np.int32), (order // 2 % 2).astype(np.int32)
    values = features.values + 2 * np.eye(16, dtype=np.float32)[labels + 4]
    rows = replace(
        features.rows,
        labels=Categorical(("a", "b"), labels),
        attributes={"cue": Categorical(("x", "y"), cue)},
    )
    head = run("dfr", replace(features, values=values, rows=rows), cs=0.1, repeats=2).head
    scaler = StandardScaler().fit(values[200:400])
    oracle = LogisticRegression(C=0.1, l1_ratio=1, solver="liblinear", tol=1e-8).fit(
        scaler.transform(values[200:400]), labels[200:400]
    )
    np.testing.assert_allclose(
        np.diff(head.logits(values))[:, 0], oracle.decision_function(scaler.transform(values)), atol=0.08
    )


def scores_of(name, features, **settings):
    method, partition = METHODS[name].using(**settings), make_partition(features.rows, 1)
    return method.fit.scores(make_task(method, features, partition, 1), partition.pool), partition.pool


@pytest.mark.parametrize("distance", ["kl", "tv"])
def test_each_self_score_equals_a_direct_computation(distance):
    features = shortcut_features(classes=3)
    (misclassified,), pool = scores_of("self-misclassified", features, distance=distance)
    labels = torch.tensor(features.rows.labels.codes[pool]).long()
    erm = torch.tensor(features.head.logits(features.values[pool]))
    early = [torch.tensor(logits[pool]) for logits in features.early_logits.values()]

    def from_label(logits):
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return loss if distance == "kl" else 1 - torch.exp(-loss)

    def from_erm(logits):
        p, q = torch.distributions.Categorical(logits=logits), torch.distributions.Categorical(logits=erm)
        return (
            torch.distributions.kl_divergence(p, q)
            if distance == "kl"
            else (p.probs - q.probs).abs().sum(1) / 2
        )

    np.testing.assert_allclose(misclassified[1], from_label(erm), atol=1e-5)
    for name, direct in (("self-early-misclassified", from_label), ("self", from_erm)):
        for (_, scores), logits in zip(scores_of(name, features, distance=distance)[0], early, strict=True):
            np.testing.assert_allclose(scores, direct(logits), atol=1e-5)
    noise = make_task(METHODS["self"], features, make_partition(features.rows, 1), 1).random("dropout")
    draws = noise.integers(1 << 16, size=(len(pool), 16), dtype=np.uint16) / (1 << 16)
    for variant, scores in scores_of("self-dropout", features, distance=distance, dropouts=[0.5, 0.75])[0]:
        dropped = np.where(draws >= variant["dropout"], features.values[pool] / (1 - variant["dropout"]), 0)
        np.testing.assert_allclose(
            scores, from_erm(torch.tensor(features.head.logits(dropped)).float()), atol=1e-4
        )


def test_dropout_keeps_the_logits_on_average():
    head, ones = Head(np.array([[0.0] * 200, [0.01] * 200]), np.zeros(2)), np.ones((2000, 200), np.float32)
    (log_p,) = dropout_log_probabilities(head, ones, np.arange(2000), (0.9,), np.random.default_rng(0))
    assert np.diff(log_p).mean() == pytest.approx(2, abs=0.05)
    assert np.diff(log_p).std() == pytest.approx(0.1 * (200 * 0.09) ** 0.5, rel=0.1)


def test_scores_survive_logits_whose_probabilities_underflow():
    assert kl_divergence(
        log_softmax(np.array([[0, 900.0]])), log_softmax(np.array([[900.0, 0]]))
    ) == pytest.approx([900])


unit = st.floats(0.05, 0.95)


@given(
    core=unit,
    spurious=unit,
    junk=st.floats(-1, 1),
    erm_beta=unit,
    early_beta=unit,
    label=st.sampled_from([-1, 1]),
    b=st.floats(0.01, 0.45),
)
def test_theorem_1_minority_rows_disagree_more(core, spurious, junk, erm_beta, early_beta, label, b):
    """With a linear link of slope b and α + β = 1 in both models, the gap is b · min(|core|, |spurious|) · |Δβ|."""

    def disagreement(spurious_sign):
        def log_p(beta):
            one = (b * ((1 - beta) * label * core + beta * spurious_sign * label * spurious + junk) + 1) / 2
            return np.log([1 - one, one])

        return total_variation(log_p(erm_beta), log_p(early_beta))

    assert disagreement(-1) - disagreement(+1) == pytest.approx(
        b * min(core, spurious) * abs(erm_beta - early_beta), abs=1e-12
    )


def test_self_records_its_pick():
    features = shortcut_features()
    result = run("self-misclassified", features, sizes=20)
    rows = np.flatnonzero(np.isin(features.rows.ids, result.picked.ids))
    labels = features.rows.labels.codes[rows]
    assert set(rows) <= set(make_partition(features.rows, 1).pool)
    assert result.picked.groups["c0, cue=yes"] + result.picked.groups["c1, cue=no"] == 20
    assert result.picked.accuracy == np.mean(result.head.predict(features.values[rows]) == labels)


def test_a_pool_smaller_than_n_is_taken_whole():
    assert run("self", shortcut_features(60), sizes=500).settings["n"] == 10


def test_a_pick_that_lacks_a_class_is_fitted_and_noted():
    assert "the selection has no row of" in run("self-misclassified", shortcut_features(), sizes=1).notes[0]


def test_misclassification_self_picks_even_when_nothing_is_misclassified():
    features = shortcut_features()
    agreeing = Categorical(("c0", "c1"), features.head.predict(features.values).astype(np.int32))
    result = run(
        "self-misclassified", replace(features, rows=replace(features.rows, labels=agreeing)), sizes=20
    )
    assert len(result.picked.ids) == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 1}, "Did you mean rates"),
        ({"rates": "fast"}, "rates cannot be"),
        ({"rates": -1}, "above zero"),
        ({"optimizer": "adam"}, "adamw"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(EmbedkitError, match=message):
        METHODS["retrain"].using(**settings)
