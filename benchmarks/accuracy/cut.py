"""Cutting a task out of a source's rows."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from benchmarks.accuracy.tasks import Cut, Names
from embedkit.core.rows import MISSING, SPLITS, Categorical, Rows
from embedkit.core.sampling import stream

Records = Sequence[Mapping[str, str]]


def _merged(names: Names, values: Sequence[str]) -> Categorical:
    code = {part: index for index, name in enumerate(names) for part in name.split("+")}
    return Categorical(names, np.array([code.get(value, MISSING) for value in values], np.int32))


def cut_rows(records: Records, cut: Cut, seed: int, keep_train: bool) -> tuple[np.ndarray, Rows]:
    """The numbers of the rows drawn, and what is known of them. No original is drawn twice.

    `keep_train` is for a fine-tuned backbone: train stays the rows that trained it.
    """
    paths = np.array([record["path"] for record in records], object)
    _, values, classes, _ = zip(*(path.split("/") for path in paths), strict=True)
    labels, cue = _merged(cut.classes, classes), _merged(cut.values, values)
    if cut.subclasses:
        place = {part: index for name in cut.classes for index, part in enumerate(name.split("+"))}
        cue = Categorical(cut.values, np.array([place.get(name, MISSING) for name in classes], np.int32))
    origins = np.unique([record.get("origin", record["path"]) for record in records], return_inverse=True)[1]
    splits = np.array([0 if keep_train and record["split"] == "train" else MISSING for record in records])
    rng, wanted = stream(seed, "cut"), ("test", "val") if keep_train else ("test", "val", "train")
    for split, label, value in product(wanted, range(len(cut.classes)), range(len(cut.values))):
        free = (labels.codes == label) & (cue.codes == value) & ~np.isin(origins, origins[splits != MISSING])
        size = cut.sizes(split)[label, value]
        splits[rng.choice(np.flatnonzero(free), size, replace=False)] = SPLITS.index(split)
    drawn = np.flatnonzero(splits != MISSING)
    rows = Rows(paths, labels, {"cue": cue}, splits.astype(np.int8)).take(drawn)
    wrong = (rows.splits != SPLITS.index("test")) & (rng.random(len(rows)) < cut.wrong_labels)
    rows.labels.codes[wrong] += rng.integers(1, len(cut.classes), wrong.sum(), np.int32)
    rows.labels.codes[wrong] %= len(cut.classes)
    return drawn, rows
