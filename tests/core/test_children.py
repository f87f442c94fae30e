import os
import signal

import pytest

from tunewell.core.children import Child, Died

ECHO = """
import os, sys, time
def serve(channel):
    while True:
        message, files = channel.receive()
        if message == "hang":
            time.sleep(300)
        if message == "exit":
            sys.exit("no more")
        if message == "abort":
            os.abort()
        channel.send((message, [os.read(file, 9) for file in files]))
"""


@pytest.fixture(params=[True, False], ids=["bare", "with site"])
def child(project, monkeypatch, request):
    monkeypatch.syspath_prepend(project.write("echo.py", ECHO).parent)
    child = Child("echo:serve", output="keep", bare=request.param)
    yield child
    child.end()


def test_messages_and_files_arrive(child):
    read, write = os.pipe()
    os.write(write, b"text")
    assert child.ask({"a": bytes(1 << 21)}, 60, [read]) == ({"a": bytes(1 << 21)}, [b"text"])
    os.close(read), os.close(write)
    assert not child.wait(0)
    child.send(1)
    assert child.wait(60) and child.receive() == (1, [])


def test_a_child_that_passes_its_time_limit_is_ended(child):
    with pytest.raises(TimeoutError):
        child.ask("hang", 0.05)
    assert (child.is_running(), child.process.returncode) == (False, -signal.SIGKILL)


@pytest.mark.parametrize(
    ("how", "expected"),
    [("exit", (1, "it exited with status 1", "no more")), ("abort", (-signal.SIGABRT, "Aborted", ""))],
)
def test_a_death_is_explained(child, how, expected):
    with pytest.raises(Died) as raised:
        child.ask(how, 60)
    assert (raised.value.status, str(raised.value), raised.value.last_words) == expected


def test_a_fork_leaves_the_child_to_its_parent(child):
    if not (fork := os.fork()):
        child.end()
        os._exit(child.is_running())
    assert os.waitpid(fork, 0)[1] == 0
    assert child.ask(1, 60) == (1, [])
