"""What the validation rows say: which head to use, and how sure that is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    """A figure of the current head and of its challenger."""

    before: float
    after: float
    interval: tuple[float, float] | None = None  # paired, 95%, for the difference

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def reliable(self) -> bool:
        """Whether the whole interval lies above zero."""
        return self.interval is not None and self.interval[0] > 0


@dataclass(frozen=True)
class Recommendation:
    method: str  # the best on val: the challenger if it is ahead and beats guessing, or else the current head
    seed: int  # that method's first; no score chooses it
    reliable: bool  # whether the whole interval of the gain in worst-group accuracy lies above zero
    current: str  # the method that stands for the head in use
    challenger: str  # the best of the others
    worst_group_accuracy: Change
    mean_accuracy: Change
    train_weighted_accuracy: Change | None
    calibration_error: Change
    rows: int  # the labelled val rows behind these figures
    grouped_by: tuple[str, ...]  # their attributes; none means that the groups are the classes
    candidates: Mapping[str, float]  # each method's worst-group accuracy on them, out of fold
    guessing: tuple[str, ...] = ()  # the methods that those rows cannot tell from guessing

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Recommendation":
        changes = {
            name: Change(value["before"], value["after"], value["interval"] and tuple(value["interval"]))
            for name, value in values.items()
            if name.endswith(("_accuracy", "_error")) and value
        }
        names = {name: tuple(values.get(name, ())) for name in ("grouped_by", "guessing")}
        return cls(**{**values, **changes, **names})
