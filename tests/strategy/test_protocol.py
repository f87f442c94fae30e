"""One suite for both strategies, and the choice between them."""

import itertools
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewell.core.domain import Rivals, domain_of
from tunewell.core.errors import Error
from tunewell.core.hints import Inline, Unroll
from tunewell.core.space import Space, outline_of
from tunewell.strategy import choose
from tunewell.strategy.choose import strategy_for


def domain(params, **options):
    return domain_of(outline_of(Space(params, **options)), {})


DOMAINS = {
    "small": lambda: domain({"a": [1, 2, 4, 8], "b": ["w", "x", "y", "z"]}, where="a < 8 or b != 'w'"),
    "listable": lambda: domain({"a": range(1, 30), "u": Unroll([None, 2, 8]), "i": Inline()}, where="a % 5"),
    "huge": lambda: domain({name: range(10) for name in "abcdefghijkl"}, where="a + b < 12"),
    "rivals": lambda: Rivals(
        {"plain": domain({}), "tiled": domain({"t": range(1, 40), "s": [(1, 2), (2, 2), (4, 1)]})}
    ),
}


@pytest.fixture(params=DOMAINS)
def space(request):
    return DOMAINS[request.param]()


def time_of(point):
    return None if sum(point) % 7 == 3 else 1.0 + sum((position - 2) ** 2 for position in point)


def start(space, budget=20, seed=0, priors=(), first=()):
    return strategy_for(space, budget=budget, seed=seed, priors=lambda: priors, first=first)


def drain(strategy, count=1, time_of=time_of):
    tried = []
    while batch := strategy.ask(count):
        assert len(batch) <= count
        assert strategy.stopped is None
        tried += batch
        for point in batch:
            strategy.tell(point, time_of(point))
    assert strategy.stopped
    assert strategy.ask(count) == []
    return tried


def size(space, budget=20):
    return len(space.listing(budget) or range(budget))


@pytest.mark.parametrize("count", [1, 3, 16, 10**30])
def test_points_are_valid_new_and_fill_the_budget(space, count):
    tried = drain(start(space), count)
    assert len(set(tried)) == len(tried) == size(space)
    assert all(map(space.allows, tried))


def test_batches_are_full(space):
    strategy = start(space)
    for _ in range(2):
        batch = strategy.ask(6)
        assert len(batch) == 6
        for point in batch:
            strategy.tell(point, time_of(point))


def test_asking_for_none_does_not_end_the_search(space):
    strategy = start(space)
    assert strategy.ask(0) == []
    assert len(drain(strategy)) == size(space)


def test_a_seed_repeats(space):
    assert drain(start(space, seed=5), 2) == drain(start(space, seed=5), 2)


def test_first_points_come_first_unless_invalid(space):
    first = drain(start(space, seed=9))[:-7:-1]
    invalid = (-1,) * len(first[0])
    assert drain(start(space, first=[invalid, *first, first[0]]), 4)[:6] == first


def test_a_resumed_search_repeats_nothing_and_keeps_to_the_budget(space):
    earlier = drain(start(space, seed=1))[:9]
    strategy = start(space, seed=2, first=earlier[:2])
    for point in earlier * 2:
        strategy.tell(point, time_of(point))
    tried = earlier + drain(strategy, 2)
    assert len(set(tried)) == len(tried) == size(space)


def test_points_that_are_never_told_are_not_proposed_again(space):
    strategy = start(space, budget=80)
    tried = list(itertools.chain.from_iterable(iter(lambda: strategy.ask(7), [])))
    assert len(set(tried)) == len(tried) == size(space, 80)


@pytest.mark.parametrize("time_ms", [None, 1.0, float("nan"), -1.0])
def test_times_that_teach_nothing_do_not_end_the_search(space, time_ms):
    assert len(set(drain(start(space), 3, lambda point: time_ms))) == size(space)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.randoms(use_true_random=True), st.integers(1, 30), st.booleans())
def test_any_order_of_asking_and_telling_keeps_the_promises(rng, budget, with_prior):
    space = domain({"a": range(1, 9), "b": [None, 2, 3], "c": [True, False]}, where="a != 5")
    every = space.listing(99)
    prior = [(space.config(point), time_of(point)) for point in rng.sample(every, rng.randint(1, 20))]
    strategy, seen = start(space, budget, priors=[prior] * with_prior), []
    while batch := strategy.ask(rng.randint(1, 5)):
        assert set(batch) <= set(every) - set(seen)
        seen += batch
        assert len(set(seen)) == len(seen) <= budget
        for point in [*rng.sample(seen, min(3, len(seen))), rng.choice(every)]:
            strategy.tell(point, rng.choice([None, 1e-300, 1e300, rng.random()]))
            seen += [point] * (point not in seen)
    assert len(seen) >= budget


@pytest.mark.parametrize(
    ("params", "budget", "reason"),
    [
        ({"a": range(32)}, None, "tried all 32 configs"),
        ({"a": range(9)}, 9, "tried all 9 configs"),
        ({"a": range(1500)}, "all", "tried all 1,500 configs"),
        ({}, 5, "tried the only config"),
    ],
)
def test_a_space_that_fits_is_tried_in_order_without_priors(params, budget, reason):
    space = domain(params)
    strategy = strategy_for(space, budget=budget, seed=0, priors=pytest.fail)
    assert strategy.ask(5000) == space.listing(5000)
    assert strategy.ask(1) == []
    assert strategy.stopped == reason


def test_the_reason_names_the_budget():
    strategy = start(domain({"a": range(10)}), 9)
    drain(strategy)
    assert strategy.stopped == "reached the budget of 9"


@pytest.mark.parametrize("where", ["a < 0", "a + l < 0"])
def test_an_unsatisfiable_space_gives_nothing(where):
    strategy = start(domain({name: range(10) for name in "abcdefghijkl"}, where=where))
    assert drain(strategy) == []
    assert "meets the constraints" in strategy.stopped


def test_all_of_a_huge_space_is_refused(monkeypatch):
    with pytest.raises(Error, match="at most 2,000,000 configs"):
        start(domain({name: range(1000) for name in "abcd"}), "all")
    monkeypatch.setattr(choose, "MOST_LISTED", 1000)
    with pytest.raises(Error, match="Give a number of trials"):
        start(DOMAINS["huge"](), "all")


def test_a_small_search_imports_no_model_and_a_large_one_no_scipy():
    code = """
import sys
from tunewell.core.space import Space
from tunewell.strategy.search import search
search(Space({"a": range(1, 9)}), lambda config: config["a"], budget=None)
assert "tunewell.strategy.bayesian" not in sys.modules
search(Space({"a": range(1, 99)}), lambda config: config["a"], budget=9)
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
