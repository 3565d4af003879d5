"""Users' own models."""

import argparse
import pathlib

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import embedkit
from embedkit import EmbedkitError
from tests import makers

NAME, CLASSES = "timm:test_resnet", ["down", "across"]


def own_model(seed=0):
    torch.manual_seed(seed)
    return makers.shake_norms(timm.create_model("test_resnet", num_classes=2))


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return makers.picture_manifest(tmp_path_factory.mktemp("few"), 8)


def logits_of(model, few):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return (
        model(torch.stack([transform(Image.open(few.parent / f"{row}.png")) for row in range(8)]))
        .detach()
        .numpy()
    )


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def extract(few, path, **options):
    return embedkit.extract(
        few, NAME, path.with_suffix(".h5"), checkpoint=path, precision="float32", device="cpu", **options
    )


SAVED = {
    "plain.pt": lambda state: state,
    "parallel.pth": lambda state: prefixed(state, "module."),
    "compiled.pt": lambda state: {"model_state_dict": prefixed(state, "_orig_mod.module."), "epoch": 3},
    "weights.safetensors": lambda state: prefixed(state, "model."),
    "lightning.ckpt": lambda state: {
        "state_dict": prefixed(state, "net.") | {"loss.weight": torch.ones(2)},
        "hyper_parameters": argparse.Namespace(root=pathlib.Path("data"), best=np.float64(0.5)),
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_each_kind_of_file_gives_the_models_logits_in_its_class_order(name, few, tmp_path):
    model = own_model()
    (save_file if name.endswith("safetensors") else torch.save)(
        SAVED[name](model.state_dict()), tmp_path / name
    )
    cache = extract(few, tmp_path / name, classes=CLASSES)
    np.testing.assert_allclose(cache.about.head.logits(cache.values[:]), logits_of(model, few), atol=1e-4)
    assert cache.about.rows.labels.codes[:2].tolist() == [1, 0]


def test_the_preprocessing_that_is_assumed_is_stated(few, tmp_path, caplog):
    torch.save(own_model().state_dict(), tmp_path / "x.pt")
    with caplog.at_level("INFO", "embedkit"):
        extract(few, tmp_path / "x.pt", head=False)
    assert "shorter side to 168 (bilinear), crop 160×160" in caplog.text


def test_further_files_serve_as_early_checkpoints(few, tmp_path):
    for seed in range(3):
        torch.save(own_model(seed).state_dict(), tmp_path / f"{seed}.pt")
    cache = extract(few, tmp_path / "0.pt", classes=CLASSES, early=[tmp_path / "1.pt", tmp_path / "2.pt"])
    val = cache.about.rows.in_split("val")
    for seed, logits in zip((1, 2), cache.about.early_logits.values(), strict=True):
        np.testing.assert_allclose(logits[val], logits_of(own_model(seed), few)[val], atol=1e-4)


@pytest.mark.parametrize("classes", [None, ["down"], ["down", "sideways"], ["down", "Down"]], ids=str)
def test_the_class_order_is_asked_for_and_never_guessed(classes, few, tmp_path):
    torch.save(own_model().state_dict(), tmp_path / "x.pt")
    with pytest.raises(EmbedkitError, match=r"2 outputs.*across, down.*--classes"):
        extract(few, tmp_path / "x.pt", classes=classes)
    assert extract(few, tmp_path / "x.pt", head=False).about.head is None


def test_weights_that_do_not_match_are_named(few, tmp_path):
    state = own_model().state_dict()
    state["extra.weight"], state["bn1.bias"] = state.pop("bn1.weight"), torch.zeros(3)
    torch.save(state, tmp_path / "x.pt")
    with pytest.raises(
        EmbedkitError,
        match=r"missing: bn1.weight; not in the model: extra.weight; of another shape: bn1.bias",
    ):
        extract(few, tmp_path / "x.pt")


def test_a_head_outside_the_backbones_prefix_is_not_dropped_silently(few, tmp_path):
    state = {key: value for key, value in own_model().state_dict().items() if not key.startswith("fc.")}
    torch.save(prefixed(state, "backbone.") | {"head.weight": torch.ones(2, 96)}, tmp_path / "x.pt")
    with pytest.raises(EmbedkitError, match=r"not in the model: head\.weight"):
        extract(few, tmp_path / "x.pt")


def test_a_file_with_two_models_needs_a_prefix(few, tmp_path):
    torch.save(
        prefixed(own_model().state_dict(), "model.") | prefixed(own_model(1).state_dict(), "ema."),
        tmp_path / "x.pt",
    )
    with pytest.raises(EmbedkitError, match="--checkpoint-prefix"):
        extract(few, tmp_path / "x.pt", classes=CLASSES)
    cache = extract(few, tmp_path / "x.pt", classes=CLASSES, checkpoint_prefix="ema.")
    assert np.array_equal(cache.about.head.bias, own_model(1).fc.bias.detach())


def test_code_in_a_checkpoint_never_runs(few, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"state_dict": own_model().state_dict(), "extra": Touches()}, tmp_path / "x.pt")
    torch.save(own_model(), tmp_path / "whole.pt")
    (tmp_path / "text.pt").write_text("version https://git-lfs.example")
    extract(few, tmp_path / "x.pt", classes=CLASSES)
    assert not (tmp_path / "touched").exists()
    for name in ("whole.pt", "text.pt"):
        with pytest.raises(EmbedkitError, match=r"state_dict\(\)"):
            extract(few, tmp_path / name)
