"""The search for a cache's slices, with its data's columns and texts, for `discover`, `annotate` and `report`."""

from dataclasses import replace
from typing import Any

import numpy as np

from embedkit.api.answered import AnsweredCache
from embedkit.catalog.methods import current_method
from embedkit.core.groups import by_class
from embedkit.core.metrics import group_scores
from embedkit.core.sampling import evenly
from embedkit.core.threads import one_blas_thread, thread_budget
from embedkit.data.manifest import Manifest
from embedkit.discovery.flags import Flags
from embedkit.discovery.sample import Sample
from embedkit.discovery.slices import MeasuredPart, Part, explanations, find_slices
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Example
from embedkit.progress import log
from embedkit.selection.evaluation import correct
from embedkit.selection.inferred_groups import search_task
from embedkit.store.findings import Findings, Slice
from embedkit.store.sources import find_columns, find_examples, find_manifest

FEWEST_ROWS = 10  # labelled val rows
# What the image-text model sees: some pictures of each of the worst slices, and of the rest of their classes.
NAMED_SLICES, SLICE_PICTURES, OTHER_PICTURES = 12, 32, 48


class SliceSearch:
    """Finds and measures the slices of one cache.

    Attributes:
        source: The cache.
        labelled: The row numbers of train and val that have a class.
        manifest: The cache's data. None if it is gone, or names no inputs.
        slices: What was found, the worst first.
        findings: The same for users, with the words of texts but not of pictures.
    """

    source: AnsweredCache
    labelled: np.ndarray
    manifest: Manifest | None
    slices: list[MeasuredPart]
    findings: Findings

    def __init__(self, source: AnsweredCache, data: Any = None) -> None:
        """Run the search.

        Args:
            source: The cache.
            data: Its manifest or folder, if it has moved.

        Raises:
            EmbedkitError: If val has too few labelled rows, or `data` cannot be read.
        """
        self.source = source
        with thread_budget():
            self._search(data)

    @one_blas_thread(scipy_too=True)
    def _search(self, data: Any) -> None:
        source, validation = self.source, self.source.validation()
        features, val = source.features, validation.rows
        if len(val) < FEWEST_ROWS:
            raise EmbedkitError(
                f"{source.cache.path} has {len(val)} labelled val rows that the model has not seen, and finding where "
                f"it fails needs {FEWEST_ROWS} or more. Mark more rows as val, and repeat `extract`."
            )
        features = replace(features, rows=features.rows.hide_labels(validation.partition.test))
        self.labelled = np.flatnonzero(features.rows.labels.known)
        hits = np.zeros(len(features.rows), bool)
        hits[val] = correct(source.current_head(), features, val)
        sample = Sample.of(search_task(features, validation.partition))
        flags = self._flags(data)
        slices = find_slices(features, sample, flags, [val[fold] for fold in validation.folds], hits)
        self.slices = sorted(slices, key=lambda found: (hits[found.measured].mean(), -len(found.measured)))
        self.findings = Findings(
            tuple(self._summary(found, flags, hits) for found in self.slices),
            current_method(features).name,
            len(val),
            float(hits[val].mean()),
        )

    def _flags(self, data: Any) -> Flags:
        """The attributes, the manifest's unused columns and the words of texts, for the labelled rows."""
        cache, known, rows = self.source.cache, self.source.features.rows, self.labelled
        columns = {name: column.take(rows).values() for name, column in known.attributes.items()}
        for sample in self.source.samples:  # these rows were picked for being hard
            del columns[sample.attribute]
        try:
            self.manifest = find_manifest(cache, data)
            columns |= find_columns(cache, rows, data)
        except EmbedkitError as error:
            if data is not None:
                raise
            log.warning("Only the features are searched. %s", error)
            self.manifest = None
        texts: dict[str, list[str]] = {}
        if self.manifest and (parts := len(_first_example(self.manifest).texts)):
            examples = find_examples(cache, self.manifest, rows)
            for place, name in enumerate(self.manifest.require_inputs().columns[:parts]):
                texts[name] = [examples[row].texts[place] if row in examples else "" for row in rows.tolist()]
        return Flags.of(len(known), rows, columns, texts)

    def _own_class(self, found: MeasuredPart) -> np.ndarray:
        return self.labelled[self.source.features.rows.labels.codes[self.labelled] == found.part.label]

    def _summary(self, found: MeasuredPart, flags: Flags, hits: np.ndarray) -> Slice:
        known, part = self.source.features.rows, found.part
        one_group = by_class(0 * found.measured, ("",), known.clusters_of(found.measured))
        (score,) = group_scores(hits[found.measured], one_group)
        causes = list(
            dict.fromkeys([*filter(None, [part.flag]), *explanations(part, flags, self._own_class(found))])
        )
        words = [flag for flag in causes if flag.word]
        words = [flag for flag in words if flag.name == words[0].name]
        paired = len({flag.name for flag in flags.flags if flag.word}) > 1
        return Slice(
            known.classes[part.label],
            tuple(known.ids[part.rows]),
            _definition(part),
            part.lacking,
            tuple(dict.fromkeys(flag.word for flag in words if flag.word)),
            tuple(flag.name for flag in causes if not flag.word and not part.lacking),
            score.count,
            score.accuracy,
            score.interval,
            float(hits[found.rest].mean()),
            words[0].name if words and paired else None,
        )

    def picture_contrasts(self) -> list[tuple[list[Any], list[Any]]]:
        """For each of the worst slices, its clearest pictures and others of its class."""
        if not (manifest := self.manifest) or not _first_example(manifest).picture:
            return []
        pairs = []
        for found in self.slices[:NAMED_SLICES]:
            own = self._own_class(found)
            others = own[evenly(len(own), OTHER_PICTURES)]  # the same for every slice of the class
            pairs.append((found.part.rows[:SLICE_PICTURES], np.setdiff1d(others, found.part.rows)))
        wanted = sorted({row for pair in pairs for side in pair for row in side.tolist()})
        examples = find_examples(self.source.cache, manifest, wanted)

        def pictures(rows: np.ndarray) -> list[Any]:
            shown = [examples[row].picture for row in rows.tolist() if row in examples]
            absent = manifest.require_inputs().missing(shown)
            return [picture for place, picture in enumerate(shown) if place not in absent]

        contrasts = [(pictures(inside), pictures(outside)) for inside, outside in pairs]
        return contrasts if any(inside for inside, _ in contrasts) else []


def _definition(part: Part) -> str | None:
    if part.flag and part.flag.word:
        return f'{part.flag.name} {"lacks" if part.lacking else "contains"} "{part.flag.word}"'
    return part.flag.name if part.flag else None


def _first_example(manifest: Manifest) -> Example:
    return manifest.require_inputs().preview("", manifest.inputs[0])
