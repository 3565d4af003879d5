"""Telling the user about all the inputs that gave no features, at once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedkit.core.groups import groups_of
from embedkit.core.rows import Rows
from embedkit.errors import EmbedkitError
from embedkit.store.manifest import Manifest
from embedkit.store.splitting import placed

MOST_LISTED = 100


def unreadable_error(manifest: Manifest, reasons: Mapping[int, str], mend: str) -> EmbedkitError:
    if len(reasons) == len(manifest) > 1:
        return EmbedkitError(
            f"{manifest.source}: no picture can be read; the first is {manifest.inputs[0]} ({reasons[0]}). "
            "Paths are relative to the manifest; if the pictures are elsewhere, name their folder with --root."
        )
    lines = [
        f"  row {manifest.row_numbers[row]}: {manifest.inputs[row]} ({why})"
        for row, why in sorted(reasons.items())
    ]
    lines[MOST_LISTED:] = [f"  and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    return EmbedkitError(
        "\n".join([f"{manifest.source}: {len(reasons):,} of the pictures cannot be read:", *lines, mend])
    )


def unreadable_record(
    manifest: Manifest, digests: np.ndarray, reasons: Mapping[int, str], shares: tuple[float, ...]
) -> dict[str, Any]:
    """Which rows were left out and why; how many by group; and how many test rows, by group and by class."""
    lost = np.array(sorted(reasons), int)
    rows = placed(manifest.take(lost), digests[lost], shares=shares)
    test = rows.take(rows.in_split("test"))
    return {
        "rows": {manifest.rows.ids[row]: why for row, why in sorted(reasons.items())},
        "groups": _counts(rows),
        "test": _counts(test) | _counts(replace(test, attributes={})),
    }


def _counts(rows: Rows) -> dict[str, int]:
    groups = groups_of(rows)
    return {name: count for name, count in zip(groups.names, groups.counts().tolist(), strict=True) if count}
