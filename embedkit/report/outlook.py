"""A dry run for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from embedkit.report.console import table


def outlook_view(outlook: Mapping[str, Any]) -> RenderableType:
    jobs, downloads = outlook["jobs"], outlook["downloads"]
    parts: list[RenderableType] = []
    if jobs:
        parts.append(table(["dataset", "model", "job", "on disk", "disk"], _job_lines(jobs), left=4))
    if downloads:
        lines = ([d["name"], d["how"], d["licence"] or "?", _size([d["bytes"]])] for d in downloads)
        parts.append(table(["download", "how", "terms", "size"], lines, left=3))
    verbs = ", ".join(f"{count} {verb}" for verb, count in Counter(job["verb"] for job in jobs).items())
    found = sum(job["found"] for job in jobs)
    lines_below = [
        f"{outlook['recipe']}: {len(jobs)} jobs" + f" ({verbs}), {found} of them on disk" * bool(jobs) + ".",
        f"Disk needed: about {decimal(outlook['job_bytes'])} for the jobs and "
        f"{decimal(outlook['download_bytes'])} of downloads. Unpacked archives take as much again.",
    ]
    if any(item["bytes"] is None for item in (*jobs, *downloads)):
        lines_below.append("Sizes marked ? are not known, and not counted.")
    if found:
        lines_below.append("A job on disk is repeated only if its inputs have changed.")
    return Group(*parts, *map(Text, lines_below))


def _job_lines(jobs: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    """A line for each training and extraction, and one for all probes of a cache."""
    for names, of_model in groupby(jobs, lambda job: [job["dataset"], job["model"]]):
        for verb, run in groupby(of_model, lambda job: job["verb"]):
            alike = list(run)
            counts = Counter(job["what"].partition(", ")[0] for job in alike)
            what = ", ".join(name + f" × {count}" * (count > 1) for name, count in counts.items())
            found = f"{sum(job['found'] for job in alike)}/{len(alike)}"
            yield [*names, f"{verb}: {what}", found, _size([job["bytes"] for job in alike])]
            names = ["", ""]


def _size(sizes: Sequence[int | None]) -> str:
    return "?" if None in sizes else decimal(sum(filter(None, sizes)))
