"""What int8 extraction would gain in speed, and change in worst-group accuracy.

python -m benchmarks.int8 MANIFEST --attribute COLUMN --backbone B
"""

import argparse
import copy
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

from benchmarks.speed.measure import heading, ratio, row
from embedkit import Data
from embedkit.catalog.methods import METHODS
from embedkit.config import BackboneSpec, Compute
from embedkit.core.features import Features
from embedkit.core.splits import make_partition
from embedkit.data.reading import read_manifest
from embedkit.models.embedder import Embedder
from embedkit.models.loaders import load_backbone
from embedkit.models.runtimes.precision import choose_config, sample_of
from embedkit.selection.evaluation import evaluate, run_method

CALIBRATION_ROWS = 64
SEEDS = (1, 2, 3, 4, 5)


@torch.no_grad()
def quantise(embedder: Embedder, sample: list) -> None:
    """Convolutions get scales from the sample; a transformer's linear layers find theirs as they run."""
    net = embedder.runtime.net
    if sum(isinstance(module, nn.Conv2d) for module in net.modules()) < 2:
        linear = {nn.Linear: quantization.per_channel_dynamic_qconfig}
        net.model = quantization.quantize_dynamic(copy.deepcopy(net.model), linear)
        return
    net.model = prepare_fx(copy.deepcopy(net.model), quantization.get_default_qconfig_mapping("x86"), ())
    net(embedder.transform.collate(sample))
    net.model = convert_fx(net.model)


def timed_features(embedder: Embedder, inputs: list) -> tuple[np.ndarray, float]:
    start, batches = time.perf_counter(), list(embedder.embed(inputs))
    elapsed, rows = time.perf_counter() - start, np.concatenate([batch.rows for batch in batches])
    return np.concatenate([batch.values for batch in batches])[np.argsort(rows)], elapsed


def worst_groups(name: str, exact: Features, rough: Features, seed: int) -> list[float]:
    """Fitted and scored without int8; with it; and fitted with it for the model that would be exported."""
    partition = make_partition(exact.rows, seed)
    before, after = (run_method(METHODS[name], features, partition, seed) for features in (exact, rough))
    exported = evaluate(after.head, exact, partition.test, partition.erm)
    return [100 * scores.worst_group_accuracy for scores in (before.test, after.test, exported)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.int8")
    parser.add_argument("manifest")
    parser.add_argument("--attribute", required=True)
    parser.add_argument("--backbone", required=True)
    options = parser.parse_args()
    manifest = read_manifest(Data(options.manifest, attributes=[options.attribute]))
    backbone, inputs, cpu = (
        load_backbone(BackboneSpec(options.backbone)),
        manifest.inputs,
        torch.device("cpu"),
    )
    tuning = choose_config(backbone, inputs, Compute(compile=False), cpu)
    values, usual = timed_features(Embedder(backbone, tuning, inputs, cpu, None), inputs)
    embedder = Embedder(backbone, replace(tuning, precision="float32", autocast=False), inputs, cpu, None)
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated its own quantisation
        quantise(embedder, sample_of(backbone, inputs, CALIBRATION_ROWS))
    quantised, elapsed = timed_features(embedder, inputs)
    cosine = torch.cosine_similarity(torch.from_numpy(values), torch.from_numpy(quantised)).min()
    heading(
        f"int8 is {ratio(usual / elapsed)} as fast as {tuning.precision}; least cosine {cosine:.4f}",
        *("Method", "Worst group", "Moved by", "Moved by, exported"),
    )
    exact = Features(values, manifest.rows)
    for name in ("linear", "class-balanced", "dfr", "auto"):
        rough = replace(exact, values=quantised)
        before, *afters = np.mean([worst_groups(name, exact, rough, seed) for seed in SEEDS], axis=0)
        row(f"`{name}`", before, *(f"{after - before:+.1f}" for after in afters))


if __name__ == "__main__":
    main()
