import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunewell as tw
from tunewell.core.domain import ABSENT, Parameter, Rivals, domain_of
from tunewell.core.errors import Error
from tunewell.core.space import Space, outline_of


def domain(params, context=None, **options):
    return domain_of(outline_of(Space(params, **options)), context or {})


def listed(configs):
    return domain_of(outline_of(Space.of(configs)), {})


def digits(count):
    return {name: range(10) for name in "abcdefghijkl"[:count]}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(0, 9), st.booleans())
def test_every_view_agrees_with_brute_force(sizes, most, as_function):
    params = {name: range(size) for name, size in zip("abcd", sizes, strict=False)}
    where = (lambda c: 1 <= c["a"] + c["b"] <= most) if as_function else f"1 <= a + b <= {most}"
    every = list(itertools.product(*params.values()))
    valid = [point for point in every if 1 <= point[0] + point[1] <= most]
    assert sorted(domain(params, where=where).sample(1000, random.Random(0))) == valid
    grid = domain(params, where=where)
    assert grid.default() == next(iter(valid), None)
    assert list(filter(grid.allows, every)) == valid
    assert grid.listing(math.inf) == grid.listing(len(valid)) == valid
    assert not valid or grid.listing(len(valid) - 1) is None


def test_changing_a_listing_leaves_the_domain_alone():
    for each in domain({"a": [1, 2]}), listed([{"a": 1}, {"a": 2}]):
        each.listing(9).clear()
        assert each.listing(9) == [(0,), (1,)]


def test_a_space_without_parameters_has_one_config():
    for each in domain({}), listed([{}]):
        assert each.listing(1) == each.sample(5, random.Random(0)) == [()]
        assert each.config(each.default()) == {}


def test_constraints_see_arguments_and_say_which_they_read():
    read = set()
    space = Space({"B": [3, 4, 8]}, where=["n % B == 0", lambda c: c["B"] < c["m"]], default={"B": 3})
    grid = domain_of(outline_of(space), {"n": 16, "m": 8, "unused": 0}, read)
    assert grid.config(grid.default()) == {"B": 4}
    assert grid.listing(9) == [(1,)]
    assert read - {"B"} == {"n", "m"}


def test_a_constraint_that_raises_is_named():
    with pytest.raises(Error, match="ZeroDivisionError"):
        domain({"a": [0]}, where="1 / a").default()
    with pytest.raises(Error, match="KeyError"):
        domain({"a": [0]}, where=lambda c: c["b"]).default()


@pytest.mark.parametrize("count", [6, 12])
def test_a_large_space_is_sampled_without_being_listed(count):
    calls = itertools.count()
    grid = domain(digits(count), where=["a * b <= 20", lambda c: next(calls) >= 0 and c["c"] != c["f"]])
    assert grid.listing(32) is None
    points = grid.sample(500, random.Random(1))
    assert next(calls) < 200_000
    assert points == grid.sample(500, random.Random(1))
    assert len(set(points)) == 500
    assert all(a * b <= 20 and c != f for a, b, c, _, _, f, *_ in points)
    assert {point[-1] for point in points} == set(range(10))


def test_the_last_point_of_a_million_is_found():
    assert domain(digits(6), where="a + b + c + d + e + f == 54").listing(32) == [(9,) * 6]


def test_tight_constraints_on_a_huge_space_are_met_by_walking():
    chain = [f"{one} == {other}" for one, other in itertools.pairwise("abcdefg")]
    points = domain(digits(12), where=chain).sample(200, random.Random(0))
    assert len(set(points)) == 200
    assert all(len(set(point[:7])) == 1 for point in points)
    assert len({point[0] for point in points}) == 10


def test_the_default_of_a_huge_space_is_found_far_from_its_start():
    point = domain(digits(12), where="a + l == 18").default()
    assert point[0] == point[-1] == 9


@pytest.mark.parametrize("where", ["False", "a > 9", "a + l < 0"])
def test_an_unsatisfiable_huge_space_ends(where):
    grid = domain(digits(12), where=where)
    assert grid.default() is None
    assert grid.sample(100, random.Random(0)) == []
    assert not grid.listing(32)


def test_a_list_keeps_its_order_and_drops_repeats():
    configs = listed([{"a": 2, "b": "x"}, {"a": 1}, {"b": "x", "a": 2}])
    assert [configs.config(point) for point in configs.listing(9)] == [{"a": 2, "b": "x"}, {"a": 1}]
    assert configs.point({"a": 1}) == (1, ABSENT)
    assert configs.valid_point({"a": 1, "b": "x"}) is None
    assert configs.point({"a": 3}) is configs.point({"a": 1, "c": 0}) is None
    assert configs.columns([{"a": 3, "b": "x"}, {"a": 1, "c": 0}]) == [[None, 1], [0, ABSENT]]


VALUES = [
    0,
    1,
    1.0,
    2.5,
    True,
    False,
    None,
    "1",
    "nan",
    math.inf,
    (1, 2),
    [1, 2.0],
    np.int64(1),
    np.True_,
    len,
]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(VALUES), max_size=6))
def test_a_column_has_the_positions_of_its_values(column):
    parameter = Parameter("p", [1, True, None, "1", 2.5, (1, 2), len, 0])
    assert parameter.positions_of(column) == [parameter.position(value) for value in column]


def test_a_list_tells_true_from_one():
    configs = listed([{"a": 1}, {"a": True}, {"a": 1}, {"a": "1"}])
    assert [repr(configs.config(point)["a"]) for point in configs.listing(9)] == ["1", "True", "'1'"]


def test_rivals_keep_their_own_parameters_and_constraints():
    rivals = Rivals(
        {
            "plain": domain({}),
            "tiled": domain({"T": [8, 16], "U": [1, 2]}, where="T * U <= 16"),
            "wide": domain({"T": [16, 32]}, default={"T": 32}),
            "never": domain({"T": [8]}, where="False"),
        }
    )
    assert len(rivals.listing(6)) == 6
    assert rivals.listing(5) is None
    assert [rivals.config(point) for point in rivals.defaults()] == [
        {"solver": "plain"},
        {"solver": "tiled", "T": 8, "U": 1},
        {"solver": "wide", "T": 32},
    ]
    for config in {"solver": "wide", "T": 8}, {"solver": "tiled", "T": 16, "U": 2}, {"solver": "tiled"}, {}:
        assert rivals.valid_point(config) is None


def test_a_small_rival_is_drawn_beside_a_huge_one():
    rivals = Rivals({"huge": domain(digits(12)), "plain": domain({})})
    assert {rivals.config(point)["solver"] for point in rivals.sample(2, random.Random(0))} == {
        "huge",
        "plain",
    }


@pytest.mark.parametrize("values", [[1, 1.0], [0.0, -0.0], [(1, 2), (1.0, 2)]])
def test_equal_values_that_a_kernel_may_take_differently_are_refused(values):
    with pytest.raises(tw.Error, match="would both be stored as"):
        tw.Space({"a": values})
    with pytest.raises(tw.Error, match="would both be stored as"):
        tw.Space.of([{"a": each} for each in values])
