"""Caches with an unlabelled pool, and the files that pass between `annotate` and `probe`."""

import csv
from dataclasses import replace

import numpy as np
from PIL import Image

from embedkit.core.rows import Categorical
from embedkit.data.manifest import Data
from embedkit.data.reading import describe, read_manifest
from embedkit.store.cache import Description, write_cache
from tests import makers

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>&amp;{{7*7}}"


def cache_of(path, features, provenance=None, digests=None):
    about = Description(
        features.rows,
        features.values.shape[1],
        provenance or {"backbone": "made up"},
        digests,
        features.head,
        features.early_logits,
        features.roles,
    )
    return write_cache(path, about, [(np.arange(len(features.rows)), features.values)])


def world(folder, kind="text", ids=(), classes=("c0", "c1"), text="text", hidden=2, **options):
    """A cache with its data, in which every `hidden`-th val row has no labels. Also gives each id's class."""
    folder.mkdir(parents=True, exist_ok=True)
    features = makers.shortcut_features(classes=len(classes), **options)
    rows = features.rows
    blank = rows.in_split("val")[::hidden] if hidden else np.empty(0, int)
    names = rows.ids.copy()
    names[blank[: len(ids)]] = ids
    rows = replace(rows, ids=names, labels=Categorical(tuple(classes), rows.labels.codes))
    truth = dict(zip(names, rows.labels.values(), strict=True))
    inputs = [f"{text} {row}" + (".png" if kind == "path" else "") for row in range(len(rows))]
    for row, name in enumerate(inputs if kind == "path" else ()):
        Image.new("RGB", (12, 8), (row % 256, row // 256 * 80, 0)).save(folder / name)
    data = Data(makers.write_csv(folder / "manifest.csv", ["id", kind], zip(names, inputs, strict=True)))
    digests, _ = read_manifest(data, need_labels=False).digests()
    features = replace(features, rows=rows.hide_labels(blank).hide_attributes(blank))
    return cache_of(
        folder / "cache.h5", features, {"backbone": "made up", "data": describe(data)}, digests
    ), truth


def read_lines(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save_lines(path, lines, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([lines[0], *(line.values() for line in lines)])
    return path


def answer(asked, truth):
    """Fill in every row of the list that `annotate` wrote."""
    lines = [
        line | {"label": truth[name]} for line, name in zip(read_lines(asked.table), asked.ids, strict=True)
    ]
    save_lines(asked.table, lines)
    return lines
