"""Whole commands and Python calls, on small and large inputs."""

from functools import partial
from pathlib import Path

import numpy as np

import embedkit
from benchmarks.speed import inputs
from benchmarks.speed.measure import Bench, Cost, command, evict, heading, memory_taken, ratio, row, seconds
from embedkit.catalog.methods import METHODS
from embedkit.files import remove

CELEBA, TEN_CELEBAS = (160_000, 20_000, 20_000), (1_600_000, 200_000, 200_000)
CACHES = {
    "Waterbirds": ((4795, 1199, 5794), 2048, 2),
    "CelebA": (CELEBA, 2048, 2),
    "MultiNLI": ((206_000, 82_000, 124_000), 768, 3),
    "Waterbirds, 100 classes": ((4795, 1199, 5794), 2048, 100),
}
GROWTH_METHODS = {
    2: ("erm", "linear", "class-balanced", "dfr", "self", "auto"),
    100: ("linear", "class-balanced", "self", "auto"),  # dfr would be 2,700 fits of a few seconds each
}
MEMORY_LEFT = 4 << 30


def probe_command(bench: Bench, cache: Path, name: str) -> Cost:
    options = ("-m", name, "--seeds", 1, "--no-recommend", "-o", bench.work / "results")
    return command("probe", cache, *options)


def methods(bench: Bench) -> None:
    heading("Seconds for one seed of each method, as Python call / command", "Method", *CACHES)
    caches = [inputs.cache(bench, *shape) for shape in CACHES.values()]
    for name in METHODS:
        times = [
            (
                seconds(partial(embedkit.probe, cache, [name], seeds=[1], recommend=False)),
                probe_command(bench, cache, name).seconds,
            )
            for cache in caches
        ]
        row(f"`{name}`", *(f"{call:.2f} / {whole:.2f}" for call, whole in times))


def usual(bench: Bench) -> None:
    heading(
        "Seconds of `probe` with no options: nine methods, three seeds and a recommendation",
        "Size",
        "Python call",
        "Command",
    )
    for size in ("Waterbirds", "CelebA"):
        cache = inputs.cache(bench, *CACHES[size])
        row(
            size,
            seconds(partial(embedkit.probe, cache)),
            command("probe", cache, "-o", bench.work / "results").seconds,
        )


def discovery(bench: Bench) -> None:
    heading(
        "Seconds with no attribute labels",
        "Size",
        "Slices",
        "`discover` call",
        "`discover` command",
        "`probe` command",
    )
    for size in ("Waterbirds", "Waterbirds, 100 classes", "CelebA"):
        cache = inputs.cache(bench, *CACHES[size], cue=False)
        row(
            size,
            len(embedkit.discover(cache).slices),
            seconds(partial(embedkit.discover, cache)),
            command("discover", cache).seconds,
            command("probe", cache, "-o", bench.work / "results").seconds,
        )


def _from_disk(bench: Bench, cache: Path, name: str) -> Cost:
    evict(cache)
    return probe_command(bench, cache, name)


def growth(bench: Bench) -> None:
    heading(
        "Seconds of `probe` from the disk, with all but 4 GiB of the machine's memory taken",
        *(
            "Method",
            "Classes",
            "200,000 × 2,048 (1.6 GB)",
            "2,000,000 × 2,048 (16 GB)",
            "Growth",
            "GB read of the 16",
        ),
    )
    for classes, names in GROWTH_METHODS.items():
        caches = [inputs.cache(bench, sizes, 2048, classes) for sizes in (CELEBA, TEN_CELEBAS)]
        with memory_taken(but=MEMORY_LEFT):
            for name in names:
                small, large = (_from_disk(bench, cache, name) for cache in caches)
                growth = ratio(large.seconds / small.seconds)
                row(f"`{name}`", classes, small.seconds, large.seconds, growth, large.gigabytes_read)
        remove(caches[1])


def reruns(bench: Bench) -> None:
    heading("`extract` as a command: ResNet-18 at 96 px", "Job", "Seconds", "Peak MB")
    model, output = inputs.timm_model(bench, "resnet18.tv_in1k"), bench.work / "reruns.h5"
    for job, count, fresh in (
        ("200 pictures", 200, True),
        ("2,000 pictures", 2000, True),
        ("20,000 pictures", 20_000, True),
        ("The same again", 20_000, False),
        ("With 1% more rows", 20_200, False),
    ):
        if fresh:
            remove(output)
        row(
            job,
            *command(
                "extract",
                inputs.pictures(bench, count),
                "-b",
                model,
                "--image-size",
                96,
                "--device",
                bench.device,
                "-o",
                output,
            )[:2],
        )


def verbs(bench: Bench) -> None:
    heading("Seconds for each verb on 200 pictures: ResNet-18 at 96 px", "Verb", "Command", "Python call")
    data, model, out = (
        inputs.pictures(bench, 200),
        inputs.timm_model(bench, "resnet18.tv_in1k"),
        bench.work / "verbs",
    )
    run, cache, results, repaired, array = (
        out / name for name in ("run", "x.h5", "results", "repaired", "x.npy")
    )
    unlabelled = data.with_name("unlabelled.csv")
    lines = data.read_text().splitlines()
    unlabelled.write_text(
        "\n".join(f"{line.split(',')[0]},,,val" if n % 8 == 2 else line for n, line in enumerate(lines))
    )
    remove(out)
    out.mkdir()
    np.save(array, np.random.default_rng(0).random((200, 512)))
    row("`--help`", min(command("--help").seconds for _ in range(5)), "")
    for arguments, output, call in (
        (["list", "methods"], None, lambda: embedkit.list_catalog("methods")),
        (["inspect", data], None, lambda: embedkit.inspect(data)),
        (["import", array, data], cache, lambda: embedkit.import_features(array, data, cache)),
        (
            ["train", unlabelled, "-b", model, "--image-size", 96, "--epochs", 1],
            run,
            lambda: embedkit.train(unlabelled, model, run, image_size=96, epochs=1),
        ),
        (["extract", unlabelled, "-b", run], cache, lambda: embedkit.extract(unlabelled, run, cache)),
        (
            ["annotate", cache, "-n", 20],
            out / "todo.csv",
            lambda: embedkit.annotate(cache, 20, out / "todo.csv"),
        ),
        (["probe", cache], results, lambda: embedkit.probe(cache, output=results)),
        (
            ["report", results],
            out / "report.html",
            lambda: embedkit.write_report(results, out / "report.html"),
        ),
        (
            ["export", results, "--method", "dfr"],
            repaired,
            lambda: embedkit.export(results, repaired, method="dfr"),
        ),
        (["predict", repaired, data], out / "p.csv", lambda: embedkit.predict(repaired, data, out / "p.csv")),
        (
            ["reproduce", "labonte-table4", "--dry-run"],
            None,
            lambda: embedkit.reproduce("labonte-table4", dry_run=True),
        ),
    ):
        times = []
        for work in (partial(command, *arguments, *(["-o", output] if output else [])), call):
            if output:
                remove(output)
            times.append(seconds(work))
        row(f"`{arguments[0]}`", *times)
