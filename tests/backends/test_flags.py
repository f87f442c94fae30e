"""`tw.Flags`, in every compiled language."""

import subprocess

import fake_gpu
import numpy as np
import pytest
from projects import ones, statuses
from tools import need

import tunewell as tw

pytestmark = pytest.mark.usefixtures("primed")

BODY = "\n#ifndef FACTOR\n#define FACTOR 2\n#endif\n"
ON_A_GPU = BODY + "%s void scale(%s float *y) { y[%s] *= FACTOR; }"
CUDA, LAUNCH = ON_A_GPU % ("__global__", "", "threadIdx.x"), {"grid": 1, "block": 8}
C = BODY + "void scale(float *y) { for (int i = 0; i < 8; i++) y[i] *= FACTOR; }"
SOURCES = {
    "gcc": lambda: tw.C(C),
    "g++": lambda: tw.C(C, compiler="g++"),
    "gfortran": lambda: tw.Fortran(BODY + "subroutine scale(y) bind(c)\nreal y(8)\ny = y * FACTOR\nend"),
    "pocl": lambda: tw.OpenCL(ON_A_GPU % ("__kernel", "__global", "get_global_id(0)"), **LAUNCH),
    "cuda": lambda: tw.CUDA(fake_gpu.runnable(CUDA), **LAUNCH),
    "clang-22": lambda: tw.HIP(fake_gpu.runnable(CUDA), **LAUNCH),
}


@pytest.mark.parametrize("tool", SOURCES)
def test_flags_reach_the_binary_are_checked_and_are_timed_once_if_they_change_nothing(
    tool, monkeypatch, spent
):
    need(*{tool} - {"gcc", "cuda"})
    if tool in ("cuda", "clang-22"):
        fake_gpu.install(monkeypatch)
    choices = [None, "-DIDLE=1 -DOTHER", "-DFACTOR=3", "--no-such-flag"]
    scale = tw.Kernel("scale", SOURCES[tool](), space=tw.Space({"F": tw.Flags(choices)}))
    found = statuses(scale.resolve(ones(8)), "F")
    assert [found[each] for each in choices] == ["ok", "ok", "wrong_result", "compile_error"]
    assert (spent("compiles"), spent("trials")) == (3, 2)
    scale.run({"F": "-DFACTOR=3"}, y := ones(8))
    assert (y == 3).all()
    with pytest.raises(tw.Error, match="no value of the flags F"):
        scale.run({"F": "-DFACTOR=4"}, y)


@pytest.mark.parametrize("choices", ["-O2", 3, [2], ["-DX='open"], [[1]], ["a\0"]])
def test_what_is_no_list_of_flags_is_refused(choices):
    with pytest.raises(tw.Error, match=r"tw\.Flags"):
        tw.Flags(choices)


def test_a_choice_cannot_change_the_language_or_the_architecture():
    for source, flag in (tw.C(C), "-x c++"), (tw.CUDA(CUDA, arch="sm_90", **LAUNCH), "-arch=sm_80"):
        with pytest.raises(tw.Error, match=r"language|architecture"):
            tw.Kernel("scale", source, space=tw.Space({"F": tw.Flags([None, flag])})).inspect({"F": None})


def test_inspect_shows_the_code_under_the_flags_of_several_parameters():
    space = tw.Space({"LEVEL": tw.Flags([None, "-O0"]), "MORE": tw.Flags([["-Wall", "-Wextra"]])})
    scale = tw.Kernel("scale", tw.C(C), space=space)
    quick, slow = (scale.inspect({"LEVEL": each, "MORE": "-Wall -Wextra"}) for each in (None, "-O0"))
    assert quick.assembly != slow.assembly and slow.hints == {"LEVEL": True, "MORE": False}


KERNELS = """
import tunewell as tw
space = tw.Space({{"F": tw.Flags({choices!r}), "SHIFT": [1]}})
value = tw.Kernel("value", tw.C("value.c"), space=space, key=["n"], inputs=lambda problem: (problem["n"],))
"""
VALUE = "int value(int n) { return VALUE + SHIFT; }\n"
CALL = "from kernels import value; say(value(1))"


def test_a_header_that_only_a_choice_finds_counts_and_a_stored_choice_is_never_used_as_flags(project):
    project.write("value.c", "#include <chosen.h>\n" + VALUE)
    project.write("kernels.py", KERNELS.format(choices=["-Ione"]))
    for number in 1, 2:
        project.write("one/chosen.h", f"#define VALUE {number}\n")
        assert project.python(CALL)["value"] == number + 1
    project.write("two/chosen.h", "#define VALUE 7\n")
    project.write("kernels.py", KERNELS.format(choices=["-Itwo"]))
    assert project.python(CALL, TUNEWELL_MODE="serve")["value"] == 8


def test_the_winner_s_flags_reach_a_bundle_a_header_and_a_response_file(project):
    project.write("value.c", VALUE)
    project.write("kernels.py", KERNELS.format(choices=[None, """-O1 '-DVALUE=(sizeof "a b")'"""]))
    assert project.python(CALL)["value"] == 5
    for words in (
        ["bundle", "-o", "b.zip"],
        *(["export", "kernels.py:value", "-o", f"v.{e}"] for e in ("h", "rsp")),
    ):
        assert project.tunewell(*words).status == 0
    elsewhere = {"TUNEWELL_HOME": project.folder / "empty", "CC": "absent", "TUNEWELL_MODE": "strict"}
    assert project.python(CALL, TUNEWELL_DATABASES="b.zip", **elsewhere)["value"] == 5
    assert "#define VALUE_FLAGS \"-O3 -march=native -O1 '-DVALUE" in (project.folder / "v.h").read_text()
    project.write("main.c", "int value(int);\nint main(void) { return value(1); }")
    subprocess.run(["cc", "@v.rsp", "value.c", "main.c"], cwd=project.folder, check=True)
    assert subprocess.run([project.folder / "a.out"]).returncode == 5
    assert project.tunewell("tune", "kernels.py:value", "--problem", "n=2").status == 0
    assert "--problem" in project.tunewell("export", "kernels.py:value", "-o", "v.rsp").err


def test_fast_math_that_loses_a_compensated_sum_is_refused():
    text = """
    float total(long n, const float *x) {
        float sum = 0, lost = 0;
        for (long i = 0; i < n; i++) {
            float term = x[i] - lost, next = sum + term;
            lost = (next - sum) - term, sum = next;
        }
        return lost;
    }"""
    total = tw.Kernel("total", tw.C(text), space=tw.Space({"F": tw.Flags([None, "-ffast-math"])}))
    decision = total.resolve(2, np.array([1e8, 1], "f4"))
    assert statuses(decision, "F") == {None: "ok", "-ffast-math": "wrong_result"}
