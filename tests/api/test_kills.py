"""Killed or interrupted at random moments, each verb resumes to the uninterrupted run's result.

EMBEDKIT_KILLS=100 kills `extract` that often, and the other verbs a fifth as often.
"""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import embedkit
from embedkit import EmbedkitError
from embedkit.store.run import open_run

KILLS = int(os.environ.get("EMBEDKIT_KILLS", "5"))

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")

# Children fork from a process that has imported all this, so the signals land in the work and not in the imports.
PROCESSES = multiprocessing.get_context("forkserver" if sys.platform != "win32" else None)
PROCESSES.set_forkserver_preload(
    [
        __name__,
        "embedkit.models.extract",
        "embedkit.models.train",
        "embedkit.models.loaders.timm",
        "torch._dynamo",
        "matplotlib.pyplot",
    ]
)


def child(arguments):
    from embedkit.cli import main
    from embedkit.models import extract as passes
    from embedkit.models import train as training

    passes.SHARD_SECONDS = training.SAVE_EVERY_SECONDS = 0  # as many writes as possible to be caught in
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    main(arguments)


def launch(arguments, stop_after=None, how=signal.SIGKILL):
    """Returns whether the command was stopped before it finished, and how long it ran."""
    process = PROCESSES.Process(target=child, args=([str(argument) for argument in arguments],))
    process.start()
    start = time.monotonic()
    process.join(stop_after or 600)
    if process.is_alive():
        os.kill(process.pid, how)
        process.join(600)
    assert process.exitcode == 0 or (stop_after and process.exitcode is not None)
    return process.exitcode != 0, time.monotonic() - start


def survive(arguments, read, folder, kills):
    """Kill the command `kills` times, then Ctrl-C it. Its output is refused or whole, and whole once resumed."""
    _, duration = launch([*arguments, "-o", folder / "whole"])
    expected, rng, landed = read(folder / "whole"), np.random.default_rng(0), 0
    for attempt in range(10 + 5 * kills):
        output = folder / str(attempt)
        how = signal.SIGINT if landed >= kills else signal.SIGKILL
        stopped, elapsed = launch([*arguments, "-o", output], rng.uniform(0.05, 1) * duration, how)
        duration = duration if stopped else elapsed
        try:
            left = read(output)
        except EmbedkitError:
            pass
        else:
            np.testing.assert_equal(left, expected)
        launch([*arguments, "-o", output])
        np.testing.assert_equal(read(output), expected)
        if (landed := landed + stopped) == kills + 1 + kills // 10:
            return
    pytest.fail(f"only {landed} signals arrived in time")


def test_extract(pictures, picture_run, tmp_path):
    def read(path):
        cache = embedkit.open_cache(path)
        return cache.values[:], dict(cache.about.early_logits), cache.about.rows.ids

    survive(
        ["extract", pictures, "-b", picture_run, "--batch-size", 2, "--device", "cpu"], read, tmp_path, KILLS
    )


def test_train(pictures, tiny_resnet, tmp_path):
    def read(path):
        if not (run := open_run(path)).finished:
            raise EmbedkitError("unfinished")
        return [
            load_file(file) for file in (run.model / "model.safetensors", *run.early.values())
        ], run.history()

    survive(
        ["train", pictures, "-b", tiny_resnet, "--epochs", 3, "--batch-size", 8, "--device", "cpu"],
        read,
        tmp_path,
        KILLS // 5,
    )


def test_probe(run_cache, tmp_path):
    def read(path):
        return [(result.to_dict(), result.head.weight) for result in embedkit.read_results(path).results]

    survive(["probe", run_cache, "-m", "erm", "-m", "dfr-sgd", "--seeds", 1], read, tmp_path, KILLS // 5)


def test_reproduce(pictures, tiny_resnet, tmp_path):
    def read(path):
        if not (tables := list(path.glob("*.csv"))):
            raise EmbedkitError("not there")
        return tables[0].read_text()

    own = ["--data", pictures, "--attribute", "tint", "-b", tiny_resnet, "--epochs", 1, "--seeds", 1]
    survive(["reproduce", "labonte-table16", *own, "--device", "cpu"], read, tmp_path, KILLS // 5)


def test_export(run_cache, tmp_path):
    def read(path):
        if not path.exists():
            raise EmbedkitError("not there")
        return load_file(path / "model.safetensors"), sorted(file.name for file in path.iterdir())

    embedkit.probe(run_cache, ["dfr"], seeds=[1], output=tmp_path / "results")
    survive(["export", tmp_path / "results"], read, tmp_path, KILLS // 5)
