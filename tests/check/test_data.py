"""A check that could not have failed is no check."""

import numpy as np
import pytest
import torch
from fake_clock import TAKES, spend
from projects import statuses

import tunewell as tw
from tunewell.catalog.open import open_database

pytestmark = pytest.mark.usefixtures("primed")

# BUG=0 is right, and by far the slowest.
SCALE = """
void scale(long n, const float *x, float *y) {
    for (long i = 0; i < n - (BUG == 1); i++) y[i] = (BUG == 3 ? y[i] : 0) + 2 * x[BUG == 2 ? n - 1 - i : i];
    takes(BUG ? 0.01 : 1);
}
"""
GATHER = """
void gather(long n, const int *at, const float *x, float *y) {
    for (long i = 0; i < n; i++) y[i] = x[at[BUG ? 0 : i]];
    takes(BUG ? 0.01 : 1);
}
"""
DOUBLE = """
void twice(long n, const int *x, int *y) {
    for (long i = 0; i < n - BUG; i++) y[i] = 2 * x[i];
    takes(BUG ? 0.01 : 1);
}
"""


def varied(n=40):
    return np.random.default_rng(n).normal(size=n).astype(np.float32)


def scaler(reference=True, bugs=(0, 1, 2, 3)):
    right = (lambda n, x, y: {"y": 2 * x}) if reference else None
    return tw.Kernel("scale", tw.C(TAKES + SCALE), space=tw.Space({"BUG": bugs}), key=["n"], reference=right)


@pytest.mark.parametrize("fill", [0, 1, np.nan, np.inf])
@pytest.mark.parametrize("bug", [1, 2, 3])
@pytest.mark.parametrize("reference", [True, False])
def test_a_warm_up_hides_no_fault(fill, bug, reference):
    kernel = scaler(reference, (0, bug))
    kernel(40, np.full(40, fill, np.float32), np.zeros(40, np.float32))
    kernel(40, x := varied(), y := varied(41)[:40])
    assert np.array_equal(y, 2 * x)


def test_a_winner_that_needs_a_cleared_output_is_refused_on_ordinary_data():
    decision = scaler(bugs=(0, 3)).resolve(40, varied(), np.zeros(40, np.float32))
    assert (decision.config, statuses(decision, "BUG")[3]) == ({"BUG": 0}, "wrong_result")


def test_an_accumulator_that_the_default_needs_cleared_too_may_stay_cleared():
    text = "void total(long n, const float *x, float *y) { while (n--) y[0] += x[n]; y[1] += 0 * B; }"
    reference = lambda n, x, y: {"y": [x.sum(), 0]}  # noqa: E731
    kernel = tw.Kernel("total", tw.C(text), space=tw.Space({"B": [1, 2]}), reference=reference)
    assert set(statuses(kernel.resolve(40, varied(), np.zeros(2, np.float32)), "B").values()) == {"ok"}


def test_one_nan_in_a_sum_hides_no_fault():
    def total(x, *, SKIP):
        spend(2 - SKIP)
        return x[SKIP:].sum()

    x = varied(5000)
    x[1234] = np.nan
    kernel = tw.Kernel("total", tw.Python(total), space=tw.Space({"SKIP": [0, 1]}))
    assert statuses(kernel.resolve(x), "SKIP") == {0: "ok", 1: "wrong_result"}


@pytest.mark.parametrize("library", [np, torch])
def test_a_function_of_positive_numbers_gets_those(library):
    def root(x, *, FLIP):
        assert (x >= 0).all()
        spend(2 - FLIP)
        return library.sqrt(library.flip(x, (0,)) if FLIP else x)

    kernel = tw.Kernel("root", tw.Python(root, outputs=[]), space=tw.Space({"FLIP": [0, 1]}))
    assert statuses(kernel.resolve(library.ones(9)), "FLIP") == {0: "ok", 1: "wrong_result"}


def test_an_empty_call_decides_nothing_and_stays_warm(home, spent):
    kernel, empty = scaler(), np.zeros(0, np.float32)
    for _ in range(50):
        kernel(0, empty, empty)
    assert kernel.resolve(0, empty, empty).origin == "default"
    assert [spent(each) for each in ("searches", "trials", "checks")] == [0, 0, 0]
    assert not list(open_database(home).decisions())


def test_integers_are_never_made_up_and_tuning_waits_for_real_ones(home, spent):
    seen = []

    def reference(n, x, y):
        seen.append(x.copy())
        return {"y": 2 * x}

    kernel = tw.Kernel("twice", tw.C(TAKES + DOUBLE), space=tw.Space({"BUG": [0, 1]}), reference=reference)
    for _ in range(1000):
        kernel(9, np.zeros(9, np.int32), np.zeros(9, np.int32))
    assert not np.any(seen) and len(seen) < 15 and not list(open_database(home).decisions())
    kernel(9, x := np.arange(9, dtype=np.int32), y := np.zeros(9, np.int32))
    assert np.array_equal(y, 2 * x) and spent("searches") == 1


@pytest.mark.filterwarnings("ignore:.*fails its check")
def test_a_pass_on_constant_indices_holds_only_for_constant_ones(spent):
    def make():
        return tw.Kernel("gather", tw.C(TAKES + GATHER), space=tw.Space({"BUG": [0, 1]}), key=["n"])

    kernel, x, y = make(), varied(), varied(41)[:40]
    for each in kernel, kernel, make():
        each(40, np.zeros(40, np.int32), x, y)
    assert (kernel.resolve(40, np.zeros(40, np.int32), x, y).config, spent("checks")) == ({"BUG": 1}, 0)
    kernel(40, np.arange(40, dtype=np.int32), x, y)
    assert np.array_equal(y, x) and spent("checks") == 1


@pytest.mark.filterwarnings("ignore:.*fails its check")
@pytest.mark.parametrize("first", [0.0, 1.0])
def test_a_factor_of_zero_or_one_hides_no_fault(first):
    def axpy(a, x, y, *, FORGETS):
        spend(2 - FORGETS)
        y += (a * a if FORGETS else a) * x

    kernel = tw.Kernel("axpy", tw.Python(axpy, outputs=["y"]), space=tw.Space({"FORGETS": [0, 1]}))
    kernel(first, varied(), varied())
    kernel(3.0, x := varied(), y := np.zeros(40, np.float32))
    assert np.array_equal(y, 3 * x)


@pytest.mark.parametrize("keeps_its_dict", [False, True])
def test_a_reference_may_reuse_its_buffer(keeps_its_dict):
    kept = {"y": np.empty(40, np.float32)}

    def reference(n, x, y):
        np.multiply(x, 2, out=kept["y"])
        return kept if keeps_its_dict else dict(kept)

    kernel = tw.Kernel("scale", tw.C(TAKES + SCALE), space=tw.Space({"BUG": [0, 2]}), reference=reference)
    assert statuses(kernel.resolve(40, *np.ones((2, 40), np.float32)), "BUG") == {0: "ok", 2: "wrong_result"}
