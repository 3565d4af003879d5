"""The steps of `probe` that follow cross-validation: thresholds, the limit on the cost, and the recommendation."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from embedkit.api.answered import AnsweredCache
from embedkit.config import given
from embedkit.core.head import average
from embedkit.core.objective import Objective
from embedkit.errors import EmbedkitError, some
from embedkit.selection.cross_validation import CrossValidation
from embedkit.selection.evaluation import Result, scores_on_test
from embedkit.selection.limits import Candidate, TradeOff, blends, too_small_for_limit, within_cost
from embedkit.selection.recommendation import Recommendation, recommend
from embedkit.store.results import BLEND, Results

FEWEST_ROWS = 10  # labelled val rows that a recommendation needs; a group with fewer gets a note
MOST_TRADE_OFF_CLASSES = 32  # with more, the trade-off is computed only if the cost is limited
MORE_ROWS = "Label some val rows, drawn at random, in the manifest."


def with_thresholds(
    source: AnsweredCache, validation: CrossValidation, results: Results, candidates: Mapping[str, Candidate]
) -> Results:
    """Return results in which every head has its threshold. A method for which none could be set is left out.

    Args:
        source: The cache.
        validation: The folds that `candidates` were fitted on.
        results: One for each method.
        candidates: The methods' fold heads.

    Raises:
        EmbedkitError: If no method could be cross-validated.
    """
    if not candidates:
        raise EmbedkitError(
            f"{source.cache.path} has too few labelled val rows to set a threshold. {MORE_ROWS}"
        )
    runs = tuple(
        _adjusted(source, validation, run, candidates[run.method])
        for run in results.results
        if run.method in candidates
    )
    skipped = {
        name: f"{name} cannot run: it fails on a cross-validation fold of val, so it has no threshold."
        for name in results.methods
        if name not in candidates
    }
    notes = []
    if small := too_small_for_limit(validation):
        notes.append(
            f"Val has too few rows of {some(f'[{name}]' for name in small)} to show that the limit holds there, "
            "so the threshold allows no mistake on those rows."
        )
    return replace(
        results, results=runs, skipped={**results.skipped, **skipped}, notes=(*results.notes, *notes)
    )


def _adjusted(
    source: AnsweredCache, validation: CrossValidation, run: Result, candidate: Candidate
) -> Result:
    head = average(candidate.heads)
    changes = given(
        {"threshold": candidate.threshold, "share": candidate.share if candidate.share < 1 else None}
    )
    judged = validation.objective.rows
    used = {"class": len(judged), "attribute": int(judged.has_attribute.sum())}
    return replace(
        run,
        head=head,
        settings={**run.settings, **changes},
        labels_used={kind: max(count, used[kind]) for kind, count in run.labels_used.items()},
        test=scores_on_test(head, source.features, source.partition(run.seed)),
    )


def with_recommendation(
    source: AnsweredCache,
    validation: CrossValidation,
    results: Results,
    candidates: dict[str, Candidate],
    current: str,
    preferred: Collection[str],
) -> Results:
    """Return results with a recommendation, or with a note on why there is none.

    Args:
        source: The cache.
        validation: The folds that `candidates` were fitted on.
        results: Of several methods. If the challenger is a blend, it is added.
        candidates: The methods' fold heads. Such a blend is added here too.
        current: The method that represents the head in use.
        preferred: The methods that win a near tie.

    Raises:
        EmbedkitError: If the cost is limited, and val is too small to measure it.
    """
    limit = results.goal.max_cost
    if len(candidates) < 2 or (limit is not None and current not in candidates):
        reason = (
            "val has too few rows of some class or group for cross-validation."
            if candidates
            else f"val has {len(validation.rows):,} rows to validate on, which is too few. {MORE_ROWS} Rows that "
            "`annotate` picked for being hard are not used for this."
        )
        if limit is not None:
            raise EmbedkitError(f"The cost cannot be measured in {source.cache.path}: {reason}")
        return replace(results, notes=(*results.notes, f"No recommendation: {reason}"))
    notes = [
        f"{name} cannot be recommended: it fails to run on a cross-validation fold of val."
        for name in results.methods
        if name not in candidates
    ]
    current = current if current in candidates else next(iter(candidates))
    seeds = {name: results.of(name)[0].seed for name in candidates}
    found = recommend(
        validation, {name: own.predictions for name, own in candidates.items()}, current, seeds, preferred
    )
    method = found.challenger
    curve = _trade_off(validation, candidates[current], candidates[method])
    # Only the winner is blended. Among blends of every method, the one whose cost val understates most would win.
    if (
        limit is not None
        and (blend := within_cost(validation, candidates[current], candidates[method], limit)).share < 1
    ):
        run = replace(_adjusted(source, validation, results.of(method)[0], blend), method=method + BLEND)
        results, candidates[run.method] = replace(results, results=(*results.results, run)), blend
        found = _with_blend(validation, found, candidates[current], run.method, blend, seeds)
    if limit is not None and not TradeOff.of(
        validation, candidates[current], candidates[found.method]
    ).within(limit):
        # With its threshold the current head costs too much, so the challenger is the only one within the limit.
        found = replace(found, method=found.challenger, seed=seeds[method])
    notes += _small_on_val(validation.objective)
    return replace(results, recommendation=found, trade_off=curve, notes=(*results.notes, *notes))


def _with_blend(
    validation: CrossValidation,
    found: Recommendation,
    current: Candidate,
    name: str,
    blend: Candidate,
    seeds: Mapping[str, int],
) -> Recommendation:
    """The recommendation with a blend in place of its challenger.

    The interval reaches at least as low as the challenger's, which allows for the choice among the methods.
    """
    predictions = {found.current: current.predictions, name: blend.predictions}
    own = recommend(validation, predictions, found.current, dict.fromkeys(predictions, 0))
    kept = found.method == found.current or own.method == own.current
    assert own.gain.interval and found.gain.interval
    gain = replace(
        own.gain, interval=(min(own.gain.interval[0], found.gain.interval[0]), own.gain.interval[1])
    )
    return replace(
        own,
        method=found.current if kept else name,
        seed=seeds[found.current if kept else found.challenger],
        reliable=own.reliable and found.reliable,
        worst_group_accuracy=own.worst_group_accuracy if own.other_metric else gain,
        other_metric=own.other_metric and gain,
        candidates={**found.candidates, **own.candidates},
        guessing=tuple(dict.fromkeys([*found.guessing, *own.guessing])),
    )


def _trade_off(validation: CrossValidation, current: Candidate, other: Candidate) -> tuple[TradeOff, ...]:
    """The blends from the current head to another, if that one gains something and costs something."""
    rows, limited = validation.objective.rows, validation.features.goal.max_cost is not None
    if validation.like_train is None or not (limited or len(rows.classes) <= MOST_TRADE_OFF_CLASSES):
        return ()
    start, end = (TradeOff.of(validation, current, own) for own in (current, other))
    if end.cost <= start.cost or end.value <= start.value:
        return ()
    return tuple(TradeOff.of(validation, current, own) for own in blends(validation, current, other))[::-1]


def _small_on_val(objective: Objective) -> list[str]:
    rows = replace(objective.rows, attributes={}) if objective.inferred else objective.rows
    groups = Objective.for_reporting(rows).groups
    small = [
        f"[{name}]" for name, count in zip(groups.names, groups.counts(), strict=True) if count < FEWEST_ROWS
    ]
    if not small or objective.metric != "worst-group":
        return []
    return [f"Val has under {FEWEST_ROWS} labelled rows of {some(small)}, too few for a reliable accuracy."]
