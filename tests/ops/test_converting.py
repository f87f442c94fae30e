"""`tunewell.ops.torch.convert` on whole models."""

import copy
import pickle

import pytest
import torch
from projects import wait_until
from torch import nn
from torch.ao.quantization import fuse_modules, fuse_modules_qat
from torch.nn.utils import parametrize
from torch.testing import assert_close

import tunewell as tw
from tunewell.ops.torch import Conv3d, convert

pytestmark = pytest.mark.usefixtures("primed")

CLIP = torch.randn(2, 4, 3, 5, 6, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6), nn.ReLU()),
        nn.Sequential(nn.Conv3d(6, 5, 1, (1, 2, 2), bias=False)),
    )


def test_it_trains_on_with_the_same_state_hooks_and_optimizer(calls):
    stock, model, hooked = network(), network(), []
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (stock, model)]
    model[0].register_forward_hook(lambda *_: hooked.append(1))
    for step in range(3):
        if step == 1:
            assert convert(model) is model
        for each, optimizer in zip((stock, model), optimizers, strict=True):
            optimizer.zero_grad()
            each(CLIP).square().mean().backward()
            optimizer.step()
    assert type(model[0]) is type(model[3][0]) is Conv3d
    assert (calls.count("forward"), len(hooked)) == (4, 3)
    assert_close(model.state_dict(), stock.state_dict())


def test_it_trains_while_it_is_tuned_in_the_background(spent):
    stock, model = network()[3], convert(network()[3])
    x = torch.randn(2, 6, 3, 5, 6, requires_grad=True)

    def step(module):
        y = module(x)
        return y, torch.autograd.grad(y.square().sum(), (x, *module.parameters()))

    searches = tw.stats()["searches"]
    with tw.options(mode="background"):
        assert_close(step(model), step(stock))
        assert spent("searches") == 0
        wait_until(lambda: assert_close(step(model), step(stock)) or tw.stats()["searches"] == searches + 3)
    with tw.options(mode="strict"):
        assert_close(step(model), step(stock))


def test_it_is_pickled_copied_and_converted_again(calls):
    model = convert(network().eval())
    for other in pickle.loads(pickle.dumps(model)), copy.deepcopy(model), convert(model):
        assert type(other[0]) is Conv3d
        assert_close(other(CLIP), network().eval()(CLIP))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("fuse", [fuse_modules, fuse_modules_qat])
@pytest.mark.parametrize("names", ["01", "012", "02"])
def test_its_modules_are_fused_and_stay_tuned(fuse, names, calls):
    stock, model = (each.train(fuse is fuse_modules_qat) for each in (network(), convert(network())))
    stock, fused = (fuse(each, [list(names)]) for each in (stock, model))
    assert_close(fused(CLIP), stock(CLIP))
    assert fused.state_dict().keys() == stock.state_dict().keys()
    assert calls == ["forward"] * 2 and type(model[0]) is Conv3d


def test_lazy_and_parametrized_modules_are_converted_but_no_subclass(calls):
    class Own(nn.Conv3d):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Conv3d(6, 6, 1))
    twin = copy.deepcopy(normed)
    model = convert(nn.Sequential(nn.LazyConv3d(6, 1), normed, Own(6, 6, 1)))
    hidden = model[0](CLIP)
    assert_close(normed(hidden), twin(hidden))
    assert type(model[0]) is Conv3d and type(model[2]) is Own and not isinstance(twin, Conv3d)
    assert type(parametrize.remove_parametrizations(normed, "weight")) is Conv3d


def test_only_a_module_can_be_converted():
    assert type(convert(nn.Conv3d(1, 1, 1))) is Conv3d
    with pytest.raises(tw.ArgumentError, match="not a OrderedDict"):
        convert(network().state_dict())


def test_with_no_compiler_it_runs_pytorchs_code_and_warns_once(project):
    code = """
        import copy, os, torch, warnings
        os.environ["CC"] = "no-such-compiler"
        from tunewell.ops.torch import convert
        stock = torch.nn.Sequential(torch.nn.Conv3d(2, 3, 3), torch.nn.Conv3d(3, 2, 1))
        model, x = convert(copy.deepcopy(stock)), torch.randn(1, 2, 4, 4, 4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                model(x).sum().backward()
        say([torch.equal(model(x), stock(x)), [str(each.message)[:23] for each in caught]])
    """
    ran = project.python(code)
    assert (ran["value"], ran["searches"]) == ([True, ["No C compiler was found"]], 0)
