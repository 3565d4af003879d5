import numpy as np
import pytest
from fairlearn.metrics import MetricFrame, false_positive_rate
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics

import embedkit
from embedkit.core.rates import auroc
from tests.loop import cache_of
from tests.makers import shortcut_features


@pytest.mark.parametrize("classes", [2, 3])
def test_rates_and_gaps_equal_fairlearns_and_survive_storage(tmp_path, classes):
    features = shortcut_features(classes=classes)
    embedkit.probe(cache_of(tmp_path / "a.h5", features), "erm", positive="C1", output=tmp_path / "out")
    results, test = embedkit.read_results(tmp_path / "out"), features.rows.in_split("test")
    scores, logits, labels = (
        results.shipped.test,
        features.head.logits(features.values[test]),
        features.rows.labels.codes[test],
    )
    cue = np.array([f"cue={value}" for value in features.rows.attributes["cue"].take(test).values()])
    oracles = {
        "recall": metrics.recall_score,
        "false_positive_rate": false_positive_rate,
        "precision": metrics.precision_score,
    }
    margins = logits[:, 1] - np.delete(logits, 1, axis=1).max(axis=1)
    for name, oracle in (oracles | {"auroc": metrics.roc_auc_score}).items():
        said = margins if name == "auroc" else logits.argmax(axis=1) == 1
        frame = MetricFrame(metrics=oracle, y_true=labels == 1, y_pred=said, sensitive_features=cue)
        found = {group.name: getattr(group, name) for group in scores.rates}
        expected = {"all rows": frame.overall, **frame.by_group}
        assert {key: rate.value for key, rate in found.items()} == pytest.approx(expected)
        assert all(rate.interval[0] <= rate.value <= rate.interval[1] for rate in found.values())
        if all(rate.count >= 10 for rate in found.values()):
            assert scores.gaps[name] == pytest.approx(frame.difference())
    assert scores.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(axis=1))
    )
    counts = [
        [results.confusion["erm"][true].get(said, 0) for said in results.classes] for true in results.classes
    ]
    assert counts == metrics.confusion_matrix(labels, logits.argmax(axis=1)).tolist()


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=30))
def test_auroc_with_ties_equals_scikit_learns(pairs):
    scores, positive = map(np.array, zip(*pairs, strict=True))
    found = auroc(scores.astype(float), positive)
    if np.ptp(positive.astype(int)):
        assert found.value == pytest.approx(metrics.roc_auc_score(positive, scores))
    else:
        assert found is None


@pytest.mark.parametrize(("positives", "distance"), [(12, 1.0), (12, 3.0), (100, 1.5)])
def test_the_interval_of_auroc_covers_the_truth(positives, distance):
    rng, positive, truth = np.random.default_rng(0), np.arange(200) < positives, norm.cdf(distance / 2**0.5)
    intervals = np.array(
        [auroc(rng.normal(size=200) + distance * positive, positive).interval for _ in range(400)]
    )
    assert np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) > 0.91
    assert np.diff(intervals).mean() < 0.3
