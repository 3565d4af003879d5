"""What a plan will take: its jobs, its downloads and its disk. It needs no benchmark to be present."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from embedkit.catalog.backbones import licence_of
from embedkit.catalog.protocol import known_backbone, width_and_bytes
from embedkit.core.ablations import Ablation
from embedkit.runs.reproduce.jobs import finished_run
from embedkit.runs.reproduce.plan import Model, Plan, Probe
from embedkit.store.results import FILE_NAME
from embedkit.store.run import EARLY_PERCENTS

FLOAT_BYTES = 4
ROW_BYTES = 100  # a cached row's id, labels, digest and checksum
RESULT_BYTES = 30_000


def outlook(plan: Plan, folder: Path) -> dict[str, Any]:
    """Plain values. A size that the catalog does not know is None, and is left out of the totals."""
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
