"""The method `auto`: fill in the attribute, predict class and group out of fold, and stack those predictions.

The stacking step minimises a soft maximum of the groups' losses. docs/auto.md gives the mathematics.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from embedkit.core.groups import crossed
from embedkit.core.head import Head, average, stacked_logits
from embedkit.core.rows import MISSING
from embedkit.core.sampling import capped, highest_first, rank_within
from embedkit.core.task import Fit, Task
from embedkit.core.threads import one_blas_thread
from embedkit.methods.auto.latent_attribute import MOST_CLASSES_SEARCHED, complete, find_latent_attribute
from embedkit.methods.auto.stacking import SHARPNESS, fit_stacking
from embedkit.solvers.ridge import RANK, Components, one_hot

PENALTIES = (0.5, 2.0, 8.0)  # of the ridge fits; their heads are averaged
MOST_ROWS = 16_384  # of train, and again of val
MOST_CLUSTER_ROWS = 512  # leaving a cluster out costs the cube of its size
MOST_VALUES = 32  # of one attribute; the rarer ones are merged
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
    rows = _sample(task)
    labels = task.labels.classes(rows)
    task.require_every_class(labels, "train and val together")
    components = Components.of(np.asarray(task.features[rows], np.float32), max(RANK, 2 * task.classes))
    components = replace(components, clusters=task.labels.clusters(rows))
    settings: dict[str, Any] = {"rows": len(rows)}
    inferred = None
    if given := _given_values(task, rows, labels):
        values = _combined_attributes(
            np.array([complete(components, labels, column) for column in given]), task.classes
        )
        settings["groups"] = "given" if np.min(given) != MISSING else "completed"
    else:
        latent_values, minority = _infer(task, components, labels)
        values, inferred = latent_values[None], rows[minority]
        settings["groups"] = "inferred" if len(minority) else "classes"
    return Fit(_fit_head(task, rows, components, values), settings, inferred=inferred)


def _sample(task: Task) -> np.ndarray:
    """The labelled rows of train and val. If there are too many, the largest groups are subsampled."""
    task.labelled(np.union1d(task.partition.erm, task.partition.held_out), "train or val")
    parts: list[np.ndarray] = []
    for part in map(task.labels.with_class, (task.partition.erm, task.partition.held_out)):
        part = part[rank_within(task.labels.clusters(part), task.random("clusters")) < MOST_CLUSTER_ROWS]
        cells = task.labels.groups(part).cells()
        strata = np.where(cells == MISSING, task.labels.classes(part), task.classes + cells)
        parts.append(part[capped(strata, task.random("rows", len(parts)), MOST_ROWS)])
    return np.union1d(*parts)


def _given_values(task: Task, rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """For each attribute whose labels say more than the class does, each row's value or `MISSING`."""
    if not len(task.labels.with_group(rows)):
        return []
    groups, given = task.labels.groups(rows), []
    for members in groups.members:
        known = members != MISSING
        if len(np.unique(members[known])) > len(np.unique(labels[known])):
            values = np.full(len(rows), MISSING)
            assert groups.values is not None
            values[known] = _by_frequency(groups.values[members[known]])
            given.append(values)
    if given:
        task.note_absent(groups, "the labelled part of train and val")
    else:
        task.notes.append(
            "The attribute labels are constant within each class, so they show no minority and were not used."
        )
    return given


def _by_frequency(values: np.ndarray) -> np.ndarray:
    """Renumber values from the most frequent down, and merge those beyond `MOST_VALUES`."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(highest_first(counts)), MOST_VALUES - 1)[inverse]


def _combined_attributes(values: np.ndarray, classes: int) -> np.ndarray:
    """Combine several attributes into one, if that makes few groups.

    If they are kept apart, a head can use one attribute to do well on the groups of another.
    """
    joint = np.unique(values, axis=1, return_inverse=True)[1]
    return joint[None] if classes * (joint.max() + 1) <= MOST_GROUP_SCORES else values


def _infer(task: Task, components: Components, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's value of the latent attribute, and the minority's positions. If none is found, zeros and none."""
    if latent := find_latent_attribute(components, labels):
        return latent.values, latent.minority
    reason = "No clear shortcut was found"
    if task.classes > MOST_CLASSES_SEARCHED:
        reason = f"The search for a shortcut does not run with more than {MOST_CLASSES_SEARCHED} classes"
    task.notes.append(
        f"{reason}, so only the classes are balanced. If you suspect a shortcut, label it as an attribute on val."
    )
    return np.zeros_like(labels), labels[:0]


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


def _fit_head(task: Task, rows: np.ndarray, components: Components, values: np.ndarray) -> Head:
    """For each penalty, fold the ridge fit and the stacking step into one linear head; then average the heads."""
    labels = task.labels.classes(rows)
    groups, stacking_rows = crossed(labels, values, task.classes), _stacking_rows(task, rows, labels)
    by_group = len(groups.names) <= MOST_GROUP_SCORES
    columns = [np.unique(codes, return_inverse=True)[1] for codes in (groups.members if by_group else values)]
    targets = np.hstack(
        [one_hot(codes, codes.max() + 1) for codes in (labels, *columns * bool(values.any()))]
    )
    own = _own_scores(task, rows[stacking_rows])
    sharpness = SHARPNESS if any(_has_rare_group(labels, column) for column in values) else LOW_SHARPNESS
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


def _has_rare_group(labels: np.ndarray, values: np.ndarray) -> bool:
    """Whether some group has clearly under half the rows that it would if class and value were independent."""
    counts = one_hot(labels, labels.max() + 1).T @ one_hot(values, values.max() + 1)
    return bool((2 * counts + 5 < np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(labels)).any())


def _own_scores(task: Task, rows: np.ndarray) -> tuple[Head, np.ndarray] | None:
    """The model's own head, scaled so that its logits sum to zero and have unit deviation; and those logits."""
    if task.head is None:
        return None
    weight, bias = task.head.weight - task.head.weight.mean(axis=0), task.head.bias - task.head.bias.mean()
    (logits,) = stacked_logits([Head(weight, bias)], task.features, rows)
    spread = logits.std() or 1.0
    return Head(weight / spread, bias / spread), logits / spread
