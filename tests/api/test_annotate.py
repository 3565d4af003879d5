import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openpyxl import Workbook
from scipy.special import rel_entr, softmax

import embedkit
from embedkit import EmbedkitError, Fit, Method
from embedkit.data.tables import guard, unguard, write_csv
from embedkit.store.answers import read_answers
from tests import makers
from tests.loop import answer, read_lines, save_lines, world

AWKWARD_IDS = ("007", "7", "1e5", "12345678901234567890", "12345678901234567891", "=1+1", "'=x", "3-4", 'é,"')


@pytest.fixture
def asked(tmp_path):
    """All hundred unlabelled rows, the awkward ids among them."""
    cache, truth = world(tmp_path / "data", ids=AWKWARD_IDS, classes=("01", "=Cat"), text="=cmd()")
    return cache, truth, embedkit.annotate(cache, 100, tmp_path / "todo.csv")


def given_classes(cache, sources, **options):
    answers = read_answers(cache, sources, **options)
    rows = answers.rows.take(answers.answered)
    return dict(zip(rows.ids, rows.labels.values(), strict=True))


@given(st.text("'=+-@\t\r 1.a") | st.text())
@example("'-1")
def test_a_guarded_cell_is_no_formula_and_comes_back(text):
    assert unguard(guard(text)) == text
    if guard(text).lstrip().startswith(tuple("=+-@")):
        float(text)


def test_numbers_stay_numbers_and_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.csv"
    write_csv(path, ["=h", "x", "y"], [["-1+2", -0.5, "-1"]])
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["x"], ([1 / x] for x in (1, 0)))
    assert path.read_text().splitlines() == ["'=h,x,y", "'-1+2,-0.5,-1"]
    assert list(tmp_path.iterdir()) == [path]


def test_it_asks_for_the_unlabelled_rows_where_early_checkpoints_disagree(tmp_path):
    cache, _ = world(tmp_path)
    features = cache.features
    blank = np.flatnonzero(~features.rows.labels.known)
    picked = embedkit.annotate(cache, 30, tmp_path / "todo.csv").ids
    assert len(set(picked)) == 30 and set(picked) < set(features.rows.ids[blank])
    final = softmax(features.head.logits(features.values[blank]), axis=1)
    for logits in features.early_logits.values():
        divergence = rel_entr(softmax(logits[blank], axis=1), final).sum(axis=1)
        assert set(features.rows.ids[blank[np.argsort(-divergence)[:5]]]) < set(picked)


def test_a_frozen_backbone_is_asked_through_dropout_on_a_linear_probe(tmp_path):
    cache, _ = world(tmp_path, with_model=False)
    asked = embedkit.annotate(cache, 10, tmp_path / "todo.csv")
    assert asked.picked_by == "dropout" and len(read_lines(asked.table)) == 10


def test_the_loop_lifts_the_worst_group(cli, tmp_path):
    cache, truth = world(tmp_path / "data", size=1500)
    status, printed, _ = cli("annotate", cache.path, "-n", 60)
    assert status == 0 and "--labels todo.csv" in printed and (tmp_path / "todo.html").exists()
    save_lines(
        tmp_path / "todo.csv",
        [line | {"label": truth[line["id"]]} for line in read_lines(tmp_path / "todo.csv")],
    )
    document = json.loads(
        cli("probe", cache.path, "-m", "erm,self", "--seeds", 1, "--labels", "todo.csv", "--json")[1]
    )
    erm, repaired = (result["test"]["worst_group_accuracy"] for result in document["results"])
    assert repaired > erm + 0.25
    assert document["cache"]["answers"] == 60
    assert document["recommendation"]["rows"] == 250  # the answered rows do not judge


def test_answered_rows_stay_in_the_pool_for_every_seed(asked):
    cache, truth, questions = asked
    answer(questions, truth)
    pools = []

    def watch(task):
        pools.append(set(cache.about.rows.ids[task.labels.with_class(task.partition.pool)]))
        return Fit(task.own_head())

    embedkit.probe(cache, Method("watch", "", watch), labels=questions.table)
    assert len(pools) == 3 and all(pool > set(questions.ids) for pool in pools)


def test_no_cell_of_the_list_is_a_formula(asked):
    cells = [cell for line in read_lines(asked[2].table) for cell in line.values()]
    assert "'=1+1" in cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)


def as_a_spreadsheet_holds(cell):
    with suppress(ValueError):
        return float(f"{float(cell):.15g}")
    return {"3-4": "04-Mar"}.get(cell, cell)


@pytest.mark.parametrize("form", ["plain", "semicolons", "workbook", "cp1252", "frame"])
def test_answers_survive_a_spreadsheet(asked, tmp_path, form):
    cache, truth, questions = asked
    lines = answer(questions, truth)
    skipped = [name for name in questions.ids if name not in AWKWARD_IDS][:30]
    lines = [
        {name: as_a_spreadsheet_holds(cell) for name, cell in line.items()}
        | {"label": "" if line["id"] in skipped else {"01": 1, "=Cat": " '=cat "}[line["label"]]}
        for line in reversed(lines)
    ]
    source, options = save_lines(tmp_path / "saved.csv", lines), {}
    if form == "semicolons":
        moved = [
            {" Label ": line["label"], "note": "", "ID": line["id"], "Key": line["key"]} for line in lines
        ]
        body = save_lines(source, moved, delimiter=";").read_text()
        source.write_text(f"\ufeffRound one;;;\n\n{body};;;\n")
    elif form == "workbook":
        book = Workbook()
        for cells in [list(lines[0]), *(list(line.values()) for line in lines)]:
            book.active.append(cells)
        book.save(source := tmp_path / "saved.xlsx")
    elif form == "cp1252":
        source.write_text(source.read_text(), encoding="cp1252")
        options = {"encoding": "cp1252"}
    elif form == "frame":
        source = pytest.importorskip("pandas").DataFrame(lines)
    expected = {name: truth[name] for name in questions.ids if name not in skipped}
    assert set(AWKWARD_IDS) < set(expected)
    assert given_classes(cache, source, **options) == expected


def test_a_table_of_ids_will_do_and_may_bring_attributes(asked, tmp_path):
    cache, _, _ = asked
    path = makers.write_csv(tmp_path / "own.csv", ["id", "label", "cue"], [["'=1+1", "01", "YES"]])
    answers = read_answers(cache, path)
    row = answers.rows.take(answers.answered)
    assert (list(row.ids), row.labels.values(), row.attributes["cue"].values()) == (["=1+1"], ["01"], ["yes"])
    assert not cache.about.rows.labels.known[answers.answered].any()


@pytest.mark.parametrize(
    ("header", "lines", "message"),
    [
        ("id,label", ["7,01"], r"row 2: the id '7' could also stand for '007'"),
        ("id,label", ["1.00E+05,01"], r"row 2: .* stand for '1e5'"),
        ("id,label", ["nobody,01"], r"row 2: .* no row with the id 'nobody'"),
        ("id,label", ["r599,01"], r"row 2: 'r599' is a test row"),
        ("id,label", ["3-4,=Cot"], r"row 2: Unknown label '=Cot'. Did you mean =Cat"),
        ("id,label", ["3-4,01", "3-4,=Cat"], r"row 3: '3-4' already has the label '01'"),
        ("id,label", ["r0,01", "r0,=Cat"], r"'r0' already has the label"),
        ("id,answer", ["3-4,01"], r"no column 'label'"),
        ("name,label", ["3-4,01"], r"no column 'id'"),
    ],
)
def test_doubtful_answers_are_refused_by_row(asked, tmp_path, header, lines, message):
    (tmp_path / "own.csv").write_text("\n".join([header, *lines]))
    with pytest.raises(EmbedkitError, match=message):
        embedkit.probe(asked[0], "erm", labels=tmp_path / "own.csv")


def test_a_column_sorted_alone_is_noticed(asked):
    cache, truth, questions = asked
    lines = answer(questions, truth)
    keys = sorted(line["key"] for line in lines)
    save_lines(questions.table, [line | {"key": key} for line, key in zip(lines, keys, strict=True)])
    with pytest.raises(EmbedkitError, match="sorted without the others"):
        read_answers(cache, questions.table)


def test_answers_belong_to_their_inputs_whatever_the_backbone(tmp_path):
    cache, truth = world(tmp_path / "a")
    answer(asked := embedkit.annotate(cache, 5, tmp_path / "todo.csv"), truth)
    assert len(given_classes(world(tmp_path / "b", width=8)[0], asked.table)) == 5
    with pytest.raises(EmbedkitError, match="made for another cache"):
        read_answers(world(tmp_path / "c", text="other")[0], asked.table)


def test_a_second_round_asks_for_new_rows_and_keeps_the_first(tmp_path):
    cache, truth = world(tmp_path / "data")
    embedkit.annotate(cache, 5, tmp_path / "one.csv")
    answer(first := embedkit.annotate(cache, 60, tmp_path / "one.csv"), truth)
    saved = first.table.read_bytes(), first.page.read_bytes()
    with pytest.raises(EmbedkitError, match="holds answers"):
        embedkit.annotate(cache, 10, first.table, labels=first.table)
    assert (first.table.read_bytes(), first.page.read_bytes()) == saved
    answer(second := embedkit.annotate(cache, 60, tmp_path / "two.csv", labels=first.table), truth)
    assert len(second.ids) == 40 and len(given_classes(cache, [first.table, second.table])) == 100
    with pytest.raises(EmbedkitError, match="no unlabelled row left"):
        embedkit.annotate(cache, 1, tmp_path / "three.csv", labels=[first.table, second.table])


@pytest.mark.parametrize("name", ["mine.csv", "mine.html"])
def test_a_strangers_file_is_not_written_over(tmp_path, name):
    (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(EmbedkitError, match="Choose another -o"):
        embedkit.annotate(world(tmp_path / "data")[0], 5, tmp_path / "mine.csv")
    assert (tmp_path / name).read_text() == "a,b\n1,2\n"


def test_moved_data_is_named_and_a_changed_picture_is_never_shown(cli, tmp_path):
    world(tmp_path / "old", "path", size=60)
    new = (tmp_path / "old").rename(tmp_path / "new")
    status, _, message = cli("annotate", new / "cache.h5")
    assert status == 1 and "--data" in message and not (tmp_path / "todo.csv").exists()
    assert cli("annotate", new / "cache.h5", "--ids-only")[0] == 0 and not (tmp_path / "todo.html").exists()
    assert cli("annotate", new / "cache.h5", "--data", new)[0] == 0
    (new / "text 20.png").write_bytes((new / "text 22.png").read_bytes())
    status, _, message = cli("annotate", new / "cache.h5", "--data", new)
    assert status == 1 and "'r20' are gone or have changed" in message
