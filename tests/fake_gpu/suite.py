"""What tw.CUDA and tw.HIP must do, on a fake driver and on a real GPU alike. A subclass supplies `gpu`."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest
from projects import ones, statuses

import tunewell as tw
from tunewell.backends.protocol import Reading
from tunewell.catalog.home import Home
from tunewell.core.options import current_options
from tunewell.toolchain.binaries import Shelf

EXAMPLES = Path(__file__).parents[2] / "examples"
SAXPY = """
extern "C" __global__ void saxpy(int n, float a, const float *x, float *y) {
    int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
FAULTY = """
__global__ void faulty(int n, float *y) {
    int i = threadIdx.x;
    if (FAULT == 1) y[i + (1LL << 36)] = 1;
    while (FAULT == 2 && ((volatile float *)y)[i] > 0) {}
    if (FAULT == 3 && i == 0) y[n] = 5;
    if (FAULT != 4 || i < n - 1) y[i] += 1;
}
"""
TYPED = """
#include <HALF_HEADER>
namespace maths {
template <class T, int STEP> __global__ void scale(int n, float a, T *y) {
    for (int i = threadIdx.x * STEP; i < (threadIdx.x + 1) * STEP && i < n; i++) y[i] = T(a * float(y[i]));
}
}
"""
NUMBERS = """
__global__ void numbers(signed char a, double b, unsigned short c, float d,
                        long long e, bool f, unsigned g, double *out) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = f, out[6] = g;
}
"""
WEIGHED = """
__constant__ float d_weights[4];
__global__ void weighed(int n, float *y) {
    if (threadIdx.x < n) y[threadIdx.x] *= d_weights[threadIdx.x % 4];
}
"""
REVERSE = """
__global__ void __launch_bounds__(256) reverse(int n, float *y) {
    extern __shared__ float tile[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) tile[FLOATS - 1 - i] = y[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = tile[FLOATS - n + i];
}
"""


class Gpu(NamedTuple):
    declare: type
    cupy: ModuleType
    prepared: Callable[[str], str] = str

    def source(self, text, **keywords):
        header = "cuda_fp16.h" if self.declare is tw.CUDA else "hip/hip_fp16.h"
        return self.declare(self.prepared(text.replace("HALF_HEADER", header)), **keywords)

    def kernel(self, name, text, space, options=None, **keywords):
        return tw.Kernel(name, self.source(text, **keywords), space=tw.Space(space), **options or {})

    def saxpy(self, blocks=(64,), options=None, **keywords):
        geometry = {"grid": lambda p: -(-p["n"] // p["BLOCK"]), "block": lambda p: p["BLOCK"]}
        return self.kernel("saxpy", SAXPY, {"BLOCK": blocks}, options, **geometry | keywords)

    def peaks(self):
        program = self.source(SAXPY)._read(Reading("saxpy", {}, (), None))
        return program._source._probes().run(Shelf(Home(current_options().home).binaries))

    def ones(self, n=100, dtype=np.float32):
        return self.cupy.asarray(ones(n, dtype))


SERVED = {"mode": "serve"}


class Suite:
    hang_seconds = 5  # None leaves the hang out.

    def test_host_arrays_are_tuned_on_and_updated_once(self, gpu, spent):
        checked = {"key": ["n"], "reference": lambda n, a, x, y: {"y": a * x + y}}
        kernel, x, y = gpu.saxpy((32, 64), checked), np.arange(100, dtype=np.float32), ones(100)
        kernel(100, 2.0, x, y)
        np.testing.assert_array_equal(y, 2 * x + 1)
        assert (spent("compiles"), spent("trials")) == (2, 2)
        assert kernel.resolve(100, 2.0, x, y).time_ms > 0

        gpu.saxpy((32, 64), checked)(100, 2.0, x, y)
        np.testing.assert_array_equal(y, 4 * x + 1)
        assert (spent("compiles"), spent("trials")) == (0, 0)

    def test_device_arrays_are_tuned_on_and_updated_once(self, gpu):
        def reference(n, a, x, y):
            assert isinstance(x, gpu.cupy.ndarray)
            return {"y": gpu.cupy.asarray(a * x.get() + y.get())}

        kernel, x, y = gpu.saxpy((32, 64), {"reference": reference}), gpu.ones(), gpu.ones()
        for calls in range(1, 5):
            kernel(100, 2.0, x, y)
            np.testing.assert_array_equal(y.get(), 1 + 2 * calls)
        np.testing.assert_array_equal(x.get(), 1)

    def test_the_grid_follows_the_arguments_of_warm_calls(self, gpu):
        kernel, x, y, expected = gpu.saxpy(options=SERVED), gpu.ones(300), gpu.ones(300), ones(300)
        for n, start, a in [(10, 0, 1.0), (200, 0, 2), (10, 3, np.float32(3)), (np.int64(290), 1, 4.0)] * 3:
            kernel(n, a, x, y[start:])
            kernel(n, y=y[start:], x=x, a=a)
            expected[start : start + n] += 2 * a
        np.testing.assert_array_equal(y.get(), expected)

    def test_warm_calls_still_check_their_arguments(self, gpu):
        kernel, x, y = gpu.saxpy(options=SERVED, sizes={"y": "n"}), gpu.ones(), gpu.ones()
        for _ in range(3):
            kernel(100, 1.0, x, y)
        for arguments, cause in [
            ((100, 1e39, x, y), "argument a "),
            ((2**31, 1.0, x, y), "argument n "),
            ((100.5, 1.0, x, y), "argument n "),
            ((100, "1", x, y), "argument a "),
            ((100, 1.0, gpu.ones(dtype=np.float64), y), "must be float32"),
            ((100, 1.0, gpu.ones(200)[::2], y), "not contiguous"),
            ((100, 1.0, x, y[1:]), "needs at least"),
            ((100, 1.0, y, 0), "argument y "),
            ((100, 1.0, x), "takes 4 arguments"),
        ]:
            with pytest.raises(tw.ArgumentError, match=cause):
                kernel(*arguments)
        for keywords in {"z": y}, {"n": 100}:
            with pytest.raises(tw.ArgumentError, match="Call it as"):
                kernel(100, 1.0, x, **keywords)
        np.testing.assert_array_equal(y.get(), 4)

    def test_numbers_of_every_width_arrive(self, gpu):
        kernel = gpu.kernel("numbers", NUMBERS, {"UNUSED": [0]}, SERVED, grid=1, block=1)
        out = gpu.ones(7, np.float64)
        for numbers in [
            (-128, 1e300, 65535, 0.5, -(2**52), True, 2**32 - 1),
            (7, -0.1, 1, 3.0, 9, False, 0),
        ] * 3:
            kernel(*numbers, out)
            assert out.get().tolist() == list(numbers)

    def test_a_template_takes_its_type_from_the_arrays(self, gpu):
        kernel = gpu.kernel(
            "scale", TYPED, {"STEP": [4]}, SERVED, entry="maths::scale<T, STEP>", grid=1, block=8
        )
        for dtype in np.float16, np.float64:
            y = gpu.cupy.asarray(np.arange(32, dtype=dtype))
            kernel(30, 0.5, y)
            np.testing.assert_array_equal(y.get(), [*np.arange(30) / 2, 30, 31])

    def test_constant_memory_is_filled_on_every_call(self, gpu):
        options = {"reference": lambda n, y, weights: {"y": y * np.tile(weights, 2)}}
        kernel = gpu.kernel(
            "weighed", WEIGHED, {"UNUSED": [0]}, options, grid=1, block=8, symbols={"d_weights": "weights"}
        )
        y, weights = ones(8), np.float32([1, 2, 3, 4])
        kernel(8, y, weights=weights)
        weights[0] = 5
        kernel(8, y, weights=weights)
        kernel(8, y, weights=gpu.cupy.asarray(weights))
        np.testing.assert_array_equal(y, [25, 8, 27, 64] * 2)
        with pytest.raises(tw.Error, match="holds 16 bytes"):
            kernel(8, y, weights=ones(5))

    def test_warm_calls_fill_constant_memory_and_each_stream_has_its_own(self, gpu):
        symbols = {"d_weights": "weights"}
        kernel = gpu.kernel("weighed", WEIGHED, {"UNUSED": [0]}, SERVED, grid=1, block=8, symbols=symbols)
        streams = [gpu.cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        outputs, weights = [], ones(4)
        for turn in range(24):
            with streams[turn // 3 % 2]:
                weights[:] = turn
                outputs.append(gpu.ones(8))
                kernel(8, outputs[-1], weights=weights if turn % 2 else gpu.cupy.asarray(weights))
        weights[:] = -1
        for stream in streams:
            stream.synchronize()
        assert [set(each.get()) for each in outputs] == [{turn} for turn in range(24)]
        with streams[0]:
            for n, given in (2**31, weights), (8, ones(5)), (8, ones(4, np.float64)), (8, ones(8)[::2]):
                with pytest.raises(tw.Error, match="argument"):
                    kernel(n, outputs[0], weights=given)

    def test_shared_memory_goes_past_48_kib_and_stops_at_the_limits(self, gpu):
        space = {"FLOATS": [15 << 10, 1 << 18], "THREADS": [64, 512, 2048]}
        options = {"reference": lambda n, y: {"y": y.get()[::-1]}}
        geometry = {"grid": 1, "block": lambda p: p["THREADS"], "shared": lambda p: 4 * p["FLOATS"]}
        kernel = gpu.kernel("reverse", REVERSE, space, options, **geometry)
        y = gpu.cupy.asarray(np.arange(500, dtype=np.float32))
        for _ in range(3):
            kernel(500, y)
        np.testing.assert_array_equal(y.get(), np.arange(500)[::-1])
        # Only the compiled kernel tells that 512 threads are too many. The others are never built.
        measured = kernel.resolve(500, y).measurements
        assert {(*each.config.values(), each.status) for each in measured} == {
            (15 << 10, 64, "ok"),
            (15 << 10, 512, "launch_error"),
        }

    def test_a_fault_or_a_hang_ends_only_the_worker(self, gpu):
        options = {"reference": lambda n, y: {"y": y.get() + 1}, "timeout": self.hang_seconds or 60}
        expected = {1: "crash", **({2: "timeout"} if self.hang_seconds else {}), 4: "wrong_result", 0: "ok"}
        kernel = gpu.kernel("faulty", FAULTY, {"FAULT": [3, *expected]}, options, grid=1, block=32)
        kernel(32, y := gpu.ones(32))
        np.testing.assert_array_equal(y.get(), 2)
        found = statuses(kernel.resolve(32, y), "FAULT")
        assert found.pop(3) in ("crash", "wrong_result")
        assert found == expected

    def test_a_kernel_runs_on_the_current_stream(self, gpu):
        kernel = gpu.saxpy()
        for _ in range(3):
            with gpu.cupy.cuda.Stream(non_blocking=True):
                x, y = gpu.ones(), gpu.ones()
                kernel(100, 2.0, x, y)
                np.testing.assert_array_equal(y.get(), 3)

    def test_a_call_during_capture_is_served_and_can_be_tuned_later(self, gpu, spent):
        kernel, stream = gpu.saxpy((32, 64)), gpu.cupy.cuda.Stream(non_blocking=True)

        def captured():
            stream.begin_capture()
            kernel(100, 2.0, x, y)
            with pytest.raises(tw.ArgumentError, match="graph is being captured"):
                kernel(100, 2.0, ones(100), y)
            return stream.end_capture()

        with stream:
            x, y = gpu.ones(), gpu.ones()
            graph = captured()
            np.testing.assert_array_equal(y.get(), 1)
            assert spent("trials") == 0
            kernel(100, 2.0, x, y)
            assert spent("trials") == 2
            for each in graph, graph, captured():
                each.launch(stream)
            np.testing.assert_array_equal(y.get(), 9)

    def test_binaries_that_are_first_needed_during_a_capture_do_not_spoil_it(self, gpu):
        shared = {"grid": 1, "block": 8, "shared": 60 << 10}
        reverse = gpu.kernel("reverse", REVERSE, {"FLOATS": [15 << 10]}, **shared)
        weighed = gpu.kernel("weighed", WEIGHED, {"UNUSED": [0]}, grid=1, block=8, symbols={"d_weights": "w"})
        with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
            y, weights = gpu.ones(8), gpu.cupy.asarray(np.float32([1, 2, 3, 4]))
            stream.begin_capture()
            weighed(8, y, w=weights)
            reverse(8, y)
            stream.end_capture().launch(stream)
            np.testing.assert_array_equal(y.get(), [4, 3, 2, 1] * 2)

    def test_threads_that_have_never_used_the_gpu_can_call(self, gpu):
        kernel, x = gpu.saxpy(options=SERVED), gpu.ones()
        outputs = [gpu.ones() for _ in range(4)]
        kernel(100, 0.0, x, outputs[0])

        def work(at):
            for _ in range(50):
                kernel(100, float(at), x, outputs[at]) if at % 2 else kernel(100, float(at), x, y=outputs[at])

        threads = [threading.Thread(target=functools.partial(work, at)) for at in range(4)]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        assert [set(each.get()) for each in outputs] == [{1}, {51}, {101}, {151}]

    def test_a_grid_of_zero_is_refused(self, gpu):
        kernel, x, y = gpu.saxpy(options=SERVED), gpu.ones(), gpu.ones()
        for _ in range(2):
            with pytest.raises(tw.Error, match="launches nothing"):
                kernel(0, 1.0, x, y)
            kernel(100, 1.0, x, y)
        np.testing.assert_array_equal(y.get(), 3)

    def test_an_unknown_arch_is_refused(self, gpu):
        with pytest.raises(tw.Error, match="sm_999") as caught:
            gpu.saxpy(arch="sm_999")(100, 1.0, ones(100), ones(100))
        assert not isinstance(caught.value, tw.TuningError)

    @pytest.mark.parametrize(("name", "size"), [("matmul", 50), ("convolution", 45), ("reduction", 20000)])
    def test_the_examples_run(self, gpu, project, name, size):
        for path in (EXAMPLES / gpu.declare.__name__.lower()).glob(f"{name}.*"):
            project.write(path.name, (str if path.suffix == ".py" else gpu.prepared)(path.read_text()))
        code = f"import runpy; example = runpy.run_path('{name}.py', run_name='__main__')"
        ran = project.python(
            f"{code}; say([each.status for each in example['best'].measurements])", size, TUNEWELL_BUDGET=2
        )
        assert ran["value"] == ["ok", "ok"] and not ran.warnings
