import numpy as np
import pytest
import torch
from fake_clock import TAKES
from projects import SAXPY, ones, saxpy, statuses

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.check.closeness import Precision
from tunewell.check.expected import Expected

pytestmark = pytest.mark.usefixtures("primed")

COPY = """
void copy(long n, const float *x, float *y) {
    for (long i = 0; i < (MODE == 1 ? 0 : MODE == 2 ? n + 1 : n); i++) y[i] = x[i];
    if (MODE == 3) y[-1] *= 2;
    if (MODE == 4) ((float *)x)[0] = 5;
    if (MODE == 5) y[0] += 0 * x[n];
}
"""


def copier(modes, **keywords):
    return tw.Kernel("copy", tw.C(COPY), space=tw.Space({"MODE": modes}), **keywords)


def fault(got, want, **tolerance):
    mismatch = Expected(want, Precision(tw.Tolerance(**tolerance))).mismatch(got, "y")
    return mismatch and mismatch.detail


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("f2", 1e-2), ("f4", 1e-4), ("f8", 1e-9), ("c8", 1e-4), ("c16", 1e-9)]
)
def test_the_bound_is_rtol_times_the_value_plus_rtol_times_the_rms(dtype, rtol):
    want = np.array([0, 0, 0, 2.0])
    for index, bound in (0, rtol), (3, 3 * rtol):
        for share, passes in (0.8, True), (1.2, False):
            got = want.copy()
            got[index] += share * bound
            assert (fault(got.astype(dtype), want) is None) == passes


def test_integers_match_exactly_and_non_finite_values_must_be_the_same():
    assert (
        fault(np.array([2**62]), np.array([2**62 + 1]), rtol=1)
        == "y[0] is 4611686018427387904, not 4611686018427387905"
    )
    odd = np.array([np.nan, np.inf, -np.inf, 1.0])
    assert fault(odd * (1 + 1e-12), odd) is None
    for wrong in (
        [0, np.inf, -np.inf, 1],
        [np.nan, -np.inf, -np.inf, 1],
        [np.nan, 1e308, -np.inf, 1],
        [np.nan, np.inf, -np.inf, 2],
    ):
        assert fault(np.array(wrong), odd)
    assert fault(np.array([1e200, 5e199]), np.array([1e200, 1e200]))
    assert fault(torch.tensor([1.0078], dtype=torch.bfloat16), np.ones(1)) is None


def test_shapes_must_agree_and_a_late_fault_is_found():
    assert "shape (2, 3), not (3, 2)" in fault(np.ones((2, 3)), np.ones((3, 2)))
    assert fault(np.ones(6), np.ones((3, 2))) is None
    got = np.ones((400, 500), order="F")
    got[399, 498] = 0
    assert fault(got, np.ones((400, 500))).startswith("y[399, 498] is 0.0")


@pytest.mark.parametrize("reference", [lambda n, x, y: {"y": x}, None], ids=["reference", "default"])
def test_an_output_that_is_right_already_is_checked_again_from_scrambled_contents(reference):
    decision = copier([0, 1], reference=reference).resolve(64, ones(), ones())
    assert statuses(decision, "MODE") == {0: "ok", 1: "wrong_result"}


def test_the_expected_result_is_recomputed_for_the_scrambled_contents():
    assert statuses(saxpy().resolve(64, 0.0, ones(), ones()), "BLOCK") == {16: "ok", 64: "ok"}


def test_straying_outside_an_array_or_writing_an_input_is_caught_even_unchecked():
    memory, x = np.zeros(66, np.float32), ones()
    decision = copier([0, 2, 3, 4], check=False).resolve(64, x, memory[1:65])
    assert statuses(decision, "MODE") == {0: "ok", 2: "wrong_result", 3: "wrong_result", 4: "crash"}
    assert not memory.any() and x[0] == 1
    assert statuses(copier([0, 5]).resolve(64, x, 0 * x), "MODE")[5] == "wrong_result"


def test_an_input_that_aliases_an_output_does_so_in_the_worker_too():
    text = "void shift(long n, const float *x, float *y) { for (long i = 0; i < n; i++) y[i] = x[i] + MODE; }"
    memory = np.zeros(9, np.float32)
    expected = {"y": np.arange(1, 9)}
    tw.Kernel("shift", tw.C(text), space=tw.Space({"MODE": [2, 1]}), reference=lambda *_: expected)(
        8, memory[:8], memory[1:]
    )
    assert memory.tolist() == list(range(9))


def test_f15_every_timed_call_of_a_compiled_kernel_starts_from_the_same_data():
    text = TAKES + "void once(long *count) { takes(0.01); if (count[0]++ != 5 + 0 * MODE) __builtin_trap(); }"
    tw.Kernel("once", tw.C(text + " int other = MODE;"), space=tw.Space({"MODE": [0, 1]}))(
        count := np.array([5])
    )
    assert count[0] == 6


def test_when_most_disagree_nobody_wins_and_nobody_is_marked_wrong(home):
    kernel = tw.Kernel("k", tw.Python(lambda *, MODE: min(MODE, 1)), space=tw.Space({"MODE": [0, 1, 2]}))
    for _ in range(2):
        with pytest.raises(tw.TuningError, match=r"2 of 3 configs .* disagree with MODE=0.*`reference`"):
            kernel()
    assert [each.status for each in open_database(home).measurements()] == ["ok"]
    assert not list(open_database(home).decisions())


def test_the_baseline_is_the_default_or_else_the_first_that_runs():
    def function(*, MODE):
        return 1 / MODE > 0

    for default, wrong in (None, -1), ({"MODE": -1}, 1):
        kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"MODE": [0, 1, -1]}, default=default))
        assert statuses(kernel.tune(), "MODE") == {0: "launch_error", wrong: "wrong_result", -wrong: "ok"}


def test_a_check_function_sees_the_config_and_the_arguments_after_the_run(home):
    text = "void parts(float *y) { for (int i = 0; i < PARTS; i++) y[i] = 12 / PARTS; }"
    kernel = tw.Kernel(
        "parts",
        tw.C(text),
        space=tw.Space({"PARTS": [2, 5, 4]}),
        check=lambda config, y: y[: config["PARTS"]].sum() == 12,
    )
    assert statuses(kernel.resolve(ones(8)), "PARTS") == {2: "ok", 5: "wrong_result", 4: "ok"}
    assert [each.notes["checked"] for each in open_database(home).decisions()] == ["check"]


def test_a_tolerance_can_be_widened_after_everything_failed():
    text = SAXPY.replace("a * x[i]", "a * x[i] * 1.01f")
    with pytest.raises(tw.TuningError, match="Tolerance"):
        saxpy(text)(8, 2.0, ones(8), ones(8))
    assert saxpy(text, check=tw.Tolerance(0.02, 0)).resolve(8, 2.0, ones(8), ones(8)).origin == "tuned"


def test_a_winner_that_was_never_checked_is_tuned_again_once_there_is_a_check():
    assert copier([1], check=False).resolve(64, ones(), 0 * ones()).origin == "tuned"
    with pytest.raises(tw.TuningError, match="wrong_result"):
        copier([1], reference=lambda n, x, y: {"y": x})(64, ones(), 0 * ones())


def test_a_float_result_is_held_to_a_float_s_precision():
    text = "float total(long n, const float *x) { float s = 0; while (n--) s += x[n] + MODE; return s; }"
    kernel = tw.Kernel(
        "total", tw.C(text), space=tw.Space({"MODE": [1, 0]}), reference=lambda n, x: {"return": 10.0}
    )
    assert kernel(100, ones(100) / 10) == pytest.approx(10, rel=1e-5)


def test_a_reference_may_work_in_place_on_its_copies():
    def reference(n, a, x, y):
        x *= a
        y += x
        return {"y": y}

    saxpy(reference=reference)(8, 2.0, x := ones(8), y := ones(8))
    assert (x.sum(), y.sum()) == (8, 24)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda n, a, x, y: a * x + y, "must return a dict"),
        (lambda n, a, x, y: {}, "an empty dict"),
        (lambda n, a, x, y: {"Y": y}, "Did you mean 'y'"),
        (lambda n, a, x, y: {"x": x}, "'x', which is not an output"),
        (lambda n, a, x, y: 1 / 0, "reference raised ZeroDivisionError"),
        (lambda x: x, "called with the kernel's arguments: n, a, x, y"),
    ],
)
def test_a_faulty_reference_is_named_as_the_cause(reference, words):
    with pytest.raises(tw.Error, match=words):
        saxpy(reference=reference)(8, 2.0, ones(8), ones(8))


def test_a_candidate_that_is_right_only_on_its_first_call_does_not_win():
    text = """
    int once(void) {
        static int calls;
        takes(FAST ? 0.01 : 1);
        return FAST && calls++;
    }"""
    decision = tw.Kernel("once", tw.C(TAKES + text), space=tw.Space({"FAST": [0, 1]})).resolve()
    assert (decision.config, statuses(decision, "FAST")[1]) == ({"FAST": 0}, "wrong_result")


@pytest.mark.parametrize("library", [np, torch])
def test_a_reference_may_scribble_on_a_large_input_too(library):
    def reference(n, a, x, y):
        x *= a
        return {"y": x[:n] + y}

    x, y = library.ones(5_000_000, dtype=library.float32), library.ones(8, dtype=library.float32)
    saxpy(reference=reference)(8, 2.0, x, y)
    assert (x.max(), y.sum()) == (1, 24)


def test_configs_with_one_binary_are_each_shown_to_a_check_function():
    space = tw.Space({"LAYOUT": [0, 1, 2, 3]})
    kernel = tw.Kernel(
        "k", tw.C("void k(float *y) { y[0] = 1; }"), space=space, check=lambda config, y: config["LAYOUT"] % 2
    )
    assert statuses(kernel.resolve(ones()), "LAYOUT") == {
        0: "wrong_result",
        1: "ok",
        2: "wrong_result",
        3: "ok",
    }
    with pytest.raises(tw.Error, match=r"`check` must take \(config, n, x, y\)"):
        copier([0], check=lambda config: True)(1, ones(), ones())
