"""scikit-learn's view of the methods: one classifier that takes any of them, and a worst-group scorer."""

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
from embedkit.core.groups import groups_of
from embedkit.core.head import Head, log_softmax, softmax
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.core.sampling import rank_within, stream
from embedkit.core.splits import ROLES, Partition, make_partition
from embedkit.core.task import Features, Method, NotApplicable, make_task
from embedkit.data.tables import read_table
from embedkit.errors import EmbedkitError, require_choice
from embedkit.methods.retrain import Retrain

__all__ = ["LastLayerClassifier", "worst_group_accuracy", "worst_group_scorer"]

# Where a method needs a model's head and is given none, plain probes of so many epochs stand in for the model
# and for its early checkpoints.
STAND_IN_EPOCHS, EARLY_EPOCHS = 20, (2, 4, 10)


class LastLayerClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier on features, fitted by one of embedkit's methods.

    Parameters
    ----------
    method : a name from `embedkit list methods`, or a `Method`.
    settings : the method's settings, as in `{"rates": (0.01, 0.1)}`.
    head : the model's own last layer, as a `Head` or as (weight, bias), with a row for each class in sorted
        order. With it and no `split`, all rows count as held out. A method that needs one and has none
        fits a plain probe on a part of the rows first.
    tune_share : the share of each group that is kept back, where the method has settings to choose among.
    choose_by : auto, worst-group, worst-class or inferred.
    random_state : the seed.

    Attributes
    ----------
    classes_, head_, coef_ and intercept_ (with a row for each class, also for two), settings_ (those chosen),
    labels_used_ and notes_.
    """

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
        self.method, self.settings, self.head = method, settings, head
        self.tune_share, self.choose_by, self.random_state = tune_share, choose_by, random_state

    def fit(
        self, X: Any, y: Any, attribute: Any = None, split: Any = None, early_logits: Any = None
    ) -> "LastLayerClassifier":
        """`attribute` has a value per row, or a column per attribute; None and NaN are missing values.

        `split` marks rows as train, val or test, and gives them the roles that `probe` does.
        `early_logits` are an early checkpoint's, as rows × classes or rows × checkpoints × classes.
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
        seed = self.random_state if isinstance(self.random_state, int) else _drawn(self.random_state)
        try:
            self._fit(method, features, split is not None, seed)
        except NotApplicable:
            if attribute is not None or not any(name.endswith(".attribute") for name in method.reads):
                raise
            self._fit(method, replace(features, rows=_rows(y, [0] * len(y), split)), split is not None, seed)
            warnings.warn(
                f"fit got no `attribute`, so {method.name} took the classes for the groups.", stacklevel=2
            )
        self.classes_ = classes
        return self

    def _fit(self, method: Method, features: Features, was_split: bool, seed: int) -> None:
        plans = _as_split(features, seed) if was_split else _plans(method, features, self.tune_share, seed)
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
                    f"A plain probe on {len(partition.erm):,} labelled rows stood in for the model."
                )
            return
        raise NotApplicable(
            f"{method.name} cannot run: {reason} The estimator takes the model's head as `head`, and fit takes "
            "`attribute` and `early_logits`."
        )

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits; for two classes, the second less the first."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._logits(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return log_softmax(self._logits(X))

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.head_.logits(validate_data(self, X, reset=False, dtype=np.float64))


def worst_group_accuracy(y_true: Any, y_pred: Any, *, attribute: Any) -> float:
    """The lowest accuracy on a class with one value of an attribute. With `attribute=None`, on a class."""
    check_consistent_length(y_true, y_pred, attribute)
    y_true = column_or_1d(y_true)
    groups = groups_of(_rows(y_true, attribute, None))
    if not groups.counts().any():
        raise EmbedkitError("No row has an attribute, so there is no group to score. Fill some in.")
    return metrics.worst_group_accuracy(y_true == column_or_1d(y_pred), groups)


def worst_group_scorer() -> Any:
    """For `scoring=`. It asks for `attribute`, and so needs metadata routing."""
    if not get_config()["enable_metadata_routing"]:
        raise EmbedkitError(
            "The scorer gets `attribute` by metadata routing. "
            "First call sklearn.set_config(enable_metadata_routing=True)."
        )
    return make_scorer(worst_group_accuracy).set_score_request(attribute=True)


def _drawn(random_state: Any) -> int:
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
    partition = make_partition(features.rows, seed)
    yield features, partition
    if features.head is None and len(partition.erm):
        yield _with_stand_in(features, partition, seed), partition


def _plans(
    method: Method, features: Features, tune_share: float, seed: int
) -> Iterator[tuple[Features, Partition]]:
    """Ways to share out the rows, the thriftiest first. A method says that it needs more by being unsuited."""
    read = [role for role in ("pool", "erm") if any(name.startswith(f"{role}.") for name in method.reads)]
    # The rows are held out from a model that is given; without one, they are what there is to train on.
    main = (read[:1] if features.head else read[-1:]) or ["pool"]
    grids = [value for value in method.settings.values() if isinstance(value, tuple)]
    if grids and all(len(grid) == 1 for grid in grids):
        yield features, _shared_out(features.rows, main, 0, seed)
    yield features, _shared_out(features.rows, main, tune_share, seed)
    if features.head is None:
        roles = list(dict.fromkeys([*read, "erm"]))
        partition = _shared_out(features.rows, roles, tune_share if read else 0, seed)
        yield _with_stand_in(features, partition, seed), partition


def _shared_out(rows: Rows, fitted: list[str], tune_share: float, seed: int) -> Partition:
    """Each group divided evenly among the `fitted` roles, after `tune_share` of it is kept back."""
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
    """A plain probe on the `erm` rows as the model, and shorter runs of it as the early checkpoints."""

    def probe(epochs: int | None) -> Head:
        fit = Retrain(role="erm", balance="none", usual_epochs=STAND_IN_EPOCHS, epochs=epochs)
        return fit(make_task(Method("probe", "", fit, TRAIN_CLASSES), features, partition, seed)).head

    early = {f"epoch {epochs}": probe(epochs).logits(features.values[:]) for epochs in EARLY_EPOCHS}
    return replace(features, head=probe(None), early_logits=features.early_logits or early)
