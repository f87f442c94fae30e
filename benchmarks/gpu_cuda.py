"""A warm CUDA launch, beside CuPy's RawKernel on the same arrays."""

import importlib.util
import sys
import timeit

import numpy as np
from gpu_harness import cold_home, keep
from harness import interleaved, report

import tunewell as tw

CALLS, ROUNDS, BLOCK = 500, 101, 256
SOURCE = """
extern "C" __global__ void saxpy(int n, float a, const float *x, float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void mix(int n, float a, float b, float c,
                               const float *u, const float *v, const float *x, float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * u[i] + b * v[i] + c * x[i];
}
"""


def compare(cupy, name, scalars, arrays, kind="CuPy", converted=lambda array: array):
    """RawKernel gets its grid and its NumPy scalars ready made. tunewell finds its own."""
    n = 1000
    source = tw.CUDA(SOURCE, grid=lambda p: -(-p["n"] // p["BLOCK"]), block=lambda p: p["BLOCK"])
    ours = tw.Kernel(name, source, space=tw.Space({"BLOCK": [BLOCK]}), key=["n"], mode="serve")
    theirs, given = (
        cupy.RawKernel(SOURCE, name),
        [cupy.asarray(np.ones(n, np.float32)) for _ in range(arrays)],
    )
    typed = (np.int32(n), *[np.float32(0.5)] * scalars, *given)
    calls = {
        "ours": (ours, (n, *[0.5] * scalars, *map(converted, given))),
        "theirs": (theirs, ((-(-n // BLOCK),), (BLOCK,), typed)),
    }

    def batch(function, arguments):
        timer = timeit.Timer("function(*arguments)", globals=locals())
        timer.timeit(5)
        return lambda: (timer.timeit(CALLS), cupy.cuda.get_current_stream().synchronize())

    seconds = interleaved(ROUNDS, **{who: batch(*call) for who, call in calls.items()})
    timings = [({"by": who}, each / CALLS * 1e3) for who, each in seconds.items()]
    keep("warm_launch", source._driver().device.key, {"kernel": name, "arrays": kind}, timings)
    report(
        f"warm CUDA launch, {len(typed)} arguments, {kind} arrays / RawKernel",
        seconds["ours"] / seconds["theirs"],
        at_most=1,
        detail=", ".join(f"{each / CALLS * 1e6:.2f} us" for each in seconds.values()),
    )


def main():
    if not importlib.util.find_spec("cupy") or not (cupy := importlib.import_module("cupy")).is_available():
        sys.exit("The CUDA benchmark needs CuPy and an NVIDIA GPU.")
    with cold_home():
        compare(cupy, "saxpy", 1, 2)
        compare(cupy, "mix", 3, 4)
        if importlib.util.find_spec("torch"):
            compare(cupy, "saxpy", 1, 2, "PyTorch", importlib.import_module("torch").from_dlpack)


if __name__ == "__main__":
    main()
