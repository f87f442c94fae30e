"""`tunewell peaks`."""

from __future__ import annotations

import enum
from typing import Annotated, Any

import typer

import tunewell as tw
from tunewell.backends.c.probes import CPU_PROBES
from tunewell.backends.protocol import Probes
from tunewell.catalog.home import Home
from tunewell.cli.common import JsonOption, print_json, print_table, say
from tunewell.core.device import host_device
from tunewell.core.options import current_options
from tunewell.measure.peaks import PeakCache
from tunewell.toolchain.binaries import Shelf


class RuntimeName(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    hip = "hip"
    opencl = "opencl"


def peaks(
    runtime: Annotated[RuntimeName, typer.Option(help="Whose current device to measure.")] = RuntimeName.cpu,
    as_json: JsonOption = False,
) -> None:
    """Show the device's arithmetic peaks and bandwidths. They are measured once, in a few seconds.

    \b
    Examples:
      tunewell peaks --json
      tunewell peaks --runtime cuda
    """
    device, found = (host_device().key, cpu_peaks()) if runtime is RuntimeName.cpu else _gpu_peaks(runtime)
    if as_json:
        print_json({"device": device, **found})
        return
    rows = [(dtype, f"{gflops:,.0f} GFLOP/s") for dtype, gflops in found["gflops"].items()]
    for each in found["bandwidth"]:
        size = f" ({each['bytes'] / 1024:,.0f} KiB)" if each["bytes"] else ""
        rows.append((each["level"] + size, f"{each['gb_per_s']:,.0f} GB/s"))
    say(device)
    print_table(["limit", "peak"], rows)


def cpu_peaks() -> dict[str, Any]:
    return _measured(host_device().key, CPU_PROBES)


def _gpu_peaks(runtime: RuntimeName) -> tuple[str, dict[str, Any]]:
    kind: Any = {RuntimeName.cuda: tw.CUDA, RuntimeName.hip: tw.HIP, RuntimeName.opencl: tw.OpenCL}[runtime]
    source = kind("\n", grid=1, block=1)
    device = source._driver().device.key
    return device, _measured(device, source._probes())


def _measured(device: str, probes: Probes) -> dict[str, Any]:
    home = current_options().home
    return PeakCache(home, probes).measured(device, Shelf(Home(home).binaries))
