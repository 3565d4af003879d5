"""Filling a cache from the one before it, from saved shards, and for the rest from the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.core.head import Head, blocks
from embedkit.core.partition import ROLES
from embedkit.core.rows import Categorical
from embedkit.errors import EmbedkitError
from embedkit.progress import log
from embedkit.runs.unreadable import unreadable_error, unreadable_record
from embedkit.store.cache import Blocks, Cache, Description, previous_cache, work_folder, write_cache
from embedkit.store.digests import (
    DIGEST,
    arrays_digest,
    find,
    fingerprint,
    paths_digest,
)
from embedkit.store.files import remove, sole_writer
from embedkit.store.manifest import Manifest
from embedkit.store.shards import read_shards, sharded_digests

if TYPE_CHECKING:
    from embedkit.nets.extractor import Extractor, Weights

MEND = "Replace them, delete their rows, or add --skip-unreadable. Finished work is kept."


@dataclass(frozen=True, eq=False)
class Request:
    """What a cache is to hold."""

    manifest: Manifest
    digests: np.ndarray
    asked: Mapping[str, Any]  # plain values that say which model, and how it is to run
    data: Mapping[str, Any]  # as `describe` gives it
    roles: np.ndarray | None = None
    unreadable: dict[int, str] = field(default_factory=dict)
    skip_unreadable: bool = False


def fill_cache(output: Path, wish: Request, load: Callable[[], "Extractor"]) -> Cache:
    """`load` is called only if the cache at `output` may lack something."""
    manifest, digests, roles = wish.manifest, wish.digests, wish.roles
    # SELF picks from the pool. Without a run's fixed partition, any val row may fall into it.
    pool = manifest.rows.in_split("val") if roles is None else np.flatnonzero(roles == ROLES.index("pool"))
    inputs = arrays_digest({"all": np.unique(digests), "pool": np.unique(digests[pool])})
    request = fingerprint(wish.asked, inputs, manifest.rows.classes, wish.skip_unreadable)
    with sole_writer(output):
        work = _Work(manifest, digests, pool, output, previous_cache(output), wish.unreadable)
        model = work.as_before(request) or work.compute(load(), wish.skip_unreadable)
        provenance = {**model.provenance, **wish.asked, "request": request, "data": wish.data}
        cache = work.write(replace(model, provenance=provenance | {"split_seed": manifest.split_seed}), roles)
        remove(work_folder(output))
    return cache


@dataclass(frozen=True, eq=False)
class _Model:
    """What a cache records of its model."""

    classes: tuple[str, ...] | None
    head: Head | None
    provenance: Mapping[str, Any]


class _Work:
    """A manifest's outputs, as far as the cache before and the shards hold them."""

    def __init__(
        self,
        manifest: Manifest,
        digests: np.ndarray,
        pool: np.ndarray,
        output: Path,
        old: Cache | None,
        unreadable: dict[int, str],
    ) -> None:
        self.manifest, self.digests, self.pool, self.output, self.unreadable = (
            manifest,
            digests,
            pool,
            output,
            unreadable,
        )
        self.old = old if old and old.about.digests is not None else None
        self.before = self.old.about.provenance if self.old else {}
        self.intact = np.flatnonzero(self.old.values.intact()) if self.old else np.empty(0, int)
        self.undamaged = self.old is not None and len(self.intact) == len(self.old.about.rows)

    def as_before(self, request: str) -> _Model | None:
        """The old cache's model, if it holds all that is asked for. This spares loading torch."""
        if not self.old or not self.undamaged or self.before["request"] != request:
            return None
        if paths_digest(self.before["sources"]) != self.before["sources_digest"]:
            return None
        self._mark_unreadable(
            {bytes.fromhex(key): why for key, why in self.before["unreadable_digests"].items()}
        )
        about = self.old.about
        return _Model(about.rows.classes if about.head else None, about.head, self.before)

    def compute(self, extractor: "Extractor", skip_unreadable: bool) -> _Model:
        if not extractor.classes:
            self.manifest.require_classes()
        provenance = extractor.provenance
        provenance["sources_digest"] = paths_digest(provenance["sources"])
        if self.before.get("fingerprint") == provenance["fingerprint"]:
            provenance["tuning"] = self.before["tuning"]
        self._fill(
            extractor, "Features", extractor.final, provenance["fingerprint"], np.arange(len(self.digests))
        )
        if self.unreadable and (not skip_unreadable or len(self.unreadable) == len(self.manifest)):
            raise unreadable_error(self.manifest, self.unreadable, MEND)
        for name, weights in extractor.early():
            self._fill(
                extractor,
                f"Early checkpoint {name}",
                weights,
                provenance["early_fingerprints"][name],
                self.pool,
            )
        return _Model(extractor.classes, extractor.head, provenance)

    def _fill(
        self, extractor: "Extractor", title: str, weights: "Weights", key: str, rows: np.ndarray
    ) -> None:
        from embedkit.nets.passes import NOT_FINITE, Job

        rows = rows[~np.isin(rows, list(self.unreadable))]
        rows = rows[np.sort(np.unique(self.digests[rows], return_index=True)[1])]
        rows = rows[find(self.digests[rows], self._old_outputs(key)[0]) < 0]
        if not len(rows):
            return
        folder, digests = work_folder(self.output) / key, self.digests[rows]
        wanted = find(digests, sharded_digests(folder)) < 0
        head = weights.backbone.head() if weights.early else None
        failed = extractor.fill(
            title, weights, Job([self.manifest.inputs[row] for row in rows], digests, wanted, folder, head)
        )
        self._mark_unreadable(failed)
        if broken := [row for row, why in self.unreadable.items() if why == NOT_FINITE]:
            raise EmbedkitError(
                f"{self.manifest.where(min(broken))}: {NOT_FINITE}. Try --precision float32; if that fails too, "
                "the weights are broken, as after a training that diverged."
            )

    def _mark_unreadable(self, reasons: Mapping[bytes, str]) -> None:
        places = find(self.digests, np.array(list(reasons), DIGEST))
        whys = list(reasons.values())
        self.unreadable |= {int(row): whys[places[row]] for row in np.flatnonzero(places >= 0)}

    def _old_outputs(self, key: str) -> tuple[np.ndarray, np.ndarray, Any]:
        """The digests that the old cache covers under a fingerprint, their rows there, and its array."""
        if self.old and (known := self.old.about.digests) is not None:
            if self.before["fingerprint"] == key:
                return known[self.intact], self.intact, self.old.values
            for name, logits in (self.old.about.early_logits or {}).items():
                if self.before["early_fingerprints"][name] == key:
                    rows = np.flatnonzero(~np.isnan(logits[:, 0]))
                    return known[rows], rows, logits
        return np.empty(0, DIGEST), np.empty(0, int), None

    def _outputs(self, key: str, digests: np.ndarray) -> Blocks:
        """Outputs for `digests` under a fingerprint, as blocks of positions and values."""
        known, rows, values = self._old_outputs(key)
        places = find(digests, known)
        if (places >= 0).any():
            for block in blocks(np.flatnonzero(places >= 0), values.shape[1]):
                yield block, values[rows[places[block]]]
        order = np.argsort(digests, kind="stable")
        ordered = digests[order]
        for keys, shard in read_shards(work_folder(self.output) / key):
            first, last = np.searchsorted(ordered, keys), np.searchsorted(ordered, keys, "right")
            source = np.repeat(np.arange(len(keys)), last - first)  # several rows may hold one input
            yield (
                order[first[source] + np.arange(len(source)) - np.searchsorted(source, source)],
                shard[source],
            )

    def write(self, model: _Model, roles: np.ndarray | None) -> Cache:
        kept = np.setdiff1d(np.arange(len(self.digests)), list(self.unreadable)).astype(int)
        rows, digests = self.manifest.rows.take(kept), self.digests[kept]
        if model.classes:
            rows = replace(rows, labels=Categorical.of(rows.labels.values(), model.classes))
        pool = np.flatnonzero(np.isin(kept, self.pool))
        early = {}
        for name, key in model.provenance["early_fingerprints"].items():
            early[name] = np.full((len(kept), len(rows.classes)), np.nan, np.float32)
            for places, logits in self._outputs(key, digests[pool]):
                early[name][pool[places]] = logits
        provenance = {
            **model.provenance,
            "unreadable": unreadable_record(self.manifest, self.unreadable),
            "unreadable_digests": {
                self.digests[row].hex(): why for row, why in sorted(self.unreadable.items())
            },
        }
        if self.unreadable:
            by_group = "; ".join(
                f"{name}: {count}" for name, count in provenance["unreadable"]["groups"].items()
            )
            log.warning(
                "Left out %d unreadable pictures (%s). `inspect --json` lists them.",
                len(self.unreadable),
                by_group,
            )
        key = provenance["fingerprint"]
        width = next(values.shape[1] for _, values in self._outputs(key, digests))
        about = Description(
            rows, width, provenance, digests, model.head, early, None if roles is None else roles[kept]
        )
        if self.old and self.undamaged and arrays_digest(about.arrays()) == self.old.checksum:
            log.info("%s is up to date.", self.output)
            return self.old
        return write_cache(self.output, about, self._outputs(key, digests))
