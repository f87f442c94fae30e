"""A C compiler: what identifies it, what it targets under some flags, and how it is run."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tunewell.core.device import cpu_features, host_device
from tunewell.core.errors import Error, NoCompiler
from tunewell.core.records import digest
from tunewell.core.state import once
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import BinaryCache
from tunewell.toolchain.commands import NOT_STARTED, Outcome, compiling_file, product, run_command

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
_SAMPLE_BYTES = 1 << 20

CODE_FLAGS = ("-fPIC", "-fvisibility=hidden")
SHARED = ("-shared", *CODE_FLAGS, *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")))
CALLER = "<the call from Python>"  # Where the compiler says that the lines after the source are.
_SUFFIXES = {"c": "c", "c++": "cpp"}
GCC_REMARKS = ("-fverbose-asm", "-fopt-info-inline-missed", "-fopt-info-loop-optimized", "-fno-lto")
_REMARKS = {
    "clang": ("-Rpass-missed=inline", "-Rpass=loop-unroll", "-Qunused-arguments", "-fno-lto"),
    "gcc": GCC_REMARKS,
}

# Linux's names for the x86 sets that a compiler may use unasked. The macro is the name in capitals.
_X86 = """
    ssse3 sse4_1 sse4_2 sse4a popcnt movbe aes adx f16c fma fma4 xop tbm bmi2 gfni vaes vpclmulqdq avx avx2
    avx512f avx512vl avx512bw avx512dq avx512cd avx512er avx512pf avx512ifma avx512vbmi avx512_vbmi2
    avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 avx512_vp2intersect avx512_4fmaps
    avx512_4vnniw avx_vnni amx_tile amx_int8 amx_bf16
"""
_FEATURE_OF_MACRO = {name.replace("_", "").upper(): name for name in _X86.split()} | {
    "SSE3": "pni",
    "BMI": "bmi1",
    "LZCNT": "abm",
    "PCLMUL": "pclmulqdq",
    "SHA": "sha_ni",
    "ARMFEATUREATOMICS": "atomics",
    "ARMFEATURECRC32": "crc32",
    "ARMFEATUREAES": "aes",
    "ARMFEATURESHA2": "sha2",
    "ARMFEATURESHA3": "sha3",
    "ARMFEATUREQRDMX": "asimdrdm",
    "ARMFEATUREDOTPROD": "asimddp",
    "ARMFEATURECOMPLEX": "fcma",
    "ARMFEATURERCPC": "lrcpc",
    "ARMFEATUREFP16VECTORARITHMETIC": "asimdhp",
    "ARMFEATUREFP16FML": "asimdfhm",
    "ARMFEATUREBF16VECTORARITHMETIC": "bf16",
    "ARMFEATUREMATMULINT8": "i8mm",
    "ARMFEATURESVE": "sve",
    "ARMFEATURESVE2": "sve2",
    "ARMFEATURESME": "sme",
}

# Under these flags, gcc's answers depend on no file that it does not name.
_PLAIN_FLAGS = (
    *("-O", "-m", "-D", "-U", "-l", "-I/", "-std=", "-fopenmp", "-ffast-math", "-ffp-", "-fno-"),
    *("-funroll-", "-ftree-", "-fprefetch-", "-ffree-", "-ffixed-"),
)
_LARGEST_GCC, _MOST_ANSWERS, _SETTLING_NANOSECONDS = 16 << 20, 32, 2 * 10**9
_recalled: dict[str, Any] = {}  # gcc's answers to earlier processes.
_unsaved: dict[str, Any] = {}  # Its answers to this one, until they are in the cache.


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
        if line.startswith("GNU Fortran"):
            return f"gfortran {versions[0]}"
        gnu = "Free Software Foundation" in self.fingerprint
        return f"{'clang' if 'clang' in line else 'gcc' if gnu else line.split()[0]} {versions[0]}"

    def require(self) -> None:
        if not self.found:
            raise NoCompiler(
                f"The C compiler {' '.join(self.command)!r} was not found. Install gcc or clang, name one "
                "with $CC or `compiler=`, or serve from a bundle (`tunewell bundle`), which needs none."
            )

    def library(
        self, language: str, text: str, before: Sequence[str], after: Sequence[str], seconds: float
    ) -> bytes:
        """`before` and `after` are the flags on either side of the source, as libraries must come after."""
        return self._output(language, text, [*SHARED, *before], after, seconds)[0]

    def assembly(self, language: str, text: str, flags: Sequence[str], seconds: float) -> tuple[str, str]:
        """The code that `library` would make, and what the compiler says of inlining and unrolling."""
        remarks = _REMARKS.get(self.label.partition(" ")[0], ())
        code, log, scratch = self._output(language, text, [*CODE_FLAGS, *flags, *remarks, "-S"], (), seconds)
        return code.decode(errors="replace").replace(scratch, ""), log

    def preprocessed(self, language: str, text: str, flags: Sequence[str], seconds: float) -> str:
        """`text` with its headers in it. Empty if it is faulty, which compiling will then report."""
        with compiling_file(text, _SUFFIXES[language]) as (scratch, source):
            command = [*self.command, *flags, "-E", "-P", "-x", language, source]
            return run_command(command, seconds, scratch).output

    def _output(
        self, language: str, text: str, before: Sequence[str], after: Sequence[str], seconds: float
    ) -> tuple[bytes, str, str]:
        """The file that it writes, its warnings, and the temporary folder, which both may name."""
        self.require()
        with compiling_file(text, _SUFFIXES[language]) as (scratch, source):
            path = os.path.join(scratch, "kernel.s" if "-S" in before else "kernel.so")
            later = ["-x", "none", *after] if after else []
            command = [*self.command, *before, "-x", language, source, *later, "-o", path]
            outcome = run_command(command, seconds, scratch)
            return product(outcome, path, scratch), outcome.errors, scratch


class Target(NamedTuple):
    """What the compiler makes of some flags on this machine."""

    options: Sequence[str] = ()  # `-march=native` spelt out
    macros: str = ""  # every macro that is defined before the first line
    search: Sequence[str] = ()  # the folders that it looks in for headers, in order
    backend: str = ""  # the size and age of the program behind the driver

    @property
    def label(self) -> str:
        names = (re.match(r"-(?:march|mcpu|target-cpu)[= ](.+)", option) for option in self.options)
        return next((name[1] for name in names if name), os.uname().machine)

    @property
    def needs(self) -> list[str]:
        """What a CPU needs to run its code: the architecture, then features as `cpu_features` names them."""
        defined = {name.replace("_", "") for name in re.findall(r"#define (__[A-Z]\w+)", self.macros)}
        features = {feature for macro, feature in _FEATURE_OF_MACRO.items() if macro in defined}
        return [os.uname().machine, *sorted(features)]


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
    content = digest(*map(file_digest, programs))

    def version_in(answer: Outcome) -> str | None:
        if answer.status == NOT_STARTED and len(words) > 1 and len(programs) == 1:
            return None  # The launcher is there, but not its compiler.
        if answer.status != 0:
            return os.path.realpath(programs[-1])
        # clang says where it is installed, and no path belongs in a build's digests.
        return re.sub(r"(?m)^(InstalledDir|Configuration file):.*\n?", "", answer.output or answer.errors)

    if (version := _answer(command, content, ["--version"], version_in)) is None:
        return Compiler(command, False, name, "")
    options = [word for word in words[1:] if word.startswith("-")]
    return Compiler(command, True, "\n".join([version, *options]), content)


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
    question = ["-E", "-dM", "-v", "-x", language, os.devnull]
    return Target(*_answer([*compiler.command, *flags], compiler.content, question, _target_in))


def _target_in(answer: Outcome) -> Target:
    if answer.status != 0:
        return Target()
    line = _backend_line(answer.errors)
    options = re.findall(r"(?<= )(?:-m(?!ain-file)[^\s\"]+|-target-(?:cpu|feature) \S+|-tune-cpu \S+)", line)
    try:
        status = os.stat(shlex.split(line)[0])
        backend = f"{status.st_size} {int(status.st_mtime)}"
    except (OSError, IndexError, ValueError):
        backend = ""
    macros = "\n".join(sorted(answer.output.splitlines()))
    return Target(options, macros, searched_folders(answer.errors), backend)


def _backend_line(verbose: str) -> str:
    return next(
        (line for line in verbose.splitlines() if re.search(r"(?:/|-)(?:cc1(?:plus)?|f951)\b", line)), ""
    )


def native_flags(compiler: Compiler, language: str, flags: Sequence[str]) -> tuple[str, ...]:
    """`-O3` for this CPU, unless `flags` name a CPU or the compiler cannot tell this one."""
    native = ("-O3", "-march=native" if os.uname().machine in ("x86_64", "i686") else "-mcpu=native")
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        return ("-O3",)
    if not resolve_target(compiler, language, (*native, *flags)).macros:
        return ("-O3",) if resolve_target(compiler, language, ("-O3", *flags)).macros else native
    return native


def _answer(command: Sequence[str], content: str, question: list[str], read: Callable[[Outcome], Any]) -> Any:
    """What `read` makes of the compiler's answer, which an earlier process may have kept."""
    is_steered = any(name in os.environ for name in (*_ENVIRONMENT, *_HEADER_ENVIRONMENT))
    is_plain = not is_steered and all(word.startswith(_PLAIN_FLAGS) for word in command[1:])
    key = digest(content, *command, *question)
    if is_plain and (kept := _recalled.get(key)) and kept["proof"] == _proof(kept["paths"]):
        return kept["answer"]
    settled = time.time_ns() - _SETTLING_NANOSECONDS
    answer = read(outcome := run_command([*command, *question]))
    if is_plain and (paths := _read_by_gcc(command[0], outcome)) and (proof := _proof(paths, settled)):
        _unsaved[key] = {"answer": answer, "paths": paths, "proof": proof}
    return answer


def _read_by_gcc(executable: str, answer: Outcome) -> list[str]:
    """The paths that an answer of gcc depends on. Empty for any other program, which may read anything."""
    said, driver = answer.errors, b""
    with contextlib.suppress(OSError), open(executable, "rb") as file:
        driver = file.read(_LARGEST_GCC)
    backend = list(filter(os.path.isfile, re.findall(r'^ "?(/[^ "]+)', _backend_line(said))))
    is_gcc = driver.startswith(b"\x7fELF") and b"COLLECT_GCC_OPTIONS" in driver
    if answer.status or not is_gcc or "Reading specs" in said or (said and not backend):
        return []
    # Where another program, specs file or folder of headers could appear, and a header that is always read.
    own = os.pathsep.join(re.findall(r"(?m)^(?:COMPILER|LIBRARY)_PATH=(.*)", said)).split(os.pathsep)
    ignored, search = re.findall(r'(?m)^ignoring \w+ directory "(.*)"', said), searched_folders(said)
    return [executable, *backend, *own, *ignored, *search, *(f"{each}/stdc-predef.h" for each in search)]


def _proof(paths: Sequence[str], settled: float = math.inf) -> str | None:
    """A digest that changes with any of these paths, with the CPU, and when the machine restarts.

    None if a path has changed since the time `settled`, as a second change could leave the same time on it.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            parts = [boot.read(), *sorted(cpu_features())]
    except OSError:
        return None
    for path in paths:
        with contextlib.suppress(OSError):
            facts = os.stat(path)
            if facts.st_ctime_ns > settled:
                return None
            parts.append(f"{path} {facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}")
    return digest(*parts)


def recall_answers(cache: BinaryCache) -> None:
    """Takes what gcc told earlier processes. To ask it again would be a third of a first call's time."""
    if not _recalled:
        _recalled.update(cache.notes(_answers_key()))


def keep_answers(cache: BinaryCache) -> None:
    """Leaves this process's new answers for later ones."""
    if fresh := _unsaved.copy():
        _unsaved.clear()
        earlier = [each for each in cache.notes(_answers_key()).items() if each[0] not in fresh]
        cache.keep_notes(_answers_key(), dict([*earlier, *fresh.items()][-_MOST_ANSWERS:]))


def _answers_key() -> str:
    return digest("compiler answers", __version__, host_device().arch)
