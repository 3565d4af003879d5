"""`probe`: run methods on a cache, score them, and recommend one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from embedkit.api.answered import AnsweredCache
from embedkit.api.details import with_details
from embedkit.api.verdicts import FEWEST_ROWS, with_recommendation, with_thresholds
from embedkit.catalog.methods import METHODS, current_method, find_method
from embedkit.config import ChooseBy, Goal, takes
from embedkit.core.features import Features
from embedkit.core.groups import classes_of, groups_of
from embedkit.core.method import Method
from embedkit.core.metrics import GroupScore, group_scores
from embedkit.core.objective import Objective, has_labelled_groups
from embedkit.core.task import NotApplicable
from embedkit.errors import EmbedkitError, require_choice
from embedkit.report.notes import unused_val, with_caveats
from embedkit.selection.cross_validation import CrossValidation, fit_fold
from embedkit.selection.evaluation import Result, run_method, scored_rows
from embedkit.selection.inferred_groups import GroupInference
from embedkit.selection.limits import Candidate
from embedkit.selection.scheduler import FitJob, Scheduler
from embedkit.selection.stratified import StratifiedSample
from embedkit.store.cache import Cache
from embedkit.store.results import UNCHANGED, Results
from embedkit.store.results_file import require_replaceable, write_results


@dataclass(frozen=True, kw_only=True)
class FitOptions(Goal):
    """The parameters that `probe` and `compare` share.

    Attributes:
        seeds: By default, those of each method's paper.
        settings: Changes to the methods' settings, as in rates=0.01,0.1. A plain name applies to every method that
            has it, and METHOD.NAME to one.
        attributes: Fit and judge on only these of the cache's attributes. The others are still shown.
        labels: Answers to `annotate`, or groups from `discover`: files or tables.
        encoding: The text encoding of those answers.
        recommend: Recommend one of several methods. This costs three more fits of each.
        choose_by: Which groups decide among a method's candidate settings.
        device: cpu, cuda, or auto, which takes a GPU for long sweeps only.
        output: The folder in which to save the results.
    """

    seeds: Sequence[int] = ()
    settings: Mapping[str, Any] | None = None
    attributes: Sequence[str] = ()
    labels: Any = ()
    encoding: str = "utf-8"
    recommend: bool = True
    choose_by: ChooseBy = "auto"
    device: str = "auto"
    output: str | Path | None = None


@dataclass(frozen=True)
class ProbeOptions(FitOptions):
    """The parameters of `probe`.

    Attributes:
        cache: A cache, or its path.
        methods: Names from `embedkit list methods`. By default, the usual ones that the cache allows.
    """

    cache: str | Path | Cache
    methods: Sequence[str | Method] = ()


@takes(ProbeOptions)
def probe(options: ProbeOptions) -> Results:
    """Audit a model by group, compare last-layer methods, and recommend one.

    Args:
        options: The parameters.

    Returns:
        A head with its test scores for each method and seed, and the recommendation if several methods ran.

    Raises:
        EmbedkitError: If a method that was named cannot run on this cache, or `output` cannot be written.
    """
    if options.output is not None:
        require_replaceable(Path(options.output))
    with Prober(options.cache, options.methods, options) as prober:
        results = prober.results(options.recommend)
    if options.output is not None:
        write_results(Path(options.output), results)
    return results


class Prober:
    """Runs methods on one cache. As a context manager, it closes its worker pool on exit.

    Attributes:
        source: The cache, with the labels from `annotate` and any inferred attributes.
        validation: The rows that judge. Once `cross_validate` has run, it has the folds that were fitted.
        inference: Infers groups. None if they are labelled or supplied, or if none was found.
        current: The baseline method, which the others are compared with.
        methods: The methods to run, by name, with their settings applied.
        asked: The names of the methods that the caller chose. These fail instead of being skipped.
        seeds: The seeds for every method. Empty for each method's own.
        scheduler: Runs the fit jobs.
        out_of_fold: What `cross_validate` found, by method. Empty until it runs.
    """

    source: AnsweredCache
    validation: CrossValidation
    inference: GroupInference | None
    current: Method
    methods: dict[str, Method]
    asked: set[str]
    seeds: Sequence[int]
    scheduler: Scheduler
    out_of_fold: dict[str, Candidate]

    def __init__(
        self, cache: str | Path | Cache, methods: Sequence[str | Method], options: FitOptions
    ) -> None:
        """Open the cache, fill in the labels from `annotate`, and look up the methods.

        Args:
            cache: A cache, or its path.
            methods: Methods or their names. Empty for the baseline and the default methods.
            options: The seeds, settings, labels and device.

        Raises:
            EmbedkitError: If a method, setting, attribute or device is unknown, or no test row is labelled.
        """
        if options.max_cost is not None and not options.recommend:
            raise EmbedkitError(
                "--max-cost limits the recommended head, so it cannot go with --no-recommend."
            )
        goal = options.part(Goal)
        self.source = AnsweredCache.open(cache, options.labels, options.encoding, options.attributes, goal)
        _require_test_rows(self.source.cache, self.features)
        asked = [methods] if isinstance(methods, str | Method) else methods
        self.current = current_method(self.features)
        has_target = self.features.rows.target is not None
        defaults = [own for own in METHODS.values() if own.default and (has_target or not own.needs_target)]
        found = _distinct(map(find_method, asked or [self.current, *defaults]))
        self.asked = {method.name for method in found} if asked else set()
        self.methods = {method.name: method for method in _configured(found, options.settings or {})}
        if options.device not in ("auto", "cpu"):
            from embedkit.models.devices import find_device

            find_device(options.device)
        self.seeds, self.inference, self.validation = options.seeds, None, self.source.validation()
        if (
            not all(method.train_only for method in self.methods.values())
            or self.source.samples
            or goal.has_threshold
        ):
            self._infer_groups()
        self.scheduler = Scheduler(self.features, options.device, options.choose_by)
        self.out_of_fold = {}

    @property
    def features(self) -> Features:
        """What the methods are fitted on."""
        return self.source.features

    def _infer_groups(self) -> None:
        """Add inferred attributes to the rows, unless val has labelled or supplied ones.

        A limit on the cost needs them then too, if train lacks the labels, to tell what train is like.
        """
        validation = self.validation
        judged = validation.objective.rows if len(validation.rows) else None
        if judged is None or judged.inferred:
            return
        labelled = has_labelled_groups(judged)
        if labelled and (self.features.goal.max_cost is None or validation.group_weights is not None):
            return
        inference = GroupInference(self.features, validation.partition)
        if columns := inference.columns(validation.partition):
            features = replace(self.features, rows=replace(self.features.rows, inferred=columns))
            self.source = replace(self.source, features=features)
            self.validation = self.source.validation()
            self.inference = None if labelled or validation.objective.metric != "worst-group" else inference

    def __enter__(self) -> "Prober":
        return self

    def __exit__(self, *_: object) -> None:
        self.scheduler.pool.close()

    def results(self, recommend: bool) -> Results:
        """Run the methods, and return their heads and test scores.

        Args:
            recommend: Recommend one of several methods. The baseline then runs too, since a recommendation is
                always between heads of these results.

        Raises:
            NotApplicable: If a method that the caller chose cannot run on this cache.
            EmbedkitError: If no method can run.
        """
        goal = self.features.goal
        recommend = (recommend and len(self.methods) > 1) or goal.max_cost is not None
        if recommend:
            self.methods.setdefault(self.current.name, self.current)
        runs, skipped = self._run()
        cache, rows = self.source.cache, self.features.rows
        grouped_by = Objective.for_reporting(rows.take(scored_rows(rows, rows.in_split("test")))).grouped_by
        source = {
            "path": str(cache.path.resolve()),
            "identity": cache.identity,
            "labels": cache.labels_digest,
            "provenance": cache.about.provenance,
            "answers": len(self.source.answered),
            "answered_rows": self.source.answered.tolist(),
            "answer_files": self.source.files,
        }
        results = Results(tuple(runs), rows.classes, grouped_by, source, skipped, goal=goal)
        if goal.has_threshold:
            candidates = self.cross_validate(results)
            results = with_thresholds(self.source, self.validation, results, candidates)
        if recommend and len(results.methods) > 1:
            preferred = self._preferred()
            candidates = self.cross_validate(results)
            results = with_recommendation(
                self.source, self.validation, results, candidates, self.current.name, preferred
            )
            if goal.has_threshold and self.current.name in results.methods:
                own = next(run for run in runs if run.method == self.current.name)
                results = replace(
                    results, results=(*results.results, replace(own, method=own.method + UNCHANGED))
                )
        results = replace(results, estimates=self._estimates(results))
        results = with_details(results, self.features, self.source.all_attributes)
        return with_caveats(results, self.features, self.source.partition(0), self._on_val(results))

    def _preferred(self) -> list[str]:
        """The methods that win a near tie. Those made for a target do so only where its groups cannot decide."""
        preferred, validation = [own for own in self.methods.values() if own.preferred], self.validation
        on_target = len(validation.rows) > 0 and validation.objective.on_target
        by_average = on_target and validation.objective.metric != "worst-group"
        suited = [own for own in preferred if own.needs_target == by_average]
        return [own.name for own in suited or preferred]

    def _on_val(self, results: Results) -> tuple[GroupScore, ...]:
        """The shipped head's out-of-fold accuracy on the judged rows, in the groups that test is scored in."""
        validation, run = self.validation, results.shipped
        if run is None or len(validation.rows) < FEWEST_ROWS:
            return ()
        if run.method in self.out_of_fold:
            predictions = self.out_of_fold[run.method].predictions
        elif self.methods[run.method].train_only:
            predictions = self.features.predictions(run.head, validation.rows)
        else:
            return ()
        rows, correct = validation.objective.rows, predictions.correct[validation.judged]
        classes = group_scores(correct, classes_of(rows))
        return (*classes, *(group_scores(correct, groups_of(rows)) if rows.attributes else ()))

    def _run(self) -> tuple[list[Result], dict[str, str]]:
        """The result for each method and seed, and the reason for each method that was skipped."""
        most = 1 if self.features.goal.has_threshold else None  # only the first seed is cross-validated
        seeds = {
            name: list(dict.fromkeys(self.seeds or own.seeds))[:most] for name, own in self.methods.items()
        }
        partitions = {seed: self.source.partition(seed) for seed in set().union(*seeds.values())}
        fits = [
            FitJob(run_method, method, partitions[seed], seed)
            for name, method in self.methods.items()
            for seed in seeds[name][: 1 if method.train_only else None]
        ]
        outcomes: dict[tuple[str, int], Result] = {}
        skipped: dict[str, str] = {}
        for fit, outcome in self.scheduler.run("Probing", fits):
            if not isinstance(outcome, NotApplicable):
                outcomes[fit.method.name, fit.seed] = outcome
            elif fit.method.name in self.asked:
                raise NotApplicable(
                    f"{self.source.cache.path}: {outcome} {unused_val(self.features, fit.partition)}".strip()
                )
            else:
                skipped.setdefault(fit.method.name, str(outcome))
        results = [
            outcomes.get((name, seed)) or replace(outcomes[name, own[0]], seed=seed)
            for name, own in seeds.items()
            for seed in own
            if name not in skipped
        ]
        if not results:
            raise EmbedkitError(
                "\n  ".join([f"No method can run on {self.source.cache.path}:", *skipped.values()])
            )
        return results, skipped

    def cross_validate(self, results: Results) -> dict[str, Candidate]:
        """The fold heads and their predictions on val, by method. They are computed once.

        Args:
            results: The methods to cross-validate, each with its first seed.

        Returns:
            An entry for each method that runs on every fold, and no entry at all if val has too few rows.
        """
        if self.out_of_fold or len(self.validation.rows) < FEWEST_ROWS:
            return self.out_of_fold
        firsts = {name: results.of(name)[0] for name in results.methods}
        # All methods share the folds, so that the groups are inferred once for each.
        by_seed = {seed: self.source.validation(seed) for seed in {run.seed for run in firsts.values()}}
        self.validation = shared = by_seed[mode(run.seed for run in firsts.values())]
        inferred = [
            self.inference.columns(shared.without(fold)) if self.inference else self.features.rows.inferred
            for fold in shared.folds
        ]
        fits = [
            FitJob(
                partial(fit_fold, inferred=columns),
                self.methods[name],
                by_seed[run.seed].without(fold),
                run.seed,
            )
            for name, run in firsts.items()
            for fold, columns in zip(shared.folds, inferred, strict=True)
            if not self.methods[name].train_only
        ]
        outcomes = dict(self.scheduler.run("Cross-validating", fits))
        for name, run in firsts.items():
            by_fold = [outcomes[fit] for fit in fits if fit.method.name == name]
            if not any(isinstance(outcome, NotApplicable) for outcome in by_fold):
                self.out_of_fold[name] = Candidate.of(shared, by_fold or [run.head] * len(shared.folds))
        return self.out_of_fold

    def _estimates(self, results: Results) -> dict[str, tuple[GroupScore, ...]]:
        """Each method's accuracy on the groups that `annotate --attribute` asked about."""
        if not self.source.samples:
            return {}
        rows, estimates = self.validation.rows, {}
        samples = [sample.within(rows) for sample in self.source.samples]
        for name, candidate in self.cross_validate(results).items():
            hits = (candidate.predictions.correct[np.searchsorted(rows, sample.rows)] for sample in samples)
            found = map(StratifiedSample.estimate, samples, [self.features.rows] * len(samples), hits)
            estimates[name] = tuple(group for groups in found for group in groups)
        return estimates


def _distinct(methods: Iterable[Method]) -> list[Method]:
    by_name: dict[str, Method] = {}
    for method in methods:
        if by_name.setdefault(method.name, method) != method:
            raise EmbedkitError(
                f"Two different methods are named {method.name!r}. Give each its own name with `method.named(NAME)`."
            )
    return list(by_name.values())


def _configured(methods: Sequence[Method], settings: Mapping[str, Any]) -> list[Method]:
    """Apply the settings to each method. METHOD.NAME takes precedence over a plain NAME."""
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
