"""Which files make up a data set, and what their names say."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from embedkit.compression import plain_path
from embedkit.data.manifest import SPLIT_CODES
from embedkit.data.tables import ARROW, JSON_LINES, PARQUET, WORKBOOKS
from embedkit.errors import EmbedkitError

SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}
# A folder is read in the first of these formats that it has. The later ones are often notes on the earlier ones.
FORMATS = ((".tar",), PARQUET, ARROW, (".csv", ".tsv", *JSON_LINES[:2], *WORKBOOKS), (".json",))
SIDECARS = re.compile(
    r"(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|~\$.*"
)  # of `datasets`, and of Excel
SHARD_NUMBER = re.compile(r"[-_.]?(\d+-of-\d+(-[0-9a-f]+)?|(?<!\d)0\d{2,})$")
RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(filter(str.isalpha, SPLIT_CODES))})(?![a-z])", re.IGNORECASE)


def files_in(root: Path) -> list[str]:
    """Return the sorted relative paths of all files below a folder, without hidden and system files.

    Args:
        root: The folder.
    """
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = filter(_is_user_file, subfolders)
        inside = Path(folder).relative_to(root)
        found += [(inside / name).as_posix() for name in names if _is_user_file(name)]
    return sorted(found)


def _is_user_file(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def matching(pattern: Path) -> list[Path]:
    """Return the files that a pattern such as data/*.csv or shard-{000..009}.tar names.

    Args:
        pattern: A path that does not exist.

    Raises:
        EmbedkitError: If only some files of a numbered range exist.
    """
    if numbers := RANGE.search(text := str(pattern)):
        before, after, first, last = text[: numbers.start()], text[numbers.end() :], *numbers.groups()
        files = [Path(f"{before}{n:0{len(first)}}{after}") for n in range(int(first), int(last) + 1)]
        absent = [file for file in files if not file.is_file()]
        if 0 < len(absent) < len(files):
            raise EmbedkitError(f"There is no file {absent[0]}. Fetch it, or correct the range.")
        return [] if absent else files
    return sorted(filter(Path.is_file, map(Path, glob.glob(text, recursive=True))))  # noqa: PTH207 - may be absolute


def tables_among(names: Sequence[str]) -> list[str]:
    """Return the files that are tables or shards.

    Args:
        names: Paths within a folder.
    """
    suffixes = tuple(suffix for group in FORMATS for suffix in group)
    likely = re.compile(rf"({'|'.join(map(re.escape, (*suffixes, '.tgz')))})(\.\w+)?$", re.IGNORECASE).search
    return [
        name
        for name in filter(likely, names)
        if _suffix(name) in suffixes and not SIDECARS.fullmatch(PurePosixPath(name).name)
    ]


def main_tables(tables: Sequence[str]) -> list[str]:
    """Return those of a folder's tables that hold its examples: named after a split if any is, and of one format.

    Args:
        tables: What `tables_among` returned.
    """
    named = [name for name in tables if split_in(name)] or tables
    groups = ([name for name in named if _suffix(name) in group] for group in FORMATS)
    return next(filter(None, groups), [])


def require_distinct(root: Path, names: Sequence[str]) -> None:
    """Check that no table is there in two formats.

    Args:
        root: The folder.
        names: The tables to be joined.

    Raises:
        EmbedkitError: If two differ only in their extensions.
    """
    stem, count = Counter(map(stem_of, names)).most_common(1)[0]
    if count > 1:
        first, second = [name for name in names if stem_of(name) == stem][:2]
        raise EmbedkitError(
            f"{root} has both {first} and {second}. Remove one, or give a pattern such as "
            f"'{root}/*{Path(first).suffix}'."
        )


def _suffix(name: str) -> str:
    return plain_path(Path(name)).suffix.lower()


def stem_of(name: str) -> str:
    """Return a path without the extensions of its format and compression.

    Args:
        name: A table's path within its folder.
    """
    return plain_path(Path(name)).with_suffix("").as_posix()


def split_in(name: str) -> str:
    """Return the split that a path names, as in train-00000.parquet or valid/metadata.csv; empty if none.

    Args:
        name: A table's path within its folder. Its last part that names any split decides.
    """
    for part in reversed(name.split("/")):
        if words := {SPLIT_CODES[word.lower()]: word for word in SPLIT_WORD.findall(part)}:
            return words.popitem()[1] if len(words) == 1 else ""
    return ""


def subsets(names: Sequence[str]) -> list[str]:
    """Return what tells files apart besides their split and shard number: 'de' for de.csv and de/train-000.tar.

    Args:
        names: The tables' paths within their folder. If nothing else tells them apart, their splits do.
    """
    stems = [SHARD_NUMBER.sub("", stem_of(name)) for name in names]
    parts = [[part.strip("-_. ") for part in SPLIT_WORD.sub("", stem).split("/")] for stem in stems]
    shared = set.intersection(*map(set, parts))
    own = ["/".join(part for part in path if part and part not in shared) for path in parts]
    if any(own):
        return [subset or stem for subset, stem in zip(own, stems, strict=True)]
    return [split_in(name) or stem or stem_of(name) for name, stem in zip(names, stems, strict=True)]
