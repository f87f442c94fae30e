"""Measures a GPU's peaks, with one text for OpenCL, CUDA and HIP."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tunewell.backends.gpu.protocol import Code, Driver, Geometry, Memory
from tunewell.core.device_lock import timing
from tunewell.core.errors import BuildError
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.gpu.protocol import GpuCompiler, Unit

PROBE_VERSION = 1

_CHAINS = 12  # Enough independent sums to hide the latency of a multiply-add.
_RUN_NANOSECONDS = 5e6
_REPEATS = 12
_MOST_ROUNDS = 1 << 24
_LEAST_SWEPT, _THREADS, _BLOCKS_FOR_A_UNIT = 256 << 20, 256, 32

_OPENCL = """
#define KERNEL __kernel
#define GLOBAL __global
#define INDEX get_global_id(0)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""
_CUDA = """
#define KERNEL extern "C" __global__
#define GLOBAL
#define INDEX ((unsigned long)blockIdx.x * blockDim.x + threadIdx.x)
"""
_ARITHMETIC = """
KERNEL void probe(GLOBAL {real} *out, {scalar} a, int rounds) {{
    {real} b = out[0], {starts};
    for (int round = 0; round < rounds; round++) {{ {steps} }}
    out[1 + INDEX] = {total};
}}
"""
_COPY = """
KERNEL void probe(GLOBAL const {word} *from, GLOBAL {word} *to) {{ to[INDEX] = from[INDEX]; }}
"""


def run_probes(driver: Driver, compiler: GpuCompiler, shelf: Shelf) -> dict[str, Any]:
    with _Prober(driver, compiler, shelf) as prober:
        gflops = {"float32": prober.gflops("float", "f")}
        with contextlib.suppress(BuildError):  # Some OpenCL devices have no doubles.
            gflops["float64"] = prober.gflops("double", "d")
        memory = {"level": "memory", "bytes": None, "gb_per_s": prober.bandwidth()}
    return {"gflops": gflops, "bandwidth": [memory]}


class _Prober(contextlib.ExitStack):
    def __init__(self, driver: Driver, compiler: GpuCompiler, shelf: Shelf) -> None:
        super().__init__()
        self._driver, self._queue, self._compiler, self._shelf = driver, driver.queue([]), compiler, shelf
        is_opencl = driver.device.runtime == "opencl"
        self._prelude = _OPENCL if is_opencl else _CUDA
        self._threads = min(_THREADS, self._driver.limits.threads)
        # A CPU reaches its peak only through vector types.
        self._is_cpu = is_opencl and not self._driver.cache_bytes

    def gflops(self, scalar: str, code: str) -> float:
        itemsize = 4 if code == "f" else 8
        best = 0.0
        for lanes in (32 // itemsize, 64 // itemsize) if self._is_cpu else (1,):
            chains = [f"x{each}" for each in range(_CHAINS)]
            text = _ARITHMETIC.format(
                real=f"{scalar}{lanes}" if lanes > 1 else scalar,
                scalar=scalar,
                starts=", ".join(f"{x} = b + ({scalar})(INDEX + {at})" for at, x in enumerate(chains)),
                steps=" ".join(f"{x} = {x} * a + b;" for x in chains * 8),
                total=" + ".join(chains),
            )
            threads = 1 if self._is_cpu else self._threads
            blocks = self._driver.device.units * _BLOCKS_FOR_A_UNIT
            run = self._kernel(text, f"P{code}i", Geometry((blocks, 1, 1), (threads, 1, 1), 0))
            out = self._zeros((1 + blocks * threads) * lanes * itemsize)
            with timing(self._driver.gpu):
                rounds = 4
                run([out, 1.0, rounds])
                while rounds < _MOST_ROUNDS and run([out, 1.0, rounds]) < _RUN_NANOSECONDS:
                    rounds *= 4
                least = min(run([out, 1.0, rounds]) for _ in range(_REPEATS))
            best = max(best, 2 * 8 * _CHAINS * lanes * rounds * blocks * threads / least)
        return best

    def bandwidth(self) -> float:
        """Bytes read plus bytes written, over far more memory than any cache holds."""
        word, step = ("float16", 64) if self._is_cpu else ("float4", 16)
        size = min(max(_LEAST_SWEPT, 8 * self._driver.cache_bytes), self._driver.device.memory // 8)
        blocks = size // step // self._threads
        size = blocks * self._threads * step
        run = self._kernel(_COPY.format(word=word), "PP", Geometry((blocks, 1, 1), (self._threads, 1, 1), 0))
        buffers = [self._zeros(size), self._zeros(size)]
        with timing(self._driver.gpu):
            return 2 * size / min(run(buffers) for _ in range(_REPEATS))

    def _kernel(self, text: str, slots: str, geometry: Geometry) -> Callable[[Sequence[Any]], float]:
        unit = Unit(self._prelude + text, "probe", self._driver.device.arch)
        code = self._compiler.build(unit, self._shelf.seconds)
        function = self._queue.load(Code(code.image, code.entry, {}), slots)

        def run(values: Sequence[Any]) -> float:
            elapsed = self._queue.timed(function, geometry, values)
            self._queue.finish()
            return max(elapsed(), 1.0)

        return run

    def _zeros(self, size: int) -> Memory:
        self.callback(self._queue.free, memory := self._queue.allocate(size))
        self.callback(self._queue.finish)
        self._queue.clear(memory, size)
        return self._queue.pointer(memory, 0, size)
