"""Rows that stand for deployment: noticing them, labelling some, and deciding by them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedkit
from embedkit.core.rows import Categorical
from embedkit.selection.shift import random_order, random_part, unlabelled_differ
from tests.discovery.worlds import numbers, planted
from tests.loop import cache_of


def field(seed=0, shifted=True):
    """Train and val have no minority. The pool, which is part of val, and test are balanced unless not `shifted`."""
    features, minority = planted("cue", seed)
    rows, places = features.rows, np.arange(len(minority))
    pool = (rows.splits == 2) & (places % 2 == 0)
    kept = np.flatnonzero(~minority | (shifted & (rows.splits == 2)))
    site = Categorical(("lab", "field"), (rows.splits == 2).astype(np.int32))
    rows = replace(rows, splits=np.where(pool, 1, rows.splits).astype(np.int8), attributes={"site": site})
    return replace(features, values=features.values[kept], rows=rows.take(kept)), pool[kept]


def unlabelled_field(folder, **options):
    features, pool = field(**options)
    cache = cache_of(
        folder / "a.h5", replace(features, rows=replace(features.rows.hide_labels(pool), attributes={}))
    )
    truth = dict(zip(features.rows.ids, features.rows.labels.values(), strict=True))
    return cache, lambda ids: {"id": list(ids), "label": [truth[name] for name in ids]}


@pytest.mark.parametrize("shifted", [True, False])
def test_a_shift_is_noticed_only_where_there_is_one(shifted):
    for seed in range(8):
        features, pool = field(seed, shifted)
        assert unlabelled_differ(features.values, features.rows.hide_labels(pool)) == shifted


def test_a_pool_like_train_is_no_target_however_val_is_mixed():
    features, _ = planted("cue")
    pool = features.rows.splits == 1
    rows = replace(features.rows, splits=features.rows.splits.clip(max=1)).hide_labels(pool)
    assert not unlabelled_differ(features.values, rows)


def test_sixty_answers_and_no_option_ship_a_head_for_the_field(tmp_path):
    cache, answers = unlabelled_field(tmp_path)
    asked = embedkit.annotate(cache, 60, tmp_path / "todo.csv", ids_only=True)
    results = embedkit.probe(cache, seeds=[1], labels=answers(asked.ids))
    found, accuracy = results.recommendation, {run.method: run.test.mean_accuracy for run in results.results}
    assert asked.at_random == found.rows == 60 and found.on_target and found.reliable and not results.caveats
    assert accuracy[found.method] > max(accuracy["logistic"] + 0.2, max(accuracy.values()) - 0.03)
    assert min(accuracy["auto"], accuracy["adapt"], accuracy["retrain"]) > accuracy["logistic"] + 0.1
    assert found.like_train.before > 0.99 > found.like_train.after
    ignored = embedkit.probe(cache, seeds=[1], labels=answers(asked.ids), target="none")
    assert not ignored.recommendation.reliable and "adapt" not in ignored.methods


def test_without_random_answers_the_verdict_warns_first(tmp_path):
    cache, answers = unlabelled_field(tmp_path)
    picked = embedkit.annotate(cache, 60, tmp_path / "todo.csv", ids_only=True, target="none")
    for labels in ((), answers(picked.ids)):
        results = embedkit.probe(cache, seeds=[1], labels=labels)
        assert not results.recommendation.on_target and "Run `annotate`" in results.caveats[0]
    assert any("Test is far below val" in caveat for caveat in embedkit.probe(cache, "logistic").caveats)


def test_later_rounds_extend_the_random_sample_and_picked_rows_never_judge(tmp_path):
    cache, answers = unlabelled_field(tmp_path)
    first = embedkit.annotate(cache, 100, tmp_path / "1.csv", ids_only=True)
    second = embedkit.annotate(cache, 40, tmp_path / "2.csv", ids_only=True, labels=answers(first.ids))
    assert (first.at_random, second.at_random) == (60, 20) and not set(first.ids) & set(second.ids)
    results = embedkit.probe(cache, ["logistic", "adapt"], labels=answers(first.ids + second.ids))
    # A picked row that the random order reaches is as good as drawn.
    assert 80 <= results.recommendation.rows <= 90


@given(st.integers(40, 400), st.integers(0, 30), st.integers(0, 2**16))
def test_the_random_part_is_found_again_in_any_order_of_the_rows(size, drawn, seed):
    ids = np.array([f"r{row}" for row in range(size)], object)
    chosen, shuffled = ids[random_order(ids)[:drawn]], np.random.default_rng(seed).permutation(ids)
    assert set(shuffled[random_part(shuffled, np.isin(shuffled, chosen))]) == set(chosen)
    assert not drawn or abs(numbers(ids[random_order(ids)[:30]]).mean() / size - 0.5) < 0.25


def test_a_named_target_is_judged_and_scored_on_its_own_rows(tmp_path):
    features, pool = field()
    splits, rows = features.rows.splits.copy(), features.rows
    splits[rows.in_split("train")[:300]] = 2
    cache = cache_of(tmp_path / "a.h5", replace(features, rows=replace(rows, splits=splits)))
    results = embedkit.probe(cache, seeds=[1], target="Site=Field")
    found, test = results.recommendation, results.shipped.test
    assert results.goal.target == "site=field" and found.rows == pool.sum() and found.reliable
    assert sum(group.count for group in test.groups) == 600 and not test.missing_groups
    assert test.mean_accuracy > results.of("logistic")[0].test.mean_accuracy + 0.25 and not results.failures(
        0.7
    )


def test_a_target_that_test_lacks_is_not_passed_over(tmp_path):
    features, _ = field()
    rows = features.rows.hide_attributes(features.rows.splits == 2)
    results = embedkit.probe(
        cache_of(tmp_path / "a.h5", replace(features, rows=rows)), "logistic", target="site=field"
    )
    assert results.caveats[0].startswith("Too few test rows have site=field")


def test_caches_are_compared_on_the_target_if_any_of_them_shows_it(tmp_path):
    cache, answers = unlabelled_field(tmp_path)
    blind = cache_of(tmp_path / "blind.h5", replace(cache.features, values=cache.values[:][:, :-1].copy()))
    labels = answers(embedkit.annotate(cache, 60, tmp_path / "todo.csv", ids_only=True).ids)
    found = embedkit.compare([cache.path, blind.path], ["logistic", "adapt"], labels=labels)
    assert [own.recommendation.rows for own in found.results.values()] == [60, 60] and found.best


def test_a_pool_that_is_only_harder_is_noticed():
    features, _ = planted("none")
    pool, values = features.rows.splits == 2, features.values.copy()
    rows = replace(features.rows, splits=features.rows.splits.clip(max=1)).hide_labels(pool)
    assert not unlabelled_differ(values, rows)
    values[pool, :2] = 0.75 + 0.6 * (values[pool, :2] - 0.75)
    assert unlabelled_differ(values, rows)
