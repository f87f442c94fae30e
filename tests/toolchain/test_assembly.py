"""The readers of assembly, on real output for other processors and on any text."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewell.toolchain.assembly.hints import marked_functions
from tunewell.toolchain.assembly.output import INDIRECT, Output, plain_name

CALLER = """
float outside(float), last(float), unreached(float);
__attribute__((noinline)) static float inner(float x) { return outside(x) * 2; }
float kernel(float x, float (*given)(float)) { return last(given(inner(x)) * x); }
float other(float x) { return unreached(x) + 1; }
"""


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "aarch64-linux-gnu"])
@pytest.mark.needs("clang-22")
def test_calls_are_followed_from_the_kernel_alone(target):
    command = ["clang-22", f"--target={target}", "-O2", "-fPIC", "-S", "-x", "c", "-", "-o", "-"]
    assembly = subprocess.run(command, input=CALLER, capture_output=True, text=True, check=True).stdout
    resources = Output(assembly, "kernel", "").resources()
    assert resources["calls"] == [INDIRECT, "inner", "last", "outside"]
    assert resources["registers"] > 0 and resources["spills"] > 0


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("square", "square"),
        ("square.constprop.0", "square"),
        ("_ZL6squaref.isra.0", "square"),
        ("_ZN2ns6squareIfEET_S1_", "ns::square"),
        ("_ZN12_GLOBAL__N_12anEf", "an"),
        ("_ZN33_INTERNAL_9ecd4a71_4_a_cu__Z3reci2sqEf", "sq"),
        ("_ZNK3VecIfEclEi", "Vec::operator"),
        ("_ZN3VecltERKS_", "Vec::operator"),
        ("_ZN3Vec9operatorsEv", "Vec::operators"),
        ("_Znothing", "_Znothing"),
        ("my_Z1fv", "my_Z1fv"),
    ],
)
def test_a_symbol_has_a_plain_name(symbol, name):
    assert plain_name(symbol) == name


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("static H float f(float x){return g(x);}", {"f"}),
        ('H __attribute__((target("avx"))) static\nVec<int> ns::f (int(*g)(int));float H h(){}', {"f", "h"}),
        ("#define FN static H\nFN int f(){}int g(){}", {"f"}),
        ("struct A{H bool operator()(int)const{}};", {"operator"}),
        ("#ifndef H\n#define H\n#endif\nint HH(int H2){}", set()),
        ("auto f = [](int x) H {return g(x);};", set()),
    ],
)
def test_the_marked_functions_are_found(text, names):
    assert marked_functions("H", [text]) == names


WORDS = [
    "f:",
    "\n",
    "\t",
    "call ",
    "f",
    ".entry f\n{\n",
    "\n}\n",
    ".target sm_90",
    ".amdgcn_target",
    ";",
    "(",
    "_Z",
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS) | st.sampled_from("ab1 .,:#@%{})")).map("".join))
def test_any_text_can_be_read(text):
    assert set(Output(text, "f", text).resources()) == {"registers", "spills", "shared_memory", "calls"}
    assert all(name in text for name in marked_functions("f", [text]))
