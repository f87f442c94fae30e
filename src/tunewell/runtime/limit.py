"""The least time that the device allows for a call, where the kernel declares its `work`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewell.core.errors import Error, warn_once
from tunewell.core.records import StoredDecision, is_valid_time, rounded
from tunewell.measure.peaks import PeakCache, headline, roofline
from tunewell.runtime.request import Request

_WITHIN_NOISE = 0.97
_IMPOSSIBLE = 1.5
# Measuring peaks takes seconds, so a search does it only once it has itself run for longer.
_WORTH_MEASURING_SECONDS = 10.0


class Limit:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._work = _work_of(request)
        self._cache = PeakCache(request.options.home, request.probes())
        self._peaks = self._cache.known(request.device)
        self._may_measure = self._work is not None and request.options.seconds is None

    def measure_if_worthwhile(self, seconds_so_far: float) -> None:
        if self._may_measure and not self._peaks and seconds_so_far > _WORTH_MEASURING_SECONDS:
            self._may_measure = False
            with contextlib.suppress(Error, MemoryError):
                self._peaks = self._cache.measured(self._request.device, self._request.catalog.shelf())

    def is_reached(self, time_ms: float) -> bool:
        if not self._work or not self._peaks:
            return False
        least_ms, bound = roofline(self._peaks, **self._work)
        if bound == "arithmetic" and self._request.part.runtime != "cpu":
            return False  # A GPU's matrix units go far beyond the peak that is measured.
        if (share := least_ms / time_ms) > _IMPOSSIBLE:
            warn_once(
                ("work", self._request.name),
                f"By its `work`, {self._request} runs at {share:.0%} of what the device can do, so the "
                "search does not stop for that. Check that `work` returns (flops, bytes) for one call.",
            )
        return _WITHIN_NOISE <= share <= _IMPOSSIBLE

    def notes(self) -> dict[str, Any]:
        """They travel with the decision, so that another machine can show its share and compare devices."""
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
        from tunewell.backends.c.support import cpu_probes
        from tunewell.core.device import device_of_key

        if device_of_key(decision.device) and (peaks := PeakCache(home, cpu_probes()).known(decision.device)):
            with contextlib.suppress(TypeError, StopIteration):
                limit = roofline(peaks, **work)._asdict()
    if decision.time_ms and is_valid_time(limit.get("least_ms")):
        return limit["least_ms"] / decision.time_ms, str(limit.get("bound"))
    return None


def _work_of(request: Request) -> Mapping[str, Any] | None:
    if (work := request.declaration.callbacks.work) is None:
        return None
    try:
        flops, traffic = work(dict(request.actual))
        if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in (flops, traffic)):
            raise ValueError(f"it returned {flops!r} and {traffic!r}")
    except Exception as error:
        raise Error(
            f"`work` of {request.name} failed ({error!r}). It is given the problem, {request.actual}, and "
            "must return two numbers: (flops, bytes)."
        ) from error
    arrays = request.call.arrays.values()
    is_double = any(each.dtype in ("float64", "complex128") for each in arrays)
    # A kernel may touch only a part of its arrays.
    footprint = min(sum(each.size * each.itemsize for each in arrays) or traffic, traffic)
    return {
        "flops": float(flops),
        "traffic": float(traffic),
        "dtype": "float64" if is_double else "float32",
        "footprint": float(footprint),
    }
