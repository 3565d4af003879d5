"""`Method`: a named way to fit a head, with its settings and the task that it is given."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from embedkit.core.features import Features
from embedkit.core.labels import Labels
from embedkit.core.splits import ROLES, Partition
from embedkit.core.task import Fit, Task
from embedkit.core.threads import thread_budget
from embedkit.errors import require_choice
from embedkit.validation import checked


@dataclass(frozen=True)
class Method:
    """A named way to fit a head.

    Attributes:
        name: Its name on the command line and in results.
        summary: One line for `embedkit list methods`.
        fit: A function of a `Task`, or a frozen dataclass of settings that is called with one.
        reads: The labels that it fits on, as "ROLE.class" or "ROLE.attribute". `Task.choose` needs none declared.
        seeds: The seeds that it runs with by default.
        train_only: Its head depends on neither val nor the seed, so one fit serves every fold.
        parallel: It may run in a worker process, and divides its own work among threads.
        gpu_flop: Estimates a fit's operations from `fit`, the partition, classes and width. None if CPU only.
        default: `probe` runs it when no method is named.
        preferred: It is recommended if val cannot distinguish it from the best.
        needs_target: It is a default method only if some rows stand for deployment.
        paper_settings: Its key in a benchmark's `method_settings`.
    """

    name: str
    summary: str
    fit: Callable[[Task], Fit]
    reads: frozenset[str] = frozenset()
    seeds: tuple[int, ...] = (1, 2, 3)
    _: KW_ONLY
    train_only: bool = False
    parallel: bool = False
    gpu_flop: Callable[[Any, Partition, int, int], float] | None = None
    default: bool = False
    preferred: bool = False
    needs_target: bool = False
    paper_settings: str | None = None

    def __post_init__(self) -> None:
        allowed = [f"{role}.{kind}" for role in ROLES[:-1] for kind in ("class", "attribute")]
        for read in self.reads:
            require_choice("kind of label", read, allowed)

    def run(self, task: Task) -> Fit:
        """Fit a head, with BLAS held to one thread if the method is `parallel`.

        Args:
            task: A task that `make_task` made for this method.

        Raises:
            NotApplicable: If the task lacks what the method needs.
        """
        with thread_budget() if self.parallel else nullcontext():
            return self.fit(task)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that users can change, with their values."""
        fit: Any = self.fit
        declared = fields(fit) if hasattr(fit, "__dataclass_fields__") else ()
        return {item.name: getattr(fit, item.name) for item in declared if not item.metadata.get("fixed")}

    def named(self, name: str) -> "Method":
        """This method under another name, so that two of its settings can be compared.

        Args:
            name: The name to show in results.
        """
        return replace(self, name=name)

    def using(self, **settings: Any) -> "Method":
        """This method with other settings.

        Args:
            **settings: New values by name. A single value is accepted for a grid.

        Raises:
            EmbedkitError: If a setting is unknown or its value is not allowed.
        """
        current = self.settings
        for name in settings:
            require_choice(f"setting of {self.name}", name, current)
        fit: Any = self.fit
        values = {
            name: value.tolist() if hasattr(value, "tolist") else value for name, value in settings.items()
        }
        for name, value in values.items():
            if isinstance(current[name], tuple) and not isinstance(value, list | tuple):
                values[name] = (value,)
        return replace(self, fit=replace(fit, **checked(type(fit), values, "setting"))) if values else self


def fixed() -> Any:
    """A dataclass field for a setting that defines the method, so that users cannot change it."""
    return field(kw_only=True, metadata={"fixed": True})


def make_task(
    method: Method,
    features: Features,
    partition: Partition,
    seed: int,
    device: str = "cpu",
    choose_by: str = "auto",
) -> Task:
    """Build the task for one fit, with access to only the labels that the method declares.

    Args:
        method: The method that will be given the task.
        features: The features and labels of all rows.
        partition: The role of each row.
        seed: For the method's random streams.
        device: Where minibatch methods run.
        choose_by: The criterion by which the method chooses among its candidates.
    """
    labels = Labels(features.rows, partition, method.reads)
    return Task(
        features.values,
        partition,
        labels,
        seed,
        features.head,
        features.early_logits,
        device,
        choose_by,
        features.goal,
    )
