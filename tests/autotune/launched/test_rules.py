"""What a rules file does to Triton kernels: adopted ones, ours, and plain ones."""

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from fake_clock import spend
from triton_kernels import Clock, blocks, over, randn, zeros

import tunewell as tw
import tunewell.triton
from tunewell.catalog.open import open_database

pytestmark = [
    pytest.mark.usefixtures("adopted"),
    pytest.mark.filterwarnings("error::tunewell.core.errors.TunewellWarning"),
]


@pytest.fixture(params=["adopted", "ours"])
def autotune(request):
    return triton.autotune if request.param == "adopted" else tunewell.triton.autotune


def added(kernel, clock, n=100):
    kernel[clock.over(n)](x := randn(n), x, out := zeros(n), n)
    assert torch.equal(out, 2 * x)
    return clock.launched[-1]


def test_buckets_and_options(autotune, rules, spent):
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add)
    rules('[kernels."triton_kernels.*"]\nbucket = { n = "pow2", columns = "pow2" }\nbudget = 2')
    for n in 100, 70, 128:
        added(kernel, clock, n)
    assert (spent("searches"), spent("trials")) == (1, 2)
    assert autotune is not triton.autotune or [key[0] for key in kernel.cache] == [100, 70, 128]
    tw.configure(rules=None)
    added(kernel, clock, 70)
    assert (spent("searches"), spent("trials")) == (1, 3)


def test_a_key(autotune, rules, spent):
    rules('[kernels."triton_kernels.add"]\nkey = []')
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add)
    assert [added(kernel, clock, n) for n in (100, 7)] == [64, 64] and spent("searches") == 1


@pytest.mark.parametrize("block", [32, 8])
def test_a_pin_runs_in_any_mode_and_keeps_the_rest_of_its_config(autotune, rules, spent, block):
    rules(f'[kernels."*.add"]\nconfig = {{ BLOCK = {block} }}\nmode = "strict"')
    hooked, clock = [], Clock()
    kernel = autotune(blocks(num_warps=2, pre_hook=hooked.append), ["n"])(kernels.add)
    assert [added(kernel, clock) for _ in range(2)] == [block] * 2 and len(hooked) == 2
    assert kernel.best_config.num_warps == 2 and len(kernel.configs) == 3 and not spent("trials")


def test_the_librarys_timer_can_be_set_aside(autotune, rules, spent):
    rules('[kernels."*"]\ndo_bench = false')
    added(autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add), clock)
    assert spent("trials") == 3 and not clock.timed


def test_adoption_can_be_turned_off_and_a_later_entry_wins(rules, spent):
    for later, trials in ("", 0), ('[kernels."*.add"]\nadopt = true', 3):
        rules(f'[kernels."*"]\nadopt = false\n{later}')
        kernel = triton.autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add)
        assert added(kernel, clock) == added(kernel, clock) == 64 and spent("trials") == trials


@triton.jit
def with_workspace(x, out, workspace, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)
    tl.store(workspace, tl.load(workspace) + BLOCK)


def test_scratch_is_restored_but_not_compared(autotune, rules):
    def launch():
        kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()))(with_workspace)
        kernel[clock.over(100)](x := randn(100), out := zeros(100), workspace := zeros(1), 100)
        assert torch.equal(out, 2 * x)
        return workspace.item()

    with pytest.warns(UserWarning, match="name that output as `scratch`"):
        assert launch() == 7 * 16
    rules('[kernels."*.with_workspace"]\nscratch = ["workspace"]\nmode = "retune"')
    assert launch() == 2 * 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[kernels."triton_kernels.add"]\nscratch = ["outs"]',
            "no argument of triton_kernels.add. Did you mean",
        ),
        ('[kernels."triton_kernels.*"]\nbucket = { T = "pow2" }', "or of any other loaded kernel"),
        ('[kernels."*.add"]\nconfig = { BLOK = 8 }', "no parameter of triton_kernels.add.* mean 'BLOCK'"),
        ('[kernels."triton_kernels.add"]\nbucket = { x = "pow2" }', r"add key = \['n', 'x'\]"),
        ('[kernels."triton_kernels.add"]\nspace = { num_warps = [2] }', "has its own configs"),
        ('[kernels."triton_kernels.softmax"]\nkey = ["n"]', "no argument of triton_kernels.softmax"),
    ],
)
def test_a_rule_that_does_not_fit_is_an_error_before_any_trial(autotune, rules, spent, text, message):
    rules(text)
    with pytest.raises(tw.Error, match=f"rules.toml: .kernels.*{message}"):
        added(autotune(blocks(), ["n"])(kernels.add), Clock())
    assert not spent("trials")


def costing(jitted, cost):
    """A plain kernel whose launches take `cost(keywords)` milliseconds, and the list of their keywords."""
    kernel, launches = triton.jit(jitted.fn), []
    run = kernel.run

    def timed(*args, **kwargs):
        launches.append(kwargs)
        spend(cost(kwargs))
        return run(*args, **kwargs)

    kernel.run = timed
    return kernel, launches


needs_fake_clock = pytest.mark.skipif(kernels.DEVICE != "cpu", reason="a GPU's events decide the times")


@needs_fake_clock
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, triton.heuristics({})], ids=["bare", "heuristics"])
@pytest.mark.parametrize(
    ("passed", "winner", "trials"), [({"num_warps": 16}, 8, 3), ({}, 4, 3), ({"num_warps": 2}, 8, 2)]
)
def test_a_plain_kernels_space_has_the_callers_value_to_beat(
    rules, spent, home, wrap, passed, winner, trials
):
    rules('[kernels."triton_kernels.increment"]\nkey = ["n"]\nspace = { num_warps = [2, 8] }')
    times = {2: 4, 4: 0.5, 8: 1, 16: 4}
    kernel, launches = costing(kernels.increment, lambda kwargs: times[kwargs["num_warps"]])
    kernel, x = wrap(kernel), zeros(100)
    for _ in range(3):
        kernel[(2,)](x, 100, 64, num_stages=2, **passed)
    assert x.eq(3).all() and spent("trials") == trials
    assert (launches[-1]["num_warps"], launches[-1]["num_stages"]) == (winner, 2)
    [decision] = open_database(home).decisions()
    assert decision.default[0] == {"num_warps": passed.get("num_warps", 4)}


@needs_fake_clock
def test_a_plain_kernels_result_is_always_the_one_that_its_caller_asked_for(rules):
    rules('[kernels."triton_kernels.*"]\nspace = { BLOCK = [32, 64, 128] }')
    kernel, launches = costing(kernels.increment, lambda kwargs: kwargs["BLOCK"])
    kernel[(1,)](x := zeros(50), 50, 128)
    assert x.eq(1).all() and launches[-1]["BLOCK"] == 64
    # Its caller adds up as many sums as its own BLOCK gives.
    kernel, _ = costing(kernels.partial_sums, lambda kwargs: kwargs["BLOCK"])
    with pytest.warns(UserWarning, match="not adopted.* disagree"):
        kernel[over(256)](zeros(256) + randn(256).abs(), out := zeros(8), 256, BLOCK=128)
    assert out[:2].all() and not out[2:].any()


def test_a_plain_kernels_pin(rules, spent):
    rules('[kernels."*.increment"]\nconfig = { BLOCK = 16, num_warps = 2 }')
    kernel, launches = costing(kernels.increment, lambda kwargs: 1)
    kernel[over(100)](x := zeros(100), 100, BLOCK=64, num_warps=8)
    assert x.eq(1).all() and (launches[-1]["BLOCK"], launches[-1]["num_warps"]) == (16, 2)
    with pytest.warns(UserWarning, match="worked out the grid for BLOCK=128"):
        kernel[(1,)](x, 100, 128)
    assert x.eq(2).all() and not spent("trials")


def test_a_wide_pattern_gives_no_space_to_a_kernel_under_an_autotuner(autotune, rules, spent):
    rules('[kernels."triton_kernels.*"]\nspace = { num_warps = [1, 2] }')
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()))(kernels.add)
    assert added(triton.heuristics({})(kernel), clock) == 64 and spent("trials") == 3


def test_rules_that_a_block_names_hold_only_inside_it(tmp_path):
    (path := tmp_path / "rules.toml").write_text('[kernels."*.increment"]\nconfig = { num_warps = 2 }')
    kernel, launches = costing(kernels.increment, lambda kwargs: 1)
    for _ in range(2):
        kernel[(1,)](zeros(8), 8, 8, num_warps=8)
        with tw.options(rules=path):
            kernel[(1,)](zeros(8), 8, 8, num_warps=8)
    # The interpreter of Triton 3.4 makes an ordinary launch without `run`.
    assert [each["num_warps"] for each in launches] in ([8, 2, 8, 2], [2, 2])
