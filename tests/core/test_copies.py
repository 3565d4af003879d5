"""Copies, near-copies and subjects stay together in splits, halves and folds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import Ridge

import embedkit
from embedkit import EmbedkitError
from embedkit.core.copies import find_clusters
from embedkit.core.groups import by_class
from embedkit.core.metrics import score
from embedkit.core.splits import SCHEMES, make_partition
from embedkit.selection.bootstrap import best_alternative
from embedkit.selection.cross_validation import CrossValidation
from embedkit.solvers.ridge import Components
from tests import makers


def clusters_of(values, labels=None):
    labels = np.zeros(len(values), int) if labels is None else labels
    return find_clusters(lambda: [(np.arange(len(values)), values.astype(np.float32))], labels)


def shots(subjects, each, width=128, noise=0.3, seed=0):
    rng, subject = np.random.default_rng(seed), np.arange(subjects).repeat(each)
    return rng.normal(size=(subjects, width))[subject] + noise * rng.normal(
        size=(len(subject), width)
    ), subject


@pytest.mark.parametrize(
    ("subjects", "each", "width"), [(50, 4, 512), (2000, 4, 64), (300, 1, 16), (5000, 1, 2)]
)
def test_the_clusters_are_the_subjects(subjects, each, width):
    values, subject = shots(subjects, each, width)
    assert (clusters_of(values) == subject * each).mean() > 0.995


def test_a_tight_class_is_no_cluster():
    values, subject = shots(100, 10)
    assert np.array_equal(clusters_of(values, subject), np.arange(1000))


def imported(folder, values, table, name="x.h5", **options):
    table = {column: list(map(str, cells)) for column, cells in table.items()}
    return embedkit.import_features(values, table, folder / name, **options)


def test_coin_toss_labels_on_several_shots_score_by_chance(tmp_path, caplog):
    values, subject = shots(300, 4, 512)
    cache = imported(tmp_path, values, {"label": np.random.default_rng(1).integers(2, size=300)[subject]})
    assert not np.ptp(cache.about.rows.splits.reshape(-1, 4), axis=1).any()
    assert "a split was made" in caplog.text
    results = embedkit.probe(cache, ["logistic"])
    assert results.shipped.test.mean_accuracy < 0.65 and "split was made" in " ".join(results.notes)


def test_a_subject_column_keeps_unlike_rows_together(tmp_path):
    values, subject = shots(100, 5, noise=5)
    names = [f"{'Pp'[row % 2]}{number}" for row, number in enumerate(subject)]
    table = {"label": subject % 2, "patient": names}
    spread = [
        np.ptp(
            imported(tmp_path, values, table, subject=column).about.rows.splits.reshape(-1, 5), axis=1
        ).any()
        for column in (None, "patient")
    ]
    assert spread == [True, False]


@given(seed=st.integers(0, 99), kept=st.integers(20, 400))
def test_a_row_keeps_its_split_when_others_are_added_removed_or_reordered(tmp_path_factory, seed, kept):
    folder, rng = tmp_path_factory.mktemp("split"), np.random.default_rng(seed)
    values, labels, rows = rng.normal(size=(400, 64)), np.arange(400) % 2, rng.permutation(400)[:kept]
    whole = imported(folder, values, {"label": labels}).about.rows.splits
    part = imported(folder, values[rows], {"label": labels[rows]}, "y.h5").about.rows.splits
    assert np.array_equal(part, whole[rows])
    assert np.abs(np.bincount(whole) / 400 - [0.6, 0.2, 0.2]).max() < 0.1


def test_a_made_split_is_seeded_and_puts_unlabelled_rows_in_val(tmp_path):
    values, table = shots(90, 1)[0], {"label": ["a", "b", ""] * 30}
    first, again, other = (
        embedkit.import_features(
            values, embedkit.Data(table, split_seed=seed), tmp_path / "x.h5"
        ).about.rows.splits
        for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist() and set(first[2::3]) == {1}


@pytest.fixture
def shot_pictures(tmp_path):
    """Three slightly different shots of each of 40 pictures."""
    rng, lines = np.random.default_rng(0), []
    for subject in range(40):
        base = np.asarray(Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((40, 40)))
        for shot in range(3):
            pixels = (base + rng.integers(-2, 3, base.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{subject}-{shot}.png")
            lines.append([f"{subject}-{shot}.png", subject % 2])
    return lambda rows: makers.write_csv(tmp_path / "m.csv", ["path", "label"], lines[rows])


def test_new_shots_join_their_subject_and_move_no_row(shot_pictures, tiny_resnet, tmp_path):
    first, then = (
        embedkit.extract(
            shot_pictures(rows), tiny_resnet, tmp_path / "x.h5", precision="float32"
        ).about.rows.splits
        for rows in (slice(None, None, 3), slice(None))
    )
    assert np.array_equal(then, first.repeat(3))


def test_training_keeps_shots_together_too(shot_pictures, tiny_resnet, tmp_path):
    data = shot_pictures(slice(None))
    run = embedkit.train(data, tiny_resnet, tmp_path / "run", epochs=1, precision="float32")
    assert not np.ptp(run.rows().roles.reshape(-1, 3), axis=1).any()
    assert embedkit.train(data, tiny_resnet, tmp_path / "run", epochs=1).finished


@given(st.integers(0, 99), st.sampled_from(SCHEMES))
def test_no_cluster_has_two_roles_in_any_half_or_fold(seed, scheme):
    features = makers.shortcut_features(300, seed=seed)
    clusters = np.random.default_rng(seed).integers(400, size=300) + 400 * (features.rows.splits == 2)
    features = replace(features, rows=replace(features.rows, clusters=clusters))
    whole = make_partition(features.rows, seed, scheme)
    validation = CrossValidation.of(features, whole)
    for partition in (whole, *map(validation.without, validation.folds)):
        by_role = [
            set(clusters[rows]) for rows in (partition.erm, partition.pool, partition.tune, partition.test)
        ]
        assert sum(map(len, by_role)) == len(set.union(*by_role))


def test_copies_do_not_narrow_an_interval():
    rng = np.random.default_rng(0)
    correct, labels, rows = rng.random((2, 80)) < [[0.6], [0.8]], np.arange(80) % 2, np.arange(80).repeat(6)
    once, copied = by_class(labels, ("a", "b")), by_class(labels[rows], ("a", "b"), rows)
    expected = best_alternative(correct, once, rng)[1].interval
    assert best_alternative(correct[:, rows], copied, rng)[1].interval == pytest.approx(expected, abs=0.03)
    assert score(correct[0, rows], copied).groups[0].interval == pytest.approx(
        score(correct[0], once).groups[0].interval
    )


def test_ridge_leaves_whole_clusters_out_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    clusters, targets = rng.integers(25, size=60), rng.normal(size=(60, 2))
    components = replace(Components.of(rng.normal(size=(60, 8)).astype(np.float32)), clusters=clusters)
    found = components.ridge(0.5).fit(targets)[1] + targets.mean(axis=0)
    for out in clusters == np.unique(clusters)[:, None]:
        expected = Ridge(0.5).fit(components.scores[~out], targets[~out]).predict(components.scores[out])
        np.testing.assert_allclose(found[out], expected, atol=1e-4)


def test_a_given_split_that_shots_cross_is_reported_and_fails_the_gate(tmp_path, cli):
    values, subject = shots(600, 2, 1024)
    splits = np.array(["train", "test"] * 300 + ["train", "val"] * 100 + ["val"] * 200 + ["test"] * 200)
    labels = np.random.default_rng(1).integers(2, size=600)[subject]
    cache = imported(tmp_path, values, {"label": labels, "split": splits})
    results = embedkit.probe(cache, ["logistic", "class-balanced"], seeds=[1])
    assert results.recommendation.rows == 200
    assert results.caveats[0].startswith("300 of 500 test rows") and results.caveats[1].startswith(
        "100 of 300 val"
    )
    status, printed, message = cli("probe", cache.path, "-m", "logistic", "--fail-under", 0.7)
    assert results.of("logistic")[0].test.worst_group_accuracy > 0.7
    assert status == 3 and "without copies" in message and "300 of 500 test rows" in printed
    assert "300 of 500 test rows" in embedkit.write_report(results, tmp_path / "r.html").read_text()


def test_import_refuses_test_rows_that_copy_others(tmp_path):
    values = np.tile(shots(30, 1)[0], (2, 1))
    table = {"label": ["a", "b"] * 30, "split": ["train"] * 30 + ["test"] * 30}
    with pytest.raises(EmbedkitError, match="row 31: this test input is also in train, row 1"):
        embedkit.import_features(values, table, tmp_path / "x.h5")
    cache = embedkit.import_features(values, embedkit.Data(table, allow_overlap=True), tmp_path / "x.h5")
    assert embedkit.probe(cache, ["logistic"]).failures(0.0)


def test_a_model_trained_elsewhere_needs_a_split_or_held_out(shot_pictures, tmp_path, cli):
    model = makers.tiny_resnet(tmp_path / "model", classes=2)
    for own in (["--checkpoint", model / "model.safetensors", "--no-head"], ["--classes", "0,1"]):
        command = "extract", shot_pictures(slice(None)), "-b", model, *own, "-o", "x.h5"
        assert cli(*command, "--held-out")[0] == 0
        status, _, message = cli(*command)
        assert status == 1 and "--held-out" in message
    assert set(embedkit.open_cache("x.h5").about.rows.splits) == {1, 2}
