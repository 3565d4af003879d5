"""A real two-node Ray cluster on loopback. Run by `make test-cluster`, which takes the network away."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedkit
from embedkit.models.ray import ray_workers
from tests import makers

pytestmark = pytest.mark.cluster

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}


@pytest.fixture
def cluster(monkeypatch):
    """The head does no work, so whatever is running is on the other node."""
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"], "use `make test-cluster`"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(include_dashboard=False, **NODE | {"num_cpus": 0})
    cluster.add_node(**NODE)
    yield cluster
    cluster.shutdown()


def is_up(name):
    return "UP" in os.popen(f"ip -o link show {name}").read().partition(">")[0]


def test_a_node_killed_in_mid_run_still_gives_the_local_cache(cluster, picture_run, tmp_path):
    data = makers.picture_manifest(tmp_path, 2048)
    # Ray connects and starts nodes only on the main thread, so the extraction takes another.
    with ThreadPoolExecutor(1) as thread, ray_workers(cluster.address, "cpu"):
        job = thread.submit(
            embedkit.extract, data, picture_run, tmp_path / "ray.h5", batch_size=1, ray=cluster.address
        )
        while not job.done() and not any(tmp_path.glob("ray.h5.partial/*/*.npz")):
            time.sleep(0.01)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        begun = len(list(tmp_path.glob("ray.h5.partial/*/*.begun")))
        cluster.add_node(**NODE)
        remote = job.result()
    assert 0 < begun <= 8, "the node must die during the eight parts of the first pass"
    local = embedkit.extract(data, picture_run, tmp_path / "local.h5", batch_size=1)
    np.testing.assert_allclose(remote.values[:], local.values[:], atol=1e-4)
    np.testing.assert_allclose(remote.about.early_logits["50%"], local.about.early_logits["50%"], atol=1e-4)
    assert remote.about.provenance == local.about.provenance
    assert remote.about.rows.ids.tolist() == local.about.rows.ids.tolist()


def test_reproduce_gives_the_local_table(cluster, pictures, tiny_resnet, tmp_path):
    def table(name, **options):
        embedkit.reproduce(
            "labonte-table16",
            pictures,
            attributes=["tint"],
            backbones=[tiny_resnet],
            seeds=[1],
            epochs=1,
            output=tmp_path / name,
            **options,
        )
        return next((tmp_path / name).glob("*.csv")).read_text()

    cluster.add_node(**NODE)
    assert table("ray", ray=cluster.address) == table("local")
