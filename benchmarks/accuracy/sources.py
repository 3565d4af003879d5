"""Building each source's cache once, and each task's features from it."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import embedkit
from benchmarks.accuracy.cut import Records, cut_rows
from benchmarks.accuracy.pictures import FASHION_FILES, draw
from benchmarks.accuracy.tasks import MNLI, PACS, WATERBIRDS, Cut, Drawn, Source
from embedkit.core.features import Features
from embedkit.core.rows import SPLITS
from embedkit.core.sampling import stream

ATTRIBUTES = {PACS: "style", MNLI: "negation", WATERBIRDS: "place"}


@dataclass(frozen=True)
class Folders:
    data: Path | None
    fashion: Path
    work: Path
    waterbirds: Path | None = None

    def lacks(self, source: Source) -> str | None:
        """What the user must supply before this source can be built."""
        data = source.data
        if data == WATERBIRDS:
            return None if self.waterbirds else "needs --waterbirds, the folder of its metadata.csv"
        if isinstance(data, str):
            found = self.data and (self.data / data / "manifest.csv").is_file()
            return None if found else f"needs --data, a folder that holds {data}/manifest.csv"
        if data.dataset == "fashion" and not all((self.fashion / name).is_file() for name in FASHION_FILES):
            return f"needs Fashion-MNIST in {self.fashion}: install dataset-fashion-mnist, or give --fashion"
        return None


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _write(path: Path, records: Records) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    partial.replace(path)


def _for_training(records: Records, cut: Cut) -> Records:
    """The cut's train rows under its classes, then every row of another original, for tasks to draw from."""
    drawn, rows = cut_rows(records, cut, 0, keep_train=False)
    train = set(drawn[rows.in_split("train")].tolist())
    spent = {records[row]["origin"] for row in train}
    merged = {part: name for name in cut.classes for part in name.split("+")}
    return [
        {**record, "label": merged[record["label"]], "split": SPLITS[0 if row in train else 1 + row % 2]}
        for row, record in enumerate(records)
        if row in train or record["origin"] not in spent
    ]


def _waterbirds(folder: Path) -> Records:
    """With a fifth of train in place of the official val, whose groups are balanced."""
    records = [record for record in _read(folder / "metadata.csv") if record["split"] != "1"]
    moved = stream(0, "val").random(len(records)) < 0.2
    return [
        {
            "path": str(folder.absolute() / record["img_filename"]),
            "label": ("landbird", "waterbird")[int(record["y"])],
            "place": ("land", "water")[int(record["place"])],
            "split": "test" if record["split"] == "2" else "val" if to_val else "train",
        }
        for record, to_val in zip(records, moved, strict=True)
    ]


def _manifest(source: Source, folders: Folders) -> Path:
    if source.data == WATERBIRDS:
        assert folders.waterbirds
        _write(manifest := folders.work / "waterbirds.csv", _waterbirds(folders.waterbirds))
        return manifest
    if isinstance(source.data, str):
        assert folders.data
        return folders.data / source.data / "manifest.csv"
    manifest = folders.work / source.data.name / "manifest.csv"
    if not manifest.exists():
        _write(manifest, draw(source.data, folders.fashion, manifest.parent))
    if not source.cut:
        return manifest
    _write(training := manifest.with_stem(source.name), _for_training(_read(manifest), source.cut))
    return training


def build(source: Source, folders: Folders) -> tuple[Features, Records]:
    """The source's features, and its manifest's record of each row."""
    manifest, cache = _manifest(source, folders), folders.work / f"{source.name}.h5"
    if not cache.exists():
        attributes = ["cue" if isinstance(source.data, Drawn) else ATTRIBUTES[source.data]]
        backbone: str | Path = source.backbone
        size = {"image_size": source.image_size} if source.image_size else {}
        if source.epochs:
            # Crops and flips would turn one digit into another.
            augment = {"augment": "none"} if isinstance(source.data, Drawn) else {}
            backbone = folders.work / source.name
            options = {"epochs": source.epochs, **size, **augment}
            embedkit.train(manifest, source.backbone, backbone, attributes=attributes, **options)
        embedkit.extract(manifest, backbone, cache, attributes=attributes, **({} if source.epochs else size))
    features, records = embedkit.open_cache(cache).features, _read(manifest)
    if len(records) != len(features.rows):
        raise embedkit.EmbedkitError(f"{cache} does not match {manifest}. Delete the cache.")
    return features, records


def task_features(features: Features, records: Records, cut: Cut | None, seed: int) -> Features:
    """A task's rows in memory, with all their labels. Each seed draws them afresh."""
    if cut is None:
        return replace(features, values=features.values[np.arange(len(records))])
    drawn, rows = cut_rows(records, cut, seed, keep_train=features.head is not None)
    head = features.head
    if head:
        named = [
            features.rows.labels.codes[drawn][rows.labels.codes == k][0] for k in range(len(cut.classes))
        ]
        head = embedkit.Head(head.weight[named], head.bias[named])
    return Features(features.values[drawn], rows, head)
