"""OpenCL, for real on PoCL. A compile is slow, so most configs here differ only in their launch."""

import runpy
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as device
import pytest
from projects import ones, statuses, wait_until

import tunewell as tw
from tunewell.core import children
from tunewell.measure import executors
from tunewell.toolchain.binaries import BinaryCache, Shelf

pytestmark = pytest.mark.needs("pocl")

SAXPY = """
__kernel void saxpy(int n, float a, __global const float *x, __global float *y) {
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) y[i] += a * x[i];
}
"""
# The number of groups chooses the fault.
FAULTY = """
__kernel void faulty(__global int *y, __local int *scratch) {
    int groups = get_num_groups(0);
    scratch[0] = 7;
    if (groups == 2) y[1L << 44] = 1;
    while (groups == 3 && *(volatile __global int *)y >= 0) {}
    if (groups == 4) y[4] = 1;
    if (groups != 5) y[0] = scratch[0];
}
"""
DECLARED = f"""
kernel = tw.Kernel(
    "saxpy", tw.OpenCL({SAXPY!r}, grid=lambda p: p["GROUPS"], block=8),
    space=tw.Space({{"GROUPS": [1, 2, 3]}}), key=["n"],
)
def call(n=64):
    try:
        kernel(n, 2.0, np.ones(n, np.float32), y := np.ones(n, np.float32))
    except tw.Error as error:
        return str(error)
    return float(y.sum())
"""
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def queue():
    return cl.CommandQueue(cl.create_some_context(interactive=False))


@pytest.fixture(scope="module")
def _binaries(tmp_path_factory):
    return tmp_path_factory.mktemp("binaries")


@pytest.fixture
def built(home, _binaries):
    """A home with the binaries of the tests before it."""
    home.mkdir()
    (home / "binaries").symlink_to(_binaries)


def saxpy(groups=(1, 2), source=SAXPY, launch=(), **keywords):
    launch = {"grid": lambda p: p["GROUPS"], "block": 8, **dict(launch)}
    keywords = {"key": ["n"], "reference": lambda n, a, x, y: {"y": a * x + y}, **keywords}
    return tw.Kernel("saxpy", tw.OpenCL(source, **launch), space=tw.Space({"GROUPS": groups}), **keywords)


@pytest.mark.usefixtures("real_clock")
def test_configs_that_differ_in_their_launch_share_a_binary_but_not_a_time(spent):
    kernel = saxpy([1, 2, 3])
    decision = kernel.resolve(64, 2.0, ones(), ones())
    assert (spent("compiles"), spent("trials")) == (1, 3)
    assert all(0 < each.time_ms < 1000 for each in decision.measurements)
    kernel.resolve(100, 2.0, ones(100), ones(100))
    assert (spent("compiles"), spent("trials")) == (0, 3)


@pytest.mark.usefixtures("built")
def test_an_idle_worker_gives_the_device_back(monkeypatch):
    monkeypatch.setattr(executors, "_DEVICE_IDLE_SECONDS", 0.01)
    saxpy().resolve(64, 2.0, ones(), ones())
    wait_until(
        lambda: not any(each.is_alive for each in children._children if isinstance(each, executors.Worker)),
        10,
    )


@pytest.mark.usefixtures("built")
def test_device_arrays_are_tuned_on_copies_and_callbacks_get_their_kind(queue):
    seen = set()

    def reference(n, a, x, y):
        seen.update(map(type, (x, y)))
        y += a * x
        x.fill(0)
        return {"y": y}

    kernel = saxpy(reference=reference)
    x, y = (device.to_device(queue, ones()) for _ in range(2))
    for calls in 1, 2, 3, 4:
        kernel(64, 2.0, x, y)
        assert (y.get() == 1 + 2 * calls).all() and (x.get() == 1).all()
    assert seen == {device.Array}


@pytest.mark.usefixtures("built")
def test_a_python_rival_is_tried_on_copies_on_the_device(queue):
    def library(n, a, x, y):
        assert isinstance(y, device.Array)
        y += x

    rival = tw.Kernel("library", tw.Python(library, outputs=["y"]), space=tw.Space({}), key=["n"])
    op = tw.Op("add", [saxpy([1]), rival], reference=lambda n, a, x, y: {"y": x + y})
    x, y = (device.to_device(queue, ones()) for _ in range(2))
    assert statuses(op.resolve(64, 1.0, x, y), "solver") == {"saxpy": "ok", "library": "ok"}
    op(64, 1.0, x, y)
    assert (y.get() == 2).all()


@pytest.mark.usefixtures("built")
def test_symbols_make_any_argument_a_keyword(queue):
    def reference(n, a, y, *, table):
        return {"y": a * table + y}

    kernel = saxpy([1], launch={"symbols": {"x": "table"}}, reference=reference)
    table, y = (device.to_device(queue, each * ones()) for each in (2, 1))
    for _ in range(4):
        kernel(64, 3.0, y, table=table)
    assert (y.get() == 25).all() and (table.get() == 2).all()


@pytest.mark.usefixtures("built")
def test_a_launch_joins_the_arrays_own_queue_and_does_not_wait(queue):
    kernel, (x, y) = saxpy(mode="serve"), (device.to_device(queue, ones()) for _ in range(2))
    for call in lambda: kernel(64, 1.0, x, y), lambda: kernel(64, 1.0, x.data, y=y.data, queue=queue):
        for _ in range(4):
            y.fill(1).finish()
            cl.enqueue_barrier(queue, [held := cl.UserEvent(queue.context)])
            try:
                call()
                before = y.get(cl.CommandQueue(queue.context))
            finally:
                held.set_status(cl.command_execution_status.COMPLETE)
            assert (before == 1).all() and (y.get() == 2).all()


@pytest.mark.usefixtures("built")
def test_bare_buffers_other_queues_contexts_and_offsets(queue):
    kernel, x = saxpy(reference=None), device.to_device(queue, ones())
    y = device.to_device(cl.CommandQueue(queue.context), ones(128))
    elsewhere = device.to_device(cl.CommandQueue(cl.Context([queue.device])), ones())
    for _ in range(3):
        kernel(64, 1.0, x.data, y.data)
        kernel(64, 2.0, x, y[64:])
        kernel(64, 1.0, ones(), y)
        kernel(64, 1.0, elsewhere, elsewhere)
    assert (y.get() == 7).all() and (elsewhere.get() == 8).all()
    with pytest.raises(tw.ArgumentError, match="different OpenCL contexts"):
        kernel(64, 1.0, x, elsewhere)


@pytest.mark.usefixtures("built")
def test_bare_buffers_wait_for_earlier_work_on_any_queue(queue):
    kernel, (x, y) = saxpy(mode="serve"), (device.to_device(queue, ones()) for _ in range(2))
    for value in range(2, 7):
        with cl.CommandQueue(queue.context) as own:
            held = cl.UserEvent(queue.context)
            cl.enqueue_fill_buffer(own, y.data, np.float32(value), 0, y.nbytes, wait_for=[held])
            threading.Timer(0.05, held.set_status, [cl.command_execution_status.COMPLETE]).start()
            kernel(64, 1.0, x.data, y.data)
        with warnings.catch_warnings(action="error"):
            kernel(64, 1.0, x.data, y.data)
        assert (y.get() == value + 2).all()


@pytest.mark.usefixtures("built")
def test_host_arrays_stay_aliased():
    kernel, both = saxpy([1], check=False), ones(96)
    kernel(32, 1.0, both, both)
    kernel(32, 1.0, both[:64], both[32:])
    assert both.tolist() == [2] * 32 + [3] * 32 + [1] * 32
    with pytest.raises(tw.Error, match="Pass a copy"):
        kernel(32, 1.0, both[:64], both[1:])


@pytest.mark.usefixtures("built")
def test_a_warm_call_follows_the_arguments_that_the_grid_reads(queue):
    text = "kernel void count(int groups, global const char *like, global int *y) { *y = get_num_groups(0); }"
    source = tw.OpenCL(text, grid=lambda p: p["groups"] or p["like"].size, block=1, sizes={"y": 1})
    kernel, y = tw.Kernel("count", source, space=tw.Space({}), mode="serve"), device.zeros(queue, 1, np.int32)
    for groups, size in [(3, 1), (3, 1), (3, 1), (5, 1), (0, 2), (0, 2), (0, 7), (3, 7)]:
        kernel(groups, device.zeros(queue, size, np.int8), y)
        assert y.get() == [groups or size]
    for groups in 2, 2, 2, 6:
        kernel(np.array(groups), device.zeros(queue, 1, np.int8), y)
        assert y.get() == [groups]
    with pytest.raises(tw.Error, match=r"launches nothing\. Make each size in `grid` at least 1"):
        kernel(-1, device.zeros(queue, 1, np.int8), y)


@pytest.mark.usefixtures("built")
def test_threads_launch_with_their_own_arguments(queue):
    kernel, x = saxpy(mode="serve"), device.to_device(queue, ones())
    outputs = [device.zeros(queue, 64, np.float32) for _ in range(4)]

    def work(at):
        for _ in range(300):
            kernel(64, float(at), x, outputs[at])

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert [set(each.get()) for each in outputs] == [{0}, {300}, {600}, {900}]


@pytest.mark.usefixtures("built")
def test_wrong_arguments_are_refused_on_the_warm_path_too(queue):
    kernel = saxpy(launch={"sizes": {"y": "n"}}, mode="serve")
    x, y = (device.to_device(queue, ones(128)) for _ in range(2))
    for _ in range(3):
        kernel(64, 1.0, x, y)
        kernel(64, 1.0, x.data, y.data)
    frozen = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 512)
    for arguments, fault in [
        ((64, 1e300, x, y), "overflows"),
        ((2**31, 1.0, x, y), "overflows"),
        ((64, "1", x, y), "must be a number"),
        ((64, 1.0, x.astype(np.float64), y), "must be float32"),
        ((64, 1.0, x[::2], y), "not contiguous"),
        ((64, 1.0, x[1:], y), "needs a multiple of"),
        ((64, 1.0, x, y[:32]), "needs at least n"),
        ((64, 1.0, x.data, y[:32].copy().data), "needs at least n"),
        ((64, 1.0, x.data, frozen), "read-only"),
        ((64, 1.0, None, y), "must be an array"),
    ]:
        with pytest.raises(tw.ArgumentError, match=fault):
            kernel(*arguments)
    assert (y.get()[:64] == 7).all()


@pytest.mark.real_time
def test_f27_f28_a_bad_candidate_is_only_a_status_and_one_over_the_limits_never_runs():
    source = tw.OpenCL(
        FAULTY, grid=lambda p: p["GROUPS"], block=1, shared=lambda p: 4 << 30 * (p["GROUPS"] > 5)
    )
    kernel = tw.Kernel(
        "faulty",
        source,
        space=tw.Space({"GROUPS": [6, 0, 1, 2, 3, 4, 5]}),
        reference=lambda y: {"y": np.int32([7, 0, 0, 0])},
        timeout=1.5,
    )
    decision = kernel.resolve(y := np.zeros(4, np.int32))
    expected = {1: "ok", 2: "crash", 3: "timeout", 4: "wrong_result", 5: "wrong_result"}
    assert statuses(decision, "GROUPS") == expected
    assert any("wrote outside y" in (each.reason or "") for each in decision.measurements)
    with pytest.raises(tw.Error, match="bytes of shared memory, and the device has"):
        kernel.run({"GROUPS": 6}, y)


def test_f5_headers_flags_and_constants_reach_the_binary_and_its_key(tmp_path, spent):
    (folder := tmp_path / "a folder").mkdir()
    (headers := tmp_path / "more headers").mkdir()
    (headers / "more.h").write_text("#define MORE TEN\n")
    (folder / "put.cl").write_text(
        "#include <value.h>\n#include <pyopencl-complex.h>\n"
        "kernel void put(global T *y) { *y = cfloat_new(VALUE, 0).real + MORE; }"
    )

    def put(value, dtype=np.int32):
        (folder / "value.h").write_text(f"#include <more.h>\n#define VALUE {value}\n")
        flags = ["-DTEN=10", "-I", headers]
        source = tw.OpenCL(folder / "put.cl", grid=1, block=1, flags=flags, constants={"T": "int"})
        tw.Kernel("put", source, space=tw.Space({}), mode="serve")(y := np.zeros(1, dtype))
        return y[0], spent("compiles")

    assert [put(1), put(2), put(1)] == [(11, 1), (12, 1), (11, 0)]
    with pytest.raises(tw.ArgumentError, match="is float32, which does not fit T"):
        put(1, np.float32)


def test_a_binary_from_pocl_holds_the_code_for_its_block_and_no_stand_in(home):
    for block in 2, 4:
        saxpy([1], launch={"block": block}, mode="serve")(64, 1.0, ones(), ones())
    images = [each.image for each in BinaryCache(home)]
    assert [(b"/2-1-1-" in each, b"/4-1-1-" in each, b"/0-0-0" in each) for each in images] == [
        (True, False, False),
        (False, True, False),
    ]


def test_a_hint_that_changes_nothing_is_timed_once(spent):
    text = "static HINT int unused(void) { return 7; }\nkernel void put(global int *y) { *y = 7; }"
    kernel = tw.Kernel("put", tw.OpenCL(text, grid=1, block=1), space=tw.Space({"HINT": tw.Inline()}))
    with warnings.catch_warnings(action="ignore"):
        decision = kernel.resolve(np.zeros(1, np.int32))
    assert (len(decision.measurements), spent("compiles"), spent("trials")) == (3, 3, 1)


def test_a_bundle_serves_the_same_driver_and_no_other(project):
    script = DECLARED + "say(call())"
    assert project.python(script)["value"] == 192
    assert project.tunewell("bundle", "-o", "out.zip").err == ""
    shutil.rmtree(project.home)
    served = project.python(script, TUNEWELL_DATABASES="out.zip", TUNEWELL_MODE="strict")
    assert (served["value"], served["compiles"]) == (192, 0)
    other = project.python(script, TUNEWELL_DATABASES="out.zip", POCL_EXTRA_BUILD_FLAGS="-DOTHER")
    assert (other["value"], other["compiles"]) == (192, 1)


@pytest.mark.parametrize(
    ("launch", "fault"),
    [
        ({"grid": 0}, "launches nothing"),
        ({"grid": None}, "without `grid`"),
        ({"grid": lambda p: p["n"] / 5}, "whole numbers. Divide with `//`"),
        ({"grid": lambda p: p["m"]}, r"raised KeyError\('m'\).* holds: device, n, a, x, y, GROUPS"),
        ({"grid": "many"}, "Give whole numbers, or a function"),
        ({"block": (1, 1, 1, 1)}, "one, two or three"),
        ({"block": (1024, 1024)}, "1048576 threads, and the device allows"),
        ({"arch": "sm_90"}, "builds only for a device that is there"),
        ({"compiler": "clang"}, "Leave `compiler` out"),
        ({"flags": "-O3"}, "Correct `flags`"),
        ({"symbols": {"d_filter": "filter"}}, "no pointer argument of saxpy"),
        ({"symbols": ["x"]}, "Write it like"),
        ({"source": SAXPY.replace("a * x", "b * x")}, r"<saxpy>:3:.*undeclared identifier 'b'"),
        ({"source": SAXPY.replace("__kernel", "")}, "INVALID_KERNEL_NAME"),
    ],
)
def test_a_faulty_declaration_gets_its_remedy(launch, fault):
    launch = dict(launch)
    with pytest.raises(tw.Error, match=fault):
        saxpy([1], launch.pop("source", SAXPY), launch)(64, 1.0, ones(), ones())


@pytest.mark.parametrize(
    ("before", "remedy"),
    [
        ("sys.modules['pyopencl'] = None", 'pip install "pyopencl'),
        ("os.environ['OCL_ICD_VENDORS'] = os.getcwd()", "pocl-opencl-icd"),
        ("os.environ['POCL_DEVICES'] = 'none'", "No OpenCL device was found"),
        ("os.environ['PYOPENCL_CTX'] = '0:9'", "Choose from: 0:0"),
    ],
)
def test_what_is_missing_is_named_at_the_first_call(project, before, remedy):
    script = f"{DECLARED}assert 'pyopencl' not in sys.modules\n{before}\nsay(call())"
    assert remedy in project.python(script)["value"]


def test_an_array_on_another_device_is_refused(project):
    script = """
import pyopencl as cl, pyopencl.array
queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[1:]))
try:
    kernel(1, 1.0, *[pyopencl.array.empty(queue, 1, np.float32)] * 2)
except tw.ArgumentError as error:
    say(str(error))
"""
    assert "Set PYOPENCL_CTX=0:1" in project.python(DECLARED + script, POCL_DEVICES="pthread basic")["value"]


@pytest.mark.usefixtures("built")
def test_f31_a_forked_child_is_told_and_the_parent_goes_on(project):
    script = """
import pyopencl as cl, pyopencl.array
x = pyopencl.array.to_device(cl.CommandQueue(cl.create_some_context(False)), np.ones(1, np.float32))
for _ in range(3):
    kernel(1, 1.0, x, x)
if not os.fork():
    try:
        kernel(1, 1.0, x, x)
    except tw.Error as error:
        os._exit(3 * ("after the fork" in str(error)))
say([os.waitstatus_to_exitcode(os.wait()[1]), call()])
"""
    assert project.python(DECLARED + script, TUNEWELL_MODE="serve")["value"] == [3, 192]


def test_peaks_and_the_line_for_doctor(home):
    program = saxpy()._declaration.solvers[0].program
    peaks = program._source._probes().run(Shelf(BinaryCache(home)))
    assert peaks["gflops"].keys() == {"float32", "float64"}
    assert all(0 < each < 1e6 for each in (*peaks["gflops"].values(), peaks["bandwidth"][-1]["gb_per_s"]))
    assert (
        tw.OpenCL("")._describe().startswith(program.place().device.key)
        and "PoCL" in tw.OpenCL("")._describe()
    )


@pytest.mark.parametrize("name", ["matmul", "convolution", "reduction"])
def test_the_examples_run(name, capsys):
    with tw.options(budget=2):
        runpy.run_path(str(EXAMPLES / "opencl" / f"{name}.py"), run_name="__main__")
    assert "Decision" in capsys.readouterr().out


def test_a_candidate_that_writes_to_an_input_is_blamed_and_no_other():
    text = """kernel void f(global const float *x, global float *y) {
        if (get_global_id(0)) return;
        *y += 2 * *x;
        if (get_num_groups(0) == 2) *(global float *)x = 0;
    }"""
    source = tw.OpenCL(text, grid=lambda p: p["GROUPS"], block=1)
    space = tw.Space({"GROUPS": [1, 2, 3]})
    decision = tw.Kernel("f", source, space=space, reference=lambda x, y: {"y": y + 2 * x}).tune(
        ones(1), ones(1)
    )
    assert statuses(decision, "GROUPS") == {1: "ok", 2: "crash", 3: "ok"}
    assert [each.reason for each in decision.measurements if each.reason] == [
        "it wrote to or beside the input x"
    ]


def test_a_python_function_alone_is_not_tuned_on_the_caller_s_device_memory(queue):
    def add(x, y):
        y += x.get() if isinstance(y, np.ndarray) else x

    x, y = (device.to_device(queue, ones()) for _ in range(2))
    kernel = tw.Kernel("add", tw.Python(add, outputs=["y"]), space=tw.Space({}))
    for given in y, y.data, [y]:
        with pytest.raises(tw.ArgumentError, match=r"y holds a device's memory.*`outputs=`"):
            kernel(x, given)
    assert (y.get() == 1).all()
    kernel(x, host := ones())
    assert (host == 2).all()


@pytest.mark.usefixtures("built")
def test_pocl_s_code_for_a_large_grid_is_a_binary_of_its_own(home):
    large = saxpy([1], launch={"grid": lambda p: p["n"] // 8}, mode="serve")
    for n in 64, 80_000:
        large(n, 1.0, ones(n), ones(n))
    assert any(b"/8-1-1-goffs0/" in each.image for each in BinaryCache(home))


@pytest.mark.usefixtures("built")
def test_an_op_checks_a_device_array_of_a_new_kind_of_size(queue, spent):
    op = tw.Op(
        "add",
        [
            saxpy([1]),
            tw.Kernel(
                "other", tw.OpenCL(SAXPY, entry="saxpy", grid=2, block=8), space=tw.Space({}), key=["n"]
            ),
        ],
        reference=lambda n, a, x, y: {"y": np.r_[x.get()[:n] + y.get()[:n], y.get()[n:]]},
    )
    for size in 64, 64, 64, 67:
        spent("checks")
        op(64, 1.0, *(device.to_device(queue, ones(size)) for _ in range(2)))
    assert spent("checks") == 1
