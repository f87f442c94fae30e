"""The jobs of mode `background`: a thread for each problem, which later calls of that problem move on."""

from __future__ import annotations

import atexit
import contextvars
import copy
import ctypes
import math
import threading
import time
from collections.abc import Callable, Hashable

from tunewell.catalog.layers import Catalog
from tunewell.check.cases import Untelling
from tunewell.core.children import Supervisor
from tunewell.core.device_lock import is_held
from tunewell.core.errors import warn_once
from tunewell.core.records import canonical
from tunewell.core.state import ForkSafeLock, counted, in_forked_child
from tunewell.lookup.history import History
from tunewell.lookup.resolver import plan_after_miss
from tunewell.solvers.configs import Configs, Offer
from tunewell.tuning.hollow import hollowed
from tunewell.tuning.job import Job
from tunewell.tuning.slices import SlicedTrials, Stopped, Unsuitable

_MOST_JOBS = 64
_IDLE_SECONDS = 10.0  # A job whose problem has not been called for so long makes room for another.
_MOST_UNLIKE_CALLS = 64  # After so many in a row, the job starts again from the arguments that do come.
_MOST_WASTED_SLICES = 8  # After so many in a row, it gives up.
_MOST_REMEMBERED = 100_000
_LOOK_SECONDS = 1.0  # between looks for another process's decision
_TIDYING_SECONDS, _PASS_SECONDS = 0.1, 10.0
_WIDEST_DIVISOR = 256

_lock = ForkSafeLock()
_jobs: dict[Hashable, _Background] = {}
_ended: set[Hashable] = set()
_stopping: list[_Background] = []
_rests_until = 0.0


def advance(configs: Configs, catalog: Catalog, served: Offer, to_search_on: Callable[[], Configs]) -> bool:
    """Starts the problem's job, or gives it a slice. False once it is over, with or without a winner.

    `served` is what this call will run. `to_search_on` gives the call whose arguments the trials copy.
    """
    global _rests_until
    # A kernel that is itself under trial may call this one, and its timing must not include a slice.
    if is_held() or configs.call.place.is_capturing():
        return True
    name = configs.declaration, catalog.options, configs.key
    with _lock:
        job = _jobs.get(name)
        if name in _ended or (job and job.is_over):
            _retire(name)
            return False
        if job is None or job.unlike_calls >= _MOST_UNLIKE_CALLS:
            if job or _has_room():
                _jobs[name] = _Background(to_search_on(), catalog, served, job)
            return True
    job.called_at = started = time.monotonic()
    if job.trials.has_step and started >= _rests_until:
        job.give_slice(to_search_on())
        # The program gets as long to itself, however many problems are being tuned.
        _rests_until = 2 * time.monotonic() - started
    return True


def _retire(name: Hashable) -> None:
    if len(_ended) >= _MOST_REMEMBERED:
        _ended.clear()
    _ended.add(name)
    _jobs.pop(name, None)


def _has_room() -> bool:
    if len(_jobs) >= _MOST_JOBS:
        name, job = min(_jobs.items(), key=lambda each: (not each[1].is_over, each[1].called_at))
        if job.is_over:
            _retire(name)
        elif time.monotonic() - job.called_at > _IDLE_SECONDS:
            _jobs.pop(name).stop()  # Its trials are stored, so it can be resumed.
    return len(_jobs) < _MOST_JOBS


class _Background:
    """`earlier` is a job for the same problem, which this one takes over from."""

    def __init__(
        self, configs: Configs, catalog: Catalog, served: Offer, earlier: _Background | None
    ) -> None:
        self._configs, self._likeness = hollowed(configs), _likeness(configs)
        self._catalog = copy.copy(catalog)
        self._catalog.options = catalog.options._replace(progress=False)  # The terminal is the program's.
        self.trials = SlicedTrials(self._configs, self._catalog, self._look_at_the_store)
        self.called_at = self._looked_at = time.monotonic()
        self.is_over, self.unlike_calls, self._wasted_slices = False, 0, 0
        self._supervisor = Supervisor()
        if earlier:
            earlier.stop()
        arguments = self._run, served.config, earlier and earlier.thread
        self.thread: threading.Thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="tunewell-background", daemon=True
        )
        try:
            self.thread.start()
        except RuntimeError:  # No threads are left, or Python is exiting.
            self.is_over = True

    def give_slice(self, configs: Configs) -> None:
        try:
            if _likeness(configs) != self._likeness:
                raise Unsuitable(is_costly=False)
            self.trials.give_slice(configs)
            self.unlike_calls = self._wasted_slices = 0
        except Unsuitable as unsuitable:
            self.unlike_calls += not unsuitable.is_costly
            self._wasted_slices += unsuitable.is_costly
            if self._wasted_slices >= _MOST_WASTED_SLICES:
                self.stop()
                self.is_over = True

    def stop(self) -> None:
        self.trials.stop()
        self._supervisor.end()
        _stopping[:] = [each for each in (*_stopping, self) if each.thread.is_alive()]

    def _run(self, served: dict[str, object], earlier: threading.Thread | None) -> None:
        configs, trials = self._configs, self.trials
        try:
            if earlier:
                earlier.join()  # It is storing the trials that this one resumes from.
            self._decided = self._decisions()
            with self._supervisor, counted("searches", unless=Untelling), trials:
                plan = plan_after_miss(configs, History(configs.declaration, configs.call, self._catalog))
                # It has just been built for the real arguments, so a failure would be the stand-ins' fault.
                trials.require_buildable(configs.domain.valid_point(served) or configs.default)
                trials.take_sizes_of(plan.earlier)
                Job(trials, plan).run()
        except Stopped:
            pass
        except Exception as error:  # The program has been served, and goes on.
            warn_once(
                ("background", configs.name),
                f"{configs} could not be tuned in the background, so it goes on with a likely config. Call "
                f"`.tune()` to see all of the error. {str(error).partition(chr(10))[0]}",
            )
        finally:
            self.is_over = True

    def _look_at_the_store(self) -> None:
        """It holds no claim, since others would wait for calls that may never come. So they may be first."""
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            if self._decisions() != self._decided:
                raise Stopped

    def _decisions(self) -> set[str]:
        configs = self._configs
        stored = self._catalog.store.decisions(configs.name, configs.device, configs.call.problem)
        own = configs.declaration.build, configs.declaration.space
        return {each.run for each in stored if (each.build, each.space) == own}


def _likeness(configs: Configs) -> object:
    """Equal for calls that have the same configs, and the same binary for each."""
    call, sensitivity = configs.call, configs.declaration.sensitivity
    parameters = {name: each.positions for name, each in configs.domain.parameters.items()}
    fixed = {name: configs.recorded_arguments.get(name) for name in sensitivity.specialised}
    divisors = []
    if any(each.program.builds_ahead and not each.program.has_binaries for each in configs.calls):
        # Triton specialises on whether a size is 1 or divisible, and so do most heuristics.
        sizes = [each for each in call.named.values() if type(each) is int]
        divisors = [size == 1 or -math.gcd(size, _WIDEST_DIVISOR) for size in sizes]
    actual = canonical(configs.recorded_arguments) if sensitivity.reads_problem else None
    return list(configs.calls), parameters, fixed, divisors, actual


@atexit.register
def stop_all() -> None:
    """Their trials are stored, so a later call or process resumes them."""
    while _jobs:
        _jobs.popitem()[1].stop()
    # Triton's front end runs in this process, as does all of a compile that the user has customised. A thread
    # that is inside it would crash the exit, so it is made to stop at its next line of Python.
    for job in _stopping:
        for thread in list(job.trials.compiling) if not job.trials.runs_in_worker else ():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stopped))
    deadline = time.monotonic() + _PASS_SECONDS
    while any(job.trials.compiling for job in _stopping) and time.monotonic() < deadline:
        time.sleep(0.002)
    deadline = time.monotonic() + _TIDYING_SECONDS  # The threads store their last trials.
    for job in _stopping:
        job.thread.join(max(0.0, deadline - time.monotonic()))


@in_forked_child
def _forget() -> None:
    _jobs.clear()
    _stopping.clear()
