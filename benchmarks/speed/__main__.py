import argparse
import os
from pathlib import Path

import torch

from benchmarks.speed import extraction, scale, shards, sweeps
from benchmarks.speed.measure import Bench
from embedkit.errors import EmbedkitError
from embedkit.models.devices import find_device

SECTIONS = {
    section.__name__: section
    for section in (
        extraction.pictures,
        extraction.photos,
        extraction.texts,
        extraction.training,
        shards.shards,
        sweeps.grids,
        sweeps.dfr,
        scale.verbs,
        scale.reruns,
        scale.methods,
        scale.usual,
        scale.discovery,
        scale.growth,
    )
}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks.speed", description="Time embedkit beside its peers."
)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
parser.add_argument("--device", default="auto")
parser.add_argument("--random-weights", action="store_true", help="download nothing")
parser.add_argument(
    "--work", type=Path, default=Path("benchmarks/work/speed"), help="for generated inputs, up to 25 GB"
)
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(unknown)}")
try:
    bench = Bench(options.work.absolute(), find_device(options.device), not options.random_weights)
except EmbedkitError as error:
    parser.error(str(error))
machine = (
    torch.cuda.get_device_name() if bench.device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
)
print(
    f"{os.cpu_count()} cores, {machine}, torch {torch.__version__}, native reduced precision: {bench.reduced}"
)
for name in options.sections or SECTIONS:
    SECTIONS[name](bench)
