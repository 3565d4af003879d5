"""Listing a folder of pictures or text files as a table."""

from collections.abc import Sequence
from pathlib import Path

from embedkit.data.manifest import SPLIT_CODES, Data
from embedkit.data.tables import Table
from embedkit.errors import EmbedkitError, some
from embedkit.inputs import KINDS
from embedkit.inputs.base import InputKind
from embedkit.progress import log


def loose_inputs(root: Path, names: Sequence[str]) -> tuple[InputKind, list[str]]:
    """Return the commonest kind of input among some files, and its files.

    Args:
        root: The folder.
        names: Paths within it.
    """
    owned = {kind: [name for name in names if kind.owns_file(root / name)] for kind in KINDS.values()}
    kind = max(owned, key=lambda kind: kind.folder_weight * len(owned[kind]))
    return kind, owned[kind]


def read_folder(root: Path, names: Sequence[str], data: Data) -> Table:
    """List a folder of class folders. If the folders do not give the classes, files at any depth count.

    Args:
        root: The folder.
        names: The paths of all files within it.
        data: Gives the encoding of texts, and says whether classes are read, and from where.

    Raises:
        EmbedkitError: If it holds no inputs, or has class folders beside split folders.
    """
    by_folder = data.labelled and not data.label_from_name
    paths = [name for name in names if "/" in name or not by_folder]
    kind, kept = loose_inputs(root, paths)
    if not kept and by_folder and loose_inputs(root, names)[1]:
        raise EmbedkitError(
            f"{root} has no subfolder with pictures or .txt files. Make one per class, give a manifest, or take "
            "the class from the files' names, as in --label-from-name '(.+)_'."
        )
    if not kept:
        raise EmbedkitError(f"{root} holds no pictures or .txt files, and no table. Check the path.")
    if others := sorted(set(paths) - set(kept)):
        log.warning("%s: skipped %d files of other kinds: %s", root, len(others), some(others, 3))
    columns = {"id": kept, **(_labels_and_splits(root, kept) if data.labelled else {})}
    columns[kind.columns[0]] = [kind.cell_for_file(root, path, data.encoding) for path in kept]
    return Table(str(root), tuple(columns), columns, range(1, len(kept) + 1))


def _labels_and_splits(root: Path, paths: list[str]) -> dict[str, list[str]]:
    parts = [path.split("/") for path in paths]
    columns = {"label": [part[0] for part in parts]}
    tops = set(columns["label"])
    if splits := {top for top in tops if top.lower() in SPLIT_CODES and not top.isdigit()}:
        if splits != tops:
            raise EmbedkitError(
                f"{root} has {some(sorted(tops - splits))} beside {some(sorted(splits))}. "
                "Put every class folder inside a split folder, as in train/cat."
            )
        columns |= {"split": columns["label"], "label": [part[1] if len(part) > 2 else "" for part in parts]}
    return columns
