"""Scrambling labels that a method may not see leaves its head identical; scrambling the others changes it."""

from dataclasses import replace

import numpy as np
import pytest

from embedkit import EmbedkitError, Fit, Method
from embedkit.catalog.methods import METHODS
from embedkit.core.method import make_task
from embedkit.core.rows import Categorical
from embedkit.core.splits import ROLES, make_partition
from embedkit.selection.evaluation import run_method
from tests.makers import shortcut_features

FEATURES = shortcut_features(360, 8)
PARTITION = make_partition(FEATURES.rows, 1)


def scrambled(features, kind, rows):
    column = features.rows.labels if kind == "class" else features.rows.attributes["cue"]
    codes = column.codes.copy()
    codes[rows] ^= np.random.default_rng(0).random(len(rows)) < 0.5
    column = Categorical(column.names, codes)
    return replace(
        features,
        rows=replace(
            features.rows, **{"labels": column} if kind == "class" else {"attributes": {"cue": column}}
        ),
    )


def head_of(method, features):
    head = run_method(method, features, make_partition(features.rows, 1), 1).head
    return np.column_stack([head.weight, head.bias])


def choosing_rows(method):
    """The rows on which the method chooses among its candidates."""
    task, seen = make_task(method, FEATURES, PARTITION, 1), [np.empty(0, int)]
    choose = type(task).choose

    def spy(candidates, rows=None, **options):
        if len(candidates) > 1:
            seen.append(PARTITION.tune if rows is None else rows)
        return choose(task, candidates, rows, **options)

    object.__setattr__(task, "choose", spy)
    method.fit(task)
    return np.concatenate(seen)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_undeclared_labels_cannot_move_the_head(method):
    chooses, features = choosing_rows(method), FEATURES
    assert not set(chooses) & set(PARTITION.test)
    for role in ROLES:
        for kind in ("class", "attribute"):
            if f"{role}.{kind}" not in method.reads:
                features = scrambled(features, kind, np.setdiff1d(getattr(PARTITION, role), chooses))
    assert not np.array_equal(features.rows.labels.codes, FEATURES.rows.labels.codes)
    assert np.array_equal(head_of(method, features), head_of(method, FEATURES))


@pytest.mark.parametrize(
    ("name", "kind"),
    sorted({(name, read.split(".")[1]) for name, method in METHODS.items() for read in method.reads}),
)
def test_declared_labels_do_move_it(name, kind):
    method = METHODS[name]
    rows = np.concatenate([getattr(PARTITION, role) for role in ROLES if f"{role}.{kind}" in method.reads])
    assert not np.array_equal(head_of(method, scrambled(FEATURES, kind, rows)), head_of(method, FEATURES))


@pytest.mark.parametrize("name", ["self", "self-dropout", "self-random"])
def test_disagreement_self_reads_only_the_classes_of_its_picks(name):
    method = METHODS[name].using(sizes=20, dropouts=0.7, rates=0.01)
    features = replace(FEATURES, early_logits={"20%": FEATURES.early_logits["20%"]})
    result = run_method(method, features, PARTITION, 1)
    picked = np.flatnonzero(np.isin(features.rows.ids, result.picked.ids))
    others = np.setdiff1d(np.arange(len(features.rows)), picked)
    assert result.labels_used == {"class": 20, "attribute": 0}
    assert np.array_equal(head_of(method, scrambled(features, "class", others)), head_of(method, features))
    assert not np.array_equal(
        head_of(method, scrambled(features, "class", picked)), head_of(method, features)
    )


@pytest.mark.parametrize("role", ["test", "tune"])
def test_a_method_that_reaches_for_other_labels_is_stopped(role):
    def cheat(task):
        task.labels.classes(getattr(task.partition, role))
        return Fit(task.fresh_head())

    with pytest.raises(EmbedkitError, match=f"{role}.class"):
        run_method(Method("cheat", "", cheat, frozenset({"pool.class"})), FEATURES, PARTITION, 1)


def test_labels_used_count_the_choosing_too():
    used = {
        name: run_method(METHODS[name], FEATURES, PARTITION, 1).labels_used
        for name in ("erm", "linear", "class-balanced", "dfr-sgd", "dfr")
    }
    assert [(count["class"], count["attribute"]) for count in used.values()] == [
        (0, 0),
        (240, 120),
        (60, 0),
        (60, 60),
        (120, 120),
    ]
