import os
import signal
import threading
import time
from pathlib import Path

import pytest
from fake_clock import TAKES
from projects import finish, ones, statuses, wait_until

import tunewell as tw
from tunewell.catalog.open import open_database

pytestmark = pytest.mark.usefixtures("primed")

HAZARDS = (
    TAKES
    + """
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#if MODE == 1
#error this tile is too large
#endif
void risky(float *y) {
    takes(MODE ? 1 : 0.01);
    if (MODE == 2) *(volatile int *)0 = 1;
    if (MODE == 3) assert(!"the tile fits");
    if (MODE == 4) {
        FILE *file = fopen(getenv("MARK"), "w");
        fprintf(file, "%d", getpid()), fclose(file);
        for (;;) {}
    }
    if (MODE == 5) exit(0);
    if (MODE == 6) { volatile char big[1L << 30]; big[0] = 1; }
    if (MODE == 7) raise(SIGKILL);
    if (MODE == 8) for (int i = 0; i < 20000; i++) { puts("noise"); fputs("noise", stderr); }
    y[0] = 2;
}
"""
)
HANG = """
    tw.Kernel("risky", tw.C("risky.c"), space=tw.Space({"MODE": [4, 0]}))(np.ones(1, "f4"))
"""


def risky(modes, **options):
    return tw.Kernel("risky", tw.C(HAZARDS), space=tw.Space({"MODE": modes}), **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.real_time
def test_f27_f28_each_bad_candidate_is_only_a_status(monkeypatch, tmp_path, home, capfd):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    decision = risky([1, 2, 3, 4, 5, 6, 8, 0], timeout=1.5).resolve(ones(1))
    expected = {
        1: "compile_error",
        2: "crash",
        3: "crash",
        4: "timeout",
        5: "crash",
        6: "crash",
        8: "ok",
        0: "ok",
    }
    assert (decision.config, statuses(decision, "MODE")) == ({"MODE": 0}, expected)
    assert {each.config["MODE"]: each.status for each in open_database(home).measurements()} == expected
    assert "the tile fits" in decision.measurements[2].reason
    assert not is_running(int((tmp_path / "mark").read_text()))
    assert capfd.readouterr() == ("", "")


def test_f27_when_all_fail_one_error_groups_the_causes_and_no_winner_is_stored(home):
    with pytest.raises(
        tw.TuningError, match=r"(?s)compile_error \(1\).*too large.*crash \(2\).*Segmentation"
    ):
        risky([1, 2, 5])(ones(1))
    assert not list(open_database(home).decisions())


def test_a_config_that_the_compiler_rejects_is_not_compiled_again_for_another_shape(project):
    kernel = tw.Kernel(
        "risky", tw.C(HAZARDS, compiler=project.compiler()), space=tw.Space({"MODE": [1, 0]}), key=["y"]
    )
    assert [statuses(kernel.resolve(ones(n)), "MODE")[1] for n in (1, 2)] == ["compile_error"] * 2
    assert len(project.compiled()) == 2


def test_f14_a_worker_that_is_killed_marks_nothing_and_the_config_gets_a_second_chance(project):
    project.write("risky.c", HAZARDS)
    code = """
        kernel = tw.Kernel("risky", tw.C("risky.c"), space=tw.Space({"MODE": [7, 0]}))
        say(kernel.resolve(np.ones(1, "f4")).origin)
    """
    runs = [project.python(code) for _ in range(3)]
    assert [(each["value"], each["trials"]) for each in runs] == [("tuned", 2), ("tuned", 1), ("stored", 0)]
    assert {each.config["MODE"] for each in open_database(project.home).measurements()} == {0}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_f28_the_worker_goes_with_its_parent(project, ending):
    project.write("risky.c", HAZARDS)
    mark = project.folder / "mark"
    process = project.start(
        "    import signal; signal.signal(2, signal.default_int_handler)" + HANG, MARK=mark
    )
    worker = int(wait_until(lambda: mark.exists() and mark.read_text()))
    process.send_signal(ending)
    assert finish(process, 20).status == -ending
    wait_until(lambda: not is_running(worker), 10)


def test_f28_ctrl_c_ends_the_compilers_too(project):
    project.write("risky.c", HAZARDS)
    stub = project.compiler(f'case "$*" in *-DMODE*) echo $$ >> {project.folder}/pids; sleep 300;; esac')
    process = project.start("    import signal; signal.signal(2, signal.default_int_handler)" + HANG, CC=stub)
    wait_until((project.folder / "pids").exists)
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, 20).err
    wait_until(lambda: not any(map(is_running, (project.folder / "pids").read_text().split())), 10)


def test_a_script_needs_no_main_guard_and_is_silent_in_a_pipe(project):
    project.write("risky.c", HAZARDS)
    script = project.write(
        "script.py",
        """
        import numpy as np, tunewell as tw
        print("ran")
        tw.Kernel("risky", tw.C("risky.c"), space=tw.Space({"MODE": [2, 0]}))(np.ones(1, "f4"))
    """,
    )
    assert finish(project._start(["-W", "error", script], {})) == (0, "ran\n", "")


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.real_time
def test_f27_python_candidates_that_raise_exit_or_hang(in_thread):
    def function(*, MODE):
        while MODE == "hang":
            try:  # noqa: SIM105
                time.sleep(0.01)
            except Exception:
                pass
        if error := {
            "raise": LookupError("no such tile"),
            "exit": SystemExit(1),
            "memory": MemoryError(),
        }.get(MODE):
            raise error

    kernel = tw.Kernel(
        "k",
        tw.Python(function),
        space=tw.Space({"MODE": ["raise", "hang", "exit", "memory", "fine"]}),
        timeout=1,
    )
    found = []
    thread = threading.Thread(target=lambda: found.append(kernel.resolve()))
    (thread.start(), thread.join()) if in_thread else thread.run()
    assert statuses(found[0], "MODE") == {
        "raise": "launch_error",
        "hang": "timeout",
        "exit": "launch_error",
        "fine": "ok",
    }
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


LIMITED = """
    import resource
    text = "void first(const float *x, float *y) { y[0] = x[0] + 1 + 0 * MODE; }"
    shared = {"space": tw.Space({"MODE": [0, 1]}), "reference": lambda x, y: {"y": np.r_[x[:1] + 1, y[1:]]}}
    tw.Kernel("first", tw.C(text), **shared)(np.ones(1, "f4"), np.ones(1, "f4"))
    kernel = tw.Kernel("again", tw.C(text, entry="first"), **shared)
    huge, small = np.zeros(100_000_000, "f4"), np.zeros(1, "f4")
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000, resource.getrlimit(resource.RLIMIT_AS)[1]))
    arguments = (huge, small) if sys.argv[1] == "input" else (small, huge)
    kernel(*arguments)
    say([float(arguments[1][0]), kernel.resolve(*arguments).origin])
"""


def test_f14_a_huge_input_needs_no_second_copy_and_a_huge_output_does_not_fail_the_call(project):
    ran = project.python(LIMITED, "output")
    assert (ran["value"][0], ran.warnings) == (1, 1)
    assert not list(open_database(project.home).measurements("again"))
    ran = project.python(LIMITED, "input")
    assert (ran["value"], ran.warnings) == ([1, "stored"], 0)


def test_no_descriptor_is_leaked():
    kernel = risky([2, 0], key=["y"])
    kernel(ones(1))
    before = len(os.listdir("/proc/self/fd"))
    for n in range(2, 6):
        kernel(ones(n))
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.real_time
def test_seconds_cuts_off_a_hang_without_calling_it_a_timeout(monkeypatch, tmp_path):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    kernel = risky([0, 4], seconds=2, timeout=200)
    assert statuses(kernel.resolve(ones(1)), "MODE") == {0: "ok"}


def test_a_worker_has_every_core_after_openmp_has_pinned_the_caller(project):
    ran = project.python("""
        from tunewell.core.device import usable_cpus
        from tunewell.measure.executors import Worker
        cores = list(usable_cpus())
        os.sched_setaffinity(0, cores[:1])
        say(sorted(os.sched_getaffinity(Worker().process.pid)) == cores)
    """)
    assert ran["value"]
