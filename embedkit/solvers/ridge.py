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
    """A code outside 0 to `size` − 1 gives a row of zeros."""
    return (codes[:, None] == np.arange(size)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Components:
    """Rows on their principal axes: `scores = (features - mean) / scale @ axes`, with orthogonal columns."""

    scores: np.ndarray  # rows × rank
    energies: np.ndarray  # each column's sum of squares
    axes: np.ndarray  # width × rank
    mean: np.ndarray
    scale: np.ndarray
    clusters: np.ndarray | None = None  # rows with one number are left out together

    @classmethod
    def of(cls, values: np.ndarray, rank: int = RANK) -> "Components":
        """Overwrites `values`. They are scaled to a mean squared length of one, the unit of every penalty."""
        mean, scale = _standardise(values)
        return replace(cls.of_centred(values, rank), mean=mean, scale=scale)

    @classmethod
    def of_centred(cls, values: np.ndarray, rank: int) -> "Components":
        span, ones = _leading_span(values, rank), np.ones(values.shape[1])
        scores = product(values, span)
        energies, rotation = np.linalg.eigh(scores.T @ scores)
        return cls(product(scores, rotation), np.maximum(energies, 0), span @ rotation, 0 * ones, ones)

    def ridge(self, penalty: float) -> "Ridge":
        inverse = 1 / (self.energies + np.float32(penalty))
        leverage = np.einsum("ij,ij,j->i", self.scores, self.scores, inverse) + 1 / len(self.scores)
        together = []
        for rows in _clusters_by_size(self.clusters):
            scaled = self.scores[rows] * np.sqrt(inverse)
            hat = (scaled @ scaled.mT).astype(np.float64) + 1 / len(self.scores)
            together.append((rows, np.linalg.pinv(np.eye(rows.shape[1]) - hat, 1e-6, hermitian=True)))
        return Ridge(self.scores, inverse[:, None], leverage[:, None], together)

    def on_raw(self, head: Head) -> Head:
        """A head on the scores, as a head on raw features."""
        return Head(head.weight @ self.axes.T, head.bias).on_raw(self.mean, self.scale)


@dataclass(frozen=True, eq=False)
class Ridge:
    """Minimises `|targets - scores @ weight - bias|² + penalty · |weight|²`."""

    scores: np.ndarray
    inverse: np.ndarray
    leverage: np.ndarray
    # Clusters of one size, as clusters × rows; and for each the inverse of (I − its block of the hat matrix).
    together: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    def fit(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and each row's prediction by a fit without its cluster, less the targets' mean."""
        centred = (targets - targets.mean(axis=0)).astype(np.float32)
        weight = self.inverse * (self.scores.T @ centred)
        fitted = self.scores @ weight
        held_out = (fitted - self.leverage * centred) / (1 - self.leverage)
        for rows, inverse in self.together:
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
    """At most `rank` orthonormal columns that span the rows, or else their main part, by one power step."""
    from scipy.linalg import qr

    if values.shape[1] <= rank:
        return np.eye(values.shape[1], dtype=np.float32)
    span = values[evenly(len(values), rank)].T
    if len(values) > rank:
        sample = values[evenly(len(values), 3 * rank)]
        span = product(sample.T, product(sample, span))
    return qr(span, mode="economic")[0]
