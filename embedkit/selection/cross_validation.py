"""Cross-validating methods on the val rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from embedkit.core.features import Features
from embedkit.core.head import Head
from embedkit.core.method import Method, make_task
from embedkit.core.objective import Objective, has_labelled_groups, train_weights
from embedkit.core.predictions import Predictions
from embedkit.core.rows import Categorical, Rows
from embedkit.core.sampling import stream
from embedkit.core.splits import Partition, with_every_class_in_pool

FOLDS = 3


def fit_fold(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str,
    choose_by: str,
    inferred: Mapping[str, Categorical],
) -> Head:
    """Fit a method without one fold.

    Args:
        method: The method to fit.
        features: The features and labels of all rows.
        partition: A partition that hides the fold, from `CrossValidation.without`.
        seed: For the method's random streams.
        device: Where minibatch methods run.
        choose_by: The criterion by which the method chooses among its candidates.
        inferred: The attributes to tune by, which were inferred without the fold.
    """
    features = replace(features, rows=replace(features.rows, inferred=inferred))
    return method.run(make_task(method, features, partition, seed, device, choose_by)).head


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The held-out rows on which the methods are compared, and their folds.

    Attributes:
        features: The features and labels of all rows.
        partition: The partition before any fold is hidden.
        rows: The numbers of the rows that are predicted.
    """

    features: Features
    partition: Partition
    rows: np.ndarray

    @classmethod
    def of(
        cls, features: Features, partition: Partition, excluded: np.ndarray | None = None
    ) -> "CrossValidation":
        """Set up cross-validation on the labelled held-out rows.

        Args:
            features: The features and labels of all rows.
            partition: Says which rows are held out.
            excluded: Row numbers that may be fitted on but are not scored.
        """
        rows = np.setdiff1d(partition.held_out, [] if excluded is None else excluded)
        return cls(features, partition, rows[features.rows.labels.known[rows]])

    @cached_property
    def judged(self) -> np.ndarray:
        """The positions in `rows` of those that decide: the target's, if it has enough."""
        return np.searchsorted(self.rows, self.features.rows.on_target(self.rows))

    @cached_property
    def objective(self) -> Objective:
        """The metric and the groups on the judged rows."""
        return Objective.for_choosing(self.features.rows.take(self.rows[self.judged]), self.features.goal)

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """Each fold's positions in `rows`. Folds are stratified by group and role, and keep clusters whole."""
        clusters = self.features.rows.clusters_of(self.rows)
        first, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)[1:]
        shuffled, pooled = stream(0, "folds").permutation(len(first)), np.isin(self.rows, self.partition.pool)
        cells = np.full(len(self.rows), -2)
        cells[self.judged] = self.objective.groups.cells()
        order = np.lexsort((shuffled, pooled[first], cells[first]))
        fold_of = (np.argsort(order) % FOLDS)[cluster_of]
        return [np.flatnonzero(fold_of == fold) for fold in range(min(FOLDS, len(first)))]

    def without(self, fold: np.ndarray) -> Partition:
        """The partition with a fold's clusters moved to test, which hides their labels from methods.

        Args:
            fold: One of `folds`.
        """
        whole, known = self.partition, self.features.rows
        hidden = whole.held_out[known.related(whole.held_out, self.rows[fold])]
        pool, tune = np.setdiff1d(whole.pool, hidden), np.setdiff1d(whole.tune, hidden)
        rest = replace(whole, pool=pool, tune=tune, test=np.union1d(whole.test, hidden))
        return with_every_class_in_pool(rest, known) if self.features.roles is None else rest

    def predict(self, heads: Sequence[Head]) -> Predictions:
        """Predict each of `rows` by the head that was fitted without it.

        Args:
            heads: One for each of `folds`.
        """
        parts = [
            self.features.predictions(head, self.rows[fold])
            for head, fold in zip(heads, self.folds, strict=True)
        ]
        return Predictions.joined(parts).take(np.argsort(np.concatenate(self.folds)))

    @cached_property
    def _train(self) -> Rows:
        return self.features.rows.take(self.partition.erm)

    @cached_property
    def group_weights(self) -> np.ndarray | None:
        """Weights for `rows` that give each group of the objective its share of train. None if that is unknown."""
        rows = self.features.rows.take(self.rows)
        if self.objective.inferred:
            return self._off_target(rows.by_inferred(), self._train.by_inferred())
        return self._off_target(rows, self._train)

    @cached_property
    def like_train(self) -> np.ndarray | None:
        """Weights that make `rows` as much like train as is known: by labelled or inferred groups, or by class.

        None if val's attributes might show that it is unlike train, and nothing says what train is like.
        """
        rows, train = self.features.rows.take(self.rows), self._train
        for weights in (self.group_weights, self._off_target(rows.by_inferred(), train.by_inferred())):
            if weights is not None:
                return weights
        if has_labelled_groups(rows) and self.features.goal.max_cost is None:
            return None
        by_class = self._off_target(*(replace(own, attributes={"": own.labels}) for own in (rows, train)))
        return (
            np.ones(len(rows)) if by_class is None and self.features.goal.max_cost is not None else by_class
        )

    def _off_target(self, rows: Rows, train: Rows) -> np.ndarray | None:
        """`train_weights`. If a target decides and train lies outside it, only the rows outside it get a weight."""
        if not self.objective.on_target or train.target is None or train.target.any():
            return train_weights(rows, train)
        outside, weights = np.setdiff1d(np.arange(len(rows)), self.judged), np.zeros(len(rows))
        if not len(outside) or (found := train_weights(rows.take(outside), train)) is None:
            return None
        weights[outside] = found
        return weights
