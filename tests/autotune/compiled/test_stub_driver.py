"""Triton's real compiler and launch path, over a stub of the driver alone, which interprets each launch."""

import ast
import contextlib
import errno
import json
import sys
import threading
import time
import weakref

import pytest
import torch
import triton
import triton.language as tl
from projects import call_until_tuned
from stub_gpu import H100, H200
from triton.compiler.errors import CompilationError
from triton.runtime.errors import PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor
from triton_kernels import add, blocks, increment, matmul, over, tiles

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.triton import autotune, narrow_configs


def tuned(jitted, configs=None, **keywords):
    """With none of the binaries that another test's driver loaded."""
    return autotune(configs or blocks(), ["n"], **keywords)(triton.jit(jitted.fn))


def bumped(kernel, n=100):
    binary = kernel[over(n)](x := torch.zeros(n), n)
    assert x.eq(1).all()
    return binary


@pytest.mark.parametrize(
    ("target", "suffix", "key"),
    [
        ("sm_90", "cubin", "cuda-h100_80gb_hbm3-sm_90-0GiB-132u"),
        ("gfx942", "hsaco", "hip-mi300x-gfx942_sramecc_on_xnack_off-0GiB-132u"),
    ],
)
def test_it_compiles_in_parallel_and_times_by_events(
    driver, home, spent, monkeypatch, tmp_path, target, suffix, key
):
    driver(target)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    threads, both = set(), threading.Barrier(2, timeout=20)

    def meet(**about):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            both.wait()

    monkeypatch.setattr("tunewell.solvers.examiner.host_device", lambda: tw.Device("cpu", "", "", 0, 2))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", meet)
    binary = bumped(kernel := tuned(increment))
    assert kernel.best_config.kwargs == {"BLOCK": 64} and binary.asm[suffix].startswith(b"\x7fELF")
    [decision] = open_database(home).decisions()
    assert (decision.device, decision.time_ms) == (key, pytest.approx(0.01))
    assert (spent("compiles"), spent("trials")) == (3, 3)


@triton.jit
def _at_most(BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 32, "too wide: out of memory")


@triton.jit
def narrow(x, n, BLOCK: tl.constexpr):
    _at_most(BLOCK)
    tl.store(x, 1.0)


def test_an_assertion_in_a_callee_fails_that_config_alone(driver, home):
    driver().is_run = False
    (kernel := tuned(narrow, check=False))[(1,)](torch.zeros(1), 1)
    assert kernel.best_config.kwargs == {"BLOCK": 32}
    [failed] = [each for each in open_database(home).measurements() if each.status != "ok"]
    assert failed.status == "compile_error" and "too wide" in failed.notes["reason"]


def test_too_much_shared_memory_is_skipped_in_tuning_and_in_serving(driver, home):
    stub = driver()
    stub.is_run, stub.cost = False, lambda named: 1 / named["BK"]
    configs = [triton.Config({"BM": 32, "BN": 32, "BK": size, "SPLIT": 1}) for size in (256, 16, 32)]
    a = torch.zeros(32, 32, dtype=torch.float16)
    for mode, size in ("serve", 16), ("tune", 32):
        kernel = autotune(configs, ["M"], check=False, mode=mode)(triton.jit(matmul.fn))
        kernel[tiles(32, 32)](a, a, a.clone(), 32, 32, 32)
        assert kernel.best_config.kwargs["BK"] == size
    [failed] = [each for each in open_database(home).measurements() if each.status != "ok"]
    assert failed.status == "launch_error" and "shared memory" in failed.notes["reason"]


@triton.jit
def copy_rows(rows, n, BLOCK: tl.constexpr):
    tl.static_assert(rows.block_shape[0] == BLOCK)
    rows.store([0, 0], rows.load([0, 0]))


def test_a_descriptor_is_compiled_as_its_hook_leaves_it(driver, spent):
    def hook(named):
        named["rows"].block_shape = [named["BLOCK"], 16]
        named["rows"].base.add_(1)

    driver().is_run = False
    kernel, x = tuned(copy_rows, blocks(16, 64, pre_hook=hook), check=False), torch.zeros(64, 16)
    kernel[(1,)](TensorDescriptor.from_tensor(x, [1, 16]), 1)
    assert kernel.best_config.kwargs == {"BLOCK": 64} and x.eq(1).all()


def test_warmup_passes_through_heuristics_on_either_side(driver):
    stub, inner = driver(), triton.heuristics({})(triton.jit(increment.fn))
    kernel = autotune(blocks(16, 32), ["n"])(inner)
    assert [len(each.asm["cubin"]) > 0 for each in kernel.warmup(torch.float32, 100, grid=(1,))] == [True] * 2
    assert triton.heuristics({})(kernel).run(torch.zeros(1), 100, grid=(1,), warmup=True).asm["cubin"]
    assert not stub.launches and not kernel.cache


def test_without_a_gpu_a_kernel_still_names_a_device():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert tuned(increment)._tunable._declaration.solvers[0].program.place().device.runtime == "cpu"


def test_a_capture_is_served_and_not_remembered(driver, spent):
    stub, kernel = driver(), tuned(increment)
    stub.gpu.is_capturing = True
    bumped(kernel)
    assert (spent("trials"), len(stub.launches), kernel.best_config.kwargs) == (0, 1, {"BLOCK": 16})
    stub.gpu.is_capturing = False
    bumped(kernel)
    assert (spent("trials"), kernel.best_config.kwargs) == (3, {"BLOCK": 64})


def test_in_the_background_it_compiles_in_another_thread_and_does_nothing_during_a_capture(
    driver, spent, monkeypatch
):
    stub, kernel, threads = driver(), tuned(increment, check=False), []
    stub.is_run = False  # Interpreting patches Triton's language, which would break a compile beside it.
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **_: threads.append(threading.get_ident())
    )

    def launch():
        x = torch.zeros(100)
        kernel[lambda meta, x=x: (triton.cdiv(len(x), meta["BLOCK"]),)](x, 100)
        launches, kept = len(stub.launches), weakref.ref(x)
        stub.launches.clear()
        del x
        assert kept() is None
        return launches

    with tw.options(mode="background"):
        launch()
        stub.gpu.is_capturing = True
        assert [launch() for _ in range(20)] == [1] * 20
        assert (spent("trials"), kernel.best_config.kwargs) == (0, {"BLOCK": 16})
        stub.gpu.is_capturing = False
        call_until_tuned(launch)
    assert (spent("trials"), kernel.best_config.kwargs) == (3, {"BLOCK": 64})
    assert [each == threading.get_ident() for each in threads] == [True, False, False]


def test_a_binary_that_is_first_needed_during_a_capture_is_loaded_beside_it(driver, monkeypatch):
    stub, is_relaxed, loads = driver(), [], []

    @contextlib.contextmanager
    def beside_capture(runtime):
        is_relaxed.append(runtime)
        yield
        is_relaxed.clear()

    monkeypatch.setattr("tunewell.backends.accelerator.beside_capture", beside_capture)
    stub.utils.load_binary = lambda *binary: loads.append([*is_relaxed]) or (object(), 1, 32, 0, 1024)
    stub.utils.unload_module = lambda module: None
    stub.gpu.is_capturing = True
    bumped(tuned(increment))
    assert loads == [["cuda"]]


def test_each_model_of_gpu_has_its_own_winner_whatever_its_index(driver, spent):
    stub, kernel = driver("sm_90", H100, H200, H100), tuned(increment)
    stub.cost = lambda named: 1 + abs(named["BLOCK"] - (32 if stub.gpu.index == 1 else 64))
    for stub.gpu.index, block, trials in (0, 64, 3), (1, 32, 3), (2, 64, 0), (1, 32, 0), (0, 64, 0):
        bumped(kernel)
        assert (kernel.best_config.kwargs["BLOCK"], spent("trials")) == (block, trials)


@pytest.mark.parametrize(("bad", "winner"), [(64, 32), (16, 64)])
def test_a_config_that_breaks_the_gpu_is_left_out_by_the_next_process(driver, bad, winner):
    def breaking(stub, usual):
        def cost(named):
            stub.gpu.fault = "an illegal memory access" if named["BLOCK"] == bad else stub.gpu.fault
            return usual(named)

        stub.cost = cost

    breaking(stub := driver(), stub.cost)
    with pytest.raises(tw.TuningError, match=f"BLOCK={bad}.* illegal memory access. Check its bounds"):
        bumped(tuned(increment))
    breaking(stub := driver(), stub.cost)
    bumped(kernel := tuned(increment))
    assert kernel.best_config.kwargs == {"BLOCK": winner}


def test_dynamo_accepts_it_and_sees_only_the_narrowed_configs(driver, monkeypatch):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    driver()
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # It looks for a GPU.
    kernel, x, nodes = tuned(add), torch.ones(100), []

    def doubled(x):
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, x, out := torch.empty_like(x), 100)
        return out

    def backend(graph, inputs):
        nodes.extend(node for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
        return graph.forward

    doubled(x)
    for grids in [(7, 1, 1), (2, 1, 1), (4, 1, 1)], [(2, 1, 1)]:
        torch.compiler.reset()
        assert torch.compile(doubled, backend=backend, fullgraph=True)(x).eq(2).all()
        assert kernel_side_table.get_kernel(nodes[-1].kwargs["kernel_idx"]) is kernel
        assert list(nodes[-1].kwargs["grid"]) == grids
        narrow_configs(kernel)


def searched(home):
    return {each.config["BLOCK"]: each.status for each in open_database(home).measurements()}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="its parser is safe in threads")
def test_threads_parse_in_turn_and_outlast_a_stranger_s_parse(driver, home, fresh_cache, monkeypatch):
    parse, inside, crowds = ast.parse, [], []

    def racing(text, *args, **kwargs):
        if sys._getframe(1).f_globals["__name__"] != "triton.runtime.jit":
            return parse(text, *args, **kwargs)
        inside.append(text)
        time.sleep(0.01)  # As a finalizer does, it lets the other threads in.
        crowds.append(len(inside))
        inside.pop()
        if len(crowds) % 2:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(text)

    driver().is_run = False
    kernel, unharmed = tuned(increment, check=False), triton.jit(increment.fn).cache_key
    monkeypatch.setattr("tunewell.solvers.examiner.host_device", lambda: tw.Device("cpu", "", "", 0, 3))
    monkeypatch.setattr(ast, "parse", racing)
    kernel[(1,)](torch.zeros(100), 100)
    assert set(crowds) == {1} and kernel.fn.cache_key == unharmed
    assert searched(home) == {16: "ok", 32: "ok", 64: "ok"}


def wrapped(cause):
    """As Triton's code generator reports an error that is not its own."""
    error = CompilationError("def out_of_memory(): ...", None, repr(cause))
    error.__context__, error.__suppress_context__ = cause, True
    return error


@pytest.mark.parametrize(
    ("error", "times", "status"),
    [
        (RuntimeError("dictionary changed size during iteration"), 1, "ok"),
        (RuntimeError("PassManager::run failed"), 9, "compile_error"),
        (wrapped(ValueError("arange's range must be a power of 2")), 9, "compile_error"),
        (PTXASError("`ptxas` failed with error code 1: too many registers"), 1, "compile_error"),
        (PTXASError("`ptxas` failed with error code -9"), 9, None),
        (wrapped(SystemError("AST constructor recursion depth mismatch")), 9, None),
        (wrapped(MemoryError()), 9, None),
        (json.JSONDecodeError("Expecting value", "", 0), 9, None),
    ],
)
def test_only_a_config_s_own_failure_to_compile_is_stored(driver, home, monkeypatch, error, times, status):
    driver().is_run = False
    kernel, errors = tuned(increment, check=False), [error] * times
    run = kernel.fn.run

    def failing(*args, **kwargs):
        if kwargs["BLOCK"] == 32 and errors:
            raise errors.pop()
        return run(*args, **kwargs)

    monkeypatch.setattr(kernel.fn, "run", failing)
    kernel[(1,)](torch.zeros(100), 100)
    assert searched(home).get(32) == status and kernel.best_config.kwargs == {"BLOCK": 64}


def test_a_full_disk_while_a_launcher_is_built_is_not_stored(driver, home):
    stub = driver()
    build = stub.launcher_cls

    def launcher_cls(source, metadata):
        if 32 in source.constants.values():
            raise OSError(errno.ENOSPC, "No space left on device")
        return build(source, metadata)

    stub.launcher_cls = launcher_cls
    bumped(tuned(increment))
    assert searched(home) == {16: "ok", 64: "ok"}
