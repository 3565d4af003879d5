"""Data with a split but no val gets one, from rows that the model has not learnt from."""

import numpy as np
import pandas as pd
import pytest

import embedkit
from embedkit import Data
from embedkit.data.reading import read_manifest
from embedkit.data.splitting import placed
from embedkit.store.sources import require_same_labels
from tests import makers

TRAIN, VAL, TEST = range(3)


def with_splits(frame, **options):
    manifest = read_manifest(Data(frame, subject="author", **options))
    return frame.assign(made=placed(manifest, manifest.digests()[0]).splits)


@pytest.mark.parametrize(("source", "share"), [("train", 0.2), ("test", 0.5)])
def test_the_cut_keeps_clusters_whole_in_any_order(source, share):
    row = np.arange(3000)
    frame = pd.DataFrame({"text": row // 2, "author": (row + 1) // 2 // 2, "label": row % 2})
    frame["author"] = frame.author.where(row % 8 < 3)
    frame["split"] = np.where(row < 2000, "train", "test")
    found = with_splits(frame, val_from=source)
    assert set(found.split[found.made == VAL]) == {source}
    assert np.mean(found.made[found.split == source] == VAL) == pytest.approx(share, abs=0.07)
    for column in ("text", "author"):
        assert (found.made == VAL).groupby(found[column]).nunique().max() == 1
    shuffled = with_splits(frame.sample(frac=1, random_state=0), val_from=source)
    assert shuffled.sort_index().made.equals(found.made)
    assert not with_splits(frame, val_from=source, split_seed=1).made.equals(found.made)
    assert VAL not in set(with_splits(frame, val_from="none").made)


@pytest.fixture
def no_val(pictures, tmp_path):
    (tmp_path / "m.csv").write_text(pictures.read_text().replace(",val", ",train"))
    return lambda **options: Data(tmp_path / "m.csv", root=pictures.parent, **options)


def test_a_run_keeps_the_val_that_it_did_not_train_on(no_val, tiny_resnet, tmp_path, caplog):
    run = embedkit.train(no_val(), tiny_resnet, tmp_path / "run", epochs=1)
    assert "some were cut from train" in caplog.text
    cache = embedkit.extract(no_val(split_seed=5), run.folder, tmp_path / "x.h5")
    val = cache.about.digests[cache.about.rows.in_split("val")]
    assert len(val) and not run.rows().trained(val).any()
    require_same_labels(cache, read_manifest(no_val()))
    assert embedkit.train(no_val(), tiny_resnet, tmp_path / "run", epochs=1).finished


def test_rows_that_trained_the_users_model_never_become_val(no_val, tiny_resnet, tmp_path, caplog):
    weights = makers.tiny_resnet(tmp_path / "own", classes=2) / "model.safetensors"

    def counts(data, **options):
        options |= {"classes": ["across", "down"]} if options and options.get("head", True) else {}
        cache = embedkit.extract(data, tiny_resnet, tmp_path / "x.h5", **options)
        return np.bincount(cache.about.rows.splits, minlength=3).tolist()

    for head in (True, False):
        assert counts(no_val(), checkpoint=weights, head=head) == [72, 0, 24]
    assert "--val-from test" in caplog.text
    halved = counts(no_val(val_from="test"), checkpoint=weights)
    assert halved[TRAIN] == 72 and halved[VAL] > 0
    for cut in (counts(no_val(held_out=True), checkpoint=weights), counts(no_val())):
        assert cut[TEST] == 24 and cut[VAL] > 0
    run = embedkit.train(no_val(), tiny_resnet, tmp_path / "run", epochs=1, checkpoint=weights)
    assert VAL not in run.rows().splits
