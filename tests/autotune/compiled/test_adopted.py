"""Adoption over Triton's real compiler and launch path."""

import pytest
import torch
import triton
from triton_kernels import blocks, increment, over

pytestmark = pytest.mark.usefixtures("adopted")


def test_an_adopted_launch_is_timed_on_the_device_and_returns_its_binary(driver, spent):
    driver()
    kernel, x = triton.autotune(blocks(16, 64), ["n"])(triton.jit(increment.fn)), torch.zeros(100)
    binaries = [kernel[over(100)](x, 100) for _ in range(3)]
    assert x.eq(3).all() and kernel.best_config.kwargs == {"BLOCK": 64} and spent("trials") == 2
    assert binaries[0] is binaries[2] and binaries[0].asm["cubin"]


def test_a_warm_up_under_heuristics_compiles_and_picks_nothing(driver, spent):
    stub, tuner = driver(), triton.autotune(blocks(16, 64), ["n"])(triton.jit(increment.fn))
    kernel, x = triton.heuristics({})(tuner), torch.zeros(100)
    assert kernel.run(x, 100, grid=over(100), warmup=True).asm["cubin"]
    assert tuner.best_config is tuner.configs[0] and not tuner.cache and not stub.launches
    kernel[over(100)](x, 100)
    assert tuner.best_config is tuner.configs[1] and spent("trials") == 2


@pytest.mark.parametrize(("target", "stages"), [("sm_90", 3), ("gfx942", 2)])
def test_a_plain_kernel_starts_from_its_backends_own_defaults(driver, rules, spent, target, stages):
    driver(target)
    rules(f'[kernels."*.increment"]\nspace = {{ num_warps = [2, 4], num_stages = [{stages}] }}')
    binary = triton.jit(increment.fn)[(2,)](x := torch.zeros(100), 100, BLOCK=64)
    assert x.eq(1).all() and spent("trials") == 2
    assert (binary.metadata.num_warps, binary.metadata.num_stages) == (4, stages)


@pytest.mark.parametrize(
    "wrap", [lambda kernel: kernel, triton.heuristics({}), triton.autotune([triton.Config({})], [])]
)
def test_dynamo_keeps_its_whole_graph(driver, rules, monkeypatch, wrap):
    driver()
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # It looks for a GPU.
    rules('[kernels."*.increment"]\nspace = { num_warps = [2, 4] }')
    kernel, graphs = wrap(triton.jit(increment.fn)), []

    def bumped(x):
        kernel[(2,)](x, 100, BLOCK=64)
        return x * 2

    torch._dynamo.reset()
    traced = torch.compile(
        bumped, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda x: [x])
    )
    traced(torch.zeros(100))
    assert len(graphs) == 1 and "triton_kernel_wrapper" in graphs[0].code
