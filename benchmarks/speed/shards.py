"""Extraction of the same pictures as files, as Parquet shards and as tar shards, start-up included."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed import inputs
from benchmarks.speed.measure import Bench, command, heading, ratio, row, seconds
from embedkit import Data, open_cache
from embedkit.data.reading import read_manifest

SHARD_ROWS, GROUP_ROWS = 2000, 100  # the second is usual for pictures on the Hugging Face Hub
MODEL, REPEATS = "resnet18.tv_in1k", 2

Records = list[dict[str, str]]


def _write_parquet(path: Path, folder: Path, records: Records) -> None:
    cells = [
        own | {"image": {"bytes": (folder / own["path"]).read_bytes(), "path": own["path"]}}
        for own in records
    ]
    pq.write_table(pa.Table.from_pylist(cells).drop_columns("path"), path, row_group_size=GROUP_ROWS)


def _write_tar(path: Path, folder: Path, records: Records) -> None:
    with tarfile.open(path, "w") as archive:
        for own in records:
            archive.add(folder / own["path"], own["path"])
            about = json.dumps({name: cell for name, cell in own.items() if name != "path"}).encode()
            member = tarfile.TarInfo(str(Path(own["path"]).with_suffix(".json")))
            member.size = len(about)
            archive.addfile(member, io.BytesIO(about))


def _sources(bench: Bench, count: int) -> dict[str, Path]:
    manifest = inputs.pictures(bench, count)
    records, sources = list(csv.DictReader(manifest.read_text().splitlines())), {"files": manifest}
    for name, write in (("Parquet", _write_parquet), ("tar", _write_tar)):
        sources[name] = folder = bench.work / f"{name.lower()}-{count}"
        folder.mkdir(exist_ok=True)
        for number, start in enumerate(range(0, count, SHARD_ROWS)):
            write(
                folder / f"{number:05}.{name.lower()}", manifest.parent, records[start : start + SHARD_ROWS]
            )
    return sources


def shards(bench: Bench, sizes: tuple[int, ...] = (500, 2000)) -> None:
    columns = ("Listing and digests, s", "`extract`, s", "Against files", "Peak MB", "Largest difference")
    heading("Shards (ResNet-18)", "Pictures", "Stored as", *columns)
    model, output = inputs.timm_model(bench, MODEL), bench.work / "shards.h5"
    for count in map(bench.rows, sizes):
        files = None
        for name, source in _sources(bench, count).items():
            listing = seconds(lambda source=source: read_manifest(Data(source)).digests(), REPEATS)
            costs = []
            for _ in range(REPEATS):
                output.unlink(missing_ok=True)
                costs.append(
                    command(
                        "extract",
                        source,
                        "-b",
                        model,
                        "-o",
                        output,
                        "--device",
                        bench.device,
                        "--allow-overlap",
                    )
                )
            cost, features = min(costs), open_cache(output).values[:]
            files = files or (cost.seconds, features)
            difference = f"{np.abs(features - files[1]).max():.1g}"
            row(
                f"{count:,}",
                name,
                listing,
                cost.seconds,
                ratio(cost.seconds / files[0]),
                cost.peak_megabytes,
                difference,
            )
