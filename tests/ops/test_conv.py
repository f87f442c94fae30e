"""The three directions, as a user calls them, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tunewell as tw
from tunewell import ops
from tunewell.ops.conv import solvers
from tunewell.ops.conv.geometry import geometry_of
from tunewell.ops.conv.problem import problem_of

pytestmark = pytest.mark.usefixtures("primed")

LAST = torch.channels_last_3d


@pytest.fixture
def untuned():
    with tw.options(mode="serve"):
        yield


def numbers(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def ours(x, w, grad, **window):
    return (
        ops.conv3d(x, w, **window),
        ops.conv3d_backward_data(x.shape, w, grad, **window),
        ops.conv3d_backward_weight(x, w.shape, grad, **window),
    )


def theirs(x, w, grad, **window):
    x, w = (each.double().contiguous().detach().requires_grad_() for each in (x, w))
    y = torch.conv3d(x, w, **window)
    return tuple(each.detach().float() for each in (y, *torch.autograd.grad(y, (x, w), grad.double())))


def assert_same(got, want):
    assert_close(tuple(map(torch.as_tensor, got)), want, rtol=1e-4, atol=2e-4)


@st.composite
def layers(draw):
    """An input's shape, a weight's shape, and the keywords."""

    def triple(values):
        return draw(st.tuples(*[st.sampled_from(values)] * 3))

    groups = draw(st.sampled_from([3, 1, 2, 8, 19]))
    inputs, outputs = (draw(st.sampled_from([2, 1, 3, 4, 8, 13, 24])) for _ in range(2))
    taps, dilation, padding = triple([3, 1, 2, 5]), triple([1, 1, 1, 2, 3]), triple([1, 0, 2, 4])
    least = [
        max((k - 1) * step + 1 - 2 * pad, 1) for k, step, pad in zip(taps, dilation, padding, strict=True)
    ]
    sizes = [each + draw(st.integers(0, most)) for each, most in zip(least, (4, 9, 30), strict=True)]
    window = {"stride": triple([1, 1, 2, 3, 6]), "padding": padding, "dilation": dilation, "groups": groups}
    return (draw(st.integers(1, 3)), groups * inputs, *sizes), (groups * outputs, inputs, *taps), window


@settings(
    max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(layers(), st.tuples(*[st.booleans()] * 3), st.booleans())
@example(((0, 4, 3, 4, 5), (6, 2, 3, 3, 3), {"padding": 1, "groups": 2}), (False,) * 3, True)
@example(((0, 4, 3, 4, 5), (6, 2, 3, 3, 3), {"padding": 1, "groups": 2}), (True,) * 3, False)
@example(
    ((1, 5, 3, 9, 11), (15, 1, 3, 3, 3), {"padding": 1, "groups": 5}), (True,) * 3, False
)  # a multiplier
@example(
    ((1, 3, 9, 8, 13), (7, 3, 2, 1, 2), {"stride": (3, 2, 5)}), (False,) * 3, True
)  # stride above the filter
@example(((2, 17, 3, 5, 7), (9, 17, 1, 1, 1), {}), (False,) * 3, False)  # the axes become one
def test_every_direction_matches_pytorch(untuned, layer, are_last, as_numpy):
    x_shape, w_shape, window = layer
    x, w = numbers(x_shape, w_shape)
    (grad,) = numbers(torch.conv3d(x, w, **window).shape)
    given = [
        each.contiguous(memory_format=LAST) if last else each
        for each, last in zip((x, w, grad), are_last, strict=True)
    ]
    got = ours(*(each.numpy() if as_numpy else each for each in given), **window)
    assert all(type(each) is (np.ndarray if as_numpy else torch.Tensor) for each in got)
    assert_same(got, theirs(x, w, grad, **window))


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.detach])
def test_results_are_aligned_and_follow_the_format_of_any_view(untuned, kind):
    x, w, grad = numbers((2, 6, 3, 5, 7), (6, 3, 3, 3, 3), (2, 6, 3, 5, 7))
    window = {"padding": "same", "groups": 2}

    def gapped(tensor, memory_format):
        return tensor.repeat_interleave(2, 3).contiguous(memory_format=memory_format)[:, :, :, ::2]

    for memory_format in torch.contiguous_format, LAST:
        got = ours(*(kind(gapped(each, memory_format)) for each in (x, w, grad)), **window)
        assert_same(got, theirs(x, w, grad, **window))
        y, dx, dw = map(torch.as_tensor, got)
        assert y.is_contiguous(memory_format=memory_format) and dx.is_contiguous(memory_format=memory_format)
        assert dw.is_contiguous()
        assert [each.data_ptr() % 64 for each in (y, dx, dw)] == [0, 0, 0]

    # The gradient of a sum repeats one number, and a parameter requires a gradient.
    ones = torch.ones(()).expand(grad.shape)
    assert_same(ours(x, torch.nn.Parameter(w), ones, **window), theirs(x, w, ones, **window))
    assert_same([ops.conv3d(x[:1].numpy(), w, **window)], theirs(x[:1], w, ones[:1], **window)[:1])


def test_a_large_tensor_is_an_ordinary_one(untuned):
    x, w = numbers((1, 8, 16, 96, 96), (8, 1, 1, 1, 1))
    y = ops.conv3d(x, w, groups=8)
    assert_close(y, x * w.view(8, 1, 1, 1))
    assert y.resize_(2 * y.numel()).untyped_storage().resizable()


def test_tuning_is_not_misled_by_the_callers_data_and_happens_once(spent):
    x, w = numbers((1, 8, 3, 5, 6), (8, 1, 3, 3, 3))
    w[0] = torch.nan
    with tw.options(budget=3):
        y = ops.conv3d(x, w, padding=1, groups=8)
        assert spent("searches") == 1
        ops.conv3d(x.numpy(), w.numpy(), padding=[1, 1, 1], groups=np.int64(8))
        assert spent("searches") == 0
    assert_close(y, torch.conv3d(x, w, padding=1, groups=8), equal_nan=True)


def test_pytorchs_routine_is_a_rival_and_pointwise_layers_share_their_binaries(spent):
    def tuned(*shapes):
        problem = problem_of(geometry_of(*shapes), True, True, False, torch.get_num_threads())
        tried = solvers.forward.resolve(*solvers.made_up(solvers.FORWARD, problem._asdict())).measurements
        return {(each.config["solver"], each.status) for each in tried}

    assert tuned((1, 8, 3, 5, 6), (8, 8, 1, 1, 1)) == {("pointwise", "ok"), ("pytorch", "ok")}
    assert spent("compiles")
    tuned((2, 24, 2, 7, 7), (54, 24, 1, 1, 1), 2)
    assert spent("compiles") == 0
    assert ("pytorch", "ok") in tuned((1, 16, 3, 5, 6), (16, 8, 3, 3, 3), 1, 1, 1, 2)  # Most solvers fit it.


def test_a_search_leaves_nothing_to_check_and_autocast_changes_nothing(spent):
    x, w = numbers((2, 24, 2, 7, 7), (54, 24, 1, 1, 1))
    with torch.autocast("cpu"), tw.options(budget=1):
        y = ops.conv3d(x.contiguous(memory_format=LAST), w)
    assert torch.equal(y, ops.conv3d(x.contiguous(memory_format=LAST), w))
    assert (spent("searches"), spent("checks")) == (1, 0)


def test_each_number_of_threads_has_its_own_decision(spent, set_threads):
    x, w = numbers((1, 8, 3, 5, 6), (8, 1, 3, 3, 3))
    with tw.options(budget=1):
        for threads, searches in (1, 1), (2, 1), (1, 0):
            set_threads(threads)
            ops.conv3d(x, w, groups=8)
            assert spent("searches") == searches


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "window"),
    [
        ((1, 16, 3, 6, 9), (16, 16, 3, 3, 3), {"padding": 1}),  # Winograd runs.
        ((2, 6, 3, 6, 7), (6, 1, 3, 3, 3), {"padding": 1, "stride": (1, 2, 2), "groups": 6}),
        ((1, 17, 2, 3, 7), (19, 17, 1, 1, 1), {}),
        ((1, 3, 2, 3, 7), (5, 3, 1, 1, 3), {"padding": 1}),  # Some outputs meet only padding.
    ],
)
def test_values_that_are_not_finite_are_pytorchs(untuned, x_shape, w_shape, window):
    x, w = (each.abs() for each in numbers(x_shape, w_shape))
    (grad,) = (each.abs() for each in numbers(torch.conv3d(x, w, **window).shape))
    for spoilt, value in itertools.product(range(3), [torch.inf, -torch.inf, torch.nan]):
        given = [x.clone(), w.clone(), grad.clone()]
        given[spoilt].view(-1)[[0, given[spoilt].numel() // 2 + 3]] = value
        a, b = (each.clone().requires_grad_() for each in given[:2])
        y = torch.conv3d(a, b, **window)
        want = y.detach(), *torch.autograd.grad(y, (a, b), given[2])
        assert_close(ours(*given, **window), want, rtol=1e-4, atol=1e-3, equal_nan=True)


def test_without_pytorch_an_infinity_stays_one(project):
    code = """
        sys.modules["torch"] = None
        from tunewell import ops
        tw.configure(mode="serve")
        x, w = np.ones((1, 16, 3, 6, 9), np.float32), np.ones((16, 16, 3, 3, 3), np.float32)
        x[0, 0, 1, 2, 4] = np.inf
        y = ops.conv3d(x, w, padding=1)
        say([int(np.isposinf(y).sum()), int(np.isnan(y).sum())])
    """
    assert project.python(code)["value"] == [16 * 27, 0]


def test_it_tunes_without_pytorch(project):
    ran = project.python(
        """
        sys.modules["torch"] = None
        from tunewell import ops
        tw.configure(budget=2)
        x, w = np.ones((1, 2, 3, 3, 4), np.float32), np.ones((2, 2, 3, 3, 3), np.float32)
        y = ops.conv3d(x, w)
        gradients = ops.conv3d_backward_data(x.shape, w, y), ops.conv3d_backward_weight(x, w.shape, y)
        say([float(each.max()) for each in (y, *gradients)])
        """
    )
    assert (ran["value"], ran["searches"]) == ([54, 216, 108], 3)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


X, W, GRAD = zeros(1, 4, 5, 5, 5), zeros(6, 2, 3, 3, 3), zeros(1, 6, 3, 3, 3)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ops.conv3d(X, W), "takes 2 channels, but the input .* has 4"),
        (lambda: ops.conv3d(X, W, groups=3), "groups=3 must divide the 4 input channels"),
        (lambda: ops.conv3d(X, W, groups=4), "groups=4 must divide the 6 output channels"),
        (lambda: ops.conv3d(X, W, groups=0), "groups must be an integer of 1 or more"),
        (lambda: ops.conv3d(X, W, groups=2.0), "groups must be an integer"),
        (lambda: ops.conv3d(X[0], W, groups=2), "input's shape must be five sizes"),
        (lambda: ops.conv3d(X[:, :, :0], W, groups=2), "only the batch may be empty"),
        (lambda: ops.conv3d(X, W, groups=2, stride=0), "stride must be an integer of 1 or more"),
        (lambda: ops.conv3d(X, W, groups=2, stride=(1, 2)), "or three of them"),
        (lambda: ops.conv3d(X, W, groups=2, padding=-1), "padding must be an integer of 0 or more"),
        (lambda: ops.conv3d(X, W, groups=2, padding="full"), "'valid' or 'same'"),
        (lambda: ops.conv3d(X, W, groups=2, padding="same", stride=2), "needs a stride of 1"),
        (lambda: ops.conv3d(X, W, groups=2, dilation=(1, 3, 1)), "spans 7 in height"),
        (lambda: ops.conv3d(X, W, groups=2, padding=10**5), "may be up to 16,384"),
        (lambda: ops.conv3d(X.astype(float), W, groups=2), "x is float64"),
        (lambda: ops.conv3d(X, torch.zeros(W.shape).half(), groups=2), "w is torch.float16"),
        (lambda: ops.conv3d(X.tolist(), W, groups=2), "x must be a NumPy array or a tensor, not a list"),
        (lambda: ops.conv3d(torch.zeros(X.shape).to_sparse(), W, groups=2), "to_dense"),
        (
            lambda: ops.conv3d(X, torch.zeros(W.shape, device="meta"), groups=2),
            "x is on cpu, but w is on meta",
        ),
        (lambda: ops.conv3d_backward_data(X.shape, W, GRAD, groups=2, padding=1), r"gives \(1, 6, 5, 5, 5\)"),
        (lambda: ops.conv3d_backward_data(X, W, GRAD, groups=2), "five sizes .* not a ndarray"),
        (lambda: ops.conv3d_backward_weight(X, W.shape, GRAD[:, :4], groups=2), "grad is"),
        (lambda: ops.conv3d_backward_weight(X, (6, 2, 3, 3), GRAD, groups=2), "weight's shape must be five"),
    ],
)
def test_mistakes_are_named_before_any_c_runs(call, complaint, spent):
    with pytest.raises(tw.ArgumentError, match=complaint):
        call()
    assert spent("compiles") == spent("binary_hits") == 0
