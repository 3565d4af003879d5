"""`demo`: the whole story, on data that needs no download."""

from pathlib import Path

from embedkit.progress import log
from embedkit.runs.extract import extract
from embedkit.runs.probe import probe
from embedkit.runs.train import train
from embedkit.store.digits import SIZE, write_digits
from embedkit.store.manifest import Data
from embedkit.store.results import Results

BACKBONE = "timm:resnet18.tv_in1k"
EPOCHS = 4


def demo(output: str | Path = "demo") -> Results:
    """Train a ResNet-18 where the background gives the class away, then repair its last layer."""
    folder = Path(output)
    if not (folder / "digits").exists():
        write_digits(folder / "digits")
    data = Data(folder / "digits" / "manifest.csv", ["background"])
    log.info("1/3 Training on round and straight digits, of which 98% stand on their class's photograph.")
    train(data, BACKBONE, folder / "run", epochs=EPOCHS, image_size=SIZE, resize=SIZE, augment="crop")
    log.info("2/3 Caching the trained model's features.")
    cache = extract(data, folder / "run", folder / "features.h5")
    log.info("3/3 Comparing its own last layer (erm) with retrained ones.")
    return probe(cache, output=folder / "results")
