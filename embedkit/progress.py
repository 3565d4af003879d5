"""Messages and progress bars. Both go to standard error, and only where the `embedkit` logger allows."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("embedkit")

LOG_EVERY_SECONDS = 30


@contextmanager
def progress(title: str, total: int, unit: str = "rows") -> Iterator[Callable[[int], None]]:
    """Show progress: as a bar on a terminal, and as an occasional log line elsewhere.

    Args:
        title: The name of the work.
        total: How many units there are to do.
        unit: Their name, in the plural.

    Yields:
        A function to call with the number of units that have just been finished.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}")
    started = logged = time.monotonic()
    done = 0
    with Progress(*columns, console=Console(stderr=True), disable=not shown, transient=True) as bar:
        task = bar.add_task("", total=total)

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            now = time.monotonic()
            rate = done / max(now - started, 1e-9)
            left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
            state = f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"
            bar.update(task, completed=done, description=state)
            if not shown and now - logged > LOG_EVERY_SECONDS:
                log.info("%s: %s", title, state)
                logged = now

        yield advance
