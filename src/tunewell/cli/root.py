"""`tunewell` itself, before any verb."""

from typing import Annotated

import typer

from tunewell.cli.common import say
from tunewell.core.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        say(f"tunewell {__version__}")
        raise typer.Exit


def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Find the fastest configuration of a compute kernel, remember it, and ship it.

    Start with `tunewell demo`. Options come from TUNEWELL_HOME, TUNEWELL_STORE and their like.
    """
