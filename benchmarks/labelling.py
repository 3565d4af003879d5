"""What 100 answers buy: `python -m benchmarks.labelling CACHE`, for a labelled cache from a `train` run.

The pool's classes and attributes are hidden, `annotate` picks rows, and their true classes are the answers.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import embedkit
from embedkit.core.features import partition_of
from embedkit.data.tables import write_csv
from embedkit.report.console import results_view
from embedkit.store.cache import write_cache
from embedkit.store.results import Results

ANSWERS = 100
METHODS = ("erm", "self", "class-balanced", "auto")


def answer_and_probe(path: str, folder: Path) -> dict[str, Results]:
    cache = embedkit.open_cache(path)
    rows, pool = cache.about.rows, partition_of(cache.features, 1).pool
    about = replace(cache.about, rows=rows.hide_labels(pool).hide_attributes(pool))
    hidden = write_cache(folder / "hidden.h5", about, [(np.arange(len(rows)), cache.values[:])])
    truth = dict(zip(rows.ids, rows.labels.values(), strict=True))
    asked = embedkit.annotate(hidden, ANSWERS, folder / "todo.csv", ids_only=True)
    write_csv(asked.table, ["id", "label"], ([name, truth[name]] for name in asked.ids))
    drawn = np.random.default_rng(0).choice(rows.ids[pool], ANSWERS, replace=False)
    write_csv(folder / "drawn.csv", ["id", "label"], ([name, truth[name]] for name in drawn))
    return {
        "Without the answers": embedkit.probe(hidden, "auto"),
        "With them": embedkit.probe(hidden, METHODS, labels=asked.table),
        "With as many answers for random rows": embedkit.probe(hidden, METHODS, labels=folder / "drawn.csv"),
    }


if __name__ == "__main__":
    from rich import print

    with TemporaryDirectory() as scratch:
        for title, results in answer_and_probe(sys.argv[1], Path(scratch)).items():
            print(title, results_view(results))
