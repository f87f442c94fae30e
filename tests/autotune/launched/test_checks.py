"""A Triton kernel is never tuned unchecked, though nobody has said how its configs must agree."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from projects import call_until_tuned
from triton_kernels import Clock, blocks, randn, zeros

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.triton import autotune

pytestmark = pytest.mark.filterwarnings("ignore:.*(fails its check|are left out)")


def statuses(home):
    return {each.config["BLOCK"]: each.status for each in open_database(home).measurements() if each.problem}


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


def doubles_rightly(kernel, n):
    """The grid drops a remainder."""
    kernel[lambda meta: (n // meta["BLOCK"],)](x := randn(n), y := zeros(n), n)
    return torch.equal(y, 2 * x)


@pytest.mark.parametrize("sizes", [(8, 64, 128), (64, 128, 8), (256, 8), (128, 64, 8)])
def test_a_config_that_leaves_unwritten_what_another_writes_is_the_suspect(sizes):
    with pytest.warns(UserWarning, match="disagree with BLOCK=8.*left out: BLOCK=.*`reference`") as caught:
        assert doubles_rightly(autotune(blocks(*sizes), ["n"])(double), 200)
    assert len(caught) == 1


@pytest.mark.parametrize("sizes", [(8, 64), (64, 8), (64, 32, 8)])
def test_so_it_is_on_a_size_that_was_not_tuned(sizes):
    timer = lambda run, quantiles: (run(), 1 / seen[-1])[1]  # noqa: E731
    seen, configs = [], blocks(*sizes, pre_hook=lambda named: seen.append(named["BLOCK"]))
    kernel = autotune(configs, [], do_bench=timer)(double)
    assert doubles_rightly(kernel, 128) and kernel.best_config.kwargs == {"BLOCK": 64}
    assert doubles_rightly(kernel, 136) and doubles_rightly(kernel, 24)


def test_a_first_config_whose_tile_is_under_the_row_gives_way():
    autotune(blocks(16, 32, 64), ["columns"])(kernels.softmax)[(3,)](
        x := randn(3, 50), out := zeros(3, 50), 50
    )
    torch.testing.assert_close(out, x.softmax(1))


@triton.jit
def rectify(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 1.0)
    if BLOCK != 64:
        values = tl.where(values > 0, values, 0)
    tl.store(y + at, values, at < (n if BLOCK != 32 else 1 << 20))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_writing_zeros_or_stopping_at_the_end_is_not_leaving_unwritten(dtype, home):
    x, y = (9 * randn(48)).to(dtype), zeros(64, dtype=dtype)
    autotune(blocks(16, 64, 32), ["n"], do_bench=(clock := Clock()))(rectify)[clock.over(48)](x, y, 48)
    assert torch.equal(y[:48], x.relu()) and not y[48:].any()
    assert statuses(home) == {16: "ok", 64: "wrong_result", 32: "wrong_result"}


@triton.jit
def parts(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, at < n - (BLOCK == 8), 0.0)))


@pytest.mark.parametrize("reset", [None, ["out"]])
@pytest.mark.parametrize("sizes", [(16, 64, 32, 8), (256, 8, 64)])
def test_partial_sums_all_compete_but_for_one_whose_total_is_wrong(sizes, reset, home):
    kernel = autotune(blocks(*sizes), [], do_bench=(clock := Clock()), reset_to_zero=reset)(parts)
    for n in 200, 131:
        kernel[clock.over(n)](x := randn(n), out := zeros(32), n)
        assert kernel.best_config.kwargs == {"BLOCK": 64}
        assert out.sum().item() == pytest.approx(x.sum().item(), abs=1e-3)
    assert statuses(home) == dict.fromkeys(sizes, "ok") | {8: "wrong_result"}


@triton.jit
def rows(x, y, width, BLOCK: tl.constexpr):
    """It takes BLOCK // 16 rows at a time, and none of a last, incomplete group."""
    for row in tl.static_range(BLOCK // 16):
        at = (tl.program_id(0) * (BLOCK // 16) + row) * width + tl.arange(0, 8)
        tl.store(y + at, tl.load(x + at))


def test_rows_that_only_the_grid_knows_of_are_a_kind_of_size(spent):
    seen = []
    configs = blocks(16, 64, pre_hook=lambda named: seen.append(named["BLOCK"]))
    kernel = autotune(configs, ["width"], do_bench=lambda run, quantiles: (run(), 1 / seen[-1])[1])(rows)
    for count, block in (0, 16), (32, 64), (37, 16), (39, 16), (32, 64):
        kernel[lambda meta, count=count: (count // (meta["BLOCK"] // 16),)](
            x := randn(count, 8), y := zeros(count, 8), 8
        )
        assert torch.equal(x, y) and kernel.best_config.kwargs == {"BLOCK": block}
    assert (spent("searches"), spent("checks")) == (1, 2)


def test_a_post_hook_that_restores_runs_after_the_outputs_are_read(home):
    saved, clock = {}, Clock()
    hooks = {
        "pre_hook": lambda named, reset_only=False: saved.update(y=named["y"].clone()),
        "post_hook": lambda named, exception: named["y"].copy_(saved["y"]),
    }
    autotune(blocks(16, 64), ["n"], do_bench=clock, **hooks)(rectify)[clock.over(48)](
        randn(48), zeros(48), 48
    )
    assert statuses(home) == {16: "ok", 64: "wrong_result"}


@triton.jit
def put(out, N: tl.constexpr, V: tl.constexpr):
    tl.store(out, N * V)


def test_a_constexpr_is_its_value_and_equal_values_of_two_types_are_two_configs(spent):
    kernel = autotune([triton.Config({"V": each}) for each in (1, 1.0, True, tl.constexpr(1))], ["N"])(put)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for n in 7, tl.constexpr(7):
            kernel[(1,)](zeros(1), n)
    assert (spent("searches"), spent("trials")) == (1, 3)
    with tw.options(mode="strict"):
        kernel[(1,)](out := zeros(1), tl.constexpr(7))
    assert out.item() == 7


@triton.jit
def histogram(x, counts, bins, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + (values * bins).to(tl.int32), 1)


@pytest.mark.parametrize("spread", [0, 1])
def test_floats_that_become_addresses_are_never_seeded(spread):
    x, counts = randn(128).sigmoid() * spread, zeros(1 << 20).int()
    autotune(blocks(32, 64), [])(histogram)[lambda meta: (128 // meta["BLOCK"],)](x, counts, 1 << 20)
    assert counts.sum() == 128


@triton.jit
def total(x, y, n, BLOCK: tl.constexpr, HURRY: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, 256, BLOCK):
        sums += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(y, tl.sum(sums))


def test_under_reproducible_the_fastest_config_with_the_first_ones_bits_wins():
    timer = lambda run, quantiles: (run(), 1 / seen[-1])[1]  # noqa: E731
    seen, hook = [], lambda named: seen.append(named["BLOCK"] * named["HURRY"])
    configs = [triton.Config({"BLOCK": b, "HURRY": h}, pre_hook=hook) for b in (32, 128) for h in (1, 2)]
    kernel = autotune(configs, [], do_bench=timer)(total)
    with tw.options(reproducible=True):
        kernel[(1,)](torch.ones(256), zeros(1), 256)
        assert kernel.best_config.kwargs == {"BLOCK": 32, "HURRY": 2}
    kernel[(1,)](torch.ones(256), zeros(1), 256)
    assert kernel.best_config.kwargs == {"BLOCK": 128, "HURRY": 2}


def test_in_the_background_each_config_is_checked_too(home):
    kernel = autotune(blocks(8, 64, 16), ["n"])(double)
    with tw.options(mode="background"):
        call_until_tuned(lambda: doubles_rightly(kernel, 80) or pytest.fail("a wrong config ran"))
    assert statuses(home) == {8: "ok", 16: "ok", 64: "wrong_result"}
