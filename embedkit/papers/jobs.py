"""Running a plan's jobs. A finished job is reused if its inputs have not changed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

import embedkit
from embedkit.api.extract import extract
from embedkit.api.probe import probe
from embedkit.api.train import train
from embedkit.config import Compute, FeatureOptions, Hardware, ModelOptions
from embedkit.core.features import partition_of
from embedkit.core.groups import groups_of
from embedkit.core.splits import Partition
from embedkit.digests import fingerprint
from embedkit.errors import EmbedkitError
from embedkit.models.ray import ray_workers
from embedkit.papers.ablations import share_in, worst_groups
from embedkit.papers.plan import Model, Plan, Probe
from embedkit.progress import log
from embedkit.selection.evaluation import Result
from embedkit.store.cache import Cache
from embedkit.store.results import Results
from embedkit.store.results_file import FILE_NAME, read_results
from embedkit.store.run import Run, is_run, open_run


@dataclass(frozen=True)
class Outcome:
    """What one probe found.

    Attributes:
        figures: The values by metric. Accuracies and shares are fractions.
        worst: The names of the worst groups, if the recipe needs them.
        notes: The caveats and notes of its results.
    """

    figures: dict[str, float | None]
    worst: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Done:
    """What a plan's jobs have produced.

    Attributes:
        runs: The finished trainings, by the model's key.
        outcomes: The finished probes, by the probe's key.
        failures: A message for each job that failed.
    """

    runs: dict[str, Run] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Log and record an `EmbedkitError` instead of raising it, so that one failed job does not stop the others.

        Args:
            what: The job's name, for the message.
        """
        try:
            yield
        except EmbedkitError as error:
            log.warning("Failed: %s: %s", what, error)
            self.failures.append(f"{what}: {error}")


def finished_run(folder: Path) -> Run | None:
    """The training run in a folder. None if there is none or it is unfinished.

    Args:
        folder: The folder, which need not exist.
    """
    return run if is_run(folder) and (run := open_run(folder)).finished else None


def run_jobs(plan: Plan, folder: Path, ray: str | None = None) -> Done:
    """Run each model with its probes, and return what they produced.

    Args:
        plan: What to run.
        folder: Where the runs, caches and results are kept.
        ray: Ray's address, to run the models in parallel. None runs them one after another in this process.
    """
    jobs, done = plan.jobs(), Done()
    calls = [(f"{number}/{len(jobs)}", *job, plan, folder) for number, job in enumerate(jobs, 1)]
    with ray_workers(ray, plan.choices.device) if ray else nullcontext() as workers:
        for part in workers.each(_run_model, calls) if workers else starmap(_run_model, calls):
            done.runs.update(part.runs)
            done.outcomes.update(part.outcomes)
            done.failures.extend(part.failures)
    return done


def _run_model(place: str, model: Model, probes: list[Probe], plan: Plan, folder: Path) -> Done:
    done, title = Done(), f"{model.dataset.title}, {model.title}"
    log.info("[%s] %s", place, title)
    with done.attempt(title):
        cache = _prepare(model, bool(probes), plan, folder, done)
        for job in probes:
            assert cache
            with done.attempt(title):
                done.outcomes[job.key] = _outcome(job, cache, plan, folder)
    return done


def _prepare(model: Model, wants_cache: bool, plan: Plan, folder: Path, done: Done) -> Cache | None:
    """Train the model if it is to be fine-tuned, and extract its features if a probe needs them."""
    data, spec, choices = model.dataset.data, model.spec, plan.choices
    backbone: str | Path = spec.name
    features = spec.only(FeatureOptions)
    if model.training:
        backbone, features = folder / model.stem, {}
        options = spec.only(ModelOptions) | choices.only(Hardware) | asdict(model.training)
        done.runs[model.key] = finished_run(backbone) or train(data, spec.name, backbone, **options)
    return (
        extract(data, backbone, folder / model.cache, **features, **choices.only(Compute))
        if wants_cache
        else None
    )


def _outcome(job: Probe, cache: Cache, plan: Plan, folder: Path) -> Outcome:
    if job.model.dataset.benchmark:  # the published figures use every row, copies included
        rows = replace(cache.about.rows, clusters=np.arange(len(cache.about.rows)))
        cache = replace(cache, about=replace(cache.about, rows=rows))
    features, standard = cache.features, job.model.dataset.standard
    whole = partition_of(features, job.seed)
    worst: tuple[str, ...] = ()
    if job.ablation.worst_share is not None or "worst_group_share" in plan.recipe.metrics:
        worst = standard.worst_groups if standard else worst_groups(features, whole)
    partition = job.ablation.apply(whole, features.rows, job.seed, worst)
    results = _results(job, cache, partition, folder / job.folder, plan.choices.device)
    (result,) = results.results
    figures = _figures(result)
    if worst:
        rows, pool = features.rows, partition.pool
        picked = set(result.picked.ids) if result.picked else None
        fitted = pool if picked is None else pool[[name in picked for name in rows.ids[pool]]]
        figures |= {
            "worst_group_share": share_in(rows, fitted, worst),
            "pool_worst_share": share_in(rows, pool, worst),
            "train_worst_share": share_in(rows, whole.erm, worst),
            "balanced_worst_share": len(worst) / len(groups_of(rows).names),
        }
    return Outcome(figures, worst, (*results.caveats, *results.notes))


def _results(job: Probe, cache: Cache, partition: Partition, folder: Path, device: str) -> Results:
    """The stored results if they come from the same request, or else those of a new probe."""
    roles = partition.roles(len(cache.about.rows))
    request = fingerprint(
        job.key, cache.identity, cache.checksum, roles.tobytes().hex(), embedkit.__version__
    )
    if (folder / FILE_NAME).exists():
        stored = read_results(folder)
        if stored.cache["provenance"].get("recipe_job") == request:
            return stored
    provenance: dict[str, Any] = {
        **cache.about.provenance,
        "recipe_job": request,
        "ablation": asdict(job.ablation),
    }
    seen = replace(cache, about=replace(cache.about, roles=roles, provenance=provenance))
    # The papers judge by every group of all of val.
    return probe(
        seen, [job.method], seeds=[job.seed], device=device, output=folder, target="none", min_group_size=1
    )


def _figures(result: Result) -> dict[str, float | None]:
    return {
        "worst_group_accuracy": result.test.worst_group_accuracy,
        "mean_accuracy": result.test.mean_accuracy,
        "train_weighted_accuracy": result.test.train_weighted_accuracy,
        "selected_rows_accuracy": result.picked.accuracy if result.picked else None,
        "class_labels": result.labels_used["class"],
        "attribute_labels": result.labels_used["attribute"],
    }
