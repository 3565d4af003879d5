"""Picking the examples that the report shows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.core.predictions import Predictions
from embedkit.core.rows import MISSING
from embedkit.core.sampling import evenly, highest_first
from embedkit.inputs.base import Example
from embedkit.report.html import Gallery, GalleryItem
from embedkit.report.wording import failure
from embedkit.selection.evaluation import scored_rows
from embedkit.store.findings import Findings
from embedkit.store.results import Results

GALLERY_SIZE = 8
MOST_SLICE_GALLERIES = 6


@dataclass(eq=False)
class GalleryBuilder:
    """Picks the rows that the report shows.

    Attributes:
        results: The results that are reported.
        features: The rows that they came from.
        examples: Finds the inputs of some rows, by row number.
        lost: How many picked rows were left out because their inputs are gone or have changed.
    """

    results: Results
    features: Features
    examples: Callable[[Sequence[int]], Mapping[int, Example]]
    lost: int = 0

    def mistakes(self) -> Iterator[Gallery]:
        """The first head's mistakes in its worst group, and then the mistakes that only the second head makes."""
        runs, known = self.results.contrasted, self.features.rows
        test, worst = scored_rows(known, known.in_split("test")), runs[0].test.worst_group
        old, new = (self.features.predictions(run.head, test) for run in (runs[0], runs[-1]))
        groups = groups_of(
            known.take(test) if self.results.grouped_by else replace(known.take(test), attributes={})
        )
        wrong = np.flatnonzero((groups.members == groups.names.index(worst.name)).any(axis=0) & ~old.correct)
        items = self._sample(test, wrong, old, new.correct)
        about = (
            f"It gets {len(wrong):,} of these {worst.count:,} test rows wrong. This is a fair sample of them."
        )
        if len(runs) > 1:
            marked = " Those are marked ✓." if any(item.fixed for item in items) else ""
            about += (
                f" {runs[-1].method} gets {new.correct[wrong].sum():,} of the {len(wrong):,} right.{marked}"
            )
        yield Gallery(f"Where {runs[0].method} fails most: {worst.name}", about, items)
        added, mended = np.flatnonzero(old.correct & ~new.correct), np.sum(new.correct & ~old.correct)
        about = (
            f"On test it corrects {mended:,} mistakes of {runs[0].method}, and makes {len(added):,} new ones. "
            "This is a fair sample of those."
        )
        yield Gallery(
            f"New mistakes of {runs[-1].method}", about, self._sample(test, added, new, new.correct)
        )

    def _sample(
        self, rows: np.ndarray, wrong: np.ndarray, head: Predictions, fixed: np.ndarray
    ) -> list[GalleryItem]:
        """Mistakes at every level of confidence, with as large a share of corrected ones as all have."""
        order = wrong[highest_first(head.confidence[wrong])]
        order, size = order[np.argsort(fixed[order], kind="stable")], min(GALLERY_SIZE, len(wrong))
        shown, names = (
            order[((np.arange(size) + 0.5) * len(order) / max(size, 1)).astype(int)],
            self.results.classes,
        )
        labels = self.features.rows.labels.codes[rows]
        return self._gallery_items(
            {
                rows[at]: (
                    f"{names[labels[at]]}, predicted {names[head.predicted[at]]} ({head.confidence[at]:.0%})",
                    fixed[at],
                )
                for at in shown[::-1]
            }
        )

    def slices(self, findings: Findings | None) -> Iterator[Gallery]:
        """The worst slices, or if there are none the minorities that a method inferred, beside the rest of the class.

        Args:
            findings: What `discover` found, if anything.
        """
        known = self.features.rows
        places = {name: row for row, name in enumerate(known.ids)}
        for found in (slices := findings.slices[:MOST_SLICE_GALLERIES] if findings else ()):
            about = (
                f"{len(found.ids):,} rows of train and val. The model gets {found.accuracy:.0%} of such rows right, "
                f"and {found.rest_accuracy:.0%} of the rest of the class."
            )
            rows = [places[name] for name in found.ids]
            yield self._contrast(failure(found), about, rows, known.classes.index(found.label))
        runs = [run for run in (*reversed(self.results.contrasted), *self.results.results) if run.inferred]
        if slices or not runs:
            return
        inferred = np.array([places[name] for name in runs[0].inferred or ()])
        codes = known.labels.codes[inferred]
        for code in list(dict.fromkeys(codes[codes != MISSING]))[:MOST_SLICE_GALLERIES]:
            rows = inferred[codes == code].tolist()
            about = (
                f"{runs[0].method} inferred that {len(rows):,} rows of this class form a minority. Some of them may "
                "just be mislabelled. What sets them apart from the rest may be the shortcut."
            )
            yield self._contrast(f"A minority of {known.classes[code]}", about, rows, code)

    def _contrast(self, title: str, about: str, rows: list[int], label: int) -> Gallery:
        known = self.features.rows
        others = np.setdiff1d(np.flatnonzero(known.labels.codes == label), [*rows, *known.in_split("test")])
        shown = rows[:GALLERY_SIZE], others[evenly(len(others), GALLERY_SIZE)].tolist()
        return Gallery(title, about, *(self._gallery_items(dict.fromkeys(own, ("", False))) for own in shown))

    def _gallery_items(self, captions: dict[int, tuple[str, bool]]) -> list[GalleryItem]:
        found = self.examples(list(captions))
        self.lost += len(captions) - len(found)
        return [GalleryItem(example, *captions[row]) for row, example in found.items()]
