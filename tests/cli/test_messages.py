"""What the command says when text is odd, a write fails, or Ctrl-C is pressed."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from databases import decided, measured, sample, tunewell, written

from tunewell.backends.native.header import Winner, header
from tunewell.backends.protocol import Recipe
from tunewell.cli.common import tell
from tunewell.core.errors import warn_once

FORGED = "x\nerror: forged\r\x1b[2K\u2028"


@pytest.mark.parametrize(
    "verb", ["merge", "diff", "show", "validate", "prune", "bundle", "convert", "missing"]
)
def test_a_line_break_in_a_name_or_value_starts_no_line(tmp_path, verb):
    odd = {"kernel": FORGED, "device": FORGED, "problem": {FORGED: FORGED}}
    a, b = (
        written(tmp_path / f"{FORGED}{n}.json", [decided(config={"B": FORGED * n}, **odd)]) for n in (1, 2)
    )
    words = {
        "merge": ["merge", a, b, "-o", tmp_path / f"{FORGED}.db"],
        "diff": ["diff", a, b],
        "prune": ["prune", a, "--older-than", "1s"],
        "bundle": ["bundle", a, "-o", tmp_path / f"{FORGED}.zip"],
        "convert": ["convert", a, tmp_path / f"{FORGED}.what"],
        "missing": ["explain", f"{tmp_path}/{FORGED}.py:kernel"],
    }.get(verb, [verb, a])
    _, out, err = tunewell(*words)
    assert "forged" in out + err
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert not any(line.strip().startswith("error: forged") for line in (out + err).split("\n"))


def test_a_letter_that_the_locale_lacks_is_spelt_out(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tunewell",
        "show",
        written(tmp_path / "a.json", [decided(kernel="café")]),
    ]
    assert b"caf\\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_warning_is_one_line_and_a_quote_is_marked(capsys):
    with pytest.warns(UserWarning, match=r"^a\\nb$"):
        warn_once("topic", "a\nb")
    tell("error: It says:\nerror: no", quotes=True)
    assert capsys.readouterr().err == "error: It says:\n  | error: no\n"


@pytest.mark.parametrize("text", ["a\\", "a\\ ", "a??/", "a /* b", "a /*/", "a // b\\", '"/*"'])
def test_a_value_in_a_header_leaves_the_next_line_alone(text):
    source = header("k\\", "d\\", [Winner({"n": text}, Recipe([f"A={text}", "B=2"], (), [text], False))])
    source += "#if B != 2\n#error swallowed\n#endif\nA end\n"
    done = subprocess.run(
        ["cc", "-std=c11", "-E", "-P", "-xc", "-"], input=source, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    expected = {"a\\ ": "a\\", "a??/": "a\\", "a /* b": "a", "a /*/": "a", "a // b\\": "a"}.get(text, text)
    assert done.stdout.split() == [expected, "end"]


@pytest.mark.parametrize(
    "words",
    [
        *(["convert", "in.json", name] for name in ("out.json", "out.db", "out.csv.gz", "out")),
        ["bundle", "in.json", "-o", "out.zip"],
        ["prune", "--older-than", "1d", "--keep-decisions", "in.json"],
    ],
    ids=" ".join,
)
def test_a_failed_write_names_its_file_and_cause(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    path = written(tmp_path / "in.json", [*sample(), measured(taken="2001-01-01T00:00:00.000Z")])
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        ran = tunewell(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert f"{words[-1]}: " in ran.err and ("File too large" in ran.err or "limit on file size" in ran.err)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_failed_write_of_the_output_says_so(tmp_path):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tunewell", "show", written(tmp_path / "a.json", sample())]
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert ran.stderr.startswith("error: standard output: No space left on device.")


def test_a_reader_that_has_gone_does_not_hide_a_finding(tmp_path):
    paths = [written(tmp_path / f"{n}.json", [decided(block=n)]) for n in (1, 2)]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as gone:
        command = [sys.executable, "-m", "tunewell", "diff", *paths]
        ran = subprocess.run(command, stdout=gone, stderr=subprocess.PIPE)
    assert (ran.returncode, ran.stderr) == (1, b"")


PRESSING = """
import atexit, os, runpy, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def press():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(30)
def as_another_error():
    try:
        press()
    except KeyboardInterrupt as error:
        raise ImportError("The extension failed to load.") from error
def in_a_finalizer():
    type("Doomed", (), {"__del__": lambda self: press()})()
    time.sleep(30)
    os._exit(3)
moment, action = sys.argv.pop(1), globals()[sys.argv.pop(1)]
def hear(event, details):
    global moment
    if event in ("import", "open") and str(details[0]).endswith(moment):
        moment = ()
        action()
sys.addaudithook(hear)
if moment == "exit":
    moment = ()
    atexit.register(action)
runpy.run_module("tunewell", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("moment", "action"),
    [
        ("tunewell.cli.main", "press"),
        ("tunewell.cli.interrupts", "press"),
        ("typer", "as_another_error"),
        ("a.json", "as_another_error"),
        ("a.json", "in_a_finalizer"),
        ("exit", "press"),
    ],
)
def test_ctrl_c_shows_no_traceback(tmp_path, moment, action):
    command = [sys.executable, "-c", PRESSING, moment, action, "show", written(tmp_path / "a.json", sample())]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.strip()) == (130, "")


def test_a_background_job_still_ignores_ctrl_c(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(
        [sys.executable, "-m", "tunewell", "show", pipe],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    ) as child:
        with open(pipe, "w") as file:
            child.send_signal(signal.SIGINT)
            file.write("config.B,time_ms\n7,1\n")
        assert b"B=7" in child.communicate()[0]
