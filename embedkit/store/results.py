"""What `probe` finds on one cache or on several."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from embedkit.config import Goal
from embedkit.core.gate import gate_failures
from embedkit.core.metrics import GroupScore
from embedkit.errors import unknown
from embedkit.selection.bootstrap import Change
from embedkit.selection.evaluation import Result
from embedkit.selection.limits import TradeOff
from embedkit.selection.recommendation import Recommendation

FORMAT_VERSION = 2
# Endings of the names of results that are no method's own: a blend with the current head, and that head without
# the threshold that all the others have.
BLEND, UNCHANGED = "-blend", "-unchanged"


@dataclass(frozen=True, eq=False)
class Results:
    """What `probe` found on one cache.

    Attributes:
        results: One result per method and seed.
        classes: The class names, in the order of the heads' outputs.
        grouped_by: The attributes that define the groups. Empty if the groups are the classes.
        cache: The cache's path, identity and provenance.
        skipped: Why each default method that did not run was left out, by name.
        notes: Remarks to show beside the scores.
        recommendation: None if it was switched off, or there was no choice.
        caveats: Reasons to trust the test scores less.
        estimates: By method, its accuracy on val in the groups of `annotate --attribute`, estimated from the answers.
        goal: What the heads were judged by.
        trade_off: The blends from the current head to the challenger's method, if its gain has a cost.
        audit: By method, its test accuracy on attributes that were not fitted on, and on pairs of attributes.
        confusion: By method, the number of test rows by true class and then by predicted class.
    """

    results: tuple[Result, ...]
    classes: tuple[str, ...]
    grouped_by: tuple[str, ...]
    cache: Mapping[str, Any]
    skipped: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    recommendation: Recommendation | None = None
    caveats: tuple[str, ...] = ()
    estimates: Mapping[str, tuple[GroupScore, ...]] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)
    trade_off: tuple[TradeOff, ...] = ()
    audit: Mapping[str, tuple[GroupScore, ...]] = field(default_factory=dict)
    confusion: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)

    @property
    def methods(self) -> list[str]:
        """The names of the methods that ran, in order."""
        return list(dict.fromkeys(result.method for result in self.results))

    def of(self, method: str) -> list[Result]:
        """Return a method's results, one per seed.

        Args:
            method: One of `methods`.

        Raises:
            EmbedkitError: If that method did not run.
        """
        if method not in self.methods:
            raise unknown("method in these results", method, self.methods)
        return [result for result in self.results if result.method == method]

    @property
    def recommended(self) -> Result | None:
        """The result of the recommended method and seed, or None if there is no recommendation."""
        if self.recommendation is None:
            return None
        return next(
            run for run in self.of(self.recommendation.method) if run.seed == self.recommendation.seed
        )

    @property
    def shipped(self) -> Result | None:
        """The result that `export` writes and `--fail-under` checks.

        It is the recommended one, or else the first seed of the only method, or else None.
        """
        return self.recommended or (self.results[0] if len(self.methods) == 1 else None)

    @property
    def contrasted(self) -> list[Result]:
        """The one or two results that reports compare, each with its first seed. Test scores play no part.

        They are the head in use and then the one to replace it, or its challenger; or else the first two methods.
        """
        names = self.methods[:2]
        if found := self.recommendation:
            names = [found.current, found.challenger]
            if found.current + UNCHANGED in self.methods:
                names = [found.current + UNCHANGED, found.method]
        return [self.of(name)[0] for name in names if name in self.methods]

    @property
    def shows_inferred(self) -> bool:
        """Whether test was scored on inferred groups, and has no labelled ones."""
        return not self.grouped_by and bool(self.results[0].test.inferred_groups)

    def failures(self, fail_under: float) -> list[str]:
        """Return why `shipped` fails a threshold, or an empty list. If `shipped` is None, every result must pass.

        Args:
            fail_under: The lowest acceptable value of the goal's metric on test, from 0 to 1.
        """
        runs = [self.shipped] if self.shipped else self.results
        return [
            f"{run.method} (seed {run.seed}) {reason}"
            for run in sorted(runs, key=lambda run: run.test.worst_group_accuracy)
            for reason in gate_failures(run.test, fail_under, self.goal)
        ]

    def summary(self) -> dict[str, Any]:
        """Return everything except the individual results, as plain values."""
        return {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "grouped_by": self.grouped_by,
            "cache": dict(self.cache),
            "skipped": dict(self.skipped),
            "notes": self.notes,
            "caveats": self.caveats,
            "estimates": {method: list(map(asdict, groups)) for method, groups in self.estimates.items()},
            "goal": asdict(self.goal),
            "trade_off": list(map(asdict, self.trade_off)),
            "audit": {method: list(map(asdict, groups)) for method, groups in self.audit.items()},
            "confusion": dict(self.confusion),
            "recommendation": self.recommendation and asdict(self.recommendation),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `probe --json` prints."""
        return {**self.summary(), "results": [result.to_dict() for result in self.results]}


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `probe` found on several caches of the same data, such as one per backbone.

    Attributes:
        results: Each cache's results, by its name.
        leaders: Each cache's best method on val, and its value of the metric there.
        best: The best cache on val. None if the caches were not compared.
        challenger: The best of the caches other than the first.
        gain: The change in the metric on val from the first cache to the challenger.
    """

    results: Mapping[str, Results]
    leaders: Mapping[str, tuple[str, float]]
    best: str | None = None
    challenger: str | None = None
    gain: Change | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `probe --json` prints for several caches."""
        leaders = {name: {"method": method, "val": value} for name, (method, value) in self.leaders.items()}
        return {
            "caches": {
                name: {**part.summary(), "leader": leaders.get(name)} for name, part in self.results.items()
            },
            "best": self.best,
            "challenger": self.challenger,
            "gain": self.gain and asdict(self.gain),
            "results": [
                {"cache": name, **run.to_dict()}
                for name, part in self.results.items()
                for run in part.results
            ],
        }
