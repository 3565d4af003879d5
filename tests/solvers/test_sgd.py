import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from embedkit.core.head import Head, softmax
from embedkit.core.sampling import draw_batches
from embedkit.core.threads import thread_budget
from embedkit.solvers import arrays
from embedkit.solvers import sgd as minibatch
from embedkit.solvers.optimizers import OptimizerConfig
from embedkit.solvers.scaling import Scaling
from embedkit.solvers.sgd import fit_sgd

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
    heads = fit_sgd(features, labels, streams, start, descent, raw, device)
    for batches, grid in zip(streams, heads, strict=True):
        for (rate, decay), head in zip(GRID, grid, strict=True):
            expected = with_torch_optim(features, labels, batches, start, descent, rate, decay)
            np.testing.assert_allclose(differences(head), differences(expected), atol=2e-4)
            assert np.abs(differences(head) - differences(start)).max() > 0.01


DESCENTS = [
    OptimizerConfig(GRID),
    OptimizerConfig(GRID, momentum=0.9, schedule="cosine"),
    OptimizerConfig(GRID, "adamw", schedule="linear"),
]


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["numpy", "torch"])
@pytest.mark.parametrize("descent", DESCENTS, ids=["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("width", [6, 60], ids=["more rows than features", "fewer"])
@pytest.mark.parametrize("classes", [2, 4])
def test_equals_torch_optim_on_the_same_batches(classes, width, descent, device):
    check_against_torch(classes, width, descent, device)


def test_rows_read_batch_by_batch_give_the_same_heads(monkeypatch):
    monkeypatch.setattr(minibatch, "CPU_RESIDENT_VALUES", 0)
    monkeypatch.setattr(minibatch, "STACK_VALUES", 300)
    check_against_torch(3, 6, OptimizerConfig(GRID), "cpu")


@given(st.floats(0.1, 50), st.floats(-5, 5))
def test_scaling_is_folded_into_the_head(scale, shift):
    features, labels, streams, start = problem(3, 6)
    mean = np.full(6, shift, np.float32)
    plain = fit_sgd(features, labels, streams, start, OptimizerConfig(GRID), Scaling(0 * mean, 1.0))[0][0]
    moved = features * np.float32(scale) + mean
    folded = fit_sgd(
        moved, labels, streams, start.on_raw(mean, scale), OptimizerConfig(GRID), Scaling(mean, scale)
    )[0][0]
    np.testing.assert_allclose(softmax(folded.logits(moved)), softmax(plain.logits(features)), atol=1e-3)


class Recording(TorchDispatchMode):
    """A CUDA graph's rules on the CPU: the same kernels on the same memory, with no Python in between."""

    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(kernel.tags), f"{kernel} would wait for the GPU"
        assert kernel is not torch.ops.aten.lift_fresh.default, "a copy from the host cannot be captured"
        if kernel._schema.is_mutable:  # a capture runs nothing
            self.kernels.append((kernel, args, kwargs or {}, None))
            return args[0]
        output = kernel(*args, **kwargs or {})
        if not kernel.is_view and kernel is not torch.ops.aten._unsafe_view.default:
            self.kernels.append((kernel, args, kwargs or {}, output))
        return output

    def replay(self):
        self.replays += 1
        for kernel, args, kwargs, output in self.kernels:
            value = kernel(*args, **kwargs)
            if output is not None:
                output.copy_(value)


@pytest.mark.parametrize("held", [True, False], ids=["held", "streamed"])
@pytest.mark.parametrize("descent", DESCENTS, ids=["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("classes", [2, 4])
def test_replayed_steps_equal_torch_optim(classes, descent, held, monkeypatch):
    recordings = []

    def capture(work, device):
        with Recording() as recording:
            work()
        recordings.append(recording)
        return recording.replay

    monkeypatch.setattr(arrays, "replays", lambda device: True)
    monkeypatch.setattr(arrays, "capture", capture)
    monkeypatch.setattr(minibatch, "CHUNK_STEPS", 7)
    monkeypatch.setattr(minibatch, "GPU_RESIDENT_VALUES", 1e9 * held)
    check_against_torch(classes, 6, descent, "cpu:0")
    assert recordings and all(recording.replays for recording in recordings)


def test_a_grid_shared_among_threads_equals_torch_optim(monkeypatch):
    monkeypatch.setattr(minibatch, "THREAD_VALUES", 1)
    monkeypatch.setattr(minibatch, "STACK_VALUES", 1)
    with thread_budget(3):
        check_against_torch(4, 6, DESCENTS[1], "cpu")
