"""Sharing fits among threads and processes changes nothing but the time."""

import os
import pickle
import shutil
import signal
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
from embedkit.core import fullbatch, head, l1, minibatch
from embedkit.core.methods import dfr
from embedkit.core.partition import make_partition
from embedkit.core.result import run_method
from embedkit.core.threads import cores, own_threads, product, side_by_side, stop_if_abandoned
from embedkit.runs import crew, fitter
from embedkit.runs.crew import Crew
from embedkit.runs.fitter import Fitter, Fitting
from tests.makers import shortcut_features


def blas_threads():
    """Of NumPy's BLAS; SciPy may have loaded another."""
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    own = [library for library in libraries if "numpy" in Path(library["filepath"]).parent.name]
    return {library["num_threads"] for library in own or libraries}


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, "no helper took a job"
        time.sleep(0.01)


def meet(home, signal_file, fault, number, shared):
    """At home, waits until a helper has begun a job, so that some job surely runs there."""
    if os.getpid() == home:
        wait_for(signal_file)
    else:
        signal_file.touch()
        print("a stray line must not garble the answer")
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raises":
            raise MemoryError
    return number * shared, os.getpid()


@pytest.mark.parametrize("fault", [None, "killed", "raises"])
def test_a_crew_gives_every_result_in_order_whatever_befalls_a_helper(fault, tmp_path):
    team, jobs = Crew(10, 1), [partial(meet, os.getpid(), tmp_path / "begun", fault, n) for n in range(6)]
    with own_threads(2):
        values, pids = zip(*team.run(jobs), strict=True)
        again = [value for value, _ in team.run(jobs)]
    (helper,) = team.helpers
    team.dismiss()
    assert list(values) == again == [0, 10, 20, 30, 40, 50]
    assert (helper.process.pid in pids) == (fault is None)
    assert helper.process.returncode is not None


def test_a_helper_ends_with_its_input_even_in_a_job():
    helper = crew._Helper()
    assert helper._ask(600) is True
    crew._send((time.sleep, 1), helper.process.stdin)
    helper.process.stdin.close()
    assert helper.process.wait(60) == 0
    helper.stop()


def test_no_helper_starts_for_one_job_or_one_core():
    for granted, count in ((4, 1), (1, 4)):
        with own_threads(granted):
            team = Crew(-3, 8)
            assert list(team.run([abs] * count)) == [3] * count and not team.helpers


def test_a_probe_is_the_same_with_helpers(run_cache, monkeypatch, tmp_path):
    with own_threads(1):
        alone = embedkit.probe(run_cache)
    ask, run = crew._Helper._ask, crew._run

    def noted(helper, message):
        answer = ask(helper, message)
        if isinstance(message, tuple):
            (tmp_path / "answered").touch()
        return answer

    monkeypatch.setattr(fitter, "HELPERS_FROM_VALUES", 0)
    monkeypatch.setattr(crew._Helper, "_ask", noted)
    monkeypatch.setattr(crew, "_run", lambda *job: wait_for(tmp_path / "answered") or run(*job))
    with own_threads(3):
        shared = embedkit.probe(run_cache)
    assert shared.to_dict() == alone.to_dict() and shared.recommendation
    for one, other in zip(shared.results, alone.results, strict=True):
        assert np.array_equal(one.head.weight, other.head.weight)


def test_a_users_method_runs_here_with_blas_as_it_was(run_cache, monkeypatch):
    monkeypatch.setattr(fitter, "HELPERS_FROM_VALUES", 0)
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


@pytest.mark.parametrize("name", ["linear", "dfr", "afr", "group-dro", "auto"])
def test_a_head_is_the_same_on_any_number_of_threads(name, monkeypatch):
    features = shortcut_features(1200, classes=3)
    method = METHODS[name].using(steps=20) if name in ("afr", "group-dro") else METHODS[name]

    def fitted(threads):
        with own_threads(threads):
            return run_method(method, features, make_partition(features.rows, 1), 1).head

    whole = fitted(1)
    monkeypatch.setattr(minibatch, "THREAD_VALUES", 100)
    monkeypatch.setattr(dfr, "HELD_VALUES", 0)
    monkeypatch.setattr(l1, "THREAD_VALUES", 0)
    monkeypatch.setattr(fullbatch, "PIECE_WORK", 0)
    monkeypatch.setattr(fullbatch, "FEWEST_PIECE_ROWS", 50)
    monkeypatch.setattr(head, "BLOCK_VALUES", 1000)
    one, three = fitted(1), fitted(3)
    assert np.array_equal(one.weight, three.weight) and np.array_equal(one.bias, three.bias)
    assert np.mean(one.predict(features.values) == whole.predict(features.values)) > 0.99


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 4))
def test_a_product_in_pieces_is_the_product(rows, piece, threads):
    rng = np.random.default_rng(rows)
    left, right = rng.integers(9, size=(rows, 5)), rng.integers(9, size=(5, 3))
    with own_threads(threads):
        assert np.array_equal(product(left, right, piece), left @ right)


def test_threads_divide_the_cores_and_an_error_lifts_the_limit():
    with threadpool_limits(2, "blas"):
        with own_threads(6):
            assert side_by_side(lambda _: (cores(), blas_threads()), range(2)) == [(3, {1})] * 2
        with pytest.raises(ZeroDivisionError):
            side_by_side(lambda number: 1 / number, range(3))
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

    with own_threads(2), pytest.raises(KeyboardInterrupt):
        side_by_side(work, range(2))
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
    monkeypatch.setattr(fitter, "has_gpu", lambda: gpu)
    rows = shortcut_features(12_000, 128, classes=classes).rows
    features = embedkit.core.result.Features(np.broadcast_to(np.float32(0), (len(rows), 2048)), rows)
    fit = Fitting(run_method, METHODS[name], make_partition(rows, 1), 1)
    assert Fitter(features, asked, "auto").device_for(fit) == expected
