"""One config's PTX or assembly, split into named functions, and the resources that it and the log show."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tunewell.core.state import lazy, once
from tunewell.toolchain.commands import compiling_file, run_command

INDIRECT = "(through a pointer)"

_SYMBOL = r"[A-Za-z_$][\w$.]*"
_PTX_FUNCTION = rf"(?ms)^[^\n/]*?\.(?:entry|func)\s+(?:\([^)]*\)\s*)?({_SYMBOL})[^;{{]*?^\{{$(.*?)^\}}$"
_PTX_CALL = r"(?:@\S+\s+)?call(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?([%\w$.]+)"
_CALL = r"(?:callq?|bl|blr|blra\w*|jal|tail)\s"
_JUMP = r"(?:j[a-z]+|b|b\.\w+)\s"  # A tail call, if it goes to a function.

PARENTHESES = r"\([^()]*\)"

_VECTOR_REGISTER = r"\b[xyz]mm(\d+)|\b[vz](\d+)\.|[ ,][qds](\d+)\b"  # x86, then Arm
_ADDRESSES = r"(?m)^\s*\.(?:quad|xword|(?:global|const) .*=)(.*)"  # In data.
_REGISTER_BYTES = 4  # on a GPU

_ELF = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian
_SECTION_TABLE = struct.Struct("<40xQ10xHH2x")  # Its offset, the size of an entry, and their count.


class Routine(NamedTuple):
    instructions: list[str]
    callees: list[str]
    text: str  # With its comments and directives.

    @property
    def mentioned(self) -> list[str]:
        return re.findall(_SYMBOL, "\n".join(self.instructions))


def is_ptx(assembly: str) -> bool:
    return re.search(r"(?m)^\.target sm_", assembly) is not None


def is_amdgpu(assembly: str) -> bool:
    return ".amdgcn_target" in assembly


def functions_in(assembly: str) -> dict[str, Routine]:
    return dict(_of_ptx(assembly) if is_ptx(assembly) else _of_gnu(assembly))


def reached(functions: Mapping[str, Routine], entry: str) -> dict[str, Routine]:
    """`entry`, and all that it calls or takes the address of, however deep. Without one, all."""
    if entry not in functions:
        return dict(functions)
    order, seen = [entry], {entry}
    for symbol in order:
        found = [each for each in dict.fromkeys(functions[symbol].mentioned) if each in functions]
        order += [each for each in found if each not in seen]
        seen.update(found)
    return {symbol: functions[symbol] for symbol in order}


def _of_ptx(assembly: str) -> Iterator[tuple[str, Routine]]:
    for symbol, text in re.findall(_PTX_FUNCTION, assembly):
        statements = re.sub(r"(?m)//.*|^[\w$]+:|^\s*\.loc\b.*|^\s*[{}]", "", text).split(";")
        instructions = [
            " ".join(words) for each in statements if (words := each.split()) and words[0][0] != "."
        ]
        calls = [call[1] for each in instructions if (call := re.match(_PTX_CALL, each))]
        yield symbol, Routine(instructions, [INDIRECT if each[0] == "%" else each for each in calls], text)


def _of_gnu(assembly: str) -> Iterator[tuple[str, Routine]]:
    data = set(re.findall(rf"\.type\s+({_SYMBOL}),\s*[@%](?!function)", assembly))
    # Mach-O has no `.type`, and its local labels begin with L, not with a dot.
    local = "" if ".type" in assembly else "(?![Ll])"
    parts = re.split(rf"(?m)^{local}({_SYMBOL}):", assembly.partition(".amdgpu_metadata")[0])
    texts = {
        symbol: text for symbol, text in zip(parts[1::2], parts[2::2], strict=True) if symbol not in data
    }
    on_gpu = is_amdgpu(assembly)
    for symbol, text in texts.items():
        lines = re.sub(r"(?m)(?:^|\s)(?:#+\s|;|//).*", "", text).splitlines()
        instructions = [" ".join(line.split()) for line in lines if re.match(r"\s+[a-z{]", line)]
        if instructions:
            calls = _amdgpu_calls(instructions, data) if on_gpu else _cpu_calls(instructions)
            yield symbol, Routine(instructions, list(calls), text)
    # gcc folds functions that are the same into one.
    for alias, symbol in re.findall(rf"(?m)^\s+\.set\s+({_SYMBOL}),\s*({_SYMBOL})$", assembly):
        if symbol in texts and not on_gpu:
            yield alias, Routine([f"jmp {symbol}"], [], "")


def _cpu_calls(instructions: list[str]) -> Iterator[str]:
    for each in instructions:
        is_call, target = re.match(_CALL, each), re.search(rf"\s\*?({_SYMBOL})(?:@\w+(?:\(%rip\))?)?$", each)
        if is_call:
            yield target[1] if target and not each.startswith("blr") else INDIRECT
        elif target and re.match(_JUMP, each) and not re.match(r"LBB|L\d", target[1]):
            # The rarely used part of a function has a symbol of its own.
            yield from [] if ".cold" in target[1] else [target[1]]


def _amdgpu_calls(instructions: list[str], data: set[str]) -> Iterator[str]:
    """A callee's address is put in registers, perhaps long before the call."""
    text = "\n".join(instructions)
    addresses = re.findall(rf"(?<![\w.])({_SYMBOL})@(?:gotpc)?rel(?:32@lo|64)", text)
    callees = [each for each in addresses if each not in data]
    yield from callees or [INDIRECT] * ("s_swappc" in text)


def plain_name(symbol: str) -> str:
    """`ns::square` for `_ZN2ns6squareIfEET_S1_`, and `square` for gcc's clone `square.constprop.0`."""
    mangled = re.match(r"_?(_Z\w+)", symbol)
    if not mangled or not (name := _demangled(mangled[1])):
        return symbol.partition(".")[0] if re.match(r"\w", symbol) else symbol
    name = re.sub(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::|\[abi:\w+\]", "", name)
    name, count = re.sub(r"\boperator(?:\(\)|[^\w(]+?(?= ?<\w|\())", "operator", name), 1
    while count:
        name, count = re.subn(rf"{PARENTHESES}|<[^<>]*>", "", name)
    return re.sub(r"( const| volatile| &+)+$", "", name).split()[-1]


def _demangled(symbol: str) -> str:
    library = _cpp_library()
    if not library or not (text := library.__cxa_demangle(symbol.encode(), None, None, None)):
        return ""
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


@once
def _cpp_library() -> ctypes.CDLL | None:
    """NumPy needs one too, so it is there."""
    for name in "libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib":
        try:
            library = ctypes.CDLL(name)
            library.__cxa_demangle.restype = ctypes.c_void_p
        except (OSError, AttributeError):
            continue
        return library
    return None


class Output:
    """What a compiler made of one config. Only what `entry`, the kernel's symbol, can reach counts.

    `assembly` is empty if the driver shows none. `shared_memory` is the driver's own figure, if it has one.
    """

    def __init__(self, assembly: str, entry: str, log: str, shared_memory: int | None = None) -> None:
        self.assembly, self._entry, self.log, self._shared_memory = assembly, entry, log, shared_memory

    @lazy
    def _all(self) -> dict[str, Routine]:
        return functions_in(self.assembly)

    @lazy
    def _functions(self) -> list[Routine]:
        return list(reached(self._all, self._entry).values())

    @lazy
    def calls(self) -> list[str]:
        """The names of the functions that are called out of line."""
        symbols = {symbol for each in self._functions for symbol in each.callees}
        if INDIRECT in symbols:  # It may go to any function whose address is taken.
            taken = re.findall(r"[\w$.]+", " ".join(re.findall(_ADDRESSES, self.assembly)))
            taken += [symbol for each in self._functions for symbol in each.mentioned]
            symbols |= (self._all.keys() & taken) - {self._entry}
        return sorted(set(map(plain_name, symbols)))

    @lazy
    def instructions(self) -> list[str]:
        return [line for each in self._functions for line in each.instructions]

    @lazy
    def operations(self) -> list[str]:
        """The code without its operands, whose numbering changes for no reason."""
        return [re.sub(r"^@\S+ ", "", line).partition(" ")[0] for line in self.instructions]

    def resources(self) -> dict[str, Any]:
        """Sizes are in bytes. What the compiler does not tell is None."""
        read = (
            self._of_cuda
            if is_ptx(self.assembly)
            else self._of_amdgpu
            if is_amdgpu(self.assembly)
            else self._of_cpu
        )
        registers, spills, shared = read() if self.assembly else (None, None, None)
        shared_memory = shared if self._shared_memory is None else self._shared_memory
        calls = self.calls if self.assembly else None
        return {"registers": registers, "spills": spills, "shared_memory": shared_memory, "calls": calls}

    def _of_cuda(self) -> tuple[int | None, int | None, int | None]:
        """PTX has no real registers, so these are the words of ptxas."""
        reports = self.log.split("Compiling entry function ")[1:]
        report = next((each for each in reports if each.startswith(f"'{self._entry}'")), "")
        if not (used := re.search(r"Used (\d+) registers.*", report)):
            return None, None, None
        shared = re.search(r"(\d+) bytes smem", used[0])
        spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
        return int(used[1]), spills, int(shared[1]) if shared else 0

    def _of_amdgpu(self) -> tuple[int | None, int | None, int | None]:
        kernels = re.split(r"(?m)^  - ", self.assembly.partition(".amdgpu_metadata")[2])
        own = next(
            (each for each in kernels if re.search(rf"\.symbol:\s+{re.escape(self._entry)}\.kd", each)), ""
        )
        counts = {name: int(count) for name, count in re.findall(r"\.(\w+):\s+(\d+)\n", own)}
        if not counts:
            return None, None, None
        spills = _REGISTER_BYTES * (counts.get("vgpr_spill_count", 0) + counts.get("sgpr_spill_count", 0))
        return counts.get("vgpr_count"), spills, counts.get("group_segment_fixed_size")

    def _of_cpu(self) -> tuple[int | None, int | None, int | None]:
        code = "\n".join(self.instructions)
        registers = {"".join(numbers) for numbers in re.findall(_VECTOR_REGISTER, code)}
        if not re.search(r"(?m)^\s+\.text", self.assembly):  # Disassembled, so with no remarks.
            return len(registers), None, 0
        spills = [re.findall(r"(\d+)-byte (?:Folded )?Spill", each.text) for each in self._functions]
        return len(registers), sum(int(size) for sizes in spills for size in sizes), 0


def code_in(image: bytes, kernel: str, seconds: float) -> tuple[str, str]:
    """The assembly and the kernel's symbol in an OpenCL program's binary, whose form is the driver's own.

    That is NVIDIA's PTX, or PoCL's machine code if objdump is installed.
    """
    if b"\0" not in image.rstrip(b"\0") and is_ptx(text := image.rstrip(b"\0").decode(errors="replace")):
        return text, kernel
    entries = f"_pocl_kernel_{kernel}", f"_pocl_kernel_{kernel}_workgroup"  # Its body, and its caller.
    for start in re.finditer(_ELF, image) if entries[1].encode() in image else ():
        if len(rest := image[start.start() :]) >= _SECTION_TABLE.size:
            offset, size, count = _SECTION_TABLE.unpack_from(rest)
            assembly = _disassembled(rest[: offset + size * count], seconds)
            if entry := next((each for each in entries if f"\n{each}:" in assembly), None):
                return assembly, entry
    return "", kernel


def _disassembled(library: bytes, seconds: float) -> str:
    """In the compiler's way of writing, with jumps inside a function as local labels."""
    with compiling_file("", "so") as (scratch, path):
        with open(path, "wb") as file:
            file.write(library)
        options = "--disassemble", "--section=.text", "--no-show-raw-insn", "--no-addresses"
        text = run_command(["objdump", *options, path], seconds, scratch).output.partition(".text:\n")[2]
    return re.sub(r"<([^<>]+)>", lambda place: f".{place[1]}" if "+" in place[1] else place[1], text)
