"""The report's first screen: whether to ship, what gets better and worse, and how sure that is, in plain words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embedkit.core.metrics import GroupScore
from embedkit.core.objective import METRIC_NAMES
from embedkit.errors import some
from embedkit.report import wording
from embedkit.report.notes import MATTERS_FROM, collapsed_groups
from embedkit.selection.evaluation import Result
from embedkit.selection.recommendation import Recommendation
from embedkit.store.results import UNCHANGED, Results


@dataclass(frozen=True)
class Difference:
    """One figure of the current model and of the new one.

    Attributes:
        name: What was measured.
        before: The current model's value, from 0 to 1.
        after: The new model's value.
        higher_is_better: False for an error rate.
    """

    name: str
    before: float
    after: float
    higher_is_better: bool = True

    @property
    def gain(self) -> float:
        """Above zero if the new model is better."""
        return self.after - self.before if self.higher_is_better else self.before - self.after


@dataclass(frozen=True)
class Summary:
    """What a reader needs in order to decide.

    Attributes:
        title: The advice.
        tone: ship, unsure or stop.
        warnings: What may undo the advice.
        better: What improves on test, the overall figures first.
        worse: What declines, in the same order.
        certainty: How sure the advice is.
    """

    title: str
    tone: str
    warnings: Sequence[str]
    better: Sequence[Difference] = ()
    worse: Sequence[Difference] = ()
    certainty: str = ""


def summarise(results: Results) -> Summary:
    """Return the first screen's contents. The advice comes from val; test figures only describe it, and warn.

    Args:
        results: Of `probe` or `evaluate`.
    """
    found, runs, warnings = results.recommendation, results.contrasted, list(_warnings(results))
    if found is None and results.shipped:
        worst = results.shipped.test.worst_group
        title = f"The model is weakest on {worst.name}, with {worst.accuracy:.0%} right."
        return Summary(title, "stop" if warnings else "", warnings)
    if found is None or len(runs) < 2:
        certainty = (
            "Do not choose a method by the test figures below, since its test score would then be too high."
        )
        return Summary("No method is recommended.", "", warnings, certainty=certainty)
    overall, groups = (
        list(_overall(results, *runs)),
        sorted(_by_group(results, *runs), key=lambda own: -own.gain),
    )
    better = [own for own in (*overall, *groups) if own.gain >= MATTERS_FROM]
    worse = [own for own in (*overall, *reversed(groups)) if own.gain <= -MATTERS_FROM]
    thresholded = runs[0].method.endswith(UNCHANGED)
    if found.method == found.current:
        title, tone = "Keep the current model" + (", with a new threshold." if thresholded else "."), "unsure"
    elif found.reliable:
        title, tone = "Ship the new model.", "ship"
    else:
        title, tone = "The new model is the better bet, but its gain is not proven.", "unsure"
    if warnings:
        title, tone = "Check this before you ship either model.", "stop"
    return Summary(title, tone, warnings, better, worse, _certainty(found, thresholded, bool(warnings)))


def _warnings(results: Results) -> Iterator[str]:
    yield from results.caveats
    found = results.recommendation
    if found and set(found.guessing) == set(found.candidates):
        yield "On the validation rows, no model does clearly better than guessing."
    if (run := results.shipped) is None:
        return
    if collapsed := [f"[{group.name}]" for group in collapsed_groups(run.test)]:
        yield f"{run.method} is almost always wrong on {some(collapsed)}."
    # Where groups of a few rows are common, one with none is no surprise, and the notes name it.
    if (missing := [f"[{name}]" for name in run.test.missing_groups]) and len(missing) > len(
        run.test.small_groups
    ):
        yield f"Nothing is known about {some(missing)}: test has no such rows."


def _overall(results: Results, before: Result, after: Result) -> Iterator[Difference]:
    old, new, metric = before.test, after.test, results.goal.metric
    for was_rates, now_rates in zip(old.rates[:1], new.rates[:1], strict=True):
        for name, label in (("recall", "Recall"), ("false_positive_rate", "False-positive rate")):
            if (first := getattr(was_rates, name)) and (second := getattr(now_rates, name)):
                yield Difference(label, first.value, second.value, name == "recall")
    pairs: dict[str, tuple[float | None, float | None]] = {}
    if metric in ("balanced", "auroc"):
        pairs[METRIC_NAMES[metric].replace("balanced", "Balanced")] = old.value(metric), new.value(metric)
    if results.grouped_by:
        pairs["Each model's weakest group" + ", apart from small ones" * bool(old.small_groups)] = (
            old.worst_group_accuracy,
            new.worst_group_accuracy,
        )
    pairs["All test rows"] = old.mean_accuracy, new.mean_accuracy
    found = results.recommendation
    if old.train_weighted_accuracy is not None:
        pairs["Data like the training data"] = old.train_weighted_accuracy, new.train_weighted_accuracy
    elif found and found.like_train and before.method == found.current:
        pairs["Data like the training data (on validation rows)"] = (
            found.like_train.before,
            found.like_train.after,
        )
    for name, (was, now) in pairs.items():
        if was is not None and now is not None:
            yield Difference(name, was, now)


def _by_group(results: Results, before: Result, after: Result) -> Iterator[Difference]:
    def groups(run: Result) -> list[GroupScore]:
        inferred = run.test.inferred_groups if results.shows_inferred else ()
        return [*run.test.groups, *inferred, *results.audit.get(run.method, ())]

    fewest = min(group.count for group in before.test.groups if group.name not in before.test.small_groups)
    for old, new in zip(groups(before), groups(after), strict=True):
        if old.count >= min(fewest, results.goal.fewest_group_rows):
            yield Difference(old.name, old.accuracy, new.accuracy)


def _certainty(found: Recommendation, thresholded: bool, warned: bool) -> str:
    rows = f"{found.rows:,} validation rows" + " that stand for deployment" * found.on_target
    other = "the best alternative" if found.method == found.current else "the new model"
    both = ", when both have a threshold" * thresholded
    points = wording.points(found.gain.difference)
    change = f"On {rows}, {other} changes {wording.metric_name(found)} by {points} points"
    span = f" The true change probably lies from {wording.span(found.gain)}." if found.gain.interval else ""
    if found.reliable:
        verdict = (
            "Validation alone would say to ship the new model."
            if warned
            else "The gain is very unlikely to be chance."
        )
    elif found.method == found.current:
        verdict = "No alternative was shown to be better."
    else:
        verdict = "The gain may be chance; more labelled rows would tell."
    return f"{verdict} {change}{both}.{span}"
