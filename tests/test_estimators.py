import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from embedkit import EmbedkitError
from embedkit.catalog.methods import METHODS
from embedkit.core.rows import SPLITS
from embedkit.core.splits import make_partition
from embedkit.estimators import LastLayerClassifier, worst_group_accuracy, worst_group_scorer
from embedkit.selection.evaluation import run_method
from tests import makers

FEATURES = makers.shortcut_features(900)
# The estimator numbers the checkpoints, and their names seed the batches.
FEATURES = replace(FEATURES, early_logits=dict(zip("123", FEATURES.early_logits.values(), strict=True)))
X, Y = FEATURES.values, np.array(FEATURES.rows.labels.values())
CUE, SPLIT = np.array(FEATURES.rows.attributes["cue"].values()), np.array(SPLITS)[FEATURES.rows.splits]
EARLY = np.stack(list(FEATURES.early_logits.values()), axis=1)
SKEWED, TEST = np.arange(360), SPLIT == "test"  # all of train, and a little of val


def short(name):
    quick = {"steps": 40, "twin_steps": 40, "epochs": 20, "cs": (1.0, 0.3)}
    quick |= {"repeats": 2} if isinstance(METHODS[name].settings.get("repeats"), int) else {}
    return {key: value for key, value in quick.items() if key in METHODS[name].settings}


@pytest.mark.filterwarnings("ignore:fit got no `attribute`", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", METHODS)
def test_check_estimator(name):
    check_estimator(LastLayerClassifier(name, settings=short(name)))


@pytest.mark.parametrize("name", METHODS)
def test_with_a_split_the_head_is_the_one_that_probe_fits(name):
    expected = run_method(METHODS[name].using(**short(name)), FEATURES, make_partition(FEATURES.rows, 4), 4)
    model = LastLayerClassifier(name, settings=short(name), head=FEATURES.head, random_state=4)
    model.fit(
        X, np.where(TEST, Y[::-1], Y), attribute=CUE, split=SPLIT, early_logits=EARLY
    )  # test labels are noise
    np.testing.assert_array_equal(model.coef_, expected.head.weight)
    assert model.labels_used_ == expected.labels_used
    score = worst_group_accuracy(Y[TEST], model.predict(X[TEST]), attribute=CUE[TEST])
    assert score == expected.test.worst_group_accuracy


def test_a_search_routes_the_attribute_and_finds_the_repair():
    methods, folds = ["retrain", "dfr-sgd"], KFold(3, shuffle=True, random_state=0)
    x, y, cue = X[SKEWED], Y[SKEWED], CUE[SKEWED]
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            make_pipeline(StandardScaler(), LastLayerClassifier()),
            {"lastlayerclassifier__method": methods},
            scoring=worst_group_scorer(),
            cv=folds,
            error_score="raise",
        ).fit(x, y, attribute=pd.Series(cue))
    train, held = next(folds.split(x))
    scaler = StandardScaler().fit(x[train])
    by_hand = LastLayerClassifier("dfr-sgd").fit(scaler.transform(x[train]), y[train], attribute=cue[train])
    hits = pd.Series(by_hand.predict(scaler.transform(x[held])) == y[held])
    assert search.cv_results_["split0_test_score"][1] == hits.groupby([y[held], cue[held]]).mean().min()
    assert search.best_estimator_[-1].labels_used_ == {"class": 360, "attribute": 360}


def test_a_given_head_is_kept_or_repaired():
    val, scores = SPLIT == "val", {}
    for name in ("erm", "self-misclassified", "dfr"):
        model = LastLayerClassifier(name, head=(FEATURES.head.weight, FEATURES.head.bias))
        model.fit(X[val], Y[val], attribute=CUE[val])
        scores[name] = worst_group_accuracy(Y[TEST], model.predict(X[TEST]), attribute=CUE[TEST])
    assert scores["erm"] < 0.3 and min(scores["self-misclassified"], scores["dfr"]) > 0.7


@given(
    st.lists(st.tuples(*[st.integers(0, 2)] * 3, st.sampled_from(["a", "b", None])), min_size=1, max_size=30)
)
def test_the_score_is_the_lowest_of_pandas_group_means(lines):
    table = pd.DataFrame(lines, columns=["truth", "guess", "first", "second"])
    hits = table.truth == table.guess
    expected = np.nanmin(
        [hits.groupby([table.truth, table[name]]).mean().min() for name in ("first", "second")]
    )
    for attribute in (table[["first", "second"]], [line[2:] for line in lines]):
        assert worst_group_accuracy(table.truth, table.guess, attribute=attribute) == expected


def test_a_forgotten_attribute_is_never_silent():
    with pytest.warns(UserWarning, match="no `attribute`"):
        LastLayerClassifier("dfr-sgd").fit(X, Y)
    with pytest.raises(EmbedkitError, match="enable_metadata_routing"):
        worst_group_scorer()


@pytest.mark.parametrize(
    ("arguments", "metadata", "words"),
    [
        ({"method": "dfrr"}, {}, "Did you mean dfr"),
        ({"settings": {"rate": 1}}, {}, "Did you mean rates"),
        ({"tune_share": 1}, {}, "between 0 and 1"),
        ({"head": (np.ones((1, 16)), np.ones(1))}, {}, "a row for each class"),
        ({"method": "self", "head": FEATURES.head}, {}, "`early_logits`"),
        ({}, {"early_logits": X}, "there are 2 classes"),
        ({}, {"split": CUE}, "Unknown split"),
    ],
)
def test_bad_input_is_named(arguments, metadata, words):
    with pytest.raises(EmbedkitError, match=words):
        LastLayerClassifier(**arguments).fit(X, Y, **metadata)


def test_the_estimators_load_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, embedkit.estimators; assert 'torch' not in sys.modules"],
        check=True,
    )
