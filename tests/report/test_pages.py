"""The report, in Chromium and Firefox."""

import pytest

import embedkit
from tests.loop import MARKUP, world

FILE_MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.mark.parametrize(("kind", "text"), [("text", MARKUP), ("path", FILE_MARKUP)])
def test_the_report_shows_markup_as_text_and_fits_a_phone(visit, tmp_path, kind, text):
    ids = [f"{MARKUP}{row}" for row in range(50)]
    cache, _ = world(tmp_path, kind, ids=ids, classes=(f"a{MARKUP}", f"b{MARKUP}"), text=text, size=300)
    embedkit.probe(cache, ["erm", "retrain"], seeds=[1], output=tmp_path / FILE_MARKUP)
    page = visit(embedkit.write_report(tmp_path / FILE_MARKUP, tmp_path / "report.html"))
    assert page.run("return document.title") == f"embedkit report: {FILE_MARKUP}"
    assert page.count("script, img[src=x]") == 0
    assert MARKUP in page.text(".groups") and page.count("svg circle") == 2
    if kind == "text":
        assert page.text("figure .text").startswith(MARKUP)
    else:
        assert set(page.run("return [...document.images].map(image => image.naturalWidth)")) == {12}
    page.resize(390, 800)
    assert not page.scrolls_sideways()
