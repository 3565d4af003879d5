"""Standardising features for a solver, and turning its weights back into a head on raw features."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head, Matrix, blocks
from embedkit.core.threads import thread_map

# The papers' learning rates were set for ResNet features, which spread about this far from their mean.
USUAL_SPREAD = 18.0
SCALING_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Scaling:
    """Heads are fitted on `(features - mean) / scale`."""

    mean: np.ndarray
    scale: float

    def with_ones(self, features: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Scaled features and a column of ones, which makes the bias one more weight."""
        out = np.empty((len(features), features.shape[1] + 1), np.float32) if out is None else out
        np.subtract(features, self.mean, out=out[..., :-1])
        if self.scale != 1:
            out[..., -1] = 0
            out *= np.float32(1 / self.scale)  # twice as fast as on all columns but one
        out[..., -1] = 1
        return out

    def read(self, features: Matrix, rows: np.ndarray) -> np.ndarray:
        """`with_ones(features[rows])`, without a second copy of the rows."""
        out = np.empty((len(rows), features.shape[1] + 1), np.float32)
        for part in blocks(np.arange(len(rows)), features.shape[1]):
            self.with_ones(features[rows[part]], out[part[0] : part[-1] + 1])
        return out

    def to_weights(self, head: Head) -> np.ndarray:
        """Outputs × (width + 1). Two classes need one output: their weights move by equal and opposite steps."""
        scaled = head.on_scaled(self.mean, self.scale)
        weights = np.column_stack([scaled.weight, scaled.bias])
        return (weights[1:] - weights[:1]) / 2 if len(weights) == 2 else weights

    def to_head(self, weights: np.ndarray) -> Head:
        weights = np.concatenate([-weights, weights]) if len(weights) == 1 else weights
        return Head(weights[:, :-1], weights[:, -1]).on_raw(self.mean, self.scale)


def outputs_for(classes: int) -> int:
    return 1 if classes == 2 else classes


def usual_scaling(features: Matrix, rows: np.ndarray) -> Scaling:
    """Centre the features, and give them the usual spread by one common factor."""
    sample = features[rows[:: -(-len(rows) // SCALING_ROWS)]]
    mean = sample.mean(axis=0)
    spread = float(np.linalg.norm(sample - mean)) / len(sample) ** 0.5
    return Scaling(mean, spread / USUAL_SPREAD if spread else 1.0)


def moments(features: Matrix, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation over `rows`; a constant feature gets a deviation of one."""
    origin = features[rows[:1]][0]  # sums about a nearby point keep their precision

    def sums(block: np.ndarray) -> np.ndarray:
        values = features[block]
        values -= origin
        return np.array([values.sum(axis=0), np.einsum("ij,ij->j", values, values)], np.float64)

    total, squares = np.sum(thread_map(sums, blocks(rows, features.shape[1])), axis=0)
    deviation = np.sqrt(np.maximum(squares / len(rows) - (total / len(rows)) ** 2, 0))
    mean = origin + total / len(rows)
    return mean.astype(np.float32), np.where(deviation > 0, deviation, 1).astype(np.float32)
