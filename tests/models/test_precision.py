import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import embedkit
from embedkit import EmbedkitError
from embedkit.config import BackboneSpec, Compute
from embedkit.models.embedder import Embedder
from embedkit.models.loaders import load_backbone
from embedkit.models.runtimes import precision as tuning
from tests.makers import write_csv

CPU = torch.device("cpu")


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def paths_of(pictures):
    return [str(path) for path in sorted(pictures.parent.glob("*.png"))]


def all_features(embedder, inputs):
    return np.concatenate([batch.values for batch in embedder.embed(inputs)])


def test_bfloat16_is_the_default_where_it_is_native_and_stays_close(
    pictures, tiny_resnet, tmp_path, monkeypatch
):
    monkeypatch.setattr(tuning, "native_precisions", lambda device: ("bfloat16",))
    quick = embedkit.extract(pictures, tiny_resnet, tmp_path / "quick.h5", device="cpu")
    exact = embedkit.extract(pictures, tiny_resnet, tmp_path / "exact.h5", device="cpu", precision="float32")
    assert quick.about.provenance["tuning"]["precision"] == "bfloat16"
    assert not np.array_equal(quick.values[:], exact.values[:])
    assert cosines(quick.values[:], exact.values[:]).min() > 0.999


def test_reduced_precision_drops_to_float32_when_it_strays(pictures, tiny_resnet):
    backbone = load_backbone(BackboneSpec(str(tiny_resnet)))
    # The difference of two large numbers is all but lost in 16 bits.
    touchy = replace(
        backbone, trained_head=False, forward=lambda model, batch: (model(batch["pixel_values"]) + 300) - 300
    )
    for model, precision in ((backbone, "bfloat16"), (touchy, "float32")):
        assert (
            tuning.choose_config(model, paths_of(pictures), Compute(precision="bfloat16"), CPU).precision
            == precision
        )


def test_a_large_mean_does_not_hide_the_error_of_reduced_precision(pictures, tiny_resnet):
    backbone = load_backbone(BackboneSpec(str(tiny_resnet)))
    offset = replace(
        backbone, trained_head=False, forward=lambda model, batch: model(batch["pixel_values"]) + 30
    )
    assert (
        tuning.choose_config(offset, paths_of(pictures), Compute(precision="bfloat16"), CPU).precision
        == "float32"
    )


def test_a_head_that_does_not_give_the_logits_is_refused(pictures, tiny_resnet):
    backbone = load_backbone(BackboneSpec(str(tiny_resnet)))
    squashed = replace(backbone, forward=lambda model, batch: model(batch["pixel_values"]).tanh())
    with pytest.raises(EmbedkitError, match="--no-head"):
        tuning.choose_config(squashed, paths_of(pictures), Compute(), CPU)


def test_large_jpegs_are_decoded_at_reduced_scale_only_where_the_features_agree(
    pictures, tiny_resnet, tmp_path, monkeypatch
):
    monkeypatch.setenv("EMBEDKIT_CPU_PRECISION", "float32")
    for row in range(4):
        Image.fromarray(np.random.default_rng(row).integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(
            (900, 700)
        ).save(tmp_path / f"{row}.jpg")
    data = write_csv(tmp_path / "m.csv", ["path", "label"], [[f"{row}.jpg", row % 2] for row in range(4)])
    quick = embedkit.extract(data, tiny_resnet, tmp_path / "quick.h5")
    exact = embedkit.extract(data, tiny_resnet, tmp_path / "exact.h5", precision="float32")
    data.write_text(data.read_text() + f"{pictures.parent / '9.png'},1\n")
    grown = embedkit.extract(data, tiny_resnet, tmp_path / "quick.h5")
    assert grown.about.provenance["tuning"] == quick.about.provenance["tuning"]
    monkeypatch.setattr(tuning, "LEAST_COSINE", 1.1)
    refused = embedkit.extract(data, tiny_resnet, tmp_path / "refused.h5")
    assert [cache.about.provenance["tuning"]["quick_decoding"] for cache in (quick, exact, refused)] == [
        True,
        False,
        False,
    ]
    assert cosines(quick.values[:], exact.values[:]).min() > 0.999


def test_the_batch_backs_off_when_memory_runs_out(pictures, tiny_resnet):
    backbone, inputs = load_backbone(BackboneSpec(str(tiny_resnet))), paths_of(pictures)

    def cramped(model, batch):
        if len(batch["pixel_values"]) > 5:
            raise torch.OutOfMemoryError
        return model(batch["pixel_values"])

    embedder = Embedder(replace(backbone, forward=cramped), tuning.InferenceConfig(), inputs, CPU, 32)
    expected = all_features(Embedder(backbone, tuning.InferenceConfig(), inputs, CPU, 32), inputs)
    np.testing.assert_allclose(all_features(embedder, inputs), expected, atol=1e-4)
    assert embedder.runtime.most_rows == 4


def test_only_long_jobs_in_reduced_precision_are_compiled(pictures, tiny_resnet, monkeypatch):
    monkeypatch.setattr(tuning, "COMPILE_FROM_FLOP", 1e11)
    backbone = load_backbone(BackboneSpec(str(tiny_resnet)))
    jobs = [(20, "bfloat16"), (2000, "float32"), (2000, "bfloat16")]
    tunings = [
        tuning.choose_config(backbone, paths_of(pictures) * n, Compute(precision=kind), CPU)
        for n, kind in jobs
    ]
    assert [chosen.compile for chosen in tunings] == [False, False, True]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_features_are_the_same(pictures, tiny_resnet):
    backbone, inputs = load_backbone(BackboneSpec(str(tiny_resnet))), paths_of(pictures)
    compiled, eager = (
        Embedder(backbone, tuning.InferenceConfig(compile=choice), inputs, CPU, 40)
        for choice in (True, False)
    )
    np.testing.assert_allclose(all_features(compiled, inputs), all_features(eager, inputs), atol=1e-4)
    assert compiled.runtime.compiled is not None
