"""A full disk ends in a clear error, keeps what was there, and costs nothing once there is room."""

import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import embedkit
from embedkit import EmbedkitError
from embedkit.models import embedder as embed
from embedkit.store import cache as caches
from tests.makers import write_csv


@contextmanager
def files_end_at(size):
    """Writes past `size` fail as they do on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [100, 5000, 20_000, 200_000])
def test_a_cache(room, tmp_path):
    labels = write_csv(tmp_path / "m.csv", ["label"], [["a"], ["b"]] * 500)
    before = embedkit.import_features(np.ones((1000, 2)), labels, tmp_path / "x.h5").path.read_bytes()
    with pytest.raises(EmbedkitError, match=r"Cannot write .*x\.h5"), files_end_at(room):
        embedkit.import_features(np.ones((1000, 100)), labels, tmp_path / "x.h5")
    assert (tmp_path / "x.h5").read_bytes() == before
    assert not list(tmp_path.glob(".*.tmp"))


def test_extracted_rows_wait_for_room(pictures, tiny_resnet, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(caches, "HDF5_OVERHEAD_BYTES", 1 << 60)
        with pytest.raises(EmbedkitError, match="MB free, and the cache needs"):
            embedkit.extract(pictures, tiny_resnet, tmp_path / "x.h5")
    monkeypatch.setattr(embed.Embedder, "embed", None)
    assert len(embedkit.extract(pictures, tiny_resnet, tmp_path / "x.h5").about.rows) == 96


def test_results(run_cache, tmp_path):
    embedkit.probe(run_cache, ["erm"], output=tmp_path)
    with pytest.raises(EmbedkitError, match="Cannot write"), files_end_at(1000):
        embedkit.probe(run_cache, ["dfr"], output=tmp_path)
    assert embedkit.read_results(tmp_path).methods == ["erm"]


def test_a_run(pictures, tiny_resnet, tmp_path):
    with pytest.raises(EmbedkitError, match="Cannot write"), files_end_at(100_000):
        embedkit.train(pictures, tiny_resnet, tmp_path / "run", epochs=1)
    assert embedkit.train(pictures, tiny_resnet, tmp_path / "run", epochs=1).finished


def test_an_export(run_cache, tmp_path):
    embedkit.probe(run_cache, ["dfr"], seeds=[1], output=tmp_path / "results")
    with pytest.raises(EmbedkitError, match="Cannot write"), files_end_at(100_000):
        embedkit.export(tmp_path / "results", tmp_path / "model")
    assert not (tmp_path / "model").exists()
