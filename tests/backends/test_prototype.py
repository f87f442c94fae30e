import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunewell as tw
from tunewell.backends.native.prototype import read_prototype, read_signature
from tunewell.toolchain.inputs import bare


def read(text, entry="f", defines=(), tuned=("HINT", "BLOCK")):
    prototype = read_prototype(entry, [bare(text)], defines, tuned)

    def spelt(each):
        mark = "" if not each.is_array else " out" if each.is_output else " in"
        return f"{each.name}:{each.type.dtype if each.type else '?'}{mark}"

    return " ".join(map(spelt, (*prototype.arguments, prototype.result)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("void f(void) {}", "return:void"),
        ("static inline unsigned f(unsigned long n, short int s) {}", "n:uint64 s:int16 return:uint32"),
        ("void f(float const *restrict x, float *const y) {}", "x:float32 in y:float32 out return:void"),
        (
            "void\nf (\n const double x[], // input\n int y[static 4] /* ) */) {}",
            "x:float64 in y:int32 out return:void",
        ),
        (
            "void f(int n, float (*a)[n], const float b[n][n]) {}",
            "n:int32 a:float32 out b:float32 in return:void",
        ),
        (
            '__attribute__((target("avx2"))) HINT float f(float *x __attribute__((unused))) {}',
            "x:float32 out return:float32",
        ),
        (
            "typedef float real; typedef const real *input; void f(input x, const real a) {}",
            "x:float32 in a:float32 return:void",
        ),
        ("typedef float *pointer; void f(const pointer y) {}", "y:float32 out return:void"),
        (
            "#define REAL double\n#define R __restrict\nREAL f(const REAL *R x) {}",
            "x:float64 in return:float64",
        ),
        ("#if A\ntypedef float T;\n#else\ntypedef double T;\n#endif\nvoid f(T *x) {}", "x:? out return:void"),
        (
            "void f(long, float *); int g(void) { f(1, 0); return f(2, 0); } void f(long n, float *y) {}",
            "n:int64 y:float32 out return:void",
        ),
        (
            'const char *s = "void f(int a) {"; /* void f(char c) {} */ void f(float v) {}',
            "v:float32 return:void",
        ),
        (
            'extern "C" { void f(const std::size_t &n, std::complex<float> *z, int k = 3) noexcept {} }',
            "n:uint64 z:complex64 out k:int32 return:void",
        ),
        ("using index = std::int64_t; [[gnu::hot]] auto f(index n) -> double {}", "n:int64 return:float64"),
        ("void f(float lambda, const float *in) {}", "lambda:float32 in:float32 in return:void"),
        (
            "void f(double _Complex *z, const _Float16 *h, const void *raw) {}",
            "z:complex128 out h:float16 in raw:? in return:void",
        ),
    ],
)
def test_prototypes_as_people_write_them(text, expected):
    assert read(text) == expected


def test_template_arguments_and_flags_decide_types():
    text = "template <typename T, int B = 4, class U = int> T f(const T *x, U u, REAL r) {}"
    assert read(text, "f<float, BLOCK>", ["REAL=double"]) == "x:float32 in u:int32 r:float64 return:float32"


@pytest.mark.parametrize(
    "text",
    [
        "void f(float **rows) {}",
        "void f(char *names[]) {}",
        "void f(int n, ...) {}",
        "void f(void (*callback)(int)) {}",
        "union u { int a; }; void f(union u value) {}",
        "void f(int &out) {}",
        "void f(long double v) {}",
        "float *f(void) {}",
        "void f(float x) {} void f(double x) {}",
        "void f(int n {",
        "#define A B B B B\n#define B C C C C\n#define C D D D D D D D D\n#define D E E E E E E E E "
        "E\nvoid f(A x) {}",
    ],
)
def test_what_cannot_be_passed_is_refused(text):
    with pytest.raises(tw.Error, match=r"signature="):
        read(text)


WORDS = [*"f()()[]<>{},;*&=Tx\n", "const", "float", "int", "void", "template", "typedef", "struct", "->"]
WORDS += ["__attribute__", "#define"]


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=12), st.lists(st.sampled_from(WORDS), max_size=12))
def test_any_text_gives_a_prototype_or_a_clear_error(before, inside):
    text = f"{' '.join(before)} f({' '.join(inside)})"
    for attempt in (
        lambda: read_prototype("f", [bare(text + " {}")], (), ()),
        lambda: read_signature(text, [], (), ()),
    ):
        try:
            assert all(each.name for each in attempt().arguments)
        except tw.Error as error:
            assert str(error).endswith((".", "?"))
