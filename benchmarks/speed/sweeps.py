"""Grids of heads, beside torch and liblinear."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import embedkit
from benchmarks.speed import inputs
from benchmarks.speed.measure import Bench, heading, ratio, row, seconds
from embedkit.core.groups import groups_of
from embedkit.core.sampling import balanced_subset
from embedkit.solvers.l1 import fit_l1

WATERBIRDS = (4795, 1199, 5794)
MEHTA_GRID = list(product((1e-2, 1e-3, 1e-4), (1e-4, 1e-5, 1e-6)))
SELF_VARIANTS = {
    "self": 3,
    "self-dropout": 3,
    "self-early-misclassified": 3,
    "self-misclassified": 1,
    "self-random": 1,
}
CS = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)


def best_threads(work: Callable[[], object]) -> int:
    """The number of torch threads that a peer is fastest with: its small steps may not repay a second."""
    times = {}
    for threads in (1, torch.get_num_threads()):
        torch.set_num_threads(threads)
        times[threads] = seconds(work, 3)
    return min(times, key=times.__getitem__)


def one_head(
    x: torch.Tensor, y: torch.Tensor, batches: list[torch.Tensor], rate: float, decay: float
) -> None:
    layer = torch.nn.Linear(x.shape[1], 2, device=x.device)
    optimizer = torch.optim.SGD(layer.parameters(), rate, weight_decay=decay)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(x[batch]), y[batch]).backward()
        optimizer.step()


@torch.inference_mode()
def stacked_heads(x: torch.Tensor, y: torch.Tensor, batches: list[torch.Tensor]) -> None:
    rates, decays = torch.tensor(MEHTA_GRID, device=x.device).repeat_interleave(2, dim=0).T[..., None]
    weight, bias = x.new_zeros(len(rates), x.shape[1]), x.new_zeros(len(rates), 1)
    targets = torch.nn.functional.one_hot(y).float()
    for batch in batches:
        rows = x[batch]
        probabilities = torch.addmm(bias, weight, rows.T).view(-1, 2, len(batch)).softmax(dim=1)
        residual = (probabilities - targets[batch].T).flatten(0, 1) / len(batch)
        weight -= rates * (residual @ rows + decays * weight)
        bias -= rates * (residual.sum(dim=1, keepdim=True) + decays * bias)


def grids(bench: Bench) -> None:
    heading("Grids at Waterbirds' size", "Job", "Way", "Seconds", "embedkit is")
    cache = embedkit.open_cache(inputs.cache(bench, WATERBIRDS, 2048))
    features, all_threads = cache.features, torch.get_num_threads()
    train = features.rows.in_split("train")
    x = torch.from_numpy(features.values[train]).to(bench.device)
    y = torch.from_numpy(features.rows.labels.codes[train]).long().to(bench.device)

    def draws(rows: int, epochs: int) -> list[torch.Tensor]:
        return [batch for _ in range(epochs) for batch in torch.randperm(rows, device=bench.device).split(32)]

    def mehta_by_head() -> None:
        for _, point in product(range(3), MEHTA_GRID):
            one_head(x, y, draws(len(x), 20), *point)

    def self_by_head() -> None:
        for _, size, rate in product(range(sum(SELF_VARIANTS.values())), (20, 100, 500), (1e-4, 1e-3, 1e-2)):
            one_head(
                x[:size],
                y[:size],
                list(torch.randint(size, (250, min(size, 32)), device=bench.device)),
                rate,
                1e-4,
            )

    def mehta_stacked() -> None:
        for _ in range(3):
            stacked_heads(x, y, draws(len(x), 20))

    one_threads = best_threads(lambda: one_head(x, y, draws(len(x), 1), 0.01, 1e-4))
    stacked_threads = best_threads(lambda: stacked_heads(x, y, draws(len(x), 2)))
    mehta = [("a torch loop per head", mehta_by_head, one_threads, 1)]
    mehta += [("heads stacked in torch", mehta_stacked, stacked_threads, 3)]
    for job, names, seeds, peers in (
        ("Mehta's grid, 27 heads", ["linear"], (0, 100, 200), mehta),
        (
            "The SELF grid, 99 heads",
            list(SELF_VARIANTS),
            (1,),
            [("a torch loop per head", self_by_head, one_threads, 1)],
        ),
    ):
        # The whole call, with picking, choosing and scoring; the peers are timed on the fitting alone.
        probe = partial(embedkit.probe, cache, names, seeds=seeds, recommend=False)
        own = {device: seconds(partial(probe, device=device), 3) for device in {"cpu", str(bench.device)}}
        for way, peer, threads, repeats in peers:
            torch.set_num_threads(threads)
            elapsed = seconds(peer, repeats)
            row(job, f"{way}, threads: {threads}", elapsed, ratio(elapsed / min(own.values())))
        torch.set_num_threads(all_threads)
        for device, elapsed in own.items():
            row(job, f"**embedkit** on {device}", elapsed, "")


def objective(x: np.ndarray, y: np.ndarray, weight: np.ndarray, bias: float, c: float) -> float:
    return float(
        np.abs(weight).sum() + abs(bias) + c * np.logaddexp(0, (1 - 2 * y) * (x @ weight + bias)).sum()
    )


def dfr(bench: Bench) -> None:
    heading(
        "`dfr`: seven values of C, then 20 refits",
        "Balanced rows",
        "C",
        "liblinear, s",
        "embedkit, s",
        "embedkit is",
        "Objective against liblinear's",
    )
    model, output = inputs.timm_model(bench, "resnet50.tv_in1k"), bench.work / "real-features.h5"
    real = embedkit.extract(
        inputs.pictures(bench, 8400), model, output, image_size=64, compile=False
    ).features
    for size, count in ((500, 1200), (8000, 8400)):
        x, y = StandardScaler().fit_transform(real.values[:count]), real.rows.labels.codes[:count]
        cells, rng = groups_of(real.rows).cells()[:count], np.random.default_rng(0)
        subsets = [rng.permutation(balanced_subset(cells, rng))[:size] for _ in range(20)]
        half, rest = subsets[0][: size // 2], np.setdiff1d(np.arange(count), subsets[0][: size // 2])
        c = CS[
            int(
                np.argmax(
                    [np.mean(head.predict(x[rest]) == y[rest]) for head in fit_l1(x, y, 2, [half], CS)[0]]
                )
            )
        ]
        row(size, c, *_dfr_beside_liblinear(x, y, half, subsets, c))


def _dfr_beside_liblinear(
    x: np.ndarray, y: np.ndarray, half: np.ndarray, subsets: list[np.ndarray], c: float
) -> tuple[object, ...]:
    jobs, models, heads = [*((half, value) for value in CS), *((rows, c) for rows in subsets)], [], []

    def liblinear() -> None:
        models.extend(
            LogisticRegression(C=value, l1_ratio=1, solver="liblinear").fit(x[rows], y[rows])
            for rows, value in jobs
        )

    own = seconds(
        lambda: heads.extend(
            [*fit_l1(x, y, 2, [half], CS)[0], *(h for (h,) in fit_l1(x, y, 2, subsets, [c]))]
        )
    )
    peer = seconds(liblinear)
    excess = max(
        objective(x[rows], y[rows], 2 * head.weight[1], 2 * head.bias[1], value)
        / objective(x[rows], y[rows], model.coef_[0], model.intercept_[0], value)
        - 1
        for (rows, value), head, model in zip(jobs, heads, models, strict=True)
    )
    return peer, own, ratio(peer / own), f"at most {excess:+.3%}"
