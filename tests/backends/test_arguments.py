"""Prototypes that need the preprocessor, declared extents, null pointers, complex numbers and structs."""

import array
import ctypes
import re
import sys
import threading
from pathlib import Path

import fake_gpu
import numpy as np
import pytest
from fake_clock import TAKES
from fake_gpu.cupy import cupy_over
from projects import ones, saxpy, statuses, wait_until
from tools import need

import tunewell as tw
from tunewell.backends.native import expansion, program

pytestmark = pytest.mark.usefixtures("primed")
ONE = tw.Space({"UNUSED": [0]})

BENCH = """
#ifndef BENCH_H
#define BENCH_H
#ifdef SMALL
#define N 2
#else
#ifndef N
#define N 3
#endif
#endif
#if defined(IN_FLOATS)
#define DATA_TYPE float
#else
#define DATA_TYPE double
#endif
#ifdef C99
#define SELECT(fixed, given) given
#else
#define SELECT(fixed, given) fixed
#endif
#define GRID(name, d1, d2, e1, e2) name[SELECT(d1, e1) + 0][SELECT(d2, e2) + 0]
#endif
"""
TRACE = """
#include <stdio.h>
#include "bench.h"
static DATA_TYPE trace(int n, DATA_TYPE alpha, DATA_TYPE GRID(A, N, N, n, n)) {
    DATA_TYPE sum = 0;
    for (int i = 0; i < n; i++) sum += alpha * A[i][i];
    return sum;
}
int harness(void);
int main(void) { return harness(); }
"""


@pytest.fixture(params=["launcher", "fallback"])
def either_gate(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(program, "layouts_are_known", lambda: False)


def kernel(text, name="f", space=ONE, **keywords):
    return tw.Kernel(name, tw.C(text, **keywords), space=space)


def python_frames(call):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames[1:]


@pytest.mark.parametrize(
    ("keywords", "side", "dtype"),
    [
        ({}, 3, "f8"),
        ({"flags": ["-DSMALL", "-DIN_FLOATS"]}, 2, "f4"),
        ({"constants": {"C99": 1}}, 5, "f8"),
        pytest.param({"compiler": "g++", "constants": {"N": 4}}, 4, "f8", marks=pytest.mark.needs("g++")),
    ],
)
def test_macros_in_the_parameter_list_are_expanded_by_the_compiler(project, keywords, side, dtype):
    project.write("bench.h", BENCH)
    trace = kernel(project.write("trace.c", TRACE), "trace", **keywords)
    for _ in range(2):
        assert trace(side, 0.5, np.eye(side, dtype=dtype)) == side / 2
        with pytest.raises(tw.ArgumentError, match=rf"declared as \({side}, {side}\)"):
            trace(side, 0.5, np.eye(side + 1, dtype=dtype))
        with pytest.raises(tw.ArgumentError, match="must be float"):
            trace(side, 0.5, np.eye(side, dtype="i8"))


def test_a_type_and_an_extent_that_follow_the_problem(project):
    def constants(problem):
        return {"N": problem["n"], "IN_FLOATS": 1 if problem["A.dtype"] != "float64" else None}

    project.write("bench.h", BENCH)
    trace = tw.Kernel(
        "trace", tw.C(project.write("trace.c", TRACE), constants=constants), space=ONE, key=["n"]
    )
    for _ in range(2):
        assert [trace(n, 0.1, np.eye(n, dtype=dtype)) for n, dtype in ((2, "f8"), (1, "f4"))] == [
            0.2,
            np.float32(0.1),
        ]
        with pytest.raises(tw.ArgumentError, match=r"declared as \(2, 2\)"):
            trace(2, 0.1, np.eye(3))
        with pytest.raises(tw.ArgumentError, match="int32, which does not fit `DATA_TYPE`"):
            trace(2, 1, np.eye(2, dtype="i4"))


def test_a_prototype_that_the_compiler_read_is_kept_follows_its_header_and_is_bundled(project):
    project.write("bench.h", BENCH)
    project.write("trace.c", TRACE)
    call = """
    trace = tw.Kernel("trace", tw.C("trace.c"), space=tw.Space({"UNUSED": [0]}))
    say(trace(2, 1.0, np.eye(int(sys.argv[1]))))
    """
    stub = project.compiler()
    assert [project.python(call, 3, CC=stub)["value"] for _ in range(2)] == [2, 2]
    assert (project.folder / "cc.log").read_text().count("-E -P") == 1
    project.write("bench.h", BENCH.replace("N 3", "N 4"))
    assert project.python(call, 4, CC=stub)["value"] == 2
    assert project.tunewell("bundle", "-o", "b.zip").status == 0
    elsewhere = {"TUNEWELL_HOME": project.folder / "empty", "CC": "absent", "TUNEWELL_MODE": "strict"}
    assert project.python(call, 4, TUNEWELL_DATABASES="b.zip", **elsewhere)["value"] == 2
    assert "signature=" in project.python(call, 4, **elsewhere).err


def test_a_kept_prototype_of_the_first_format_opens_and_a_newer_one_is_refused():
    data = (Path(__file__).parents[1] / "files/prototype-1.json").read_bytes()
    n, _, grid = expansion.decoded(data).arguments
    assert (n.type.dtype, grid.extents, grid.is_output) == ("int32", ("n + 0", "n + 0"), True)
    with pytest.raises(tw.Error, match="Upgrade"):
        expansion.decoded(data.replace(b'"version": 1', b'"version": 2'))


@pytest.mark.parametrize(
    ("text", "arguments", "result"),
    [
        ("#define KERNEL(name) int name(int v)\nKERNEL(f) { return v; }", (3,), 3),
        ("#include <wchar.h>\nint f(wchar_t c) { return c; }", (4,), 4),
        ("int f(int a\n#ifdef MORE\n, int b\n#endif\n) { return a; }", (5,), 5),
        ("#ifdef WIDE\nint f(long v) { return 0; }\n#else\nint f(short v) { return v; }\n#endif", (6,), 6),
    ],
)
def test_other_prototypes_that_only_the_preprocessor_settles(text, arguments, result):
    assert kernel(text)(*arguments) == result


def test_a_typedef_that_a_parameter_chooses_stays_open():
    text = """
    #define ARRAY(name) *name
    #if BITS == 32
    typedef float real;
    #else
    typedef double real;
    #endif
    int f(real a, const int ARRAY(x)) { return (a == 0.1) + x[0]; }"""
    f = kernel(text, space=tw.Space({"BITS": [32, 64]}))
    assert [f.run({"BITS": bits}, 0.1, ones(1, "i4")) for bits in (32, 64)] == [1, 2]


def test_declared_extents_are_checked_on_every_call(either_gate):
    f = kernel("double f(int n, long m, const double a[n][m], float b[static 2 * n]) { return a[n - 1][0]; }")
    a, b = np.arange(6.0).reshape(2, 3), ones(6)
    for _ in range(2):
        assert [f(2, 3, a, b), f(1, 3, a, b), f(3, 2, a.ravel(), b)] == [3, 0, 4]
        for arguments, words in (
            ((3, 2, a, b), r"a of f has the shape \(2, 3\), but is declared as \(3, 2\)"),
            ((3, 3, a, b), r"a of f has 6 elements, but needs at least n \* m = 9"),
            ((2, 3, a, b[:3]), "b of f has 3 elements"),
            ((2, 3, a, None), "is None, but is declared with an extent"),
        ):
            with pytest.raises(tw.ArgumentError, match=words):
                f(*arguments)


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("g++", marks=pytest.mark.needs("g++"))])
def test_arrays_that_typedefs_declare(compiler):
    text = """
    #define DIM 3
    typedef float rvec[DIM];
    typedef rvec pair[2];
    float f(const pair ends, const rvec x[], rvec *v, rvec sum) {
        return sum[2] = ends[1][2] + x[3][0] + v[1][1];
    }"""
    f, rows = kernel(text, compiler=compiler), np.arange(12, dtype="f4").reshape(4, 3)
    assert f(rows[:2], rows, rows.copy(), total := ones(3)) == total[2] == 5 + 9 + 4
    for arguments, words in (
        ((rows[:2].reshape(3, 2), rows, rows, total), r"declared as \(2, 3\)"),
        ((rows[:2], rows, rows.reshape(3, 4), total), r"declared as \(any, 3\)"),
        ((rows[:2], rows, rows, total[:2]), "has 2 elements"),
    ):
        with pytest.raises(tw.ArgumentError, match=words):
            f(*arguments)


@pytest.mark.needs("g++")
def test_a_template_s_type_is_deduced_where_the_entry_names_it():
    text = "#include <complex>\ntemplate <typename T, int B> T f(T a, const T *x) { return a * x[B]; }"
    f = kernel(text, space=tw.Space({"BLOCK": [1]}), entry="f<T, BLOCK>")
    for _ in range(2):
        results = [
            f(a, np.array([0, 3], dtype)) for a, dtype in ((2, "i8"), (0.5, "f4"), (2j, "c8"), (2.0, "c8"))
        ]
        assert results == [6, 1.5, 6j, 6] and list(map(type, results)) == [int, float, complex, complex]
        with pytest.raises(tw.ArgumentError, match="must be a number"):
            f(0.5 + 0j, ones(2))
    assert "ret" in f.inspect({"BLOCK": 1}, {"x.dtype": "float64"}).assembly


def test_none_is_a_null_pointer_and_another_problem(either_gate, spent):
    text = (
        "void f(long n, const float *bias, float *y, void *spare) { while (n--) y[n] += bias ? bias[n] : 5; }"
    )
    f = kernel(text, sizes={"bias": "0 if bias is None else n"})
    for _ in range(3):
        f(4, None, y := ones(4), None)
        f(4, ones(4), y, None)
        assert (y == 7).all()
        with pytest.raises(tw.ArgumentError, match="has 3 elements"):
            f(4, ones(3), y, None)
    assert spent("searches") == 2


def test_a_null_pointer_that_is_read_ends_only_the_worker_and_spoils_no_other_call():
    f = saxpy(reference=None)
    with pytest.raises(tw.TuningError, match="crash"):
        f(8, 2.0, None, ones(8))
    with tw.options(mode="serve"), pytest.raises(tw.ArgumentError, match="crashes with None for x"):
        saxpy()(9, 2.0, None, ones(9))
    f(8, 2.0, ones(8), y := ones(8))
    assert (y == 3).all()


@pytest.mark.parametrize(
    "kind",
    ["float _Complex", "double complex", pytest.param("std::complex<float>", marks=pytest.mark.needs("g++"))],
)
def test_complex_numbers_go_in_and_come_back(either_gate, kind):
    header = "complex" if "<" in kind else "complex.h"
    f = kernel(f"#include <{header}>\n{kind} f(int k, {kind} a, {kind} b) {{ return a * b; }}")
    for _ in range(2):
        assert [f(0, 1 + 2j, 3j), f(0, np.complex64(1j), 2), f(0, 0.5, np.complex128(4))] == [-6 + 3j, 2j, 2]
        with pytest.raises(tw.ArgumentError, match="must be a number"):
            f(0, "1j", 1)
        with pytest.raises(tw.ArgumentError, match="overflows"):
            f(0, 1e300j if "float" in kind else 10**400, 1)


def test_a_miss_with_a_complex_number_can_be_tuned(project):
    text = "void f(double _Complex a, double _Complex *y) { *y *= a; }"
    project.write(
        "kernels.py",
        f"import tunewell as tw\nf = tw.Kernel('f', tw.C({text!r}), space=tw.Space({{'B': [0]}}))",
    )
    call = "from kernels import f; f(2j, np.ones(1, complex)); say()"
    assert project.python(call, TUNEWELL_MODE="serve")["misses"] == 1
    assert project.tunewell("tune", "--misses", project.home, "--module", "kernels").status == 0
    assert project.python(call, TUNEWELL_MODE="strict")["misses"] == 0


STRUCT = "typedef struct { char flag; short spare; int n; double scale; float shifts[2]; } settings;\n"
FIELDS = [("flag", "i1"), ("spare", "i2"), ("n", "i4"), ("scale", "f8"), ("shifts", "f4", 2)]


def settings(n=4, fields=FIELDS, align=True):
    record = np.zeros((), np.dtype(fields, align=align))[()]
    for name, value in zip(record.dtype.names[-3:], (n, 0.5, (0, 3)), strict=True):
        record[name] = value
    return record


WRONG = {
    "packed": settings(align=False),
    "a real for an integer": settings(fields=[*FIELDS[:2], ("n", "f4"), *FIELDS[3:]]),
    "an integer for a real": settings(fields=[*FIELDS[:3], ("scale", "i8"), FIELDS[4]]),
    "another name": settings(fields=[*FIELDS[:2], ("m", "i4"), *FIELDS[3:]]),
    "a member lies in the padding": settings(fields=[FIELDS[0], *FIELDS[2:]]),
    "big-endian": settings(fields=[*FIELDS[:2], ("n", ">i4"), *FIELDS[3:]]),
    "a tuple": (0, 0, 4, 0.5, (0, 3)),
}


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("g++", marks=pytest.mark.needs("g++"))])
def test_a_struct_by_value_is_held_to_the_compiler_s_layout(either_gate, compiler):
    text = (
        STRUCT
        + "double f(int k, const settings s, double last) { return k + s.n * s.scale + s.shifts[1] + last; }"
    )
    f, unnamed = kernel(text, compiler=compiler), [(f"f{at}", *rest) for at, (_, *rest) in enumerate(FIELDS)]
    for _ in range(2):
        assert [f(1, settings(n), 10.0) for n in (4, 12)] == [16, 20]
        assert f(1, settings(fields=unnamed), 10.0) == 16
        for wrong in WRONG.values():
            with pytest.raises(tw.ArgumentError, match=r"align=True|byte order"):
                f(1, wrong, 10.0)
    assert "ret" in f.inspect({"UNUSED": 0}).assembly


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("g++", marks=pytest.mark.needs("g++"))])
def test_an_array_of_structs_is_held_to_the_compiler_s_layout(either_gate, compiler):
    text = "typedef struct { int n; double a; } pair;\ndouble f(const pair *p) { return p[1].n * p[1].a; }"
    f = kernel(text, compiler=compiler)
    for _ in range(2):
        assert f(np.array([(4, 0.5)] * 2, np.dtype("i4,f8", align=True))) == 2
        for wrong in "i4,f8", "f8,f8", "i4,i4,i4,i4,i4":
            with pytest.raises(tw.ArgumentError, match="align=True"):
                f(np.zeros(2, wrong))


def test_structs_that_a_dtype_cannot_mirror_are_still_taken():
    points = np.array([((1, 2),)], [("xy", "f4", 2)])
    grouped = kernel("struct point { float x, y; };\nfloat f(const struct point *p) { return p->y; }")
    assert grouped(points) == grouped(points["xy"]) == 2
    for kind in "void", "struct hidden":
        assert kernel(f"struct hidden;\nfloat f(const {kind} *p) {{ return *(float *)p; }}")(points) == 1


@pytest.mark.parametrize(
    ("extent", "least"), [("n > 2 ? n : 2", 4), ("2 * MAX(n, 5) + 1", 11), ("MIN(n << 1, 6)", 6)]
)
def test_an_extent_may_be_the_larger_or_smaller_of_two(extent, least):
    macros = "#define MAX(a, b) ((a) > (b) ? (a) : (b))\n#define MIN(a, b) ((a) <= (b) ? (a) : (b))\n"
    f = kernel(macros + f"int f(int n, const float a[{extent}]) {{ return 1; }}")
    assert f(4, ones(least)) == 1
    with pytest.raises(tw.ArgumentError, match=f"= {least}"):
        f(4, ones(least - 1))


def test_a_size_in_a_struct_is_checked_as_any_other_is(either_gate):
    text = """
    void f(settings s, float *y) {
        takes(1.0 / STEP);
        for (int i = 0; i < s.n / STEP * STEP; i++) y[i] = 2;
    }"""
    f = kernel(TAKES + STRUCT + text, space=tw.Space({"STEP": [1, 4]}))
    for _ in range(2):
        f(settings(8), ones(16))
    assert f.resolve(settings(8), ones(16)).config == {"STEP": 4}
    with pytest.warns(UserWarning, match="fails its check"):
        f(settings(7), y := ones(16))
    assert y.sum() == 23


def test_structs_have_a_limit():
    f = kernel("struct big { char data[4000]; };\nint f(struct big b) { return 0; }")
    with pytest.raises(tw.ArgumentError, match="over 2,048 bytes"):
        f(np.zeros((), [("data", "i1", 4000)])[()])


def test_any_buffer_takes_the_fast_path_and_is_let_go_afterwards():
    f = saxpy(
        tw.C(
            "void saxpy(long n, float a, const float *x, float *y) { y[n - 1] += a * *x; }", sizes={"y": "n"}
        ),
        reference=None,
    )
    x = memoryview(ones(1).tobytes()).cast("f")
    for y in array.array("f", [0] * 8), memoryview(bytearray(32)).cast("f"), (ctypes.c_float * 8)():
        for _ in range(2):
            f(8, 2.0, x, y)
        assert python_frames(lambda y=y: f(8, 2.0, x, y)) == [] and y[7] == 6
    f(8, 2.0, x, y := array.array("f", [0] * 8))
    for wrong in array.array("i", [0] * 8), y[:7], memoryview(y).toreadonly(), memoryview(y * 2)[::2]:
        with pytest.raises(tw.ArgumentError):
            f(8, 2.0, x, wrong)
    with pytest.raises(tw.ArgumentError, match="must be an array"):
        f(8, 2.0, np.float32(1), y)
    f(8, 2.0, x, y := array.array("f", [0] * 8))
    y.append(0)


def test_a_warm_call_lets_other_threads_run_however_small_its_arrays():
    text = """
    #include <unistd.h>
    int f(int tries, volatile int *flags) {
        for (flags[0] = 1; tries-- && !flags[1];) usleep(1000);
        return flags[1];
    }"""
    f, flags = kernel(text), np.zeros(2, "i4")

    def answer():
        wait_until(lambda: flags[0])
        flags[1] = 1

    for _ in range(2):
        f.run({"UNUSED": 0}, 0, np.zeros(2, "i4"))
    (thread := threading.Thread(target=answer)).start()
    assert f.run({"UNUSED": 0}, 20_000, flags) == 1
    thread.join()


def test_structured_arrays_null_pointers_and_complex_numbers_take_the_fast_path():
    f = kernel(
        "struct p { int a, b; };\nint f(const struct p *x, float *none, float _Complex z) { return x->b; }"
    )
    x = np.array([(1, 2)], "i4,i4")
    assert [f(x, None, 2j) for _ in range(2)] == [2, 2]
    assert python_frames(lambda: f(x, None, 3j)) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["-lno-such"], "cannot find -lno-such"), (["-Wl,--no-undefined"], "undefined reference to .absent")],
)
def test_a_linker_error_quotes_its_cause(flags, words):
    with pytest.raises(tw.TuningError, match=words):
        kernel("int absent(void);\nint f(void) { return absent(); }", flags=flags)()


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("int f(long double v, const float x[2]) { return v + x[0]; }", (2, ones(2))),
        ("int f(unsigned n, float **rows, void (*callback)(int)) { return n; }", (3, None, None)),
        ("int f(int n, ...) { return n; }", (3,)),
        ("int *f(int *y) { *y = 3; return y; }", (ones(1, "i4"),)),
        pytest.param(
            "namespace n {}\nint f(int v) { return 3; }\nint f(float *v) { return 0; }",
            (1,),
            marks=pytest.mark.needs("g++"),
        ),
    ],
)
def test_an_error_about_a_prototype_gives_a_signature_that_works(text, arguments):
    with pytest.raises(tw.Error, match="signature=") as raised:
        kernel(text)(*arguments)
    result = kernel(text, signature=re.search(r'signature="(.*?)"', str(raised.value))[1])(*arguments)
    assert 3 in (result, np.ravel(arguments[0])[0])


def test_without_a_compiler_an_unknown_type_gets_a_signature_too():
    with pytest.raises(tw.Error, match=r'signature="int f\(double c, const int \*x\)"'):
        kernel("#include <wchar.h>\nint f(wchar_t c, const int *x) { return c; }", compiler="absent")(
            1, ones(1)
        )


# On GPUs

BLAS = """
#ifndef PRECISION
#define PRECISION 32
#endif
#if PRECISION == 32
typedef float real;
#elif PRECISION == 64
typedef double real;
#elif PRECISION == 3232
typedef float2 real;
#endif
#if PRECISION == 16
typedef float real_arg;
#else
typedef real real_arg;
#endif
#define OUTPUT(name) GLOBAL real *name
KERNEL void f(const real_arg alpha, OUTPUT(y)) { y[INDEX] = alpha; }
"""
MIXED = """
KERNEL void f(char first, settings s, float2 z, GLOBAL const float *bias, GLOBAL float *y) {
    y[INDEX] = first + s.n * s.scale + s.shifts[1] + z.x * 10 + z.y * 100 + (bias ? bias[INDEX] : 0);
}
"""


@pytest.fixture(params=["opencl", "cuda", "hip"])
def on_gpu(request, monkeypatch):
    """Declares a kernel from text with the words KERNEL, GLOBAL and INDEX."""
    is_opencl = request.param == "opencl"
    need(*{"opencl": ["pocl"], "hip": ["clang-22"]}.get(request.param, []))
    words = ("__kernel", "__global", "get_global_id(0)") if is_opencl else ("__global__", "", "threadIdx.x")
    if not is_opencl:
        fake_gpu.install(monkeypatch)
        monkeypatch.setitem(sys.modules, "cupy", cupy_over(request.param))

    def declare(text, space=ONE, **keywords):
        for name, word in zip(("KERNEL", "GLOBAL", "INDEX"), words, strict=True):
            text = text.replace(name, word)
        kind = {"opencl": tw.OpenCL, "cuda": tw.CUDA, "hip": tw.HIP}[request.param]
        source = kind(text if is_opencl else fake_gpu.runnable(text), grid=1, block=4, **keywords)
        return tw.Kernel("f", source, space=space)

    def uploaded(host):
        if not is_opencl:
            return sys.modules["cupy"].asarray(host)
        from tunewell.backends.opencl.driver import on_device

        return on_device(host)

    declare.uploaded = uploaded
    return declare


def test_a_gpu_typedef_that_the_preprocessor_chooses(on_gpu):
    precisions = {"float32": 32, "float64": 64, "complex64": 3232}
    by_dtype = on_gpu(BLAS, constants=lambda problem: {"PRECISION": precisions.get(problem["y.dtype"], 32)})
    fixed = on_gpu(BLAS, flags=["-DPRECISION=64"])
    for f, alpha, dtype in (
        (by_dtype, 0.5, "f4"),
        (by_dtype, 0.1, "f8"),
        (by_dtype, 1 + 2j, "c8"),
        (fixed, 0.1, "f8"),
    ):
        f(alpha, y := ones(4, dtype))
        assert (y == alpha).all()
    for f, arguments in (fixed, (0.5, ones(4))), (by_dtype, (0.5, ones(4, "i4"))), (by_dtype, (1j, ones(4))):
        with pytest.raises(tw.ArgumentError):
            f(*arguments)


def test_a_type_that_only_the_device_could_choose_is_not_guessed(on_gpu):
    text = "#ifdef cl_khr_fp64\ntypedef double T;\n#else\ntypedef float T;\n#endif\n"
    with pytest.raises(tw.Error, match=r'signature="void f\(float a, .*int \*y\)"'):
        on_gpu(text + "KERNEL void f(T a, GLOBAL int *y) { *y = a; }")(1.0, ones(4, "i4"))


def test_null_complex_and_struct_arguments_on_a_gpu(on_gpu):
    f = on_gpu(STRUCT + MIXED)
    for n, bias in (4, None), (4, ones(4)), (12, None):
        f(1, settings(n), 1 + 2j, bias, y := ones(4))
        assert (y == 214 + n / 2 + (bias is not None)).all()
    y = on_gpu.uploaded(ones(4))
    for z in 2 + 3j, 4 + 5j, np.complex64(6 + 7j):
        f(1, settings(), z, None, y)
        assert (y.get() == 6 + z.real * 10 + z.imag * 100).all()
    for wrong in "packed", "a real for an integer":
        with pytest.raises(tw.ArgumentError, match="does not fit `settings`"):
            f(1, WRONG[wrong], 2 + 3j, None, y)
    with pytest.raises(tw.ArgumentError, match="overflows"):
        f(1, settings(), 1e300 + 2j, None, y)


def test_declared_extents_on_a_gpu(on_gpu):
    f = on_gpu("KERNEL void f(GLOBAL float y[COUNT]) { y[INDEX] = 2; }", tw.Space({"COUNT": [4]}))
    for _ in range(2):
        assert statuses(f.resolve(y := on_gpu.uploaded(ones(4))), "COUNT") == {4: "ok"}
        f(y)
        with pytest.raises(tw.ArgumentError, match="has 3 elements"):
            f(on_gpu.uploaded(ones(3)))
