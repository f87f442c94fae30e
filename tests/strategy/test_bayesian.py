"""What the Bayesian strategy finds, counted in trials, on made-up kernels."""

import itertools
import math
import random
import statistics

import numpy as np
import pytest

from tunewell.core.domain import Rivals, domain_of
from tunewell.core.space import Space, outline_of
from tunewell.strategy import stop_rules
from tunewell.strategy.choose import strategy_for
from tunewell.strategy.process import Beliefs, Posterior, Process
from tunewell.strategy.search import search

PARAMS = {"M": range(8, 129, 8), "N": [1, 2, 4, 8, 16, 32], "depth": range(1, 9), "path": list("abcd")}
SPACE = Space(PARAMS)
CONFIGS = [dict(zip(PARAMS, values, strict=True)) for values in itertools.product(*PARAMS.values())]
BEST = {"M": 48, "N": 8, "depth": 5, "path": "c"}


def kernel(config, depth=5):
    shape = abs(math.log2(config["M"] / 48)) + abs(math.log2(config["M"] * config["N"] / 384))
    return (1 + 0.3 * shape + 0.08 * abs(config["depth"] - depth)) * (1 if config["path"] == "c" else 1.3)


def mean_time(budget, objective=kernel, seeds=5, **options):
    results = (search(SPACE, objective, budget=budget, seed=seed, **options) for seed in range(seeds))
    return statistics.mean(result.time_ms for result in results)


def run(domain, objective, budget, count, first=(), **options):
    strategy, trials = strategy_for(domain, budget=budget, seed=0, priors=list, first=first, **options), []
    while batch := strategy.ask(count):
        for point in batch:
            trials.append((objective(domain.config(point)), domain.config(point)))
            strategy.tell(point, trials[-1][0])
    return trials


def test_fifty_trials_of_three_thousand_come_close_to_the_best():
    assert mean_time(50) < 1.03


def test_batches_find_it_too():
    assert min(time for time, _ in run(domain_of(outline_of(SPACE), {}), kernel, 80, 16)) < 1.09


def test_failures_are_avoided():
    result = search(
        SPACE, lambda config: kernel(config) if config["M"] * config["N"] <= 600 else None, budget=60
    )
    assert result.time_ms < 1.1
    assert sum(trial.status != "ok" for trial in result.measurements[10:]) <= 12


def test_a_space_of_a_million_million_is_searched():
    space = Space({name: range(10) for name in "abcdefghijkl"}, where="a + b <= 12")
    best = dict(zip("abcdefghijkl", [3, 0, 7, 4, 1, 8, 5, 2, 9, 6, 3, 0], strict=True))
    result = search(space, lambda config: 1 + sum((config[n] - best[n]) ** 2 for n in best), budget=100)
    assert result.time_ms <= 10  # The best of 100 random configs is about 70.


def test_parameters_that_do_nothing_do_not_use_up_the_budget():
    space = Space({name: range(10) for name in "abcdefghijkl"}, where="a + b <= 12")
    result = search(space, lambda config: 1 + sum((config[name] - 6) ** 2 for name in "abcdef"), budget=100)
    times = [trial.time_ms for trial in result.measurements]
    assert max(times.count(time) for time in times if time > 1) < 40


def test_a_long_search_keeps_to_new_points():
    result = search(SPACE, kernel, budget=400)
    assert len({tuple(trial.config.values()) for trial in result.measurements}) == 400
    assert result.config == BEST


def test_the_best_rival_is_tuned_though_its_default_is_slow():
    spaces = {"plain": Space({}), "tiled": SPACE, "wide": Space({"M": range(1, 999), "W": range(99)})}
    rivals = Rivals({name: domain_of(outline_of(space), {}) for name, space in spaces.items()})

    def objective(config):
        return kernel(config) if config["solver"] == "tiled" else 2.5 + config.get("W", 0) / 99

    trials = run(rivals, objective, 70, 2, rivals.defaults())
    assert min(time for time, _ in trials) < 1.1


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_related_task_on_any_scale_leads_there_in_a_few_trials(scale):
    prior = [(config, scale * kernel(config, depth=4)) for config in CONFIGS]
    assert mean_time(10, priors=[prior], seeds=1) == 1


def test_sparse_priors_beat_a_cold_start():
    searches = [search(SPACE, lambda c, depth=depth: kernel(c, depth), budget=50) for depth in (3, 4, 7)]
    priors = [[(trial.config, trial.time_ms) for trial in result.measurements] for result in searches]
    assert mean_time(8, priors=priors, seeds=1) < 1.1 < mean_time(8)


def test_a_lone_winner_is_tried_first():
    assert search(SPACE, kernel, budget=1, priors=[[(BEST, 3.0)]]).config == BEST


def test_priors_from_another_space_still_help():
    others = random.Random(0).sample(CONFIGS, 400)
    moved = [{"M": c["M"] + 1, "N": c["N"], "path": c["path"], "gone": 1} for c in others]
    prior = [(config, kernel({**config, "depth": 5})) for config in moved]
    prior += [({**BEST, "path": "unknown"}, 9.0), ({**BEST, "M": 4096}, None)]
    assert mean_time(10, priors=[prior], seeds=1) < 1.15


def test_priors_that_say_nothing_change_nothing():
    priors = [[], [(BEST, None)], [(BEST, math.nan)], [({"other": 1}, 2.0)], [({}, 1.0)]]
    assert search(SPACE, kernel, budget=12, priors=priors) == search(SPACE, kernel, budget=12)


def test_dozens_of_priors_are_taken():
    rng = random.Random(0)
    priors = [[(c, kernel(c, rng.randint(3, 7))) for c in rng.sample(CONFIGS, 20)] for _ in range(60)]
    assert mean_time(12, priors=priors, seeds=1) < 1.15


def test_a_priors_best_is_found_in_a_space_too_large_to_list():
    best = dict.fromkeys("abcdefgh", 7)
    space = Space(dict.fromkeys(best, range(10)))
    prior = [(dict.fromkeys(best, value), 1.0 + abs(value - 7)) for value in range(10)]
    assert search(space, lambda config: 1 + (config != best), budget=3, priors=[prior]).config == best


@pytest.mark.parametrize("mislead", [lambda times: random.Random(0).sample(times, len(times)), np.reciprocal])
def test_a_misleading_prior_is_outgrown(mislead):
    prior = list(zip(CONFIGS, mislead([kernel(config) for config in CONFIGS]), strict=True))
    assert mean_time(80, priors=[prior], seeds=2) < 1.02


def test_with_no_budget_a_flat_kernel_stops_sooner_than_a_steep_one():
    rng = random.Random(0)
    flat = search(SPACE, lambda config: 1 + 0.002 * rng.random(), budget=None)
    steep = search(SPACE, kernel, budget=None)
    assert flat.stopped == steep.stopped == "more trials were unlikely to gain 1%"
    assert len(flat.measurements) < len(steep.measurements) < 120
    assert steep.time_ms < 1.1


def test_with_no_budget_a_search_that_keeps_gaining_meets_the_limit():
    times = (0.98**count for count in itertools.count())
    result = search(SPACE, lambda config: next(times), budget=None)
    assert len(result.measurements) == stop_rules.MOST_TRIALS
    assert result.stopped == "reached the limit of 200"


def trials_of(result):
    return [(trial.config, trial.time_ms) for trial in result.measurements]


def test_with_no_budget_a_task_that_agrees_ends_the_search_at_once():
    earlier = search(SPACE, kernel, budget=None)
    result = search(SPACE, lambda config: 7 * kernel(config), budget=None, priors=[trials_of(earlier)])
    assert (result.stopped, result.config) == ("agreed with a related search", earlier.config)
    assert len(result.measurements) <= 8


def test_a_short_search_cannot_vouch_for_another():
    earlier = trials_of(search(SPACE, kernel, budget=3))
    assert len(search(SPACE, kernel, budget=None, priors=[earlier]).measurements) >= 20


def test_one_bare_winner_ends_no_search_early_and_two_do():
    lengths = [len(search(SPACE, kernel, budget=None, priors=[[(BEST, 1)]] * n).measurements) for n in (1, 2)]
    assert lengths[0] >= 24 and lengths[1] <= 10


def test_a_budget_is_spent_whatever_agrees():
    prior = [(config, kernel(config)) for config in CONFIGS]
    assert len(search(SPACE, kernel, budget=20, priors=[prior]).measurements) == 20


def test_compiled_configs_are_preferred_but_do_not_hide_a_better_one():
    domain = domain_of(outline_of(SPACE), {})

    even = [config for config in CONFIGS if config["depth"] % 2 == 0]  # The best has an odd depth.
    plain, thrifty = (run(domain, kernel, 60, 1, compiled=each.copy) for each in ([], even))
    compiles = [sum(config["depth"] % 2 for _, config in trials) for trials in (plain, thrifty)]
    assert compiles[1] < compiles[0]
    assert min(time for time, _ in thrifty) == 1


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    is_effect, slopes = np.array([False, False, True]), np.array([0, 0, 0, 0.5])
    beliefs = Beliefs(np.array([0, 0, 1, 2]), np.ones(3), is_effect, np.eye(3), slopes, 1.0)
    inputs = rng.random((60, 4), np.float32)
    return Process(beliefs), inputs, np.sin(6 * inputs[:, 2]) + inputs[:, 3]


def test_adding_trials_one_by_one_equals_starting_from_all(model):
    process, inputs, scores = model
    grown, whole = Posterior(process, inputs, []), Posterior(process, inputs, list(range(40)))
    for row in range(40):
        grown.add(row)
    means = whole.means(scores[:40])
    np.testing.assert_allclose(grown.means(scores[:40]), means, atol=2e-3)
    np.testing.assert_allclose(grown.improvements(means, 1.0), whole.improvements(means, 1.0), atol=2e-3)


def test_fitting_improves_predictions_of_unseen_points(model):
    process, inputs, scores = model

    def error():
        return np.abs(Posterior(process, inputs, list(range(40))).means(scores[:40]) - scores)[40:].mean()

    before = error()
    process.fit(inputs[:40], scores[:40], 15)
    assert error() < before / 2
