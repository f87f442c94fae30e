"""What goes wrong with the machine during a build is never stored as a config's failure."""

import errno
import os
import signal
import tempfile

import pytest
from projects import SAXPY, ones, saxpy, statuses

import tunewell as tw
from tunewell.backends.native.library import load_library
from tunewell.catalog.layers import Catalog
from tunewell.core.errors import BuildError, Starved
from tunewell.toolchain.commands import failure, run_command
from tunewell.toolchain.compile_pool import ask

LIBRARY = """
import os
asked = []
def answer(setting, how):
    asked.append(how)
    if how == "raise":
        raise MemoryError
    if how == "spoilt" and len(asked) > 1:
        os.abort()
    if isinstance(how, int):
        os.kill(os.getpid(), how)
    return len(asked)
"""


@pytest.mark.parametrize(
    ("complaint", "status"),
    [
        ("cc: fatal error: Terminated signal terminated program cc1", None),
        ("clang: error: unable to execute command: Killed", None),
        ("nvcc error : 'cicc' died due to signal 15", None),
        ("x.c:1:10: fatal error: /nfs/x.h: Stale file handle", None),
        ("x.c:1:10: error: expected expression", "compile_error"),
    ],
)
def test_what_a_compiler_says_of_the_machine_is_not_stored(project, primed, complaint, status):
    before = f'if echo "$@" | grep -qs "BLOCK.64" - -- "$@"; then echo "{complaint}" >&2; exit 1; fi'
    kernel = saxpy(tw.C(SAXPY, compiler=project.compiler(before)))
    found = statuses(kernel.resolve(64, 1.0, ones(), ones()), "BLOCK")
    assert (found[16], found.get(64)) == ("ok", status)


@pytest.mark.real_time
def test_a_compile_that_passes_its_time_limit_is_not_stored(project, primed, monkeypatch):
    shelf = Catalog.shelf
    monkeypatch.setattr(Catalog, "shelf", lambda *given: shelf(*given)._replace(seconds=2))
    before = 'if echo "$@" | grep -qs "BLOCK.64" - -- "$@"; then sleep 60; fi'
    kernel = saxpy(tw.C(SAXPY, compiler=project.compiler(before)))
    assert statuses(kernel.resolve(64, 1.0, ones(), ones()), "BLOCK") == {16: "ok"}


def test_a_compiler_that_is_gone_for_a_moment_is_no_fault_of_a_config(tmp_path):
    assert isinstance(failure(run_command([str(tmp_path / "cc")], 60)), Starved)
    assert not isinstance(failure(run_command(["true", "x" * 10**6], 60)), Starved)


def test_a_binary_that_there_is_no_room_to_load_is_no_fault_of_a_config(monkeypatch):
    def exhausted(*args, **kwargs):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with pytest.raises(BuildError) as raised:
        load_library(b"no library")
    assert not isinstance(raised.value, Starved)
    monkeypatch.setattr(os, "memfd_create", exhausted)
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", exhausted)
    with pytest.raises(Starved, match="open files"):
        load_library(b"no library")


@pytest.fixture
def library(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("some_compiler.py", LIBRARY).parent)
    return lambda how: ask("it", "some_compiler", str(project.folder), (how,), 60)


@pytest.mark.parametrize(
    ("how", "kind"), [("raise", Starved), (int(signal.SIGTERM), Starved), (int(signal.SIGSEGV), BuildError)]
)
def test_only_a_library_s_own_crash_counts_against_a_config(library, how, kind):
    with pytest.raises(BuildError) as raised:
        library(how)
    assert type(raised.value) is kind


def test_a_crash_counts_only_in_a_process_that_has_compiled_nothing_else(library):
    assert [library("well"), library("well"), library("spoilt")] == [1, 2, 1]
