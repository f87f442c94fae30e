"""What our decorator does that Triton's does not. Each kernel really runs."""

import copy
import json
import math
import threading
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from triton.tools.tensor_descriptor import TensorDescriptor
from triton_kernels import Clock, blocks, over, randn, zeros

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.cli.main import main
from tunewell.measure import tensor_memory
from tunewell.triton import autotune, narrow_configs


def statuses(home):
    return {each.config["BLOCK"]: each.status for each in open_database(home).measurements()}


def adder(clock, configs=None, **keywords):
    return autotune(configs or blocks(), ["n"], do_bench=clock, **keywords)(kernels.add)


def added(kernel, clock, n=100):
    x, out = randn(n), zeros(n)
    kernel[clock.over(n)](x, x, out, n)
    assert torch.equal(out, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def test_softmax_rejects_a_fast_wrong_config(home):
    kernel, x, out = autotune(blocks(64, 128, 16), ["columns"])(kernels.softmax), randn(3, 50), zeros(3, 50)
    kernel[(3,)](x, out, 50)
    torch.testing.assert_close(out, x.softmax(1))
    assert statuses(home) == {64: "ok", 128: "ok", 16: "wrong_result"}


def test_matmul_with_split_k_and_atomics_needs_no_reset():
    configs = [triton.Config({"BM": 32, "BN": 32, "BK": 16, "SPLIT": split}) for split in (1, 2, 4)]
    kernel = autotune(configs, ["M", "N", "K"], reference=lambda a, b, c, M, N, K: {"c": a @ b})(
        kernels.matmul
    )
    a, b, c = randn(20, 70), randn(70, 30), zeros(20, 30)
    kernel[kernels.tiles(20, 30)](a, b, c, 20, 30, 70)
    torch.testing.assert_close(c, a @ b, atol=1e-4, rtol=1e-4)
    assert all(math.isfinite(times[0]) for times in kernel.configs_timings.values())


def test_layer_norm_inside_autograd():
    forward, backward = (
        autotune(blocks(32, 64), ["columns"])(each)
        for each in (kernels.layer_norm, kernels.layer_norm_backward)
    )

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            forward[(len(x),)](x, weight, out := torch.empty_like(x), len(weight))
            return out

        @staticmethod
        def backward(context, grad):
            x, weight = context.saved_tensors
            grads = torch.empty_like(x), torch.zeros_like(weight)
            backward[(len(x),)](x, weight, grad.contiguous(), *grads, len(weight))
            return grads

    x, weight, grad = randn(2, 30).requires_grad_(), torch.nn.Parameter(randn(30)), randn(2, 30) + 1
    ours, stock = LayerNorm.apply(x, weight), torch.nn.functional.layer_norm(x, (30,), weight)
    got, want = ((each, *torch.autograd.grad(each, (x, weight), grad)) for each in (ours, stock))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reset", [None, ["out"]])
def test_each_call_has_the_effect_of_one_run_cold_stored_or_warm(reset):
    x, out = zeros(100), zeros(1) + 5
    state = torch.random.get_rng_state()
    for _ in range(2):
        bump = autotune(blocks(), ["n"])(kernels.increment)
        total = autotune(blocks(), ["n"], reset_to_zero=reset)(kernels.total)
        for _ in range(2):
            bump[over(100)](x, 100)
            total[over(100)](x, out, 100)
    assert x.eq(4).all() and out.item() == 5 + 100 + 200 + 300 + 400
    assert torch.equal(state, torch.random.get_rng_state())


def test_inputs_are_not_copied_and_aliases_stay_aliases():
    seen, weights, x = [], randn(64), randn(70)[3:67]

    def hook(named, reset_only=False):
        if not reset_only:
            seen.append([named[name] for name in ("x", "y", "out")])

    want = x + weights
    autotune(blocks(), ["n"], pre_hook=hook)(kernels.add)[over(64)](x, weights, x[:], 64)
    assert torch.equal(x, want)
    for first, second, out in seen:
        assert second.data_ptr() == weights.data_ptr()
        assert (
            first.data_ptr() == out.data_ptr() != x.data_ptr() and (x.data_ptr() - out.data_ptr()) % 4096 == 0
        )


@triton.jit
def unmasked(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@pytest.mark.parametrize("room", [48, 200])
def test_a_config_that_writes_past_the_end_is_rejected(home, room):
    whole, clock = zeros(room), Clock()
    autotune(blocks(16, 64, 8), ["n"], do_bench=clock)(unmasked)[clock.over(48)](whole[:48], 48)
    assert whole.sum() == 48 and statuses(home) == {16: "ok", 8: "ok", 64: "wrong_result"}


def test_a_view_may_stand_for_the_start_of_its_storage():
    whole = zeros(100)
    autotune(blocks(), ["n"])(kernels.increment)[over(100)](whole[:1], 100)
    assert whole.eq(1).all()


def test_a_small_view_of_a_large_storage_is_restored_in_place(monkeypatch):
    monkeypatch.setattr(tensor_memory, "_SMALL_STORAGE", 0)
    whole = zeros(1000)
    autotune(blocks(), ["n"])(kernels.increment)[over(100)](whole[200:300], 100)
    assert whole[200:300].eq(1).all() and whole.sum() == 100


@triton.jit
def through_a_table(table, x, n, BLOCK: tl.constexpr):
    kernels.increment(tl.load(table).to(tl.pointer_type(tl.float32)), n, BLOCK)


def test_restore_value_covers_a_tensor_that_is_reached_by_its_address():
    x = zeros(100)
    table = torch.tensor([x.data_ptr()], device=x.device)
    autotune(blocks(), ["n"], restore_value=["x"])(through_a_table)[over(100)](table, x, 100)
    assert x.eq(1).all()


@pytest.mark.parametrize("mode", ["tune", "serve", "background"])
def test_memory_that_nothing_restores_is_updated_once_by_each_call(mode):
    x = zeros(100)
    table = torch.tensor([x.data_ptr()], device=x.device)
    kernel = autotune(blocks(), ["n"], mode=mode)(through_a_table)
    with pytest.warns(UserWarning, match="first config runs untuned") if mode == "tune" else nullcontext():
        for _ in range(30):
            kernel[over(100)](table, None, 100)
    assert x.eq(30).all()


@triton.jit
def between_tables(sources, targets, sizes, BLOCK: tl.constexpr):
    at, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(sizes)
    source = tl.load(sources).to(tl.pointer_type(tl.float32)) + n - 1
    target = tl.load(targets).to(tl.pointer_type(tl.float32)) + n - 1
    tl.store(target - at, tl.load(source - at, mask=at < n) + 1, mask=at < n)


def test_a_kernel_that_only_overwrites_through_a_table_is_tuned(spent):
    x, y = zeros(100), zeros(100)
    tables = [torch.tensor([each], device=x.device) for each in (x.data_ptr(), y.data_ptr(), 100)]
    autotune(blocks(), [])(between_tables)[over(100)](*tables)
    assert y.eq(1).all() and spent("trials") == len(blocks())


@triton.jit
def through_a_cast(x, n, BLOCK: tl.constexpr):
    kernels.increment(x.to(tl.pointer_type(tl.float32)), n, BLOCK)


def test_a_kernel_that_updates_its_argument_through_a_cast_is_tuned(spent):
    autotune(blocks(), [])(through_a_cast)[over(100)](x := zeros(100), 100)
    assert x.eq(1).all() and spent("trials") == len(blocks())


@triton.jit
def described(rows, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    rows.store([at, 0], rows.load([at, 0]) + 1)


def test_descriptors_whose_block_a_hook_sets():
    def hook(named):
        named["rows"].block_shape = [named["BLOCK"], 16]

    x = zeros(64, 16)
    kernel = autotune(blocks(pre_hook=hook), [])(described)
    kernel[over(64)](TensorDescriptor.from_tensor(x, [1, 16]))
    assert x.eq(1).all() and all(math.isfinite(times[0]) for times in kernel.configs_timings.values())


def test_an_explicit_reference_or_tolerance_is_strict():
    for keywords in {"reference": lambda x, out, n: {"out": out + 9}}, {"check": tw.Tolerance(1e-3)}:
        with pytest.raises(tw.TuningError):
            autotune(blocks(), ["n"], **keywords)(kernels.partial_sums)[over(200)](randn(200), zeros(16), 200)


def test_a_check_function_judges_layouts(home):
    def check(config, x, out, n):
        return config["BLOCK"] != 64 and torch.allclose(out.sum(), x.sum(), atol=1e-3)

    autotune(blocks(), ["n"], check=check)(kernels.partial_sums)[over(200)](randn(200), zeros(16), 200)
    assert statuses(home) == {16: "ok", 32: "ok", 64: "wrong_result"}


def test_a_kernel_that_changes_nothing_warns():
    with pytest.warns(UserWarning, match="changes any output"):
        autotune(blocks(), ["n"])(kernels.increment)[(1,)](zeros(8), 0)


def test_the_call_completes_where_a_copy_does_not_fit(monkeypatch, home):
    def refuse(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(tensor_memory, "_Region", refuse)
    with pytest.warns(UserWarning, match="not enough memory"):
        assert added(adder(clock := Clock()), clock) == 16
    assert not clock.timed


@pytest.mark.parametrize("time", [math.nan, -1.0, 0.0])
def test_an_invalid_time_never_wins(time):
    assert added(adder(clock := Clock({16: time})), clock) == 64


def test_any_failure_is_skipped_and_where_all_fail_nothing_is_stored(home):
    clock = Clock()
    assert added(adder(clock, blocks(48, 32, 16)), clock) == 32  # 48 is no power of two.
    assert statuses(home)[48] in ("compile_error", "launch_error")
    with pytest.raises(tw.TuningError, match="power of 2"):
        added(adder(clock, blocks(48, 24), name="other"), clock)
    assert [each.kernel for each in open_database(home).decisions()] == ["triton_kernels.add"]


def test_a_share_of_few_configs_keeps_one():
    prune = {"perf_model": lambda BLOCK, **rest: abs(BLOCK - 32), "top_k": 0.1}
    assert added(adder(clock := Clock(), prune_configs_by=prune), clock) == 32


@pytest.mark.skipif(triton.__version__ < "3.5", reason="the interpreter of 3.4 has no warmup")
def test_warmup_through_heuristics_times_nothing():
    inner = adder(clock := Clock())
    triton.heuristics({})(inner).warmup(*[torch.float32] * 3, 100, grid=(1,))
    assert not clock.timed and not inner.cache


def test_every_rung_sets_the_live_best_config(spent, monkeypatch):
    clock, heard = Clock(), []
    added(adder(clock), clock)
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **told: heard.append(told), raising=False)
    spent("trials")
    configs = blocks()
    assert added(stored := adder(clock, configs), clock) == 64 and stored.best_config is configs[1]
    assert [(each["cache_hit"], each["best_config"], len(each["configs_timings"])) for each in heard] == [
        (True, configs[1], 3)
    ]
    with tw.options(mode="serve"):
        assert added(adder(clock, blocks(8, 64)), clock) == 64  # inherited
        assert added(stored, clock, n=90) == 64  # nearest
        assert added(adder(clock, name="new"), clock) == 16  # default
    with tw.options(mode="strict"), pytest.raises(tw.NotTuned):
        added(stored, clock, n=90)
    assert spent("trials") == 0
    clock.times[32] = 0.5
    assert added(stored, clock, n=90) == 32
    with tw.options(mode="retune"):
        assert added(stored, clock) == 32


def test_buckets_budgets_and_layouts(spent):
    kernel = adder(clock := Clock(), bucket={"n": tw.pow2}, budget=2)
    for n in 70, 100, 128:
        added(kernel, clock, n)
    assert spent("trials") == 2
    x = randn(10, 10).t()
    kernel[clock.over(100)](x, x, zeros(100), 100)
    assert spent("trials") == 2


def test_configs_that_differ_only_in_their_hook_or_hold_odd_values():
    slow, fast = (lambda named: clock.times.update({16: 9.0})), (lambda named: clock.times.update({16: 2.0}))
    configs = [triton.Config({"BLOCK": 16}, pre_hook=hook) for hook in (slow, fast)]
    for _ in range(2):
        added(kernel := adder(clock := Clock(), configs), clock)
        assert kernel.best_config is configs[1]
    assert not clock.timed
    assert autotune([triton.Config({"BLOCK": each}) for each in (object(), object(), tl.float16)], [])(
        unmasked
    )


def test_threads_share_one_search(spent):
    if kernels.IS_INTERPRETED:  # The interpreter itself cannot run in two threads at once.
        lock, jitted = threading.Lock(), triton.jit(kernels.increment.fn)

        def run(*args, plain=jitted.run, **kwargs):
            with lock:
                return plain(*args, **kwargs)

        jitted.run = run
    kernel = autotune(blocks(), ["n"])(jitted if kernels.IS_INTERPRETED else kernels.increment)
    arrays = [zeros(100) + number for number in range(4)]
    threads = [threading.Thread(target=kernel[over(100)], args=(each, 100)) for each in arrays]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert [each.unique().tolist() for each in arrays] == [[1], [2], [3], [4]] and spent("trials") == 3


def test_narrowing_leaves_the_winners_and_stops_tuning(home):
    kernel, untuned = adder(clock := Clock()), adder(clock, name="untuned")
    added(kernel, clock)
    clock.times[32] = 0.5
    added(kernel, clock, n=500)
    narrow_configs()
    assert [each.kwargs["BLOCK"] for each in kernel.configs] == [64, 32] and len(untuned.configs) == 3
    assert [added(kernel, clock, n) for n in (100, 500, 90)] == [64, 32, 64]
    assert len(list(open_database(home).decisions())) == 2
    with pytest.raises(tw.Error, match="decorated kernel"):
        narrow_configs(kernels.add)


def test_a_narrowed_kernel_is_still_pruned():
    def wide_enough(configs, named, **kwargs):
        return [each for each in configs if each.kwargs["BLOCK"] >= named["n"]]

    kernel = adder(clock := Clock({16: 0.5}), prune_configs_by={"early_config_prune": wide_enough})
    added(kernel, clock, n=10)
    narrow_configs(kernel)
    assert [added(kernel, clock, n) for n in (10, 60)] == [16, 64]


def test_configs_that_are_edited_by_a_pruner_or_before_the_first_call():
    def fitted(configs, named, **kwargs):
        for each in configs:
            each.kwargs["BLOCK"] = named["n"]
        return configs

    kernel = adder(clock := Clock(), prune_configs_by={"early_config_prune": fitted})
    assert [(added(kernel, clock, n), clock.launched[-1]) for n in (8, 128, 8)] == [
        (8, 8),
        (128, 128),
        (8, 8),
    ]
    added(adder(clock), clock)
    (edited := adder(clock)).configs[0].kwargs["BLOCK"] = 128
    clock.times[128] = 0.5
    assert added(edited, clock) == 128 and copy.deepcopy(edited) is edited


@triton.jit
def applied(x, out, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    tl.core.store(out, tl.load(out) + ACTIVATION(tl.load(x).to(tl.float32)) * (1 + BLOCK / 65536))


@triton.jit
def negated(value):
    return -value


def test_a_wide_output_is_held_to_its_inputs_precision_and_a_function_can_be_a_key(home):
    x, out = zeros(1, dtype=torch.float16) + 1, zeros(1)
    for name in "first", "second":
        autotune(blocks(), ["ACTIVATION"], name=name)(applied)[(1,)](x, out, negated)
    assert set(statuses(home).values()) == {"ok"} and out.item() == pytest.approx(-2, abs=0.01)


def test_new_strides_in_the_same_order_ask_nothing_again():
    asked = []
    prune = {"early_config_prune": lambda configs, *args, **kwargs: asked.append(1) or configs}
    kernel = autotune(blocks(), [], prune)(kernels.add)
    for length in 5, 6, 7:
        kernel[(1,)](x := randn(3, length)[:, :2], x, zeros(2), 2)
    assert asked == [1]


def test_tritons_own_file_serves_a_kernel_of_that_name(tmp_path):
    timings = [[vars(config), [time] * 3] for config, time in zip(blocks(), (3.0, 2.0, 1.0), strict=True)]
    path = tmp_path / "add.autotune.json"
    path.write_text(json.dumps({"key": [100, *["torch.float32"] * 3], "configs_timings": timings}))
    assert added(adder(clock := Clock(), databases=[path], mode="serve"), clock) == 32


def test_bad_arguments_are_named_at_once():
    for keywords, words in [
        ({"outputs": ["ou"]}, "'out'"),
        ({"budgt": 1}, "'budget'"),
        ({"bucket": {"m": abs}}, "key"),
    ]:
        with pytest.raises(tw.Error, match=words):
            adder(None, **keywords)
    with pytest.raises(tw.Error, match=r"above @triton\.jit"):
        autotune(blocks(), [])(print)


LIBRARY = """
import torch, triton, triton_kernels as kernels
from tunewell.triton import autotune

def prune(configs, named, **kwargs):
    return configs if kwargs["n"] else []

bump = autotune(kernels.blocks(), ["n"], {"early_config_prune": prune}, name="bump")(kernels.increment)
bump = triton.heuristics({})(bump)
given = autotune(kernels.blocks(), ["n"], inputs=lambda problem: (
    kernels.zeros(problem["n"]), problem["n"], {"grid": kernels.over(problem["n"])}))(kernels.increment)
"""


def test_from_a_miss_to_a_bundle_and_tuning_offline(project, home, monkeypatch, capsys, spent):
    monkeypatch.syspath_prepend(project.write("bumps.py", LIBRARY).parent)
    import bumps

    def command(*words):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, words)])
        assert not ended.value.code, capsys.readouterr().err

    with tw.options(mode="serve"):
        bumps.bump[over(100)](zeros(100), n=100)
    command("tune", "--misses", home, "--module", "bumps")
    command("tune", "bumps:given", "--problem", "n=40")
    assert spent("trials") == 6 and set(statuses(home).values()) == {"ok"}
    command("bundle", "-o", project.folder / "all.zip")
    with tw.options(mode="strict", home=project.folder / "empty", databases=[project.folder / "all.zip"]):
        bumps.bump[over(100)](x := zeros(100), n=100)
    assert x.eq(1).all()
    capsys.readouterr()
    command("explain", "bumps:bump", "--problem", "n=100", "--json")
    assert json.loads(capsys.readouterr().out)["origin"] == "stored"
    command("show", "--json")
    assert [each["problem"] for each in json.loads(capsys.readouterr().out)] == [
        {"n": n, "x.dtype": "float32"} for n in (100, 40)
    ]
