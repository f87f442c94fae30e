"""Every value of a hint gives the same result on a real NVIDIA GPU, from both compilers."""

import numpy as np
import pytest
from tools import need

import tunewell as tw

SQUARES = """
static __constant__ float offset[1];
static __device__ HELPER float square(float x) { return x * x + offset[0]; }
template <int BLOCK> __global__ void squares(int n, float *x) {
    LOOP
    for (int i = threadIdx.x; i < n; i += BLOCK) x[i] = square(x[i]);
}
"""


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_every_value_takes_effect_and_gives_the_same_result(compiler):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no NVIDIA GPU")
    if compiler == "nvcc":
        need("nvcc")
    launch = {"grid": 1, "block": 64, "symbols": {"offset": "offset"}}
    source = tw.CUDA(SQUARES, entry="squares<64>", compiler=compiler, **launch)
    kernel = tw.Kernel(
        "squares", source, space=tw.Space({"HELPER": tw.Inline(), "LOOP": tw.Unroll([None, 1, 4])})
    )
    for helper, loop in (None, None), (True, 4), (False, 1):
        config, x = {"HELPER": helper, "LOOP": loop}, np.arange(1000, dtype=np.float32)
        kernel.run(config, x.size, x, offset=np.full(1, 3, np.float32))
        assert x.tolist() == [n * n + 3 for n in range(1000)]
        assert kernel.inspect(config).hints == {"HELPER": True, "LOOP": True}
