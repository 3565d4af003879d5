"""Using several cores within one fit.

BLAS's own threads slow thin products down, and their number can change a result's last bits. So BLAS is held
to one thread, and the cores take whole pieces of work, which are cut the same way on every machine.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_limits

T = TypeVar("T")
U = TypeVar("U")

PRODUCT_ROWS = 1024

_granted: ContextVar[int] = ContextVar("cores", default=0)
_limits: list[Any] = []
_limits_lock = threading.Lock()


def cores() -> int:
    """As many as NumPy would use, so `OMP_NUM_THREADS` and the process's affinity hold."""
    return _granted.get() or min(
        (library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()),
        default=os.cpu_count() or 1,
    )


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so callers in several threads lift theirs in reverse order."""
    with _limits_lock:
        _limits.append(threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _limits_lock:
            _limits.pop().restore_original_limits()


def with_scipy() -> AbstractContextManager[None]:
    """SciPy brings a BLAS of its own, which must be loaded to be held to one thread."""
    import scipy.linalg  # noqa: F401

    return _one_blas_thread()


@contextmanager
def own_threads(count: int | None = None) -> Iterator[None]:
    """Inside, `side_by_side` has `count` cores, or all that it had, and BLAS has one."""
    inside, token = _granted.get(), _granted.set(count or cores())
    try:
        if inside:
            yield
        else:
            with _one_blas_thread():
                yield
    finally:
        _granted.reset(token)


def side_by_side(work: Callable[[T], U], items: Sequence[T], most: int | None = None) -> list[U]:
    """`work` on each item, `most` at a time. It pays only where long NumPy calls let go of the GIL."""
    with own_threads():
        threads = min(cores(), len(items), most or len(items))
        if threads < 2:
            return [work(item) for item in items]
        pool = ThreadPoolExecutor(threads, initializer=_granted.set, initargs=(cores() // threads,))
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def row_slices(count: int, size: int = PRODUCT_ROWS) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def product(left: np.ndarray, right: np.ndarray, rows: int = PRODUCT_ROWS) -> np.ndarray:
    """`left @ right`, with the `rows` of `left` shared among the cores so many at a time."""
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    side_by_side(lambda part: np.matmul(left[part], right, out=out[part]), row_slices(len(left), rows))
    return out
