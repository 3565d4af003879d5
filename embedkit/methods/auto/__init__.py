"""The method `auto`: fill in the attribute, predict class and group out of fold, and stack those predictions.

The stacking step minimises a soft maximum of the groups' losses. docs/auto.md gives the mathematics.
"""

import numpy as np

from embedkit.core.groups import crossed
from embedkit.core.head import Head, average, stacked_logits
from embedkit.core.rows import MISSING as MISSING
from embedkit.core.sampling import capped as capped
from embedkit.core.sampling import highest_first as highest_first
from embedkit.core.sampling import rank_within as rank_within
from embedkit.core.task import Fit, Task
from embedkit.core.threads import one_blas_thread
from embedkit.discovery.attributes import attributes_of
from embedkit.discovery.sample import Sample
from embedkit.discovery.shortcuts import MOST_CLASSES
from embedkit.methods.auto.stacking import SHARPNESS, fit_stacking
from embedkit.solvers.ridge import RANK as RANK
from embedkit.solvers.ridge import Components as Components
from embedkit.solvers.ridge import one_hot

PENALTIES = (0.5, 2.0, 8.0)  # of the ridge fits; their heads are averaged
MOST_GROUP_SCORES = 32  # with more groups, the ridge fits predict the attribute's value instead of the group
# Where no attribute is correlated with the class, a sharp maximum over groups would only cost mean accuracy.
LOW_SHARPNESS = 2.0


@one_blas_thread(scipy_too=True)
def auto(task: Task) -> Fit:
    """Fit one head for the worst group on train and val together, with whatever attribute labels they have.

    Args:
        task: The features, labels and partition.

    Returns:
        The fit. Its setting `groups` is given, completed, inferred or classes, by where the groups came from.

    Raises:
        NotApplicable: If train and val together lack a labelled row of some class.
    """
    sample = Sample.of(task)
    task.require_every_class(sample.labels, "train and val together")
    attributes = attributes_of(task, sample)
    if attributes.source in ("given", "completed"):
        task.note_absent(task.labels.groups(sample.rows), "the labelled part of train and val")
    elif len(task.labels.with_group(sample.rows)):
        task.notes.append(
            "The attribute labels are constant within each class, so they show no minority and were not used."
        )
    if attributes.source == "classes":
        reason = "No clear shortcut was found"
        if task.classes > MOST_CLASSES:
            reason = f"The search for a shortcut does not run with more than {MOST_CLASSES:,} classes"
        task.notes.append(
            f"{reason}, so only the classes are balanced. If you suspect one, check it with `annotate --attribute`."
        )
    # The target's rows form groups of their own, which gives them as much weight as all the others.
    inside = np.isin(sample.rows, task.labels.in_target(sample.rows)).astype(int)
    columns = [*attributes.values, *([inside] if np.ptp(inside) else [])]
    values = _combined_attributes(np.array(columns or [0 * sample.labels]), task.classes)
    head = _fit_head(
        task, sample, values, SHARPNESS if attributes.skewed or np.ptp(inside) else LOW_SHARPNESS
    )
    settings = {"rows": len(sample.rows), "groups": "inferred" if task.labels.inferred else attributes.source}
    searched = attributes.source in ("inferred", "classes")
    return Fit(head, settings, inferred=attributes.minority if searched else None)


def _combined_attributes(values: np.ndarray, classes: int) -> np.ndarray:
    """Combine several attributes into one, if that makes few groups.

    If they are kept apart, a head can use one attribute to do well on the groups of another.
    """
    joint = np.unique(values, axis=1, return_inverse=True)[1]
    return joint[None] if classes * (joint.max() + 1) <= MOST_GROUP_SCORES else values


def _stacking_rows(task: Task, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask of the rows that may fit the stacking step. Rows that trained the backbone look easier than new ones."""
    unseen = ~np.isin(rows, task.partition.erm)
    if task.head is not None:
        if len(np.unique(labels[unseen])) == task.classes:
            return unseen
        task.notes.append(
            "val lacks a class, so the final step of the fit also used the rows that trained the backbone."
        )
    return np.ones(len(rows), bool)


def _fit_head(task: Task, sample: Sample, values: np.ndarray, sharpness: float) -> Head:
    """For each penalty, fold the ridge fit and the stacking step into one linear head; then average the heads."""
    rows, labels, components = sample.rows, sample.labels, sample.components
    groups, stacking_rows = crossed(labels, values, task.classes), _stacking_rows(task, rows, labels)
    by_group = len(groups.names) <= MOST_GROUP_SCORES
    columns = [np.unique(codes, return_inverse=True)[1] for codes in (groups.members if by_group else values)]
    targets = np.hstack(
        [one_hot(codes, codes.max() + 1) for codes in (labels, *columns * bool(values.any()))]
    )
    own = _own_scores(task, rows[stacking_rows])
    heads = []
    for penalty in PENALTIES:
        weight, scores = components.ridge(penalty).fit(targets)
        scorer, scores = components.on_raw(Head(weight.T, np.zeros(weight.shape[1]))), scores[stacking_rows]
        if own:
            (head, logits), spread = own, scores[:, : task.classes].std()
            scorer = Head(
                np.vstack([scorer.weight, spread * head.weight]), np.append(scorer.bias, spread * head.bias)
            )
            scores = np.hstack([scores, spread * logits])
        stacker = fit_stacking(
            scores, labels[stacking_rows], task.classes, groups.take(stacking_rows), sharpness, bool(own)
        ).head
        heads.append(Head(stacker.weight @ scorer.weight, stacker.logits(scorer.bias)))
    return average(heads)


def _own_scores(task: Task, rows: np.ndarray) -> tuple[Head, np.ndarray] | None:
    """The model's own head, scaled so that its logits sum to zero and have unit deviation; and those logits."""
    if task.head is None:
        return None
    weight, bias = task.head.weight - task.head.weight.mean(axis=0), task.head.bias - task.head.bias.mean()
    (logits,) = stacked_logits([Head(weight, bias)], task.features, rows)
    spread = logits.std() or 1.0
    return Head(weight / spread, bias / spread), logits / spread
