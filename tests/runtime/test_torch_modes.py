"""A first call acts as a warm one does under each of PyTorch's modes. Triton's turn is in tests/autotune."""

import importlib
import itertools
import sys
import types

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_modes import MODES, assert_compiles_around, assert_first_is_like_warm, numbers

import tunewell as tw
from tunewell import ops
from tunewell.core.pytorch import untraced

pytestmark = pytest.mark.usefixtures("primed")

TWICE = """
void twice(long n, const float *x, float *y) {
    for (long start = 0; start < n; start += BLOCK)
        for (long i = start; i < n && i < start + BLOCK; i++) y[i] = 2 * x[i];
}
"""
SPACE = tw.Space({"BLOCK": [4, 8]})


def in_pieces(n, x, y, *, BLOCK):
    for start in range(0, n, BLOCK):
        y[start : start + BLOCK] = 2 * x[start : start + BLOCK]


def reference(n, x, y):
    return {"y": 2 * x + 0 * torch.rand_like(x)}


def kernel_of(kind):
    if kind == "op":
        return tw.Op("either", [kernel_of("python"), kernel_of("c")])
    source = tw.C(TWICE, entry="twice") if kind == "c" else tw.Python(in_pieces, outputs=["y"])
    return tw.Kernel(kind, source, space=SPACE, key="n", bucket={"n": tw.pow2}, reference=reference)


def calling(kernel):
    def twice(x):
        kernel(len(x), x, y := torch.zeros_like(x))
        return y

    return twice


def python(function, **keywords):
    return tw.Kernel("python", tw.Python(function), space=SPACE, key="x", **keywords)


def sine(x, *, BLOCK):
    return torch.cat([each.sin() for each in x.split(BLOCK)])


@pytest.mark.parametrize(
    ("mode", "kind"), [*itertools.product(MODES, ["c", "python"]), ("dispatch mode", "op")]
)
def test_a_search_and_a_check_act_as_a_warm_call_does(mode, kind, spent):
    assert_first_is_like_warm(mode, calling(kernel_of(kind)))
    assert spent("trials") >= 2 and spent("checks")


@pytest.mark.parametrize("kind", ["c", "python", "op"])
def test_dynamo_traces_nothing_of_the_tuner(kind, spent):
    assert_compiles_around(calling(kernel_of(kind)), __file__)
    assert spent("trials") >= 2


def test_dynamo_traces_no_method():
    kernel = kernel_of("c")

    def twice(x):
        y = torch.zeros_like(x)
        kernel.tune(len(x), x, y)
        kernel.run(kernel.resolve(len(x), x, y).config, len(x), x, y)
        return y

    with tw.options(mode="serve"):
        assert_compiles_around(twice, __file__)


def test_a_function_is_marked_where_pytorch_is_blocked_after_dynamo_was_imported(monkeypatch):
    importlib.import_module("torch._dynamo")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert untraced(lambda: 1)() == 1


def test_dynamo_may_be_imported_after_a_kernel_is_warm(project):
    code = """
        kernel = tw.Kernel("k", tw.Python(lambda x, B: 2 * x), space=tw.Space({"B": [1, 2]}))
        kernel(np.ones(3)), kernel(np.ones(3))
        assert "torch" not in sys.modules
        import torch
        model = torch.compile(lambda x: kernel(x + 1) + 1, backend="eager")
        say([model(torch.ones(1)).item(), torch._dynamo.utils.counters["frames"]["total"]])
    """
    assert project.python(code)["value"] == [5, 2]  # The model's, before and after the call.


def test_libraries_that_other_threads_are_importing_are_left_alone(project):
    libraries = ["torch", "cupy", "pyopencl"]
    for name in libraries:
        project.write(f"slow/{name}.py", "import threading\nthreading.Event().wait()")
    code = f"""
        import importlib, threading, time, types
        from tunewell import ops
        sys.path.insert(0, {str(project.folder / "slow")!r})
        for name in {libraries}:
            threading.Thread(target=importlib.import_module, args=[name], daemon=True).start()
            while name not in sys.modules:
                time.sleep(0.01)
        source = tw.Python(lambda x, options, B: options.factor * x)
        kernel = tw.Kernel("k", source, space=tw.Space({{"B": [1, 2]}}))
        doubled = kernel(np.ones(3), types.SimpleNamespace(factor=2))
        ones = np.ones((1, 2, 2, 2, 2), np.float32)
        say([doubled.tolist(), ops.conv3d(ones, ones).item()])
    """
    assert project.python(code)["value"] == [[2, 2, 2], 16]


def test_trials_reach_no_saved_tensor_hook():
    kernel, x, saved = python(sine), numbers().requires_grad_(), []
    checkpoint(kernel, x, use_reentrant=False).sum().backward()
    assert torch.allclose(x.grad, x.cos())
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        python(lambda x, BLOCK: x.sin())(x)
    assert len(saved) == 1


def test_flops_are_counted_once():
    with FlopCounterMode(display=False) as counter:
        python(lambda x, BLOCK: x @ x)(torch.rand(4, 4))
    assert counter.get_total_flops() == 2 * 4**3


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_traces_one_run():
    kernel = python(lambda x, BLOCK: x.sin())
    traced = torch.jit.trace(lambda x: kernel(x), numbers())
    assert str(traced.graph).count("aten::sin") == 1 and torch.equal(traced(-numbers()), -numbers().sin())


def test_trials_keep_the_default_device_and_the_modes_of_autograd():
    seen = set()

    def look(x, *, BLOCK):
        seen.add((torch.empty(0).device.type, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return x + 1

    x = numbers()
    with torch.device("meta"), torch.inference_mode():
        python(look)(x)
    assert seen == {("meta", False, True)}


def test_autocast_keeps_no_copy_of_a_trial():
    caches = []
    kernel = python(lambda x, BLOCK: caches.append(torch.is_autocast_cache_enabled()) or x @ x)
    with torch.autocast("cpu"):
        assert kernel(torch.rand(4, 4, requires_grad=True)).dtype == torch.bfloat16
    assert caches.pop() and caches and not any(caches)


def test_a_tensor_in_a_graph_can_be_differentiated_by_and_changed():
    def slope(x, *, BLOCK):
        return torch.autograd.grad(x.mul_(3).square().sum(), x)[0]

    leaf = numbers().requires_grad_()
    assert torch.equal(python(slope)(x := leaf * 1), 6 * leaf)
    x.sum().backward()
    assert leaf.grad.eq(3).all()


def test_a_function_that_draws_numbers_draws_once():
    kernel = python(
        lambda x, BLOCK: x + torch.rand(len(x)),
        check=lambda config, x: torch.rand(1) < 2,
        inputs=lambda problem: (torch.rand(problem["x"]),),
        tune_on_inputs=True,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        expected = numbers() + torch.rand(24), torch.rand(3)
        torch.manual_seed(0)
        assert all(map(torch.equal, (kernel(numbers()), torch.rand(3)), expected))


def test_a_gpu_s_generator_is_put_back_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (generator := torch.Generator().manual_seed(0),))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    python(lambda x, BLOCK: x + torch.rand(1, generator=generator)).tune(numbers())
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(0).get_state())


def test_a_constant_mask_is_looked_at_again_out_of_sight():
    kernel = python(lambda x, mask, BLOCK: x * mask, reference=lambda x, mask: {"return": x * mask})
    mask = torch.ones(24, dtype=torch.int64)
    for _ in range(4):
        assert MODES["dispatch mode"](lambda x: kernel(x, mask), numbers())[1] == ["aten.mul.Tensor"]
    assert torch.equal(torch.vmap(kernel)(numbers()[None], mask[None])[0], numbers())


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function, 1)(torch.stack([x, -x], 1)),
    "vmap twice": lambda function, x: torch.vmap(torch.vmap(function, 1))(torch.stack([x, -x], 1)[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vmap of grad": lambda function, x: torch.vmap(torch.func.grad(lambda x: function(x).sum()))(x[None]),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[1],
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_python_function_is_tuned_under_a_transform(transform, spent):
    kernel = python(sine)
    for trials in 2, 0:
        assert torch.allclose(transform(kernel, numbers()), transform(torch.sin, numbers()))
        assert spent("trials") == trials


def test_a_function_may_change_its_argument_under_grad():
    kernel = python(lambda x, BLOCK: x.mul_(3))
    assert torch.func.grad(lambda x: kernel(2 * x).sum())(numbers()).eq(6).all()


@pytest.mark.filterwarnings("ignore:.*default config")
def test_what_cannot_be_taken_out_of_a_transform_runs_the_default(spent):
    kernel = tw.Kernel("held", tw.Python(lambda held, BLOCK: held.x * BLOCK), space=SPACE)
    with pytest.warns(UserWarning, match="default config"):
        assert torch.vmap(lambda x: kernel(types.SimpleNamespace(x=x)))(torch.ones(2, 3)).eq(4).all()
    assert torch.vmap(python(sine))(torch.ones(0, 8)).shape == (0, 8) and not spent("trials")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_c_refuses_a_transform_cold_and_warm(transform):
    twice = calling(kernel_of("c"))
    for _ in range(2):
        with pytest.raises(tw.ArgumentError, match=r"x of c is a tensor inside `vmap`.*custom_op"):
            transform(twice, numbers())
        twice(numbers()), twice(numbers())


@pytest.mark.filterwarnings("ignore:.*default config")
def test_an_op_under_vmap_runs_its_python_solver_cold_and_warm():
    twice = calling(kernel_of("op"))
    for _ in range(2):
        assert torch.equal(torch.vmap(twice)(numbers()[None])[0], 2 * numbers())
        twice(numbers()), twice(numbers())


def hollow_tensors():
    return torch.empty(24, device="meta"), FakeTensorMode().from_tensor(numbers())


def test_fake_and_meta_tensors_pass_through_python_and_leave_no_answer(spent):
    kernel = python(sine)
    for trials in 2, 0:
        for x in hollow_tensors():
            assert (type(y := kernel(x)), y.shape, y.device) == (type(x), x.shape, x.device)
            with pytest.raises(tw.ArgumentError, match="no memory"):
                kernel.tune(x)
        assert not spent("trials")
        assert torch.allclose(kernel(numbers()), numbers().sin()) and spent("trials") == trials


def test_a_model_with_a_python_kernel_is_exported():
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x)

    kernel = python(lambda x, BLOCK: x.sin())
    any_length = [{0: torch.export.Dim("n")}]
    exported = torch.export.export(Model(), (numbers(),), dynamic_shapes=any_length, strict=False)
    assert torch.allclose(exported.module()(numbers(9)), numbers(9).sin())


def test_c_refuses_fake_and_meta_tensors_cold_and_warm():
    kernel = kernel_of("c")
    for _ in range(2):
        for x in hollow_tensors():
            with pytest.raises(tw.ArgumentError, match=r"no memory.*register_fake"):
                kernel(24, x, x)
        calling(kernel)(numbers()), calling(kernel)(numbers())


def test_c_takes_real_tensors_beside_a_transform_or_a_fake_mode():
    kernel, x, y = kernel_of("c"), numbers(), torch.zeros(24)
    with FakeTensorMode():
        kernel(24, x, y)
    start, x = y[:19], torch.zeros(19)
    torch.func.grad(lambda scale: kernel(19, start, x) or scale)(torch.ones(()))
    assert torch.equal(x, 4 * numbers(19))


def test_operators_refuse_vmap():
    with pytest.raises(tw.ArgumentError, match="inside `vmap`"):
        torch.vmap(ops.matmul)(torch.ones(2, 3, 3), torch.ones(2, 3, 3))
    with pytest.raises(tw.ArgumentError, match="inside `vmap`"):
        torch.vmap(ops.conv3d)(torch.ones(2, 1, 1, 3, 3, 3), torch.ones(2, 1, 1, 1, 1, 1))
