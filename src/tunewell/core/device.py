"""Devices: the key that names a kind of processor, and the CPU that this process runs on.

A device is a model of processor, never one card's index, so equal cards share their results.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from tunewell.core.records import digest
from tunewell.core.state import once

_GIB = 1 << 30
_LONGEST_FIELD = 60
# Drivers add and drop these from one release to the next. As a [class], the signs compile slowly.
_DECORATION = re.compile(r"\((?:r|tm|c)\)|®|™|©|@ *[\d.]+ *ghz|\b\d+-core\b")
_FILLER = frozenset({"nvidia", "amd", "intel", "corporation", "instinct", "cpu", "gpu", "processor"})
# The sizes that cards are sold with, in GiB. A driver reports less, by what it and error correction keep
# for themselves, and that varies between its releases. To change these would change stored keys.
_CARD_SIZES = (0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 96, 128, 144, 192, 256, 288)
_LARGER_STEP = 32
_KEY = r"(?a)(\w+)-(\w+)-(\w+)-(\d{1,12})GiB-(\d+)u"


class Device(NamedTuple):
    """A kind of processor. `memory` is in bytes; `units` are its cores or multiprocessors."""

    runtime: str
    name: str
    arch: str
    memory: int
    units: int

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019 - a tuple of five values
    def key(self) -> str:
        """One path segment, such as `cuda-h100_80gb_hbm3-sm_90-80GiB-132u`."""
        gib = int(self.memory + _GIB // 2) // _GIB
        # AMD's `gfx942:xnack+` and `gfx942:xnack-` run different code.
        arch = f"{self.arch}:".replace("-:", " off:").replace("+", " on")
        fields = _field(_words(self.runtime)), model_name(self.name), _field(_words(arch))
        return current_key("-".join([*fields, f"{gib}GiB", f"{self.units}u"]))


@functools.lru_cache(maxsize=1024)
def current_key(label: str) -> str:
    """Today's key for one that has a card's memory as it was reported. Any other label stays as it is."""
    if (match := _key_of_a_card(label)) is None:
        return label
    return _with_memory(match, _sold_as(int(match[4])))


@functools.lru_cache(maxsize=256)
def stored_keys(label: str) -> tuple[str, ...]:
    """All that a device's records may be stored under: its key, and then those of earlier releases."""
    if (match := _key_of_a_card(label)) is None:
        return (label,)
    size = _sold_as(int(match[4]))
    alike = itertools.takewhile(lambda gib: _sold_as(gib) == size, range(size, -1, -1))
    return tuple(_with_memory(match, gib) for gib in alike)


def _key_of_a_card(label: str) -> re.Match[str] | None:
    return None if label.startswith("cpu-") else re.fullmatch(_KEY, label)


def _sold_as(gib: int) -> int:
    if gib > _CARD_SIZES[-1]:
        return -(-gib // _LARGER_STEP) * _LARGER_STEP
    return next(size for size in _CARD_SIZES if size >= gib)


def _with_memory(key: re.Match[str], gib: int) -> str:
    return f"{key.string[: key.start(4)]}{gib}{key.string[key.end(4) :]}"


def model_name(name: str) -> str:
    """One spelling for all the ways in which drivers and files write a model's name."""
    text = re.sub(r"(?<=[a-z]{3})(?=\d{3})", " ", _DECORATION.sub(" ", name.casefold()))
    words = _words(text.replace("+", " plus "))
    return _field([word for word in words if word not in _FILLER] or words)


def device_of_key(key: str) -> Device | None:
    """The device that has this key, or None for any other label."""
    if not (match := re.fullmatch(_KEY, current_key(key))):
        return None
    runtime, name, arch, gib, units = match.groups()
    return Device(runtime, name, arch, int(gib) * _GIB, int(units))


def label_names(label: str, key: str) -> bool:
    """Whether a file's device `label`, such as `NVIDIA_H100_80GB_HBM3`, `A100` or `gfx942`, fits `key`."""
    if current_key(label) == current_key(key):
        return True
    device = device_of_key(key)
    if device is None or not label or device_of_key(label):
        return False
    spelt = model_name(label)
    if any(map(str.isdigit, spelt)) and f"_{spelt}_" in f"_{device.name}_":
        return True
    arch = device.arch.split("_sramecc")[0].split("_xnack")[0]
    # MIOpen follows the architecture with its compute units: `gfx90a68`, `gfx906_60`.
    architectures = (arch, f"{arch}{device.units:x}", f"{arch}_{device.units}")
    return spelt == device.name or _field(_words(label.partition(":")[0])) in architectures


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _field(words: list[str]) -> str:
    text = "_".join(words) or "unknown"
    if text.isascii() and len(text) <= _LONGEST_FIELD:
        return text
    readable = re.findall(r"[a-z0-9]+", text[: _LONGEST_FIELD - 10])
    return "_".join([*readable, digest(text)[:8]])


def host_device() -> Device:
    """This CPU, with as many units as affinity and quota let this process use."""
    return cpu_device(Path("/"), len(usable_cpus()))


def usable_cpus() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(_affinity_at_first_use(os.getpid()))


@once
def _affinity_at_first_use(pid: int) -> set[int]:
    # OpenMP may later pin the calling thread to one core, and that must not change the device.
    return os.sched_getaffinity(pid)


@once
def cpu_device(root: Path, cpus: int) -> Device:
    """The CPU that `root`'s /proc and /sys describe, for a process that may run on `cpus` of its cores."""
    facts = _first_processor(root)
    machine = os.uname().machine
    # Virtual machines often give a bare name, such as "AMD EPYC", so the family and model count too.
    if "cpu family" in facts:
        machine += f" f{facts['cpu family']}m{facts.get('model', '')}"
    elif "cpu part" in facts:
        machine += f" {facts.get('cpu implementer', '')} {facts['cpu part']}"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    units = max(1, math.ceil(min(cpus, _quota(root))))
    return Device("cpu", facts.get("model name", os.uname().machine), machine, memory, units)


def cpu_features() -> frozenset[str]:
    """The architecture, and the instruction sets that the operating system lists for this CPU."""
    facts = _first_processor(Path("/"))
    return frozenset([os.uname().machine, *facts.get("flags", facts.get("features", "")).split()])


@once
def _first_processor(root: Path) -> dict[str, str]:
    facts = {}
    try:
        with open(root / "proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                name, _, value = line.partition(":")
                facts[name.strip().lower()] = value.strip()
    except OSError:
        pass
    return facts


def _quota(root: Path) -> float:
    """The tightest limit on cores from this process's control group up, in version 1 or 2."""
    cores = math.inf
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        for ancestor in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in files for word in _text(top / ancestor / name).split()]
            if len(words) == 2 and all(map(str.isdigit, words)) and int(words[1]):
                cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def unpin(child: int) -> None:
    """Under OMP_PROC_BIND, OpenMP pins its caller to one core, and a new process would inherit that."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(child, usable_cpus())
