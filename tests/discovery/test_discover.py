import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import embedkit
from embedkit import EmbedkitError
from embedkit.core.rows import Categorical
from embedkit.solvers.ridge import Components
from tests import makers
from tests.discovery.worlds import TRAIN, VAL, numbers, planted, unlabelled
from tests.loop import cache_of


def cached(tmp_path, features, name="a.h5"):
    return cache_of(tmp_path / name, unlabelled(features, on_test=False))


def imported(tmp_path, features, **columns):
    rows = features.rows
    columns = {"id": rows.ids, "label": rows.labels.values(), "split": rows.splits, **columns}
    data = makers.write_csv(tmp_path / "data.csv", columns, zip(*columns.values(), strict=True))
    return embedkit.import_features(features.values, data, tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("kind", "classes", "scale", "count"),
    [("plain", 2, 1, 2), ("one-sided", 2, 1, 1), ("subclass", 2, 1, 1), ("two", 2, 1, 4), ("plain", 6, 2, 6)],
)
def test_finds_each_kind_of_minority(tmp_path, kind, classes, scale, count):
    features, minority = planted(kind, classes=classes, scale=scale)
    slices = embedkit.discover(cached(tmp_path, features)).slices
    assert len(slices) == count and [own.accuracy for own in slices] == sorted(own.accuracy for own in slices)
    for own in slices:
        rows = numbers(own.ids)
        assert minority[rows[:25]].mean() >= 0.9 and (features.rows.splits[rows] < 2).all()
        assert set(features.rows.labels.take(rows).values()) == {own.label}
        assert own.interval[0] <= own.accuracy <= own.interval[1] and own.accuracy < own.rest_accuracy


def test_a_slices_accuracy_is_that_of_scikit_learns_head_on_its_val_rows(tmp_path):
    features, minority = planted("one-sided", scale=2)
    (found,) = embedkit.discover(cached(tmp_path, features)).slices
    labels, splits = features.rows.labels.codes, features.rows.splits
    model = LogisticRegression(tol=1e-8, max_iter=999).fit(features.values[splits == 0], labels[splits == 0])
    own = minority & (splits == 1)
    assert abs(found.measured - own.sum()) <= 2
    assert found.accuracy == pytest.approx(model.score(features.values[own], labels[own]), abs=0.06)


@pytest.mark.parametrize(("classes", "wrong_labels"), [(2, 0), (2, 0.1), (4, 0.1)])
@pytest.mark.parametrize("seed", range(3))
def test_hard_rows_and_wrong_labels_are_no_shortcut(tmp_path, classes, wrong_labels, seed):
    cache = cached(tmp_path, planted("none", seed, classes, wrong_labels)[0])
    assert not embedkit.discover(cache).slices
    results = embedkit.probe(cache, ["auto", "class-balanced"], seeds=[1])
    assert results.of("auto")[0].settings["groups"] == "classes"
    assert results.recommendation.method == "logistic" and not results.recommendation.inferred


def test_test_rows_have_no_part_in_it(tmp_path):
    features = planted("plain")[0]
    rows, test = features.rows, features.rows.splits == 2
    changed = replace(
        features,
        values=np.where(test[:, None], -features.values, features.values),
        rows=replace(
            rows, labels=Categorical(rows.classes, np.where(test, 1 - rows.labels.codes, rows.labels.codes))
        ),
    )
    assert embedkit.discover(cached(tmp_path, features)) == embedkit.discover(
        cached(tmp_path, changed, "b.h5")
    )


def test_the_command_says_when_there_is_nothing_and_prints_json(cli, tmp_path):
    assert "No slice was found" in cli("discover", cached(tmp_path, planted("none")[0]).path)[1]
    status, printed, _ = cli("discover", cached(tmp_path, planted("plain")[0], "b.h5").path, "--json")
    assert status == 0
    assert {"class", "words", "ids", "accuracy", "interval"} <= set(json.loads(printed)["slices"][0])


def test_unused_columns_explain_slices_and_idle_ones_do_not(tmp_path):
    features, _ = planted("plain")
    cue, rng = features.rows.attributes["cue"].codes, np.random.default_rng(0)
    site = np.where(cue, rng.choice(["North", "north "], len(cue)), "south")
    cache = imported(
        tmp_path, features, site=site, camera=rng.integers(5, size=len(cue)), age=rng.random(len(cue))
    )
    found = {own.label: [name.lower() for name in own.columns] for own in embedkit.discover(cache).slices}
    assert found == {"c0": ["site=north"], "c1": ["site=south"]}


def test_a_range_of_numbers_is_found_where_the_features_show_no_group(tmp_path):
    features, _ = planted("none")
    age = np.random.default_rng(1).integers(0, 100, len(features.rows))
    features.values[age >= 80, :2] = 0
    slices = embedkit.discover(imported(tmp_path, features, age=age)).slices
    assert len(slices) == 2 and all(age[numbers(own.ids)].min() >= 78 for own in slices)
    assert all(own.definition.startswith("age=") and own.definition.endswith(" to 99") for own in slices)


def test_the_words_of_texts_name_a_slice(tmp_path):
    features, _ = planted("plain")
    rng, cue = np.random.default_rng(0), features.rows.attributes["cue"].codes
    texts = [
        f"{' '.join(rng.choice(list('abcdefgh'), 4))} {'Never' * has} {row}" for row, has in enumerate(cue)
    ]
    slices = {own.label: own for own in embedkit.discover(imported(tmp_path, features, text=texts)).slices}
    assert slices["c0"].definition == 'text contains "never"' and slices["c0"].words[0] == "never"
    assert slices["c1"].definition == 'text lacks "never"' and slices["c1"].lacking


def test_probe_takes_the_groups_but_never_counts_them_as_labels(cli, tmp_path):
    cache = cache_of(tmp_path / "a.h5", unlabelled(planted("plain")[0]))
    assert cli("discover", cache.path, "-o", "groups.csv")[0] == 0
    assert cli("discover", cache.path, "-o", "groups.csv")[0] == 0
    results = embedkit.probe(cache, ["dfr", "auto"], labels="groups.csv", seeds=[1])
    assert results.recommendation.inferred and results.of("auto")[0].settings["groups"] == "inferred"
    for method in ("dfr", "auto"):
        (run,) = results.of(method)
        assert run.labels_used["attribute"] == 0 and not run.test.missing_groups
        assert run.test.worst_group_accuracy > results.of("logistic")[0].test.worst_group_accuracy + 0.15
    with open("groups.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        assert len(list(csv.DictReader(file))) == TRAIN + VAL


def test_another_table_is_not_replaced(cli, tmp_path):
    mine = makers.write_csv(
        tmp_path / "mine.csv", ["key", "id", "slice", "my notes"], [["", "r1", 1, "look"]]
    )
    before = mine.read_bytes()
    status, _, errors = cli("discover", cached(tmp_path, planted("plain")[0]).path, "-o", mine)
    assert status == 1 and "Choose another -o" in errors and mine.read_bytes() == before


@given(st.integers(12, 120), st.integers(2, 5), st.integers(0, 99), st.booleans())
@settings(max_examples=20)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_small_or_degenerate_data_gives_findings_or_a_reason(tmp_path_factory, size, classes, seed, constant):
    features = makers.shortcut_features(3 * size, classes=classes, seed=seed, with_model=bool(seed % 2))
    features = replace(features, values=features.values * (not constant))
    try:
        findings = embedkit.discover(cached(tmp_path_factory.mktemp("small"), features))
    except EmbedkitError as error:
        assert "labelled val rows" in str(error)
    else:
        assert all(own.measured and own.ids for own in findings.slices) and not (constant and findings.slices)


def test_components_of_some_rows_map_raw_features_to_their_scores():
    values = np.random.default_rng(0).normal(3, 2, (60, 9)).astype(np.float32)
    values[:, 4] = 1
    part = Components.of(values.copy()).take(np.arange(20))
    np.testing.assert_allclose(
        part.on_raw(embedkit.Head(np.eye(9), np.zeros(9))).logits(values[:20]), part.scores, atol=1e-4
    )
    np.testing.assert_allclose(part.scores.T @ part.scores, np.diag(part.energies), atol=1e-4)
