"""One suite for every compiler of CUDA and HIP, and what is particular to each. None needs a device."""

import ctypes
import functools
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tools import need

import tunewell as tw
from tunewell.core.errors import BuildError, NoCompiler
from tunewell.core.hints import Inline
from tunewell.toolchain import compile_pool
from tunewell.toolchain.binaries import Rejected
from tunewell.toolchain.commands import in_parallel
from tunewell.toolchain.gpu import hip, nvrtc_process
from tunewell.toolchain.gpu.hip import find_hip_compiler
from tunewell.toolchain.gpu.nvcc import find_cuda_compiler
from tunewell.toolchain.gpu.nvrtc import Nvrtc, find_library
from tunewell.toolchain.gpu.protocol import Unit
from tunewell.toolchain.inputs import hint_mark, macros

ORDINARY = """
#include <stdint.h>
#include <float.h>
#include <math.h>
#ifdef __HIP__
#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>
#else
#include <cuda_fp16.h>
#endif
#include "beside.h"
static __constant__ float weights[9];
namespace own {
__constant__ float bias;
namespace { __device__ __attribute__((noinline)) float soft(float x) { return tanhf(x) + expf(x); } }
template <class T, int N> __global__ void __launch_bounds__(256) sum(const T *x, __half *y, uint32_t n) {
    __shared__ float part[N];
    part[threadIdx.x] = own::soft(x[blockIdx.x * blockDim.x + threadIdx.x]) * weights[n] + bias;
    __syncthreads();
    atomicAdd(part, fminf(part[n], FLT_MAX) + gridDim.y + FROM_FLAG);
    *y = __hadd(*y, __float2half(sqrtf(part[0])));
}
}
"""
PLAIN = 'extern "C" __global__ void fill(float *x) { x[threadIdx.x] = 1; }'
# The front end works this out, and would need years.
ENDLESS = """
template <int N, long long M> struct Tree {
    enum { size = Tree<N - 1, 2 * M>::size | Tree<N - 1, 2 * M + 1>::size };
};
template <long long M> struct Tree<0, M> { enum { size = 1 }; };
__global__ void fill(int *x) { *x = Tree<50, 0>::size; }
"""
COMPILERS = {
    "nvrtc": (find_cuda_compiler, "sm_90"),
    "nvcc": (find_cuda_compiler, "sm_80"),
    "clang-22": (find_hip_compiler, "gfx942"),
    "hipcc": (find_hip_compiler, "gfx90a:xnack-"),
}
MACHINES = {find_cuda_compiler: 190, find_hip_compiler: 224}  # as ELF numbers them


def found(name):
    if name != "nvrtc":
        need(name)
    return COMPILERS[name][0](name)


def build(name, text, entry="fill", seconds=120, **keywords):
    return found(name).build(Unit(text, entry, COMPILERS[name][1], **keywords), seconds)


every_compiler = pytest.mark.parametrize("name", COMPILERS)


@every_compiler
def test_ordinary_source_builds_and_the_same_code_gives_the_same_bytes(name, tmp_path):
    (tmp_path / "beside.h").write_text("#define BLOCK 64\n")
    keywords = {
        "symbols": ["weights", "own::bias"],
        "folder": str(tmp_path),
        "flags": ["-O3", "-DFROM_FLAG=2"],
    }
    code = build(name, ORDINARY, "own::sum<float, BLOCK>", **keywords)
    assert code.image[:4] == b"\x7fELF" and code.image[18] == MACHINES[COMPILERS[name][0]]
    assert code.entry.startswith("_ZN3own3sumIfLi64EEEv") and code.entry in code.assembly
    assert code.symbols["own::bias"] == "_ZN3own4biasE" and "weights" in code.symbols["weights"]
    assert all(each.encode() + b"\0" in code.image for each in (code.entry, *code.symbols.values()))
    assert COMPILERS[name][1] in code.assembly
    assert (
        build(name, f"#define UNUSED 1\n{ORDINARY}", "own::sum<float, BLOCK>", **keywords).image == code.image
    )


@every_compiler
def test_only_quoted_headers_are_found_beside_the_source(name, tmp_path, monkeypatch):
    (folder := tmp_path / "it's a, $folder").mkdir()
    (folder / "mine.h").write_text("#error the right one\n")
    (tmp_path / "mine.h").write_text("#error a stranger\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BuildError, match="the right one"):
        build(name, '#include "mine.h"', folder=str(folder))
    with pytest.raises(BuildError, match=r"cannot open|No such file|not found"):
        build(name, "#include <mine.h>", folder=str(folder))


@every_compiler
def test_a_fault_is_quoted_with_its_line_and_is_final(name):
    with pytest.raises(Rejected, match=r"mine\.cu[(:]2\b.*nothing"):
        build(name, '#line 1 "mine.cu"\n__global__ void fill(float *x) {\n*x = nothing; }')


@every_compiler
def test_a_symbol_that_is_not_there_is_named(name):
    with pytest.raises(BuildError, match="d_filter"):
        build(name, PLAIN, symbols=["d_filter"])


@every_compiler
@pytest.mark.parametrize("arch", ["sm_13", "sm_80a", "gfx9999", "", "gfx90a:fast+", "sm_90 -G"])
def test_an_unknown_arch_is_no_fault_of_a_config(name, arch):
    with pytest.raises(tw.Error, match="cannot build for the arch") as raised:
        found(name).build(Unit(PLAIN, "fill", arch), 60)
    assert not isinstance(raised.value, BuildError)


@every_compiler
def test_no_path_is_in_what_decisions_know(name):
    compiler = found(name)
    assert compiler.label.split()[1] in compiler.fingerprint and "/usr" not in compiler.fingerprint
    assert all(map(os.path.isdir, compiler.include_folders))


@pytest.mark.parametrize(
    ("compiler", "remedy"),
    [
        (lambda: Nvrtc(None), r"pip install cuda-bindings"),
        (lambda: find_cuda_compiler("/nowhere/libnvrtc.so.13"), "/nowhere/libnvrtc"),
        (lambda: find_cuda_compiler("/nowhere/nvcc"), "leave that out to use NVRTC"),
        (lambda: find_hip_compiler("/nowhere/hipcc"), "Install ROCm"),
    ],
)
def test_a_missing_compiler_is_an_error_only_when_it_is_needed(compiler, remedy):
    compiler = compiler()
    assert not compiler.found and compiler.identity and compiler.fingerprint
    assert all(map(os.path.isdir, compiler.include_folders))
    with pytest.raises(NoCompiler, match=remedy):
        compiler.build(Unit(PLAIN, "fill", "sm_90"), 60)


def test_a_compiler_of_another_kind_is_refused():
    with pytest.raises(NoCompiler, match="cannot compile for AMD GPUs"):
        find_hip_compiler("gcc").require("gfx942")
    with pytest.raises(NoCompiler, match="is not nvcc"):
        find_cuda_compiler("gcc").require("sm_90")


def test_another_nvrtc_of_the_same_version_has_another_identity(tmp_path):
    library = Path(find_library())
    (tmp_path / library.name).symlink_to(library)
    for builtins in library.parent.glob("libnvrtc-builtins.so*"):
        (tmp_path / builtins.name).write_bytes(builtins.read_bytes() + b"\0")
    other, own = find_cuda_compiler(str(tmp_path / library.name)), find_cuda_compiler(None)
    assert other.fingerprint == own.fingerprint and other.identity != own.identity


@pytest.mark.parametrize(
    ("name", "variable"), [("nvcc", "NVCC_APPEND_FLAGS"), ("clang-22", "CCC_OVERRIDE_OPTIONS")]
)
def test_a_wrapper_and_the_environment_change_the_identity(name, variable, project, monkeypatch):
    own = found(name)
    wrapper = project.write(
        f"bin/{name}", f'#!/bin/sh\nexec {shutil.which(name) or own._driver.command[0]} "$@"\n'
    )
    wrapper.chmod(0o755)
    other, before = COMPILERS[name][0](str(wrapper)), own.identity
    assert other.fingerprint == own.fingerprint and other.identity != before
    monkeypatch.setenv(variable, "-G")
    assert own.identity != before


def test_a_damaged_nvrtc_names_the_remedy(tmp_path):
    (tmp_path / "libnvrtc.so.13").write_text("not a library")
    with pytest.raises(NoCompiler, match=r"cannot be loaded.*pip install cuda-bindings"):
        find_cuda_compiler(str(tmp_path / "libnvrtc.so.13")).require("sm_90")


def test_nvrtc_that_hangs_or_dies_costs_only_that_compile():
    with pytest.raises(BuildError, match=r"stopped after 0\.3 s") as raised:
        build("nvrtc", ENDLESS, seconds=0.3)
    assert not isinstance(raised.value, Rejected)
    expected = build("nvrtc", PLAIN).image
    for number in signal.SIGALRM, signal.SIGKILL:  # Idle for long, or killed for memory meanwhile.
        for child in compile_pool._idle[nvrtc_process.__name__, find_library()]:
            child.process.send_signal(number)
            child.process.wait()
        assert build("nvrtc", PLAIN).image == expected


def test_nvrtc_serves_threads_side_by_side():
    jobs = [functools.partial(build, "nvrtc", PLAIN.replace("fill", f"f{n}"), f"f{n}") for n in range(6)]
    assert [code.entry for code in in_parallel(jobs, 3)] == [f"f{n}" for n in range(6)]


def test_nvrtc_takes_the_usual_flags_of_nvcc_and_names_the_others(tmp_path):
    (tmp_path / "first.h").write_text(PLAIN)
    assert build(
        "nvrtc", "", flags=[f"-isystem{tmp_path}", "-include", "first.h", "-maxrregcount", "32"]
    ).image
    assert (
        "Used" in build("nvrtc", PLAIN, flags=["-O3", "-Xptxas", "-O2", "--use_fast_math", "-std=c++20"]).log
    )
    with pytest.raises(tw.Error, match=r"(?s)-Xcompiler.*compiler='nvcc'"):
        build("nvrtc", PLAIN, flags=["-Xcompiler", "-fPIC"])


def test_nvrtc_has_its_headers_with_no_toolkit():
    assert Path(found("nvrtc").include_folders[0]).is_relative_to(Path(sys.prefix).resolve())
    assert build("nvrtc", f"#include <cuda_bf16.h>\n#include <mma.h>\n#include <cstdint>\n{PLAIN}").image


def test_nvrtc_has_stand_ins_for_assert_and_the_c_library():
    headers = "".join(f"#include <{name}>\n" for name in ("assert.h", "cassert", "stdlib.h", "string.h"))
    text = "__global__ void fill(int *x) { assert(x != NULL); memset(x, abs(*x), 4); free(malloc(*x)); }"
    assert "__assertfail" in build("nvrtc", headers + text).assembly


def test_nvrtc_takes_numbers_that_are_not_finite():
    defines = macros({"A": -math.inf, "B": math.nan}, {}, "cuda")
    text = "".join(f"#define {each.replace('=', ' ')}\n" for each in defines)
    code = build("nvrtc", text + "__global__ void fill(double *x) { x[0] = A; x[1] = B; }")
    assert "-4503599627370496" in code.assembly and "9221120237041090560" in code.assembly  # Their bits.


@pytest.mark.parametrize("name", ["nvrtc", "nvcc"])
def test_a_function_may_be_inline_already(name, tmp_path):
    mark = f"#define HELPER {hint_mark(Inline, True, 'cuda')}\n"
    first = "__device__ inline HELPER float first(float x) { return x + 1; }\n"
    rest = """HELPER __device__ float second(float x) { /* not inline */ return x * 2; }
        __global__ void fill(float *x) { *x = first(*x) + second(*x); }"""
    assert "ignored" not in build(name, mark + first + rest).log
    (tmp_path / "first.h").write_text(first)
    assert build(name, f'{mark}#include "first.h"\n{rest}', folder=str(tmp_path)).image


@pytest.mark.needs("clang-22")
def test_plain_clang_has_the_wavefront_s_functions_and_says_what_it_lacks():
    text = """__global__ void fill(float4 *x, int *n) {
        x->x = __shfl_down(x->y, 1) + __shfl_xor((double)x->z, 1) + __any(*n) + atomicCAS(n, 0, warpSize);
        x->y = pow(x->w, 2) + sinf(x->w) + erff(x->w) + log((double)x->w) + max(*n, 0); }"""
    assert "ds_bpermute_b32" in find_hip_compiler("clang-22").build(Unit(text, "fill", "gfx90a"), 60).assembly
    with pytest.raises(BuildError, match=r"(?s)lgammaf.*compiler='hipcc'"):
        build("clang-22", "__global__ void fill(float *x) { *x = lgammaf(*x); }")


@pytest.mark.needs("clang-22")
def test_the_math_of_plain_clang_agrees_with_numpy(tmp_path):
    unary = {name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh")}
    functions = {f"{name}(x)": (lambda x, y, f=f: f(x)) for name, f in unary.items()}
    functions |= {"erf(x)": lambda x, y: np.vectorize(math.erf)(x), "pow(x, y)": np.power}
    lines = [
        f'extern "C" double f{n}(double x, double y) {{ return own::{each}; }}'
        for n, each in enumerate(functions)
    ]
    (tmp_path / "math.cpp").write_text(
        '#define TUNEWELL_BUILTIN static inline\nnamespace own {\n#include "hip/tunewell_math.h"\n}\n'
        + "\n".join(lines)
    )
    command = [
        "clang-22",
        "-O2",
        "-shared",
        "-fPIC",
        f"-I{hip._OWN_HEADERS}",
        "math.cpp",
        "-o",
        "math.so",
        "-lm",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    random = np.random.default_rng(0)
    edges = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        2.0,
        -2.0,
        3.0,
        -3.0,
        0.5,
        5e-324,
        709.0,
        -745.0,
        1e12,
        math.inf,
        -math.inf,
        math.nan,
    ]
    x = np.concatenate(
        [random.normal(size=3000) * 10 ** random.uniform(-6, 3, 3000), np.repeat(edges, len(edges))]
    )
    y = np.concatenate([random.normal(size=3000) * 5, np.tile(edges, len(edges))])
    for n, (text, reference) in enumerate(functions.items()):
        function = getattr(ctypes.CDLL(tmp_path / "math.so"), f"f{n}")
        function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 2
        with np.errstate(all="ignore"):
            tolerance = 1e-12 if "pow" in text else 1e-14
            np.testing.assert_allclose(
                list(map(function, x, y)), reference(x, y), tolerance, 1e-320, err_msg=text
            )
