"""A compiler's identity, and what it would target and search with given flags."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tunewell.core.errors import Error, NoCompiler
from tunewell.core.records import digest
from tunewell.core.state import once
from tunewell.toolchain.commands import run_command

# Variables that change what a compiler makes. Those that only move headers are not here, since
# headers count by their content.
_ENVIRONMENT = (
    "CCC_OVERRIDE_OPTIONS",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "LD_RUN_PATH",
    "LIBRARY_PATH",
    "MACOSX_DEPLOYMENT_TARGET",
    "NIX_CFLAGS_COMPILE",
    "NIX_LDFLAGS",
    "SDKROOT",
    "SOURCE_DATE_EPOCH",
)
_HEADER_ENVIRONMENT = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_LAUNCHERS = ("ccache", "sccache", "distcc")
ASKING_SECONDS = 30.0
_SAMPLE_BYTES = 1 << 20

CODE_FLAGS = ("-fPIC", "-fvisibility=hidden")
SHARED = ("-shared", *CODE_FLAGS, *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")))
CALLER = "<the call from Python>"  # Where the compiler says that the lines after the source are.


class Compiler(NamedTuple):
    command: tuple[str, ...]  # such as ("ccache", "gcc")
    found: bool
    fingerprint: str  # What decisions know it by.
    content: str  # What binaries know it by as well: the bytes of its executables.

    @property
    def label(self) -> str:
        """A few words for people, such as `gcc 12.2.0`."""
        line = self.fingerprint.strip().partition("\n")[0]
        versions = re.findall(r"(?<![\w.+-])\d+\.\d+(?:\.\d+)*", re.sub(r"\(.*?\)", " ", line))
        if not versions:
            return os.path.basename(line)[:80]
        gnu = "Free Software Foundation" in self.fingerprint
        return f"{'clang' if 'clang' in line else 'gcc' if gnu else line.split()[0]} {versions[0]}"

    def require(self) -> None:
        if not self.found:
            raise NoCompiler(
                f"The C compiler {' '.join(self.command)!r} was not found. Install gcc or clang, name one "
                "with $CC or `compiler=`, or serve from a bundle (`tunewell bundle`), which needs none."
            )


class Target(NamedTuple):
    """What the compiler makes of some flags on this machine."""

    options: tuple[str, ...] = ()  # `-march=native` spelt out
    macros: str = ""  # every macro that is defined before the first line
    search: tuple[str, ...] = ()  # the folders that it looks in for headers, in order
    backend: str = ""  # the size and age of the program behind the driver

    @property
    def label(self) -> str:
        names = (re.match(r"-(?:march|mcpu|target-cpu)[= ](.+)", option) for option in self.options)
        return next((name[1] for name in names if name), os.uname().machine)


def find_compiler(name: str | None) -> Compiler:
    """The compiler called `name`, or else `$CC` or `cc`. It is examined once in a process."""
    return _examine(name or os.environ.get("CC", "").strip() or "cc", os.environ.get("PATH", os.defpath))


def environment_digest(*further: str) -> str:
    return digest(*(f"{name}={os.environ[name]}" for name in (*_ENVIRONMENT, *further) if name in os.environ))


@once
def _examine(name: str, search_path: str) -> Compiler:
    try:
        words = [name] if _which(name, search_path) else shlex.split(name)
    except ValueError as error:
        raise Error(
            f"The compiler command {name!r} cannot be read ({error}). Correct `compiler` or $CC."
        ) from None
    executable = _which(words[0], search_path)
    if executable is None:
        return Compiler(tuple(words), False, name, "")
    # Behind a launcher such as ccache stands the real compiler, as a later word or further along PATH.
    programs = [
        executable,
        *filter(None, (_which(word, search_path) for word in words[1:] if word[:1] != "-")),
    ]
    if len(programs) == 1 and os.path.basename(os.path.realpath(executable)) in _LAUNCHERS:
        programs += filter(None, [_which(os.path.basename(executable), search_path, unlike=executable)])
    command = (executable, *words[1:])
    version = run_command([*command, "--version"], ASKING_SECONDS)
    if version.status == 127 and len(words) > 1 and len(programs) == 1:
        return Compiler(command, False, name, "")
    if version.status == 0:
        # clang says where it is installed, and no path belongs in a build's digests.
        fingerprint = re.sub(
            r"(?m)^(InstalledDir|Configuration file):.*\n?", "", version.output or version.errors
        )
    else:
        fingerprint = os.path.realpath(programs[-1])
    options = [word for word in words[1:] if word.startswith("-")]
    fingerprint = "\n".join([fingerprint, *options])
    return Compiler(command, True, fingerprint, digest(*map(file_digest, programs)))


def _which(name: str, search_path: str, unlike: str | None = None) -> str | None:
    for folder in [""] if os.sep in name else search_path.split(os.pathsep):
        path = os.path.abspath(os.path.join(folder, name))
        if (
            os.path.isfile(path)
            and os.access(path, os.X_OK)
            and not (unlike and os.path.samefile(path, unlike))
        ):
            return path
    return None


def file_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


def program_digest(path: str) -> str:
    """For files of a hundred megabytes, which no process can wait to read: the size, age and both ends."""
    try:
        with open(path, "rb") as file:
            status, start = os.fstat(file.fileno()), file.read(_SAMPLE_BYTES)
            if status.st_size <= 2 * _SAMPLE_BYTES:
                return digest(start + file.read())
            file.seek(-_SAMPLE_BYTES, os.SEEK_END)
            return digest(f"{status.st_size} {status.st_mtime_ns}", start, file.read())
    except OSError:
        return "unreadable"


def searched_folders(verbose: str) -> tuple[str, ...]:
    """Where a compiler that was run with `-v` says that it looks for headers."""
    listed = verbose.partition("#include <...> search starts here:")[2].partition("End of search list.")[0]
    return tuple(os.path.abspath(folder.strip()) for folder in listed.splitlines() if folder.strip())


def resolve_target(compiler: Compiler, language: str, flags: tuple[str, ...]) -> Target:
    """Ask the compiler, once for each set of flags. A compiler that will not say gives an empty target."""
    settings = tuple(os.environ.get(name) for name in (*_ENVIRONMENT, *_HEADER_ENVIRONMENT))
    return _ask(compiler, language, flags, settings) if compiler.found else Target()


@once
def _ask(
    compiler: Compiler, language: str, flags: tuple[str, ...], _settings: tuple[str | None, ...]
) -> Target:
    answer = run_command(
        [*compiler.command, *flags, "-E", "-dM", "-v", "-x", language, os.devnull], ASKING_SECONDS
    )
    if answer.status != 0:
        return Target()
    line = next(
        (line for line in answer.errors.splitlines() if re.search(r"(?:/|-)cc1(?:plus)?\b", line)), ""
    )
    options = re.findall(r"(?<= )(?:-m(?!ain-file)[^\s\"]+|-target-(?:cpu|feature) \S+|-tune-cpu \S+)", line)
    try:
        status = os.stat(shlex.split(line)[0])
        backend = f"{status.st_size} {int(status.st_mtime)}"
    except (OSError, IndexError, ValueError):
        backend = ""
    macros = "\n".join(sorted(answer.output.splitlines()))
    return Target(tuple(options), macros, searched_folders(answer.errors), backend)


def native_flags(compiler: Compiler, language: str, flags: Sequence[str]) -> tuple[str, ...]:
    """`-O3` for this CPU, unless `flags` name a CPU or the compiler cannot tell this one."""
    native = ("-O3", "-march=native" if os.uname().machine in ("x86_64", "i686") else "-mcpu=native")
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        return ("-O3",)
    if not resolve_target(compiler, language, (*native, *flags)).macros:
        return ("-O3",) if resolve_target(compiler, language, ("-O3", *flags)).macros else native
    return native
