"""Folders that Trainer writes, and LoRA adapters, as a backbone, a checkpoint and an early checkpoint."""

import json
import re
import shutil
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from embedkit import EmbedkitError
from tests.architectures import (
    assert_close,
    extracted,
    picture_processor,
    plain_tokenizer,
    repaired,
    single_texts,
    square_pictures,
    tiny_model,
)

VIT, NAMES = "ViTForImageClassification", {0: "down", 1: "across"}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    manifest, opened = square_pictures(tmp_path_factory.mktemp("pictures"), 16)
    return manifest, picture_processor()(opened, return_tensors="pt")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    manifest, read = single_texts(tmp_path_factory.mktemp("texts"), 16)
    return manifest, plain_tokenizer()(read, padding=True, return_tensors="pt")


def own_logits(cache):
    return cache.about.head.logits(cache.values[:])


def assert_early(cache, expected):
    (found,) = cache.about.early_logits.values()
    rows = cache.about.rows.in_split("val")
    assert_close(found[rows] if len(found) > len(rows) else found, expected[rows])


@pytest.mark.parametrize("form", ["folder", "file", "shards", "wrapped"])
def test_weights_under_the_names_of_the_librarys_files(form, pictures, tmp_path):
    (manifest, inputs), path = pictures, tmp_path / "checkpoint-10"
    tiny_model(tmp_path / "base", VIT, num_labels=5)
    tiny_model(tmp_path / "final", VIT, id2label=NAMES)
    model = tiny_model(path, VIT, seed=1, id2label=NAMES)
    stored = load_file(path / "model.safetensors")
    assert stored.keys() != model.state_dict().keys(), "this model needs no renaming"
    if form == "shards":
        model.save_pretrained(path := tmp_path / "shards", max_shard_size="20KB")
    elif form == "wrapped":
        torch.save({f"module.{key}": value for key, value in stored.items()}, path := tmp_path / "last.pt")
    elif form == "file":
        path /= "model.safetensors"
    classes = list(NAMES.values()) if form == "wrapped" else None
    cache = extracted(manifest, tmp_path / "base", tmp_path, checkpoint=path, classes=classes)
    assert cache.about.rows.classes == ("down", "across")
    assert_close(own_logits(cache), model(**inputs).logits)
    repaired(cache, tmp_path)
    assert_early(extracted(manifest, tmp_path / "final", tmp_path, early=[path]), model(**inputs).logits)


def test_a_folder_that_does_not_fit_is_refused(pictures, tmp_path):
    tiny_model(tmp_path / "final", VIT, id2label=NAMES)
    tiny_model(tmp_path / "shallow", VIT, id2label=NAMES, num_hidden_layers=1)
    tiny_model(tmp_path / "wide", VIT, id2label=NAMES, intermediate_size=40)
    tiny_model(tmp_path / "bare", "ViTModel")
    for options, message in (
        ({"early": [tmp_path / "shallow"]}, "does not fit"),
        ({"early": [tmp_path / "wide"]}, "does not fit"),
        ({"checkpoint": tmp_path / "bare"}, "Give it as --backbone"),
        ({"checkpoint": tmp_path}, "has no model.safetensors"),
    ):
        with pytest.raises(EmbedkitError, match=message):
            extracted(pictures[0], tmp_path / "final", tmp_path, **options)


def test_a_folder_without_preprocessing_takes_the_options_or_its_bases(pictures, texts, tmp_path):
    model = tiny_model(tmp_path / "vit", VIT, id2label=NAMES)
    (tmp_path / "vit/preprocessor_config.json").unlink()
    with pytest.raises(EmbedkitError, match="--image-size, --mean and --std"):
        extracted(pictures[0], tmp_path / "vit", tmp_path)
    own = picture_processor()
    cache = extracted(
        pictures[0], tmp_path / "vit", tmp_path, image_size=32, mean=own.image_mean, std=own.image_std
    )
    assert_close(own_logits(cache), model(**pictures[1]).logits)
    repaired(cache, tmp_path)

    model = tiny_model(tmp_path / "base", "BertForSequenceClassification", id2label={0: "a", 1: "b"})
    model.save_pretrained(tmp_path / "bert")
    with pytest.raises(EmbedkitError, match=r"no tokenizer files.*after --checkpoint"):
        extracted(texts[0], tmp_path / "bert", tmp_path)
    cache = extracted(texts[0], tmp_path / "base", tmp_path, checkpoint=tmp_path / "bert")
    assert_close(own_logits(cache), model(**texts[1]).logits)


def adapter(folder, base, seed=0, kind=transformers.AutoModelForSequenceClassification, **settings):
    torch.manual_seed(seed)
    model = kind.from_pretrained(base, num_labels=2, ignore_mismatched_sizes=True)
    settings = {"task_type": "SEQ_CLS", "r": 2, "init_lora_weights": False} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertModel", {}),
        ("XLMRobertaForMaskedLM", {"use_dora": True}),
        ("DistilBertModel", {"target_modules": ["q_lin"]}),
    ],
)
def test_an_adapter_gives_its_logits_and_is_exported_for_both_libraries(kind, settings, texts, tmp_path):
    (manifest, inputs), base, classes = texts, tmp_path / "base", ["a", "b"]
    tiny_model(base, kind)
    early, final = (adapter(tmp_path / str(seed), base, seed, **settings) for seed in (1, 2))
    cache = extracted(manifest, tmp_path / "2", tmp_path, classes=classes, early=[tmp_path / "1"])
    assert_close(own_logits(cache), final(**inputs).logits)
    assert_early(cache, early(**inputs).logits)
    folder, logits = repaired(cache, tmp_path)
    for loaded in (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        peft.PeftModel.from_pretrained(
            transformers.AutoModelForSequenceClassification.from_pretrained(base), folder / "adapter"
        ),
    ):
        assert_close(logits, loaded.eval()(**inputs).logits)


@pytest.mark.parametrize("older", [False, True])
def test_an_adapter_of_a_picture_model(older, pictures, tmp_path):
    (manifest, inputs), kind = pictures, transformers.AutoModelForImageClassification
    tiny_model(tmp_path / "base", VIT, num_labels=5)
    settings = {"task_type": None, "target_modules": ["q_proj"], "modules_to_save": ["classifier"]}
    model = adapter(tmp_path / "adapter", tmp_path / "base", kind=kind, **settings)
    if older:  # from transformers 4, whose layers had other names
        path, name = (
            tmp_path / "adapter/adapter_model.safetensors",
            r"encoder.layer.\1.attention.attention.query",
        )
        stored = load_file(path)
        save_file(
            {re.sub(r"layers.(\d).attention.q_proj", name, key): stored[key].clone() for key in stored}, path
        )
        assert load_file(path).keys() != stored.keys()
        path = path.with_name("adapter_config.json")
        path.write_text(path.read_text().replace("q_proj", "query"))
    cache = extracted(manifest, tmp_path / "adapter", tmp_path, classes=["down", "across"])
    assert_close(own_logits(cache), model(**inputs).logits)
    assert (repaired(cache, tmp_path)[0] / "adapter").is_dir()


def test_a_moved_base_is_named_as_the_backbone(texts, tmp_path):
    tiny_model(tmp_path / "base", "LlamaForCausalLM")
    model, weights = (
        adapter(tmp_path / "adapter", tmp_path / "base"),
        tmp_path / "adapter/adapter_model.safetensors",
    )
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(EmbedkitError, match="Give it as --backbone"):
        extracted(texts[0], tmp_path / "adapter", tmp_path)
    cache = extracted(texts[0], moved, tmp_path, checkpoint=weights, classes=["a", "b"])
    assert_close(before := own_logits(cache), model(**texts[1]).logits)
    settings = tmp_path / "adapter/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": 1}))
    cache = extracted(texts[0], moved, tmp_path, checkpoint=weights, classes=["a", "b"])
    assert not np.allclose(own_logits(cache), before)
    assert not (repaired(cache, tmp_path)[0] / "adapter").exists(), "this head has no place for a bias"


def test_an_adapter_that_cannot_give_its_model_is_refused(texts, tmp_path, monkeypatch):
    def refused(message, backbone=tmp_path / "adapter", **options):
        with pytest.raises(EmbedkitError, match=message):
            extracted(texts[0], backbone, tmp_path, classes=["a", "b"], **options)

    tiny_model(tmp_path / "base", "BertModel")
    tiny_model(tmp_path / "no pooler", "BertForMaskedLM")
    tiny_model(tmp_path / "shallow", "BertModel", num_hidden_layers=1)
    adapter(tmp_path / "adapter", tmp_path / "base")
    weights = tmp_path / "adapter/adapter_model.safetensors"
    refused(r"holds bert\.pooler.*modules_to_save", tmp_path / "no pooler", checkpoint=weights)
    refused("cannot be merged", tmp_path / "shallow", checkpoint=weights)
    refused("not beside it", tmp_path / "base", checkpoint=shutil.copy(weights, tmp_path))
    save_file({key: value.clone() for key, value in load_file(weights).items() if ".1." not in key}, weights)
    refused("cannot be merged")
    monkeypatch.setitem(sys.modules, "peft", None)
    refused(r"pip install '\.\[peft\]'")
