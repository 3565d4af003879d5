"""The feature cache: one HDF5 file, which is replaced atomically. docs/formats.md describes its layout."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from embedkit.core.copies import Blocks, find_clusters
from embedkit.core.features import Features
from embedkit.core.head import Head, blocks
from embedkit.core.rows import Categorical, Rows
from embedkit.digests import arrays_digest, fingerprint
from embedkit.errors import EmbedkitError, some
from embedkit.files import atomic_write, require_known_format, require_writable
from embedkit.store.features import CHECKSUM, FLOAT, DamagedCache, Layout, StoredFeatures, row_checksums

FORMAT, FORMAT_VERSION = "embedkit cache", 2
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_OVERHEAD_BYTES = 1 << 16
STREAMED = ("features", "checksums")
NOT_LABELS = ("metadata", "ids", "long_ids", "input_digests")
SHORT_ID = 256  # characters
HEADER_BYTES = 1 << 13  # the name of the format lies within this many bytes of the start


@dataclass(frozen=True, eq=False)
class Description:
    """Everything in a cache except its features.

    Attributes:
        rows: The ids, labels, attributes, splits and clusters.
        width: The number of features per row.
        provenance: Plain values that say which model, settings and data made the cache.
        digests: The digest of each row's input, where known.
        head: The model's own head, if it was kept.
        early_logits: For each early checkpoint, its logits: rows × classes, NaN where not computed.
        roles: Each row's role, as `Partition.roles` gives it, if the model's training fixed the partition.
    """

    rows: Rows
    width: int
    provenance: Mapping[str, Any]
    digests: np.ndarray | None = None
    head: Head | None = None
    early_logits: Mapping[str, np.ndarray] | None = None
    roles: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the HDF5 datasets that store this description, by name."""
        early = self.early_logits or {}
        metadata = {
            "classes": self.rows.classes,
            "attributes": [
                {"name": name, "values": column.names} for name, column in self.rows.attributes.items()
            ],
            "early_checkpoints": list(early),
            "provenance": self.provenance,
        }
        arrays = {
            "metadata": _utf8([json.dumps(metadata, sort_keys=True)]),
            **_id_arrays(self.rows.ids),
            "labels": self.rows.labels.codes.astype("<i4"),
            "splits": self.rows.splits.astype("i1"),
            **{f"attributes/{i}": a.codes.astype("<i4") for i, a in enumerate(self.rows.attributes.values())},
            **{f"early_logits/{i}": logits.astype(FLOAT) for i, logits in enumerate(early.values())},
            "input_digests": self.digests,
            "clusters": None if self.rows.clusters is None else self.rows.clusters.astype("<i4"),
            "roles": self.roles,
            "head/weight": self.head.weight if self.head else None,
            "head/bias": self.head.bias if self.head else None,
        }
        return {name: array for name, array in arrays.items() if array is not None}


@dataclass(frozen=True, eq=False)
class Cache:
    """An open cache. Features are read from the file on demand.

    Attributes:
        path: The file.
        values: The features, rows × width.
        about: Everything else that it holds.
        checksum: The digest of `about`.
        labels_digest: A digest of what results depend on besides `identity`: labels, splits, clusters, the head.
        format_version: The file's version, which may be older than `FORMAT_VERSION`.
    """

    path: Path
    values: StoredFeatures
    about: Description
    checksum: str
    labels_digest: str
    format_version: int

    @cached_property
    def features(self) -> Features:
        """The cache's contents in the form that fitting and scoring take."""
        about, rows = self.about, self.about.rows
        if rows.clusters is None:  # format version 1
            labels = rows.hide_labels(rows.in_split("test")).labels.codes
            rows = replace(rows, clusters=find_clusters(self._blocks, labels, [about.digests]))
        record = about.provenance.get("unreadable", {})
        # Format version 1 does not say in which split the unreadable rows were.
        unreadable = record.get("test", record.get("groups", {}))
        return Features(self.values, rows, about.head, about.early_logits or {}, about.roles, unreadable)

    def _blocks(self) -> Blocks:
        return (
            (rows, self.values[rows]) for rows in blocks(np.arange(len(self.about.rows)), self.about.width)
        )

    @property
    def identity(self) -> str:
        """A digest that is equal for caches with the same ids and features, whatever their labels."""
        return fingerprint(arrays_digest({"rows": self.values.checksums}), self.about.rows.ids.tolist())

    def verify(self) -> None:
        """Check the features of every row against their checksum.

        Raises:
            DamagedCache: If any differ.
        """
        if len(broken := np.flatnonzero(~self.values.intact())):
            raise DamagedCache(
                self.path, f"the features of {some(self.about.rows.ids[broken])} fail their checksums"
            )


def _utf8(values: Iterable[str]) -> np.ndarray:
    encoded = np.array([value.encode(errors="backslashreplace") for value in values])
    return encoded.astype(h5py.string_dtype("utf-8", encoded.itemsize))


def _id_arrays(ids: np.ndarray) -> dict[str, np.ndarray]:
    """`ids` has one width for all rows, so the few very long ids are cut there and stored in `long_ids`."""
    lengths = np.fromiter(map(len, ids), int, len(ids))
    width = int(lengths[lengths <= max(SHORT_ID, 4 * lengths.mean())].max())
    long = {str(row): ids[row] for row in np.flatnonzero(lengths > width)}
    arrays = {"ids": _utf8(name[:width] for name in ids)}
    return arrays | ({"long_ids": _utf8([json.dumps(long)])} if long else {})


def is_hdf5(path: Path) -> bool:
    """Return whether a path is a file that starts with the HDF5 signature.

    Args:
        path: Any path. It need not exist.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE


def work_folder(path: Path) -> Path:
    """Return the folder in which an unfinished extraction keeps its shards.

    Args:
        path: The cache that is being made.
    """
    return path.with_name(f"{path.name}.partial")


def open_cache(path: str | Path) -> Cache:
    """Open a cache. The features are memory-mapped, and each row is checked when it is first read.

    Args:
        path: A file that `extract` or `import` wrote.

    Raises:
        EmbedkitError: If it is missing, unfinished, damaged, not a cache, or from a newer release.
    """
    path = Path(path)
    if not path.exists():
        if work_folder(path).exists():
            raise EmbedkitError(f"{path} is unfinished. Repeat the `embedkit extract` command; it resumes.")
        raise EmbedkitError(
            f"There is no cache {path}. Make one with `embedkit extract` or `embedkit import`."
        )
    if not is_hdf5(path):
        raise EmbedkitError(
            f"{path} is not an embedkit cache. Caches come from `embedkit extract` or `import`."
        )
    try:
        # One handle serves both reads, so a cache that is replaced meanwhile is still read consistently.
        with path.open("rb") as handle, h5py.File(handle, "r") as file:
            return _read(path, handle, file)
    except EmbedkitError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, MemoryError, OverflowError) as error:
        with path.open("rb") as handle:
            if FORMAT.encode() in handle.read(HEADER_BYTES):
                raise DamagedCache(path, error) from None
        raise EmbedkitError(f"{path} is damaged, or is not an embedkit cache. Copy it again.") from None


def _read(path: Path, handle: BinaryIO, file: h5py.File) -> Cache:
    if not isinstance(named := file.attrs.get("format"), bytes) or named != FORMAT.encode():
        raise EmbedkitError(
            f"{path} is an HDF5 file, but not an embedkit cache. Bring features in with `embedkit import`."
        )
    version = int(file.attrs["format_version"])
    require_known_format(path, "cache", version, FORMAT_VERSION)
    stored: list[str] = []
    file.visit(stored.append)
    arrays = {
        name: file[name][()]
        for name in stored
        if name not in STREAMED and isinstance(file[name], h5py.Dataset)
    }
    checksum = arrays_digest(arrays)
    if checksum.encode() != file.attrs["checksum"]:
        raise DamagedCache(path, "its labels or metadata fail their checksum")
    width = file["features"].shape[1]
    layout = Layout((len(arrays["ids"]), width), *(file[name].id.get_offset() for name in STREAMED))
    about = _description(arrays, width)
    names = [about.rows.classes, {name: column.names for name, column in about.rows.attributes.items()}]
    labels = arrays_digest({name: array for name, array in arrays.items() if name not in NOT_LABELS})
    return Cache(
        path, StoredFeatures(path, handle, layout), about, checksum, fingerprint(labels, names), version
    )


def _description(arrays: dict[str, np.ndarray], width: int) -> Description:
    metadata = json.loads(arrays["metadata"][0])
    attributes = {
        attribute["name"]: Categorical(tuple(attribute["values"]), arrays[f"attributes/{index}"])
        for index, attribute in enumerate(metadata["attributes"])
    }
    ids = np.array([value.decode() for value in arrays["ids"].tolist()], object)
    for row, name in json.loads(arrays.get("long_ids", ["{}"])[0]).items():
        ids[int(row)] = name
    labels = Categorical(tuple(metadata["classes"]), arrays["labels"])
    rows = Rows(ids, labels, attributes, arrays["splits"], arrays.get("clusters"))
    head = Head(arrays["head/weight"], arrays["head/bias"]) if "head/weight" in arrays else None
    early = {
        name: arrays[f"early_logits/{index}"] for index, name in enumerate(metadata["early_checkpoints"])
    }
    return Description(
        rows, width, metadata["provenance"], arrays.get("input_digests"), head, early, arrays.get("roles")
    )


def previous_cache(path: Path) -> Cache | None:
    """Return the cache that a new one would replace, or None if there is none or it is damaged.

    Args:
        path: Where the new cache is to be written.

    Raises:
        EmbedkitError: If the path is not writable, or holds another kind of file or a newer format.
    """
    require_writable(path)
    try:
        return open_cache(path) if path.exists() else None
    except DamagedCache:
        return None
    except EmbedkitError as error:
        raise type(error)(f"{error} It was left as it is; choose another -o.") from None


def write_cache(path: Path, about: Description, features: Blocks) -> Cache:
    """Write a cache atomically, and return it opened.

    Args:
        path: The destination, which changes only once all rows are written.
        about: Everything except the features.
        features: Blocks of row numbers and their features, in any order.

    Raises:
        EmbedkitError: If the disk is too full, or the blocks leave out a row.
    """
    arrays, size = about.arrays(), len(about.rows)
    with atomic_write(path) as temporary:
        needed = size * (about.width * FLOAT.itemsize + CHECKSUM.itemsize) + sum(
            a.nbytes for a in arrays.values()
        )
        _require_disk_space(temporary.parent, needed + HDF5_OVERHEAD_BYTES)
        with temporary.open("w+b") as handle:
            offsets = _write_metadata(handle, arrays, size, about.width)
            checksums = _write_features(handle, offsets[0], about, features)
            handle.seek(offsets[1])
            handle.write(checksums.data)
    return open_cache(path)


def _require_disk_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise EmbedkitError(
            f"{folder} has {free / 1e6:,.1f} MB free, and the cache needs {needed / 1e6:,.1f} MB. "
            "Make room and run again; finished work is kept."
        )


def _write_metadata(handle: BinaryIO, arrays: dict[str, np.ndarray], size: int, width: int) -> list[int]:
    """Write all but the streamed datasets, and return their offsets.

    Plain writes fill those in, because HDF5 can crash the process when the disk fills under it.
    """
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(handle, "w", alignment_threshold=512, alignment_interval=64) as file:
        file.attrs.update(
            format=np.bytes_(FORMAT), format_version=FORMAT_VERSION, checksum=np.bytes_(arrays_digest(arrays))
        )
        file.update(arrays)
        return [
            file.create_dataset(name, shape, dtype, dcpl=layout, fill_time="never").id.get_offset()
            for name, shape, dtype in zip(STREAMED, [(size, width), (size,)], [FLOAT, CHECKSUM], strict=True)
        ]


def _write_features(handle: BinaryIO, offset: int, about: Description, features: Blocks) -> np.ndarray:
    checksums, written = np.zeros(len(about.rows), CHECKSUM), np.zeros(len(about.rows), bool)
    for rows, block in features:
        if not len(rows):
            continue
        values = np.ascontiguousarray(block, FLOAT)
        checksums[rows], written[rows] = row_checksums(values), True
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        for first, run in zip(rows[np.append(0, breaks)], np.split(values, breaks), strict=True):
            handle.seek(offset + int(first) * about.width * FLOAT.itemsize)
            handle.write(run.data)
    if not written.all():
        raise EmbedkitError(
            f"No features were made for {some(about.rows.ids[~written])}. Run the command again."
        )
    return checksums
