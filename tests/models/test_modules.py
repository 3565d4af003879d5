import copy
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import embedkit
from embedkit import EmbedkitError
from tests import makers

LABELS, CUES, SPLITS = map(list, zip(*makers.layout(48), strict=True))
PIXELS = torch.randn(48, 3, 8, 8, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(PIXELS, torch.tensor(LABELS), torch.tensor(CUES))
GAIN = [1.0]


class Classic(nn.Module):
    """The last layer is not the last one declared, `view` needs the usual layout, and a log-softmax ends it."""

    def __init__(self, outputs=2):
        super().__init__()
        torch.manual_seed(0)
        self.out, self.hidden = nn.Linear(10, outputs), nn.Linear(4 * 6 * 6, 10)
        self.body = makers.shake_norms(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()))
        self.act = nn.ReLU(inplace=True)

    def features(self, x):
        return self.act(self.hidden(self.body(x).view(len(x), -1))) * GAIN[0]

    def forward(self, x):
        return self.out(self.features(x)).log_softmax(1)


@torch.no_grad()
def features_of(model, pixels=PIXELS):
    return copy.deepcopy(model).eval().features(pixels).numpy()


@pytest.fixture
def extract(tmp_path):
    def run(data, module, **options):
        return embedkit.extract(
            data, module, tmp_path / "x.h5", **{"precision": "float32", "held_out": True} | options
        )

    return run


def test_features_and_head_are_the_modules_and_it_is_left_alone(extract):
    model = Classic().double().train()
    model.act.eval()
    before, modes = copy.deepcopy(model.state_dict()), [part.training for part in model.modules()]
    cache = extract(DATASET, nn.DataParallel(model), classes=["zebra", "ant"], batch_size=5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [part.training for part in model.modules()] == modes
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    assert not any(part._forward_hooks for part in model.modules())
    np.testing.assert_allclose(cache.values[:], features_of(model, PIXELS.double()), atol=1e-5)
    np.testing.assert_allclose(cache.about.head.weight, model.out.weight.detach(), atol=1e-7)
    rows = cache.about.rows
    assert (rows.classes, rows.labels.codes.tolist()) == (("zebra", "ant"), LABELS)
    assert rows.attributes["attribute"].codes.tolist() == CUES
    results = embedkit.probe(cache, ["erm"])
    with pytest.raises(EmbedkitError, match="`weight` and `bias`"):
        embedkit.export(results, cache.path.parent / "out")


def test_only_new_items_are_computed_and_nothing_stale_is_served(extract, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "embedkit")
    model, pixels = Classic(), PIXELS.clone()

    def computed():
        caplog.clear()
        cache = extract(TensorDataset(pixels, torch.tensor(LABELS)), model)
        np.testing.assert_allclose(cache.values[:], features_of(model, pixels), atol=1e-5)
        return sum(int(line.split()[1]) for line in caplog.messages if line.startswith("Features:"))

    assert [computed(), computed()] == [48, 0]
    pixels[7] += 1
    assert computed() == 1
    pixels[[3, 4]] = pixels[[4, 3]]
    assert computed() == 0
    model.hidden.bias.data += 1
    assert computed() == 48
    model.act = nn.Tanh()
    assert computed() == 48
    monkeypatch.setitem(globals(), "GAIN", [2.0])  # neither in the module nor in its code
    assert computed() == 48


def test_logits_are_never_taken_for_features(extract):
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    convolved = nn.Sequential(nn.Conv2d(3, 6, 3), *pooled[:1], nn.Conv2d(6, 5, 1), nn.Flatten())
    for model in (convolved, nn.Sequential(Classic(), nn.BatchNorm1d(2))):
        with pytest.raises(EmbedkitError, match="may be logits"):
            extract(DATASET, model)
    assert extract(DATASET, convolved, layer="1").about.width == 6
    assert extract(DATASET, convolved, layer="").about.width == 5
    for model in (Classic(1000), nn.Sequential(Classic(), nn.Sigmoid())):
        about = extract(DATASET, model).about
        assert (about.width, about.head) == (10, None)
    headless = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), *pooled).eval()
    np.testing.assert_allclose(extract(DATASET, headless).values[:], headless(PIXELS).detach(), atol=1e-5)


def test_a_named_layer_is_read_before_later_steps_change_it(extract):
    model = Classic()
    before = extract(DATASET, model, layer="hidden")
    assert before.values[:].min() < 0 and before.about.head is None
    assert extract(DATASET, model, layer="act").about.head is not None


def test_a_table_gives_labels_and_splits_but_never_the_order_of_outputs(extract):
    table = pd.DataFrame({"path": "unused", "y": np.array(["b", "a"])[LABELS], "cue": CUES, "split": SPLITS})
    options = {"table": embedkit.Data(table, columns={"label": "y"}), "attributes": ["cue"]}
    with pytest.raises(EmbedkitError, match="model's order"):
        extract(PIXELS, Classic(), **options)
    rows = extract(PIXELS.numpy(), Classic(), classes=["b", "a"], threads=2, **options).about.rows
    assert (rows.labels.codes.tolist(), list(rows.attributes)) == (LABELS, ["cue"])
    assert rows.in_split("test").tolist() == list(range(36, 48))
    with pytest.raises(EmbedkitError, match="48 rows, and the dataset has 40"):
        extract(PIXELS[:40], Classic(), **options)


def test_the_datasets_names_say_what_its_labels_are_whatever_the_modules_order(extract):
    dataset = TensorDataset(PIXELS, torch.tensor(LABELS))
    dataset.classes = ["ant", "zebra"]
    for order in (None, ("zebra", "ant")):
        rows = extract(dataset, Classic(), classes=order, precision="bfloat16").about.rows
        assert rows.labels.values() == [dataset.classes[label] for label in LABELS]
        assert rows.classes == (order or ("ant", "zebra"))


def test_a_transformers_model_takes_dictionaries(extract, tiny_bert):
    import transformers

    model = transformers.BertForSequenceClassification.from_pretrained(tiny_bert)
    tokens = torch.randint(5, 20, (48, 9), generator=torch.Generator().manual_seed(0))
    cache = extract(
        [{"input_ids": t.tolist(), "labels": y} for t, y in zip(tokens, LABELS, strict=True)], model
    )
    np.testing.assert_allclose(
        cache.about.head.logits(cache.values[:]), model(tokens).logits.detach(), atol=1e-4
    )


@settings(max_examples=8)
@given(st.integers(1, 50), st.sampled_from([torch.float16, torch.bfloat16, torch.float64]))
def test_batch_size_and_input_type_change_nothing(tmp_path_factory, batch_size, kind):
    pixels, path = PIXELS.to(kind), tmp_path_factory.mktemp("any") / "x.h5"
    cache = embedkit.extract(
        list(zip(pixels, LABELS, strict=True)),
        Classic(),
        path,
        batch_size=batch_size,
        precision="float32",
        held_out=True,
    )
    np.testing.assert_allclose(cache.values[:], features_of(Classic(), pixels.float()), atol=1e-5)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        pixels, label = super().__getitem__(index)
        return pixels + torch.rand(1) * (index == 20), label


class AlwaysDrops(Classic):
    def features(self, x):
        return nn.functional.dropout(super().features(x))


@pytest.mark.parametrize(
    ("data", "model", "options", "words"),
    [
        (Augmented(PIXELS, torch.tensor(LABELS)), Classic, {}, r"dataset\[20\] has changed"),
        (DATASET, AlwaysDrops, {}, "random"),
        (DataLoader(DATASET), Classic, {}, "`.dataset`"),
        ("manifest.csv", Classic, {}, "table="),
        (PIXELS, Classic, {}, "no labels"),
        ([("a text", 0)], Classic, {}, "makes tensors"),
        ([(PIXELS[0], torch.ones(2))], Classic, {}, "one value"),
        ([(PIXELS[0], 0), (PIXELS[1, :, :4], 1)], Classic, {}, "one shape"),
        (DATASET, Classic, {"layer": "hiden"}, "Did you mean hidden"),
        (DATASET, Classic, {"layer": "body"}, "after the pooling"),
        (DATASET, Classic, {"image_size": 8}, "Leave out image_size"),
        (DATASET, Classic, {"classes": ["one"]}, "1 class names"),
        (DATASET, lambda: nn.Linear(5, 2), {}, "cannot run"),
    ],
)
def test_bad_input_is_named_and_leaves_no_cache(extract, tmp_path, data, model, options, words):
    with pytest.raises(EmbedkitError, match=words):
        extract(data, model(), **options)
    assert not (tmp_path / "x.h5").exists()


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas])
def test_a_table_in_memory_gives_the_files_cache_and_export(texts, tiny_bert, tmp_path, convert):
    table = convert(pd.read_csv(texts).astype({"label": "category", "negation": float}))
    caches = [
        embedkit.extract(data, tiny_bert, tmp_path / f"{index}.h5", attributes=["negation"])
        for index, data in enumerate((texts, table))
    ]
    expected, found = (cache.about.arrays() for cache in caches)
    assert caches[0].identity == caches[1].identity
    assert caches[1].about.rows.attributes["negation"].names == ("0", "1")
    assert all(np.array_equal(expected[name], found[name]) for name in expected if name != "metadata")
    results = embedkit.probe(caches[1], ["retrain"], seeds=[1])
    with pytest.raises(EmbedkitError, match="came from a table"):
        embedkit.export(results, tmp_path / "out")
    assert embedkit.export(results, tmp_path / "out", data=table).checked == 64
