"""Run a backbone once, then repair a classifier's minority groups on the cached features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from embedkit.core.head import Head as Head
    from embedkit.core.task import Fit as Fit
    from embedkit.core.task import Method as Method
    from embedkit.core.task import Task as Task
    from embedkit.errors import EmbedkitError as EmbedkitError
    from embedkit.runs.annotate import annotate as annotate
    from embedkit.runs.compare import compare as compare
    from embedkit.runs.demo import demo as demo
    from embedkit.runs.download import download as download
    from embedkit.runs.export import export as export
    from embedkit.runs.extract import extract as extract
    from embedkit.runs.importing import import_features as import_features
    from embedkit.runs.inspect import inspect as inspect
    from embedkit.runs.listing import list_catalog as list_catalog
    from embedkit.runs.predict import predict as predict
    from embedkit.runs.probe import probe as probe
    from embedkit.runs.report import write_report as write_report
    from embedkit.runs.reproduce import reproduce as reproduce
    from embedkit.runs.train import train as train
    from embedkit.store.cache import open_cache as open_cache
    from embedkit.store.manifest import Data as Data
    from embedkit.store.results import read_results as read_results

# Each name is imported on first use, so that `embedkit --help` loads none of them.
_HOMES = {
    "Data": "store.manifest",
    "EmbedkitError": "errors",
    "Fit": "core.task",
    "Head": "core.head",
    "Method": "core.task",
    "Task": "core.task",
    "annotate": "runs.annotate",
    "compare": "runs.compare",
    "demo": "runs.demo",
    "download": "runs.download",
    "export": "runs.export",
    "extract": "runs.extract",
    "import_features": "runs.importing",
    "inspect": "runs.inspect",
    "list_catalog": "runs.listing",
    "open_cache": "store.cache",
    "predict": "runs.predict",
    "probe": "runs.probe",
    "read_results": "store.results",
    "reproduce": "runs.reproduce",
    "train": "runs.train",
    "write_report": "runs.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'embedkit' has no attribute {name!r}")
    return getattr(import_module(f"embedkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
