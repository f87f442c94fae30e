import os
import shutil
import tempfile

import fake_clock
import pytest
from projects import Project
from tools import need

import tunewell as tw
from tunewell.backends.c.program import SUPPORT_FILES
from tunewell.backends.native.program import support_binary
from tunewell.core import errors
from tunewell.core.options import Options
from tunewell.toolchain.binaries import BinaryCache, Shelf
from tunewell.toolchain.compiler import find_compiler


def pytest_configure(config):
    """Gives the fake clock to this process and to those that it starts."""
    folders = [os.path.dirname(fake_clock.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if "REAL_CLOCK" not in os.environ:
        locks = tempfile.TemporaryDirectory(prefix="tunewell-locks-")
        config.add_cleanup(locks.cleanup)
        os.environ["DEVICE_LOCK_FOLDER"] = locks.name
    fake_clock.install()


@pytest.hookimpl(tryfirst=True)  # Before the fixtures, which may use the tool.
def pytest_runtest_setup(item):
    __tracebackhide__ = True
    for marker in item.iter_markers("needs"):
        need(*marker.args)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has an empty home, and none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("TUNEWELL_") or name == "CC"]:
        monkeypatch.delenv(name)
    path = tmp_path_factory.mktemp("cache") / "home"
    monkeypatch.setenv("TUNEWELL_HOME", str(path))
    yield path
    tw.configure(**dict.fromkeys(Options._fields))
    errors._given.clear()


@pytest.fixture(scope="session")
def _support(tmp_path_factory):
    cache = BinaryCache(tmp_path_factory.mktemp("support"))
    for name in SUPPORT_FILES:
        assert support_binary(name, find_compiler("cc"), Shelf(cache))
    return cache.folder


@pytest.fixture
def primed(home, _support):
    """A home that has the launcher and the stopwatch already, which saves most of a small test's time."""
    shutil.copytree(_support, home / "binaries")


@pytest.fixture
def project(tmp_path, home):
    with Project(tmp_path / "project", home) as made:
        yield made


@pytest.fixture
def spent():
    """`spent("trials")` is how far that counter has moved since it was last asked for."""
    last = tw.stats()

    def since(name):
        before, last[name] = last[name], tw.stats()[name]
        return last[name] - before

    return since


@pytest.fixture
def real_clock(monkeypatch):
    """Kernels take their real time. A test whose outcome then depends on that is marked `real_time` too."""
    monkeypatch.setenv("REAL_CLOCK", "1")
