"""What every kind of source must do. A backend joins by adding its spelling of one kernel."""

import itertools
import shutil

import fake_gpu
import numpy as np
import pytest
from projects import call_until_tuned, ones, statuses
from tools import need

import tunewell as tw

# y += x. FAULT 1 skips the last element, 2 writes NaN, 3 writes half, 4 rounds otherwise.
C = """
void add(long n, const float *x, float *y) {
    long end = FAULT == 1 ? n - 1 : FAULT == 3 ? n / 2 : n;
    for (long i = 0; i < end; i++) y[i] = (y[i] + x[i]) * (FAULT == 4 ? 1.000001f : 1);
    if (FAULT == 2) y[0] = __builtin_nanf("");
}
"""
FORTRAN = """
subroutine add(n, x, y) bind(c)
  use iso_c_binding
  integer(c_long), value :: n
  real(c_float), intent(in) :: x(n)
  real(c_float), intent(inout) :: y(n)
  integer(c_long) :: last
  last = merge(n - 1, merge(n / 2, n, FAULT == 3), FAULT == 1)
  y(:last) = (y(:last) + x(:last)) * merge(1.000001, 1.0, FAULT == 4)
  if (FAULT == 2) y(1) = transfer(-1, 1.0)
end subroutine
"""
ON_A_GPU = """
%s void add(long n, %s const float *x, %s float *y) {
    long i = %s, end = FAULT == 1 ? n - 1 : FAULT == 3 ? n / 2 : n;
    if (i < end) y[i] = (y[i] + x[i]) * (FAULT == 4 ? 1.000001f : 1);
    if (FAULT == 2 && i == 0) y[0] = (y[0] - x[0] - 1) / (x[0] - 1);
}
"""
OPENCL = ON_A_GPU % ("__kernel", "__global", "__global", "get_global_id(0)")
CUDA = ON_A_GPU % ("__global__", "", "", "blockIdx.x * blockDim.x + threadIdx.x")
LAUNCH = {"grid": lambda p: p["n"] // 32 + 1, "block": 32}


def python(n, x, y, *, FAULT):
    end = {1: n - 1, 3: n // 2}.get(FAULT, n)
    y[:end] = (y[:end] + x[:end]) * (1.000001 if FAULT == 4 else 1)
    if FAULT == 2:
        y[0] = float("nan")


SOURCES = {
    "gcc": lambda: tw.C(C, compiler="gcc"),
    "clang": lambda: tw.C(C, compiler="clang"),
    "c++": lambda: tw.C(C, compiler="g++"),
    "fortran": lambda: tw.Fortran(FORTRAN),
    "python": lambda: tw.Python(python, outputs=["y"]),
    "opencl": lambda: tw.OpenCL(OPENCL, **LAUNCH),
    "cuda": lambda: tw.CUDA(fake_gpu.runnable(CUDA), **LAUNCH),
    "hip": lambda: tw.HIP(fake_gpu.runnable(CUDA), **LAUNCH),
}
TOOLS = {"clang": ["clang"], "c++": ["g++"], "fortran": ["gfortran"], "opencl": ["pocl"], "hip": ["clang-22"]}


@pytest.fixture(scope="module")
def _binaries(tmp_path_factory):
    return tmp_path_factory.mktemp("binaries")


@pytest.fixture(autouse=True)
def _compile_once(primed, home, _binaries):
    shutil.copytree(_binaries, home / "binaries", dirs_exist_ok=True)
    yield
    shutil.copytree(home / "binaries", _binaries, dirs_exist_ok=True)


@pytest.fixture(params=SOURCES)
def add(request, monkeypatch):
    need(*TOOLS.get(request.param, []))
    if request.param in fake_gpu.LIBRARIES:
        fake_gpu.install(monkeypatch)

    def declare(faults=(0, 4), **keywords):
        keywords = {"reference": lambda n, x, y: {"y": x + y}, **keywords}
        return tw.Kernel(
            "add", SOURCES[request.param](), space=tw.Space({"FAULT": faults}), key=["n"], **keywords
        )

    return declare


def test_f15_each_call_has_the_effect_of_one_run_cold_or_warm(add, spent):
    kernel, y = add(), ones()
    for calls in 1, 2, 3:
        assert kernel(64, ones(), y) is None
        np.testing.assert_allclose(y, 1 + calls, rtol=1e-5)
    assert (spent("searches"), spent("trials")) == (1, 2)


@pytest.mark.usefixtures("real_clock")
def test_the_real_clock_gives_each_config_a_time(add):
    times = [each.time_ms for each in add().tune(64, ones(), ones()).measurements]
    assert len(times) == 2 and all(0 < each < 60_000 for each in times)


def test_resolve_and_tune_leave_the_arguments_alone_and_run_does_not_tune(add, spent):
    kernel, x, y = add(), ones(), ones()
    kernel.run({"FAULT": 3}, 64, x, z := ones())
    assert (z.sum(), spent("trials")) == (96, 0)
    origins = [method(64, x, y).origin for method in (kernel.resolve, kernel.resolve, kernel.tune)]
    assert origins == ["tuned", "stored", "tuned"]
    assert (x == 1).all() and (y == 1).all()


@pytest.mark.parametrize("reference", [{}, {"reference": None}], ids=["reference", "default"])
def test_f16_f17_wrong_candidates_are_rejected_with_a_reason_and_rounding_is_not(add, reference):
    for fault, reason in (1, "y[63] is 1.0, not 2.0"), (2, "y[0] is nan"), (3, "y[32] is 1.0"):
        decision = add((0, fault, 4), **reference).tune(64, ones(), ones())
        assert statuses(decision, "FAULT") == {0: "ok", fault: "wrong_result", 4: "ok"}
        assert any(reason in (each.reason or "") for each in decision.measurements)


def test_under_reproducible_a_config_that_rounds_otherwise_never_runs(add, capsys):
    assert add((4, 0), reproducible=True, progress=True).tune(64, ones(), ones()).config == {"FAULT": 4}
    assert "slower to be reproducible" in capsys.readouterr().err


def test_it_is_tuned_in_the_background_on_any_size_of_its_bucket(add, spent):
    kernel, sizes = add((0, 1, 4), mode="background", bucket={"n": tw.pow2}), itertools.cycle([128, 70])

    def call():
        kernel(n := next(sizes), np.ones(n, np.float32), y := np.ones(n, np.float32))
        np.testing.assert_allclose(y, 2, rtol=1e-5)

    call_until_tuned(call)
    decision = kernel.resolve(128, np.ones(128, np.float32), np.ones(128, np.float32))
    assert (decision.origin, statuses(decision, "FAULT")) == ("stored", {0: "ok", 1: "wrong_result", 4: "ok"})


def test_torch_tensors_and_keywords(add):
    import torch

    kernel, y = add(), torch.ones(64)
    for _ in range(3):
        kernel(64, y=y, x=torch.ones(64))
    torch.testing.assert_close(y, torch.full((64,), 4.0), rtol=1e-5, atol=0)
    y.resize_(128)


def test_a_new_declaration_finds_the_decision(add, spent):
    first = add().resolve(64, ones(), ones())
    spent("trials"), spent("compiles")
    second = add().resolve(64, ones(), ones())
    assert (second.origin, second.config, second.time_ms) == ("stored", first.config, first.time_ms)
    assert (spent("trials"), spent("compiles")) == (0, 0)


def test_wrong_arguments_are_an_argument_error_cold_or_warm(add):
    kernel, frozen = add(), ones()
    frozen.flags.writeable = False
    for _ in range(2):
        for arguments in (64, ones()), (64, ones(), ones(), 1):
            with pytest.raises(tw.ArgumentError, match=r"add\(n, x, y\)"):
                kernel(*arguments)
        with pytest.raises(TypeError, match="read-only"):
            kernel(64, ones(), frozen)
        kernel(64, ones(), ones())


def test_empty_arrays(add):
    assert add()(0, ones(0), ones(0)) is None
