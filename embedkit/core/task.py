"""What a method is given, and what it gives back. Labels reach it only through `Labels`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import numpy as np

from embedkit.config import ChooseBy, choices
from embedkit.core.groups import Groups, groups_of, mistake_groups, nearest_class
from embedkit.core.head import Head, Matrix, stacked_predictions
from embedkit.core.metrics import worst_group_accuracy
from embedkit.core.objective import Objective
from embedkit.core.rows import Rows
from embedkit.core.sampling import stream
from embedkit.core.splits import ROLES, Partition, make_partition, with_clusters_whole
from embedkit.core.threads import thread_budget
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.validation import checked

FAR_BELOW_CHANCE = 0.75


class NotApplicable(EmbedkitError):
    """The cache lacks what a method needs. The message completes "METHOD cannot run: "."""


class Labels:
    """Hands out the labels that a method declared, and counts them. It holds no test labels at all."""

    def __init__(self, rows: Rows, partition: Partition, reads: frozenset[str]) -> None:
        self.class_names = rows.classes
        self._rows = rows.hide_labels(partition.test).hide_attributes(partition.test)
        self._groups = groups_of(self._rows)
        self._roles, self._reads = partition.roles(len(rows)), reads
        self._used = {"class": np.zeros(len(rows), bool), "attribute": np.zeros(len(rows), bool)}
        self._has_group = self._rows.labels.known & self._rows.has_attribute

    def with_class(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class. Asking costs no label."""
        return rows[self._rows.labels.known[rows]]

    def with_group(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that have a class and an attribute. Asking costs no label."""
        return rows[self._has_group[rows]]

    def classes(self, rows: np.ndarray) -> np.ndarray:
        self._require_declared("class", rows)
        self._count(rows, attributes=False)
        return self._rows.labels.codes[rows]

    def groups(self, rows: np.ndarray) -> Groups:
        self._require_declared("class", rows)
        self._require_declared("attribute", rows)
        self._count(rows, attributes=True)
        return self._groups.take(rows)

    def clusters(self, rows: np.ndarray) -> np.ndarray:
        """A number that is equal for copies and for the rows of one subject. Asking costs no label."""
        return self._rows.clusters_of(rows)

    def used(self) -> dict[str, int]:
        """How many rows' class and attribute labels have been read, for fitting or for choosing."""
        return {kind: int(rows.sum()) for kind, rows in self._used.items()}

    def _objective(self, rows: np.ndarray, attributes: bool) -> Objective:
        self._count(rows, attributes)
        known = self._rows.take(rows)
        return Objective.for_choosing(known if attributes else replace(known, attributes={}))

    def _count(self, rows: np.ndarray, attributes: bool) -> None:
        self._used["class"][self.with_class(rows)] = True
        if attributes:
            self._used["attribute"][self.with_group(rows)] = True

    def _require_declared(self, kind: str, rows: np.ndarray) -> None:
        for code in np.unique(self._roles[rows]):
            read = f"{ROLES[code] if code >= 0 else 'unused'}.{kind}"
            if read not in self._reads:
                raise EmbedkitError(f"The method read {read!r} labels, which are not among its `reads`.")


@dataclass(frozen=True, eq=False)
class Fit:
    """A head, with the settings that led to it."""

    head: Head
    settings: Mapping[str, Any] = field(default_factory=dict)  # plain JSON values
    picked: np.ndarray | None = None  # the rows that a selective method fitted on
    inferred: np.ndarray | None = None  # rows that the method took for a minority, clearest first


@dataclass(frozen=True, eq=False)
class Task:
    features: Matrix
    partition: Partition
    labels: Labels
    seed: int
    head: Head | None = None  # the model's own; if there is one, the `erm` rows trained the backbone
    early_logits: Mapping[str, np.ndarray] = field(
        default_factory=dict
    )  # rows × classes; NaN outside the pool
    device: str = "cpu"
    choose_by: str = "auto"
    notes: list[str] = field(default_factory=list)  # what the user should be told about this fit

    def __post_init__(self) -> None:
        require_choice("way of choosing", self.choose_by, choices(ChooseBy))

    @property
    def classes(self) -> int:
        return len(self.labels.class_names)

    def random(self, *purpose: str | int | float) -> np.random.Generator:
        return stream(self.seed, *purpose)

    def own_head(self) -> Head:
        if self.head is None:
            raise NotApplicable("the cache holds no head. Extract from a `train` run or with --checkpoint.")
        return self.head

    def fresh_head(self) -> Head:
        return Head(np.zeros((self.classes, self.features.shape[1])), np.zeros(self.classes))

    def labelled(self, rows: np.ndarray, where: str, attributes: bool = False) -> np.ndarray:
        """Those of `rows` that have the labels; `where` names them in the error if none has."""
        found = self.labels.with_group(rows) if attributes else self.labels.with_class(rows)
        if not len(found):
            hint = "Name a column with --attribute and fill it" if attributes else "Label some"
            kind = "class and attribute" if attributes else "class"
            raise NotApplicable(f"no row of {where} has {kind} labels. {hint}.")
        return found

    def require_every_class(self, labels: np.ndarray, where: str) -> None:
        absent = np.flatnonzero(np.bincount(labels, minlength=self.classes) == 0)
        if len(absent):
            names = some(repr(self.labels.class_names[index]) for index in absent)
            raise NotApplicable(
                f"{where} has no labelled row of class {names}. Add some, or remove the class."
            )

    def note_absent(self, groups: Groups, where: str) -> None:
        if absent := [name for name, count in zip(groups.names, groups.counts(), strict=True) if not count]:
            self.notes.append(f"{where} has no row of {some(f'[{name}]' for name in absent)}.")

    def choose(
        self, candidates: Sequence[Fit], rows: np.ndarray | None = None, last_wins: bool = False
    ) -> Fit:
        """The candidate with the best worst-group accuracy on the tune rows, or on other held-out `rows`.

        Without attribute labels the worst class decides, or the worst inferred group if that is asked for.
        """
        candidates = _finite(candidates)
        if len(candidates) == 1:
            return candidates[0]
        rows = self.partition.tune if rows is None else rows
        self.labelled(rows, "val", attributes=self.choose_by == "worst-group")
        rows = self.labels.with_class(rows)
        objective = self.labels._objective(rows, attributes=self.choose_by in ("auto", "worst-group"))
        groups, way = objective.groups, "worst-group" if objective.grouped_by else "worst-class"
        self.note_absent(groups, "the part of val that chose the settings")
        if self.choose_by == "inferred":
            wrong = nearest_class(self.features, rows, groups.members[0]) != groups.members[0]
            groups, way = mistake_groups(groups.members[0], wrong, groups.names), "inferred"
        return self.choose_among(candidates, rows, groups, way, last_wins)

    def choose_among(
        self, candidates: Sequence[Fit], rows: np.ndarray, groups: Groups, way: str, last_wins: bool = False
    ) -> Fit:
        """The candidate that does best on the worst of the `groups` of `rows`. `way` goes on record."""
        candidates = _finite(candidates)
        truth = groups.classes[groups.members.max(axis=0)]
        correct = stacked_predictions([fit.head for fit in candidates], self.features, rows) == truth
        scores = np.array([worst_group_accuracy(hits, groups) for hits in correct])
        # Where every sound head misses a tiny group, one that is mostly wrong could win by a lucky row.
        scores -= correct.mean(axis=1) < FAR_BELOW_CHANCE / self.classes
        best = candidates[np.flatnonzero(scores == scores.max())[-1 if last_wins else 0]]
        return replace(best, settings={**best.settings, "chosen_by": way})


def _finite(candidates: Sequence[Fit]) -> list[Fit]:
    if finite := [fit for fit in candidates if np.isfinite(fit.head.weight).all()]:
        return finite
    raise NotApplicable("every candidate diverged. Lower the learning rates.")


@dataclass(frozen=True)
class Method:
    """A way to get a head.

    `fit` is a frozen dataclass of settings that is called with a `Task`, or a plain function of one.
    `reads` declares the labels that it fits on, as "ROLE.class" or "ROLE.attribute"; `Task.choose` needs none.
    """

    name: str
    summary: str
    fit: Callable[[Task], Fit]
    reads: frozenset[str] = frozenset()
    seeds: tuple[int, ...] = (1, 2, 3)
    _: KW_ONLY
    train_only: bool = False  # its head depends on neither val nor the seed, so one fit serves every fold
    parallel: bool = False  # it may run in a worker process, and shares its own work among threads
    # For a method that can run on a GPU: its arithmetic, from its settings, the partition, classes and width.
    gpu_flop: Callable[[Any, Partition, int, int], float] | None = None
    default: bool = False  # `probe` runs it when no method is named
    preferred: bool = False  # it is recommended where val cannot tell it from the best
    paper_settings: str | None = None  # the key of the settings that a benchmark has for it

    def __post_init__(self) -> None:
        allowed = [f"{role}.{kind}" for role in ROLES[:-1] for kind in ("class", "attribute")]
        for read in self.reads:
            require_choice("kind of label", read, allowed)

    def run(self, task: Task) -> Fit:
        with thread_budget() if self.parallel else nullcontext():
            return self.fit(task)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that users can change, with their values."""
        fit: Any = self.fit
        declared = fields(fit) if hasattr(fit, "__dataclass_fields__") else ()
        return {item.name: getattr(fit, item.name) for item in declared if not item.metadata.get("fixed")}

    def named(self, name: str) -> "Method":
        """This method under another name, so that two of its settings can be compared."""
        return replace(self, name=name)

    def using(self, **settings: Any) -> "Method":
        """This method with other settings. A single value may stand for a grid of one."""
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
    """Marks a field of a method's settings that defines the method, so users cannot change it."""
    return field(kw_only=True, metadata={"fixed": True})


@dataclass(frozen=True, eq=False)
class Features:
    """All that the methods work on: a cache, or arrays in memory."""

    values: Matrix
    rows: Rows
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] = field(default_factory=dict)
    roles: np.ndarray | None = None  # the partition fixed by training, as `Partition.roles` gives it
    unreadable: Mapping[str, int] = field(
        default_factory=dict
    )  # test rows that were left out, by group or class


def partition_of(features: Features, seed: int) -> Partition:
    """The partition that training fixed, or else the seed's own."""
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
    labels = Labels(features.rows, partition, method.reads)
    return Task(
        features.values, partition, labels, seed, features.head, features.early_logits, device, choose_by
    )
