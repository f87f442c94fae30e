"""A home that is shared, damaged, unusable or small."""

import itertools
import os
import shutil
import signal
import time

import pytest
from projects import CALL_ANSWER, finish, ones, saxpy, wait_until

import tunewell as tw
from tunewell.catalog.home import Home
from tunewell.catalog.open import open_database
from tunewell.core import errors
from tunewell.toolchain.binaries import Binary

WRITES_ONCE = """
import os, pathlib
from tunewell.catalog import home
home._SLICE_SECONDS = 0
home.Home(pathlib.Path(os.environ["TUNEWELL_HOME"]), 200_000).wrote(1)
"""

FLAKY = """
import builtins, errno, io, random
def flaky(function, applies):
    def call(path, *args, **kwargs):
        if os.environ["TUNEWELL_HOME"] in str(path) and applies(*args) and random.random() < 0.4:
            raise OSError(random.choice([errno.EBUSY, errno.ESTALE, errno.ENOENT]), "injected")
        return function(path, *args, **kwargs)
    return call
os.unlink, os.rmdir = flaky(os.unlink, lambda: True), flaky(os.rmdir, lambda: True)
builtins.open = io.open = flaky(io.open, lambda mode="r", *_: "r" in mode)
"""
NO_LOCKS = """
import errno, fcntl
def broken(*args):
    if int(sys.argv[1]) % 2:
        raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = fcntl.lockf = broken
from kernels import answer
say(answer(int(sys.argv[1])))
"""
DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + b"\0junk",
    "changed": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
}


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_f1_sixteen_processes_build_each_variant_once(project):
    stub = project.with_answer().compiler()
    code = "from kernels import answer; say([answer.run({'DELAY': 1}, 0), answer(int(sys.argv[1]) % 2)])"
    runs = [finish(each) for each in [project.start(code, number, CC=stub) for number in range(16)]]
    assert [(each["value"], each.err) for each in runs] == [([42, 42], "")] * 16
    assert (len(project.compiled()), sum(each["searches"] for each in runs)) == (3, 2)
    assert not [path for path in files(project.home) if "pending" in path.parts or path.suffix == ".partial"]


def test_f1_failed_clean_up_and_read_back_never_fail_a_call(project):
    project.with_answer()
    processes = [project.start(FLAKY + CALL_ANSWER) for _ in range(8)]
    assert [finish(each)["value"] for each in processes] == [42] * 8


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_f2_a_builder_that_is_killed_or_stopped_holds_nobody_up_for_good(project, ending):
    mark = project.with_answer().folder / "inside"
    stub = project.compiler(
        f'case "$SLOW$*" in yes*-DDELAY*) touch {mark}; while [ -e {mark} ]; do sleep 0.1; done;; esac'
    )
    project.callback(mark.unlink, missing_ok=True)
    builder = project.start(CALL_ANSWER, CC=stub, SLOW="yes")
    wait_until(mark.exists)
    builder.send_signal(ending)
    assert finish(project.start(CALL_ANSWER, CC=stub), 60)["value"] == 42


def test_a_living_builder_is_waited_for_beyond_the_silence_of_a_dead_one(project):
    stub = project.with_answer().compiler('case "$*" in *-DDELAY*) sleep 7;; esac')
    code = "from kernels import answer; say(answer.run({'DELAY': 0}, 1))"
    assert [finish(each)["value"] for each in [project.start(code, CC=stub) for _ in range(2)]] == [42, 42]
    assert len(project.compiled()) == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_f3_damage_to_any_file_is_a_miss_with_one_warning_and_is_repaired(
    home, tmp_path, damage, recwarn, spent
):
    def call(place):
        with tw.options(home=place):
            saxpy(blocks=[16])(8, 2.0, ones(8), y := ones(8))
        assert y.sum() == 24

    call(home)
    warned = 0
    for number, path in enumerate(files(home)):
        copy = shutil.copytree(home, tmp_path / str(number))
        (copy / path.relative_to(home)).write_bytes(DAMAGE[damage](path.read_bytes()))
        recwarn.clear(), spent("compiles")
        call(copy)
        assert len(recwarn) <= 1 and spent("compiles") <= 1
        warned += len(recwarn)
        recwarn.clear(), errors._given.clear(), spent("trials")
        call(copy)
        assert (len(recwarn), spent("compiles"), spent("trials")) == (0, 0, 0)
    assert warned >= 4  # The binary, the launcher, the decision and the measurements.


def test_a_binary_of_a_newer_release_is_neither_loaded_nor_replaced(home):
    saxpy(blocks=[16])(8, 2.0, ones(8), ones(8))
    for path in files(home / "binaries"):
        path.write_bytes(b'{"format": "tunewell-binary", "version": 99}\nlater')
    with pytest.warns(UserWarning, match="Upgrade tunewell"):
        saxpy(blocks=[16])(8, 2.0, ones(8), y := ones(8))
    assert y.sum() == 24 and all(path.read_bytes().endswith(b"later") for path in files(home / "binaries"))


@pytest.mark.usefixtures("primed")
def test_f4_eight_processes_store_their_results_without_working_locks(project):
    project.with_answer()
    processes = [project.start(NO_LOCKS, number) for number in range(8)]
    assert [finish(each)["value"] for each in processes] == [42] * 8
    assert sorted(each.problem["n"] for each in open_database(project.home).decisions()) == list(range(8))


@pytest.mark.parametrize("place", ["file", "file/below", "/proc/nowhere"])
def test_f19_an_unusable_home_costs_one_warning_that_names_it_and_the_setting(project, place):
    project.with_answer().write("file", "mine")
    code = "from kernels import answer; say([answer(1), answer(2), answer.resolve(1).origin])"
    ran = project.python(code, TUNEWELL_HOME=project.folder / place)
    assert (ran["value"], ran["searches"], ran.warnings) == ([42, 42, "stored"], 2, 1)
    assert str(project.folder / place) in ran.err and "TUNEWELL_HOME" in ran.err
    assert (project.folder / "file").read_text() == "mine"
    assert (
        finish(
            project._start(
                ["-W", "error", "-c", "from kernels import answer; answer(1)"],
                {"TUNEWELL_HOME": project.folder / place},
            )
        ).status
        == 0
    )


UNWRITABLE = """
import builtins, errno, io
number, real_open, real_os_open = getattr(errno, sys.argv[1]), io.open, os.open
def inside(path): return os.environ["TUNEWELL_HOME"] in str(path)
def refuse(path): raise OSError(number, os.strerror(number), str(path))
def opened(path, mode="r", *args, **kwargs):
    if inside(path) and "r" not in mode:
        if number == errno.ENOSPC:
            with real_open(path, mode) as file: file.write(b"half")
        refuse(path)
    return real_open(path, mode, *args, **kwargs)
builtins.open = io.open = opened
def os_opened(path, flags, *args, **kwargs):
    return refuse(path) if inside(path) and flags & os.O_CREAT else real_os_open(path, flags, *args, **kwargs)
os.open = os_opened
from kernels import answer
say([answer(1), tw.stats()["trials"], answer(2)])
"""


@pytest.mark.usefixtures("primed")
@pytest.mark.parametrize("error", ["EROFS", "ENOSPC"])
def test_f19_a_home_that_is_read_only_or_full_still_serves_and_keeps_no_partial_file(project, error):
    assert project.with_answer().python(CALL_ANSWER)["value"] == 42
    before = files(project.home)
    ran = project.python(UNWRITABLE, error)
    assert (ran["value"], ran["compiles"], ran.warnings) == ([42, 0, 42], 0, 1)
    assert files(project.home) == before


@pytest.mark.usefixtures("primed")
def test_f20_two_thousand_variants_stay_within_the_limit_and_decisions_outlast_them(home, spent):
    limit = 400_000
    saxpy(cache_limit=limit)(8, 2.0, ones(8), ones(8))
    (leftover := home / "binaries" / ".old.partial").write_bytes(bytes(100_000))
    os.utime(leftover, (time.time() - 3600,) * 2)
    cache = Home(home, limit).binaries
    for number in range(2000):
        cache.build_once(f"{number:032x}", lambda: Binary(bytes(15_000), {}), lambda: True)
        assert number % 100 or sum(path.stat().st_size for path in files(home)) <= limit
    assert len(files(home)) < 40 and not leftover.exists()
    spent("trials")
    assert (saxpy().resolve(8, 2.0, ones(8), ones(8)).origin, spent("trials")) == ("stored", 0)


def crowded(home, count):
    (home / "misses").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (home / "misses" / f"{number}.json").write_text("{}")


def test_a_write_trims_only_a_little_and_later_writes_finish_the_work(home, monkeypatch):
    monkeypatch.setattr("tunewell.catalog.home._SLICE_SECONDS", 0)
    crowded(home, 1000)
    left = [1000]
    for _ in range(40):
        Home(home, 200_000).wrote(1)
        left.append(len(files(home)))
    assert max(before - after for before, after in itertools.pairwise(left)) < 100
    assert left[-1] < 50


def test_a_process_that_writes_once_finishes_its_trim_as_it_exits(project):
    crowded(project.home, 1000)
    project.python(WRITES_ONCE)
    assert len(files(project.home)) < 50


@pytest.mark.usefixtures("primed")
def test_f20_a_search_whose_binaries_do_not_fit_still_finishes(home):
    decision = saxpy(blocks=range(1, 13), cache_limit="120kB").resolve(64, 2.0, ones(), ones())
    assert [each.status for each in decision.measurements] == ["ok"] * 12
    assert sum(path.stat().st_size for path in files(home)) <= 120_000
    assert len(list(open_database(home).decisions())) == 1
