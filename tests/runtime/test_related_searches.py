"""What a kernel's search saves by what earlier ones have stored."""

import math

import pytest
from fake_clock import TAKES, spend

import tunewell as tw
from tunewell.strategy import bayesian

TILES = [{"A": a, "B": b} for a in (1, 2, 4, 8, 16, 32, 64, 128) for b in (1, 2, 4, 8, 16, 32, 64, 128)]
FASTEST = {"A": 3, "B": 3}


def tiled(n, A, B):
    """The best A is 4 for small sizes, and 64 for large ones."""
    misfit = abs(math.log2(A / (4 if n < 1000 else 64))) + abs(math.log2(B / 8))
    spend(0.5 if A == B == 3 else 1 + 0.2 * misfit)
    return n


def kernel(configs=TILES, **options):
    return tw.Kernel("tiled", tw.Python(tiled), space=tw.Space.of(configs), key=["n"], check=False, **options)


def test_a_search_is_short_where_its_neighbours_agree_and_goes_on_where_the_winner_moves(spent):
    found = [(kernel().resolve(n).config, spent("trials")) for n in (10, 20, 30, 2000, 3000)]
    assert [config["A"] for config, _ in found] == [4, 4, 4, 64, 64]
    assert [trials <= 5 for _, trials in found] == [False, True, True, False, True]


def test_a_table_of_winners_shortens_a_search(tmp_path, spent):
    (table := tmp_path / "winners.csv").write_text("problem.n,config.A,config.B,time_ms\n8,4,8,1\n32,4,8,1\n")
    assert kernel(databases=[table]).resolve(16).config == {"A": 4, "B": 8}
    assert spent("trials") <= 10


@pytest.mark.parametrize(("count", "budget"), [(9, None), (32, None), (64, None), (64, 12), (64, "all")])
@pytest.mark.parametrize("place", [0, 5, 64])
def test_one_more_config_in_a_tuned_list_costs_one_trial(spent, count, budget, place):
    configs = TILES[:count]
    kernel(configs, budget=budget).resolve(10)
    spent("trials")
    configs.insert(place, FASTEST)
    assert (kernel(configs, budget=budget).resolve(10).config, spent("trials")) == (FASTEST, 1)


def test_configs_at_the_end_of_a_tuned_list_cost_one_trial_each_and_need_not_win(spent):
    winner = kernel().resolve(10).config
    spent("trials")
    longer = [*TILES, {"A": 5, "B": 1}, {"A": 6, "B": 1}, {"A": 7, "B": 1}]
    assert (kernel(longer).resolve(10).config, spent("trials")) == (winner, 3)


@pytest.mark.parametrize("constants", [None, lambda problem: {"N": problem["n"]}])
def test_a_neighbours_configs_count_as_compiled_unless_each_size_has_its_own_code(monkeypatch, constants):
    given, real = [], bayesian.Bayesian
    monkeypatch.setattr(
        bayesian, "Bayesian", lambda *args, **named: given.append(named) or real(*args, **named)
    )
    source = tw.C(TAKES + "int tiled(int n) { takes(A + B); return n; }", constants=constants)
    compiled = tw.Kernel("tiled", source, space=tw.Space.of(TILES), key=["n"], budget=3)
    assert [compiled(10), compiled(20)] == [10, 20]
    assert [len(each["compiled"]) for each in given] == [0, 0 if constants else 3]
