"""Sharing fits among threads and processes changes nothing but the time."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import embedkit
from embedkit.catalog.methods import METHODS
from embedkit.core.features import Features
from embedkit.core.splits import make_partition
from embedkit.core.threads import cores, product, stop_if_abandoned, thread_budget, thread_map
from embedkit.selection import scheduler
from embedkit.selection.evaluation import run_method
from embedkit.selection.scheduler import FitJob, Scheduler
from embedkit.selection.workers import WorkerPool
from tests.makers import shortcut_features


def blas_threads():
    """Of NumPy's BLAS; SciPy may have loaded another."""
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    own = [library for library in libraries if "numpy" in Path(library["filepath"]).parent.name]
    return {library["num_threads"] for library in own or libraries}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def meet(home, signal_file, fault, number, shared):
    """At home, waits until a worker has begun a job, so that some job surely runs there."""
    if os.getpid() == home:
        wait_until(signal_file.exists)
    else:
        signal_file.touch()
        print("a stray line must not garble the answer")
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raises":
            raise MemoryError
    return number * shared, os.getpid()


@pytest.mark.parametrize("fault", [None, "killed", "raises"])
def test_a_pool_gives_every_result_in_order_even_if_a_worker_fails(fault, tmp_path):
    pool, jobs = (
        WorkerPool(10, 1),
        [partial(meet, os.getpid(), tmp_path / "begun", fault, n) for n in range(6)],
    )
    with thread_budget(2):
        values, pids = zip(*pool.run(jobs), strict=True)
        again = [value for value, _ in pool.run(jobs)]
    pool.close()
    assert list(values) == again == [0, 10, 20, 30, 40, 50]
    assert (len(set(pids)) == 2) == (fault is None)
    assert [pid for pid in set(pids) if is_running(pid)] == [os.getpid()]


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


def sleep_with_a_mark(folder, shared):
    (folder / str(os.getpid())).touch()
    time.sleep(600)


def test_a_worker_does_not_outlive_a_parent_that_is_killed(tmp_path):
    code = (
        f"from functools import partial; from pathlib import Path; from {__name__} import *\n"
        f"with thread_budget(2): list(WorkerPool(0, 1).run([partial(sleep_with_a_mark, Path({str(tmp_path)!r}))] * 2))"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as parent:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        parent.kill()
    wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()))


def test_one_job_or_one_core_starts_no_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    for granted, count in ((4, 1), (1, 4)):
        with thread_budget(granted):
            assert list(WorkerPool(-3, 8).run([abs] * count)) == [3] * count


def wait_for_a_worker(home, signal_file, task):
    meet(home, signal_file, None, 0, 0)
    return embedkit.Fit(task.own_head())


def test_a_probe_is_the_same_with_workers(run_cache, monkeypatch, tmp_path):
    waiting = embedkit.Method(
        "waiting", "", partial(wait_for_a_worker, os.getpid(), tmp_path / "begun"), parallel=True
    )
    methods = [waiting, *(method for method in METHODS.values() if method.default)]
    monkeypatch.setattr(scheduler, "WORKERS_FROM_VALUES", 0)
    with thread_budget(3):
        shared = embedkit.probe(run_cache, methods)
    with thread_budget(1):
        alone = embedkit.probe(run_cache, methods)
    assert shared.to_dict() == alone.to_dict() and shared.recommendation
    for one, other in zip(shared.results, alone.results, strict=True):
        assert np.array_equal(one.head.weight, other.head.weight)


def test_a_users_method_runs_here_with_blas_as_it_was(run_cache, monkeypatch):
    monkeypatch.setattr(scheduler, "WORKERS_FROM_VALUES", 0)
    seen = []

    def fit(task):
        seen.append((threading.current_thread(), blas_threads()))
        return embedkit.Fit(task.own_head())

    with threadpool_limits(2, "blas"):
        embedkit.probe(run_cache, ["retrain", embedkit.Method("own", "", fit)], recommend=False)
        assert seen == [(threading.current_thread(), {2})] * 3 and blas_threads() == {2}


def test_features_pickle_as_their_file_and_never_as_its_successor(run_cache, tmp_path):
    values = embedkit.open_cache(shutil.copy(run_cache, tmp_path / "x.h5")).values
    pickled = pickle.dumps(values)
    assert len(pickled) < 1000 and np.array_equal(pickle.loads(pickled)[:], values[:])
    shutil.move(shutil.copy(run_cache, tmp_path / "new.h5"), tmp_path / "x.h5")
    with pytest.raises(embedkit.EmbedkitError, match="replaced"):
        pickle.loads(pickled)


@pytest.fixture(scope="module")
def large_features():
    """Large enough that every solver cuts its work into pieces."""
    return shortcut_features(9000, 1024, classes=12)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "linear",
            {"epochs": 1, "rates": (0.01, 0.003, 0.001, 0.0003), "decays": (0, 1e-5, 1e-4, 1e-3, 0.01, 0.1)},
        ),
        ("logistic", {"c": 0.01}),
        ("dfr", {"cs": 0.01, "repeats": 2}),
        ("afr", {"steps": 5}),
        ("group-dro", {"steps": 5}),
        ("auto", {}),
    ],
)
def test_a_head_is_the_same_on_any_number_of_threads(name, settings, large_features):
    def fitted(threads):
        with thread_budget(threads):
            partition = make_partition(large_features.rows, 1)
            return run_method(METHODS[name].using(**settings), large_features, partition, 1).head

    one, three = fitted(1), fitted(3)
    assert np.array_equal(one.weight, three.weight) and np.array_equal(one.bias, three.bias)


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 4))
def test_a_product_in_pieces_is_the_product(rows, piece, threads):
    rng = np.random.default_rng(rows)
    left, right = rng.integers(9, size=(rows, 5)), rng.integers(9, size=(5, 3))
    with thread_budget(threads):
        assert np.array_equal(product(left, right, piece), left @ right)


def test_threads_divide_the_cores_and_an_error_lifts_the_limit():
    with threadpool_limits(2, "blas"):
        with thread_budget(6):
            assert thread_map(lambda _: (cores(), blas_threads()), range(2)) == [(3, {1})] * 2
        with pytest.raises(ZeroDivisionError):
            thread_map(lambda number: 1 / number, range(3))
        assert blas_threads() == {2} and cores() == 2


def test_an_interrupt_stops_the_other_threads():
    begun, ran_out = threading.Event(), []

    def work(number):
        if number == 0:
            begun.wait(60)
            raise KeyboardInterrupt
        begun.set()
        for _ in range(3000):
            stop_if_abandoned()
            time.sleep(0.01)
        ran_out.append(number)

    with thread_budget(2), pytest.raises(KeyboardInterrupt):
        thread_map(work, range(2))
    assert begun.is_set() and not ran_out


@pytest.mark.parametrize(
    ("name", "classes", "gpu", "asked", "expected"),
    [
        ("linear", 100, True, "auto", "cuda"),
        ("linear", 100, False, "auto", "cpu"),
        ("linear", 100, True, "cpu", "cpu"),
        ("linear", 2, True, "auto", "cpu"),
        ("dfr", 100, True, "auto", "cpu"),
    ],
)
def test_auto_takes_a_gpu_only_for_a_long_sweep(name, classes, gpu, asked, expected, monkeypatch):
    monkeypatch.setattr(scheduler, "has_gpu", lambda: gpu)
    rows = shortcut_features(12_000, 128, classes=classes).rows
    features = Features(np.broadcast_to(np.float32(0), (len(rows), 2048)), rows)
    fit = FitJob(run_method, METHODS[name], make_partition(rows, 1), 1)
    assert Scheduler(features, asked, "auto").device_for(fit) == expected
