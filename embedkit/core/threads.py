"""Using several cores within one fit.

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

_granted: ContextVar[int] = ContextVar("cores", default=0)
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
_limits: list[Any] = []
_limits_lock = threading.Lock()


@cache
def _blas(of_scipy: bool) -> ThreadpoolController:
    """Finding the libraries takes milliseconds. SciPy brings one of its own, found only once it is loaded."""
    if of_scipy:
        import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


def cores() -> int:
    """As many as NumPy would use, so `OMP_NUM_THREADS` and the process's affinity hold."""
    return _granted.get() or min(
        (library["num_threads"] for library in _blas(False).info()),
        default=os.cpu_count() or 1,
    )


@contextmanager
def one_blas_thread(scipy_too: bool = False) -> Iterator[None]:
    """The limit is the whole process's, so callers in several threads lift theirs in reverse order."""
    with _limits_lock:
        _limits.append(_blas(scipy_too).limit(limits=1))
    try:
        yield
    finally:
        with _limits_lock:
            _limits.pop().restore_original_limits()


@contextmanager
def thread_budget(count: int | None = None) -> Iterator[None]:
    """Inside, `thread_map` has `count` cores, or all that it had, and BLAS has one."""
    inside, token = _granted.get(), _granted.set(count or cores())
    try:
        if inside:
            yield
        else:
            with one_blas_thread():
                yield
    finally:
        _granted.reset(token)


def thread_map(work: Callable[[T], U], items: Sequence[T], most: int | None = None) -> list[U]:
    """`work` on each item, `most` at a time. It pays only where long NumPy calls let go of the GIL."""
    with thread_budget():
        threads = min(cores(), len(items), most or len(items))
        if threads < 2:
            return [work(item) for item in items]
        stop, pool = threading.Event(), ThreadPoolExecutor(threads)
        context = copy_context()  # which holds NumPy's settings too
        context.run(_granted.set, cores() // threads)
        context.run(_stops.set, (*_stops.get(), stop))
        try:
            return list(pool.map(lambda item: context.copy().run(work, item), items))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """A long loop calls this now and then, so that Ctrl-C or an error does not wait for its thread."""
    if any(stop.is_set() for stop in _stops.get()):
        raise CancelledError


def row_slices(count: int, size: int = PRODUCT_ROWS) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def product(left: np.ndarray, right: np.ndarray, rows: int = PRODUCT_ROWS) -> np.ndarray:
    """`left @ right`, with the `rows` of `left` shared among the cores so many at a time."""
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    thread_map(lambda part: np.matmul(left[part], right, out=out[part]), row_slices(len(left), rows))
    return out


def prefetch(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map`, with the next few results being made in threads. Pillow and the tokenizers let go of the GIL."""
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
