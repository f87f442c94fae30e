"""`tunewell run` as a stand-in for its command. tests/adoption has what it does to Triton."""

import os
import signal
import subprocess
import sys

import pytest
from projects import wait_until

from tunewell.cli.run_summary import Summary

TESTS = os.path.dirname(os.path.dirname(__file__))
RUN = [sys.executable, "-m", "tunewell", "run"]
# It counts the signals of one kind until its input ends.
COUNTING = """
import signal, sys
got = []
signal.signal(int(sys.argv[1]), lambda *_: (got.append(1), print("got", flush=True)))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(40 + len(got)))
print("ready", flush=True)
sys.stdin.read()
"""


def started(project, *words):
    process = subprocess.Popen(
        [*RUN, sys.executable, "-c", *map(str, words)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    project.enter_context(process)
    project.callback(process.kill)
    return process


def test_input_output_flags_and_status_are_the_commands():
    script = 'cat; echo "$@"; echo trouble >&2; exit 7'
    words = [*RUN, "sh", "-c", script, "sh", "--mode", "--help", "a b"]
    ran = subprocess.run(words, input="typed\n", capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (7, "typed\n--mode --help a b\n")
    assert ran.stderr.startswith("trouble\ntunewell: 0 kernels adopted. The program must launch")


def test_a_command_that_a_signal_ends_gives_a_shells_status(project):
    assert project.tunewell("run", "sh", "-c", "kill -TERM $$").status == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.kill, signal.SIGINT), (os.killpg, signal.SIGINT)]
)
def test_a_signal_reaches_the_command_once(project, send, number):
    process = started(project, COUNTING, int(number))
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    assert process.stdout.readline() == "got\n"
    process.send_signal(signal.SIGUSR2)
    assert process.wait(60) == 41


def test_the_command_does_not_outlive_a_killed_run(project):
    process = started(project, "import time; print(flush=True); time.sleep(200)")
    process.stdout.readline()
    process.kill()
    os.set_blocking(process.stdout.fileno(), False)
    wait_until(lambda: process.stdout.buffer.read() == b"")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no-such-program"], "'no-such-program' is not found"),
        (["./train.py"], "write `tunewell run python ./train.py`"),
        (["python train.py"], "each of its arguments as a word of its own"),
        (["--mode", "fast", "touch", "ran"], "must be one of tune"),
        (["--rules", "none.toml", "touch", "ran"], "none.toml: No such file"),
        (
            ["--rules", "rules.toml", "touch", "ran"],
            "[kernels.\"a.*\"]: there is no field 'buckets'. Did you",
        ),
    ],
)
def test_bad_input_is_an_error_before_the_command_starts(project, words, message):
    project.write("train.py", "")
    project.write("rules.toml", '[kernels."a.*"]\nbuckets = { n = "pow2" }')
    ran = project.tunewell("run", *words)
    assert ran.status == 2 and message in ran.err and not (project.folder / "ran").exists()


def test_the_summary_adds_up_all_processes_even_a_killed_one(project):
    project.write("rules.toml", '[kernels.paced]\nbudget = 3\n[kernels."other.*"]\nbudget = 1')
    project.write(
        "program.py",
        """
        import os, tunewell as tw
        from projects import pacer
        kernel = pacer()
        if not os.fork():
            kernel(1)
            os.kill(os.getpid(), 9)
        os.wait()
        kernel(2)
        with tw.options(mode="serve"):
            kernel(3)
        """,
    )
    lines = project.tunewell(
        "run", "--rules", "rules.toml", sys.executable, "program.py", PYTHONPATH=TESTS
    ).err
    assert "2 searches, 6 trials" in lines and "gain over the first config: 9.00x\n" in lines
    assert "missed: 1 problem of paced." in lines
    assert lines.endswith('  rules: "other.*" matched no kernel that was tuned or served\n')


def test_the_summary_names_what_was_rejected_left_and_given_up_for_equal_bits():
    def searched(name, time_ms, *rejected):
        times = {"seconds": 1, "time_ms": time_ms, "default_ms": 4}
        return {"event": "searched", "name": name, "problem": name, "rejected": rejected, **times}

    def reproduced(name, time_ms, repeats):
        times = {"time_ms": time_ms, "fastest_ms": 1}
        return {"event": "reproduced", "name": name, "problem": name, "repeats": repeats, **times}

    events = [
        *(searched("a", 1, "wrong_result", "crash", "crash"), searched("b", 4)),
        *(reproduced("a", 1, True), reproduced("a", 1, True), reproduced("b", 4, False)),
        {"event": "missed", "name": "a", "problem": "a"},  # It was then tuned in the background.
        *({"event": "left", "name": f"k{at:02}", "reason": "it waits"} for at in range(12)),
    ]
    lines = list(Summary([]).lines(events))
    assert lines[1:6] == [
        "  gain over the first config: 2.00x on average, and 4.00x at most, for a",
        "  cost of `reproducible`, as time over the fastest config's: "
        "2.00x on average, and 4.00x at most, for b",
        "  not reproducible, since the first config does not repeat itself: b",
        "  rejected: 3 configs of a (2 crash, 1 wrong_result)",
        "  not adopted: k00: it waits",
    ]
    assert lines[-1] == "  and 2 more like these"


def test_a_rule_that_does_not_fit_its_kernel_is_repeated_in_the_summary(project):
    project.write("rules.toml", '[kernels.paced]\nscratch = ["nothing"]')
    words = ["--rules", "rules.toml", sys.executable, "-c", "from projects import pacer; pacer()(1)"]
    ran = project.tunewell("run", *words, PYTHONPATH=TESTS)
    heading, cause = ran.err.splitlines()[-2:]
    assert (ran.status, heading) == (1, "tunewell: 0 kernels adopted")
    assert cause.startswith("  rules: ") and "`scratch` names 'nothing', which is no argument" in cause
