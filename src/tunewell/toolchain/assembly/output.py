"""One config's assembly and the compiler's log, and the resources that they show."""

from __future__ import annotations

import re
import struct
from typing import Any

from tunewell.core.state import lazy
from tunewell.toolchain.assembly.functions import (
    INDIRECT,
    Routine,
    functions_in,
    is_amdgpu,
    is_ptx,
    plain_name,
    reached,
)
from tunewell.toolchain.commands import compiling_file, run_command

_VECTOR_REGISTER = r"\b[xyz]mm(\d+)|\b[vz](\d+)\.|[ ,][qds](\d+)\b"  # x86, then Arm
_ADDRESSES = r"(?m)^\s*\.(?:quad|xword|(?:global|const) .*=)(.*)"  # In data.
_REGISTER_BYTES = 4  # on a GPU

_ELF = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian
_SECTION_TABLE = struct.Struct("<40xQ10xHH2x")  # Its offset, the size of an entry, and their count.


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
    def operations(self) -> list[str]:
        """The code without its operands, whose numbering changes for no reason."""
        instructions = (line for each in self._functions for line in each.instructions)
        return [re.sub(r"^@\S+ ", "", line).partition(" ")[0] for line in instructions]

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
        code = "\n".join(line for each in self._functions for line in each.instructions)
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
