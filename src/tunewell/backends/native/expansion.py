"""Reads a prototype through the preprocessor, where macros or conditionals decide what it is."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tunewell.backends.native.prototype import (
    TYPEDEF,
    Argument,
    CType,
    Prototype,
    Unreadable,
    declarations_of,
    has_directive_inside,
    name_in,
    read_prototype,
)
from tunewell.backends.native.source import SourceText
from tunewell.core.errors import refuse_newer
from tunewell.toolchain.commands import compiling_file, run_command, write_text
from tunewell.toolchain.compiler import Compiler
from tunewell.toolchain.inputs import bare

FORMAT, VERSION = "tunewell-prototype", 1

_PROBE, _ENTRY = "tunewell_probe", "tunewell_entry_is"
# What the host's preprocessor is told, so that it takes the branches that a GPU's compiler would.
_PREDEFINED = {
    "opencl": ("__OPENCL_VERSION__=120", "__OPENCL_C_VERSION__=120"),
    "cuda": ("__CUDACC__", "__cplusplus=201703L"),
    "hip": ("__HIPCC__", "__HIP__", "__HIP_PLATFORM_AMD__", "__cplusplus=201703L"),
}
_OF_THE_DEVICE = r"\b(?:_\w+|(?:cl|CL)_\w+|(?:CUDA|CUDART|HIP)_VERSION\w*|FP_FAST_FMAF?)\b"

Preprocess = Callable[[str], str]  # From lines that follow the source to the whole, preprocessed.


def encoded(prototype: Prototype) -> bytes:
    arguments = [each._asdict() for each in (prototype.result, *prototype.arguments)]
    fields = {"format": FORMAT, "version": VERSION, "arguments": arguments, "written": prototype.written}
    return json.dumps(fields).encode()


def decoded(data: bytes) -> Prototype:
    fields = json.loads(data)
    refuse_newer("A kept prototype", "the prototype format", fields["version"], VERSION)
    result, *arguments = (
        Argument(**each | {"type": each["type"] and CType(*each["type"]), "extents": tuple(each["extents"])})
        for each in fields["arguments"]
    )
    return Prototype(tuple(arguments), result, tuple(fields["written"]))


def read_expanded(
    entry: str, texts: Sequence[str], prelude: str, varying: Collection[str], preprocess: Preprocess
) -> Prototype:
    """`entry`'s prototype once `texts` are preprocessed. The `varying` types and macros stay as names.

    The preprocessor would put one config's values in for those. So a copy of the declaration follows the
    source, after they have been undefined.
    """
    lines = [*(f"#undef {name}" for name in sorted(varying)), f"{_ENTRY} {entry};"]
    copy = _copy_of_declaration(entry, texts) if varying else ""
    code = re.sub(r"(?m)^#.*", "", bare(preprocess("\n".join(["", *lines, copy, ""]))))
    code, is_whole, rest = code.rpartition(_ENTRY)
    if not is_whole:
        raise Unreadable(f"The preprocessor gave up on the source of {name_in(entry)}.")
    entry, _, copy = rest.strip().partition(";")
    if copy.strip():
        try:
            probe = re.sub(rf"^.*\b{re.escape(name_in(entry))}\b", _PROBE, entry)
            return read_prototype(probe, [code, copy, prelude], (), varying)
        except Unreadable:
            pass  # Its macros may have been undefined since.
    prototype = read_prototype(entry, [code, prelude], (), varying)
    arguments = (each._replace(extents=()) if varying else each for each in prototype.arguments)
    return prototype._replace(arguments=tuple(arguments))


def _copy_of_declaration(entry: str, texts: Sequence[str]) -> str:
    """Empty unless the source has just one, written out with no directive inside."""
    try:
        found = {(" ".join(each.head), " ".join(each.inner)) for each in declarations_of(entry, texts)}
    except Unreadable:
        return ""
    if len(found) > 1 or has_directive_inside(entry, texts):
        return ""
    head, inner = found.pop()
    return f"{head} {_PROBE}({inner}) {{}}"


def varying_names(texts: Sequence[str], unknown: Collection[str], has_constants: bool) -> set[str]:
    """`unknown`, and the macros and typedefs whose meaning depends on those.

    With `has_constants`, any macro that the source tests and does not itself settle may be one of them.
    """
    definitions = [each for text in texts for each in _definitions(text)]
    varying = set(unknown)
    if has_constants:
        settled = {name for name, _, tested in definitions if name not in tested}
        varying |= {word for _, _, tested in definitions for word in tested if word[0] != "_"} - settled
    while more := {name for name, body, tested in definitions if varying & (body | tested)} - varying:
        varying |= more
    return varying


def _definitions(text: str) -> Iterator[tuple[str, set[str], set[str]]]:
    """Each macro and typedef, with the words in it and those of the conditions that it stands under."""
    conditions: list[set[str]] = []
    for block in re.split(r"(?m)^(?=# ?(?:if|el|endif))", text):
        if opening := re.match(r"# ?(if|el|endif)\w*(.*)", block):
            words = set(re.findall(r"\b[A-Za-z_]\w*", opening[2])) - {"defined"}
            # A guard against a second inclusion chooses nothing.
            if re.match(r"# ?ifndef (\w+)\n# ?define \1(?: 1)?\n.|# ?ifndef \w+_H_*\n", block):
                words = set()
            earlier = conditions.pop() if opening[1] != "if" and conditions else set()
            conditions += [] if opening[1] == "endif" else [earlier | words]
        tested = set().union(*conditions)
        # A macro with arguments is expanded wherever it is used, so only its use can vary.
        named = re.findall(r"(?m)^# ?define (\w+)(?: (.*))?$", block) + re.findall(
            r"\busing (\w+) ?=([^;]+)", block
        )
        for _, body in re.findall(TYPEDEF, block):
            named += [(name, body) for name in re.findall(r"(\w+)\s?(?:\[.*|__attribute__.*)?$", body)[:1]]
        yield from ((name, set(re.findall(r"\w+", body)) - {name}, tested) for name, body in named)


def undecidable_names(text: SourceText) -> set[str]:
    """The macros that a GPU source tests, and that only its own compiler or device could tell."""
    code = "\n".join(text.bare_texts)
    tested = re.findall(_OF_THE_DEVICE, "\n".join(re.findall(r"(?m)^# ?(?:if|elif).*", code)))
    known = [each.partition("=")[0] for names in _PREDEFINED.values() for each in names]
    return {*tested} - {*known, *re.findall(r"(?m)^# ?define (\w+)", code)}


def settled_types(entry: str, text: SourceText, prelude: str, preprocess: Preprocess) -> dict[str, Any]:
    """Each argument's dtype and lanes under one config's macros. What cannot be told is left out."""
    undecidable = varying_names(text.bare_texts, undecidable_names(text), False)
    try:
        prototype = read_expanded(entry, text.bare_texts, prelude, undecidable, preprocess)
    except Unreadable:
        return {}
    return {each.name: [each.type.dtype, each.lanes] for each in prototype.arguments if each.type}


def preprocessed_for_gpu(host: Compiler, text: SourceText, unit: str, seconds: float) -> str:
    """NVRTC and OpenCL's drivers cannot stop after preprocessing, so the host's compiler does it.

    It lacks the vendor's headers, so empty files stand in for them.
    """
    with compiling_file(unit, "c") as (scratch, source):
        stand_ins = os.path.join(scratch, "include")
        for name in text.headers.wanted:
            if re.fullmatch(r"(?:\w[\w.+-]*/)*\w[\w.+-]*", name):
                os.makedirs(os.path.dirname(path := os.path.join(stand_ins, name)), exist_ok=True)
                write_text(path, "")
        kinds = "-D", "-U", "-I", "-iquote", "-isystem", "-include"
        own = [flag + value for flag, value in text.flags.pairs if flag in kinds]
        folders = f"-I{text.folder}", f"-idirafter{stand_ins}"
        macros = (f"-D{each}" for each in _PREDEFINED[text.dialect])
        command = [*host.command, "-E", "-P", "-w", "-undef", "-nostdinc", *macros, *own, *folders, source]
        return run_command(command, seconds, scratch).output
