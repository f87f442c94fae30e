import subprocess

import fake_gpu
import pytest
from tools import has

import tunewell as tw
from tunewell.store.folder import FolderStore

KERNELS = '''
import tunewell as tw
TEXT = """
__device__ HELPER float square(float x) { return x * x; }
__global__ void squares(int n, float *x) {
    int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < n) x[i] = square(x[i]);
}"""
source = tw.CUDA(TEXT, arch="sm_90", grid=lambda p: -(-p["n"] // p["BLOCK"]), block=lambda p: p["BLOCK"])
space = tw.Space({"BLOCK": [64], "HELPER": tw.Inline(), "LOOP": tw.Unroll([None, 2])})
squares = tw.Kernel("squares", source, space=space, key=["n"])
'''


@pytest.fixture
def inspect(project):
    project.write("kernels.py", KERNELS)
    return lambda *words: project.tunewell("inspect", "kernels.py:squares", *words)


def test_it_prints_assembly_resources_and_hints(inspect):
    ran = inspect("--config", "BLOCK=64,HELPER=False,LOOP=2", "--problem", "n=100")
    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert ran.status == 0 and ".target sm_90" in lines
    assert {"calls square", "spills 0 bytes", "LOOP 2 NO The source never uses LOOP."} <= set(lines)
    assert "HELPER False yes square is called out of line." in lines


def test_json_has_plain_booleans(inspect):
    seen = inspect("--config", "BLOCK=64,HELPER=true,LOOP=none", "--json").json
    assert seen["hints"] == {"HELPER": True, "LOOP": True} and seen["resources"]["calls"] == []
    assert ".entry _Z7squaresiPf" in seen["assembly"]


def test_a_wrong_config_is_wrong_usage(inspect):
    ran = inspect("--config", "BLOK=64")
    assert ran.status == 2 and "Did you mean 'BLOCK'?" in ran.err


@pytest.mark.needs("pocl")
def test_export_gives_a_gpu_winner_s_hints_and_launch_for_the_size_that_was_tuned(project):
    project.write(
        "kernels.py",
        """
        import numpy as np, tunewell as tw
        source = tw.OpenCL(
            "__kernel void fill(int n, __global float *x) { LOOP for (int i = 0; i < n; i++) x[i] = 1; }",
            grid=lambda p: (-(-p["n"] // p["BLOCK"]), 2), block=lambda p: p["BLOCK"],
        )
        fill = tw.Kernel(
            "fill", source, space=tw.Space({"BLOCK": [8], "LOOP": tw.Unroll([4])}), key=["n"],
            bucket={"n": tw.pow2}, inputs=lambda problem: (problem["n"], np.zeros(problem["n"], "float32")),
        )
        """,
    )
    assert project.tunewell("tune", "kernels.py:fill", "--problem", "n=100").status == 0
    ran = project.tunewell("export", "kernels.py:fill", "-o", "fill.h")
    assert ran.status == 0, ran.err
    lines = (project.folder / "fill.h").read_text().splitlines()
    defined = dict(
        line.split(" ", 2)[1:] for line in lines if line.startswith("#define") and line.count(" ") > 1
    )
    assert defined["FILL_PROBLEM"] == "FILL_N_100" and defined["LOOP"] == '_Pragma("unroll 4")'
    assert [defined[f"FILL_LAUNCH_GRID_{axis}"] for axis in "XYZ"] == ["13", "2", "1"]
    assert (defined["FILL_LAUNCH_BLOCK_X"], defined["FILL_LAUNCH_SHARED_BYTES"]) == ("8", "0")


@pytest.mark.parametrize(
    "source",
    [
        tw.C("void f(int *y) { *y = B; }"),
        tw.CUDA("__global__ void f(int *y) { *y = B; }", arch="sm_90"),
    ],
)
def test_a_config_is_compiled_once_however_often_it_is_inspected(source, monkeypatch):
    kernel = tw.Kernel("f", source, space=tw.Space({"B": [41, 42]}))
    first, other = kernel.inspect({"B": 41}), kernel.inspect({"B": 42})
    monkeypatch.setattr("tunewell.toolchain.compiler.Compiler.assembly", None)
    monkeypatch.setattr("tunewell.toolchain.gpu.nvrtc.Nvrtc.build", None)
    assert kernel.inspect({"B": 41}) == first != other


SCALE = """
#define HELPS __device__ inline HELPER
HELPS float square(float x) { return x * x; }
template <class T, int TILE> __global__ void scale(int n, T *y) {
#pragma unroll U
    for (int i = 0; i < n; i++) y[i * TILE] = square(y[i * TILE]);
}
"""
EXPORTED = """
import tunewell as tw
source = tw.CUDA(
    "scale.cu", entry="scale<T, TILE>", block=lambda p: p["TILE"], shared=lambda p: p["y"].itemsize,
    grid=lambda p: (p["y"].size // p["TILE"], p["device"].units, p["n"]),
)
space = tw.Space({"TILE": [64], "U": [4], "HELPER": tw.Inline()}, where=["HELPER == True"])
scale = tw.Kernel("scale", source, space=space, check=False)
"""


def test_a_cuda_winner_is_exported_with_no_gpu_and_compiles(project, home):
    project.write("scale.cu", SCALE)
    project.write("kernels.py", EXPORTED)
    tune = "from kernels import scale; scale.tune(3, np.ones(640))"
    assert project.python(tune, **fake_gpu.environment("h100")).status == 0
    export = "export", "kernels.py:scale", "-o", "scale.h"
    ran = project.tunewell(*export)
    assert ran.status == 0 and "`shared` is left out" in ran.err and "itemsize" in ran.err, ran.err
    text = (project.folder / "scale.h").read_text()
    for line in "GRID_X 10", "GRID_Y 4", "GRID_Z 3", "SCALE_T double", "were tuned: n=3, y=":
        assert line in text
    assert "#define HELPER __attribute__((always_inline))" in text and "SHARED" not in text

    (decision,) = (store := FolderStore(home)).decisions()
    store.publish(decision._replace(device="cuda-t4-sm_75-16GiB-40u"), supersede=False)
    ran = project.tunewell(*export)
    assert ran.status == 2 and "sm_75" in ran.err and "sm_90" in ran.err and "--device" in ran.err
    assert "sm_75" in project.tunewell(*export, "--device", "T4").out

    if has("nvcc"):
        used = "template __global__ void scale<SCALE_T, SCALE_TILE>(int, SCALE_T *);"
        project.write("main.cu", f'#include "scale.h"\n#include "scale.cu"\n{used}\n')
        subprocess.run(["nvcc", "-ptx", "main.cu"], cwd=project.folder, check=True)


@pytest.mark.needs("nvcc")
def test_nvcc_takes_a_parameter_as_a_pragma_s_count():
    text = "__global__ void f(int n, float *y) {\n#pragma unroll U\nwhile (n--) y[n * 32] *= 2; }"
    kernel = tw.Kernel("f", tw.CUDA(text, arch="sm_90", compiler="nvcc"), space=tw.Space({"U": [1]}))
    assert kernel.inspect({"U": 1}).assembly.count("st.global") == 1  # Left alone, it unrolls by four.
