"""A real two-node Ray cluster on loopback. Run by `make test-cluster`, which takes the network away."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedkit
from embedkit.nets.cluster import ray_workers
from tests import makers

pytestmark = pytest.mark.cluster


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"], "use `make test-cluster`"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    cluster.add_node(include_dashboard=False, **sizes)
    cluster.add_node(**sizes)

    def warm_up(name):
        """Left cold, one worker can finish a whole job while the other still imports torch."""
        import embedkit.nets.libraries.timm
        import embedkit.nets.remote  # noqa: F401

        (tmp_path / f"{name}.warm").touch()
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob("*.warm"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)

    with ray_workers(cluster.address, "cpu") as workers:
        list(workers.each(warm_up, [("a",), ("b",)]))
        yield cluster
    cluster.shutdown()


def is_up(name):
    return "UP" in os.popen(f"ip -o link show {name}").read().partition(">")[0]


def test_a_node_killed_in_mid_run_still_gives_the_local_cache(cluster, picture_run, tmp_path):
    data = makers.picture_manifest(tmp_path, 4096)
    (second,) = cluster.worker_nodes
    with ThreadPoolExecutor(1) as thread:

        def kill_when_both_work():
            deadline = time.monotonic() + 300
            while time.monotonic() < deadline and not (tmp_path / "ray.h5").exists():
                begun, saved = (
                    len(list(tmp_path.glob(f"ray.h5.partial/*/*.{kind}"))) for kind in ("begun", "npz")
                )
                if saved >= 2 and begun - saved == 2:
                    cluster.remove_node(second, allow_graceful=False)
                    return saved
                time.sleep(0.01)
            return None

        killed = thread.submit(kill_when_both_work)
        remote = embedkit.extract(data, picture_run, tmp_path / "ray.h5", batch_size=1, ray=cluster.address)
    assert 0 < killed.result() < 16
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

    assert table("ray", ray=cluster.address) == table("local")
