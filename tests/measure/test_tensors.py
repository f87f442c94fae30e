"""Python kernels on GPU tensors, over a stub of `torch.cuda`, and comparing where the tensors lie."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import statuses
from stub_gpu import H100, Interface

import tunewell as tw
from tunewell.backends.accelerator import Accelerator
from tunewell.check import values
from tunewell.check.closeness import Precision
from tunewell.check.expected import Expected


@pytest.fixture
def gpu(monkeypatch):
    """Every tensor counts as one on the GPU."""
    interface = Interface(H100)
    accelerator = Accelerator(interface, interface.place())
    monkeypatch.setattr("tunewell.backends.python.accelerator_of", lambda tensor: accelerator)
    monkeypatch.setattr(values, "is_on_device", torch.is_tensor)
    return interface


def test_rivals_are_ranked_by_the_devices_time_and_run_on_copies(gpu, home):
    def rival(name, milliseconds, step=1):
        def run(x, state, *, TILE):
            gpu.enqueue(milliseconds * TILE)
            state["count"].add_(1)
            return x.add_(step) * 2

        return tw.Kernel(name, tw.Python(run), space=tw.Space({"TILE": [2, 1]}), key=["x"])

    op = tw.Op("bump", [rival("slow", 5.0), rival("fast", 1.0), rival("wrong", 0.1, 2)])
    x, state = torch.zeros(4, 6).t(), {"count": torch.zeros(1)}
    assert op(x, state).eq(2).all() and x.eq(1).all() and state["count"] == 1
    decision = op.resolve(x, state)
    assert (decision.config, decision.time_ms) == ({"solver": "fast", "TILE": 1}, 1.0)
    assert statuses(decision, "solver")["wrong"] == "wrong_result"
    assert [each.name for each in home.rglob("cuda-h100*")]


def test_gradients_of_the_caller_are_left_alone(gpu):
    def step(weight, *, TILE):
        gpu.enqueue(TILE)
        (weight * 3).sum().backward()

    weight = torch.ones(3, requires_grad=True)
    tw.Kernel("step", tw.Python(step), space=tw.Space({"TILE": [2, 1]}))(weight)
    assert weight.grad.tolist() == [3, 3, 3]


def test_a_candidate_that_skips_its_work_fails_from_scrambled_contents(gpu):
    def fill(out, *, SKIP):
        gpu.enqueue(2 - SKIP)
        if not SKIP:
            out.zero_()

    kernel = tw.Kernel("fill", tw.Python(fill, outputs=["out"]), space=tw.Space({"SKIP": [0, 1]}))
    assert statuses(kernel.resolve(torch.zeros(5)), "SKIP") == {0: "ok", 1: "wrong_result"}


NUMBERS = st.sampled_from([0.0, 1.0, 1.00005, 1.005, -1.0, 3e4, 1e-30, np.inf, -np.inf, np.nan])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(NUMBERS, NUMBERS), max_size=3),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
)
def test_comparing_on_the_device_gives_the_hosts_verdict(pairs, dtype):
    got, want = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2).to(getattr(torch, dtype)).unbind(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "is_on_device", torch.is_tensor)
        there = Expected(want, Precision(tw.Tolerance())).mismatch(got, "x")
    here = Expected(want, Precision(tw.Tolerance())).mismatch(got, "x")
    assert (there and there.reason) == (here and here.reason)
