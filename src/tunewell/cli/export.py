"""`tunewell export`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tunewell.backends.gpu.export import completed
from tunewell.backends.gpu.program import GpuProgram
from tunewell.backends.gpu.protocol import NoDevice
from tunewell.backends.native.header import Winner, header, response_file
from tunewell.cli.common import KernelArgument, say, tell
from tunewell.cli.decisions import by_problem
from tunewell.cli.inputs import counted_as
from tunewell.core.call import Host
from tunewell.core.device import Device, device_of_key, label_names
from tunewell.core.domain import Point
from tunewell.core.errors import Error
from tunewell.core.files import write_whole
from tunewell.core.records import Config, Problem, StoredDecision, canonical, describe, plain
from tunewell.formats.problems import parse_assignments
from tunewell.lookup import rungs
from tunewell.lookup.failed_checks import FailedChecks
from tunewell.lookup.history import History
from tunewell.runtime.arguments import configs_without_arguments
from tunewell.runtime.finder import load_kernel
from tunewell.solvers.configs import Configs, Offer
from tunewell.solvers.declaration import Declaration

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".inc", ".cuh")

# By config: each problem whose search found it wrong, and that in words.
_Rejections = Mapping[str, Sequence[tuple[Problem, str]]]


def export(
    kernel: KernelArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The header, or the .rsp file, to write.")
    ],
    problem: Annotated[
        list[str] | None,
        typer.Option(
            metavar="m=64,n=64", help="Only this problem. Repeatable. Default: all that are stored."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device", help="The device, which need not be here. Default: this one, or the only one stored."
        ),
    ] = None,
) -> None:
    """Write the winners' macros and launch geometry as a header, for a program without Python.

    A .rsp file holds one winner's flags and macros, and is given to gcc, clang or gfortran as @FILE.rsp.
    It names other files without their folders, and has no -I or -L: those are for your own build to give.

    \b
    Examples:
      tunewell export kernels.py:saxpy -o saxpy_tuned.h
      tunewell export kernels.py:saxpy --problem n=4096 -o saxpy.rsp
    """
    is_response_file = output.suffix.lower() == ".rsp"
    if output.exists() and output.suffix.lower() not in _HEADER_SUFFIXES and not is_response_file:
        raise Error(f"{output} exists and is not a header, so it is left alone. Name a .h file with -o.")
    declaration = load_kernel(kernel)._declaration
    if not any(each.program.has_binaries for each in declaration.solvers):
        raise Error(
            f"{declaration.name} is not a compiled kernel, so it has no macros. See `tunewell show --json`."
        )
    if is_response_file and any(isinstance(each.program, GpuProgram) for each in declaration.solvers):
        raise Error(f"A .rsp file cannot hold the launch of {declaration.name}. Name a .h file with -o.")
    asked = [parse_assignments(text) for text in problem or ()]
    decisions = _current_decisions(declaration)
    key, part = _chosen_device(declaration, decisions, device)
    own = [each for each in decisions if each.device == key]
    stored = list(map(_actual, own))
    # A bucket's winner runs on sizes that its search never saw, so the searches of other buckets count too.
    rejections = _rejections(own if declaration.keying.buckets else ())
    winners = {}
    for each in asked or stored:
        if winner := _winner(configs_without_arguments(declaration, each, _Elsewhere(part)), rejections):
            winners[canonical(winner.problem)] = winner
        elif asked:
            raise Error(
                f"No compiled winner is stored for {declaration.name}({describe(each)}). Run `tunewell "
                "tune` first."
            )
    if not winners:
        raise _nothing_stored(declaration, key)
    if is_response_file and len(winners) > 1:
        problems = "; ".join(describe(each.problem) for each in winners.values())
        raise Error(f"A .rsp file holds one winner. Choose its problem with --problem, from: {problems}.")
    chosen = list(winners.values())
    text = (
        response_file(declaration.name, chosen[0])
        if is_response_file
        else header(declaration.name, key, chosen)
    )
    write_whole(output, text.encode(errors="surrogateescape"), durable=True)
    say(
        f"Wrote the {'winner' if len(winners) == 1 else 'winners'} of {counted_as(len(winners), 'problem')} "
        f"on {key} to {output}."
    )


class _Elsewhere(Host):
    """The place of a device that need not be on this machine."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def device(self) -> Device:
        return self._device


def _current_decisions(declaration: Declaration) -> list[StoredDecision]:
    catalog = declaration.catalog()
    decisions = [each for layer in catalog.layers for each in layer.decisions(declaration.name)]
    return sorted(
        (each for each in decisions if each.build.source == declaration.build.source), key=by_problem
    )


def _chosen_device(
    declaration: Declaration, decisions: Sequence[StoredDecision], label: str | None
) -> tuple[str, Device]:
    stored = {each.device: part for each in decisions if (part := device_of_key(each.device))}
    matching = {key: part for key, part in stored.items() if label is None or label_names(label, key)}
    with contextlib.suppress(NoDevice):
        if (here := declaration.solvers[0].program.place().device).key in matching:
            return here.key, here
    if len(matching) == 1:
        return matching.popitem()
    if not stored:
        raise _nothing_stored(declaration, "any device")
    raise Error(
        f"{declaration.name} has winners for {', '.join(sorted(stored))}. Name one of those with --device."
    )


def _nothing_stored(declaration: Declaration, where: str) -> Error:
    return Error(
        f"Nothing is stored for {declaration.name} on {where} under this build. Run `tunewell tune` first; "
        "`tunewell explain` says why other entries do not match."
    )


def _winner(configs: Configs, rejections: _Rejections) -> Winner | None:
    history = History(configs.declaration, configs.call, configs.declaration.catalog())
    for offer, point in _without_faults(configs, history, rejections):
        solver, config = configs.declaration.split(configs.domain.config(point))
        if not (program := solver.program).has_binaries:
            tell(f"warning: {configs} is left out, since its winner, {solver.name}, is not compiled.")
            break
        name = solver.name if configs.declaration.has_rivals else None
        winner = Winner(plain(configs.call.actual), program.recipe(config, configs.call.actual), name)
        # Constants, constraints and a grid hold for the actual values alone, so such a winner goes by those.
        if isinstance(program, GpuProgram):
            recorded = _recorded(history, offer, winner.problem)
            return completed(
                winner,
                program,
                config,
                recorded,
                configs.call.place.device,
                lambda text: tell(f"warning: {configs}: {text}"),
            )
        is_for_bucket = "constants" not in solver.program.about and not configs.depends_on_arguments
        return winner._replace(problem=configs.call.problem) if is_for_bucket else winner
    return None


def _without_faults(
    configs: Configs, history: History, rejections: _Rejections
) -> Iterator[tuple[Offer, Point]]:
    """The stored configs, fastest first, that have failed no check.

    A program without Python checks nothing, and may run its header on any size. So a failure on any kind
    of size counts.
    """
    failed, refused = FailedChecks(configs, history), []
    for offer, point in rungs.valid(rungs.stored(history, history.catalog.layers), configs, history):
        faults = [(each.sizes, str(each)) for each in failed.of(offer.config)]
        faults += rejections.get(canonical(offer.config), ())
        if standing := [words for sizes, words in faults if _is_allowed(offer.config, sizes, configs)]:
            refused.append(f"{describe(offer.config)} {standing[0]}")
            continue
        if refused:
            tell(f"warning: {configs}: {refused[0]}, so {describe(offer.config)} takes its place.")
        yield offer, point
    if refused:
        raise Error(
            f"No stored config of {configs} can be exported: {refused[0]}, and no other is known to be "
            "right. Correct the kernel or say in `where` what its configs need, and tune again; or name "
            "other problems with --problem."
        )


def _rejections(decisions: Iterable[StoredDecision]) -> _Rejections:
    found = defaultdict(list)
    for decision in decisions:
        sizes = _actual(decision)
        for config in decision.rejected:
            found[canonical(config)].append((sizes, f"was wrong in the search for {describe(sizes)}"))
    return found


def _actual(decision: StoredDecision) -> Problem:
    """Constants and constraints see the values that were tuned, not their bucket's."""
    return decision.problem | decision.note("actual", dict)


def _is_allowed(config: Config, failed_on: Problem, configs: Configs) -> bool:
    """False once a constraint keeps the config from the sizes that it failed on."""
    actual = configs.call.actual
    sizes = {name: size for name, size in failed_on.items() if type(actual.get(name)) is type(size)}
    there = configs_without_arguments(configs.declaration, actual | sizes, configs.call.place)
    return there.domain.valid_point(config) is not None


def _recorded(history: History, offer: Offer, actual: Problem) -> Mapping[str, Any]:
    """The arguments of its search, unless that was for another size of the bucket."""
    for each in history.current_trials():
        is_its_own = offer.decision is not None and each.run == offer.decision.run
        if is_its_own and all(each.arguments.get(name, value) == value for name, value in actual.items()):
            return each.arguments
    return {}
