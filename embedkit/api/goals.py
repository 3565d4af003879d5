"""Turning the options that state an objective into a positive class and target rows of one data set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embedkit.config import NO_TARGET, UNLABELLED, Goal
from embedkit.core.features import Features
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.data.tables import likeness_key, plain_name, tidy
from embedkit.errors import EmbedkitError, unknown
from embedkit.selection.shift import unlabelled_differ


def with_goal(features: Features, goal: Goal, columns: Callable[[], Mapping[str, Sequence[str]]]) -> Features:
    """Return features with a goal, and with its target marked in their rows.

    Args:
        features: With all their attributes, and their labels before any answers.
        goal: As the user gave it. In the result, its names are spelt as the data spells them.
        columns: Reads the data's other columns, with a cell for each row.

    Raises:
        EmbedkitError: If a class, column or value is unknown, or the metric does not suit the classes.
    """
    rows = features.rows
    if goal.metric == "auroc" and goal.positive is None and len(rows.classes) > 2:
        raise EmbedkitError("AUROC ranks one class against the others. Name it with --positive.")
    positive = None if goal.positive is None else _spelt("class", str(goal.positive), rows.classes)
    name = plain_name(goal.target).replace("unlabeled", UNLABELLED)
    if name == "auto":
        name = UNLABELLED if unlabelled_differ(features.values, rows) else NO_TARGET
    if name == NO_TARGET:
        target = None
    elif name == UNLABELLED:
        target = ~rows.labels.known & (rows.splits == SPLITS.index("val"))
        if not target.any():
            raise EmbedkitError("--target unlabelled needs val rows with an empty label, and there are none.")
    else:
        name, target = _by_column(goal.target, rows, columns)
    return replace(
        features, rows=replace(rows, target=target), goal=replace(goal, target=name, positive=positive)
    )


def _by_column(
    text: str, rows: Rows, columns: Callable[[], Mapping[str, Sequence[str]]]
) -> tuple[str, np.ndarray]:
    name, equals, value = text.partition("=")
    if not equals:
        raise EmbedkitError(f"--target takes COLUMN=VALUE, {UNLABELLED} or {NO_TARGET}, not {text!r}.")
    known = dict(rows.attributes)
    if plain_name(name) not in map(plain_name, known):
        known |= {own: Categorical.of(list(map(tidy, cells))) for own, cells in columns().items()}
    if not (found := [own for own in known if plain_name(own) == plain_name(name)]):
        raise unknown("column for --target", name, known)
    column = known[found[0]]
    value = _spelt(f"value of {found[0]}", value, column.names)
    alike = [code for code, own in enumerate(column.names) if likeness_key(own) == likeness_key(value)]
    return f"{found[0]}={value}", np.isin(column.codes, alike)


def _spelt(what: str, name: str, names: Sequence[str]) -> str:
    alike = [own for own in names if likeness_key(own) == likeness_key(tidy(name))]
    if not alike:
        raise unknown(what, name, names)
    return name if name in alike else alike[0]
