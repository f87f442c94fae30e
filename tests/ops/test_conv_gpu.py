"""The GPU convolutions without a GPU: results under Triton's interpreter, and builds by its real compiler."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton_kernels import use_driver

import tunewell as tw
from tunewell.ops import conv_gpu
from tunewell.ops.conv.geometry import geometry_of
from tunewell.ops.conv_gpu import implicit_gemm, kernels, rivals
from tunewell.ops.conv_gpu.precision import allows_tf32

# The interpreter is chosen when a kernel is decorated, so it needs a process of its own.
INTERPRETED = """
    import random, torch
    from tunewell.ops import conv_gpu
    from tunewell.ops.conv.geometry import geometry_of
    from tunewell.ops.conv_gpu import implicit_gemm, rivals

    torch.manual_seed(0)
    pick = random.Random(0).choice
    TILE = {"solver": "implicit_gemm", "CHANNELS": 16, "TERMS": 16, "num_warps": 4, "num_stages": 2}

    def tensor(shape, dtype):
        layout = pick(["contiguous", "last", "sliced"])
        if layout == "sliced":
            return torch.randn(*shape[:4], 2 * shape[4], dtype=dtype)[..., 1::2]
        values = torch.randn(shape, dtype=dtype)
        return values.contiguous(memory_format=torch.channels_last_3d) if layout == "last" else values

    def expected(geometry, x, w, grad):
        x, w = x.double().requires_grad_(), w.double().requires_grad_()
        y = torch.conv3d(x, w, None, *geometry[3:])
        return y.detach(), *torch.autograd.grad(y, (x, w), grad.double())

    def check(geometry, dtype=torch.float32, split_k=1):
        x, w, grad = (tensor(shape, dtype) for shape in geometry[:3])
        calls = [
            (rivals.forward, {"PIXELS": 64}, x, w),
            (rivals.backward_data, {"PIXELS": 128}, w, grad),
            (rivals.backward_weight, {"PIXELS": 32, "split_k": split_k}, x, grad),
        ]
        for (op, own, *operands), want in zip(calls, expected(geometry, x, w, grad)):
            for config in TILE | own, {"solver": "pytorch"}:
                got = op.run(config, *operands, *geometry)
                limit = (1e-5 if dtype == torch.float32 else 5e-3) * want.abs().max()
                assert got.dtype == dtype and got.shape == want.shape, (op, config, geometry)
                assert (got - want).abs().max() <= limit, (op, config, geometry)

    for case in range(6):
        groups, reads, writes = pick([1, 2, 3]), pick([1, 2, 3]), pick([1, 2, 5])
        taps, stride, padding, dilation = (
            [pick(values) for _ in "dhw"] for values in ([1, 2, 3], [1, 1, 2, 4], [0, 1, 2], [1, 1, 2])
        )
        least = [max((t - 1) * d + 1 - 2 * p, 1) for t, d, p in zip(taps, dilation, padding)]
        sizes = [each + pick([0, 1, 3]) for each in least]
        shapes = (pick([1, 2]), groups * reads, *sizes), (groups * writes, reads, *taps)
        check(geometry_of(*shapes, stride, padding, dilation, groups), pick([torch.float32, torch.float16]))
    several_tiles = geometry_of((1, 34, 2, 5, 7), (38, 17, 1, 1, 1), groups=2)
    check(several_tiles)
    check(geometry_of((3, 1, 3, 5, 6), (2, 1, 1, 1, 1)), split_k=8)  # two steps each, and the last idle
    implicit_gemm._MOST_NARROW_OFFSET = 0
    check(geometry_of((2, 4, 3, 4, 5), (6, 2, 2, 2, 2), 2, 1, 1, 2))

    # The whole way, as on a GPU: checks, a search among both rivals, and the stored winner.
    conv_gpu._is_on_a_gpu = torch.is_tensor
    geometry = geometry_of((1, 4, 2, 3, 4), (4, 2, 1, 2, 2), padding=1, groups=2)
    x, w, grad = (torch.randn(shape, requires_grad=True) for shape in geometry[:3])
    x, grad = x.contiguous(memory_format=torch.channels_last_3d), grad.mT.contiguous().mT
    with tw.options(budget=3), torch.autocast("cpu"):
        torch.backends.cudnn.allow_tf32 = False
        y, dx = conv_gpu.forward(geometry, x, w), conv_gpu.backward_data(geometry, w, grad)
        torch.backends.cudnn.allow_tf32 = True
        dw = conv_gpu.backward_weight(geometry, x, grad)
    for got, want in zip((y, dx, dw), expected(geometry, x.detach(), w.detach(), grad.detach())):
        torch.testing.assert_close(got, want.float())
    x, w, grad = x.detach(), w.detach(), grad.detach()
    with tw.options(mode="strict"):
        decisions = [
            rivals.forward.resolve(x, w, *geometry),
            rivals.backward_data.resolve(w, grad, *geometry),
            rivals.backward_weight_tf32.resolve(x, grad, *geometry),
        ]
    empty = geometry_of((0, 4, 2, 3, 4), (4, 2, 1, 2, 2), padding=1, groups=2)
    assert conv_gpu.forward(empty, x[:0], w).shape == empty.output_shape
    assert torch.equal(conv_gpu.backward_weight(empty, x[:0], grad[:0]), torch.zeros_like(w))
    say([sorted({(m.config["solver"], m.status) for m in each.measurements}) for each in decisions])
"""


def test_the_solvers_match_pytorch_under_the_interpreter(project):
    tried = project.python(INTERPRETED, TRITON_INTERPRET=1)["value"]
    assert tried == [[["implicit_gemm", "ok"], ["pytorch", "ok"]]] * 3


class Driver:
    """All that Triton asks of a GPU before it loads a binary."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


@pytest.fixture
def built(request, monkeypatch, tmp_path):
    """The binaries of this test's launches, which compile for the target and then run nothing."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    use_driver(monkeypatch, Driver(request.param))
    binaries = []
    for kernel in kernels.convolve, kernels.correlate:

        def compile_only(*args, warmup, run=kernel.run, **keywords):
            binaries.append(run(*args, warmup=True, **keywords))

        monkeypatch.setattr(kernel, "run", compile_only)
    return binaries


@pytest.mark.parametrize(
    ("built", "binary", "text", "instruction"),
    [
        (GPUTarget("cuda", 90, 32), "cubin", "ptx", "mma"),
        (GPUTarget("hip", "gfx942", 64), "hsaco", "amdgcn", "mfma"),
    ],
    indirect=["built"],
    ids=["sm_90", "gfx942"],
)
def test_the_solvers_compile_for_matrix_cores(built, binary, text, instruction):
    def launch(solver, operands, batch, dtype, **config):
        geometry = geometry_of((batch, 64, 16, 28, 28), (64, 32, 3, 3, 3), (1, 2, 2), 1, 1, 2)
        layout = {"dtype": dtype, "device": "meta", "memory_format": torch.channels_last_3d}
        tensors = (torch.empty(geometry[at], **layout) for at in operands)
        solver(geometry, *tensors, tf32=dtype == torch.float32, PIXELS=64, CHANNELS=32, TERMS=16, **config)

    launch(implicit_gemm.forward, (0, 1), 2, torch.float32)
    launch(implicit_gemm.backward_data, (1, 2), 4000, torch.float16)  # over 2**31 elements
    launch(implicit_gemm.backward_weight, (0, 2), 4000, torch.bfloat16, split_k=8)
    assert [bool(each.asm[binary]) and instruction in each.asm[text] for each in built] == [True] * 3
    assert ["xi64>" in each.asm["ttir"] for each in built] == [False, True, True]
    assert not any("atomic" in each.asm["ttir"] for each in built)


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_pytorch_s_routine_runs_in_its_op_s_precision(monkeypatch, direction, is_allowed):
    """It is the reference too, and `tunewell tune --misses` runs either Op under PyTorch's default."""
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.extend([allows_tf32()] if "conv" in str(function) else [])
            return function(*args, **kwargs or {})

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
    geometry, x = geometry_of((1, 1, 1, 1, 1), (1, 1, 1, 1, 1)), torch.ones(1, 1, 1, 1, 1)
    for suffix in "", "_tf32":
        op = getattr(rivals, direction + suffix)
        with Noting():
            op._declaration.callbacks.reference(x, x, *geometry)
            op.run({"solver": "pytorch"}, x, x, *geometry)
    assert seen == [False, False, True, True] and torch.backends.cudnn.allow_tf32 == is_allowed


def test_operands_that_do_not_go_together_are_refused(monkeypatch):
    geometry = geometry_of((1, 1, 1, 1, 1), (1, 1, 1, 1, 1))
    x = torch.ones(geometry.input_shape)
    with pytest.raises(tw.ArgumentError, match="x is on meta and w is on cpu"):
        conv_gpu.forward(geometry, x.to("meta"), x.numpy())
    monkeypatch.setattr(conv_gpu, "_is_on_a_gpu", torch.is_tensor)
    for w, grad in (x, x.half()), (x.double(), x.double()):
        with pytest.raises(tw.ArgumentError, match=f"grad is {grad.dtype}. Convert both"):
            conv_gpu.backward_data(geometry, w, grad)
