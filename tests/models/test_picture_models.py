"""Image-text models and distilled DeiT: their own features, and exports that their libraries load."""

import pytest
import torch
import transformers

from tests.architectures import (
    assert_close,
    card_names,
    extracted,
    picture_processor,
    repaired,
    square_pictures,
    tiny_model,
)


@pytest.mark.parametrize(
    ("kind", "side", "pooling"),
    [
        ("CLIPModel", 32, None),
        ("CLIPModel", 48, None),
        ("CLIPModel", 32, "pooler"),
        ("SiglipModel", 32, None),
        ("SiglipModel", 48, None),
    ],
)
def test_an_image_text_model_gives_its_embedding_and_exports(kind, side, pooling, tmp_path):
    manifest, pictures = square_pictures(tmp_path, 16, side)
    model = tiny_model(tmp_path / "model", kind)
    processor = picture_processor()
    processor._processor_class = kind.replace("Model", "Processor")  # as on the Hub
    processor.save_pretrained(tmp_path / "model")
    embed = model.vision_model if pooling else model.get_image_features
    inputs = picture_processor(side)(pictures, return_tensors="pt")
    cache = extracted(manifest, tmp_path / "model", tmp_path, image_size=side, pooling=pooling)
    assert_close(cache.values[:], embed(**inputs, interpolate_pos_encoding=side != 32).pooler_output)
    folder, logits = repaired(cache, tmp_path)
    assert_close(card_names(folder)["model"].encode(pictures), logits)
    again = extracted(manifest, folder, tmp_path / "again", held_out=True)
    assert_close(again.about.head.logits(again.values[:]), logits)
    repaired(again, tmp_path / "again")


def test_a_distilled_deit_keeps_both_heads(tmp_path):
    manifest, pictures = square_pictures(tmp_path, 16)
    kind, inputs = "DeiTForImageClassificationWithTeacher", picture_processor()(pictures, return_tensors="pt")
    model = tiny_model(tmp_path / "model", kind, id2label={0: "across", 1: "down"})
    other = tiny_model(tmp_path / "other", kind, seed=1, id2label={0: "across", 1: "down"})
    for own, options in ((other, {"checkpoint": tmp_path / "other"}), (model, {})):
        cache = extracted(manifest, tmp_path / "model", tmp_path, **options)
        assert_close(cache.values[:], own.deit(**inputs).last_hidden_state[:, :2].flatten(1))
        assert_close(cache.about.head.logits(cache.values[:]), own(**inputs).logits)
    folder, logits = repaired(cache, tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(folder)
    assert_close(logits, loaded(**inputs).logits)


def test_vit_mae_gives_the_same_bits_twice(tmp_path):
    manifest, _ = square_pictures(tmp_path)
    tiny_model(tmp_path / "model", "ViTMAEModel")
    first, second = (extracted(manifest, tmp_path / "model", tmp_path / name).values[:] for name in "ab")
    assert torch.equal(torch.tensor(first), torch.tensor(second))


def test_a_cache_from_older_loaders_is_reused_only_by_its_fingerprint(tmp_path, monkeypatch):
    manifest, _ = square_pictures(tmp_path)
    tiny_model(tmp_path / "model", "CLIPModel")
    with monkeypatch.context() as older:
        older.setattr("embedkit.api.extract.LOADERS_VERSION", 1)
        older.setattr("embedkit.models.loaders.towers.embedding_class", lambda _: None)
        assert extracted(manifest, tmp_path / "model", tmp_path).about.width == 32
    assert extracted(manifest, tmp_path / "model", tmp_path).about.width == 16
    monkeypatch.setattr("embedkit.api.extract.LOADERS_VERSION", 1000)
    monkeypatch.setattr("embedkit.models.extract.run_job", lambda *_: pytest.fail("computed again"))
    assert extracted(manifest, tmp_path / "model", tmp_path).about.width == 16
