"""The report, in Chromium and Firefox."""

from dataclasses import replace

import numpy as np
import pytest

import embedkit
from embedkit.core.rows import Categorical
from tests.discovery.worlds import planted
from tests.loop import MARKUP, cache_of, world
from tests.makers import shortcut_features

FILE_MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.mark.parametrize(("kind", "text"), [("text", MARKUP), ("path", FILE_MARKUP)])
def test_the_report_shows_markup_as_text_and_fits_a_phone(visit, tmp_path, kind, text):
    ids = [f"{MARKUP}{row}" for row in range(50)]
    cache, _ = world(tmp_path, kind, ids=ids, classes=(f"a{MARKUP}", f"b{MARKUP}"), text=text, size=300)
    embedkit.probe(cache, ["erm", "retrain"], seeds=[1], output=tmp_path / FILE_MARKUP)
    page = visit(embedkit.write_report(tmp_path / FILE_MARKUP, tmp_path / "report.html"))
    assert page.run("return document.title") == f"embedkit report: {FILE_MARKUP}"
    assert page.count("script, img[src=x]") == 0
    assert MARKUP in page.text(".groups") and page.count("svg.all-methods circle") == 2
    if kind == "text":
        assert page.text("figure .text").startswith(MARKUP)
    else:
        assert set(page.run("return [...document.images].map(image => image.naturalWidth)")) == {12}
    page.resize(390, 800)
    assert not page.scrolls_sideways()


def test_a_phones_first_screen_has_the_advice_and_every_table_its_figures(visit, tmp_path):
    cache = cache_of(tmp_path / "a.h5", planted("cue", scale=3)[0])
    results = embedkit.probe(cache, ["logistic", "auto"], seeds=[1], positive="c1")
    page = visit(embedkit.write_report([results], tmp_path / "report.html"), 390, 760)
    assert page.text("h1") == "Ship the new model." and page.box(".certainty")["bottom"] < 760
    assert "Data like the training data" in page.text(".worse") and "weakest group" in page.text(".better")
    assert page.count("svg.trade-off polyline") == 1 and not page.scrolls_sideways()
    edges = "[...document.querySelectorAll('td')].map((cell) => cell.getBoundingClientRect().right)"
    assert page.run(f"return Math.max(...{edges})") < 390
    page = visit(embedkit.write_report([results, results], tmp_path / "both.html"), 390, 760)
    assert page.box(".overview")["height"] < 300 and not page.scrolls_sideways()


def test_no_group_that_gets_worse_is_folded_away(visit, tmp_path):
    features = shortcut_features(9000)
    site = Categorical(
        tuple(f"s{index}" for index in range(20)),
        (np.arange(9000) % 10 + 10 * features.rows.attributes["cue"].codes).astype(np.int32),
    )
    cache = cache_of(
        tmp_path / "a.h5", replace(features, rows=replace(features.rows, attributes={"site": site}))
    )
    results = embedkit.probe(cache, ["erm", "auto"], seeds=[1])
    pairs = zip(*(run.test.groups for run in results.contrasted), strict=True)
    worse = {old.name for old, new in pairs if new.accuracy < old.accuracy}
    page = visit(embedkit.write_report(results, tmp_path / "report.html"))
    shown = {line.split("\t")[0]: line for line in page.texts(".groups tbody tr")}
    assert len(worse) > 10 and page.count("details") == 1
    assert {name for name, line in shown.items() if "worse" in line} == worse
