"""Finding rows that are copies or near-copies of each other, from their features.

Two rows are near-copies if they lie much closer together than either lies to its other neighbours. A cluster is
a set of rows that are connected by such pairs, by equal content, or by a shared subject.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xxhash

from embedkit.core.rows import MISSING
from embedkit.core.sampling import stream
from embedkit.core.threads import product, row_slices, thread_map

Blocks = Iterable[tuple[np.ndarray, np.ndarray]]  # row numbers, and those rows' features

SKETCH_WIDTH = 256  # wider features are randomly projected to this many dimensions
ANCHORS = 2048  # the size of the sample of rows against which each row's neighbourhood is measured
# A row's neighbourhood is the ball that holds this share of the anchors, and at least this many.
NEIGHBOUR_SHARE, FEWEST_NEIGHBOURS = 0.02, 16
# Shifted, mirrored or rescaled pictures lie at 0.3 to 0.5 of that radius, and different pictures beyond 0.6.
LARGEST_RATIO = 0.55
CHANCE_PAIRS = 0.02  # pairs that may be that close by chance, in the whole data set
SMALLEST_DISTANCE = 0.005  # below it, float16 rounding decides which rows are near
# Up to ALL_PAIRS_ROWS, all pairs are compared. Beyond it, there is a cell for every CELL_ROWS rows, each row joins
# its CELLS_PER_ROW nearest cells, and only rows that share a cell are compared.
ALL_PAIRS_ROWS, CELL_ROWS, CELLS_PER_ROW = 4096, 256, 3
# A cluster is a tight class, and not copies, if it holds this share of a class and is more than this many times
# as large as the class's next cluster.
TIGHT_CLASS_SHARE, TIGHT_CLASS_LEAD = 0.2, 3


def find_clusters(
    read: Callable[[], Blocks], labels: np.ndarray, known: Iterable[np.ndarray | None] = ()
) -> np.ndarray:
    """Number the clusters of copies and near-copies.

    Args:
        read: Returns the features of all rows, in blocks of any order. It is called twice.
        labels: Each row's class, or `MISSING`. They only serve to tell a tight class from copies.
        known: Further groupings to merge in, such as subjects, each as a value per row.

    Returns:
        For each row, the first row of its cluster.
    """
    sketch, hashes = _sketch(read, len(labels))
    distinct, inverse = np.unique(hashes, return_index=True, return_inverse=True)[1:]
    near = _near_copies(sketch, distinct)[inverse]
    return merged(len(labels), [_without_tight_classes(near, labels), hashes, *known])


def merged(size: int, groupings: Iterable[np.ndarray | None]) -> np.ndarray:
    """Join rows into clusters where they share a value in any of the groupings.

    Args:
        size: The number of rows.
        groupings: Arrays with a value per row. None is skipped.

    Returns:
        For each row, the first row of its cluster.
    """
    pairs = [np.stack([np.arange(size), _firsts(values)]) for values in groupings if values is not None]
    return _connected(size, pairs)


def _firsts(values: np.ndarray) -> np.ndarray:
    first, inverse = np.unique(values, return_index=True, return_inverse=True)[1:]
    return first[inverse]


def _connected(size: int, pairs: Iterable[np.ndarray]) -> np.ndarray:
    first, second = np.hstack([np.empty((2, 0), int), *pairs])
    if not (joins := first != second).any():
        return np.arange(size)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(joins.sum(), bool), (first[joins], second[joins])), (size, size))
    return _firsts(connected_components(graph, directed=False)[1])


def _sketch(read: Callable[[], Blocks], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's direction from the mean, in few dimensions; and a hash of each row."""
    hashes, total = np.empty(size, np.uint64), np.zeros(1)
    for rows, values in read():
        hashes[rows] = np.fromiter(map(xxhash.xxh3_64_intdigest, np.ascontiguousarray(values)), np.uint64)
        total = total + values.sum(axis=0, dtype=np.float64)
    mean, width = (total / size).astype(np.float32), len(total)
    sketch, axes = np.empty((size, min(width, SKETCH_WIDTH)), np.float16), None
    if width > SKETCH_WIDTH:
        axes = np.linalg.qr(stream(0, "sketch").normal(size=(width, SKETCH_WIDTH)))[0].astype(np.float32)
    for rows, values in read():
        sketch[rows] = _unit(values - mean if axes is None else product(values - mean, axes, 256))
    return sketch, hashes


def _unit(values: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    return (values / np.maximum(lengths, 1e-300)[:, None]).astype(np.float32)


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between rows of unit length."""
    distances = first @ (-2 * second.T)
    distances += 2
    return distances


def _near_copies(sketch: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Clusters of `rows`. These come in the order of their hashes, so the first ones are a random sample."""
    anchors = _unit(sketch[rows[:ANCHORS]])
    rank = min(max(FEWEST_NEIGHBOURS, round(NEIGHBOUR_SHARE * len(anchors))), (len(anchors) - 1) // 2)
    if rank < 2:
        return np.arange(len(rows))
    cells = min(len(anchors), len(rows) // CELL_ROWS) if len(rows) > ALL_PAIRS_ROWS else 1

    def neighbourhoods(part: slice) -> tuple[np.ndarray, np.ndarray]:
        distances = _squared_distances(_unit(sketch[rows[part]]), anchors)
        nearest = distances[:, :cells].argpartition(min(cells, CELLS_PER_ROW) - 1, axis=1)
        distances.partition(rank, axis=1)
        return distances[:, rank].copy(), nearest[:, :CELLS_PER_ROW].copy()

    squared_radii, nearest_cells = map(
        np.concatenate, zip(*thread_map(neighbourhoods, row_slices(len(rows))), strict=True)
    )
    limits = _ratio(anchors, rank, len(rows)) ** 2 * squared_radii
    limits[limits < SMALLEST_DISTANCE**2] = -1
    order = np.argsort(nearest_cells.ravel(), kind="stable")
    members = np.split(order // nearest_cells.shape[1], np.cumsum(np.bincount(nearest_cells.ravel()))[:-1])

    def links(cell: np.ndarray) -> np.ndarray:
        firsts = _connected(len(cell), _close_pairs(_unit(sketch[rows[cell]]), limits[cell]))
        return np.stack([cell, cell[firsts]])[:, firsts != np.arange(len(cell))]

    return _connected(len(rows), thread_map(links, members))


def _ratio(anchors: np.ndarray, rank: int, size: int) -> float:
    """The share of a neighbourhood's radius within which no row is expected by chance; small in few dimensions."""
    distances = np.partition(_squared_distances(anchors[:256], anchors), (rank, 2 * rank), axis=1).clip(1e-12)
    growth = float(np.median(np.log(distances[:, 2 * rank] / distances[:, rank]))) / 2
    # The dimension is measured at the neighbourhood's edge, and is higher further in.
    dimension = min(1.5 * np.log(2) / max(growth, 1e-6), 0.7 * anchors.shape[1])
    neighbour_pairs = size * size * rank / len(anchors)
    return min(LARGEST_RATIO, (CHANCE_PAIRS / neighbour_pairs) ** (1 / dimension))


def _close_pairs(points: np.ndarray, limits: np.ndarray) -> Iterator[np.ndarray]:
    for part in row_slices(len(points), 512):
        distances = _squared_distances(points[part], points[part.start :])
        first, second = np.nonzero(distances < limits[part, None])
        mutual = distances[first, second] < limits[part.start + second]
        yield part.start + np.stack([first[mutual], second[mutual]])


def _without_tight_classes(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Dissolve a cluster that is simply a class. Copies form several clusters of like size within a class."""
    labelled = labels != MISSING
    (classes, numbers), sizes = np.unique([labels[labelled], clusters[labelled]], axis=1, return_counts=True)
    order = np.lexsort((-sizes, classes))
    classes, numbers, sizes = classes[order], numbers[order], sizes[order]
    largest = np.diff(classes, prepend=-1) != 0
    runner_up = np.where(np.append(largest[1:], True), 0, np.roll(sizes, -1))
    tight = largest & (sizes > TIGHT_CLASS_LEAD * runner_up)
    tight &= sizes >= TIGHT_CLASS_SHARE * np.bincount(classes, sizes)[classes]
    return np.where(np.isin(clusters, numbers[tight]), len(clusters) + np.arange(len(clusters)), clusters)
