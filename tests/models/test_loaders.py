"""Features equal those of each library's own float32 model and preprocessing."""

import csv
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

import embedkit
from embedkit import EmbedkitError
from tests import makers


def lines_of(manifest):
    with manifest.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return makers.picture_manifest(tmp_path_factory.mktemp("few"), 8)


def opened(manifest):
    return [Image.open(manifest.parent / line["path"]).convert("RGB") for line in lines_of(manifest)]


def extracted(data, backbone, folder, **options):
    return embedkit.extract(
        data, backbone, folder / "x.h5", **{"precision": "float32", "device": "cpu"} | options
    )


def assert_same(cache, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert np.abs(cache.values[:] - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    ("name", "rewrites"),
    [
        ("test_resnet", ["fold_batch_norm"]),
        ("test_efficientnet", ["fold_batch_norm"]),
        ("test_vit", ["class_token_only"]),
        ("test_vit2", []),
        ("test_convnext", []),
    ],
)
def test_timm(name, rewrites, batch_size, few, tmp_path):
    torch.manual_seed(0)
    model = makers.shake_norms(timm.create_model(name))
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    expected = model.forward_head(
        model.forward_features(torch.stack([transform(p) for p in opened(few)])), pre_logits=True
    )
    cache = extracted(
        few, f"timm:{name}", tmp_path, checkpoint=tmp_path / "weights.pt", batch_size=batch_size
    )
    assert_same(cache, expected)
    assert cache.about.width != 1000, "these are logits"
    assert cache.about.provenance["tuning"]["rewrites"] == rewrites


def test_torchvision(few, tmp_path):
    model = makers.shake_norms(torchvision.models.shufflenet_v2_x0_5())
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.fc, transform = (
        torch.nn.Identity(),
        torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms(),
    )
    cache = extracted(few, "torchvision:shufflenet_v2_x0_5", tmp_path, checkpoint=tmp_path / "weights.pt")
    assert_same(cache, model(torch.stack([transform(picture) for picture in opened(few)])))


@pytest.mark.hub
def test_pretrained_resnet_18(few, tmp_path):
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    assert_same(
        extracted(few, "timm:resnet18.tv_in1k", tmp_path),
        model(torch.stack([transform(p) for p in opened(few)])),
    )


@pytest.mark.hub
def test_a_sentence_transformers_model_is_mean_pooled_to_unit_length(texts, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    means = [
        model(**tokenizer(line["text"], line["text_pair"], return_tensors="pt")).last_hidden_state[0].mean(0)
        for line in lines_of(texts)
    ]
    assert_same(extracted(texts, f"hf:{name}", tmp_path), torch.nn.functional.normalize(torch.stack(means)))


@pytest.mark.hub
def test_downloaded_weights_need_no_network(few, tmp_path):
    expected = extracted(few, "timm:resnet18.tv_in1k", tmp_path).values[:]
    command = [
        sys.executable,
        "-m",
        "embedkit",
        "extract",
        few,
        "-b",
        "timm:resnet18.tv_in1k",
        "--precision",
        "float32",
        "--device",
        "cpu",
    ]
    with socket.socket() as deaf:  # bound but not listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        subprocess.run([*command, "-o", tmp_path / "offline.h5"], env=os.environ | nowhere, check=True)
    np.testing.assert_allclose(embedkit.open_cache(tmp_path / "offline.h5").values[:], expected, atol=1e-5)


def vision_folder(folder, kind):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = model(model.config_class(image_size=32, patch_size=8, num_labels=1000, **sizes)).eval()
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def test_a_vit_gives_its_class_token_and_never_an_untrained_pooler(few, tmp_path):
    model, processor = vision_folder(tmp_path / "vit", "ViTForImageClassification")
    hidden = model.vit(**processor(opened(few), return_tensors="pt")).last_hidden_state
    assert_same(
        extracted(few, tmp_path / "vit", tmp_path), hidden[:, 0], 0.01
    )  # the two resizers round differently
    assert_same(extracted(few, tmp_path / "vit", tmp_path, pooling="mean"), hidden[:, 1:].mean(1), 0.01)
    with pytest.raises(EmbedkitError, match=r"no weights for pooler\.dense"):
        extracted(few, tmp_path / "vit", tmp_path, pooling="pooler")


def test_dinov2_gives_the_class_token_joined_to_the_patch_mean(few, tmp_path):
    model, processor = vision_folder(tmp_path / "dino", "Dinov2Model")
    hidden = model(**processor(opened(few), return_tensors="pt")).last_hidden_state
    assert_same(
        extracted(few, tmp_path / "dino", tmp_path), torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1), 0.01
    )


def one_by_one(folder, kind, texts):
    model, tokenizer = (
        getattr(transformers, kind).from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    return [
        model(**tokenizer(line["text"], line["text_pair"], return_tensors="pt")) for line in lines_of(texts)
    ]


@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize("pooling", [None, "cls", "mean", "max", "last"])
def test_bert_whatever_the_batch_size(pooling, batch_size, texts, tiny_bert, tmp_path):
    take = {
        None: lambda output: output.pooler_output[0],
        "cls": lambda output: output.last_hidden_state[0, 0],
        "mean": lambda output: output.last_hidden_state[0].mean(0),
        "max": lambda output: output.last_hidden_state[0].amax(0),
        "last": lambda output: output.last_hidden_state[0, -1],
    }[pooling]
    expected = torch.stack([take(output) for output in one_by_one(tiny_bert, "BertModel", texts)])
    assert_same(extracted(texts, tiny_bert, tmp_path, pooling=pooling, batch_size=batch_size), expected)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "GPT2"])
def test_a_text_classifiers_head_on_its_features_gives_its_logits(family, texts, tmp_path):
    kind = f"{family}ForSequenceClassification"
    folder = makers.tiny_bert(tmp_path / "model", kind, id2label={0: "GOOD", 1: "BAD"}, pad_token_id=0)
    cache = extracted(texts, folder, tmp_path)
    expected = torch.cat([output.logits for output in one_by_one(folder, kind, texts)]).detach()
    np.testing.assert_allclose(cache.about.head.logits(cache.values[:]), expected, atol=1e-4)
    assert cache.about.rows.classes == ("good", "bad")
    assert cache.about.rows.labels.values() == [line["label"] for line in lines_of(texts)]


def test_a_model_with_weights_missing_is_refused(texts, tmp_path):
    folder = makers.tiny_bert(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(EmbedkitError, match=r"no weights for .*layer\.2"):
        extracted(texts, folder, tmp_path)


def test_truncated_texts_are_counted(texts, tiny_bert, tmp_path, caplog):
    too_long = sum(len(line["text"].split()) + 2 + 3 > 20 for line in lines_of(texts))
    assert extracted(texts, tiny_bert, tmp_path, max_length=20).about.provenance["truncated"] == too_long > 0
    assert f"{too_long} of 96 texts are cut to 20 tokens" in caplog.text


def test_preprocessing_can_be_overridden(few, tiny_resnet, tmp_path):
    model, v2 = timm.create_model(f"local-dir:{tiny_resnet}", pretrained=True).eval(), torchvision.transforms
    model.reset_classifier(0)
    transform = v2.Compose(
        [v2.Resize((50, 50), Image.BICUBIC), v2.CenterCrop(41), v2.ToTensor(), v2.Normalize(0.5, 0.25)]
    )
    options = {
        "resize": 50,
        "image_size": 41,
        "squash": True,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    assert_same(
        extracted(few, tiny_resnet, tmp_path, **options),
        model(torch.stack([transform(p) for p in opened(few)])),
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet50", "Write timm:NAME"),
        ("timm:resnet18.tv_in1", "Did you mean timm:resnet18.tv_in1k"),
        ("torchvision:resnet18.V9", "IMAGENET1K_V1"),
    ],
)
def test_unknown_backbones(name, message, few, tmp_path):
    with pytest.raises(EmbedkitError, match=message):
        extracted(few, name, tmp_path)


def test_a_text_model_refuses_pictures(few, tiny_bert, tmp_path):
    with pytest.raises(EmbedkitError, match=r"takes texts, but .* holds pictures"):
        extracted(few, tiny_bert, tmp_path)
