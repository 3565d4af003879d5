"""`evaluate`: audit a finished model on new labelled data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.api.details import with_details
from embedkit.api.goals import with_goal
from embedkit.api.predict import load_classifier, logits_of, settled_classifier
from embedkit.config import BackboneSpec, Compute, Criteria, DataOptions, Goal, HeadOptions, takes
from embedkit.core.copies import merged
from embedkit.core.features import Features
from embedkit.core.groups import groups_of
from embedkit.core.head import Head
from embedkit.core.objective import Objective
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.core.splits import Partition
from embedkit.data.manifest import Data, Manifest
from embedkit.data.reading import as_data, read_manifest, unused_columns
from embedkit.errors import EmbedkitError
from embedkit.files import write_text
from embedkit.inputs.base import Example
from embedkit.report.galleries import GalleryBuilder
from embedkit.report.html import Section, report_page
from embedkit.report.notes import with_caveats
from embedkit.report.pages import require_own_page
from embedkit.selection.evaluation import Result, scored_rows, scores_on_test
from embedkit.store.exported import model_folder
from embedkit.store.results import Results
from embedkit.store.sources import seen_by

NAME = "model"  # of the one result


@dataclass(frozen=True)
class EvaluateOptions(Criteria, Compute, HeadOptions):
    """The parameters of `evaluate`.

    Attributes:
        model: A folder that `repair`, `export` or `train` wrote, another classifier, or a checkpoint's architecture.
        data: Labelled examples, as `extract` takes them. If some are marked as test, only those are scored.
        output: The report to write, such as audit.html.
        attributes: Columns whose values divide the classes into groups.
        subject: The column of patients, videos or authors, whose rows count as one observation.
        examples: Show some mistakes in the report, with their pictures or texts.
        skip_unreadable: Leave out pictures that cannot be read, instead of stopping.
    """

    model: str | Path
    data: Any
    output: str | Path | None = None
    _: KW_ONLY
    attributes: Sequence[str] = ()
    subject: str | None = None
    examples: bool = True
    skip_unreadable: bool = False


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Results:
    """Score a model's own predictions by group. Nothing is fitted, and rows that it has learnt from are left out.

    Args:
        options: The parameters.

    Returns:
        Results as `probe` gives them, with one result named "model". Its head acts on the model's logits.

    Raises:
        EmbedkitError: If the model does not suit the data, no row is left to score, or `output` holds other work.
    """
    data = as_data(options.data, DataOptions(attributes=options.attributes, subject=options.subject))
    if options.output is not None:
        require_own_page(Path(options.output))
    whole = read_manifest(data)
    spec = BackboneSpec(str(options.model), **options.only(HeadOptions))
    places, digests, notes = _new_rows(whole, spec)
    manifest = whole.take(places)
    backbone = load_classifier(spec, manifest, options.skip_unreadable)
    unscored_rows = whole.take(np.setdiff1d(np.arange(len(whole)), places))
    backbone, spec = settled_classifier(backbone, spec, unscored_rows, options)

    from embedkit.models.backbone import class_order

    if (classes := class_order(backbone, spec, whole.rows.classes, insist=True)) is None:
        raise EmbedkitError(
            f"{options.model} has no head for the classes of {whole.source}. Give a classifier."
        )
    unscored = _with_criteria(_as_test(manifest, classes, digests), options, data, places)
    logits, unreadable = logits_of(backbone, manifest, options, options.skip_unreadable)
    lost = np.isin(np.arange(len(manifest)), list(unreadable))
    if lost.all():
        raise EmbedkitError(f"No input of {whole.source} could be read. Check the paths, or give --root.")
    groups = groups_of(unscored.rows.take(lost))
    counts = {
        name: count for name, count in zip(groups.names, groups.counts().tolist(), strict=True) if count
    }
    features = replace(unscored, values=logits[~lost], rows=unscored.rows.take(~lost), unreadable=counts)
    provenance = {
        "backbone": spec.name,
        "spec": {"checkpoint": spec.checkpoint and str(spec.checkpoint)},
        "data": {"source": whole.source},
    }
    results = _results(features, provenance, notes)
    if options.output is not None:
        write_text(
            Path(options.output), _page(results, features, manifest.take(np.flatnonzero(~lost)), options)
        )
    return results


def _new_rows(manifest: Manifest, spec: BackboneSpec) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The positions of the rows to score, their digests, and notes on the others."""
    rows, notes = manifest.rows, []
    places = np.flatnonzero(rows.labels.known & (rows.splits != SPLITS.index("train")))
    if len(test := np.intersect1d(places, rows.in_split("test"))):
        places = test
    if not len(places):
        raise EmbedkitError(
            f"{manifest.source} has no labelled row outside train. Add rows that the model has not seen."
        )
    if len(places) < rows.labels.known.sum():
        notes.append(
            f"Only the {len(places):,} rows {'marked as test' if len(test) else 'outside train'} are scored."
        )
    digests = manifest.take(places).digests()[0]
    seen = seen_by(
        model_folder(Path(spec.name).expanduser()), spec.checkpoint, manifest.take(places), digests
    )
    if seen is None:
        return (
            places,
            digests,
            [*notes, "The model does not record its training rows. If any is here, the scores are too high."],
        )
    if (old := seen.trained(digests)).all():
        raise EmbedkitError(
            f"{spec.name} has learnt from every row of {manifest.source}. Give data that it has not seen."
        )
    if old.any():
        notes.append(f"{old.sum():,} rows are left out, because the model has learnt from them.")
    return places[~old], digests[~old], notes


def _as_test(manifest: Manifest, classes: tuple[str, ...], digests: np.ndarray) -> Rows:
    """The rows as test rows, with the model's classes. Copies and the rows of one subject form clusters."""
    rows, subjects = manifest.rows, manifest.subjects
    alone = -1 - np.arange(len(rows))
    clusters = merged(
        len(rows), [digests, None if subjects is None else np.where(subjects.known, subjects.codes, alone)]
    )
    labels, splits = (
        Categorical.of(rows.labels.values(), classes),
        np.full(len(rows), SPLITS.index("test"), np.int8),
    )
    return replace(rows, labels=labels, splits=splits, clusters=clusters)


def _with_criteria(rows: Rows, options: EvaluateOptions, data: Data, places: np.ndarray) -> Features:
    """Check the criteria against the data, before the long work."""

    def columns() -> dict[str, list[str]]:
        return {name: [cells[place] for place in places] for name, cells in unused_columns(data).items()}

    return with_goal(Features(np.empty((len(rows), 0)), rows), Goal(**options.only(Criteria)), columns)


def _results(features: Features, provenance: dict[str, Any], notes: Sequence[str]) -> Results:
    rows, size = features.rows, len(features.rows.classes)
    head, test = Head(np.eye(size), np.zeros(size)), np.arange(len(rows))
    partition = Partition(test[:0], test[:0], test[:0], test)
    result = Result(
        NAME, 0, {}, {"class": 0, "attribute": 0}, scores_on_test(head, features, partition), head
    )
    grouped_by = Objective.for_reporting(rows.take(scored_rows(rows, test))).grouped_by
    results = Results(
        (result,), rows.classes, grouped_by, {"provenance": provenance}, {}, tuple(notes), goal=features.goal
    )
    return with_caveats(with_details(results, features, rows.attributes), features, partition)


def _page(results: Results, features: Features, manifest: Manifest, options: EvaluateOptions) -> str:
    def examples(rows: Sequence[int]) -> dict[int, Example]:
        shown = manifest.take(np.array(rows, int)).fetched()
        return dict(zip(rows, map(shown.require_inputs().preview, shown.rows.ids, shown.inputs), strict=True))

    galleries = GalleryBuilder(results, features, examples).mistakes() if options.examples else ()
    return report_page([Section(Path(options.model).name, results, [own for own in galleries if own.items])])
