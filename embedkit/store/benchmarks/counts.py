"""A copy's counts beside the published ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from embedkit.catalog.benchmarks import Benchmark, Counts
from embedkit.core.groups import Groups, by_class, groups_of
from embedkit.core.rows import SPLITS, Rows
from embedkit.errors import EmbedkitError, some
from embedkit.progress import log

MOST_SHOWN = 3


@dataclass(frozen=True)
class Difference:
    name: str  # of a class or a group
    split: str
    found: int
    known: int
    firm: bool  # False where the known count is itself unconfirmed

    def __str__(self) -> str:
        return f"{self.split} has {self.found:,} of '{self.name}' (published: {self.known:,})"


def differences(benchmark: Benchmark, rows: Rows) -> list[Difference]:
    """Of the classes, and of those of the benchmark's groups whose attribute `rows` have."""
    groups = groups_of(rows)
    known = {name: counts for name, counts in benchmark.group_counts.items() if name in groups.names}
    return [
        *_compare(rows, by_class(rows.labels.codes, rows.classes), benchmark.class_counts, True),
        *_compare(rows, groups, known, benchmark.firm_groups),
    ]


def _compare(rows: Rows, groups: Groups, known: Mapping[str, Counts], firm: bool) -> Iterator[Difference]:
    for index, split in enumerate(SPLITS):
        found = dict(zip(groups.names, groups.take(rows.in_split(split)).counts().tolist(), strict=True))
        for name, counts in known.items():
            if found.get(name, 0) != counts[index]:
                yield Difference(name, split, found.get(name, 0), counts[index], firm)


def require_known_counts(benchmark: Benchmark, rows: Rows, source: str) -> None:
    found = differences(benchmark, rows)
    if firm := [difference for difference in found if difference.firm]:
        raise EmbedkitError(
            f"{source} is not {benchmark.title} as published: {some(firm, MOST_SHOWN)}. `embedkit inspect` lists every "
            "difference. Fetch it again, or add --no-check-counts to accept figures that cannot be compared "
            "with published ones."
        )
    if found:
        log.warning(
            "%s: the classes match %s, but not its unconfirmed group counts: %s.",
            source,
            benchmark.title,
            some(found, MOST_SHOWN),
        )
