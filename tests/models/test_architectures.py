"""Each architecture gives the features of its library, run on one input at a time, or a clear refusal."""

import pytest
import timm
import torch
import transformers

from embedkit import EmbedkitError
from tests import makers
from tests.architectures import (
    assert_close,
    extracted,
    picture_processor,
    plain_tokenizer,
    single_texts,
    square_pictures,
    tiny_model,
)

STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
PICTURE_CLASSIFIERS = {
    **{
        name: {}
        for name in ("ViT", "DeiT", "Beit", "Dinov2", "Dinov2WithRegisters", "IJepa", "CLIP", "Siglip")
    },
    "ResNet": STAGES,
    "ConvNext": STAGES | {"num_stages": 2, "patch_size": 4},
    "RegNet": STAGES | {"groups_width": 4},
    "Swin": {
        "depths": [1, 1],
        "num_heads": [1, 2],
        "embed_dim": 16,
        "window_size": 2,
        "num_hidden_layers": 2,
    },
}
TEXT_CLASSIFIERS = {
    **{
        name: {} for name in ("Bert", "Roberta", "XLMRoberta", "Camembert", "DistilBert", "Albert", "Electra")
    },
    **{name: {} for name in ("MPNet", "ModernBert", "Bart", "GPT2", "Llama", "Qwen3", "Gemma2", "OPT")},
    # Padding changes the features of these.
    **{name: {} for name in ("ConvBert", "FNet", "XLNet", "Nystromformer")},
}


def image_features(model, inputs):
    return model.get_image_features(**inputs).pooler_output


def pooler(model, inputs):
    return model(**inputs).pooler_output


def token_mean(model, inputs):
    return model.base_model(**inputs).last_hidden_state.mean(1)


def encoder_mean(model, inputs):
    return model.encoder(**inputs).last_hidden_state.mean(1)


def last_token(model, inputs):
    return model.base_model(**inputs).last_hidden_state[:, -1]


def unmasked_patch_mean(model, inputs):
    model.config.mask_ratio = 0.0
    return model.vit(**inputs).last_hidden_state[:, 1:].mean(1)


BASE_MODELS = {
    "CLIPModel": image_features,
    "SiglipModel": image_features,
    "ChineseCLIPModel": image_features,
    "BlipModel": image_features,
    "CLIPVisionModelWithProjection": lambda model, inputs: model(**inputs).image_embeds,
    "SiglipVisionModel": pooler,
    "ViTMAEForPreTraining": unmasked_patch_mean,
    "DINOv3ViTModel": lambda model, inputs: model(**inputs).last_hidden_state[:, 1:].mean(1),
    "PvtModel": lambda model, inputs: model(**inputs).last_hidden_state[:, 0],
    "BertModel": pooler,
    "XLMRobertaForMaskedLM": token_mean,
    "T5Model": encoder_mean,
    "LlamaForCausalLM": last_token,
}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 2}
TIMM = {
    **{
        f"test_{name}": {}
        for name in ("resnet", "byobnet", "efficientnet_gn", "convnext2", "nfnet", "mambaout")
    },
    "mobilenetv3_small_050": {},
    "vit_base_patch16_siglip_224": VIT,
    "vit_base_patch16_clip_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "beit_base_patch16_224": VIT,
}
REFUSED = {
    "Wav2Vec2Model": {"conv_dim": [8] * 7},
    "VideoMAEModel": {},
    "Siglip2Model": {},
    "XmodModel": {},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """By whether a model takes pictures: a manifest, and the library's inputs for each row."""
    folder = tmp_path_factory.mktemp("data")
    (pictures, opened), (texts, read) = square_pictures(folder), single_texts(folder)
    processor, tokenizer = picture_processor(), plain_tokenizer()
    return {
        True: (pictures, [processor(picture, return_tensors="pt") for picture in opened]),
        False: (texts, [tokenizer(text, return_tensors="pt") for text in read]),
    }


def data_for(folder, data):
    return data[(folder / "preprocessor_config.json").exists()]


def test_the_count():
    assert sum(map(len, (PICTURE_CLASSIFIERS, TEXT_CLASSIFIERS, BASE_MODELS, TIMM))) >= 40


@pytest.mark.parametrize("family", [*PICTURE_CLASSIFIERS, *TEXT_CLASSIFIERS])
@torch.no_grad()
def test_a_classifier_gives_its_last_layers_input_and_its_logits(family, data, tmp_path):
    kind = family + (
        "ForImageClassification" if family in PICTURE_CLASSIFIERS else "ForSequenceClassification"
    )
    manifest, rows = data[family in PICTURE_CLASSIFIERS]
    names = ["across", "down"] if family in PICTURE_CLASSIFIERS else ["a", "b"]
    settings = (PICTURE_CLASSIFIERS | TEXT_CLASSIFIERS)[family]
    model = tiny_model(tmp_path / "model", kind, id2label=dict(enumerate(names)), **settings)
    seen = []
    (last,) = (layer for layer in model.modules() if getattr(layer, "out_features", None) == 2)
    last.register_forward_pre_hook(lambda _, given: seen.append(given[0].reshape(-1, last.in_features)[-1]))
    logits = torch.cat([model(**row).logits for row in rows])
    cache = extracted(manifest, tmp_path / "model", tmp_path)
    assert_close(cache.values[:], torch.stack(seen))
    assert_close(cache.about.head.logits(cache.values[:]), logits)


@pytest.mark.parametrize("kind", BASE_MODELS)
@torch.no_grad()
def test_a_model_without_a_classifier(kind, data, tmp_path):
    model = tiny_model(tmp_path / "model", kind)
    manifest, rows = data_for(tmp_path / "model", data)
    expected = torch.cat([BASE_MODELS[kind](model, row) for row in rows])
    assert_close(extracted(manifest, tmp_path / "model", tmp_path).values[:], expected)


@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_timm(name, data, tmp_path):
    manifest, rows = data[True]
    model = timm.create_model(f"local-dir:{timm_folder(tmp_path / 'model', name)}", pretrained=True).eval()
    hidden = [model.forward_features(row["pixel_values"]) for row in rows]
    expected = torch.cat([model.forward_head(each, pre_logits=True) for each in hidden])
    assert_close(extracted(manifest, tmp_path / "model", tmp_path).values[:], expected)


def timm_folder(folder, name):
    torch.manual_seed(0)
    model, processor = makers.shake_norms(timm.create_model(name, **TIMM[name])), picture_processor()
    steps = {
        "input_size": (3, 32, 32),
        "crop_pct": 1.0,
        "mean": processor.image_mean,
        "std": processor.image_std,
    }
    model.pretrained_cfg |= steps
    timm.models._hub.save_for_hf(model, folder, model_args=TIMM[name], safe_serialization=True)
    return folder


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_needs_other_inputs_is_refused(kind, data, tmp_path):
    tiny_model(tmp_path / "model", kind, **REFUSED[kind])
    with pytest.raises(EmbedkitError, match=r"cannot run on these inputs: .* or choose a model"):
        extracted(data_for(tmp_path / "model", data)[0], tmp_path / "model", tmp_path)


def test_a_decoder_builds_no_cache_of_keys_and_values(data, tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", "LlamaForCausalLM")
    monkeypatch.setattr(transformers.DynamicCache, "update", lambda *_, **__: pytest.fail("a cache is built"))
    for pooling in (None, "mean"):
        extracted(data[False][0], tmp_path / "model", tmp_path, pooling=pooling)
    with pytest.raises(pytest.fail.Exception):
        model(**data[False][1][0])
