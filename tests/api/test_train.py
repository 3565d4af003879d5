import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import embedkit
from embedkit import EmbedkitError
from embedkit.core.sampling import draw_batches, stream
from embedkit.core.splits import Partition
from embedkit.data.reading import read_manifest
from embedkit.models import train as training
from embedkit.store.run import open_run
from tests import makers


def weights_of(run):
    return load_file(run / "model" / "model.safetensors")


@pytest.fixture(scope="module")
def steady_bert(tmp_path_factory):
    """No dropout, so that training does not depend on how a batch is cut up."""
    return makers.tiny_bert(
        tmp_path_factory.mktemp("steady"), hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )


def test_equals_a_plain_torch_loop(texts, steady_bert, tmp_path):
    options = {
        "epochs": 2,
        "balance": "none",
        "optimizer": "sgd",
        "schedule": "constant",
        "precision": "float32",
        "device": "cpu",
    }
    still = embedkit.train(texts, steady_bert, tmp_path / "still", rate=1e-30, batch_size=24, **options)
    run = embedkit.train(texts, steady_bert, tmp_path / "run", rate=0.01, batch_size=24, **options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(still.model).train()
    tokenizer, manifest = (
        transformers.AutoTokenizer.from_pretrained(still.model),
        read_manifest(embedkit.Data(texts)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
    for epoch in range(2):
        for rows in draw_batches(48, None, 2, 24, stream(1, "epoch", epoch)):
            batch = tokenizer([manifest.inputs[row] for row in rows], padding=True, return_tensors="pt")
            optimizer.zero_grad()
            model(**batch, labels=torch.tensor(manifest.rows.labels.codes[rows]).long()).loss.backward()
            optimizer.step()
    torch.testing.assert_close(weights_of(run.folder), dict(model.state_dict()), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(
        weights_of(run.folder)["classifier.weight"], weights_of(still.folder)["classifier.weight"], atol=1e-3
    )


def test_logs_each_groups_validation_accuracy_by_epoch(picture_run, run_cache):
    history, cache = open_run(picture_run).history(), embedkit.open_cache(run_cache)
    val = cache.about.rows.in_split("val")
    assert [epoch["epoch"] for epoch in history] == [1, 2, 3, 4, 5]
    assert history[-1]["loss"] < history[0]["loss"]
    assert [group["count"] for group in history[-1]["val"]["groups"]] == [6] * 4
    accuracy = np.mean(cache.about.head.predict(cache.values[val]) == cache.about.rows.labels.codes[val])
    assert history[-1]["val"]["mean_accuracy"] == pytest.approx(accuracy, abs=0.05)


def test_the_cache_holds_the_models_head_and_early_logits_for_the_pool_alone(pictures, picture_run, tmp_path):
    cache = embedkit.extract(pictures, picture_run, tmp_path / "x.h5", precision="float32", device="cpu")
    model = timm.create_model(f"local-dir:{picture_run / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    inputs = torch.stack([transform(Image.open(pictures.parent / f"{row}.png")) for row in range(96)])
    np.testing.assert_allclose(cache.about.head.logits(cache.values[:]), model(inputs).detach(), atol=1e-4)
    pool = Partition.from_roles(cache.about.roles).pool
    assert list(cache.about.early_logits) == ["10%", "20%", "50%"]
    for name, path in open_run(picture_run).early.items():
        model.load_state_dict(load_file(path))
        logits = cache.about.early_logits[name]
        np.testing.assert_allclose(logits[pool], model(inputs[pool]).detach(), atol=1e-4)
        assert np.isnan(np.delete(logits, pool, axis=0)).all()


@pytest.mark.parametrize(("partition", "sizes"), [("train+held-out", (60, 0)), ("free-lunch", (46, 2))])
def test_the_partition_is_stored_with_the_run(partition, sizes, pictures, tiny_resnet, tmp_path):
    run = embedkit.train(pictures, tiny_resnet, tmp_path / "run", epochs=1, partition=partition)
    parts = Partition.from_roles(embedkit.extract(pictures, run.folder, tmp_path / "x.h5").about.roles)
    assert (len(parts.erm), len(parts.pool)) == sizes


def test_rows_that_trained_the_backbone_stay_out_of_the_pool_and_the_test(pictures, picture_run, tmp_path):
    manifest = shutil.copytree(pictures.parent, tmp_path / "data") / "manifest.csv"
    header, *lines = manifest.read_text().splitlines()
    manifest.write_text("\n".join([header, *(line.replace("train", "val") for line in lines[::-1])]))
    cache = embedkit.extract(manifest, picture_run, tmp_path / "x.h5")
    held_out = cache.about.rows.ids[Partition.from_roles(cache.about.roles).held_out]
    assert set(held_out) == {f"{row}.png" for row in range(48, 72)}
    manifest.write_text("\n".join([header, lines[0].replace("train", "test"), *lines[1:]]))
    with pytest.raises(EmbedkitError, match="row 2: this test input was used to train"):
        embedkit.extract(manifest, picture_run, tmp_path / "x.h5")


def test_class_balanced_training_samples_the_classes_equally(tiny_bert, tmp_path, monkeypatch):
    lines = [
        [f"{a} {b}", "rare" if a == "the" else "usual", "train"] for a in makers.WORDS for b in makers.WORDS
    ]
    data, seen = makers.write_csv(tmp_path / "m.csv", ["text", "label", "split"], lines), []
    monkeypatch.setattr(
        training.Trainer,
        "_step",
        lambda self, model, pieces, step: seen.extend(t["labels"] for _, t in pieces),
    )
    for balance, share in (("classes", 0.5), ("none", 17 / 18)):
        seen.clear()
        embedkit.train(data, tiny_bert, tmp_path / balance, balance=balance)
        assert float(torch.cat(seen).float().mean()) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_interrupted_run_resumes_to_the_same_weights(precision, texts, tiny_bert, tmp_path, monkeypatch):
    options = {"epochs": 3, "batch_size": 16, "device": "cpu", "precision": precision}
    whole = embedkit.train(texts, tiny_bert, tmp_path / "whole", **options)
    step, steps = training.Trainer._step, []

    def interrupted_once(self, model, pieces, number):
        steps.append(number)
        if len(steps) == 6:
            raise KeyboardInterrupt
        step(self, model, pieces, number)

    monkeypatch.setattr(training.Trainer, "_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        embedkit.train(texts, tiny_bert, tmp_path / "run", **options)
    with pytest.raises(EmbedkitError, match="unfinished"):
        embedkit.extract(texts, tmp_path / "run", tmp_path / "x.h5")
    run = embedkit.train(texts, tiny_bert, tmp_path / "run", **options)
    assert steps[6:] == list(range(3, 9))
    torch.testing.assert_close(weights_of(run.folder), weights_of(whole.folder), atol=0, rtol=0)
    assert run.history() == whole.history()


def test_a_finished_run_is_left_alone(pictures, tiny_resnet, picture_run):
    stamp = (picture_run / "model" / "model.safetensors").stat().st_mtime_ns
    embedkit.train(pictures, tiny_resnet, picture_run, epochs=5, batch_size=16)
    with pytest.raises(EmbedkitError, match="differs in: epochs"):
        embedkit.train(pictures, tiny_resnet, picture_run, epochs=6, batch_size=16)
    with pytest.raises(EmbedkitError, match="not a run"):
        embedkit.train(pictures, tiny_resnet, pictures.parent)
    assert (picture_run / "model" / "model.safetensors").stat().st_mtime_ns == stamp


def test_unreadable_pictures_stop_training_before_it_starts(pictures, tiny_resnet, tmp_path):
    manifest = shutil.copytree(pictures.parent, tmp_path / "data") / "manifest.csv"
    (manifest.parent / "50.png").write_bytes(b"")
    with pytest.raises(EmbedkitError, match=r"row 52: .*50\.png"):
        embedkit.train(manifest, tiny_resnet, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_divergence_is_an_error(texts, tiny_bert, tmp_path):
    with pytest.raises(EmbedkitError, match="lower --rate"):
        embedkit.train(texts, tiny_bert, tmp_path / "run", optimizer="sgd", rate=1e20)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_under_torchrun_train_what_one_does(texts, steady_bert, tmp_path, cli):
    arguments = [
        "train",
        texts,
        "-b",
        steady_bert,
        "--optimizer",
        "sgd",
        "--batch-size",
        15,
        "--device",
        "cpu",
        "--precision",
        "float32",
    ]
    assert cli(*arguments, "-o", "one")[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    command = [*map(str, [*launch, "-m", "embedkit", *arguments]), "-o", "two"]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=600)
    torch.testing.assert_close(
        weights_of(tmp_path / "two"), weights_of(tmp_path / "one"), atol=1e-5, rtol=1e-4
    )
    one, two = (open_run(tmp_path / name).history()[-1] for name in ("one", "two"))
    assert (two["val"], two["loss"]) == (one["val"], pytest.approx(one["loss"], rel=1e-4))
