"""What a compiler reads: source text, a config's macros, the files that flags point at, and headers.

Files count by their content, never by their place.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
import shlex
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tunewell.core.domain import Parameter
from tunewell.core.errors import Error
from tunewell.core.hints import Flags, Inline, Unroll
from tunewell.core.records import digest, plain
from tunewell.core.text import decoded
from tunewell.toolchain.compiler import file_digest

Dialect = Literal["c", "cuda", "hip", "opencl", "fortran"]


ALWAYS = "__attribute__((always_inline))"
# NVIDIA's compilers ignore the attribute without `inline`. The others leave that word to the source.
INLINE_ALWAYS = f"__inline__ {ALWAYS}"
# How each dialect spells "always inline", "never inline" and "unroll". A compiler ignores one that it lacks.
# In CUDA and HIP, `__noinline__` is a macro, which cannot stand inside an attribute.
_GPU_MARKS = ALWAYS, "__attribute__((noinline))", '_Pragma("unroll {}")'
_MARKS = {
    # One spelling for gcc and clang, since a bundle names a binary by its macros, whatever built it.
    "c": ("__attribute__((__always_inline__))", "__attribute__((__noinline__))", '_Pragma("GCC unroll {}")'),
    "cuda": (INLINE_ALWAYS, *_GPU_MARKS[1:]),
    "hip": _GPU_MARKS,
    "opencl": _GPU_MARKS,
    "fortran": ("", "", "!GCC$ unroll {}"),  # gfortran has no mark for inlining.
}


_TOKEN = re.compile(
    r"""(?P<literal>
          R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"
        | "(?:\\.|[^"\\\n])*"
        | '(?<![0-9A-Fa-f]')(?:\\.|[^'\\\n])+'
        | '(?<=[0-9A-Fa-f]')(?:\\.|[^'\\\n])'
      )
      | (?P<gap>(?:[ \t\f\v\n]|//[^\n]*|/\*.*?\*/)+)""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT = r"(?s)//[^\n]*|/\*.*?\*/"
_PUNCTUATION = frozenset(",;[]{})")

_FOLDER_FLAGS = ("-iquote", "-isystem", "-idirafter", "-I", "-J", "-L", "-B")
_HEADER_FLAGS = ("-include", "-imacros")
_VALUE_FLAGS = ("-D", "-U", "-l", "-x")
FIXED_FORM_SUFFIXES = (".f", ".for", ".ftn", ".fpp")
FORTRAN_SUFFIXES = (*FIXED_FORM_SUFFIXES, ".f90", ".f95", ".f03", ".f08")  # Each may be in capitals.
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".S", ".s")
_DEEPEST_RESPONSE_FILE = 8

MOST_HEADERS, MOST_SOURCE_BYTES = 20_000, 64 << 20

# Patterns are compiled when they are first used, which a source with no headers never pays for.
_DIRECTIVE = r"""(?x)(?:\#[ \t]*(?:include_next|include|import|embed)|__has_include(?:_next)?[ \t]*\()[ \t]*
        (?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>|(?<=[ \t])(?P<macro>[A-Za-z_]\w*))"""
_SYSTEM_DIRECTIVE = rb"""include(?:_next)?[ \t(]*(["<])([^">\n]+)[">]"""
_SYSTEM_COMPUTED = rb"\n[ \t]*#[ \t]*include[ \t]+[A-Za-z_]"
_HEADER_NAME = r"[\w./+-]+\.(?:h|hh|hpp|hxx|inc|inl|def|cuh|c)\b"
_FORTRAN_INCLUDE = r"""(?im)^[ \t]*(?:[!c*]\$[ \t]+)?include[ \t]*["']([^"'\n]+)["']"""
_INCLUDED_BINARY = r'\.incbin\s*\\"([^"\\]+)\\"'


def decode(data: bytes) -> str:
    """A file's text, however an editor saved it. Bytes that are not UTF-8 reach the compiler unchanged."""
    return decoded(data, verbatim=True).replace("\r\n", "\n").replace("\r", "\n")


def read_source(path: str, folder: str) -> tuple[str, str]:
    """The absolute path and the text of a source file that a declaration in `folder` names."""
    found = located(path, folder)
    try:
        with open(found, "rb") as file:
            data = file.read(MOST_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Error(
            f"The source file {found} cannot be read ({getattr(error, 'strerror', error)}). A path is taken "
            "from the file that declares the kernel. Source text needs a newline or a `{` in it."
        ) from None
    if len(data) > MOST_SOURCE_BYTES:
        raise Error(
            f"The source file {found} is over {MOST_SOURCE_BYTES >> 20} MiB. Pass large data as an array."
        )
    return found, decode(data)


def bare(text: str) -> str:
    """`text` without comments, blank lines, indentation or line splices."""

    def shortened(match: re.Match[str]) -> str:
        if (gap := match["gap"]) is None:
            return match[0]
        if "\n" in (re.sub(_COMMENT, "", gap) if "/" in gap else gap):
            return "\n"
        before, after = match.string[match.start() - 1], match.string[match.end() : match.end() + 1]
        return "" if before in _PUNCTUATION or after in _PUNCTUATION else " "

    return _TOKEN.sub(shortened, text.replace("\\\n", "")).strip()


def is_fortran(path: str) -> bool:
    return path.lower().endswith(FORTRAN_SUFFIXES)


def bare_fortran(text: str) -> str:
    """`text` without blank lines or lines of comment. Columns have a meaning, so the rest stays."""
    # A `!` in column 6 continues a line, and one with a `$` soon after it is a directive.
    lines = (line.rstrip() for line in text.split("\n") if not re.match(r"(?! {5}!)\s*!(?!\w*\$)", line))
    return "\n".join(filter(None, lines))


def with_macros_of(words: Iterable[str], code: str) -> set[str]:
    """The words, and the macros of some bare code that expand to one of them."""
    bodies = [
        (macro, {*re.findall(r"\w+", body)} - {*re.findall(r"\w+", own)})
        for macro, own, body in re.findall(r"(?m)^# ?define (\w+)(?:\(([^)]*)\))?(.*)", code)
    ]
    found = set(words)
    while more := {macro for macro, body in bodies if body & found} - found:
        found |= more
    return found


def without_blank_lines(text: str) -> str:
    """`text` itself where a blank line could matter: in a raw string, or after a splice."""
    if 'R"' in text or ("\\\n" in text and re.search(r"\\\n[ \t]*\n", text)):
        return text
    return "\n".join(line for line in text.split("\n") if line.strip())


def macros(
    values: Mapping[str, Any], parameters: Mapping[str, Parameter], dialect: Dialect = "c"
) -> list[str]:
    """`NAME=text` for each value. A None that is no hint leaves its macro undefined."""
    defined = []
    for name, value in sorted(values.items()):
        if (hint := parameters[name].hint if name in parameters else None) is Flags:
            continue
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise Error(f"{name!r} cannot be the name of a C macro. Use letters, digits and underscores.")
        if (text := hint_mark(hint, value, dialect) if hint else _spelling(value, dialect)) is not None:
            if any(mark in text for mark in "\n\r\0"):
                raise Error(f"The value of {name} has a line break, which a C macro cannot hold. Remove it.")
            defined.append(f"{name}={text}")
    return defined


def _spelling(value: Any, dialect: Dialect) -> str | None:
    if isinstance(value, float) and dialect == "fortran":
        if not math.isfinite(value):
            raise Error(f"Fortran has no constant for {value}, so no macro can hold it. Use a finite number.")
        digits, _, exponent = repr(float(value)).partition("e")
        return f"{digits}d{exponent or 0}"  # With no `d` it would have only single precision.
    if isinstance(value, float) and not math.isfinite(value):
        if dialect == "cuda":  # NVRTC lacks the builtins.
            return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"
        return '__builtin_nan("")' if math.isnan(value) else f"({'-' if value < 0 else ''}__builtin_inf())"
    value = plain(value)
    if isinstance(value, list):
        return ", ".join(str(_spelling(item, dialect)) for item in value)
    return None if value is None else str(int(value) if isinstance(value, bool) else value)


def hint_mark(hint: type, value: Any, dialect: Dialect) -> str:
    """The text of the macro for one value of a hint."""
    if value is None:
        return ""
    always, never, unroll = _MARKS[dialect]
    if hint is Inline:
        return always if value else never
    return unroll.format(*Unroll([value]))  # `Unroll` refuses a value that is not a count.


def unroll_counts(code: str) -> set[str]:
    """The words in pragmas such as `#pragma unroll U`."""
    counts = re.findall(r"(?m)^# ?pragma (?:GCC |clang loop .*?)?unroll(?:_count)?\b(.*)", code)
    return set(re.findall(r"\w+", " ".join(counts)))


def directive(define: str) -> str:
    """`NAME=text` as a line that leaves the next line alone."""
    line = f"#define {define.replace('=', ' ', 1)}".rstrip()
    # A last backslash, or its trigraph, would join the next line on, and an open comment would swallow it.
    return f"{line} /**/" if line.endswith(("\\", "??/")) or "/*" in line else line


class FlagSet(NamedTuple):
    words: tuple[str, ...]  # For the compiler, with every path made absolute.
    portable: tuple[str, ...]  # For digests, with no path.
    pairs: tuple[tuple[str, str], ...]  # (flag, value); a bare file's flag is "".

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.pairs if flag in flags]

    @property
    def sources(self) -> list[str]:
        """Headers that are forced in, and further files to compile."""
        further = [path for path in self.values("") if path.endswith(_SOURCE_SUFFIXES) or is_fortran(path)]
        return [*self.values(*_HEADER_FLAGS), *further]

    @property
    def shared_library_folders(self) -> list[str]:
        """Those of `-L` in which the loader, too, must look."""
        names = [f"lib{name}.so" for name in self.values("-l")]
        return [
            each
            for each in self.values("-L")
            if any(os.path.isfile(os.path.join(each, name)) for name in names)
        ]

    def linked_digests(self) -> list[str]:
        """The content of object files, and of the static libraries in the folders that `-L` names."""
        folders = [*self.values("-L"), *filter(None, os.environ.get("LIBRARY_PATH", "").split(os.pathsep))]
        archives = [os.path.join(folder, f"lib{name}.a") for name in self.values("-l") for folder in folders]
        return [file_digest(path) for path in (*self.values(""), *archives) if os.path.isfile(path)]


def read_flags(words: Sequence[str], folder: str) -> FlagSet:
    """Relative paths are taken from `folder`, or from the working folder if only that has them."""
    given, portable, pairs = [], [], []
    stream = _expanded(words, folder, 0)
    for word in stream:
        flag = next(
            (flag for flag in (*_FOLDER_FLAGS, *_HEADER_FLAGS, *_VALUE_FLAGS) if word.startswith(flag)), ""
        )
        if not flag and (word.startswith("-") or not os.path.isfile(located(word, folder))):
            given.append(word)
            portable.append(word.partition("/")[0] if word.startswith(("-Wl,-rpath", "--sysroot")) else word)
            continue
        value = word.removeprefix(flag) or next(stream, "")
        if flag in _VALUE_FLAGS:
            portable.append(flag + value)
        else:
            if flag not in _HEADER_FLAGS or os.path.exists(located(value, folder)):
                value = located(value, folder)
            if flag not in _FOLDER_FLAGS:
                portable.append(flag + os.path.basename(value))
        given += [flag, value] if flag in _HEADER_FLAGS else [flag + value]
        pairs.append((flag, value))
    return FlagSet(tuple(given), tuple(portable), tuple(pairs))


def located(path: str | os.PathLike[str], folder: str) -> str:
    """An absolute path for one that a declaration in `folder` gives."""
    beside = os.path.join(folder, os.path.expanduser(path))
    return os.path.abspath(path if not os.path.exists(beside) and os.path.exists(path) else beside)


def _expanded(words: Sequence[str], folder: str, depth: int) -> Iterator[str]:
    for word in words:
        try:
            if not word.startswith("@") or depth == _DEEPEST_RESPONSE_FILE:
                raise ValueError
            with open(located(word[1:], folder)) as file:
                inner = shlex.split(file.read())
        except (OSError, ValueError):
            yield word
        else:
            yield from _expanded(inner, folder, depth + 1)


class Headers:
    """A source's own headers: those beside it or its headers, and in `quoted` and `angled` folders.

    No compiler is run. Conditionals are ignored, so the answer holds for every config, and costs a few
    milliseconds. A missing header is recorded as missing, so a new file that shadows another or satisfies
    `__has_include` changes the answer too. For Fortran, the files of `include` and `use` count as headers.
    """

    def __init__(
        self,
        text: str,
        folder: str,
        quoted: Sequence[str],
        angled: Sequence[str],
        forced: Iterable[str] = (),
        macro_values: Iterable[str] = (),
        in_fortran: bool = False,
    ) -> None:
        self._quoted, self._angled = [*quoted, *angled], list(angled)
        self.texts: dict[str, str] = {}  # by path, in the order found
        self.bare_texts: dict[str, str] = {}
        self.in_fortran: set[str] = set()  # The paths of those that are.
        self.names: dict[str, str] = {}  # by path: what the first `#include` of it said
        self.wanted: dict[str, None] = {}  # Names that the compiler's own folders may have.
        self._waiting = [(bare_fortran(text) if in_fortran else bare(text), folder, in_fortran)]
        fortran: list[tuple[str, str]] = []  # Each text that is Fortran, and its folder.
        for name in forced:
            self._follow(name, [os.getcwd(), *self._quoted], is_fortran(name))
        guesses = list(macro_values)
        computed_in: dict[str, None] = {}
        while self._waiting:
            code, here, in_fortran = self._waiting.pop()
            if in_fortran:
                fortran.append((code, here))
                self._follow_fortran(re.findall(_FORTRAN_INCLUDE, code), fortran)
            for match in re.finditer(_DIRECTIVE, code) if "#" in code else ():
                if match["macro"]:
                    computed_in[here] = None
                elif match["quoted"]:
                    self._follow(match["quoted"], [here, *self._quoted], in_fortran)
                else:
                    self._follow(match["angled"], self._angled, in_fortran)
            # Any header that is named anywhere may be the one that a macro means.
            for folder in computed_in if not self._waiting else ():
                for name in re.findall(
                    _HEADER_NAME, "\n".join([*guesses, bare(text), *self.bare_texts.values()])
                ):
                    self._follow(name, [folder, *self._quoted], in_fortran)
            for name in re.findall(_INCLUDED_BINARY, code) if ".incbin" in code else ():
                self._follow(name, [os.getcwd(), here, *self._quoted])
        self.computed = bool(computed_in)  # Whether some `#include` names a macro.
        if fortran:
            self._follow_fortran(_modules_read("\n".join(code for code, _ in fortran)), fortran)

    def _follow_fortran(self, names: Iterable[str], texts: Sequence[tuple[str, str]]) -> None:
        """Where gfortran looks depends on which file it was started on, so every candidate counts."""
        for name in names:
            for folder in dict.fromkeys([*(here for _, here in texts), *self._quoted]):
                self._follow(name, [folder], in_fortran=True)

    def _follow(self, name: str, folders: Sequence[str], in_fortran: bool = False) -> None:
        paths = [path for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
        if not paths:
            self.wanted[name] = None
        for path in paths:
            if (real := os.path.realpath(path)) not in self.texts and (data := _read(path)) is not None:
                _require_few(len(self.texts))
                self.texts[real] = digest(data) if "\0" in (text := decode(data)) else text
                self.bare_texts[real] = (bare_fortran if in_fortran else bare)(self.texts[real])
                self.in_fortran.update([real] * in_fortran)
                self.names[real] = os.path.basename(name) if os.path.isabs(name) else name
                self._waiting.append((self.bare_texts[real], os.path.dirname(path), in_fortran))
            # Only the first is found, unless it goes on to the next.
            if "include_next" not in self.texts.get(real, ""):
                return
        self.wanted[name] = None


def _modules_read(code: str) -> list[str]:
    """The files of the modules that some Fortran uses, but does not define."""
    # The form is not known here, so it is read as it is, and with the continued lines of each form joined.
    code = code.lower()
    code += "".join("\n" + re.sub(mark, " ", code) for mark in (r"&.*\n(?:\s*&)?", r"\n {5}[^\s0]"))
    used = re.findall(r"\buse\b\s*(?:,\s*\w+\s*)?(?:::)?\s*(\w+)", code)
    parents = re.findall(r"\bsubmodule\s*\(\s*(\w+)\s*(?::\s*(\w+))?", code)
    own = set(re.findall(r"(?m)^\s*module\s+(\w+)", code))
    files = [f"{name}.mod" for name in used if name not in own]
    return files + ["@".join(filter(None, each)) + ".smod" for each in parents if each[0] not in own]


class SystemHeaders:
    """The headers that `wanted` reaches in the compiler's `search` folders, as one digest."""

    def __init__(self, wanted: Iterable[str], search: Sequence[str]) -> None:
        self.computed = self.tells_lines = self.tells_paths = False
        state = hashlib.sha256()
        waiting = [(name, "") for name in wanted]
        asked, read = set(waiting), set()
        while waiting:
            name, beside = waiting.pop()
            for folder in [beside] if beside and os.path.isfile(os.path.join(beside, name)) else search:
                path = os.path.normpath(os.path.join(folder, name))
                if path in read or (data := _read(path)) is None:
                    continue
                read.add(path)
                _require_few(len(read))
                state.update(b"%d %d %s " % (len(data), len(name), os.fsencode(name)))
                state.update(data)
                self.tells_lines = self.tells_lines or b"__LINE__" in data
                self.tells_paths = self.tells_paths or b"__FILE__" in data
                if b"include" in data:
                    self.computed = self.computed or re.search(_SYSTEM_COMPUTED, data) is not None
                    for mark, found in re.findall(_SYSTEM_DIRECTIVE, data):
                        request = (os.fsdecode(found), os.path.dirname(path) if mark == b'"' else "")
                        if request not in asked:
                            asked.add(request)
                            waiting.append(request)
        self.digest = state.hexdigest()


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError):
        return None


def _require_few(count: int) -> None:
    if count > MOST_HEADERS:
        raise Error(f"The source reaches over {MOST_HEADERS:,} headers. Include only those that it needs.")
