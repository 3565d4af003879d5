"""How often a default `probe` calls a gain reliable that is none on test: `python -m benchmarks.verdicts`."""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import embedkit

RUNS = 100
TEST_ROWS = 8000  # independent and with correct labels, so that test shows the truth


@dataclass(frozen=True)
class Scenario:
    """Two classes and a binary attribute, each along a direction of its own in Gaussian noise."""

    train: int = 2000
    val: int = 300  # distinct rows or subjects
    width: int = 64
    signal: float = 2.5
    shortcut: float = 0.0  # the attribute's distance
    agreement: float = 0.5  # of attribute and class, in train and val
    rare_share: float = 0.5  # of the second class
    attribute: bool = True
    wrong_labels: float = 0.0
    shots: int = 1  # of each val row
    shot_noise: float = 0.0
    subject_column: bool = False

    def draw(self, seed: int) -> tuple[np.ndarray, dict[str, list[str]]]:
        rng, sizes = np.random.default_rng(seed), (self.train, self.val, TEST_ROWS)
        splits = np.repeat(["train", "val", "test"], sizes)
        test = splits == "test"
        labels = (rng.random(len(test)) < np.where(test, 0.5, self.rare_share)).astype(int)
        values = labels ^ (rng.random(len(test)) > np.where(test, 0.5, self.agreement))
        directions = np.linalg.qr(rng.normal(size=(self.width, 2)))[0].T
        features = rng.normal(size=(len(test), self.width))
        features += np.column_stack([self.signal * labels, self.shortcut * values]) @ directions
        labels ^= ~test & (rng.random(len(test)) < self.wrong_labels)
        rows = np.append(np.arange(len(test)), np.tile(np.flatnonzero(splits == "val"), self.shots - 1))
        features = features[rows] + self.shot_noise * rng.normal(size=(len(rows), self.width))
        table = {"label": labels[rows], "split": splits[rows], "subject": rows}
        table |= {"attribute": values[rows]} if self.attribute else {}
        return features, {name: column.astype(str).tolist() for name, column in table.items()}


SCENARIOS = {
    "copies: each val row 5 times": Scenario(val=100, width=256, shots=5),
    "near-copies: 5 shots of each val row": Scenario(val=100, width=256, shots=5, shot_noise=0.3),
    "subjects: 10 unlike rows each, with `--subject`": Scenario(
        val=60, width=256, shots=10, shot_noise=1, subject_column=True
    ),
    "a fifth of the labels wrong": Scenario(wrong_labels=0.2),
    "a fifth of the labels wrong, no attribute": Scenario(wrong_labels=0.2, attribute=False),
    "99:1 classes, pure noise": Scenario(train=5000, val=3000, signal=0, rare_share=0.01, attribute=False),
    "99:1 classes, a real signal": Scenario(train=5000, val=3000, rare_share=0.01, attribute=False),
    "tiny groups: 3 minority rows each in val": Scenario(agreement=0.98),
    "a shortcut and nothing else": Scenario(signal=0, shortcut=3, agreement=0.85),
    "control: a real shortcut": Scenario(val=600, shortcut=4, agreement=0.9),
    "control: a real shortcut, near-copies": Scenario(
        val=600, shortcut=4, agreement=0.9, shots=3, shot_noise=0.3
    ),
}


def verdict(scenario: Scenario, seed: int, folder: Path) -> tuple[bool, bool]:
    """Whether a gain is called reliable, and whether it is none on test: no higher, or no better than guessing."""
    features, table = scenario.draw(seed)
    subject = "subject" if scenario.subject_column else None
    results = embedkit.probe(
        embedkit.import_features(features, table, folder / "x.h5", subject=subject), seeds=[1]
    )
    if not (found := results.recommendation) or not found.reliable:
        return False, False
    before, after = results.of(found.current)[0].test, results.shipped.test
    guessing = np.mean([group.accuracy for group in after.groups]) < 0.52
    return True, bool(guessing or after.worst_group_accuracy <= before.worst_group_accuracy)


def simulate(scenario: Scenario, runs: int = RUNS) -> tuple[float, float]:
    """The share of runs that call a gain reliable, and the share that do so falsely."""
    with TemporaryDirectory() as folder:
        called, false = np.mean([verdict(scenario, seed, Path(folder)) for seed in range(runs)], axis=0)
    return called, false


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS)
    runs = parser.parse_args().runs
    logging.disable(logging.WARNING)
    print("| Data | Called reliable | Called reliable, but no gain on test |\n| --- | ---: | ---: |")
    for name, scenario in SCENARIOS.items():
        print("| {} | {:.1%} | {:.1%} |".format(name, *simulate(scenario, runs)), flush=True)
