"""Minibatch softmax regression for a whole stack of candidates at once.

Each step equals one of `torch.optim.SGD` or `AdamW` on the batch's mean cross-entropy. The gradient is in
closed form, written once for NumPy (the CPU) and torch (a GPU).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embedkit.core.head import Head, Matrix
from embedkit.core.threads import row_slices, thread_map
from embedkit.solvers.arrays import Array, Arrays, softmax_gradient, thin_product
from embedkit.solvers.optimizers import OptimizerConfig
from embedkit.solvers.scaling import Scaling

# If the rows are few, they are scaled once and kept in memory; on the CPU, only if each is drawn often enough to
# repay the allocation. Otherwise they are read as they are drawn, so a cache may be larger than memory.
CPU_RESIDENT_VALUES, GPU_RESIDENT_VALUES, RESIDENT_DRAWS = 1 << 26, 1 << 29, 6
# A step streams its weights and batch; past this many values they fall out of the CPU's cache.
STACK_VALUES = 1 << 17
# With more weights than this in a step, its products are long enough for threads to share the grid.
THREAD_VALUES = 1 << 18
CHUNK_STEPS = 64
# With a buffer shorter than a row, NumPy broadcasts over rows without copying them, which is twice as fast.
UFUNC_BUFFER = 256


def fit_sgd(
    features: Matrix,
    labels: np.ndarray,
    batches: Sequence[np.ndarray],
    start: Head,
    config: OptimizerConfig,
    scaling: Scaling,
    device: str = "cpu",
) -> list[list[Head]]:
    """Fit a head for each stream of batches and each point of the optimiser's grid.

    Args:
        features: The features of all rows.
        labels: The class of each row of `features`.
        batches: The streams, each an array of row numbers as steps × batch.
        start: The head that every fit starts from.
        config: The optimiser and its grid.
        scaling: The transform of the features during the fit.
        device: `cpu` uses NumPy, and any other device uses torch.

    Returns:
        Heads on raw features, indexed as `[stream][grid point]`.
    """
    solver = _Solver(features, labels, scaling.to_weights(start), config, scaling, Arrays(device))
    heads: list[list[Head]] = [[] for _ in batches]
    for shape in {stream.shape for stream in batches}:
        members = [index for index, stream in enumerate(batches) if stream.shape == shape]
        weights = solver.solve(np.stack([batches[index] for index in members], axis=1))
        for index, grid in zip(members, weights, strict=True):
            heads[index] = [scaling.to_head(weight) for weight in grid]
    return heads


@dataclass(frozen=True, eq=False)
class _Solver:
    features: Matrix
    labels: np.ndarray
    initial: np.ndarray
    config: OptimizerConfig
    scaling: Scaling
    arrays: Arrays

    def solve(self, draws: np.ndarray) -> np.ndarray:
        """Fit all streams, and return weights as streams × grid × outputs × (width + 1).

        Args:
            draws: Row numbers, as steps × streams × batch.
        """
        grid, width, streams = len(self.config.grid), self.initial.shape[1], draws.shape[1]
        if self.arrays.xp is not np:
            return self._on_weights(self._source(draws), self.labels[draws], [slice(grid)], CHUNK_STEPS)
        used = [_distinct(draws[:, stream]) for stream in range(streams)]
        size = max(len(rows) for rows, _ in used)
        if self.config.optimizer == "sgd" and size <= min(width, draws[:, 0].size // 4):
            bases = [np.vstack([self.initial, self.scaling.read(self.features, rows)]) for rows, _ in used]
            span = _Span(bases, np.stack([places for _, places in used], axis=1), len(self.initial), grid)
            return self._descend([(span, slice(grid))], span.feed, self.labels[draws], CHUNK_STEPS)
        source, shares = self._source(draws), row_slices(grid, -(-THREAD_VALUES // self.initial.size))
        together = max(1, STACK_VALUES // (width * draws.shape[2] + 2 * grid * self.initial.size))
        long_steps = 2 * grid * self.initial.size >= THREAD_VALUES

        def solve_stack(stack: slice) -> np.ndarray:
            part, chunk = replace(source, draws=source.draws[:, stack]), CHUNK_STEPS
            if isinstance(part, _Streamed) and not long_steps:  # rows should still be in the cache when used
                chunk = max(1, STACK_VALUES // (part.draws[0].size * width))
            return self._on_weights(part, self.labels[draws[:, stack]], shares, chunk)

        return np.concatenate(
            thread_map(solve_stack, row_slices(streams, together), None if long_steps else 1)
        )

    def _source(self, draws: np.ndarray) -> "_Resident | _Streamed":
        rows, places = _distinct(draws)
        values = len(rows) * self.initial.shape[1]
        if self.arrays.xp is not np:
            resident = values <= GPU_RESIDENT_VALUES
        else:
            resident = values <= CPU_RESIDENT_VALUES and draws.size >= RESIDENT_DRAWS * len(rows)
        if resident:
            return _Resident(places, self.arrays.put(self.scaling.read(self.features, rows)))
        return _Streamed(draws, self.features, self.scaling)

    def _on_weights(
        self, source: "_Resident | _Streamed", labels: np.ndarray, shares: Sequence[slice], chunk: int
    ) -> np.ndarray:
        start = np.tile(self.initial, (labels.shape[1], len(self.config.grid), 1, 1))
        resident = source.rows if isinstance(source, _Resident) else None
        spaces = [(_Weights(resident, start[:, share], self.arrays), share) for share in shares]
        return self._descend(spaces, source, labels, chunk)

    def _descend(
        self, spaces: "Sequence[tuple[_Weights | _Span, slice]]", feed: Any, labels: np.ndarray, chunk: int
    ) -> np.ndarray:
        """Run the optimiser. Each space holds a slice of the grid, and all take the same batches."""
        (steps, _, batch_size), outputs, grid = labels.shape, len(self.initial), len(self.config.grid)
        gradient_scales, *coefficients = self.config.numbers(steps)
        # Halved for two classes, where the residual is twice the true one.
        gradient_scales = gradient_scales / batch_size / (2 if outputs == 1 else 1)
        by_step = [
            np.full((steps, grid), n, np.float32)[..., None, None] for n in (gradient_scales, *coefficients)
        ]
        targets = ((2 * labels - 1).astype(np.float32) if outputs == 1 else labels)[:, :, None, None]
        with np.errstate(over="ignore", invalid="ignore"):  # a diverged candidate just loses the choice
            np.setbufsize(UFUNC_BUFFER)  # until the block ends
            self.arrays.run([self._step(*part) for part in spaces], [feed, targets, *by_step], chunk)
            return np.concatenate([space.weights() for space, _ in spaces], axis=1)

    def _step(self, space: "_Weights | _Span", share: slice) -> Callable[..., None]:
        xp, shape = self.arrays.xp, space.values.shape
        streams, grid, outputs, _ = shape
        update = self.config.updater(space.values, self.arrays)
        classes = self.arrays.put(np.arange(outputs)[:, None])

        def step(drawn: Array, target: Array, gradient_scale: Array, *coefficients: Array) -> None:
            logits = space.logits(drawn).reshape(streams, grid, outputs, -1)
            if outputs == 1:
                residual = xp.tanh(logits)
                residual -= target
            else:
                residual = softmax_gradient(logits, target == classes, xp)[0]
            residual *= gradient_scale[share]
            gradient = space.gradient(residual.reshape(streams, grid * outputs, -1))
            update(gradient.reshape(shape), *[coefficient[share] for coefficient in coefficients])

        return step


@dataclass(frozen=True, eq=False)
class _Resident:
    """A feed of positions among rows that are kept on the device.

    Attributes:
        draws: The positions, as steps × streams × batch.
        rows: The scaled rows, with a column of ones.
    """

    draws: np.ndarray
    rows: Array

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, steps: slice) -> np.ndarray:
        return self.draws[steps]


@dataclass(frozen=True, eq=False)
class _Streamed:
    """A feed of scaled rows, which are read as they are drawn.

    Attributes:
        draws: Row numbers, as steps × streams × batch.
        features: The features of all rows.
        scaling: The transform to apply.
    """

    draws: np.ndarray
    features: Matrix
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, steps: slice) -> np.ndarray:
        rows = self.draws[steps]
        return self.scaling.with_ones(self.features[rows.ravel()]).reshape(*rows.shape, -1)


class _Weights:
    """Descent on the weights themselves: streams × grid × outputs × (width + 1)."""

    def __init__(self, resident: Array | None, start: np.ndarray, arrays: Arrays) -> None:
        """Move the weights to the device.

        Args:
            resident: The rows that batches index. With None, a batch holds the rows themselves.
            start: The initial weights.
            arrays: The device.
        """
        self.resident, self.arrays, self.values = resident, arrays, arrays.put(start)
        self.flat = self.values.reshape(len(start), -1, start.shape[-1])

    def logits(self, drawn: Array) -> Array:
        self.batch = drawn  # frees the last batch first, so that the next takes its place in the CPU's cache
        if self.resident is not None:
            self.batch = self.resident[drawn]
        return thin_product(self.flat, self.batch.mT)

    def gradient(self, residual: Array) -> Array:
        return thin_product(residual, self.batch)

    def weights(self) -> np.ndarray:
        return self.arrays.get(self.values)


class _Span:
    """Descent on the coefficients of `weights = a · basis`, where the basis is the initial weights and the rows.

    SGD never leaves that span, and with fewer rows than features a step in it costs a CPU far less.
    """

    def __init__(self, bases: Sequence[np.ndarray], places: np.ndarray, outputs: int, grid: int) -> None:
        """Compute each stream's Gram matrix, and start at the initial weights.

        Args:
            bases: For each stream, the initial weights above its distinct scaled rows.
            places: The draws as positions among those rows, as steps × streams × batch.
            outputs: The number of outputs.
            grid: The number of grid points.
        """
        self.bases, streams, width = bases, len(bases), max(map(len, bases))
        kernel = np.zeros((streams, width, width), np.float32)
        grams = thread_map(lambda basis: basis @ basis.T, bases)
        for block, gram in zip(kernel, grams, strict=True):
            block[: len(gram), : len(gram)] = gram
        self.kernel = kernel.reshape(-1, width)
        firsts = width * np.arange(streams)[:, None]
        self.feed = places + outputs + firsts
        self.values = np.tile(np.eye(outputs, width, dtype=np.float32), (streams, grid, 1, 1))
        self.flat = self.values.reshape(streams, -1, width)
        self.offsets = np.arange(streams * grid * outputs).reshape(streams, -1, 1) * width - firsts[..., None]

    def logits(self, drawn: np.ndarray) -> np.ndarray:
        self.drawn = drawn
        return self.flat @ self.kernel.take(drawn, axis=0).mT

    def gradient(self, residual: np.ndarray) -> np.ndarray:
        gradient = np.zeros(self.values.size, np.float32)
        np.add.at(gradient, (self.offsets + self.drawn[:, None]).ravel(), residual.ravel())
        return gradient

    def weights(self) -> np.ndarray:
        flat = [a[:, : len(basis)] @ basis for a, basis in zip(self.flat, self.bases, strict=True)]
        return np.reshape(flat, (*self.values.shape[:3], -1))


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row numbers that occur, and `rows` as positions among them."""
    seen = np.zeros(rows.max() + 1, bool)
    seen[rows] = True
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[rows]
