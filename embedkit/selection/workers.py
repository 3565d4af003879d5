"""Helper processes that share a probe's fits. A fit's steps are so short that threads would queue for the GIL.

Unlike a `multiprocessing` pool, a crew neither forks nor imports the user's script, and nothing waits for it:
this process starts on the jobs at once, and repeats any that a worker fails to finish. That makes a command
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

Job = Callable[[Any], Any]  # takes what the crew shares


class WorkerPool:
    def __init__(self, shared: Any, most_workers: int) -> None:
        self.shared, self.workers = shared, list[_Worker]()
        # In a frozen application, the executable is not Python.
        self.most_workers = most_workers if sys.executable and not getattr(sys, "frozen", False) else 0

    def run(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """The jobs' results, in order. The jobs must pickle, and give the same result anywhere."""
        available = cores()
        processes = max(1, min(available, len(jobs), self.most_workers + 1))
        with suppress(OSError):
            while len(self.workers) < processes - 1:
                self.workers.append(_Worker())
        futures = [Future[Any]() for _ in jobs]
        waiting, share = deque(zip(jobs, futures, strict=True)), available // processes
        for worker in self.workers[: processes - 1]:
            threading.Thread(target=worker.work, args=(self.shared, waiting, share), daemon=True).start()
        try:
            for job, future in zip(jobs, futures, strict=True):
                while not future.done() and (taken := _next_job(waiting)):
                    taken[1].set_result(_run_job(taken[0], self.shared, share))
                yield _run_job(job, self.shared, share) if future.exception() else future.result()
        finally:
            waiting.clear()

    def close(self) -> None:
        while self.workers:
            self.workers.pop().stop()


class _Worker:
    """It ends with its input, so it does not outlive a parent that is killed."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.turn, self.has_shared = threading.Lock(), False

    def work(self, shared: Any, waiting: "deque[tuple[Job, Future[Any]]]", share: int) -> None:
        with self.turn:
            taken = None
            try:
                self.has_shared = self.has_shared or self._ask(shared)
                while taken := _next_job(waiting):
                    taken[1].set_result(self._ask((taken[0], share)))
            except Exception as error:
                self.process.kill()
                if taken:
                    taken[1].set_exception(error)

    def _ask(self, message: Any) -> Any:
        _send(message, self.process.stdin)
        assert self.process.stdout
        return pickle.load(self.process.stdout)

    def stop(self) -> None:
        self.process.kill()
        with self.turn, suppress(OSError), self.process:
            pass  # leaving closes the pipes and reaps the process


def _next_job(waiting: "deque[tuple[Job, Future[Any]]]") -> "tuple[Job, Future[Any]] | None":
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _run_job(job: Job, shared: Any, share: int) -> Any:
    with thread_budget(share):
        return job(shared)


def _send(message: Any, pipe: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve() -> None:
    orders, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    shared = pickle.load(orders)
    _send(True, answers)

    def answer(job: Job, share: int) -> None:
        _send(_run_job(job, shared, share), answers)

    # Jobs run in threads, which leaves this one to see the input end. Any failure ends the process at once.
    threading.excepthook = lambda _: os._exit(1)
    with suppress(EOFError):
        while True:
            threading.Thread(target=answer, args=pickle.load(orders)).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
