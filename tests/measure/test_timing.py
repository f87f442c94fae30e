import itertools
import math
import random
import time
import types

import pytest
from fake_clock import spend
from projects import finish, ones, statuses

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.core import device_lock
from tunewell.measure.race import Race


class Scripted:
    """A kernel that takes `cost(V, how many calls there have been)` milliseconds."""

    def __init__(self, cost):
        self.calls, self.cost = [], cost

    def tune(self, values):
        def function(*, V):
            self.calls.append(V)
            spend(self.cost(V, len(self.calls)))

        return tw.Kernel("stub", tw.Python(function), space=tw.Space({"V": values})).tune()


@pytest.mark.parametrize("invalid", [math.nan, math.inf, -1.0, 0.0])
def test_f18_an_invalid_time_never_wins_and_is_never_stored(home, invalid):
    decision = Scripted(lambda value, _: invalid if value == 0 else value).tune([0, 2, 1])
    assert (decision.config, decision.time_ms) == ({"V": 1}, 1.0)
    assert {each.config["V"] for each in open_database(home).measurements()} == {1, 2}
    with pytest.raises(tw.TuningError, match="no valid time"):
        Scripted(lambda *_: invalid).tune([0])


@pytest.mark.parametrize("place", [0, 7, 29])
@pytest.mark.parametrize("slow_calls", [4, 30, 60, 75, 100])
def test_f21_the_best_wins_although_the_machine_is_slow_at_first(place, slow_calls):
    kernel = Scripted(
        lambda value, call: (0.9 if value == place else 1.0) * (1.3 if call <= slow_calls else 1)
    )
    assert kernel.tune(range(30)).config == {"V": place}


def test_a_slow_first_call_is_warm_up_and_clear_losers_are_dropped_early():
    kernel = Scripted(lambda value, _: 500 if kernel.calls.count(value) == 1 and value == 10 else value / 10)
    assert kernel.tune([11, 10, 50]).config == {"V": 10}
    assert kernel.calls.count(50) == 3
    finals = [value for value, _ in itertools.groupby(kernel.calls[9:])]
    assert finals.count(10) >= 2 and finals.count(11) >= 2


def raced(times, noise, seed):
    rng = random.Random(seed)
    race = Race({name: time * (1 + rng.gauss(0, noise)) for name, time in times.items()})
    race.run(
        lambda field: {name: times[name] * (1 + rng.gauss(0, noise)) for name in field}, lambda rounds: True
    )
    return race.winner()


def test_f22_near_ties_go_to_the_earliest_and_real_differences_do_not():
    ties = {"a": 1.006, "b": 1.004, "c": 1.002, "d": 1.0}
    assert {raced(ties, 0.0, seed) for seed in range(3)} == {"a"}
    assert sum(raced(ties, 0.03, seed) == "a" for seed in range(200)) >= 175
    assert sum(raced({"a": 1.05, "b": 1.0}, 0.03, seed) == "b" for seed in range(200)) >= 195


@pytest.mark.real_time
@pytest.mark.usefixtures("primed", "real_clock")
def test_kernels_far_below_a_microsecond_are_told_apart():
    text = "void tiny(float *y) { for (volatile int i = 0; i < STEPS; i++) {} y[0] += 1; }"
    decision = tw.Kernel("tiny", tw.C(text), space=tw.Space({"STEPS": [900, 3, 300]})).resolve(ones(1))
    assert decision.config == {"STEPS": 3}
    assert set(statuses(decision, "STEPS").values()) == {"ok"}


def test_nothing_is_compiled_or_timed_while_another_process_times(project):
    """The processes have different homes, and share only the CPU."""
    stub = project.compiler(
        f'case "$*" in *-shared*) echo "$(date +%s.%N) 0 cc" >> {project.folder}/events;; esac'
    )
    timer = """
        def function(*, V):
            start = time.time(); time.sleep(0.05)
            with open("events", "a") as file: print(start, time.time(), os.getpid(), file=file)
        tw.Kernel("k", tw.Python(function), space=tw.Space({"V": range(3)})).tune()
    """
    builder = """
        while not os.path.exists("events"): time.sleep(0.01)
        kernel = tw.Kernel("k", tw.C("int k(void) { return V; }"), space=tw.Space({"V": range(8)}))
        say([kernel.run({"V": value}) for value in range(8)])
    """
    processes = [
        project.start(code, CC=stub, TUNEWELL_HOME=project.folder / str(at))
        for at, code in enumerate([timer, timer, builder])
    ]
    assert [finish(each).status for each in processes] == [0, 0, 0]
    events = [line.split() for line in (project.folder / "events").read_text().splitlines()]
    assert len({who for *_, who in events}) == 3
    for one, other in itertools.permutations(events, 2):
        assert not float(one[0]) < float(other[0]) < float(one[1])


def test_a_cheap_candidate_survives_a_first_look_in_a_very_slow_spell():
    kernel = Scripted(lambda value, call: value * (3 if call <= 3 else 1))
    assert kernel.tune([0.9, 1.0, 1.1]).config == {"V": 0.9}


def test_a_python_candidate_may_take_two_calls_to_warm_up():
    kernel = Scripted(lambda value, _: 50 if value == 1 and kernel.calls.count(1) <= 2 else value)
    assert kernel.tune([10, 1]).config == {"V": 1}


@pytest.mark.parametrize(
    "speed",
    [lambda call: 1 + (call > 40), lambda call: 2 - (call > 40), lambda call: 1 + call / 300],
    ids=["slows down", "speeds up", "drifts"],
)
def test_stored_times_can_be_compared_however_the_clock_drifts(speed):
    costs, calls = [1.3, 1.1, 1.25, 1.0, 9.0, 1.2, 1.05, 1.15, 1.4], itertools.count()

    def function(*, COST):
        spend(COST * speed(next(calls)))

    def make():
        return tw.Kernel("k", tw.Python(function), space=tw.Space({"COST": costs}))

    make().resolve()
    decision = make().resolve()
    assert (decision.origin, decision.config) == ("stored", {"COST": 1.0})
    ratios = {each.config["COST"]: each.time_ms / decision.time_ms for each in decision.measurements}
    assert ratios == pytest.approx({cost: cost for cost in costs}, rel=0.04)


def test_waiting_for_the_device_does_not_use_up_seconds(monkeypatch):
    now, enter = [0.0], device_lock._Cores._enter

    def after_a_long_wait(*args):
        now[0] += 100
        enter(*args)

    monkeypatch.setattr(
        device_lock, "time", types.SimpleNamespace(**vars(time) | {"monotonic": lambda: now[0]})
    )
    monkeypatch.setattr(device_lock._Cores, "_enter", after_a_long_wait)
    kernel = tw.Kernel(
        "k", tw.Python(lambda COST: spend(COST)), space=tw.Space({"COST": [9, 4, 1]}), seconds=3
    )
    assert kernel.resolve().config == {"COST": 1}
