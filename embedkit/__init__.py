"""Run a backbone once, then repair a classifier's minority groups on the cached features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from embedkit.api.annotate import annotate as annotate
    from embedkit.api.compare import compare as compare
    from embedkit.api.demo import demo as demo
    from embedkit.api.discover import discover as discover
    from embedkit.api.download import download as download
    from embedkit.api.evaluate import evaluate as evaluate
    from embedkit.api.export import export as export
    from embedkit.api.extract import extract as extract
    from embedkit.api.importing import import_features as import_features
    from embedkit.api.inspect import inspect as inspect
    from embedkit.api.predict import predict as predict
    from embedkit.api.probe import probe as probe
    from embedkit.api.repair import repair as repair
    from embedkit.api.report import write_report as write_report
    from embedkit.api.train import train as train
    from embedkit.core.head import Head as Head
    from embedkit.core.method import Method as Method
    from embedkit.core.task import Fit as Fit
    from embedkit.core.task import Task as Task
    from embedkit.data.manifest import Data as Data
    from embedkit.errors import EmbedkitError as EmbedkitError
    from embedkit.listing import list_catalog as list_catalog
    from embedkit.papers.reproduce import reproduce as reproduce
    from embedkit.store.cache import open_cache as open_cache
    from embedkit.store.results_file import read_results as read_results

# Each name is imported on first use, so that `embedkit --help` loads none of them.
_MODULES = {
    "Data": "data.manifest",
    "EmbedkitError": "errors",
    "Fit": "core.task",
    "Head": "core.head",
    "Method": "core.method",
    "Task": "core.task",
    "annotate": "api.annotate",
    "compare": "api.compare",
    "demo": "api.demo",
    "discover": "api.discover",
    "download": "api.download",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "extract": "api.extract",
    "import_features": "api.importing",
    "inspect": "api.inspect",
    "list_catalog": "listing",
    "open_cache": "store.cache",
    "predict": "api.predict",
    "probe": "api.probe",
    "read_results": "store.results_file",
    "repair": "api.repair",
    "reproduce": "papers.reproduce",
    "train": "api.train",
    "write_report": "api.report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'embedkit' has no attribute {name!r}")
    return getattr(import_module(f"embedkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
