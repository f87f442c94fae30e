"""tw.CUDA under PyTorch's modes, over a fake driver. The tensors are the host's."""

import sys

import fake_gpu
import pytest
import torch
from fake_gpu.cupy import cupy_over
from fake_gpu.suite import Gpu
from torch_modes import MODES, assert_compiles_around, assert_first_is_like_warm, numbers

import tunewell as tw


@pytest.fixture
def twice(monkeypatch, primed):
    fake_gpu.install(monkeypatch)
    monkeypatch.setitem(sys.modules, "cupy", cupy := cupy_over("cuda"))
    kernel = Gpu(tw.CUDA, cupy, fake_gpu.runnable).saxpy(
        (32, 64), {"reference": lambda n, a, x, y: {"y": a * x + y}}
    )

    def run(x):
        kernel(len(x), 2.0, x, y := torch.zeros_like(x))
        return y

    return run


def test_a_first_call_acts_as_a_warm_one_does_under_several_modes(twice, spent):
    def nested(x):
        return MODES["dispatch mode"](lambda x: MODES["beside vmap"](twice, x)[0], x)[0]

    assert_first_is_like_warm("checkpoint", nested)
    assert spent("trials") == 2 and spent("checks")


def test_dynamo_traces_nothing_of_the_tuner_and_vmap_is_refused(twice, spent):
    assert_compiles_around(twice, __file__)
    assert spent("trials") == 2
    with pytest.raises(tw.ArgumentError, match="x of saxpy is a tensor inside `vmap`"):
        torch.vmap(twice)(numbers()[None])
