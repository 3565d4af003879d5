"""Waterbirds and CelebA, in the layouts of their authors, torchvision, Kaggle, WILDS, group_DRO and DFR."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from embedkit.data.benchmarks.layout import OFFICIAL_FILE, BenchmarkFolder, extra_columns, from_zero, named
from embedkit.data.tables import Table, plain_name, read_table
from embedkit.errors import EmbedkitError

WATERBIRDS_PLACES = (
    "waterbird_complete95_forest2water2",
    "waterbirds_v1.0",
    "cub/data/waterbird_complete95_forest2water2",
)

CELEBA_PLACES = ("celebA_v1.0", "celebA/data", "data", "celeba-dataset", "Anno", "Eval")
ATTRIBUTE_LISTS = ("list_attr_celeba.txt", "list_attr_celeba.csv")
PARTITION_LISTS = ("list_eval_partition.txt", "list_eval_partition.csv")
DFR_TABLES = ("celeba_metadata.csv", "metadata.csv")
PICTURES = "img_align_celeba"
NAME, LABEL, ATTRIBUTE, SPLIT = "image_id", "Blond_Hair", "Male", "partition"


def read_waterbirds(copy: BenchmarkFolder) -> tuple[Table, Path]:
    """Return the table of Waterbirds, and the folder that its picture paths are relative to.

    Args:
        copy: A folder with `metadata.csv`.

    Raises:
        EmbedkitError: If that file is missing or malformed.
    """
    path = copy.require(["metadata.csv"], WATERBIRDS_PLACES)
    return _read_metadata(copy, path), path.parent


def _read_metadata(copy: BenchmarkFolder, path: Path) -> Table:
    """Read a table of `img_filename`, `y`, `place` and `split`. DFR's authors wrote one for CelebA too."""
    table = read_table(path, ["img_filename", "y", "place", "split", *copy.extra], copy.encoding)
    ((attribute, values),) = copy.benchmark.attributes.items()
    columns = {
        **extra_columns(copy, table),
        "path": table.require("img_filename", OFFICIAL_FILE),
        "label": named(table, "y", from_zero(copy.benchmark.classes)),
        attribute: named(table, "place", from_zero(values)),
        "split": table.require("split", OFFICIAL_FILE),
    }
    return replace(table, columns=columns)


def read_celeba(copy: BenchmarkFolder) -> tuple[Table, Path]:
    """Return the table of CelebA, and the folder that its picture paths are relative to.

    Args:
        copy: A folder with the lists of attributes and partitions, or with DFR's table.

    Raises:
        EmbedkitError: If those files are missing or malformed.
    """
    path = copy.find(ATTRIBUTE_LISTS, CELEBA_PLACES) or copy.require(
        [*ATTRIBUTE_LISTS, *DFR_TABLES], CELEBA_PLACES
    )
    table = _read_metadata(copy, path) if path.name in DFR_TABLES else _from_lists(copy, path)
    # Bare names give a row the same id in every layout.
    names = [name.rpartition("/")[2] for name in table.columns["path"]]
    return replace(table, columns=table.columns | {"path": names}), _picture_folder(path.parent)


def _picture_folder(beside: Path) -> Path:
    # Kaggle nests it twice. The authors' own drive keeps it in Img, and the lists in Anno and Eval.
    folders = [beside / PICTURES / PICTURES, beside / PICTURES, beside.parent / "Img" / PICTURES]
    return next(filter(Path.is_dir, folders), beside / PICTURES)


def _from_lists(copy: BenchmarkFolder, path: Path) -> Table:
    table = _read_list(path, [NAME, LABEL, ATTRIBUTE, *copy.extra], copy.encoding)
    ((attribute, values),) = copy.benchmark.attributes.items()
    columns = {
        **{name: named(table, name, _signs(("no", "yes"))) for name in extra_columns(copy, table)},
        "path": table.require(NAME, OFFICIAL_FILE),
        "label": named(table, LABEL, _signs(copy.benchmark.classes)),
        attribute: named(table, ATTRIBUTE, _signs(values)),
        "split": _splits(copy, table),
    }
    return replace(table, columns=columns)


def _signs(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(("-1", "1"), names, strict=True))


def _splits(copy: BenchmarkFolder, pictures: Table) -> list[str]:
    """Each picture's split, joined by its name."""
    table = _read_list(
        copy.require(PARTITION_LISTS, CELEBA_PLACES), [NAME, SPLIT], copy.encoding, [NAME, SPLIT]
    )
    codes = named(table, SPLIT, {code: code for code in "012"})
    splits = dict(zip(table.require(NAME, OFFICIAL_FILE), codes, strict=True))
    names = pictures.columns[NAME]
    try:
        return [splits[name] for name in names]
    except KeyError as error:
        (name,) = error.args
        raise EmbedkitError(
            f"{pictures.where(names.index(name))}: {name!r} has no row in {table.source}. {OFFICIAL_FILE}"
        ) from None


def _read_list(path: Path, wanted: Sequence[str], encoding: str, header: Sequence[str] = ()) -> Table:
    """Read a CSV, or the original format: space-separated, under a count and names unless `header` is given."""
    if path.suffix == ".csv":
        return read_table(path, wanted, encoding)
    with path.open(encoding=encoding, errors="replace") as file:
        lines = ((number, line.lstrip("\ufeff").split()) for number, line in enumerate(file, 1))
        filled = (line for line in lines if line[1])
        header = header or [NAME, *next((cells for _, cells in filled if len(cells) > 1), ())]
        known = {plain_name(name): place for place, name in enumerate(header)}
        places = {name: known[plain_name(name)] for name in wanted if plain_name(name) in known}
        columns: dict[str, list[str]] = {name: [] for name in places}
        numbers = []
        for number, cells in filled:
            if len(cells) != len(header):
                raise EmbedkitError(
                    f"{path}, row {number}: {len(cells)} cells where {len(header)} belong. {OFFICIAL_FILE}"
                )
            numbers.append(number)
            for name, place in places.items():
                columns[name].append(cells[place])
    return Table(str(path), tuple(header), columns, numbers)
