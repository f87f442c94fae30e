"""The command's entry point. Exit status: 0 done, 1 a finding, 2 wrong usage or unreadable input, 130 Ctrl-C.

Imports wait until Ctrl-C can be caught.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    import typer

VERBS = (
    *("demo", "run", "tune", "show", "explain", "inspect", "report", "doctor", "peaks"),
    *("merge", "convert", "validate", "diff", "prune", "bundle", "export", "train"),
)


def main(arguments: "Sequence[str] | None" = None) -> None:
    """Without `arguments` this process is the command, so its signals are ours to handle."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        import contextlib

        from tunewell.cli import interrupts

        if arguments is None:
            interrupts.exit_at_once()
        from tunewell.cli.errors import reporting_errors

        verb = words[0] if words and words[0] in VERBS else None
        with reporting_errors(verb):
            application = _application([verb] if verb else VERBS)  # Only the verb asked for is imported.
            with interrupts.unwinding() if arguments is None else contextlib.nullcontext():
                application(words, prog_name="tunewell")
    except KeyboardInterrupt:
        sys.exit(130)


def _application(verbs: "Sequence[str]") -> "typer.Typer":
    import importlib

    import typer

    from tunewell.cli.root import root

    application = typer.Typer(
        callback=root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for verb in verbs:
        module = importlib.import_module(f"tunewell.cli.{verb}")
        command, settings = getattr(module, verb), getattr(module, "CONTEXT", None)
        # Left to itself, the list of verbs cuts each description to one line.
        summary = " ".join(command.__doc__.partition("\n\n")[0].split()) if command.__doc__ else None
        application.command(verb, short_help=summary, context_settings=settings)(command)
    return application
