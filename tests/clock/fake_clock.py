"""The tests' clock, under which a kernel takes as long as it says, however busy the machine is.

A Python kernel calls `spend(milliseconds)`. A C kernel starts with `TAKES`, and has the statement
`takes(milliseconds);` with a constant expression. Kernels that say nothing all tie, so the default wins.
Deadlines, such as `timeout` and `seconds`, still run in real time.

The clock is real while $REAL_CLOCK is set. All that the tests know of how tunewell times is in `PATCHES`.
"""

import importlib.machinery
import math
import os
import struct
import sys
import threading

# Short enough for the checks that only quick kernels get, and long enough for one call to be a sample.
SILENT_MS = 0.25

# The time is compiled into the binary, where the clock looks it up. So it costs the kernel nothing.
_MARK = "takes_milliseconds"
TAKES = (
    "#define takes(ms) do { static const volatile struct { char mark[24]; double time; } "
    f'said = {{"{_MARK}", (ms)}}; (void)said.time; }} while (0)\n'
)

# Each thread has its own time. A kernel's digest would include the value of a plain global.
_thread = threading.local()


def spend(milliseconds):
    _thread.spent_ms = getattr(_thread, "spent_ms", 0) + milliseconds


def _read():
    """Nanoseconds. A test may spend NaN or infinity, which spoils only this reading."""
    spent, now = 1e6 * vars(_thread).pop("spent_ms", SILENT_MS), getattr(_thread, "now", 0)
    if not math.isfinite(spent):
        return spent
    _thread.now = now + round(spent)
    return _thread.now


def _nanoseconds_of(candidate):
    image = candidate.remote.details.get("image", b"")
    at = image.find(_MARK.encode())
    return 1e6 * (SILENT_MS if at < 0 else struct.unpack_from("24xd", image, at)[0])


def _is_real():
    return "REAL_CLOCK" in os.environ


def _fake_the_times(executors):
    """Candidates still run, and the real stopwatch too. Only its answer is replaced."""
    clock, run, time = executors.clock, executors.InWorker.run, executors.InWorker.time

    def fake_run(self, candidate, *args):
        ran = run(self, candidate, *args)
        return ran if _is_real() else ran._replace(nanoseconds=_nanoseconds_of(candidate))

    def fake_time(self, candidate, *args):
        nanoseconds = time(self, candidate, *args)
        return nanoseconds if _is_real() else _nanoseconds_of(candidate)

    executors.clock = lambda: clock() if _is_real() else _read()
    executors.InWorker.run, executors.InWorker.time = fake_run, fake_time


def _widen_the_limits(bench):
    """Without `timeout`, a run's limit follows from earlier times, which no longer grow on a busy machine."""
    bench._LEAST_SECONDS *= 12
    bench._LEAST_SEEDED_SECONDS *= 12


def _keep_the_lock_apart(device_lock):
    """With the machine's own lock, each test would wait for the compiles and trials of those beside it."""
    if folder := os.environ.get("DEVICE_LOCK_FOLDER"):
        device_lock.FOLDERS = (folder, *device_lock.FOLDERS)


PATCHES = {
    "tunewell.measure.executors": _fake_the_times,
    "tunewell.measure.runner": _widen_the_limits,
    "tunewell.core.device_lock": _keep_the_lock_apart,
}


class _PatchOnImport:
    """Nothing is imported early, since some tests look at what a process has imported."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    if _PatchOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _PatchOnImport)
        for name in PATCHES.keys() & sys.modules.keys():
            PATCHES[name](sys.modules[name])
