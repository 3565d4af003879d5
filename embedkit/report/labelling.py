"""The page that takes labels from the keyboard and saves them as a CSV."""

from collections.abc import Sequence

from embedkit.report.pages import embedded_picture, render
from embedkit.store.digests import fingerprint
from embedkit.store.examples import Example
from embedkit.store.spreadsheet import guard

PICTURE_SIDE = 640
DIGITS = "1234567890"


def labelling_page(
    examples: Sequence[Example],
    classes: Sequence[str],
    header: Sequence[str],
    lines: Sequence[Sequence[str]],
    file_name: str,
) -> str:
    """`header` and `lines` are the CSV with its labels empty. The page hides the model's guess, which would sway."""
    job = {
        "store": f"embedkit-{fingerprint(classes, [line[0] for line in lines])}",
        "fileName": file_name,
        "header": header,
        "labelColumn": header.index("label"),
        "classes": [
            {"name": name, "cell": guard(name), "key": key}
            for name, key in zip(classes, _keys(classes), strict=True)
        ],
        "rows": [
            {
                "id": item.id,
                "picture": item.path and embedded_picture(item.path, PICTURE_SIDE),
                "texts": item.texts,
                "cells": list(map(guard, line)),
            }
            for item, line in zip(examples, lines, strict=True)
        ],
    }
    return render("labelling.html", job=job)


def _keys(classes: Sequence[str]) -> Sequence[str | None]:
    """A class named by a digit has that key. Past ten classes there are no keys, and the name is typed."""
    if len(classes) > len(DIGITS):
        return [None] * len(classes)
    return classes if set(classes) <= set(DIGITS) else DIGITS[: len(classes)]
