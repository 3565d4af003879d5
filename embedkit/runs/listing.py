"""`list`: what the catalog offers."""

from collections.abc import Callable
from typing import Any

from embedkit.catalog.backbones import SUGGESTED
from embedkit.catalog.methods import METHODS
from embedkit.errors import require_choice

Entries = list[dict[str, Any]]


def _methods() -> Entries:
    return [
        {
            "name": method.name,
            "summary": method.summary,
            "fits on": sorted(method.reads),
            "settings": method.settings,
        }
        for method in METHODS.values()
    ]


def _backbones() -> Entries:
    return [
        {"name": entry.name, "inputs": entry.inputs, "width": entry.width, "licence": entry.licence}
        for entry in SUGGESTED
    ]


LISTS: dict[str, Callable[[], Entries]] = {"backbones": _backbones, "methods": _methods}


def list_catalog(what: str) -> Entries:
    require_choice("list", what, LISTS)
    return LISTS[what]()
