"""Reads a function's argument names and C types from its source, with no compiler."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.core.errors import Error, did_you_mean

MOST_ARGUMENTS = 64

_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])+\'|\w+|::|->|\.\.\.|\S')
_CLOSER = {"(": ")", "[": "]", "<": ">"}
_ATTRIBUTES = ("__attribute__", "__declspec", "alignas", "_Alignas", "_Pragma")
_ATTRIBUTES_OF_KERNELS = ("__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__align__")
_NOISE = frozenset(
    "const volatile restrict __restrict __restrict__ register static inline __inline __inline__ extern "  # noqa: SIM905
    "constexpr typename std :: __local".split()
)
_SCOPES = ("namespace", "struct", "class")
_BODY = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"  # With up to two more inside it.
TYPEDEF = rf"\btypedef\s(?:(struct|union|enum)\b[^;{{}}]*{_BODY})?([^;{{}}]+);"
_QUALIFIERS = ("const", "volatile", "register", "&", "__private", "private", "__grid_constant__")
_DEEPEST_ALIAS = 16


class CType(NamedTuple):
    spelling: str  # Needs no header.
    dtype: str

    @property
    def limits(self) -> tuple[int, int] | None:
        """The range of an integer type."""
        if self.dtype == "bool":
            return 0, 1
        signedness, is_integer, bits = self.dtype.partition("int")
        if not is_integer:
            return None
        return (0, 2 ** int(bits) - 1) if signedness else (-(2 ** (int(bits) - 1)), 2 ** (int(bits) - 1) - 1)

    @property
    def largest(self) -> float:
        """The largest finite value of a floating-point type."""
        if self.dtype in ("float32", "complex64"):
            return 3.4028235677973362e38
        return 65504.0 if self.dtype == "float16" else 1.7976931348623157e308

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")


VOID = CType("void", "void")
DOUBLE = CType("double", "float64")
BOOL = CType("TUNEWELL_BOOL", "bool")

_LONG, _POINTER = 8 * ctypes.sizeof(ctypes.c_long), 8 * ctypes.sizeof(ctypes.c_void_p)
_NAMED = {
    "void": VOID,
    "bool": BOOL,
    "_Bool": BOOL,
    "_Float16": CType("_Float16", "float16"),
    "__fp16": CType("__fp16", "float16"),
    "__bf16": CType("__bf16", "bfloat16"),
    "size_t": CType("__SIZE_TYPE__", f"uint{_POINTER}"),
    "ssize_t": CType("__PTRDIFF_TYPE__", f"int{_POINTER}"),
    "ptrdiff_t": CType("__PTRDIFF_TYPE__", f"int{_POINTER}"),
    "intptr_t": CType("__INTPTR_TYPE__", f"int{_POINTER}"),
    "uintptr_t": CType("__UINTPTR_TYPE__", f"uint{_POINTER}"),
} | {
    f"{sign}int{bits}_t": CType(f"__{sign.upper()}INT{bits}_TYPE__", f"{sign}int{bits}")
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
# As the C libraries of Linux have them.
_NAMED |= {
    f"{sign}int_least{bits}_t": _NAMED[f"{sign}int{bits}_t"] for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NAMED |= dict.fromkeys(("intmax_t", "int_fast64_t", "off_t"), _NAMED["int64_t"])
_NAMED |= dict.fromkeys(("uintmax_t", "uint_fast64_t"), _NAMED["uint64_t"])
_NAMED |= {"uint": _NAMED["uint32_t"], "ushort": _NAMED["uint16_t"], "ulong": _NAMED["size_t"]}
_INTEGER_WORDS = ("signed", "unsigned", "char", "short", "long", "int")
_COMPLEX_WORDS = ("_Complex", "complex", "__complex__")
TYPE_WORDS = frozenset({*_NAMED, *_INTEGER_WORDS, *_COMPLEX_WORDS, "float", "double"})


def type_named(words: Sequence[str]) -> CType | None:
    """The type that these words spell, or None if tunewell cannot pass it. Other words are passed over."""
    if real := next((word for word in words if word in ("float", "double")), None):
        bits = 32 if real == "float" else 64
        if "long" in words:
            return None
        if not any(word in _COMPLEX_WORDS for word in words):
            return CType(real, f"float{bits}")
        return CType(f"std::complex<{real}>" if "<" in words else f"{real} _Complex", f"complex{2 * bits}")
    if named := next((_NAMED[word] for word in words if word in _NAMED), None):
        return named
    if not (integer := [word for word in words if word in _INTEGER_WORDS]) or "__int128" in words:
        return None
    widths = {"char": 8, "short": 16, "long": 64 if integer.count("long") > 1 else _LONG}
    bits = next((widths[word] for word in integer if word in widths), 32)
    return CType(" ".join(integer), f"{'u' if 'unsigned' in integer else ''}int{bits}")


def type_holding(dtype: str) -> CType | None:
    words = {
        "float32": "float",
        "float64": "double",
        "float16": "_Float16",
        "bfloat16": "__bf16",
        "complex64": "float _Complex",
        "complex128": "double _Complex",
        "bool": "bool",
    }
    return type_named(words.get(dtype, f"{dtype}_t").split())


class Argument(NamedTuple):
    name: str
    type: CType | None  # None if the source leaves it open.
    alias: str  # What the source calls an open type, such as `T`.
    is_array: bool = False
    is_output: bool = False
    is_opaque: bool = False  # It points to a struct, a vector or a row, which no dtype spells.
    is_local: bool = False  # It points to OpenCL's local memory, which the launch provides.
    lanes: int = 1  # of a GPU's vector type
    is_record: bool = False  # It is a struct by value, and `alias` spells its type.
    extents: tuple[str, ...] = ()  # As C expressions, the slowest axis first. One that is left out is empty.
    rank: int = 0  # Of a Fortran array of assumed shape, which the kernel is told.
    is_required: bool = False  # It is a Fortran array that is not `optional`.


class Prototype(NamedTuple):
    arguments: tuple[Argument, ...]
    result: Argument
    written: tuple[str, ...] = ()  # The result's type and each argument, as a `signature` would have them.

    def signature(self, entry: str) -> str:
        """The keyword argument that declares it, for a message."""
        result, *arguments = self.written
        return f'signature="{result} {name_in(entry)}({", ".join(arguments) or "void"})"'

    def with_stand_in(self, unknown: Sequence[Argument], kind: str, entry: str) -> str:
        """The remedy for numbers whose type is not known."""
        names, everyone = {each.name for each in unknown}, (self.result, *self.arguments)
        written = [
            text if each.name not in names else kind if each is self.result else f"{kind} {each.name}"
            for each, text in zip(everyone, self.written, strict=True)
        ]
        signature = self._replace(written=tuple(written)).signature(entry)
        return f"Pass {signature}, with the real type in place of `{kind}` if it is another."


class Unreadable(Error):
    """The prototype cannot be used as it stands. It may be, once a preprocessor has been over the source."""


class NotFound(Unreadable):
    """The source has no such function, or is too faulty to tell."""


class Declaration(NamedTuple):
    head: list[str]  # What stands before the name.
    inner: list[str]  # What is between its brackets.
    has_body: bool
    scope: str  # The namespaces and classes around it, as `::outer::inner`.


def read_prototype(
    entry: str, texts: Sequence[str], defines: Iterable[str], tuned: Collection[str]
) -> Prototype:
    """`entry`'s prototype in `texts`, which have no comments. The macros in `tuned` stay unknown."""
    name, given = name_in(entry), _read_entry(entry)[1]
    found, aliases = declarations_of(entry, texts), _aliases(texts, defines, tuned)
    prototypes = [_parse(each.head, each.inner, given, aliases, name) for each in found]
    forms = {
        (each.result, *(one._replace(extents=()) for one in each.arguments)): each for each in prototypes
    }
    if len(forms) > 1:
        choices = " or ".join(each.signature(entry) for each in forms.values())
        raise Unreadable(f"The source declares {name!r} in several ways. Say which is meant, with {choices}.")
    return prototypes[0]


def declarations_of(entry: str, texts: Sequence[str]) -> list[Declaration]:
    """Those that `entry` may mean. Raises `NotFound` if there are none."""
    *scopes, name = _read_entry(entry)[0]
    scope = "".join(f"::{each}" for each in scopes)
    code = [_without_directives(text) for text in texts]
    found = [each for text in code if name in text for each in _declarations(name, _tokens(text))]
    if not found:
        defined = [each for text in code for each in re.findall(r"[\w*]\s*\b(\w+)\s*\([^;{}]*\)\s*\{", text)]
        defined = [each for each in defined if each not in ("if", "for", "while", "switch")]
        raise NotFound(
            f"The source has no function {name!r} that can be read. Name it with `entry=`. "
            f"{did_you_mean(name, defined) + ' ' if defined else ''}If a macro declares it: {_remedy(name)}"
        )
    found = [each for each in found if each.scope == scope] or found
    return [each for each in found if each.has_body] or found


def has_directive_inside(entry: str, texts: Sequence[str]) -> bool:
    """Whether an `#if` or the like stands among the function's arguments."""
    name = re.escape(name_in(entry))
    return any("\n#" in text and re.search(rf"\b{name}\s?\([^;{{)]*\n#", text) for text in texts)


def name_in(entry: str) -> str:
    return _read_entry(entry)[0][-1]


def _remedy(name: str = "f") -> str:
    return f'Pass a plain prototype, such as signature="void {name}(long n, const float *x, float *y)".'


def _read_entry(entry: str) -> tuple[list[str], list[list[str]]]:
    """The names in `a::b<1>::f<float, 2>`, and the function's own template arguments."""
    tokens, names, at = _tokens(entry), [], 0
    given: list[list[str]] = []
    while at < len(tokens):
        if tokens[at] == "<":
            end = _end_of(tokens, at)
            given, at = _split(tokens[at + 1 : end]), end
        elif tokens[at] != "::":
            names.append(tokens[at])
            given = []
        at += 1
    return names or [entry], given


def read_signature(
    signature: str, texts: Sequence[str], defines: Iterable[str], tuned: Collection[str]
) -> Prototype:
    tokens = _tokens(signature.strip().rstrip(";"))
    if "(" not in tokens or _end_of(tokens, start := tokens.index("(")) != len(tokens) - 1:
        raise Error(f"The signature {signature!r} is not a prototype. {_remedy()}")
    head = tokens[:start] if start and tokens[start - 1] in TYPE_WORDS else tokens[: max(start - 1, 0)]
    name = tokens[len(head)] if len(head) < start else "f"
    return _parse(head or ["void"], tokens[start + 1 : -1], [], _aliases(texts, defines, tuned), name)


def _found(pattern: str, text: str, *words: str) -> list[Any]:
    """All matches of a pattern that needs one of `words`. Without those, it is not even compiled."""
    return re.findall(pattern, text) if any(word in text for word in words) else []


def _without_directives(text: str) -> str:
    return re.sub(r"(?m)^#.*", "", text) if "#" in text else text


def _tokens(text: str) -> list[str]:
    """Without attributes, which say nothing about how a function is called."""
    tokens, kept, at = _TOKEN.findall(text), [], 0
    while at < len(tokens):
        if tokens[at] in _ATTRIBUTES + _ATTRIBUTES_OF_KERNELS and tokens[at + 1 : at + 2] == ["("]:
            end = _end_of(tokens, at + 1)
            kept += (
                ["vector"]
                if {"vector_size", "__vector_size__", "ext_vector_type"} & {*tokens[at:end]}
                else []
            )
            at = end
        elif tokens[at : at + 2] == ["[", "["]:
            at = _end_of(tokens, at)
        else:
            kept.append(tokens[at])
        at += 1
    return kept


def _end_of(tokens: Sequence[str], start: int) -> int:
    """Where the bracket at `start` closes, or past the end if it never does."""
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] == tokens[start]) - (tokens[at] == _CLOSER[tokens[start]])
        if not depth:
            return at
    return len(tokens)


def _split(tokens: Sequence[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    at = 0
    while at < len(tokens):
        end = _end_of(tokens, at) if tokens[at] in _CLOSER else at
        end = at if end == len(tokens) else end
        if tokens[at] == ",":
            parts.append([])
        else:
            parts[-1] += tokens[at : end + 1]
        at = end + 1
    return [part for part in parts if part]


def _declarations(name: str, tokens: list[str]) -> Iterable[Declaration]:
    scopes: list[str] = []
    for at in range(len(tokens) - 1):
        if tokens[at] == "{":
            before = " ".join(tokens[max(at - 12, 0) : at])
            opener = _found(r"(?:namespace|struct|class) ([\w :]+?)(?: : [^{};]*)?$", before, *_SCOPES)
            scopes.append(f"::{opener[0].replace(' ', '')}" if opener else "")
        elif tokens[at] == "}":
            del scopes[-1:]
        if tokens[at] != name or tokens[at + 1] != "(":
            continue
        start, end = at, _end_of(tokens, at + 1)
        while start and tokens[start - 1] not in ";{}":
            start -= 1
        stop = next((after for after in range(end + 1, len(tokens)) if tokens[after] in ";{})"), None)
        head = tokens[start:at]
        head = head[2:] if head[:2] == ["public", ":"] else head
        plain_head = (
            head[_end_of(head, head.index("<")) + 1 :] if head[:1] == ["template"] and "<" in head else head
        )
        if stop is None or not plain_head or {"=", "return", "else", "?", ".", "->", "do"} & {*plain_head}:
            continue
        tail = tokens[end + 1 : stop]
        if (
            tokens[stop] in "{;"
            and re.fullmatch(r"[\w*&>]+", head[-1])
            and head.count("(") == head.count(")")
        ):
            result = tail[tail.index("->") + 1 :] if "->" in tail else []
            yield Declaration(head + result, tokens[at + 2 : end], tokens[stop] == "{", "".join(scopes))


def _aliases(texts: Sequence[str], defines: Iterable[str], tuned: Collection[str]) -> dict[str, list[str]]:
    """Typedefs and macros that have one meaning. One with several, under `#if`, is left open."""
    meanings: dict[str, set[str]] = {}
    for text in texts:
        for name, meaning in _found(r"(?m)^# ?define (\w+)(?: (.*))?$", text, "define"):
            meanings.setdefault(name, set()).add(meaning)
        for name, meaning in _found(r"\busing (\w+) ?= ?([^;]+);", text, "using"):
            meanings.setdefault(name, set()).add(meaning)
        for kind, body in _found(TYPEDEF, text, "typedef"):
            words = _before("[", tokens := _tokens(body))
            if names := [word for word in words if word.isidentifier() and word != "vector"]:
                # Extents come first, so that those of an array of arrays expand with the slowest axis first.
                meaning = " ".join(
                    [*tokens[len(words) :], kind, *(word for word in words if word != names[-1])]
                )
                meanings.setdefault(names[-1], set()).add(
                    f"{meaning} {names[-1]}" if kind == "enum" else meaning
                )
        for name in _found(r"\b(?:struct|class) (\w+)\s?[{:]", text, *_SCOPES):
            meanings.setdefault(name, set()).add("struct")
    for define in defines:
        name, _, meaning = define.partition("=")
        meanings[name] = {meaning}
    return {
        name: _tokens(next(iter(found)))
        for name, found in meanings.items()
        if len(found) == 1 and name not in tuned and name not in TYPE_WORDS
    }


def _parse(
    head: list[str], inner: list[str], given: list[list[str]], aliases: Mapping[str, list[str]], where: str
) -> Prototype:
    aliases = dict(aliases)
    if head[:2] == ["template", "<"]:
        end = _end_of(head, 1)
        for position, parameter in enumerate(_split(head[2:end])):
            declared, default = _before("=", parameter), parameter[len(_before("=", parameter)) + 1 :]
            name = declared[-1] if declared else ""
            meaning = given[position] if position < len(given) else default
            if meaning in ([], [name]):
                aliases.pop(name, None)
            else:
                aliases[name] = meaning
        head = head[end + 1 :]
    parts = [] if inner == ["void"] else _split(inner)
    if len(parts) > MOST_ARGUMENTS:
        raise Error(
            f"{where} has {len(parts)} arguments, and the most is {MOST_ARGUMENTS}. Pass some in an array."
        )
    # A default value is dropped. An `=` after a bracket is part of a comparison in an extent.
    parts = [_before("=", part) if "=" in _before("[", part) or part[-1] != "]" else part for part in parts]
    arguments = [_argument(part, at, aliases) for at, part in enumerate(parts)]
    words = _expanded([word for word in head if word != "auto"], aliases)
    result = Argument("return", type_named(words), _alias(words))
    is_number = {"*", "struct", "vector"}.isdisjoint(words) and bool(result.type or result.alias)
    returned = _spelt([word for word in words if word in TYPE_WORDS]) if result.type else result.alias
    written = [_spelt(part) if each else _nearest(part) for part, each in zip(parts, arguments, strict=True)]
    prototype = Prototype(
        tuple(filter(None, arguments)), result, (returned if is_number else "void", *filter(None, written))
    )
    if None in arguments:
        raise Unreadable(
            f"The argument `{_spelt(parts[arguments.index(None)])}` of {where} cannot be passed. Arguments "
            "must be numbers, plain structs, or pointers to arrays. Wrap the function in one that takes "
            "those, and name that with `entry=`. Or, where the compiler can convert what stands in for it, "
            f"pass {prototype.signature(where)}."
        )
    if not is_number:
        raise Unreadable(
            f"What {where} returns cannot be used: it must be nothing or a number. To ignore it, pass "
            f"{prototype.signature(where)}."
        )
    return prototype


def _spelt(tokens: Sequence[str]) -> str:
    return re.sub(r" ?(::|[\[(<]) ?| (?=[\]),>])|(?<=\*) ", r"\1", " ".join(tokens))


def _nearest(tokens: list[str]) -> str:
    """For an argument that cannot be passed: one that can, and that C would convert to it."""
    declarator = _before("[", _before(")", tokens))
    if not (names := [word for word in declarator if word.isidentifier()]):
        return ""  # It is `...`.
    name = "" if names[-1] in TYPE_WORDS else names[-1]
    kind = "void *" if {"*", "[", "("} & {*tokens} else "long " if "__int128" in tokens else "double "
    return (kind + name).strip()


def _argument(tokens: list[str], position: int, aliases: Mapping[str, list[str]]) -> Argument | None:
    """None if it cannot be passed."""
    declarator = [word for word in _before("[", tokens) if word not in "()"]
    names = [word for word in declarator if word.isidentifier() and word not in _NOISE]
    is_named = len(names) > 1 and names[-1] not in TYPE_WORDS
    name = names[-1] if is_named else f"arg{position}"
    words = _expanded([word for word in declarator if not is_named or word != name], aliases)
    extents = _extents(tokens, aliases)
    while "[" in words:  # The type is an array's, through a typedef.
        start = words.index("[")
        end = _end_of(words, start) + 1
        extents += _extents(words[start:end], {})
        del words[start:end]
    pointee = _before("*", words)
    stars, brackets = words.count("*"), len(extents)
    is_rows = brackets > 1 or (
        brackets > 0 and ("(" in _before("[", tokens) or (stars > 0 and "[" not in tokens))
    )
    is_array = bool(stars or brackets)
    is_aggregate = bool({"struct", "union", "vector"} & {*pointee})
    kind = None if {"struct", "union"} & {*pointee} else type_named(pointee)
    if register := _found(r"^__m\d+(\w*)$", _alias(pointee), "__m"):  # x86's vector types
        is_aggregate, kind = True, type_holding({"": "float32", "d": "float64"}.get(register[0], ""))
    lanes = next((int(word) for word in pointee if word.isdecimal()), 1) if "vector" in pointee else 1
    if not is_array and lanes == 2 and kind and kind.dtype in ("float32", "float64"):  # A GPU's float2
        is_aggregate, kind, lanes = False, type_named([kind.spelling, "_Complex"]), 1
    is_record = not is_array and "struct" in pointee
    if (
        "..." in tokens
        or stars + bool(brackets and not is_rows) > 1
        or ("(" in _before("[", tokens) and not brackets)
        or ("&" in words and "const" not in words)
        or not (kind or is_aggregate or _alias(pointee))
        or (is_aggregate and not is_array and not is_record)
        or (not is_array and kind == VOID)
    ):
        return None
    if is_record:
        spelling = [word for word in declarator[: -1 if is_named else None] if word not in _QUALIFIERS]
        return Argument(name, None, _spelt(spelling), is_record=True)
    is_opaque = is_rows or is_aggregate or kind == VOID
    alias = (
        ""
        if kind and kind != VOID and not is_aggregate
        else _alias(_expanded(_before("*", declarator[:-1]), {}) if is_aggregate else pointee)
    )
    is_output, is_local = is_array and "const" not in pointee, "__local" in pointee
    kind = None if kind == VOID else kind
    argument = Argument(name, kind, alias, is_array, is_output, is_opaque, is_local, lanes)
    if {*extents} == {":"}:
        return argument._replace(is_opaque=False, rank=len(extents))
    extents = ("", *extents) if stars and brackets else extents  # A pointer to rows
    # No dtype tells how many of an array's elements make one struct, so those extents cannot be checked.
    return argument if is_aggregate or extents == ("",) else argument._replace(extents=extents)


def _extents(tokens: list[str], aliases: Mapping[str, list[str]]) -> tuple[str, ...]:
    extents, at = [], len(_before("[", tokens))
    while tokens[at : at + 1] == ["["]:
        end = _end_of(tokens, at)
        words = [word for word in _expanded(tokens[at + 1 : end], aliases) if word not in _NOISE]
        extents.append(" ".join(words))
        at = end + 1
    return tuple(extents)


def _before(mark: str, tokens: list[str]) -> list[str]:
    return tokens[: tokens.index(mark)] if mark in tokens else tokens


def _expanded(words: Sequence[str], aliases: Mapping[str, list[str]], depth: int = 0) -> list[str]:
    expanded: list[str] = []
    for word in words:
        if word in aliases and depth < _DEEPEST_ALIAS:
            rest = {name: meaning for name, meaning in aliases.items() if name != word}
            inner = _expanded(aliases[word], rest, depth + 1)
            # In `const pointer_t p` it is the pointer that is constant, not its target.
            expanded = [each for each in expanded if each != "const" or "*" not in inner] + inner
        else:
            expanded.append(word)
        if len(expanded) > 1000:
            raise Error(f"The macros in a prototype expand to over 1,000 words. {_remedy()}")
    return expanded


def _alias(words: Sequence[str]) -> str:
    names = [word for word in words if word.isidentifier() and word not in _NOISE and word not in TYPE_WORDS]
    return " ".join(names[-2:] if names[-2:-1] in (["enum"], ["struct"]) else names[-1:])
