"""Runs the suites beside this file with each supported version of Triton."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tools import need

HERE = Path(__file__).parent
INSTALLED = importlib.metadata.version("triton")[:3]


@pytest.mark.parametrize("version", sorted({"3.4", "3.6", "3.9", INSTALLED}))
@pytest.mark.parametrize("suite", ["launched", "compiled"])
def test_suite(suite, version, tmp_path_factory):
    settings = os.environ | {"AUTOTUNE_SUITE": suite, "AUTOTUNE_VERSION": version}
    settings["TRITON_INTERPRET"] = str(int(suite == "launched"))
    settings["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    if (suite, version) == ("compiled", "3.4"):  # It brings no linker for AMD's GPUs.
        need("clang-22")
        settings["TRITON_HIP_LLD_PATH"] = shutil.which("ld.lld-22")
    if version != INSTALLED:
        assert (other := Path(sys.prefix) / f"triton-{version}").is_dir(), "run the tests with `make test`"
        if not (other / "triton").is_dir():
            pytest.skip(f"Triton {version} has no wheel for this Python")
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(other), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE / suite)]
    if suite == "compiled" and version < INSTALLED:  # Our own kernels must suit the older compilers too.
        command.append(f"{HERE.parent}/ops/test_conv_gpu.py::test_the_solvers_compile_for_matrix_cores")
    ran = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout[-8000:] + ran.stderr[-2000:]
