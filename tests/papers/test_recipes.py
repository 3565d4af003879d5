"""Recipes as files and as plans, the ablations, and the table writers. No model runs here."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import embedkit
from embedkit.catalog.backbones import MEHTA
from embedkit.config import Training
from embedkit.core.groups import groups_of
from embedkit.core.rows import Categorical, Rows
from embedkit.core.splits import make_partition
from embedkit.errors import EmbedkitError
from embedkit.inputs import KINDS
from embedkit.papers.ablations import Ablation, share_in, thinned, with_worst_share, worst_groups
from embedkit.papers.datasets import find_datasets
from embedkit.papers.gather import Block, Entry, Figure, Reproduction
from embedkit.papers.plan import Overrides, make_plan
from embedkit.papers.plots import draw, write_plots
from embedkit.papers.recipes import Published, read_recipe, recipe_names
from embedkit.papers.tables import as_latex, as_markdown, grid, write_tables
from tests.makers import shortcut_features

ROW = 'title = "Mine"\ndatasets = ["waterbirds"]\n[[rows]]\nname = "A"\nmethod = "linear"\n'


def plan_of(recipe, dataset="waterbirds", **choices):
    recipe = read_recipe(recipe)
    datasets = find_datasets(recipe, (), embedkit.Data(""), [dataset], Path("absent"))
    return make_plan(recipe, datasets, Overrides(**choices))


def published(recipe, dataset, metric="worst_group_accuracy"):
    lines = read_recipe(recipe).lines
    return {(line.row.name, line.x): line.published.get((dataset, metric)) for line in lines}


def test_every_table_and_figure_has_a_recipe(cli):
    expected = [
        *(f"labonte-table{number}" for number in range(1, 17) if number != 11),
        *(f"labonte-figure{number}" for number in range(1, 8)),
        *(f"mehta-table{number}" for number in range(1, 9)),
        "mehta-figure2",
    ]
    assert [entry["name"] for entry in json.loads(cli("list", "recipes", "--json")[1])] == expected
    assert all(bool(read_recipe(name).plots) == ("figure" in name) for name in expected)


def test_mehtas_tables_hold_the_catalogs_backbones():
    for table in range(1, 8):
        backbones = [line.row.backbone for line in read_recipe(f"mehta-table{table}").lines]
        assert backbones == [entry.name for entry in MEHTA if entry.table == table]
    assert len(plan_of("mehta-figure2").jobs()) == 28


@pytest.mark.parametrize("dataset", ["waterbirds", "celeba", "civilcomments", "multinli"])
def test_rows_that_run_the_same_job_have_the_same_published_figure(dataset):
    """The paper repeats its figures between tables, which checks both our copy of them and our rows."""
    figures = {}
    for number in (1, 3, 4, 5, 6, 7, 9, 14, 16):
        for cell in plan_of(f"labonte-table{number}", dataset, seeds=[1]).cells:
            if "on held-out dataset" not in cell.line.row.name:  # the best of four splits
                figures.setdefault(cell.probe.key, []).append(
                    cell.line.published[dataset, "worst_group_accuracy"]
                )
    assert sum(len(found) > 1 for found in figures.values()) >= 7
    assert all(len(set(found)) == 1 for found in figures.values())


@pytest.mark.parametrize("dataset", ["waterbirds", "celeba", "civilcomments", "multinli"])
def test_the_published_gains_follow_from_the_published_accuracies(dataset):
    start = published("labonte-table5", dataset)["CU ERM, train only", None].mean
    accuracies = {key: figure.mean for key, figure in published("labonte-table12", dataset).items()}
    gains = published("labonte-table13", dataset, "share_of_gain")
    for key, accuracy in accuracies.items():
        share = 100 * (accuracy - start) / (max(accuracies.values()) - start)
        assert gains[key].mean == pytest.approx(share, abs=0.06)


def test_a_benchmark_runs_with_the_papers_settings():
    cells = {cell.line.row.name: cell for cell in plan_of("labonte-table4", "celeba", seeds=[2]).cells}
    model = cells["ES disagreement SELF"].model
    assert (model.training.epochs, model.training.batch_size, model.training.seed) == (20, 100, 2)
    assert (model.spec.name, model.spec.squash) == ("torchvision:resnet50.IMAGENET1K_V1", True)
    assert cells["CB last-layer retraining"].probe.method.settings["epochs"] == 100
    assert cells["Class-balanced ERM"].model.training.partition == "train+held-out"
    text = plan_of("labonte-table9", "multinli").cells[1].probe.method.settings
    assert (text["steps"], text["optimizer"], text["distance"], text["rescale"]) == (
        500,
        "adamw",
        "tv",
        False,
    )
    on_train = [plan_of("labonte-table7", name).cells[1].probe for name in ("celeba", "multinli")]
    assert [probe.method.settings["epochs"] for probe in on_train] == [20, 2]


def test_own_data_keeps_the_defaults(pictures):
    recipe = read_recipe("labonte-table3")
    datasets = find_datasets(recipe, pictures, embedkit.Data("", ["tint"]), (), Path())
    cell = make_plan(recipe, datasets, Overrides()).cells[2]
    assert cell.model.training == Training().with_defaults(KINDS["picture"].training)
    assert cell.probe.method == embedkit.catalog.methods.METHODS["class-balanced"]


def test_choosing_backbones_and_weights():
    def names(recipe, **choices):
        return [model.spec.name for model, _ in plan_of(recipe, **choices).jobs()]

    assert names("mehta-table1", backbones=["ResNet-34"]) == ["torchvision:resnet34.IMAGENET1K_V1"]
    assert names("mehta-table1", backbones=["ResNet-18=hf:a/b", "ResNet-50"], weights="timm") == [
        "hf:a/b",
        "timm:resnet50.tv_in1k",
    ]
    assert [name[-2:] for name in names("mehta-table1", weights="v2")] == ["V1", "V1", "V2", "V2", "V2"]
    assert names("labonte-table9", backbones=["timm:a"], seeds=[1]) == ["timm:a"]
    assert names("labonte-table9", backbones=["timm:a", "waterbirds=timm:b"], seeds=[1]) == ["timm:b"]
    with pytest.raises(EmbedkitError, match="ResNet-18=timm:a"):
        names("mehta-table1", backbones=["timm:a"])


def test_a_dry_run_needs_no_data_and_writes_nothing(cli):
    status, output, _ = cli("reproduce", "labonte-table4", "--dry-run", "--json")
    describe_plan = json.loads(output)
    verbs = [job["verb"] for job in describe_plan["jobs"]]
    assert (status, verbs.count("train"), verbs.count("extract"), verbs.count("probe")) == (0, 24, 24, 108)
    assert len(describe_plan["downloads"]) == 6
    features = 6 * 4 * (2048 * (11_788 + 202_599) + 768 * (448_000 + 412_349))
    weights = 12 * 4 * 4 * (25_557_032 + 109_482_240)
    assert describe_plan["job_bytes"] == pytest.approx(features + weights, rel=0.03)
    assert (
        "non-commercial"
        in cli("reproduce", "mehta-table7", "--dry-run", "--backbone", "ViT-H-14 SWAG+ImageNet")[1]
    )
    assert not list(Path().iterdir())


def test_every_recipe_has_a_dry_run(cli):
    for name in recipe_names():
        assert embedkit.reproduce(name, dry_run=True, seeds=[1])["download_bytes"] > 4e8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["labonte-table4"], "embedkit download waterbirds"),
        (["labonte-tabel4"], "Did you mean labonte-table4"),
        (["mine.toml"], "no recipe file"),
        (["labonte-table4", "--dataset", "celeb"], "Did you mean celeba"),
        (["labonte-table4", "--dry-run", "--row", "Random"], "Random SELF"),
        (["labonte-table4", "--dry-run", "--seeds=-1"], "zero or more"),
        (["labonte-table4", "--dry-run", "--epochs", "0"], "above zero"),
        (["labonte-table4", "--data", "absent.csv"], "absent.csv"),
    ],
)
def test_a_faulty_command_says_how_to_mend_it(cli, arguments, message):
    status, _, errors = cli("reproduce", *arguments)
    assert (status, message in errors, list(Path().iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = [1]\n" + ROW, "Unknown key 'seed'. Did you mean seeds"),
        ('name = "x"\n' + ROW, "Unknown key 'name'"),
        (ROW + 'metod = "erm"', "row 1: Unknown key 'metod'"),
        (ROW + "settings = { rate = 0.1 }", "Did you mean rates"),
        (ROW + "settings_for = { text = { rate = 0.1 } }", "Did you mean rates"),
        (ROW + "train = { epoch = 3 }", "Did you mean epochs"),
        (ROW + 'train = { epochs = "3" }', "epochs cannot be '3'. Expected `int"),
        (ROW + "train = { seed = 3 }", "seeds"),
        (ROW + "preprocessing = { size = 3 }", "Unknown key 'size'"),
        (ROW + "ablation = { worst_share = 25 }", "between 0 and 1"),
        (ROW + "sweep = { pool_share = [0.5, 0] }", "above 0"),
        (ROW + 'sweep = { by = ["subset"] }', "takes numbers"),
        (ROW + 'published = ["1", "2"]', "takes 1 figures"),
        (ROW + 'published = ["high"]', "written like"),
        (ROW + '[[rows]]\nname = "A"', "occurs twice"),
        (ROW + '[[plots]]\nkind = "pie"', "kind of plot"),
        (ROW + '[[plots]]\nkind = "bars"\ncolour = "red"', "plots: Unknown key 'colour'"),
        (ROW + '[[plots]]\nkind = "scatter"', "metric to plot"),
        (ROW.replace("linear", "liner"), "Did you mean linear"),
        ('metrics = ["share_of_gain"]\n' + ROW, "needs `baseline`"),
        ('include = ["mine.toml"]\n' + ROW, "includes itself"),
        ("seeds = 1\n" + ROW, "seeds cannot be 1. Expected `array`"),
        ('title = "Mine"', "no rows"),
        ("seeds = [1]", "'title' is missing"),
        ("title = Mine", "line 1"),
    ],
)
def test_a_faulty_recipe_is_refused_before_any_work(cli, text, message):
    Path("mine.toml").write_text(text)
    status, _, errors = cli("reproduce", "mine.toml", "--dry-run")
    assert status == 1 and message in errors and "mine" in errors


def test_a_recipe_saved_on_windows_can_build_on_another(tmp_path):
    text = (
        'title = "Más"\ninclude = ["labonte-table9"]\nseeds = [7]\n[[rows]]\nname = "AFR"\nmethod = "afr"\n'
    )
    (path := tmp_path / "mine.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    recipe = read_recipe(path)
    assert (recipe.title, recipe.seeds, len(recipe.datasets)) == ("Más", (7,), 4)
    assert [line.row.method for line in recipe.lines] == ["self", "self", "afr"]
    path.write_text(text, encoding="utf-16")
    with pytest.raises(EmbedkitError, match="Save it as UTF-8"):
        read_recipe(path)


def rows_of(counts, values=2):
    cells = np.repeat(np.arange(len(counts)), counts).astype(np.int32)
    labels = Categorical(("a", "b"), cells // values)
    attribute = Categorical(tuple("xyz"[:values]), cells % values)
    return Rows(cells.astype(str).astype(object), labels, {"s": attribute}, np.ones(len(cells), np.int8))


def counts_at(rows, worst, share):
    chosen = with_worst_share(rows, np.arange(len(rows)), worst, share, np.random.default_rng(0))
    return groups_of(rows.take(chosen)).counts()


def test_worst_share_gives_the_papers_example():
    assert counts_at(rows_of([4268, 4138, 1437, 92]), ["b, s=y"], 0.25).tolist() == [92, 92, 161, 23]


@given(st.sampled_from([2, 3]), st.lists(st.integers(2, 90), min_size=6, max_size=6), st.floats(0, 1))
def test_worst_share_keeps_every_class_the_same_size(values, counts, share):
    rows, worst = rows_of(counts[: 2 * values], values), ["a, s=y", "b, s=x"]
    full, cut = counts_at(rows, worst, 1), counts_at(rows, worst, share)
    assert len(set(full)) == 1
    assert cut.reshape(2, -1).sum(axis=1).tolist() == [values * full[0]] * 2
    assert share * full[0] - 1 < cut[1] == cut[values] <= share * full[0] + 1e-6


def test_worst_share_names_an_empty_group():
    with pytest.raises(EmbedkitError, match=r"\[b, s=y\]"):
        counts_at(rows_of([9, 9, 9, 0]), ["b, s=y"], 0.5)


@given(st.floats(0.001, 1), st.floats(0.001, 1))
def test_fewer_labels_are_a_subset_with_every_class(first, second):
    rows = rows_of([200, 100, 9, 3])
    small, large = (
        thinned(rows, np.arange(312), s, np.random.default_rng(0)) for s in sorted([first, second])
    )
    assert set(small) <= set(large) and set(rows.labels.codes[small]) == {0, 1}
    assert abs(len(large) - 312 * max(first, second)) <= 2


def test_retraining_on_train_makes_train_the_pool():
    rows = shortcut_features().rows
    whole = make_partition(rows, 1)
    changed = Ablation(pool="train").apply(whole, rows, 1)
    assert np.array_equal(changed.pool, whole.erm) and np.array_equal(changed.test, whole.test)
    assert share_in(rows_of([5, 1, 1, 3]), np.arange(10), ["a, s=y", "b, s=y"]) == 0.4


def test_worst_groups_come_from_val_and_never_from_test():
    features = shortcut_features()
    rows, partition = features.rows, make_partition(features.rows, 1)

    def flipped(where):
        codes = rows.attributes["cue"].codes.copy()
        codes[where] ^= 1
        return replace(features, rows=replace(rows, attributes={"cue": Categorical(("no", "yes"), codes)}))

    assert worst_groups(features, partition) == ("c0, cue=yes", "c1, cue=no")
    assert worst_groups(flipped(partition.test), partition) == ("c0, cue=yes", "c1, cue=no")
    assert worst_groups(flipped(partition.held_out), partition) == ("c0, cue=no", "c1, cue=yes")


def comparison_of(*entries, recipe="labonte-figure2", dataset="Birds"):
    return Reproduction(read_recipe(recipe), (Block(dataset, entries),))


def entry(name, values=(), theirs=None, **rest):
    return Entry(name, {"worst_group_accuracy": Figure(values, theirs)}, **rest)


def test_a_table_shows_ours_theirs_and_the_difference():
    theirs = Published(85.0, 0.5, "85.0 ± 0.5")
    reproduction = comparison_of(entry("ran", (80, 82, 87), theirs), entry("other", (), theirs, quoted=True))
    assert grid(reproduction.recipe, reproduction.blocks[0])[1:] == [
        ["ran", "83.0 ± 3.6", "85.0 ± 0.5", "−2.0"],
        ["other", "", "85.0 ± 0.5 (quoted)", ""],
    ]


@given(st.text(st.sampled_from("a1 |*_`[]()<>&;#\\!~$=\n"), min_size=1).filter(str.strip))
def test_any_name_stays_text_in_markdown(name):
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(as_markdown(comparison_of(entry(name, (1,)))))
    )
    cells = [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "td_open"]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", " ".join(name.split()))],
        [("text", "1.0")],
    ]


def test_names_stay_text_in_latex_spreadsheets_and_plots(tmp_path):
    name = r"=50% & $\input{a_b}$"
    reproduction = comparison_of(entry(name, (1,), Published(3, None, "3")), dataset=r"$\nonsense$")
    assert r"=50\% \& \$\textbackslash{}input\{a\_b\}\$ & 1.0 & 3 & $-$2.0 \\" in as_latex(reproduction)
    with write_tables(reproduction, tmp_path / "t")[2].open() as file:
        (record,) = csv.DictReader(file)
    assert (record["row"], record["difference"]) == (f"'{name}", "-2.0")
    assert write_plots(reproduction, tmp_path / "t")[0].read_bytes().startswith(b"\x89PNG")


def test_a_plot_never_draws_a_published_figure_as_ours():
    reproduction = comparison_of(entry("ran", (70, 80)), entry("other", (), Published(90)))
    (axes,) = draw(reproduction, reproduction.recipe.plots[0]).axes
    assert [(bar.get_width(), bar.get_facecolor() == (1, 1, 1, 1)) for bar in axes.patches] == [
        (75, False),
        (90, True),
    ]
