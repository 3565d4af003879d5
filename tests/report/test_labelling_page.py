"""The labelling page, in Chromium and Firefox."""

import csv
import io
import uuid

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import embedkit
from embedkit.data.manifest import Data
from embedkit.inputs.base import Example
from embedkit.report.labelling import Prompt, labelling_page
from embedkit.store.answers import read_answers
from tests import makers
from tests.loop import MARKUP, read_lines, world
from tests.report.browsers import wait_for

PETS = ("cat", "dog", "eel")
MANY = ("bobcat", "cattle", "cat", *(f"kind {number}" for number in range(25)))
CAT, DOG = (f"#classes button:nth-child({place})" for place in (1, 2))
# The page's timers fire only when a test lets time pass, so "at once" means the same on a slow machine.
STOPPED_CLOCK = """
    let now = 0, timers = [];
    window.setTimeout = (act, delay) => timers.push({ act, due: now + delay });
    window.pass = (time) => {
        now += time;
        const due = timers.filter((timer) => timer.due <= now);
        timers = timers.filter((timer) => timer.due > now);
        due.forEach((timer) => timer.act());
    };
"""
READY = (
    "document.getElementById('classes').ariaDisabled === 'false' || !document.getElementById('end').hidden"
)


@pytest.fixture
def write(tmp_path):
    """Writes a page. Its rows' keys are new in each test, so that no test meets another's answers."""
    salt = uuid.uuid4().hex

    def write_page(rows=range(4), classes=PETS, name="todo", texts=None, picture=None, **prompt):
        examples = [
            Example(f"cat/{row}.png", str(picture))
            if picture
            else Example(str(row), None, texts or (f"text {row}",))
            for row in rows
        ]
        lines = [
            [f"{salt}{row}", item.id, "", f"kept, {row}"] for row, item in zip(rows, examples, strict=True)
        ]
        header, path = ["key", "id", "label", "extra"], tmp_path / f"{name}.html"
        path.write_text(
            labelling_page(examples, Prompt("label", classes, **prompt), header, lines, "todo.csv"), "utf-8"
        )
        return path

    return write_page


@pytest.fixture
def start(visit):
    """Opens a page with its clock stopped, and looks at the first row."""
    return lambda path, before="", **size: look(visit(path, before=STOPPED_CLOCK + before, **size))


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (600, 400), "teal").save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def look(page):
    wait_for(lambda: page.run(f"pass(1000); return {READY}"))
    return page


def press(page, *keys):
    """Press keys at a person's pace."""
    for key in keys:
        page.press(key)
        look(page)


def send_key(page, **event):
    """WebDriver types on a US layout, and not every driver repeats a key. Returns whether the page let it pass."""
    options = {"bubbles": True, "cancelable": True, **event}
    return page.run(
        "return document.activeElement.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))", options
    )


def saved(page, start=None):
    lines = list(
        csv.DictReader(io.StringIO(page.download("todo.csv", start).decode("utf-8-sig"), newline=""))
    )
    assert all(line["extra"].startswith("kept, ") for line in lines)
    return [line["label"] for line in lines]


def inside(inner, outer):
    return inner["top"] >= outer["top"] - 1 and inner["bottom"] <= outer["bottom"] + 1


def warns_on_leaving(page):
    return not page.run("return dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_the_saved_file_is_read_back_and_markup_stays_text(start, tmp_path):
    ids, classes = ["=1+1", "007", MARKUP, 'a,"b"', "é\nü"], ("=SUM(A1)", MARKUP)
    cache, _ = world(tmp_path, ids=ids, classes=classes, text=f"={MARKUP}", size=30)
    asked = embedkit.annotate(cache, 5, tmp_path / "todo.csv", question=MARKUP, explain={classes[0]: MARKUP})
    written, page = read_lines(asked.table), start(asked.page)
    assert page.text("#question") == page.text("#classes small") == MARKUP
    assert page.text("#row").startswith(f"={MARKUP}") and page.texts("#classes bdi") == list(classes)
    press(page, "1", "2", Keys.RIGHT, "1", Keys.LEFT, "2", "1", Keys.LEFT, Keys.DELETE)
    assert page.count("b, img") == 0 and page.text("#status") == "3 of 5 labelled. Not downloaded yet."
    asked.table.write_bytes(page.download("todo.csv"))
    rows = read_answers(cache, asked.table).rows
    answers = dict(zip(rows.ids, rows.labels.values(), strict=True))
    assert [answers[name] for name in asked.ids] == [*classes, "", MARKUP, ""]
    lines = read_lines(asked.table)
    assert lines[0]["label"] == "'=SUM(A1)" and [line | {"label": ""} for line in lines] == written


def test_a_pair_is_named_by_its_columns_under_a_default_question(start, tmp_path):
    rows = makers.shortcut_features(size=60).rows
    splits = [("train", "val", "test")[split] for split in rows.splits]
    lines = [
        [f"p{row}", f"h{row}", *cells]
        for row, cells in enumerate(zip(rows.labels.values(), splits, strict=True))
    ]
    manifest = makers.write_csv(tmp_path / "m.csv", ["premise", "hypothesis", "label", "split"], lines)
    data = Data(manifest, columns={"text": "premise", "text_pair": "hypothesis"})
    cache = embedkit.import_features(makers.shortcut_features(size=60).values, data, tmp_path / "x.h5")
    page = start(embedkit.annotate(cache, 4, tmp_path / "todo.csv", attribute="negation").page)
    assert page.texts("#row h3") == ["premise", "hypothesis"]
    assert page.text("#question") == "Does “negation” apply to this pair of texts?"


def test_a_picture_shows_without_its_path_and_on_the_real_clock(visit, write, picture):
    page = visit(write(range(2), ("0", "1"), picture=picture))
    assert page.text("#question") == "Which class does this picture belong to?"
    for key in "10":
        wait_for(lambda: page.run(f"return {READY}"))
        assert page.run("return document.images[0].naturalWidth") == 600 and "cat/" not in page.text("body")
        page.press(key)
    assert saved(page) == ["1", "0"]


def test_enter_takes_the_class_that_is_marked_or_focused(start, write):
    page = start(write(range(6), MANY))
    press(page, "Cat\n", "bo\n", "d 3\n", f"cat{Keys.UP}\n", f"cat{Keys.TAB}{Keys.TAB}")
    assert page.texts("#classes .match") == ["cattle"]
    press(page, Keys.ENTER, Keys.ENTER, "zebra\n")
    assert page.text("#note") == "Nothing matches “zebra”."
    assert saved(page) == ["cat", "bobcat", "kind 3", "cattle", "cattle", ""]


def test_erasing_too_much_of_a_search_keeps_the_answer(start, write):
    page = start(write(range(2), MANY))
    press(page, "cat\n", Keys.LEFT, "b" + Keys.BACKSPACE * 2 + Keys.DELETE)
    assert saved(page) == ["cat", ""]


def test_a_digit_never_stands_for_another_number(start, write):
    page = start(write(range(2), ("1", "10", "2")))
    press(page, "2\n", "10\n")
    assert saved(page) == ["2", "10"]


@pytest.mark.parametrize("pointer", ["mouse", "touch"])
def test_a_double_click_labels_one_row(start, write, pointer):
    page = start(write(), width=390)
    page.click(CAT, 2, pointer)
    wait_for(lambda: page.text("#note").startswith("Too quick"))
    look(page).click(DOG, 1, pointer)
    wait_for(lambda: page.text("#place") == "Row 3 of 4")
    assert page.run(f"pass(400); return {READY}")
    page.click(DOG, 1, pointer)  # the second half of a slow double click
    wait_for(lambda: page.text("#note").startswith("Too quick"))
    look(page).click(DOG, 1, pointer)
    wait_for(lambda: page.text("#place") == "Row 4 of 4")
    assert saved(page) == ["cat", "dog", "dog", ""]


def test_a_key_that_is_held_or_bounces_labels_one_row(start, write):
    page = start(write())
    page.press(Keys.TAB, Keys.TAB)
    ActionChains(page.driver).key_down(Keys.ENTER).perform()
    ActionChains(look(page).driver).key_down(Keys.ENTER).key_up(Keys.ENTER).perform()
    page.press(Keys.TAB)
    assert not send_key(page, key="Enter", repeat=True)
    press(page, "332")
    send_key(page, key="3", code="Digit3", repeat=True)
    assert saved(page) == ["dog", "eel", "", ""]


def test_enter_and_space_do_not_repeat_a_clicked_answer(start, write):
    page = start(write())
    page.click(DOG)
    press(look(page), Keys.ENTER, Keys.SPACE)
    assert saved(page) == ["dog", "", "", ""]


def test_the_end_screen_takes_no_answer_and_leads_to_the_skipped_rows(start, write):
    page = start(write())
    press(page, Keys.RIGHT, "1", Keys.RIGHT, "1", "2", Keys.DELETE, Keys.ENTER)
    assert page.texts("#skipped button") == ["Row 1", "Row 3"]
    assert saved(page) == ["", "cat", "", "cat"]
    press(page, Keys.TAB * 2 + Keys.ENTER, "2", "3")
    assert page.text("#end-title") == "Every row has an answer"
    press(page, Keys.LEFT)
    assert page.text("#place") == "Row 3 of 4" and saved(page) == ["dog", "cat", "eel", "cat"]


@pytest.mark.parametrize("pointer", ["mouse", "touch"])
def test_a_pointer_alone_does_everything(start, write, pointer):
    page = start(write(range(3), MANY), width=390)
    steps = [(CAT, "Row 2"), ("#skip", "Row 3"), (DOG, "End"), ("#back", "Row 3")]
    for selector, place in steps:
        look(page).click(selector, 1, pointer)
        wait_for(lambda place=place: page.text("#place").startswith(place))
    assert (page.run("return document.activeElement.id") == "search") == (pointer == "mouse")
    look(page).click("#clear", 1, pointer)
    wait_for(lambda: page.text("#status").startswith("1 of 3"))
    assert saved(look(page), lambda: page.click("#download", 1, pointer)) == ["bobcat", "", ""]


def test_keys_work_on_other_layouts_and_under_caps_lock(start, write):
    page = start(write())
    for key in [{"key": "é", "code": "Digit2"}, {"key": "1", "code": "Digit1", "shiftKey": True}]:
        send_key(look(page), **key)
    send_key(look(page), key="3", code="Digit3", ctrlKey=True)  # the browser's, to change tabs
    for key in "Sы":
        assert saved(page, lambda key=key: send_key(page, key=key, code="KeyS", ctrlKey=True)) == [
            "dog",
            "cat",
            "",
            "",
        ]


def test_two_tabs_merge_their_answers(start, write):
    path = write(range(5))
    older, newer = start(path), start(path)
    press(newer, "1", "1", Keys.RIGHT, "1")
    wait_for(lambda: older.text("#status").startswith("3 of 5"))
    press(look(older), "2", "3")
    assert saved(older) == ["cat", "cat", "dog", "cat", "eel"]
    wait_for(lambda: newer.text("#status").startswith("5 of 5"))
    assert saved(newer) == ["cat", "cat", "dog", "cat", "eel"]


def test_answers_follow_their_rows_and_classes_into_a_new_page(start, write):
    first = start(write(range(3)))
    press(first, "1", "2", "3")
    # Chromium passes stored items between its processes with a delay.
    other = start(write(range(3)))
    wait_for(lambda: "3 of 3" in other.text("#status"))
    first.close()
    other.close()
    fewer = start(write([1, 5], PETS[::-1]))
    assert "2 answers for rows or classes that this page lacks" in fewer.text("#earlier")
    assert fewer.text("#place") == "Row 2 of 2" and saved(fewer) == ["dog", ""]
    more = start(write([4, 2, 1, 0]))
    assert more.text("#earlier") is None and saved(more) == ["", "eel", "dog", "cat"]


def test_answers_to_another_question_count_only_once_they_are_accepted(start, write):
    press(start(write(question="Which is asleep?")), "1", "2")
    page = start(write(question="Which sleeps?"))
    assert "2 answers" in page.text("#earlier") and "Which is asleep?" in page.text("#earlier")
    press(page, "3")
    assert saved(page) == ["eel", "", "", ""]
    page.click("#earlier-use")
    assert page.text("#earlier") is None and saved(page) == ["eel", "dog", "", ""]


def test_answers_are_put_back_if_the_storage_is_wiped(start, write):
    path = write()
    page = start(path)
    press(page, "1")
    page.run("localStorage.clear()")
    press(page, "2")
    assert saved(start(path)) == ["cat", "dog", "", ""]


def test_a_refused_download_is_not_called_saved_and_loses_nothing(start, write):
    path = write()
    page = start(path, "HTMLAnchorElement.prototype.click = () => {};")
    press(page, "2")
    assert warns_on_leaving(page)
    page.press("s", holding=Keys.CONTROL)
    assert page.text("#status") == "1 of 4 labelled. Check your downloads for todo.csv."
    page.close()
    assert saved(start(path)) == ["dog", "", "", ""]


@pytest.mark.parametrize(
    "failure",
    [
        "Object.defineProperty(window, 'localStorage', { get() { throw new Error('forbidden'); } });",
        "Storage.prototype.setItem = () => { throw new Error('full'); };",
    ],
    ids=["forbidden", "full"],
)
def test_without_storage_the_page_works_and_warns(start, write, failure):
    page = start(write(), failure)
    press(page, "1", "2")
    assert page.text("#no-storage") and saved(page) == ["cat", "dog", "", ""] and warns_on_leaving(page)


@pytest.mark.parametrize("classes", [PETS, MANY], ids=["few", "many"])
def test_a_phone_shows_the_picture_the_answer_and_every_control(start, write, picture, classes):
    page = start(write(range(100), classes, picture=picture), width=360, height=640)
    press(page, "3" if classes == PETS else "kind 24\n", Keys.LEFT)
    assert inside(page.box("[aria-pressed=true]"), page.box("#classes"))
    saved(page)  # for the longest status
    for width, height in [(360, 640), (390, 844), (1280, 720)]:
        page.resize(width, height)
        assert not page.scrolls_sideways() and page.box("#row img")["height"] >= 190
        for box in map(page.box, ["#download", "#back", "#clear", "#skip"]):
            assert inside(box, {"top": 0, "bottom": height}) and box["height"] >= 44


def test_a_long_text_says_that_it_goes_on_and_scrolls_by_key(start, write):
    page = start(write(classes=MANY, texts=("word " * 150, "x" * 100)), width=390)
    assert page.texts("#row h3") == ["First text", "Second text"] and not page.scrolls_sideways()
    assert page.text("#input .more") and page.text("#choices .more")
    page.press(Keys.PAGE_DOWN * 8)
    wait_for(lambda: page.text("#input .more") is None)
    press(page, Keys.RIGHT)
    assert page.text("#input .more") and page.run("return document.getElementById('row').scrollTop") == 0
