"""What the metrics need to know of a head's predictions on labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedkit.core.head import Head, Matrix, margins_of, reduced_logits, softmax

CALIBRATION_BINS = 10


@dataclass(frozen=True, eq=False)
class Predictions:
    """The outcome of a head's predictions, with an entry for each row.

    Attributes:
        predicted: The predicted class.
        correct: Whether that is the row's class.
        confidence: Its probability.
        margins: By how much the positive class leads the best other one.
    """

    predicted: np.ndarray
    correct: np.ndarray
    confidence: np.ndarray
    margins: np.ndarray

    @classmethod
    def of(
        cls, head: Head, features: Matrix, rows: np.ndarray, labels: np.ndarray, positive: int
    ) -> "Predictions":
        """Predict some rows, and compare the predictions with their labels.

        Args:
            head: The head that predicts.
            features: The features of all rows.
            rows: The row numbers to predict.
            labels: The class of each of `rows`.
            positive: The positive class.
        """

        def summary(stacked: np.ndarray) -> np.ndarray:
            logits = stacked[:, 0]
            margins = margins_of(logits, np.full(len(logits), positive))
            return np.column_stack([logits.argmax(axis=1), softmax(logits).max(axis=1), margins])

        predicted, confidence, margins = reduced_logits([head], features, rows, summary)
        return cls(predicted.astype(int), predicted == labels, confidence, margins)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """Put the predictions for several sets of rows end to end.

        Args:
            parts: At least one.
        """
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> "Predictions":
        """The predictions for a subset of the rows.

        Args:
            rows: Positions, or a mask.
        """
        return Predictions(*(values[rows] for values in vars(self).values()))

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: how far confidence lies from accuracy, over bins of confidence."""
        bins = np.minimum(np.nan_to_num(self.confidence) * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        return float(np.abs(np.bincount(bins, self.confidence - self.correct)).sum() / len(bins))
