"""`tunewell inspect`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

from tunewell.cli.common import JsonOption, KernelArgument, print_json, print_table, say
from tunewell.formats.problems import parse_assignments
from tunewell.runtime import inspection
from tunewell.runtime.finder import load_kernel

_IN_BYTES = ("spills", "shared_memory")


def inspect(
    kernel: KernelArgument,
    config: Annotated[str, typer.Option(metavar="BLOCK=64,HELPER=True", help="A value for each parameter.")],
    problem: Annotated[
        str | None, typer.Option(metavar="m=64,n=64", help="Needed only for `constants` and open dtypes.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show one config's assembly and resources, and whether each hint took effect. It needs no device.

    \b
    Example:
      tunewell inspect kernels.py:saxpy --config BLOCK=1024,INNER=8
    """
    declaration, given = load_kernel(kernel)._declaration, parse_assignments(config)
    seen = inspection.inspect(declaration, given, parse_assignments(problem) if problem else None)
    if as_json:
        print_json(dataclasses.asdict(seen))
        return
    # The long part comes first, so that the rest stays on the screen.
    lines = seen.assembly.expandtabs().splitlines() or ["The driver shows no assembly."]
    say(*lines, "")
    print_table(
        ["resource", "amount"], [[name, _amount(name, each)] for name, each in seen.resources.items()]
    )
    if seen.reasons:
        say()
        effects = {True: "yes", False: "NO", None: "unknown"}
        print_table(
            ["hint", "value", "took effect", "why"],
            [
                [name, str(given[name]), effects[seen.hints.get(name)], why]
                for name, why in seen.reasons.items()
            ],
        )


def _amount(name: str, amount: Any) -> str:
    if isinstance(amount, list):
        return ", ".join(amount) or "none"
    return "unknown" if amount is None else f"{amount:,}{' bytes' * (name in _IN_BYTES)}"
