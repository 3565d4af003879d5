"""`report`: results as one page, with examples from the data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedkit.api.answered import AnsweredCache
from embedkit.api.slice_search import SliceSearch
from embedkit.core.groups import groups_of
from embedkit.core.head import softmax, stacked_logits
from embedkit.core.rows import MISSING
from embedkit.core.sampling import evenly, highest_first
from embedkit.data.manifest import Data, Manifest
from embedkit.errors import EmbedkitError
from embedkit.files import write_text
from embedkit.progress import log
from embedkit.report.html import Gallery, GalleryItem, Section, contrasted, report_page
from embedkit.report.pages import require_own_page
from embedkit.report.wording import failure
from embedkit.store.cache import Cache
from embedkit.store.findings import Findings, kept_findings
from embedkit.store.results import Results, read_results
from embedkit.store.sources import StaleResults, cache_of, find_examples, find_manifest

GALLERY_SIZE = 8
MOST_SLICE_GALLERIES = 6


def write_report(
    results: str | Path | Results | Sequence[str | Path | Results],
    output: str | Path = "report.html",
    *,
    examples: bool = True,
    cache: str | Path | None = None,
    data: str | Path | Data | None = None,
) -> Path:
    """Write the verdict and its evidence as one self-contained page.

    Args:
        results: One or more folders that `probe` wrote, or what it returned.
        output: The page.
        examples: Show slices, and the pictures, texts and ids of single rows. Only these need the cache and the data.
        cache: The results' cache, if it has moved.
        data: The cache's manifest or folder, if it has moved.

    Returns:
        The page's path.

    Raises:
        EmbedkitError: If the labels have changed since `probe` ran, or `output` is not a page of embedkit's.
    """
    output, sources = Path(output), [results] if isinstance(results, str | Path | Results) else results
    if cache and len(sources) > 1:
        raise EmbedkitError("--cache goes with one results folder. Report on them one at a time.")
    require_own_page(output)
    sections = []
    for source in sources:
        found = source if isinstance(source, Results) else read_results(source)
        name = Path(found.cache["path"]).stem if isinstance(source, Results) else Path(source).resolve().name
        sections.append(_section(name, found, cache, data, examples))
    write_text(output, report_page(sections))
    return output


def _section(
    name: str, results: Results, cache: str | Path | None, data: str | Path | Data | None, examples: bool
) -> Section:
    """A section of the report with its findings and galleries, or with a remark on why it has none."""
    if not examples:
        return Section(name, results, (), "Examples and slices are left out.")
    findings = None
    try:
        opened = cache_of(results, cache)
        manifest, findings = find_manifest(opened, data), _findings(results, opened, data)
        if manifest is None:
            return Section(
                name, results, (), "There are no examples, because the data names no inputs.", findings
            )
        builder = _GalleryBuilder(results, opened, manifest)
        galleries, slices = (
            [own for own in found if own.items] for found in (builder.mistakes(), builder.slices(findings))
        )
    except EmbedkitError as error:
        if cache or data or isinstance(error, StaleResults):
            raise
        log.warning("The report has no examples. %s", error)
        return Section(
            name, results, (), "There are no examples, because the cache or the data has moved or changed."
        )
    remark = (
        f"{builder.lost} examples are left out: their inputs are gone or have changed."
        if builder.lost
        else ""
    )
    if remark:
        log.warning("%s Name the original data with --data.", remark)
    return Section(name, results, galleries, remark, findings, slices)


def _findings(results: Results, cache: Cache, data: str | Path | Data | None) -> Findings | None:
    """What `discover` last found. If it has not run, search now, unless labelled groups decided the verdict."""
    recommendation = results.recommendation
    labelled = (
        recommendation.grouped_by and not recommendation.inferred if recommendation else results.grouped_by
    )
    if (findings := kept_findings(cache)) is None and not labelled:
        with suppress(EmbedkitError):  # val is too small, or there is no head to judge
            return SliceSearch(AnsweredCache.open(cache), data).findings
    return findings


@dataclass(eq=False)
class _GalleryBuilder:
    """Picks the rows that the report shows.

    Attributes:
        results: The results that are reported.
        cache: The cache that they came from.
        manifest: The data that holds the inputs.
        lost: How many picked rows were left out because their inputs are gone or have changed.
    """

    results: Results
    cache: Cache
    manifest: Manifest
    lost: int = 0

    def mistakes(self) -> Iterator[Gallery]:
        """For each head that the report compares, its most confident mistakes in its own worst group."""
        runs, classes = contrasted(self.results), self.results.classes
        for place, run in enumerate(runs):
            worst = run.test.worst_group
            rows, truth = self._test_rows(worst.name)
            logits = stacked_logits([run.head, runs[-1].head], self.cache.values, rows)
            predicted, predicted_by_last = logits.argmax(axis=2)
            wrong = np.flatnonzero(predicted != truth)
            confidence, corrected = softmax(logits[0]).max(axis=1), predicted_by_last == truth
            shown = wrong[highest_first(confidence[wrong])][:GALLERY_SIZE]
            about = f"It gets {len(wrong):,} of these {len(rows):,} test rows wrong. "
            about += "Its most confident mistakes are shown."
            if place < len(runs) - 1:
                about += f" {runs[-1].method} gets {corrected[wrong].sum():,} of the {len(wrong):,} right, marked ✓."
            captions = {
                rows[at]: (f"predicted {classes[predicted[at]]}, {confidence[at]:.0%}", corrected[at])
                for at in shown
            }
            yield Gallery(
                f"Where {run.method} fails most: {worst.name}", about, self._gallery_items(captions)
            )

    def slices(self, findings: Findings | None) -> Iterator[Gallery]:
        """The worst slices, or if there are none the minorities that a method inferred, beside the rest of the class.

        Args:
            findings: What `discover` found, if anything.
        """
        known = self.cache.about.rows
        places = {name: row for row, name in enumerate(known.ids)}
        for found in (slices := findings.slices[:MOST_SLICE_GALLERIES] if findings else ()):
            about = (
                f"{len(found.ids):,} rows of train and val. The model gets {found.accuracy:.0%} of such rows right, "
                f"and {found.rest_accuracy:.0%} of the rest of the class."
            )
            rows = [places[name] for name in found.ids]
            yield self._contrast(failure(found), about, rows, known.classes.index(found.label))
        runs = [run for run in (*reversed(contrasted(self.results)), *self.results.results) if run.inferred]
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
        known = self.cache.about.rows
        others = np.setdiff1d(np.flatnonzero(known.labels.codes == label), [*rows, *known.in_split("test")])
        shown = rows[:GALLERY_SIZE], others[evenly(len(others), GALLERY_SIZE)].tolist()
        return Gallery(title, about, *(self._gallery_items(dict.fromkeys(own, ("", False))) for own in shown))

    def _test_rows(self, group: str) -> tuple[np.ndarray, int]:
        """A group's test rows, and their class."""
        known = self.cache.about.rows
        groups = groups_of(known if self.results.grouped_by else replace(known, attributes={}))
        index, test = groups.names.index(group), known.in_split("test")
        return test[(groups.members[:, test] == index).any(axis=0)], groups.classes[index]

    def _gallery_items(self, captions: dict[int, tuple[str, bool]]) -> list[GalleryItem]:
        found = find_examples(self.cache, self.manifest, list(captions))
        self.lost += len(captions) - len(found)
        return [GalleryItem(example, *captions[row]) for row, example in found.items()]
