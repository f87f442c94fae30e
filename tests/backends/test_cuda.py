"""tw.CUDA, with the real compilers and a fake driver."""

import collections
import ctypes.util
import os
import types

import numpy as np
import pytest
from fake_gpu.fake_suite import FakeSuite
from fake_gpu.suite import SERVED
from projects import ones

import tunewell as tw


def tensor_over(torch, array):
    """Without CUDA, PyTorch has no tensor on a GPU. This one says that it is where `array` is."""

    class OnDevice(torch.Tensor):
        is_cpu, device = False, torch.device("cuda", 0)

        def get_device(self):
            return 0

        def data_ptr(self):
            return self.address

    tensor = torch.empty(array.shape).as_subclass(OnDevice)
    tensor.address = array.data.ptr
    return tensor


class TestCuda(FakeSuite):
    runtime, device_key, other_arch = "cuda", "cuda-fake_h100-sm_90-80GiB-4u", "sm_75"

    def test_host_arrays_are_copied_there_and_only_outputs_back(self, gpu, done):
        kernel = gpu.saxpy(options=SERVED)
        kernel(100, 1.0, ones(100), ones(200))
        done()
        kernel(100, 1.0, ones(100), ones(200))
        lines = done()
        counts = collections.Counter(line.split()[0] for line in lines)
        assert (counts["upload"], counts["free"]) == (2, counts["allocate"])
        assert [line for line in lines if "download" in line] == ["download bytes=800 device=0"]

    def test_tensors_follow_pytorch_s_current_stream(self, gpu, done, monkeypatch):
        import torch

        streams, current = [gpu.cupy.cuda.Stream() for _ in range(2)], []
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda index: current[-1].ptr, raising=False
        )
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        kernel, arrays = gpu.saxpy(), [gpu.ones(), gpu.ones()]
        x, y = (tensor_over(torch, each) for each in arrays)
        current.append(streams[0])
        streams[0].begin_capture()
        assert kernel.resolve(100, 1.0, x, y).origin == "default"
        streams[0].end_capture()
        for stream in streams * 2:
            current.append(stream)
            kernel(100, 1.0, x, y)
            assert f" stream={stream.ptr} " in done()[-1]
        np.testing.assert_array_equal(arrays[1].get(), 5)
        with pytest.raises(tw.ArgumentError, match="different streams"):
            kernel(100, 1.0, x, arrays[1])
        with pytest.raises(tw.ArgumentError, match="gradient"):
            kernel(100, 1.0, x.requires_grad_(), y)

    def test_any_array_with_cuda_s_interface_brings_its_stream(self, gpu, done):
        class Foreign(types.SimpleNamespace):
            __cuda_array_interface__ = property(lambda self: self.interface)

        kernel, array = gpu.saxpy(options=SERVED), gpu.ones()
        for stream in [gpu.cupy.cuda.Stream().ptr, None, 1] * 2:
            given = Foreign(interface=array.__cuda_array_interface__ | {"stream": stream})
            kernel(100, 1.0, given, given)
            assert f" stream={0 if stream in (None, 1) else stream} " in "".join(done())
        np.testing.assert_array_equal(array.get(), 2**6)

    @pytest.mark.needs("nvcc")
    def test_nvcc_never_gets_nvrtc_s_cubin(self, gpu, spent):
        y = ones(100)
        for compiler, compiles in (None, 1), ("nvcc", 1), (None, 0), ("nvcc", 0):
            gpu.saxpy(options=SERVED, compiler=compiler)(100, 1.0, ones(100), y)
            assert spent("compiles") == compiles
        np.testing.assert_array_equal(y, 5)

    def test_a_gpu_that_admits_one_process_ends_the_search_with_the_remedy(self, gpu, monkeypatch, spent):
        monkeypatch.setenv("FAKE_GPU_OWNER", str(os.getpid()))
        with pytest.raises(tw.Error, match=r"admits one process.*nvidia-smi -c DEFAULT"):
            gpu.saxpy((32, 64)).tune(100, 1.0, ones(100), ones(100))
        assert spent("trials") == 1

    def test_a_driver_that_is_older_than_the_compiler_is_named(self, gpu, monkeypatch, spent):
        monkeypatch.setenv("FAKE_GPU_DRIVER", "11080")
        for attempt in tw.CUDA("")._describe, lambda: gpu.saxpy()(100, 1.0, ones(100), ones(100)):
            with pytest.raises(
                tw.Error, match=r"for CUDA 11\.8, and cannot load what NVRTC.*CUDA 11 toolkit"
            ):
                attempt()
        assert spent("compiles") == 0

    def test_a_missing_extra_is_named(self, project):
        said = project.python(self.script("sys.modules['cuda.bindings'] = None; say(call())"))["value"]
        assert "pip install cuda-bindings" in said and ".[cuda]" in said

    def test_without_a_driver_a_call_is_refused_and_inspecting_works(self, project):
        if ctypes.util.find_library("cuda"):
            pytest.skip("this machine has the driver")
        code = "say([call(), kernel.inspect({'BLOCK': 32}).assembly])"
        said, assembly = project.python(self.script(code, ", arch='sm_90'"))["value"]
        assert "driver cannot be loaded" in said and ".target sm_90" in assembly
