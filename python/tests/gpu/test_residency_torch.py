"""Overflow, sleep and wake under PyTorch."""

import pathlib
import subprocess
import sys

import pytest

import tightfit

pytestmark = pytest.mark.gpu("torch")
MIB = 1 << 20
EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/take_turns.py"


def installed():
    import torch

    tightfit.torch.install()
    return torch


@pytest.mark.fills_gpu
def test_a_graph_wakes_after_another_process_has_had_the_gpu():
    torch = installed()
    graph = torch.cuda.CUDAGraph()
    with tightfit.tag("model"):
        weights, ballast = (
            torch.randn(1024, 1024, device="cuda"),
            torch.ones(1 << 30, device="cuda"),
        )
        with torch.cuda.graph(graph):
            output = (weights @ weights).relu()
    graph.replay()
    expected = output.cpu()
    output.zero_()
    tightfit.sleep("model")
    hog = """import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", hog], stdin=pipe, stdout=pipe) as other:
        assert other.stdout.readline()
        with pytest.raises(tightfit.OutOfMemoryError):
            tightfit.wake("model")
    tightfit.wake("model")
    graph.replay()
    assert torch.equal(output.cpu(), expected) and ballast.min().item() == 1


def test_gradients_carry_the_tag_and_the_workspace_of_cublas_does_not():
    torch = installed()
    layer = torch.nn.Linear(2048, 2048, device="cuda")
    with tightfit.tag("step"):
        layer(torch.ones(64, 2048, device="cuda")).sum().backward()
    assert tightfit.stats(tag="step")["live_allocations"] == 2
    tightfit.sleep("step", keep=False)
    assert layer(torch.ones(4096, 2048, device="cuda")).isfinite().all()
    with pytest.raises(RuntimeError, match="step is asleep"), tightfit.tag("step"):
        torch.ones(1, device="cuda")
    tightfit.wake("step")
    assert not layer.weight.grad.any()


TRAINING = """if True:
    import hashlib, torch, tightfit
    tightfit.torch.install()
    torch.manual_seed(0)
    parts = [p for _ in range(12) for p in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model, data = torch.nn.Sequential(*parts).cuda(), torch.randn(8192, 1024, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        model(data).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    digest = hashlib.sha256(parts[0].weight.detach().cpu().numpy()).hexdigest()
    print(digest, tightfit.stats()["peak_host"])
"""


def test_a_job_that_does_not_fit_gives_the_same_bits(python):
    roomy, tight = (python("-c", TRAINING, TIGHTFIT=s) for s in ("", "limit=800MiB,overflow=1GiB"))
    (expected, none), (digest, on_host) = roomy.stdout.split(), tight.stdout.split()
    assert (digest, none) == (expected, "0") and int(on_host) > 0
    assert tight.stderr.count("overflowed to host") == 1
    assert "set overflow=" in python("-c", TRAINING, TIGHTFIT="limit=800MiB").stderr


def test_the_example_takes_turns_within_its_limit(python):
    run = python(EXAMPLE, TIGHTFIT="limit=3GiB")
    assert run.returncode == 0 and "turn 2: loss" in run.stdout, run.stderr


def test_a_tensor_grows_under_a_captured_graph():
    torch = installed()
    cache, graph = tightfit.GrowableTensor((1 << 20, 1024), torch.bfloat16), torch.cuda.CUDAGraph()
    assert cache.tensor.shape == (0, 1024)
    first = cache.extend(torch.ones(3, 1024, device="cuda"))
    with torch.cuda.graph(graph):
        first += 1
    whole = cache.extend(torch.zeros(100_000, 1024, device="cuda", dtype=torch.bfloat16))
    graph.replay()
    assert whole.data_ptr() == first.data_ptr() and whole.float().sum().item() == 6 * 1024
    del whole
    cache.resize(1)
    tightfit.trim()
    assert len(cache) == 1 and first.min().item() == 2 and tightfit.stats()["reserved"] < 100 * MIB
    with pytest.raises(ValueError, match="at most"):
        cache.resize(1 << 21)
