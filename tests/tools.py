"""The tools, other than gcc, that some tests need and requirements-dev.txt does not bring.

A test has the marker `needs("clang")`, or it or a helper calls `need("clang")`. Either skips the test where
the tool is missing. Under $REQUIRE_TOOLS, as in CI, the test fails instead.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The programs that make up each tool, and the Debian packages that have them.
_PACKAGED = {
    "g++": (["g++"], "g++"),
    "gfortran": (["gfortran"], "gfortran"),
    "clang": (["clang"], "clang"),
    "clang-22": (["clang-22", "ld.lld-22"], "clang-22 lld-22"),
    "ccache": (["ccache"], "ccache"),
    "chromium": (["chromium"], "chromium"),
    "pocl": ([], "pocl-opencl-icd"),
}
# These come only with a vendor's toolkit, of gigabytes, which CI does not install.
_VENDORS = {
    "nvcc": (["nvcc", "g++"], "install g++ and the CUDA toolkit, and put its bin folder on PATH"),
    "hipcc": (["hipcc"], "install ROCm, and put its bin folder on PATH"),
}
# Libraries of Triton kernels, which `make test` installs in folders of .venv.
LIBRARIES = {"fla": Path(sys.prefix, "fla"), "liger_kernel": Path(sys.prefix, "liger")}
_FIND_POCL = "import pyopencl; assert 'PoCL' in pyopencl.get_platforms()[0].version"


@functools.cache
def has(tool):
    if tool == "pocl":  # In another process, since a driver that is loaded does not survive a fork.
        return subprocess.run([sys.executable, "-c", _FIND_POCL], capture_output=True).returncode == 0
    if tool in LIBRARIES:
        return (LIBRARIES[tool] / tool).is_dir() or importlib.util.find_spec(tool) is not None
    return all(map(shutil.which, (_PACKAGED | _VENDORS)[tool][0]))


def need(*tools):
    __tracebackhide__ = True  # The summary then names the test, and not this line.
    for tool in tools:
        if has(tool):
            continue
        if tool in _VENDORS:
            pytest.skip(f"needs {tool}: {_VENDORS[tool][1]}")
        stop = pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip
        if tool in LIBRARIES:
            stop(f"needs {tool}: run `make others`")
        stop(f"needs {tool}: on Debian, `apt-get install {_PACKAGED[tool][1]}`")
