"""Every recipe, end to end, on miniatures of the four benchmarks with tiny models. They share their jobs."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import embedkit
from embedkit.catalog.benchmarks import BENCHMARKS
from embedkit.papers.recipes import read_recipe, recipe_names
from tests import makers
from tests.miniatures import LAYOUTS, group_size, miniature

PAPERS = ("waterbirds", "celeba", "civilcomments", "multinli")
SEED = 27  # with it, the miniatures' tiny free-lunch pools hold every class


def records(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_every_recipe_runs_on_the_miniatures(tmp_path, tiny_resnet, tiny_bert):
    """One test, so that several workers do not each repeat the shared jobs."""
    for name in PAPERS:
        miniature(name, tmp_path / "data" / name)
    models = [f"{name}={tiny_bert if BENCHMARKS[name].kind == 'text' else tiny_resnet}" for name in PAPERS]
    found = {}
    for name in recipe_names():
        recipe = read_recipe(name)
        found[name] = embedkit.reproduce(
            name,
            backbones=[f"{line.row.name}={tiny_resnet}" for line in recipe.lines if line.row.backbone]
            or models,
            seeds=[SEED],
            output=tmp_path / "out",
            data_folder=tmp_path / "data",
            reading=embedkit.Data("", check_counts=False),
            epochs=2,
            image_size=32,
            max_length=32 if "multinli" in recipe.datasets else None,
        )
        check_complete(found[name])
    # Six kinds of ERM on each of four benchmarks serve all of LaBonte's recipes.
    assert len(list(tmp_path.glob("out/jobs/*/*/run.json"))) == 24
    check_against_probe(found["labonte-table4"], tmp_path / "out/jobs")
    check_ablations(found)


def check_complete(comparison):
    recipe = comparison.recipe
    assert not comparison.failures
    assert [block.dataset for block in comparison.blocks] == [BENCHMARKS[n].title for n in recipe.datasets]
    assert len(comparison.files) == 3 + 2 * len(recipe.plots)
    assert all(path.stat().st_size > 200 for path in comparison.files)
    assert any("not checked" in note for note in comparison.notes)
    idle = {line.row.name for line in recipe.lines if not line.row.method and recipe.kind == "methods"}
    partial = {line.row.name for line in recipe.lines if line.row.reference}
    for record in records(comparison.files[2]):
        if record["row"] in idle:
            assert (record["mean"], record["difference"]) == ("", "")
            assert record["quoted"] == "1" or not record["published_mean"]
        elif record["metric"] != "share_of_gain":  # which is empty where nothing was gained
            shown = record["row"] not in partial or record["metric"] == "worst_group_share"
            assert bool(record["mean"]) == shown, (recipe.name, record)


def check_against_probe(comparison, jobs):
    (cache,) = jobs.glob("multinli/*-train-classes-*.h5")
    results = embedkit.probe(
        cache, ["self"], seeds=[SEED], settings=BENCHMARKS["multinli"].method_settings["selection"]
    )
    (entry,) = (entry for entry in comparison.blocks[3].entries if entry.name == "ES disagreement SELF")
    figure = entry.figures["worst_group_accuracy"]
    assert figure.values == (100 * results.results[0].test.worst_group_accuracy,)
    assert figure.difference == pytest.approx(figure.mean - 70.7)
    (folder,) = cache.with_name(f"{cache.stem}-results").glob(f"dfr-seed{SEED}-*")
    assert embedkit.read_results(folder).methods == ["dfr"]


def check_ablations(found):
    def column(recipe, dataset, metric):
        return {(e.name, e.x): e.figures[metric].mean for e in found[recipe].blocks[dataset].entries}

    balanced = [column("labonte-table15", at, "worst_group_share")["Balanced", None] for at in range(4)]
    assert balanced == pytest.approx([50, 25, 25, 100 / 3])
    labels = column("labonte-figure7", 0, "attribute_labels")
    for name in ("ES disagreement SELF", "DFR (minibatch)"):
        assert [labels[name, share] for share in (1, 100)] == [2, 33]
    assert len(column("labonte-figure6", 3, "val_accuracy")) == 6 * 2
    assert found["labonte-figure1"].blocks[0].star == pytest.approx(100 * (6 / 32) / (2 / 4))


@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in LAYOUTS for layout in LAYOUTS[name]])
def test_a_recipe_finds_a_benchmark_in_each_layout(cli, tmp_path, name, layout):
    folder = miniature(name, tmp_path / "copy", layout)
    assert "Error" in cli("reproduce", "labonte-table2", "--data", f"{name}:{folder}")[2]
    assert cli("reproduce", "labonte-table2", "--data", f"{name}:{folder}", "--no-check-counts")[0] == 0
    (table,) = Path("reproduced").glob("*.csv")
    counts = [float(r["mean"]) for r in records(table) if r["metric"] == "train" and r["mean"]]
    if name in PAPERS:
        assert counts == [group_size(c, a, 0) for c in range(len(BENCHMARKS[name].classes)) for a in (0, 1)]
    else:
        assert len(counts) == 16 and not any(record["published_mean"] for record in records(table))


def test_an_absent_benchmark_keeps_its_cells_empty(cli):
    miniature("celeba", Path("data/celeba"))
    status, _, errors = cli("reproduce", "labonte-table2", "--no-check-counts")
    assert status == 0 and "embedkit download waterbirds" in errors
    assert {r["dataset"] for r in records("reproduced/labonte-table2.csv") if r["mean"]} == {"CelebA"}


@pytest.fixture
def own(cli, pictures, tiny_resnet):
    """Runs a recipe on a copy of the small pictures."""
    shutil.copytree(pictures.parent, "stripes")

    def run(recipe, *more, backbone=tiny_resnet):
        given = ["--data", "stripes/manifest.csv", "--attribute", "tint", "--epochs", 2, "--seeds", 1]
        return cli("reproduce", recipe, *given, "--backbone", backbone, *more)

    return run


def edit_manifest(split, change):
    header, *lines = csv.reader(Path("stripes/manifest.csv").read_text().splitlines())
    makers.write_csv(Path("stripes/manifest.csv"), header, [change(x) if x[3] == split else x for x in lines])


def test_own_data_has_no_published_column_and_finds_its_own_worst_groups(own):
    status, output, _ = own("labonte-table12")
    assert status == 0 and "worst groups on val" in output
    text = Path("reproduced/labonte-table12-stripes.md").read_text(encoding="utf-8")
    assert "Published" not in text + output and "53.5" not in text
    assert sum(bool(record["mean"]) for record in records("reproduced/labonte-table12-stripes.csv")) == 10


def test_finished_jobs_are_kept_until_their_inputs_change(own):
    def accuracy():
        assert own("labonte-table8", "--row", "ERM")[0] == 0
        return float(records("reproduced/labonte-table8-stripes.csv")[0]["mean"])

    def runs():
        return len(list(Path("reproduced").rglob("run.json")))

    edit_manifest("test", lambda line: [line[0], "down" if line[0] == "72.png" else line[1], *line[2:]])
    first, before = accuracy(), stamps("reproduced/jobs")
    assert (accuracy(), stamps("reproduced/jobs")) == (first, before)
    jobs = json.loads(own("labonte-table8", "--dry-run", "--json")[1])["jobs"]
    assert [job["found"] for job in jobs] == [True, True, True, False, False, False]

    def flip(line):
        return [line[0], {"down": "across", "across": "down"}[line[1]], *line[2:]]

    edit_manifest("test", flip)
    assert first != 50 and accuracy() == pytest.approx(100 - first, abs=1e-3) and runs() == 1
    edit_manifest("train", flip)
    accuracy()
    assert runs() == 2


def test_new_weights_in_the_same_folder_train_anew(own):
    for seed in (0, 1):
        assert own("labonte-figure6", backbone=makers.tiny_resnet(Path("model"), seed))[0] == 0
    assert len(list(Path("reproduced").rglob("run.json"))) == 2


def test_an_interrupted_training_resumes(own, monkeypatch):
    from embedkit.models.train import Trainer

    def stop_in_second_epoch(self, epoch, end=Trainer._end_epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return end(self, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_end_epoch", stop_in_second_epoch)
        assert own("labonte-table9")[0] != 0
    status, _, errors = own("labonte-table9")
    assert status == 0 and "Resuming at step" in errors


def test_a_job_that_fails_leaves_its_cell_empty_and_the_others_run(own, tiny_resnet):
    status, output, _ = own("mehta-table1", "-b", f"ResNet-34={tiny_resnet}", backbone="ResNet-18=absent")
    assert status == 1 and "Failed" in output
    assert {r["row"] for r in records("reproduced/mehta-table1-stripes.csv") if r["mean"]} == {"ResNet-34"}


def test_missing_pictures_stop_the_run_before_any_job(own):
    Path("stripes/5.png").unlink()
    status, _, errors = own("labonte-table3")
    assert status == 1 and "5.png" in errors and not Path("reproduced").exists()


def test_a_recipe_of_ones_own(own):
    Path("mine.toml").write_text(
        """
        title = "Probes"
        metrics = ["worst_group_accuracy", "class_labels"]
        [[rows]]
        name = "DFR"
        method = "dfr-sgd"
        sweep = { pool_share = [0.5, 1.0] }
        [[plots]]
        kind = "lines"
        """
    )
    assert own("mine.toml")[0] == 0
    labels = [r["mean"] for r in records("reproduced/mine-stripes.csv") if r["metric"] == "class_labels"]
    assert labels == ["6.0", "12.0"] and Path("reproduced/mine-stripes.pdf").exists()
