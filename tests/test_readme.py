import csv
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch

import embedkit
from tests import makers

ROOT = Path(__file__).parent.parent


@pytest.mark.hub
def test_the_readmes_commands_run(cli, tmp_path):
    with makers.picture_manifest(tmp_path).open() as file:
        rows = [
            [path, {"across": "cat", "down": "dog"}[label], tint, split]
            for path, label, tint, split in list(csv.reader(file))[1:]
        ]
    truth = {row[0]: row[1] for row in rows}
    for row in rows[48:56]:
        row[1:3] = "", ""
    makers.write_csv(tmp_path / "data.csv", ["path", "label", "background", "split"], rows)
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), tmp_path / "model.pt")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    commands = re.findall(r"^embedkit (.*)$", blocks, re.MULTILINE)
    assert len(commands) == 10
    for command in commands:
        unnamed = ["--describe-with", "none"] * command.startswith(
            ("repair", "discover")
        )  # spares a large download
        status, _, errors = cli(*shlex.split(command), *unnamed)
        assert status == 0, (command, errors)
        if command.startswith("annotate"):
            with (tmp_path / "todo.csv").open(encoding="utf-8-sig") as file:
                asked = list(csv.DictReader(file))
            makers.write_csv(
                tmp_path / "todo.csv",
                asked[0],
                [(row | {"label": truth[row["id"]]}).values() for row in asked],
            )
    assert embedkit.read_results("results/frozen").cache["answers"] == 8
    assert timm.create_model("local-dir:repaired/model", pretrained=True).pretrained_cfg["label_names"] == [
        "cat",
        "dog",
    ]


@pytest.mark.hub
def test_the_demo_shows_a_failure_and_its_repair(cli):
    assert cli("demo")[0] == 0
    results = embedkit.read_results("demo/results")
    assert results.of("erm")[0].test.worst_group_accuracy < 0.25
    assert results.recommended.test.worst_group_accuracy > 0.55
    assert results.recommendation.reliable


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
                ], (page.name, anchor)
