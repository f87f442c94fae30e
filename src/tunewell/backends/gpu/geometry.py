"""From a source's `grid`, `block` and `shared` to the geometry of one launch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunewell.backends.gpu.arrays import on_gpu
from tunewell.backends.gpu.protocol import Driver, Geometry, Limits
from tunewell.core.call import Call
from tunewell.core.device import Device
from tunewell.core.errors import Error
from tunewell.core.records import Config, canonical, describe, plain
from tunewell.toolchain.python_code import portable_digest

_EXAMPLES = {"grid": "lambda p: -(-p['n'] // p['BLOCK'])", "block": "lambda p: p['BLOCK']"}


class Extents:
    """A kernel's `grid`, `block` and `shared`. `arch_fault` says why its binaries cannot run on a device."""

    def __init__(
        self, kernel: str, declared: Mapping[str, Any], arch_fault: Callable[[Device], str | None]
    ) -> None:
        self._kernel, self._declared, self._arch_fault = kernel, declared, arch_fault

    def digests(self) -> dict[str, str]:
        """Part of the source, for decisions: another geometry is another kernel."""
        return {
            role: portable_digest(extent)[:16] if callable(extent) else canonical(plain(extent))
            for role, extent in self._declared.items()
            if callable(extent) or np.any(extent)
        }

    def geometry(self, config: Config, call: Call, read: set[str]) -> Geometry:
        """`read` gains the names that were looked at."""
        seen = _Seen({"device": call.place.device, **call.named, **config}, read)
        return Geometry(*(self._value(role, seen) for role in Geometry._fields))

    def fault(self, geometry: Geometry, driver: Driver) -> str | None:
        """Why this device cannot launch it."""
        return self._arch_fault(driver.device) or excess(geometry, driver.limits)

    def allowed(self, config: Config, call: Call, read: set[str], error: type[Error]) -> Geometry:
        """`geometry`, but raises `error` if the call's device cannot launch it."""
        if fault := self.fault(geometry := self.geometry(config, call, read), on_gpu(call).driver):
            raise error(f"{self._kernel} cannot be launched with {describe(config)}: {fault}")
        return geometry

    def known(self, values: Mapping[str, Any], read: set[str]) -> tuple[dict[str, Any], dict[str, str]]:
        """Each of the three that follows from these values alone, and why each other does not."""
        seen = _Seen(values, read)
        known: dict[str, Any] = {}
        unknown = {}
        for role in self._declared:
            try:
                known[role] = self._value(role, seen)
            except Error as error:
                unknown[role] = repr(error.__cause__) if error.__cause__ else str(error)
        return known, unknown

    def _value(self, role: str, seen: _Seen) -> Any:
        """Three numbers for the grid or the block, and one for `shared`."""
        most = 1 if role == "shared" else 3
        if (extent := self._declared[role]) is None:
            raise Error(f"{self._kernel} cannot be launched without `{role}`. Add {role}={_EXAMPLES[role]}.")
        try:
            value = extent(seen) if callable(extent) else extent
        except Exception as error:
            raise Error(
                f"`{role}` of {self._kernel} raised {error!r}. It must take one mapping, which holds: "
                f"{', '.join(seen.values_by_name)}."
            ) from error
        items = value if isinstance(value, tuple | list) or np.ndim(value) else [value]
        if not 1 <= len(items) <= most or not all(map(_is_whole, items)):
            wanted = "one, two or three whole numbers" if most > 1 else "a whole number of bytes"
            raise Error(f"`{role}` of {self._kernel} is {value!r}. It must be {wanted}. Divide with `//`.")
        return (*map(int, items), 1, 1)[:3] if most > 1 else int(items[0])


def excess(geometry: Geometry, limits: Limits) -> str | None:
    """Why a device cannot launch this, and what to do about it."""
    grid, block, shared = geometry
    for role, sizes, most in ("grid", grid, limits.grid), ("block", block, limits.block):
        if min(sizes) < 1:
            return (
                f"its {role} is {sizes}, which launches nothing. Make each size in `{role}` at least 1: "
                "round up, and skip the call where there is no work."
            )
        if any(size > limit for size, limit in zip(sizes, most, strict=True)):
            return f"its {role} is {sizes}, and the device allows {most}. Make `{role}` smaller."
    if (threads := math.prod(block)) > limits.threads:
        return f"its block has {threads} threads, and the device allows {limits.threads}. Use fewer."
    along = max(blocks * size for blocks, size in zip(grid, block, strict=True))
    if limits.threads_along and along > limits.threads_along:
        return (
            f"its grid {grid} times its block {block} is {along} threads along one axis, and the device "
            f"allows {limits.threads_along}. Give each thread more work, or use a second axis."
        )
    if not 0 <= shared <= limits.shared:
        return f"it asks for {shared} bytes of shared memory, and the device has {limits.shared}. Use less."
    return None


def _is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Real) and float(value).is_integer())


class _Seen(Mapping[str, Any]):
    """Notes which names are read. NumPy's scalars become Python's, which cannot overflow."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        self.values_by_name, self._read = values, read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        value = self.values_by_name[name]
        return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.values_by_name)

    def __len__(self) -> int:
        return len(self.values_by_name)
