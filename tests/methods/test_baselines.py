"""The further baselines, choosing by inferred groups, and a user's own method."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import NearestCentroid
from torch.nn.functional import cross_entropy

from embedkit import EmbedkitError, Fit, Head, read_results
from embedkit.catalog.methods import METHODS
from embedkit.core.groups import nearest_class
from embedkit.core.method import make_task
from embedkit.core.sampling import capped, draw_batches, stream
from embedkit.core.splits import make_partition
from embedkit.core.task import NotApplicable
from embedkit.selection.evaluation import run_method
from embedkit.solvers.scaling import usual_scaling
from tests.makers import shortcut_features

FURTHER = ["afr", "group-dro", "jtt", "xrm", "logit-adjust", "subg", "rwy"]
FEATURES = shortcut_features(1200)


def run(name, features=FEATURES, choose_by="auto", **settings):
    partition = make_partition(features.rows, 1)
    return run_method(METHODS[name].using(**settings), features, partition, 1, choose_by=choose_by)


def without_attributes(features, splits=(0, 1)):
    return replace(features, rows=features.rows.hide_attributes(np.isin(features.rows.splits, splits)))


def minority(features):
    return features.rows.attributes["cue"].codes != features.rows.labels.codes % 2


def widened(features):
    """With far more features than pool rows, which makes descent run in the rows' span."""
    mixing = np.random.default_rng(0).normal(size=(16, 700)).astype(np.float32)
    weight = np.random.default_rng(1).normal(size=(len(features.head.bias), 700)) / 100
    return replace(
        features, values=np.maximum(features.values @ mixing, 0), head=Head(weight, features.head.bias)
    )


SHAPES = pytest.mark.parametrize(
    "features",
    [FEATURES, widened(FEATURES), widened(shortcut_features(1200, classes=3))],
    ids=["narrow", "wide", "three classes"],
)


def last_candidate(name, features, **settings):
    """The head after all steps, with the pool's scaled features, classes and groups."""
    method = METHODS[name].using(**settings)
    task = make_task(method, features, make_partition(features.rows, 1), 1)
    object.__setattr__(task, "choose", lambda candidates, **_: candidates[-1])
    pool = task.partition.pool
    scaling, labels = (
        usual_scaling(features.values, pool),
        torch.tensor(features.rows.labels.codes[pool]).long(),
    )
    inputs = torch.tensor(scaling.with_ones(features.values[pool]))
    groups = 2 * labels + torch.tensor(features.rows.attributes["cue"].codes[pool])
    return method.fit(task).head.logits(features.values[pool]), scaling, inputs, labels, groups


@SHAPES
def test_afr_equals_its_definition_in_torch(features):
    logits, scaling, inputs, labels, _ = last_candidate("afr", features, gammas=4, penalties=0.1, steps=60)
    head = features.head.on_scaled(scaling.mean, scaling.scale)
    start = torch.tensor(np.column_stack([head.weight, head.bias]))
    weights = (
        torch.exp(-4 * (inputs @ start.T).softmax(1)[range(len(labels)), labels]) / labels.bincount()[labels]
    )
    point = start.clone().requires_grad_()
    optimizer = torch.optim.SGD([point], 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        losses = cross_entropy(inputs @ point.T, labels, reduction="none")
        (losses @ weights / weights.sum() + 0.1 * (point - start).square().sum()).backward()
        torch.nn.utils.clip_grad_norm_([point], 1)
        optimizer.step()
    np.testing.assert_allclose(logits, (inputs @ point.T).detach(), atol=2e-3)


@SHAPES
def test_group_dro_equals_its_definition_in_torch(features):
    logits, _, inputs, labels, groups = last_candidate("group-dro", features, etas=0.1, decays=0.01, steps=60)
    classes = len(features.rows.classes)
    point, shares = torch.zeros(classes, inputs.shape[1], requires_grad=True), torch.ones(2 * classes)
    optimizer = torch.optim.SGD([point], 0.01, weight_decay=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        losses = torch.stack(
            [cross_entropy(inputs[groups == g] @ point.T, labels[groups == g]) for g in range(2 * classes)]
        )
        shares = shares * torch.exp(0.1 * losses.detach())
        (losses @ shares / shares.sum()).backward()
        optimizer.step()
    np.testing.assert_allclose(logits, (inputs @ point.T).detach(), atol=2e-3)


def torch_sgd(inputs, labels, classes, batches, rate):
    """A fresh head after `torch.optim.SGD` on the batches."""
    weights = torch.zeros(classes, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.SGD([weights], rate, weight_decay=1e-4)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(inputs[batch] @ weights.T, labels[batch]).backward()
        optimizer.step()
    return weights.detach()


def pool_tensors(features):
    pool = make_partition(features.rows, 1).pool
    inputs = usual_scaling(features.values, pool).with_ones(features.values[pool])
    return pool, torch.tensor(inputs), torch.tensor(features.rows.labels.codes[pool]).long()


@SHAPES
def test_jtt_equals_its_definition_in_torch(features):
    (pool, inputs, labels), classes = pool_tensors(features), len(features.rows.classes)

    def fitted(copies, steps, *purpose):
        batches = stream(1, "batches", *purpose).choice(len(pool), (steps, 32), p=copies / copies.sum())
        return inputs @ torch_sgd(inputs, labels, classes, batches, 3e-3).T

    wrong = (fitted(np.ones(len(pool)), 10, 10).argmax(1) != labels).numpy()
    result = run("jtt", features, stops=10, repeats=7, steps=80)
    assert result.settings["mistakes"] == wrong.sum() > 0
    expected = fitted(np.where(wrong, 7, 1), 80, 10, 7)
    np.testing.assert_allclose(result.head.logits(features.values[pool]), expected, atol=2e-3)


@SHAPES
def test_xrm_equals_its_definition_in_torch(features):
    (pool, inputs, labels), classes = pool_tensors(features), len(features.rows.classes)
    rng = stream(1, "twins")
    owner, current = torch.tensor(rng.integers(2, size=len(pool))), labels.clone()
    twins = torch.zeros(2, classes, inputs.shape[1], requires_grad=True)
    optimizer, balance = torch.optim.SGD([twins], 0.01), len(pool) / classes / labels.bincount()[labels]
    for batch in draw_batches(len(pool), None, 40, 128, rng):
        logits, places = inputs[batch] @ twins.mT, range(len(batch))
        losses = cross_entropy(logits[owner[batch], places], current[batch], reduction="none")
        optimizer.zero_grad()
        (2 * balance[batch] * losses).mean().backward()
        optimizer.step()
        confidence, predicted = logits[1 - owner[batch], places].detach().softmax(1).max(1)
        flips = rng.random(len(batch)) < ((confidence - 1 / classes) * classes / (classes - 1)).numpy()
        current[batch[flips]] = predicted[flips]
    wrong = ((inputs @ twins.mT).argmax(2) != labels).any(0)
    result = run("xrm", features, twin_steps=40, steps=80, rates=0.003)
    assert set(result.inferred) == set(features.rows.ids[pool[wrong]]) and wrong.any()
    shares = 1 / np.bincount(2 * labels + wrong)[2 * labels + wrong]
    batches = stream(1, "batches").choice(len(pool), (80, 32), p=shares / shares.sum())
    expected = inputs @ torch_sgd(inputs, labels, classes, batches, 3e-3).T
    np.testing.assert_allclose(result.head.logits(features.values[pool]), expected, atol=2e-3)


def test_logit_adjustment_subtracts_the_log_prior():
    rare = np.flatnonzero((FEATURES.rows.splits == 0) & (FEATURES.rows.labels.codes == 1))[40:]
    features = replace(FEATURES, rows=FEATURES.rows.hide_labels(rare))
    common = np.sum((features.rows.splits == 0) & (features.rows.labels.codes == 0))
    head = run("logit-adjust", features, taus=1).head
    assert np.array_equal(head.weight, FEATURES.head.weight)
    assert head.bias[1] - head.bias[0] == pytest.approx(np.log(common / 40), rel=1e-5)


@pytest.mark.parametrize("name", ["afr", "group-dro", "jtt", "xrm", "subg"])
def test_repairs_a_probe_that_leans_on_a_shortcut(name):
    frozen = shortcut_features(2400, with_model=False)
    leaning = run("linear", frozen, rates=1e-4, decays=1e-4).test.worst_group_accuracy
    assert leaning < 0.3 and run(name, frozen).test.worst_group_accuracy > 0.7


@pytest.mark.parametrize("name", FURTHER)
def test_many_classes_missing_labels_and_any_scale(name):
    features = shortcut_features(900, classes=5, with_model=False)
    rows = features.rows.hide_labels(np.arange(0, 900, 7)).hide_attributes(np.arange(0, 900, 5))
    usual = run(name, replace(features, rows=rows)).test.mean_accuracy
    scaled = run(name, replace(features, rows=rows, values=features.values * 1e-4 + 0.01)).test.mean_accuracy
    assert usual > 0.4 and scaled == pytest.approx(usual, abs=0.03)


@pytest.mark.parametrize("name", ["group-dro", "subg"])
def test_methods_that_need_attributes_say_so(name):
    with pytest.raises(NotApplicable, match="--attribute"):
        run(name, without_attributes(FEATURES))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("afr", {"gammas": -1}),
        ("group-dro", {"etas": ()}),
        ("jtt", {"repeats": 0}),
        ("xrm", {"twin_steps": 0}),
    ],
)
def test_bad_settings_are_refused(name, settings):
    with pytest.raises(EmbedkitError, match=next(iter(settings))):
        METHODS[name].using(**settings)


def test_xrm_finds_the_minority_without_attribute_labels():
    features = shortcut_features(2400, with_model=False)
    result = run("xrm", features)
    found = np.isin(features.rows.ids, result.inferred)
    assert result.labels_used["attribute"] == 0 and result.settings["chosen_by"] == "inferred"
    assert not features.rows.splits[found].any()
    assert minority(features)[found].mean() > 0.7


def test_inferred_groups_choose_the_robust_head_where_the_worst_class_does_not():
    features = shortcut_features(3000)
    skewed = features.rows.splits == 0
    features = without_attributes(
        replace(features, rows=replace(features.rows, splits=np.where(skewed, 1, 2)))
    )
    leaning = np.zeros((2, 16))
    leaning[1, -1] = 1
    robust = np.eye(2, 16) + np.eye(2, 16, 2)  # noisy, so that it loses on the whole class
    candidates = [
        Fit(Head(w, np.zeros(2)), {"name": n}) for n, w in (("leaning", leaning), ("robust", robust))
    ]
    for way, winner in (("worst-class", "leaning"), ("inferred", "robust")):
        task = make_task(METHODS["erm"], features, make_partition(features.rows, 1), 1, choose_by=way)
        assert task.choose(candidates).settings == {"name": winner, "chosen_by": way}


@pytest.mark.parametrize("name", ["linear", "self", "afr", "jtt", "logit-adjust"])
def test_choosing_by_inferred_groups_reads_no_attribute(name):
    result = run(name, choose_by="inferred")
    assert result.labels_used["attribute"] == 0 and result.settings["chosen_by"] == "inferred"


def test_nearest_class_equals_leave_one_out_centroids():
    values, labels = FEATURES.values[400:440, 2:6], FEATURES.rows.labels.codes[400:440] * 3
    expected = cross_val_predict(NearestCentroid(), values, labels, cv=LeaveOneOut())
    assert np.array_equal(nearest_class(values, np.arange(40), labels), expected)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(5, 70))
def test_a_capped_sample_cuts_only_the_largest_strata(strata, most):
    strata = np.array(strata)
    kept = capped(strata, np.random.default_rng(0), most)
    before, after = np.bincount(strata, minlength=5), np.bincount(strata[kept], minlength=5)
    assert len(set(kept)) == min(most, len(strata))
    assert (after[after < before] >= after.max() - 1).all()


def test_the_page_on_your_own_method_runs(tmp_path, monkeypatch, run_cache):
    page = (Path(__file__).parents[2] / "docs" / "own-method.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("cache").mkdir()
    shutil.copy(run_cache, "cache/x.h5")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert {result.method for result in read_results("results/x").results} == {"dfr", "group-means", "erm"}
    result = run_method(names["method"], FEATURES, make_partition(FEATURES.rows, 1), 1)
    assert result.test.worst_group_accuracy > 0.8
