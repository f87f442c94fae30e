"""The registered operators, and what `torch.compile` makes of the public functions and the module."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tunewell as tw
from tunewell import ops
from tunewell.ops import library
from tunewell.ops.torch import convert

pytestmark = [pytest.mark.usefixtures("primed"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

LAST = torch.channels_last_3d
WINDOW = [1, 2, 2], [0, 1, 1], [1, 1, 1], 2
X, W, Y = (2, 4, 3, 5, 6), (6, 2, 1, 3, 3), (2, 6, 3, 3, 3)


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape, memory_format=torch.contiguous_format):
    return torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()


SAMPLES = {
    "conv3d": lambda: (leaf(*X, memory_format=LAST), leaf(*W), leaf(6), True, *WINDOW),
    "conv3d_backward_data": lambda: (leaf(*W), leaf(*Y), X, False, *WINDOW),
    "conv3d_backward_weight": lambda: (leaf(*X), leaf(*Y), W, *WINDOW),
    "matmul": lambda: (leaf(3, 5), leaf(5, 4)),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_passes_opcheck(name, calls):
    outcomes = torch.library.opcheck(getattr(torch.ops.tunewell, name).default, SAMPLES[name]())
    assert set(outcomes.values()) == {"SUCCESS"}


def test_first_and_second_derivatives_are_pytorchs(calls):
    def derivatives(convolve, multiply):
        torch.manual_seed(0)
        leaves = x, w, bias, matrix = leaf(*X), leaf(*W), leaf(6), leaf(3, 2)
        loss = multiply(convolve(x, w, bias).reshape(-1, 3), matrix).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().mean() for each in first), leaves)

    got = derivatives(lambda *each: library.forward(*each, False, *WINDOW), library.matmul)
    assert_close(got, derivatives(lambda *each: torch.conv3d(*each, *WINDOW), torch.mm), rtol=1e-3, atol=1e-2)


def network():
    layers = nn.Conv3d(1, 16, 1), nn.ReLU(inplace=True), nn.Conv3d(16, 16, 3, padding="same", groups=16)
    return nn.Sequential(*layers).to(memory_format=LAST)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.needs("g++"))])
def test_a_compiled_model_runs_the_tuned_kernels(backend, calls):
    stock = network()
    model = torch.compile(convert(copy.deepcopy(stock)), fullgraph=True, backend=backend)
    for batch in [2, 3] if backend == "aot_eager" else [2]:  # The second makes the batch size symbolic.
        x = torch.randn(batch, 1, 3, 5, 6).to(memory_format=LAST)
        got, want = (
            (y := each(x), torch.autograd.grad(y.square().sum(), list(each.parameters())))
            for each in (model, stock)
        )
        assert_close(got, want, rtol=1e-4, atol=1e-3)
        assert got[0].stride() == want[0].stride()
        assert sorted(calls) == ["backward_data", *["backward_weight"] * 2, *["forward"] * 2]
        calls.clear()


def test_an_exported_model_needs_no_tunewell(calls):
    for strict in False, True:
        program = torch.export.export(convert(network()), (torch.randn(2, 1, 3, 5, 6),), strict=strict)
        assert "aten.conv3d" in str(program.graph) and "tunewell" not in str(program.graph)


def test_the_public_functions_compile_to_one_graph(project):
    code = """
        import torch
        from tunewell import ops
        tw.configure(mode="serve")

        def everything(x, w):
            y = ops.conv3d(x, w, padding="same")
            dx = ops.conv3d_backward_data(x.shape, w, y, stride=[1, 1, 1])
            dw = ops.conv3d_backward_weight(dx, w.shape, y, dilation=1)
            return ops.matmul(dw.view(6, 4), dw.view(4, 6))

        x, w = torch.randn(2, 4, 3, 5, 6), torch.randn(6, 4, 1, 1, 1, requires_grad=True)
        got = torch.compile(everything, fullgraph=True, backend="aot_eager")(x, w)
        say([torch.equal(got, everything(x, w)), got.requires_grad])
    """
    assert project.python(code)["value"] == [True, False]


def test_compiled_code_may_still_pass_numpy_arrays(calls):
    def both(x, w):
        return ops.matmul(ops.conv3d(x, w).reshape(6, 2), w.reshape(2, 2))

    x, w = np.ones((1, 2, 1, 2, 3), np.float32), np.ones((2, 2, 1, 1, 1), np.float32)
    np.testing.assert_array_equal(torch.compile(both, backend="eager")(x, w), np.full((6, 2), 4))
    large = np.ones((96, 96), np.float32)
    np.testing.assert_array_equal(torch.compile(ops.matmul, backend="eager")(large, large), 96 * large)


def test_a_bias_that_does_not_fit_is_a_clear_error():
    with pytest.raises(tw.ArgumentError, match="there are 6 output channels"):
        library.forward(leaf(*X), leaf(*W), leaf(5), False, *WINDOW)
