"""What the validation rows say: which head to use, and how sure that is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    """A figure of the current head and of its challenger, and a paired 95% interval for `after - before`."""

    before: float
    after: float
    interval: tuple[float, float]

    @property
    def difference(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class Recommendation:
    method: str  # the best on val: the challenger if it is ahead at all, or else the current head
    seed: int  # that method's first; no score chooses it
    reliable: bool  # whether the whole interval of the gain in worst-group accuracy lies above zero
    current: str  # the method that stands for the head in use
    challenger: str  # the best of the others
    worst_group_accuracy: Change
    mean_accuracy: Change
    calibration_error: Change
    rows: int  # the labelled val rows behind these figures
    grouped_by: tuple[str, ...]  # their attributes; none means that the groups are the classes
    candidates: Mapping[str, float]  # each method's worst-group accuracy on them, out of fold

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Recommendation":
        changes = {
            name: Change(values[name]["before"], values[name]["after"], tuple(values[name]["interval"]))
            for name in ("worst_group_accuracy", "mean_accuracy", "calibration_error")
        }
        return cls(**{**values, **changes, "grouped_by": tuple(values["grouped_by"])})
