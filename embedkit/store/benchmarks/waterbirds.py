"""Waterbirds, from group_DRO or from WILDS: one metadata.csv beside the species' folders."""

from dataclasses import replace
from pathlib import Path

from embedkit.store.benchmarks.layout import OFFICIAL_FILE, Copy, extra_columns, from_zero, named
from embedkit.store.table import Table, read_table

PLACES = (
    "waterbird_complete95_forest2water2",
    "waterbirds_v1.0",
    "cub/data/waterbird_complete95_forest2water2",
)


def read(copy: Copy) -> tuple[Table, Path]:
    path = copy.require(["metadata.csv"], PLACES)
    return read_metadata(copy, path), path.parent


def read_metadata(copy: Copy, path: Path) -> Table:
    """A table of `img_filename`, `y`, `place` and `split`, as DFR's authors also wrote one for CelebA."""
    table = read_table(path, ["img_filename", "y", "place", "split", *copy.extra], copy.encoding)
    ((attribute, values),) = copy.benchmark.attributes.items()
    columns = {
        **extra_columns(copy, table),
        "path": table.require("img_filename", OFFICIAL_FILE),
        "label": named(table, "y", from_zero(copy.benchmark.classes)),
        attribute: named(table, "place", from_zero(values)),
        "split": table.require("split", OFFICIAL_FILE),
    }
    return replace(table, columns=columns)
