import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image

import embedkit
from embedkit import EmbedkitError
from embedkit.api import naming
from embedkit.models.image_text import ImageTextModel
from tests import makers
from tests.discovery.worlds import planted

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


@pytest.fixture(scope="module")
def coloured(tmp_path_factory):
    """A cache whose shortcut is the colour of its pictures."""
    folder, (features, _) = tmp_path_factory.mktemp("coloured"), planted("plain")
    rows, rng = features.rows, np.random.default_rng(0)
    for name, cue in zip(rows.ids, rows.attributes["cue"].codes, strict=True):
        pixels = rng.integers(0, 40, (4, 4, 3)) + COLOURS["blue" if cue else "red"]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}.png")
    lines = zip(rows.ids + ".png", rows.labels.values(), rows.splits, strict=True)
    data = makers.write_csv(folder / "data.csv", ["path", "label", "split"], lines)
    return embedkit.import_features(features.values, data, folder / "a.h5")


@pytest.fixture(scope="module")
def tiny_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes
        | {"vocab_size": 64, "max_position_embeddings": 32, "eos_token_id": 1, "bos_token_id": 0},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    letters = "abcdefghijklmnopqrstuvwxyz."
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    transformers.CLIPProcessor(pictures, tokenizer).save_pretrained(folder)
    return folder


def test_similarities_are_the_models_own_logits(coloured, tiny_clip, monkeypatch):
    monkeypatch.setenv("EMBEDKIT_CPU_PRECISION", "float32")
    paths, model = (
        [str(coloured.path.with_name(f"r{row}.png")) for row in range(5)],
        ImageTextModel(str(tiny_clip), "cpu"),
    )
    inputs = model.processor(
        text=["red", "a blue sky"], images=list(map(Image.open, paths)), padding=True, return_tensors="pt"
    )
    expected = (model.model(**inputs).logits_per_image / model.model.logit_scale.exp()).detach()
    np.testing.assert_allclose(
        model.pictures(paths) @ model.phrases(["red", "a blue sky"]).T, expected, atol=1e-4
    )


def test_slices_are_named_from_a_bounded_sample_which_is_kept(
    cli, coloured, tiny_clip, monkeypatch, tmp_path
):
    seen = []

    def pictures(_, paths):
        seen.extend(paths)
        return np.array([np.asarray(Image.open(path)).mean(axis=(0, 1)) for path in paths]) / 200

    monkeypatch.setattr(ImageTextModel, "pictures", pictures)
    monkeypatch.setattr(
        ImageTextModel,
        "phrases",
        lambda _, texts: np.array([COLOURS[t.split()[-1][:-1].lower()] for t in texts]) / 200,
    )
    (tmp_path / "words.txt").write_text("\ufeff# colours\r\ngreen; Blue\r\n\r\n red \r\nblue\r\n")
    command = "discover", coloured.path, "--describe-with", tiny_clip, "--words", "words.txt", "--json"
    first = cli(*command)[1]
    assert {own["class"]: own["words"][0] for own in json.loads(first)["slices"]} == {
        "c0": "Blue",
        "c1": "red",
    }
    assert 0 < len(seen) <= 160
    monkeypatch.setattr(ImageTextModel, "__init__", None)
    assert cli(*command)[1] == first

    page = embedkit.write_report(
        embedkit.probe(coloured, ["logistic", "auto"], seeds=[1]), "report.html"
    ).read_text()
    assert page.index("c0 fails on: Blue") < page.index("</section>") < page.index("The rest of the class")


def test_pictures_in_a_shard_get_the_words_of_their_files(coloured, tiny_clip, tmp_path):
    folder, rows = coloured.path.parent, coloured.about.rows
    pictures = [{"bytes": (folder / name).read_bytes(), "path": name} for name in rows.ids]
    table = pa.table({"image": pictures, "label": rows.labels.values(), "split": rows.splits})
    pq.write_table(table, tmp_path / "all.parquet", row_group_size=100)
    found = []
    for name, data in (("files", folder / "data.csv"), ("shard", tmp_path / "all.parquet")):
        cache = embedkit.import_features(coloured.values[:], data, tmp_path / f"{name}.h5")
        found.append(
            embedkit.discover(cache, describe_with=tiny_clip, words=[*COLOURS, *makers.WORDS]).slices
        )
    assert found[0] == found[1] and any(own.words for own in found[0])


def test_without_the_default_model_the_slices_are_still_shown(coloured, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("embedkit.api.discover.DEFAULT_MODEL", str(tmp_path))
    findings = embedkit.discover(coloured)
    assert [own.words for own in findings.slices] == [(), ()] and "have no words" in caplog.text


def test_a_model_that_was_named_must_load(coloured, tiny_bert):
    with pytest.raises(EmbedkitError, match="not an image-text model"):
        embedkit.discover(coloured, describe_with=tiny_bert)


def test_the_vocabulary_is_large_and_an_empty_one_is_refused(tmp_path):
    assert len(naming.read_words(None, "utf-8")) > 300
    (tmp_path / "words.txt").write_text("\n,\n")
    with pytest.raises(EmbedkitError, match=r"words\.txt holds no word"):
        naming.read_words(tmp_path / "words.txt", "utf-8")
