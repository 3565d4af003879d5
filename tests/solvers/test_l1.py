"""The L1 solver, with liblinear as the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from embedkit.solvers.l1 import fit_l1

DFR_CS = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def correlated(rows, width, classes=2, seed=0, signal=0.5):
    """Standardised ReLU features that share a few factors, as a backbone's do."""
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    factors = random.normal(size=(rows, 5)) + signal * random.normal(size=(classes, 5))[labels]
    values = np.maximum(factors @ random.normal(size=(5, width)) + random.normal(size=(rows, width)), 0)
    return ((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)).astype(np.float32), labels


def problems(head):
    """Each binary problem in a head: the positive class, and the weights followed by the intercept."""
    weights = np.column_stack([head.weight, head.bias]).astype(np.float64)
    return [(1, weights[1] - weights[0])] if len(weights) == 2 else list(enumerate(weights))


def objective(weights, features, positive, c):
    margins = np.where(positive, 1, -1) * (features @ weights[:-1] + weights[-1])
    return np.abs(weights).sum() + c * np.logaddexp(0, -margins).sum()


def liblinear(features, positive, c):
    model = LogisticRegression(solver="liblinear", l1_ratio=1, C=c, tol=1e-6, random_state=0)
    model.fit(features, positive)
    return np.append(model.coef_, model.intercept_)


def assert_as_good_as_liblinear(features, labels, classes, subsets, cs):
    for rows, heads in zip(subsets, fit_l1(features, labels, classes, subsets, cs), strict=True):
        for c, head in zip(cs, heads, strict=True):
            assert head.weight.shape == (classes, features.shape[1])
            for label, weights in problems(head):
                problem = features[rows], labels[rows] == label, c
                assert objective(weights, *problem) <= 1.001 * objective(liblinear(*problem), *problem)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("rows", "width"), [(400, 40), (120, 300)])
def test_every_subset_and_c_reaches_liblinears_objective(rows, width, classes):
    features, labels = correlated(rows, width, classes)
    random = np.random.default_rng(1)
    subsets = [random.choice(rows, size, replace=False) for size in (rows // 2, rows, rows // 4)]
    assert_as_good_as_liblinear(features, labels, classes, subsets, (0.1, 1.0, 0.01, 0.7, 0.03))


def test_a_large_dense_solution_reaches_it_too():
    features, labels = correlated(2400, 800)
    assert_as_good_as_liblinear(features, labels, 2, [np.arange(2400)], (0.03, 3.0))


def test_weights_are_liblinears_sparse_and_split_between_two_classes():
    features, labels = correlated(400, 40)
    labels[:150] = 1  # so that the penalised intercept matters
    [[head]] = fit_l1(features, labels, 2, [np.arange(400)], [0.1])
    [(_, weights)] = problems(head)
    expected = liblinear(features, labels, 0.1)
    np.testing.assert_allclose(weights, expected, atol=0.02)
    assert abs(np.count_nonzero(weights) - np.count_nonzero(expected)) <= 1
    np.testing.assert_array_equal(head.weight[0], -head.weight[1])


def test_a_fit_repeats_exactly_whatever_subsets_come_after_it():
    features, labels = correlated(200, 60)
    features.flags.writeable = labels.flags.writeable = False
    [alone] = fit_l1(features, labels, 2, [np.arange(50, 200)], DFR_CS)
    first, _ = fit_l1(features, labels, 2, [np.arange(50, 200), np.arange(150)], DFR_CS)
    for one, other in zip(alone, first, strict=True):
        np.testing.assert_array_equal(one.logits(features), other.logits(features))


def test_constant_and_duplicate_columns():
    features, labels = correlated(150, 10)
    features = np.column_stack([np.tile(features, 8), np.zeros(150), np.ones(150)]).astype(np.float32)
    assert_as_good_as_liblinear(features, labels, 2, [np.arange(150)], DFR_CS)


def test_an_outlying_row_does_not_stop_the_fit_early():
    for seed in range(40):
        features, labels = correlated(10, 90, seed=seed)
        features[0] *= 50
        assert_as_good_as_liblinear(features, labels, 2, [np.arange(10)], [0.07])


@pytest.mark.parametrize(("rows", "width"), [(4, 1), (4, 200), (200, 1), (200, 50)])
def test_separable_data(rows, width):
    features, _ = correlated(rows, width)
    labels = (features[:, 0] > 0).astype(int)
    assert_as_good_as_liblinear(features, labels, 2, [np.arange(rows)], (0.01, 1.0, 1000.0))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_class_absent_from_the_subset_is_never_predicted(classes):
    features, labels = correlated(300, 20, classes)
    rows = np.flatnonzero(labels != 0)
    [[head]] = fit_l1(features, labels, classes, [rows], [1.0])
    assert np.isfinite(head.logits(features)).all()
    assert (head.predict(features[rows]) != 0).all()


def test_one_class_and_no_signal_give_the_closed_form_intercept():
    [[head]] = fit_l1(np.zeros((101, 3), np.float32), np.ones(101, int), 2, [np.arange(101)], [1.0])
    [(_, weights)] = problems(head)
    np.testing.assert_allclose(weights, [0, 0, 0, np.log(100)], atol=0.05)  # 101 · σ(−b) = 1


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(4, 120),
    width=st.integers(1, 80),
    classes=st.integers(2, 4),
    seed=st.integers(0, 2**16),
    signal=st.floats(0, 3),
    cs=st.lists(st.floats(0.001, 30), min_size=1, max_size=3),
)
def test_any_small_problem_reaches_liblinears_objective(rows, width, classes, seed, signal, cs):
    features, labels = correlated(rows, width, classes, seed, signal)
    assert_as_good_as_liblinear(features, labels, classes, [np.arange(rows)], cs)
