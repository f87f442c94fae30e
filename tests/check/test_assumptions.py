"""Seeded data must not break a right kernel, and a pass must not outlive the data that it rests on."""

import functools

import numpy as np
import pytest
from fake_clock import TAKES, spend
from projects import statuses

import tunewell as tw
from tunewell.measure import runner

pytestmark = [pytest.mark.usefixtures("primed"), pytest.mark.filterwarnings("ignore:.*fails its check")]
TWO_WAYS = tw.Space({"FAST": [0, 1]})


def varied(n):
    return np.random.default_rng(n).normal(size=n).astype(np.float32)


def integers(n, value):
    return np.full(n, value, np.int32)


def in_c(head, body, **keywords):
    """FAST=0 is by far the slower."""
    text = f"{TAKES}{head} {{ takes(FAST ? 0.01 : 1); {body} }}"
    return tw.Kernel("f", tw.C(text), space=TWO_WAYS, **{"key": ["n"], **keywords})


def both_pass(function, *args, **keywords):
    kernel = tw.Kernel("f", tw.Python(function), space=TWO_WAYS, **keywords)
    return statuses(kernel.resolve(*args), "FAST") == {0: "ok", 1: "ok"}


def test_positive_data_keeps_its_order_and_gains_no_ties():
    def bins(edges, x, *, FAST):
        spend(0.1 if FAST else 2)
        found = np.searchsorted(edges, x[:50]) if FAST else (edges < x[:50, None]).sum(1)
        return found, np.argsort(x, kind="quicksort" if FAST else "stable")

    rng = np.random.default_rng(0)
    assert both_pass(bins, np.sort(rng.random(100)), rng.random(30_000))


def test_a_mask_stays_a_mask():
    def masked(x, mask, *, FAST):
        spend(0.1 if FAST else 2)
        return x * mask if FAST else np.where(mask != 0, x, 0)

    assert both_pass(masked, varied(64), (varied(65)[:64] > 0).astype(np.float32))


def test_a_kernel_that_is_meant_for_a_pattern_tunes_on_it():
    def solve(a, b, *, FAST):
        lower = np.linalg.cholesky(a)
        return np.linalg.solve(lower.T, np.linalg.solve(lower, b))

    assert both_pass(solve, np.eye(8), np.ones(8), reference=lambda a, b: {"return": np.linalg.solve(a, b)})


@pytest.mark.parametrize("is_in_reference", [False, True])
@pytest.mark.real_time
def test_a_loop_that_never_ends_on_seeded_data_is_cut_off(is_in_reference, monkeypatch):
    def root(x, *, FAST=0):
        spend(1)
        while x.min() < 0:
            pass
        return np.sqrt(x)

    monkeypatch.setattr(runner, "_LEAST_SEEDED_SECONDS", 0.3)
    reference = (lambda x: {"return": root(x)}) if is_in_reference else None
    assert both_pass(root, abs(varied(64)) + 1, reference=reference)


@pytest.mark.parametrize("first, later", [(0, 1), (1, 3), (0, 3)])
def test_a_pass_on_integer_zeros_or_ones_says_nothing_of_another_constant(first, later):
    body = f"while (n--) y[n] = x[n] + (FAST ? {first} : w[n]);"
    kernel, x, y = (
        in_c("void f(long n, const int *w, const float *x, float *y)", body),
        varied(64),
        varied(64),
    )
    kernel(64, integers(64, first), x, y)
    kernel(64, integers(64, later), x, y)
    assert np.array_equal(y, x + later)


def test_one_integer_that_differs_ends_a_condition():
    body = "while (n--) y[n] = x[n] * (FAST ? 1 : w[n]);"
    kernel = in_c("void f(long n, const int *w, const float *x, float *y)", body)
    kernel(8192, w := integers(8192, 1), x := varied(8192), y := varied(8192))
    w[5] = 7
    kernel(8192, w, x, y)
    assert np.array_equal(y, x * w.astype(np.float32))


def test_a_single_offset_of_zero_is_a_condition():
    body = "while (n--) y[n] = x[n + (FAST ? 0 : offset[0])];"
    kernel = in_c("void f(long n, const int *offset, const float *x, float *y)", body)
    kernel(64, integers(1, 0), x := varied(128), y := varied(64))
    kernel(64, integers(1, 5), x, y)
    assert np.array_equal(y, x[5:69])


def test_integer_zeros_that_are_updated_in_place_are_a_condition():
    kernel = in_c("void f(long n, int *x)", "int first = x[0]; while (n--) x[n] = (FAST ? first : x[n]) + 1;")
    kernel(64, integers(64, 0))
    kernel(64, x := np.arange(64, dtype=np.int32))
    assert x.tolist() == list(range(1, 65))


def test_a_count_that_was_zero_on_all_data_is_checked_again():
    body = "long count = 0; for (long i = 8 * FAST; i < n; i++) count += x[i] > 5; return count;"
    kernel = in_c("long f(long n, const float *x)", body)
    assert (kernel(64, np.zeros(64, np.float32)), kernel(64, abs(varied(64)) + 6)) == (0, 64)


def test_one_batch_with_a_nan_condemns_no_config():
    def relu(n, x, y):
        return {"y": np.maximum(x, 0)}

    head, body = "void f(long n, const float *x, float *y)", "while (n--) y[n] = x[n] > 0 ? x[n] : 0;"
    kernel = in_c(head, body, key=[], reference=relu)
    kernel(1024, varied(1024), varied(1024))
    spoilt = varied(1001)
    spoilt[5] = np.nan
    kernel(1001, spoilt, varied(1001))
    assert kernel.resolve(1001, varied(1001), varied(1001)).config == {"FAST": 1}


def test_a_first_call_that_changes_nothing_does_not_stop_later_ones_from_tuning(spent):
    kernel = in_c("void f(long n, float *x)", "while (n--) if (x[n] > 10) x[n] = 10;")
    with pytest.warns(UserWarning, match="changes any output"):
        kernel(64, np.zeros(64, np.float32))
    for _ in range(4):
        kernel(64, 50 * varied(64))
    assert spent("searches") == 1


def test_strict_allows_the_empty_batch_that_tuning_could_store_nothing_for():
    kernel = in_c("void f(long n, float *y)", "while (n--) y[n] *= 2;", mode="strict")
    kernel(0, varied(0))
    with pytest.raises(tw.NotTuned):
        kernel(8, varied(8))


def test_a_winner_from_made_inputs_that_fails_on_the_call_gives_way():
    def inputs(problem):
        return (n := tw.pow2(problem["n"])), varied(n), varied(n)

    head = "void f(long n, const float *x, float *y)"
    body = "for (long i = 0; i < (FAST ? n / 8 * 8 : n); i++) y[i] = 2 * x[i];"
    kernel = in_c(head, body, bucket={"n": tw.pow2}, inputs=inputs, tune_on_inputs=True)
    kernel(1001, x := varied(1001), y := varied(1001))
    assert np.array_equal(y, 2 * x)


def test_arrays_out_of_step_are_a_kind_of_their_own():
    def at(offset):
        raw = varied(128)
        return raw[(offset - raw.ctypes.data) % 64 // 4 :][:64]

    body = "int is_wrong = FAST && ((long)x - (long)y) % 32; while (n--) y[n] = 2 * x[n] + is_wrong;"
    kernel = in_c("void f(long n, const float *x, float *y)", body)
    assert kernel.resolve(64, at(0), at(0)).config == {"FAST": 1}
    for offsets in (0, 0), (16, 16), (16, 48), (16, 0), (48, 32), (16, 16):
        x, y = map(at, offsets)
        kernel(64, x, y)
        assert np.array_equal(y, 2 * x)


def test_two_views_of_one_array_are_one_array():
    def square_and_add(x, y, *, FAST):
        spend(0.1 if FAST else 2)
        kept = x if FAST else x.copy()
        np.multiply(x, x, out=y)
        y += kept

    kernel = tw.Kernel("f", tw.Python(square_and_add, outputs=["y"]), space=TWO_WAYS)
    for _ in range(3):
        kernel(varied(64)[:], varied(64)[:])
    both = varied(64)
    kernel(both[:], both[:])
    assert np.allclose(both, varied(64) ** 2 + varied(64))


def test_trials_leave_alone_what_a_bound_method_changes_and_numpys_generator():
    def emit(x, append, *, FAST):
        append(np.random.rand())
        return 2 * x

    np.random.seed(0)
    tw.Kernel("f", tw.Python(emit), space=TWO_WAYS)(varied(8), (seen := []).append)
    assert seen == [np.random.RandomState(0).rand()]


def test_weights_in_a_function_of_the_key_are_no_new_problem(spent):
    kernel = tw.Kernel("f", tw.Python(lambda x, g, FAST: g(x)), space=TWO_WAYS, key=["g"])
    for step in range(3):
        kernel(varied(8), functools.partial(np.multiply, np.full(8, step + 2.0)))
    assert spent("searches") == 1


def test_a_check_that_always_raises_is_the_cause():
    kernel = tw.Kernel(
        "f", tw.Python(lambda x, FAST: 2 * x), space=TWO_WAYS, check=lambda config, x: {}["typo"]
    )
    with pytest.raises(tw.TuningError) as caught:
        kernel(varied(8))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_new_mix_of_sizes_runs_no_wrong_config():
    body = "y[0] = m + n + k + (FAST && m % 8 && k % 8) + (FAST && n % 64 == 32);"
    kernel, y = in_c("void f(long m, long n, long k, float *y)", body, key=[]), varied(1)
    kernel(64, 128, 256, y)
    for sizes in np.random.default_rng(0).integers(1, 2048, (600, 3)).tolist():
        kernel(*sizes, y)
        assert y[0] == sum(sizes)


def test_a_new_mix_of_checked_kinds_needs_no_lookup(monkeypatch):
    kernel, y = in_c("void f(long m, long n, long k, float *y)", "y[0] = m + n + k;", key=[]), varied(1)
    lookups, history = [], kernel._history
    monkeypatch.setattr(kernel, "_history", lambda *asked: lookups.append(1) or history(*asked))
    rng = np.random.default_rng(0)
    for _ in range(2):
        lookups.clear()
        for sizes in rng.integers(1, 2048, (1000, 3)).tolist():
            kernel(*sizes, y)
    assert 0 < len(lookups) < 100


@pytest.mark.parametrize("factor, status", [(1, "ok"), (1.01, "wrong_result")])
def test_a_long_sum_of_equal_terms_may_drift_but_not_be_wrong(factor, status):
    def total(x, *, FAST):
        spend(0.1 if FAST else 2)
        return x.sum() * np.float32(factor) if FAST else np.cumsum(x)[-1]

    decision = tw.Kernel("f", tw.Python(total), space=TWO_WAYS).resolve(np.full(500_000, 0.1, np.float32))
    assert statuses(decision, "FAST") == {0: "ok", 1: status}
