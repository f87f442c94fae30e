"""tw.HIP, with the real compiler and a fake runtime."""

import ctypes.util
import os
import shutil

import fake_gpu
import pytest
from fake_gpu.fake_suite import FakeSuite
from fake_gpu.suite import SERVED

import tunewell as tw

pytestmark = pytest.mark.needs("clang-22")


class TestHip(FakeSuite):
    runtime, device_key, other_arch = "hip", "hip-fake_mi300x-gfx942_sramecc_on_xnack_off-192GiB-4u", "gfx90a"

    # These would run no line that is HIP's own and that the others do not.
    hang_seconds = None
    test_the_grid_follows_the_arguments_of_warm_calls = test_warm_calls_still_check_their_arguments = None
    test_a_grid_of_zero_is_refused = test_host_arrays_are_tuned_on_and_updated_once = None
    test_a_kernel_runs_on_the_current_stream = None
    test_warm_calls_fill_constant_memory_and_each_stream_has_its_own = None

    def test_a_launch_has_fewer_than_2_to_the_32_threads_along_an_axis(self, gpu, done):
        text, x = "__global__ void k(long n, float *x) {}", gpu.ones()
        source = tw.HIP(text, grid=lambda p: p["n"], block=lambda p: p["BLOCK"])
        kernel = tw.Kernel("k", source, space=tw.Space({"BLOCK": [256, 64]}), **SERVED)
        for blocks, threads in [(2**24 - 1, 256), (2**24, 64)] * 2:
            kernel(blocks, x)
            assert done()[-1].startswith(f"launch blocks={blocks} threads={threads} ")
        with pytest.raises(tw.Error, match=r"along one axis, and the device allows 4294967295"):
            kernel(2**26, x)

    def test_a_worker_that_cannot_see_the_card_opens_no_other(self, project):
        code = "source._driver(); os.environ['FAKE_GPUS'] = 'mi250'; kernel.tune(64, 1.0, x, x)"
        assert (
            "cannot see the GPU that the caller uses"
            in project.python(self.script(code), **fake_gpu.environment()).err
        )

    def test_the_runtime_that_is_loaded_already_serves_workers_too(self, project):
        """As PyTorch's own copy does, which no search would find."""
        path = shutil.copy(fake_gpu.folder() / "libamdhip64.so", project.folder / "libamdhip64-1a2b.so.7")
        code = (
            "import ctypes; ctypes.CDLL(sys.argv[1]); say(kernel.tune(64, 1.0, x, x).measurements[0].status)"
        )
        assert project.python(self.script(code), path, FAKE_GPUS="mi300x")["value"] == "ok"

    def test_without_a_runtime_a_call_is_refused_and_inspecting_works(self, project):
        if ctypes.util.find_library("amdhip64") or os.path.exists("/opt/rocm"):
            pytest.skip("this machine has the runtime")
        code = "say([call(), kernel.inspect({'BLOCK': 32}).assembly])"
        said, assembly = project.python(self.script(code, ", arch='gfx90a'"))["value"]
        assert "ROCM_PATH" in said and "gfx90a" in assembly
