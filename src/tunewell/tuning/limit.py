"""The least time that the device allows for a call, where the kernel declares its `work`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tunewell.catalog.layers import Catalog
from tunewell.core.errors import Error, warn_once
from tunewell.core.records import StoredDecision, is_valid_time, rounded
from tunewell.measure.peaks import PeakCache, headline, roofline
from tunewell.solvers.configs import Configs

_WITHIN_NOISE = 0.97
_IMPOSSIBLE = 1.5
# Measuring peaks takes seconds, so a search does it only once it has itself run for longer.
_WORTH_MEASURING_SECONDS = 10.0


class Limit:
    def __init__(self, configs: Configs, catalog: Catalog) -> None:
        self._configs, self._catalog = configs, catalog
        self._work = _work_of(configs)
        self._cache = PeakCache(catalog.options.home, configs.program.probes(configs.call))
        self._peaks = self._cache.known(configs.device)
        self._may_measure = self._work is not None and catalog.options.seconds is None

    def measure_if_worthwhile(self, seconds_so_far: float) -> None:
        if self._may_measure and not self._peaks and seconds_so_far > _WORTH_MEASURING_SECONDS:
            self._may_measure = False
            with contextlib.suppress(Error, MemoryError):
                self._peaks = self._cache.measured(self._configs.device, self._catalog.shelf())

    def measure_now(self) -> None:
        """A call would not spend the seconds, but a command may."""
        try:
            if self._work:
                self._cache.measured(self._configs.device, self._catalog.shelf())
        except Error as error:
            warn_once(("roofline", self._configs.device), f"The roofline is not shown. {error}")

    def is_reached(self, times_ms: Iterable[float]) -> bool:
        if not self._work or not self._peaks:
            return False
        least_ms, bound = roofline(self._peaks, **self._work)
        if bound == "arithmetic" and self._configs.call.place.device.runtime != "cpu":
            return False  # A GPU's matrix units go far beyond the peak that is measured.
        if (share := least_ms / min(times_ms)) > _IMPOSSIBLE:
            warn_once(
                ("work", self._configs.name),
                f"By its `work`, {self._configs} runs at {share:.0%} of what the device can do, so "
                "the search goes on. Check that `work` returns (flops, bytes) for one call.",
            )
        return _WITHIN_NOISE <= share <= _IMPOSSIBLE

    def notes(self) -> dict[str, Any]:
        """For the decision, so that another machine can show its roofline and compare devices."""
        notes: dict[str, Any] = {"work": self._work} if self._work else {}
        if self._peaks:
            notes["peaks"] = list(headline(self._peaks))
            if self._work:
                least_ms, bound = roofline(self._peaks, **self._work)
                notes["roofline"] = {"least_ms": rounded(least_ms), "bound": bound}
        return notes


def share_of_roofline(decision: StoredDecision, home: Path | None = None) -> tuple[float, str] | None:
    """The share, and what bounds it. Peaks that were measured after the search are looked for in `home`."""
    limit = decision.note("roofline", dict)
    if not limit and home and decision.device.startswith("cpu-") and (work := decision.note("work", dict)):
        from tunewell.core.device import device_of_key

        if device_of_key(decision.device) and (peaks := PeakCache(home).known(decision.device)):
            with contextlib.suppress(TypeError, StopIteration):
                limit = roofline(peaks, **work)._asdict()
    if decision.time_ms and is_valid_time(limit.get("least_ms")):
        return limit["least_ms"] / decision.time_ms, str(limit.get("bound"))
    return None


def _work_of(configs: Configs) -> Mapping[str, Any] | None:
    if (work := configs.declaration.callbacks.work) is None:
        return None
    try:
        flops, traffic = work(dict(configs.call.actual))
        if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in (flops, traffic)):
            raise ValueError(f"it returned {flops!r} and {traffic!r}")
    except Exception as error:
        raise Error(
            f"`work` of {configs.name} failed ({error!r}). It is given the problem, {configs.call.actual}, "
            "and must return two numbers: (flops, bytes)."
        ) from error
    arrays = configs.call.arrays.values()
    is_double = any(each.dtype in ("float64", "complex128") for each in arrays)
    # A kernel may touch only a part of its arrays.
    footprint = min(sum(each.size * each.itemsize for each in arrays) or traffic, traffic)
    return {
        "flops": float(flops),
        "traffic": float(traffic),
        "dtype": "float64" if is_double else "float32",
        "footprint": float(footprint),
    }
