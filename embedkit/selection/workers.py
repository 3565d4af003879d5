"""Worker processes that share a probe's fits. A fit's steps are so short that threads would queue for the GIL.

Unlike a `multiprocessing` pool, this one neither forks nor imports the user's script, and nothing waits for it:
the main process starts on the jobs at once, and repeats any that a worker fails to finish. That makes a command
with one method about 1.5 times as fast as with joblib, whose caller waits for the workers to start.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from embedkit.core.threads import cores, thread_budget

Job = Callable[[Any], Any]  # is called with the pool's `shared` value


class WorkerPool:
    """Runs jobs in this process and in worker processes, which start when first needed."""

    def __init__(self, shared: Any, most_workers: int) -> None:
        """Create a pool with no workers yet.

        Args:
            shared: The argument of every job. It is pickled once for each worker.
            most_workers: The most processes to start. With zero, all jobs run in this process.
        """
        self.shared, self.workers = shared, list[_Worker]()
        # In a frozen application, the executable is not Python.
        self.most_workers = most_workers if sys.executable and not getattr(sys, "frozen", False) else 0

    def run(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Run jobs, and yield their results in order.

        Args:
            jobs: They must be picklable, and give the same result in any process.
        """
        available = cores()
        processes = max(1, min(available, len(jobs), self.most_workers + 1))
        with suppress(OSError):
            while len(self.workers) < processes - 1:
                self.workers.append(_Worker())
        futures = [Future[Any]() for _ in jobs]
        waiting, threads = deque(zip(jobs, futures, strict=True)), available // processes
        for worker in self.workers[: processes - 1]:
            threading.Thread(target=worker.work, args=(self.shared, waiting, threads), daemon=True).start()
        try:
            for job, future in zip(jobs, futures, strict=True):
                while not future.done() and (taken := _next_job(waiting)):
                    taken[1].set_result(_run_job(taken[0], self.shared, threads))
                yield _run_job(job, self.shared, threads) if future.exception() else future.result()
        finally:
            waiting.clear()

    def close(self) -> None:
        """Stop all workers."""
        while self.workers:
            self.workers.pop().stop()


class _Worker:
    """A worker process. It exits when its standard input closes, so it does not outlive a parent that is killed."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.lock, self.has_shared = threading.Lock(), False

    def work(self, shared: Any, waiting: "deque[tuple[Job, Future[Any]]]", threads: int) -> None:
        with self.lock:
            taken = None
            try:
                self.has_shared = self.has_shared or self._request(shared)
                while taken := _next_job(waiting):
                    taken[1].set_result(self._request((taken[0], threads)))
            except Exception as error:
                self.process.kill()
                if taken:
                    taken[1].set_exception(error)

    def _request(self, message: Any) -> Any:
        _send(message, self.process.stdin)
        assert self.process.stdout
        return pickle.load(self.process.stdout)

    def stop(self) -> None:
        self.process.kill()
        with self.lock, suppress(OSError), self.process:
            pass  # leaving closes the pipes and reaps the process


def _next_job(waiting: "deque[tuple[Job, Future[Any]]]") -> "tuple[Job, Future[Any]] | None":
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _run_job(job: Job, shared: Any, threads: int) -> Any:
    with thread_budget(threads):
        return job(shared)


def _send(message: Any, pipe: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve() -> None:
    """A worker's main loop: read the shared value from standard input, then run each job that follows."""
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    shared = pickle.load(requests)
    _send(True, replies)

    def reply(job: Job, threads: int) -> None:
        _send(_run_job(job, shared, threads), replies)

    # Jobs run in threads, so that this one notices when the input closes. Any failure ends the process at once.
    threading.excepthook = lambda _: os._exit(1)
    with suppress(EOFError):
        while True:
            threading.Thread(target=reply, args=pickle.load(requests)).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
