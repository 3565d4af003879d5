"""`auto` and its parts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch.nn.functional import cross_entropy

from embedkit import Head
from embedkit.catalog.methods import METHODS
from embedkit.core.features import Features
from embedkit.core.groups import crossed
from embedkit.core.rows import Categorical
from embedkit.core.task import NotApplicable
from embedkit.methods import auto
from embedkit.methods.auto import stacking
from embedkit.solvers.ridge import Components
from tests.makers import shortcut_features
from tests.methods.test_baselines import minority, run, without_attributes


def skewed(size=1500, classes=2, width=32):
    """Train and val in which one row in twenty is of a minority, and a balanced test split."""
    features = shortcut_features(3 * size, width, classes, with_model=False)
    kept = np.r_[:size, 2 * size : 3 * size]
    splits = np.repeat(np.int8([0, 1, 2]), [size - size // 3, size // 3, size])
    return Features(features.values[kept], replace(features.rows.take(kept), splits=splits))


def worst(features, name="auto"):
    return run(name, features).test.worst_group_accuracy


@pytest.mark.parametrize("shape", [(30, 8), (12, 40)])
def test_ridge_predictions_equal_refitting_without_each_row(shape):
    rng = np.random.default_rng(0)
    values, targets = (rng.normal(size=shape) * 7 + 3).astype(np.float32), rng.normal(size=(shape[0], 2))
    components = Components.of(values.copy(), rank=16)
    scaled = (values - components.mean) / components.scale
    weight, held_out = components.ridge(0.5).fit(targets)
    expected = cross_val_predict(Ridge(0.5), scaled, targets, cv=LeaveOneOut())
    np.testing.assert_allclose(held_out + targets.mean(axis=0), expected, atol=1e-4)
    head = components.on_raw(Head(weight.T, targets.mean(axis=0)))
    np.testing.assert_allclose(
        head.logits(values), Ridge(0.5).fit(scaled, targets).predict(scaled), atol=1e-4
    )


def test_a_cut_rank_keeps_nearly_what_the_best_axes_would():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(400, 100)) / np.arange(1, 101) @ rng.normal(size=(100, 100))).astype(
        np.float32
    )
    energies = Components.of(values, rank=20).energies
    assert len(energies) == 20
    assert energies.sum() > 0.98 * (np.linalg.svd(values, compute_uv=False)[:20] ** 2).sum()


def test_the_stacking_reaches_the_minimum_that_torch_finds():
    rng = np.random.default_rng(0)
    labels, values = rng.integers(3, size=200), rng.integers(2, size=(2, 200))
    inputs = rng.normal(size=(200, 5)) + np.eye(3, 5)[labels] * (1 + values[:1].T)
    groups = crossed(labels, values, 3)
    members = torch.tensor((groups.members[:, None] == np.arange(12)[:, None]).any(axis=0)).double()
    shares = members.sum(1) / (members.sum(1) + stacking.HALF_TRUST)
    scaled = torch.tensor((inputs - inputs.mean(0)) / (inputs - inputs.mean(0)).std())
    factor, free, bias = parts = [
        torch.zeros(s, dtype=torch.double, requires_grad=True) for s in (1, (3, 5), 3)
    ]
    optimizer = torch.optim.LBFGS(parts, max_iter=300, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        logits = factor * scaled[:, :3] + scaled @ free.T + bias
        losses = members @ cross_entropy(logits, torch.tensor(labels), reduction="none") / members.sum(1)
        value = torch.logsumexp(10 * losses + (shares / shares.sum()).log(), 0) / 10
        value = value + stacking.PENALTY / 2 * (factor.square().sum() + free.square().sum())
        value.backward()
        return value.detach()

    optimizer.step(objective)
    found = stacking.fit_stacking(inputs, labels, 3, groups, sharpness=10)
    assert found.loss == pytest.approx(float(objective()), abs=1e-3)
    expected = (factor * scaled[:, :3] + scaled @ free.T + bias).softmax(1).detach()
    np.testing.assert_allclose(torch.tensor(found.head.logits(inputs)).softmax(1), expected, atol=0.02)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("unlabelled", "groups"), [(0, "given"), (1000, "completed"), (1470, "completed"), (1500, "inferred")]
)
def test_repairs_with_all_some_or_no_attribute_labels(classes, unlabelled, groups):
    features = skewed(classes=classes)
    features = replace(features, rows=features.rows.hide_attributes(np.arange(unlabelled)))
    result = run("auto", features)
    assert result.settings["groups"] == groups and (result.inferred is None) == (groups != "inferred")
    assert result.test.worst_group_accuracy > max(0.78, worst(features, "class-balanced") + 0.1)


def test_names_the_minority_and_no_test_row():
    features = skewed()
    result = run("auto", without_attributes(features))
    assert set(result.inferred) == set(features.rows.ids[minority(features) & (features.rows.splits < 2)])
    assert result.labels_used["attribute"] == 0


def test_the_clearest_minority_row_comes_first():
    features = skewed()
    row = np.flatnonzero(minority(features))[5]
    features.values[row, -1] *= 2.5
    assert run("auto", without_attributes(features)).inferred[0] == features.rows.ids[row]


@pytest.mark.parametrize("classes", [2, 5])
def test_invents_no_shortcut_and_keeps_mean_accuracy(classes):
    features = skewed(classes=classes)
    features = without_attributes(replace(features, values=features.values[:, :-1]))
    result = run("auto", features)
    assert result.inferred == () and "No clear shortcut" in result.notes[0]
    assert result.test.mean_accuracy > run("linear", features).test.mean_accuracy - 0.01


def test_labels_that_show_no_minority_are_set_aside():
    features = skewed()
    result = run(
        "auto",
        replace(features, rows=features.rows.hide_attributes(np.flatnonzero(minority(features)[:1500]))),
    )
    assert result.settings["groups"] == "inferred" and "show no minority" in result.notes[0]


def test_rows_that_trained_the_backbone_do_not_fit_the_stacking(monkeypatch):
    features, fitted = shortcut_features(1500, 32), []
    trained, labels = features.rows.splits == 0, features.rows.labels.codes
    features.values[trained, 5] += 6 * labels[trained] - 3  # learnt by heart

    def spy(inputs, classes, *rest):
        fitted.append(classes)
        return stacking.fit_stacking(inputs, classes, *rest)

    monkeypatch.setattr(auto, "fit_stacking", spy)
    assert worst(features) > 0.88
    assert np.array_equal(fitted[-1], labels[500:1000])
    worst(replace(features, head=None))
    assert np.array_equal(fitted[-1], labels[:1000])


def test_guards_the_groups_of_every_attribute():
    features, rng = skewed(), np.random.default_rng(1)
    second = features.rows.labels.codes ^ (rng.random(3000) < np.where(features.rows.splits < 2, 0.05, 0.5))
    features.values[:, -2] += 8 * second
    both = {**features.rows.attributes, "second": Categorical(("a", "b"), second)}
    features = replace(features, rows=replace(features.rows, attributes=both))
    one = {**both, "second": both["second"].hide(np.arange(1500))}
    with_one = worst(replace(features, rows=replace(features.rows, attributes=one)))
    assert worst(without_attributes(features, [0])) > max(0.8, with_one + 0.05)


@pytest.mark.parametrize("scale", [1e-20, 1e20, np.logspace(-3, 3, 32)], ids=["tiny", "huge", "uneven"])
def test_features_of_any_scale(scale):
    features = without_attributes(skewed(), [0])
    assert worst(replace(features, values=((features.values + 50) * scale).astype(np.float32))) > 0.8


def test_many_classes_and_many_values():
    features = shortcut_features(3000, 48, classes=40, with_model=False)
    many = Categorical(tuple(map(str, range(50))), np.arange(3000) % 50)
    for attributes in ({}, {"user": many}):
        rows = replace(features.rows, attributes=attributes).hide_attributes(np.arange(1000))
        assert run("auto", replace(features, rows=rows)).test.mean_accuracy > 0.45


def test_reads_a_bounded_sample_that_keeps_the_minority(monkeypatch):
    features, read = skewed(), set()

    class Watched:
        shape = features.values.shape

        def __getitem__(self, rows):
            read.update(rows[rows < 1500])
            return features.values[rows]

    monkeypatch.setattr("embedkit.discovery.sample.MOST_ROWS", 200)
    run("auto", replace(features, values=Watched()))
    assert len(read) == 400 and read >= set(np.flatnonzero(minority(features)[:1500]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.integers(6, 40), st.integers(2, 4), st.integers(0, 99), st.floats(0, 1), st.booleans(), st.booleans()
)
def test_tiny_or_degenerate_data_gives_a_head_or_a_reason(size, classes, seed, hidden, with_model, constant):
    features = shortcut_features(size, 5, classes, seed, with_model)
    rows = features.rows.hide_attributes(np.random.default_rng(seed).random(size) < hidden)
    features = replace(features, rows=rows, values=features.values * (not constant))
    if len(set(rows.labels.codes[rows.splits < 2])) < classes:
        with pytest.raises(NotApplicable, match="no labelled row of class"):
            run("auto", features)
    else:
        head = run("auto", features).head
        assert np.isfinite(head.weight).all() and np.isfinite(head.bias).all()


def test_there_is_nothing_to_tune():
    assert METHODS["auto"].settings == {}
