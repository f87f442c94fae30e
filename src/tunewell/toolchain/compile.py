"""Runs a compiler once in a temporary folder, and turns a failure into the right error.

Only a process that builds something imports this.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tunewell.core.device_lock import compiling
from tunewell.core.errors import BuildError, CompileTimeout, Starved
from tunewell.core.files import scratch_root
from tunewell.toolchain.binaries import Rejected
from tunewell.toolchain.commands import TIMED_OUT, Outcome, run_command
from tunewell.toolchain.compiler import CODE_FLAGS, SHARED, Compiler

_IN_THE_SOURCE = r":\d+(?::\d+)?: error: |\(\d+\): error|ptxas error"
# The last is of a tool that could not be started, for any reason but the length of its flags.
_OF_THE_MACHINE = (
    r"(?i)No space left|quota exceeded|out of memory|memory exhausted|Cannot allocate|Killed signal"
    r"|File size limit|File too large|Resource temporarily unavailable|Too many open files|signal (?:9|15)\b"
    r"|Terminated signal|command: (?:Killed|Terminated)|of 'std::bad_alloc|Input/output error"
    r"|Stale file handle|failed to map segment|^\[Errno (?!7\])"
)
_LONGEST_QUOTE = 1500

_SUFFIXES = {"c": "c", "c++": "cpp"}
_CLANG_REMARKS = ("-Rpass-missed=inline", "-Rpass=loop-unroll", "-Qunused-arguments")
_GCC_REMARKS = ("-fverbose-asm", "-fopt-info-inline-missed", "-fopt-info-loop-optimized")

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


@contextmanager
def compiling_file(text: str, suffix: str) -> Iterator[tuple[str, str]]:
    """A temporary folder, and a file in it that holds `text`. Nothing is timed meanwhile."""
    try:
        with tempfile.TemporaryDirectory(
            prefix="tunewell-", dir=scratch_root(), ignore_cleanup_errors=True
        ) as scratch:
            # Nested, so that `#include "../x.h"` cannot find a stranger's file in the temporary folder.
            os.makedirs(folder := os.path.join(scratch, "a", "b"))
            write_text(source := os.path.join(folder, f"tunewell-unit.{suffix}"), text)
            with compiling():
                yield scratch, source
    except OSError as error:
        raise Starved(
            f"Nothing can be compiled in the temporary folder ({error}). "
            "Set $TMPDIR to one of your own with room."
        ) from None


def write_text(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def product(outcome: Outcome, path: str, scratch: str) -> bytes:
    """The file that a compiler was to write. Raises `BuildError` if it failed."""
    if outcome.status != 0 or not os.path.isfile(path):
        raise failure(outcome, scratch)
    with open(path, "rb") as file:
        return file.read()


def blames_the_machine(complaint: str) -> bool:
    """Whether a tool says that it lacked room, lost its disk or was ended from outside."""
    return bool(re.search(_OF_THE_MACHINE, complaint))


def failure(outcome: Outcome, scratch: str = "") -> BuildError:
    lines = (outcome.errors or outcome.output).replace(scratch, "").strip().splitlines()
    first = next((at for at, line in enumerate(lines) if "error" in line), 0)
    quote = (
        "\n".join(lines[first:])[:_LONGEST_QUOTE]
        or f"The compiler said nothing, and its exit status was {outcome.status}."
    )
    if outcome.status == TIMED_OUT:
        return CompileTimeout(quote)
    if outcome.status < 0 or blames_the_machine(outcome.errors):
        return Starved(quote)
    is_lasting = re.search(_IN_THE_SOURCE, quote) and not re.search(
        "(?i)internal compiler|fatal error", outcome.errors
    )
    return Rejected(quote) if is_lasting else BuildError(quote)


def compile_library(
    compiler: Compiler, language: str, text: str, before: Sequence[str], after: Sequence[str], seconds: float
) -> bytes:
    """`before` and `after` are the flags on either side of the source, as libraries must come after."""
    compiler.require()
    with compiling_file(text, _SUFFIXES[language]) as (scratch, source):
        library = os.path.join(scratch, "kernel.so")
        command = [*compiler.command, *SHARED, *before, "-x", language, source, "-x", "none", *after]
        return product(run_command([*command, "-o", library], seconds, scratch), library, scratch)


def compile_assembly(
    compiler: Compiler, language: str, text: str, flags: Sequence[str], seconds: float
) -> tuple[str, str]:
    """The code that `compile_library` would make, and what the compiler says of inlining and unrolling."""
    compiler.require()
    remarks = {"clang": _CLANG_REMARKS, "gcc": _GCC_REMARKS}.get(compiler.label.partition(" ")[0], ())
    with compiling_file(text, _SUFFIXES[language]) as (scratch, source):
        path = os.path.join(scratch, "kernel.s")
        command = [*compiler.command, *CODE_FLAGS, *flags, *remarks, *(["-fno-lto"] if remarks else [])]
        outcome = run_command([*command, "-S", "-x", language, source, "-o", path], seconds, scratch)
        return product(outcome, path, scratch).decode(errors="replace").replace(scratch, ""), outcome.errors


def preprocess(compiler: Compiler, language: str, text: str, flags: Sequence[str], seconds: float) -> str:
    """`text` with its headers in it. Empty if it is faulty, which compiling will then report."""
    with compiling_file(text, _SUFFIXES[language]) as (scratch, source):
        return run_command(
            [*compiler.command, *flags, "-E", "-P", "-x", language, source], seconds, scratch
        ).output


def features_needed(macros: str) -> list[str]:
    """The architecture, then the features, as `cpu_features` names them."""
    defined = (name.replace("_", "") for name in re.findall(r"#define (__[A-Z]\w+)", macros))
    return [
        os.uname().machine,
        *sorted({_FEATURE_OF_MACRO[name] for name in defined if name in _FEATURE_OF_MACRO}),
    ]
