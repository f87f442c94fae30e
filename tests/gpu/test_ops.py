"""The GPU convolutions on real hardware."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

import tunewell as tw  # noqa: E402
from tunewell import ops  # noqa: E402
from tunewell.ops.conv.geometry import geometry_of  # noqa: E402

GEOMETRIES = {
    "grouped": geometry_of((2, 64, 5, 13, 14), (96, 32, 3, 3, 3), (1, 2, 1), (1, 1, 0), (1, 1, 2), 2),
    "depthwise": geometry_of((3, 5, 4, 17, 19), (15, 1, 1, 2, 3), (1, 3, 1), 1, 1, 5),
}
TILE = {"solver": "implicit_gemm", "PIXELS": 64, "CHANNELS": 16, "TERMS": 16, "num_warps": 4, "num_stages": 3}
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of the largest value


@pytest.fixture
def rivals():
    from tunewell.ops.conv_gpu import rivals

    return rivals


def operands(geometry, dtype=torch.float32, layout=torch.contiguous_format):
    torch.manual_seed(0)
    return [torch.randn(shape).to("cuda", dtype, memory_format=layout) for shape in geometry[:3]]


def exact(geometry, x, w, grad):
    x, w = (each.detach().cpu().double().requires_grad_() for each in (x, w))
    y = torch.conv3d(x, w, None, *geometry[3:])
    return y.detach(), *torch.autograd.grad(y, (x, w), grad.cpu().double())


def error(got, want):
    assert got.shape == want.shape
    return (got.cpu() - want.cpu()).abs().max() / want.abs().max().cpu()


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize(
    ("name", "layout"), [("grouped", torch.channels_last_3d), ("depthwise", torch.contiguous_format)]
)
def test_the_triton_solvers_are_right(name, layout, dtype, rivals):
    geometry = GEOMETRIES[name]
    x, w, grad = operands(geometry, dtype, layout)
    results = (
        rivals.forward.run(TILE, x, w, *geometry),
        rivals.backward_data.run(TILE, w, grad, *geometry),
        rivals.backward_weight.run(TILE | {"split_k": 4}, x, grad, *geometry),
    )
    for got, want in zip(results, exact(geometry, x, w, grad), strict=True):
        assert got.dtype == dtype and error(got, want) < LIMITS[dtype]


@pytest.mark.parametrize("split_k", [1, 128])
def test_split_k_repeats_bit_for_bit(split_k, rivals):
    geometry = geometry_of((2, 8, 8, 24, 24), (8, 4, 3, 3, 3), padding=1, groups=2)
    x, w, grad = operands(geometry)
    first, *others = (
        rivals.backward_weight.run(TILE | {"split_k": split_k}, x, grad, *geometry) for _ in range(5)
    )
    assert all(torch.equal(first, each) for each in others)
    assert error(first, exact(geometry, x, w, grad)[2]) < 1e-4


def test_offsets_past_32_bits(rivals):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    geometry = geometry_of((130, 16, 64, 128, 128), (16, 16, 1, 1, 1), stride=4)
    x = torch.randn(geometry.input_shape, dtype=torch.float16, device="cuda")
    w = torch.randn(geometry.weight_shape, dtype=torch.float16, device="cuda")
    y = rivals.forward.run(TILE, x, w, *geometry)
    assert error(y[-1:].float(), torch.conv3d(x[-1:], w, stride=4).float()) < 4e-3


@pytest.mark.parametrize("tf32", [False, True])
def test_both_rivals_pass_the_check_and_the_winner_is_stored(tf32, rivals, monkeypatch, spent):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    geometry = GEOMETRIES["grouped"]
    x, w, grad = operands(geometry)
    tf32 = tf32 and not torch.version.hip
    with tw.options(budget=3):
        y = ops.conv3d(x, w, **dict(zip(geometry._fields[3:], geometry[3:], strict=True)))
        assert spent("trials") >= 2
        decision = (rivals.forward_tf32 if tf32 else rivals.forward).resolve(x, w, *geometry)
    assert y.is_cuda and error(y, exact(geometry, x, w, grad)[0]) < (1e-2 if tf32 else 1e-4)
    assert decision.origin == "stored" and spent("trials") == 0
    tried = {(each.config["solver"], each.status) for each in decision.measurements}
    assert tried == {("pytorch", "ok"), ("implicit_gemm", "ok")}


def test_the_module_trains_and_is_captured_in_a_graph():
    from tunewell.ops.torch import Conv3d

    torch.manual_seed(0)
    ours = Conv3d(16, 32, 3, padding=1, groups=4, device="cuda", dtype=torch.float16)
    stock = torch.nn.Conv3d(16, 32, 3, padding=1, groups=4, device="cuda", dtype=torch.float16)
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(2, 16, 4, 8, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    with tw.options(budget=2):
        got, want = (
            torch.autograd.grad(each(x).square().sum(), (x, *each.parameters())) for each in (ours, stock)
        )
        assert all(error(one.float(), other.float()) < 1e-2 for one, other in zip(got, want, strict=True))
        with torch.no_grad():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = ours(x)
            x.mul_(2)
            graph.replay()
            assert error(y.float(), stock(x).float()) < 1e-2


def test_the_exact_op_is_tuned_exactly_while_pytorch_allows_tf32(rivals, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    geometry = GEOMETRIES["grouped"]
    x, w, grad = operands(geometry)
    with tw.options(budget=3):
        assert {each.status for each in rivals.forward.resolve(x, w, *geometry).measurements} == {"ok"}
    theirs = rivals.forward.run({"solver": "pytorch"}, x, w, *geometry)
    assert error(theirs, exact(geometry, x, w, grad)[0]) < 1e-5


def test_options_reach_the_backward_pass_in_autograd_s_thread(spent):
    from torch.utils.checkpoint import checkpoint

    from tunewell.ops.torch import Conv3d

    ours, x = Conv3d(4, 4, 3, device="cuda"), torch.randn(1, 4, 5, 5, 5, device="cuda", requires_grad=True)
    with tw.options(mode="serve"):
        checkpoint(ours, x, use_reentrant=False).square().sum().backward()
    assert x.grad.any() and spent("searches") == 0


def test_a_solver_that_is_first_needed_during_a_capture_does_not_spoil_it(rivals):
    geometry = geometry_of((1, 16, 3, 7, 9), (16, 16, 1, 1, 1))
    x, w, grad = operands(geometry)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = rivals.forward.run(TILE, x, w, *geometry)
    graph.replay()
    assert error(y, exact(geometry, x, w, grad)[0]) < 1e-5
