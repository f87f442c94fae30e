"""A first launch acts as a warm one does under each of PyTorch's modes, with Triton's real launch path."""

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_modes import MODES, assert_compiles_around, assert_first_is_like_warm, numbers
from triton_kernels import add, blocks, over

import tunewell as tw
from tunewell.triton import autotune


@pytest.fixture(autouse=True)
def _gpu(driver):
    """A real launch runs none of PyTorch's operators, and fails on a tensor that has no address."""
    made = driver()
    interpreting = made.launcher_cls

    def launcher_cls(*given):
        launch = interpreting(*given)

        def hidden(*args):
            [each.data_ptr() for each in args if torch.is_tensor(each)]
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
                launch(*[each.data if torch.is_tensor(each) else each for each in args])

        return hidden

    made.launcher_cls = launcher_cls


def calling(kernel):
    def twice(x):
        kernel[over(len(x))](x, x, y := torch.zeros_like(x), len(x))
        return y

    return twice


def adder(**keywords):
    tuner = autotune(blocks(16, 64, **keywords), ["n"], bucket={"n": tw.pow2}, reset_to_zero=["out"])
    return tuner(triton.jit(add.fn))


@pytest.mark.parametrize("mode", MODES)
def test_a_search_and_a_check_act_as_a_warm_launch_does(mode, spent):
    assert_first_is_like_warm(mode, calling(adder()))
    assert spent("trials") == 2 and spent("checks")


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, triton.heuristics({})], ids=["bare", "heuristics"])
def test_dynamo_traces_nothing_of_the_tuner(wrap, monkeypatch, spent):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # It looks for a GPU.
    # Dynamo breaks its graph at a config's hook.
    assert_compiles_around(calling(wrap(adder(pre_hook=lambda named: None))), __file__)
    assert spent("trials") == 2


def test_tensors_without_memory_are_refused():
    twice = calling(adder())
    with pytest.raises(tw.ArgumentError, match=r"x is a Tensor on meta"):
        twice(torch.empty(24, device="meta"))
    for _ in range(2):
        with pytest.raises(tw.ArgumentError, match="x is a tensor inside `vmap`"):
            torch.vmap(twice)(numbers()[None])
        with pytest.raises(tw.ArgumentError, match="x is a tensor inside `vmap`"):
            torch.func.grad(lambda x: twice(x).sum())(numbers())
        with FakeTensorMode(), pytest.raises(tw.ArgumentError, match="x is a FakeTensor"):
            twice(numbers())
        twice(numbers()), twice(numbers())


def test_trials_on_the_callers_own_tensor_do_not_count_as_changes_to_it(monkeypatch):
    monkeypatch.setattr("tunewell.measure.tensor_memory._is_worth_copying", lambda tensors: False)
    adder()[over(24)](numbers(), numbers(), out := torch.zeros(24), 24)
    assert torch.equal(out, 2 * numbers()) and out._version == 0
