import array
import subprocess

import numpy as np
import pytest
import torch
from projects import SAXPY, ones, saxpy, statuses

import tunewell as tw
from tunewell.backends.native import program

pytestmark = pytest.mark.usefixtures("primed")
ONE = tw.Space({"UNUSED": [0]})


@pytest.fixture(params=["launcher", "fallback"])
def either_gate(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(program, "layouts_are_known", lambda: False)
    return request.param


def frozen(values):
    values.flags.writeable = False
    return values


REFUSED = {
    "float64": ((8, 2.0, ones(8, "f8"), ones(8)), "must be float32, but is float64"),
    "big-endian": ((8, 2.0, ones(8, ">f4"), ones(8)), "must be float32"),
    "int32": ((8, 2.0, ones(8, "i4"), ones(8)), "must be float32"),
    "strided": ((8, 2.0, ones(16)[::2], ones(8)), "contiguous"),
    "fortran": ((8, 2.0, np.ones((2, 4), "f4", order="F"), ones(8)), "name it in `key`"),
    "unaligned": ((8, 2.0, np.zeros(33, "u1")[1:].view("f4"), ones(8)), "aligned"),
    "read-only": ((8, 2.0, ones(8), frozen(ones(8))), "read-only"),
    "short": ((8, 2.0, ones(8), ones(7)), "has 7 elements, but needs at least n = 8"),
    "list": ((8, 2.0, [1.0] * 8, ones(8)), "must be an array, not list"),
    "none": ((8, 2.0, None, ones(8)), "must be an array"),
    "fraction": ((8.0, 2.0, ones(8), ones(8)), "whole number"),
    "huge": ((2**63, 2.0, ones(8), ones(8)), "overflows"),
    "huge float": ((8, 1e39, ones(8), ones(8)), "overflows"),
    "huge int for float": ((8, 10**400, ones(8), ones(8)), "overflows"),
    "text": ((8, "2", ones(8), ones(8)), "must be a number"),
    "array for scalar": ((8, ones(1), ones(8), ones(8)), "must be a number"),
    "complex": ((8, np.complex64(2), ones(8), ones(8)), "must be a number"),
    "tensor float64": ((8, 2.0, torch.ones(8).double(), torch.ones(8)), "must be float32"),
    "tensor strided": ((8, 2.0, torch.ones(16)[::2], torch.ones(8)), "contiguous"),
    "tensor short": ((8, 2.0, torch.ones(8), torch.ones(7)), "has 7 elements"),
    "tensor gradient": ((8, 2.0, torch.ones(8), torch.ones(8, requires_grad=True)), "detach"),
    "tensor negated": ((8, 2.0, torch.ones(8)._neg_view(), torch.ones(8)), "negated"),
    "tensor meta": ((8, 2.0, torch.ones(8, device="meta"), torch.ones(8)), "meta"),
    "tensor sparse": ((8, 2.0, torch.ones(8).to_sparse(), torch.ones(8)), "dense"),
}


def test_what_does_not_fit_is_refused_when_cold_and_when_warm(either_gate):
    kernel = saxpy(tw.C(SAXPY, sizes={"x": "n", "y": "n"}))
    for _ in range(2):
        for arguments, words in REFUSED.values():
            with pytest.raises(tw.ArgumentError, match=words):
                kernel(*arguments)
        for make in ones, torch.ones, ones, torch.ones:
            kernel(8, 2.0, make(8), y := make(8))
            assert float(y.sum()) == 24
    assert type(kernel.__call__).__name__.startswith("builtin") == (either_gate == "launcher")


def test_other_kinds_of_array_and_number(either_gate, tmp_path):
    class OnlyDLPack:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    kernel = saxpy(reference=None)
    mapped = np.memmap(tmp_path / "y", np.float32, "w+", shape=8)
    for y in array.array("f", [0] * 8), memoryview(bytearray(32)).cast("f"), mapped, np.zeros((2, 4), "f4"):
        for n, a, x in (
            (np.int32(8), np.float32(2), frozen(ones(8))),
            (8, 2, OnlyDLPack(ones(8))),
            (8, True, ones(8)),
        ):
            kernel(n, a, x, y)
        assert np.asarray(y).sum() == 40


@pytest.mark.parametrize(
    ("kind", "value", "too_much"),
    [
        ("signed char", -128, 128),
        ("unsigned short", 65535, -1),
        ("int", -(2**31), 2**31),
        ("uint32_t", 2**32 - 1, 2**32),
        ("long long", -(2**63), -(2**63) - 1),
        ("size_t", 2**64 - 1, 2**64),
        ("_Bool", True, 2),
        ("float", 0.5, -1e300),
        ("double", 1e300, 10**309),
    ],
)
def test_each_scalar_type_comes_back_as_it_went_in(kind, value, too_much):
    kernel = tw.Kernel(
        "same",
        tw.C(f"#include <stdint.h>\n#include <stddef.h>\n{kind} same({kind} v) {{ return v; }}"),
        space=ONE,
    )
    for _ in range(3):
        assert (kernel(value), type(kernel(value))) == (value, type(value))
        with pytest.raises(tw.ArgumentError, match="overflows"):
            kernel(too_much)


@pytest.mark.needs("g++")
def test_a_template_with_a_parameter_and_a_deduced_type():
    text = """
    #include <algorithm>
    namespace ops {
    template <int STEP, typename T> T total(long n, T scale, const T *x) {
        T sum = 0;
        for (long i = 0; i < n; i += STEP)
            for (long j = i; j < std::min(n, i + STEP); j++) sum += scale * x[j];
        return sum;
    }
    }"""
    kernel = tw.Kernel("total", tw.C(text, entry="ops::total<BLOCK>"), space=tw.Space({"BLOCK": [2, 8]}))
    for _ in range(2):
        assert [kernel(9, 2, ones(9, dtype)) for dtype in ("f4", "f8", "i4")] == [18, 18, 18]
        assert type(kernel(9, 2, ones(9, "i4"))) is int
        with pytest.raises(tw.ArgumentError, match="whole number"):
            kernel(9, 2.5, ones(9, "i4"))
    assert tw.stats()["searches"] >= 3


def test_f9_constants_see_the_dtype_and_the_order_and_actual_sizes(spent):
    text = "double pick(const REAL *x) { return x[FORTRAN ? ROWS : 1] + UNUSED; }"

    def constants(problem):
        real = {"float32": "float", "float64": "double"}[problem["x.dtype"]]
        return {"REAL": real, "ROWS": problem["x"][0], "FORTRAN": problem["x.order"] == "F"}

    kernel = tw.Kernel("pick", tw.C(text, constants=constants), space=ONE, key=["x"], bucket={"x": tw.pow2})
    for _ in range(2):
        for rows in 3, 4:
            for dtype, order in ("f4", "C"), ("f8", "C"), ("f4", "F"):
                assert kernel(np.arange(rows * 4).reshape(rows, 4).astype(dtype, order)) == 1
    assert (spent("searches"), spent("compiles")) == (3, 6)


def test_a_signature_stands_in_for_a_prototype_that_a_macro_hides():
    text = "#define KERNEL(name) void name(long n, double *y)\nKERNEL(fill) { while (n--) y[n] = 3; }"
    with pytest.raises(tw.Error, match="signature="):
        tw.Kernel("fill", tw.C(text, compiler="absent"), space=ONE)(4, ones(4, "f8"))
    tw.Kernel("fill", tw.C(text, signature="void fill(long n, double *y)"), space=ONE)(4, y := ones(4, "f8"))
    assert y.sum() == 12
    with pytest.raises(tw.TuningError, match="incompatible pointer"):
        tw.Kernel("fill", tw.C(text, signature="void fill(long n, float *y)"), space=ONE)(4, ones(4))


def test_structs_rows_and_void_pointers():
    text = """
    typedef struct { float re, im; } pair;
    float mixed(int n, const pair *p, const float rows[][2], const void *raw) {
        return p[n].im + rows[n][1] + ((const unsigned char *)raw)[0];
    }"""
    kernel = tw.Kernel("mixed", tw.C(text), space=ONE)
    assert kernel(1, np.array([0, 2j], "c8"), np.eye(2, dtype="f4"), b"\x04") == 7


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.needs("clang"))])
def test_hints_are_macros_and_reach_the_binary(compiler, spent):
    text = """
    static HELPER float twice(float v) { return 2 * v; }
    void apply(long n, float *y) {
        LOOP
        for (long i = 0; i < n; i++) y[i] = twice(y[i]);
    }"""
    space = tw.Space({"HELPER": tw.Inline(), "LOOP": tw.Unroll([None, 1, 4])})
    source = tw.C(text, compiler=compiler, flags=["-Wall", "-Werror"])
    decision = tw.Kernel("apply", source, space=space, reference=lambda n, y: {"y": 2 * y}).resolve(
        99, ones(99)
    )
    assert [each.status for each in decision.measurements] == ["ok"] * 9
    # The compiler inlines it unasked, so None and True are one binary, which is timed once.
    assert spent("compiles") == 9
    assert 3 < spent("trials") <= 6


def test_values_become_macros():
    text = """
    double value(void) {
        int list[] = {LIST};
    #ifdef ABSENT
        return -1;
    #endif
        return (TYPE)(FLAG + list[1] + REAL);
    }"""
    space = tw.Space(
        {"LIST": [(1, 20)], "ABSENT": [None], "TYPE": ["unsigned int"], "FLAG": [True], "REAL": [300.5]}
    )
    assert tw.Kernel("value", tw.C(text), space=space)() == 321


def test_openmp_after_the_caller_has_used_pytorch_s_threads():
    torch.ones(512, 512) @ torch.ones(512, 512)
    text = SAXPY.replace("    for (long start", "#pragma omp parallel for\n    for (long start")
    saxpy(tw.C(text, flags=["-fopenmp"]))(5000, 2.0, ones(5000), y := ones(5000))
    assert (y == 3).all()


@pytest.mark.needs("ccache")
def test_ccache(monkeypatch, tmp_path, spent):
    monkeypatch.setenv("CC", "ccache gcc")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path))
    saxpy()(8, 2.0, ones(8), y := ones(8))
    assert (y.sum(), spent("compiles")) == (24, 2)


def test_fast_math_does_not_change_the_caller_s_arithmetic():
    saxpy(tw.C(SAXPY, flags=["-ffast-math"]))(8, 2.0, ones(8), ones(8))
    assert np.float32(1e-38) / np.float32(100) > 0


def test_a_kernel_may_share_its_name_with_a_library_function():
    assert tw.Kernel("step", tw.C("int step(int v) { return v + 1; }"), space=ONE)(1) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_as_editors_save_it_is_the_same_kernel(tmp_path, encoding, spent):
    saxpy().resolve(8, 2.0, ones(8), ones(8))
    (path := tmp_path / "with space.c").write_bytes(
        f"// caf\xe9{SAXPY}".replace("\n", "\r\n").encode(encoding)
    )
    spent("trials")
    saxpy(tw.C(path))(8, 2.0, ones(8), y := ones(8))
    assert (y.sum(), spent("trials")) == (24, 0)


def test_an_undefined_symbol_is_a_compile_error_of_that_config():
    text = "void missing(void);\n" + SAXPY.replace("{\n", "{ if (BLOCK == 16) missing();\n", 1)
    assert statuses(saxpy(text).resolve(8, 2.0, ones(8), ones(8)), "BLOCK") == {16: "compile_error", 64: "ok"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: tw.C(SAXPY, compiler="no-such-cc"), r"no-such-cc.*not found.*Install"),
        (lambda: tw.C(SAXPY.replace("y[i] +=", "y[i] += =")), r"(?s)compile_error \(2\).*<saxpy>:5.*error"),
        (lambda: tw.C(SAXPY, flags=["-fno-such-flag"]), "no-such-flag"),
        (lambda: tw.C("absent.c"), "absent.c cannot be read"),
        (lambda: tw.C(SAXPY, entry="saxpi"), "Did you mean 'saxpy'"),
        (lambda: tw.C(SAXPY, sizes={"z": "n"}), "'z', which is no array"),
        (lambda: tw.C(SAXPY, sizes={"x": "m"}), "unknown name 'm'"),
        (lambda: tw.C(SAXPY, sizes={"x": "n +"}), "not a Python expression"),
        (lambda: tw.C(SAXPY, constants=lambda problem: problem["m"]), "`constants` of saxpy raised KeyError"),
        (lambda: tw.C(SAXPY, constants=lambda problem: {"BLOCK": 1}), "none of the space's names"),
        (lambda: tw.C(SAXPY, constants={"TEXT": "1\n#error"}), "line break"),
        (lambda: tw.C(SAXPY, signature="saxpy"), "not a prototype"),
        (lambda: tw.C(3), "text or a path"),
    ],
)
def test_a_faulty_declaration_says_what_to_do(source, words):
    with pytest.raises(tw.Error, match=words):
        saxpy(source())(8, 2.0, ones(8), ones(8))


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("template <typename T, int BLOCK> T f(const T *x) { return x[0] + BLOCK; }", "f<float, BLOCK>"),
        (
            "template <int B> struct K { static float run(const float *x) { return x[0] + B; } };",
            "K<BLOCK>::run",
        ),
        (
            "namespace d { int f(int) { return 0; } }\nnamespace a { float f(const float *x) { "
            "return *x + BLOCK; } }",
            "a::f",
        ),
        (
            "struct S { int f(int) { return 0; } };\nfloat f(const float *x) { return *x + BLOCK; } "
            "using T = S;",
            "f",
        ),
    ],
)
@pytest.mark.needs("g++")
def test_entries_in_cpp(text, entry):
    assert tw.Kernel("k", tw.C(text, entry=entry), space=tw.Space({"BLOCK": [4]}))(ones(1)) == 5


@pytest.mark.parametrize(
    "prelude",
    [
        "#ifdef WIDE\ntypedef double T;\n#else\ntypedef float T;\n#endif\n",
        "typedef float T __attribute__((vector_size(16), aligned(4)));\n",
    ],
)
def test_a_wrong_dtype_is_an_argument_error_however_the_type_is_spelt(prelude):
    kernel = tw.Kernel("k", tw.C(prelude + "float k(const T *x) { return *(const float *)x; }"), space=ONE)
    assert kernel(ones(4)) == 1
    with pytest.raises(tw.ArgumentError, match="float64"):
        kernel(ones(4, "f8"))


def test_constants_override_a_guarded_default_and_an_unguarded_one_gets_a_warning():
    text = "#ifndef T\n#define T float\n#endif\nT k(const T *x, T a) { return a * *x; }"
    assert tw.Kernel("k", tw.C(text, constants={"T": "double"}), space=ONE)(ones(1, "f8"), 0.1) == 0.1
    with pytest.warns(UserWarning, match="#ifndef BLOCK"):
        saxpy("#define BLOCK 8\n" + SAXPY)(8, 2.0, ones(8), ones(8))


def test_a_number_of_an_unknown_type_needs_a_signature_and_a_broken_prototype_quotes_the_compiler():
    text = "#include <wchar.h>\nint k(wchar_t c) { return c; }"
    with pytest.raises(tw.Error, match=r"wchar_t.*signature="):
        tw.Kernel("k", tw.C(text, compiler="absent"), space=ONE)(1)
    assert tw.Kernel("k", tw.C(text, signature="int k(int c)"), space=ONE)(1) == 1
    with pytest.raises(tw.Error, match=r"(?s)compiler says.*error"):
        tw.Kernel("k", tw.C("int k(int c { return c; }"), space=ONE)(1)


def test_a_shared_library_in_flags_is_found_when_loading(project):
    source = project.write("seven.c", "int seven(void) { return 7; }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", project.folder / "libseven.so"], check=True)
    source = tw.C(
        "int seven(void);\nint k(void) { return seven(); }", flags=[f"-L{project.folder}", "-lseven"]
    )
    assert tw.Kernel("k", source, space=ONE)() == 7


@pytest.mark.parametrize(
    ("rest", "line"),
    [
        ("int f() {\n#if V == 4\nreturn 44;\n#endif\nreturn g<1>(); }", "#if V == 4"),
        ("#define WIDE (V > 2)\nint f() {\n#if WIDE\nreturn 44;\n#endif\nreturn 1; }", "#if WIDE"),
        ("int f() { return g<V>(); }", "int f"),
        ("template <int W> int h() { return V; }\nint f() { return h<1>(); }", "template <int W>"),
    ],
)
def test_a_parameter_that_a_template_hides_is_refused(rest, line):
    text = "template <int V> int g() { return V; }\n" + rest
    for source, space in (tw.C(text), {"V": [1, 4]}), (tw.C(text, constants={"V": 4}), {"B": [1]}):
        with pytest.raises(tw.Error, match=f"parameter called V.*`{line}.*Rename"):
            tw.Kernel("f", source, space=tw.Space(space))()


@pytest.mark.needs("g++")
def test_a_parameter_may_be_used_throughout_the_templates_that_declare_it():
    text = """
    #define TWICE (2 * V)
    struct Point { int x; };
    const char *said = "V";
    template <int V> struct Pair { int a, b; Pair() : a{V}, b{V} { a += V; } };
    template <int V> int f() { if (V < 0) { return 0; } return Pair<V>().a + TWICE; }
    """
    assert tw.Kernel("f", tw.C(text, entry="f<V>"), space=tw.Space({"V": [3]})).run({"V": 3}) == 12
