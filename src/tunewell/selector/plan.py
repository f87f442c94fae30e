"""How large a model the data can pay for, and how long to train it. It depends on counts alone."""

from __future__ import annotations

from typing import NamedTuple

from tunewell.selector.features import Detail

CANDIDATE_DETAIL = Detail(knots=16, common=0, support=10**9)

# For weights, memory and category names. The rest of the metadata takes the file to under 2 MB.
_MOST_BYTES = 1_800_000
_MOST_BYTES_OF_SMALL_TOWERS = 300_000
# Multiply-adds in the forward passes of a whole training: two or three minutes on two cores.
_MOST_WORK = 600 * 10**9
_WORK_OF_AN_ENTRY = 1500
_FEWEST_PASSES = 8
_FEWEST_STEPS = 200


class Counts(NamedTuple):
    contests: int
    longest: int  # the most entries that a contest has
    configs: int
    problem_inputs: int
    candidate_inputs: int
    text: int  # bytes of category names


class Plan(NamedTuple):
    """The defaults suit a few hundred problems."""

    folds: int = 5  # sets of held-out problems
    judges: int = 2  # members that never see one fold, and are scored on it
    members: int = 6  # members that see everything, and are saved
    problem_widths: tuple[int, ...] = (32, 32, 16)  # of each layer's output
    candidate_widths: tuple[int, ...] = (32, 32, 16)
    contests: int = 64  # in one step
    entries: int = 128  # of each contest, in one step
    steps: int = 400
    rate: float = 1e-2
    decay: float = 0.3
    threads: int = 1  # at most
    memory: int = 0  # the bytes that remembered problems may take


def problem_detail(problems: int) -> Detail:
    """Fine features let a model with few problems learn them by heart."""
    if problems < 2000:
        return Detail(knots=6, common=0, support=200)
    return Detail(knots=12, common=24, support=100 if problems < 20_000 else 30)


def plan_for(counts: Counts) -> Plan:
    room = _MOST_BYTES - counts.text
    if counts.contests < 2000:
        # Each member widens what is remembered of each problem.
        plan = Plan() if counts.contests < 1000 else Plan(members=4, steps=600)
        plan = _within(plan, counts, min(room, _MOST_BYTES_OF_SMALL_TOWERS))
        plan = plan._replace(memory=max(room - _bytes(plan, counts), 0))
    elif counts.contests < 40_000:
        plan = Plan(1, 2, 4, (96, 96, 96, 32), (64, 64, 32), contests=128, steps=1500, rate=5e-3, threads=2)
        plan = _within(plan, counts, room)
    else:
        plan = Plan(
            1, 1, 1, (192, 192, 192, 32), (64, 64, 32), contests=512, steps=1600, rate=3e-3, threads=4
        )
        plan = _within(plan, counts, room)
    plan = plan._replace(
        contests=min(plan.contests, counts.contests),
        entries=min(plan.entries, counts.longest),
        # The more data there is, the less the weights need holding back.
        decay=min(plan.decay, max(0.02, 1200 / counts.contests)),
    )
    wanted = max(plan.steps, _FEWEST_PASSES * counts.contests // plan.contests)
    return plan._replace(steps=min(wanted, max(_FEWEST_STEPS, _MOST_WORK // _work_of_a_step(plan, counts))))


def _within(plan: Plan, counts: Counts, most_bytes: int) -> Plan:
    """`plan` with fewer members, and then narrower ones, until it is small enough."""
    while _bytes(plan, counts) > most_bytes and plan.members > 1:
        plan = plan._replace(members=plan.members - 1, judges=min(plan.judges, plan.members - 1))
    while _bytes(plan, counts) > most_bytes and plan.problem_widths[-1] > 4:
        plan = plan._replace(
            problem_widths=tuple(width // 2 for width in plan.problem_widths),
            candidate_widths=tuple(width // 2 for width in plan.candidate_widths),
        )
    return plan


def _bytes(plan: Plan, counts: Counts) -> int:
    of_problem = _weights(counts.problem_inputs, plan.problem_widths)
    return 2 * plan.members * (of_problem + _weights(counts.candidate_inputs, plan.candidate_widths))


def _work_of_a_step(plan: Plan, counts: Counts) -> int:
    embedded = min(counts.configs, plan.contests * plan.entries)
    scoring = embedded * plan.problem_widths[-1] + plan.entries * _WORK_OF_AN_ENTRY
    problems = plan.contests * (_weights(counts.problem_inputs, plan.problem_widths) + scoring)
    candidates = embedded * _weights(counts.candidate_inputs, plan.candidate_widths)
    return (plan.folds * plan.judges + plan.members) * (problems + candidates)


def _weights(inputs: int, widths: tuple[int, ...]) -> int:
    return sum((before + 1) * after for before, after in zip((inputs, *widths), widths, strict=False))
