"""What only a real GPU shows of Triton. `make gpu-check` also runs the suite that the interpreter passes."""

import pytest
import torch

import tunewell as tw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_a_graph_captures_an_untuned_launch(spent):
    from triton_kernels import blocks, increment, over, zeros

    from tunewell.triton import autotune

    kernel, x, graph = autotune(blocks(), ["n"])(increment), zeros(1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[over(1000)](x, 1000)
    graph.replay()
    assert x.eq(1).all() and spent("trials") == 0
    kernel[over(1000)](x, 1000)
    assert x.eq(2).all() and spent("trials") == 3


def test_inductor_compiles_a_narrowed_kernel():
    import triton
    from triton_kernels import add, blocks, randn

    from tunewell.triton import autotune, narrow_configs

    kernel, x = autotune(blocks(), ["n"])(add), randn(1000)

    def doubled(x):
        kernel[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, x, out := torch.empty_like(x), 1000)
        return out

    doubled(x)
    narrow_configs(kernel)
    assert len(kernel.configs) == 1 and torch.equal(torch.compile(doubled, fullgraph=True)(x), 2 * x)


@pytest.mark.real_time
def test_pytorch_rivals_are_timed_on_the_device():
    def wasteful(a):
        torch.cuda._sleep(20_000_000)  # It returns to the host at once.
        return a @ a

    def chatty(a):
        return torch.cat([piece @ a for piece in a.split(64)])

    rivals = [
        tw.Kernel(each.__name__, tw.Python(each, outputs=[]), space=tw.Space({}))
        for each in (wasteful, chatty)
    ]
    decision = tw.Op("square", rivals).resolve(torch.randn(512, 512, device="cuda", dtype=torch.float64))
    assert decision.config == {"solver": "chatty"}
    assert [each.status for each in decision.measurements] == ["ok", "ok"]
