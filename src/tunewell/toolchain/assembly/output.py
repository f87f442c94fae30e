"""One config's assembly and the compiler's log, and the resources that they show."""

from __future__ import annotations

import re
from typing import Any

from tunewell.core.state import lazy
from tunewell.toolchain.assembly.functions import INDIRECT, Function, functions_in, is_amdgpu, is_ptx, reached
from tunewell.toolchain.assembly.names import plain_name

_VECTOR_REGISTER = r"\b[xyz]mm(\d+)|\b[vz](\d+)\.|[ ,][qds](\d+)\b"  # x86, then Arm
_ADDRESSES = r"(?m)^\s*\.(?:quad|xword|(?:global|const) .*=)(.*)"  # In data.
_REGISTER_BYTES = 4  # on a GPU


class Output:
    """`entry` is the kernel's symbol. What it cannot reach does not count."""

    def __init__(self, assembly: str, entry: str, log: str) -> None:
        self.assembly, self._entry, self.log = assembly, entry, log

    @lazy
    def _all(self) -> dict[str, Function]:
        return functions_in(self.assembly)

    @lazy
    def _functions(self) -> list[Function]:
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
        registers, spills, shared_memory = read() if self.assembly else (None, None, None)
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
