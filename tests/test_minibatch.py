import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedkit.core import minibatch
from embedkit.core.balance import draw_batches
from embedkit.core.head import Head, softmax
from embedkit.core.minibatch import Descent, Scaling, fit_minibatch

GRID = ((0.1, 0.0), (0.02, 0.05))


def problem(classes, width, size=24, steps=40):
    rng = np.random.default_rng(classes)
    features = rng.normal(size=(size, width)).astype(np.float32)
    labels = rng.integers(classes, size=size)
    start = Head(rng.normal(size=(classes, width)) / 5, rng.normal(size=classes))
    streams = [
        draw_batches(rows, None, steps, batch, rng) for rows, batch in ((size, 8), (size // 2, 8), (size, 5))
    ]
    return features, labels, streams, start


def with_torch_optim(features, labels, batches, start, descent, rate, decay):
    layer = torch.nn.Linear(*start.weight.shape[::-1])
    layer.load_state_dict({"weight": torch.tensor(start.weight), "bias": torch.tensor(start.bias)})
    if descent.optimizer == "sgd":
        optimizer = torch.optim.SGD(layer.parameters(), rate, descent.momentum, weight_decay=decay)
    else:
        optimizer = torch.optim.AdamW(layer.parameters(), rate, weight_decay=decay)
    schedule = {
        "constant": lambda: torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0),
        "cosine": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches)),
        "linear": lambda: torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches)),
    }[descent.schedule]()
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            layer(torch.tensor(features[rows])), torch.tensor(labels[rows])
        ).backward()
        optimizer.step()
        schedule.step()
    return Head(layer.weight.detach().numpy(), layer.bias.detach().numpy())


def differences(head):
    """All of a head that a softmax can see."""
    weights = np.column_stack([head.weight, head.bias])
    return weights - weights.mean(axis=0)


def check_against_torch(classes, width, descent, device):
    features, labels, streams, start = problem(classes, width)
    raw = Scaling(np.zeros(width, np.float32), 1.0)
    heads = fit_minibatch(features, labels, streams, start, descent, raw, device)
    for batches, grid in zip(streams, heads, strict=True):
        for (rate, decay), head in zip(GRID, grid, strict=True):
            expected = with_torch_optim(features, labels, batches, start, descent, rate, decay)
            np.testing.assert_allclose(differences(head), differences(expected), atol=2e-4)
            assert np.abs(differences(head) - differences(start)).max() > 0.01


DESCENTS = [
    Descent(GRID),
    Descent(GRID, momentum=0.9, schedule="cosine"),
    Descent(GRID, "adamw", schedule="linear"),
]


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["numpy", "torch"])
@pytest.mark.parametrize("descent", DESCENTS, ids=["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("width", [6, 60], ids=["more rows than features", "fewer"])
@pytest.mark.parametrize("classes", [2, 4])
def test_equals_torch_optim_on_the_same_batches(classes, width, descent, device):
    check_against_torch(classes, width, descent, device)


def test_rows_read_batch_by_batch_give_the_same_heads(monkeypatch):
    monkeypatch.setattr(minibatch, "RESIDENT_VALUES", 0)
    monkeypatch.setattr(minibatch, "READ_AHEAD_VALUES", 300)
    check_against_torch(3, 6, Descent(GRID), "cpu")


@given(st.floats(0.1, 50), st.floats(-5, 5))
def test_scaling_is_folded_into_the_head(scale, shift):
    features, labels, streams, start = problem(3, 6)
    mean = np.full(6, shift, np.float32)
    plain = fit_minibatch(features, labels, streams, start, Descent(GRID), Scaling(0 * mean, 1.0))[0][0]
    moved = features * np.float32(scale) + mean
    folded = fit_minibatch(
        moved, labels, streams, start.on_raw(mean, scale), Descent(GRID), Scaling(mean, scale)
    )[0][0]
    np.testing.assert_allclose(softmax(folded.logits(moved)), softmax(plain.logits(features)), atol=1e-3)
