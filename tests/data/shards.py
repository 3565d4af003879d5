"""The rows of a picture manifest, written again as Parquet and tar shards."""

import csv
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

CLASSES = ["across", "down"]


def records_of(manifest):
    """In the order in which a folder lists the splits."""
    rows = sorted(csv.DictReader(manifest.read_text().splitlines()), key=lambda row: row["split"])
    return [row | {"bytes": (manifest.parent / row["path"]).read_bytes()} for row in rows]


def with_class_names(table, **names):
    features = {column: {"names": own, "_type": "ClassLabel"} for column, own in names.items()}
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(path, records, **options):
    columns = {
        "image": [{"bytes": row["bytes"], "path": row["path"]} for row in records],
        "label": [CLASSES.index(row["label"]) for row in records],
        "tint": [row["tint"] for row in records],
    }
    pq.write_table(
        with_class_names(pa.table(columns), label=CLASSES), path, **{"row_group_size": 7} | options
    )
    return path


def write_files_as_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_tar(path, records):
    files = []
    for row in records:
        stem = row["path"].partition(".")[0]
        about = json.dumps({"tint": row["tint"]}).encode()
        files += [
            (row["path"], row["bytes"]),
            (f"{stem}.cls", row["label"].encode()),
            (f"{stem}.json", about),
        ]
    return write_files_as_tar(path, files)


def write_shards(folder, records, suffix):
    """Two shards for each split."""
    folder.mkdir(parents=True)
    for split in ("train", "val", "test"):
        own = [row for row in records if row["split"] == split]
        for number, part in enumerate((own[:10], own[10:])):
            write = write_parquet if suffix == "parquet" else write_tar
            write(folder / f"{split}-0000{number}-of-00002.{suffix}", part)
    return folder
