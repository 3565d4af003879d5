"""A manifest as people save it gives the clean file's result, or a message that names the cause."""

import csv
import io
import json
import unicodedata

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedkit import Data, EmbedkitError
from embedkit.data.columns import MOST_CLASSES
from embedkit.data.reading import read_manifest

HEADER = ["id", "text", "label", "attribute", "split"]
ROWS = [
    ["007", 'She said "no", twice', "NA", "café", "train"],
    ["7", "two\nlines; one\tcell", "007", "北京", "val"],
    ["1.10", "", "NA", "", "test"],
    ["1.1", "nan", "", "café", "val"],
]


def contents(source, **options):
    manifest = read_manifest(Data(source, **options))
    rows = manifest.rows
    splits = [("train", "val", "test")[code] for code in rows.splits]
    columns = (
        rows.ids,
        [text for (text,) in manifest.inputs],
        rows.labels.values(),
        rows.attributes["attribute"].values(),
        splits,
    )
    return [list(row) for row in zip(*columns, strict=True)]


def as_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def saved(folder, text, name="m.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def with_splits(*names):
    return as_csv([HEADER, *([*row[:4], name] for row, name in zip(ROWS, names, strict=True))])


SPELLINGS = {
    "clean": as_csv(),
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "CRLF": as_csv().replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + as_csv(),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "title": "Reviews, with a label each\nExported in May\n\n" + as_csv(delimiter=";"),
    "separator line": "sep=;\n" + as_csv(delimiter=";"),
    "empty rows": as_csv([[], HEADER, [""] * 5, *ROWS[:2], [], [" "], *ROWS[2:], [""] * 5]),
    "header's case and spaces": as_csv([["ID", " Text", "LABEL ", "Attribute", "Split"], *ROWS]),
    "spare columns": as_csv([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "header repeated": as_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "spaces around values": as_csv(
        [HEADER, *([f" {row[0]}", row[1], f"{row[2]} ", *row[3:]] for row in ROWS)]
    ),
    "decomposed accents": unicodedata.normalize("NFD", as_csv()),
    "split words": with_splits("Training", "Validation", "TEST", "dev"),
    "split numbers": with_splits("0", "1", "2.0", "valid"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_spellings_give_the_clean_result(spelling, tmp_path):
    assert contents(saved(tmp_path, SPELLINGS[spelling])) == ROWS


def test_other_formats_give_the_clean_result(tmp_path):
    records = [{key: value or None for key, value in zip(HEADER, row, strict=True)} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "m.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet()
    for row in (["A title"], [], HEADER, *ROWS):
        sheet.append(row)
    book.save(tmp_path / "m.xlsx")
    lines = saved(tmp_path, "\n".join(map(json.dumps, records)), "m.jsonl")
    for source in (
        tmp_path / "m.parquet",
        tmp_path / "m.xlsx",
        lines,
        pa.Table.from_pylist(records),
        pd.DataFrame(records),
    ):
        assert contents(source) == ROWS


def test_whole_numbers_held_as_floats_are_whole_labels():
    assert read_manifest(Data(pd.DataFrame({"label": [10, 2, None]}))).rows.labels.values() == ["10", "2", ""]
    assert read_manifest(Data(pd.DataFrame({"label": [10, 2, 1]}))).rows.classes == ("1", "2", "10")


words = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=30)


@given(
    st.lists(st.tuples(words, st.sampled_from(["NA", "007", "7", "é", "a,b"])), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "My data\n\n"]),
)
def test_any_text_survives_any_dialect(tmp_path, examples, separator, ending, above):
    rows = [[str(index), text, label, "x", "val"] for index, (text, label) in enumerate(examples)]
    assert (
        contents(saved(tmp_path, above + as_csv([HEADER, *rows], delimiter=separator, lineterminator=ending)))
        == rows
    )


def test_quotes_in_a_tsv_that_never_quotes_are_text(tmp_path):
    for texts in (['"An open quote', 'closed later"', "plain"], ['"Hello," she said', "plain"]):
        path = saved(tmp_path, "\n".join(["text\tlabel", *(f"{text}\ta" for text in texts)]), "m.tsv")
        assert [text for (text,) in read_manifest(Data(path)).inputs] == texts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\na,Cat\nb,dog\nc,cat", "row 4: label 'cat' looks like 'Cat' in row 2. Spell them alike"),
        ("text,label\na,good\nb,good.", "row 3: label 'good.' looks like 'good'"),
        ("text,label\na,1\nb,1.0", "row 3: label '1.0' looks like '1'"),
        ("id,text,label\n5,a,x\n5,b,y", "row 3: the id '5' is also in row 2"),
        ("path,label\na.png,x\n\na.png,y", "row 4: the path 'a.png' is also in row 2"),
        (
            "text,label,split\na,x,train\nb,y,holdout",
            "row 3: the split is 'holdout'. Write train, val or test",
        ),
        ("text,label,split\na,x,train\nb,y,", "row 3: the split is ''"),
        (
            "text,kind\na,x",
            "no column 'label'; its columns are 'text', 'kind'. Name the class column with --label-column",
        ),
        ("text,label\nwell, then,x", "row 2: 3 cells under a header of 2"),
        ('text,label\na,x\n"never closed,x\nb,y', "row 3: .* Close the quote"),
        ("text,label,Label\na,x,y", "2 columns named 'label'"),
        ("path,label\n,x", "row 2: the path is empty"),
        ("path,text,label\na.png,a,x", "--path-column path or --text-column text"),
        ("text,label\n", "no rows"),
        ("", "is empty"),
        (
            "text,label,attribute\n" + "".join(f"a,x,{n}\n" for n in range(3000)),
            "'attribute' has 3,000 different values.*bin",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_files_get_a_message_with_the_file_the_row_and_the_mend(text, message, tmp_path):
    with pytest.raises(EmbedkitError, match=rf"m\.csv.*{message}"):
        read_manifest(Data(saved(tmp_path, text)))


def test_limits_on_classes_and_on_a_cells_length(tmp_path):
    with pytest.raises(EmbedkitError, match="the limit is 10,000"):
        read_manifest(Data(saved(tmp_path, "label\n" + "\n".join(map(str, range(MOST_CLASSES + 1))))))
    with pytest.raises(EmbedkitError, match=r"row 2: .* at most 10,000,000 characters"):
        read_manifest(Data(saved(tmp_path, "text,label\n" + "a" * 10_000_001 + ",x")))


def test_another_encoding_is_asked_for_and_never_guessed(tmp_path):
    path = saved(tmp_path, "text,label\na,x\nb,café", encoding="cp1252")
    with pytest.raises(EmbedkitError, match=r"row 3: .*--encoding"):
        read_manifest(Data(path))
    assert read_manifest(Data(path, encoding="cp1252")).rows.classes == ("café", "x")


def test_columns_can_be_named(tmp_path):
    path = saved(tmp_path, "Premise,Hypothesis,Gold Label,genre\na,b,x,fiction")
    manifest = read_manifest(
        Data(path, ["Genre"], {"text": "premise", "text_pair": "hypothesis", "label": "gold_label"})
    )
    assert (manifest.inputs, manifest.rows.classes, manifest.rows.attributes["Genre"].names) == (
        [("a", "b")],
        ("x",),
        ("fiction",),
    )
    with pytest.raises(EmbedkitError, match=r"no column 'style'.*--attribute"):
        read_manifest(Data(path, ["style"], {"label": "gold_label"}))


def test_windows_separators_and_either_spelling_of_accents_find_the_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / unicodedata.normalize("NFD", "é.png")).write_bytes(b"x")
    manifest = read_manifest(Data(saved(tmp_path, "path,label\nsub\\é.png,x")))
    assert (manifest.rows.ids.tolist(), manifest.digests()[1]) == (["sub/é.png"], {})


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_class_folders_pass_over_what_systems_drop_there(tmp_path):
    touch(tmp_path, "cat/1.JPG", "cat/more/2.png", "dog/3.webp", "README.md", "dog/notes.json", "dog/LICENSE")
    touch(
        tmp_path,
        ".DS_Store",
        "cat/._1.JPG",
        "dog/Thumbs.db",
        "dog/desktop.ini",
        "__MACOSX/cat/1.JPG",
        ".ipynb_checkpoints/1.png",
    )
    rows = read_manifest(Data(tmp_path)).rows
    assert (rows.ids.tolist(), rows.labels.values()) == (
        ["cat/1.JPG", "cat/more/2.png", "dog/3.webp"],
        ["cat", "cat", "dog"],
    )


def test_folders_by_split_and_of_texts(tmp_path):
    touch(tmp_path, "Train/neg/1.txt", "valid/pos/2.txt", "test/neg/3.txt")
    manifest = read_manifest(Data(tmp_path))
    assert (manifest.rows.splits.tolist(), manifest.rows.labels.values()) == (
        [0, 2, 1],
        ["neg", "neg", "pos"],
    )
    assert manifest.inputs[0] == ("Train/neg/1.txt",)
