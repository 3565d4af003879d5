"""The `Task` that a method is given, and the `Fit` that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from embedkit.config import ChooseBy, Goal, choices
from embedkit.core.groups import Groups, groups_of, mistake_groups, nearest_class
from embedkit.core.head import Head, Matrix, stacked_predictions
from embedkit.core.labels import Labels
from embedkit.core.metrics import worst_group_accuracy
from embedkit.core.objective import positive_class
from embedkit.core.predictions import Predictions
from embedkit.core.rows import MISSING
from embedkit.core.sampling import stream
from embedkit.core.splits import Partition
from embedkit.errors import EmbedkitError, require_choice, some

FAR_BELOW_CHANCE = 0.75  # a candidate whose mean accuracy is under this share of chance loses to any other


class NotApplicable(EmbedkitError):
    """The cache lacks what a method needs. The message completes "METHOD cannot run: "."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A head, with the settings that led to it.

    Attributes:
        head: It acts on raw features.
        settings: Plain JSON values, which are saved with the result.
        picked: The numbers of the rows that a selective method fitted on.
        inferred: The numbers of the rows that the method inferred to be a minority, the most certain first.
    """

    head: Head
    settings: Mapping[str, Any] = field(default_factory=dict)
    picked: np.ndarray | None = None
    inferred: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """Everything that a method may use for one fit.

    Attributes:
        features: The features of all rows. They may be larger than memory, so index only the rows needed.
        partition: The role of each row.
        labels: The only access to labels.
        seed: The seed behind `random`.
        head: The model's own head. If there is one, the `erm` rows trained the backbone.
        early_logits: Each early checkpoint's logits, as rows × classes; NaN outside the pool.
        device: Where minibatch methods run.
        choose_by: The criterion of `choose`: auto, worst-group, worst-class or inferred.
        goal: What the user wants of the head. `choose` follows it.
        notes: Sentences that the method appends, to be shown with its result.
    """

    features: Matrix
    partition: Partition
    labels: Labels
    seed: int
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] = field(default_factory=dict)
    device: str = "cpu"
    choose_by: str = "auto"
    goal: Goal = field(default_factory=Goal)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_choice("way of choosing", self.choose_by, choices(ChooseBy))

    @property
    def classes(self) -> int:
        """The number of classes."""
        return len(self.labels.class_names)

    def random(self, *purpose: str | int | float) -> np.random.Generator:
        """A random generator that depends only on the task's seed and a purpose.

        Args:
            *purpose: Words and numbers that name the use. Different purposes give independent streams.
        """
        return stream(self.seed, *purpose)

    def own_head(self) -> Head:
        """The model's own head.

        Raises:
            NotApplicable: If there is none.
        """
        if self.head is None:
            raise NotApplicable("the cache holds no head. Extract from a `train` run or with --checkpoint.")
        return self.head

    def fresh_head(self) -> Head:
        """A head of zeros."""
        return Head(np.zeros((self.classes, self.features.shape[1])), np.zeros(self.classes))

    def labelled(self, rows: np.ndarray, where: str, attributes: bool = False) -> np.ndarray:
        """Those of `rows` that have the labels that a method needs.

        Args:
            rows: Row numbers.
            where: What the error message calls these rows, such as "val".
            attributes: Require an attribute as well as a class.

        Raises:
            NotApplicable: If no row has them.
        """
        found = self.labels.with_group(rows) if attributes else self.labels.with_class(rows)
        if not len(found):
            hint = (
                "Name a column with --attribute, and give these rows values in it"
                if attributes
                else "Label some rows"
            )
            kind = "class and attribute" if attributes else "class"
            raise NotApplicable(f"no row of {where} has {kind} labels. {hint}.")
        return found

    def require_every_class(self, labels: np.ndarray, where: str) -> None:
        """Check that every class occurs among some rows.

        Args:
            labels: The rows' classes.
            where: What the error message calls these rows.

        Raises:
            NotApplicable: If a class has no row.
        """
        absent = np.flatnonzero(np.bincount(labels, minlength=self.classes) == 0)
        if len(absent):
            names = some(repr(self.labels.class_names[index]) for index in absent)
            raise NotApplicable(
                f"{where} has no labelled row of class {names}. Add some, or remove the class."
            )

    def note_absent(self, groups: Groups, where: str) -> None:
        """Add a note that names the groups with no rows, if there are any.

        Args:
            groups: The groups of some rows.
            where: What the note calls these rows.
        """
        if absent := [name for name, count in zip(groups.names, groups.counts(), strict=True) if not count]:
            self.notes.append(f"{where} has no row of {some(f'[{name}]' for name in absent)}.")

    def choose(
        self, candidates: Sequence[Fit], rows: np.ndarray | None = None, last_wins: bool = False
    ) -> Fit:
        """The best candidate on held-out rows, by the goal's metric and on its target.

        By default that is worst-group accuracy. Without attribute labels, the worst inferred group decides,
        or else the worst class.

        Args:
            candidates: Those that diverged are skipped. If only one is left, no labels are read.
            rows: The row numbers to score on. By default, the tune rows.
            last_wins: Give a tie to the last candidate instead of the first.

        Raises:
            NotApplicable: If every candidate diverged, or no row has the labels that `choose_by` needs.
        """
        candidates = _finite(candidates)
        if len(candidates) == 1:
            return candidates[0]
        rows = self.partition.tune if rows is None else rows
        self.labelled(rows, "val", attributes=self.choose_by == "worst-group")
        rows = self.labels._rows.on_target(self.labels.with_class(rows))
        objective = self.labels._objective(rows, self.choose_by in ("auto", "worst-group"), self.goal)
        if self.choose_by == "auto" and objective.metric != "worst-group":
            truth = objective.rows.labels.codes, positive_class(objective.rows, self.goal)
            values = [
                objective.value(Predictions.of(fit.head, self.features, rows, *truth)) for fit in candidates
            ]
            return _best(candidates, np.array(values), objective.metric, last_wins)
        groups, way = objective.groups, "worst-group" if objective.grouped_by else "worst-class"
        if objective.inferred:
            way = "inferred"
        else:
            shown = groups_of(objective.rows) if objective.grouped_by else groups
            self.note_absent(shown, "the part of val used to choose the settings")
        if self.choose_by == "inferred":
            wrong = nearest_class(self.features, rows, groups.members[0]) != groups.members[0]
            groups, way = mistake_groups(groups.members[0], wrong, groups.names), "inferred"
        return self.choose_among(candidates, rows, groups, way, last_wins)

    def choose_among(
        self, candidates: Sequence[Fit], rows: np.ndarray, groups: Groups, way: str, last_wins: bool = False
    ) -> Fit:
        """The candidate with the best accuracy on the worst of the given groups.

        Args:
            candidates: Those that diverged are skipped.
            rows: The row numbers to score on.
            groups: The groups of `rows`. Every row must be in one that has a class.
            way: The name of the criterion, which is recorded as the setting `chosen_by`.
            last_wins: Give a tie to the last candidate instead of the first.

        Raises:
            NotApplicable: If every candidate diverged.
        """
        candidates = _finite(candidates)
        truth = np.append(groups.classes, MISSING)[groups.members].max(axis=0)
        correct = stacked_predictions([fit.head for fit in candidates], self.features, rows) == truth
        scores = np.array([worst_group_accuracy(hits, groups) for hits in correct])
        # If every good head scores zero on a tiny group, a head that is mostly wrong could win by one lucky row.
        scores -= correct.mean(axis=1) < FAR_BELOW_CHANCE / self.classes
        return _best(candidates, scores, way, last_wins)


def _best(candidates: Sequence[Fit], scores: np.ndarray, way: str, last_wins: bool) -> Fit:
    best = candidates[np.flatnonzero(scores == scores.max())[-1 if last_wins else 0]]
    return replace(best, settings={**best.settings, "chosen_by": way})


def _finite(candidates: Sequence[Fit]) -> list[Fit]:
    if finite := [fit for fit in candidates if np.isfinite(fit.head.weight).all()]:
        return finite
    raise NotApplicable("every candidate diverged. Lower the learning rates.")
