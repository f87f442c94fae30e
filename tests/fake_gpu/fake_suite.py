"""The suite over a fake driver, and what only a fake can show: every call that the driver got."""

import sys
import types
import uuid

import numpy as np
import pytest
from projects import ones

import fake_gpu
import tunewell as tw
from fake_gpu.cupy import cupy_over
from fake_gpu.suite import SAXPY, SERVED, Gpu, Suite
from tunewell.backends.capture import beside_capture
from tunewell.catalog.layers import WritableLayer

SCRIPT = """
source = tw.{}({!r}, grid=2, block=32{})
kernel = tw.Kernel("saxpy", source, space=tw.Space({{"BLOCK": [32]}}), mode="serve", check=False)
x = np.ones(64, np.float32)
def call():
    try:
        kernel(64, 1.0, x, x)
    except tw.Error as error:
        return str(error)
"""


class FakeSuite(Suite):
    runtime: str
    device_key: str
    other_arch: str  # Of the third device.

    @pytest.fixture
    def gpu(self, monkeypatch):
        fake_gpu.install(monkeypatch)
        monkeypatch.setitem(sys.modules, "cupy", cupy := cupy_over(self.runtime))
        return Gpu(getattr(tw, self.runtime.upper()), cupy, fake_gpu.runnable)

    @pytest.fixture
    def done(self, tmp_path, monkeypatch):
        """`done()` gives the lines that the fake has logged, in any process, since it was last asked."""
        monkeypatch.setenv("FAKE_GPU_LOG", str(log := tmp_path / "driver.log"))

        def since():
            log.touch()
            lines = log.read_text().splitlines()
            log.unlink()
            return lines

        return since

    def script(self, code, keywords=""):
        return SCRIPT.format(self.runtime.upper(), SAXPY, keywords) + code

    @pytest.mark.parametrize("compiler", ["cc", "no-such-cc"])
    def test_a_warm_call_is_one_launch(self, gpu, done, monkeypatch, compiler):
        monkeypatch.setenv("CC", compiler)
        kernel, x, y = gpu.saxpy(options=SERVED), gpu.ones(), gpu.ones()
        for _ in range(3):
            kernel(100, 1.0, x, y)
        assert isinstance(kernel.__call__, types.BuiltinFunctionType) == (compiler == "cc")
        with gpu.cupy.cuda.Stream() as stream:
            done()
            kernel(100, 2.0, y, x)
        assert done() == [f"launch blocks=2 threads=64 shared=0 stream={stream.ptr} device=0"]
        np.testing.assert_array_equal(x.get(), 9)

    def test_a_warm_call_runs_no_python_and_leaks_nothing(self, gpu):
        kernel, x, y, a = gpu.saxpy(options=SERVED), gpu.ones(), gpu.ones(), 0.25
        for _ in range(3):
            kernel(100, a, x, y)
        touched = x, a, x.data, x.data.ptr, x.dtype, type(x), gpu.cupy.cuda.get_current_stream()
        before, entered = list(map(sys.getrefcount, touched)), set()
        sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code.co_name))
        for _ in range(20):
            kernel(100, a, x, y)
            kernel(100, y=y, x=x, a=a)
        sys.setprofile(None)
        assert entered == {"get_current_stream"}  # The stand-in's. CuPy's own is compiled.
        assert list(map(sys.getrefcount, touched)) == before

    def test_each_timed_launch_follows_a_flush_and_lies_between_events(self, gpu, done):
        gpu.saxpy((32, 64)).tune(100, 1.0, ones(100), ones(100))
        lines = done()
        launches = [at for at, line in enumerate(lines) if line.startswith("launch")]
        assert len(launches) > 4
        for at in launches:
            assert [line.split()[0] for line in lines[at - 2 : at + 2]] == [
                "fill",
                "record",
                "launch",
                "record",
            ]
            assert int(lines[at - 2].split()[1].removeprefix("bytes=")) >= 128 << 10

    def test_devices_of_one_model_share_a_decision_and_others_do_not(self, gpu, done, spent):
        kernel = gpu.saxpy((32, 64))
        for device, trials in (1, 2), (0, 0), (2, 2), (1, 0):
            with gpu.cupy.cuda.Device(device):
                done()
                x, y, host = gpu.ones(), gpu.ones(), ones(100)
                for _ in range(3):
                    kernel(100, 1.0, x, y)
                    kernel(100, 1.0, ones(100), host)
                np.testing.assert_array_equal([y.get(), host], 4)
            assert (spent("trials"), spent("compiles")) == (trials, trials)
            assert {line.split()[-1] for line in done()} == {f"device={device}"}

    def test_an_array_on_another_device_is_refused(self, gpu):
        kernel, x, y = gpu.saxpy(options=SERVED), gpu.ones(), gpu.ones()
        with gpu.cupy.cuda.Device(1):
            far = gpu.ones()
        for _ in range(3):
            with pytest.raises(tw.ArgumentError, match="y is on cuda:1, but the current device is cuda:0"):
                kernel(100, 1.0, x, far)
            kernel(100, 1.0, x, y)
        with gpu.cupy.cuda.Device(1), pytest.raises(tw.ArgumentError, match="x is on cuda:0"):
            kernel(100, 1.0, x, y)
        np.testing.assert_array_equal(y.get(), 4)

    def test_a_binary_for_another_gpu_is_refused(self, gpu, spent):
        for options in SERVED, {}:
            with pytest.raises(tw.Error, match=f"built for {self.other_arch}, .*`arch` suits this GPU"):
                gpu.saxpy(options=options, arch=self.other_arch)(100, 1.0, ones(100), ones(100))
        assert spent("compiles") == 0

    def test_a_full_device_condemns_no_config(self, gpu, monkeypatch):
        kernel, y = gpu.saxpy((32, 64)), ones(100)
        with monkeypatch.context() as patch:
            patch.setenv("FAKE_GPU_FREE", "1")
            with pytest.raises(tw.Error, match="memory"):
                kernel.tune(100, 1.0, ones(100), y)
        decision = kernel.resolve(100, 1.0, ones(100), y)
        assert [each.status for each in decision.measurements] == ["ok", "ok"]

    def test_without_a_device_the_error_says_so(self, project):
        hidden = {f"{self.runtime.upper()}_VISIBLE_DEVICES": ""}
        said = project.python(self.script("say(call())"), **fake_gpu.environment(""), **hidden)["value"]
        assert "finds no GPU" in said and "_VISIBLE_DEVICES is ''" in said and "`arch=`" in said

    def test_a_forked_child_is_told_and_the_parent_goes_on(self, project):
        code = "call(); call(); call()\nif not os.fork(): say(call()); os._exit(0)\nos.wait(); say(call())"
        ran = project.python(self.script(code), **fake_gpu.environment())
        assert "forked" in ran.out.splitlines()[0] and ran["value"] is None

    def test_declaring_loads_no_library(self, project):
        code = (
            "say([open('/proc/self/maps').read(), [name for name in sys.modules if name.startswith('cuda')]])"
        )
        maps, modules = project.python(self.script(code), **fake_gpu.environment())["value"]
        assert not modules and not any(name in maps for name in ("libcuda", "libamdhip", "libnvrtc"))

    def test_the_probes_run(self, gpu, done):
        peaks = gpu.peaks()
        assert (
            peaks["gflops"].keys() == {"float32", "float64"} and peaks["bandwidth"][-1]["level"] == "memory"
        )
        verbs = [line.split()[0] for line in done()]
        assert verbs.count("load") == 3 and verbs.count("allocate") == verbs.count("free")

    def test_doctor_is_told_what_has_not_been_tried(self, gpu):
        said = gpu.declare("")._describe()
        assert said.startswith(self.device_key) and "not yet on real hardware" in said

    def test_a_card_is_locked_by_its_uuid(self, gpu):
        card = gpu.source(SAXPY)._driver().gpu
        assert str(uuid.UUID(card)) == card and uuid.UUID(card).bytes.startswith(b"fake")

    @pytest.mark.parametrize(("first", "later"), [("2,0", "0"), (None, "2")])
    def test_the_worker_opens_the_caller_s_card_after_the_mask_has_changed(self, project, first, later):
        """The other card is of another model, so it could not even load the binary."""
        mask = f"{self.runtime.upper()}_VISIBLE_DEVICES"
        code = (
            f"source._driver(); os.environ[{mask!r}] = {later!r}\n"
            "say(kernel.tune(64, 1.0, x, x).measurements[0].status)"
        )
        settings = fake_gpu.environment() | ({mask: first} if first else {})
        assert project.python(self.script(code), **settings)["value"] == "ok"

    def test_the_worker_finds_the_caller_s_card_under_another_index(self, project):
        code = (
            "source._driver(); os.environ['FAKE_GPUS'] = 't4,h100,mi250,mi300x'\n"
            "say(kernel.tune(64, 1.0, x, x).measurements[0].status)"
        )
        assert project.python(self.script(code), **fake_gpu.environment())["value"] == "ok"

    def test_work_on_every_stream_is_finished_before_a_search_is_claimed(self, gpu, done, monkeypatch):
        claim, before_claim = WritableLayer.pending, []
        monkeypatch.setattr(
            WritableLayer, "pending", lambda *args: before_claim.extend(done()) or claim(*args)
        )
        x, y = gpu.ones(), gpu.ones()
        gpu.saxpy()(100, 1.0, x, y)
        assert before_claim[-1] == "wait for all device=0"

    def test_an_array_that_does_not_say_where_it_is_is_looked_up(self, gpu):
        class Foreign:
            __cuda_array_interface__ = property(lambda self: self.interface)

            def __init__(self, array, **changes):
                self.interface = array.__cuda_array_interface__ | changes

        class Managed(Foreign):
            def __dlpack_device__(self):
                return 13, 0

        kernel, near = gpu.saxpy(options=SERVED), gpu.ones()
        with gpu.cupy.cuda.Device(1):
            far = gpu.ones()
            for kind in Foreign, Foreign, Managed:
                kernel(100, 1.0, kind(far), kind(far))
                with pytest.raises(
                    tw.ArgumentError, match="x is on cuda:0, but the current device is cuda:1"
                ):
                    kernel(100, 1.0, kind(near), kind(far))
            np.testing.assert_array_equal(far.get(), 8)
        with pytest.raises(tw.ArgumentError, match="y is on cuda:1, but the current device is cuda:0"):
            kernel(100, 1.0, Foreign(near), Foreign(far))
        with pytest.raises(tw.ArgumentError, match="knows no memory at its address"):
            kernel(100, 1.0, Foreign(near, data=(4096, False)), Foreign(near))

    def test_pytorch_s_kernels_can_be_loaded_during_a_capture(self, gpu):
        """Triton loads them itself. To allocate is as harmful to a capture, and needs no binary."""
        stream = gpu.cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        with beside_capture(self.runtime):
            gpu.ones()
        stream.end_capture()
        stream.begin_capture()
        for attempt in gpu.ones, stream.end_capture:
            with pytest.raises(RuntimeError, match="failed with 90"):
                attempt()
