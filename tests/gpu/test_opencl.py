"""tw.OpenCL on a real GPU: what PoCL cannot show."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from projects import statuses

import tunewell as tw
from tunewell.backends.opencl.driver import open_driver
from tunewell.toolchain.binaries import BinaryCache, Shelf

try:
    if not open_driver().cache_bytes:
        pytest.skip("needs a GPU, and OpenCL has only a CPU", allow_module_level=True)
except tw.Error as error:
    pytest.skip(str(error), allow_module_level=True)

FAULTY = "kernel void put(global int *y) { y[(long)WILD << 40] = 7; }"


def put():
    return tw.Kernel("put", tw.OpenCL(FAULTY, grid=1, block=1), space=tw.Space({"WILD": [0, 1]}))


@pytest.mark.parametrize("name", ["matmul", "convolution", "reduction"])
def test_the_examples_run(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / f"examples/opencl/{name}.py"), run_name="__main__")
    assert "Decision" in capsys.readouterr().out


def test_an_illegal_access_ends_only_the_worker():
    kernel = put()
    kernel(y := np.zeros(1, np.int32))
    assert statuses(kernel.resolve(y), "WILD") == {0: "ok", 1: "crash"} and y[0] == 7


@pytest.mark.real_time
def test_the_peaks_are_a_gpu_s(home):
    peaks = put()._declaration.solvers[0].program._source._probes().run(Shelf(BinaryCache(home)))
    assert 100 < peaks["gflops"]["float32"] < 1e6 and 10 < peaks["bandwidth"][-1]["gb_per_s"] < 2e4
