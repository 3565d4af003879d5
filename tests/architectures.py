"""A tiny model of any transformers architecture, made by shrinking its default config."""

import re

import numpy as np
import torch
import transformers
from PIL import Image

import embedkit
from embedkit import Fit, Head, Method
from tests import makers

SIDE = 32
# Each setting goes to every config that has it.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "emb_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "d_inner", "dff", "ffn_dim"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "projection_dim"], 16),
    "rotary_dim": 8,
    "vocab_size": 32,
    "max_position_embeddings": 80,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "image_size": SIDE,
    "patch_size": 8,
    "initializer_range": 0.2,
}


def shrunk(config_class, **settings):
    default = config_class()
    stored = default.to_dict()
    named = {default.attribute_map.get(key, key): value for key, value in SMALL.items()}
    small = {
        key: value
        for key, value in named.items()
        if key in stored and not isinstance(stored[key], list | tuple)
    }
    parts = {
        name: shrunk(type(part)).to_dict()
        for name in default.sub_configs
        if (part := getattr(default, name, None))
    }
    return config_class(**small | parts | settings)


def tiny_model(folder, kind, seed=0, **settings):
    """Save a model of a named class with its preprocessing, and return it."""
    torch.manual_seed(seed)
    model_class = getattr(transformers, kind)
    model = makers.shake_norms(model_class(shrunk(model_class.config_class, **settings)))
    model.save_pretrained(folder)
    pictures = model.main_input_name == "pixel_values" or hasattr(model, "get_image_features")
    (picture_processor() if pictures else plain_tokenizer()).save_pretrained(folder)
    return model


def picture_processor(side=SIDE):
    """It crops and does not scale the pictures of `square_pictures`, so no resizer's rounding hides a fault."""
    return transformers.BitImageProcessor(
        size={"shortest_edge": side}, crop_size={"height": side, "width": side}
    )


def plain_tokenizer():
    """A cased tokenizer without token types, which only some models take."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=transformers.BertTokenizer(
            makers.tiny_tokenizer().get_vocab(), do_lower_case=False
        ).backend_tokenizer,
        pad_token="[PAD]",
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask"],
    )


def square_pictures(folder, size=8, side=SIDE):
    """A manifest of pictures that need no resizing, and those pictures."""
    manifest = makers.picture_manifest(folder, size)
    pictures = [Image.open(folder / f"{row}.png").resize((side, side)) for row in range(size)]
    for row, picture in enumerate(pictures):
        picture.save(folder / f"{row}.png")
    return manifest, pictures


def single_texts(folder, size=8):
    """A manifest of texts of many lengths and with capitals, and those texts."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(makers.WORDS, rng.integers(6, 20))).capitalize() for _ in range(size)]
    lines = [
        (text, "ab"[label], split) for text, (label, _, split) in zip(texts, makers.layout(size), strict=True)
    ]
    return makers.write_csv(folder / "texts.csv", ["text", "label", "split"], lines), texts


def extracted(data, backbone, folder, **options):
    return embedkit.extract(data, backbone, folder / "x.h5", precision="float32", device="cpu", **options)


def assert_close(found, expected, tolerance=1e-4):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert found.shape == expected.shape
    assert np.ptp(expected, axis=0).max() > 10 * tolerance * np.abs(expected).max(), "the rows are all alike"
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def card_names(folder):
    """Run the code of an export's model card, and return what it defines."""
    names = {"folder": str(folder)}
    exec(re.search("```python(.*?)```", (folder / "README.md").read_text(), re.S)[1], names)
    return names


def repaired(cache, folder, **options):
    """Export a random head with a bias, and return the export with that head's logits on the cache."""

    def random_head(task):
        rng = np.random.default_rng(0)
        return Fit(Head(rng.normal(size=(2, task.features.shape[1])), rng.normal(size=2)))

    results = embedkit.probe(cache, [Method("random", "", random_head, seeds=(1,))])
    done = embedkit.export(results, folder / "out", "random", **options)
    return done.folder, done.result.head.logits(cache.values[:])
