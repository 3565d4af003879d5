"""`download`: fetch a benchmark, or say exactly which files to put where."""

from collections.abc import Mapping
from pathlib import Path

from embedkit.catalog.benchmarks import Benchmark, Download, find_benchmark
from embedkit.data.downloads import fetch, is_intact, unpack
from embedkit.errors import EmbedkitError
from embedkit.files import write_lock
from embedkit.progress import log

DEFAULT_HOME = Path("data")


def download(benchmark: str, output: str | Path | None = None) -> Path:
    """Fetch a benchmark, or learn which files to put where.

    An interrupted download resumes. Files that are already there are checked and used, never replaced.

    Args:
        benchmark: A name from `embedkit list benchmarks`.
        output: The folder for its files. By default, one under data/.

    Returns:
        That folder.

    Raises:
        EmbedkitError: If some files must be fetched by hand. The message lists them.
    """
    known = find_benchmark(benchmark)
    folder = Path(output).expanduser() if output else DEFAULT_HOME / known.folder
    if folder.exists() and not folder.is_dir():
        raise EmbedkitError(f"{folder} is a file. Name a folder with -o.")
    log.warning(known.terms)
    with write_lock(folder / "download"):
        missing = [line for item in known.downloads for line in _provide(item, folder)]
    if missing:
        raise EmbedkitError(_instructions(known, folder, missing))
    return folder


def _provide(item: Download, folder: Path) -> list[str]:
    """Make `item` present in `folder`, or return the lines that ask the user for it."""
    path = folder / item.file
    packed = [name for name in item.contents if not (folder / name).exists()]
    if item.contents and not packed:
        return []
    existed = path.exists()
    if existed and not is_intact(path, item):
        raise EmbedkitError(
            f"{path} does not have the checksum {item.checksum}, so it is incomplete or another version. "
            "Move it away, and run this again."
        )
    if not existed and ((failures := fetch(item, path)) or not item.sources):
        return _missing_file_lines(item, failures)
    if packed:
        log.info("Unpacking %s", path)
        unpack(path, packed, folder)
        if not existed:
            path.unlink()
    return []


def _missing_file_lines(item: Download, failures: Mapping[str, str]) -> list[str]:
    size = f"{item.size:,} bytes, " if item.size else ""
    return [f"  {item.file} ({size}{item.checksum})", *(f"    {url}: {why}" for url, why in failures.items())]


def _instructions(benchmark: Benchmark, folder: Path, missing: list[str]) -> str:
    lead = (
        f"{benchmark.title} could not be fetched. Run this again to resume, or get these files yourself"
        if any(item.sources for item in benchmark.downloads)
        else f"{benchmark.title} has to be fetched by hand. Accept its terms and get these files"
    )
    return "\n".join(
        [
            f"{lead} (see {benchmark.homepage}):",
            *missing,
            f"Put them into {folder.absolute()}, leaving archives packed, and run this again to check and unpack "
            f"them. A copy that you already have needs no download: name it as {benchmark.name}:DIR.",
        ]
    )
