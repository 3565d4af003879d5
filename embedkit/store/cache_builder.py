"""Building a cache from the one that it replaces and from shards, the files of newly computed rows."""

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
from embedkit.core.rows import SPLITS, Categorical, Rows
from embedkit.core.splits import HELD_OUT_SHARES, SHARES
from embedkit.data.manifest import Manifest
from embedkit.data.splitting import KnownRows, for_trained_model, placed, rows_digest, split_record
from embedkit.digests import DIGEST, arrays_digest, find, fingerprint, paths_digest
from embedkit.errors import EmbedkitError, some
from embedkit.files import atomic_write
from embedkit.progress import log
from embedkit.store.cache import Cache, Description, previous_cache, work_folder, write_cache

NOT_FINITE = "the model's output is not finite"


def write_shard(folder: Path, digests: np.ndarray, values: np.ndarray) -> None:
    """Write the outputs of some inputs as one shard, atomically.

    Args:
        folder: The job's folder.
        digests: The digest of each input. They also decide the file's name.
        values: Features or logits, one row per input.
    """
    with (
        atomic_write(folder / f"{arrays_digest({'digests': digests})}.npz") as temporary,
        temporary.open("wb") as file,
    ):
        np.savez(file, digests=digests, values=values)


def read_shards(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the digests and values of each shard. A damaged one is deleted, so that its rows are computed again.

    Args:
        folder: The job's folder. It need not exist.
    """
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as shard:
                contents = shard["digests"], shard["values"]
        except (BadZipFile, ValueError, KeyError, EOFError, NotImplementedError):
            path.unlink()
        else:
            yield contents


def sharded_digests(folder: Path) -> np.ndarray:
    """Return the digests of all inputs whose outputs are in shards.

    Args:
        folder: The job's folder. It need not exist.
    """
    return np.concatenate([np.empty(0, DIGEST), *(digests for digests, _ in read_shards(folder))])


@dataclass(frozen=True, eq=False)
class Job:
    """Distinct inputs to run through one set of weights.

    Attributes:
        inputs: The inputs, as the manifest holds them.
        digests: The digest of each.
        wanted: A mask of those that are in no shard yet.
        folder: Where the shards go.
        head: If given, its logits are stored instead of the features.
    """

    inputs: Sequence[Any]
    digests: np.ndarray
    wanted: np.ndarray
    folder: Path
    head: Head | None = None

    def part(self, start: int, stop: int) -> "Job":
        """Return the job for a range of the inputs.

        Args:
            start: The first position.
            stop: The position after the last.
        """
        return Job(
            self.inputs[start:stop], self.digests[start:stop], self.wanted[start:stop], self.folder, self.head
        )


@dataclass(frozen=True, eq=False)
class Request:
    """What a cache is to hold.

    Attributes:
        manifest: The rows.
        digests: The digest of each row's input.
        asked: Plain values that say which model is to run, and how.
        data: The `Data`, as `describe` returns it.
        seen: The rows that the model was trained on, if they are known.
        unreadable: Why some inputs cannot be read, by position. `CacheBuilder` adds to it.
        skip_unreadable: Whether those rows are left out instead of being an error.
    """

    manifest: Manifest
    digests: np.ndarray
    asked: Mapping[str, Any]
    data: Mapping[str, Any]
    seen: KnownRows | None = None
    unreadable: dict[int, str] = field(default_factory=dict)
    skip_unreadable: bool = False

    def take(self, rows: np.ndarray) -> "Request":
        """Return the request for some of the rows. It records how many labelled train rows are left out.

        Args:
            rows: Their positions, in order.
        """
        known = self.manifest.rows
        dropped = np.setdiff1d(known.in_split("train"), rows)
        count = int(known.labels.known[dropped].sum())
        return replace(
            self,
            manifest=self.manifest.take(rows),
            digests=self.digests[rows],
            asked={**self.asked, "train_left_out": count} if count else self.asked,
            unreadable={
                place: self.unreadable[row]
                for place, row in enumerate(rows.tolist())
                if row in self.unreadable
            },
        )

    @cached_property
    def key(self) -> str:
        """A digest that is equal for requests that need the same features and pass the same checks."""
        manifest, inputs = self.manifest, arrays_digest({"all": np.unique(self.digests)})
        leakage_ruled_out = manifest.held_out or manifest.split_seed is None
        return fingerprint(self.asked, inputs, manifest.rows.classes, self.skip_unreadable, leakage_ruled_out)


@dataclass(frozen=True, eq=False)
class ModelRecord:
    """What a cache records about its model.

    Attributes:
        classes: The class of each of the head's outputs, or None to keep the manifest's order.
        head: The model's own head, if it is kept.
        provenance: Plain values that identify the model, including its `fingerprint`.
    """

    classes: tuple[str, ...] | None
    head: Head | None
    provenance: Mapping[str, Any]


class CacheBuilder:
    """Finds which outputs are missing, and assembles the new cache from the old one and the shards."""

    def __init__(self, request: Request, output: Path) -> None:
        """Open the old cache, if there is one, and check which of its rows are intact.

        Args:
            request: What the new cache is to hold.
            output: Its path.

        Raises:
            EmbedkitError: If `output` is not writable, or holds a file that may not be replaced.
        """
        self.request, self.output = request, output
        self.manifest, self.digests, self.unreadable = request.manifest, request.digests, request.unreadable
        self.replaced = old = previous_cache(output)
        self.old = old if old and old.about.digests is not None else None
        self._old_provenance = self.old.about.provenance if self.old else {}
        self.intact = np.flatnonzero(self.old.values.intact()) if self.old else np.empty(0, int)
        self.undamaged = self.old is not None and len(self.intact) == len(self.old.about.rows)

    def reusable_model(self) -> ModelRecord | None:
        """Return the old cache's model if it has every feature, which avoids loading torch; or else None."""
        if not self.old or not self.undamaged or self._old_provenance["request"] != self.request.key:
            return None
        if paths_digest(self._old_provenance["sources"]) != self._old_provenance["sources_digest"]:
            return None
        self.mark_unreadable(
            {bytes.fromhex(key): why for key, why in self._old_provenance["unreadable_digests"].items()}
        )
        about = self.old.about
        return ModelRecord(about.rows.classes if about.head else None, about.head, self._old_provenance)

    def reused_inference_config(self, key: str) -> dict[str, Any]:
        """Return the old cache's inference config as a provenance entry if any of its features are reused.

        Args:
            key: The fingerprint of the final weights.
        """
        reused = (find(self.digests, self._old_outputs(key)[0]) >= 0).any()
        return {"tuning": self._old_provenance["tuning"]} if reused else {}

    def job(self, key: str, rows: np.ndarray) -> Job | None:
        """Return a job for the distinct, readable inputs that the old cache lacks, or None if there are none.

        Args:
            key: The fingerprint of the final weights or of an early checkpoint.
            rows: Positions in the manifest whose outputs are needed.
        """
        rows = rows[~np.isin(rows, list(self.unreadable))]
        rows = rows[np.sort(np.unique(self.digests[rows], return_index=True)[1])]
        if not len(rows := rows[find(self.digests[rows], self._old_outputs(key)[0]) < 0]):
            return None
        folder, digests = work_folder(self.output) / key, self.digests[rows]
        wanted = find(digests, sharded_digests(folder)) < 0
        return Job([self.manifest.inputs[row] for row in rows], digests, wanted, folder)

    @property
    def kept(self) -> np.ndarray:
        """The positions in the manifest of the readable rows, which are the rows of the new cache."""
        return np.setdiff1d(np.arange(len(self.digests)), list(self.unreadable)).astype(int)

    def describe(self, model: ModelRecord) -> Description:
        """Return the description of the new cache: the readable rows, with their clusters, splits and roles.

        Args:
            model: The model, all of whose features must have been computed.
        """
        kept, key = self.kept, model.provenance["fingerprint"]
        manifest, digests = self.manifest.take(kept) if self.unreadable else self.manifest, self.digests[kept]
        manifest = for_trained_model(manifest) if self._may_have_learnt(model) else manifest
        untrained = manifest.held_out and model.head is not None and not self.request.asked["run"]
        shares = HELD_OUT_SHARES if untrained else SHARES
        provenance = {
            **model.provenance,
            **self.request.asked,
            "request": self.request.key,
            **split_record(manifest, self.request.data, shares),
            "data": self.request.data,
            "rows_digest": rows_digest(manifest, digests),
            "unreadable": _unreadable_record(self.manifest, self.digests, self.unreadable, shares),
            "unreadable_digests": {
                self.digests[row].hex(): why for row, why in sorted(self.unreadable.items())
            },
        }
        width = next(values.shape[1] for _, values in self._outputs(key, digests))
        same = ("request", "fingerprint", "sources_digest", "rows_digest", "split")
        if self.old and all(self._old_provenance.get(name) == provenance[name] for name in same):
            rows, roles = self.old.about.rows, self.old.about.roles
        else:
            seen = self.request.seen
            known = seen or _previous_split(self.replaced, provenance)
            rows = placed(manifest, digests, lambda: self._outputs(key, digests), known, shares)
            roles = seen.roles_of(rows, digests) if seen else None
            if model.classes:
                rows = replace(rows, labels=Categorical.of(rows.labels.values(), model.classes))
        return Description(rows, width, provenance, digests, model.head, None, roles)

    def _may_have_learnt(self, model: ModelRecord) -> bool:
        """Whether the model may have been trained on any train row. A run records exactly which rows it saw."""
        asked, seen = self.request.asked, self.request.seen
        if asked["run"] and seen:  # one without val may have started from the user's own model
            return SPLITS.index("val") not in seen.splits
        if not (spec := asked["spec"]):
            return True
        head_dropped = Path(spec["name"]).is_dir() and (not spec["head"] or spec["pooling"])
        tuned = any(
            Path(spec["name"], name).is_file() for name in ("adapter_config.json", "trainer_state.json")
        )
        return bool(model.head or spec["checkpoint"] or seen or head_dropped or tuned)

    def early_logits(self, about: Description, pool: np.ndarray) -> dict[str, np.ndarray]:
        """Return each early checkpoint's logits, rows × classes, by its name.

        Args:
            about: What `describe` returned.
            pool: The rows of the new cache that have logits. The others are NaN.
        """
        early = {}
        for name, key in about.provenance["early_fingerprints"].items():
            early[name] = np.full((len(about.rows), len(about.rows.classes)), np.nan, np.float32)
            for positions, logits in self._outputs(key, self.digests[self.kept[pool]]):
                early[name][pool[positions]] = logits
        return early

    def mark_unreadable(self, reasons: Mapping[bytes, str]) -> None:
        """Leave some inputs out of the new cache.

        Args:
            reasons: Why each failed, by its digest.

        Raises:
            EmbedkitError: If the reason is that the model's output is not finite.
        """
        positions, messages = find(self.digests, np.array(list(reasons), DIGEST)), list(reasons.values())
        self.unreadable |= {int(row): messages[positions[row]] for row in np.flatnonzero(positions >= 0)}
        if broken := [row for row, why in self.unreadable.items() if why == NOT_FINITE]:
            raise EmbedkitError(
                f"{self.manifest.where(min(broken))}: {NOT_FINITE}. Try --precision float32; if that fails too, "
                "the weights are broken, for example because training diverged."
            )

    def _old_outputs(self, key: str) -> tuple[np.ndarray, np.ndarray, Any]:
        """The digests that the old cache covers under a fingerprint, their rows there, and its array."""
        if self.old and (known := self.old.about.digests) is not None:
            if self._old_provenance["fingerprint"] == key:
                return known[self.intact], self.intact, self.old.values
            for name, logits in (self.old.about.early_logits or {}).items():
                if self._old_provenance["early_fingerprints"][name] == key:
                    rows = np.flatnonzero(~np.isnan(logits[:, 0]))
                    return known[rows], rows, logits
        return np.empty(0, DIGEST), np.empty(0, int), None

    def _outputs(self, key: str, digests: np.ndarray) -> Blocks:
        """Outputs for `digests` under a fingerprint, as blocks of positions and values."""
        known, rows, values = self._old_outputs(key)
        positions = find(digests, known)
        if (positions >= 0).any():
            for block in blocks(np.flatnonzero(positions >= 0), values.shape[1]):
                yield block, values[rows[positions[block]]]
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
        """Write the new cache and return it. An old cache that is up to date is returned without writing.

        Args:
            about: What `describe` returned, with the early logits added.
        """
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


def _previous_split(old: Cache | None, provenance: Mapping[str, Any]) -> KnownRows | None:
    """The labelled rows of the cache that is being replaced, if its split was made in the same way."""
    if not (old and provenance["split"] and old.about.provenance.get("split") == provenance["split"]):
        return None
    rows, digests = old.about.rows, old.about.digests
    return None if digests is None else KnownRows(digests[rows.labels.known], rows.splits[rows.labels.known])


def _unreadable_record(
    manifest: Manifest, digests: np.ndarray, reasons: Mapping[int, str], shares: tuple[float, ...]
) -> dict[str, Any]:
    """Which rows were left out and why; how many by group; and how many test rows, by group and by class."""
    skipped = np.array(sorted(reasons), int)
    rows = placed(manifest.take(skipped), digests[skipped], shares=shares)
    test = rows.take(rows.in_split("test"))
    return {
        "rows": {manifest.rows.ids[row]: why for row, why in sorted(reasons.items())},
        "groups": _counts(rows),
        "test": _counts(test) | _counts(replace(test, attributes={})),
    }


def _counts(rows: Rows) -> dict[str, int]:
    groups = groups_of(rows)
    return {name: count for name, count in zip(groups.names, groups.counts().tolist(), strict=True) if count}
