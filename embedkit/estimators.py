"""The scikit-learn interface: a classifier that can use any of the methods, and a worst-group scorer."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import make_scorer
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from embedkit.catalog.methods import TRAIN_CLASSES, find_method
from embedkit.core import metrics
from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.core.head import Head, log_softmax, softmax
from embedkit.core.method import Method, make_task
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.core.sampling import rank_within, stream
from embedkit.core.splits import ROLES, Partition, make_partition
from embedkit.core.task import NotApplicable
from embedkit.data.tables import read_table
from embedkit.errors import EmbedkitError, require_choice
from embedkit.methods.retrain import Retrain

__all__ = ["LastLayerClassifier", "worst_group_accuracy", "worst_group_scorer"]

# Where a method needs a model's head and is given none, linear probes trained for these numbers of epochs
# replace the model and its early checkpoints.
STAND_IN_EPOCHS, EARLY_EPOCHS = 20, (2, 4, 10)


class LastLayerClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier on features, fitted by one of embedkit's methods.

    Attributes:
        classes_: The class labels, sorted.
        head_: The fitted head.
        coef_: Its weight, as classes × features. Two classes also have a row each.
        intercept_: Its bias, one per class.
        settings_: The settings that the method used or chose.
        labels_used_: How many class labels and how many attribute labels the method read.
        notes_: Remarks about the fit, such as groups that had no rows.
    """

    classes_: np.ndarray
    head_: Head
    coef_: np.ndarray
    intercept_: np.ndarray
    settings_: dict[str, Any]
    labels_used_: dict[str, int]
    notes_: list[str]

    __metadata_request__fit: ClassVar = {"attribute": True, "split": True, "early_logits": True}

    def __init__(
        self,
        method: str | Method = "class-balanced",
        *,
        settings: Mapping[str, Any] | None = None,
        head: Head | tuple[Any, Any] | None = None,
        tune_share: float = 0.3,
        choose_by: str = "auto",
        random_state: Any = 1,
    ) -> None:
        """Store the parameters. They are checked by `fit`.

        Args:
            method: A name from `embedkit list methods`, or a `Method`.
            settings: The method's settings, as in `{"rates": (0.01, 0.1)}`.
            head: The model's own last layer, as a `Head` or as (weight, bias), with a row for each class in sorted
                order. With it and no `split`, all rows count as held out. Without it, a method that needs one
                first fits a linear probe on some of the rows.
            tune_share: The share of each group that is held out, if the method has settings to choose among.
            choose_by: The criterion for that choice: auto, worst-group, worst-class or inferred.
            random_state: The seed, a `RandomState` to draw one from, or None.
        """
        self.method, self.settings, self.head = method, settings, head
        self.tune_share, self.choose_by, self.random_state = tune_share, choose_by, random_state

    def fit(
        self, X: Any, y: Any, attribute: Any = None, split: Any = None, early_logits: Any = None
    ) -> "LastLayerClassifier":
        """Fit the head, and return this classifier.

        Args:
            X: The features, as rows × features.
            y: Each row's class.
            attribute: A value per row, or a column per attribute. None and NaN are missing values.
            split: train, val or test for each row, which gives the rows the roles that they have in `probe`.
            early_logits: The logits of early checkpoints, as rows × classes or rows × checkpoints × classes.

        Raises:
            EmbedkitError: If a parameter is invalid, or `y` has only one class.
            NotApplicable: If the method needs labels or logits that it was not given.
        """
        X, y = validate_data(self, X, y, dtype=np.float32, order="C")
        check_classification_targets(y)
        check_consistent_length(y, attribute, split, early_logits)
        classes = np.unique(y)
        if len(classes) < 2:
            raise EmbedkitError(f"y has 1 class, {classes[0]!r}. A classifier needs rows of at least two.")
        if not 0 < self.tune_share < 1:
            raise EmbedkitError(f"tune_share must lie between 0 and 1, not {self.tune_share!r}.")
        method = find_method(self.method).using(**self.settings or {})
        head = _given_head(self.head, (len(classes), X.shape[1]))
        features = Features(X, _rows(y, attribute, split), head, _early(early_logits, len(classes)))
        seed = _seed(self.random_state)
        try:
            self._fit(method, features, split is not None, seed)
        except NotApplicable:
            if attribute is not None or not any(name.endswith(".attribute") for name in method.reads):
                raise
            self._fit(method, replace(features, rows=_rows(y, [0] * len(y), split)), split is not None, seed)
            warnings.warn(
                f"fit got no `attribute`, so {method.name} used the classes as the groups.", stacklevel=2
            )
        self.classes_ = classes
        return self

    def _fit(self, method: Method, features: Features, was_split: bool, seed: int) -> None:
        plans = (
            _as_split(features, seed)
            if was_split
            else _partitions_to_try(method, features, self.tune_share, seed)
        )
        for given, partition in plans:
            task = make_task(method, given, partition, seed, choose_by=self.choose_by)
            try:
                fit = method.run(task)
            except NotApplicable as error:
                reason = str(error)
                continue
            self.head_, self.coef_, self.intercept_ = fit.head, fit.head.weight, fit.head.bias
            self.settings_, self.labels_used_ = dict(fit.settings), task.labels.used()
            self.notes_ = list(dict.fromkeys(task.notes))
            if given is not features:
                self.notes_.append(
                    f"A linear probe on {len(partition.erm):,} labelled rows was used in place of the model's head."
                )
            return
        raise NotApplicable(
            f"{method.name} cannot run: {reason} The estimator takes the model's head as `head`, and fit takes "
            "`attribute` and `early_logits`."
        )

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, as rows × classes. For two classes, the second minus the first, as one value per row.

        Args:
            X: The features, as rows × features.
        """
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict(self, X: Any) -> np.ndarray:
        """Each row's predicted class label.

        Args:
            X: The features, as rows × features.
        """
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The class probabilities, as rows × classes.

        Args:
            X: The features, as rows × features.
        """
        return softmax(self._logits(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of the class probabilities, as rows × classes.

        Args:
            X: The features, as rows × features.
        """
        return log_softmax(self._logits(X))

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.head_.logits(validate_data(self, X, reset=False, dtype=np.float64))


def worst_group_accuracy(y_true: Any, y_pred: Any, *, attribute: Any) -> float:
    """The lowest accuracy on any group, which is a class with one value of an attribute.

    Args:
        y_true: Each row's class.
        y_pred: Each row's predicted class.
        attribute: A value per row, or a column per attribute. With None, the groups are the classes.

    Raises:
        EmbedkitError: If `attribute` is given but all its values are missing.
    """
    check_consistent_length(y_true, y_pred, attribute)
    y_true = column_or_1d(y_true)
    groups = groups_of(_rows(y_true, attribute, None))
    if not groups.counts().any():
        raise EmbedkitError("No row has an attribute, so there is no group to score. Give some rows a value.")
    return metrics.worst_group_accuracy(y_true == column_or_1d(y_pred), groups)


def worst_group_scorer() -> Any:
    """`worst_group_accuracy` as a scorer for `scoring=`. It receives `attribute` by metadata routing.

    Raises:
        EmbedkitError: If scikit-learn's metadata routing is not enabled.
    """
    if not get_config()["enable_metadata_routing"]:
        raise EmbedkitError(
            "The scorer gets `attribute` by metadata routing. "
            "First call sklearn.set_config(enable_metadata_routing=True)."
        )
    return make_scorer(worst_group_accuracy).set_score_request(attribute=True)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _rows(y: np.ndarray, attribute: Any, split: Any) -> Rows:
    classes, codes = np.unique(y, return_inverse=True)
    labels = Categorical(tuple(map(str, classes)), codes.astype(np.int32))
    names = ["val"] * len(y) if split is None else column_or_1d(np.asarray(split, str)).tolist()
    for name in set(names):
        require_choice("split", name, SPLITS)
    splits = Categorical.of(names, SPLITS).codes.astype(np.int8)
    return Rows(np.arange(len(y)).astype(str).astype(object), labels, _attributes(attribute), splits)


def _attributes(attribute: Any) -> dict[str, Categorical]:
    if attribute is None:
        return {}
    if hasattr(attribute, "iloc"):
        frame = attribute.to_frame("attribute") if attribute.ndim == 1 else attribute
        columns = read_table(frame, list(map(str, frame.columns))).columns
    else:
        values = np.asarray(attribute, object).reshape(len(attribute), -1)
        columns = {
            f"attribute{index or ''}": ["" if cell is None or cell != cell else str(cell) for cell in column]
            for index, column in enumerate(values.T)
        }
    return {name: Categorical.of(cells) for name, cells in columns.items()}


def _given_head(head: Any, shape: tuple[int, int]) -> Head | None:
    if head is None:
        return None
    head = head if isinstance(head, Head) else Head(*head)
    if head.weight.shape != shape or head.bias.shape != shape[:1]:
        raise EmbedkitError(
            f"The head's weight has the shape {head.weight.shape} and its bias {head.bias.shape}, but the data has "
            f"{shape[0]} classes and {shape[1]} features. It needs a row for each class, in sorted order."
        )
    return head


def _early(logits: Any, classes: int) -> dict[str, np.ndarray]:
    if logits is None:
        return {}
    logits = check_array(logits, allow_nd=True, ensure_all_finite="allow-nan", input_name="early_logits")
    if logits.shape[-1] != classes:
        raise EmbedkitError(f"early_logits has the shape {logits.shape}, but there are {classes} classes.")
    by_checkpoint = logits.reshape(len(logits), -1, classes).swapaxes(0, 1)
    return {str(number): values for number, values in enumerate(by_checkpoint, 1)}


def _as_split(features: Features, seed: int) -> Iterator[tuple[Features, Partition]]:
    """The partition that `split` gives; then, if there is no head, the same with a linear probe as the model."""
    partition = make_partition(features.rows, seed)
    yield features, partition
    if features.head is None and len(partition.erm):
        yield _with_stand_in(features, partition, seed), partition


def _partitions_to_try(
    method: Method, features: Features, tune_share: float, seed: int
) -> Iterator[tuple[Features, Partition]]:
    """Ways to assign the rows to roles, starting with the one that fits on the most rows.

    A method that needs more, such as tune rows or a head, raises `NotApplicable`, and the next one is tried.
    """
    read = [role for role in ("pool", "erm") if any(name.startswith(f"{role}.") for name in method.reads)]
    # The rows are held out from a model that is given; without one, they are what there is to train on.
    main = (read[:1] if features.head else read[-1:]) or ["pool"]
    grids = [value for value in method.settings.values() if isinstance(value, tuple)]
    if grids and all(len(grid) == 1 for grid in grids):
        yield features, _stratified_partition(features.rows, main, 0, seed)
    yield features, _stratified_partition(features.rows, main, tune_share, seed)
    if features.head is None:
        roles = list(dict.fromkeys([*read, "erm"]))
        partition = _stratified_partition(features.rows, roles, tune_share if read else 0, seed)
        yield _with_stand_in(features, partition, seed), partition


def _stratified_partition(rows: Rows, fitted: list[str], tune_share: float, seed: int) -> Partition:
    """Hold out `tune_share` of each group for tuning, and divide the rest evenly among the `fitted` roles."""
    strata = np.unique(
        [rows.labels.codes, *(a.codes for a in rows.attributes.values())], axis=1, return_inverse=True
    )[1]
    strata = strata.ravel()
    ranks, sizes = rank_within(strata, stream(seed, "roles")), np.bincount(strata)[strata]
    kept = np.minimum(np.ceil(tune_share * sizes), np.maximum(sizes - len(fitted), 0))
    codes = np.array([ROLES.index(role) for role in fitted])
    return Partition.from_roles(
        np.where(ranks >= sizes - kept, ROLES.index("tune"), codes[ranks % len(codes)])
    )


def _with_stand_in(features: Features, partition: Partition, seed: int) -> Features:
    """Use a linear probe on the `erm` rows as the model, and shorter runs of it as the early checkpoints."""

    def probe(epochs: int | None) -> Head:
        fit = Retrain(role="erm", balance="none", usual_epochs=STAND_IN_EPOCHS, epochs=epochs)
        return fit(make_task(Method("probe", "", fit, TRAIN_CLASSES), features, partition, seed)).head

    early = {f"epoch {epochs}": probe(epochs).logits(features.values[:]) for epochs in EARLY_EPOCHS}
    return replace(features, head=probe(None), early_logits=features.early_logits or early)
