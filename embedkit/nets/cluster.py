"""Ray as a scheduler: it calls the same functions as a local run, on workers that share the storage."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from embedkit.errors import EmbedkitError

RETRIES = 5
CPUS_PER_WORKER = 4


class Workers:
    """One worker per GPU, or per few cores where there is no GPU."""

    def __init__(self, ray: Any, device: str) -> None:
        self.ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        with_gpus = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
        if not nodes or (device.startswith("cuda") and not with_gpus):
            raise EmbedkitError(
                f"The Ray cluster has no worker for --device {device}. Start one, then run again."
            )
        self.gpus = int(bool(with_gpus))
        shares = (
            (node["CPU"] // node["GPU"] for node in with_gpus)
            if with_gpus
            else (CPUS_PER_WORKER, *(node["CPU"] for node in nodes))
        )
        self.cpus = int(min(shares))
        self.count = int(
            sum(node["GPU"] if with_gpus else node["CPU"] // self.cpus for node in with_gpus or nodes)
        )

    def each(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """The results of `function(*call)` as they finish. A call whose worker dies is made again elsewhere."""
        # max_calls=0 keeps a GPU worker, and the model that it has loaded, between calls.
        remote = self.ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_retries=RETRIES, max_calls=0)(
            _call
        )
        waiting = [remote.remote(str(Path.cwd()), function, call) for call in calls]
        try:
            while waiting:
                (finished,), waiting = self.ray.wait(waiting)
                yield self.ray.get(finished)
        except self.ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), EmbedkitError):
                raise cause from None
            if cause:
                raise
            raise EmbedkitError(f"Ray lost its workers: {error} Finished work is kept; run again.") from None
        finally:
            for call in waiting:
                self.ray.cancel(call, force=True)


def _call(folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not Path(folder).is_dir():
        raise EmbedkitError(
            f"A Ray worker cannot see {folder}. Run from storage that all machines mount at one path."
        )
    os.chdir(folder)
    return function(*arguments)


@contextmanager
def ray_workers(address: str, device: str) -> Iterator[Workers]:
    """`address` is `local` to start Ray on this machine, or else `auto` or HOST:PORT of a running cluster."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise EmbedkitError("--ray needs Ray. In embedkit's folder, run: pip install '.[ray]'") from None
    connects = not ray.is_initialized()
    if connects:
        own: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.WARNING, **own)
        except (ConnectionError, ValueError) as error:
            raise EmbedkitError(
                f"Cannot reach Ray at {address!r}: {error} Start it, or use --ray local."
            ) from None
    try:
        yield Workers(ray, device)
    finally:
        if connects:
            ray.shutdown()
