"""What is computed again, what is not, and what a failure leaves behind."""

import os
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import embedkit
from embedkit import Data, EmbedkitError
from embedkit.models import embedder as embed
from embedkit.models import extract as passes
from tests import makers


@pytest.fixture
def job(pictures, tiny_resnet, tmp_path, monkeypatch):
    """A copy of the pictures to change, and an `extract` that counts the rows it computes."""

    class Job:
        manifest = shutil.copytree(pictures.parent, tmp_path / "data") / "manifest.csv"
        output, backbone, computed, fail_after = tmp_path / "x.h5", tiny_resnet, 0, None

        def run(self, **options):
            self.computed = 0
            return embedkit.extract(
                self.manifest,
                self.backbone,
                self.output,
                **{"precision": "float32", "batch_size": 8} | options,
            )

        def edit(self, change):
            header, *lines = self.manifest.read_text().splitlines()
            self.manifest.write_text("\n".join([header, *change(lines)]))

    job, start = Job(), embed.Embedder._start

    def counting(self, batch):
        if job.fail_after is not None and job.computed >= job.fail_after:
            raise KeyboardInterrupt
        job.computed += len(batch.rows)
        return start(self, batch)

    monkeypatch.setattr(embed.Embedder, "_start", counting)
    return job


def test_plain_h5py_reads_the_cache(job):
    cache = job.run()
    with h5py.File(job.output) as file:
        assert file["ids"].asstr()[:].tolist() == [f"{row}.png" for row in range(96)]
        assert file["features"].dtype == np.float32
        assert np.array_equal(file["features"][:], cache.values[:])


def test_a_repeated_run_does_nothing(job):
    job.run()
    assert job.computed == 96
    before = job.output.stat()
    job.run()
    assert (job.computed, job.output.stat().st_mtime_ns) == (0, before.st_mtime_ns)


def test_corrected_labels_cost_no_forward_pass(job):
    before = job.run().values[:]
    job.edit(lambda lines: [lines[0].replace("across", "slanted"), *lines[1:]])
    cache = job.run(attributes=["tint"])
    assert (job.computed, cache.about.rows.labels.values()[0], list(cache.about.rows.attributes)) == (
        0,
        "slanted",
        ["tint"],
    )
    assert np.array_equal(cache.values[:], before)


def test_reordered_rows_keep_their_own_features(job):
    before = job.run().values[:]
    job.edit(lambda lines: lines[::-1])
    assert np.array_equal(job.run().values[:], before[::-1])
    assert job.computed == 0


def test_only_added_rows_are_computed(job):
    before = job.run().values[:]
    Image.new("RGB", (40, 40), "green").save(job.manifest.parent / "new.png")
    job.edit(lambda lines: ["new.png,down,red,train", *lines[1:]])
    assert np.array_equal(job.run().values[1:], before[1:])
    assert job.computed == 1


def test_a_picture_replaced_under_the_same_name_size_and_time_is_computed_again(job):
    path = job.manifest.parent / "0.png"
    Image.new("RGB", (40, 40), "green").save(path, "BMP")
    before, stamp = job.run().values[:], path.stat()
    Image.new("RGB", (40, 40), "white").save(path, "BMP")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert path.stat().st_size == stamp.st_size
    assert np.flatnonzero((job.run().values[:] != before).any(axis=1)).tolist() == [0]


@pytest.mark.parametrize(
    "change",
    [{"image_size": 48}, {"interpolation": "bicubic"}, {"precision": "bfloat16"}, {"std": [1, 1, 1]}],
    ids=str,
)
def test_other_settings_never_get_the_old_features(job, change):
    before = job.run().values[:]
    assert not np.array_equal(job.run(**change).values[:], before)
    assert job.computed == 96


def test_retrained_weights_never_get_the_old_features(job, tmp_path):
    job.backbone = makers.tiny_resnet(tmp_path / "model")
    before = job.run().values[:]
    makers.tiny_resnet(tmp_path / "model", seed=1)
    assert not np.allclose(job.run().values[:], before)


def test_a_moved_data_folder_costs_nothing(job, tmp_path):
    job.run()
    job.manifest = job.manifest.parent.rename(tmp_path / "moved") / "manifest.csv"
    assert job.run().about.provenance["data"]["source"] == str(job.manifest)
    assert job.computed == 0


def test_pictures_that_moved_away_from_their_manifest(job, tmp_path):
    pictures, job.manifest = job.manifest.parent, shutil.move(job.manifest, tmp_path)
    with pytest.raises(EmbedkitError, match="--root"):
        job.run()
    job.manifest = Data(job.manifest, root=pictures)
    assert len(job.run().about.rows) == 96


def test_an_interrupted_run_cannot_be_probed_and_resumes(job, tmp_path):
    job.fail_after = 48
    with pytest.raises(KeyboardInterrupt):
        job.run()
    with pytest.raises(EmbedkitError, match="unfinished"):
        embedkit.probe(job.output)
    job.fail_after = None
    resumed = job.run().values[:]
    assert job.computed <= 56
    job.output = tmp_path / "whole.h5"
    assert np.array_equal(resumed, job.run().values[:])
    assert not list(tmp_path.glob("*.partial"))


def test_a_damaged_shard_is_computed_again(job, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "SHARD_SECONDS", 0)
    expected, job.output, job.fail_after = job.run().values[:], tmp_path / "y.h5", 48
    with pytest.raises(KeyboardInterrupt):
        job.run()
    shard = next(tmp_path.glob("y.h5.partial/*/*.npz"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    job.fail_after = None
    assert np.array_equal(job.run().values[:], expected)


def test_a_failing_run_leaves_the_finished_cache(job):
    job.run()
    before, job.fail_after = job.output.read_bytes(), 16
    with pytest.raises(KeyboardInterrupt):
        job.run(image_size=48)
    assert job.output.read_bytes() == before


def test_extract_mends_a_cache_with_flipped_bytes(job):
    before = job.run().values[:]
    content = bytearray(job.output.read_bytes())
    content[content.index(before[5].tobytes()) + 9] ^= 4
    job.output.write_bytes(content)
    np.testing.assert_allclose(job.run().values[:], before, atol=1e-5)
    assert job.computed == 1
    embedkit.open_cache(job.output).verify()


def test_another_kind_of_file_is_never_replaced(job):
    job.output = job.manifest
    with pytest.raises(EmbedkitError, match="left as it is"):
        job.run()
    assert job.manifest.read_text().startswith("path,label")


def spoil(folder):
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:300])
    (folder / "90.png").write_text("<html>Not found</html>")


def test_unreadable_pictures_are_reported_together_and_the_rest_is_kept(job, pictures):
    spoil(job.manifest.parent)
    with pytest.raises(
        EmbedkitError, match=r"(?s)row 5: .*3\.png.*truncated.*row 92: .*90\.png.*--skip-unreadable"
    ):
        job.run()
    assert not job.output.exists()
    shutil.copytree(pictures.parent, job.manifest.parent, dirs_exist_ok=True)
    assert len(job.run().about.rows) == 96
    assert job.computed == 2


def test_missing_pictures_are_reported_before_any_work(job):
    (job.manifest.parent / "7.png").unlink()
    with pytest.raises(EmbedkitError, match=r"row 9: .*7\.png \(No such file"):
        job.run()
    assert job.computed == 0


def test_skipped_pictures_are_recorded_and_the_ids_tell_which_rows_remain(job):
    whole = job.run().values[:]
    spoil(job.manifest.parent)
    (job.manifest.parent / "7.png").unlink()
    for _ in range(2):
        cache = job.run(skip_unreadable=True, attributes=["tint"])
        kept = [row for row in range(96) if row not in (3, 7, 90)]
        assert cache.about.rows.ids.tolist() == [f"{row}.png" for row in kept]
        assert np.array_equal(cache.values[:], whole[kept])
        record = cache.about.provenance["unreadable"]
        assert set(record["rows"]) == {"3.png", "7.png", "90.png"}
        assert record["groups"] == {"down, tint=blue": 2, "across, tint=red": 1}


def test_a_test_picture_that_is_also_in_train_is_refused(job):
    shutil.copy(job.manifest.parent / "0.png", job.manifest.parent / "94.png")
    with pytest.raises(
        EmbedkitError, match=r"row 96: this test input is also in train, row 2.*--allow-overlap"
    ):
        job.run()
    job.manifest = Data(job.manifest, allow_overlap=True)
    values = job.run().values[:]
    assert np.array_equal(values[0], values[94])


def test_a_made_split_keeps_copies_together(tiny_bert, tmp_path):
    data = makers.write_csv(
        tmp_path / "m.csv", ["text", "label"], [[word, len(word) % 2] for word in makers.WORDS] * 4
    )
    splits = embedkit.extract(data, tiny_bert, tmp_path / "x.h5").about.rows.splits.reshape(4, -1)
    assert (splits == splits[0]).all()


def test_weights_that_give_no_finite_features_are_an_error(job, tmp_path):
    from safetensors.torch import load_file, save_file

    state = load_file(job.backbone / "model.safetensors")
    state["bn1.bias"][0] = float("nan")
    save_file(state, tmp_path / "nan.safetensors")
    with pytest.raises(EmbedkitError, match="row 2: the model's output is not finite"):
        job.run(checkpoint=tmp_path / "nan.safetensors")
    assert not job.output.exists()


def test_one_class_is_refused_before_any_work(job):
    job.edit(lambda lines: [line.replace("down", "across") for line in lines])
    with pytest.raises(EmbedkitError, match="only the class 'across'"):
        job.run()
    assert job.computed == 0
