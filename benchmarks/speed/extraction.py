"""Extraction and training at their steady rates: decoding is included, start-up and compiling are not."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks.speed import inputs
from benchmarks.speed.measure import Bench, heading, ratio, row, seconds
from embedkit import Data
from embedkit.config import BackboneSpec, Compute, Training
from embedkit.core.splits import make_partition
from embedkit.core.threads import prefetch
from embedkit.data.reading import read_manifest
from embedkit.models.backbone import Backbone
from embedkit.models.embedder import Embedder
from embedkit.models.loaders import load_backbone
from embedkit.models.runtimes.precision import choose_config
from embedkit.models.train import DistributedContext, Trainer

COLUMNS = ("Job", "Way", "Rows a second", "embedkit is")


class Files(Dataset):
    def __init__(self, paths: Sequence[str], transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def matrix_product_rate(bench: Bench) -> float:
    square = torch.randn(*[2048 if bench.device.type == "cpu" else 8192] * 2).to(bench.device, bench.reduced)
    return 2 * len(square) ** 3 / seconds(lambda: square @ square, 8)


def ours(bench: Bench, backbone: Backbone, items: Sequence[Any], compile: bool = False) -> tuple[str, float]:
    tuning = choose_config(backbone, items, Compute(compile=compile), bench.device)
    embedder = Embedder(backbone, tuning, items, bench.device, None)
    list(embedder.embed(items[: len(items) // 4]))
    cosine = f", cosine {tuning.cosine:.4f}" if tuning.cosine else ""
    way = f"**embedkit**{', compiled' if compile else ''}: {tuning.precision}{cosine}"
    return way, len(items) / seconds(lambda: list(embedder.embed(items)))


@torch.inference_mode()
def loader_loop(bench: Bench, backbone: Backbone, paths: Sequence[str], batch: int, tuned: bool) -> float:
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = copy.deepcopy(backbone.model).to(bench.device, memory_format=layout)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    on_gpu = bench.device.type == "cuda"

    def loop(part: Sequence[str]) -> None:
        for pixels in DataLoader(
            Files(part, transform), batch, num_workers=8 if on_gpu and tuned else 2, pin_memory=on_gpu
        ):
            with torch.autocast(
                bench.device.type, bench.reduced, enabled=tuned and bench.reduced is not None
            ):
                model(pixels.to(bench.device, memory_format=layout)).float().cpu()

    loop(paths[:2])
    return len(paths) / seconds(partial(loop, paths))


def compare(
    job: str, own: Sequence[tuple[str, float]], peers: Sequence[tuple[str, float]], note: str = ""
) -> None:
    best = max(rate for _, rate in own)
    for way, rate in peers:
        row(job, way, rate, ratio(best / rate))
    for way, rate in own:
        row(job, way, rate, note if rate == best else "")


def pictures(bench: Bench) -> None:
    limit = matrix_product_rate(bench)
    heading(f"Pictures (matrix product: {limit / 1e9:,.0f} GFLOP/s)", *COLUMNS)
    tuned = "channels-last, " + ("autocast" if bench.reduced else "float32")
    for job, name, count in (
        ("ResNet-50", "resnet50.tv_in1k", 128),
        ("ViT-B/16", "vit_base_patch16_224.augreg2_in21k_ft_in1k", 64),
    ):
        backbone, paths = (
            load_backbone(BackboneSpec(inputs.timm_model(bench, name))),
            inputs.picture_paths(bench, bench.rows(count)),
        )
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            backbone.model(torch.zeros(1, 3, 224, 224))
        peers = [("plain: float32, batch 64", loader_loop(bench, backbone, paths, 64, False))]
        batches = (64, 8) if bench.device.type == "cpu" else (64, 256)
        peers += [
            (f"{tuned}, batch {batch}", loader_loop(bench, backbone, paths, batch, True)) for batch in batches
        ]
        own = [ours(bench, backbone, paths, compile) for compile in (False, True)]
        compare(
            job,
            own,
            peers,
            f"{max(rate for _, rate in own) * counter.get_total_flops() / limit:.0%} of the limit",
        )


def photos(bench: Bench) -> None:
    heading("12-megapixel JPEGs", *COLUMNS)
    paths = inputs.picture_paths(bench, 32, (4000, 3000))
    for job, name in (("ResNet-50", "resnet50.tv_in1k"), ("ResNet-18", "resnet18.tv_in1k")):
        backbone = load_backbone(BackboneSpec(inputs.timm_model(bench, name)))
        compare(
            job,
            [ours(bench, backbone, paths)],
            [("plain: float32, batch 32", loader_loop(bench, backbone, paths, 32, False))],
        )


def sentence_transformers_rates(
    bench: Bench, name: str, pairs: list[tuple[str, str]]
) -> list[tuple[str, float]]:
    if not find_spec("sentence_transformers"):
        return []
    from sentence_transformers import SentenceTransformer

    model, joined = (
        SentenceTransformer(name.removeprefix("hf:"), device=str(bench.device)),
        [" ".join(pair) for pair in pairs],
    )
    rates = []
    for kind in (torch.float32, bench.reduced) if bench.reduced else (torch.float32,):
        model.to(kind).encode(joined[:4])
        way = "its defaults" if kind == torch.float32 else str(kind).removeprefix("torch.")
        rates.append((f"sentence-transformers, {way}", len(pairs) / seconds(partial(model.encode, joined))))
    return rates


@torch.inference_mode()
def padded_loop(bench: Bench, backbone: Any, pairs: list[tuple[str, str]], length: int) -> float:
    model, tokenizer = copy.deepcopy(backbone.model).to(bench.device), backbone.transform.tokenizer

    def loop() -> None:
        for start in range(0, len(pairs), 32):
            batch = tokenizer(
                pairs[start : start + 32],
                padding="max_length",
                truncation=True,
                max_length=length,
                return_tensors="pt",
            )
            model(**batch.to(bench.device)).logits.cpu()

    return len(pairs) / seconds(loop)


def texts(bench: Bench) -> None:
    heading("Texts", *COLUMNS)
    name = inputs.bert(bench)
    backbone = load_backbone(BackboneSpec(name))
    for job, count, words, length in (
        ("BERT, short pairs", 320, 20, 128),
        ("BERT, long pairs", 64, 130, 512),
    ):
        pairs = inputs.texts(bench.rows(count), words)
        peers = [
            (f"plain: padded to {length}", padded_loop(bench, backbone, pairs[: len(pairs) // 5], length))
        ]
        compare(job, [ours(bench, backbone, pairs)], peers + sentence_transformers_rates(bench, name, pairs))


def training(bench: Bench) -> None:
    heading("An ERM epoch", *COLUMNS)
    manifest = read_manifest(Data(inputs.pictures(bench, bench.rows(512))))
    backbone = load_backbone(BackboneSpec(inputs.timm_model(bench, "resnet18.tv_in1k"), image_size=128))
    backbone.set_outputs(2)
    partition, model = (
        make_partition(manifest.rows, 1),
        copy.deepcopy(backbone.model).to(bench.device).train(),
    )
    augment = [
        transforms.RandomResizedCrop(128, (0.7, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    files = Files(
        [manifest.inputs[index] for index in partition.erm],
        transforms.Compose([*augment, transforms.Normalize(0.45, 0.22)]),
    )
    optimizer = torch.optim.SGD(model.parameters(), 3e-3, 0.9, weight_decay=1e-4)

    def plain() -> None:
        for pixels in DataLoader(files, 32, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            labels = torch.from_numpy(np.arange(len(pixels)) % 2).to(bench.device)
            torch.nn.functional.cross_entropy(model(pixels.to(bench.device)), labels).backward()
            optimizer.step()

    trainer = Trainer(
        backbone,
        manifest,
        partition,
        Training(epochs=1).with_defaults(manifest.kind.training),
        Compute(),
        DistributedContext(0, 1, bench.device),
    )

    def epoch() -> None:
        for step, pieces in enumerate(prefetch(trainer._prepare, trainer._batches(0), trainer._threads())):
            trainer._step(trainer.net, pieces, step)

    own = (f"**embedkit**: {trainer.precision}", len(files) / seconds(epoch, 2))
    compare("ResNet-18, 128 px", [own], [("plain: float32, 2 workers", len(files) / seconds(plain, 2))])
