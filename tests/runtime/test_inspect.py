"""Hints, judged by the real output of real compilers."""

import re
import warnings

import numpy as np
import pytest
from projects import ones, pacer
from tools import need

import tunewell as tw
from tunewell.core.errors import BuildError, TunewellWarning

HINTS = tw.Space({"HELPER": tw.Inline(), "LOOP": tw.Unroll([None, 1, 4])})
SQUARES = """
static DEVICE HELPER float square(float x) { return x * x + 1; }
KERNEL void squares(int n, SPACE float *x) {
    LOOP
    for (int i = 0; i < n; i++) x[i] = square(x[i]);
}
"""
ON_GPU = "#define DEVICE __device__\n#define KERNEL __global__\n#define SPACE\n"
IN_OPENCL = "#define DEVICE\n#define KERNEL __kernel\n#define SPACE __global\n"
ON_CPU = "#define DEVICE\n#define KERNEL\n#define SPACE\n"
CALLS = {"gcc": r"\b(call|bl)\s+square", "nvrtc": r"call\.uni[^;]*square", "gfx942": r"s_swappc_b64"}
CALLS |= {"clang": r"\b(callq|bl)\s+square", "nvcc": CALLS["nvrtc"], "opencl": CALLS["gcc"]}
LAUNCH = {"grid": lambda p: 1, "block": lambda p: 1}


def kernel_of(target, text=SQUARES, space=HINTS, **keywords):
    if target not in ("gcc", "nvrtc"):
        need("clang-22" if target.startswith("gfx") else "pocl" if target == "opencl" else target)
    if target in ("nvrtc", "nvcc"):
        source = tw.CUDA(ON_GPU + text, arch="sm_90", compiler=target, **LAUNCH, **keywords)
    elif target == "opencl":
        source = tw.OpenCL(IN_OPENCL + text, **LAUNCH)
    elif target.startswith("gfx"):
        source = tw.HIP(ON_GPU + text, arch=target, compiler="clang-22", **LAUNCH, **keywords)
    else:
        source = tw.C(ON_CPU + text, compiler=target, **keywords)
    return tw.Kernel("squares", source, space=space, key=["n"])


def config(helper=None, loop=None):
    return {"HELPER": helper, "LOOP": loop}


@pytest.mark.parametrize("target", CALLS)
def test_the_call_is_there_under_false_and_gone_under_true(target, spent):
    kernel = kernel_of(target)
    never, always = kernel.inspect(config(False)), kernel.inspect(config(True))
    assert re.search(CALLS[target], never.assembly) and never.resources["calls"] == ["square"]
    assert not re.search(CALLS[target], always.assembly) and always.resources["calls"] == []
    for each in never, always:
        assert each.hints["HELPER"] is True and each.hints["LOOP"] is True
        assert each.resources["registers"] > 0 and each.resources["shared_memory"] == 0
    assert spent("trials") == 0


@pytest.mark.parametrize("target", ["gcc", "clang", "nvrtc", "gfx942"])
def test_a_loop_is_unrolled_as_often_as_was_asked(target):
    kernel = kernel_of(target)
    once, four = (kernel.inspect(config(False, count)) for count in (1, 4))
    assert len(re.findall(CALLS[target], once.assembly)) == 1
    assert len(re.findall(CALLS[target], four.assembly)) >= 4
    assert once.hints == four.hints == {"HELPER": True, "LOOP": True}


@pytest.mark.usefixtures("primed")
@pytest.mark.parametrize("target", ["gcc", "opencl"])
def test_every_value_gives_the_same_result_from_its_own_binary(target, spent):
    kernel = kernel_of(target)
    for each in config(), config(True, 1), config(False, 4), config(False, 1):
        kernel.run(each, 11, x := np.arange(11, dtype=np.float32))
        assert x.tolist() == [n * n + 1 for n in range(11)] and spent("compiles") == 1


def test_on_amdgpu_a_callee_with_other_features_stays_out_of_line():
    text = SQUARES.replace("HELPER", 'HELPER __attribute__((target("cumode")))')
    left = kernel_of("gfx942", text).inspect(config(loop=4))
    assert left.resources["calls"] == ["square"] and "conflicting attributes" in left.reasons["HELPER"]
    assert left.hints["LOOP"] is False and "loop not unrolled" in left.reasons["LOOP"]
    with pytest.raises(BuildError, match="requires target feature 'cumode'"):
        kernel_of("gfx942", text).inspect(config(True))


@pytest.mark.parametrize(
    ("target", "attribute", "words"),
    [
        ("gfx942", "optnone", "never be inlined"),
        ("clang", "optnone", "never be inlined"),
        ("gcc", "noinline", ""),
    ],
)
def test_an_always_inline_that_another_attribute_overrides_is_reported(target, attribute, words):
    seen = kernel_of(target, SQUARES.replace("HELPER", f"__attribute__(({attribute})) HELPER")).inspect(
        config(True)
    )
    assert seen.hints == {"HELPER": False, "LOOP": True} and seen.resources["calls"] == ["square"]
    assert "square is called out of line. The compiler says" in seen.reasons["HELPER"]
    assert words in seen.reasons["HELPER"]


@pytest.mark.parametrize("target", ["clang", "nvrtc", "gfx90a"])
def test_a_recursive_function_cannot_be_inlined(target):
    text = SQUARES.replace("x * x + 1", "x < 2 ? x : square(x - 1) * square(x - 2)")
    assert kernel_of(target, text).inspect(config(True)).hints["HELPER"] is False


@pytest.mark.parametrize("target", ["gcc", "nvrtc", "gfx942"])
def test_hints_on_code_that_is_not_there_take_no_effect(target):
    text = SQUARES.replace("i < n", "i < 1").replace("square(x[i])", "2")
    seen = kernel_of(target, text).inspect(config(True, 4))
    assert seen.hints == {"HELPER": False, "LOOP": False}
    assert seen.reasons == {
        "HELPER": "Nothing calls square.",
        "LOOP": "The code is the same as with no unrolling.",
    }


@pytest.mark.parametrize("target", ["gcc", "nvrtc", "gfx942"])
def test_a_function_that_is_called_through_a_pointer_is_not_inlined(target):
    table = "DEVICE float (*table[])(float) = {square, 0};\nKERNEL"
    text = SQUARES.replace("square(x[i])", "table[n & 1](x[i])").replace("KERNEL", table)
    assert kernel_of(target, text).inspect(config(True)).hints["HELPER"] is False


def test_an_unroll_that_the_compiler_passes_over_in_silence_is_reported():
    for target, flag in ("gcc", "-O0"), ("nvrtc", "-G"):
        assert kernel_of(target, flags=[flag]).inspect(config(loop=4)).hints["LOOP"] is False


def test_a_hint_that_the_source_never_uses_takes_no_effect():
    text = "#ifndef LOOP\n#define LOOP\n#endif\n" + SQUARES.replace("LOOP", "/* LOOP */")
    assert kernel_of("gcc", text).inspect(config(loop=4)).reasons["LOOP"] == "The source never uses LOOP."


def test_marks_are_found_in_macros_templates_and_lambdas():
    text = """
    #define SMALL static HELPER
    namespace own { template <class T> SMALL T square(T x) { return x * x + 1; } }
    __attribute__((noinline)) float square_root(float x) { return x / 3; }
    template <class T, int N> void squares(int n, T *x) {
        auto twice = [n](T each) LAMBDA { return each * n; };
        for (int i = 0; i < n; i++) x[i] = own::square(twice(square_root(x[i])));
    }"""
    space = tw.Space({"HELPER": tw.Inline(), "LAMBDA": tw.Inline()})
    kernel = kernel_of("g++", text, space, entry="squares<float, 2>")
    never, always = (kernel.inspect({"HELPER": each, "LAMBDA": each}) for each in (False, True))
    assert never.hints == always.hints == {"HELPER": True, "LAMBDA": True}
    assert always.resources["calls"] == ["square_root"] and "own::square" in never.resources["calls"]


CROWDED = """
KERNEL void BOUNDS squares(int n, volatile float *x) {
    float kept[200];
    SHARED
    #pragma GCC unroll 200
    #pragma unroll
    for (int i = 0; i < 200; i++) kept[i] = x[i];
    #pragma GCC unroll 200
    #pragma unroll
    for (int i = 0; i < 200; i++) x[i] = kept[199 - i];
}
"""


@pytest.mark.parametrize("target", ["gcc", "clang", "nvrtc", "gfx942"])
def test_spills_and_shared_memory_are_counted_in_bytes(target):
    is_gpu = target in ("nvrtc", "gfx942")
    shared = "__shared__ volatile float part[96]; part[n] = x[0]; x += (int)part[0] + threadIdx.x;"
    text = CROWDED.replace("BOUNDS", "__launch_bounds__(1024)" * is_gpu).replace("SHARED", shared * is_gpu)
    text = text.replace("#pragma GCC unroll 200" if is_gpu else "#pragma unroll", "")
    resources = kernel_of(target, text, tw.Space({"UNUSED": [0]})).inspect({"UNUSED": 0}).resources
    assert 200 <= resources["spills"] <= 1000 and 15 <= resources["registers"] <= 128
    assert resources["shared_memory"] == 384 * is_gpu


def test_a_problem_gives_constants_and_open_dtypes():
    text = "template <class T> void squares(int n, T *x) { x[0] *= x[N]; }"
    kernel = kernel_of("g++", text, constants=lambda problem: {"N": problem["n"]})
    assert "dPT_" in kernel.inspect(config(), {"n": 3, "x.dtype": "float64"}).assembly.replace("Evi", "")
    for problem, words in [
        (None, "Give `problem`, with n"),
        ({"n": 3}, r"such as x\.dtype=float32"),
        ({"m": 3}, "not in the key"),
        ({"n": 3, "x.dtype": "real"}, "dtype of the problem"),
        ([3], "A problem is a dict"),
    ]:
        with pytest.raises(tw.Error, match=words):
            kernel.inspect(config(), problem)


def test_what_cannot_be_inspected_is_refused():
    with pytest.raises(tw.Error, match="no assembly to inspect"):
        pacer().inspect({"COST": 1})
    with pytest.raises(tw.Error, match="0 is not an unroll count"):
        kernel_of("gcc").inspect(config(loop=0))
    with pytest.raises(tw.Error, match="lacks LOOP"):
        kernel_of("gcc").inspect({"HELPER": True})


def test_an_unknown_arch_cannot_be_inspected():
    with pytest.raises(tw.Error, match="cannot build for the arch 'gfx9'"):
        kernel_of("gfx9").inspect(config())


def test_an_op_inspects_the_solver_that_the_config_names():
    op = tw.Op("both", [kernel_of("gcc")])
    assert op.inspect({"solver": "squares", **config(False)}).resources["calls"] == ["square"]


@pytest.mark.usefixtures("primed")
def test_tuning_warns_once_of_an_idle_hint_and_times_no_binary_twice(spent):
    space = tw.Space({"HELPER": tw.Inline(), "LOOP": tw.Unroll([1, 4])})
    kernel = kernel_of("gcc", SQUARES.replace("square(x[i])", "x[i] + 2"), space)
    with pytest.warns(TunewellWarning) as caught:
        assert len(kernel.tune(64, ones()).measurements) == 6
        assert (spent("compiles"), spent("trials")) == (6, 2)
        kernel.tune(32, ones())
    assert [str(each.message).partition(" gave")[0] for each in caught] == [
        "The hint HELPER of squares had no effect: None and True and False"
    ]


@pytest.mark.usefixtures("primed")
def test_the_compiler_s_own_choice_may_equal_a_hint_s(spent):
    kernel = kernel_of("gcc", space=tw.Space({"HELPER": tw.Inline(), "LOOP": tw.Unroll([None])}))
    with warnings.catch_warnings(action="error"):
        kernel.tune(64, ones())
    assert spent("trials") == 2
