"""`tunewell explain`."""

from __future__ import annotations

import itertools
from typing import Annotated, Any

import typer

from tunewell.catalog.layers import Catalog
from tunewell.cli.common import JsonOption, KernelArgument, print_json, print_table, say
from tunewell.core.errors import Error
from tunewell.core.records import Problem, describe
from tunewell.formats.problems import parse_assignments
from tunewell.lookup.failed_checks import FailedChecks
from tunewell.lookup.history import History
from tunewell.lookup.preview import foreseen, foreseen_guess, near_misses
from tunewell.lookup.selectors import abstention, models_for
from tunewell.runtime.arguments import configs_for, configs_without_arguments
from tunewell.runtime.finder import load_kernel
from tunewell.solvers.configs import Configs, Offer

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
    declaration, catalog = found._declaration, found._declaration.catalog()
    if declaration.callbacks.inputs:
        configs = configs_for(found, given)
    else:
        configs = configs_without_arguments(declaration, _usual_dtypes(catalog, found.name) | given)
    history = History(declaration, configs.call, catalog)
    origin, offer, remark = _answer(configs, history)
    failures = FailedChecks(configs, history).of(offer.config) if offer else []
    misses = list(itertools.islice(near_misses(configs, history), _MOST_SHOWN))
    silent = [
        (str(path), reason)
        for path, model in models_for(history)
        if (reason := abstention(configs, history, model))
    ]
    if as_json:
        answer: dict[str, Any] = {
            "kernel": configs.name,
            "device": configs.device,
            "problem": configs.call.problem,
        }
        answer |= {"mode": catalog.options.mode, "origin": origin, "config": offer and offer.config}
        answer["path"] = str(offer.path) if offer and offer.path else None
        answer["failed_checks"] = [{"sizes": each.sizes, "reason": each.reason} for each in failures]
        answer["near_misses"] = [
            {"path": str(each.path), "config": each.decision.config, "differences": each.differences}
            for each in misses
        ]
        print_json(answer | {"selectors": [{"path": path, "abstains": reason} for path, reason in silent]})
        return
    say(f"{configs} on {configs.device}, in mode {catalog.options.mode}")
    say(remark)
    for failure in failures[:_MOST_SHOWN]:
        say(f"On another kind of call, this config {failure}.")
    for path, reason in silent:
        say(f"The selector {path} abstains: {reason}")
    if misses:
        say("", "Near misses:")
        print_table(
            ["database", "config", "differs in"],
            [(each.path, describe(each.decision.config), "; ".join(each.differences)) for each in misses],
        )


def _usual_dtypes(catalog: Catalog, kernel: str) -> Problem:
    """Dtypes that the problem leaves out are those of the kernel's decisions, where all of them agree."""
    dtypes = {
        frozenset((name, str(value)) for name, value in each.problem.items() if name.endswith(".dtype"))
        for layer in catalog.layers
        for each in layer.decisions(kernel)
    }
    return dict(*dtypes) if len(dtypes) == 1 else {}


def _answer(configs: Configs, history: History) -> tuple[str | None, Offer | None, str]:
    if offer := foreseen(configs, history):
        return offer.origin, offer, f"Answer: {_told(offer)}"
    try:
        served = f"A guess would be {_told(foreseen_guess(configs, history))}"
    except Error as error:
        served = str(error)
    if history.catalog.options.mode == "strict":
        return None, None, f"Answer: none, so a call raises NotTuned. {served}"
    return "tuned", None, f"Answer: tuned, by a search on the first call. {served}"


def _told(offer: Offer) -> str:
    return f"{offer.origin}, {describe(offer.config)}{f', from {offer.path}' if offer.path else ''}."
