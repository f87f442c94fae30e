import os
import shutil

import pytest
from projects import Project

import tunewell as tw
from tunewell.backends.c.support import SUPPORT_FILES, support_binary
from tunewell.core import errors
from tunewell.core.options import Options
from tunewell.toolchain.binaries import BinaryCache, Shelf
from tunewell.toolchain.compiler import find_compiler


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
def spend(monkeypatch):
    """Fakes the clock that Python candidates are timed by. A candidate calls this with its milliseconds."""
    monkeypatch.setattr(
        "tunewell.measure.executors.clock", lambda: float(os.environ.get("FAKE_NANOSECONDS", 0))
    )
    monkeypatch.setenv("FAKE_NANOSECONDS", "0")
    return _spend


def _spend(milliseconds):
    # In a closure or a global, the time would be part of the kernel's digest.
    os.environ["FAKE_NANOSECONDS"] = str(float(os.environ["FAKE_NANOSECONDS"]) + 1e6 * milliseconds)
