"""Assigning clusters and splits to a manifest's rows, so that no row is scored by a model trained on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embedkit.core.copies import Blocks, find_clusters, merged
from embedkit.core.rows import MISSING, SPLITS, Rows
from embedkit.core.splits import ROLES, SHARES, make_partition, make_splits, split_keys
from embedkit.data.manifest import Manifest
from embedkit.digests import arrays_digest, find, fingerprint
from embedkit.errors import EmbedkitError
from embedkit.progress import log

VAL, TEST = SPLITS.index("val"), SPLITS.index("test")
VAL_SHARES = {"train": (0.8, 0.2, 0.0), "test": (0.0, 0.5, 0.5)}  # of the split from which val is cut


@dataclass(frozen=True, eq=False)
class KnownRows:
    """Rows to which a model or an earlier cache has already given a split. They are matched by content.

    Attributes:
        digests: The digest of each row's input.
        splits: Each row's index into `SPLITS`.
        roles: Each row's role, as `Partition.roles` gives it. None unless a model has seen the rows.
        model: That model's name in messages.
        seed: The seed that divides new val rows into pool and tune.
    """

    digests: np.ndarray
    splits: np.ndarray
    roles: np.ndarray | None = None
    model: str = ""
    seed: int = 1

    def look_up(self, digests: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the value for each digest, or `MISSING`. Among copies, one that trained the model is preferred.

        Args:
            digests: The digests to look up.
            values: One value per known row, such as `splits` or `roles`.
        """
        if np.array_equal(digests, self.digests):
            return values
        order = np.argsort(self.splits if self.roles is None else self.roles != 0, kind="stable")
        return np.append(values[order], MISSING)[find(digests, self.digests[order])]

    def trained(self, digests: np.ndarray) -> np.ndarray:
        """Return a mask of the inputs that the model was trained on. This needs `roles`.

        Args:
            digests: The digest of each input.
        """
        assert self.roles is not None
        return find(digests, self.digests[self.roles == ROLES.index("erm")]) >= 0

    def roles_of(self, rows: Rows, digests: np.ndarray) -> np.ndarray:
        """Return each row's role: the one it had when the model was trained, or a new one if it had none.

        Args:
            rows: The current rows, with their splits. One that enters or leaves test also gets a new role.
            digests: The digest of each row's input.
        """
        assert self.roles is not None
        fresh, test = make_partition(rows, self.seed).roles(len(rows)), ROLES.index("test")
        before = np.where(find(digests, self.digests) >= 0, self.look_up(digests, self.roles), test)
        if moved := int(np.sum(self.trained(digests) & (self.look_up(digests, self.splits) != rows.splits))):
            log.warning(
                "%d rows outside train were used to train %s, so they stay out of the pool of held-out rows.",
                moved,
                self.model,
            )
        return np.where((fresh == test) | (before == test), fresh, before).astype(np.int8)


def require_no_overlap(manifest: Manifest, digests: np.ndarray, seen: KnownRows | None = None) -> None:
    """Check a split that the user gave for test inputs that leak into other splits or into the model.

    Args:
        manifest: The rows. Nothing is checked if it has no split column, or allows overlap.
        digests: The digest of each row's input.
        seen: The rows that the model has seen, if they are known.

    Raises:
        EmbedkitError: If a test input also occurs outside test, or the model was trained on it.
    """
    if manifest.split_seed is not None or manifest.allow_overlap:
        return
    rows = manifest.rows
    test, others = rows.in_split("test"), np.flatnonzero(rows.splits != TEST)
    if manifest.kind:
        test = test[[not manifest.kind.is_blank(manifest.inputs[row]) for row in test]]
    duplicates = find(digests[test], digests[others])
    if len(leaks := np.flatnonzero(duplicates >= 0)):
        duplicate = others[duplicates[leaks[0]]]
        raise EmbedkitError(
            f"{manifest.where(test[leaks[0]])}: this test input is also in {SPLITS[rows.splits[duplicate]]}, row "
            f"{manifest.row_numbers[duplicate]}, which inflates the scores ({len(leaks):,} such rows in all). "
            "Keep each input in one split, or accept them with --allow-overlap."
        )
    if seen and len(leaks := test[seen.trained(digests[test])]):
        raise EmbedkitError(
            f"{manifest.where(leaks[0])}: this test input was used to train {seen.model} "
            f"({len(leaks):,} such rows in all). Move them out of test, or accept them with --allow-overlap."
        )


def require_known_training_rows(manifest: Manifest, model: str) -> None:
    """Check that the data says which rows trained a model from elsewhere.

    A generated split would score the model on its own training rows.

    Args:
        manifest: The rows.
        model: The model's name in the message.

    Raises:
        EmbedkitError: If there is no split column, and the rows are not declared held out.
    """
    if manifest.split_seed is not None and not manifest.held_out:
        raise EmbedkitError(
            f"{manifest.source} has no split column, so it is not known which rows trained {model}, and it would "
            "score too well on those. Add a column 'split' that marks them as train and the others as val or test. "
            "If the model saw none of these rows, add --held-out."
        )


def placed(
    manifest: Manifest,
    digests: np.ndarray,
    features: Callable[[], Blocks] | None = None,
    known: KnownRows | None = None,
    shares: tuple[float, ...] = SHARES,
) -> Rows:
    """Return the manifest's rows with their clusters, and with a generated split or val if they had none.

    Args:
        manifest: The rows.
        digests: The digest of each row's input.
        features: Returns the rows' features. Without them, only exact copies and subjects form clusters.
        known: Rows that keep the split that they had.
        shares: The probabilities of train, val and test in a generated split.
    """
    rows, subjects = manifest.rows, manifest.subjects
    groupings = [digests]
    if subjects:
        groupings.append(np.where(subjects.known, subjects.codes, -1 - np.arange(len(rows))))
    if features:
        labels = rows.hide_labels(rows.in_split("test")).labels.codes
        clusters = find_clusters(features, labels, groupings)
    else:
        clusters = merged(len(rows), groupings)
    if not manifest.generates_splits:
        return replace(rows, clusters=clusters)
    keys = split_keys(digests.tolist())
    if subjects:
        keys[subjects.known] = split_keys(map(str.encode, subjects.names))[subjects.codes[subjects.known]]
    previous = known.look_up(digests, known.splits) if known else None
    if manifest.split_seed is None:
        splits = _with_val(manifest, keys, clusters, previous)
    else:
        splits = make_splits(keys, clusters, rows.labels.known, manifest.split_seed, shares, previous)
    return replace(rows, splits=splits, clusters=clusters)


def _with_val(
    manifest: Manifest, keys: np.ndarray, clusters: np.ndarray, previous: np.ndarray | None
) -> np.ndarray:
    """Move whole clusters of one split to val. One with no label, or with rows in the other split, stays."""
    assert manifest.val_from
    rows, source = manifest.rows, SPLITS.index(manifest.val_from)
    inside = rows.splits == source
    if previous is not None:
        previous = np.where(inside & np.isin(previous, (source, VAL)), previous, MISSING)
    labelled = rows.labels.known & inside
    drawn = make_splits(keys, clusters, labelled, manifest.val_seed, VAL_SHARES[manifest.val_from], previous)
    movable = np.isin(clusters, clusters[labelled]) & ~np.isin(clusters, clusters[~inside])
    return np.where(movable & (drawn == VAL), VAL, rows.splits).astype(np.int8)


def for_trained_model(manifest: Manifest) -> Manifest:
    """Return the manifest for a model that may have been trained on its train rows, so that no val is cut from them.

    Args:
        manifest: The rows. They are returned as they are if they are declared held out.
    """
    return (
        replace(manifest, val_from=None)
        if manifest.val_from == "train" and not manifest.held_out
        else manifest
    )


def announce_split(manifest: Manifest, rows: Rows) -> None:
    """Log a warning with the sizes of the splits, if they were generated, or with the reason if val could not be.

    Args:
        manifest: The rows as they were read.
        rows: The same rows after `placed`.
    """
    if manifest.val_from == "train" and not len(rows.in_split("val")):
        log.warning(
            "%s has no val rows, and none were cut from train, which is too small or may have trained the model. Mark "
            "some, or halve test with --val-from test. If the model saw none of the rows, add --held-out.",
            manifest.source,
        )
    elif manifest.generates_splits:
        counts = ", ".join(f"{len(rows.in_split(name)):,} {name}" for name in SPLITS)
        made = (
            f"val rows, so some were cut from {manifest.val_from}"
            if manifest.val_from
            else "split column, so a split was made"
        )
        subjects = "" if manifest.subjects else " If rows share a patient, video or author, give --subject."
        log.warning(
            "%s has no %s: %s. Copies and near-copies stay together.%s",
            manifest.source,
            made,
            counts,
            subjects,
        )


def split_record(
    manifest: Manifest, data: Mapping[str, Any], shares: tuple[float, ...] = SHARES
) -> dict[str, Any]:
    """Return the entries of a cache's provenance that say how its split was generated; both None if it was given.

    Args:
        manifest: The rows as they were read.
        data: The cache's `Data`, as `describe` returns it.
        shares: The probabilities of train, val and test.
    """
    if manifest.val_from:
        return {
            "split_seed": None,
            "split": {"val_from": manifest.val_from, "seed": manifest.val_seed, "subject": data["subject"]},
        }
    made = {"seed": manifest.split_seed, "shares": list(shares), "subject": data["subject"]}
    return {"split_seed": manifest.split_seed, "split": None if manifest.split_seed is None else made}


def rows_digest(manifest: Manifest, digests: np.ndarray) -> str:
    """Return a digest of everything that `placed` reads in the manifest, and of the attributes.

    Args:
        manifest: The rows as they were read.
        digests: The digest of each row's input.
    """
    rows = manifest.rows
    columns = [rows.labels, *rows.attributes.values(), *filter(None, [manifest.subjects])]
    arrays = {"digests": digests, "splits": rows.splits, **{str(i): c.codes for i, c in enumerate(columns)}}
    names = [rows.ids.tolist(), list(rows.attributes), [column.names for column in columns]]
    return fingerprint(arrays_digest(arrays), names)
