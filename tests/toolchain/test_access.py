"""No other user can choose the code that is loaded, and a user with no home folder still runs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from databases import sample, tunewell, written
from projects import CALL_ANSWER, PRELUDE, Ran, ones, pacer, saxpy

import tunewell as tw
from tunewell.catalog.home import Home
from tunewell.core import errors, files
from tunewell.core.errors import Starved
from tunewell.toolchain.binaries import Binary
from tunewell.toolchain.commands import compiling_file

NAMELESS = 54_321


@pytest.fixture
def no_umask():
    usual = os.umask(0)
    yield
    os.umask(usual)


def mode(path):
    return path.stat().st_mode & 0o7777


def call():
    saxpy(blocks=[16])(8, 2.0, ones(8), y := ones(8))
    assert y.sum() == 24


def cached(home, image):
    return Home(home).binaries.build_once("key", lambda: Binary(image, {}), lambda: True).image


def served_miss(home):
    with tw.options(mode="serve"):
        pacer()(1)


FIRST_WRITERS = {
    "search": lambda home: pacer(costs=[1])(1),
    "binary": lambda home: cached(home, b"code"),
    "miss": served_miss,
    "folder": lambda home: written(home, sample()),
    "file": lambda home: written(home / "mine" / "a.db", sample()),
    "store": lambda home: pacer(costs=[1], store=home / "a.json")(1),
}


@pytest.mark.parametrize("writer", FIRST_WRITERS)
def test_the_default_home_is_private_whoever_makes_it(tmp_path, monkeypatch, no_umask, writer):
    monkeypatch.delenv("TUNEWELL_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for _ in range(2):  # It may be deleted at any time.
        FIRST_WRITERS[writer](home := tmp_path / "cache" / "tunewell")
        assert mode(home) == 0o700
        shutil.rmtree(home)
        if writer == "miss":  # A process notes each miss once.
            break


def test_a_named_home_is_for_the_group_and_never_for_everyone(home, no_umask, spent, recwarn):
    pacer(costs=[1])(1)
    call()
    assert (mode(home), mode(home / "binaries")) == (0o775, 0o775)
    assert set(map(mode, (home / "binaries").iterdir())) == {0o664}
    if os.geteuid() == 0:
        for path in home, *home.rglob("*"):
            os.chown(path, NAMELESS, NAMELESS)
    spent("compiles")
    call()
    assert (spent("compiles"), len(recwarn)) == (0, 0)


@pytest.mark.parametrize("folder", [".", "binaries"])
@pytest.mark.parametrize("opening", [0o777, 0o1777], ids=oct)
def test_an_open_home_gives_no_binary_and_gets_none(home, folder, opening):
    cached(home, b"planted")
    (home / folder).chmod(opening)
    before = (home / "binaries" / "key").read_bytes()
    with pytest.warns(UserWarning, match="Any user can write to .*chmod o-w") as caught:
        assert [cached(home, b"ours"), cached(home, b"again")] == [b"ours", b"again"]
        assert list(Home(home).binaries) == []
    assert len(caught) == 1 and (home / "binaries" / "key").read_bytes() == before


@pytest.mark.usefixtures("primed")
def test_a_call_builds_again_what_anyone_could_have_written(home, spent):
    call()
    for path in (home / "binaries").iterdir():
        path.chmod(0o666)
    spent("compiles"), spent("binary_hits")
    with pytest.warns(UserWarning, match="Any user can write") as caught:
        call()
    assert (spent("compiles"), spent("binary_hits"), len(caught)) == (1, 0, 1)
    call()
    assert (spent("compiles"), spent("binary_hits")) == (0, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.filterwarnings("ignore:Any user can write")
@pytest.mark.parametrize(
    ("above", "owner", "group", "image"),
    [
        (0o777, 0, NAMELESS, b"there"),
        (0o777, NAMELESS, os.getegid(), b"there"),
        (0o777, NAMELESS, NAMELESS, b"built"),
        (0o1777, NAMELESS, NAMELESS, b"there"),
    ],
    ids=["mine", "the team's", "swapped in", "sticky"],
)
def test_a_home_below_an_open_folder(tmp_path, above, owner, group, image):
    cached(home := tmp_path / "volume" / "home", b"there")
    home.parent.chmod(above)
    os.chown(home / "binaries" / "key", owner, group)
    (link := tmp_path / "link").symlink_to(home)
    assert cached(home, b"built") == cached(link, b"built") == image


@pytest.mark.usefixtures("primed")
def test_a_bundle_that_anyone_could_have_written_gives_decisions_but_no_code(home, tmp_path, spent, recwarn):
    def compiles_when_served(number):
        errors._given.clear(), recwarn.clear(), spent("compiles")
        shutil.copytree(home / "support", tmp_path / str(number) / "binaries")
        with tw.options(home=tmp_path / str(number), databases=[bundle], mode="strict"):
            call()
        return spent("compiles"), sum("no binary is taken" in str(each.message) for each in recwarn)

    shutil.copytree(home / "binaries", home / "support")
    call()
    usual = os.umask(0)
    ran = tunewell("bundle", "-o", bundle := tmp_path / "out" / "a.zip")
    os.umask(usual)
    assert (ran.status, ran.err, compiles_when_served(0)) == (0, "", (0, 0))
    bundle.parent.chmod(0o1777)
    assert compiles_when_served(1) == (0, 0)
    for number, (folder, file) in enumerate([(0o777, 0o644), (0o755, 0o666)], 2):
        bundle.parent.chmod(folder), bundle.chmod(file)
        assert compiles_when_served(number) == (1, 1)
        assert "Any user can write" in tunewell("validate", bundle).err
        ran = tunewell("bundle", "--from", bundle, "-o", tmp_path / "b.zip")
        assert ran.status == 2 and "Any user can write" in ran.err


def test_nothing_is_compiled_in_a_temporary_folder_that_anyone_could_swap(tmp_path, monkeypatch):
    (inner := tmp_path / "open" / "inner").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(inner))
    for opening, is_used in (0o1777, True), (0o777, False):
        inner.parent.chmod(opening)
        with compiling_file("", "c") as (scratch, _):
            assert (Path(scratch).parent == inner, mode(Path(scratch))) == (is_used, 0o700)
    monkeypatch.setattr(files, "_USUAL_SCRATCH_ROOTS", ())
    with pytest.raises(Starved, match=r"sticky bit.*TMPDIR"), compiling_file("", "c"):
        pass


CALL_OPENCL = """
source = tw.OpenCL("__kernel void k(__global float *y) { y[0] = 42; }", grid=1, block=1)
tw.Kernel("k", source, space=tw.Space({"B": [1]}))(y := np.zeros(1, np.float32))
say(int(y[0]))
"""


@pytest.mark.parametrize(
    "program", [CALL_ANSWER, pytest.param(CALL_OPENCL, marks=pytest.mark.needs("pocl"))], ids=["C", "OpenCL"]
)
def test_a_user_with_no_name_and_no_home_folder_runs_with_one_warning(project, tmp_path, program):
    nameless = ["unshare", "--user", f"--map-user={NAMELESS}", f"--map-group={NAMELESS}"]
    if not shutil.which("unshare") or subprocess.run([*nameless, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")

    def run():
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        ran = subprocess.run(
            [*nameless, sys.executable, "-c", PRELUDE + program],
            cwd=project.with_answer().folder,
            env=environment | {"TMPDIR": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path / "pocl")},
            capture_output=True,
            text=True,
        )
        ran = Ran(ran.returncode, ran.stdout, ran.stderr)
        assert (ran["value"], ran.warnings) == (42, 1) and "TUNEWELL_HOME" in ran.err
        return ran["searches"]

    assert (run(), mode(home := tmp_path / f"tunewell-{NAMELESS}")) == (1, 0o700)
    if program == CALL_ANSWER:
        assert run() == 0
        home.symlink_to(home.rename(tmp_path / "elsewhere"))  # Anyone could have made such a link.
        assert run() == 1
