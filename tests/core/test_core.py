from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, recall_score

from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.intervals import wilson_interval
from embedkit.core.metrics import score
from embedkit.core.rows import Categorical
from embedkit.core.sampling import balanced_subset, balanced_weights, draw_batches
from embedkit.core.splits import SCHEMES, make_partition
from tests.makers import shortcut_features

strata_lists = st.lists(st.integers(0, 5), min_size=1, max_size=80).map(np.array)


@given(strata_lists, st.integers(0, 99))
def test_a_balanced_subset_is_balanced(strata, seed):
    subset = balanced_subset(strata, np.random.default_rng(seed))
    smallest = np.unique(strata, return_counts=True)[1].min()
    assert len(set(subset)) == len(subset)
    assert [np.sum(strata[subset] == value) for value in set(strata)] == [smallest] * len(set(strata))


@given(strata_lists)
def test_balanced_weights_give_each_stratum_the_same_total(strata):
    weights = balanced_weights(strata)
    assert [weights[strata == value].sum() for value in set(strata)] == pytest.approx(
        [1 / len(set(strata))] * len(set(strata))
    )


def test_batches_follow_the_weights_or_else_visit_every_row_each_epoch():
    rng, strata = np.random.default_rng(0), np.array([0] * 95 + [1] * 5)
    assert strata[draw_batches(100, balanced_weights(strata), 200, 32, rng)].mean() == pytest.approx(
        0.5, abs=0.03
    )
    assert np.bincount(draw_batches(100, None, 15, 20, rng).ravel()).tolist() == [3] * 100


@given(st.integers(1, 300).flatmap(lambda count: st.tuples(st.integers(0, count), st.just(count))))
def test_intervals_equal_scipys(case):
    assert wilson_interval(*case) == pytest.approx(
        tuple(binomtest(*case).proportion_ci(method="wilson")), abs=1e-6
    )


def test_worst_and_mean_accuracy_are_what_their_names_say():
    rng = np.random.default_rng(0)
    truth, guess = rng.choice(3, 200, p=[0.7, 0.2, 0.1]), rng.integers(3, size=200)
    scores = score(truth == guess, by_class(truth, ("a", "b", "c")))
    recalls = recall_score(truth, guess, average=None)
    assert scores.worst_group_accuracy == pytest.approx(recalls.min())
    assert scores.mean_accuracy == pytest.approx(accuracy_score(truth, guess))


def test_an_empty_group_is_named_and_not_scored():
    scores = score(np.array([True, True]), by_class(np.array([0, 2]), ("a", "b", "c")))
    assert (scores.worst_group_accuracy, scores.missing_groups, scores.train_weighted_accuracy) == (
        1,
        ("b",),
        None,
    )


def test_several_attributes_make_overlapping_groups():
    rows = shortcut_features(60).rows
    rows = replace(rows, attributes={**rows.attributes, "age": Categorical.of(["old"] * 10 + [""] * 50)})
    counts = dict(zip(groups_of(rows).names, groups_of(rows).counts(), strict=True))
    assert counts["c1, age=old"] == rows.labels.codes[:10].sum()
    assert counts["c1, cue=yes"] == (rows.labels.codes & rows.attributes["cue"].codes).sum()
    assert sum(counts.values()) == 70


def test_a_row_in_two_groups_is_balanced_in_the_rarer():
    groups = Groups(("a", "b"), np.zeros(2, int), np.array([[0, 0, 0, -1], [1, -1, -1, -1]]))
    assert groups.cells().tolist() == [1, 0, 0, -1]


@pytest.mark.parametrize(
    ("scheme", "sizes"),
    list(zip(SCHEMES, [(200, 100, 100), (300, 0, 100), (190, 10, 100), (285, 15, 100)], strict=True)),
)
def test_partitions_are_disjoint_and_of_the_papers_sizes(scheme, sizes):
    rows = shortcut_features().rows
    parts = make_partition(rows, 1, scheme)
    assert (len(parts.erm), len(parts.pool), len(parts.tune)) == sizes
    assert len({*parts.erm, *parts.pool, *parts.tune, *parts.test}) == sum(sizes) + 200
    assert np.array_equal(parts.tune, make_partition(rows, 1).tune)
    assert not np.array_equal(parts.tune, make_partition(rows, 2).tune)


def test_val_rows_without_a_class_all_join_the_pool():
    rows = shortcut_features().rows.hide_labels(np.arange(200, 360))
    parts = make_partition(rows, 1)
    assert set(range(200, 360)) <= set(parts.pool)
    assert len(parts.tune) == 20
