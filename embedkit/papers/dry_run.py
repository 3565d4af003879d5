"""What a plan will take: its jobs, its downloads and its disk. It needs no benchmark to be present."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from embedkit.catalog.backbones import licence_of
from embedkit.papers.ablations import Ablation
from embedkit.papers.jobs import finished_run
from embedkit.papers.plan import Model, Plan, Probe, known_backbone, width_and_bytes
from embedkit.report.console import table
from embedkit.store.results_file import FILE_NAME
from embedkit.store.run import EARLY_PERCENTS

FLOAT_BYTES = 4
ROW_BYTES = 100  # a cached row's id, labels, digest and checksum
RESULT_BYTES = 30_000


def describe_plan(plan: Plan, folder: Path) -> dict[str, Any]:
    """A plan's jobs and downloads with their sizes in bytes, as plain values.

    A size that the catalog does not know is None, and is left out of the totals.

    Args:
        plan: What would run.
        folder: The jobs' folder, in which finished jobs are looked for.
    """
    jobs = [job for model, probes in plan.jobs() for job in _jobs(model, probes, folder)]
    downloads = [*_datasets(plan), *_weights(plan)]
    return {
        "recipe": plan.recipe.name,
        "jobs": jobs,
        "downloads": downloads,
        "download_bytes": sum(item["bytes"] or 0 for item in downloads),
        "job_bytes": sum(job["bytes"] or 0 for job in jobs if not job["found"]),
    }


def _jobs(model: Model, probes: list[Probe], folder: Path) -> Iterator[dict[str, Any]]:
    dataset, sizes = model.dataset, width_and_bytes(model.spec.name)

    def job(verb: str, what: str, path: Path | None, found: object, size: int | None) -> dict[str, Any]:
        where = {"dataset": dataset.name, "model": model.title, "path": path and str(path)}
        return {"verb": verb, "what": what, **where, "found": bool(found), "bytes": size}

    if training := model.training:
        path = folder / model.stem if dataset.present else None
        size = sizes and sizes[1] * (1 + len(EARLY_PERCENTS))
        yield job("train", f"{training.epochs} epochs", path, path and finished_run(path), size)
    if probes:
        path = folder / model.cache if dataset.present else None
        size = sizes and dataset.size * (sizes[0] * FLOAT_BYTES + ROW_BYTES)
        yield job("extract", f"{dataset.size:,} rows", path, path and path.exists(), size)
    for probe in probes:
        path = folder / probe.folder if dataset.present else None
        yield job("probe", _words(probe), path, path and (path / FILE_NAME).exists(), RESULT_BYTES)


def _words(probe: Probe) -> str:
    usual = asdict(Ablation())
    changed = [f"{name} {value}" for name, value in asdict(probe.ablation).items() if value != usual[name]]
    return ", ".join([probe.method.name, *changed, f"seed {probe.seed}"])


def _datasets(plan: Plan) -> Iterator[dict[str, Any]]:
    for dataset in plan.datasets:
        if dataset.benchmark and not dataset.present:
            benchmark = dataset.benchmark
            size = sum(download.size or 0 for download in benchmark.downloads)
            how = f"embedkit download {benchmark.name}"
            yield {"name": benchmark.title, "bytes": size, "how": how, "licence": benchmark.licence}


def _weights(plan: Plan) -> Iterator[dict[str, Any]]:
    for name in dict.fromkeys(cell.model.spec.name for cell in plan.cells if not cell.model.spec.checkpoint):
        if not Path(name).expanduser().is_dir():
            sizes, known = width_and_bytes(name), known_backbone(name)
            licence = known.licence if known else licence_of(name)
            yield {
                "name": name,
                "bytes": sizes and sizes[1],
                "how": "on first use, unless cached",
                "licence": licence,
            }


def dry_run_view(description: Mapping[str, Any]) -> RenderableType:
    """The jobs, downloads and totals, as tables for the terminal.

    Args:
        description: What `describe_plan` returned.
    """
    jobs, downloads = description["jobs"], description["downloads"]
    parts: list[RenderableType] = []
    if jobs:
        parts.append(table(["dataset", "model", "job", "on disk", "disk"], _job_lines(jobs), left=4))
    if downloads:
        lines = ([d["name"], d["how"], d["licence"] or "?", _size_in_words([d["bytes"]])] for d in downloads)
        parts.append(table(["download", "how", "terms", "size"], lines, left=3))
    verbs = ", ".join(f"{count} {verb}" for verb, count in Counter(job["verb"] for job in jobs).items())
    found = sum(job["found"] for job in jobs)
    lines_below = [
        f"{description['recipe']}: {len(jobs)} jobs"
        + f" ({verbs}), {found} of them on disk" * bool(jobs)
        + ".",
        f"Disk needed: about {decimal(description['job_bytes'])} for the jobs and "
        f"{decimal(description['download_bytes'])} of downloads. Unpacking an archive needs its size again.",
    ]
    if any(item["bytes"] is None for item in (*jobs, *downloads)):
        lines_below.append("Sizes marked ? are not known, and not counted.")
    if found:
        lines_below.append("A job on disk is repeated only if its inputs have changed.")
    return Group(*parts, *map(Text, lines_below))


def _job_lines(jobs: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    """A line for each training and extraction, and one for all probes of a cache."""
    for names, of_model in groupby(jobs, lambda job: [job["dataset"], job["model"]]):
        for verb, run in groupby(of_model, lambda job: job["verb"]):
            alike = list(run)
            counts = Counter(job["what"].partition(", ")[0] for job in alike)
            what = ", ".join(name + f" × {count}" * (count > 1) for name, count in counts.items())
            found = f"{sum(job['found'] for job in alike)}/{len(alike)}"
            yield [*names, f"{verb}: {what}", found, _size_in_words([job["bytes"] for job in alike])]
            names = ["", ""]


def _size_in_words(sizes: Sequence[int | None]) -> str:
    return "?" if None in sizes else decimal(sum(filter(None, sizes)))
