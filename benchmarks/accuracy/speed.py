"""CPU time of `auto` against `dfr`, on made-up features with the groups of Waterbirds and of CelebA."""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.measure import Column, with_labels
from benchmarks.accuracy.table import markdown
from embedkit.catalog.methods import METHODS
from embedkit.core.features import Features
from embedkit.core.head import blocks
from embedkit.core.rows import Categorical, Rows
from embedkit.core.splits import make_partition
from embedkit.selection.evaluation import run_method

WIDTH, FACTORS, SEEDS = 2048, 256, (1, 2, 3)
# Rows of each (class, attribute) in train, val and test.
SIZES = {
    "Waterbirds": (3498, 184, 56, 1057, 467, 466, 133, 133, 2255, 2255, 642, 642),
    "CelebA": (71629, 66874, 22880, 1387, 8535, 8276, 2874, 182, 9767, 7535, 2480, 180),
}
COLUMNS = (Column("dfr"), Column("auto"), Column("auto", "none"))


def made_up(sizes: tuple[int, ...]) -> Features:
    """Rectified mixtures of factors whose sizes fall off as a network's do. The cue is the largest."""
    rng, cells = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    labels, cue = cells // 2 % 2, cells % 2
    mixing = (rng.normal(size=(FACTORS, WIDTH)) / np.arange(4, FACTORS + 4)[:, None] ** 0.5).astype(
        np.float32
    )
    values = np.empty((len(cells), WIDTH), np.float32)
    for block in blocks(np.arange(len(cells)), WIDTH):
        factors = rng.standard_normal((len(block), FACTORS), np.float32)
        factors[:, 0] += 4 * cue[block]
        factors[:, 5] += 3 * labels[block]
        values[block] = np.maximum(factors @ mixing + rng.standard_normal((len(block), WIDTH), np.float32), 0)
    classes, attribute = Categorical(("0", "1"), labels), Categorical(("0", "1"), cue)
    return Features(values, Rows(np.arange(len(cells)), classes, {"cue": attribute}, cells // 4))


def _seconds(column: Column, features: Features, seed: int) -> float:
    features = with_labels(features, column.labels, seed)
    partition, start = make_partition(features.rows, seed), time.process_time()
    run_method(METHODS[column.method], features, partition, seed)
    return time.process_time() - start


def speed_table() -> str:
    import scipy.optimize  # noqa: F401  # loaded first, so that its BLAS is held to one thread too

    lines = []
    with threadpool_limits(1):
        for name, sizes in SIZES.items():
            features = made_up(sizes)
            times = np.median(
                [[_seconds(column, features, seed) for column in COLUMNS] for seed in SEEDS], axis=0
            )
            lines.append(
                [f"{name}, {sum(sizes):,} × {WIDTH:,}", *(f"{t:.2f} s ({t / times[0]:.1f}×)" for t in times)]
            )
    return markdown(["Size", *(column.name for column in COLUMNS)], lines)
