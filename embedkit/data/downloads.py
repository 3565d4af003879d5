"""Resumable downloads with checksums, and safe unpacking of archives."""

import hashlib
import math
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from glob import escape
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PureWindowsPath
from stat import S_ISLNK
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from embedkit import __version__
from embedkit.catalog.benchmarks import Download
from embedkit.digests import fingerprint
from embedkit.errors import EmbedkitError, some
from embedkit.files import remove
from embedkit.progress import log, progress

MEBIBYTE = 1 << 20
TIMEOUT_SECONDS = 60
ATTEMPTS = 5  # per source, as long as each attempt makes progress


class _DownloadFailed(Exception):
    """A download attempt failed. Disk errors are not of this type, because another source would not help."""


def checksum(path: Path, algorithm: str) -> str:
    """Return a file's checksum as the catalog writes it, `ALGORITHM:HEX`.

    Args:
        path: The file.
        algorithm: A name that `hashlib` knows, or `git-blob` for the id that git gives the file.
    """
    digest = (
        hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
        if algorithm == "git-blob"
        else hashlib.new(algorithm, usedforsecurity=False)
    )
    with path.open("rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, lambda: digest).hexdigest()}"


def is_intact(path: Path, download: Download) -> bool:
    """Return whether a file has the checksum of the original or, with a warning, of a known mirror.

    Args:
        path: The local file.
        download: Its entry in the catalog.
    """
    found = checksum(path, download.checksum.partition(":")[0])
    if found == download.mirror_checksum:
        log.warning("%s is a mirror's copy, whose bytes differ from the original's.", download.file)
    return found in (download.checksum, download.mirror_checksum)


def fetch(download: Download, path: Path) -> dict[str, str]:
    """Download a file from the first source that has it. Partial downloads are kept, to be resumed.

    Args:
        download: The file's entry in the catalog.
        path: The destination, which appears only once the checksum matches.

    Returns:
        Why each source failed, by URL. Empty on success.
    """
    failures = {}
    for url in download.sources:
        log.info("Fetching %s", url)
        # One partial file per source, so that one's error page never overwrites another's progress.
        part = path.with_name(f".{path.name}.{fingerprint(url)[:8]}.part")
        try:
            _complete(part, url, download)
        except _DownloadFailed as failure:
            log.info("That failed: %s.", failure)
            failures[url] = str(failure)
            continue
        part.replace(path)
        for other in path.parent.glob(f".{escape(path.name)}.*.part"):
            other.unlink()
        return {}
    return failures


def _complete(part: Path, url: str, download: Download) -> None:
    if _size(part) and is_intact(part, download):
        return
    for attempts_left in reversed(range(ATTEMPTS)):
        before = _size(part)
        try:
            resumed = _transfer(part, url, download)
        except _DownloadFailed:
            if not attempts_left or _size(part) <= before:
                raise
            continue
        if is_intact(part, download):
            return
        part.unlink()
        if not resumed:  # otherwise the bytes from before may be the damaged ones, so start again
            break
    raise _DownloadFailed("the file that it sent fails its checksum")


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _transfer(part: Path, url: str, download: Download) -> bool:
    """Download into `part`, and return whether the bytes already there were kept."""
    start = _size(part)
    with _network():
        response = _request(url, start, download.size)
    if response is None:
        return True
    start = start if response.status == 206 else 0
    expected = math.ceil((response.length or (download.size or 0) - start) / MEBIBYTE)
    with (
        response,
        part.open("ab" if start else "wb") as file,
        progress(download.file, expected, "MiB") as advance,
    ):
        # Stop reading a response that is longer than the file. It then fails the checksum.
        while file.tell() <= (download.size or math.inf):
            with _network():
                chunk = response.read(MEBIBYTE)
            if not chunk and response.length:
                raise _DownloadFailed("the connection closed early")
            if not chunk:
                break
            file.write(chunk)
            advance(1)
    return start > 0


def _request(url: str, start: int, size: int | None) -> Any:
    """Ask for the bytes from `start` on. Returns None if there are none.

    Some servers take only a range that has an end, and some take none, so each form is tried in turn.
    """
    ends = ["", *([size - 1] if size and size > start else [])] if start else []
    for wanted in [*({"Range": f"bytes={start}-{end}"} for end in ends), {}]:
        request = Request(url, headers={"User-Agent": f"embedkit/{__version__}", **wanted})
        try:
            return urlopen(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            error.close()
            if wanted and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                break
            if not wanted or error.code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_IMPLEMENTED):
                raise
    return None


@contextmanager
def _network() -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        raise _DownloadFailed(f"HTTP {error.code}") from error
    except (OSError, HTTPException) as error:
        raise _DownloadFailed(str(getattr(error, "reason", error))) from error


def unpack(archive: Path, wanted: Collection[str], folder: Path) -> None:
    """Extract some files or folders of an archive. Each appears whole or not at all.

    Args:
        archive: A zip or tar file.
        wanted: The names to extract, which may lie at any depth.
        folder: Where to put them.

    Raises:
        EmbedkitError: If the archive is damaged or unsafe, or lacks one of the names.
    """
    staging = folder / f".{archive.name}.unpacking"
    remove(staging)
    try:
        _extract_all(archive, staging)
        paths = [path for path in staging.rglob("*") if path.name in wanted and "__MACOSX" not in path.parts]
        found = {path.name: path for path in sorted(paths, key=lambda path: -len(path.parts))}
        if absent := [name for name in wanted if name not in found]:
            raise EmbedkitError(f"{archive} does not hold {some(absent)}. Download the original archive.")
        for name, path in found.items():
            path.replace(folder / name)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise EmbedkitError(
            f"{archive} is damaged or unsafe ({error}), so nothing was unpacked. Delete it, and run this again."
        ) from None
    finally:
        remove(staging)


def _extract_all(archive: Path, folder: Path) -> None:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            _require_safe_entries(
                {entry.filename: S_ISLNK(entry.external_attr >> 16) for entry in zipped.infolist()}
            )
            return zipped.extractall(folder)
    if not hasattr(tarfile, "data_filter"):
        raise EmbedkitError(
            f"Unpacking {archive} safely needs Python 3.11.4 or later. Unpack it into its folder yourself."
        )
    with tarfile.open(archive) as opened:
        _require_safe_entries({entry.name: entry.issym() or entry.islnk() for entry in opened})
        return opened.extractall(folder, filter="data")


def _require_safe_entries(links: Mapping[str, bool]) -> None:
    """Reject all links and escaping paths. The libraries would keep or rewrite some; no benchmark has any."""
    for name, is_link in links.items():
        if is_link or (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise tarfile.TarError(f"{name!r} is a link or lies outside its folder")
