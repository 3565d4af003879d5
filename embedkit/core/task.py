"""The interface of methods: `Method`, the `Task` that it is given, and the `Fit` that it returns.

A task is made from `Features`, and labels reach a method only through `Labels`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import numpy as np

from embedkit.config import ChooseBy, Goal, choices
from embedkit.core.groups import Groups, groups_of, mistake_groups, nearest_class
from embedkit.core.head import Head, Matrix, stacked_predictions
from embedkit.core.metrics import worst_group_accuracy
from embedkit.core.objective import Objective, positive_class
from embedkit.core.predictions import Predictions
from embedkit.core.rows import MISSING, Rows
from embedkit.core.sampling import stream
from embedkit.core.splits import ROLES, Partition, make_partition, with_clusters_whole
from embedkit.core.threads import thread_budget
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.validation import checked

FAR_BELOW_CHANCE = 0.75  # a candidate whose mean accuracy is under this share of chance loses to any other


class NotApplicable(EmbedkitError):
    """The cache lacks what a method needs. The message completes "METHOD cannot run: "."""


class Labels:
    """Gives a method the labels that it declared, and counts those it reads. It holds no test labels.

    Attributes:
        class_names: The names of the classes.
        inferred: Whether `groups` includes inferred attributes that the user has supplied.
    """

    class_names: tuple[str, ...]
    inferred: bool

    def __init__(self, rows: Rows, partition: Partition, reads: frozenset[str]) -> None:
        """Keep a copy of the labels, without those of the test rows.

        Args:
            rows: The whole data set.
            partition: The role of each row.
            reads: The labels that may be read, as in `Method.reads`.
        """
        self.class_names = rows.classes
        self._rows = rows.hide_labels(partition.test).hide_attributes(partition.test)
        self.inferred = rows.fit_on_inferred
        grouped = replace(
            self._rows, attributes={**self._rows.attributes, **(self._rows.inferred if self.inferred else {})}
        )
        self._groups = groups_of(grouped)
        self._roles, self._reads = partition.roles(len(rows)), reads
        self._used = {"class": np.zeros(len(rows), bool), "attribute": np.zeros(len(rows), bool)}
        self._has_group = grouped.labels.known & grouped.has_attribute

    def with_class(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return rows[self._rows.labels.known[rows]]

    def with_group(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class and an attribute. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return rows[self._has_group[rows]]

    def classes(self, rows: np.ndarray) -> np.ndarray:
        """Read the class of each row, as an index into `class_names` or `MISSING`.

        Args:
            rows: Row numbers.

        Raises:
            EmbedkitError: If the method did not declare the class labels of these rows' roles.
        """
        self._require_declared("class", rows)
        self._count(rows, attributes=False)
        return self._rows.labels.codes[rows]

    def groups(self, rows: np.ndarray) -> Groups:
        """Read the groups of some rows.

        Args:
            rows: Row numbers.

        Raises:
            EmbedkitError: If the method did not declare the class and attribute labels of these rows' roles.
        """
        self._require_declared("class", rows)
        self._require_declared("attribute", rows)
        self._count(rows, attributes=True)
        return self._groups.take(rows)

    def clusters(self, rows: np.ndarray) -> np.ndarray:
        """A number per row, equal for copies and for the rows of one subject. This does not count as reading a label.

        Args:
            rows: Row numbers.
        """
        return self._rows.clusters_of(rows)

    def in_target(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that stand for deployment; none if there is no target. This reads no label.

        Args:
            rows: Row numbers.
        """
        return rows[:0] if self._rows.target is None else rows[self._rows.target[rows]]

    def used(self) -> dict[str, int]:
        """How many rows' class and attribute labels have been read, for fitting or for choosing."""
        return {kind: int(rows.sum()) for kind, rows in self._used.items()}

    def _objective(self, rows: np.ndarray, attributes: bool, goal: Goal) -> Objective:
        self._count(rows, attributes)
        known = self._rows.take(rows)
        return Objective.for_choosing(
            known if attributes else replace(known, attributes={}, inferred={}), goal
        )

    def _count(self, rows: np.ndarray, attributes: bool) -> None:
        self._used["class"][self.with_class(rows)] = True
        if attributes:
            grouped = self.with_group(rows)
            self._used["attribute"][grouped[self._rows.has_attribute[grouped]]] = True

    def _require_declared(self, kind: str, rows: np.ndarray) -> None:
        for code in np.unique(self._roles[rows]):
            read = f"{ROLES[code] if code >= 0 else 'unused'}.{kind}"
            if read not in self._reads:
                raise EmbedkitError(f"The method read {read!r} labels, which are not among its `reads`.")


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


@dataclass(frozen=True)
class Method:
    """A named way to fit a head.

    Attributes:
        name: Its name on the command line and in results.
        summary: One line for `embedkit list methods`.
        fit: A function of a `Task`, or a frozen dataclass of settings that is called with one.
        reads: The labels that it fits on, as "ROLE.class" or "ROLE.attribute". `Task.choose` needs none declared.
        seeds: The seeds that it runs with by default.
        train_only: Its head depends on neither val nor the seed, so one fit serves every fold.
        parallel: It may run in a worker process, and divides its own work among threads.
        gpu_flop: Estimates a fit's operations from `fit`, the partition, classes and width. None if CPU only.
        default: `probe` runs it when no method is named.
        preferred: It is recommended if val cannot distinguish it from the best.
        needs_target: It is a default method only if some rows stand for deployment.
        paper_settings: Its key in a benchmark's `method_settings`.
    """

    name: str
    summary: str
    fit: Callable[[Task], Fit]
    reads: frozenset[str] = frozenset()
    seeds: tuple[int, ...] = (1, 2, 3)
    _: KW_ONLY
    train_only: bool = False
    parallel: bool = False
    gpu_flop: Callable[[Any, Partition, int, int], float] | None = None
    default: bool = False
    preferred: bool = False
    needs_target: bool = False
    paper_settings: str | None = None

    def __post_init__(self) -> None:
        allowed = [f"{role}.{kind}" for role in ROLES[:-1] for kind in ("class", "attribute")]
        for read in self.reads:
            require_choice("kind of label", read, allowed)

    def run(self, task: Task) -> Fit:
        """Fit a head, with BLAS held to one thread if the method is `parallel`.

        Args:
            task: A task that `make_task` made for this method.

        Raises:
            NotApplicable: If the task lacks what the method needs.
        """
        with thread_budget() if self.parallel else nullcontext():
            return self.fit(task)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that users can change, with their values."""
        fit: Any = self.fit
        declared = fields(fit) if hasattr(fit, "__dataclass_fields__") else ()
        return {item.name: getattr(fit, item.name) for item in declared if not item.metadata.get("fixed")}

    def named(self, name: str) -> "Method":
        """This method under another name, so that two of its settings can be compared.

        Args:
            name: The name to show in results.
        """
        return replace(self, name=name)

    def using(self, **settings: Any) -> "Method":
        """This method with other settings.

        Args:
            **settings: New values by name. A single value is accepted for a grid.

        Raises:
            EmbedkitError: If a setting is unknown or its value is not allowed.
        """
        current = self.settings
        for name in settings:
            require_choice(f"setting of {self.name}", name, current)
        fit: Any = self.fit
        values = {
            name: value.tolist() if hasattr(value, "tolist") else value for name, value in settings.items()
        }
        for name, value in values.items():
            if isinstance(current[name], tuple) and not isinstance(value, list | tuple):
                values[name] = (value,)
        return replace(self, fit=replace(fit, **checked(type(fit), values, "setting"))) if values else self


def fixed() -> Any:
    """A dataclass field for a setting that defines the method, so that users cannot change it."""
    return field(kw_only=True, metadata={"fixed": True})


@dataclass(frozen=True, eq=False)
class Features:
    """Everything that methods and scoring work on, from a cache or from arrays in memory.

    Attributes:
        values: The features, as rows × width.
        rows: Each row's labels, split and cluster.
        head: The model's own head, if it has one.
        early_logits: Each early checkpoint's logits, as rows × classes.
        roles: The partition that training fixed, as `Partition.roles` gives it.
        unreadable: How many test rows were left out as unreadable, by the name of their group or class.
        goal: What heads are judged by. Its target is marked in `rows`.
    """

    values: Matrix
    rows: Rows
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] = field(default_factory=dict)
    roles: np.ndarray | None = None
    unreadable: Mapping[str, int] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)

    def predictions(self, head: Head, rows: np.ndarray) -> Predictions:
        """Predict some rows, and compare the predictions with their labels.

        Args:
            head: The head that predicts.
            rows: The numbers of labelled rows.
        """
        labels, positive = self.rows.labels.codes[rows], positive_class(self.rows, self.goal)
        return Predictions.of(head, self.values, rows, labels, positive)


def partition_of(features: Features, seed: int) -> Partition:
    """The partition that training fixed, or else a random one.

    Args:
        features: The rows to partition.
        seed: Decides the random partition.
    """
    if features.roles is None:
        return make_partition(features.rows, seed)
    return with_clusters_whole(Partition.from_roles(features.roles), features.rows)


def make_task(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str = "cpu",
    choose_by: str = "auto",
) -> Task:
    """Build the task for one fit, with access to only the labels that the method declares.

    Args:
        method: The method that will be given the task.
        features: The features and labels of all rows.
        partition: The role of each row.
        seed: For the method's random streams.
        device: Where minibatch methods run.
        choose_by: The criterion by which the method chooses among its candidates.
    """
    labels = Labels(features.rows, partition, method.reads)
    return Task(
        features.values,
        partition,
        labels,
        seed,
        features.head,
        features.early_logits,
        device,
        choose_by,
        features.goal,
    )
