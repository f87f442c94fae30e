"""What a config has passed covers kinds of size, goes stale, and travels."""

import json

import numpy as np
import pytest
from fake_clock import TAKES, spend
from hypothesis import given, settings
from hypothesis import strategies as st

import tunewell as tw
from tunewell.backends import python
from tunewell.catalog.open import open_database, open_store
from tunewell.check.evidence import Evidence, Verdict, evidence_in, verdict
from tunewell.check.kind_numbers import Kinds
from tunewell.check.kinds import facts_of, own_tiles

pytestmark = [pytest.mark.usefixtures("primed"), pytest.mark.filterwarnings("ignore:.*fails its check")]

# STEP=1 is right, and by far the slowest. The others drop a remainder.
TWICE = """
void twice(long n, const float *x, float *y) {
    for (long i = 0; i + STEP <= n; i += STEP)
        for (int j = 0; j < STEP; j++) y[i + j] = 2 * x[i + j];
    takes(STEP == 1 ? 1 : 0.01);
}
"""
DATA = np.random.default_rng(0).normal(size=10_000).astype(np.float32)


def doubled(n, x, y):
    return {"y": 2 * x}


def twice(steps=(1, 8), where=(), **keywords):
    keywords = {"reference": doubled, **keywords}
    return tw.Kernel("twice", tw.C(TAKES + TWICE), space=tw.Space({"STEP": steps}, where=where), **keywords)


def step_for(kernel, n):
    """The call must be right, whichever config it takes."""
    kernel(n, x := DATA[:n].copy(), y := np.zeros(n, np.float32))
    assert np.array_equal(y, 2 * x)
    return kernel.resolve(n, x, y).config["STEP"]


@pytest.mark.parametrize("reference", [doubled, None])
@pytest.mark.parametrize("keying", [{}, {"key": ["n"], "bucket": {"n": tw.pow2}}])
@pytest.mark.parametrize("mode", ["tune", "serve", "strict"])
def test_a_new_kind_of_size_costs_one_check_in_every_mode(mode, keying, reference, spent):
    assert step_for(twice(reference=reference, **keying), 1024) == 8
    spent("trials"), spent("checks")
    kernel = twice(reference=reference, mode=mode, **keying)
    assert (step_for(kernel, 1024), spent("checks")) == (8, 0)
    assert (step_for(kernel, 1000), spent("checks")) == (8, 1)
    assert (step_for(kernel, 1001), spent("checks")) == (1, 2 if reference else 1)
    again = twice(reference=reference, mode=mode, **keying)
    assert [step_for(again, n) for n in (1003, 1016, 1024)] == [1, 8, 8]
    assert (spent("checks"), spent("trials")) == (0, 0)


def test_a_tile_that_is_no_power_of_two_and_a_size_under_a_tile():
    kernel = twice((1, 12))
    assert [step_for(kernel, n) for n in (12 * 64, 64 * 13, 36, 4)] == [12, 1, 12, 1]


def test_ten_thousand_sizes_cost_a_few_dozen_checks(spent):
    kernel, y = twice(), np.zeros_like(DATA)
    for n in 8192, *range(1, 10_000, 7), *range(8, 10_000, 8):
        kernel(n, DATA[:n], y[:n])
        assert y[n - 1] == 2 * DATA[n - 1]
        y[:n] = 0
    assert spent("checks") <= 60


def test_a_guess_is_checked_once_for_all_problems_of_its_kind(spent):
    step_for(twice(key=["n"]), 1024), spent("checks")
    assert [step_for(twice(key=["n"], mode="serve"), n) for n in (1000, 1016, 1001, 1003)] == [8, 8, 1, 1]
    assert spent("checks") == 3


def test_the_warm_path_heeds_constraints_on_a_new_size():
    def function(n, *, V):
        spend(1 / V)
        return V

    space = tw.Space({"V": [1, 8]}, where="V == 1 or n % 10 != 7")
    kernel = tw.Kernel("k", tw.Python(function), space=space, key=["n"], bucket={"n": tw.pow2}, check=False)
    assert [kernel(n) for n in (801, 803, 807, 809, 817, np.int64(827), np.int64(829))] == [
        8,
        8,
        1,
        8,
        1,
        1,
        8,
    ]


def test_an_extent_outside_the_key_and_the_corner_of_two():
    def copy(columns, x, y, *, TILE):
        spend(1 / TILE)
        y[...] = x
        if TILE > 1 and x.shape[0] % TILE and x.shape[1] % TILE:
            y[-1, -1] = 0

    kernel = tw.Kernel("copy", tw.Python(copy, outputs=["y"]), space=tw.Space({"TILE": [1, 4]}))
    for shape in (32, 32), (37, 32), (32, 37), (37, 37):
        kernel(0, x := DATA[: shape[0] * shape[1]].reshape(shape), y := np.zeros(shape, np.float32))
        assert np.array_equal(x, y)


def test_a_winner_that_needs_aligned_arrays_never_gets_others(project):
    code = """
        from fake_clock import TAKES
        text = TAKES + '''void f(long n, const float *x, float *y) {
            if (FAST && (unsigned long)x % 64) __builtin_trap();
            for (long i = 0; i < n; i++) y[i] = x[i];
            takes(FAST ? 0.01 : 1); }'''
        kernel = tw.Kernel("f", tw.C(text), space=tw.Space({"FAST": [0, 1]}), check=sys.argv[1] == "checked")
        room, chosen = np.random.default_rng(0).random(200, np.float32), []
        for skew in 0, 4, 8, 1, 0:
            x = room[-room.ctypes.data % 64 // 4 + skew :][:64]
            kernel(64, x, y := np.zeros(64, np.float32))
            chosen.append(kernel.resolve(64, x, y).config["FAST"])
        say(chosen)
    """
    for how in "checked", "unchecked":
        assert project.python(code, how, TUNEWELL_STORE=how)["value"] == [1, 0, 0, 0, 1]


def test_a_new_reference_tolerance_or_check_costs_one_check(spent):
    step_for(twice(reference=None), 64), spent("checks")
    standards = (
        {},
        {"reference": lambda n, x, y: {"y": x + x}},
        {"check": tw.Tolerance(1e-3)},
        {"check": lambda *_: True},
    )
    for standard in standards:
        assert [(step_for(twice(**standard), 64), spent("checks")) for _ in range(2)] == [(8, 1), (8, 0)]


@pytest.mark.parametrize(
    "notes", [{"checked": "reference"}, {"evidence": [7, {"scope": 1}, {"sizes": {"n": "x"}}]}]
)
def test_a_decision_without_evidence_costs_one_check(notes, home, tmp_path, spent):
    step_for(twice(), 64), spent("checks")
    open_store(path := tmp_path / "old.json").publish(
        next(open_database(home).decisions())._replace(notes=notes)
    )
    assert [(step_for(twice(store=path), 64), spent("checks")) for _ in range(2)] == [(8, 1), (8, 0)]


def test_a_python_winner_is_checked_once_in_each_process(project):
    code = """
        import importlib
        from fake_clock import spend
        def f(x, *, FAST):
            spend(0.1 if FAST else 2)
            return importlib.import_module("helper").total(x) if FAST else x.sum()
        kernel = tw.Kernel("f", tw.Python(f), space=tw.Space({"FAST": [0, 1]}))
        say([kernel(np.arange(10.0)) for _ in range(3)])
    """
    runs = []
    for extra in 0, 0, 5:
        project.write("helper.py", f"def total(x): return x.sum() + {extra}")
        runs.append(project.python(code))
    assert [(each["value"], each["checks"]) for each in runs] == [([45] * 3, 0), ([45] * 3, 1), ([45] * 3, 1)]


def test_during_a_capture_only_a_config_with_evidence_runs(monkeypatch, spent):
    def function(n, *, V):
        spend(1 / V)
        ran.append(V)

    ran, kernel = [], tw.Kernel("k", tw.Python(function), space=tw.Space({"V": [1, 8]}))
    kernel(64)
    with monkeypatch.context() as patch:
        patch.setattr(python.HostWithTorch, "is_capturing", lambda _: True)
        ran.clear()
        kernel(64), kernel(37), kernel(37)
        assert (ran, spent("checks")) == ([8, 1, 1], 0)
    kernel(37)
    assert (ran[-1], spent("checks")) == (8, 1)


def test_a_call_that_no_config_takes_counts_against_none():
    def function(x, *, V):
        spend(1 / V)
        return V and int(x[0]) // int(x[1])

    kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"V": [1, 8]}))
    kernel(np.arange(1, 9))
    with pytest.raises(ZeroDivisionError):
        kernel(np.array([5, 0, 1]))
    assert kernel.resolve(np.array([5, 2, 1])).config == {"V": 8}


def test_a_reference_that_raises_while_serving_costs_speed_and_not_the_call():
    step_for(twice(), 64)
    with pytest.warns(UserWarning, match="reference raised ModuleNotFoundError"):
        assert step_for(twice(reference=lambda n, x, y: __import__("os.none"), mode="serve"), 64) == 1


@pytest.mark.parametrize(
    "verb", [["bundle", "-o", "all.zip"], ["merge", "--decisions-only", "-o", "all.json"]]
)
def test_bundles_and_decisions_alone_carry_their_evidence(verb, project, home, spent):
    keying = {"key": ["n"], "bucket": {"n": tw.pow2}}
    assert [step_for(twice(**keying), n) for n in (1024, 1000, 1001, 2048)] == [8, 8, 1, 8]
    assert project.tunewell(verb[0], home, *verb[1:]).status == 0
    spent("checks")
    with tw.options(home=project.folder / "empty", databases=[project.folder / verb[-1]], mode="strict"):
        assert [step_for(twice(**keying), n) for n in (1024, 1016, 1003, 2040)] == [8, 8, 1, 8]
    assert spent("checks") == 0
    assert verb[0] == "bundle" or json.loads((project.folder / "all.json").read_text())["measurements"] == []


@pytest.mark.parametrize("store", ["all.db", "all.csv"])
def test_checks_survive_conversion_and_are_no_part_of_a_report(store, project, home):
    assert [step_for(twice(key=["n"], bucket={"n": tw.pow2}), n) for n in (1024, 1000)] == [8, 8]
    assert project.tunewell("convert", home, store).status == 0
    kept = [
        list(evidence_in(each)) for each in open_database(project.folder / store).measurements(problem={})
    ]
    assert [each[0].sizes["n"] for each in kept] == [[1000]]
    timed = sum(1 for _ in open_database(home).measurements(problem={"n": 1024}))
    assert f"{timed} measurements" in project.tunewell("report", "-o", "report.html").out


CONFIGS = st.dictionaries(st.sampled_from("ABC"), st.sampled_from([1, 3, 4, 12, 48, 64, 2048, None, "x"]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(CONFIGS, st.integers(-3, 5000))
def test_sizes_that_the_warm_path_takes_for_one_kind_need_the_same_evidence(config, start):
    (kinds := Kinds({})).learn(config)
    facts = {}
    for n in range(start, start + 150):
        assert facts.setdefault(kinds.of("n")[n], found := facts_of({"n": [n]}, own_tiles(config))) == found


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    CONFIGS,
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300), st.booleans()), min_size=1, max_size=20),
)
def test_the_last_check_of_some_sizes_is_never_overruled_by_earlier_passes(config, checks):
    held = [
        Evidence(config, "", {"m": [m], "n": [n]}, passed, f"{at:03}")
        for at, (m, n, passed) in enumerate(checks)
    ]
    found = verdict(held[::-1], held[-1].sizes, lambda name: False).verdict
    assert found is Verdict.WRONG if not held[-1].passed else found is not Verdict.CHECK_FIRST
