"""Filling a cache from the one before it, from saved shards, and for the rest from the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.core.copies import Blocks
from embedkit.core.head import Head, blocks
from embedkit.core.partition import Partition
from embedkit.core.rows import Categorical
from embedkit.core.splits import HELD_OUT_SHARES, SHARES
from embedkit.errors import EmbedkitError, some
from embedkit.progress import log
from embedkit.runs.unreadable import unreadable_error, unreadable_record
from embedkit.store.cache import Cache, Description, previous_cache, work_folder, write_cache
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
from embedkit.store.splitting import (
    KnownRows,
    announce_split,
    placed,
    previous_split,
    require_no_overlap,
    rows_digest,
    split_record,
)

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
    seen: KnownRows | None = None  # the rows that the model has learnt from
    unreadable: dict[int, str] = field(default_factory=dict)
    skip_unreadable: bool = False


def fill_cache(output: Path, request: Request, load: Callable[[], "Extractor"]) -> Cache:
    """`load` is called only if the cache at `output` may lack something."""
    manifest, load = request.manifest, cache(load)
    require_no_overlap(manifest, request.digests, request.seen)
    inputs = arrays_digest({"all": np.unique(request.digests)})
    vouched = manifest.held_out or manifest.split_seed is None
    key = fingerprint(request.asked, inputs, manifest.rows.classes, request.skip_unreadable, vouched)
    with sole_writer(output):
        work = _Work(request, output, previous_cache(output))
        model = work.as_before(key) or work.compute_features(load())
        model = replace(model, provenance={**model.provenance, **request.asked, "request": key})
        about = work.describe(model)
        written = work.write(replace(about, early_logits=work.early_logits(about, load)))
        remove(work_folder(output))
    announce_split(manifest, written.about.rows)
    return written


@dataclass(frozen=True, eq=False)
class _Model:
    """What a cache records of its model."""

    classes: tuple[str, ...] | None
    head: Head | None
    provenance: Mapping[str, Any]


class _Work:
    """A manifest's outputs, as far as the cache before and the shards hold them."""

    def __init__(self, request: Request, output: Path, old: Cache | None) -> None:
        self.request, self.output = request, output
        self.manifest, self.digests, self.unreadable = request.manifest, request.digests, request.unreadable
        self.replaced = old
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

    def compute_features(self, extractor: "Extractor") -> _Model:
        if not extractor.classes:
            self.manifest.require_classes()
        provenance, key = extractor.provenance, extractor.provenance["fingerprint"]
        provenance["sources_digest"] = paths_digest(provenance["sources"])
        if (find(self.digests, self._old_outputs(key)[0]) >= 0).any():
            provenance["tuning"] = self.before["tuning"]
        self._fill(extractor, "Features", extractor.final, key, np.arange(len(self.digests)))
        if self.unreadable and (
            not self.request.skip_unreadable or len(self.unreadable) == len(self.manifest)
        ):
            raise unreadable_error(self.manifest, self.unreadable, MEND)
        return _Model(extractor.classes, extractor.head, provenance)

    @property
    def kept(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.digests)), list(self.unreadable)).astype(int)

    def describe(self, model: _Model) -> Description:
        """The readable rows, with their clusters, splits and roles."""
        kept, key = self.kept, model.provenance["fingerprint"]
        manifest, digests = self.manifest.take(kept) if self.unreadable else self.manifest, self.digests[kept]
        untrained = manifest.held_out and model.head is not None and not self.request.asked["run"]
        shares = HELD_OUT_SHARES if untrained else SHARES
        provenance = {
            **model.provenance,
            **split_record(manifest, self.request.data, shares),
            "data": self.request.data,
            "rows_digest": rows_digest(manifest, digests),
            "unreadable": unreadable_record(self.manifest, self.digests, self.unreadable, shares),
            "unreadable_digests": {
                self.digests[row].hex(): why for row, why in sorted(self.unreadable.items())
            },
        }
        width = next(values.shape[1] for _, values in self._outputs(key, digests))
        same = ("request", "fingerprint", "sources_digest", "rows_digest", "split")
        if self.old and all(self.before.get(name) == provenance[name] for name in same):
            rows, roles = self.old.about.rows, self.old.about.roles
        else:
            seen = self.request.seen
            known = seen or previous_split(self.replaced, provenance)
            rows = placed(manifest, digests, lambda: self._outputs(key, digests), known, shares)
            roles = seen.roles_of(rows, digests) if seen else None
            if model.classes:
                rows = replace(rows, labels=Categorical.of(rows.labels.values(), model.classes))
        return Description(rows, width, provenance, digests, model.head, None, roles)

    def early_logits(self, about: Description, load: Callable[[], "Extractor"]) -> dict[str, np.ndarray]:
        """For the pool, from which SELF picks. Without a run's fixed partition, any val row may fall into it."""
        pool = about.rows.in_split("val") if about.roles is None else Partition.from_roles(about.roles).pool
        keys, rows = about.provenance["early_fingerprints"], self.kept[pool]
        if any(len(self._lacking(key, rows)) for key in keys.values()):
            for name, weights in load().early():
                self._fill(load(), f"Early checkpoint {name}", weights, keys[name], rows)
        early = {
            name: np.full((len(about.rows), len(about.rows.classes)), np.nan, np.float32) for name in keys
        }
        for name, key in keys.items():
            for places, logits in self._outputs(key, self.digests[rows]):
                early[name][pool[places]] = logits
        return early

    def _lacking(self, key: str, rows: np.ndarray) -> np.ndarray:
        """One of `rows` for each readable input that the old cache does not cover."""
        rows = rows[~np.isin(rows, list(self.unreadable))]
        rows = rows[np.sort(np.unique(self.digests[rows], return_index=True)[1])]
        return rows[find(self.digests[rows], self._old_outputs(key)[0]) < 0]

    def _fill(
        self, extractor: "Extractor", title: str, weights: "Weights", key: str, rows: np.ndarray
    ) -> None:
        from embedkit.nets.passes import NOT_FINITE, Job

        if not len(rows := self._lacking(key, rows)):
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

    def write(self, about: Description) -> Cache:
        if self.unreadable:
            groups = about.provenance["unreadable"]["groups"]
            by_group = some((f"{name}: {count}" for name, count in groups.items()), 20)
            log.warning(
                "Left out %d unreadable pictures (%s). `inspect --json` lists them.",
                len(self.unreadable),
                by_group,
            )
        if self.old and self.undamaged and arrays_digest(about.arrays()) == self.old.checksum:
            log.info("%s is up to date.", self.output)
            return self.old

        def features() -> Blocks:
            yield from self._outputs(about.provenance["fingerprint"], self.digests[self.kept])
            if self.replaced:
                self.replaced.values.close()

        return write_cache(self.output, about, features())
