"""Standardising features for a solver, and turning its weights back into a head on raw features."""

from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head, Matrix, blocks
from embedkit.core.threads import thread_map

# The papers' learning rates were set for ResNet features, which spread about this far from their mean.
USUAL_SPREAD = 18.0
SCALING_ROWS = 1024  # the most rows on which `usual_scaling` measures the spread


@dataclass(frozen=True, eq=False)
class Scaling:
    """The transform `(features - mean) / scale`, on whose output a solver fits.

    Attributes:
        mean: One per feature.
        scale: One per feature, or one for all.
    """

    mean: np.ndarray
    scale: np.ndarray | float

    def apply(self, features: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the scaled features into `out`, and return it.

        Args:
            features: Rows × width.
            out: Of the same shape. It may be `features` itself.
        """
        np.subtract(features, self.mean, out=out)
        out /= self.scale
        return out

    def with_ones(self, features: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The scaled features and a column of ones, which makes the bias one more weight. `scale` must be a scalar.

        Args:
            features: Rows × width.
            out: Where to write them, as rows × (width + 1). By default, a new array.
        """
        out = np.empty((len(features), features.shape[1] + 1), np.float32) if out is None else out
        np.subtract(features, self.mean, out=out[..., :-1])
        if self.scale != 1:
            out[..., -1] = 0
            out *= np.float32(1 / self.scale)  # twice as fast as on all columns but one
        out[..., -1] = 1
        return out

    def read(self, features: Matrix, rows: np.ndarray) -> np.ndarray:
        """`with_ones(features[rows])`, read in blocks to avoid a second copy of the rows.

        Args:
            features: The features of all rows.
            rows: The row numbers to read.
        """
        out = np.empty((len(rows), features.shape[1] + 1), np.float32)
        for part in blocks(np.arange(len(rows)), features.shape[1]):
            self.with_ones(features[rows[part]], out[part[0] : part[-1] + 1])
        return out

    def to_weights(self, head: Head) -> np.ndarray:
        """Convert a head to a solver's weights, as outputs × (width + 1).

        Two classes need only one output, because their weights move by equal and opposite steps.

        Args:
            head: A head on raw features.
        """
        scaled = head.on_scaled(self.mean, self.scale)
        weights = np.column_stack([scaled.weight, scaled.bias])
        return (weights[1:] - weights[:1]) / 2 if len(weights) == 2 else weights

    def to_head(self, weights: np.ndarray) -> Head:
        """Convert a solver's weights to a head on raw features.

        Args:
            weights: Outputs × (width + 1), with the bias last.
        """
        weights = np.concatenate([-weights, weights]) if len(weights) == 1 else weights
        return Head(weights[:, :-1], weights[:, -1]).on_raw(self.mean, self.scale)


def outputs_for(classes: int) -> int:
    """How many outputs a solver fits: one for two classes, and otherwise one per class.

    Args:
        classes: The number of classes.
    """
    return 1 if classes == 2 else classes


def usual_scaling(features: Matrix, rows: np.ndarray) -> Scaling:
    """The scaling that centres the features, and brings them to `USUAL_SPREAD` by one common factor.

    Args:
        features: The features of all rows.
        rows: The row numbers, of which an evenly spaced sample is measured.
    """
    sample = features[rows[:: -(-len(rows) // SCALING_ROWS)]]
    mean = sample.mean(axis=0)
    spread = float(np.linalg.norm(sample - mean)) / len(sample) ** 0.5
    return Scaling(mean, spread / USUAL_SPREAD if spread else 1.0)


def standard_scaling(features: Matrix, rows: np.ndarray) -> Scaling:
    """The scaling to zero mean and unit deviation. A constant feature gets an infinite scale, so it is unused.

    Args:
        features: The features of all rows.
        rows: The row numbers to measure.
    """
    origin = features[rows[:1]][0]  # sums about a nearby point keep their precision

    def sums(block: np.ndarray) -> np.ndarray:
        values = features[block]
        values -= origin
        squares = np.einsum("ij,ij->j", values, values)
        if not 1e-25 < squares.max() < 1e35:  # float32 squares overflow or vanish
            squares = np.einsum("ij,ij->j", values, values, dtype=np.float64)
        return np.array([values.sum(axis=0), squares], np.float64)

    total, squares = np.sum(thread_map(sums, blocks(rows, features.shape[1])), axis=0)
    deviation = np.sqrt(np.maximum(squares / len(rows) - (total / len(rows)) ** 2, 0))
    mean = origin + total / len(rows)
    return Scaling(mean.astype(np.float32), np.where(deviation > 0, deviation, np.inf).astype(np.float32))
