"""Kernels under Triton's own decorator, which behave as their library expects once they are adopted."""

import copy
import functools
import warnings

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from projects import wait_until
from triton.runtime.autotuner import Autotuner
from triton_kernels import Clock, blocks, over, randn, zeros

import tunewell as tw

pytestmark = pytest.mark.filterwarnings("error::tunewell.core.errors.TunewellWarning")


@pytest.fixture
def clock():
    return Clock()


def tuned(jitted, clock, kind=Autotuner, reset_to_zero=None, **keywords):
    keywords.setdefault("do_bench", clock)
    return kind(jitted, jitted.arg_names, blocks(), ["n"], reset_to_zero, None, **keywords)


def added(kernel, clock, n=100):
    """The BLOCK that it ran with."""
    kernel[clock.over(n)](x := randn(n), x, out := zeros(n), n)
    assert torch.equal(out, 2 * x)
    return clock.launched[-1]


def test_a_kernel_that_was_decorated_and_tuned_earlier_is_adopted(adopt, clock, spent):
    kernel = tuned(kernels.add, clock)
    cache = kernel.cache
    assert added(kernel, clock) == 64 and not spent("trials")
    adopt(), adopt()
    assert added(kernel, clock) == 64 and not spent("trials")  # Triton's own choice stands.
    assert added(kernel, clock, 50) == 64 and spent("trials") == 3
    assert kernel.cache is cache and len(cache) == 2 and type(kernel) is Autotuner


@pytest.mark.usefixtures("adopted")
def test_a_stored_winner_leaves_all_that_tuning_would(clock, spent):
    added(tuned(kernels.add, clock), clock)
    tw.configure(mode="strict")
    assert added(kernel := tuned(kernels.add, clock), clock) == 64 and spent("trials") == 3
    assert kernel.best_config is kernel.configs[1] and list(kernel.cache.values()) == [kernel.configs[1]]
    assert kernel.bench_time > 0 and kernel.configs_timings[kernel.best_config][0] == 1
    with pytest.raises(tw.NotTuned):
        added(kernel, clock, 7)


@pytest.mark.usefixtures("adopted")
def test_a_warm_launch_follows_what_the_library_changes_in_place(clock):
    kernel = tuned(kernels.add, clock)
    assert [added(kernel, clock) for _ in range(3)] == [64] * 3
    [key] = kernel.cache
    kernel.cache[key] = pinned = triton.Config({"BLOCK": 8})
    assert added(kernel, clock) == 8 and kernel.best_config is pinned
    pinned.kwargs["BLOCK"] = 4
    assert added(kernel, clock) == 4
    kernel.cache.clear()
    assert added(kernel, clock) == 64 and kernel.cache == {key: kernel.configs[1]}
    del kernel.configs[:2]
    assert added(kernel, clock) == 32
    kernel.configs[0] = triton.Config({"BLOCK": 128})
    assert added(kernel, clock) == 128


@pytest.mark.usefixtures("adopted")
def test_kernels_that_share_a_cache_share_a_choice(clock, spent):
    first, second = tuned(kernels.add, clock), tuned(triton.jit(kernels.add.fn), other := Clock({16: 0.1}))
    second.cache = first.cache
    assert added(first, clock) == added(second, other) == 64 and spent("searches") == 1


@pytest.mark.usefixtures("adopted")
def test_the_cache_shows_the_last_launch_where_two_layouts_have_two_winners(clock, spent):
    kernel, x = tuned(kernels.increment, clock), zeros(10, 10)
    for turn in range(3):
        for tensor, block in (x, 64), (x.T, 16):
            clock.times = {block: 0.1}
            kernel[clock.over(100)](tensor, 100)
            assert [each.kwargs["BLOCK"] for each in kernel.cache.values()] == [block]
        assert spent("searches") == (0 if turn else 2)
    assert x.eq(6).all()


@pytest.mark.usefixtures("adopted")
def test_a_subclass_keeps_its_run_and_its_pruner(clock, spent):
    class Theirs(Autotuner):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.runs, self.configs = 0, blocks(8, 16, 32, 64)

        def run(self, *args, **kwargs):
            self.runs += 1
            return super().run(*args, **kwargs)

        def prune_configs(self, kwargs):
            return [each for each in self.configs if each.kwargs["BLOCK"] <= self.nargs["n"]]

    kernel = tuned(kernels.add, clock, Theirs)
    assert [added(kernel, clock, 40) for _ in range(3)] == [32] * 3
    assert kernel.runs == 3 and spent("trials") == 3


@pytest.mark.parametrize("wraps", [functools.wraps, lambda run: lambda wrapper: wrapper])
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_a_wrapper_round_tritons_run_sees_every_launch(adopt, is_wrapped_first, wraps, clock, spent):
    kernel, seen = tuned(kernels.add, clock), []
    if not is_wrapped_first:
        adopt()
        added(kernel, clock), added(kernel, clock)
    run = Autotuner.run
    Autotuner.run = wraps(run)(lambda self, *args, **kwargs: seen.append(self) or run(self, *args, **kwargs))
    adopt()
    assert [added(kernel, clock) for _ in range(3)] == [64] * 3
    assert seen == [kernel] * 3 and spent("trials") == 3


@pytest.mark.usefixtures("adopted")
def test_a_copy_is_a_kernel_of_its_own(clock):
    kernel = tuned(kernels.add, clock)
    added(kernel, clock), added(kernel, clock)
    (twin := copy.copy(kernel)).configs = blocks(8)
    assert added(twin, clock) == 8 and added(kernel, clock) == 64
    assert copy.deepcopy(vars(kernel)["_tunable"]) is None


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_accumulator_is_zeroed_exactly_when_triton_would(adopt, clock, is_stored):
    def totals():
        kernel, out = tuned(kernels.total, clock, reset_to_zero=["out"]), zeros(1) + 1000
        return [(kernel[clock.over(n)](zeros(n) + 1, out, n), out.item())[1] for n in (40, 40, 70, 40)]

    theirs = totals()
    adopt()
    if is_stored:
        totals()
        tw.configure(mode="strict")
    assert totals() == theirs == [40, 80, 70, 110]


@pytest.mark.usefixtures("adopted")
def test_an_update_in_place_happens_once(clock):
    kernel, x = tuned(kernels.increment, clock), zeros(100)
    kernel[clock.over(100)](x, 100)
    assert x.eq(1).all()


@pytest.mark.usefixtures("adopted")
def test_a_callers_mistake_gets_tritons_error_and_ends_nothing(clock, spent):
    kernel = tuned(kernels.add, clock)
    with pytest.raises(ValueError, match="Conflicting meta-parameters") as raised:
        kernel[clock.over(9)](zeros(9), zeros(9), zeros(9), 9, BLOCK=16)
    assert not isinstance(raised.value, tw.Error)
    assert added(kernel, clock) == 64 and spent("trials") == 3


@triton.jit
def through_a_table(table, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + at, 7.0, mask=at < n)


@triton.jit
def through_a_named_type(table, x, n, BLOCK: tl.constexpr):
    at, kind = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), x.dtype
    tl.store(tl.load(table).to(kind) + at % n, 7.0)


@triton.jit
def _wait_for(flag):
    seen = tl.load(flag, volatile=True)
    while seen == 0:
        seen = tl.load(flag, volatile=True)


@triton.jit
def after_a_flag(table, x, n, BLOCK: tl.constexpr):
    _wait_for(table)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, mask=at < n)


@triton.jit
def after_an_atomic(table, x, n, BLOCK: tl.constexpr):
    while tl.atomic_add(table, 0) == 0:
        pass
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, mask=at < n)


@triton.jit
def signalling(table, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, mask=at < n)
    tl.atomic_add(table, 0, scope="sys")


@triton.jit
def filling(table, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, mask=at < n)


@triton.jit
def under_a_lock(lock, x, n, BLOCK: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, mask=at < n)
    tl.atomic_xchg(lock, 0)


class TimesItself(Autotuner):
    def _bench(self, *args, **kwargs):
        return super()._bench(*args, **kwargs)


class RunsItself(Autotuner):
    def run(self, *args, **kwargs):
        self.best_config = self.configs[1]
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())


def barrier():
    pass


def together(named, reset_only=False):
    barrier()


@pytest.mark.usefixtures("adopted")
@pytest.mark.parametrize(
    ("jitted", "keywords", "reason"),
    [
        (through_a_table, {}, "writes through addresses"),
        (through_a_named_type, {}, "writes through addresses"),
        (after_a_flag, {}, "waits in a loop"),
        (after_an_atomic, {}, "waits in a loop"),
        (signalling, {}, "atomic_add may act on other devices"),
        (filling, {"pre_hook": together}, "pre_hook uses barrier"),
        (filling, {"kind": TimesItself}, "`_bench` of its own"),
        (filling, {"kind": RunsItself}, "does not call Triton's"),
    ],
)
def test_one_that_cannot_be_adopted_runs_as_it_did_and_says_why_once(jitted, keywords, reason, clock, spent):
    kernel = tuned(jitted, clock, **keywords)
    tw.configure(mode="strict")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in 100, 100, 50:
            x = zeros(n)
            kernel[clock.over(n)](torch.tensor([x.data_ptr()], device=x.device), x, n)
            assert x.eq(7).all() and kernel.best_config.kwargs == {"BLOCK": 64}
    [said] = [str(each.message) for each in caught if "adopted" in str(each.message)]
    assert f"{jitted.fn.__name__} is not adopted" in said and reason in said
    assert not spent("trials") and not spent("checks")


@pytest.mark.usefixtures("adopted")
def test_under_reproducible_no_timing_chooses_for_one_that_cannot_be_adopted(clock):
    tw.configure(reproducible=True)
    kernel = tuned(signalling, clock)
    with pytest.warns(UserWarning, match="not adopted"):
        for n in 100, 100, 50:
            kernel[clock.over(n)](zeros(1, dtype=torch.int32), x := zeros(n), n)
            assert x.eq(7).all() and clock.launched[-1] == 16 and not clock.timed


@pytest.mark.usefixtures("adopted")
def test_in_the_background_the_winner_takes_the_place_of_the_guess(clock):
    tw.configure(mode="background")
    kernel = tuned(kernels.add, clock)
    assert added(kernel, clock) == 16
    wait_until(lambda: added(kernel, clock) == 64)
    assert list(kernel.cache.values()) == [kernel.configs[1]]


@pytest.mark.usefixtures("adopted")
def test_a_lock_among_its_own_programs_is_no_obstacle(clock, spent):
    tuned(under_a_lock, clock)[clock.over(100)](zeros(1, dtype=torch.int32), x := zeros(100), 100)
    assert x.eq(7).all() and spent("trials") == 3


@pytest.mark.usefixtures("adopted")
def test_a_search_that_fails_leaves_the_kernel_to_triton():
    kernel = tuned(kernels.add, clock := Clock({16: 0.0, 32: 0.0, 64: -1.0}))
    with pytest.warns(UserWarning, match="not adopted, and runs as it did: No config"):
        assert added(kernel, clock) == 64
    assert added(kernel, clock) == 64


@pytest.mark.usefixtures("adopted")
def test_heuristics_above_and_below(spent):
    inner = triton.heuristics({"y": lambda named: named["x"]})(kernels.add)
    kernel = triton.heuristics({"n": lambda named: len(named["x"])})(triton.autotune(blocks(), ["n"])(inner))
    for _ in range(3):
        kernel[over(100)](x := randn(100), out=(out := zeros(100)))
        assert torch.equal(out, 2 * x)
    assert spent("trials") == 3
