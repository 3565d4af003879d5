import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedkit
from embedkit import EmbedkitError, Fit, Method
from embedkit.report.plots import NAME_SPACING, scatter
from tests.loop import cache_of, world
from tests.makers import write_csv


@pytest.fixture
def probed(tmp_path):
    cache, _ = world(tmp_path / "data", text="secret")
    return cache, embedkit.probe(cache, ["erm", "retrain"], seeds=[1], output=tmp_path / "results")


def shown_rows(page):
    """The rows in each gallery."""
    galleries = page.read_text().split('class="card gallery"')[1:]
    return [[int(row) for row in re.findall(r"secret (\d+)", gallery)] for gallery in galleries]


def test_the_verdict_comes_first_and_the_figures_are_the_results(probed, tmp_path):
    _, results = probed
    page = embedkit.write_report(tmp_path / "results", tmp_path / "report.html").read_text()
    assert re.search("<h[12]>(.*?)</h", page)[1] == "Ship the new model."
    words = " ".join(unescape(re.sub("<.*?>", " ", page)).split())
    for before, after in zip(*(result.test.groups for result in results.results), strict=True):
        cells = [
            f"{100 * g.accuracy:.1f} {100 * g.interval[0]:.0f}–{100 * g.interval[1]:.0f}"
            for g in (before, after)
        ]
        assert " ".join([before.name, str(before.count), *cells]) in words
    assert str(tmp_path) not in page


def test_the_examples_are_a_fair_sample_of_the_old_mistakes_and_of_the_new_ones(probed, tmp_path):
    cache, results = probed
    page = embedkit.write_report(results, tmp_path / "report.html")
    (old_rows, new_rows), known = shown_rows(page), cache.about.rows
    old, new = (result.head.predict(cache.values[:]) == known.labels.codes for result in results.results)
    pairs = zip(known.labels.values(), known.attributes["cue"].values(), strict=True)
    worst = np.array(
        [f"{label}, cue={cue}" == results.results[0].test.worst_group.name for label, cue in pairs]
    )
    mistakes = worst & ~old & (known.splits == 2)
    assert mistakes[old_rows].all() and abs(new[old_rows].sum() - 8 * new[mistakes].mean()) <= 0.5
    assert page.read_text().count('class="fixed"') == new[old_rows].sum() > 0
    assert (old & ~new & (known.splits == 2))[new_rows].all()


def test_inferred_minorities_are_shown_by_class_and_marked(tmp_path):
    cache, _ = world(tmp_path, text="secret")
    guess = Method("guess", "", lambda task: Fit(task.own_head(), inferred=np.arange(9, -1, -1)))
    page = embedkit.write_report(embedkit.probe(cache, guess), tmp_path / "report.html")
    assert page.read_text().count("<mark>inferred</mark>") == 2
    labels = cache.about.rows.labels.codes
    for shown in shown_rows(page)[:2]:
        guessed = [row for row in range(9, -1, -1) if labels[row] == labels[shown[0]]]
        assert shown[: len(guessed)] == guessed and len(set(labels[shown])) == 1 and max(shown) < 400


def test_without_examples_no_input_or_id_is_in_the_page(cli, probed, tmp_path):
    assert cli("report", "results", "-o", "with.html")[0] == 0
    assert cli("report", "results", "-o", "without.html", "--no-examples")[0] == 0
    private = re.compile(r"secret|\br\d+\b")
    assert private.search((tmp_path / "with.html").read_text())
    assert not private.search((tmp_path / "without.html").read_text())


def test_a_moved_cache_costs_only_the_examples_until_it_is_named(cli, probed, tmp_path):
    (tmp_path / "data").rename(tmp_path / "moved")
    status, _, message = cli("report", "results")
    assert status == 0 and "--cache" in message and not shown_rows(tmp_path / "report.html")
    assert cli("report", "results", "--cache", "moved/cache.h5")[0] == 1
    assert cli("report", "results", "--cache", "moved/cache.h5", "--data", "moved")[0] == 0
    assert len(shown_rows(tmp_path / "report.html")) == 2
    other = world(tmp_path / "other", seed=1)[0].path
    assert cli("report", "results", "--cache", other, "--data", "moved")[0] == 1


def test_a_text_that_has_changed_is_not_shown(probed, tmp_path):
    page, manifest = (
        embedkit.write_report(probed[1], tmp_path / "report.html"),
        tmp_path / "data" / "manifest.csv",
    )
    row, *others = shown_rows(page)[0]
    manifest.write_text(manifest.read_text().replace(f"secret {row}\n", "edited\n"))
    embedkit.write_report(probed[1], page)
    assert (
        shown_rows(page)[0] == others and "edited" not in page.read_text() and "left out" in page.read_text()
    )


def test_labels_that_changed_after_probing_are_noticed(probed, tmp_path):
    cache, results = probed
    features = replace(
        cache.features, values=cache.values[:], rows=cache.about.rows.hide_labels(np.arange(500, 600))
    )
    changed = cache_of(tmp_path / "b.h5", features, cache.about.provenance, cache.about.digests)
    with pytest.raises(EmbedkitError, match=r"labels .* have changed"):
        embedkit.write_report(results, tmp_path / "report.html", cache=changed.path)


def test_several_results_share_a_page_and_a_strangers_file_is_kept(cli, probed, tmp_path):
    embedkit.probe(probed[0], "erm", output="audit")
    assert cli("report", "results", "audit")[0] == 0
    titles = re.findall("<h1>(.*?)</h1>", (tmp_path / "report.html").read_text())
    assert len(titles) == 3 and titles[2].startswith("The model is weakest on c")
    assert cli("report", "results", "-o", "data/manifest.csv")[0] == 1


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=25))
def test_points_lie_in_the_plot_and_their_names_apart(values):
    plot = scatter({str(index): value for index, value in enumerate(values)})
    assert all(plot.left <= p.x <= plot.right and plot.top <= p.y <= plot.bottom for p in plot.points)
    places = [point.name_y for point in plot.points]
    assert (np.diff(places) > NAME_SPACING - 1e-6).all() and max(places) < plot.height


def test_what_undoes_the_verdict_comes_before_it(probed, tmp_path):
    results = replace(probed[1], caveats=("Test is far below val.",))
    page = embedkit.write_report(results, tmp_path / "report.html").read_text().split("<body>")[1]
    assert "Ship the new" not in page and page.index("Test is far below val.") < page.index("Gets better")


def test_no_folder_of_an_absolute_id_is_in_the_page(tmp_path):
    cache, _ = world(tmp_path, text="secret")
    ids = np.array([f"/home/someone/{name}.png" for name in cache.about.rows.ids], object)
    write_csv(
        tmp_path / "manifest.csv", ["id", "text"], ([name, f"secret {row}"] for row, name in enumerate(ids))
    )
    features = replace(cache.features, values=cache.values[:], rows=replace(cache.about.rows, ids=ids))
    cache = cache_of(tmp_path / "b.h5", features, cache.about.provenance, cache.about.digests)
    page = embedkit.write_report(embedkit.probe(cache, "erm"), tmp_path / "report.html").read_text()
    assert ".png" in page and "someone" not in page
