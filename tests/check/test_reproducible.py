"""Under `reproducible`, an output does not depend on which config won."""

import itertools
import warnings

import numpy as np
import pytest
from fake_clock import TAKES, spend

import tunewell as tw
from tunewell.core import errors

pytestmark = pytest.mark.usefixtures("primed")

# LANES changes the order of the sum, and UNROLL does not. The later configs are the faster.
TOTAL = """
void total(long n, const float *x, float *y) {
    float sums[LANES] = {0};
    for (long i = 0; i < n; i++) sums[i % LANES] += x[i];
    for (int j = 1; j < LANES; j++) sums[0] += sums[j];
    *y = sums[0];
    takes(1.0 / LANES / (FAVOURED == UNROLL ? 2 : 1));
}
"""
DATA = np.random.default_rng(0).normal(size=4096).astype(np.float32)


def total(favoured=2, **keywords):
    source = tw.C(f"{TAKES}#define FAVOURED {favoured}\n{TOTAL}")
    return tw.Kernel("total", source, space=tw.Space({"LANES": [1, 4], "UNROLL": [1, 2, 4]}), **keywords)


def run(kernel, x=DATA):
    kernel(len(x), x, y := np.zeros(1, np.float32))
    return y.tobytes(), kernel.resolve(len(x), x, y).config


def in_order(x):
    return np.cumsum(x)[-1:].tobytes()


def blocked(times, dtype=np.float32, **keywords):
    """Sums each row in blocks, in float32. `times` has the milliseconds of each size of block."""

    def rows(x, *, BLOCK):
        spend(times[BLOCK])
        parts = [np.cumsum(x[:, at : at + BLOCK], 1, np.float32)[:, -1] for at in range(0, x.shape[1], BLOCK)]
        return np.cumsum(parts, 0)[-1].astype(dtype)

    return tw.Kernel("rows", tw.Python(rows), space=tw.Space({"BLOCK": list(times)}), **keywords)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("x", [DATA, np.ones_like(DATA), np.arange(4096, dtype=np.float32) % 7])
def test_the_fastest_config_that_keeps_the_order_wins_whatever_the_data_shows(x, check):
    kernel = total(reproducible=True, check=check)
    assert run(kernel, x) == (in_order(x), {"LANES": 1, "UNROLL": 2})
    assert run(kernel)[0] == in_order(DATA)


def test_ranks_with_other_timings_and_homes_agree(tmp_path):
    results = []
    for favoured in 2, 4:
        with tw.options(home=tmp_path / str(favoured), reproducible=True):
            results.append(run(total(favoured)))
    assert results == [(in_order(DATA), {"LANES": 1, "UNROLL": each}) for each in (2, 4)]


@pytest.mark.parametrize("mode", ["tune", "serve", "strict"])
def test_a_stored_winner_is_checked_first_and_gives_way(mode, spent):
    assert run(total())[1] == {"LANES": 4, "UNROLL": 2}
    spent("trials"), spent("checks")
    for checks in 4, 0:
        with warnings.catch_warnings(action="error"):
            assert run(total(reproducible=True, mode=mode)) == (in_order(DATA), {"LANES": 1, "UNROLL": 2})
        assert (spent("trials"), spent("checks")) == (0, checks)
    assert run(total(mode=mode))[1] == {"LANES": 4, "UNROLL": 2}


def test_a_guess_is_held_to_the_same_bits():
    run(total(key=["n"]))
    assert run(total(key=["n"], mode="serve", reproducible=True), DATA[:999])[0] == in_order(DATA[:999])


def test_a_process_that_does_not_ask_gets_the_fastest_from_the_same_trials(spent):
    run(total(reproducible=True))
    spent("trials")
    assert (run(total())[1], spent("trials")) == ({"LANES": 4, "UNROLL": 2}, 0)
    assert (run(total(reproducible=True))[1], spent("trials")) == ({"LANES": 1, "UNROLL": 2}, 0)


def test_a_warm_kernel_follows_the_option():
    kernel = total()
    fastest = run(kernel)
    with tw.options(reproducible=True):
        assert run(kernel)[0] == in_order(DATA) != fastest[0]
    assert run(kernel) == fastest


def test_the_search_says_what_it_cost(capsys):
    run(total(reproducible=True, progress=True))
    assert "300% slower to be reproducible" in capsys.readouterr().err


def test_a_size_beyond_the_defaults_tile_is_another_kind():
    kernel, x = blocked({1000: 2, 3000: 1}, reproducible=True), DATA.reshape(2, -1)
    assert kernel.resolve(x[:, :601].copy()).config == {"BLOCK": 3000}
    wide = x[:, :1601].copy()
    assert kernel.resolve(wide).config == {"BLOCK": 1000}
    assert kernel(wide).tobytes() == kernel.run({"BLOCK": 1000}, wide).tobytes()


def test_another_order_shows_although_the_output_is_narrow_and_small():
    x = DATA[:512].astype(np.float16).reshape(2, -1)
    kernel = blocked({32: 2, 64: 1}, np.float16, reproducible=True)
    assert kernel.run({"BLOCK": 32}, x).tobytes() == kernel.run({"BLOCK": 64}, x).tobytes()
    assert kernel.resolve(x).config == {"BLOCK": 32}


def test_the_first_config_that_works_stands_in_for_the_default():
    kernel = blocked({0: 1, 32: 2, 64: 1}, reproducible=True)
    assert kernel.resolve(DATA.reshape(4, -1)).config == {"BLOCK": 32}


def test_a_kernel_that_does_not_repeat_itself_runs_its_default_with_one_warning(spent):
    runs = itertools.count()

    def jittery(x, *, FAST):
        spend(1 if FAST else 2)
        return x * np.float32(1 + 2e-7 * (next(runs) % 5))

    kernel = tw.Kernel("jittery", tw.Python(jittery), space=tw.Space({"FAST": [0, 1, 2]}), reproducible=True)
    for searches in 1, 0:
        with pytest.warns(errors.TunewellWarning, match="other bits from one run to the next") as warned:
            assert [kernel.resolve(DATA).config for _ in range(2)] == [{"FAST": 0}] * 2
        assert (len(warned), spent("searches")) == (1, searches)
        errors._given.clear()
