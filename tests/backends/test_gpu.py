"""What the GPU backends share, and no device is needed for."""

import ctypes
import itertools
import sys
import types

import fake_gpu
import numpy as np
import pytest
from fake_gpu.cupy import cupy_over
from hypothesis import given, settings
from hypothesis import strategies as st

import tunewell as tw
from tunewell.backends.gpu.arrays import DeviceArray, mirrors
from tunewell.backends.gpu.memory import Span, pieces
from tunewell.core.arrays import tensor_array


def program_of(kind, text, space=(), **keywords):
    kernel = tw.Kernel("f", kind(text, **keywords), space=tw.Space(dict(space)))
    return kernel._declaration.solvers[0].program


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (tw.OpenCL, "kernel void f(uint n, global uchar *y, constant half *x) {}", "uint32 uint8> float16<"),
        (tw.OpenCL, "__kernel void f(__global const float4 *x, local int *s, ulong n) {}", "float32< uint64"),
        (
            tw.OpenCL,
            "typedef global double *out;\n__attribute__((vec_type_hint(int))) kernel void f(out y) {}",
            "float64>",
        ),
        (
            tw.CUDA,
            'extern "C" __global__ void __launch_bounds__(256, 2) f(const __half2 *x, half a) {}',
            "float16< float16",
        ),
        (tw.CUDA, "__global__ void f(const __grid_constant__ int n, __nv_bfloat16 *y) {}", "int32 bfloat16>"),
        (
            tw.HIP,
            "__global__ void f(hipFloatComplex *y, const uint4 *x, bool b) {}",
            "complex64> uint32< bool",
        ),
    ],
)
def test_each_dialect_s_prototypes_are_read(kind, text, expected):
    arguments = program_of(kind, text).binder.prototype.arguments
    marks = [each.type.dtype + "<>"[each.is_output] * each.is_array for each in arguments]
    assert " ".join(marks) == expected


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("__constant__ float table[N * N];", ("float32", True)),
        ("static __device__ __constant__ __align__(16) short table [4][4] = {};", ("int16", True)),
        ("typedef double real;\n__constant__ real table;", ("float64", False)),
        ("struct P { int a; };\n__constant__ P table;", (None, True)),
        ("DECLARE(table)", (None, True)),
    ],
)
def test_a_symbol_s_type_comes_from_its_declaration(declaration, expected):
    program = program_of(tw.CUDA, declaration + "\n__global__ void f(int *y) {}", symbols={"table": "values"})
    filler = program.binder.prototype.arguments[-1]
    assert (filler.type and filler.type.dtype, filler.is_array) == expected
    assert (filler.name, filler.is_output) == ("values", False)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("kernel void f(float4 by_value) {}", "cannot be passed.*Wrap the function"),
        ("kernel void f(read_only image2d_t picture) {}", "image2d_t of `picture`"),
        ("kernel void f(local int *a, local int *b) {}", "several `__local` arguments"),
        ("int f(global int *y) { return 1; }", "not a kernel"),
    ],
)
def test_what_cannot_be_launched_is_refused_before_any_compile(text, fault):
    with pytest.raises(tw.Error, match=fault):
        program_of(tw.OpenCL, text)


@pytest.mark.parametrize(
    ("body", "keywords", "compiles"),
    [
        ("*y = 1; // THREADS", {}, 1),
        ("*y = THREADS;", {}, 2),
        ("*y = COUNT;", {"flags": "-DCOUNT=THREADS"}, 2),
        ("*y = COUNT;", {"constants": {"COUNT": "THREADS"}}, 2),
        ("*y = COUNT;", {"constants": lambda problem: {"COUNT": "THREADS"}}, 2),
        ("*y = COUNT;", {"constants": {"COUNT": 3}}, 1),
        ("}\n#include <stdint.h>\n__device__ void g() {", {}, 1),
        ("}\n#include <vector_types.h>\n__device__ void g() {", {}, 2),
        ("\n#define JOIN(a, b) a##b\n*y = JOIN(THR, EADS);", {}, 2),
    ],
)
def test_a_parameter_that_cannot_reach_the_source_costs_no_compile(
    monkeypatch, spent, body, keywords, compiles
):
    fake_gpu.install(monkeypatch)
    source = tw.CUDA(
        f"__global__ void f(int *y) {{ {body}\n}}", grid=1, block=lambda p: p["THREADS"], **keywords
    )
    kernel = tw.Kernel("f", source, space=tw.Space({"THREADS": [32, 64]}))
    for threads in 32, 64:
        kernel.run({"THREADS": threads}, np.zeros(1, np.int32))
    assert spent("compiles") == compiles


@pytest.mark.parametrize(("kind", "least"), [("float4", 4), ("pair", 2), ("float3", 1), ("float", 1)])
def test_a_device_array_must_be_aligned_for_its_vector_type(monkeypatch, kind, least):
    fake_gpu.install(monkeypatch)
    monkeypatch.setitem(sys.modules, "cupy", cupy := cupy_over("cuda"))
    program = program_of(tw.CUDA, f"typedef float2 pair;\n__global__ void f({kind} *y) {{}}")
    y = cupy.asarray(np.zeros(64, np.float32))
    assert program.bind((y[least:],), {}).arrays["y"].size == 64 - least
    for start in range(1, least):
        with pytest.raises(tw.ArgumentError, match=f"multiple of {4 * least} bytes"):
            program.bind((y[start:],), {})


def test_another_geometry_is_another_source():
    launches = {"grid": 1}, {"grid": 2}, {"grid": lambda p: 1}, {"grid": 1, "shared": 4}, {"grid": 1}
    sources = [program_of(tw.CUDA, "__global__ void f() {}", **each).build.source for each in launches]
    assert len(set(sources)) == 4 and sources[0] == sources[-1]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.builds(Span, st.integers(0, 30), st.integers(0, 10), st.booleans()), max_size=6))
def test_whatever_overlaps_an_output_travels_with_it(spans):
    found = list(pieces(spans))
    piece_of = {member: piece for piece in found for member in piece.members}
    assert sorted(member for piece in found for member in piece.members) == list(range(len(spans)))
    for at, span in enumerate(spans):
        whole = piece_of[at].span
        assert whole.address <= span.address <= whole.address + whole.size - span.size
        assert whole.is_written or not span.is_written
    for (i, a), (j, b) in itertools.permutations(enumerate(spans), 2):
        if a.is_written and max(a.address, b.address) < min(a.address + a.size, b.address + b.size):
            assert piece_of[i] is piece_of[j]


def test_a_tensor_s_mirror_takes_no_dtype_that_a_package_has_added_to_numpy(monkeypatch):
    import torch
    from numpy._core._rational_tests import rational

    monkeypatch.setitem(np.sctypeDict, "bfloat16", rational)  # As importing ml_dtypes does.
    tensor = torch.arange(8, dtype=torch.bfloat16)
    array = DeviceArray(tensor_array(tensor), None)
    array.queue = types.SimpleNamespace(
        locate=lambda array: (array.address, 0),
        download=lambda memory, offset, address, size: ctypes.memmove(address, memory, size),
    )
    mirror = mirrors([array])[id(tensor)]
    assert mirror.view.dtype == np.int16 and torch.equal(mirror.uploaded(mirror.view), tensor)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (tw.CUDA, "-arch=sm_80"),
        (tw.CUDA, "--gpu-architecture sm_80"),
        (tw.CUDA, "-gencode arch=compute_80,code=sm_80"),
        (tw.HIP, "--offload-arch=gfx90a"),
    ],
)
def test_a_flag_cannot_override_the_arch(kind, flags):
    with pytest.raises(tw.Error, match="Take it out of `flags`"):
        program_of(kind, "__global__ void f() {}", flags=flags)


@pytest.mark.parametrize(
    ("kind", "device", "fit", "unfit"),
    [
        (tw.CUDA, "sm_86", "sm_80 sm_86", "sm_75 sm_89 sm_90 gfx942"),
        (tw.CUDA, "sm_103", "sm_100 sm_100f sm_103a", "sm_100a sm_90 sm_120"),
        (tw.HIP, "gfx942:sramecc+:xnack-", "gfx942 gfx942:xnack- gfx9-4-generic", "gfx90a gfx942:xnack+"),
    ],
)
def test_which_archs_run_on_a_device(kind, device, fit, unfit):
    assert [each for each in f"{fit} {unfit}".split() if kind("")._runs_on(each, device)] == fit.split()


@pytest.mark.parametrize("kind", [tw.CUDA, tw.HIP, tw.OpenCL, tw.C])
@pytest.mark.parametrize("pragma", ["unroll U", "unroll(U)", "GCC unroll U", "clang loop unroll_count(U)"])
def test_a_hint_is_not_a_pragma_s_count(kind, pragma):
    with pytest.raises(tw.Error, match="Replace that line with `U` alone"):
        program_of(kind, f"void f(int n) {{\n#pragma {pragma}\nwhile (n--) {{}} }}", {"U": tw.Unroll([2])})


def test_a_parameter_that_a_template_hides_is_refused():
    text = "template <int V> __device__ int g() { return V; }\n__global__ void f() {\n#if V == 4\n#endif\n}"
    with pytest.raises(tw.Error, match="parameter called V"):
        tw.Kernel("f", tw.CUDA(text, arch="sm_90"), space=tw.Space({"V": [4]})).inspect({"V": 4})
