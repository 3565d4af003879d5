"""Running work in threads: a thread map and a matrix product within a budget of cores, and prefetching.

BLAS's own threads slow thin products down, and their number can change a result's last bits. So BLAS is held
to one thread, and the cores take whole pieces of work, which are cut the same way on every machine.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

PRODUCT_ROWS = 1024

_budget: ContextVar[int] = ContextVar("cores", default=0)  # zero outside any `thread_budget`
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
_limits: list[Any] = []
_limits_lock = threading.Lock()


@cache
def _blas(of_scipy: bool) -> ThreadpoolController:
    """The loaded BLAS libraries, cached because the search takes milliseconds. SciPy's is found only after import."""
    if of_scipy:
        import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


def cores() -> int:
    """The current thread budget. Outside one, NumPy's thread count, which obeys `OMP_NUM_THREADS` and CPU affinity."""
    return _budget.get() or min(
        (library["num_threads"] for library in _blas(False).info()),
        default=os.cpu_count() or 1,
    )


@contextmanager
def one_blas_thread(scipy_too: bool = False) -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    The limit applies to the whole process, so limits set from several threads are lifted in reverse order.

    Args:
        scipy_too: Load SciPy, and limit its own BLAS library as well.
    """
    with _limits_lock:
        _limits.append(_blas(scipy_too).limit(limits=1))
    try:
        yield
    finally:
        with _limits_lock:
            _limits.pop().restore_original_limits()


@contextmanager
def thread_budget(count: int | None = None) -> Iterator[None]:
    """Within the block, give `thread_map` a number of cores, and limit BLAS to one thread.

    Args:
        count: The number of cores. None keeps the current number.
    """
    inside, token = _budget.get(), _budget.set(count or cores())
    try:
        if inside:
            yield
        else:
            with one_blas_thread():
                yield
    finally:
        _budget.reset(token)


def thread_map(work: Callable[[T], U], items: Sequence[T], most: int | None = None) -> list[U]:
    """Apply a function to each item in threads, and return the results in order.

    It is faster than a loop only where long NumPy calls release the GIL.

    Args:
        work: The function. Calls of `thread_map` within it get a share of the cores.
        items: Its arguments.
        most: The most threads. By default, `cores()`.
    """
    with thread_budget():
        threads = min(cores(), len(items), most or len(items))
        if threads < 2:
            return [work(item) for item in items]
        stop, pool = threading.Event(), ThreadPoolExecutor(threads)
        context = copy_context()  # which holds NumPy's settings too
        context.run(_budget.set, cores() // threads)
        context.run(_stops.set, (*_stops.get(), stop))
        try:
            return list(pool.map(lambda item: context.copy().run(work, item), items))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """Raise `CancelledError` if the enclosing `thread_map` has ended.

    A long loop calls this regularly, so that Ctrl-C or an error does not have to wait for its thread.
    """
    if any(stop.is_set() for stop in _stops.get()):
        raise CancelledError


def row_slices(count: int, size: int = PRODUCT_ROWS) -> list[slice]:
    """Consecutive slices that cover a number of rows.

    Args:
        count: The number of rows.
        size: Rows per slice. The last slice may reach past `count`.
    """
    return [slice(start, start + size) for start in range(0, count, size)]


def product(left: np.ndarray, right: np.ndarray, rows: int = PRODUCT_ROWS) -> np.ndarray:
    """`left @ right`, computed in threads.

    Args:
        left: A matrix, whose rows are divided among the threads.
        right: A matrix.
        rows: How many rows of `left` a thread takes at a time.
    """
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    thread_map(lambda part: np.matmul(left[part], right, out=out[part]), row_slices(len(left), rows))
    return out


def prefetch(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Like `map`, but the next few results are computed ahead in threads.

    Args:
        work: It should release the GIL, as Pillow and the tokenizers do.
        items: Its arguments, which are read lazily.
        threads: The number of threads, and of results computed ahead.
    """
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
