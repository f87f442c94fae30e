"""Ctrl-C leaves no tool running, at whichever moment it arrives."""

import os
import signal
import subprocess
import threading
import time

import pytest

from tunewell.core.children import end_group
from tunewell.toolchain.commands import in_parallel, run_command


def endless_tool():
    return run_command(["sleep", "300"], 300)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def started(monkeypatch):
    """The processes that start. Ctrl-C arrives while each runs, before its starter has been told its id."""
    processes, usual = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    class Interrupted(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            processes.append(self)
            press_ctrl_c()
            time.sleep(0.1)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    yield processes
    signal.signal(signal.SIGINT, usual)
    for process in processes:
        with process:
            if process.poll() is None:
                end_group(process.pid)


def beside_the_caller(job):
    """Runs `job` in another thread of `in_parallel`, while the calling thread waits in a job of its own."""

    def either():
        if threading.current_thread() is not threading.main_thread():
            return job()
        while True:
            time.sleep(0.01)

    in_parallel([either, either], 2)


@pytest.mark.parametrize(
    "run", [endless_tool, lambda: beside_the_caller(endless_tool)], ids=["caller", "thread"]
)
def test_a_tool_that_starts_as_ctrl_c_arrives_is_ended(started, run):
    with pytest.raises(KeyboardInterrupt):
        run()
    assert [process.wait(10) for process in started] == [-signal.SIGKILL]


def test_a_job_that_outlives_ctrl_c_starts_no_tool(started):
    is_interrupted, is_done = threading.Event(), threading.Event()

    def late():
        press_ctrl_c()
        is_interrupted.wait()
        endless_tool()
        is_done.set()

    with pytest.raises(KeyboardInterrupt):
        beside_the_caller(late)
    is_interrupted.set()
    assert is_done.wait(10)
    assert not started


def test_a_tool_that_passes_its_time_limit_is_ended_with_what_it_started(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    outcome = run_command(["sh", "-c", f"sleep 300 > {pipe} & wait"], 0.2)
    assert outcome.errors == "sh was stopped after 0.2 s"
    os.set_blocking(reader, True)
    with open(reader) as file:
        assert file.read() == ""  # It returns only once nobody holds the pipe.
