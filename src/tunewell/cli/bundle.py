"""`tunewell bundle`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunewell.backends.c.program import SUPPORT_FILES
from tunewell.backends.native.program import support_binary
from tunewell.catalog import bundle_triton
from tunewell.catalog.bundle import Bundle, pack
from tunewell.catalog.bundle_contents import choose
from tunewell.catalog.bundle_triton import is_tritons
from tunewell.catalog.home import Home
from tunewell.catalog.open import kind_of
from tunewell.check.shipping import with_evidence
from tunewell.cli.common import DeviceOption, KernelOption, default_database, say, tell
from tunewell.cli.inputs import MOST_LISTED, InputDatabases, counted_as
from tunewell.core.errors import Error
from tunewell.core.files import bundle_refusal, write_whole
from tunewell.core.options import current_options
from tunewell.core.records import StoredDecision, describe, is_check
from tunewell.selector import model_file
from tunewell.store.codec import by_kind
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.compiler import find_compiler


def bundle(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.zip", help="The file to write.")],
    database: Annotated[
        Path | None,
        typer.Argument(metavar="[DB]", help="The decisions to ship. Default: the writable store."),
    ] = None,
    include: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            metavar="PATH",
            help="Another machine's home or bundle, to take binaries and selectors from. Repeatable.",
        ),
    ] = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
) -> None:
    """Pack decisions, the winners' and defaults' binaries, and selectors into one file.

    It serves with no compiler and no writable home. Binaries come from this home, and from --from. Those
    that a Triton kernel needs for other lengths are compiled now.

    \b
    Example:
      tunewell bundle results.json -o kernels.zip
    """
    path, options = database or default_database(), current_options()
    _require_replaceable(output)
    inputs = InputDatabases([path], kernel, device)
    decisions, measurements = by_kind(inputs.records(path))
    for place in include or ():
        if kind_of(place) not in ("folder", "bundle"):
            raise Error(f"--from takes a home or a bundle, and {place} is neither. Check the path.")
    places = [*(include or ()), path, options.home]
    bundles = [Bundle(place) for place in places if kind_of(place) == "bundle"]
    for source in bundles:
        if refusal := bundle_refusal(source.path):  # The new bundle would vouch for its binaries.
            raise Error(refusal)
    homes = [Home(place) for place in places if kind_of(place) == "folder"]
    held = {each.path: list(each.binaries()) for each in bundles}
    held |= {each.path: list(each.binaries) for each in homes}
    named = [held[place] for place in places[:-1] if place in held]
    tritons = [
        each
        for each in bundle_triton.select(decisions, named, held.get(options.home, []))
        if _is_asked_for(each, kernel, device, decisions)
    ]
    if not decisions and not tritons:
        raise Error(
            f"{path} has no decisions to bundle. Tune something first, or check --kernel and --device."
        )
    at_hand = list(itertools.filterfalse(is_tritons, itertools.chain(*held.values())))
    decisions = with_evidence(decisions, measurements)
    contents = choose(
        decisions, (each for each in measurements if not is_check(each)), at_hand + _finished(tritons)
    )
    needs_support = not all(map(is_tritons, contents.binaries))
    support = list(_support(at_hand, Home(options.home))) if needs_support else []
    selectors = list(
        dict.fromkeys(_selectors({each.kernel for each in decisions}, options.selectors, bundles, homes))
    )
    write_whole(
        output,
        pack(decisions, contents.measurements, [*contents.binaries, *support], selectors),
        durable=True,
        is_code=True,
    )
    inputs.finish()
    if contents.binaries and (refusal := bundle_refusal(output)):
        tell(f"warning: {refusal}")
    for each in contents.without_binary[:MOST_LISTED]:
        tell(f"warning: no binary is at hand for {each.kernel}({describe(each.problem)}) on {each.device}.")
    if contents.without_binary:
        tell(
            f"warning: {counted_as(len(contents.without_binary), 'decision')} will need a compiler. To add "
            "a binary, call the kernel here with that database, or name the home or bundle of the machine "
            "that tuned it with --from."
        )
    binaries = _binaries(len({each.about["variant"] for each in contents.binaries}))
    say(
        f"Wrote {counted_as(len(decisions), 'decision')}, {binaries} and "
        f"{counted_as(len(selectors), 'selector')} to {output}."
    )


def _binaries(count: int) -> str:
    return f"{count:,} {'binary' if count == 1 else 'binaries'}"


def _is_asked_for(
    binary: Binary, kernel: str | None, device: str | None, decisions: list[StoredDecision]
) -> bool:
    """--kernel and --device also hold for the Triton kernels that have no decisions."""
    devices = {device, *(each.device for each in decisions)} if device else ()
    is_for_device = not device or any(bundle_triton.suits(binary.about["arch"], each) for each in devices)
    return is_for_device and kernel in (None, binary.about["kernel"])


def _finished(tritons: list[Binary]) -> list[Binary]:
    if not tritons:
        return []
    finished = bundle_triton.finish(
        tritons,
        lambda count: tell(f"Compiling {_binaries(count)} that Triton kernels need for other lengths."),
    )
    if kernels := finished.other_triton:
        tell(
            f"warning: other lengths of {', '.join(kernels[:MOST_LISTED])} will compile where they are "
            "served, since this machine lacks the Triton that tuned them, or its compile settings. Run "
            "`tunewell bundle` where they were tuned, and name that bundle with --from."
        )
    for name, reason in itertools.islice(finished.failed.items(), MOST_LISTED):
        tell(f"warning: {name} does not compile for some other lengths, which are left out. {reason}")
    return finished.binaries


def _require_replaceable(output: Path) -> None:
    if output.suffix.lower() != ".zip":
        raise Error(
            f"A bundle's name must end in .zip, and {output} does not. For other formats, use `tunewell "
            "convert`."
        )
    if output.exists() and (output.is_dir() or output.stat().st_size):
        Bundle(output)  # What is damaged, newer or no bundle at all is not overwritten.


def _support(at_hand: list[Binary], home: Home) -> Iterator[Binary]:
    """The launcher and the stopwatch, for this architecture and for those of the other machines."""
    found = {each.about["variant"]: each for each in at_hand if not each.about.keys() & {"build", "source"}}
    shelf = Shelf(home.binaries, found.get)
    for name in SUPPORT_FILES:
        if binary := support_binary(name, find_compiler(None), shelf):
            found[binary.about["variant"]] = binary
    return iter(found.values())


def _selectors(
    kernels: set[str], given: tuple[Path, ...], bundles: list[Bundle], homes: list[Home]
) -> Iterator[bytes]:
    in_homes = [
        path
        for home in homes
        for name in (*sorted(kernels), "")
        if (path := home.selector_path(name)).exists()
    ]
    models = [(str(path), partial(model_file.read, path)) for path in (*given, *in_homes)]
    models += [
        (f"{each.path}: {name}", partial(each.member, name)) for each in bundles for name in each.selectors
    ]
    for place, read in models:
        from tunewell.selector.model import Model

        if Model.from_bytes(data := read(), place).kernel in {*kernels, ""}:
            yield data
