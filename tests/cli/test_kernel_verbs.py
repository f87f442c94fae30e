import subprocess

import pytest
from fake_clock import TAKES
from projects import ANSWER, CALL_ANSWER

from tunewell.cli.main import VERBS
from tunewell.core.device import host_device

pytestmark = pytest.mark.usefixtures("primed")

SERVER = """
import numpy as np, tunewell as tw
def function(n, x, *, scale=1.0, V):
    with open("seen", "a") as file: print(n, type(x).__name__, x.shape, x.strides, x.dtype, scale, file=file)
one = tw.Space({"V": [0]})
floats = tw.Kernel("floats", tw.Python(function), space=one, key=["n"], bucket={"n": tw.pow2})
indices = tw.Kernel("indices", tw.Python(function), space=one, key=["n"])
"""


def test_tune_then_show(project):
    project.with_answer().write("sizes.csv", "\ufeffMy sizes\r\n\r\nN;note\r\n1000;a\r\n;\r\n64;b\r\n")
    assert "no decisions" in project.tunewell("show").out and project.tunewell("show", "--json").json == []
    ran = project.tunewell(
        "tune", "kernels.py:answer", "--problem", "n=64", "--problems", "sizes.csv", TUNEWELL_MODE="strict"
    )
    assert (ran.status, ran.err, ran.out.count("tried all 3 configs"), ran.out.count("already stored")) == (
        0,
        "",
        2,
        1,
    )
    shown = project.tunewell("show", "--json").json
    assert [(each["kernel"], each["device"], each["problem"], each["config"]) for each in shown] == [
        ("answer", host_device().key, {"n": n}, {"DELAY": 0}) for n in (64, 1000)
    ]
    assert all(each["time_ms"] > 0 and each["checked"] == "default" for each in shown)
    assert project.tunewell("show", "--kernel", "other", "--json").json == []
    again = project.tunewell("tune", "kernels:answer", "--problem", "n=64", "--again", "--json").json
    assert [each["origin"] for each in again] == ["tuned"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune", "Name a KERNEL"),
        ("tune kernels.py", "FILE.py:NAME"),
        ("tune absent.py:answer", "no file absent.py"),
        ("tune absent:answer", "cannot be imported"),
        ("tune kernels.py:answr", "Did you mean 'answer'"),
        ("tune kernels.py:answer", "--problem n=64"),
        ("tune kernels.py:answer --problem m=1", "'m' is not in the key"),
        ("tune kernels.py:answer --problem n=x", "must be a number"),
        ("tune kernels.py:answer --problems absent.csv", "no such file"),
        ("tune server.py:floats --problem n=1", "inputs="),
        ("tune --misses absent.log --module kernels", "no such file"),
        ("explain server.py:floats", "lacks n"),
        ("show absent.json", "no such file"),
        ("show kernels.py", "kernels.py"),
        ("export kernels.py:answer -o out.h", "tunewell tune"),
        ("export server.py:floats -o out.h", "not a compiled kernel"),
        ("bundle -o out.zip", "no decisions"),
    ],
)
def test_wrong_usage_is_one_clear_line_and_status_2(project, words, message):
    project.with_answer().write("server.py", SERVER)
    ran = project.tunewell(*words.split())
    assert (ran.status, ran.err.count("\n")) == (2, 1) and message in ran.err


def test_a_problem_that_cannot_be_tuned_is_a_finding_and_the_rest_go_on(project):
    project.with_answer("(n == 2 ? (__builtin_trap(), 0) : 1)")
    ran = project.tunewell("tune", "kernels.py:answer", "--problem", "n=2", "--problem", "n=3", "--json")
    assert (ran.status, [each["problem"] for each in ran.json]) == (1, [{"n": 3}])
    assert "crash (3)" in ran.err


def test_f13_misses_are_listed_and_tuned_from_a_log_or_a_home(project):
    project.write("server.py", SERVER)
    serve = """
        import logging; logging.basicConfig(filename="plain.log", format="%(asctime)s {x} %(message)s [end]")
        from server import *
        for n in map(int, sys.argv[1:]): floats(n, np.zeros((4, 6), "f2").T[::2], scale=0.5)
        indices(1, np.arange(3)); say()
    """
    assert [
        project.python(serve, *sizes, TUNEWELL_MODE="serve")["trials"] for sizes in ([3, 100], [100])
    ] == [0, 0]
    with (project.folder / "plain.log").open("a") as log:
        log.write('unrelated\n{"tunewell_miss": 1, "kernel": "cut sho\n')
    for place in project.home, "plain.log":
        listed = project.tunewell("show", "--misses", place, "--json")
        assert [(each["kernel"], each["problem"]["n"], each["times"]) for each in listed.json] == [
            ("floats", 128, 2),
            ("indices", 1, 2),
            ("floats", 4, 1),
        ]
    assert "plain.log: line 7" in listed.err
    assert "The misses come from: server" in project.tunewell("tune", "--misses", "plain.log").err
    served = set((project.folder / "seen").read_text().splitlines())
    ran = project.tunewell("tune", "--misses", "plain.log", "--module", "server", "--json")
    assert (ran.status, [each["problem"]["n"] for each in ran.json]) == (1, [128, 4])
    assert "indices needs `inputs=`" in ran.err
    assert set((project.folder / "seen").read_text().splitlines()) == served
    assert (
        "NotTuned: Nothing usable is stored for indices"
        in project.python(serve, 3, 100, TUNEWELL_MODE="strict").err
    )


def test_explain_names_the_rung_and_each_part_that_differs(project):
    def explained(n=1, **environment):
        found = project.tunewell(
            "explain", "kernels.py:answer", "--problem", f"n={n}", "--json", **environment
        ).json
        return found["origin"], [each["differences"] for each in found["near_misses"]]

    project.with_answer().python(
        CALL_ANSWER, CC=(old := project.compiler('[ "$1" = --version ] && echo "gcc (Old) 12.2.0" && exit'))
    )
    new = project.compiler('[ "$1" = --version ] && echo "gcc (New) 13.1.0" && exit', name="newcc")
    before = sorted(project.home.rglob("*"))
    assert explained(CC=old) == ("stored", [])
    assert explained(CC=new) == ("tuned", [["compiler: gcc 12.2.0, now gcc 13.1.0"]])
    assert explained(2, CC=old, TUNEWELL_MODE="serve") == ("nearest", [["problem: n=1, now n=2"]])
    project.with_answer(43, keywords=', flags=["-O2"]').write("answer.c", ANSWER + "int other;")
    project.write(
        "kernels.py",
        (project.folder / "kernels.py")
        .read_text()
        .replace("[2, 0, 1]", "[2, 1]")
        .replace("inputs=", "work="),
    )
    assert explained(CC=old, TUNEWELL_MODE="strict") == (
        None,
        [
            [
                "source: its text has changed",
                "source: the header inner.h has changed",
                "flags: none, now -O2",
                "space: DELAY was 0, 1, 2, now 1, 2",
                "config: not in today's space",
            ]
        ],
    )
    text = project.tunewell(
        "explain", "kernels.py:answer", "--problem", "n=1", CC=new, TUNEWELL_MODE="serve"
    ).out
    assert "Answer: inherited, DELAY=1" in text and "compiler: gcc 12.2.0, now gcc 13.1.0" in text
    assert sorted(project.home.rglob("*")) == before


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("g++", marks=pytest.mark.needs("g++"))])
def test_a_program_builds_with_the_exported_winners(project, compiler):
    project.write(
        "pick.c",
        TAKES
        + """
        static HELPER int size(void) { return SIZE; }
        int pick(long n) {
            volatile int sink = 0;
            takes(TILE == SIZE ? 0.01 : 1);
            LOOP
            for (int i = 0; i < n; i++) sink = sink + 1;
            return 1000 * TILE + size();
        }
    """,
    )
    project.write(
        "kernels.py",
        """
        import tunewell as tw
        pick = tw.Kernel(
            "pick */ it", tw.C("pick.c", entry="pick", constants=lambda problem: {"SIZE": problem["n"]}),
            space=tw.Space({"TILE": [3, 16], "HELPER": tw.Inline(), "LOOP": tw.Unroll([2])},
                           where="HELPER is False"),
            key=["n"],
            bucket={"n": tw.pow2}, check=False, inputs=lambda problem: (problem["n"],))
    """,
    )
    project.write(
        "main.c",
        '#include <stdio.h>\n#include "tuned.h"\n#include "pick.c"\n'
        'int main(void) { printf("%d", pick(1)); }',
    )
    project.tunewell("tune", "kernels.py:pick", "--problem", "n=16", "--problem", "n=3")

    def built(*flags):
        subprocess.run(
            [compiler, "-O2", "-Wall", "-Werror", *flags, "main.c", "-o", "main"],
            cwd=project.folder,
            check=True,
        )
        return subprocess.run([project.folder / "main"], capture_output=True, text=True, check=True).stdout

    assert project.tunewell("export", "kernels.py:pick", "-o", "tuned.h").status == 0
    assert (built(), built("-DPICK_IT_PROBLEM=PICK_IT_N_3")) == ("16016", "3003")
    assert project.tunewell("export", "kernels.py:pick", "-o", "tuned.h", "--problem", "n=4").status == 0
    assert built() == "3004"


@pytest.mark.real_time
@pytest.mark.usefixtures("real_clock")
def test_the_demo_tunes_once_and_shows_three_speeds(project):
    cold = project.tunewell("demo", "--size", 96, "--json").json
    assert (cold["origin"], cold["compiles"] > 5, list(cold["gflops"])) == (
        "tuned",
        True,
        ["default", "tuned", "NumPy's BLAS"],
    )
    again = project.tunewell("demo", "--size", 96).out
    assert "0 compiles and 0 trials" in again and "GFLOP/s" in again and "-bound" in again
    assert project.tunewell("show", "--json").json[0]["roofline"]["bound"] == "arithmetic"
    peaks = project.tunewell("peaks", "--json", PATH="").json
    assert (
        peaks["gflops"]["float32"] > peaks["gflops"]["float64"] > 0
        and peaks["bandwidth"][-1]["level"] == "memory"
    )


def test_peaks_of_a_runtime_that_is_not_here_name_the_cause(project):
    ran = project.tunewell("peaks", "--runtime", "hip", HIP_VISIBLE_DEVICES="-1")
    assert ran.status == 2 and "HIP cannot run here" in ran.err


@pytest.mark.needs("gfortran", "pocl")
def test_doctor_says_what_works_and_what_to_do(project):
    rows = project.tunewell("doctor", "--json").json
    assert {each["status"] for each in rows if each["check"] not in ("CUDA", "HIP")} == {"ok"}
    assert {"OpenCL", "CUDA", "HIP", "Triton"} <= {each["check"] for each in rows}
    ran = project.tunewell("doctor", "--json", PATH="")
    assert ran.status == 0 and "Install gcc or clang" in next(
        each["detail"] for each in ran.json if each["check"] == "C"
    )
    ran = project.tunewell("doctor", PATH="", TUNEWELL_HOME="/proc/nowhere")
    assert ran.status == 1 and "TUNEWELL_HOME" in ran.out


def test_each_verb_has_help_with_an_example(capsys):
    from tunewell.cli.main import main

    for verb in VERBS:
        with pytest.raises(SystemExit, match="0"):
            main([verb, "--help"])
        assert f"tunewell {verb}" in capsys.readouterr().out.partition("Example")[2]


def test_tune_refuses_to_work_for_nothing(project):
    project.with_answer()
    for store in "/proc/nowhere.db", "results.csv":
        ran = project.tunewell("tune", "kernels.py:answer", "--problem", "n=1", TUNEWELL_STORE=store)
        assert ran.status == 2 and store in ran.err
    project.write("kernels.py", (project.folder / "kernels.py").read_text().replace('problem["n"]', "7"))
    ran = project.tunewell("tune", "kernels.py:answer", "--problem", "n=1")
    assert ran.status == 2 and "made arguments with n=7" in ran.err


def test_export_overwrites_only_a_header(project):
    project.with_answer().python(CALL_ANSWER)
    kept = project.write("results.json", "mine")
    assert (project.tunewell("export", "kernels.py:answer", "-o", kept).status, kept.read_text()) == (
        2,
        "mine",
    )
