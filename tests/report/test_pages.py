"""Both pages, in Chromium."""

import shutil

import pytest

import embedkit
from embedkit.store.answers import read_answers
from tests.loop import MARKUP, read_lines, world

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
FILE_MARKUP = "<img src=x onerror=alert(1)>&amp;"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page raises, logs an error or asks for anything but itself."""
    context, faults = browser.new_context(offline=True), []

    def open_file(path):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert not faults


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved_classes(page, cache, asked):
    with page.expect_download() as download:
        press(page, "Control+s")
    assert download.value.suggested_filename == asked.table.name
    download.value.save_as(asked.table)
    rows = read_answers(cache, asked.table).rows
    classes = dict(zip(rows.ids, rows.labels.values(), strict=True))
    return [classes[name] for name in asked.ids]


def test_keys_label_texts_and_the_saved_file_is_read_back(visit, tmp_path):
    ids = ["=1+1", "007", MARKUP, 'a,"b"', "é\nü"]
    cache, _ = world(tmp_path, ids=ids, classes=("=SUM(A1)", MARKUP), text=f"={MARKUP}", size=30)
    asked = embedkit.annotate(cache, 5, tmp_path / "todo.csv")
    written = read_lines(asked.table)
    page = visit(asked.page)
    assert page.inner_text("#texts").startswith(f"={MARKUP}") and MARKUP in page.inner_text("#classes")
    assert page.locator("b, img[src=x]").count() == 0
    press(page, "1", "2", "ArrowRight", "1", "ArrowLeft", "2", "1", "Delete")
    assert page.inner_text("#status") == "3 labelled, not saved yet"
    assert saved_classes(page, cache, asked) == ["=SUM(A1)", MARKUP, "", MARKUP, ""]
    saved = read_lines(asked.table)
    assert saved[0]["label"] == "'=SUM(A1)" and [line | {"label": ""} for line in saved] == written


def test_pictures_show_and_answers_outlive_the_tab(visit, tmp_path):
    cache, _ = world(tmp_path, "path", classes=("0", "1"), text=FILE_MARKUP, size=30)
    asked = embedkit.annotate(cache, 3, tmp_path / "todo.csv")
    page = visit(asked.page)
    assert page.evaluate("picture.decode().then(() => picture.naturalWidth)") == 12
    first = page.get_attribute("#picture", "src")
    press(page, "1")
    assert page.get_attribute("#picture", "src") != first
    page.click("#classes button >> nth=0")
    page = visit(asked.page)
    assert page.inner_text("#place") == "Row 3 of 3"
    assert saved_classes(page, cache, asked) == ["1", "0", ""]


def test_many_classes_are_typed(visit, tmp_path):
    cache, _ = world(tmp_path, classes=("bobcat", "cattle", "cat", *(f"kind {i}" for i in range(9))), size=30)
    asked = embedkit.annotate(cache, 4, tmp_path / "todo.csv")
    page = visit(asked.page)
    page.keyboard.type("Cat\nbo\nd 3\nzebra\n")
    assert saved_classes(page, cache, asked) == ["cat", "bobcat", "kind 3", ""]


@pytest.mark.parametrize(("kind", "text"), [("text", MARKUP), ("path", FILE_MARKUP)])
def test_the_report_shows_markup_as_text_and_fits_a_phone(visit, tmp_path, kind, text):
    ids = [f"{MARKUP}{row}" for row in range(50)]
    cache, _ = world(tmp_path, kind, ids=ids, classes=(f"a{MARKUP}", f"b{MARKUP}"), text=text, size=300)
    embedkit.probe(cache, ["erm", "retrain"], seeds=[1], output=tmp_path / FILE_MARKUP)
    page = visit(embedkit.write_report(tmp_path / FILE_MARKUP, tmp_path / "report.html"))
    assert (
        page.title() == f"embedkit report: {FILE_MARKUP}" and page.locator("script, img[src=x]").count() == 0
    )
    assert MARKUP in page.inner_text(".groups") and page.locator("svg circle").count() == 2
    if kind == "text":
        assert page.inner_text("figure .text").startswith(MARKUP)
    else:
        assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {12}
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
