"""One suite for `triton.autotune`, adopted or not, and ours. What differs is in test_beyond_stock.py."""

import math
import os

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from triton.runtime.autotuner import Autotuner
from triton_kernels import Clock, blocks, randn, zeros

import tunewell.triton


@pytest.fixture(params=["stock", "adopted", "ours"])
def autotune(request):
    if request.param == "adopted":
        request.getfixturevalue("adopted")
    if request.param != "ours" and triton.__version__ < "3.8":
        pytest.skip("the decorator of older versions differs")
    return tunewell.triton.autotune if request.param == "ours" else triton.autotune


def added(kernel, clock, n=100, dtype=torch.float32, **keywords):
    x, out = randn(n, dtype=dtype), zeros(n, dtype=dtype)
    kernel[clock.over(n)](x, x, out, n, **keywords)
    torch.testing.assert_close(out, 2 * x)


def test_the_version_under_test():
    assert triton.__version__.startswith(os.environ.get("AUTOTUNE_VERSION", ""))


def test_the_fastest_live_config_wins_once_for_each_key_and_dtype(autotune):
    configs, clock = blocks(), Clock()
    kernel = autotune(configs, ["n"], do_bench=clock)(kernels.add)
    assert not any(hasattr(kernel, name) for name in ("best_config", "configs_timings", "bench_time"))
    added(kernel, clock)
    assert kernel.best_config is configs[1] and sorted(clock.timed) == [16, 32, 64]
    assert kernel.configs_timings[configs[1]] == [1.0, 0.9, 1.1] and len(kernel.configs_timings) == 3
    assert kernel.bench_time > 0
    assert kernel.cache == {(100, *["torch.float32"] * 3): configs[1]}
    clock.launched.clear()
    added(kernel, clock)
    assert clock.launched == [64]
    added(kernel, clock, n=50)
    added(kernel, clock, dtype=torch.float16)
    assert len(clock.timed) == 9 and len(kernel.cache) == 3


def test_attributes(autotune):
    configs, prune = blocks(), {"perf_model": print, "top_k": 2, "early_config_prune": len}
    kernel = autotune(configs, ["n"], prune, ["out"], ["x"], do_bench=max)(kernels.add)
    assert isinstance(kernel, Autotuner)
    expected = {
        "fn": kernels.add,
        "base_fn": kernels.add.fn,
        "arg_names": ["x", "y", "out", "n", "BLOCK"],
        "configs": configs,
        "keys": ["n"],
        "cache": {},
        "reset_to_zero": ["out"],
        "restore_value": ["x"],
        "user_defined_pre_hook": False,
        "user_defined_post_hook": False,
        "do_bench": max,
        "early_config_prune": len,
        "perf_model": print,
        "configs_top_k": 2,
        "cache_results": False,
        "num_warmups": None,
        "num_reps": None,
        "use_cuda_graph": False,
    }
    assert {name: getattr(kernel, name) for name in expected} == expected


@pytest.mark.parametrize("keywords", [{"warmup": 1}, {"rep": 1}, {"use_cuda_graph": True}])
def test_the_old_timing_arguments_warn(autotune, keywords):
    with pytest.warns(DeprecationWarning):
        autotune(blocks(), ["n"], **keywords)(kernels.add)


def test_one_config_or_none_is_never_timed(autotune):
    clock = Clock()
    added(one := autotune(blocks(32), ["n"], do_bench=clock)(kernels.add), clock)
    added(none := autotune([], ["n"], do_bench=clock)(kernels.add), clock, BLOCK=16)
    prune = {"early_config_prune": lambda configs, named, **kwargs: configs[2:]}
    added(pruned := autotune(blocks(), ["n"], prune, do_bench=clock)(kernels.add), clock)
    assert not clock.timed
    assert [each.best_config.kwargs for each in (one, none, pruned)] == [{"BLOCK": 32}, {}, {"BLOCK": 32}]


def test_pruning_sees_the_call_once_and_may_make_new_configs(autotune):
    seen, clock, made = [], Clock(), blocks(8, 128, 256)

    def early(configs, named, **kwargs):
        seen.append((len(configs), list(named), sorted(kwargs)))
        return made

    prune = {"early_config_prune": early, "perf_model": lambda BLOCK, n, **rest: -BLOCK, "top_k": 2}
    kernel = autotune(blocks(), ["n"], prune, do_bench=clock)(kernels.add)
    for _ in range(2):
        kernel[clock.over(8)](x := randn(8), x, out=zeros(8), n=8)
    assert seen == [(3, ["x", "y"], ["grid", "n", "out", "warmup"])]
    assert sorted(clock.timed) == [128, 256] and kernel.best_config is made[1]


def test_pruning_all_away_is_an_error(autotune):
    kernel = autotune(blocks(), ["n"], {"early_config_prune": lambda *args, **kwargs: []})(kernels.add)
    with pytest.raises(getattr(triton.runtime.errors, "AutotunerError", tunewell.Error)):  # 3.4 has none.
        added(kernel, Clock())


def test_a_launch_cannot_pass_what_a_config_sets(autotune):
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        added(autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add), clock, BLOCK=16)


def test_a_configs_hook_runs_before_every_launch(autotune):
    clock = Clock()
    configs = blocks(pre_hook=lambda named: named["out"].zero_())
    kernel, x, out = autotune(configs, ["n"], do_bench=clock)(kernels.total), randn(100), zeros(1) + 7
    for _ in range(2):
        kernel[clock.over(100)](x, out, 100)
        assert out.item() == pytest.approx(x.sum().item(), abs=1e-4)


def test_the_users_hooks_wrap_each_trial_and_no_launch(autotune):
    clock, calls = Clock(), []
    hooks = {
        "pre_hook": lambda named, reset_only=False: calls.append(("pre", named["BLOCK"], reset_only)),
        "post_hook": lambda named, exception: calls.append(("post", named["BLOCK"], exception)),
    }
    kernel = autotune(blocks(), ["n"], do_bench=clock, **hooks)(kernels.add)
    added(kernel, clock)
    added(kernel, clock)
    trials = [[("pre", block, False), ("post", block, None)] for block in clock.launched[:-2]]
    assert calls == [*(call for trial in trials for call in trial), ("pre", 64, True)]
    assert kernel.user_defined_pre_hook and kernel.user_defined_post_hook


def test_restore_value_and_reset_to_zero(autotune):
    clock, x, out = Clock(), zeros(100), zeros(1)
    autotune(blocks(), ["n"], restore_value=["x"], do_bench=clock)(kernels.increment)[clock.over(100)](x, 100)
    autotune(blocks(), ["n"], reset_to_zero=["out"], do_bench=clock)(kernels.total)[clock.grid](x, out, 100)
    assert x.eq(1).all() and out.item() == 100


@triton.jit
def filled(out, bias, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False, SHAPE: tl.constexpr = (1, 2)):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, SHAPE[0] * SHAPE[1], mask=at < n)


def test_tuple_values_none_arguments_and_a_key_left_at_its_default(autotune):
    configs = [triton.Config({"BLOCK": size, "SHAPE": shape}) for size, shape in [(16, (2, 3)), (64, (3, 2))]]
    clock, out = Clock(), zeros(100)
    kernel = autotune(configs, ["n", "EVEN", "BLOCK"], reset_to_zero=["bias"], do_bench=clock)(filled)
    kernel[clock.over(100)](out, None, 100)
    assert kernel.best_config is configs[1] and out.eq(6).all()


def test_heuristics_below_see_each_config(autotune):
    clock, seen = Clock(), set()
    inner = triton.heuristics({"EVEN": lambda named: seen.add(named["BLOCK"]) or False})(filled)
    kernel = autotune(blocks(), ["n", "EVEN"], do_bench=clock)(inner)
    kernel[clock.over(100)](out := zeros(100), None, 100)
    assert seen == {16, 32, 64} and out.eq(2).all() and kernel.fn is inner


def test_heuristics_above_can_make_the_key(autotune):
    clock = Clock()
    inner = autotune(blocks(), ["EVEN"], do_bench=clock)(filled)
    kernel = triton.heuristics({"EVEN": lambda named: named["n"] % 2 == 0})(inner)
    for n in 10, 12, 11:
        kernel[clock.over(n)](zeros(n), None, n)
    assert len(clock.timed) == 6 and inner.best_config.kwargs == {"BLOCK": 64}


@pytest.mark.skipif(triton.__version__ < "3.5", reason="the interpreter of 3.4 has no warmup")
def test_warmup_compiles_each_config_and_picks_none(autotune):
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add)
    assert len(kernel.warmup(*[torch.float32] * 3, 100, grid=(1,))) == 3
    assert not clock.timed and not kernel.cache and not hasattr(kernel, "best_config")


def test_the_cache_and_the_configs_can_be_set_from_outside(autotune):
    configs, clock = blocks(), Clock()
    kernel = autotune(configs, ["n"], do_bench=clock)(kernels.add)
    added(kernel, clock)
    kernel.cache[next(iter(kernel.cache))] = configs[0]
    added(kernel, clock)
    assert kernel.best_config is configs[0]
    kernel.cache.clear()
    added(kernel, clock)
    assert kernel.best_config is configs[1]
    launch = kernel[clock.over(7)]
    kernel.configs = configs[2:]
    launch(x := randn(7), x, zeros(7), 7)
    assert kernel.best_config is configs[2]
    kernel.configs.extend(blocks(60 + 4, num_warps=8))
    added(kernel, clock, n=9)
    assert kernel.best_config.num_warps == 8


def test_printing(autotune, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    added(autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add), clock)
    assert "best config selected: BLOCK: 64" in capsys.readouterr().out


def test_an_infinite_time_loses(autotune):
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock({64: math.inf})))(kernels.add)
    added(kernel, clock)
    assert kernel.best_config.kwargs == {"BLOCK": 32}
