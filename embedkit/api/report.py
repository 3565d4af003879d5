"""`report`: results as one page, with examples from the data."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from embedkit.api.answered import AnsweredCache
from embedkit.api.slice_search import SliceSearch
from embedkit.data.manifest import Data
from embedkit.errors import EmbedkitError
from embedkit.files import write_text
from embedkit.progress import log
from embedkit.report.galleries import GalleryBuilder
from embedkit.report.html import Section, report_page
from embedkit.report.pages import require_own_page
from embedkit.store.cache import Cache
from embedkit.store.findings import Findings, kept_findings
from embedkit.store.results import Results
from embedkit.store.results_file import read_results
from embedkit.store.sources import StaleResults, cache_of, find_examples, find_manifest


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
        features = AnsweredCache.open(opened, goal=results.goal, data=data).features
        builder = GalleryBuilder(results, features, partial(find_examples, opened, manifest))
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
