"""`probe`: run methods on a cache, score them, and recommend one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.methods import COMPARED, find_method
from embedkit.catalog.standing import CURRENT, PREFERRED
from embedkit.core.decide import Jury, Predictions, predict_fold
from embedkit.core.partition import Partition, make_partition
from embedkit.core.result import Features, Result, run_method
from embedkit.core.task import Method, Unsuited
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.progress import log
from embedkit.runs.fitter import Fitter, Fitting
from embedkit.runs.notes import notes_on
from embedkit.store.cache import Cache, open_cache, work_folder
from embedkit.store.results import Results, write_results

FEWEST_JURORS = 10  # labelled val rows


def probe(
    cache: str | Path | Cache,
    methods: Sequence[str | Method] = (),
    *,
    seeds: Sequence[int] = (),
    settings: Mapping[str, Any] | None = None,
    attributes: Sequence[str] = (),
    labels: Any = (),
    encoding: str = "utf-8",
    recommend: bool = True,
    choose_by: str = "auto",
    device: str = "auto",
    output: str | Path | None = None,
) -> Results:
    """Run each method with each seed, and save the results in the folder `output` if one is given.

    With no `methods`, the usual ones run as far as the cache allows. With no `seeds`, each method has its own.
    A key of `settings` is NAME, for every method that has it, or METHOD.NAME. `attributes` narrows the groups
    to some of the cache's attributes. `labels` are answers to `annotate`: a file or table, or a list of them.
    Where several methods run, one is recommended; that costs three more fits of each.
    """
    with Probing(cache, methods, seeds, settings, attributes, labels, encoding, choose_by, device) as probing:
        results = probing.results()
        if recommend and len(results.methods) > 1:
            results = probing.with_recommendation(results, probing.hear(results))
    if output is not None:
        write_results(Path(output), results)
    return results


class Probing:
    """One cache with its answers filled in, and the methods to run on it."""

    def __init__(
        self,
        cache: str | Path | Cache,
        methods: Sequence[str | Method] = (),
        seeds: Sequence[int] = (),
        settings: Mapping[str, Any] | None = None,
        attributes: Sequence[str] = (),
        labels: Any = (),
        encoding: str = "utf-8",
        choose_by: str = "auto",
        device: str = "auto",
    ) -> None:
        self.cache = cache = cache if isinstance(cache, Cache) else open_cache(cache)
        if work_folder(cache.path).exists():
            log.warning(
                "A newer extraction into %s is unfinished; this is the cache from before it.", cache.path
            )
        # Partitions are made without the answers, so that every answered row stays in the pool.
        self.unanswered = self.features = with_attributes(cache.features, attributes)
        self.answered = np.empty(0, int)
        if not (labels is None or (isinstance(labels, list | tuple) and not labels)):
            from embedkit.store.answers import read_answers  # which loads pyarrow

            answers = read_answers(cache, labels, encoding)
            self.features = with_attributes(replace(cache.features, rows=answers.rows), attributes)
            self.answered = answers.answered
            if not len(self.answered):
                log.warning("The answers give no unlabelled row a class. Were they saved?")
            else:
                log.info("The answers give %d rows a class.", len(self.answered))
        _require_test_rows(cache, self.features)
        self.asked = [methods] if isinstance(methods, str | Method) else methods
        found = [find_method(method) for method in dict.fromkeys(self.asked or COMPARED)]
        self.methods = {method.name: method for method in configured(found, settings or {})}
        self.seeds, self.fitter = seeds, Fitter(self.features, device, choose_by)

    def __enter__(self) -> "Probing":
        return self

    def __exit__(self, *_: object) -> None:
        self.fitter.crew.dismiss()

    def results(self) -> Results:
        results, skipped = self._run()
        cache, rows = self.cache, self.features.rows
        test = rows.in_split("test")
        grouped_by = tuple(name for name, column in rows.attributes.items() if column.known[test].any())
        source = {
            "path": str(cache.path.resolve()),
            "identity": cache.identity,
            "provenance": cache.about.provenance,
            "answers": len(self.answered),
        }
        notes = notes_on(self.features, results, grouped_by)
        return Results(tuple(results), rows.classes, grouped_by, source, skipped, notes)

    def _run(self) -> tuple[list[Result], dict[str, str]]:
        seeds = {name: dict.fromkeys(self._seeds(method)) for name, method in self.methods.items()}
        partitions = {seed: partition_of(self.unanswered, seed) for seed in set().union(*seeds.values())}
        fits = [
            Fitting(run_method, self.methods[name], partitions[seed], seed)
            for name in seeds
            for seed in seeds[name]
        ]
        outcomes: dict[Fitting, Result] = {}
        skipped: dict[str, str] = {}
        for fit, outcome in self.fitter.run("Probing", fits):
            if not isinstance(outcome, Unsuited):
                outcomes[fit] = outcome
            elif self.asked:
                raise Unsuited(f"{self.cache.path}: {outcome}")
            else:
                skipped.setdefault(fit.method.name, str(outcome))
        results = [outcomes[fit] for fit in fits if fit.method.name not in skipped]
        if not results:
            raise EmbedkitError("\n  ".join([f"No method can run on {self.cache.path}:", *skipped.values()]))
        return results, skipped

    def _seeds(self, method: Method) -> Sequence[int]:
        return self.seeds or method.seeds

    def jury(self, seed: int = 0) -> Jury:
        """Answered rows were picked for being hard, so they stand for no group and do not judge."""
        return Jury.of(self.features, partition_of(self.unanswered, seed), unfit=self.answered)

    def hear(self, results: Results) -> "Hearing":
        """The out-of-fold predictions of the current head and of each method that has results."""
        hearing = Hearing(self.jury())
        if len(hearing.jury.rows) < FEWEST_JURORS:
            return hearing
        listed = [self.methods[name] for name in results.methods]
        heard = self._hear(listed)
        for name in CURRENT:
            if name not in self.methods:
                heard |= self._hear([find_method(name)])
            if name in heard:
                hearing.heard[name] = heard[name]
                break
        hearing.heard.update(heard)
        return hearing

    def _hear(self, methods: Sequence[Method]) -> dict[str, Predictions]:
        """Of those methods that run on every fold."""
        juries = {seed: self.jury(seed) for seed in {self._seeds(method)[0] for method in methods}}
        trials = {seed: jury.trials() for seed, jury in juries.items()}
        fits = [
            Fitting(partial(predict_fold, rows=rows), method, partition, seed)
            for method in methods
            for seed in self._seeds(method)[:1]
            for partition, rows in trials[seed]
        ]
        outcomes, heard = dict(self.fitter.run("Deciding", fits)), {}
        for method in methods:
            by_fold = [outcomes[fit] for fit in fits if fit.method is method]
            if not any(isinstance(outcome, Unsuited) for outcome in by_fold):
                heard[method.name] = juries[self._seeds(method)[0]].joined(by_fold)
        return heard

    def with_recommendation(self, results: Results, hearing: "Hearing") -> Results:
        if len(hearing.heard) < 2:
            note = (
                f"No recommendation: val has {len(hearing.jury.rows):,} rows to judge by, which is too few. "
                "Label some val rows, drawn at random, in the manifest; rows from `annotate` cannot judge."
            )
            return replace(results, notes=(*results.notes, note))
        seeds = {name: results.of(name)[0].seed for name in results.methods}
        recommendation = hearing.jury.recommend(hearing.heard, next(iter(hearing.heard)), seeds, PREFERRED)
        unheard = [
            f"{name} cannot be recommended: it does not run with a part of val held back."
            for name in results.methods
            if name not in hearing.heard
        ]
        groups = hearing.jury.groups
        thin = [
            f"[{name}]"
            for name, count in zip(groups.names, groups.counts(), strict=True)
            if count < FEWEST_JURORS
        ]
        if thin:
            unheard.append(
                f"Val has under {FEWEST_JURORS} labelled rows of {some(thin)}, too few to judge them by."
            )
        return replace(results, recommendation=recommendation, notes=(*results.notes, *unheard))


@dataclass(frozen=True, eq=False)
class Hearing:
    jury: Jury
    heard: dict[str, Predictions] = field(default_factory=dict)  # the current head first


def partition_of(features: Features, seed: int) -> Partition:
    """The partition that training fixed, or else the seed's own."""
    return (
        make_partition(features.rows, seed)
        if features.roles is None
        else Partition.from_roles(features.roles)
    )


def with_attributes(features: Features, names: Sequence[str]) -> Features:
    names = [names] if isinstance(names, str) else names
    known = features.rows.attributes
    for name in names:
        if not known:
            raise EmbedkitError(
                f"The cache has no attributes. Repeat `extract` with --attribute {name}; no row is computed again."
            )
        require_choice("attribute", name, known)
    return replace(
        features, rows=replace(features.rows, attributes={name: known[name] for name in names or known})
    )


def configured(methods: Sequence[Method], settings: Mapping[str, Any]) -> list[Method]:
    keys = [key for method in methods for name in method.settings for key in (name, f"{method.name}.{name}")]
    for key in settings:
        require_choice("setting", key, dict.fromkeys(keys))
    return [
        method.using(
            **{
                name: settings[key]
                for name in method.settings
                for key in (name, f"{method.name}.{name}")
                if key in settings
            }
        )
        for method in methods
    ]


def _require_test_rows(cache: Cache, features: Features) -> None:
    if not features.rows.labels.known[features.rows.in_split("test")].any():
        raise EmbedkitError(
            f"{cache.path} has no labelled test row to score. Mark some rows as test, or remove the split column "
            "to have a split made, and repeat `extract`; no row is computed again."
        )
