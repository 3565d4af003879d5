"""Building a cache from the one before it and from the shards of finished rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from embedkit.core.copies import Blocks
from embedkit.core.groups import groups_of
from embedkit.core.head import Head, blocks
from embedkit.core.rows import Categorical, Rows
from embedkit.core.splits import (
    HELD_OUT_SHARES,
    SHARES,
)
from embedkit.data.manifest import Manifest
from embedkit.data.splitting import (
    KnownRows,
    placed,
    rows_digest,
    split_record,
)
from embedkit.digests import DIGEST, arrays_digest, find, fingerprint, paths_digest
from embedkit.errors import EmbedkitError, some
from embedkit.files import atomic_write
from embedkit.progress import log
from embedkit.store.cache import Cache, Description, previous_cache, work_folder, write_cache

NOT_FINITE = "the model's output is not finite"


def write_shard(folder: Path, digests: np.ndarray, values: np.ndarray) -> None:
    with (
        atomic_write(folder / f"{arrays_digest({'digests': digests})}.npz") as temporary,
        temporary.open("wb") as file,
    ):
        np.savez(file, digests=digests, values=values)


def read_shards(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The digests and values of each shard. A damaged one is deleted, so that its rows are made again."""
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as shard:
                contents = shard["digests"], shard["values"]
        except (BadZipFile, ValueError, KeyError, EOFError, NotImplementedError):
            path.unlink()
        else:
            yield contents


def sharded_digests(folder: Path) -> np.ndarray:
    return np.concatenate([np.empty(0, DIGEST), *(digests for digests, _ in read_shards(folder))])


@dataclass(frozen=True, eq=False)
class Job:
    """Distinct inputs whose outputs belong in `folder`."""

    inputs: Sequence[Any]
    digests: np.ndarray
    wanted: np.ndarray  # those not there yet
    folder: Path
    head: Head | None = None  # if given, logits are kept instead of features

    def part(self, start: int, stop: int) -> "Job":
        return Job(
            self.inputs[start:stop], self.digests[start:stop], self.wanted[start:stop], self.folder, self.head
        )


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

    @cached_property
    def key(self) -> str:
        """Equal for requests that need the same features and pass the same checks."""
        manifest, inputs = self.manifest, arrays_digest({"all": np.unique(self.digests)})
        vouched = manifest.held_out or manifest.split_seed is None
        return fingerprint(self.asked, inputs, manifest.rows.classes, self.skip_unreadable, vouched)


@dataclass(frozen=True, eq=False)
class ModelRecord:
    """What a cache records of its model."""

    classes: tuple[str, ...] | None
    head: Head | None
    provenance: Mapping[str, Any]


class CacheBuilder:
    """A manifest's outputs, as far as the cache before and the shards hold them."""

    def __init__(self, request: Request, output: Path) -> None:
        self.request, self.output = request, output
        self.manifest, self.digests, self.unreadable = request.manifest, request.digests, request.unreadable
        self.replaced = old = previous_cache(output)
        self.old = old if old and old.about.digests is not None else None
        self.before = self.old.about.provenance if self.old else {}
        self.intact = np.flatnonzero(self.old.values.intact()) if self.old else np.empty(0, int)
        self.undamaged = self.old is not None and len(self.intact) == len(self.old.about.rows)

    def reusable_model(self) -> ModelRecord | None:
        """The old cache's model, if it has every feature that is asked for. This spares loading torch."""
        if not self.old or not self.undamaged or self.before["request"] != self.request.key:
            return None
        if paths_digest(self.before["sources"]) != self.before["sources_digest"]:
            return None
        self.mark_unreadable(
            {bytes.fromhex(key): why for key, why in self.before["unreadable_digests"].items()}
        )
        about = self.old.about
        return ModelRecord(about.rows.classes if about.head else None, about.head, self.before)

    def reused_tuning(self, key: str) -> dict[str, Any]:
        """The old cache's record of how it ran, if some of its features under the fingerprint `key` are kept."""
        reused = (find(self.digests, self._old_outputs(key)[0]) >= 0).any()
        return {"tuning": self.before["tuning"]} if reused else {}

    def job(self, key: str, rows: np.ndarray) -> Job | None:
        """The distinct, readable inputs among `rows` that the old cache lacks under the fingerprint `key`."""
        rows = rows[~np.isin(rows, list(self.unreadable))]
        rows = rows[np.sort(np.unique(self.digests[rows], return_index=True)[1])]
        if not len(rows := rows[find(self.digests[rows], self._old_outputs(key)[0]) < 0]):
            return None
        folder, digests = work_folder(self.output) / key, self.digests[rows]
        wanted = find(digests, sharded_digests(folder)) < 0
        return Job([self.manifest.inputs[row] for row in rows], digests, wanted, folder)

    @property
    def kept(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.digests)), list(self.unreadable)).astype(int)

    def describe(self, model: ModelRecord) -> Description:
        """The readable rows, with their clusters, splits and roles."""
        kept, key = self.kept, model.provenance["fingerprint"]
        manifest, digests = self.manifest.take(kept) if self.unreadable else self.manifest, self.digests[kept]
        untrained = manifest.held_out and model.head is not None and not self.request.asked["run"]
        shares = HELD_OUT_SHARES if untrained else SHARES
        provenance = {
            **model.provenance,
            **self.request.asked,
            "request": self.request.key,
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

    def early_logits(self, about: Description, pool: np.ndarray) -> dict[str, np.ndarray]:
        """Each early checkpoint's logits, which are NaN outside the `pool`."""
        early = {}
        for name, key in about.provenance["early_fingerprints"].items():
            early[name] = np.full((len(about.rows), len(about.rows.classes)), np.nan, np.float32)
            for places, logits in self._outputs(key, self.digests[self.kept[pool]]):
                early[name][pool[places]] = logits
        return early

    def mark_unreadable(self, reasons: Mapping[bytes, str]) -> None:
        """Leave out the inputs with these digests. An output that is not finite stops the extraction."""
        places, whys = find(self.digests, np.array(list(reasons), DIGEST)), list(reasons.values())
        self.unreadable |= {int(row): whys[places[row]] for row in np.flatnonzero(places >= 0)}
        if broken := [row for row, why in self.unreadable.items() if why == NOT_FINITE]:
            raise EmbedkitError(
                f"{self.manifest.where(min(broken))}: {NOT_FINITE}. Try --precision float32; if that fails too, "
                "the weights are broken, as after a training that diverged."
            )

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


def previous_split(old: Cache | None, provenance: Mapping[str, Any]) -> KnownRows | None:
    """The labelled rows of the cache that is being replaced, if its split was made in the same way."""
    if not (old and provenance["split"] and old.about.provenance.get("split") == provenance["split"]):
        return None
    rows, digests = old.about.rows, old.about.digests
    return None if digests is None else KnownRows(digests[rows.labels.known], rows.splits[rows.labels.known])


def unreadable_record(
    manifest: Manifest, digests: np.ndarray, reasons: Mapping[int, str], shares: tuple[float, ...]
) -> dict[str, Any]:
    """Which rows were left out and why; how many by group; and how many test rows, by group and by class."""
    lost = np.array(sorted(reasons), int)
    rows = placed(manifest.take(lost), digests[lost], shares=shares)
    test = rows.take(rows.in_split("test"))
    return {
        "rows": {manifest.rows.ids[row]: why for row, why in sorted(reasons.items())},
        "groups": _counts(rows),
        "test": _counts(test) | _counts(replace(test, attributes={})),
    }


def _counts(rows: Rows) -> dict[str, int]:
    groups = groups_of(rows)
    return {name: count for name, count in zip(groups.names, groups.counts().tolist(), strict=True) if count}
