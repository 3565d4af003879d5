"""The runtimes by name. At equal precision, the one that is listed earlier is tried first."""

from embedkit.models.runtimes.base import Runtime
from embedkit.models.runtimes.torch import TorchRuntime

RUNTIMES: dict[str, type[Runtime]] = {"torch": TorchRuntime}
