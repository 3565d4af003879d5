"""Mehta et al.'s backbones, against torchvision's and timm's own records."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import models

import embedkit
from embedkit.catalog.backbones import MEHTA
from embedkit.config import BackboneSpec
from embedkit.models.loaders import torchvision as library
from tests.makers import shake_norms, write_csv


def weights_of(name):
    builder, tag = name.removeprefix("torchvision:").split(".")
    return builder, models.get_model_weights(builder)[tag]


def test_there_is_a_row_for_each_of_the_papers():
    assert Counter(row.table for row in MEHTA) == {1: 5, 2: 7, 3: 4, 4: 3, 5: 3, 6: 3, 7: 3}
    assert len({row.name for row in MEHTA}) == 28


@pytest.fixture
def without_weights(monkeypatch):
    """Builds models on the meta device. A RegNet works out its widths with real tensors."""

    def on(device, function, *arguments, **options):
        with torch.device(device):
            return function(*arguments, **options)

    blocks = models.regnet.BlockParams
    monkeypatch.setattr(blocks, "from_init_params", partial(on, "cpu", blocks.from_init_params))
    monkeypatch.setattr(models, "get_model", partial(on, "meta", models.get_model))


@pytest.mark.parametrize("row", MEHTA, ids=lambda row: row.name)
def test_a_row_is_what_torchvision_says(row, without_weights):
    builder, weights = weights_of(row.name)
    assert builder.replace("_", "") == row.row.lower().replace("_", "").replace("-", "")
    # Naming a checkpoint keeps the library from fetching weights; it is not the library that reads the file.
    spec = BackboneSpec(row.name, checkpoint=__file__)
    backbone = library.load(row.name.removeprefix("torchvision:"), spec, classifier=False)
    assert (backbone.name, backbone.linear.in_features) == (row.name, row.width)
    assert sum(p.numel() for p in backbone.model.parameters()) == row.parameters == weights.meta["num_params"]
    assert row.mebibytes == weights.meta["_file_size"]
    assert ("non-commercial" in row.licence) == ("SWAG" in weights.meta.get("license", ""))

    preset = weights.transforms()
    assert (preset.resize_size, preset.crop_size) == ([row.resize], [row.crop])
    assert preset.interpolation.value == row.interpolation
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 101, 3), np.uint8))
    ours = (backbone.transform.fit(picture) / 255 - backbone.transform.mean) / backbone.transform.std
    np.testing.assert_allclose(ours, preset(picture).permute(1, 2, 0), atol=1e-5)
    if row.twin:
        assert timm.models.get_pretrained_cfg(row.twin.removeprefix("timm:")).url == weights.url


@pytest.mark.parametrize(
    ("name", "arguments", "head", "terms"),
    [
        ("torchvision:regnet_y_400mf.IMAGENET1K_V1", {}, "fc", "BSD-3-Clause"),
        ("torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1", {"image_size": 384}, "heads", "non-commercial"),
    ],
)
def test_a_local_weights_file_gives_torchvisions_features(
    name, arguments, head, terms, pictures, cli, tmp_path
):
    builder, weights = weights_of(name)
    torch.manual_seed(0)
    model = shake_norms(models.get_model(builder, **arguments))
    torch.save(model.state_dict(), file := tmp_path / "weights.pth")
    paths = [pictures.parent / f"{row}.png" for row in range(2)]
    write_csv(
        tmp_path / "two.csv", ["path", "label", "split"], zip(paths, "ab", ("train", "test"), strict=True)
    )
    status, _, messages = cli(
        "extract", "two.csv", "-b", name, "--checkpoint", file, "--precision", "float32", "-o", "x.h5"
    )
    file.unlink()
    assert status == 0, messages

    setattr(model, head, torch.nn.Identity())
    with torch.inference_mode():
        expected = model(torch.stack([weights.transforms()(Image.open(path)) for path in paths])).numpy()
    tolerance = 1e-2 * np.abs(expected[0] - expected[1]).max()  # so one picture cannot pass for the other
    np.testing.assert_allclose(embedkit.open_cache("x.h5").values[np.arange(2)], expected, atol=tolerance)
    assert terms in cli("inspect", "x.h5")[1]


def test_list_shows_each_row_with_its_terms(cli):
    lines = {line.split()[0]: line for line in cli("list", "backbones")[1].splitlines() if line.strip()}
    assert all(row.licence in lines[row.name] for row in MEHTA)
