"""`export`: the whole model with a new head, in its own library's format and optionally as ONNX."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from embedkit.api.predict import read_inputs
from embedkit.catalog.methods import METHODS
from embedkit.config import NO_HEAD, BackboneSpec
from embedkit.core.features import partition_of
from embedkit.core.rows import SPLITS
from embedkit.core.sampling import evenly
from embedkit.data.manifest import Data, Manifest, unreadable_error
from embedkit.data.reading import read_manifest
from embedkit.digests import find
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.progress import log
from embedkit.report.card import Exported, model_card
from embedkit.report.usage import OWN_CODE
from embedkit.report.wording import headline
from embedkit.selection.evaluation import Result
from embedkit.store.cache import Cache
from embedkit.store.exported import (
    ONNX_NAME,
    exporting_to,
    require_replaceable,
    write_record,
    write_seen_rows,
)
from embedkit.store.results import Results
from embedkit.store.results_file import read_results
from embedkit.store.sources import cache_of, data_of, require_same_labels, training_digests

if TYPE_CHECKING:
    from embedkit.models.backbone import Backbone


Format = Literal["native", "onnx"]

CHECKED_ROWS = 64
# How far the logits may lie from the cache's, as a share of their spread. The second is for a cache made
# in 16 bits, on a GPU or from JPEGs decoded at reduced scale.
EXACT_TOLERANCE, APPROXIMATE_TOLERANCE = 0.002, 0.15


@dataclass(frozen=True, eq=False)
class _Sample:
    """The rows on which an export is checked.

    Attributes:
        manifest: Their raw inputs.
        features: The cache's features for them, as rows × width.
        exact: Whether the cache was made on a CPU without approximations, so the tight tolerance applies.
    """

    manifest: Manifest
    features: np.ndarray
    exact: bool


def export(
    results: str | Path | Results,
    output: str | Path,
    method: str | None = None,
    *,
    format: Format = "native",
    seed: int | None = None,
    backbone: str | Path | None = None,
    checkpoint: str | Path | None = None,
    cache: str | Path | None = None,
    data: Any = None,
    root: str | Path | None = None,
) -> Exported:
    """Write the model with its new head, for its own library or as ONNX.

    The folder appears only after it has been loaded again and has given the cache's predictions on raw inputs.

    Args:
        results: A folder that `probe` wrote, or what it returned.
        output: The folder to write, such as repaired/.
        method: Whose head to take. By default, the recommended method's.
        format: native is the format of the model's own library. onnx adds model.onnx, which takes preprocessed
            inputs and gives a logit per class.
        seed: By default, the method's first.
        backbone: The model, if it has moved.
        checkpoint: Its weights, if they have moved.
        cache: The cache, if it has moved.
        data: Some or all of the examples, if they have moved.
        root: The folder that picture paths are relative to, if it has moved.

    Returns:
        The folder, the result that it holds, and the outcome of the check.

    Raises:
        EmbedkitError: If the model, the cache or the labels have changed since `probe` ran, if no format can
            hold the model, if ONNX's packages are missing or cannot convert it, or if `output` holds other work.
    """
    require_choice("format", format, get_args(Format))
    if format == "onnx":
        from embedkit.models.onnx import require_onnx

        require_onnx()
    results, output = results if isinstance(results, Results) else read_results(results), Path(output)
    result, provenance = _choose(results, method, seed), results.cache["provenance"]
    spec = _spec(provenance, backbone, checkpoint)
    require_replaceable(output)
    source = cache_of(results, cache)
    if (examples := data_of(source, data, root)) is None:
        raise EmbedkitError(
            "Export checks the model on the examples, but they came from a table in memory. Give some with --data."
        )
    _require_same_labels(source, examples)
    sample = _sample(source, examples)

    from embedkit.models.export import call_arguments, plain_logits
    from embedkit.models.loaders import load_backbone
    from embedkit.models.saving import save_repaired

    model = _as_extracted(spec, provenance)
    if output.resolve() in [source.resolve() for source in model.sources]:
        raise EmbedkitError(f"{output} is the model that these results come from. Choose another -o.")
    if (
        (own := model.head())
        and np.array_equal(own.weight, result.head.weight)
        and np.array_equal(own.bias, result.head.bias)
    ):
        log.warning(
            "The head of %s is the model's own, so this export is the model unchanged.", result.method
        )
    with exporting_to(output) as folder:
        saved = save_repaired(model, result.head, results.classes, source.about.head is not None, folder)
        in_copy = replace(sample, exact=sample.exact and not saved.rounded)
        if saved.native and saved.checkpoint:
            _check(plain_logits(load_backbone(saved.checkpoint), sample.manifest.inputs), result, in_copy)
        sample = sample if saved.native else in_copy
        model = load_backbone(BackboneSpec(str(folder)))
        logits = plain_logits(model, sample.manifest.inputs)
        agreed = _check(logits, result, sample)
        if format == "onnx":
            agreed = _check(_add_onnx(model, logits, results, sample, folder), result, sample)
        library = "sentence-transformers" if model.pooling else model.library
        exported = Exported(
            folder=output,
            library=library if saved.native else OWN_CODE,
            format=format,
            kind=model.transform.kind.name,
            pairs=model.transform.kind.is_pair(sample.manifest.inputs[0]),
            arguments=call_arguments(model),
            result=result,
            checked=len(sample.manifest),
            agreed=agreed,
            checkpoint=saved.checkpoint.files[0].name if saved.checkpoint else None,
            one_logit=model.stored_outputs == 1,
        )
        card = model_card(
            exported, results, model.transform.describe(), [path.name for path in folder.iterdir()]
        )
        (folder / "README.md").write_text(card, encoding="utf-8")
        write_seen_rows(folder, _seen_rows(source, results, result, spec, examples))
        write_record(folder, _record(exported, results))
    return exported


def _choose(results: Results, method: str | None, seed: int | None) -> Result:
    """The result to export: the named one or else the recommended one. Test scores are not consulted."""
    recommendation, shipped = results.recommendation, results.shipped
    if method is None:
        if shipped is None:
            raise EmbedkitError(
                f"These results recommend no method. Choose with --method from: {some(results.methods, 30)}."
            )
        if (
            recommendation
            and recommendation.method != recommendation.current
            and recommendation.gain.difference <= 0
            and recommendation.current not in results.methods
        ):
            raise EmbedkitError(  # format version 1 could leave the current head out
                f"The verdict is to keep {recommendation.current}, but its head is not in these results. "
                "Run `probe` again."
            )
        if recommendation and not recommendation.reliable:
            log.warning("%s Exporting %s.", headline(recommendation), recommendation.method)
        method = shipped.method
    runs = {run.seed: run for run in results.of(method)}
    first = next(iter(runs.values()))
    seed = first.seed if seed is None else seed
    if seed not in runs:
        raise EmbedkitError(
            f"{first.method} did not run with the seed {seed}. Choose from: {some(runs, 20)}."
        )
    return runs[seed]


def _spec(
    provenance: Mapping[str, Any], backbone: str | Path | None, checkpoint: str | Path | None
) -> BackboneSpec:
    if not provenance.get("spec"):
        raise EmbedkitError(
            f"These features were not made by a model that embedkit can load again ({provenance['backbone']}). "
            "Put the head into your model yourself: `embedkit.read_results(FOLDER).of(METHOD)[0].head` has its "
            "`weight` and `bias`."
        )
    spec = provenance["spec"] | provenance.get("settled", {})
    if "settled" not in provenance and spec["checkpoint"] and spec["pooling"]:
        spec["head_prefix"] = NO_HEAD  # in such older caches, a pooling dropped the checkpoint's head
    name, checkpoint = str(backbone or spec["name"]), checkpoint or spec["checkpoint"]
    if Path(name).is_absolute() and not Path(name).exists():
        raise EmbedkitError(f"There is no model {name}. Say where it is now with --backbone.")
    if checkpoint and not Path(checkpoint).exists():
        raise EmbedkitError(f"There is no checkpoint {checkpoint}. Say where it is now with --checkpoint.")
    return BackboneSpec(**spec | {"name": name, "checkpoint": checkpoint, "early": ()})


def _as_extracted(spec: BackboneSpec, provenance: Mapping[str, Any]) -> "Backbone":
    """Load the model, and check by its fingerprint that it is the one that made the cache."""
    from embedkit.models.extract import Weights
    from embedkit.models.loaders import load_backbone

    model = load_backbone(spec)
    if Weights(model, spec, provenance["precision"]).fingerprint != provenance["fingerprint"]:
        raise EmbedkitError(
            f"{spec.checkpoint or spec.name} is not the model that made the cache: its weights or settings differ. "
            "Name the original with --backbone or --checkpoint, or extract and probe again."
        )
    return model


def _require_same_labels(cache: Cache, data: Data) -> None:
    try:
        manifest = read_manifest(replace(data, check_counts=False))
    except EmbedkitError:  # the examples for the check need no labels
        return
    require_same_labels(cache, manifest)


def _seen_rows(cache: Cache, results: Results, result: Result, spec: BackboneSpec, data: Data) -> np.ndarray:
    """Digests of the inputs whose labels the exported model may have learnt from."""
    about, trained = cache.about, partition_of(cache.features, result.seed).erm
    assert about.digests is not None
    seen = np.isin(np.arange(len(about.rows)), trained)
    if not (result.method in METHODS and METHODS[result.method].train_only) or "threshold" in result.settings:
        seen |= about.rows.labels.known & (about.rows.splits != SPLITS.index("test"))
        seen[results.cache.get("answered_rows", [])] = True
    digests = [about.digests[seen], training_digests(spec.name, spec.checkpoint)]
    if about.provenance.get("train_left_out"):
        manifest = read_manifest(data)
        digests.append(manifest.take(manifest.rows.in_split("train")).digests()[0])
    return np.concatenate(digests)


def _sample(cache: Cache, data: Data) -> _Sample:
    """Evenly spaced rows of the data. They are matched to the cache by content, so their order may have changed."""
    manifest, cached = read_inputs(data), set(cache.about.rows.ids)
    rows = np.flatnonzero([name in cached for name in manifest.rows.ids])
    rows = rows if len(rows) else np.arange(len(manifest))
    manifest = manifest.take(rows[evenly(len(rows), CHECKED_ROWS)])
    digests, unreadable = manifest.digests()
    if len(unreadable) == len(manifest):
        raise unreadable_error(manifest, unreadable, "Name their folder with --root.")
    assert cache.about.digests is not None
    places = find(digests, cache.about.digests)
    if not (places >= 0).any():
        raise EmbedkitError(
            f"{manifest.source} does not hold the inputs that {cache.path} was made from, so the model cannot be "
            "checked. Give some or all of those inputs with --data."
        )
    inference = cache.about.provenance["tuning"]
    exact = inference["cosine"] is None and inference["device"] == "cpu"
    return _Sample(manifest.take(np.flatnonzero(places >= 0)), cache.values[places[places >= 0]], exact)


def _add_onnx(
    model: "Backbone", native_logits: np.ndarray, results: Results, sample: _Sample, folder: Path
) -> np.ndarray:
    """Write the ONNX file, and return the logits that it gives on the sample."""
    from embedkit.models.onnx import NATIVE_HINT, onnx_logits, write_onnx

    log.info("Converting the model to ONNX.")
    inputs, path = sample.manifest.inputs, folder / ONNX_NAME
    metadata = {"classes": results.classes, "preprocessing": model.transform.describe()}
    write_onnx(model, inputs[0], metadata, path)
    logits = onnx_logits(path, model.transform, inputs)
    # The wide tolerance for an approximate cache could hide a faulty conversion.
    if not (distance := _distance(logits, native_logits)) <= EXACT_TOLERANCE:
        raise EmbedkitError(
            f"The conversion to ONNX changes the logits by {distance:.1%}, so nothing was exported. {NATIVE_HINT}"
        )
    return logits


def _check(logits: np.ndarray, result: Result, sample: _Sample) -> int:
    """Count the predictions that agree with the cache's. Raise if the logits differ by more than rounding."""
    expected = result.head.logits(sample.features)
    distance = _distance(logits, expected)
    if not distance <= (EXACT_TOLERANCE if sample.exact else APPROXIMATE_TOLERANCE):
        hint = "The model cannot be saved faithfully; choose another."
        raise EmbedkitError(
            f"The saved model's logits differ from the cache's by {distance:.1%}, so nothing was exported. "
            + (hint if sample.exact else "Extract with --precision float32, and probe again.")
        )
    return int(np.sum(logits.argmax(axis=1) == expected.argmax(axis=1)))


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """How far logits lie from the expected ones, as a share of the spread of those."""
    found, expected = _centred(found), _centred(expected)
    return float(np.linalg.norm(found - expected)) / max(float(np.linalg.norm(expected)), 1e-6)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=1, keepdims=True)


def _record(exported: Exported, results: Results) -> dict[str, Any]:
    result = exported.result
    return {
        "library": exported.library,
        "format": exported.format,
        "classes": results.classes,
        "pairs": exported.pairs,
        "method": result.method,
        "seed": result.seed,
        "test": asdict(result.test),
        "cache": results.cache["identity"],
    }
