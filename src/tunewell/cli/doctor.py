"""`tunewell doctor`."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import typer

import tunewell as tw
from tunewell.backends.protocol import Source
from tunewell.catalog.home import Home
from tunewell.catalog.open import open_database, open_store
from tunewell.cli.common import JsonOption, print_json, print_table
from tunewell.core.device import host_device
from tunewell.core.errors import Error, MissingExtra
from tunewell.core.files import discard, write_whole
from tunewell.core.options import current_options
from tunewell.store.codec import refuse
from tunewell.store.protocol import Database
from tunewell.toolchain.compiler import find_compiler

_C = "void twice(long n, float *x) { for (long i = 0; i < n; i++) x[i] *= FACTOR; }"
_CPP = "template <int F> void twice(long n, float *x) { for (long i = 0; i < n; i++) x[i] *= F; }"
_FORTRAN = "subroutine twice(n, x)\nreal x(n)\nx = x * FACTOR\nend"
_OPENMP = "#include <omp.h>\n" + _C.replace("for (", '_Pragma("omp parallel for") for (')


def doctor(as_json: JsonOption = False) -> None:
    """Try out what tunewell needs, and say what works on this machine.

    The exit status is 0 if Python kernels can be tuned and remembered, even where a compiler is missing.

    \b
    Example:
      tunewell doctor
    """
    rows = []
    for name, is_needed, check in _checks():
        try:
            rows.append({"check": name, "status": "ok", "detail": check()})
        except (Error, OSError) as error:
            rows.append(
                {
                    "check": name,
                    "status": "failed" if is_needed else "missing",
                    "detail": " ".join(str(error).split())[:400],
                }
            )
    if as_json:
        print_json(rows)
    else:
        print_table(["check", "status", "detail"], [list(row.values()) for row in rows])
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)


def _checks() -> Iterator[tuple[str, bool, Callable[[], str]]]:
    options = current_options()
    yield (
        "tunewell",
        True,
        lambda: (
            f"{tw.__version__}, Python {platform.python_version()}, NumPy {np.__version__}, mode "
            f"{options.mode}"
        ),
    )
    yield "device", True, lambda: host_device().key
    yield "home", options.mode in ("tune", "retune", "background"), lambda: _writable(options.home)
    if store := options.store:
        yield "store", True, lambda: _counted(open_store(store))
    for path in options.databases:
        yield "database", True, lambda path=path: _counted(open_database(path, report=refuse))  # type: ignore[misc]
    for path in options.selectors:
        yield "selector", True, lambda path=path: str(tw.Selector.load(path) and path)  # type: ignore[misc]
    with (
        tempfile.TemporaryDirectory() as scratch,
        tw.options(home=scratch, store=scratch, databases=[], selectors=[], mode="tune", progress=False),
    ):
        yield "C", False, lambda: f"{find_compiler(None).label}; {_tuned(tw.C(_C))}"
        yield "C++", False, lambda: _tuned(tw.C(_CPP, entry="twice<FACTOR>"))
        yield "OpenMP", False, lambda: _tuned(tw.C(_OPENMP, flags=["-fopenmp"]))
        yield "Fortran", False, lambda: _tuned(tw.Fortran(_FORTRAN))
    for name in "OpenCL", "CUDA", "HIP":
        yield name, False, functools.partial(_backend, name)
    yield (
        "Triton",
        False,
        lambda: _extra("tunewell.triton", "triton", "triton") + "; it has not run on a real GPU",
    )
    yield "training", False, functools.partial(_extra, "`tunewell train`", "torch", "train")
    yield "cluster", False, functools.partial(_extra, "`tunewell tune --scheduler`", "distributed", "cluster")


def _writable(home: Path) -> str:
    try:
        write_whole(probe := home / "pending" / "doctor", b"")
    except OSError as error:
        raise Error(
            f"{home} cannot be written ({error.strerror}). Set TUNEWELL_HOME to a folder that can."
        ) from None
    discard(probe)
    return Home(home).binaries.refusal() or str(home)


def _counted(database: Database) -> str:
    return f"{database.path}: {sum(1 for _ in database.decisions()):,} decisions"


def _tuned(source: Source) -> str:
    kernel = tw.Kernel(
        "twice",
        source,
        space=tw.Space({"FACTOR": [2]}),
        reference=lambda n, x: {"x": 2 * x},
    )
    kernel(8, np.ones(8, np.float32))
    is_native = type(kernel.__call__).__name__.startswith("builtin")
    return "builds, checks and runs" + (
        "" if is_native else ", but warm calls take the slower way through Python"
    )


def _backend(name: str) -> str:
    return str(getattr(tw, name)("")._describe())


def _extra(part: str, package: str, extra: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        raise MissingExtra(part, package, extra) from None
