"""Figures and verdicts in words, the same in the terminal, the report and the model card."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from embedkit.config import Goal
from embedkit.core.metrics import GroupScore, Scores
from embedkit.core.objective import METRIC_NAMES
from embedkit.core.rates import RATES, Rate
from embedkit.selection.bootstrap import Change
from embedkit.selection.evaluation import Result
from embedkit.selection.recommendation import Recommendation
from embedkit.store.findings import Findings, Slice
from embedkit.store.results import Results

RATE_HEADINGS = ("group", "rows", "recall", "false-positive rate", "precision", "AUROC")
MOST_MATRIX_CLASSES, MOST_MISTAKES = 12, 15


def percent(values: Sequence[float | None]) -> str:
    """Format the mean in percent, with the standard deviation if the values differ, as in "91.2 ± 0.4".

    Args:
        values: Fractions, usually one per seed. None is skipped; with no value left, the result is a dash.
    """
    known = [100 * value for value in values if value is not None]
    if not known:
        return "–"
    return f"{fmean(known):.1f}" + (f" ± {stdev(known):3.1f}" if len(set(known)) > 1 else "")


def over_seeds(runs: Sequence[Result], inferred: bool = False) -> list[GroupScore]:
    """Return each group's test accuracy and interval, averaged over seeds.

    Args:
        runs: One method's results.
        inferred: Take the inferred groups instead of the labelled ones.
    """
    return [
        GroupScore(
            same[0].name,
            same[0].count,
            fmean(group.accuracy for group in same),
            (fmean(group.interval[0] for group in same), fmean(group.interval[1] for group in same)),
        )
        for same in zip(
            *(run.test.inferred_groups if inferred else run.test.groups for run in runs), strict=True
        )
    ]


def summary_cells(runs: Sequence[Result]) -> list[str]:
    """Format worst-group, mean and train-weighted accuracy, then the counts of class and attribute labels used.

    Args:
        runs: One method's results, one per seed.
    """
    return [
        percent([run.test.worst_group_accuracy for run in runs]),
        percent([run.test.mean_accuracy for run in runs]),
        percent([run.test.train_weighted_accuracy for run in runs]),
        *(f"{max(run.labels_used[kind] for run in runs):,}" for kind in ("class", "attribute")),
    ]


def headline(found: Recommendation) -> str:
    """Return the verdict in one line: which method to use, and whether its gain is reliable.

    Args:
        found: The recommendation from cross-validation on val.
    """
    if found.reliable:
        where = " on inferred groups" * found.inferred if found.grouped_by else " in the worst class"
        if found.metric != "worst-group":
            where = f" in {METRIC_NAMES[found.metric]}"
        where += " on the target" * found.on_target
        return f"Use {found.method}: a reliable gain over {found.current}{where}."
    if found.method == found.current and set(found.guessing) == set(found.candidates):
        return f"No gain: on val, no head does better than guessing. Keep {found.current}."
    if found.method == found.current and found.challenger in found.guessing:
        return f"No reliable gain: keep {found.current}. On val, no other head does better than guessing."
    if found.method != found.current and found.gain.difference <= 0:
        return (
            f"No reliable gain over {found.current}: val cannot tell it from {found.method}. Use {found.method}, "
            "which was fitted for the rare groups too."
        )
    if found.method != found.current:
        where = " on inferred groups" * (found.inferred and found.metric == "worst-group")
        return f"No reliable gain over {found.current}: {found.challenger} is ahead{where}, but that may be chance."
    return f"No reliable gain: keep {found.current}."


def metric_name(found: Recommendation) -> str:
    """Return the name of the metric that the recommendation rests on.

    Args:
        found: The recommendation from cross-validation on val.
    """
    if found.metric != "worst-group":
        return METRIC_NAMES[found.metric]
    return (
        f"worst-{'inferred-group' if found.inferred else 'group' if found.grouped_by else 'class'} accuracy"
    )


def limits(goal: Goal) -> list[str]:
    """Return a sentence for each limit that the user has set.

    Args:
        goal: What the heads were judged by.
    """
    sentences = []
    if goal.max_fpr is not None:
        sentences.append(
            f"The limit on the false-positive rate for {goal.positive!r} is {100 * goal.max_fpr:g}% in every group."
        )
    if goal.min_recall is not None:
        sentences.append(
            f"The least recall for {goal.positive!r} is {100 * goal.min_recall:g}% in every group."
        )
    if goal.max_cost is not None:
        sentences.append(f"The limit on the loss of accuracy on data like train is {goal.max_cost:g} points.")
    return sentences


def rate_lines(scores: Scores) -> list[list[str]]:
    """Return the cells of a table under `RATE_HEADINGS`: a line for each group, and then the gaps between them.

    Args:
        scores: A head's test scores, with a positive class.
    """

    def cell(rate: Rate | None) -> str:
        return "–" if rate is None else f"{percent([rate.value])} ({interval(rate.interval)})"

    lines = [
        [own.name, f"{own.count:,}", *(cell(getattr(own, name)) for name in RATES)] for own in scores.rates
    ]
    gaps = ["gap between groups", "", *(percent([scores.gaps.get(name)]) for name in RATES)]
    return [*lines, gaps] if scores.gaps else lines


def confusion_table(counts: Mapping[str, Mapping[str, int]], classes: Sequence[str]) -> list[list[str]]:
    """Return a confusion matrix with its headings first. With many classes, it lists the most frequent mistakes.

    Args:
        counts: The number of rows by true class, and then by predicted class.
        classes: All classes, in order.
    """
    if len(classes) <= MOST_MATRIX_CLASSES:
        lines = ([true, *(f"{own.get(said, 0):,}" for said in classes)] for true, own in counts.items())
        return [["true ↓, predicted →", *classes], *lines]
    mistakes = [
        (count, true, said) for true, own in counts.items() for said, count in own.items() if said != true
    ]
    most = sorted(mistakes, key=lambda mistake: -mistake[0])[:MOST_MISTAKES]
    return [["true → predicted", "rows"], *([f"{true} → {said}", f"{count:,}"] for count, true, said in most)]


def interval(ends: Sequence[float]) -> str:
    """Format an interval in whole percent, as in "84–93".

    Args:
        ends: Its two ends, as fractions.
    """
    return "–".join(f"{100 * end:.0f}" for end in ends)


def changes(found: Recommendation) -> dict[str, Change]:
    """Return the change in each metric that was measured, by its display name.

    Args:
        found: The recommendation from cross-validation on val.
    """
    named = {
        "mean accuracy": found.mean_accuracy,
        "train-weighted accuracy": found.train_weighted_accuracy,
        "accuracy on data like train": None if found.train_weighted_accuracy else found.like_train,
        "calibration error": found.calibration_error,
    }
    return {metric_name(found): found.gain} | {name: change for name, change in named.items() if change}


def points(fraction: float) -> str:
    """Format a difference in percentage points, with its sign, as in "+3.2".

    Args:
        fraction: The difference, where 1 is 100 points.
    """
    return f"{round(100 * fraction, 1) + 0.0:+.1f}".replace("-", "−")


def span(change: Change) -> str:
    """Format the interval of a change in percentage points, as in "−0.5 to +3.2".

    Args:
        change: The change. Without an interval, the result is empty.
    """
    return " to ".join(map(points, change.interval or ()))


def basis(found: Recommendation) -> str:
    """Return the sentences that say which rows the verdict rests on, and what its limits are.

    Args:
        found: The recommendation from cross-validation on val.
    """
    rows = f"{found.rows:,} val rows" + " of the target" * found.on_target
    words = f"Based on out-of-fold predictions for {rows}; no test row was used."
    if (others := len(found.candidates) - 1) > 1:
        words += f" The gain's interval allows for picking the best of {others} methods."
    if found.metric != "worst-group":
        return words
    if found.inferred:
        words += (
            " The groups were inferred by a model, and are not labels. `annotate --attribute` can check them."
        )
    elif not found.grouped_by:
        words += " The groups are the classes: too few val rows have an attribute, and no shortcut was found."
    return words


def failure(found: Slice) -> str:
    """Return what a slice's rows have in common, as in "landbird fails on: ocean, beach, boat".

    Args:
        found: The slice.
    """
    if not (causes := ", ".join([*found.columns, *found.words])):
        return f"{found.label} fails on a group of similar rows"
    where = f" (in {found.words_in})" if found.words_in else ""
    return f"{found.label} fails {'without' if found.lacking else 'on'}: {causes}{where}"


def findings_headline(findings: Findings) -> str:
    """Return in one line how many slices were found.

    Args:
        findings: What `discover` found.
    """
    overall = f"{findings.method} has {findings.accuracy:.1%} on {findings.rows:,} val rows"
    if count := len(findings.slices):
        return f"{overall}, but fails on {'this slice' if count == 1 else f'these {count} slices'}."
    return f"{overall}. No slice was found on which it clearly does worse."


def findings_basis(findings: Findings) -> str:
    """Return the sentences that say how far findings can be trusted.

    Args:
        findings: What `discover` found.
    """
    if not findings.slices:
        return "A weak or very rare shortcut can be missed. If you suspect one, check it with `annotate --attribute`."
    return (
        "Slices and words are inferred by a model, and are not labels. Accuracy is measured on val rows that did not "
        "serve to find the slice; a slice also collects mislabelled rows, which lower it. "
        "`annotate --attribute` can check a finding."
    )


def estimates(results: Results) -> dict[str, Sequence[GroupScore]]:
    """Return the estimates from `annotate --attribute` for the current head and its challenger, by method.

    Args:
        results: Without a recommendation, the first two methods are taken.
    """
    found = results.recommendation
    names = [found.current, found.challenger] if found else list(results.estimates)[:2]
    return {name: results.estimates[name] for name in names if results.estimates.get(name)}
