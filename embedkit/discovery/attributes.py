"""The attributes of a sample's rows, from whatever labels there are: given, completed or inferred."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from embedkit.core.head import Matrix
from embedkit.core.objective import enough_labels
from embedkit.core.rows import INFERRED, MISSING, Categorical, Rows
from embedkit.core.sampling import highest_first
from embedkit.core.task import Task
from embedkit.discovery.completion import AttributeModel, complete
from embedkit.discovery.sample import Sample
from embedkit.discovery.shortcuts import Shortcut, find_shortcuts
from embedkit.solvers.ridge import one_hot

MOST_VALUES = 32  # of one attribute; the rarer ones are merged
# The share of rows on which two attributes must agree to count as one, overall and among the minority.
AGREEMENT, MINORITY_AGREEMENT = 0.8, 0.5
FEWEST_UNEXPLAINED = 5  # labelled minority rows; an attribute cannot be completed from fewer


@dataclass(frozen=True, eq=False)
class Attributes:
    """A value of each attribute for every row of a sample.

    Attributes:
        sample: The rows.
        values: An array for each attribute, the labelled ones first.
        source: given, completed, inferred or classes. The last means that there is no attribute.
        shortcuts: Those that the search found.
    """

    sample: Sample
    values: list[np.ndarray]
    source: str
    shortcuts: list[Shortcut] = field(default_factory=list)

    @property
    def skewed(self) -> bool:
        """Whether some class has a minority."""
        return bool(self.shortcuts) or any(_has_rare_group(self.sample.labels, own) for own in self.values)

    @property
    def skewed_in_train(self) -> bool:
        """Whether some class has a minority in train, which a balanced val may hide."""
        typical = self.sample.typical
        return self.skewed or any(
            _has_rare_group(self.sample.labels[typical], own[typical]) for own in self.values
        )

    @property
    def minority(self) -> np.ndarray:
        """The row numbers of the minorities that the search found, the clearest first for each shortcut."""
        places = [place for shortcut in self.shortcuts for place in shortcut.minority(self.sample.labels)]
        return self.sample.rows[list(dict.fromkeys(places))]

    def as_columns(self, features: Matrix, rows: Rows) -> Mapping[str, Categorical]:
        """Each attribute for a whole data set, by whether a row has its class's most common value.

        Args:
            features: The features of all rows.
            rows: Their classes. A row outside the sample gets a prediction from its own features and class.
        """
        sample, labels, columns = self.sample, rows.labels.codes, {}
        others = np.setdiff1d(np.flatnonzero(rows.labels.known), sample.rows)
        for index, values in enumerate(self.values, 1):
            usual = _most_common(sample.labels[sample.typical], values[sample.typical], sample.classes)
            predicted = AttributeModel.fit(sample, values).logits(features, others, labels[others])
            codes = np.full(len(rows), MISSING, np.int32)
            codes[sample.rows] = values != usual[sample.labels]
            codes[others] = predicted.argmax(axis=1) != usual[labels[others]]
            name = INFERRED if len(self.values) == 1 else f"{INFERRED}_{index}"
            columns[name] = Categorical(("majority", "minority"), codes)
        return columns


def _labelled_attributes(task: Task, sample: Sample) -> list[np.ndarray]:
    """For each attribute whose labels say more than the class does, each row's value or `MISSING`."""
    if not len(task.labels.with_group(sample.rows)):
        return []
    groups, given = task.labels.groups(sample.rows), []
    for members in groups.members:
        known = members != MISSING
        if len(np.unique(members[known])) > len(np.unique(sample.labels[known])):
            values = np.full(len(members), MISSING)
            assert groups.values is not None
            values[known] = _by_frequency(groups.values[members[known]])
            given.append(values)
    return given


def attributes_of(task: Task, sample: Sample) -> Attributes:
    """Complete the labelled attributes. If they have few labels or none, also search for shortcuts.

    Args:
        task: Gives the attribute labels.
        sample: The rows.
    """
    given, val = _labelled_attributes(task, sample), ~sample.in_train | sample.in_train.all()
    if any(enough_labels(own[part] != MISSING) for own in given for part in (val, slice(None))):
        source = "given" if np.min(given) != MISSING else "completed"
        return Attributes(sample, [complete(sample, own) for own in given], source)
    shortcuts = find_shortcuts(sample)
    found = [shortcut.values for shortcut in shortcuts]
    # A search over all rows estimates an attribute better than a fit to a few labels does.
    values = [complete(sample, own) for own in given if not _is_among(sample.labels, own, found)] + found
    return Attributes(sample, values, "completed" if given else "inferred" if found else "classes", shortcuts)


def _is_among(labels: np.ndarray, values: np.ndarray, found: list[np.ndarray]) -> bool:
    """Whether the known values of a labelled attribute add too little to the attributes that were found."""
    if not found:
        return False
    known = values != MISSING
    cells = np.unique(np.array(found)[:, known], axis=1, return_inverse=True)[1]
    labels, values = labels[known], values[known]
    right = _most_common(cells, values, cells.max() + 1)[cells] == values
    unusual = values != _most_common(labels, values, labels.max() + 1)[labels]
    if np.sum(unusual & ~right) < FEWEST_UNEXPLAINED:
        return True
    return right.mean() >= AGREEMENT and right[unusual].mean() >= MINORITY_AGREEMENT


def _most_common(keys: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` keys, the most common value among its rows."""
    return (one_hot(keys, size).T @ one_hot(values, values.max() + 1)).argmax(axis=1)


def _by_frequency(values: np.ndarray) -> np.ndarray:
    """Renumber values from the most frequent down, and merge those beyond `MOST_VALUES`."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(highest_first(counts)), MOST_VALUES - 1)[inverse]


def _has_rare_group(labels: np.ndarray, values: np.ndarray) -> bool:
    """Whether some group has clearly under half the rows that it would if class and value were independent."""
    counts = one_hot(labels, labels.max() + 1).T @ one_hot(values, values.max() + 1)
    return bool((2 * counts + 5 < np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(labels)).any())
