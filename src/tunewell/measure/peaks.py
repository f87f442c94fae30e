"""A device's limits, cached in home, and how close a kernel comes to them."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.backends.c.probes import CPU_PROBES
from tunewell.backends.protocol import Probes
from tunewell.core.errors import FormatError, NewerFormat, warn_once, warn_unwritable
from tunewell.core.files import discard, seal, unseal, write_whole
from tunewell.core.state import once
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Shelf

FORMAT, VERSION = "tunewell-peaks", 1

_in_memory: dict[Path, dict[str, Any]] = {}


class Roofline(NamedTuple):
    """The least time that the device's limits allow for some work, and which limit sets it."""

    least_ms: float
    bound: str


def roofline(
    peaks: Mapping[str, Any], flops: float, traffic: float, dtype: str, footprint: float
) -> Roofline:
    """`traffic` is the bytes moved, and `footprint` those that must fit in a cache to get its speed."""
    gflops = peaks["gflops"].get(dtype) or max(peaks["gflops"].values())
    level = next(each for each in peaks["bandwidth"] if each["bytes"] is None or each["bytes"] >= footprint)
    arithmetic, memory = flops / gflops / 1e6, traffic / level["gb_per_s"] / 1e6
    return Roofline(arithmetic, "arithmetic") if arithmetic >= memory else Roofline(memory, "memory")


def headline(peaks: Mapping[str, Any]) -> tuple[float, float]:
    """GFLOP/s and main memory's GB/s, by which devices are compared."""
    return peaks["gflops"]["float32"], peaks["bandwidth"][-1]["gb_per_s"]


class PeakCache:
    """A file for each package version, device and probe version. Other versions may be in use, and stay."""

    def __init__(self, home: Path, probes: Probes | None = None) -> None:
        self._home, self._probes = home, probes or CPU_PROBES
        self._folder = home / "peaks" / __version__

    def known(self, device: str) -> dict[str, Any] | None:
        _drop_outdated(self._folder, device.partition("-")[0], self._probes.version)
        path = self._path(device)
        try:
            return dict(json.loads(unseal(FORMAT, VERSION, path.read_bytes(), path)))
        except (OSError, NewerFormat):
            pass
        except FormatError:
            warn_once(("damaged", path), f"{path} is damaged, so the device's peaks will be measured again.")
            discard(path)
        return _in_memory.get(path)

    def measured(self, device: str, shelf: Shelf) -> dict[str, Any]:
        """The known peaks, or else new ones. Of two processes that measure at once, the first one's stay."""
        if peaks := self.known(device):
            return peaks
        peaks, path = self._probes.run(shelf), self._path(device)
        try:
            write_whole(path, seal(FORMAT, VERSION, json.dumps(peaks).encode() + b"\n"), replace=False)
        except OSError as error:
            warn_unwritable(self._home, "home", error)
        return self.known(device) or _in_memory.setdefault(path, peaks)

    def _path(self, device: str) -> Path:
        return self._folder / f"{device}.probe{self._probes.version}.jsonl"


@once
def _drop_outdated(folder: Path, runtime: str, probe_version: int) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            found = re.search(r"\.probe(\d+)\.", name)
            if name.startswith(f"{runtime}-") and (not found or int(found[1]) < probe_version):
                discard(folder / name)
