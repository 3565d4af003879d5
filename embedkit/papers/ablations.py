"""The ablations of LaBonte et al. Each changes which rows play which role, and leaves the methods as they are."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.core.rows import MISSING, Rows
from embedkit.core.sampling import stratified_draw, stream
from embedkit.core.splits import Partition
from embedkit.errors import EmbedkitError, require_choice
from embedkit.selection.evaluation import evaluate


@dataclass(frozen=True)
class Ablation:
    """A change to the rows that a method fits and tunes on. The defaults change nothing.

    Attributes:
        pool: held-out, or train to retrain on the rows that trained the backbone.
        worst_share: Balance the pool's groups, then keep this share of each worst group. None leaves the groups.
        pool_share: The share of the pool to keep.
        tune_share: The share of the tuning rows to keep.
    """

    pool: str = "held-out"
    worst_share: float | None = None
    pool_share: float = 1.0
    tune_share: float = 1.0

    def __post_init__(self) -> None:
        require_choice("pool", self.pool, ("held-out", "train"))
        if not 0 <= (self.worst_share or 0) <= 1:
            raise EmbedkitError(f"worst_share must lie between 0 and 1, not {self.worst_share}.")
        for name in ("pool_share", "tune_share"):
            if not 0 < (share := getattr(self, name)) <= 1:
                raise EmbedkitError(f"{name} must be above 0 and at most 1, not {share}.")

    def apply(self, partition: Partition, rows: Rows, seed: int, worst: Collection[str] = ()) -> Partition:
        """The partition with this ablation applied.

        Args:
            partition: The usual roles of the rows.
            rows: All rows of the cache.
            seed: Decides which rows are kept.
            worst: The names of the groups that `worst_share` subsamples.
        """
        if self.pool == "train":
            partition = replace(partition, erm=partition.erm[:0], pool=partition.erm)
        pool = thinned(rows, partition.pool, self.pool_share, stream(seed, "pool share"))
        tune = thinned(rows, partition.tune, self.tune_share, stream(seed, "tune share"))
        if self.worst_share is not None:
            pool = with_worst_share(rows, pool, worst, self.worst_share, stream(seed, "worst share"))
        return replace(partition, pool=pool, tune=tune)


def thinned(rows: Rows, among: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Draw a share of each class's rows, and at least one. A smaller share is a subset of a larger.

    Args:
        rows: All rows of the cache.
        among: The indices to draw from.
        share: Above 0 and at most 1. With 1, `among` is returned as it is.
        rng: The source of the draw.
    """
    if share == 1:
        return among
    among = among[rows.labels.known[among]]
    if rows.has_attribute[among].any():
        among = among[rows.has_attribute[among]]
    classes = rows.labels.codes[among]
    return among[stratified_draw(classes, np.maximum(1, np.rint(share * np.bincount(classes))), rng)]


def with_worst_share(
    rows: Rows, pool: np.ndarray, worst: Collection[str], share: float, rng: np.random.Generator
) -> np.ndarray:
    """A group-balanced subset of the pool, in which the worst groups are then subsampled.

    The other groups of the same class make up for them, so no class changes its size.

    Args:
        rows: All rows of the cache.
        pool: The indices to draw from.
        worst: The names of the worst groups.
        share: How much of its balanced size each worst group keeps.
        rng: The source of the draw.

    Raises:
        EmbedkitError: If a worst group's class has no other group, or a group has too few rows.
    """
    pool = pool[rows.labels.known[pool] & rows.has_attribute[pool]]
    groups = groups_of(rows.take(pool))
    cells = groups.cells()
    counts = np.bincount(cells, minlength=len(groups.names))
    is_worst = np.isin(groups.names, list(worst))
    others = (counts > 0) & ~is_worst
    if not is_worst.any() or not set(groups.classes[is_worst]) <= set(groups.classes[others]):
        raise EmbedkitError(
            "worst_share needs a pool in which a worst group's class has another group. Name an --attribute."
        )
    room = np.where(is_worst, counts, counts // 2)  # the others may have to double
    limit = min(np.flatnonzero(is_worst | others), key=lambda group: room[group])
    if not (size := room[limit]):
        raise EmbedkitError(f"The pool has too few rows of [{groups.names[limit]}]. Add some to val.")
    kept = int(share * size + 1e-9)
    sizes = np.where(is_worst, kept, size)
    for group in np.flatnonzero(is_worst):
        donors = np.flatnonzero(others & (groups.classes == groups.classes[group]))
        np.add.at(sizes, np.resize(donors, size - kept), 1)
    return pool[stratified_draw(cells, sizes, rng)]


def worst_groups(features: Features, partition: Partition) -> tuple[str, ...]:
    """The names of the groups that the model's own head fails on val.

    Each class's weakest group counts, if its accuracy is nearer to the worst group's than to the best's.

    Args:
        features: The cache's features, rows and head.
        partition: Its held-out rows are scored.

    Raises:
        EmbedkitError: If there is no head, or no labelled held-out row.
    """
    if features.head is None or not features.rows.labels.known[partition.held_out].any():
        raise EmbedkitError(
            "The worst groups are those that the fine-tuned model fails on val. "
            "The recipe's row needs a `train` table, and the data needs labelled val rows."
        )
    scores = evaluate(features.head, features, partition.held_out, partition.erm).groups
    ranked = sorted(scores, key=lambda group: group.accuracy)
    middle = (ranked[0].accuracy + ranked[-1].accuracy) / 2
    groups = groups_of(features.rows)
    class_of = dict(zip(groups.names, groups.classes, strict=True))
    weakest = {class_of.get(group.name, group.name): group for group in reversed(ranked)}
    return tuple(sorted(group.name for group in weakest.values() if group.accuracy <= middle))


def share_in(rows: Rows, among: np.ndarray, names: Collection[str]) -> float | None:
    """The share of rows that are in one of the named groups. None if no row's group is known.

    Args:
        rows: All rows of the cache.
        among: The indices to count. Those of an unknown group are left out.
        names: The groups' names.
    """
    groups = groups_of(rows.take(among))
    members = groups.members[:, (groups.members != MISSING).any(axis=0)]
    named = np.flatnonzero(np.isin(groups.names, list(names)))
    return float(np.isin(members, named).any(axis=0).mean()) if members.size else None
