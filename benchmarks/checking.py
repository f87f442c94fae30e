"""Seeded bugs that are caught, and right configs that are refused, beside Triton's tuner and Kernel Tuner.

In each case the default config is right and slow, and the fastest has a bug or only rounds differently.
A program opens with calls that may hide the difference, and goes on with ordinary ones. A bug is caught if
all of those give the right answer. A right config is refused if one of them fails, or runs the default.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import logging
import os
import sys
import tempfile
import warnings

import numpy as np
from corpus.calls import OPENINGS, ordinary_calls
from corpus.problems import PARTIAL_SUMS
from corpus.tuners import (
    PLAIN,
    Case,
    Misranked,
    OnKernel,
    OnTriton,
    as_numpy,
    as_tensors,
    kernel_tuner_accepts,
)
from harness import report

import tunewell as tw

BACKENDS = "C", "Python", "Triton", "OpenCL"
ROUNDING_LIMIT = 0.02  # The most that a right config may be off by, as with bfloat16 operands.
ATTEMPTS = 10
serial = itertools.count()


def variants_of(backend):
    for sample in importlib.import_module(f"corpus.in_{backend.lower()}").SAMPLES:
        for variant in f"{sample.bugs} {sample.roundings}".split():
            yield sample, variant


def cases_of(backend, has_both):
    """Each variant meets each opening: with and without a reference if `has_both`, and else by turns."""
    for row, (sample, variant) in enumerate(variants_of(backend)):
        for turn, opening in enumerate(OPENINGS, row):
            references = (True, False) if has_both else (turn % 2 == 0,)
            for has_reference in (False,) if sample.problem is PARTIAL_SUMS else references:
                yield Case(backend, sample, variant, opening, has_reference)


def arguments_of(case, size, data):
    arguments = case.problem.make(size, data)
    return as_tensors(case.problem, arguments) if case.takes_tensors else arguments


def error_of(case, run, size, data):
    """The largest relative error in one call's answer. Infinite if it changed anything else."""
    problem, arguments = case.problem, arguments_of(case, size, data)
    before = [np.array(as_numpy(each)) for each in arguments]
    precise = [each.astype(float) if each.dtype.kind == "f" else each for each in before]
    want = problem.reference(*(each if each.ndim else each.item() for each in precise))["y"]
    run(*arguments)
    *inputs, got = map(as_numpy, arguments)
    if data.is_overrun() or not all(map(np.array_equal, inputs, before)):
        return np.inf
    got = got.sum() if problem is PARTIAL_SUMS else got
    return np.nan_to_num(np.max(abs(got - want) / (abs(want) + problem.typical)), nan=np.inf)


def first_wrong_call(case, run):
    allowed = max(case.problem.allowed, 0 if case.is_bug else ROUNDING_LIMIT)
    for seed, (size, kind) in enumerate(ordinary_calls(OPENINGS[case.opening]), 100):
        if (error := error_of(case, run, size, kind(seed))) > allowed:
            return f"off by {error:.2g} at {size}, {kind.__name__}"
    return None


def declare(case, name):
    return (OnTriton if case.backend == "Triton" else OnKernel)(case, name)


def fault_in(case, declare):
    """What went wrong when a program made this case's calls, if anything did."""
    opening, name = OPENINGS[case.opening], f"case{next(serial)}"
    tuner = declare(case, name)
    for seed, (size, kind) in enumerate(opening.calls):
        tuner(*arguments_of(case, size, kind(seed)))
    with tw.options(**opening.later or {}):
        if opening.later:
            tuner = declare(case, name)
        if fault := first_wrong_call(case, tuner):
            return fault
        # This comes last, so that asking cannot change what the calls above did.
        for seed, (size, kind) in enumerate(ordinary_calls(opening), 100):
            variant = tuner.chosen_variant(*arguments_of(case, size, kind(seed)))
            if variant == "plain" and not case.is_bug:
                return f"refused at {size}, {kind.__name__}"
    return None


def fault_of_tunewell(case):
    for _ in range(ATTEMPTS):
        # The cases share binaries, and nothing else.
        with tempfile.TemporaryDirectory() as store, tw.options(store=store), contextlib.suppress(Misranked):
            try:
                return fault_in(case, declare)
            except tw.Error as error:
                # With no reference, a majority against the default may stop a `Kernel`, though not Triton.
                is_outvoted = case.backend != "Triton" and "nobody can tell which is right" in str(error)
                if case.is_bug and is_outvoted and len(case.configs) > 2:
                    return None
                return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    sys.exit(f"{case}: the fast config was not the fastest in {ATTEMPTS} attempts")


def fault_of_triton(case):
    stock = OnTriton(case, None, is_stock=True)
    return fault_in(case, lambda case, name: stock)  # It stores nothing, so it is never declared again.


def suits_kernel_tuner(case):
    """It checks only against an answer, and makes no empty OpenCL buffer."""
    return case.has_reference and (case.backend, case.opening) != ("OpenCL", "an empty batch")


def fault_of_kernel_tuner(case):
    """It tunes once, on the first call's arguments, and the program then uses its winner."""
    return (
        accepted_by_kernel_tuner(case._replace(opening="ordinary"), *OPENINGS[case.opening].calls[0])
        == case.is_bug
    )


@functools.cache
def accepted_by_kernel_tuner(case, size, kind):
    return kernel_tuner_accepts(case, case.problem.make(size, kind(0)))


def verify_corpus(cases):
    """Unchecked, each bug must give a wrong answer, and each other config none."""
    for case in {(case.problem.name, case.variant): case for case in cases}.values():
        tuner = declare(case, "unchecked")
        for config, is_wrong in (PLAIN, False), (case.configs[-1], case.is_bug):
            fault = first_wrong_call(case, functools.partial(tuner.force, config))
            if bool(fault) != is_wrong:
                sys.exit(f"The corpus is at fault: {case}, with {config}: {fault or 'no wrong answer'}")


def summarise(label, faults, is_ours):
    bugs, right = ([bool(faults[case]) for case in faults if case.is_bug == kind] for kind in (True, False))
    if bugs:
        caught, target = bugs.count(False), 100 if is_ours else None
        detail = f"{caught} of {len(bugs)}"
        report(f"{label}: bugs caught, %", 100 * caught / len(bugs), at_least=target, detail=detail)
    if right:
        target = 0 if is_ours else None
        report(f"{label}: right configs refused", sum(right), at_most=target, detail=f"of {len(right)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS, help=f"some of {', '.join(BACKENDS)}")
    parser.add_argument("--match", default="", help="only the cases whose description has this text")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case")
    parser.add_argument("--both", action="store_true", help="every case with and without a reference")
    parser.add_argument("--no-peers", action="store_true", help="only tunewell")
    asked = parser.parse_args()
    faults = {}
    for backend in asked.backends:
        cases = [case for case in cases_of(backend, asked.both) if asked.match in str(case)][:: asked.every]
        verify_corpus(cases)
        for case in cases:
            faults[case] = fault_of_tunewell(case)
            if faults[case]:
                print(f"{'MISSED' if case.is_bug else 'REFUSED'} {case}: {faults[case]}", flush=True)
        summarise(f"{backend}, tunewell", {case: faults[case] for case in cases}, True)
        if asked.no_peers:
            continue
        if backend == "Triton":
            theirs = {case: fault_of_triton(case) for case in cases if not case.has_reference}
            summarise("Triton, its own tuner", theirs, False)
        elif backend != "Python":
            theirs = {case: fault_of_kernel_tuner(case) for case in cases if suits_kernel_tuner(case)}
            summarise(f"{backend}, Kernel Tuner", theirs, False)
    summarise("All, tunewell", faults, True)
    return any(faults.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()  # Each served guess logs a miss.
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TUNEWELL_HOME=home, TUNEWELL_PROGRESS="0", TRITON_INTERPRET="1")
        sys.exit(main())
