"""Replays fully measured GPU spaces: best time / found time after some trials, and what a suggestion costs.

Usage: python benchmarks/search.py [SEEDS]
"""

import functools
import itertools
import math
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
from harness import report
from recordings import ARE_PRESENT, CONVOLUTION, DEDISPERSION, MOE, SKIPPED, load

from tunewell.core.domain import domain_of
from tunewell.core.space import Space, outline_of
from tunewell.strategy import transfer
from tunewell.strategy.choose import strategy_for
from tunewell.strategy.search import search

TRIALS = (10, 25, 50, 100)
COLD = (None, 0.92, 0.93, 0.965)
WITH_PRIORS = (0.97, 0.965, 0.975, 0.99)
KERNEL_TUNER = (0.758, 0.790, 0.866, 0.912)  # 1.5.0, genetic algorithm, one seed: quoted, not replayed

GPU_SPACES = [CONVOLUTION, DEDISPERSION]
SETTINGS = {"_TRUST": (0.5, 1.0, 2.0), "_UNEXPLAINED": (0.6, 1.5), "_LONGEST_OPENING": (1, 3, 5)}


def searched(recording, task, seed, priors=(), budget=TRIALS[-1]):
    result = search(recording.space, recording.objective(task), budget=budget, seed=seed, priors=priors)
    return [(trial.config, trial.time_ms) for trial in result.measurements]


@functools.cache
def cold(recording, task, seed):
    return searched(recording, task, seed)


def in_full(recording, task, seed):
    return [recording.prior(other) for other in recording.others(task)]


def cut_to_100(recording, task, seed):
    return [cold(recording, other, seed) for other in recording.others(task)]


def winners_only(recording, task, seed):
    return [fastest_first(prior)[:1] for prior in in_full(recording, task, seed)]


def fastest_first(prior):
    return sorted((trial for trial in prior if trial[1]), key=lambda trial: trial[1])


def informed(priors, recording, task, seed, budget=TRIALS[-1]):
    return searched(recording, task, seed, priors(recording, task, seed), budget)


def obvious_rule(priors, recording, task, seed):
    """Each other task's best config, then each one's second best, and so on."""
    ranked = [fastest_first(prior)[: TRIALS[-1]] for prior in priors(recording, task, seed)]
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*ranked)))
    configs = {tuple(config.values()): config for config, _ in turns}
    return [(config, recording.objective(task)(config)) for config in configs.values()]


def with_settings(settings, recording, task, seed):
    with mock.patch.multiple(transfer, **settings):
        return informed(in_full, recording, task, seed, budget=TRIALS[0])


def misled(recording, task, seed, change):
    others = recording.others(task)
    return searched(recording, task, seed, [recording.prior(others[seed % len(others)], change)])


def shuffled(recording, task, seed):
    return misled(recording, task, seed, lambda times: random.Random(seed).sample(times, len(times)))


def inverted(recording, task, seed):
    return misled(recording, task, seed, lambda times: [each and 1 / each for each in times])


def unbudgeted(recording, task, seed):
    return searched(recording, task, seed, budget=None)


def batched(count, recording, task, seed):
    domain, objective = domain_of(outline_of(recording.space), {}), recording.objective(task)
    strategy, trials = strategy_for(domain, budget=TRIALS[-1], seed=seed, priors=list), []
    while batch := strategy.ask(count):
        for point in batch:
            trials.append((config := domain.config(point), objective(config)))
            strategy.tell(point, trials[-1][1])
    return trials


def at_random(recording, task, seed):
    return random.Random(f"{task} {seed}").sample(recording.prior(task), TRIALS[-1])


def optuna_tpe(recording, task, seed):
    """TPE over each parameter's rank. A config outside the space fails, and is not counted as a trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    times = recording.tasks[task]
    worst = math.log(max(filter(None, times.values())))
    axes = [sorted(set(axis)) for axis in zip(*times, strict=True)]
    study, trials = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
    while len(trials) < TRIALS[-1]:
        trial = study.ask()
        values = tuple(axis[trial.suggest_int(str(at), 0, len(axis) - 1)] for at, axis in enumerate(axes))
        study.tell(trial, math.log(times[values]) if times.get(values) else worst)
        if values in times:
            trials.append((recording.configs[values], times[values]))
    return trials


def replay(job):
    """The scores after each of TRIALS, the last score, and the number of trials, for each task."""
    method, source, seed = job
    recording, rows = load(*source), []
    for task, times in recording.tasks.items():
        found = np.minimum.accumulate([each or math.inf for _, each in method(recording, task, seed)])
        scores = min(filter(None, times.values())) / found
        rows.append([*(scores[min(count, len(scores)) - 1] for count in TRIALS), scores[-1], len(scores)])
    return rows


def means_of(pool, method, sources, seeds):
    jobs = itertools.product([method], sources, range(seeds))
    return np.mean([each for rows in pool.map(replay, jobs) for each in rows], axis=0)


def quality(pool, seeds):
    def row(name, method, sources=GPU_SPACES, seeds=seeds):
        show(name, means := means_of(pool, method, sources, seeds))
        return means

    def show(name, means):
        print(f"{name:<52}" + "".join(f"{score:>7.3f}" for score in means[: len(TRIALS)]), flush=True)

    print(f"{f'best time / found time, {seeds} seeds; trials:':<52}" + "".join(f"{n:>7}" for n in TRIALS))
    row("random", at_random)
    row("Optuna TPE (2 seeds)", optuna_tpe, seeds=2)
    show("Kernel Tuner 1.5.0, genetic algorithm (quoted)", KERNEL_TUNER)
    ours = row("tunewell, cold", cold)
    for count in (4, 16):
        row(f"  in batches of {count}", functools.partial(batched, count))
    helped = row("tunewell, the other devices in full", functools.partial(informed, in_full))
    hinted = row("tunewell, 100 trials of each other device", functools.partial(informed, cut_to_100))
    misleading = {
        "shuffled": row("tunewell, one device shuffled", shuffled),
        "reversed": row("tunewell, one device reversed", inverted),
    }
    row("Triton MoE, 18 shapes: random", at_random, [MOE])
    row("  tunewell, cold (2 seeds)", cold, [MOE], 2)
    print()
    for name, means, targets in ("cold", ours, COLD), ("with priors", helped, WITH_PRIORS):
        for count, score, target in zip(TRIALS, means, targets, strict=False):
            report(f"{name}, {count} trials", score, at_least=target)
    for at in (0, 1):
        report(f"sparse priors' lead over cold, {TRIALS[at]} trials", hinted[at] - ours[at], at_least=0.02)
    for name, means in misleading.items():
        report(f"cost of a {name} prior, 100 trials", ours[3] - means[3], at_most=0.02)
    *_, score, trials = means_of(pool, unbudgeted, GPU_SPACES, seeds)
    report("no budget", score, detail=f"after {trials:.0f} trials on average")


def against_the_rule(pool, seeds):
    for source, priors in itertools.product([*GPU_SPACES, MOE], [in_full, cut_to_100, winners_only]):
        count = 2 if source is MOE else seeds
        ours = means_of(pool, functools.partial(informed, priors, budget=TRIALS[0]), [source], count)[0]
        rule = means_of(pool, functools.partial(obvious_rule, priors), [source], count)[0]
        what = f"{name_of(source)}, priors {priors.__name__.replace('_', ' ')}, 10 trials"
        report(what, ours, at_least=round(rule, 4), detail="(the target is the obvious rule)")


def held_out(pool):
    """The settings that suit one kernel best, scored on the other."""
    grid = [dict(zip(SETTINGS, each, strict=True)) for each in itertools.product(*SETTINGS.values())]
    scores = {
        source: [means_of(pool, functools.partial(with_settings, each), [source], 1)[0] for each in grid]
        for source in GPU_SPACES
    }
    for chooser, judge in itertools.permutations(GPU_SPACES):
        best = int(np.argmax(scores[chooser]))
        what = f"{name_of(judge)}, 10 trials, settings chosen on {name_of(chooser)}"
        report(what, scores[judge][best], at_least=0.97, detail=str(grid[best]))


def name_of(source):
    return source[0].partition("/")[2].partition(".")[0]


def cost():
    """Milliseconds for each suggestion, set-up included, with the default thread settings."""

    def measure(name, space, objective, budget, priors=()):
        start = time.perf_counter()
        search(space(), objective, budget=budget, priors=priors)
        each = (time.perf_counter() - start) * 1000 / budget
        report(f"ms a suggestion: {name}, budget {budget:,}", each, at_most=20 if budget <= 100 else 100)

    def bowl(config):
        return 1 + sum((value - 6) ** 2 for value in config.values())

    recording = load(*GPU_SPACES[-1])
    task = next(iter(recording.tasks))
    priors = [recording.prior(other) for other in recording.others(task)]
    listed = [dict(zip("abcde", values, strict=True)) for values in itertools.product(range(1, 11), repeat=5)]
    huge = dict.fromkeys("abcdefghijkl", range(1, 11))
    for budget in (100, 1000):
        measure("11,130 configs", lambda: recording.space, recording.objective(task), budget)
        measure("the same, 5 full priors", lambda: recording.space, recording.objective(task), budget, priors)
        measure("a list of 100,000", lambda: Space.of(listed), bowl, budget)
        measure("10^12, constrained", lambda: Space(huge, where="a * b <= 40"), bowl, budget)
    priors = [[(config, bowl(config) + shift * config["a"]) for config in listed] for shift in range(4)]
    measure("100,000, 4 full priors", lambda: Space.of(listed), bowl, 100, priors)


if __name__ == "__main__":
    if ARE_PRESENT:
        seed_count = int(sys.argv[1]) if sys.argv[1:] else 10
        with ProcessPoolExecutor(2) as workers:
            quality(workers, seed_count)
            against_the_rule(workers, seed_count)
            held_out(workers)
        cost()
    else:
        print(SKIPPED)
