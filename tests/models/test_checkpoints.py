"""Users' own models."""

import argparse
import collections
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
    "nested.pt": lambda state: {
        "run": {"best": [state], "last": state},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 96)}}, "param_groups": []},
        "history": collections.defaultdict(list, loss=[1.0]),
    },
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


def without(state, start):
    return {key: value for key, value in state.items() if not key.startswith(start)}


ONES = torch.ones(3, 3)
MISFITS = {
    "missing: bn1.weight.*only a part": lambda s: without(s, "bn1.weight"),
    "not in the model: layer4.1.conv1.weight.*deeper": lambda s: s | {"layer4.1.conv1.weight": ONES},
    r"bn1.bias \(3,\) for \(32,\).*other sizes": lambda s: s | {"bn1.bias": ONES[0]},
    "No key matches; the file has encoder.w": lambda s: {"encoder.w": ONES},
    "LoRA": lambda s: s | {"layer1.0.conv1.lora_A.weight": ONES},
    "pruned": lambda s: without(s, "bn1.weight") | {"bn1.weight_orig": s["bn1.weight"]},
    "takes 4 channels": lambda s: s | {"conv1.0.weight": torch.ones(16, 4, 3, 3)},
    "attention.weight, which belongs neither": lambda s: s | {"attention.weight": torch.ones(4, 4, 1, 1)},
    "not form one head: 'fc', 'age'.*--head-prefix": lambda s: s | {"age.weight": torch.ones(5, 96)},
    "no pooling of": lambda s: without(s, "fc.") | {"head.weight": torch.ones(2, 192)},
}


@pytest.mark.parametrize("message", MISFITS)
def test_each_cause_of_a_mismatch_has_its_own_advice(message, few, tmp_path):
    torch.save(MISFITS[message](own_model().state_dict()), tmp_path / "x.pt")
    with pytest.raises(EmbedkitError, match=message) as caught:
        extract(few, tmp_path / "x.pt", classes=CLASSES)
    assert len(str(caught.value)) < 400


def test_one_of_several_heads_is_chosen_and_the_other_is_named(few, tmp_path, caplog):
    model = own_model()
    torch.save(model.state_dict() | {"age.weight": torch.ones(5, 96)}, tmp_path / "x.pt")
    cache = extract(few, tmp_path / "x.pt", classes=CLASSES, head_prefix="fc")
    assert np.array_equal(cache.about.head.bias, model.fc.bias.detach())
    assert "Not used from x.pt: age.weight" in caplog.text
    assert extract(few, tmp_path / "x.pt", head_prefix="none").about.head is None


def test_a_head_for_other_classes_is_dropped_with_a_warning_even_from_a_reused_cache(few, tmp_path, caplog):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "x.pt")
    for _ in range(2):
        caplog.clear()
        with caplog.at_level("INFO", "embedkit"):
            extract(few, tmp_path / "x.pt")
        levels = {record.message.partition(":")[0]: record.levelname for record in caplog.records}
        assert [levels[name] for name in ("Weights", "Features taken", "Head")] == ["INFO", "INFO", "WARNING"]


def test_a_moving_average_is_offered_and_loads_as_in_timm(few, tmp_path):
    path, saved = tmp_path / "best.pth.tar", {"state_dict": own_model().state_dict()}
    torch.save(saved | {"state_dict_ema": prefixed(own_model(1).state_dict(), "module.")}, path)
    with pytest.raises(EmbedkitError, match=r"--checkpoint-prefix.*moving average, 'state_dict_ema\.'"):
        extract(few, path, classes=CLASSES)
    cache = extract(few, path, classes=CLASSES, checkpoint_prefix="state_dict_ema")
    theirs = timm.create_model("test_resnet", num_classes=2, checkpoint_path=path).eval()
    np.testing.assert_allclose(cache.about.head.logits(cache.values[:]), logits_of(theirs, few), atol=1e-4)


def test_a_model_whose_features_are_random_is_refused(few, tiny_resnet, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, values: values + torch.rand_like(values))
    with pytest.raises(EmbedkitError, match="other features each time"):
        embedkit.extract(few, tiny_resnet, tmp_path / "x.h5")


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
    for name, cause in {"whole.pt": "would run its code.*weights_only=False", "text.pt": "damaged"}.items():
        with pytest.raises(EmbedkitError, match=rf"(?s){cause}.*state_dict\(\)"):
            extract(few, tmp_path / name)
