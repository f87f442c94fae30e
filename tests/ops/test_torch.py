"""`tunewell.ops.torch.Conv3d` against the module that it replaces."""

import contextvars
import copy
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tunewell as tw
from tunewell.core.options import current_options
from tunewell.ops import directions
from tunewell.ops.torch import Conv3d

pytestmark = pytest.mark.usefixtures("primed")


def pair(*args, **keywords):
    torch.manual_seed(0)
    stock, ours = (kind(*(args or (4, 6, 3)), **keywords) for kind in (torch.nn.Conv3d, Conv3d))
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def step(module, x):
    x = x.clone().requires_grad_()
    y = module(x).relu_()
    return y, torch.autograd.grad(y.square().sum(), (x, *module.parameters()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("size", "shape", "keywords"),
    [
        (3, (2, 4, 5, 6, 7), {"stride": (1, 2, 3), "padding": (1, 0, 2), "groups": 2}),
        ((1, 2, 3), (4, 3, 4, 5), {"padding": "same", "dilation": (1, 1, 2), "bias": False}),
        (3, (1, 4, 3, 4, 5), {"padding": (2, 1, 0), "padding_mode": "circular"}),
    ],
)
def test_it_trains_as_pytorchs_does(size, shape, keywords, calls):
    stock, ours = pair(4, 6, size, **keywords)
    x = torch.randn(shape)
    assert_close(step(ours, x), step(stock, x), rtol=1e-4, atol=1e-4)
    assert calls == ["forward", "backward_weight", "backward_data"]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_infinite_weight_under_uneven_padding_gives_what_pytorch_does():
    stock, ours = pair(16, 16, (2, 3, 4), padding="same", groups=2)
    for each in stock, ours:
        each.weight.data[0, 0, 0, 0, 0] = torch.inf
    x = torch.randn(1, 16, 4, 8, 8)
    assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate"])
def test_each_padding_mode_and_channels_last(mode, calls):
    stock, ours = pair(padding="same", padding_mode=mode)
    x = torch.randn(1, 4, 3, 4, 5).contiguous(memory_format=torch.channels_last_3d)
    with torch.inference_mode():
        y = ours(x)
    assert_close(y, stock(x))
    assert y.is_contiguous(memory_format=torch.channels_last_3d) and calls == ["forward"]


@pytest.mark.parametrize("taps", [1, 3])
def test_an_input_of_one_channel_has_the_format_that_pytorch_gives_it(taps, calls):
    for of_model, of_input in itertools.product([torch.contiguous_format, torch.channels_last_3d], repeat=2):
        stock, ours = (each.to(memory_format=of_model) for each in pair(1, 6, taps))
        x = torch.randn(2, 1, 4, 5, 6).to(memory_format=of_input)
        assert_close(ours(x), stock(x), check_stride=True)


def test_the_inputs_gradient_has_the_inputs_format(calls):
    x = torch.randn(2, 4, 3, 4, 5).to(memory_format=torch.channels_last_3d).requires_grad_()
    y = pair()[1](x)
    assert torch.autograd.grad(y, x, torch.ones(y.shape))[0].stride() == x.stride()


def test_only_the_wanted_gradients_are_computed(calls):
    _, ours = pair(padding="valid")
    ours(torch.randn(1, 4, 3, 4, 5)).sum().backward()
    assert calls == ["forward", "backward_weight"]
    assert_close(ours.bias.grad, torch.full([6], 6.0))


def in_float64(module, x):
    return step(module.double(), x.double())


def under_autocast(module, x):
    with torch.autocast("cpu"):
        return step(module, x)


def second_derivative(module, x):
    (slope,) = torch.autograd.grad(module(x.requires_grad_()).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), (x, *module.parameters()))


def with_tangent(module, x):
    with torch.autograd.forward_ad.dual_level():
        y = module(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return torch.autograd.forward_ad.unpack_dual(y).tangent


def saved_whole(module, x):
    torch.save(copy.deepcopy(module), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)


USES = {
    "float64": in_float64,
    "autocast": under_autocast,
    "second derivative": second_derivative,
    "tangent": with_tangent,
    "saved whole": saved_whole,
    "empty batch": lambda module, x: step(module, x[:0]),
    "meta": lambda module, x: module.to("meta")(x.to("meta")).shape,
    "vmap": lambda module, x: torch.vmap(module)(x),
    "jacobian": lambda module, x: torch.autograd.functional.jacobian(module, x, vectorize=True),
    "compile": lambda module, x: step(torch.compile(module, fullgraph=True, backend="aot_eager"), x),
    "compiled vmap": lambda module, x: torch.compile(torch.vmap(module), backend="aot_eager")(x),
    "script": lambda module, x: torch.jit.script(module)(x),
    "trace": lambda module, x: torch.jit.trace(module, x.cos(), check_trace=False)(x),
    "fx": lambda module, x: torch.fx.symbolic_trace(torch.nn.Sequential(module))(x),
    "weight norm": lambda module, x: step(torch.nn.utils.parametrizations.weight_norm(module), x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES)
def test_whatever_works_with_pytorchs_works(use, calls):
    stock, ours = pair()
    x = torch.randn(1, 4, 3, 4, 5)
    assert_close(USES[use](ours, x.clone()), USES[use](stock, x.clone()), rtol=1e-4, atol=1e-4)


def test_an_input_that_does_not_fit_is_a_clear_error():
    with pytest.raises(tw.ArgumentError, match="takes 4 channels"):
        Conv3d(4, 6, 3)(torch.ones(1, 5, 3, 3, 3))


@pytest.fixture
def seeds(monkeypatch):
    """The option `seed` that each operator ran under."""
    seen = []

    def noted(function):
        return lambda *args, **keywords: seen.append(current_options().seed) or function(*args, **keywords)

    for name in "forward", "backward_data", "backward_weight":
        monkeypatch.setattr(directions, name, noted(getattr(directions, name)))
    tw.configure(mode="serve")
    return seen


def test_the_options_of_the_forward_pass_reach_its_backward_pass(seeds):
    x = torch.randn(2, 4, 5, 6, 7, requires_grad=True)
    with tw.options(seed=1):
        loss = pair()[1](x).sum()
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(loss.backward, retain_graph=True).result()
    with tw.options(budget=5):
        loss.backward(retain_graph=True)
    with tw.options(seed=2):
        loss.backward()
    assert seeds == [1, 1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_recomputed_under_the_options_that_it_first_ran_under(seeds, use_reentrant):
    x, ours = torch.randn(2, 4, 5, 6, 7, requires_grad=True), pair()[1]
    with tw.options(seed=1):
        loss = checkpoint(lambda x: ours(x).square(), x, use_reentrant=use_reentrant).sum()
    loss.backward()
    ours(x)
    assert seeds == [1, 1, 1, 1, 0]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it does not hand the caller's context on")
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_options_round_backward_reach_autograd_s_own_thread(seeds, monkeypatch, is_checkpointed):
    """On the CPU autograd stays in the caller's thread, so its engine is given an empty context instead."""
    engine, ours = torch.autograd.Variable._execution_engine, pair()[1]

    def run_backward(*args, **kwargs):
        return contextvars.Context().run(engine.run_backward, *args, **kwargs)

    monkeypatch.setattr(
        torch.autograd.Variable, "_execution_engine", SimpleNamespace(run_backward=run_backward)
    )
    x = torch.randn(2, 4, 5, 6, 7, requires_grad=True)
    loss = (checkpoint(ours, x, use_reentrant=False) if is_checkpointed else ours(x)).sum()
    with tw.options(seed=3):
        loss.backward()
    ours(x)
    assert seeds == [0, *[3] * (2 + is_checkpointed), 0]
