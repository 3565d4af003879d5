"""`list`: what the catalog offers."""

from collections.abc import Callable
from typing import Any

from embedkit.catalog.backbones import MEHTA, SUGGESTED
from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.catalog.methods import METHODS
from embedkit.errors import require_choice
from embedkit.papers.recipes import read_recipe, recipe_names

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
    headings = ("name", "inputs", "width", "licence", "in Mehta et al.")
    lines = [
        *((entry.name, entry.inputs, entry.width, entry.licence, "") for entry in SUGGESTED),
        *(
            (row.name, "pictures", row.width, row.licence, f"table {row.table}, {row.crop} px")
            for row in MEHTA
        ),
    ]
    return [dict(zip(headings, line, strict=True)) for line in lines]


def _benchmarks() -> Entries:
    return [
        {
            "name": benchmark.name,
            "inputs": f"{benchmark.kind}s",
            "rows": benchmark.rows,
            "groups": len(benchmark.group_counts),
            "download": "automatic" if all(item.sources for item in benchmark.downloads) else "by hand",
            "licence": benchmark.licence,
        }
        for benchmark in BENCHMARKS.values()
    ]


def _recipes() -> Entries:
    return [
        {"name": recipe.name, "title": recipe.title.partition(": ")[2], "datasets": list(recipe.datasets)}
        for recipe in map(read_recipe, recipe_names())
    ]


LISTS: dict[str, Callable[[], Entries]] = {
    "backbones": _backbones,
    "benchmarks": _benchmarks,
    "methods": _methods,
    "recipes": _recipes,
}


def list_catalog(what: str) -> Entries:
    """List backbones, benchmarks, methods or recipes.

    Args:
        what: backbones, benchmarks, methods or recipes.

    Returns:
        A dictionary of plain values for each entry.

    Raises:
        EmbedkitError: If `what` is none of these.
    """
    require_choice("list", what, LISTS)
    return LISTS[what]()
