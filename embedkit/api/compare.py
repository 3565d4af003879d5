"""`probe` on several caches of the same data, to choose a backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from embedkit.api.probe import FitOptions, Prober
from embedkit.config import UNLABELLED, takes
from embedkit.core.method import Method
from embedkit.core.objective import Objective
from embedkit.core.predictions import Predictions
from embedkit.core.sampling import stream
from embedkit.errors import EmbedkitError
from embedkit.selection.bootstrap import best_alternative
from embedkit.selection.recommendation import better_than_chance
from embedkit.store.results import Comparison, Results
from embedkit.store.results_file import require_replaceable, write_results


@dataclass(frozen=True)
class CompareOptions(FitOptions):
    """The parameters of `compare`.

    Attributes:
        caches: Caches of the same data. The others are compared with the first.
        methods: Names from `embedkit list methods`. By default, the usual ones that each cache allows.
    """

    caches: Sequence[str | Path]
    methods: Sequence[str | Method] = ()


@takes(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Probe several caches of the same data, to choose a backbone.

    Each cache's results are saved under `output`, in a folder with the cache's name.

    Args:
        options: The parameters.

    Returns:
        Each cache's results, and the best cache on val.

    Raises:
        EmbedkitError: If the caches differ in their labelled val rows.
    """
    caches, recommend, output = options.caches, options.recommend, options.output
    names = [Path(cache).stem for cache in caches]
    if len(names) < 2 or len(set(names)) < len(names):
        raise EmbedkitError(
            f"Name two or more caches whose file names differ, not {', '.join(map(str, caches))}."
        )
    probers = {
        name: Prober(cache, options.methods, options) for name, cache in zip(names, caches, strict=True)
    }
    if len({prober.features.goal.target for prober in probers.values()}) > 1:
        # A shift that only some backbones show is still there, and all caches must be judged on the same rows.
        options = replace(options, target=UNLABELLED)
        probers = {
            name: Prober(prober.source.cache, options.methods, options) for name, prober in probers.items()
        }
    shared = _shared_rows(probers) if recommend else {}
    results, judged = {}, {}
    for name, prober in probers.items():
        if output is not None:
            require_replaceable(Path(output, name))
        with prober:
            results[name] = prober.results(recommend)
            candidates = prober.cross_validate(results[name]) if recommend else {}
        places = prober.validation.judged[shared[name]] if recommend else np.empty(0, int)
        judged[name] = {method: own.predictions.take(places) for method, own in candidates.items()}
        if output is not None:
            write_results(Path(output, name), results[name])
    shipped = {name: part.shipped.method for name, part in results.items() if part.shipped}
    if not all(shipped.get(name) in judged[name] for name in names):
        return Comparison(results, {})
    rows = probers[names[0]].validation.objective.rows.take(shared[names[0]])
    return _comparison(results, shipped, judged, Objective.for_choosing(rows, results[names[0]].goal))


def _shared_rows(probers: Mapping[str, Prober]) -> dict[str, np.ndarray]:
    """For each cache, the positions among its scored val rows of those that all caches score.

    Each backbone finds its own near-copies, so a few rows may differ.
    """
    rows = {name: prober.validation.objective.rows for name, prober in probers.items()}
    ids = reduce(np.intersect1d, (own.ids for own in rows.values()))
    places = {name: np.intersect1d(own.ids, ids, return_indices=True)[1] for name, own in rows.items()}

    def labels_and_attributes(name: str) -> list[list[str]]:
        own = rows[name].take(places[name])
        return [column.values() for column in (own.labels, *own.attributes.values())]

    first = next(iter(probers))
    for name, prober in probers.items():
        if labels_and_attributes(name) != labels_and_attributes(first) or 2 * len(ids) < len(rows[name]):
            raise EmbedkitError(
                f"{probers[first].source.cache.path} and {prober.source.cache.path} differ in their labelled val rows "
                "or groups, so they cannot be compared. Extract both from one manifest, or add --no-recommend."
            )
    return places


def _comparison(
    results: Mapping[str, Results],
    shipped: Mapping[str, str],
    predictions: Mapping[str, Mapping[str, Predictions]],
    objective: Objective,
) -> Comparison:
    """Pick the best cache on val. Each cache is represented by the head that `export` would write for it."""
    first, *others = results
    # Every method of the other caches takes part, so that the interval allows for the whole choice.
    entries = [(first, shipped[first]), *((name, method) for name in others for method in predictions[name])]
    stacked = [predictions[name][method] for name, method in entries]
    eligible = np.array([shipped[name] == method for name, method in entries])
    above_chance = better_than_chance(objective, stacked)
    eligible &= above_chance | (not (eligible & above_chance)[1:].any())
    credit, rng = np.array([objective.credit(own) for own in stacked]), stream(0, "caches")
    winner, change = best_alternative(credit, objective.metric_groups, rng, None, eligible, objective.metric)
    leaders = {name: (method, objective.value(predictions[name][method])) for name, method in shipped.items()}
    challenger = entries[winner][0]
    best = challenger if change.difference > 0 and above_chance[winner] else first
    return Comparison(results, leaders, best, challenger, change)
