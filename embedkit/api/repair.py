"""`repair`: the whole job, from data and a model to a report and a repaired model."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.api.discover import GROUP_COLUMNS, NamingOptions, discover
from embedkit.api.export import export
from embedkit.api.extract import ExtractOptions, extract_rows
from embedkit.api.naming import read_words
from embedkit.api.probe import probe
from embedkit.api.report import write_report
from embedkit.config import Compute, DataOptions, FeatureOptions, Goal, takes
from embedkit.core.groups import groups_of
from embedkit.core.rows import MISSING, SPLITS
from embedkit.core.sampling import capped, stream
from embedkit.data.manifest import Manifest
from embedkit.data.reading import as_data
from embedkit.data.splitting import for_trained_model
from embedkit.discovery.sample import MOST_ROWS
from embedkit.errors import EmbedkitError
from embedkit.progress import log
from embedkit.report.card import Exported
from embedkit.report.pages import require_own_page
from embedkit.selection.shift import random_order
from embedkit.store import exported, results_file
from embedkit.store.answers import read_answers, require_no_labels
from embedkit.store.findings import Findings
from embedkit.store.results import Results
from embedkit.store.run import is_run

CACHE_NAME, GROUPS_NAME, REPORT_NAME = "features.h5", "groups.csv", "report.html"
UNLABELLED_ROWS = (
    500  # enough to notice that they differ from the labelled ones, and for `annotate` to draw from
)


@dataclass(frozen=True)
class RepairOptions(Goal, NamingOptions, Compute, FeatureOptions, DataOptions):
    """The parameters of `repair`.

    Attributes:
        data: A manifest, a folder of class folders, BENCHMARK:DIR, a pandas or Arrow table, or a `Data`.
        backbone: timm:NAME, torchvision:NAME, hf:REPOSITORY, a model folder or a run.
        output: The folder for the cache, the groups, the results, the report and the model.
        labels: Answers to `annotate`: files or tables.
        skip_unreadable: Leave out pictures that cannot be read, instead of stopping.
    """

    data: Any
    backbone: str | Path
    output: str | Path = "repaired"
    _: KW_ONLY
    labels: Any = ()
    skip_unreadable: bool = False


@dataclass(frozen=True, eq=False)
class Repair:
    """What `repair` found and wrote.

    Attributes:
        findings: Where the model fails.
        results: The methods' scores, and the recommendation.
        report: The page.
        model: The export, which has the recommended head.
    """

    findings: Findings
    results: Results
    report: Path
    model: Exported

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `repair --json` prints: that of `probe`, with the slices and the files."""
        files = {"report": str(self.report), "model": str(self.model.folder)}
        return {**self.results.to_dict(), "slices": self.findings.to_dict()["slices"], **files}


@takes(RepairOptions)
def repair(options: RepairOptions) -> Repair:
    """Find where a model fails, compare repairs, and write a report and the repaired model.

    It runs `extract`, `discover`, `probe`, `report` and `export`. A repeated call computes no feature again.

    Args:
        options: The parameters.

    Returns:
        The findings, the results and the files.

    Raises:
        EmbedkitError: If the data or the model cannot be used, or `output` holds other work. Finished steps are kept.
    """
    folder, data = Path(options.output), as_data(options.data, options)
    if not isinstance(options.backbone, str | Path):
        raise EmbedkitError(
            "A module cannot be exported. Call `extract`, `discover` and `probe` on it instead."
        )
    _require_own_folder(folder, options)
    words = read_words(options.words, data.encoding)
    settings: dict[str, Any] = (
        options.only(Compute) | options.only(FeatureOptions) | {"skip_unreadable": options.skip_unreadable}
    )
    answered = not isinstance(options.labels, list | tuple) or bool(options.labels)
    trained = options.head and not options.pooling and bool(options.checkpoint or is_run(options.backbone))
    extraction = ExtractOptions(data, options.backbone, folder / CACHE_NAME, **settings)
    log.info("1/4 Caching the model's features.")
    needed = partial(_needed_rows, unlabelled=answered, all_train=not trained, own=bool(options.checkpoint))
    cache = extract_rows(extraction, needed)
    log.info("2/4 Looking for where the model fails.")
    shared = {"labels": options.labels, "encoding": data.encoding, "device": options.device}
    findings = discover(
        cache, folder / GROUPS_NAME, describe_with=options.describe_with, words=words, data=data, **shared
    )
    log.info("3/4 Comparing new last layers.")
    # `probe` infers groups from the features alone, so it would miss those that an unused column defines.
    if any(own.definition in own.columns for own in findings.slices):
        answers = list(options.labels) if isinstance(options.labels, list | tuple) else [options.labels]
        known = read_answers(cache, answers, data.encoding).rows
        if not (known.attributes or known.inferred):
            shared["labels"] = [*answers, folder / GROUPS_NAME]
    found = probe(cache, output=folder / results_file.REPAIR_RESULTS, **shared, **options.only(Goal))
    report = write_report(found, folder / REPORT_NAME, data=data)
    log.info("4/4 Exporting the model.")
    return Repair(findings, found, report, export(found, folder / exported.REPAIRED_MODEL, data=data))


def _require_own_folder(folder: Path, options: RepairOptions) -> None:
    """Check every destination before the long work."""
    if folder.is_file() or (folder / "config.json").exists():
        raise EmbedkitError(f"{folder} is a file or a model, not a folder for `repair`. Choose another -o.")
    model = folder / exported.REPAIRED_MODEL
    sources = [exported.model_folder(Path(options.backbone).expanduser()), *options.files]
    if any(source.resolve().is_relative_to(model.resolve()) for source in sources):
        raise EmbedkitError(f"{model} is the model to be repaired. Choose another -o.")
    exported.require_replaceable(model)
    results_file.require_replaceable(folder / results_file.REPAIR_RESULTS)
    require_no_labels(folder / GROUPS_NAME, GROUP_COLUMNS)
    require_own_page(folder / REPORT_NAME)


def _needed_rows(
    manifest: Manifest, digests: np.ndarray, unlabelled: bool, all_train: bool, own: bool
) -> np.ndarray:
    """The rows that the methods and the verdict read.

    A model with its own head needs no more of train than `auto` takes. Train rows that share their content or
    their subject with another split are kept, so that those rows are still known not to be new.
    """
    rows, val_from = manifest.rows, (for_trained_model(manifest) if own else manifest).val_from
    for name in SPLITS[1:] if manifest.split_seed is None else ():
        if not rows.labels.known[rows.in_split(name)].any() and not (name == "val" and val_from):
            raise EmbedkitError(
                f"{manifest.source} has no labelled {name} row. A repair is chosen on val and scored on test, so "
                "mark some rows that the model has not seen as each."
                + " Or halve test with --val-from test."
                * bool(name == "val" and manifest.val_from)
            )
    needed, train = rows.labels.known | unlabelled, rows.splits == SPLITS.index("train")
    pool = np.flatnonzero(~needed & (rows.splits == SPLITS.index("val")))
    needed[pool[random_order(rows.ids[pool])[:UNLABELLED_ROWS]]] = True
    if not all_train and val_from != "train":
        places = np.flatnonzero(train & rows.labels.known)
        cells = groups_of(rows.take(places)).cells()
        strata = np.where(cells == MISSING, rows.labels.codes[places], len(rows.classes) + cells)
        needed &= ~train
        needed[places[capped(strata, stream(0, "train rows"), MOST_ROWS)]] = True
    for keys, known in [
        (digests, True),
        *([(manifest.subjects.codes, manifest.subjects.known)] if manifest.subjects else []),
    ]:
        shared = np.flatnonzero(train & known & np.isin(keys, keys[~train]))
        needed[shared[np.unique(keys[shared], return_index=True)[1]]] = True
    return np.flatnonzero(needed)
