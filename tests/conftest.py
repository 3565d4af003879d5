import os

import pytest
from hypothesis import HealthCheck, settings

import embedkit.models  # switches telemetry off before a test imports a model library
from tests import makers

# Small models take the reduced-precision path on every processor, so that no result depends on which it is.
os.environ.setdefault("EMBEDKIT_CPU_PRECISION", "bfloat16")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def pretrained_models_in_float32(request, monkeypatch):
    """Emulated bfloat16 is too slow for them."""
    if request.node.get_closest_marker("hub"):
        monkeypatch.setenv("EMBEDKIT_CPU_PRECISION", "float32")


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A manifest of 96 small pictures. Copy its folder before changing anything."""
    return makers.picture_manifest(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return makers.text_manifest(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """A timm model folder."""
    return makers.tiny_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """A transformers model folder, with no classifier."""
    return makers.tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def picture_run(pictures, tiny_resnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "erm"
    return embedkit.train(pictures, tiny_resnet, folder, attributes=["tint"], epochs=5, batch_size=16).folder


@pytest.fixture(scope="session")
def run_cache(pictures, picture_run):
    """A cache with a head and early checkpoints' logits."""
    return embedkit.extract(pictures, picture_run, picture_run.parent / "erm.h5", attributes=["tint"]).path


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. Returns the status, output and messages."""
    from embedkit.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code or 0, *capsys.readouterr()

    return run
