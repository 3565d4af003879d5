"""Gaussian features with known minorities."""

from dataclasses import replace

import numpy as np

from embedkit.core.features import Features
from embedkit.core.rows import Categorical, Rows

TRAIN, VAL, TEST = 1500, 600, 1200


def planted(kind, seed=0, classes=2, wrong_labels=0.0, scale=1):
    """Features, and a mask of the true minorities. Val is as skewed as train, and test is balanced."""
    rng, splits = (
        np.random.default_rng(seed),
        np.repeat(np.int8([0, 1, 2]), scale * np.array([TRAIN, VAL, TEST])),
    )
    size, width = len(splits), 48 + classes
    labels = rng.integers(classes, size=size).astype(np.int32)
    values = rng.normal(size=(size, width)).astype(np.float32)
    values[np.arange(size), labels] += 1.5 if classes == 2 else 2.4
    odd, other = rng.random((2, size)) < np.where(splits == 2, 0.5, 0.05)
    cue = {
        "none": rng.random(size) < 0.5,
        "one-sided": np.where(labels == 1, ~odd, rng.random(size) < 0.5),
        "subclass": odd & (labels == 0),
    }.get(kind, (labels % 2 == 1) ^ odd)
    minority = {"none": odd & False, "one-sided": odd & (labels == 1), "subclass": cue}.get(kind, odd)
    values[:, -1] += 7 * cue
    if kind == "subclass":  # it looks like the other class, apart from its own mark
        values[cue, :2] += [-2.5, 2.5]
    if kind == "two":
        values[:, -2] += 7 * ((labels % 2 == 1) ^ other)
        minority = odd | other
    flipped = (rng.random(size) < wrong_labels) & (splits < 2)
    labels = np.where(flipped, (labels + rng.integers(1, classes, size)) % classes, labels).astype(np.int32)
    ids = np.array([f"r{row}" for row in range(size)], object)
    column = Categorical(("no", "yes"), cue.astype(np.int32))
    rows = Rows(ids, Categorical(tuple(f"c{k}" for k in range(classes)), labels), {"cue": column}, splits)
    return Features(values, rows), minority


def unlabelled(features, on_test=True):
    """Without the attribute, except on test, where it scores the result."""
    rows = (
        features.rows.hide_attributes(features.rows.splits < 2)
        if on_test
        else replace(features.rows, attributes={})
    )
    return replace(features, rows=rows)


def numbers(ids):
    return np.array([int(name[1:]) for name in ids])
