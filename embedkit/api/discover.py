"""`discover`: where a model fails, and on what."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from string import ascii_letters
from typing import Any

import numpy as np

from embedkit.api.answered import AnsweredCache
from embedkit.api.naming import DEFAULT_MODEL, Namer, read_words
from embedkit.api.slice_search import SliceSearch
from embedkit.config import Config, takes
from embedkit.core.rows import INFERRED
from embedkit.data.tables import write_csv
from embedkit.discovery.slices import MeasuredPart
from embedkit.errors import EmbedkitError
from embedkit.progress import log
from embedkit.store.answers import require_no_labels, row_keys
from embedkit.store.cache import Cache
from embedkit.store.findings import Findings, discovery_folder, keep_findings

GROUP_COLUMNS = ("key", "id", "slice")


@dataclass(frozen=True, kw_only=True)
class NamingOptions(Config):
    """How slices of pictures are named.

    Attributes:
        describe_with: The image-text model that names slices of pictures: hf:REPOSITORY, a folder, or none.
            By default SigLIP, an 800 MB download, if it can be had.
        words: A file of words or phrases for it to choose from, in place of the built-in ones.
    """

    describe_with: str | Path | None = None
    words: Any = None


@dataclass(frozen=True)
class DiscoverOptions(NamingOptions):
    """The parameters of `discover`.

    Attributes:
        cache: A cache, or its path.
        output: A CSV file for the inferred groups, which `probe --labels` takes.
        labels: Answers to `annotate`: files or tables.
        encoding: The text encoding of those answers and of the words.
        data: The cache's manifest or folder, if it has moved.
        device: Where the image-text model runs: auto, cpu, cuda or cuda:N.
    """

    cache: str | Path | Cache
    output: str | Path | None = None
    _: KW_ONLY
    labels: Any = ()
    encoding: str = "utf-8"
    data: Any = None
    device: str = "auto"


@takes(DiscoverOptions)
def discover(options: DiscoverOptions) -> Findings:
    """Find the slices on which a model fails, and name them. No attribute and no test row is needed.

    Args:
        options: The parameters.

    Returns:
        The slices, the worst first. They are also kept beside the cache, for the report.

    Raises:
        EmbedkitError: If val has too few labelled rows, a model that was named cannot be loaded, or `output`
            holds other work.
    """
    words = read_words(options.words, options.encoding)
    if options.output is not None:
        require_no_labels(Path(options.output), GROUP_COLUMNS)
    search = SliceSearch(AnsweredCache.open(options.cache, options.labels, options.encoding), options.data)
    cache, findings, name = search.source.cache, search.findings, str(options.describe_with or DEFAULT_MODEL)
    if name.lower() != "none" and (contrasts := search.picture_contrasts()):
        try:
            named = Namer(name, words, discovery_folder(cache), options.device).name_all(contrasts)
        except EmbedkitError as error:
            if options.describe_with:
                raise
            log.warning("The slices have no words. %s", error)
        else:
            slices = [replace(own, words=chosen) for own, chosen in zip(findings.slices, named, strict=False)]
            findings = replace(findings, slices=(*slices, *findings.slices[len(slices) :]), described_by=name)
    keep_findings(cache, findings)
    if options.output is not None:
        _write_groups(Path(options.output), cache, search.slices, search.labelled)
    return findings


def _write_groups(path: Path, cache: Cache, slices: Sequence[MeasuredPart], rows: np.ndarray) -> None:
    """Write each row's worst slice, and its value of each attribute that defines a slice."""
    attributes = {found.part.flag or id(found.part.attribute): found.part.attribute for found in slices}
    numbers = np.full(len(cache.about.rows), "", object)
    for number, found in reversed(list(enumerate(slices, 1))):
        numbers[found.part.rows] = number
    cells = [np.append([*ascii_letters], "")[own[rows]].tolist() for own in attributes.values()]
    header = [*GROUP_COLUMNS, *(f"{INFERRED}_{number}" for number in range(1, max(len(cells), 1) + 1))]
    lines = zip(
        row_keys(cache, rows),
        cache.about.rows.ids[rows],
        numbers[rows],
        *cells or [[""] * len(rows)],
        strict=True,
    )
    write_csv(path, header, lines, "utf-8-sig")
