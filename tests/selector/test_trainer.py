import itertools
import math
import random

import numpy as np
import pytest
from files.selector import simulated

from tunewell import Selector
from tunewell.core.records import Build, Measurement
from tunewell.selector import plan, trainer
from tunewell.selector.examples import collect
from tunewell.selector.model import Model

pytest.importorskip("torch")


def trained(measurements, seed=0):
    (collector,) = collect(measurements).values()
    return Model.from_bytes(trainer.train(collector.examples(), seed).data, "model")


def table(problems, configs, time_of):
    for problem, config in itertools.product(problems, configs):
        yield Measurement("", "gpu", Build(), problem, config, "ok", time_of(problem, config))


def test_sparse_searches_teach_solver_config_and_failures():
    model = trained(simulated.measurements())
    earned = []
    for k, dtype, device in itertools.product(range(40, 30_000, 997), ["float32", "float64"], model.devices):
        problem = simulated.problem(k, dtype)
        ranked = Selector(model).rank(problem, simulated.CONFIGS, device)
        times = [simulated.time_of(problem, config, device) for config in ranked]
        assert None not in times[:3]
        earned.append(min(filter(None, times)) / times[0])
    assert np.mean(earned) > 0.97
    for record in model.devices.values():
        assert record.beats_nearest
        assert record.scores["model"].mean > record.scores["single_best"].mean


def test_template_strings_are_ranked_by_their_arguments():
    names = {
        f"Gemm<{t}, 128, {kind}>": (t, kind) for t in (16, 32, 64, 128, 256) for kind in ("Default", "Pad")
    }

    def time_of(problem, config):
        tile, kind = names[config["kernel"]]
        return 1 + abs(math.log2(problem["m"] / tile)) + (kind == "Pad")

    configs = [{"kernel": name} for name in names]
    selector = Selector(trained(table([{"m": m} for m in range(10, 300, 9)], configs, time_of)))
    unseen = ["Gemm<96,128,Pad>", "Gemm<20, 128, Default>", "Gemm< 96, 128, Default >", "Other<96>"]
    ranked = selector.rank({"m": 96}, unseen)
    assert (ranked[0], ranked[-1]) == (unseen[2], unseen[3])


def test_it_learns_that_tiles_should_divide_sizes():
    def time_of(problem, config):
        return math.ceil(problem["n"] / config["TILE"]) * config["TILE"]

    sizes, configs = random.Random(0).sample(range(8, 200), 100), [{"TILE": t} for t in (12, 16, 20, 28)]
    selector = Selector(trained(table([{"n": n} for n in sizes[:60]], configs, time_of)))
    times = [[time_of({"n": n}, config) for config in selector.rank({"n": n}, configs)] for n in sizes[60:]]
    assert np.mean([min(each) / each[0] for each in times]) > 0.99


@pytest.mark.parametrize("contests", [50, 5000, 50_000])
def test_each_size_of_plan_repeats_for_a_seed(monkeypatch, contests):
    def short_plan(counts):
        return plan.plan_for(counts._replace(contests=contests))._replace(steps=12, contests=8, entries=5)

    monkeypatch.setattr(trainer, "plan_for", short_plan)
    examples = collect(simulated.measurements(10))["op"].examples()
    steps = []
    first = trainer.train(examples, 1, lambda *told: steps.append(told)).data
    assert first == trainer.train(examples, 1).data != trainer.train(examples, 2).data
    assert steps[-1] == (12, 12)
