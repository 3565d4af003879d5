"""These need a CUDA device, and no network: every model has seeded random weights."""

import numpy as np
import pytest
import torch

import embedkit
from embedkit.config import BackboneSpec
from embedkit.models.embedder import Embedder
from embedkit.models.loaders import load_backbone
from embedkit.models.runtimes.base import InferenceConfig
from embedkit.solvers import sgd as minibatch
from tests.models.test_precision import all_features, cosines, paths_of
from tests.solvers.test_sgd import DESCENTS, check_against_torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(params=[("pictures", "tiny_resnet"), ("texts", "tiny_bert")], ids=["pictures", "texts"])
def job(request):
    return tuple(map(request.getfixturevalue, request.param))


@pytest.mark.parametrize(
    "options", [{}, {"precision": "float32", "batch_size": 5}, {"compile": True, "batch_size": 32}], ids=str
)
def test_features_agree_with_the_cpus(job, options, tmp_path):
    cpu = embedkit.extract(*job, tmp_path / "cpu.h5", device="cpu", precision="float32")
    gpu = embedkit.extract(*job, tmp_path / "gpu.h5", **options)
    tuning = gpu.about.provenance["tuning"]
    assert tuning["device"].startswith("cuda")
    assert (tuning["precision"] == "float32") == ("precision" in options)
    assert cosines(gpu.values[:], cpu.values[:]).min() > 0.999


def test_the_batch_backs_off_when_the_card_is_full(pictures, tiny_resnet):
    backbone, inputs = load_backbone(BackboneSpec(str(tiny_resnet), image_size=1024)), paths_of(pictures)
    embedder = Embedder(backbone, InferenceConfig(), inputs, torch.device("cuda"), 96)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert len(all_features(embedder, inputs)) == 96
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert embedder.most_rows < 96


@pytest.mark.parametrize("descent", DESCENTS)
@pytest.mark.parametrize(("classes", "width"), [(2, 6), (4, 60)])
def test_the_solver_equals_torch_optim(classes, width, descent, monkeypatch):
    monkeypatch.setattr(minibatch, "CHUNK_STEPS", 7)  # so that most steps are replayed as a graph
    check_against_torch(classes, width, descent, "cuda")


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_training_lowers_the_loss(job, precision, tmp_path):
    run = embedkit.train(
        *job, tmp_path / "run", epochs=10, batch_size=16, optimizer="adamw", rate=1e-3, precision=precision
    )
    assert run.history()[-1]["loss"] < run.history()[0]["loss"]


def test_probing_agrees_with_the_cpu(run_cache):
    cpu, gpu = (
        embedkit.probe(run_cache, ["dfr-sgd"], seeds=[1], device=device).results[0]
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.head.weight, cpu.head.weight, atol=1e-3 * np.abs(cpu.head.weight).max())
