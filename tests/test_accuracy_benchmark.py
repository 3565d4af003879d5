"""The accuracy benchmark's tasks and arithmetic."""

from itertools import product

import numpy as np
import pytest

from benchmarks.accuracy.cut import cut_rows
from benchmarks.accuracy.measure import FEW, with_labels
from benchmarks.accuracy.sources import Folders
from benchmarks.accuracy.table import summary
from benchmarks.accuracy.tasks import DIGITS_18, PACS_18, SHOES_18, TASKS, Cut
from embedkit.core.groups import groups_of
from tests.makers import shortcut_features


def test_a_third_is_set_aside_and_covers_every_claim():
    aside = [task for task in TASKS if task.aside]
    assert 3 * len(aside) >= len(TASKS) >= 12
    assert {task.skewed for task in aside} == {task.has_cue for task in aside} == {True, False}
    assert {task.source.epochs > 0 for task in aside} == {True, False}


def test_a_cut_has_its_sizes_and_draws_no_original_twice():
    records = [
        {"path": f"images/{value}/{label}/{n}.png", "origin": f"{label}{n}"}
        for value, label, n in product("xy", "abcd", range(60))
    ]
    drawn, rows = cut_rows(records, Cut(("a+b", "c"), ("x", "y"), (20, 2), (10, 3), 5), 1, keep_train=False)
    counts = [
        groups_of(rows).take(rows.in_split(name)).counts().tolist() for name in ("train", "val", "test")
    ]
    assert counts == [[20, 2, 2, 20], [10, 3, 3, 10], [5, 5, 5, 5]]
    assert len({records[row]["origin"] for row in drawn}) == len(drawn)


@pytest.mark.parametrize(
    ("labels", "train", "val"), [("all", 200, 200), ("val", 0, 200), ("few", 0, FEW), ("none", 0, 0)]
)
def test_a_column_gets_only_its_attribute_labels(labels, train, val):
    rows = with_labels(shortcut_features(600), labels, 1).rows
    assert np.bincount(rows.splits, rows.has_attribute).tolist() == [train, val, 200]


def test_says_what_a_task_lacks(tmp_path):
    folders = Folders(None, tmp_path, tmp_path)
    assert "--data" in folders.lacks(PACS_18) and "--fashion" in folders.lacks(SHOES_18)
    assert folders.lacks(DIGITS_18) is None


def test_the_summary_compares_with_the_better_peer():
    task = next(task for task in TASKS if task.skewed)
    worst = {
        "auto": 0.7,
        "auto (none)": 0.5,
        "dfr": 0.6,
        "dfr-sgd": 0.75,
        "class-balanced": 0.2,
        "shipped (none)": 0.4,
    }
    text = summary({task.name: {name: [(value, 1.0)] for name, value in worst.items()}}, [task])
    assert "-5.0 on average" in text and "75%" in text and "40.0, against 50.0" in text
