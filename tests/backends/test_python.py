import collections
import concurrent.futures
import dataclasses
import enum
import functools
import importlib.util
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_clock import spend
from projects import ones, statuses

import tunewell as tw

TWO = tw.Space({"MODE": [0, 1]})


def kernel(function, outputs=None, space=TWO, **keywords):
    return tw.Kernel("k", tw.Python(function, outputs=outputs), space=space, **keywords)


def test_f9_each_dtype_and_layout_gets_its_own_winner():
    def function(x, *, MODE):
        spend(0.1 if 2 * (x.dtype == np.float64) + x.flags.f_contiguous == MODE else 0.6)
        return MODE

    for key in ["x"], []:
        tuned = kernel(function, space=tw.Space({"MODE": range(4)}), key=key, check=False)
        for _ in range(2):
            assert [tuned(np.ones((3, 5), dtype, order)) for dtype in ("f4", "f8") for order in "CF"] == [
                0,
                1,
                2,
                3,
            ]


def test_f15_every_trial_starts_from_the_caller_s_data():
    seen = set()

    def function(x, log, nested, *, MODE):
        seen.add((x.sum(), len(log), nested["y"][0].sum()))
        x += 1
        log.append(MODE)
        nested["y"][0] += 1

    x, log, y = ones(4), [], ones(4)
    kernel(function, check=False)(x, log, {"y": [y]})
    assert (seen, x.sum(), len(log), y.sum()) == ({(4, 0, 4)}, 8, 1, 8)


def test_copies_keep_strides_alignment_and_aliasing():
    base = np.arange(101.0)
    first, second = base[1:51][::-2], base[3:63].reshape(6, 10).T
    second.flags.writeable = False
    facts = set()

    def function(a, b, same, *, MODE):
        address = a.__array_interface__["data"][0]
        facts.add(
            (
                a.strides,
                b.strides,
                address % 4096,
                address - b.__array_interface__["data"][0],
                a is same,
                b.flags.writeable,
            )
        )
        a += b[0, 0]

    kernel(function)(first, second, first)
    assert len(facts) == 1
    assert (base[50], base[49]) == (53, 49)


def test_f14_inputs_are_not_copied_and_cannot_be_spoilt():
    weights, table, shared = np.arange(64.0), np.arange(64.0), set()
    table.flags.writeable = False

    def function(w, t, y, *, MODE):
        shared.add(np.shares_memory(w, weights) and np.shares_memory(t, table))
        if MODE:
            w += 1
        y[:] = w

    decision = kernel(function, outputs=["y"]).resolve(weights, table, ones())
    assert (shared, weights.sum(), statuses(decision, "MODE")) == ({True}, 2016, {0: "ok", 1: "launch_error"})


def test_results_of_any_shape_are_compared():
    def function(x, *, MODE):
        return {"sum": x.sum() + (MODE == 2), "parts": (x[:2] * 1, "text" if MODE != 3 else "other", None)}

    decision = kernel(function, space=tw.Space({"MODE": [0, 1, 2, 3, 4]})).resolve(
        torch.ones(4, dtype=torch.bfloat16)
    )
    assert statuses(decision, "MODE") == {0: "ok", 1: "ok", 2: "wrong_result", 3: "wrong_result", 4: "ok"}


def test_defaults_keywords_and_star_arguments(spent):
    def function(x, *rest, scale=2, MODE, **spare):
        return x * scale + sum(rest) + spare.get("extra", 0)

    tuned = kernel(
        function,
        key=["scale"],
        reference=lambda x, *rest, scale=2, extra=0: {"return": x * scale + sum(rest) + extra},
    )
    for _ in range(2):
        assert [tuned(1), tuned(x=1, scale=2), tuned(1, 5, 6), tuned(1, scale=3), tuned(1, extra=4)] == [
            2,
            2,
            13,
            3,
            6,
        ]
    assert spent("searches") == 2
    with pytest.raises(tw.ArgumentError, match=r"\.run\(config"):
        tuned(1, MODE=0)


def test_a_reference_gets_the_defaults_that_it_asks_for():
    tuned = kernel(lambda x, scale=3, *, MODE: x * scale, reference=lambda x, scale: {"return": x * scale})
    assert tuned(2) == 6


def test_values_of_any_kind_come_back_live_from_the_store():
    class Order(enum.Enum):
        ROW = 1

    def function(x, *, apply, dtype, tile, order):
        return float(apply(x.astype(dtype)).sum())

    space = tw.Space({"apply": [np.abs], "dtype": [np.float64], "tile": [(2, 4)], "order": [Order.ROW]})
    for origin in "tuned", "stored":
        decision = kernel(function, space=space).resolve(ones())
        assert decision.origin == origin
        assert decision.config == {"apply": np.abs, "dtype": np.float64, "tile": (2, 4), "order": Order.ROW}


def test_partials_methods_and_byte_arrays():
    class Filler:
        def __call__(self, value, data, *, MODE):
            data.extend(bytes([value]))

    data = bytearray()
    kernel(functools.partial(Filler(), 7))(data)
    assert data == b"\x07"


def test_a_kernel_may_call_another_that_is_cold():
    inner = tw.Kernel("inner", tw.C("int inner(int v) { return v + 1 + 0 * MODE; }"), space=TWO, key=["v"])
    assert kernel(lambda v, *, MODE: inner(v))(1) == 2


def test_a_function_that_lacks_a_parameter_or_an_output_says_so():
    with pytest.raises(tw.Error, match="does not take the parameter 'MODE'"):
        kernel(lambda x: x)(1)
    with pytest.raises(tw.Error, match="Did you mean 'out'"):
        kernel(lambda out, MODE: None, outputs=["outt"])(ones())


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: np.ndarray


@pytest.mark.parametrize("holder", [collections.OrderedDict, types.SimpleNamespace, Frozen])
def test_f15_arrays_are_staged_inside_any_plain_holder(holder):
    def function(state, *, MODE):
        (state["w"] if isinstance(state, dict) else state.w)[:] += 1

    kernel(function)(holder(w=(w := ones(1))))
    assert w[0] == 2


def test_gradients_and_masks_are_kept_and_left_alone():
    def step(p, x, *, MODE):
        (x * x).sum().backward()
        with torch.no_grad():
            p -= p.grad

    p, x = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    p.grad = torch.ones(1)
    kernel(step, outputs=["p"])(p, x)
    assert (p.item(), x.grad.item()) == (0, 2)
    masked = np.ma.masked_array([1.0, 100.0], [False, True])
    summed = kernel(
        lambda x, MODE: np.asarray(x).sum() if MODE else x.sum(), reference=lambda x: {"return": x.sum()}
    )
    assert statuses(summed.resolve(masked), "MODE") == {0: "ok", 1: "wrong_result"}


def test_plain_objects_are_compared_by_their_fields_and_python_floats_by_the_arguments_precision():
    class Result:
        def __init__(self, value):
            self.value = value

    def function(x, *, MODE):
        return Result([float(x.sum()) * (1, 1 + 1e-6, 0)[MODE]])

    decision = kernel(function, space=tw.Space({"MODE": range(3)})).resolve(ones())
    assert statuses(decision, "MODE") == {0: "ok", 1: "ok", 2: "wrong_result"}


def test_a_kernel_may_call_a_cold_one_from_a_pool_of_threads():
    inner = tw.Kernel("inner", tw.Python(lambda v, MODE: v + 1), space=TWO)

    def function(*, MODE):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return sum(pool.map(inner, range(3)))

    assert kernel(function, timeout=30)() == 6


JITTED = """
import numba

@numba.njit("void(int64, float32[:], float32[:], int64)")
def add(n, x, y, STEP):
    for i in range(n):
        y[i] += {factor} * x[i]

def wrapper(n, x, y, *, STEP):
    add(n, x, y, STEP)

def compiling(n, x, y, *, STEP):
    numba.njit("void(float32[:], float32[:])")(lambda x, y: y.fill(x[0] + {factor}))(x, y)

def tuned(function):
    kernel = tw.Kernel("add", tw.Python(function, outputs=["y"]), space=tw.Space({{"STEP": [1, 2]}}))
    kernel(4, np.ones(4, "f4"), y := np.ones(4, "f4"))
    return float(y.sum())

say([tuned(add), tuned(wrapper), tuned(compiling), numba.__file__])
"""


def test_numba_with_an_explicit_signature_and_outputs_wherever_it_is_installed(project):
    if not importlib.util.find_spec("numba"):
        pytest.skip("needs numba, which has no release for this Python yet")
    (elsewhere := project.folder / "libs").mkdir()
    for name in "numba", "llvmlite":
        (elsewhere / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    usual, moved, edited = (
        project.python(JITTED.format(factor=factor), **where)
        for factor, where in ((1, {}), (1, {"PYTHONPATH": elsewhere}), (2, {"PYTHONPATH": elsewhere}))
    )
    assert moved["value"][3].startswith(str(elsewhere))
    seen = [(*each["value"][:3], each["searches"]) for each in (usual, moved, edited)]
    assert seen == [(8, 8, 8, 3), (8, 8, 8, 0), (12, 12, 12, 3)]


ANOTHER_JIT = """
import functools, os, threading

class Compiled:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.process, self.lock = os.getpid(), threading.Lock()

    def __call__(self, x, y, **config):
        if not x.flags.writeable:
            raise TypeError("no matching signature")
        return self.__wrapped__(x, y, **config)
"""


def test_any_library_that_was_installed_outside_site_packages_counts_by_what_it_wraps(project):
    project.write("libs/jit/__init__.py", ANOTHER_JIT)
    project.write("libs/jit-1.0.dist-info/RECORD", "jit/__init__.py,,\n")
    code = """
    import jit
    @jit.Compiled
    def copy(x, y, *, STEP):
        y[:] = x
    kernel = tw.Kernel("copy", tw.Python(copy, outputs=["y"]), space=tw.Space({"STEP": [1, 2]}))
    kernel(np.ones(4), y := np.zeros(4))
    say(y.sum())
    """
    runs = [project.python(code, PYTHONPATH=project.folder / "libs") for _ in range(2)]
    assert [(each["value"], each["searches"]) for each in runs] == [(4, 1), (4, 0)]
