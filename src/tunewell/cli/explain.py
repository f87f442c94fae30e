"""`tunewell explain`."""

from __future__ import annotations

import itertools
from typing import Annotated, Any

import typer

from tunewell.cli.common import JsonOption, KernelArgument, print_json, print_table, say
from tunewell.core.errors import Error
from tunewell.core.records import describe
from tunewell.formats.problems import parse_assignments
from tunewell.runtime.arguments import request_for
from tunewell.runtime.choosing import Chooser
from tunewell.runtime.explaining import near_misses
from tunewell.runtime.loading import load_kernel
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.predicting import abstention, models_for
from tunewell.runtime.request import ProblemOnly, Request
from tunewell.runtime.resolving import Resolution
from tunewell.runtime.rungs import Offer

_MOST_SHOWN = 12


def explain(
    kernel: KernelArgument,
    problem: Annotated[str, typer.Option(metavar="m=64,n=64", help="The problem to look up.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Say which rung would answer a problem, and how each near miss differs. Nothing is timed or stored.

    \b
    Example:
      tunewell explain kernels.py:saxpy --problem n=1000
    """
    found = load_kernel(kernel)
    given = parse_assignments(problem) if problem else {}
    if found._declaration.callbacks.inputs:
        request = request_for(found, given)
    else:
        request = _with_usual_dtypes(ProblemOnly(found._declaration, given))
    lookup = Lookup(request)
    origin, offer, remark = _answer(request, lookup)
    misses = list(itertools.islice(near_misses(request, lookup), _MOST_SHOWN))
    silent = [
        (str(path), reason) for path, model in models_for(request) if (reason := abstention(request, model))
    ]
    if as_json:
        answer: dict[str, Any] = {
            "kernel": request.name,
            "device": request.device,
            "problem": request.problem,
        }
        answer |= {"mode": request.options.mode, "origin": origin, "config": offer and offer.config}
        answer["path"] = str(offer.path) if offer and offer.path else None
        answer["near_misses"] = [
            {"path": str(each.path), "config": each.decision.config, "differences": each.differences}
            for each in misses
        ]
        print_json(answer | {"selectors": [{"path": path, "abstains": reason} for path, reason in silent]})
        return
    say(f"{request} on {request.device}, in mode {request.options.mode}")
    say(remark)
    for path, reason in silent:
        say(f"The selector {path} abstains: {reason}")
    if misses:
        say("", "Near misses:")
        print_table(
            ["database", "config", "differs in"],
            [(each.path, describe(each.decision.config), "; ".join(each.differences)) for each in misses],
        )


def _with_usual_dtypes(request: Request) -> Request:
    """Dtypes that the problem leaves out are those of the kernel's decisions, where all of them agree."""
    dtypes = {
        frozenset((name, str(value)) for name, value in each.problem.items() if name.endswith(".dtype"))
        for layer in request.catalog.layers
        for each in layer.all_decisions(request.name)
    }
    return ProblemOnly(request.declaration, dict(*dtypes) | request.actual) if len(dtypes) == 1 else request


def _answer(request: Request, lookup: Lookup) -> tuple[str | None, Offer | None, str]:
    if offer := Resolution(request, lookup).foresee():
        return offer.origin, offer, f"Answer: {_told(offer)}"
    try:
        served = f"A guess would be {_told(Chooser(request, lookup).guess().offer)}"
    except Error as error:
        served = str(error)
    if request.options.mode == "strict":
        return None, None, f"Answer: none, so a call raises NotTuned. {served}"
    return "tuned", None, f"Answer: tuned, by a search on the first call. {served}"


def _told(offer: Offer) -> str:
    return f"{offer.origin}, {describe(offer.config)}{f', from {offer.path}' if offer.path else ''}."
