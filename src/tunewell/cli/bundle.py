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
from tunewell.catalog.bundle import Bundle, pack
from tunewell.catalog.bundle_contents import choose
from tunewell.catalog.home import Home
from tunewell.catalog.open import kind_of
from tunewell.check.shipping import with_evidence
from tunewell.cli.common import DeviceOption, KernelOption, default_database, say, tell
from tunewell.cli.inputs import MOST_LISTED, InputDatabases, counted_as
from tunewell.core.errors import Error
from tunewell.core.files import bundle_refusal, write_whole
from tunewell.core.options import current_options
from tunewell.core.records import describe, is_check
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

    It serves with no compiler and no writable home. Binaries come from this home, and from --from.

    \b
    Example:
      tunewell bundle results.json -o kernels.zip
    """
    path, options = database or default_database(), current_options()
    _require_replaceable(output)
    inputs = InputDatabases([path], kernel, device)
    decisions, measurements = by_kind(inputs.records(path))
    if not decisions:
        raise Error(
            f"{path} has no decisions to bundle. Tune something first, or check --kernel and --device."
        )
    for place in include or ():
        if kind_of(place) not in ("folder", "bundle"):
            raise Error(f"--from takes a home or a bundle, and {place} is neither. Check the path.")
    places = [*(include or ()), path, options.home]
    bundles = [Bundle(place) for place in places if kind_of(place) == "bundle"]
    for source in bundles:
        if refusal := bundle_refusal(source.path):  # The new bundle would vouch for its binaries.
            raise Error(refusal)
    homes = [Home(place) for place in places if kind_of(place) == "folder"]
    at_hand = list(
        itertools.chain(*(each.binaries() for each in bundles), *(each.binaries for each in homes))
    )
    decisions = with_evidence(decisions, measurements)
    contents = choose(decisions, (each for each in measurements if not is_check(each)), at_hand)
    support = list(_support(at_hand, Home(options.home))) if contents.binaries else []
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
    binaries = f"{len(contents.binaries):,} {'binary' if len(contents.binaries) == 1 else 'binaries'}"
    say(
        f"Wrote {counted_as(len(decisions), 'decision')}, {binaries} and "
        f"{counted_as(len(selectors), 'selector')} to {output}."
    )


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
    found = {each.about["variant"]: each for each in at_hand if "build" not in each.about}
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
