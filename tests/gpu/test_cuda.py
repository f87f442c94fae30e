"""tw.CUDA on a real GPU: the suite that CI runs on a fake driver, and what only hardware can show."""

import numpy as np
import pytest
from fake_gpu.suite import SERVED, TYPED, Gpu, Suite

import tunewell as tw

cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
if not cupy.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

SPIN = """
__global__ void spin(float *y) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < MICROSECONDS * 1000);
    y[0] += 1;
}
"""
SUMMED = """
#include <cuda.h>
#include <mma.h>
#include <cooperative_groups.h>
__global__ void summed(const __half *x, float *y) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, __half, row_major> left;
    fragment<matrix_b, 16, 16, 16, __half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> sums;
    fill_fragment(sums, 0.0f), load_matrix_sync(left, x, 16), load_matrix_sync(right, x, 16);
    mma_sync(sums, left, right, sums);
    store_matrix_sync(y, sums, 16, mem_row_major);
    auto warp = cooperative_groups::tiled_partition<32>(cooperative_groups::this_thread_block());
    warp.sync();
    float own = y[threadIdx.x];
    for (int step = 16; step; step /= 2) own += warp.shfl_xor(own, step);
    y[threadIdx.x] = own;
}
"""


@pytest.fixture
def gpu():
    return Gpu(tw.CUDA, cupy)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class TestCuda(Suite):
    hang_seconds = 20  # A worker may take some seconds to open the GPU.


def test_the_device_is_the_one_that_pytorch_sees(gpu, torch):
    seen, driver = torch.cuda.get_device_properties(0), gpu.source("\n")._driver()
    device = driver.device
    assert (device.name, device.arch) == (seen.name, f"sm_{seen.major}{seen.minor}")
    assert (device.memory, device.units) == (seen.total_memory, seen.multi_processor_count)
    assert (driver.gpu, driver.cache_bytes) == (str(seen.uuid), seen.L2_cache_size)
    assert device.key in tw.CUDA("")._describe()


@pytest.mark.real_time
def test_times_are_the_kernel_s_own(gpu):
    kernel = gpu.kernel("spin", SPIN, {"MICROSECONDS": [900, 300]}, grid=1, block=1)
    decision = kernel.resolve(gpu.ones(1))
    assert decision.config == {"MICROSECONDS": 300}
    assert 0.29 < decision.time_ms < 0.35


def test_tensors_are_tuned_on_and_follow_the_current_stream(gpu, torch):
    kernel = gpu.saxpy((64, 256), {"key": ["n"], "reference": lambda n, a, x, y: {"y": a * x + y}})
    n = 1 << 20
    with torch.cuda.stream(torch.cuda.Stream()):
        y = torch.zeros(n, device="cuda")
        for _ in range(4):
            x = torch.zeros(n, device="cuda")
            torch.cuda._sleep(10**8)  # A launch on any other stream would overtake what follows.
            x += 1
            kernel(n, 2.0, x, y)
        assert y.unique().tolist() == [8]


@pytest.mark.parametrize("is_warm", [False, True])
def test_pytorch_captures_a_call(gpu, torch, spent, is_warm):
    kernel, graph = gpu.saxpy((64, 256)), torch.cuda.CUDAGraph()
    x, y = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
    for _ in range(3 * is_warm):
        kernel(100, 0.0, x, y)
    spent("trials")
    with torch.cuda.graph(graph):
        kernel(100, 2.0, x, y)
    graph.replay()
    graph.replay()
    assert y.unique().tolist() == [4] and spent("trials") == 0


def test_bfloat16_tensors_are_checked(gpu, torch):
    options = {"reference": lambda n, a, y: {"y": a * y}}
    text = TYPED.replace("HALF_HEADER", "cuda_bf16.h")
    kernel = gpu.kernel(
        "scale", text, {"STEP": [1, 4]}, options, entry="maths::scale<T, STEP>", grid=1, block=8
    )
    y = torch.arange(32, dtype=torch.bfloat16, device="cuda")
    kernel(32, 0.5, y)
    assert y.tolist() == [each / 2 for each in range(32)]
    assert kernel.resolve(32, 0.5, y).config == {"STEP": 4}


def test_two_libraries_can_share_a_call_but_not_on_two_streams(gpu, torch):
    kernel, x, y = gpu.saxpy(options=SERVED), gpu.ones(), torch.zeros(100, device="cuda")
    for _ in range(3):
        kernel(100, 1.0, x, y)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(tw.ArgumentError, match="different streams"):
        kernel(100, 1.0, x, y)
    assert y.unique().tolist() == [3]


@pytest.mark.needs("nvcc")
def test_nvcc_s_cubins_run(gpu):
    gpu.saxpy((64, 256), compiler="nvcc")(100, 2.0, gpu.ones(), y := gpu.ones())
    np.testing.assert_array_equal(y.get(), 3)


@pytest.mark.real_time
def test_the_peaks_are_near_the_card_s_ratings(gpu):
    peaks, rated = gpu.peaks(), cupy.cuda.Device().attributes
    gflops = rated["MultiProcessorCount"] * 128 * 2 * rated["ClockRate"] / 1e6  # Some cards have 64 lanes.
    gb_per_s = 2 * rated["MemoryClockRate"] * rated["GlobalMemoryBusWidth"] / 8 / 1e6
    assert 0.35 < peaks["gflops"]["float32"] / gflops < 1.2
    assert 0.6 < peaks["bandwidth"][-1]["gb_per_s"] / gb_per_s < 1.05


def test_tensor_cores_and_cooperative_groups_run(gpu):
    kernel = gpu.kernel("summed", SUMMED, {"UNUSED": [0]}, grid=1, block=32)
    kernel(gpu.ones(256, np.float16), y := gpu.ones(256))
    assert y.get().tolist() == [32 * 16] * 32 + [16] * 224


def test_an_array_that_names_no_device_is_looked_up(gpu):
    class Foreign:
        y = gpu.ones()
        __cuda_array_interface__ = y.__cuda_array_interface__

    gpu.saxpy()(100, 2.0, Foreign(), Foreign())
    np.testing.assert_array_equal(Foreign.y.get(), 3)


def test_the_worker_opens_the_card_after_the_mask_has_hidden_it(gpu, monkeypatch):
    kernel, x, y = gpu.saxpy((64, 256)), gpu.ones(), gpu.ones()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [each.status for each in kernel.tune(100, 2.0, x, y).measurements] == ["ok", "ok"]
