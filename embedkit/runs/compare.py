"""`probe` on several caches of the same data, to choose a backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.core.decide import Jury
from embedkit.core.gain import best_gain
from embedkit.core.streams import stream
from embedkit.core.task import Method
from embedkit.errors import EmbedkitError
from embedkit.runs.probe import Hearing, Probing
from embedkit.store.results import Comparison, Results, write_results


def compare(
    caches: Sequence[str | Path],
    methods: Sequence[str | Method] = (),
    *,
    recommend: bool = True,
    output: str | Path | None = None,
    **options: Any,
) -> Comparison:
    """Probe each cache with the `options` of `probe`, and set the best of the others against the first on val.

    Each cache's results go into a folder of its name under `output`.
    """
    names = [Path(cache).stem for cache in caches]
    if len(names) < 2 or len(set(names)) < len(names):
        raise EmbedkitError(
            f"Name two or more caches whose file names differ, not {', '.join(map(str, caches))}."
        )
    probings = {name: Probing(cache, methods, **options) for name, cache in zip(names, caches, strict=True)}
    if recommend:
        _require_one_jury(list(probings.values()))
    results, hearings = {}, {}
    for name, probing in probings.items():
        with probing:
            results[name] = probing.results()
            if recommend:
                hearings[name] = probing.hear(results[name])
        if recommend and len(results[name].methods) > 1:
            results[name] = probing.with_recommendation(results[name], hearings[name])
        if output is not None:
            write_results(Path(output, name), results[name])
    return _comparison(results, hearings)


def _require_one_jury(probings: Sequence[Probing]) -> None:
    def members(jury: Jury) -> tuple[list[str], list[str]]:
        names = np.array([*jury.groups.names, ""], object)[jury.groups.members]
        return jury.features.rows.ids[jury.rows].tolist(), names.tolist()

    first = members(probings[0].jury())
    for other in probings[1:]:
        if members(other.jury()) != first:
            raise EmbedkitError(
                f"{probings[0].cache.path} and {other.cache.path} differ in their labelled val rows or groups, so "
                "they cannot be compared. Extract both from one manifest, or add --no-recommend."
            )


def _comparison(results: Mapping[str, Results], hearings: Mapping[str, Hearing]) -> Comparison:
    scores = {
        name: {
            method: hearing.jury.score(predictions).worst_group_accuracy
            for method, predictions in hearing.heard.items()
            if method in results[name].methods
        }
        for name, hearing in hearings.items()
    }
    if not scores or not all(scores.values()):
        return Comparison(results, {})
    chosen = {
        name: run.method if (run := results[name].recommended) else max(scored, key=scored.__getitem__)
        for name, scored in scores.items()
    }
    first, *others = results
    # Every method of the other caches takes part, so that the interval allows for the whole choice.
    entries = [(first, chosen[first]), *((name, method) for name in others for method in scores[name])]
    correct = np.array([hearings[name].heard[method].correct for name, method in entries])
    leading = np.array([chosen[name] == method for name, method in entries])
    winner, gain = best_gain(correct, hearings[first].jury.groups, stream(0, "caches"), leading)
    challenger, method = entries[winner]
    leaders = {name: (best, scores[name][best]) for name, best in (chosen | {challenger: method}).items()}
    found = Comparison(results, leaders, first, challenger, gain)
    return replace(found, best=challenger) if gain.difference > 0 else found
