"""Tiny copies of the benchmarks, in each layout that people have them in. Their counts are not the known ones."""

import json
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from tests.makers import WORDS, write_csv

# The first layout of each is the default.
LAYOUTS = {
    "waterbirds": ("original", "wilds"),
    "celeba": ("torchvision", "original", "kaggle", "wilds", "group-dro", "dfr", "labonte"),
    "civilcomments": ("wilds", "bare"),
    "civilcomments-wilds": ("wilds", "bare"),
    "multinli": ("raw", "group-dro", "labonte"),
}
IDENTITIES = ("male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white")
NLI_CLASSES = ("contradiction", "entailment", "neutral")
FILLER = WORDS[:8]


def miniature(name, folder, layout=None):
    """Write a miniature under `folder` and return that: DATA is `name:folder`, with `check_counts=False`."""
    layout = layout or LAYOUTS[name][0]
    assert layout in LAYOUTS[name], f"{name} has the layouts {LAYOUTS[name]}"
    write = {"waterbirds": _waterbirds, "celeba": _celeba, "multinli": _multinli}.get(name, _civilcomments)
    write(Path(folder), layout, np.random.default_rng(0))
    return Path(folder)


def group_size(label, attribute, split):
    """In train the attribute mostly follows the class. Every group has at least 16 val rows."""
    return ((12 + 2 * label if label % 2 == attribute else 3), 16 + label, 8 + attribute)[split]


def examples(classes=2):
    """Class, attribute and split of each row, shuffled."""
    cells = product(range(classes), range(2), range(3))
    rows = [cell for cell in cells for _ in range(group_size(*cell))]
    return [rows[index] for index in np.random.default_rng(1).permutation(len(rows))]


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _picture(path, label, attribute, rng):
    pixels = rng.integers(0, 60, (44, 36, 3))
    pixels[..., 2 * attribute] += 90
    (pixels.swapaxes(0, 1) if label else pixels)[::4] += 100
    Image.fromarray(pixels.astype(np.uint8)).save(_made(path.parent) / path.name, quality=90)


def _words(rng):
    return " ".join(rng.choice(FILLER, rng.integers(6, 14)))


def _waterbirds(folder, layout, rng):
    folder = _made(
        folder / {"original": "waterbird_complete95_forest2water2", "wilds": "waterbirds_v1.0"}[layout]
    )
    lines = []
    for number, (label, place, split) in enumerate(examples(), 1):
        name = f"{('002.Land_Bird', '001.Water_Bird')[label]}/Bird_{number:04}.jpg"
        _picture(folder / name, label, place, rng)
        lines.append(
            [number, name, label, split, place, f"/{('f/forest', 'o/ocean')[place]}/{number:08}.jpg"]
        )
    write_csv(
        folder / "metadata.csv", ["img_id", "img_filename", "y", "split", "place", "place_filename"], lines
    )
    if layout == "wilds":
        (folder / "RELEASE_v1.0.txt").write_text("A miniature.\n")


def _celeba(folder, layout, rng):
    folder /= {"kaggle": "", "original": "", "wilds": "celebA_v1.0", "group-dro": "celebA/data"}.get(
        layout, "celeba"
    )
    pictures = {"kaggle": "img_align_celeba/", "original": "Img/"}.get(layout, "") + "img_align_celeba"
    rows = [(f"{number:06}.jpg", *row) for number, row in enumerate(examples(), 1)]
    for name, blond, male, _ in rows:
        _picture(folder / pictures / name, blond, male, rng)
    if layout in ("dfr", "labonte"):
        lines = [
            [at, at, f"img_align_celeba/{name}", y, split, male]
            for at, (name, y, male, split) in enumerate(rows)
        ]
        file = "metadata.csv" if layout == "dfr" else "celeba_metadata.csv"
        write_csv(folder / file, ["", "img_id", "img_filename", "y", "split", "place"], lines)
        return
    names = [
        {0: "5_o_Clock_Shadow", 9: "Blond_Hair", 20: "Male", 39: "Young"}.get(at, f"Trait_{at}")
        for at in range(40)
    ]
    signs = rng.choice([-1, 1], (len(rows), 40))
    signs[:, [9, 20]] = [[2 * blond - 1, 2 * male - 1] for _, blond, male, _ in rows]
    traits = [[row[0], *values] for row, values in zip(rows, signs.tolist(), strict=True)]
    splits = [[name, split] for name, _, _, split in rows]
    if layout not in ("torchvision", "original"):
        write_csv(folder / "list_attr_celeba.csv", ["image_id", *names], traits)
        write_csv(folder / "list_eval_partition.csv", ["image_id", "partition"], splits)
        return
    lists, partitions = (folder / "Anno", folder / "Eval") if layout == "original" else (folder, folder)
    body = "".join(name + "".join(f" {sign:2}" for sign in values) + "\n" for name, *values in traits)
    (_made(lists) / "list_attr_celeba.txt").write_text(f"{len(rows)}\n{' '.join(names)} \n{body}")
    (_made(partitions) / "list_eval_partition.txt").write_text(
        "".join(f"{name} {split}\n" for name, split in splits)
    )


def _civilcomments(folder, layout, rng):
    """Shares lie on both sides of the threshold, and on it. Two texts are empty, and many span lines."""
    folder = _made(folder / "civilcomments_v1.0" if layout == "wilds" else folder)
    lines, seen = [], {}
    for index, (toxic, identity, split) in enumerate(examples()):
        turn = seen[toxic, identity, split] = seen.get((toxic, identity, split), -1) + 1
        # Six identities a comment, in rotation, so that each has a dozen val rows of either class.
        mentioned = {(6 * turn + step) % 8 for step in range(6)} if identity else ()
        shares = [rng.choice((0.5, 1.0) if at in mentioned else (0.0, 0.4)) for at in range(8)]
        text = f'{_words(rng)},\n"{("short", "long")[identity]}" {("good", "bad")[toxic]}'
        text = "" if (toxic, identity, turn) == (0, 0, 0) and split != 1 else text
        toxicity = rng.choice((0.5, 0.9) if toxic else (0.0, 0.49))
        others = [
            float(not identity),
            int(identity or turn % 4 == 0),
        ]  # both differ from the eight identities
        lines.append(
            [
                index,
                600_000 + index,
                text,
                ("train", "val", "test")[split],
                "2016-11-26",
                toxicity,
                *shares,
                *others,
            ]
        )
    header = [
        "",
        "id",
        "comment_text",
        "split",
        "created_date",
        "toxicity",
        *IDENTITIES,
        "other_religion",
        "identity_any",
    ]
    write_csv(folder / "all_data_with_identities.csv", header, lines)
    if layout == "wilds":
        (folder / "RELEASE_v1.0.txt").write_text("A miniature.\n")


def _multinli(folder, layout, rng):
    """The dev files hold pairs without a gold label, which the split leaves out."""
    folder = _made(folder if layout == "raw" else folder / "multinli")
    rows, parts, lines = examples(3), {"train": [], "dev_matched": [], "dev_mismatched": []}, []
    for index, (label, negation, split) in enumerate(rows):
        part = (
            "train"
            if index < len(rows) - 40
            else "dev_matched"
            if index < len(rows) - 20
            else "dev_mismatched"
        )
        pair = {"genre": ("fiction", "travel")[index % 2], "pairID": f"{index}e", "sentence1": _words(rng)}
        if part != "train" and index % 7 == 0:
            parts[part].append(pair | {"gold_label": "-", "sentence2": "never"})
        lines.append([sum(map(len, parts.values())), label, negation, split])
        second = f"{('not', 'Never,')[negation]} {('bad', 'good', 'long')[label]}."
        parts[part].append(pair | {"gold_label": NLI_CLASSES[label], "sentence2": second})
    for part, pairs in parts.items():
        text = "".join(json.dumps(pair, sort_keys=True) + "\n" for pair in pairs)
        (_made(folder / "multinli_1.0") / f"multinli_1.0_{part}.jsonl").write_text(text)
    beside = _made(folder / "data" if layout == "group-dro" else folder)
    write_csv(beside / "metadata_random.csv", ["", "gold_label", "sentence2_has_negation", "split"], lines)
    if layout != "raw":
        tokens = _made(folder / "glue_data/MNLI" if layout == "group-dro" else folder)
        (tokens / "cached_train_bert-base-uncased_128_mnli").write_text("Pickles are never opened.")
