"""Ridge regression with exact leave-one-cluster-out predictions, from one decomposition for all penalties."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.head import Head
from embedkit.core.sampling import evenly
from embedkit.core.threads import product
from embedkit.solvers.scaling import standard_scaling

RANK = 512
# Features keep their relative spreads, which carry information, within these multiples of the median spread.
SPREADS = (0.5, 2.0)


def one_hot(codes: np.ndarray, size: int) -> np.ndarray:
    """One-hot rows, as float32.

    Args:
        codes: One per row. A code outside 0 to `size` − 1 gives a row of zeros.
        size: The number of columns.
    """
    return (codes[:, None] == np.arange(size)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Components:
    """Rows on their principal axes: `scores = (features - mean) / scale @ axes`, with orthogonal columns.

    Attributes:
        scores: Rows × rank.
        energies: Each column's sum of squares.
        axes: Width × rank.
        mean: One per feature.
        scale: One per feature.
        clusters: Each row's cluster. Rows of one cluster are left out together; with None, each row alone.
    """

    scores: np.ndarray
    energies: np.ndarray
    axes: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    clusters: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray, rank: int = RANK) -> "Components":
        """Standardise features, and find their principal axes.

        The rows are scaled to a mean squared length of one, so a penalty means the same for any features.

        Args:
            values: Rows × width. They are overwritten.
            rank: The most axes to keep.
        """
        mean, scale = _standardise(values)
        return replace(cls.of_centred(values, rank), mean=mean, scale=scale)

    @classmethod
    def of_centred(cls, values: np.ndarray, rank: int) -> "Components":
        """Find the principal axes of rows that are already centred and scaled.

        Args:
            values: Rows × width.
            rank: The most axes to keep.
        """
        span, ones = _leading_span(values, rank), np.ones(values.shape[1])
        scores = product(values, span)
        energies, rotation = np.linalg.eigh(scores.T @ scores)
        return cls(product(scores, rotation), np.maximum(energies, 0), span @ rotation, 0 * ones, ones)

    def take(self, rows: np.ndarray) -> "Components":
        """Some of the rows, centred again and on their own principal axes.

        Args:
            rows: Positions, or a mask.
        """
        centre = self.scores[rows].mean(axis=0)
        own = Components.of_centred(self.scores[rows] - centre, len(centre))
        mean = self.mean + np.nan_to_num(self.scale, posinf=0) * (self.axes @ centre)
        clusters = None if self.clusters is None else self.clusters[rows]
        return Components(own.scores, own.energies, self.axes @ own.axes, mean, self.scale, clusters)

    def ridge(self, penalty: float) -> "Ridge":
        """Prepare ridge regression on the scores, for any number of targets.

        Args:
            penalty: The strength of the L2 penalty.
        """
        inverse = 1 / (self.energies + np.float32(penalty))
        leverage = np.einsum("ij,ij,j->i", self.scores, self.scores, inverse) + 1 / len(self.scores)
        cluster_blocks = []
        for rows in _clusters_by_size(self.clusters):
            scaled = self.scores[rows] * np.sqrt(inverse)
            hat = (scaled @ scaled.mT).astype(np.float64) + 1 / len(self.scores)
            cluster_blocks.append((rows, np.linalg.pinv(np.eye(rows.shape[1]) - hat, 1e-6, hermitian=True)))
        return Ridge(self.scores, inverse[:, None], leverage[:, None], cluster_blocks)

    def on_raw(self, head: Head) -> Head:
        """Convert a head on the scores to a head on raw features.

        Args:
            head: Its weight is outputs × rank.
        """
        return Head(head.weight @ self.axes.T, head.bias).on_raw(self.mean, self.scale)


@dataclass(frozen=True, eq=False)
class Ridge:
    """Minimises `|targets - scores @ weight - bias|² + penalty · |weight|²`.

    Attributes:
        scores: The inputs, as rows × rank, with orthogonal columns.
        inverse: The diagonal of the inverse of the penalised Gram matrix, as rank × 1.
        leverage: The diagonal of the hat matrix, as rows × 1.
        cluster_blocks: For each cluster size above one: the rows, as clusters × size, and each cluster's inverse
            of (I − its block of the hat matrix).
    """

    scores: np.ndarray
    inverse: np.ndarray
    leverage: np.ndarray
    cluster_blocks: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    def fit(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit targets, and predict each row as a fit without its cluster would.

        Args:
            targets: Rows × outputs.

        Returns:
            The weights as rank × outputs, and the out-of-fold predictions minus the targets' mean.
        """
        centred = (targets - targets.mean(axis=0)).astype(np.float32)
        weight = self.inverse * (self.scores.T @ centred)
        fitted = self.scores @ weight
        held_out = (fitted - self.leverage * centred) / (1 - self.leverage)
        for rows, inverse in self.cluster_blocks:
            held_out[rows] = centred[rows] - inverse @ (centred[rows] - fitted[rows])
        return weight, held_out


def _clusters_by_size(clusters: np.ndarray | None) -> Iterator[np.ndarray]:
    """For each size above one, the rows of the clusters of that size, as clusters × rows."""
    if clusters is not None:
        cluster_of, sizes = np.unique(clusters, return_inverse=True, return_counts=True)[1:]
        order = np.argsort(cluster_of, kind="stable")
        for size in np.unique(sizes[sizes > 1]):
            yield order[sizes[cluster_of[order]] == size].reshape(-1, size)


def _standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaling = standard_scaling(values, np.arange(len(values)))
    scale = np.array(scaling.scale)
    if (varies := np.isfinite(scale)).any():
        wanted = np.clip(scale[varies] / np.median(scale[varies]), *SPREADS)
        scale[varies] /= wanted / np.linalg.norm(wanted)
    replace(scaling, scale=scale).apply(values, values)
    return scaling.mean, scale


def _leading_span(values: np.ndarray, rank: int) -> np.ndarray:
    """At most `rank` orthonormal columns that span the rows, or approximate their leading axes by one power step."""
    from scipy.linalg import qr

    if values.shape[1] <= rank:
        return np.eye(values.shape[1], dtype=np.float32)
    span = values[evenly(len(values), rank)].T
    if len(values) > rank:
        sample = values[evenly(len(values), 3 * rank)]
        span = product(sample.T, product(sample, span))
    return qr(span, mode="economic")[0]
