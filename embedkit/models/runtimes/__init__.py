"""The runtimes by name. Among ways of equal precision, the earlier runtime is tried first."""

from embedkit.models.runtimes.base import Runtime
from embedkit.models.runtimes.torch import TorchRuntime

RUNTIMES: dict[str, type[Runtime]] = {"torch": TorchRuntime}
