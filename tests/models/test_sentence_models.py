"""A sentence-transformers model gives what `encode` gives, and so does its export."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from embedkit import EmbedkitError
from embedkit.config import BackboneSpec
from embedkit.models.loaders import load_backbone
from tests.architectures import (
    assert_close,
    card_names,
    extracted,
    plain_tokenizer,
    repaired,
    single_texts,
    tiny_model,
)

PROMPT = {"prompts": {"query": "the plot was "}, "default_prompt_name": "query"}
# The transformer, its options, the modules after it, and the options of the whole model.
CASES = {
    "plain": ("BertModel", {"max_seq_length": 12}, lambda: [modules.Pooling(32), modules.Normalize()], {}),
    "prompt": ("BertModel", {}, lambda: [modules.Pooling(32)], PROMPT),
    "prompt left out": ("BertModel", {}, lambda: [modules.Pooling(32, include_prompt=False)], PROMPT),
    "lower case": ("BertModel", {"do_lower_case": True}, lambda: [modules.Pooling(32)], {}),
    "weighted": ("GPT2Model", {}, lambda: [modules.Pooling(32, "weightedmean")], {}),
    "joined": ("MPNetModel", {}, lambda: [modules.Pooling(32, ("cls", "max", "mean_sqrt_len_tokens"))], {}),
    "dense": ("T5EncoderModel", {}, lambda: [modules.Pooling(32), modules.Dense(32, 8), modules.Normalize()], {}),
    "truncated": ("Qwen3Model", {}, lambda: [modules.Pooling(32, "lasttoken")], {"truncate_dim": 8}),
}  # fmt: skip


def sentence_model(folder, name):
    kind, settings, later, options = CASES[name]
    tiny_model(folder / "trunk", kind)
    first = modules.Transformer(str(folder / "trunk"), **settings)
    SentenceTransformer(modules=[first, *later()], **options).save(
        str(folder / "model"), create_model_card=False
    )
    if settings.get("do_lower_case"):  # older releases declare it, and save the tokenizer as it was
        plain_tokenizer().save_pretrained(folder / "model")
        (folder / "model/sentence_bert_config.json").write_text(json.dumps(settings))
    return folder / "model"


@pytest.mark.parametrize("name", CASES)
def test_the_features_and_the_export(name, tmp_path):
    (manifest, texts), model = single_texts(tmp_path, 16), sentence_model(tmp_path, name)
    cache = extracted(manifest, model, tmp_path)
    assert_close(cache.values[:], SentenceTransformer(str(model)).encode(texts))
    folder, logits = repaired(cache, tmp_path)
    names = card_names(folder)
    assert_close(names["model"].encode(texts), logits)
    assert names["classes"] == {0: "a", 1: "b"}


def test_each_setting_changes_the_fingerprint(tmp_path):
    names = ("prompt", "prompt left out", "lower case")
    found = {
        load_backbone(BackboneSpec(str(sentence_model(tmp_path / name, name)))).fingerprint()
        for name in names
    }
    plain = load_backbone(BackboneSpec(str(tmp_path / "prompt/trunk"), pooling="mean")).fingerprint()
    assert len(found | {plain}) == 4


def test_a_plain_pooling_has_the_fingerprint_of_that_option(tmp_path):
    model = sentence_model(tmp_path, "plain")
    listed = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps(listed[:2]))
    own, chosen = (load_backbone(BackboneSpec(str(model), pooling=how)) for how in (None, "mean"))
    assert own.fingerprint() == chosen.fingerprint()


def test_the_onnx_card_adds_the_prompt(tmp_path):
    manifest, texts = single_texts(tmp_path, 16)
    cache = extracted(manifest, sentence_model(tmp_path, "prompt"), tmp_path)
    folder, logits = repaired(cache, tmp_path, format="onnx")
    names, seen = card_names(folder), []
    run = names["session"].run
    names["session"].run = lambda *given: seen.extend(run(*given)) or seen
    names["classify"](texts)
    assert_close(seen[0], logits)


def test_a_chat_template_is_refused_only_where_encode_applies_it(tmp_path):
    (manifest, texts), model = single_texts(tmp_path), sentence_model(tmp_path, "truncated")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}the {{ m['content'] }} but{% endfor %}"
    )
    (model / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    assert_close(
        extracted(manifest, model, tmp_path).values[:], SentenceTransformer(str(model)).encode(texts)
    )
    chatting = SentenceTransformer(modules=[modules.Transformer(str(model)), modules.Pooling(32)])
    chatting.save(str(tmp_path / "chat"), create_model_card=False)
    with pytest.raises(EmbedkitError, match="chat template"):
        extracted(manifest, tmp_path / "chat", tmp_path)


def test_missing_weights_and_foreign_modules_are_refused(tmp_path):
    (manifest, _), model = single_texts(tmp_path), sentence_model(tmp_path, "plain")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(EmbedkitError, match=r"no weights for .*layer\.2"):
        extracted(manifest, model, tmp_path)
    (model / "own.py").write_text("raise SystemExit")
    listed = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([listed[0], listed[1] | {"type": "own.Pooling"}]))
    with pytest.raises(EmbedkitError, match=r"own\.Pooling"):
        extracted(manifest, model, tmp_path)


def test_an_adapter_in_a_sentence_model(tmp_path):
    peft = pytest.importorskip("peft")
    manifest, texts = single_texts(tmp_path, 16)
    model = SentenceTransformer(str(sentence_model(tmp_path, "prompt")))
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(str(tmp_path / "adapted"), create_model_card=False)
    cache = extracted(manifest, tmp_path / "adapted", tmp_path)
    assert_close(cache.values[:], model.encode(texts))
    folder, logits = repaired(cache, tmp_path)
    assert_close(card_names(folder)["model"].encode(texts), logits)
